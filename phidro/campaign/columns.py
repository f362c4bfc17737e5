"""The columns of a study's data file, and what their cells mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from phidro.campaign import spelling
from phidro.documents import nearest
from phidro.space import Row
from phidro.space.parameters import Categorical, Parameter, as_number
from phidro.study.history import FAILED


@dataclass(frozen=True)
class Columns:
    """The columns that a study needs. Levels are text, and every cell that comes here is tidy."""

    parameters: Mapping[str, Parameter]
    contexts: Mapping[str, Parameter]
    outcome: str

    @cached_property
    def kinds(self) -> dict[str, Parameter | None]:
        return {**self.parameters, **self.contexts, self.outcome: None}

    @cached_property
    def numeric(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if not isinstance(kind, Categorical)]

    def found_in(self, cells: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each name that a row has, where it stands. An exact spelling beats another letter case."""
        found: dict[str, list[int]] = {}
        for place, cell in enumerate(cells):
            meant = self._names.meanings(cell)
            if len(meant) == 1 and (cell == meant[0] or meant[0] not in cells):
                found.setdefault(meant[0], []).append(place)
        return found

    def experiment(self, number: int, record: Mapping[str, str], decimals: Mapping[str, str | None]) -> Row:
        """Return a row's cells, by name, as ``Optimizer.tell`` takes them, or name the row and column at fault."""
        row: Row = {self.outcome: None}
        for name in self.kinds:
            try:
                if record[name]:
                    row[name] = self.value(name, record[name], decimals.get(name))
                elif name in self.parameters:
                    raise ValueError("the cell is empty, but every experiment needs its parameters")
                elif name in self.contexts and spelling.readings(record[self.outcome]):
                    raise ValueError("the cell is empty, but an experiment with an outcome needs its contexts")
            except ValueError as error:
                raise ValueError(f"row {number}, column {name!r}: {error}") from None
        return row

    def value(self, name: str, text: str, decimal: str | None) -> Any:
        """Return what a cell that is not empty stands for."""
        kind = self.kinds[name]
        if isinstance(kind, Categorical):
            return self._level(name, text)
        if kind is not None:
            return kind.check(spelling.read_number(text, decimal))
        if text.casefold() == FAILED:
            return FAILED
        if not spelling.readings(text):
            raise ValueError(f"{spelling.shorten(text)!r} is not a number, {FAILED!r}, or empty for pending")
        return as_number(spelling.read_number(text, decimal))

    def accepts(self, name: str, text: str) -> bool:
        """Return whether a cell would be valid in a column."""
        try:
            self.value(name, text, decimal="," if "," in text else ".")
        except ValueError:
            return False
        return True

    def could_be_a_result(self, cells: Sequence[str]) -> bool:
        """Return whether the cells, in any order, have a level of each category and enough numbers."""
        numbers = sum(bool(spelling.readings(cell)) for cell in cells)
        levels = all(any(map(levels.meanings, cells)) for levels in self._levels.values())
        return levels and numbers >= len(self.numeric)

    def _level(self, name: str, text: str) -> str:
        levels = self._levels[name]
        meant = levels.meanings(text)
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
