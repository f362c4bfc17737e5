"""The columns of a study's data file, and what their cells mean."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from statistics import median
from typing import Any, NamedTuple

from phidro.campaign import spelling
from phidro.campaign.grids import NOT_UTF_8, is_undecoded
from phidro.documents import nearest
from phidro.space import Row
from phidro.space.parameters import Categorical, Numeric, Parameter, as_number
from phidro.study.history import FAILED
from phidro.study.outcomes import Outcome

Record = dict[str, str]  # a row's cells in the study's columns


class Mistake(NamedTuple):
    """What is wrong with a row, or with its cell in a column."""

    cause: str | ValueError
    column: str | None = None

    def __str__(self) -> str:
        return f", column {self.column!r}: {self.cause}" if self.column else f": {self.cause}"


class _UnknownLevel(ValueError):
    """Finding the nearest level is slow, so it waits until the message is shown."""

    def __str__(self) -> str:
        text, levels = self.args
        return f"{text!r} is not a level of the study; the nearest is {nearest(text, levels)!r}"


class Mark(NamedTuple):
    """A decimal mark, if one is known, and whether numbers have shown it or it is only the usual one."""

    mark: str | None
    shown: bool = False

    @classmethod
    def typed(cls, text: str) -> "Mark":
        """Return that of a number that stands alone."""
        return cls("," if "," in text else ".")


@dataclass(frozen=True)
class Columns:
    """The columns that a study needs. Levels are text, and every cell that comes here is tidy."""

    parameters: Mapping[str, Parameter]
    contexts: Mapping[str, Parameter]
    outcomes: Sequence[str]
    blanks: Mapping[str, str] = field(default_factory=dict)  # what an empty cell of a column stands for
    controls: Collection[str] = ()  # the columns in which an empty cell means that the row is skipped
    labels: Sequence[str] = ()  # columns of free text
    unwanted: Collection[str] = ()  # the outcomes without a goal or a limit, which do not finish a row
    expected: Mapping[str, Outcome] = field(default_factory=dict)  # what the study says of its outcomes

    @property
    def are_experiments(self) -> bool:
        """Whether the table is a study's data, and not its candidates, descriptors or past contexts."""
        return bool(self.parameters and self.outcomes)

    @cached_property
    def kinds(self) -> dict[str, Parameter | None]:
        return {**self.parameters, **self.contexts, **dict.fromkeys([*self.outcomes, *self.labels])}

    @cached_property
    def numeric(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if not (isinstance(kind, Categorical) or name in self.labels)]

    def found_in(self, cells: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each name that a row has, where it stands. An exact spelling beats another letter case."""
        found: dict[str, list[int]] = {}
        for place in compress(range(len(cells)), cells):
            meant = self._names.meanings(cells[place])
            if len(meant) == 1 and (cells[place] == meant[0] or meant[0] not in cells):
                found.setdefault(meant[0], []).append(place)
        return found

    def echoed_in(self, cells: Sequence[str]) -> set[str]:
        """Return the names that a row has, alone or with more words, as in 'Final yield (%)'."""
        line = "|".join(map(_phrase, filter(None, cells)))
        return {name for name, phrase in self._phrases.items() if phrase in line}

    def skips(self, record: Mapping[str, str]) -> bool:
        """Return whether a row is a control. The contexts of a row without a result are empty for another reason."""
        return any(not record[name] for name in self.controls if name in self.parameters or self._has_result(record))

    def experiment(self, record: Record, marks: Mapping[str, Mark]) -> tuple[Row, list[Mistake]]:
        """Return a row's cells, by name, as ``Optimizer.tell`` takes them, and its mistakes."""
        row: Row = dict.fromkeys(self.outcomes)
        mistakes, has_result = [], self._has_result(record)
        for name in self.kinds:
            needed = name not in self.outcomes and (name not in self.contexts or has_result)
            try:
                if record[name]:
                    row[name] = self.value(name, record[name], marks[name])
                elif needed and name in self.blanks:
                    row[name] = self.value(name, self.blanks[name], Mark("."))
                elif needed:
                    whose = (
                        "an experiment with an outcome needs its contexts"
                        if name in self.contexts
                        else "every row needs it"
                    )
                    raise ValueError(
                        f"the cell is empty, but {whose}; if that is meant, set blank or skip_blank in the study"
                    )
            except ValueError as error:
                mistakes.append(Mistake(error, name))
        return row, mistakes

    def doubtful_percentages(self, records: Sequence[Record], rows: Sequence[Row]) -> Iterator[tuple[int, Mistake]]:
        """Name, by position, fractions among percentages, and percentages where the study speaks of fractions."""
        for name in self.numeric:
            sizes = {i: abs(row[name]) for i, row in enumerate(rows) if row.get(name, 0) not in (0, None, FAILED)}
            if not (signed := {i: size for i, size in sizes.items() if records[i][name].endswith("%")}):
                continue
            plain = {i: size for i, size in sizes.items() if records[i][name] and i not in signed}
            if plain and max(plain.values()) <= 1 < max(signed.values()):
                for i in plain:
                    yield i, Mistake(f"{records[i][name]!r} is ambiguous among percentages; give it a % sign too", name)
            elif self._ceiling(name) < median(signed.values()) <= 100 * self._ceiling(name):
                i = max(signed, key=signed.__getitem__)
                cause = (
                    f"{records[i][name]!r} counts as {rows[i][name]:g}, but the study's numbers for this column look "
                    "like fractions; give them in percent, with low and high, or show the column as plain numbers"
                )
                yield i, Mistake(cause, name)

    def written(self, name: str, value: Any, decimal: str, percent: bool) -> str:
        """Return the cell for a value."""
        if name in self._levels:
            return self._levels[name].written(value, decimal)
        return value if isinstance(value, str) else spelling.write_number(value, decimal) + "%" * percent

    def value(self, name: str, text: str, mark: Mark) -> Any:
        """Return what a cell that is not empty stands for."""
        kind = self.kinds[name]
        if is_undecoded(text):
            raise ValueError(NOT_UTF_8)
        if name in self.labels:
            return text
        if isinstance(kind, Categorical):
            return self._level(name, text, mark)
        if kind is not None:
            return kind.check(spelling.read_number(text, *mark))
        if text.casefold() == FAILED:
            return FAILED
        if self.are_experiments and not spelling.readings(text):
            raise ValueError(f"{spelling.shorten(text)!r} is not a number, {FAILED!r}, or empty for pending")
        return as_number(spelling.read_number(text, *mark))

    def accepts(self, name: str, text: str) -> bool:
        """Return whether a cell would be valid in a column."""
        try:
            self.value(name, text, Mark.typed(text))
        except ValueError:
            return False
        return True

    def could_be_a_result(self, cells: Sequence[str]) -> bool:
        """Return whether the cells, in any order, have a level of each category and enough numbers."""
        return self._could_fill(self.kinds, cells)

    def could_be_a_plan(self, cells: Sequence[str]) -> bool:
        """The same for the parameters alone."""
        return self._could_fill(self.parameters, cells)

    def fits(self, record: Record) -> bool:
        """Return whether a row is a valid result, with its parameters and contexts in their ranges."""
        if not (all(record[name] for name in self.parameters) and self._has_result(record)):
            return False
        row, mistakes = self.experiment(record, {name: Mark.typed(cell) for name, cell in record.items()})
        ranges = {name: kind for name, kind in self.kinds.items() if isinstance(kind, Numeric)}
        return not mistakes and all(kind.low <= row[name] <= kind.high for name, kind in ranges.items())

    def _could_fill(self, names: Collection[str], cells: Sequence[str]) -> bool:
        cells = list(filter(None, cells))
        numbers = sum(bool(spelling.readings(cell)) for cell in cells)
        levels = all(any(map(self._levels[name].meanings, cells)) for name in names if name in self._levels)
        return levels and numbers >= sum(name in names for name in self.numeric)

    def _ceiling(self, name: str) -> float:
        """Return a size well above the study's numbers for a column. A limit says less of that than a range does."""
        stated: Any = self.kinds[name] or self.expected.get(name, Outcome())
        if isinstance(stated, Numeric) or stated.high is not None:
            return 2 * max(abs(stated.low or 0), abs(stated.high))
        limit = max(abs(number or 0) for number in (stated.target, stated.at_least, stated.at_most))
        return 10 * limit if 0 < limit <= 1 else math.inf

    def _has_result(self, record: Mapping[str, str]) -> bool:
        return any(spelling.readings(record[name]) for name in self.outcomes if name not in self.unwanted)

    def _level(self, name: str, text: str, mark: Mark) -> str:
        levels, numbers = self._levels[name], spelling.readings(text)
        meant = levels.meanings(text)
        if meant != [text] and mark.mark in numbers and (mark.shown or not meant) and re.search("[.,% ]", text):
            meant = levels.meanings(spelling.write_number(numbers[mark.mark], ".")) or meant  # such as 1,200 or 5%
        if len(meant) > 1:
            raise ValueError(f"{text!r} could be {' or '.join(map(repr, meant))}; spell it as the study does")
        if not meant:
            raise _UnknownLevel(spelling.shorten(text), levels.words)
        return meant[0]

    @cached_property
    def _names(self) -> spelling.Vocabulary:
        return spelling.Vocabulary(self.kinds)

    @cached_property
    def _phrases(self) -> dict[str, str]:
        return {name: _phrase(name) for name in self.kinds}

    @cached_property
    def _levels(self) -> dict[str, spelling.Vocabulary]:
        categorical = {name: kind for name, kind in self.kinds.items() if isinstance(kind, Categorical)}
        return {name: spelling.Vocabulary(map(str, kind.levels)) for name, kind in categorical.items()}


def _phrase(text: str) -> str:
    """Return the words of a text, each between spaces."""
    return re.sub(r"[\W_]+", " ", f" {text.casefold()} ")
