"""A particle posterior: tempered reweighting, resampling and Metropolis moves (sequential Monte Carlo)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.prior import Particles
from phidro.design.model.quasi_random import sobol

_MAX_STAGES = 200  # each moves the posterior by about one standard deviation
_MAX_SEARCHES = 64


class Observation(NamedTuple):
    """One experiment: its design (d,) and what was seen."""

    design: Tensor
    outcome: Tensor


History = tuple[Observation, ...]
"""The experiments so far, oldest first."""


@dataclass(frozen=True)
class ParticlePosterior:
    """Weighted particles for the posterior after a history. A prior on few enough values is kept exactly."""

    model: DesignModel
    history: History
    theta: Tensor  # (n, p)
    log_weights: Tensor  # (n,)

    @classmethod
    def from_prior(cls, model: DesignModel, particles: int, device: torch.device) -> "ParticlePosterior":
        if (finite := model.prior.finite) is not None:
            return cls(model, (), finite.atoms.to(device), finite.weights.log().to(device))
        theta = model.prior.draw(sobol(1, particles, model.prior.size))[0].to(device)
        return cls(model, (), theta, theta.new_zeros(particles, dtype=torch.float64))

    def as_distribution(self) -> Particles:
        finite = self.model.prior.finite
        order = self.theta[:, 0].argsort()  # evenly spread picks then cover the first parameter evenly
        return Particles(self.theta[order], self.log_weights[order].softmax(0), finite is None or finite.sampled)

    @torch.no_grad()
    def update(self, observation: Observation) -> "ParticlePosterior":
        """Bring the observation in by stages, each as large as leaves half of the particles effective."""
        history, exact = (*self.history, observation), self.model.prior.finite is not None
        theta, log_weights, n = self.theta, self.log_weights, len(self.theta)
        fit = self._log_likelihood(theta, (observation,), 1.0)
        if not exact and fit.isfinite().sum() < n / 8:
            theta, log_weights, fit = self._search(observation)
        if not (log_weights + fit).isfinite().any():
            raise _impossible(observation, "is impossible: it has zero likelihood for all the parameters tried")
        if exact or (len(theta) == n and _effective_size(log_weights + fit) >= n / 2):
            return replace(self, history=history, theta=theta, log_weights=(log_weights + fit).log_softmax(0))
        power = 0.0
        for _ in range(_MAX_STAGES):
            share = _largest_share(log_weights, fit, 1 - power)
            power = 1.0 if share == 1 - power else power + share
            chosen = theta[_resample(log_weights + share * fit, n)]
            theta, log_weights = self._move(chosen, theta, history, power), log_weights.new_zeros(n)
            if power == 1:
                return replace(self, history=history, theta=theta, log_weights=log_weights)
            fit = self._log_likelihood(theta, (observation,), 1.0)
        raise _impossible(observation, "is all but impossible: it lies hundreds of standard deviations from the model")

    def _search(self, observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """Pool more particles when most are ruled out altogether, which no tempering can soften."""
        theta, n = self.theta[_resample(self.log_weights, len(self.theta))], len(self.theta)
        pool, fits = [theta], [self._log_likelihood(theta, (observation,), 1.0)]
        while len(pool) < _MAX_SEARCHES and torch.cat(fits).isfinite().sum() < n / 8:
            pool.append(
                self._move(pool[-1], theta, self.history, 1.0) if self.history else self.model.prior.sample(n).to(theta)
            )
            fits.append(self._log_likelihood(pool[-1], (observation,), 1.0))
        return torch.cat(pool), self.log_weights.new_zeros(n * len(pool)), torch.cat(fits)

    def _move(self, theta: Tensor, guides: Tensor, history: History, power: float) -> Tensor:
        """Take Metropolis steps that keep the posterior, with the last likelihood raised to `power`.

        Steps follow differences between guides, at many scales: these fit a ridge, and jump between modes.
        Without a prior density, the proposal is the prior itself.
        """
        prior, (n, p) = self.model.prior, theta.shape
        z, log_prior = theta, torch.zeros(n, device=theta.device)
        if prior.continuous:
            z, guides = prior.unconstrain(theta), prior.unconstrain(guides)
            log_prior = prior.constrain(z)[1]
        current = log_prior + self._log_likelihood(theta, history, power)
        wanted, moves, reach = 3 + p, 0.0, 1.0  # accepted moves per particle, and the scale of the short steps
        for _ in range(16 * wanted):
            if prior.continuous:
                first, second = guides[torch.randint(len(guides), (2, n), device=z.device)]
                jump, length = torch.rand(2, n, 1, device=z.device)
                proposed_z = z + (reach * 0.1**length).where(jump > 0.2, 1) * (first - second)
                proposed, log_prior = prior.constrain(proposed_z)
            else:
                redraw = torch.rand(n, p, device=z.device) < (1 / p if prior.independent else 1)
                proposed = proposed_z = prior.sample(n).to(theta).where(redraw, theta)
            value = log_prior + self._log_likelihood(proposed, history, power)
            accept = (torch.rand(n, device=z.device).log() < value - current) & (proposed != theta).any(-1)
            theta, z = proposed.where(accept[:, None], theta), proposed_z.where(accept[:, None], z)
            current, rate = value.where(accept, current), accept.double().mean().item()
            moves, reach = moves + rate, reach / 3 if rate < 0.15 else reach
            if moves >= wanted:
                break
        return theta

    def _log_likelihood(self, theta: Tensor, history: History, power: float) -> Tensor:
        designs, outcomes = (torch.stack(part).unsqueeze(1) for part in zip(*history, strict=True))
        size = fitting(outcomes.numel(), outcomes)
        terms = torch.cat([self.model.log_likelihood(outcomes, block[None], designs) for block in theta.split(size)], 1)
        return terms[:-1].sum(0) + power * terms[-1]


def _effective_size(log_weights: Tensor) -> Tensor:
    return 1 / log_weights.softmax(-1).square().sum(-1)


def _largest_share(log_weights: Tensor, fit: Tensor, remaining: float) -> float:
    """Return the largest power of the likelihood, from a geometric ladder, that at most halves the effective size."""
    shares = remaining * 0.5 ** torch.arange(64, dtype=torch.float64, device=fit.device)
    sizes = _effective_size(log_weights + shares[:, None] * fit)
    return shares[(sizes >= sizes[-1] / 2).int().argmax()].item()


def _resample(log_weights: Tensor, n: int) -> Tensor:
    """Systematic resampling."""
    cumulative = log_weights.softmax(0).cumsum(0)
    points = (torch.arange(n, dtype=torch.float64) + torch.rand((), dtype=torch.float64)).to(cumulative) / n
    return torch.searchsorted(cumulative, points * cumulative[-1], right=True).clamp(max=len(log_weights) - 1)


def _impossible(observation: Observation, reason: str) -> ValueError:
    return ValueError(
        f"The outcome {observation.outcome.tolist()} at design {observation.design.tolist()} {reason}. "
        "Check the outcome and its units, or widen the prior or the noise."
    )
