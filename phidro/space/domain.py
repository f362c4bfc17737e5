"""The decisions that may be suggested."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.kernels import squared_distances
from phidro.space.combinations import Combinations
from phidro.space.encoding import Space
from phidro.space.forbidden import Entries, Forbidden
from phidro.space.parameters import Numeric, Ordinal, Row

ENUMERATED = 4096  # so many decisions are scored whole
_SIFTED = 2**14  # Sobol points among which the allowed ones are sought
_POOL = 2048  # evenly spread points, from which a search takes its samples
_PLENTY = 256  # of rare points. With fewer, integer programs look for more, and walks vary what they find.
_SOLVED, _WALK = 16, 32  # the number of those programs, and the steps of a walk


class Domain:
    """The points of a space that are not forbidden.

    A subclass narrows it by what it samples and allows, and by where it projects a point.
    """

    def __init__(self, space: Space, forbidden: Entries = ()) -> None:
        self.space, self.is_narrowed, self._pools = space, bool(forbidden), dict[int, Constant]()
        self._forbidden = Forbidden(space, forbidden)
        self._ladders = {
            space.spans[name].start: kind
            for name, kind in space.parameters.items()
            if isinstance(kind, Numeric) and 1 < kind.size < math.inf
        }
        self._uneven = {column: kind for column, kind in self._ladders.items() if kind.log or isinstance(kind, Ordinal)}
        even = {column: kind.size - 1 for column, kind in self._ladders.items() if column not in self._uneven}
        self._even_steps = Constant(np.array([even.get(column, 0) for column in range(space.width)], dtype=float))
        self.movable_columns = sorted([*space.real_columns, *self._ladders])  # the numbers that are not constant
        self.movable = Constant(np.isin(range(space.width), self.movable_columns).astype(float))
        self.real_columns = Constant(np.array(space.real_columns, dtype=int))

    @property
    def is_finite(self) -> bool:
        return self.space.size < math.inf

    @property
    def has_numbers(self) -> bool:
        """Whether some parameter is a number that can vary, and not a level."""
        return bool(self.movable_columns)

    @cached_property
    def is_enumerated(self) -> bool:
        """Whether a search scores every point."""
        if self.space.size <= ENUMERATED:
            return True
        return self.is_finite and self.is_narrowed and self._combinations().are_at_most(ENUMERATED)

    @property
    def is_empty(self) -> bool:
        return self.is_narrowed and not (self.holds(self.space.sample(64, 0)).any() or len(self._rare))

    @cached_property
    def every(self) -> Constant:
        """The points of a domain that is enumerated."""
        return Constant(self._kept_of(self.space.grid()) if self.space.size <= ENUMERATED else self._rare)

    @property
    def count(self) -> int:
        """How many those are."""
        return len(self.every.on(torch.device("cpu")))

    def blocks(self, device: torch.device) -> Iterator[Tensor]:
        """Yield ``every`` point, in as many parts as its size calls for."""
        yield self.every.on(device)

    def at(self, positions: Tensor) -> Tensor:
        """Return the points at some positions in ``every``."""
        return self.every.on(positions.device)[positions]

    def holds(self, points: Tensor) -> Tensor:
        """Return whether each point of the space, ``(..., width)``, may be suggested."""
        return ~self._forbidden.hits(points)

    def decode(self, point: Tensor) -> Row:
        """Return a point as a decision that is allowed, without needless digits."""
        return self.space.tidy(self.space.decode(point[None])[0])

    def sample(self, n: int, seed: int) -> Tensor:
        """Return n evenly spread points, or none if there is none. A larger n continues the same sequence."""
        if not self.is_narrowed:
            return self.space.sample(n, seed)
        found = []
        for points in self.space.samples(max(n, _SIFTED), seed, _POOL):
            found.append(self._kept_of(points))
            if sum(map(len, found)) >= n:
                return torch.cat(found)[:n]
        sifted = torch.cat(found)
        return cycled(torch.cat([sifted, self._further(n - len(sifted), seed)]), n)

    def pool(self, n: int) -> Constant:
        """Return at least n evenly spread points, which are always the same."""
        if (size := max(n, _POOL)) not in self._pools:
            self._pools[size] = Constant(self.sample(size, 0))
        return self._pools[size]

    def project(self, points: Tensor, real_only: bool = False) -> Tensor:
        """Return points that were moved off their ranges or steps, back on them. ``holds`` says if that is enough."""
        points = points.clamp(0, 1)
        if self._ladders and not real_only:
            steps = self._even_steps.on(points.device)
            points = torch.where(steps > 0, (points * steps).round() / steps.clamp(min=1), points)
            for column, kind in self._uneven.items():
                points[..., column, None] = kind.snap(points[..., column, None])
        return points

    def with_exchanges(self, changed: Tensor, before: Tensor) -> Tensor:
        """Return changes of one parameter, ``(..., k, width)``, with ways in which another one can make up for each."""
        return changed

    def allowed(self, points: Tensor, otherwise: Tensor) -> Tensor:
        """Return the points of the space that may be suggested, and another in place of each that may not."""
        return points.where(self.holds(points)[..., None], otherwise) if self.is_narrowed else points

    def nearest(self, points: Tensor, otherwise: Tensor) -> Tensor:
        """Return allowed points at or beside some others."""
        if not self.is_enumerated:
            return self.allowed(self.project(self.space.snap(points)), otherwise)
        gaps = [squared_distances(points.flatten(0, -2), block).float() for block in self.blocks(points.device)]
        return self.at(torch.cat(gaps, -1).argmin(-1)).view(points.shape)

    def _further(self, n: int, seed: int) -> Tensor:
        """Return up to n points, for a Sobol sequence that has too few allowed ones."""
        return self._rare[torch.randperm(len(self._rare), generator=torch.Generator().manual_seed(seed))[:n]]

    @cached_property
    def _rare(self) -> Tensor:
        """Allowed points, however few there are. It is empty only if the domain is."""
        positions, is_complete = self._combinations().listed(2 * ENUMERATED)
        points = self.space.at(torch.from_numpy(positions))
        if columns := self.space.real_columns:
            points = cycled(points, max(len(points), _POOL))
            points[:, columns] = self.space.sample(max(len(points), 1), 0)[: len(points), columns]
            points = self.project(points, real_only=True)
        points = self._kept_of(points)
        if len(points) >= _PLENTY or (is_complete and not (len(positions) and columns)):
            return points
        positions, is_impossible = self._combinations().solved(_SOLVED)
        points = torch.cat([points, self._kept_of(self._of_solution(torch.from_numpy(positions)))])
        if not (len(points) or is_impossible):
            raise ValueError("A long search found no decision that is allowed; loosen the constraints.")
        return self._varied(points) if len(points) and self.space.discrete_columns else points

    def _varied(self, found: Tensor) -> Tensor:
        """Return the distinct points of walks from these, in each step of which a parameter or two are drawn afresh."""
        points, generator = cycled(found, _PLENTY), torch.Generator().manual_seed(0)
        widths = torch.tensor([kind.width for kind in self.space.parameters.values()])
        for others in self.space.samples(_WALK * _PLENTY, 0, _PLENTY):
            drawn = torch.rand(_PLENTY, len(widths), generator=generator) < 1 / len(widths)
            points = self.allowed(self.project(others.where(drawn.repeat_interleave(widths, 1), points)), points)
            found = torch.cat([found, points])
        return found.unique(dim=0)

    def _combinations(self) -> Combinations:
        return Combinations(self.space, self._forbidden, np.zeros((0, len(self.space.parameters))), *np.zeros((2, 0)))

    def _of_solution(self, positions: Tensor) -> Tensor:
        return self.space.at(positions)

    def _kept_of(self, points: Tensor) -> Tensor:
        return points[self.holds(points)]


def cycled(points: Tensor, n: int) -> Tensor:
    """Return n of the points, from the first again if they run out."""
    return points[torch.arange(n) % len(points)] if len(points) else points
