"""Linear constraints on parameters, and the polytope that they leave."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import scipy.optimize
import torch
from scipy.optimize import Bounds, milp
from torch import Tensor

from phidro.space.domain import Domain, Region, Score
from phidro.space.parameters import Categorical, Integer, Real, Space, as_number

_SIFTED = 2**14  # Sobol points tried before a walk takes over
_TOLERANCE = 1e-12  # rounding alone; each row of the matrix has absolute sum 1
_MARGIN = 1e-10  # an ascent stays this far inside an inequality, which then holds whatever the order of a sum
_WALK_STEPS = 64


@dataclass(frozen=True)
class LinearConstraint:
    """Limits on a weighted sum of real and integer parameters, in their own units, also for one on a log scale.

    Attributes:
        coefficients: The weight of each parameter in the sum, by name.
        at_least: The smallest sum allowed.
        at_most: The largest sum allowed.
        equals: The only sum allowed, as for the parts of a mixture.
    """

    coefficients: Mapping[str, float]
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.coefficients, Mapping) and set(map(as_number, self.coefficients.values())) - {0}):
            raise ValueError(f"A constraint needs a nonzero coefficient by name, got {self.coefficients!r}.")
        if (self.equals is None) == (self.at_least is None and self.at_most is None):
            raise ValueError("A constraint needs either equals, or one or both of at_least and at_most.")
        if self.limits[0] > self.limits[1]:
            raise ValueError(f"A constraint needs at_least <= at_most, got {self.at_least} and {self.at_most}.")

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and the largest sum allowed."""
        low, high = (self.at_least, self.at_most) if self.equals is None else (self.equals, self.equals)
        return -math.inf if low is None else as_number(low), math.inf if high is None else as_number(high)


class ConstrainedDomain(Domain):
    """The points of a space that satisfy linear constraints.

    These are linear in *shares*: how far each numeric parameter is from low to high. A share differs from the
    parameter's column only on a log scale.
    """

    def __init__(self, space: Space, constraints: Sequence[LinearConstraint]) -> None:
        super().__init__(space)
        numeric = {name: kind for name, kind in space.parameters.items() if not isinstance(kind, Categorical)}
        for constraint in constraints:
            if not isinstance(constraint, LinearConstraint):
                raise ValueError(f"{constraint!r} is not a phidro.LinearConstraint.")
            if unknown := [name for name in constraint.coefficients if name not in numeric]:
                raise ValueError(f"A constraint names {unknown[0]!r}; it may name only {list(numeric)}.")
        kinds = numeric.values()
        low, high = np.array([(kind.low, kind.high) for kind in kinds], dtype=float).T
        weights = np.array([[each.coefficients.get(name, 0) for name in numeric] for each in constraints], dtype=float)
        sizes = abs(weights) @ (high - low)
        lower, upper = (np.array([each.limits for each in constraints]).T - weights @ low) / sizes
        steps = np.array([kind.size - 1 if isinstance(kind, Integer) else 0 for kind in kinds])
        self._polytope = Polytope(weights * (high - low) / sizes[:, None], lower, upper, steps)
        self._columns = [space.spans[name].start for name in numeric]
        logs = {name: kind for name, kind in numeric.items() if isinstance(kind, Real) and kind.log}
        self._logs = {space.spans[name].start: math.log(kind.high / kind.low) for name, kind in logs.items()}
        if self._polytope.member_near(np.full(len(numeric), 0.5)) is None:
            raise ValueError("No values within the parameters' ranges satisfy all the constraints.")

    def holds(self, points: Tensor) -> Tensor:
        shares = self._as_shares(points)[..., self._columns].cpu().numpy()
        return torch.as_tensor(self._polytope.holds(shares), device=points.device)

    def sample(self, n: int, seed: int) -> Tensor:
        """Return the points of a Sobol sequence that are allowed, then those of a random walk if they are too few."""
        points = super().sample(max(n, _SIFTED), seed)
        sifted = points[self.holds(points)][:n]
        if len(sifted) == n:
            return sifted
        shares, tied = self._as_shares(points[: n - len(sifted)]), self._polytope.matrix.any(0)
        shares[:, np.array(self._columns)[tied]] = torch.from_numpy(self._polytope.walk(len(shares), seed)[:, tied])
        walked = self._as_points(self._mended(shares))
        return torch.cat([sifted, walked[self.holds(walked)]])

    def random(self, n: int) -> Tensor:
        return self.sample(n, seed=int(torch.randint(2**31, ())))

    def _ascend(self, score: Score, points: Tensor) -> Tensor:
        """Ascend in all the numeric columns, round the integers, and ascend again with these held."""
        shares, units = self._as_shares(points), np.zeros(points.shape)
        units[:, self._columns] = 1
        for column, ratio in self._logs.items():  # a log scale needs small moves near its lower end
            units[:, column] = ratio * (shares[:, column].cpu().numpy() + 1 / math.expm1(ratio))
        matrix, lower, upper = self._polytope.inner_limits
        limits = matrix @ np.eye(self.space.width)[self._columns], lower, upper
        region = Region(units, self.box, limits, self._as_points)
        shares = self._mended(score.ascend(shares, region))
        if self._polytope.steps.any():
            units[:, self.space.discrete_columns] = 0
            shares = self._mended(score.ascend(shares, region))
        ascended = self._as_points(shares)
        return ascended.where((self.holds(ascended) & (score.at(ascended) > score.at(points)))[:, None], points)

    def _mended(self, shares: Tensor) -> Tensor:
        """Move each row to a near member of the polytope, where there is one."""
        numbers, shares = shares[:, self._columns].cpu().numpy(), shares.clone()
        members = [each if (member := self._polytope.member_near(each)) is None else member for each in numbers]
        shares[:, self._columns] = shares.new_tensor(np.array(members))
        return shares

    def _as_shares(self, points: Tensor) -> Tensor:
        shares = points.clone()
        for column, ratio in self._logs.items():
            shares[..., column] = (ratio * points[..., column]).expm1() / math.expm1(ratio)
        return shares

    def _as_points(self, shares: Tensor) -> Tensor:
        points = shares.clone()
        for column, ratio in self._logs.items():
            points[..., column] = (shares[..., column] * math.expm1(ratio)).log1p() / ratio
        return points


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
