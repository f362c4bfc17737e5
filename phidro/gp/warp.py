"""A monotone transform of the outcome under which it is nearer to a GP with even noise.

With t the outcome's share of its observed range, and w a tenth, the GP is that of

    g = t + w (a asinh(t / w) + b asinh((t - 1) / w)),  standardised.

A large strength a suits many outcomes near a floor, as with failed reactions, and b a ceiling. Neither is a limit: both
tails stay linear.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant

_WIDTH = 0.1  # of the range of the outcomes: how near an end they count as piled up
_SEGMENTS = 512
_TABULATED = 6.0  # standard deviations of g; beyond them the inverse is a line
_STEP = 2 * _TABULATED / _SEGMENTS


def _basis(t: Tensor) -> Tensor:
    """Return the three functions of t that g is a sum of, ``(..., 3)``."""
    return torch.stack([t, _WIDTH * (t / _WIDTH).asinh(), _WIDTH * ((t - 1) / _WIDTH).asinh()], -1)


def _basis_slopes(t: Tensor) -> Tensor:
    return (1 + (torch.stack([0 * t, t, t - 1], -1) / _WIDTH).square()).rsqrt()


_GRID = Constant(np.linspace(-_TABULATED, _TABULATED, _SEGMENTS + 1))
_SHARES = Constant(_basis(torch.from_numpy(0.5 + np.sinh(np.linspace(-7, 7, 4 * _SEGMENTS)) / 4)).T)


class Warp(NamedTuple):
    """The warps of G sets of standardised outcomes. Their coefficients are (1, a, b), ``(G, 3, 1)``."""

    low: Tensor  # (G, 1), the least outcome
    span: Tensor  # (G, 1), their range
    centre: Tensor  # (G, 1, 3), the mean of the basis over the outcomes
    gram: Tensor  # (G, 3, 3), its covariance

    @classmethod
    def of(cls, outcomes: Tensor) -> Self:
        """``outcomes`` is ``(G, N)``. If they are all equal, any warp leaves them at 0."""
        low, high = outcomes.aminmax(dim=-1, keepdim=True)
        span = (high - low).where(high > low, 1.0)
        basis = _basis((outcomes - low) / span)
        centre = basis.mean(1, keepdim=True)
        gram = (basis - centre).mT @ (basis - centre) / outcomes.shape[-1]
        return cls(low, span, centre, gram.where((high > low)[..., None], 1.0))

    def basis(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centred basis at outcomes ``(G, k)``, and its slopes in them, each ``(G, k, 3)``."""
        t = (y - self.low) / self.span
        return _basis(t) - self.centre, _basis_slopes(t) / self.span[..., None]

    def standardised(self, coefficients: Tensor) -> Tensor:
        """Return coefficients scaled so that g has variance 1."""
        return coefficients * (coefficients.mT @ self.gram @ coefficients).rsqrt()

    def inverse(self, coefficients: Tensor, noise: Tensor) -> "InverseWarp":
        """Return the outcome that is expected at each g, on average over a normal noise of variance ``(G, 1)``.

        No data say how the warp goes on above the best outcome. There it is never steeper than the outcome's standard
        deviation for each one of g, so that it does not magnify a GP's overshoot into a promise.
        """
        shares, coefficients, high = _SHARES.on(noise.device), self.standardised(coefficients), self.low + self.span
        top, slope = ((each @ coefficients)[:, 0] for each in self.basis(high))
        grid = _GRID.on(noise.device) + top.remainder(_STEP)  # so that the kink at the best outcome is on a node
        known = (coefficients.mT @ shares - self.centre @ coefficients)[:, 0]
        after = torch.searchsorted(known, grid).clamp_(1, known.shape[-1] - 1)
        left, right = known.gather(1, after - 1), known.gather(1, after)
        t = shares[0].take(after - 1).lerp(shares[0].take(after), ((grid - left) / (right - left)).clamp_(0, 1))
        y = torch.addcmul(self.low, self.span, t)
        exact = InverseWarp.through(grid, y.minimum(torch.addcmul(high, slope.clamp(max=1), y - high)))
        nodes, weights = _normal_quadrature(5).on(noise.device)
        return InverseWarp.through(grid, weights @ exact(grid[:, None] + noise.sqrt()[..., None] * nodes[:, None]))


@dataclass(frozen=True, eq=False)
class InverseWarp:
    """For each of G GPs, a piecewise linear function from g to the outcome."""

    intercepts: Tensor  # (G, segments)
    slopes: Tensor
    offsets: Tensor  # (G, 1), the position of g = 0 among the segments

    @classmethod
    def through(cls, grid: Tensor, values: Tensor) -> Self:
        """Return the functions that have these values at evenly spaced g."""
        slopes = values.diff() / _STEP
        return cls(torch.addcmul(values[:, :-1], slopes, grid[:, :-1], value=-1), slopes, grid[:, :1] / -_STEP)

    def __call__(self, g: Tensor) -> Tensor:
        """``(G, ...)`` gives the same shape."""
        flat = g.flatten(1)
        segment = self.offsets.add(flat.detach(), alpha=1 / _STEP).long().clamp_(0, _SEGMENTS - 1)
        return self.intercepts.gather(1, segment).addcmul_(self.slopes.gather(1, segment), flat).view(g.shape)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the outcome where g is normal."""
        nodes, weights = _normal_quadrature(15).on(mean.device)
        values = self(mean[..., None] + variance.clamp(min=1e-300).sqrt()[..., None] * nodes)
        return (expected := values @ weights), (values - expected[..., None]).square() @ weights


@cache
def _normal_quadrature(n: int) -> Constant:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n)
    return Constant(np.stack([nodes, weights / weights.sum()]))
