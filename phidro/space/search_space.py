"""What a study says about its decisions, checked, and the domain that this leaves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import pandas as pd

from phidro.space.constraints import ConstrainedDomain, LinearConstraint
from phidro.space.domain import Domain
from phidro.space.encoding import Space
from phidro.space.listed import Candidates, ListedDomain
from phidro.space.parameters import Numeric, Row, allowed

Table = pd.DataFrame | Iterable[Mapping[str, Any]]
_MAX_CANDIDATES = 100_000


class SearchSpace:
    """The parameters, and the constraints, forbidden combinations and candidates that narrow them."""

    def __init__(
        self,
        space: Space,
        constraints: Sequence[LinearConstraint],
        forbidden: Sequence[Mapping[str, Any]],
        candidates: Table | None,
    ) -> None:
        numeric = [name for name, kind in space.parameters.items() if isinstance(kind, Numeric)]
        for constraint in constraints:
            if not isinstance(constraint, LinearConstraint):
                raise ValueError(f"{constraint!r} is not a phidro.LinearConstraint.")
            if unknown := [name for name in constraint.coefficients if name not in numeric]:
                raise ValueError(f"A constraint names {unknown[0]!r}; it may name only {numeric}.")
        self.space, self._constraints = space, list(constraints)
        self._forbidden = [self._combination(entry) for entry in forbidden]
        self._candidates = None if candidates is None else self._listed(candidates)
        self._whole = self._narrowed({})

    def __repr__(self) -> str:
        return repr((self.space.parameters, self._constraints, self._forbidden, self._candidates))

    def domain(self, fixed: Row) -> Domain:
        """Return the decisions that may be suggested while some parameters are held."""
        try:
            return self._narrowed(self.space.allowed(fixed)) if fixed else self._whole
        except ValueError as error:
            raise ValueError(f"With {fixed} fixed: {str(error).rstrip('.')}.") from None

    def _narrowed(self, fixed: Row) -> Domain:
        space, forbidden = self.space.holding(fixed), self._forbidden
        domain = (
            ConstrainedDomain(space, self._constraints, forbidden) if self._constraints else Domain(space, forbidden)
        )
        if self._candidates is not None:
            domain = ListedDomain(domain, self._candidates)
        if domain.is_empty:
            raise ValueError("No decision is left: each is forbidden, breaks a constraint, or is not a candidate.")
        return domain

    def _combination(self, entry: Mapping[str, Any]) -> dict[str, list]:
        """A value may be a list of them."""
        try:
            if not (isinstance(entry, Mapping) and entry):
                raise ValueError("give a list of dicts, each with a value for one or more parameters")
            lists = {name: its if isinstance(its, list) and its else [its] for name, its in entry.items()}
            values = {name: [self.space.allowed({name: each})[name] for each in its] for name, its in lists.items()}
            if real := [name for name in entry if self.space.parameters[name].size == math.inf]:
                raise ValueError(f"{real[0]!r} has no steps or levels; narrow its range, or use a constraint")
        except ValueError as error:
            raise ValueError(f"In the forbidden entry {entry!r}, {error}.") from None
        return values

    def _listed(self, table: Table) -> Candidates:
        rows: list[Any] = list(
            islice(table.to_dict("records") if isinstance(table, pd.DataFrame) else table, _MAX_CANDIDATES + 1)
        )
        if not (0 < len(rows) <= _MAX_CANDIDATES and all(isinstance(row, Mapping) for row in rows)):
            raise ValueError(f"candidates must be a DataFrame or a list of dicts, with 1 to {_MAX_CANDIDATES:,} rows.")
        plain = {name: cache(partial(allowed, kind)) for name, kind in self.space.parameters.items()}
        checked = []
        for position, row in enumerate(rows):
            try:
                checked.append({name: check(row[name]) for name, check in plain.items()})
            except (KeyError, TypeError, ValueError):
                checked.append(self._candidate(position, row))
        return Candidates(self.space, checked)

    def _candidate(self, position: int, row: Any) -> Row:
        """Check a row the slow way, which says what is wrong with it."""
        try:
            return self.space.allowed(self.space.check(row))
        except ValueError as error:
            raise ValueError(f"Candidate {position}, {row}: {error}.") from None
