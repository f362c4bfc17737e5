"""Named parameters together, as points of the unit cube."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from phidro.space.parameters import Held, Parameter, Real, Row, allowed, is_blank


class Space:
    """Converts between rows, which map names to values, and float64 points on the CPU.

    With no parameters, a point is a single 0.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            if not isinstance(parameter, Parameter | Held):
                raise ValueError(f"{name!r} is {parameter!r}; give a phidro.Real, Integer, Ordinal or Categorical.")
        self.parameters = dict(parameters)
        edges = [0, *accumulate(parameter.width for parameter in parameters.values())]
        self.spans = {name: slice(*edges[i : i + 2]) for i, name in enumerate(parameters)}
        self.width = edges[-1] or 1
        self.size = math.prod(parameter.size for parameter in parameters.values())
        self.real_columns = [self.spans[name].start for name, each in parameters.items() if each.size == math.inf]
        self.discrete_columns = sorted(set(range(self.width)) - set(self.real_columns))

    def check(self, row: Mapping[str, Any]) -> Row:
        """Return this space's part of a row, in plain form, or say which value is wrong."""
        checked = {}
        for name, parameter in self.parameters.items():
            if name not in row:
                raise ValueError(f"{name!r} is missing")
            try:
                checked[name] = parameter.check(row[name])
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}") from None
        return checked

    def check_known(self, row: Mapping[str, Any]) -> Row:
        """Return the same for those values that the row has. ``None`` is a value only where it is a level."""
        told = {name: kind for name, kind in self.parameters.items() if name in row}
        return Space({name: kind for name, kind in told.items() if _is_value(row[name], kind)}).check(row)

    def allowed(self, values: Mapping[str, Any]) -> Row:
        """Return some values in plain form, or say which could not be suggested."""
        checked = {}
        for name, value in values.items():
            if name not in self.parameters:
                raise ValueError(f"{name!r} is not one of {list(self.parameters)}")
            try:
                checked[name] = allowed(self.parameters[name], value)
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}") from None
        return checked

    def holding(self, values: Row) -> "Space":
        """Return the space with the same columns in which some parameters have one value only."""
        return Space(
            {name: Held(kind, values[name]) if name in values else kind for name, kind in self.parameters.items()}
        )

    def covers(self, row: Row) -> bool:
        """Return whether a checked row has all of this space's values."""
        return self.parameters.keys() <= row.keys()

    def columns(self, name: str, levels: Sequence[Hashable]) -> list[int]:
        """Return the column of each of some levels of a categorical parameter."""
        columns = dict(zip(getattr(self.parameters[name], "levels", ()), count(self.spans[name].start), strict=False))
        return [columns[level] for level in levels]

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """Return checked rows as points, ``(len(rows), width)``."""
        points = np.zeros((len(rows), self.width))
        for name, kind in self.parameters.items() if len(rows) else ():
            points[:, self.spans[name]] = [kind.encode(row[name]) for row in rows]
        return torch.from_numpy(points)

    def decode(self, points: Tensor) -> list[Row]:
        """Return points as rows."""
        kinds = self.parameters.items()
        return [{name: kind.decode(point[self.spans[name]]) for name, kind in kinds} for point in points.tolist()]

    def tidy(self, row: Row) -> Row:
        """Return a row without needless digits."""
        kinds = self.parameters
        return {name: kinds[name].tidy(v) if isinstance(kinds.get(name), Real) else v for name, v in row.items()}

    def snap(self, points: Tensor) -> Tensor:
        """Return the nearest points of the space."""
        if not self.discrete_columns:
            return points.clamp(0, 1)
        return torch.cat([kind.snap(points[..., self.spans[name]]) for name, kind in self.parameters.items()], -1)

    def from_unit(self, uniform: Tensor) -> Tensor:
        """Turn uniform numbers, one column per parameter, into points."""
        kinds = self.parameters.values()
        return torch.cat([kind.from_unit(column) for kind, column in zip(kinds, uniform.T, strict=True)], -1)

    def sample(self, n: int, seed: int) -> Tensor:
        """Return the first n points of a scrambled Sobol sequence."""
        return next(self.samples(n, seed, n))

    def samples(self, n: int, seed: int, block: int) -> Iterator[Tensor]:
        """Yield the same points, so many at a time."""
        engine = SobolEngine(len(self.parameters), scramble=True, seed=seed)
        for start in range(0, n, block):
            yield self.from_unit(engine.draw(min(block, n - start), dtype=torch.float64))

    def at(self, positions: Tensor) -> Tensor:
        """Turn the position of each parameter's level or step into points. That of a real one is its column."""
        pairs = zip(self.parameters.values(), positions.T, strict=True)
        return torch.cat([each[:, None] if kind.size == math.inf else kind.encoded(each) for kind, each in pairs], -1)

    def grid(self) -> Tensor:
        """Return every point of a finite space."""
        axes = [kind.grid() for kind in self.parameters.values()] or [torch.zeros(1, 1, dtype=torch.float64)]
        places = torch.cartesian_prod(*(torch.arange(len(axis)) for axis in axes)).reshape(-1, len(axes))
        return torch.cat([axis[its] for axis, its in zip(axes, places.T, strict=True)], -1)


def _is_value(cell: Any, kind: Parameter) -> bool:
    return not is_blank(cell) or (isinstance(cell, str | None) and cell in getattr(kind, "levels", ()))
