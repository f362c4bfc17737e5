"""The derivatives of the worst case, from the conditions that hold at its optimum.

The worst case V depends on the values v, the reference p, the radius r and the total mass of q, which is 1. With
s = (b - v) / lam, its gradients in those four are

    q = p phi*'(s),    -lam phi*(s),    -lam,    b

Its Hessian is how these move while q keeps its mass and spends the radius. Every formula is a plain torch expression
in the solution, so it can be batched and differentiated again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phidro.divergences.divergence import CVaR, Divergence, TotalVariation, is_power
from phidro.divergences.trimming import LEAST_KEPT

_NEAR = 1e-5  # of a ratio q / p: how near a kink of phi it counts as on it. Rounding to float32 stays within this.


class Change(NamedTuple):
    """A tensor for each argument of V, or for its gradient in that argument. ``None`` stands for 0."""

    values: Any  # (..., n)
    reference: Any  # (..., n)
    radius: Any  # (...)
    mass: Any  # (...)


@dataclass(frozen=True)
class Optimum:
    """The arguments of a worst case that is a minimum, and its solution."""

    divergence: Divergence
    values: Tensor
    reference: Tensor
    radius: Tensor | float
    weights: Tensor
    lam: Tensor
    b: Tensor

    def gradient(self, scale: Tensor, needed: Sequence[bool]) -> Change:
        """Return a multiple of the gradient, in those of v, p and r that are needed."""
        return Change(
            scale[..., None] * self.weights if needed[0] else None,
            scale[..., None] * self._by_reference if needed[1] else None,
            self._by_radius(scale) if needed[2] else None,
            None,
        )

    def slope(self, change: Change) -> Tensor:
        """Return the product of the gradient and a change in v, p and r."""
        total = torch.zeros_like(self.b)
        if change.values is not None:
            total = total + (self.weights * change.values).sum(-1)
        if change.reference is not None:
            total = total + (self._by_reference * change.reference).sum(-1)
        return total if change.radius is None else total + self._by_radius(change.radius)

    def hessian(self, change: Change, whole: bool) -> Change:
        """Return the product of the Hessian and a change. Unless ``whole``, only that of the weights is wanted."""
        dv = torch.zeros_like(self.values) if change.values is None else change.values
        rest = None
        if whole or any(each is not None for each in change[1:]):
            zero = torch.zeros_like(self.b)
            dr, dm = ((zero if each is None else each)[..., None] for each in change[2:])
            rest = zero[..., None] if change.reference is None else change.reference, dr, dm
        return self._cvar_hessian(dv, rest) if isinstance(self.divergence, CVaR) else self._phi_hessian(dv, rest)

    def _phi_hessian(self, dv: Tensor, rest: tuple[Tensor, Tensor, Tensor] | None) -> Change:
        """A weight moves by p phi*'' ds, where lam ds = level + tilt v - dv: a regression of dv on v.

        On a kink of phi*, s is pinned and the weight is free. One such context sets the level, and two set the tilt
        too; their weights then make up whatever the others leave of the mass and the radius.
        """
        v, p, q, lam = self.values, self.reference, self.weights, self._lam
        ratios = q / p.where(p > 0, 1.0)
        curvature = _curvature(self.divergence, ratios.where(q > 0, 1.0))
        smooth = (curvature < math.inf) & (p > 0) & self._regular
        stiffness = p * curvature.where(smooth & (q > 0), 0.0)
        shares = levers = stiffness
        if may_pin := rest is not None or self.divergence.reaches_zero_weights or not is_power(self.divergence):
            pinned = q.where(~smooth, 0.0)
            one = (held := pinned > 0).any(-1, keepdim=True)
            two = v.where(held, -math.inf).amax(-1, keepdim=True) > v.where(held, math.inf).amin(-1, keepdim=True)
            shares, levers = pinned.where(one, stiffness), pinned.where(two, stiffness) * self._regular

        shares = shares / (total := _nonzero(_sum(shares)))
        centre, drift = _sum(shares * v), _sum(shares * dv)
        v, dv = v - centre, dv - drift
        lever = levers * v
        lever = lever / (spread := _nonzero(_sum(lever * v)))
        tilt = _sum(lever * dv)
        if rest is None:
            dq = stiffness * (tilt * v - dv) / lam
            return Change(dq - lever * _sum(v * dq) - shares * _sum(dq) if may_pin else dq, None, None, None)

        (dp, dr, dm), s, offset = rest, self._s, self.b[..., None] - centre
        conjugate = self.divergence.conjugate(s) * self._regular
        ratios = (
            ratios.where(p > 0, _elementwise(self.divergence.conjugate)(s).nan_to_num()) * (self.lam > 0)[..., None]
        )
        mass = dm - _sum(ratios * dp)  # what the contexts must gain beyond the change in p
        moment = (offset * mass - lam * (dr - _sum((ratios * s - conjugate) * dp))) * self._regular  # and its moment
        level, tilt = lam * mass / total * ~one, tilt + lam * moment / spread * ~two
        lam_ds = level + tilt * v - dv
        dq = stiffness * lam_ds / lam
        dq = dq + lever * (moment - _sum(v * dq)) + shares * (mass - _sum(dq)) + ratios * dp
        dlam, db = lam * tilt, level + drift + offset * tilt
        return Change(dq, -conjugate * dlam - ratios * lam_ds, -dlam[..., 0], db[..., 0])

    def _cvar_hessian(self, dv: Tensor, rest: tuple[Tensor, Tensor, Tensor] | None) -> Change:
        """The contexts below the value at risk have the weights p / (1 - r), and those at it have what is left."""
        if rest is None:
            return Change(torch.zeros_like(dv), None, None, None)
        (dp, dr, dm), p, q, kept, gradient = rest, self.reference, self.weights, self._kept, self._by_reference
        below = self.values < self.values.where(q > 0, -math.inf).amax(-1, keepdim=True)
        shares = q * ~below / _sum(q * ~below)
        dq, db = below * (dp + p * dr / kept) / kept, _sum(shares * dv)
        dg = (below * (dv - db) + gradient * dr) / kept
        dlam = (self.lam[..., None] * dr - _sum(gradient * dp + p * dg)) / kept
        return Change(dq + shares * (dm - _sum(dq)), dg, -dlam[..., 0], db[..., 0])

    def _by_radius(self, scale: Tensor) -> Tensor:
        return -scale * self.lam.where((self.lam < math.inf) | (scale != 0), 0.0)

    @cached_property
    def _by_reference(self) -> Tensor:
        excess = self.values - self.b[..., None]
        if isinstance(self.divergence, CVaR):
            return excess.where(excess < 0, 0.0) / self._kept
        limit = excess * (self.lam > 0)[..., None]
        return limit.where(~self._regular, -self._lam * self.divergence.conjugate(self._s))

    @cached_property
    def _regular(self) -> Tensor:
        """Whether lam is neither of its limits, at which q is p or lies on the minimum."""
        return ((self.lam > 0) & (self.lam < math.inf))[..., None]

    @cached_property
    def _lam(self) -> Tensor:
        return self.lam[..., None].where(self._regular, 1.0)

    @cached_property
    def _s(self) -> Tensor:
        """Rounding can leave a context beyond the pole of phi*, and one out of reach would overflow."""
        s = ((self.b[..., None] - self.values).double() / self._lam).where(self._regular, 0.0)
        excess = (s - min(self.divergence.slope_at_infinity - 1e-15, 500)).clamp(min=0).detach()
        return s - (excess if self.divergence.reaches_zero_weights else excess * (self.reference == 0))

    @cached_property
    def _kept(self) -> Tensor:
        return (1 - self.radius + torch.zeros_like(self.b, dtype=torch.float64)).clamp(min=LEAST_KEPT)[..., None]


def _curvature(divergence: Divergence, ratios: Tensor) -> Tensor:
    """Return phi*'' = 1 / phi'' at positive ratios q / p. It is infinite where phi is straight, and 0 at a kink."""
    if is_power(divergence):
        return ratios ** (2 - divergence.k) / divergence.scale
    if type(divergence) is TotalVariation:
        return torch.where((ratios - 1).abs() > _NEAR, math.inf, 0.0)
    slope = _elementwise(divergence.phi)
    bend, jump = _elementwise(slope)(ratios), slope(ratios * (1 + _NEAR)) - slope(ratios * (1 - _NEAR))
    smooth = jump <= 4 * _NEAR * ratios * bend + 1e-12
    return torch.where(bend > 0, 1 / bend.where(bend > 0, 1.0), math.inf).where(smooth, 0.0)


def _elementwise(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return the derivative of an elementwise function."""
    return torch.func.grad(lambda x: function(x).sum())


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _nonzero(x: Tensor) -> Tensor:
    return x.where(x > 0, 1.0)
