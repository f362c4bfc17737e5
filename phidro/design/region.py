"""The designs that may be chosen: a box with linear constraints and whole numbers, or a list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phidro.design.model.likelihood import DesignModel
from phidro.design.model.probes import probe
from phidro.design.model.quasi_random import sobol
from phidro.seeding import seeded

Constraints = tuple[Tensor, Tensor]
"""A matrix A (k, d) and limits b (k,), which ask for A @ design <= b."""

_SLACK = 1e-10  # as a distance in the unit box
_PROJECTIONS = 2000
_NEIGHBOURS = 3


@dataclass(frozen=True)
class DesignSpace:
    """Either a box, whose points are its lower and upper corner, or a list of candidates."""

    points: Tensor  # (n, d)
    box: bool
    integer: Tensor  # (d,), whether each entry is a whole number
    limits: Constraints | None = None  # in the unit box, with rows of length 1

    @classmethod
    def checked(
        cls,
        model: DesignModel,
        bounds: Tensor | None,
        candidates: Tensor | None,
        constraints: Constraints | None = None,
        integer: Sequence[int] = (),
    ) -> Self:
        """Check the space, and the likelihood across it."""
        if candidates is not None and bounds is None:
            candidates = model.as_design(candidates, "candidates")
            if candidates.ndim != 2:
                raise ValueError(f"candidates has shape {tuple(candidates.shape)}; give one design per row, (n, d).")
            if constraints is not None or len(integer):
                raise ValueError("constraints and integer go with bounds; list only the candidates that are allowed.")
            space = cls(candidates.detach(), False, torch.zeros_like(candidates[0], dtype=torch.bool))
        elif bounds is not None and candidates is None:
            bounds = model.as_design(bounds, "bounds")
            space = cls._box(bounds.detach().to(model.dtype(bounds)), constraints, integer)
        else:
            raise ValueError("Give either bounds (2, d) or candidates (n, d).")
        with seeded(0):
            probe(model, space.spread(32))
        return space

    def repeated(self, length: int) -> Self:
        """Return the box of several designs, one after another."""
        limits = self.limits and (torch.block_diag(*[self.limits[0]] * length), self.limits[1].repeat(length))
        return type(self)(self.points.repeat(1, length), True, self.integer.repeat(length), limits)

    def spread(self, n: int) -> Tensor:
        """Return up to n designs from Sobol points in the box, or all the candidates."""
        if not self.box:
            return self.points
        tries = (
            max(16 * n, 4096) if self.limits is not None and self.integer.any() else n
        )  # rounding breaks many constraints
        designs = self._placed(sobol(1, tries, self.points.shape[1])[0].to(self.points.device))
        if not len(designs := designs[self._holds(designs)][:n]):
            raise ValueError(
                "No design was found that meets the bounds and constraints; check them, or list candidates."
            )
        return designs

    def nearest(self, designs: Tensor, otherwise: Tensor) -> Tensor:
        """Return allowed designs near these (..., d), or the others where rounding has broken a constraint."""
        if self.limits is None and not self.integer.any():
            return designs.clamp(*self.points)
        designs = self._placed(self._unit(designs))
        return designs.where(self._holds(designs)[..., None], otherwise)

    def neighbours(self, designs: Tensor, step: float) -> Tensor:
        """Return each design (..., d), and then some that are about a share of the box away, as (..., k, d)."""
        here, d = designs.unsqueeze(-2), designs.shape[-1]
        noise = torch.randn(*designs.shape[:-1], _NEIGHBOURS, d).to(designs)
        moves = step * noise * self.points.diff(dim=0)
        if self.integer.any():  # a short step would always be rounded away, so about two entries go further
            moves = moves + noise.sign() * (self.integer & (torch.rand(noise.shape) < 2 / (d + 1)).to(self.integer))
        return torch.cat([here, self.nearest(here + moves, here)], -2)

    @classmethod
    def _box(cls, bounds: Tensor, constraints: Constraints | None, integer: Sequence[int]) -> Self:
        if bounds.ndim != 2 or len(bounds) != 2 or (bounds[0] > bounds[1]).any():
            raise ValueError(f"bounds is {bounds.tolist()}; give a row of lower and a row of upper limits, (2, d).")
        d, integer = bounds.shape[1], torch.as_tensor(integer).reshape(-1).tolist()
        whole = torch.tensor([i in integer for i in range(d)], device=bounds.device)
        if any(type(i) is not int or not 0 <= i < d for i in integer) or (bounds != bounds.round())[:, whole].any():
            raise ValueError(
                f"integer is {integer}; give indices below {d}, of entries whose bounds are whole numbers."
            )
        if constraints is None:
            return cls(bounds, True, whole)
        matrix, most = (torch.as_tensor(part, dtype=torch.float64, device=bounds.device) for part in constraints)
        if most.ndim != 1 or matrix.shape != (len(most), d) or not (matrix.isfinite().all() and most.isfinite().all()):
            raise ValueError(f"constraints must be a finite matrix (k, {d}) and k finite limits.")
        rows = matrix * bounds.diff(dim=0)
        lengths = rows.norm(dim=-1).clamp(min=1e-30)
        return cls(bounds, True, whole, (rows / lengths[:, None], (most - matrix @ bounds[0].double()) / lengths))

    def _unit(self, designs: Tensor) -> Tensor:
        return ((designs.double() - self.points[0]) / self.points.diff(dim=0)[0]).nan_to_num(0.0, 0.0, 0.0)

    def _holds(self, designs: Tensor) -> Tensor:
        if self.limits is None:
            return torch.ones_like(designs[..., 0], dtype=torch.bool)
        slack = max(10 * _SLACK, 8 * torch.finfo(designs.dtype).eps)
        return (self._unit(designs) @ self.limits[0].T <= self.limits[1] + slack).all(-1)

    def _placed(self, unit: Tensor) -> Tensor:
        unit = unit.clamp(0, 1) if self.limits is None else _projected(unit, *self.limits)
        designs = self.points[0].lerp(self.points[1], unit.to(self.points))
        return designs.round().where(self.integer, designs)


def _projected(points: Tensor, matrix: Tensor, most: Tensor) -> Tensor:
    """Return the nearest points of the unit box that meet the constraints, by ascent on the multipliers."""
    rate = 1 / torch.linalg.matrix_norm(matrix, 2).square().clamp(min=1)
    prices = ahead = points.new_zeros(*points.shape[:-1], len(most))
    for step in range(_PROJECTIONS):
        projected = (points - ahead @ matrix).clamp(0, 1)
        earlier, prices = prices, (ahead + rate * (projected @ matrix.T - most)).clamp(min=0)
        if ((prices - ahead).abs() <= rate * _SLACK).all():
            break
        # Momentum, which is dropped when it overshoots.
        onward = ((prices - ahead) * (prices - earlier)).sum(-1, keepdim=True) > 0
        ahead = prices + onward * step / (step + 3) * (prices - earlier)
    return projected
