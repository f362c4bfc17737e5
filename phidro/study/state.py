"""One study's settings and rows, and the contexts and the ball that follow from them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from phidro.ambiguity import Ball, Transport
from phidro.ambiguity.radius import RadiusRule
from phidro.divergences import Divergence
from phidro.policy.task import Objective
from phidro.space import Categorical, Domain, Row, SearchSpace, Space
from phidro.study.history import History
from phidro.study.method import Method, Parts
from phidro.study.noise import InputNoise
from phidro.study.outcomes import Outcome
from phidro.study.reference import Reference, WeightedContexts
from phidro.study.suspects import is_far
from phidro.surrogate.prior import GPPrior


class Contexts(NamedTuple):
    """A study's ball, on the CPU, and its contexts in plain form."""

    ball: Ball
    reference: WeightedContexts
    n_listed: int  # the number of contexts, if no level is left out


@dataclass(frozen=True, eq=False)
class StudyState:
    """All that an answer depends on. Copies made with ``holding`` share the history, and the fits of its rows."""

    history: History
    outcomes: dict[str, Outcome]
    objectives: list[Objective]
    search_space: SearchSpace
    reference: Reference
    chooses_contexts: bool
    outcomes_count: bool
    divergence: Divergence
    rule: RadiusRule
    noise: InputNoise | None
    method: Method
    parts: Parts
    prior: GPPrior
    n_initial: int
    refit_every: int
    seed: int
    device: torch.device
    domain: Domain
    description: str  # of the settings that studies must share to be computed together
    known: Row = field(default_factory=dict)  # the contexts that are fixed
    fits: dict[str | None, dict] = field(default_factory=lambda: defaultdict(dict))  # by outcome; None is for failures
    _contexts: dict[Hashable, Any] = field(default_factory=dict)  # the latest ones, each with what it was made from

    @property
    def signature(self) -> Hashable:
        """Equal for studies whose settings let them be computed together."""
        if not self.parts.batchable:
            return id(self)
        # A description need not tell objects apart that the user wrote, so those must be the same ones.
        own = None if type(self.divergence).__module__.startswith("phidro.") else id(self.divergence)
        return self.description, own, *(each if type(each) is int else id(each) for each in vars(self.method).values())

    @property
    def is_initial(self) -> bool:
        """Whether the initial design is still going on."""
        history = self.history
        return history.states.count("finished") < self.n_initial or not all(self.counts)

    @property
    def is_flat(self) -> bool:
        """Whether no goal has yet been seen to depend on the decision."""
        return all(self.history.is_flat(each.outcome) for each in self.objectives if not each.is_limit)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many rows have each wanted outcome."""
        numbers = self.history.encoded[:, self.history.width : -1]
        return tuple((numbers == numbers).sum(0).tolist())

    def n_cells(self, contexts: Contexts) -> int:
        """Return in how many pairs of a context and an error a decision is judged."""
        count = len(contexts.ball.contexts)
        return count * len(self.noise.moves(count)) if self.noise else count

    def holding(self, fixed: Mapping[str, Any] | None) -> Self:
        """Return the state once some parameters and contexts are fixed."""
        if fixed is None:
            return self
        contexts = self.history.contexts.parameters
        if not isinstance(fixed, Mapping):
            raise ValueError(f"fixed is {fixed!r}; give a dict of values by name.")
        if unknown := [name for name in fixed if name not in self.history.kinds]:
            raise ValueError(f"fixed names {unknown[0]!r}, which is not one of {list(self.history.kinds)}.")
        known = Space({name: kind for name, kind in contexts.items() if name in fixed}).check(fixed)
        if far := [name for name, value in known.items() if is_far(contexts[name], value)]:
            raise ValueError(f"fixed {far[0]!r} is {known[far[0]]:g}, far outside its range; mend one or the other.")
        held = {name: value for name, value in fixed.items() if name not in contexts}
        description = f"{self.description}, {fixed!r}"
        return replace(self, domain=self.search_space.domain(held), known=known, description=description)

    def fork(self, rows: list[Row] | None = None) -> Self:
        """Return a twin, with these rows or others, whose fits are not kept here."""
        fits = defaultdict(dict, {name: dict(its) for name, its in self.fits.items()})
        return replace(self, history=self.history.with_rows(self.history.rows if rows is None else rows), fits=fits)

    def contexts(
        self, radius: float | None = None, spare: int | None = None, tried: list[Row] | None = None, listed: bool = True
    ) -> Contexts:
        """Return the ball at the study's radius or another. Pending rows have no part in the reference.

        Of the levels that neither it nor a ``tried`` row has, only ``spare`` are added, if that is given. Unless all
        are to be ``listed``, none is added that the adversary could not reach.
        """
        ended, space = self.history.ended, self.reference.without(self.known)
        base, tried = self.reference.after(ended, self.known), tried or ended
        reaches = isinstance(self.divergence, Transport) or self.divergence.reaches_zero_weights
        adds = listed or reaches or not self.parts.keeps_contexts
        names = [name for name, kind in space.parameters.items() if adds and isinstance(kind, Categorical)]
        levels = {(name, row[name]) for name in names for row in tried if name in row} if spare is not None else set()
        origin, found = self._contexts.get(key := (bool(names), spare if names else None), (None, None))
        if found is None or origin[0] is not base or origin[1] != levels:
            reference = base.for_adversary(self.divergence, space, self.noise is not None)
            whole, count = reference.with_missing_levels(space, tried, spare if adds else 0)
            reference = whole if adds else reference
            reference = reference.adding(self.known, self.history.contexts) if self.known else reference
            found = Contexts(reference.ball(self.history.contexts, self.divergence, 0.0), reference, count)
        if radius is None:
            possible = space.size if base.samples and space.size < math.inf else found.n_listed
            step = max(self.history.states.count("finished"), 1)
            radius = self.rule(self.divergence, step=step, samples=base.samples, contexts=int(possible))
        if found.ball.radius != radius:
            found = found._replace(ball=found.ball.with_radius(radius))
        self._contexts[key] = (base, levels), found
        return found
