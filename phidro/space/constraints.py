"""Linear constraints on parameters, and the decisions that satisfy them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.space.combinations import Combinations
from phidro.space.domain import Domain
from phidro.space.encoding import Space
from phidro.space.forbidden import Entries
from phidro.space.parameters import Numeric, Ordinal, Row, as_number, rounded
from phidro.space.polytope import TOLERANCE, Polytope

_PASSES = 6  # of a projection; each settles every column and constraint that the last one found at its limit
_PARTNERS = 8  # the most parameters that are tried in exchange for a change of another
_MORE_DIGITS = 6  # that are tried for a decision whose rounding breaks a constraint


@dataclass(frozen=True)
class LinearConstraint:
    """Limits on a weighted sum of numeric parameters, in their own units, also for one on a log scale.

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

    def __init__(self, space: Space, constraints: Sequence[LinearConstraint], forbidden: Entries = ()) -> None:
        super().__init__(space, forbidden)
        self._constraints, self._first = constraints, space.decode(torch.zeros(1, space.width))[0]
        numeric = {name: k for name, k in space.parameters.items() if isinstance(k, Numeric) and k.size > 1}
        kinds = numeric.values()
        low, high = np.array([(kind.low, kind.top) for kind in kinds], dtype=float).reshape(-1, 2).T
        weights = np.array([[each.coefficients.get(name, 0) for name in numeric] for each in constraints], dtype=float)
        sizes = abs(weights) @ (high - low)
        sizes[sizes == 0] = 1  # where all that a constraint names is constant
        lower, upper = (np.array([each.limits for each in constraints]).T - self._sums(self._first)) / sizes
        steps = np.array([kind.size - 1 if kind.size < math.inf else 0 for kind in kinds], dtype=int)
        self._columns = [space.spans[name].start for name in numeric]
        self._logs = {space.spans[name].start: math.log(k.top / k.low) for name, k in numeric.items() if k.log}
        offsets = np.where([kind.log for kind in kinds], low / (high - low), 0)
        self._polytope = Polytope(weights * (high - low) / sizes[:, None], lower, upper, steps, offsets)
        places = (np.array(self._columns)[:, None] == np.arange(space.width)).astype(float)
        matrix, *inner = self._polytope.inner_limits
        self.is_narrowed, self._matrix = True, Constant(matrix @ places)
        self._limits, self._inner_limits = Constant(np.stack([lower, upper])), Constant(np.stack(inner))
        tied = [column for column in self._ladders if matrix[:, self._columns.index(column)].any()]
        self._partners = Constant(places[np.isin(self._columns, tied)])
        self._steps = Constant(1 / steps.clip(min=1) @ places)
        rises = abs(matrix[lower == upper] / steps.clip(min=1))[:, steps > 0]  # of each equality's sum, by one step
        self._has_uneven_weights = any(np.ptp(each[each > 0]) > 1e-9 * each.max() for each in rises if each.any())
        self._has_uneven_steps = any(isinstance(self._ladders[column], Ordinal) for column in tied)
        self._real = Constant(np.isin(range(space.width), space.real_columns).astype(float))
        if not forbidden and self.is_empty:
            raise ValueError("No values within the parameters' ranges satisfy all the constraints.")

    def holds(self, points: Tensor) -> Tensor:
        sums, (lower, upper) = (
            self._as_shares(points) @ self._matrix.on(points.device).T,
            self._limits.on(points.device),
        )
        return super().holds(points) & ((lower - TOLERANCE <= sums) & (sums <= upper + TOLERANCE)).all(-1)

    def decode(self, point: Tensor) -> Row:
        """Round each real value up or down so that the constraints still hold, with more digits only if need be."""
        row, kinds = self.space.decode(point[None])[0], self.space.parameters
        named = {name for each in self._constraints for name in each.coefficients}
        tied = [name for name in kinds if name in named and kinds[name].size == math.inf]
        if self._is_met(tidy := self.space.tidy(row)) or not tied:
            return tidy
        own = np.array([kinds[name].unit(row[name]) for name in tied])
        for digits in range(_MORE_DIGITS + round(math.log10(own.max() / own.min()))):
            for margin in (0, 1e-3):  # in floating point, a sum that is at its limit can pass it
                units = dict(zip(tied, own.clip(max=own.max() / 10**digits), strict=True))
                if (found := self._rounding(tidy | {name: row[name] for name in tied}, units, margin)) is not None:
                    return found
        return row

    def project(self, points: Tensor, real_only: bool = False) -> Tensor:
        """Move all the numbers onto the constraints, round the steps, and let the real columns make up for that."""
        if self._ladders and not real_only:
            points = super().project(self._onto_constraints(points, self.movable.on(points.device)))
        return self._onto_constraints(points, self._real.on(points.device)) if self.space.real_columns else points

    def with_exchanges(self, changed: Tensor, before: Tensor) -> Tensor:
        """On a limit, a parameter with steps can rise only if another falls. Those with the most room are tried."""
        if not (partners := self._partners.on(changed.device)).numel():
            return changed
        partners = partners.expand(*before.shape[:-2], -1, -1)
        if partners.shape[-2] > _PARTNERS:  # half from those that are highest, and half from those that are lowest
            order = (partners * before).sum(-1).float().argsort(stable=True)
            ends = torch.cat([order[..., : _PARTNERS // 2], order[..., -_PARTNERS // 2 :]], -1)
            partners = partners.take_along_dim(ends[..., None], -2)
        if self._has_uneven_weights:  # one partner can seldom make up for a change exactly, so another moves a step too
            steps = partners * self._steps.on(changed.device)
            further = changed[..., None, :] + torch.cat([steps, -steps], -2)[..., None, :, :]
            changed = torch.cat([changed, super().project(further).flatten(-3, -2)], -2)
        points, free = torch.broadcast_tensors(changed[..., None, :], partners[..., None, :, :])
        return torch.cat([changed, super().project(self._onto_constraints(points, free, passes=1)).flatten(-3, -2)], -2)

    def _further(self, n: int, seed: int) -> Tensor:
        """A random walk spreads them evenly, but it knows nothing of uneven steps or of what is forbidden."""
        if self.is_enumerated or not self._polytope.matrix.any():
            return super()._further(n, seed)
        points = Domain(self.space, self._forbidden.entries).sample(n, seed)
        walked = points[:0] if self._has_uneven_steps else self._walked(points, points, seed)
        if len(walked) == n:
            return walked
        rare = super()._further(n - len(walked), seed)
        stirred = self._walked(rare, points[: len(rare)], seed, keep_steps=True)
        return torch.cat([walked, stirred, rare])

    def _walked(self, points: Tensor, uniform: Tensor, seed: int, keep_steps: bool = False) -> Tensor:
        """Return the points with the columns that a constraint names drawn afresh, where they are then allowed."""
        shares, tied = self._as_shares(points), self._polytope.matrix.any(0)
        members = shares[:, self._columns].numpy() if keep_steps else None
        members = self._polytope.spread(uniform[:, self._columns].numpy(), seed, members)
        shares[:, np.array(self._columns)[tied]] = torch.from_numpy(members[:, tied])
        return self._kept_of(super().project(self._as_points(shares)))

    def _combinations(self) -> Combinations:
        matrix, limits = (each.on(torch.device("cpu")).numpy() for each in (self._matrix, self._limits))
        return Combinations(
            self.space, self._forbidden, matrix[:, [s.start for s in self.space.spans.values()]], *limits
        )

    def _of_solution(self, positions: Tensor) -> Tensor:
        """Its real values are shares, and meet the constraints only within the solver's tolerance."""
        points = self.space.at(positions)
        return self.project(self._as_points(points).where(self._real.on(points.device) > 0, points), real_only=True)

    def _sums(self, row: Row, order: int = 1) -> np.ndarray:
        terms = ([weight * row[name] for name, weight in each.coefficients.items()] for each in self._constraints)
        return np.array([sum(its[::order]) for its in terms], dtype=float)

    def _is_met(self, row: Row) -> bool:
        """An inequality must hold as a user would add it up, and an equality up to rounding."""
        (lower, upper), sums = (
            np.array([each.limits for each in self._constraints]).T,
            [self._sums(row), self._sums(row, -1)],
        )
        exact = ((lower <= sums) & (sums <= upper)) | (lower == upper)
        return bool(exact.all() and self.holds(self.space.encode([row])))

    def _rounding(self, row: Row, units: dict[str, float], margin: float) -> Row | None:
        """Return the nearest row that meets the constraints, with some values rounded up or down to their units."""
        kinds, (lower, upper) = self.space.parameters, np.array([each.limits for each in self._constraints]).T
        down = row | {n: max(rounded(math.floor(row[n] / u) * u, u), kinds[n].low) for n, u in units.items()}
        up = {n: min(rounded((math.floor(row[n] / u) + 1) * u, u), kinds[n].high) for n, u in units.items()}
        rises = np.array(
            [[each.coefficients.get(n, 0) * (up[n] - down[n]) for n in units] for each in self._constraints]
        )
        scales, inset = np.where(rises.any(-1), abs(rises).max(-1), 1), margin * ((lower < upper) & rises.any(-1))
        low, high = (np.array([lower, upper]) - self._sums(down)) / scales
        raised = scipy.optimize.milp(
            [(up[n] + down[n] - 2 * row[n]) / u for n, u in units.items()],
            integrality=np.ones(len(units)),
            bounds=scipy.optimize.Bounds(0, 1),
            constraints=scipy.optimize.LinearConstraint(rises / scales[:, None], low + inset, high - inset),
            options={"node_limit": 1000},
        ).x
        if raised is None:
            return None
        found = down | {n: float(up[n] if its > 0.5 else down[n]) for n, its in zip(units, raised, strict=True)}
        return found if self._is_met(found) else None

    def _onto_constraints(self, points: Tensor, free: Tensor, passes: int = _PASSES) -> Tensor:
        """Make the least move of the free columns that mends the broken constraints, a few times over.

        A constraint that was broken stays on its limit from then on, and so does a column that left its range.
        """
        matrix, limits = self._matrix.on(points.device), self._inner_limits.on(points.device)
        shares, give = self._as_shares(points), free.expand_as(points).clone()
        for column, ratio in self._logs.items():  # a log scale needs small moves near its lower end
            give[..., column] *= (ratio * (shares[..., column] + 1 / math.expm1(ratio))).square()
        binding, sums = limits[0] == limits[1], (clipped := shares.clamp(0, 1)) @ matrix.T
        ranges_suffice = ((sums.clamp(*limits) - sums).abs() < 1e-9).all(-1, keepdim=True)  # but for the margin
        shares = clipped.where(ranges_suffice, shares)
        for _ in range(passes):
            sums = shares @ matrix.T
            shortfall = sums.clamp(*limits) - sums
            binding = binding | (shortfall != 0)
            rates = matrix * give[..., None, :] * binding[..., None]
            system = rates @ (matrix * binding[..., None]).mT
            system.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(1e-100)
            shares = shares + (torch.linalg.solve_ex(system, shortfall).result[..., None] * rates).sum(-2)
            give, shares = give * ((shares >= 0) & (shares <= 1)), shares.clamp(0, 1)
        return self._as_points(shares).where(free > 0, points)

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
