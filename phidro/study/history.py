"""The experiments of a study: finished, pending and failed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Parameter, Real, as_number, is_blank

Rows = pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]

FAILED = "failed"
MAX_ROWS = 5_000  # an exact GP takes minutes here, and its cost grows with the cube
ROUNDING = 0.01  # a real value within this share of its range from a planned one is that value, rounded


class Ledger:
    """Rows in the order told. The outcome is a number, ``FAILED``, or ``None`` while the experiment is pending.

    Only a finished row is sure to have every context. No result matches a pending row above it, so telling a
    history to an empty one reproduces it.
    """

    def __init__(self, decisions: Space, contexts: Space, outcome: str) -> None:
        self._decisions, self._contexts, self._outcome = decisions, contexts, outcome
        self._kinds = decisions.parameters | contexts.parameters
        self.rows: list[Row] = []

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if isinstance(row[self._outcome], float)]

    @property
    def pending(self) -> list[Row]:
        return [row for row in self.rows if row[self._outcome] is None]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row[self._outcome] == FAILED]

    def add(self, told: Rows) -> None:
        """Record all of the rows or, if one is wrong, none."""
        rows = list(self.rows)
        waiting = [position for position, row in enumerate(rows) if row[self._outcome] is None]
        for label, given in self._labelled(told):
            try:
                row = self._check(given)
            except ValueError as error:
                raise ValueError(f"Row {label}: {error}. Nothing was recorded.") from None
            if row[self._outcome] is None:
                waiting.append(len(rows))
                rows.append(row)
            elif gaps := {place: gap for place in waiting if (gap := self._gap(rows[place], row)) < math.inf}:
                # The nearest match is settled. It trades places with the first, which keeps the class's promise.
                first, nearest = min(gaps), min(gaps, key=gaps.__getitem__)
                rows[nearest], rows[first] = rows[first], rows[nearest] | row
                waiting.remove(first)
            else:
                rows.append(row)
            if len(rows) > MAX_ROWS:
                raise ValueError(f"A study holds at most {MAX_ROWS:,} rows, for an exact GP. Nothing was recorded.")
        self.rows = rows

    def table(self) -> pd.DataFrame:
        """Return the rows, with NaN for whatever is not known yet."""
        columns = {
            name: pd.Series([row.get(name, math.nan) for row in self.rows], dtype=_dtype(kind))
            for name, kind in self._kinds.items()
        }
        outcomes = [math.nan if row[self._outcome] is None else row[self._outcome] for row in self.rows]
        return pd.DataFrame(columns | {self._outcome: pd.Series(outcomes, dtype=object if self.failed else float)})

    def _labelled(self, told: Rows) -> Iterator[tuple[Any, Mapping[str, Any]]]:
        if not isinstance(told, pd.DataFrame):
            yield from enumerate(map(dict, [told] if isinstance(told, Mapping | pd.Series) else told))
            return
        names = list(told.columns)
        for name in [*self._kinds, self._outcome]:
            if names.count(name) > 1:
                raise ValueError(f"The table has two columns named {name!r}. Nothing was recorded.")
        for label, *cells in told.itertuples(name=None):
            row = dict(zip(names, cells, strict=True))
            if self._outcome in row:
                row[self._outcome] = _outcome_of_cell(row[self._outcome])
            yield label, row

    def _check(self, row: Mapping[str, Any]) -> Row:
        decision, name = self._decisions.check(row), self._outcome
        hint = f"give None if the experiment is pending, or {FAILED!r}"
        if name not in row:
            raise ValueError(f"{name!r} is missing; {hint}")
        outcome = row[name]
        if outcome is None or (isinstance(outcome, str) and outcome.strip().lower() == FAILED):
            return decision | self._contexts.check_known(row) | {name: outcome and FAILED}
        context = self._contexts.check(row)
        try:
            return decision | context | {name: as_number(outcome)}
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}; {hint}") from None

    def _gap(self, planned: Row, result: Row) -> float:
        """Return how far a result is from a pending row: infinitely far if it is another experiment."""
        total = 0.0
        for name, kind in self._kinds.items():
            if name not in planned or name not in result:
                total += ROUNDING
            elif planned[name] != result[name]:
                if not isinstance(kind, Real):
                    return math.inf
                if (gap := abs(kind.encode(planned[name])[0] - kind.encode(result[name])[0])) > ROUNDING:
                    return math.inf
                total += gap
        return total


def _dtype(kind: Parameter) -> Any:
    return object if isinstance(kind, Categorical) else float if isinstance(kind, Real) else "Int64"


def _outcome_of_cell(cell: Any) -> Any:
    """A table marks an empty cell with NaN, and pandas reads a whole column as text if one cell says 'failed'."""
    if is_blank(cell):
        return None
    with suppress(ValueError):
        return float(cell) if isinstance(cell, str) else cell
    return cell
