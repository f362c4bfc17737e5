"""Points of the unit cube that satisfy linear constraints, some columns being whole steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp, minimize

_TOLERANCE = 1e-12  # rounding alone; each row of the matrix has absolute sum 1
_MARGIN = 1e-10  # an ascent stays this far inside an inequality, which then holds whatever the order of a sum
_WALK_STEPS = 64


@dataclass(frozen=True)
class Polytope:
    """All s in [0, 1]^k with lower <= matrix @ s <= upper, and s * steps whole in each column where steps > 0."""

    matrix: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    steps: np.ndarray

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Return whether the constraints hold at each point, ``(..., k)``."""
        sums = points @ self.matrix.T
        return ((self.lower - _TOLERANCE <= sums) & (sums <= self.upper + _TOLERANCE)).all(-1)

    def member_near(self, point: np.ndarray) -> np.ndarray | None:
        """Return a member near the point, if there is any. Rounding is tried first, since a solve takes 10 ms."""
        if self.holds(rounded := self._round(point)):
            return rounded
        sums = self.matrix @ rounded
        make_up = np.linalg.lstsq(self.matrix * (self.steps == 0), sums.clip(self.lower, self.upper) - sums, rcond=None)
        if self.holds(mended := self._round(rounded + make_up[0])):
            return mended
        k, scale = len(point), self.steps.clip(min=1)
        shares, identity = np.diag(1 / scale), np.eye(k)
        solution = milp(  # in (s * scale, |s - point|)
            np.r_[np.zeros(k), np.ones(k)],
            integrality=np.r_[self.steps > 0, np.zeros(k)],
            bounds=Bounds(0, np.r_[scale, np.ones(k)]),
            constraints=[
                LinearConstraint(np.c_[self.matrix / scale, 0 * self.matrix], self.lower, self.upper),
                LinearConstraint(np.c_[shares, identity], lb=point),
                LinearConstraint(np.c_[shares, -identity], ub=point),
            ],
            options={"node_limit": 10_000},
        ).x
        if solution is None or not self.holds(member := self._round(solution[:k] / scale)):
            return None
        return member

    def walk(self, n: int, seed: int) -> np.ndarray:
        """Return n evenly spread points that satisfy the constraints, not yet rounded to whole steps.

        This is hit-and-run along differences of corners, which suits a flat or thin polytope as well as a round one.
        """
        random, k = np.random.default_rng(seed), len(self.steps)
        limits = LinearConstraint(self.matrix, self.lower, self.upper)
        costs = np.r_[np.eye(k), random.normal(size=(k, k))]
        corners = np.array([milp(cost, bounds=Bounds(0, 1), constraints=limits).x for cost in [*costs, *-costs]])
        faces = np.r_[self.matrix, np.eye(k)]
        lower, upper = np.r_[self.lower, np.zeros(k)], np.r_[self.upper, np.ones(k)]
        points = np.tile(corners.mean(0), (n, 1))
        for _ in range(_WALK_STEPS):
            directions = random.normal(size=(n, len(corners))) @ (corners - corners.mean(0))
            sums, rates = points @ faces.T, directions @ faces.T
            moving = abs(rates) > _TOLERANCE
            ends = (np.stack([lower - sums, upper - sums]) / np.where(moving, rates, 1)).clip(-10, 10)
            back, forth = np.where(moving, ends.min(0), -10).max(-1), np.where(moving, ends.max(0), 10).min(-1)
            points += (back + random.random(n) * (forth - back))[:, None] * directions
        return points.clip(0, 1)

    def descend(
        self, loss: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, units: np.ndarray
    ) -> np.ndarray:
        """Return a local minimum, by SLSQP, of a loss that gives its value and gradient. Steps are ignored.

        ``units`` has the size of a large move in each column, or 0 for a column that must stay as it is.
        """
        moves = np.diag(units)[:, units > 0]
        if not moves.size:
            return start
        rates, sums, equal = self.matrix @ moves, self.matrix @ start, self.lower == self.upper
        margin = np.where(equal, 0, _MARGIN)
        lower, upper = self.lower + margin - sums, self.upper - margin - sums
        groups = [rows & rates.any(-1) for rows in (equal, ~equal)]

        def moved_loss(move: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = loss((start + moves @ move).clip(0, 1))
            return value, gradient @ moves

        found = minimize(
            moved_loss,
            np.zeros(moves.shape[1]),
            jac=True,
            method="SLSQP",
            bounds=Bounds(*((edge - start)[units > 0] / units[units > 0] for edge in (0, 1))),
            constraints=[LinearConstraint(rates[rows], lower[rows], upper[rows]) for rows in groups if rows.any()],
            options={"maxiter": 100, "ftol": 1e-7},
        )
        point = start + moves @ found.x
        return np.where(abs(point - point.round()) < _TOLERANCE / 10, point.round(), point).clip(0, 1)

    def _round(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.steps > 0, (point * self.steps).round() / self.steps.clip(min=1), point).clip(0, 1)
