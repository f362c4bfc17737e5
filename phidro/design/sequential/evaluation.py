"""Bounds on the information that a policy gathers."""

import copy
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from phidro.design.estimators.estimate import Bracket, Estimate, combine, lower_bound, warn_if_unresolved
from phidro.design.estimators.importance import Proposal
from phidro.design.estimators.mixture import mixture_of_sample
from phidro.design.estimators.targets import Grid, Target, as_function, prior_values
from phidro.design.model.emulator import Emulator, with_density
from phidro.design.model.likelihood import DesignModel, Likelihood, fitting
from phidro.design.model.prior import Prior, VectorPrior
from phidro.design.model.probes import probe
from phidro.design.model.quasi_random import sobol
from phidro.design.model.simulator import Simulator
from phidro.design.sequential.rollouts import (
    History,
    Observation,
    Policy,
    alone,
    log_likelihoods,
    plays_batches,
    roll_out,
    select,
)
from phidro.design.sequential.smc import ImpossibleOutcomeError, ParticlePosterior
from phidro.devices import sum_by_index
from phidro.seeding import seeded

_REPLICATES = 16
_CONTRASTS, _PROPOSED = (2**12, 2**15, 2**18, 2**20), (2**11, 2**14)
_TOLERANCE = 0.004
_PARTICLES = 512  # to which a proposal is fitted


@torch.no_grad()
def evaluate_policy(
    prior: Prior,
    likelihood: Likelihood,
    policy: Policy,
    steps: int,
    *,
    rollouts: int = 1024,
    contrasts: int | None = None,
    target: Target = None,
    seed: int = 0,
) -> Estimate:
    """Estimate the total information, in nats, that a policy gathers in some steps.

    `lower` is a sequential contrastive bound and `upper` a sequential nested one. With a number of `contrasts` they are
    the sPCE, which cannot exceed ln(contrasts + 1), and the sNMC.

    Args:
        prior: a distribution over parameter vectors (p,), or a list of independent ones.
        likelihood: the distribution of one experiment's outcome. Outcomes must be independent given theta. A
            `Simulator` gives only a lower bound.
        policy: any function from the history to the next design.
        steps: experiments in one rollout.
        rollouts: simulated runs of the policy; more than 16 are rounded up to a multiple of 16.
        contrasts: prior draws weighed against each rollout. By default they grow until the bounds agree, and come from
            a proposal fitted to each history if the prior's are not enough.
        target: the parameters, or the function of theta, that the information is about. It gives only a lower bound.
        seed: the same seed gives the same estimate.
    """
    if steps < 1 or rollouts < 2 or (contrasts is not None and contrasts < 1):
        raise ValueError(f"Give at least 1 step, 2 rollouts and 1 contrast; got {steps}, {rollouts} and {contrasts}.")
    if contrasts is not None and target is not None:
        raise ValueError("Give contrasts or a target; the information about a target is measured without contrasts.")
    model = DesignModel(prior, likelihood)
    source, rivalry, sizes = model.prior, model.prior, _CONTRASTS if contrasts is None else (contrasts,)
    if (finite := model.prior.finite) is not None and finite.sampled:  # taken as exact, it would hide all it misses
        source, rivalry = (VectorPrior(half) for half in finite.halves())
        sizes = (min(sizes[-1], len(finite.atoms) // 2),)
    with seeded(seed):
        copies = min(rollouts, _REPLICATES)
        truths = source.draw(sobol(copies, math.ceil(rollouts / copies), model.prior.size))
        histories = played(model, policy, truths.flatten(0, 1), steps)
        dtype = model.dtype(histories[0][0].design)
        model = with_density(model, lambda n: _designs(histories), seed + 1)
        if target is not None:
            analyst = copy.copy(model)
            analyst.prior = rivalry
            bounds = _about(as_function(target, model.prior.size), analyst, histories, truths.flatten(0, 1))
            return lower_bound(bounds.view(copies, -1).mean(1), dtype)
        for bounds in _ever_closer(model, rivalry, histories, truths, sizes):
            lower, gap = bounds.view(copies, -1, 2).mean(1).unbind(-1)
            result = combine(Bracket(lower, torch.zeros_like(gap), gap), _TOLERANCE, dtype)
            if result.upper - result.lower <= result.noise.clamp(min=4 * _TOLERANCE):
                break
    if isinstance(likelihood, Simulator):
        return lower_bound(lower, dtype)
    if contrasts is None:
        warn_if_unresolved(result, stacklevel=3)
    return result


def played(model: DesignModel, policy: Policy, truths: Tensor, steps: int) -> list[History]:
    """Return the history of each of the parameters (r, p)."""
    histories: list[History] = []
    for its in truths.split(policy.most_rollouts if plays_batches(policy) else 1):
        batch = roll_out(model, policy.start(len(its)) if plays_batches(policy) else alone(policy), its, steps)
        if not histories:  # before the rest is paid for
            probe(model, _designs([select(batch, 0)]))
        histories += [select(batch, row) for row in range(len(its))]
    probe(model, _designs(histories))
    return histories


def _designs(histories: list[History]) -> Tensor:
    """Return all those (n, d) that have the shape of the first."""
    designs = [design for history in histories for design, _ in history]
    return torch.stack([design for design in designs if design.shape == designs[0].shape])


def _ever_closer(
    model: DesignModel, rivalry: VectorPrior, histories: list[History], truths: Tensor, sizes: tuple[int, ...]
) -> Iterator[Tensor]:
    """Yield (r, 2): each rollout's lower bound, and the upper one's excess. truths: (replicates, rollouts, p)."""
    each, truths = truths.shape[1], truths.flatten(0, 1).to(histories[0][0].design.device)
    shapes = {(design.shape, outcome.shape) for history in histories for design, outcome in history}
    proposing = len(sizes) > 1 and len(shapes) == 1 and model.prior.continuous
    for stage, size in enumerate(sizes):
        bounds = []
        for row, (history, truth) in enumerate(zip(histories, truths, strict=True)):
            if row % each == 0:
                rivals = rivalry.sample(size).to(truths.device)
            bounds.append(_contrast(model, history, truth, rivals))
        yield (latest := torch.stack(bounds))
        if proposing and (stage or latest[:, 1].mean() > 0.5):  # eight times as many will not do either
            try:
                proposed = Proposed(model, histories, truths)
            except ImpossibleOutcomeError:  # bounded noise can rule out every particle
                proposing = False
                continue
            for n in _PROPOSED:
                yield torch.cat([contrastive_bounds(model, fits, terms, n) for fits, terms in proposed.contrasts(n)])
            return


def _contrast(model: DesignModel, history: History, truth: Tensor, rivals: Tensor) -> Tensor:
    """Return one rollout's bounds against draws (n, p) from the prior.

    A rival is no longer followed once its likelihood is e^-10 / n of the truth's and of the best rival's. That ratio
    to the truth is a supermartingale, so together such rivals would have changed the bound by about e^-10.
    """
    n, theta = len(rivals), torch.cat([truth[None], rivals])
    fits = torch.zeros_like(theta[:, 0], dtype=torch.float64)
    for design, outcome in history:
        fits += torch.cat([model.log_likelihood(outcome, its, design[None]) for its in theta.split(fitting(4, theta))])
        followed = fits >= fits[1:].max().clamp(max=fits[0]) - 10 - math.log(n)
        if followed.sum() < 0.75 * len(fits):
            fits, theta = fits[followed], theta[followed]
    return contrastive_bounds(model, fits, fits, n)


def contrastive_bounds(model: DesignModel, fits: Tensor, terms: Tensor, n: int) -> Tensor:
    """Return (..., 2) from the log-likelihoods, and the log terms of the evidence, of the truth and then n rivals."""
    chances, total = terms.softmax(-1), terms.logsumexp(-1)
    if isinstance(model.likelihood, Emulator):  # any score of the truth gives a lower bound, however wrong
        lower = fits[..., 0] - total + math.log(n + 1)
    else:  # any of the n + 1 could have been the truth; averaging over which one leaves the bound and removes noise
        lower = (chances * (fits - total[..., None])).where(chances > 0, 0).sum(-1) + math.log(n + 1)
    return torch.stack([lower, total - terms[..., 1:].logsumexp(-1) - math.log1p(1 / n)], -1)


def _beliefs(model: DesignModel, histories: list[History], particles: int) -> Iterator[ParticlePosterior]:
    """Yield the posteriors after blocks of the histories."""
    history = tuple(Observation(*map(torch.stack, zip(*step, strict=True))) for step in zip(*histories, strict=True))
    like, size = history[0].design, particles if model.prior.finite is None else len(model.prior.finite.atoms)
    for rows in torch.arange(len(like), device=like.device).split(fitting(size, like)):
        belief = ParticlePosterior.from_prior(model, particles, like.device, len(rows))
        try:
            for observation in select(history, rows):
                belief = belief.update(observation, simulated=True)
        except ImpossibleOutcomeError:
            raise ImpossibleOutcomeError(
                "No particle explains one of the simulated histories, as can happen with narrow, bounded noise. Give "
                "the noise tails."
            ) from None
        yield belief


def _about(target: Callable[[Tensor], Tensor], model: DesignModel, histories: list[History], truths: Tensor) -> Tensor:
    """Return (r,): how much likelier the particles have made the cell of the target's true value, as a logarithm."""
    device = histories[0][0].design.device
    grid = Grid.over(values := prior_values(model.prior, target, 2**17, device), 8 * _PARTICLES)
    before = sum_by_index(torch.full_like(values[:, 0], 1 / len(values)), *grid.cells(values))
    beliefs = _beliefs(model, histories, 2 * _PARTICLES)
    after = torch.cat([sum_by_index(its.log_weights.exp(), *grid.cells(target(its.theta))) for its in beliefs])
    cell, _ = grid.cells(target(truths.to(device)))
    ratio = (after.gather(1, cell[:, None])[:, 0] / before[cell]).where(before[cell] > 0, 0)
    return ratio.lerp(torch.ones_like(ratio), 1 / _PARTICLES).log()  # the particles may have missed the cell


class Proposed:
    """Contrasts from a proposal for each history. It is fitted without the truth, so the bounds stay bounds."""

    def __init__(self, model: DesignModel, histories: list[History], truths: Tensor) -> None:
        self.model, self.blocks = model, []
        for belief in _beliefs(model, histories, _PARTICLES):
            own, truths = truths.tensor_split([len(belief.theta)])
            mixture = mixture_of_sample(model.prior.unconstrain(belief.theta), belief.log_weights)
            self.blocks.append((belief.history, own, mixture))

    def contrasts(self, n: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for blocks of rollouts, the log-likelihoods and the log terms of the evidence, both (r, 1 + n)."""
        for history, truths, mixture in self.blocks:
            for rows in torch.arange(len(truths), device=truths.device).split(fitting(8 * n, truths)):
                theta, log_weights = Proposal(self.model.prior, mixture.select(rows)).around(truths[rows, None], n + 1)
                fits = log_likelihoods(self.model, select(history, rows), theta).sum(0)
                yield fits, fits + log_weights
