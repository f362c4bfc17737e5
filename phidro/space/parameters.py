"""The kinds of parameter and context. Each turns its values into columns between 0 and 1."""

import math
from bisect import bisect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.space.descriptors import features_of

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


def rounded(value: float, unit: float) -> float:
    """Return the nearest multiple of a power of ten, as the float that prints so."""
    return round(value, -round(math.log10(unit))) + 0.0


class Numeric:
    """A number that is encoded as its share of a range. If ``size`` is finite, its allowed values form a ladder."""

    low: float
    high: float
    log: bool
    width: ClassVar[int] = 1

    @property
    def size(self) -> float:
        raise NotImplementedError

    def check(self, value: Any) -> float:
        """Return the value in its plain form. One outside the range, or between two steps, is data like any other."""
        number = as_number(value)
        if self.log and number <= 0:
            raise ValueError(f"{value!r} is not positive, which a log scale needs")
        return number if (position := self.position(number)) is None else float(self._rung(position))

    def position(self, value: float) -> int | None:
        """Return the rung of a ladder that a value is on, up to the rounding of a sum such as 0.1 + 0.2."""
        if self.size == math.inf:
            return None
        position = self._nearest(value)
        on_it = math.isclose(value, self._rung(position), rel_tol=1e-14, abs_tol=1e-15 * (self.high - self.low))
        return position if on_it else None

    def encode(self, value: float) -> list[float]:
        """Return the model's columns for a checked value. Those of a rung are, bit for bit, what a search finds."""
        if (position := self.position(value)) is None:
            return [self._share(value)]
        index = torch.tensor(position, dtype=torch.float64, device="cpu") if self.log else position
        return [float(self._shares(index))]

    def encoded(self, positions: Tensor) -> Tensor:
        """Return the columns of some rungs, ``(n, width)``."""
        return self._shares(positions)[:, None]

    def decode(self, columns: list[float]) -> Any:
        """Return the allowed value that the model's columns stand for."""
        [share] = columns
        if self.size < math.inf:
            return self._rung(int(self._index(torch.tensor(share, dtype=torch.float64, device="cpu"))))
        return float(self.high if share >= 1 else min(max(self.at(share), self.low), self.high))

    def at(self, share: Any) -> Any:
        """Return the value that lies this share of the way along the range, or beyond it."""
        return self.low * math.e ** (share * self._scale[1]) if self.log else self.low + share * self._scale[1]

    def from_unit(self, uniform: Tensor) -> Tensor:
        """Turn uniform numbers, ``(n,)``, into evenly spread encoded values, ``(n, width)``."""
        if self.size == math.inf or self.log:
            return self.snap(uniform[:, None])
        return self.encoded((uniform * self.size).floor().clamp(max=self.size - 1))

    def snap(self, columns: Tensor) -> Tensor:
        """Return the nearest allowed encoded values."""
        return columns.clamp(0, 1) if self.size == math.inf else self._shares(self._index(columns))

    def grid(self) -> Tensor:
        """Return every encoded value of a ladder, ``(size, width)``."""
        return self.encoded(torch.arange(self.size, dtype=torch.float64))

    def alternatives(self, columns: Tensor) -> Tensor:
        """Return encoded values worth trying in place of these, ``(..., 1)``: 1, 2, 4, ... steps away."""
        steps = 2 ** torch.arange(int(self.size).bit_length(), dtype=columns.dtype, device=columns.device)
        return self._shares((self._index(columns) + torch.cat([-steps, steps])).clamp(0, self.size - 1))[..., None]

    @cached_property
    def top(self) -> float:
        """The largest allowed value."""
        return self.high if self.size == math.inf else self._rung(int(self.size) - 1)

    @cached_property
    def _scale(self) -> tuple[float, float]:
        """Where the range starts, and its length. A constant has its own size for that, so other old runs count."""
        low, top = (math.log(end) if self.log else end for end in (self.low, self.top))
        return low, top - low or (1 if self.log else abs(low) or 1)

    def _share(self, value: float) -> float:
        origin, length = self._scale
        return ((math.log(value) if self.log else value) - origin) / length

    def _nearest(self, value: float) -> int:
        """Return the nearest rung of an even ladder."""
        return round(min(max((value - self.low) / (self.top - self.low or 1), 0), 1) * (self.size - 1))

    def _rung(self, index: int) -> Any:
        raise NotImplementedError

    def _index(self, shares: Tensor) -> Tensor:
        """Return the same for encoded values."""
        even = (self.at(shares.clamp(0, 1)) - self.low) / (self.top - self.low or 1) if self.log else shares
        return (even.clamp(0, 1) * (self.size - 1)).round()

    def _shares(self, index: Any) -> Any:
        even = index / max(self.size - 1, 1)
        return ((even * (self.top / self.low - 1)).log1p() / self._scale[1]).clamp(max=1) if self.log else even

    def _check_range(self) -> None:
        name = type(self).__name__
        if not as_number(self.low) <= as_number(self.high):
            raise ValueError(f"{name} needs low <= high, got {self.low} and {self.high}.")
        if self.log and self.low <= 0:
            raise ValueError(f"{name} with log=True needs low > 0, got {self.low}.")


@dataclass(frozen=True)
class Real(Numeric):
    """A number from ``low`` to ``high``, which is a constant if they are equal.

    With ``log=True`` it is searched and modelled on a log scale. With a ``step``, only ``low`` plus whole steps is
    suggested.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        self._check_range()
        if self.step is not None and not 0 < as_number(self.step) <= (self.high - self.low or math.inf) * (1 + 1e-9):
            raise ValueError(f"Real needs a step above 0 and within its range, got {self.step}.")

    @cached_property
    def size(self) -> float:
        if self.step is None:
            return 1 if self.low == self.high else math.inf
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    def unit(self, value: float) -> float:
        """Return the last digit worth printing: about a ten-thousandth of the range, or of a log-scale value."""
        extent = min(10 * value, self.high - self.low) if self.log else self.high - self.low
        return 10.0 ** (math.ceil(math.log10(extent) - 1e-9) - 4 - (self.log and extent < self.high - self.low))

    def tidy(self, value: float) -> float:
        """Return an allowed value without needless digits."""
        if self.size < math.inf or not self.low < value < self.high:
            return value
        return float(min(max(rounded(value, self.unit(value)), self.low), self.high))

    def _rung(self, index: int) -> float:
        low, step = self._decimals
        return min(float(low + index * step), float(self.high))

    @cached_property
    def _decimals(self) -> list[Decimal]:
        """The start and the step as they were written, so that 3 x 0.1 is 0.3."""
        return [Decimal(repr(float(each))) for each in (self.low, self.step or 0)]


@dataclass(frozen=True)
class Integer(Numeric):
    """A whole number from ``low`` to ``high``, both included. With ``log=True`` it is on a log scale."""

    low: int
    high: int
    log: bool = False

    def __post_init__(self) -> None:
        self._check_range()
        self.check(self.low), self.check(self.high)

    @property
    def size(self) -> int:
        return int(self.high - self.low + 1)

    def check(self, value: Any) -> int:
        if not (number := super().check(value)).is_integer():
            raise ValueError(f"{value!r} is not a whole number")
        return int(value if isinstance(value, Integral) else number)

    def _rung(self, index: int) -> int:
        return int(self.low) + index


@dataclass(frozen=True, init=False)
class Ordinal(Numeric):
    """One of some numbers, such as the temperatures that a block can hold. A run at another number still counts.

    Levels that are text are in the order given. They make a ``Categorical`` whose descriptor is their rank.
    """

    levels: tuple[float, ...]
    log = False

    def __new__(cls, levels: Sequence[Any] = ()) -> Any:
        if not isinstance(levels, str | set | frozenset) and any(isinstance(level, str) for level in levels):
            return Categorical(levels, [[rank] for rank in range(len(levels))] if len(levels) > 1 else None)
        return super().__new__(cls)

    def __init__(self, levels: Sequence[Any]) -> None:
        if len(levels) == 0 or len(set(map(as_number, levels))) != len(levels):
            raise ValueError(f"Ordinal needs a list of distinct levels, got {levels!r}.")
        ordered = tuple(np.asarray(level).item() for level in sorted(levels))
        vars(self).update(levels=ordered, low=ordered[0], high=ordered[-1])

    @property
    def size(self) -> int:
        return len(self.levels)

    def encode(self, value: float) -> list[float]:
        return [self._share(self.check(value))]

    def _rung(self, index: int) -> float:
        return self.levels[index]

    def _nearest(self, value: float) -> int:
        above = min(bisect(self.levels, value), self.size - 1)
        return min(max(above - 1, 0), above, key=lambda position: abs(self.levels[position] - value))

    def _index(self, shares: Tensor) -> Tensor:
        ladder = self._ladder.on(shares.device)
        return torch.bucketize(shares.contiguous(), (ladder[1:] + ladder[:-1]) / 2).to(shares)

    def _shares(self, index: Tensor) -> Tensor:
        return self._ladder.on(index.device)[index.long()]

    @cached_property
    def _ladder(self) -> Constant:
        return Constant(np.array([self.encode(level)[0] for level in self.levels], dtype=float))


@dataclass(frozen=True, init=False)
class Categorical:
    """One of the given levels, which have no order. Each gets a column of its own.

    ``descriptors`` has a row of numbers for each level, so that a level borrows from those with similar ones. It is a
    DataFrame or a dict that is indexed by the levels, or a list of rows in their order.
    """

    levels: tuple[Hashable, ...]
    descriptors: tuple[tuple[float, ...], ...] | None

    def __init__(self, levels: Sequence[Hashable], descriptors: Any = None) -> None:
        if isinstance(levels, str | set | frozenset) or len(levels) == 0 or len(set(levels)) != len(levels):
            raise ValueError(f"Categorical needs a list of distinct levels, got {levels!r}.")
        vars(self).update(levels=tuple(levels), descriptors=_descriptors(tuple(levels), descriptors))

    @property
    def size(self) -> int:
        return len(self.levels)

    @property
    def width(self) -> int:
        return self.size + self.features.shape[-1]

    @cached_property
    def features(self) -> np.ndarray:
        """What the model gets of the descriptors, ``(size, k)``."""
        return features_of(np.array(self.descriptors or [()] * self.size, dtype=float))

    def check(self, value: Any) -> Hashable:
        if not isinstance(value, str) and pd.isna(value) is True:  # a DataFrame may hold a level of None as NaN
            value = None
        if (position := self.position(value)) is None:
            raise ValueError(f"{value!r} is not one of {list(self.levels)}")
        return self.levels[position]

    def position(self, value: Any) -> int | None:
        return self._positions.get(value) if isinstance(value, Hashable) else None

    def encode(self, value: Hashable) -> list[float]:
        return self._rows[self._positions[value]]

    def encoded(self, positions: Tensor) -> Tensor:
        return self.alternatives(positions)[positions.long()]

    def decode(self, columns: list[float]) -> Hashable:
        return self.levels[columns.index(max(columns[: self.size]))]

    def from_unit(self, uniform: Tensor) -> Tensor:
        return self.encoded((uniform * self.size).clamp(max=self.size - 1))

    def snap(self, columns: Tensor) -> Tensor:
        return self.alternatives(columns)[columns[..., : self.size].argmax(-1)]

    def grid(self) -> Tensor:
        return torch.from_numpy(np.c_[np.eye(self.size), self.features])

    def alternatives(self, columns: Tensor) -> Tensor:
        return self._grid.on(columns.device)

    @cached_property
    def _grid(self) -> Constant:
        return Constant(self.grid())

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._grid.on(torch.device("cpu")).numpy()

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {level: position for position, level in enumerate(self.levels)}


def _descriptors(levels: tuple[Hashable, ...], table: Any) -> tuple[tuple[float, ...], ...] | None:
    if table is None:
        return None
    if isinstance(table, pd.DataFrame | pd.Series):
        if not table.index.is_unique:
            raise ValueError(f"The descriptors have two rows for {table.index[table.index.duplicated()][0]!r}.")
        in_order = isinstance(table.index, pd.RangeIndex) and not set(levels) <= set(table.index)
        table = table.to_numpy() if in_order else dict(zip(table.index, table.to_numpy(), strict=True))
    if isinstance(table, Mapping):
        if missing := [level for level in levels if level not in table]:
            raise ValueError(f"The descriptors have no row for the level {missing[0]!r}.")
        table = [table[level] for level in levels]
    rows = [np.atleast_1d(np.asarray(row, dtype=object)) for row in table]
    if len(rows) != len(levels) or len({row.shape for row in rows}) > 1:
        raise ValueError(f"The descriptors need {len(levels)} rows, one for each level, all of one length.")
    try:
        return tuple(tuple(map(as_number, row)) for row in rows)
    except ValueError as error:
        raise ValueError(f"Among the descriptors, {error}; index a table by its levels.") from None


Parameter = Real | Integer | Ordinal | Categorical


@dataclass(frozen=True)
class Held:
    """A parameter that keeps its columns, but may take one value only."""

    kind: Parameter
    value: Any
    size: ClassVar[int] = 1

    @property
    def width(self) -> int:
        return self.kind.width

    def check(self, value: Any) -> Any:
        return self.kind.check(value)

    def encode(self, value: Any) -> list[float]:
        return self.kind.encode(value)

    def position(self, value: Any) -> int | None:
        return 0 if value == self.value else None

    def encoded(self, positions: Tensor) -> Tensor:
        return self.grid().expand(len(positions), -1)

    def decode(self, columns: list[float]) -> Any:
        return self.value

    def from_unit(self, uniform: Tensor) -> Tensor:
        return self.encoded(uniform)

    def snap(self, columns: Tensor) -> Tensor:
        return self.alternatives(columns)[0].expand_as(columns)

    def grid(self) -> Tensor:
        return torch.tensor(np.array([self.encode(self.value)]), dtype=torch.float64)

    def alternatives(self, columns: Tensor) -> Tensor:
        return self._grid.on(columns.device)

    @cached_property
    def _grid(self) -> Constant:
        return Constant(self.grid())


def allowed(kind: Parameter, value: Any) -> Any:
    """Return a value in its plain form, or say why it could not be suggested."""
    value = kind.check(value)
    if isinstance(kind, Categorical) or (kind.size == math.inf and kind.low <= value <= kind.high):
        return value
    position = kind.position(value)
    nearest = kind.decode(kind.encode(value)) if position is None else kind._rung(position)
    if not math.isclose(nearest, value, rel_tol=1e-9, abs_tol=1e-12 * (kind.high - kind.low)):
        raise ValueError(f"{value:g} is not allowed; the nearest value that is allowed is {nearest:g}")
    return value if kind.size == math.inf else nearest
