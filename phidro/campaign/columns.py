"""The columns of a study's data file, and what their cells mean."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from phidro.campaign import spelling
from phidro.campaign.grids import NOT_UTF_8, is_undecoded
from phidro.documents import nearest
from phidro.space import Row
from phidro.space.parameters import Categorical, Parameter, as_number
from phidro.study.history import FAILED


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

    @cached_property
    def kinds(self) -> dict[str, Parameter | None]:
        return {**self.parameters, **self.contexts, **dict.fromkeys([*self.outcomes, *self.labels])}

    @cached_property
    def numeric(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if not (isinstance(kind, Categorical) or name in self.labels)]

    def found_in(self, cells: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each name that a row has, where it stands. An exact spelling beats another letter case."""
        found: dict[str, list[int]] = {}
        for place, cell in enumerate(cells):
            meant = self._names.meanings(cell)
            if len(meant) == 1 and (cell == meant[0] or meant[0] not in cells):
                found.setdefault(meant[0], []).append(place)
        return found

    def skips(self, record: Mapping[str, str]) -> bool:
        """Return whether a row is a control. The contexts of a row without a result are empty for another reason."""
        return any(not record[name] for name in self.controls if name in self.parameters or self._has_result(record))

    def experiment(self, number: int, record: Mapping[str, str], marks: Mapping[str, Mark], errors: list) -> Row:
        """Return a row's cells, by name, as ``Optimizer.tell`` takes them. Its mistakes are added to ``errors``."""
        row: Row = dict.fromkeys(self.outcomes)
        for name in self.kinds:
            needed = name not in self.outcomes and (name not in self.contexts or self._has_result(record))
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
                errors.append((number, f", column {name!r}: {error}"))
        return row

    def mixed_percentages(self, records: Mapping[int, Mapping[str, str]], rows: list[Row]) -> Iterator[tuple[int, str]]:
        """Name a column's cells without a percent sign if they all look like fractions among its percentages."""
        for name in self.numeric:
            cells = [(n, r[name], row.get(name)) for (n, r), row in zip(records.items(), rows, strict=True)]
            numbers = [
                (number, text, abs(value))
                for number, text, value in cells
                if text and isinstance(value, float | int) and value
            ]
            plain = [each for each in numbers if not each[1].endswith("%")]
            if plain and all(size <= 1 for _, _, size in plain) and any(size > 1 for _, _, size in numbers):
                for number, text, _ in plain:
                    yield number, f", column {name!r}: {text!r} is ambiguous among percentages; give it a % sign too"

    def written(self, name: str, value: Any, decimal: str) -> str:
        """Return the cell for a value."""
        if name in self._levels:
            return self._levels[name].written(value, decimal)
        return value if isinstance(value, str) else spelling.write_number(value, decimal)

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
        if not spelling.readings(text):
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
        numbers = sum(bool(spelling.readings(cell)) for cell in cells)
        levels = all(any(map(levels.meanings, cells)) for levels in self._levels.values())
        return levels and numbers >= len(self.numeric)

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
            text = spelling.shorten(text)
            raise ValueError(f"{text!r} is not a level of the study; the nearest is {nearest(text, levels.words)!r}")
        return meant[0]

    @cached_property
    def _names(self) -> spelling.Vocabulary:
        return spelling.Vocabulary(self.kinds)

    @cached_property
    def _levels(self) -> dict[str, spelling.Vocabulary]:
        categorical = {name: kind for name, kind in self.kinds.items() if isinstance(kind, Categorical)}
        return {name: spelling.Vocabulary(map(str, kind.levels)) for name, kind in categorical.items()}
