"""The decisions that may be suggested."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.kernels import keys, same, squared_distances
from phidro.space.encoding import Space
from phidro.space.parameters import Numeric, Row

Forbidden = Sequence[
    Mapping[str, Sequence[Any]]
]  # each entry forbids the decisions with one of these values for each name

SIFTED = 2**14  # Sobol points among which the allowed ones are sought
_ENUMERATED = 4096  # a finite space up to this size is scored whole
_POOL = 2048  # evenly spread points, from which a search takes its samples
_SPREAD = 256  # the first candidates of a list's sequence, each of which is as far as can be from those before it


class Domain:
    """The points of a space that are not forbidden.

    A subclass narrows it by what it samples and allows, and by where it projects a point.
    """

    def __init__(self, space: Space, forbidden: Forbidden = ()) -> None:
        self.space, self.is_narrowed, self._pools = space, bool(forbidden), dict[int, Constant]()
        self._forbidden = [
            [
                (space.spans[name], Constant(np.array([*map(space.parameters[name].encode, its)])))
                for name, its in e.items()
            ]
            for e in forbidden
        ]
        self._ladders = {
            space.spans[name].start: kind
            for name, kind in space.parameters.items()
            if isinstance(kind, Numeric) and 1 < kind.size < math.inf
        }
        self.movable_columns = sorted([*space.real_columns, *self._ladders])  # the numbers that are not constant
        self.movable = Constant(np.isin(range(space.width), self.movable_columns).astype(float))
        self.real_columns = Constant(np.array(space.real_columns, dtype=int))

    @property
    def is_finite(self) -> bool:
        return self.space.size < math.inf

    @property
    def is_enumerated(self) -> bool:
        """Whether ``rank`` returns every point."""
        return self.space.size <= _ENUMERATED

    @cached_property
    def every(self) -> Constant:
        """The points of a domain that is enumerated."""
        return Constant((grid := self.space.grid())[self.holds(grid)])

    def holds(self, points: Tensor) -> Tensor:
        """Return whether each point of the space, ``(..., width)``, may be suggested."""
        allowed = torch.ones_like(points[..., 0], dtype=torch.bool)
        for entry in self._forbidden:
            matches = [same(points[..., None, span], its.on(points.device)).any(-1)[..., 0] for span, its in entry]
            allowed &= ~torch.stack(matches).all(0)
        return allowed

    def decode(self, point: Tensor) -> Row:
        """Return a point as a decision that is allowed, without needless digits."""
        return self.space.tidy(self.space.decode(point[None])[0])

    def sample(self, n: int, seed: int) -> Tensor:
        """Return n evenly spread points, or none if none is found. A larger n continues the same sequence."""
        points = self.space.sample(max(n, SIFTED) if self._forbidden else n, seed)
        return cycled(points[self.holds(points)], n)

    def pool(self, n: int) -> Constant:
        """Return at least n evenly spread points, which are always the same."""
        if (size := max(n, _POOL)) not in self._pools:
            self._pools[size] = Constant(self.sample(size, 0))
        return self._pools[size]

    def project(self, points: Tensor, real_only: bool = False) -> Tensor:
        """Return points that were moved off their ranges or steps, back on them. ``holds`` says if that is enough."""
        points = points.clamp(0, 1)
        for column, kind in () if real_only else self._ladders.items():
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
        every = self.every.on(points.device)
        return every[squared_distances(points.flatten(0, -2), every).float().argmin(-1)].view(points.shape)


class ListedDomain(Domain):
    """Some decisions, each of which is given back as it was written."""

    is_finite = is_enumerated = True

    def __init__(self, within: Domain, rows: list[Row]) -> None:
        super().__init__(within.space)
        points = self.space.encode(rows)
        kept = within.holds(points) & same(self.space.snap(points)[:, None], points[:, None])[:, 0, 0]
        unique = {tuple(point): row for point, row, ok in zip(points.tolist(), rows, kept, strict=True) if ok}
        self._points, self._rows = points.new_tensor(list(unique)).view(-1, self.space.width), list(unique.values())
        self.every, self._keys = Constant(self._points), keys(self._points)

    def decode(self, point: Tensor) -> Row:
        return dict(self._rows[int((self._keys - keys(point)).abs().argmin())])

    def sample(self, n: int, seed: int) -> Tensor:
        points = self._points[torch.randperm(len(self._points), generator=torch.Generator().manual_seed(seed))]
        room, count = torch.full((len(points),), math.inf, dtype=points.dtype), min(n, len(points), _SPREAD)
        for step in range(count):
            chosen = room.argmax()
            room = room.minimum((points - points[chosen]).square().sum(-1))
            room[chosen] = step - count  # which keeps the order
        return cycled(points[room.clamp(max=0).argsort(stable=True)], n)


def cycled(points: Tensor, n: int) -> Tensor:
    """Return n of the points, from the first again if they run out."""
    return points[torch.arange(n) % len(points)] if len(points) else points
