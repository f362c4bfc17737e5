"""The experiments of a study: finished, pending and failed."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from operator import is_
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from phidro.kernels import ROUNDING
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Integer, Parameter, Real, as_number, is_blank

Rows = pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]

FAILED = "failed"
MAX_ROWS = 5_000  # an exact GP takes minutes here, and its cost grows with the cube


class History:
    """Rows in the order told. Each outcome is a number, ``FAILED`` or ``None``.

    Only the ``wanted`` outcomes, those with a goal or a limit, decide a row's state: it has failed if any has, is
    otherwise finished if any is a number, and is pending if not. Numbers count in failed rows too, and only a row with
    one is sure to have every context. Those of a pending row are part of the plan if they are ``chosen``, and otherwise
    a forecast.

    ``encoded`` has a line for each row: its point, its wanted outcomes, and a code that rows with equal outcomes share.
    Whatever is not a number is NaN there.
    """

    def __init__(
        self, decisions: Space, contexts: Space, outcomes: Sequence[str], wanted: Sequence[str], chosen: bool
    ) -> None:
        self.decisions, self.contexts, self.outcomes, self.wanted = decisions, contexts, list(outcomes), list(wanted)
        self.kinds = decisions.parameters | contexts.parameters
        self.planned = self.kinds if chosen else decisions.parameters
        self.width = decisions.width + contexts.width
        self.rows, self.states, self.encoded = list[Row](), list[str](), np.empty((0, self.width + len(wanted) + 1))

    def with_rows(self, rows: list[Row]) -> Self:
        """Return a history of other rows, which are already checked."""
        other = copy.copy(self)
        other._keep(rows)
        return other

    def state(self, row: Row) -> str:
        values = [row[name] for name in self.wanted]
        return FAILED if FAILED in values else "finished" if float in map(type, values) else "pending"

    @property
    def finished(self) -> list[Row]:
        return self._in("finished")

    @property
    def pending(self) -> list[Row]:
        return self._in("pending")

    @property
    def failed(self) -> list[Row]:
        return self._in(FAILED)

    @property
    def ended(self) -> list[Row]:
        """The finished rows and the failed ones."""
        return self._in("finished", FAILED)

    def positions(self, state: str) -> list[int]:
        """Return those of the rows in a state."""
        return [position for position, its in enumerate(self.states) if its == state]

    def awaiting(self) -> list[int]:
        """Return the finished rows that lack an outcome which no later row has either, as while an assay is out."""
        if len(self.wanted) == 1:
            return []
        latest = min(max(self.having(name), default=-1) for name in self.wanted)
        return [position for position in self.positions("finished") if position > latest]

    def measured(self, outcome: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of the rows that have a number for a wanted outcome, and those numbers."""
        numbers = self.encoded[:, self.width + self.wanted.index(outcome)]
        return self.encoded[known := ~np.isnan(numbers), : self.width], numbers[known]

    def having(self, outcome: str) -> dict[int, Row]:
        """Return the rows that have a number for an outcome, by their positions."""
        return {position: row for position, row in enumerate(self.rows) if isinstance(row[outcome], float)}

    def is_flat(self, outcome: str) -> bool:
        """Return whether an outcome is constant, or so within each context, and says nothing about the decision."""
        if len(set(numbers := self.measured(outcome)[1].tolist())) > max(len(numbers) // 2, 1):
            return False
        rows, by_context = self.having(outcome).values(), defaultdict(set)
        for row in rows:
            by_context[tuple(map(row.get, self.contexts.parameters))].add(row[outcome])
        distinct = [*by_context.values()]
        return max(map(len, distinct)) == 1 and (2 * len(distinct) <= len(rows) or len(set.union(*distinct)) == 1)

    def untested(self, contexts: list[Row]) -> dict[str, list[Hashable]]:
        """Return, by name, the levels of these contexts that no finished row has."""
        untested = {}
        for name, kind in self.contexts.parameters.items():
            missing = {row[name] for row in contexts} - {row[name] for row in self.finished}
            if missing and isinstance(kind, Categorical):
                untested[name] = [level for level in kind.levels if level in missing]
        return untested

    def add(self, told: Rows) -> None:
        """Record all of the rows or, if one is wrong, none. Results settle the pending rows of earlier calls only."""
        new = []
        for label, given in islice(self._labelled(told), MAX_ROWS + 1):
            try:
                new.append(self._check(given))
            except ValueError as error:
                raise ValueError(f"Row {label}: {error}. Nothing was recorded.") from None
        rows = self._completed(new)
        settled, known = {}, len(self.rows)
        if "pending" in self.states:
            settled = self._matches(rows, lambda plan, result: (plan < known) & (result >= known))
        if len(rows) - len(settled) > MAX_ROWS:
            raise ValueError(f"A study holds at most {MAX_ROWS:,} rows, for an exact GP. Nothing was recorded.")
        for result, plan in settled.items():
            noted = {name: rows[plan][name] for name in self.outcomes if rows[result][name] is None}
            rows[plan] = {name: rows[plan][name] for name in self.planned if name in rows[plan]} | rows[result] | noted
        self._keep([row for position, row in enumerate(rows) if position not in settled] if settled else rows)

    def answered(self) -> dict[int, int]:
        """Return the position of each pending row that a result further down matches, and that of the result."""
        return dict(sorted((plan, result) for result, plan in self._matches(self.rows, np.less).items()))

    def table(self) -> pd.DataFrame:
        """Return the rows, with NaN for whatever is not known yet."""
        columns = {
            name: pd.Series([row.get(name, math.nan) for row in self.rows], dtype=_dtype(kind))
            for name, kind in self.kinds.items()
        }
        for name in self.outcomes:
            values = [math.nan if row[name] is None else row[name] for row in self.rows]
            columns[name] = pd.Series(values, dtype=object if FAILED in values else float)
        return pd.DataFrame(columns)

    def _keep(self, rows: list[Row]) -> None:
        """Take these rows. Those that are the first ones already are not encoded again."""
        kept = next((i for i, same in enumerate(map(is_, rows, self.rows)) if not same), min(len(rows), len(self.rows)))
        lines = np.array([self._line(row) for row in rows[kept:]]).reshape(-1, self.encoded.shape[1])
        self.rows, self.states = rows, self.states[:kept] + list(map(self.state, rows[kept:]))
        self.encoded = np.concatenate([self.encoded[:kept], lines])

    def _line(self, row: Row) -> np.ndarray:
        parts = [
            kind.encode(row[name]) if name in row else [math.nan] * kind.width for name, kind in self.kinds.items()
        ]
        numbers = [row[name] if isinstance(row[name], float) else math.nan for name in self.wanted]
        code = hash(repr([row[name] for name in self.outcomes])) % 2**52
        return np.concatenate([*parts, [] if self.contexts.parameters else [0.0], numbers, [code]])

    def _in(self, *states: str) -> list[Row]:
        return [row for row, state in zip(self.rows, self.states, strict=True) if state in states]

    def _labelled(self, told: Rows) -> Iterator[tuple[Any, Mapping[str, Any]]]:
        if not isinstance(told, pd.DataFrame):
            yield from enumerate(map(dict, [told] if isinstance(told, Mapping | pd.Series) else told))
            return
        names = list(told.columns)
        for name in [*self.kinds, *self.outcomes]:
            if names.count(name) > 1:
                raise ValueError(f"The table has two columns named {name!r}. Nothing was recorded.")
        for label, *cells in told.itertuples(name=None):
            row = dict(zip(names, cells, strict=True))
            yield label, row | {name: _outcome_of_cell(row[name]) for name in self.outcomes if name in row}

    def _check(self, row: Mapping[str, Any]) -> Row:
        decision, outcomes = self.decisions.check(row), dict[str, Any]()
        hint = f"give None if the experiment is pending, or {FAILED!r}"
        if not any(name in row for name in self.outcomes):
            raise ValueError(f"{' or '.join(map(repr, self.outcomes))} is missing; {hint}")
        for name in self.outcomes:
            value = row.get(name)
            try:
                failed = isinstance(value, str) and value.strip().lower() == FAILED
                outcomes[name] = FAILED if failed else None if value is None else as_number(value)
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}; {hint}") from None
        measured = any(isinstance(outcomes[name], float) for name in self.wanted)
        return decision | (self.contexts.check(row) if measured else self.contexts.check_known(row)) | outcomes

    def _completed(self, new: list[Row]) -> list[Row]:
        """Return the rows with the new ones. One that repeats a finished row and fills a gap in it takes its place."""
        rows, partial = list(self.rows), defaultdict(list)
        for position, row in enumerate(rows) if len(self.outcomes) > 1 else ():
            if None in map(row.get, self.outcomes) and self.state(row) == "finished":
                partial[tuple(map(row.get, self.kinds))].append(position)
        for row in new:
            for position in (alike := partial[tuple(map(row.get, self.kinds))]):
                if row != rows[position] and all(rows[position][name] in (None, row[name]) for name in self.outcomes):
                    rows[position] = row
                    alike.remove(position)
                    break
            else:
                rows.append(row)
        return rows

    def _matches(self, rows: list[Row], allowed: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> dict[int, int]:
        """Pair as many results as can be with pending rows, and return the position of each one's.

        Among the rows that match, an exact one comes first, then the one whose forecast was best, then the nearest.
        """
        waiting = np.array([self.state(row) == "pending" for row in rows], dtype=bool)
        plans, results = np.flatnonzero(waiting), np.flatnonzero(~waiting)
        matched = allowed(plans[:, None], results)
        results, matched = results[matched.any(0)], matched[:, matched.any(0)]
        if not matched.any():
            return {}
        gaps, surprises = np.zeros((2, *matched.shape))
        for name, kind in self.kinds.items():
            gap, near = _compare(kind, name, [rows[i] for i in plans], [rows[i] for i in results])
            if name in self.planned:
                matched, gaps = matched & near, gaps + gap
            else:
                surprises += gap
        costs = (gaps > 0) + (surprises + gaps / 10) / len(self.kinds) + 1e-12 * plans[:, None]
        pairs = zip(*scipy.optimize.linear_sum_assignment(np.where(matched, costs, 3 * len(rows))), strict=True)
        return {int(results[j]): int(plans[i]) for i, j in pairs if matched[i, j]}


def _compare(kind: Parameter, name: str, plans: list[Row], results: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each plan is from each result, from 0 to 1, and whether they match. An unknown value does."""

    def numbers(rows: list[Row]) -> np.ndarray:
        number = kind.levels.index if isinstance(kind, Categorical) else lambda value: kind.encode(value)[0]
        return np.array([number(row[name]) if name in row else math.nan for row in rows])

    gap = abs(numbers(plans)[:, None] - numbers(results))
    near = ~(gap > (ROUNDING * (1 + 1e-9) if kind.size == math.inf else 1e-12))
    if isinstance(kind, Real) and kind.log and kind.size == math.inf:
        planned = np.array([row.get(name, math.nan) for row in plans])[:, None]
        low, high = np.array([_rounded_from(row.get(name, 0.0)) for row in results]).T
        near |= (low <= planned) & (planned <= high)
    return np.nan_to_num(gap.clip(max=1), nan=ROUNDING), near


def _rounded_from(number: float) -> tuple[float, float]:
    """Return the range of the numbers that round to this one, at its last digit that is not 0."""
    _, digits, exponent = Decimal(repr(number)).normalize().as_tuple()
    half = 10.0 ** int(exponent) / 2
    return number - (half / 10 if digits == (1,) else half), number + half  # 0.6 is not written as 1


def _dtype(kind: Parameter) -> Any:
    return object if isinstance(kind, Categorical) else "Int64" if isinstance(kind, Integer) else float


def _outcome_of_cell(cell: Any) -> Any:
    """A table marks an empty cell with NaN, and pandas reads a whole column as text if one cell says 'failed'."""
    if is_blank(cell):
        return None
    with suppress(ValueError):
        return float(cell) if isinstance(cell, str) else cell
    return cell
