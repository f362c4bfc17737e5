"""From a study's settings and its rows to its ball and its belief."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from phidro.ambiguity import Ball
from phidro.ambiguity.radius import RadiusRule
from phidro.divergences import Divergence
from phidro.seeding import derive_seed, seeded
from phidro.space import Domain, Equipment, Row, Space
from phidro.study.adviser import Adviser
from phidro.study.assessment import Assessor
from phidro.study.belief import Belief
from phidro.study.failures import Failures
from phidro.study.history import Ledger
from phidro.study.method import Method
from phidro.study.noise import InputNoise
from phidro.study.outcomes import Outcome, Wish, standardised, wishes_of
from phidro.study.reference import Reference, WeightedContexts
from phidro.study.results import MOST_ROUGH_CONTEXTS, Results, inputs_of
from phidro.study.suspects import is_far, suspects


@dataclass(frozen=True)
class Knowledge:
    """Copies made with ``holding`` share the ledger, and the models that have been fitted to it."""

    ledger: Ledger
    outcomes: dict[str, Outcome]
    equipment: Equipment
    reference: Reference
    divergence: Divergence
    rule: RadiusRule
    noise: InputNoise | None
    method: Method
    n_initial: int
    refit_every: int
    seed: int
    device: torch.device
    domain: Domain
    known: Row = field(default_factory=dict)  # the contexts that are fixed
    kept: dict[str, list[tuple[list[Row], Results]]] = field(default_factory=dict)  # the latest, and those fitted on

    @property
    def wishes(self) -> list[Wish]:
        return wishes_of(self.outcomes)

    @property
    def is_initial(self) -> bool:
        """Whether the initial design is still going on."""
        return len(self.ledger.finished) < self.n_initial or not all(map(self.ledger.having, self.ledger.wanted))

    @property
    def is_flat(self) -> bool:
        """Whether no goal has yet been seen to depend on the decision."""
        return all(self.ledger.is_flat(wish.outcome) for wish in self.wishes if not wish.is_limit)

    def holding(self, fixed: Mapping[str, Any] | None) -> Self:
        """Return what is known once some parameters and contexts are fixed."""
        contexts = self.ledger.contexts.parameters
        if fixed is not None and not isinstance(fixed, Mapping):
            raise ValueError(f"fixed is {fixed!r}; give a dict of values by name.")
        if unknown := [name for name in fixed or {} if name not in self.ledger.kinds]:
            raise ValueError(f"fixed names {unknown[0]!r}, which is not one of {list(self.ledger.kinds)}.")
        known = Space({name: kind for name, kind in contexts.items() if name in (fixed or {})}).check(fixed or {})
        if far := [name for name, value in known.items() if is_far(contexts[name], value)]:
            raise ValueError(f"fixed {far[0]!r} is {known[far[0]]:g}, far outside its range; mend one or the other.")
        held = {name: value for name, value in (fixed or {}).items() if name not in contexts}
        return replace(self, domain=self.equipment.domain(held), known=known)

    @contextmanager
    def seeded(self, rows: list[Row]) -> Iterator[None]:
        with seeded(derive_seed(self.seed, len(rows)), self.device), torch.inference_mode(False):  # for gradients
            yield

    def ball(
        self, radius: float | None = None, spare: int | None = None, tried: list[Row] | None = None
    ) -> tuple[Ball, WeightedContexts]:
        """Return the study's ball, and its contexts in plain form. Pending rows have no part in the reference.

        Of the levels that neither it nor a ``tried`` row has, only ``spare`` are added, if that is given.
        """
        ended, kinds = self.ledger.ended, self.ledger.contexts.parameters
        space = Space({name: kind for name, kind in kinds.items() if name not in self.known})
        reference = self.reference.knowing(ended, self.known, space).for_adversary(self.divergence, space)
        reference, count = reference.with_missing_levels(space, tried or ended, spare)
        if radius is None:
            possible = space.size if reference.samples and space.size < math.inf else count
            step = max(len(self.ledger.finished), 1)
            radius = self.rule(self.divergence, step=step, samples=reference.samples, contexts=int(possible))
        reference = reference.adding(self.known, self.ledger.contexts) if self.known else reference
        return reference.ball(self.ledger.contexts, self.divergence, radius, self.device), reference

    def belief(self, ball: Ball) -> Belief:
        """Return the belief under a ball. Every outcome that is modelled must have a result."""
        ledger, few = self.ledger, len(ball.contexts) <= MOST_ROUGH_CONTEXTS
        results = {name: self._results(name, [*ledger.having(name).values()], few) for name in self.ledger.wanted}
        first, *_ = outcomes = list(results.values())
        goals, aims = standardised(
            self.wishes, {name: (its.level, its.scale) for name, its in results.items()}, first.points
        )
        worked = ledger.points(ledger.finished).to(self.device) if ledger.failed else None
        failures = None if worked is None else Failures.fit(first.inputs, worked, ledger, ball)
        return Belief(self.domain, outcomes, goals, aims, ball, failures, self.noise)

    @contextmanager
    def advised(self, radius: float | None = None) -> Iterator[tuple[Adviser, WeightedContexts]]:
        """Nothing within depends on the pending rows."""
        if missing := [name for name in self.ledger.wanted if not self.ledger.having(name)]:
            raise ValueError(
                f"There is nothing to recommend from yet; at least one experiment must have {missing[0]!r}."
            )
        if not self.ledger.finished:
            raise ValueError("There is nothing to recommend from yet; every experiment has failed in some outcome.")
        with self.seeded(self.ledger.finished):
            # One level stands for the worst of several only where small values are the bad ones.
            alike = self.method._sees_untried_levels_alike and self.method._has_default_model and self.noise is None
            alike &= len(self.wishes) == 1 and self.wishes[0].kind != "target"
            ball, reference = self.ball(radius, spare=1 if alike else None)
            columns = [self.ledger.contexts.columns(name, levels) for name, levels in reference.alike.items()]
            yield Adviser(self.belief(ball), columns), reference

    def assessor(self, adviser: Adviser, reference: WeightedContexts) -> Assessor:
        suspected, early = list(self.suspects(adviser.belief)), self.is_initial or self.is_flat
        return Assessor(adviser, self.ledger, reference, partial(self.ball, 0), suspected, early)

    def suspects(self, belief: Belief) -> dict[int, list[str]]:
        """Return the reasons to doubt rows, by their positions."""
        pairs = zip(self.ledger.wanted, belief.outcomes, strict=True)
        return suspects(self.ledger, self.outcomes, {name: results.surprising for name, results in pairs})

    def _results(self, name: str, rows: list[Row], few_contexts: bool) -> Results:
        """The hyperparameters come from the first k * floor(n / k) of n rows, whenever ``ask`` was called before."""
        for its_rows, results in self.kept.get(name, []):
            if its_rows == rows and results.few_contexts == few_contexts:
                return results
        first = rows[: len(rows) // self.refit_every * self.refit_every or None]
        earlier = self._results(name, first, few_contexts) if len(first) < len(rows) else None
        points = self.ledger.points(rows).to(self.device)
        inputs = inputs_of(self.ledger.decisions, self.ledger.contexts, self.noise.deviations if self.noise else ())
        outcomes = points.new_tensor([row[name] for row in rows])
        results = Results(self.method, inputs, points, outcomes, self.outcomes[name], self.seed, earlier, few_contexts)
        self.kept[name] = [(rows, results), *([(first, earlier)] if earlier else [])]
        return results
