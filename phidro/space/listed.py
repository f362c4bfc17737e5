"""A list of candidates as the domain."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.kernels import keys, same
from phidro.space.domain import Domain, cycled
from phidro.space.encoding import Space
from phidro.space.parameters import Held, Row

_SPREAD = 256  # the first candidates of a list's sequence, each of which is as far as can be from those before it
_BLOCK = 2**20  # numbers that are encoded at a time


class Candidates:
    """Distinct rows. A long list with many levels would fill the memory as points, so each value is encoded once."""

    def __init__(self, space: Space, rows: list[Row]) -> None:
        self.rows = list({tuple(row.values()): row for row in rows}.values())
        self._columns = list[tuple[Constant, Constant]]()
        for name, kind in space.parameters.items():
            places = dict[object, int]()
            codes = np.array([places.setdefault(row[name], len(places)) for row in self.rows])
            self._columns.append((Constant(np.array([*map(kind.encode, places)], dtype=float)), Constant(codes)))

    def __repr__(self) -> str:
        return repr(self.rows)

    def points(self, positions: Tensor) -> Tensor:
        """Return some of the rows as points, ``(..., width)``."""
        device = positions.device
        return torch.cat([table.on(device)[codes.on(device)[positions]] for table, codes in self._columns], -1)


class ListedDomain(Domain):
    """The candidates that lie within another domain, each of which is given back as it was written."""

    is_finite = is_enumerated = True

    def __init__(self, within: Domain, candidates: Candidates) -> None:
        super().__init__(within.space)
        self._candidates, self._block = candidates, max(_BLOCK // self.space.width, _SPREAD)
        held = [(self.space.spans[name], k.grid()) for name, k in self.space.parameters.items() if isinstance(k, Held)]
        kept, found = [], []
        for points in map(candidates.points, torch.arange(len(candidates.rows)).split(self._block)):
            matches = [same(points[:, span], value)[:, 0] for span, value in held]
            kept.append(torch.stack([within.holds(points), *matches]).all(0))
            found.append(keys(points))
        self._kept = torch.cat(kept).nonzero()[:, 0]
        self._positions, self._keys = Constant(self._kept), torch.cat(found)[self._kept]

    @property
    def is_empty(self) -> bool:
        return not self.count

    @property
    def count(self) -> int:
        return len(self._kept)

    @cached_property
    def every(self) -> Constant:
        return Constant(self._candidates.points(self._kept))

    def blocks(self, device: torch.device) -> Iterator[Tensor]:
        if self.count <= self._block:
            return super().blocks(device)
        return map(self._candidates.points, self._positions.on(device).split(self._block))

    def at(self, positions: Tensor) -> Tensor:
        if self.count <= self._block:
            return super().at(positions)
        return self._candidates.points(self._positions.on(positions.device)[positions])

    def decode(self, point: Tensor) -> Row:
        return dict(self._candidates.rows[self._kept[(self._keys - keys(point)).abs().argmin()]])

    def sample(self, n: int, seed: int) -> Tensor:
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(seed))
        points = self.at(order[: self._block])
        room, count = torch.full((len(points),), math.inf, dtype=points.dtype), min(n, len(points), _SPREAD)
        for step in range(count):
            chosen = room.argmax()
            room = room.minimum((points - points[chosen]).square_().sum(-1))
            room[chosen] = step - count  # which keeps the order
        order[: len(points)] = order[room.clamp(max=0).argsort(stable=True)]
        return self.at(cycled(order, n))
