"""The kinds of parameter and context, and how each maps to the model's columns in [0, 1]."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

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
        """Return encoded values worth trying in place of this one: 1, 2, 4, ... steps away."""
        steps = columns.new_tensor([2**power for power in range(self.size.bit_length())])
        index = (columns * (self.size - 1)).round() + torch.cat([-steps, steps])
        return (index.clamp(0, self.size - 1) / (self.size - 1))[:, None]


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

    def encode(self, value: Hashable) -> list[float]:
        return [float(value == level) for level in self.levels]

    def decode(self, columns: list[float]) -> Hashable:
        return self.levels[columns.index(max(columns))]

    def from_unit(self, uniform: Tensor) -> Tensor:
        return self.alternatives(uniform)[(uniform * self.size).long().clamp(max=self.size - 1)]

    def alternatives(self, columns: Tensor) -> Tensor:
        return torch.eye(self.size, dtype=columns.dtype, device=columns.device)


Parameter = Real | Integer | Categorical
