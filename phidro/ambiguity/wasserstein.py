"""The Wasserstein ball of order 1, in which the adversary pays for how far it moves the mass.

With the costs C, the worst case has a dual in one variable, the price lam of a unit of distance:

    min E_q[v] = max over lam >= 0 of  E_p[ min_j (v_j + lam C_ij) ] - lam radius

At a given price each context sends all its mass to one target. That plan is a line in lam, and the dual is the least of
these lines. The search keeps a plan that overspends and one that does not, and tries the price at which their lines
cross. If no plan is better there, a mixture of the two spends the radius exactly and is optimal.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import torch
from torch import Tensor

from phidro.ambiguity.ball import Ball, Matrix, Reweighting
from phidro.ambiguity.moves import LineMoves, Moves, RegionMoves
from phidro.devices import sum_by_index
from phidro.divergences import ConvergenceError, Divergence, as_divergence, as_numbers, check_radius, opaque
from phidro.memory import block_entries

_MAX_STEPS = 200  # each step about halves the breaks that are left, and 30 are rare
_TOLERANCE = 1e-14  # of a row's range: a plan that is better by less is the same plan
_MOST_PAIRS = 2**15  # of a source and a target, up to which a study tries every move


class WassersteinBall(Ball):
    """All distributions over the contexts that moving the reference's mass a mean distance of ``radius`` can make.

    Unlike most φ-balls it reaches contexts of zero weight, so list every context that could occur. It is immutable.

    Args:
        contexts: ``(n_contexts, d_c)``, in the units of the model's inputs.
        radius: The size of the ball, in the units of the cost; 0 gives the plain mean.
        weights: ``(n_contexts,)``, relative, so counts are fine. Equal by default.
        cost: ``(n_contexts, n_contexts)``, of moving a unit of mass from each row's context to each column's. By
            default the Euclidean distance. ``(d_c,)`` gives that distance once each column is multiplied by a number.
    """

    def __init__(
        self,
        contexts: Matrix,
        radius: float,
        weights: Tensor | Sequence[float] | None = None,
        cost: Matrix | Sequence[float] | None = None,
    ) -> None:
        super().__init__(contexts, radius, weights)
        points, [sources] = self._contexts.double(), self._weights.nonzero(as_tuple=True)
        self._cost = table = None if cost is None else _checked_cost(cost, points)
        if table is not None and table.ndim == 1:
            points, table = points * table, None
        self._moves = (LineMoves if table is None and points.shape[-1] == 1 else Moves)(points, table, sources)

    def worst_case(self, values: Tensor, maximize: bool = True) -> Reweighting:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``. A row that is not finite gives NaN."""
        values = self._checked(values)
        adversary = self._worst_weights(values if maximize else -values)
        return Reweighting((adversary * values).sum(-1), adversary)

    def with_radius(self, radius: float) -> Self:
        """Return the ball of another size."""
        ball = copy.copy(self)
        ball._radius = check_radius(radius)
        return ball

    def to(self, device: torch.device | str) -> Self:
        """Return the same ball on another device."""
        return type(self)(self._contexts.to(device), self._radius, self._weights, self._cost)

    def __repr__(self) -> str:
        return f"WassersteinBall({len(self._contexts)} contexts, radius={self._radius})"

    @property
    def work(self) -> int:
        """About how many multiplications take as long as one worst case."""
        return self._moves.work

    def _for_search(self) -> Self:
        """Return the ball with fewer moves, if trying them all would be too slow for a study's many worst cases."""
        moves, ball = self._moves, copy.copy(self)
        if type(moves) is not Moves or len(moves.sources) * len(moves.points) <= _MOST_PAIRS:
            return self
        ball._moves = RegionMoves(moves.points, moves.cost, moves.sources)
        return ball

    def _worst_weights(self, values: Tensor) -> Tensor:
        """They solve a linear program, so they change with the values only by jumps."""
        ball = self if values.device == self._weights.device else self.to(values.device)
        return opaque(ball._solve, values)

    def _solve(self, values: Tensor) -> Tensor:
        rows = values.reshape(-1, len(self._weights))
        blocks = rows.split(max(block_entries(values.device) // self._moves.entries, 1)) if len(rows) else []
        return torch.cat([rows[:0], *(self._minimize(block.double()).to(rows) for block in blocks)]).view(values.shape)

    def _minimize(self, values: Tensor) -> Tensor:
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        poison, masses = low * 0 + high * 0, self._weights[self._moves.sources]
        if self._radius == 0:
            return self._weights + poison
        gaps = ((values - low) / (high - low)).nan_to_num_(0.0)
        moves, lowest = self._moves.open_to(gaps)

        def line(plan: Tensor) -> Tensor:
            """Return the expected gap under each row's plan, and what the plan spends, ``(rows, 2)``."""
            return torch.stack([gaps.gather(1, plan) @ masses, moves.costs(plan) @ masses], -1)

        safe = moves.sources.expand(len(gaps), -1)
        bold = lowest.expand_as(safe)
        at_safe, at_bold = line(safe), line(bold)
        searching = at_bold[:, 1] > self._radius
        for _ in range(_MAX_STEPS):
            if not searching.any():
                break
            gain, extra = (at_bold - at_safe).unbind(-1)
            lam = (-gain / extra).clamp_(min=0).where(searching, 0.0)
            plan = moves.targets(gaps, lam, safe, bold.where(searching[:, None], safe))
            at_plan = line(plan)
            gain, extra = (at_plan - at_safe).unbind(-1)
            improvement, over = (-gain - lam * extra).where(searching, 0.0), at_plan[:, 1:] > self._radius
            better = improvement[:, None] > _TOLERANCE
            searching = improvement > _TOLERANCE + self._moves.tolerance * lam * self._radius
            over, under = better & over, better & ~over
            bold, at_bold = plan.where(over, bold), at_plan.where(over, at_bold)
            safe, at_safe = plan.where(under, safe), at_plan.where(under, at_safe)
        else:
            raise ConvergenceError(f"The worst case in {self!r} did not converge in {int(searching.sum())} rows.")
        share = ((self._radius - at_safe[:, 1:]) / (at_bold - at_safe)[:, 1:]).where(at_bold[:, 1:] > self._radius, 1.0)
        share = share * (at_bold[:, :1] < at_safe[:, :1])  # no mass moves for nothing
        moved = torch.cat([1 - share, share], -1)[..., None] * masses
        return sum_by_index(moved.flatten(1), torch.cat([safe, bold], -1), gaps.shape[-1]) + poison


def _checked_cost(cost: Matrix | Sequence[float], points: Tensor) -> Tensor:
    n, matrix = len(points), as_numbers(cost).detach().to(points, copy=True)
    if matrix.shape not in ((n, n), points.shape[1:]):
        raise ValueError(f"cost has shape {tuple(matrix.shape)} but there are {n} contexts; make it {n} x {n}.")
    if not (matrix.isfinite().all() and (matrix >= 0).all()):
        raise ValueError("cost has a negative, infinite or NaN entry; give finite costs >= 0.")
    if matrix.ndim == 1:
        return matrix
    if matrix.diagonal().max() > 1e-3 * matrix.max():  # torch.cdist leaves a rounding error there
        raise ValueError("cost must be 0 on its diagonal, since mass that stays where it is costs nothing.")
    return matrix.fill_diagonal_(0)


@dataclass(frozen=True)
class Transport(Divergence):
    """What the name ``wasserstein`` stands for in a study or a config, where the contexts are known."""

    NO_PHI = "wasserstein has no phi; give its radius as a number, or as 'decay:SCALE'."

    def phi(self, t: Tensor) -> NoReturn:
        raise ValueError(self.NO_PHI)

    def conjugate(self, s: Tensor) -> NoReturn:
        self.phi(s)


def as_distance(name: str | Divergence) -> Divergence:
    """``as_divergence``, which knows ``"wasserstein"`` too."""
    return Transport() if name == "wasserstein" else as_divergence(name)
