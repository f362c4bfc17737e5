"""Policies that map a history to a design, and bounds on the information that any policy gathers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.estimators.estimate import Bracket, Estimate, combine, warn_if_unresolved
from phidro.design.model.likelihood import DesignModel, Likelihood, fitting
from phidro.design.model.prior import VectorPrior
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.smc import History, Observation
from phidro.seeding import seeded

Policy = Callable[[History], Tensor]
"""Maps the pairs of design and outcome so far to the next design (d,)."""

_REPLICATES = 16
_CONTRASTS = (2**12, 2**15, 2**18, 2**20)
_TOLERANCE = 0.004


class _Rollout(NamedTuple):
    history: History
    fits: Tensor  # (steps,), the log-likelihood of each outcome under the true parameter


def fixed_policy(designs: Tensor) -> Policy:
    """Return the policy that runs designs (steps, d) in order, whatever the outcomes."""

    def policy(history: History) -> Tensor:
        if len(history) >= len(designs):
            raise ValueError(f"This fixed policy has {len(designs)} designs, but step {len(history) + 1} needs one.")
        return designs[len(history)]

    return policy


def random_policy(designs: Distribution) -> Policy:
    """Return the policy that draws each design (d,) afresh. Within `evaluate_policy`, that seed governs the draws."""
    return lambda history: torch.atleast_1d(designs.sample())


@torch.no_grad()
def evaluate_policy(
    prior: Distribution,
    likelihood: Likelihood,
    policy: Policy,
    steps: int,
    *,
    rollouts: int = 1024,
    contrasts: int | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate the total information, in nats, that a policy gathers in some steps.

    `lower` is the sequential contrastive bound (sPCE), which cannot exceed ln(contrasts + 1), and `upper` is the
    sequential nested bound (sNMC).

    Args:
        prior: a distribution over parameter vectors (p,).
        likelihood: the distribution of one experiment's outcome. Outcomes must be independent given theta.
        policy: any function from the history to the next design.
        steps: experiments in one rollout.
        rollouts: simulated runs of the policy; more than 16 are rounded up to a multiple of 16.
        contrasts: prior draws weighed against each rollout. By default they grow until the bounds agree.
        seed: the same seed gives the same estimate.
    """
    if steps < 1 or rollouts < 2 or (contrasts is not None and contrasts < 1):
        raise ValueError(f"Give at least 1 step, 2 rollouts and 1 contrast; got {steps}, {rollouts} and {contrasts}.")
    model = DesignModel(prior, likelihood)
    source, rivalry, sizes = model.prior, model.prior, _CONTRASTS if contrasts is None else (contrasts,)
    if (finite := model.prior.finite) is not None and finite.sampled:  # taken as exact, it would hide all it misses
        source, rivalry = (VectorPrior(half) for half in finite.halves())
        sizes = (min(sizes[-1], len(finite.atoms) // 2),)
    with seeded(seed):
        copies, runs = min(rollouts, _REPLICATES), []
        for truths in source.draw(sobol(copies, math.ceil(rollouts / copies), model.prior.size)):
            runs.append([_roll_out(model, policy, truth, steps) for truth in truths])
            designs = [design for run in runs[-1] for design, _ in run.history]
            model.refuse_randomness(torch.stack([design for design in designs if design.shape == designs[0].shape]))
        dtype = model.dtype(runs[0][0].history[0].design)
        for size in sizes:
            bounds = []
            for replicate in runs:
                rivals = rivalry.sample(size).to(replicate[0].fits.device)
                bounds.append(torch.stack([_contrast(model, run, rivals) for run in replicate]).mean(0))
            lower, gap = torch.stack(bounds).unbind(-1)
            result = combine(Bracket(lower, torch.zeros_like(gap), gap), _TOLERANCE, dtype)
            if result.upper - result.lower <= result.noise.clamp(min=4 * _TOLERANCE):
                break
    if contrasts is None:
        warn_if_unresolved(result, stacklevel=3)
    return result


def _roll_out(model: DesignModel, policy: Policy, truth: Tensor, steps: int) -> _Rollout:
    history: History = ()
    fits = []
    for _ in range(steps):
        design = model.as_design(policy(history), "The policy's design")
        if design.ndim != 1:
            raise ValueError(f"The policy returned shape {tuple(design.shape)}; it must return one design (d,).")
        outcome, fit = model.simulate(truth[None], design[None])
        history += (Observation(design.clone(), outcome[0]),)
        fits.append(fit)
    return _Rollout(history, torch.cat(fits))


def _contrast(model: DesignModel, rollout: _Rollout, rivals: Tensor) -> Tensor:
    """Return one rollout's contrastive bound, and the nested bound's excess over it, against rivals (n, p).

    A rival is no longer followed once its likelihood is e^-10 / n of the truth's and of the best rival's. That ratio
    to the truth is a supermartingale, so together such rivals would have changed the bound by about e^-10.
    """
    n = len(rivals)
    ratio = rollout.fits.new_zeros(n)
    for (design, outcome), fit in zip(rollout.history, rollout.fits, strict=True):
        blocks = [model.log_likelihood(outcome, block, design[None]) for block in rivals.split(fitting(4, rivals))]
        ratio += torch.cat(blocks) - fit
        followed = ratio >= ratio.max().clamp(max=0) - 10 - math.log(n)
        if followed.sum() < 0.75 * len(ratio):
            ratio, rivals = ratio[followed], rivals[followed]
    # Any of the n + 1 could have been the truth; averaging over which one leaves the bound and removes noise.
    everyone = torch.cat([ratio.new_zeros(1), ratio])
    lower = math.log(n + 1) - torch.special.entr(everyone.softmax(0)).sum()
    return torch.stack([lower, everyone.logsumexp(0) - ratio.logsumexp(0) - math.log1p(1 / n)])
