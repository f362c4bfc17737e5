"""The polytope that linear constraints leave, and points that are spread evenly over it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

TOLERANCE = 1e-12  # rounding alone; each row of the matrix has absolute sum 1
_MARGIN = 1e-10  # an ascent stays this far inside an inequality, which then holds whatever the order of a sum
_SWEEPS = 24
_ROUNDINGS = 16  # tries for each point that needs whole steps, since rounding spoils most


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
        return ((self.lower - TOLERANCE <= sums) & (sums <= self.upper + TOLERANCE)).all(-1)

    def spread(self, uniform: np.ndarray, seed: int, members: np.ndarray | None = None) -> np.ndarray:
        """Turn uniform numbers, ``(n, k)``, into points that are evenly spread on each column's own scale.

        Only the columns that a constraint names are filled. Whole steps are those of some ``members``, or else the
        rounded ends of longer walks, which can miss the polytope. The real columns then walk with those held.
        """
        random, (n, k), tied = np.random.default_rng(seed), uniform.shape, abs(self.matrix).sum(0) > 0
        points = np.tile(self._corners.mean(0)[:k], (n, 1)) if members is None else members
        if members is None and self.steps[tied].any():
            points = points.repeat(_ROUNDINGS, 0)
            points = self._rounded(self._walk(points, tied, random.random(points.shape), random))
            points = points[np.argsort(~self.holds(points), kind="stable")[:n]]
        return self._mended(self._walk(points, tied & (self.steps == 0), uniform, random))

    @property
    def inner_limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrix, and the limits that an ascent keeps to."""
        margin = np.minimum((self.upper - self.lower) / 2, _MARGIN)
        return self.matrix, self.lower + margin, self.upper - margin

    def _walk(self, points: np.ndarray, free: np.ndarray, last: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return where a walk in the free columns takes each point. ``last`` are the uniform numbers of its end."""
        m, widths = len(self.matrix), np.ptp(self._corners, axis=0)
        widths *= (widths > TOLERANCE) & np.r_[free, np.ones(m, dtype=bool)]
        walk = Walk(np.c_[self.matrix, -np.eye(m)], self._limits, widths, np.r_[self.offsets, np.zeros(m)], random)
        last = np.r_[last.T, random.random((m, len(points)))]
        return walk.run(self._with_sums(points).T.copy(), last)[:-m].T

    @cached_property
    def _corners(self) -> np.ndarray:
        """The points at which each column and each sum is least and greatest, whole steps aside, with their sums."""
        limits = scipy.optimize.LinearConstraint(self.matrix, self.lower, self.upper)
        costs = [sign * cost for cost in [*np.eye(len(self.steps)), *self.matrix] for sign in (1, -1)]
        return self._with_sums(
            np.array(
                [scipy.optimize.milp(cost, bounds=scipy.optimize.Bounds(0, 1), constraints=limits).x for cost in costs]
            )
        )

    @property
    def _limits(self) -> np.ndarray:
        """The least and the greatest value of each column and then of each sum."""
        return np.c_[np.outer([0, 1], np.ones(len(self.steps))), np.stack([self.lower, self.upper])]

    def _with_sums(self, points: np.ndarray) -> np.ndarray:
        return np.c_[points, points @ self.matrix.T].clip(*self._limits)

    def _rounded(self, points: np.ndarray) -> np.ndarray:
        return self._mended(np.where(self.steps > 0, (points * self.steps).round() / self.steps.clip(min=1), points))

    def _mended(self, points: np.ndarray) -> np.ndarray:
        """Let the real columns make up for a rounding, as far as they can."""
        sums = points @ self.matrix.T
        shortfall = np.where(self.holds(points)[..., None], 0, sums.clip(self.lower, self.upper) - sums)
        give = (self.steps == 0) * _readiness(self.offsets)
        return (points + shortfall @ np.linalg.pinv(self.matrix * give).T * give).clip(0, 1)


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
        labels = scipy.sparse.csgraph.connected_components(links.T @ links)[1]
        return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels) > 1)]

    def _directions(self, preference: np.ndarray) -> dict[int, np.ndarray]:
        """Return how all values move as each drawn one rises by 1. Wide and preferred ones make up for the others."""
        free = np.flatnonzero(self.widths)
        scaled = (self.system * (self.widths * preference).clip(min=1e-8))[:, free]  # less could drown in rounding
        dependent, drawn = np.split(free[scipy.linalg.qr(scaled, mode="r", pivoting=True)[1]], [self._rank])
        directions = np.eye(len(self.widths))[drawn]
        directions[:, dependent] = -np.linalg.lstsq(self.system[:, dependent], self.system[:, drawn], rcond=None)[0].T
        return dict(zip(drawn, directions * (abs(directions) > TOLERANCE / 100), strict=True))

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
        allowed = (abs(self.system @ (moved - values)) <= TOLERANCE / 100).all(0)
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
