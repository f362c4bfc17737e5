"""A monotone transform of the outcome under which it is nearer to a GP with even noise.

With t the outcome's share of its observed range, the GP is that of

    g = t + sum of a w asinh((t - e) / w),  standardised,

over the two ends e = 0 and 1, and the two widths w = 0.1 and 0.01. Each of these bends has its own strength a. A wide
one suits many outcomes near a floor or a ceiling, as with failed reactions. A narrow one is nearly a logarithm, for
outcomes that span decades. No end is a limit: both tails stay linear.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant

_ENDS, _WIDTHS = np.array([0.0, 1.0, 0.0, 1.0]), np.array([0.1, 0.1, 0.01, 0.01])
BENDS = len(_ENDS)
_SHAPES = Constant(np.stack([_ENDS, _WIDTHS]))
_SEGMENTS = 512
_TABULATED = 6.0  # standard deviations of g; beyond them the inverse is a line
_STEP = 2 * _TABULATED / _SEGMENTS


def _basis(t: Tensor) -> tuple[Tensor, Tensor]:
    """Return the functions of t that g is a sum of, and their slopes, each ``(..., 1 + BENDS)``."""
    (ends, widths), t = _SHAPES.on(t.device), t[..., None]
    scaled = (t - ends) / widths
    return torch.cat([t, widths * scaled.asinh()], -1), (1 + torch.cat([0 * t, scaled], -1).square()).rsqrt()


_GRID = Constant(np.linspace(-_TABULATED, _TABULATED, _SEGMENTS + 1))
_AROUND_AN_END = np.sinh(np.linspace(-11, 11, 2 * _SEGMENTS)) / 200
_SHARES = Constant(_basis(torch.from_numpy(np.sort(np.r_[_AROUND_AN_END, 1 + _AROUND_AN_END])))[0].T)


def standardised(coefficients: Tensor, gram: Tensor) -> Tensor:
    """Return coefficients scaled so that g has variance 1, given the covariance of the basis."""
    return coefficients * (coefficients.mT @ gram @ coefficients).rsqrt()


class Warp(NamedTuple):
    """The warps of G sets of standardised outcomes. Their coefficients are 1 and the strengths, ``(G, k, 1)``."""

    low: Tensor  # (G, 1), the least outcome
    span: Tensor  # (G, 1), their range
    centre: Tensor  # (G, 1, k), the mean of the basis over the outcomes
    gram: Tensor  # (G, k, k), its covariance

    @classmethod
    def of(cls, outcomes: Tensor) -> Self:
        """``outcomes`` is ``(G, N)``. If they are all equal, any warp leaves them at 0."""
        low, high = outcomes.aminmax(dim=-1, keepdim=True)
        span = (high - low).where(high > low, 1.0)
        basis = _basis((outcomes - low) / span)[0]
        centre = basis.mean(1, keepdim=True)
        gram = (basis - centre).mT @ (basis - centre) / outcomes.shape[-1]
        return cls(low, span, centre, gram.where((high > low)[..., None], 1.0))

    def basis(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centred basis at outcomes ``(G, n)``, and its slopes in them, each ``(G, n, k)``."""
        basis, slopes = _basis((y - self.low) / self.span)
        return basis - self.centre, slopes / self.span[..., None]

    def inverse(self, coefficients: Tensor, noise: Tensor) -> "InverseWarp":
        """Return the outcome that is expected at each g, on average over a normal noise of variance ``(G, 1)``."""
        shares, grid = _SHARES.on(noise.device), _GRID.on(noise.device).repeat(len(noise), 1)
        coefficients = standardised(coefficients, self.gram)
        known = (coefficients.mT @ shares - self.centre @ coefficients)[:, 0]
        after = torch.searchsorted(known, grid).clamp_(1, known.shape[-1] - 1)
        left, right = known.gather(1, after - 1), known.gather(1, after)
        t = shares[0].take(after - 1).lerp(shares[0].take(after), ((grid - left) / (right - left)).clamp_(0, 1))
        exact = InverseWarp.through(torch.addcmul(self.low, self.span, t))
        nodes, weights = _normal_quadrature(5).on(noise.device)
        return InverseWarp.through(weights @ exact(grid[:, None] + noise.sqrt()[..., None] * nodes[:, None]))


@dataclass(frozen=True, eq=False)
class InverseWarp:
    """For each of G GPs, a piecewise linear function from g to the outcome."""

    intercepts: Tensor  # (G, segments)
    slopes: Tensor

    @classmethod
    def through(cls, values: Tensor) -> Self:
        """Return the functions that have these values on the grid."""
        slopes = values.diff() / _STEP
        return cls(torch.addcmul(values[:, :-1], slopes, _GRID.on(values.device)[:-1], value=-1), slopes)

    def __call__(self, g: Tensor) -> Tensor:
        """``(G, ...)`` gives the same shape."""
        flat = g.flatten(1)
        segment = flat.detach().add(_TABULATED).div_(_STEP).long().clamp_(0, _SEGMENTS - 1)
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
