"""Posteriors from a weighted sample of parameters, with importance sampling where few prior draws explain an outcome.

Which outcomes get a proposal, and what it is, depends on a pilot sample alone. A choice that looked at the true
parameter, or at the samples that are then weighed, would spoil the bounds.

Axes: c designs, n outcomes of each, m parameter vectors, p entries of one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.design.estimators.mixture import Mixture, fit_mixture
from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.prior import VectorPrior

_PRIOR_SHARE = 0.1  # of each proposal: it caps the importance weights where the mixture misses a mode
_WITNESSES = 32  # pilot draws, the likeliest, that a proposal is checked against


class Posteriors(NamedTuple):
    """What one inner sample says about the posterior after each outcome."""

    log_evidence: Tensor  # (c, n)
    information: Tensor  # (c, n), KL(posterior || prior)
    mean: Tensor  # (c, n, k), of the model's quantities
    variance: Tensor  # (c, n, k)

    def replaced(self, where: tuple[Tensor, ...], rows: "Posteriors") -> "Posteriors":
        """Return a copy with r posteriors, (r, 1, ...), put in at the r given places."""
        return Posteriors(*(old.index_put(where, new.squeeze(1)) for old, new in zip(self, rows, strict=True)))


def weigh(model: DesignModel, y: Tensor, design: Tensor, theta: Tensor, log_weights: Tensor) -> Posteriors:
    """Weigh parameters (c, m, p), which stand for the prior with log_weights (m,) or (c, m), by each outcome."""
    values = model.quantities(theta)
    origin, log_weights = values[:, :1], log_weights.expand(theta.shape[:2]).unsqueeze(1)
    centred = values - origin  # keeps the second moments from cancelling
    features, blocks = torch.cat([centred, centred**2], -1), []
    for table in model.log_likelihood_table(y, theta, design):
        joint = table + log_weights
        peak = joint.detach().amax(-1, keepdim=True)
        joint = joint.sub_(peak.nan_to_num(neginf=0.0)).clamp_(min=-200)  # so that 0 ln 0 is 0, with no denormals
        mass = joint.exp()
        gained = torch.linalg.vecdot(mass, joint - log_weights.nan_to_num(neginf=0.0)).unsqueeze(-1)
        blocks.append(torch.cat([peak, gained, mass.sum(-1, keepdim=True), mass @ features], -1))
    k = values.shape[-1]
    peak, gained, total, first, second = torch.cat(blocks, 1).split([1, 1, 1, k, k], -1)
    information, mean = gained / total - total.log(), first / total
    return Posteriors((peak + total.log())[..., 0], information[..., 0], origin + mean, second / total - mean**2)


def narrow_posteriors(
    model: DesignModel, y: Tensor, design: Tensor, truth: Tensor, pilot: Tensor
) -> Iterator[tuple[tuple[Tensor, Tensor], Posteriors, Posteriors]]:
    """Yield places among the outcomes (c, n, ...) where a proposal beats the prior, with the own and other posteriors.

    design: (c, d); truth: (c, n, p), the source of each outcome; pilot: (c, m, p), as large as the inner samples.
    """
    m = pilot.shape[1]
    draws, modes = round((32 * m) ** 0.5), max(1, round(m ** (1 / 3) / 2))
    z = model.prior.unconstrain(pilot[:, : max(512, m // 2)])
    size, q = z.shape[1:]
    middle = z.median(1, keepdim=True).values
    spread = (z - middle)[0].abs().median(0).values
    z = torch.cat([z, middle + 2 * (z[:, : size // 2] - middle)], 1)  # the stretched copy reaches into the tails
    effective, starts, witnesses = _scout(_Targets(model, y, design), z, size, modes)

    hard = (effective * m / size < m**0.5).nonzero()
    for rows in hard.split(fitting(modes * q * max(draws, q * q) // 8, y)) if len(hard) else ():
        i, j = rows.unbind(-1)
        targets = _Targets(model, y[i, j, None], design[i])
        with torch.no_grad():
            mixture = fit_mixture(targets.log_density, z[i[:, None], starts[i, j]], spread / 4)
            better = _variance_ratio(targets, mixture, z[i[:, None], witnesses[i, j]], size) < draws / m
        if better.any():
            i, j = i[better], j[better]
            targets = replace(targets, y=targets.y[better], design=targets.design[better])
            yield (i, j), *_weigh_draws(targets, mixture.select(better), truth[i, j, None], draws)


@dataclass(frozen=True)
class _Targets:
    """The unnormalised posteriors after outcomes y (r, n, ...), in the prior's unconstrained coordinates."""

    model: DesignModel
    y: Tensor
    design: Tensor

    def log_density(self, rows: Tensor, z: Tensor) -> Tensor:
        theta, log_prior = self.model.prior.place(z)
        return log_prior + self.model.log_likelihood(self.y[rows], theta, self.design[rows, None])


@dataclass(frozen=True)
class Proposal:
    """A mixture for each of r posteriors, with a share of the prior."""

    prior: VectorPrior
    mixture: Mixture

    def sample(self, n: int) -> Tensor:
        """Draw (r, n, q)."""
        z = self.mixture.sample(n)
        fallback = torch.rand(z.shape[:2], device=z.device) < _PRIOR_SHARE
        if fallback.any():
            z[fallback] = self.prior.unconstrain(self.prior.sample(int(fallback.sum()))).to(z)
        return z

    def log_weights(self, z: Tensor, log_prior: Tensor) -> Tensor:
        """Return ln(prior / proposal) at z."""
        return -(_PRIOR_SHARE + (1 - _PRIOR_SHARE) * (self.mixture.log_prob(z) - log_prior).exp()).log()

    @torch.no_grad()
    def around(self, truth: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Return parameters (r, n, p), of which the truth (r, 1, p) is the first, and their `log_weights`."""
        z = self.sample(n)
        z[:, :1] = self.prior.unconstrain(truth)
        theta, log_prior = self.prior.place(z)
        theta[:, :1], log_prior[:, :1] = truth, log_prior[:, :1].clamp(min=self.prior.floor)
        return theta, self.log_weights(z, log_prior)


@torch.no_grad()
def _scout(targets: _Targets, z: Tensor, size: int, modes: int) -> tuple[Tensor, ...]:
    """For each outcome, return the effective number of the first `size` points z (c, m, q), which are prior draws,
    the indices of the points nearest the posterior's modes, and those of the likeliest draws."""
    theta, log_prior = targets.model.prior.place(z)
    blocks = [
        (
            1 / table[..., :size].softmax(-1).square().sum(-1).nan_to_num(nan=1.0),
            (table + log_prior[:, None]).topk(modes, sorted=False).indices,
            table[..., :size].topk(min(_WITNESSES, size), sorted=False).indices,
        )
        for table in targets.model.log_likelihood_table(targets.y, theta, targets.design)
    ]
    return tuple(torch.cat(part, 1) for part in zip(*blocks, strict=True))


def _variance_ratio(targets: _Targets, mixture: Mixture, witnesses: Tensor, size: int) -> Tensor:
    """Estimate the mean square of the evidence's terms under the proposal, over that under the prior: (r,).

    Draws from the proposal see the peak, which prior draws may miss. The likeliest of `size` prior draws, the
    witnesses, see the ridges and modes that the proposal misses. Each integral is the larger of what the two see.
    """
    n, source = witnesses.shape[1], Proposal(targets.model.prior, mixture)
    z = torch.cat([source.sample(n), witnesses], 1)
    theta, log_prior = source.prior.place(z)
    weight = source.log_weights(z, log_prior).exp()
    log_likelihood = targets.model.log_likelihood(targets.y, theta, targets.design[:, None])
    square = (2 * log_likelihood.where(weight > 0, -torch.inf)).softmax(-1)
    terms = square * torch.cat([weight[:, :n] / n, torch.full_like(weight[:, n:], 1 / size)], 1)
    proposal, prior = (part.unflatten(1, (2, n)).sum(-1).amax(-1) for part in (terms * weight, terms))
    return (proposal / prior).nan_to_num(nan=0.0)


def _weigh_draws(targets: _Targets, mixture: Mixture, truth: Tensor, n: int) -> tuple[Posteriors, Posteriors]:
    """Weigh two samples of size n from the proposal. In the own sample, the truth (r, 1, p) takes one draw's place."""
    model, y, design = targets.model, targets.y, targets.design
    theta, log_weights = Proposal(model.prior, mixture).around(truth, 2 * n)
    log_weights = log_weights - math.log(n)
    with torch.no_grad():
        other = weigh(model, y, design, theta[:, n:], log_weights[:, n:])
    return weigh(model, y, design, theta[:, :n], log_weights[:, :n]), other
