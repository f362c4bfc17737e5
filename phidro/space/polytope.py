"""Points of the unit cube that satisfy linear constraints, some columns being whole steps."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.optimize import Bounds, milp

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
        if self.holds(rounded := self._round(point)) or self.holds(rounded := self._rounded(point)):
            return rounded
        k, scale = len(point), self.steps.clip(min=1)
        shares, identity = np.diag(1 / scale), np.eye(k)
        solution = milp(  # in (s * scale, |s - point|)
            np.r_[np.zeros(k), np.ones(k)],
            integrality=np.r_[self.steps > 0, np.zeros(k)],
            bounds=Bounds(0, np.r_[scale, np.ones(k)]),
            constraints=[
                scipy.optimize.LinearConstraint(np.c_[self.matrix / scale, 0 * self.matrix], self.lower, self.upper),
                scipy.optimize.LinearConstraint(np.c_[shares, identity], lb=point),
                scipy.optimize.LinearConstraint(np.c_[shares, -identity], ub=point),
            ],
            options={"node_limit": 10_000},
        ).x
        if solution is None or not self.holds(member := self._round(solution[:k] / scale)):
            return None
        return member

    def walk(self, n: int, seed: int) -> np.ndarray:
        """Return n evenly spread points that satisfy the constraints, rounded to whole steps where that is easy.

        This is hit-and-run along differences of corners, which suits a flat or thin polytope as well as a round one.
        """
        random, k = np.random.default_rng(seed), len(self.steps)
        limits = scipy.optimize.LinearConstraint(self.matrix, self.lower, self.upper)
        costs = np.r_[np.eye(k), random.normal(size=(k, k))]
        corners = np.array([milp(cost, bounds=Bounds(0, 1), constraints=limits).x for cost in [*costs, *-costs]])
        faces = np.r_[self.matrix, np.eye(k)]
        lower, upper = np.r_[self.lower, np.zeros(k)], np.r_[self.upper, np.ones(k)]
        points = np.tile(corners.mean(0), (n * (16 if self.steps.any() else 1), 1))  # rounding spoils most
        for _ in range(_WALK_STEPS):
            directions = random.normal(size=(len(points), len(corners))) @ (corners - corners.mean(0))
            sums, rates = points @ faces.T, directions @ faces.T
            moving = abs(rates) > _TOLERANCE
            ends = (np.stack([lower - sums, upper - sums]) / np.where(moving, rates, 1)).clip(-10, 10)
            back, forth = np.where(moving, ends.min(0), -10).max(-1), np.where(moving, ends.max(0), 10).min(-1)
            points += (back + random.random(len(points)) * (forth - back))[:, None] * directions
        points = self._rounded(points)
        return points[np.argsort(~self.holds(points), kind="stable")[:n]]

    @property
    def inner_limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrix, and the limits that an ascent keeps to."""
        margin = np.minimum((self.upper - self.lower) / 2, _MARGIN)
        return self.matrix, self.lower + margin, self.upper - margin

    def _rounded(self, points: np.ndarray) -> np.ndarray:
        """Round to whole steps, and let the other columns make up for that as far as they can."""
        sums = (rounded := self._round(points)) @ self.matrix.T
        shortfall = np.where(self.holds(rounded)[..., None], 0, sums.clip(self.lower, self.upper) - sums)
        return self._round(rounded + shortfall @ np.linalg.pinv(self.matrix * (self.steps == 0)).T)

    def _round(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.steps > 0, (point * self.steps).round() / self.steps.clip(min=1), point).clip(0, 1)
