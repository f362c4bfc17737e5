"""The kinds of parameter and context, and the encoding of named ones as points of the unit cube."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

Row = dict[str, Any]

_LARGEST = 1e100  # the model squares these numbers


def as_number(value: Any) -> float:
    """Return a finite float, or say what the value is instead."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not a finite number")
    if abs(number) > _LARGEST:
        raise ValueError(f"{value!r} is beyond {_LARGEST:g}, the largest size of a number")
    return number


def is_blank(value: Any) -> bool:
    """Return whether the value is one of the marks of an empty cell."""
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


@dataclass(frozen=True)
class Real:
    """A number from ``low`` to ``high``. With ``log=True`` it is searched and modelled on a log scale."""

    low: float
    high: float
    log: bool = False
    width: ClassVar[int] = 1
    size: ClassVar[float] = math.inf

    def __post_init__(self) -> None:
        if not as_number(self.low) < as_number(self.high):
            raise ValueError(f"Real needs low < high, got {self.low} and {self.high}.")
        if self.log and self.low <= 0:
            raise ValueError(f"Real with log=True needs low > 0, got {self.low}.")

    def check(self, value: Any) -> float:
        """Return the value in its plain form. One outside the range is data like any other."""
        number = as_number(value)
        if self.log and number <= 0:
            raise ValueError(f"{value!r} is not positive, which a log scale needs")
        return number

    def encode(self, value: float) -> list[float]:
        """Return the model's columns for a checked value."""
        low, high, value = (math.log(each) if self.log else each for each in (self.low, self.high, value))
        return [(value - low) / (high - low)]

    def decode(self, columns: list[float]) -> float:
        """Return the value that the model's columns stand for, within the range."""
        [share] = columns
        if not 0 < share < 1:
            return float(self.low if share <= 0 else self.high)
        return float(min(max(self.at(share), self.low), self.high))

    def at(self, share: float) -> float:
        """Return the value that lies this share of the way from low to high, or beyond them."""
        return self.low * (self.high / self.low) ** share if self.log else self.low + share * (self.high - self.low)

    def from_unit(self, uniform: Tensor) -> Tensor:
        """Turn uniform numbers, ``(n,)``, into evenly spread encoded values, ``(n, width)``."""
        return uniform[:, None]


@dataclass(frozen=True)
class Integer:
    """A whole number from ``low`` to ``high``, both included."""

    low: int
    high: int
    width: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if not self.check(self.low) < self.check(self.high):
            raise ValueError(f"Integer needs low < high, got {self.low} and {self.high}.")

    @property
    def size(self) -> int:
        return int(self.high - self.low + 1)

    def check(self, value: Any) -> int:
        if not as_number(value).is_integer():
            raise ValueError(f"{value!r} is not a whole number")
        return int(value)

    def encode(self, value: int) -> list[float]:
        return [(value - self.low) / (self.high - self.low)]

    def decode(self, columns: list[float]) -> int:
        return int(self.low) + round(min(max(columns[0], 0), 1) * (self.size - 1))

    def from_unit(self, uniform: Tensor) -> Tensor:
        return ((uniform * self.size).floor().clamp(max=self.size - 1) / (self.size - 1))[:, None]

    def alternatives(self, columns: Tensor) -> Tensor:
        """Return encoded values worth trying in place of these, ``(..., 1)``: 1, 2, 4, ... steps away."""
        steps = columns.new_tensor([2**power for power in range(self.size.bit_length())])
        index = (columns * (self.size - 1)).round() + torch.cat([-steps, steps])
        return (index.clamp(0, self.size - 1) / (self.size - 1))[..., None]


@dataclass(frozen=True, init=False)
class Categorical:
    """One of the given levels, which have no order. Each gets a column of its own."""

    levels: tuple[Hashable, ...]

    def __init__(self, levels: Sequence[Hashable]) -> None:
        if isinstance(levels, str | set | frozenset) or len(levels) == 0 or len(set(levels)) != len(levels):
            raise ValueError(f"Categorical needs a list of distinct levels, got {levels!r}.")
        object.__setattr__(self, "levels", tuple(levels))

    @property
    def size(self) -> int:
        return len(self.levels)

    @property
    def width(self) -> int:
        return len(self.levels)

    def check(self, value: Any) -> Hashable:
        if pd.isna(value) is True:  # a DataFrame may hold a level of None as NaN
            value = None
        if value not in self.levels:
            raise ValueError(f"{value!r} is not one of {list(self.levels)}")
        return self.levels[self.levels.index(value)]

    def decode(self, columns: list[float]) -> Hashable:
        return self.levels[columns.index(max(columns))]

    def from_unit(self, uniform: Tensor) -> Tensor:
        return self.alternatives(uniform)[(uniform * self.size).long().clamp(max=self.size - 1)]

    def alternatives(self, columns: Tensor) -> Tensor:
        return torch.eye(self.size, dtype=columns.dtype, device=columns.device)


Parameter = Real | Integer | Categorical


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
        told = {name: kind for name, kind in self.parameters.items() if name in row}
        return Space({name: kind for name, kind in told.items() if _is_value(row[name], kind)}).check(row)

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
        for name, kind in self.parameters.items():
            values = [row[name] for row in rows]
            if isinstance(kind, Categorical):
                points[range(len(rows)), self.columns(name, values)] = 1
            else:
                points[:, self.spans[name].start] = [kind.encode(value)[0] for value in values]
        return torch.from_numpy(points)

    def decode(self, points: Tensor) -> list[Row]:
        """Return points as rows."""
        kinds = self.parameters.items()
        return [{name: kind.decode(point[self.spans[name]]) for name, kind in kinds} for point in points.tolist()]

    def from_unit(self, uniform: Tensor) -> Tensor:
        """Turn uniform numbers, one column per parameter, into points."""
        kinds = self.parameters.values()
        return torch.cat([kind.from_unit(column) for kind, column in zip(kinds, uniform.T, strict=True)], -1)

    def sample(self, n: int, seed: int) -> Tensor:
        """Return the first n points of a scrambled Sobol sequence."""
        return self.from_unit(SobolEngine(len(self.parameters), scramble=True, seed=seed).draw(n, dtype=torch.float64))

    def grid(self) -> Tensor:
        """Return every point of a space with no ``Real`` in it."""
        axes = [(torch.arange(kind.size, dtype=torch.float64) + 0.5) / kind.size for kind in self.parameters.values()]
        return self.from_unit(torch.cartesian_prod(*axes).reshape(-1, len(axes)))


def _is_value(cell: Any, kind: Parameter) -> bool:
    return not is_blank(cell) or (isinstance(cell, str | None) and cell in getattr(kind, "levels", ()))
