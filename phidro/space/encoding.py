"""A set of named parameters, and its encoding as points of the unit cube."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from phidro.space.parameters import Categorical, Parameter, Real, is_blank

Row = dict[str, Any]


class Space:
    """Converts between rows, which map names to values, and float64 points on the CPU."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        for name, parameter in parameters.items():
            if not isinstance(parameter, Parameter):
                raise ValueError(f"{name!r} is {parameter!r}; give a phidro.Real, Integer or Categorical.")
        self.parameters = dict(parameters)
        edges = [0, *accumulate(parameter.width for parameter in parameters.values())]
        self.spans = {name: slice(*edges[i : i + 2]) for i, name in enumerate(parameters)}
        self.width = edges[-1]
        self.size = math.prod(parameter.size for parameter in parameters.values())
        continuous = [self.spans[name].start for name, each in parameters.items() if isinstance(each, Real)]
        self.discrete_columns = [column for column in range(self.width) if column not in continuous]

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
        known = {
            name: kind
            for name, kind in self.parameters.items()
            if name in row and (not is_blank(row[name]) or _is_level(row[name], kind))
        }
        return Space(known).check(row)

    def covers(self, row: Row) -> bool:
        """Return whether a checked row has all of this space's values."""
        return self.parameters.keys() <= row.keys()

    def allowed(self, points: Tensor) -> Tensor:
        """Return those of the points that may be suggested."""
        return points

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """Return checked rows as points, ``(len(rows), width)``."""
        points = [[each for name, kind in self.parameters.items() for each in kind.encode(row[name])] for row in rows]
        return torch.tensor(points, dtype=torch.float64).reshape(len(rows), self.width)

    def decode(self, points: Tensor) -> list[Row]:
        """Return points as rows."""
        return [
            {name: kind.decode(point[self.spans[name]]) for name, kind in self.parameters.items()}
            for point in points.tolist()
        ]

    def from_unit(self, uniform: Tensor) -> Tensor:
        """Turn uniform numbers, one column per parameter, into points."""
        kinds = self.parameters.values()
        return torch.cat([kind.from_unit(column) for kind, column in zip(kinds, uniform.T, strict=True)], -1)

    def sample(self, n: int, seed: int) -> Tensor:
        """Return the first n points of a scrambled Sobol sequence."""
        return self.from_unit(SobolEngine(len(self.parameters), scramble=True, seed=seed).draw(n, dtype=torch.float64))

    def random(self, n: int) -> Tensor:
        """Return n points drawn with torch's global generator."""
        return self.from_unit(torch.rand(n, len(self.parameters), dtype=torch.float64))

    def grid(self) -> Tensor:
        """Return every point of a space with no ``Real`` in it."""
        axes = [(torch.arange(kind.size, dtype=torch.float64) + 0.5) / kind.size for kind in self.parameters.values()]
        return self.from_unit(torch.cartesian_prod(*axes).reshape(-1, len(axes)))

    def neighbours(self, points: Tensor) -> Tensor:
        """Return each point, then its variants with one discrete parameter changed: ``(n, variants, width)``."""
        variants = [points[:, None, :]]
        for name, kind in self.parameters.items():
            if not isinstance(kind, Real):
                others = torch.stack([kind.alternatives(point[self.spans[name]]) for point in points])
                variants.append(points[:, None, :].repeat(1, others.shape[1], 1))
                variants[-1][..., self.spans[name]] = others
        return torch.cat(variants, 1)


def _is_level(value: Any, kind: Parameter) -> bool:
    return isinstance(kind, Categorical) and isinstance(value, str | None) and value in kind.levels
