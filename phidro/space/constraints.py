"""Linear constraints on parameters, and the polytope that they leave."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from scipy.optimize import Bounds, milp
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from phidro.space.domain import Domain, Region, Score
from phidro.space.parameters import Categorical, Integer, Real, Space, as_number

_SIFTED = 2**14  # Sobol points tried before a walk takes over
_TOLERANCE = 1e-12  # rounding alone; each row of the matrix has absolute sum 1
_MARGIN = 1e-10  # an ascent stays this far inside an inequality, which then holds whatever the order of a sum
_SWEEPS = 24
_ROUNDINGS = 16  # tries for each point that needs whole steps, since rounding spoils most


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
        self._columns = [space.spans[name].start for name in numeric]
        logs = {name: kind for name, kind in numeric.items() if isinstance(kind, Real) and kind.log}
        self._logs = {space.spans[name].start: math.log(kind.high / kind.low) for name, kind in logs.items()}
        offsets = np.where([name in logs for name in numeric], low / (high - low), 0)
        self._polytope = Polytope(weights * (high - low) / sizes[:, None], lower, upper, steps, offsets)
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
        points, tied = points[: n - len(sifted)], self._polytope.matrix.any(0)
        shares, members = self._as_shares(points), self._polytope.spread(points[:, self._columns].numpy(), seed)
        shares[:, np.array(self._columns)[tied]] = torch.from_numpy(members[:, tied])
        walked = self._as_points(shares)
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
        shares = shares.clone()
        shares[:, self._columns] = shares.new_tensor(self._polytope.mended(shares[:, self._columns].cpu().numpy()))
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
    """All s in [0, 1]^k with lower <= matrix @ s <= upper, and s * steps whole in each column where steps > 0.

    A column with a positive offset is on a log scale, and s + offset is in proportion to its parameter.
    """

    matrix: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    steps: np.ndarray
    offsets: np.ndarray

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Return whether the constraints hold at each point, ``(..., k)``."""
        sums = points @ self.matrix.T
        return ((self.lower - _TOLERANCE <= sums) & (sums <= self.upper + _TOLERANCE)).all(-1)

    def member_near(self, point: np.ndarray) -> np.ndarray | None:
        """Return a member near the point, if there is any. Rounding is tried first, since a solve takes 10 ms."""
        if self.holds(rounded := self._rounded(point)):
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

    def mended(self, points: np.ndarray) -> np.ndarray:
        """Return ``member_near`` each row, or the row itself where there is none."""
        members = self._rounded(points)
        for row in np.flatnonzero(~self.holds(members)):
            members[row] = points[row] if (member := self.member_near(points[row])) is None else member
        return members

    def spread(self, uniform: np.ndarray, seed: int) -> np.ndarray:
        """Turn uniform numbers, ``(n, k)``, into members that are evenly spread on each column's own scale.

        Only the columns that a constraint names are filled. Whole steps are chosen first, by rounding the ends of
        longer walks, and the real columns then walk with those held.
        """
        random, (n, k), tied = np.random.default_rng(seed), uniform.shape, abs(self.matrix).sum(0) > 0
        points = np.tile(self._corners.mean(0)[:k], (n, 1))
        if self.steps[tied].any():
            points = points.repeat(_ROUNDINGS, 0)
            points = self._rounded(self._walk(points, tied, random.random(points.shape), random))
            points = self.mended(points[np.argsort(~self.holds(points), kind="stable")[:n]])
        return self.mended(self._walk(points, tied & (self.steps == 0), uniform, random))

    @property
    def inner_limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrix, and the limits that an ascent keeps to."""
        margin = np.minimum((self.upper - self.lower) / 2, _MARGIN)
        return self.matrix, self.lower + margin, self.upper - margin

    def _walk(self, points: np.ndarray, free: np.ndarray, last: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return where a walk in the free columns takes each point. ``last`` are the uniform numbers of its end."""
        m, widths = len(self.matrix), np.ptp(self._corners, axis=0)
        widths *= (widths > _TOLERANCE) & np.r_[free, np.ones(m, dtype=bool)]
        walk = Walk(np.c_[self.matrix, -np.eye(m)], self._limits, widths, np.r_[self.offsets, np.zeros(m)], random)
        last = np.r_[last.T, random.random((m, len(points)))]
        return walk.run(self._with_sums(points).T.copy(), last)[:-m].T

    @cached_property
    def _corners(self) -> np.ndarray:
        """The points at which each column and each sum is least and greatest, whole steps aside, with their sums."""
        limits = scipy.optimize.LinearConstraint(self.matrix, self.lower, self.upper)
        costs = [sign * cost for cost in [*np.eye(len(self.steps)), *self.matrix] for sign in (1, -1)]
        return self._with_sums(np.array([milp(cost, bounds=Bounds(0, 1), constraints=limits).x for cost in costs]))

    @property
    def _limits(self) -> np.ndarray:
        """The least and the greatest value of each column and then of each sum."""
        return np.c_[np.outer([0, 1], np.ones(len(self.steps))), np.stack([self.lower, self.upper])]

    def _with_sums(self, points: np.ndarray) -> np.ndarray:
        return np.c_[points, points @ self.matrix.T].clip(*self._limits)

    def _rounded(self, points: np.ndarray) -> np.ndarray:
        """Round to whole steps, and let the other columns make up for that as far as they can."""
        sums = (rounded := self._round(points)) @ self.matrix.T
        shortfall = np.where(self.holds(rounded)[..., None], 0, sums.clip(self.lower, self.upper) - sums)
        give = (self.steps == 0) * _readiness(self.offsets)
        return self._round(rounded + shortfall @ np.linalg.pinv(self.matrix * give).T * give)

    def _round(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.steps > 0, (point * self.steps).round() / self.steps.clip(min=1), point).clip(0, 1)


@dataclass(frozen=True)
class Walk:
    """Gibbs sampling of v values within limits, with ``system @ values`` held, for n walkers at once.

    A sweep picks as few values as can make up for a move of any other, and then draws each other one afresh. These
    moves follow the polytope however flat or thin it is. They also leave most values alone, which a trace amount on
    a log scale needs: a move in a random direction would swamp it.

    Attributes:
        system: ``(m, v)``.
        limits: ``(2, v)``.
        widths: ``(v,)``, how far each value can vary; 0 holds it as it is.
        offsets: ``(v,)``, as in ``Polytope``. Value plus offset is called a level.
        random: The source of random numbers.
    """

    system: np.ndarray
    limits: np.ndarray
    widths: np.ndarray
    offsets: np.ndarray
    random: np.random.Generator

    def run(self, values: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Move ``(v, n)`` in place. The last sweep draws by the numbers ``last``, and so inherits their evenness."""
        if self._rank < np.count_nonzero(self.widths):
            for _ in range(_SWEEPS):
                for direction in self._directions(self.random.random(len(values)) ** 3).values():
                    self._slide(values, direction, self.random.random(len(values.T)))
                for group in self._groups:
                    self._rescale(values, group)
            for drawn, direction in self._directions(_readiness(self.offsets)).items():
                self._slide(values, direction, last[drawn])
        return values

    @cached_property
    def _rank(self) -> int:
        return int(np.linalg.matrix_rank(self.system * (self.widths > 0)))

    @cached_property
    def _logs(self) -> np.ndarray:
        return (self.offsets > 0) & (self.widths > 0)

    @cached_property
    def _ties(self) -> np.ndarray:
        """The equalities that hold among the log-scale values alone, one in each row."""
        directions = np.array([*self._directions(_readiness(self.offsets)).values()])
        return scipy.linalg.null_space(directions[:, self._logs]).T

    @cached_property
    def _groups(self) -> list[np.ndarray]:
        """The sets of log-scale values that inequalities among such values alone bind together."""
        named = (self.system != 0) & (self.widths > 0)
        links = named[(named & ~self._logs).sum(-1) == 1] & self._logs  # the one other value is the row's sum
        labels = connected_components(links.T @ links)[1]
        return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels) > 1)]

    def _directions(self, preference: np.ndarray) -> dict[int, np.ndarray]:
        """Return how all values move as each drawn one rises by 1. Wide and preferred ones make up for the others."""
        free = np.flatnonzero(self.widths)
        scaled = (self.system * (self.widths * preference).clip(min=1e-8))[:, free]  # less could drown in rounding
        dependent, drawn = np.split(free[scipy.linalg.qr(scaled, mode="r", pivoting=True)[1]], [self._rank])
        directions = np.eye(len(self.widths))[drawn]
        directions[:, dependent] = -np.linalg.lstsq(self.system[:, dependent], self.system[:, drawn], rcond=None)[0].T
        return dict(zip(drawn, directions * (abs(directions) > _TOLERANCE / 100), strict=True))

    def _rescale(self, values: np.ndarray, group: np.ndarray) -> None:
        """Multiply a group's levels by one factor, where the limits allow it.

        Limits on a ratio, such as b <= a <= 2 b, leave a wedge, and slides take long to find its narrow end.
        """
        offsets, give = self.offsets[group, None], self.widths * ~self._logs
        levels, change = values[group] + offsets, np.zeros_like(values)
        least, most = np.log((offsets / levels).max(0)), np.log(((1 + offsets) / levels).min(0))
        change[group] = levels * np.expm1(least + self.random.random(len(least)) * (most - least))
        change -= give[:, None] * np.linalg.pinv(self.system * give) @ self.system @ change
        moved = (values + change).clip(*self.limits[..., None])
        allowed = (abs(self.system @ (moved - values)) <= _TOLERANCE / 100).all(0)
        values[:, allowed] = moved[:, allowed]

    def _slide(self, values: np.ndarray, direction: np.ndarray, uniform: np.ndarray) -> None:
        """Draw each walker afresh on its line in this direction."""
        moving = np.flatnonzero(direction)
        here, rates, limits = values[moving], direction[moving, None], self.limits[:, moving, None]
        ends = (np.where(rates > 0, limits, limits[::-1]) - here) / rates
        back, forth = ends[0].max(0), ends[1].min(0)
        if self._logs[moving].any():
            step = self._log_step(values[self._logs], direction[self._logs, None], back, forth, uniform)
        else:
            step = back + uniform * (forth - back)
        values[moving] = (here + step * rates).clip(*limits)

    def _log_step(
        self, values: np.ndarray, rates: np.ndarray, back: np.ndarray, forth: np.ndarray, uniform: np.ndarray
    ) -> np.ndarray:
        """Propose a step that is uniform in the decades that all the levels pass together, and accept it or stay.

        The walk is uniform in the logarithms of the levels x: its density is sqrt(det(T diag(x²) T')) / prod(x).
        The root, for the ties T, measures their surface in logarithms; without it, a = b would favour small values.
        """
        offsets, moving, ties = self.offsets[self._logs, None], rates[:, 0] != 0, self._ties
        slopes = rates[moving]

        def levels(step: np.ndarray | float) -> np.ndarray:
            return (values + step * rates).clip(min=0) + offsets

        def density_over_proposal(x: np.ndarray) -> np.ndarray:
            area = abs(np.linalg.det(((ties[:, None] * ties) @ x**2).T)) ** 0.5 if len(ties) else 1
            return area / (x[moving].prod(0) * (abs(slopes) / x[moving]).sum(0))

        first = levels(back)[moving]
        spans = abs(np.log(levels(forth)[moving] / first))
        into = uniform * spans.sum(0) - (spans.cumsum(0) - spans)  # the spans lie end to end
        steps = first * np.expm1(np.sign(slopes) * into.clip(0, spans)) / slopes
        step = (back + np.take_along_axis(steps, (into[1:] >= 0).sum(0)[None], 0)[0]).clip(back, forth)
        bar = self.random.random(len(step)) * density_over_proposal(levels(0))
        return np.where(density_over_proposal(levels(step)) >= bar, step, 0)


def _readiness(offsets: np.ndarray) -> np.ndarray:
    """Return how readily each column makes up for others. One on a log scale does so only where no other can."""
    return np.where(offsets > 0, 1e-3, 1)
