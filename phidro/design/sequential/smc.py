"""Particle posteriors: tempered reweighting, resampling and Metropolis moves (sequential Monte Carlo).

Axes: r histories, n particles of each, p entries of one.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.prior import Particles
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.rollouts import History, Observation, log_likelihoods, select

_MAX_STAGES = 200  # each moves the posterior by about one standard deviation
_MAX_SEARCHES = 64
_RESTARTS, _ISLANDS = (32, 64, 128), 8  # the particles of an island in each new start, and the islands
_IMPOSSIBLE = -1e300  # a log-likelihood that every stage rules out, but that can be multiplied
_CLEARLY = 3  # nats by which one set of particles is better than another
_CHECKED = 32  # particles that replicate a history


class ImpossibleOutcomeError(ValueError):
    """No particle explains an outcome."""


@dataclass(frozen=True)
class ParticlePosterior:
    """Weighted particles for the posterior after each of r histories. A prior on few enough values is kept exactly."""

    model: DesignModel
    history: History
    theta: Tensor  # (r, n, p), in order of the first parameter, which evenly spread picks then cover evenly
    log_weights: Tensor  # (r, n), normalised
    tolerated: Tensor  # (r,), a misfit that new starts could not cure, and that therefore lies in the data

    @classmethod
    def from_prior(cls, model: DesignModel, particles: int, device: torch.device, copies: int = 1) -> Self:
        tolerated = torch.zeros(copies, dtype=torch.float64, device=device)
        if (finite := model.prior.finite) is not None:
            order = finite.atoms[:, 0].argsort()
            theta, log_weights = finite.atoms[order].to(device), finite.weights[order].log().to(device)
            return cls(model, (), theta.expand(copies, -1, -1), log_weights.expand(copies, -1), tolerated)
        theta = _in_order(model.prior.draw(sobol(copies, particles, model.prior.size)).to(device))
        return cls(model, (), theta, tolerated.new_zeros(copies, particles).log_softmax(-1), tolerated)

    @property
    def sampled(self) -> bool:
        """Whether the particles are only a sample of the posterior."""
        return self.model.prior.finite is None or self.model.prior.finite.sampled

    def as_distribution(self, row: int = 0) -> Particles:
        return Particles(self.theta[row], self.log_weights[row].exp(), self.sampled)

    def select(self, rows: Tensor) -> Self:
        parts = self.theta[rows], self.log_weights[rows], self.tolerated[rows]
        return type(self)(self.model, select(self.history, rows), *parts)

    def pick(self, uniform: Tensor) -> Tensor:
        """Map uniform numbers (m,) or (r, m) to particles (r, m, p) through the cumulative weights."""
        return _picked(self.theta, self.log_weights, uniform)

    @torch.no_grad()
    def update(self, observation: Observation, simulated: bool = False) -> Self:
        """Return the posteriors after one more experiment each.

        An outcome far from all the particles is refused as a mistake. A simulated one is none, so they do their best.
        """
        fit = log_likelihoods(self.model, (observation,), self.theta)[0]
        theta, log_weights, history = self.theta, self.log_weights + fit, (*self.history, observation)
        if self.model.prior.finite is not None:
            _check_possible(log_weights, observation)
            return replace(self, history=history, log_weights=log_weights.log_softmax(-1))
        [spent] = (~(_effective_size(log_weights) >= theta.shape[1] / 2)).nonzero(as_tuple=True)
        theta, arrived = theta.clone(), torch.ones_like(self.tolerated, dtype=torch.bool)
        for rows in spent.split(fitting(theta[0].numel(), theta)) if len(spent) else ():
            [its] = select((observation,), rows)
            theta[rows], arrived[rows] = self.select(rows)._tempered(its, fit[rows])
        log_weights[spent] = 0
        after = type(self)(self.model, history, theta, log_weights.log_softmax(-1), self.tolerated.clone())
        if self.history:
            after._recover(arrived)
        if not (simulated or arrived.all()):
            reason = "is all but impossible: it lies hundreds of standard deviations from the model"
            raise _impossible(observation, int(arrived.int().argmin()), reason)
        return after

    def _tempered(self, observation: Observation, fit: Tensor) -> tuple[Tensor, Tensor]:
        theta, log_weights = self.theta.clone(), self.log_weights.clone()
        [rows] = (fit.isfinite().sum(-1) < theta.shape[1] / 8).nonzero(as_tuple=True)
        for row in rows[:, None]:
            theta[row], log_weights[row] = self.select(row)._search(*select((observation,), row)), 0
        return _temper(self.model, theta, log_weights, (*self.history, observation), 1)

    def _recover(self, arrived: Tensor) -> None:
        """Start again from the prior, in place, where the particles do not explain the history.

        A region can be too improbable to hold a particle, and then be the only one that fits an outcome. Moves cannot
        reach it, and end in the least bad place nearby.
        """
        model, n = self.model, self.theta.shape[1]
        misfit = _misfit(model, self.history, self.theta, self.log_weights)
        [rows] = (misfit > 2 * self.tolerated).nonzero(as_tuple=True)
        for size in _RESTARTS:
            if not len(rows):
                return
            history = select(self.history, rows)
            theta, height = _start_again(model, history, max(size, 8 * model.prior.size))
            held = _resampled(self.theta[rows], self.log_weights[rows], _CHECKED)
            if (better := height > _height(model, history, held) + _CLEARLY).any():
                won, theta, its = rows[better], theta[better], select(history, better)
                copies = _resampled(theta, even := torch.zeros_like(theta[..., 0], dtype=torch.float64), n)
                self.theta[won] = _in_order(_move(model, copies, copies, its, 1.0, 1))
                self.log_weights[won], arrived[won], misfit[won] = -math.log(n), True, _misfit(model, its, theta, even)
            rows = rows[misfit[rows] > 2 * self.tolerated[rows]]
        self.tolerated[rows] = misfit[rows]

    def _search(self, observation: Observation) -> Tensor:
        """Return possible particles for one history, when most are ruled out altogether, which no tempering softens."""
        model, n = self.model, self.theta.shape[1]
        pool = [theta := _resampled(self.theta, self.log_weights, n)]
        fits = [log_likelihoods(model, (observation,), theta)[0]]
        while len(pool) < _MAX_SEARCHES and torch.cat(fits).isfinite().sum() < n / 8:
            if self.history:
                pool.append(_move(model, pool[-1], theta, self.history, 1.0, 1))
            else:
                pool.append(model.prior.sample(1, n).to(theta))
            fits.append(log_likelihoods(model, (observation,), pool[-1])[0])
        _check_possible(fit := torch.cat(fits, 1), observation)
        return _resampled(torch.cat(pool, 1), fit.isfinite().double().log(), n)


def _temper(
    model: DesignModel, theta: Tensor, log_weights: Tensor, history: History, new: int
) -> tuple[Tensor, Tensor]:
    """Bring in the last few observations by stages, each as large as leaves half of the particles effective.

    Return equally weighted particles, and whether the stages were enough (r,).
    """
    theta, rows = theta.clone(), torch.arange(len(theta), device=theta.device)
    remaining = torch.ones_like(log_weights[:, :1])
    for _ in range(_MAX_STAGES):
        its, guides = select(history, rows), theta[rows]
        fit = log_likelihoods(model, its[-new:], guides).sum(0).clamp(min=_IMPOSSIBLE)
        share = _largest_share(log_weights, fit, remaining)
        remaining = remaining - share
        chosen = _resampled(guides, log_weights + share * fit, guides.shape[1])
        theta[rows] = _move(model, chosen, guides, its, (1 - remaining).clamp(min=share), new)
        going = remaining[:, 0] > 0
        rows, remaining, log_weights = rows[going], remaining[going], torch.zeros_like(fit[going])
        if not len(rows):
            break
    arrived = torch.ones(len(theta), dtype=torch.bool, device=theta.device)
    arrived[rows] = False
    return _in_order(theta), arrived


def _start_again(model: DesignModel, history: History, size: int) -> tuple[Tensor, Tensor]:
    """Return new particles (r, n, p) from the best of some islands, which work apart, and their `_height`.

    One large sample is led astray as surely as a small one. So each island first sees another third of the outcomes.
    """
    designs, outcomes = map(torch.stack, zip(*history, strict=True))
    (steps, r, _), device = designs.shape, designs.device
    owner = torch.arange(r, device=device).repeat_interleave(_ISLANDS)
    order = torch.rand(steps, len(owner)).argsort(0).to(device)
    shuffled, first = tuple(map(Observation, designs[order, owner], outcomes[order, owner])), math.ceil(steps / 3)
    start = ParticlePosterior.from_prior(model, size, device, len(owner))
    theta, _ = _temper(model, start.theta, start.log_weights, shuffled[:first], first)
    theta, arrived = _temper(model, theta, start.log_weights, shuffled, steps - first)
    heights = _height(model, shuffled, theta).where(arrived, -torch.inf).view(r, _ISLANDS)
    best = heights.amax(-1, keepdim=True)
    log_weights = (heights >= best - _CLEARLY).double().log().repeat_interleave(size, 1)
    return _resampled(theta.view(r, _ISLANDS * size, -1), log_weights, _ISLANDS * size), best[:, 0]


def _misfit(model: DesignModel, history: History, theta: Tensor, log_weights: Tensor) -> Tensor:
    """Return (r,): by how many nats, beyond chance, the outcomes are less likely than those that the particles make."""
    theta, designs = _resampled(theta, log_weights, _CHECKED), torch.stack([design for design, _ in history])
    shortfall = (model.simulate(theta[None], designs.unsqueeze(2))[1] - log_likelihoods(model, history, theta)).sum(0)
    return shortfall.mean(-1) - 3 * shortfall.std(-1) - 5


def _height(model: DesignModel, history: History, theta: Tensor) -> Tensor:
    """Return (r,): the mean log-density of the posterior at equally weighted particles, less a constant."""
    log_prior = model.prior.constrain(model.prior.unconstrain(theta))[1] if model.prior.continuous else 0
    return (log_likelihoods(model, history, theta).sum(0) + log_prior).mean(-1)


def _move(
    model: DesignModel, theta: Tensor, guides: Tensor, history: History, power: Tensor | float, new: int
) -> Tensor:
    """Take Metropolis steps that keep the posteriors, with the last `new` likelihoods raised to `power` (r, 1).

    Steps follow differences between guides, at many scales: these fit a ridge, and jump between modes.
    Without a prior density, the proposal is the prior itself.
    """

    def log_likelihood(theta: Tensor, rows: Tensor) -> Tensor:
        terms = log_likelihoods(model, history if len(rows) == r else select(history, rows), theta)
        return terms[:-new].sum(0) + powers[rows] * terms[-new:].sum(0)

    prior, (r, n, p), device = model.prior, theta.shape, theta.device
    powers = power * torch.ones(r, 1, dtype=torch.float64, device=device)
    z, log_prior, rows = theta, torch.zeros((), device=device), torch.arange(r, device=device)
    if prior.continuous:
        z, guides = prior.unconstrain(theta), prior.unconstrain(guides)
        log_prior = prior.constrain(z)[1]
    current, result = log_prior + log_likelihood(theta, rows), theta.clone()
    wanted, moves, reach = 3 + p, current.new_zeros(r), current.new_ones(r)  # accepted moves; the short steps' scale
    for _ in range(16 * wanted):
        if prior.continuous:
            first, second = (guides[:, torch.randperm(n, device=device)] for _ in range(2))
            jump, length = torch.rand(2, n, 1, device=device)
            proposed_z = z + (reach[:, None, None] * 0.1**length).where(jump > 0.2, 1) * (first - second)
            proposed, log_prior = prior.constrain(proposed_z)
        else:
            redraw = torch.rand(n, p, device=device) < (1 / p if prior.independent else 1)
            proposed = proposed_z = prior.sample(len(rows), n).to(theta).where(redraw, theta)
        value = log_prior + log_likelihood(proposed, rows)
        accept = (torch.rand(value.shape, device=device).log() < value - current) & (proposed != theta).any(-1)
        theta, z = proposed.where(accept[..., None], theta), proposed_z.where(accept[..., None], z)
        current, rate = value.where(accept, current), accept.double().mean(-1)
        moves, reach = moves + rate, (reach / 3).where(rate < 0.15, reach)
        if not (going := moves < wanted).all():
            result[rows] = theta
            parts = rows, theta, z, guides, current, moves, reach
            rows, theta, z, guides, current, moves, reach = (part[going] for part in parts)
            if not len(rows):
                break
    return result.index_put_((rows,), theta)


def _in_order(theta: Tensor) -> Tensor:
    return theta.take_along_dim(theta[..., :1].argsort(1), 1)


def _effective_size(log_weights: Tensor) -> Tensor:
    return 1 / log_weights.softmax(-1).square().sum(-1)


def _largest_share(log_weights: Tensor, fit: Tensor, remaining: Tensor) -> Tensor:
    """Return the largest power of the likelihood, from a geometric ladder, that at most halves the effective size."""
    least, halvings = _effective_size(log_weights + remaining * 0.5**63 * fit) / 2, torch.full_like(remaining, 63)
    for stride in (32, 16, 8, 4, 2, 1):
        enough = _effective_size(log_weights + remaining * 0.5 ** (halvings - stride) * fit) >= least
        halvings = halvings - stride * enough[:, None]
    return remaining * 0.5**halvings


def _picked(theta: Tensor, log_weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = log_weights.softmax(-1).cumsum(-1)
    index = torch.searchsorted(cumulative, uniform.to(cumulative) * cumulative[:, -1:], right=True)
    return theta.take_along_dim(index.clamp(max=theta.shape[1] - 1)[..., None], 1)


def _resampled(theta: Tensor, log_weights: Tensor, n: int) -> Tensor:
    """Systematic resampling."""
    return _picked(theta, log_weights, (torch.arange(n) + torch.rand(len(theta), 1, dtype=torch.float64)) / n)


def _check_possible(log_weights: Tensor, observation: Observation) -> None:
    if not (possible := log_weights.isfinite().any(-1)).all():
        reason = "is impossible: it has zero likelihood for all the parameters tried"
        raise _impossible(observation, int(possible.int().argmin()), reason)


def _impossible(observation: Observation, row: int, reason: str) -> ImpossibleOutcomeError:
    return ImpossibleOutcomeError(
        f"The outcome {observation.outcome[row].tolist()} at design {observation.design[row].tolist()} {reason}. "
        "Check the outcome and its units, or widen the prior or the noise."
    )
