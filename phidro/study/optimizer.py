"""The ask/tell loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, Ball, CoverDistribution, as_distance, as_radius_rule
from phidro.ambiguity.radius import RadiusRule, check_rule
from phidro.divergences import Divergence
from phidro.memory import usable
from phidro.seeding import derive_seed, seeded
from phidro.space import ConstrainedDomain, Domain, LinearConstraint, Parameter, Row, Space
from phidro.study.belief import MOST_ROUGH_CONTEXTS, Belief, Results, inputs_of
from phidro.study.failures import Failures
from phidro.study.guided import Bounded, Guided, LookAhead
from phidro.study.history import Ledger, Rows
from phidro.study.method import Method
from phidro.study.recommendation import Adviser, Recommendation, Sweep
from phidro.study.reference import GivenReference, ObservedReference, Reference, WeightedContexts
from phidro.study.rules import Rule, SpaceFilling, Tallies, Unfinished, fill_batch, finished_cells

MAX_BATCH = 500


class Optimizer:
    """Distributionally robust Bayesian optimization over named parameters.

    A suggestion depends on the settings, the rows told so far and the seed, and on nothing else.

    Args:
        parameters: What you decide, by name.
        contexts: What you do not control in use, by name.
        outcome: The name of the measured result.
        divergence: A name or a ``Divergence``, as for ``worst_case``; or ``"wasserstein"``, in which each range has
            length 1 and two levels are 1 apart.
        radius: How far the true distribution of the context may lie from the reference: a number, or a rule.
        seed: A non-negative integer.
        reference: A list of contexts or of (context, weight) pairs; a torch ``Distribution`` of all the contexts, or
            a dict with one for each; or, from the contexts observed, ``None`` (all), ``SlidingWindow`` or
            ``KernelDensity``.
        choose_context: Whether ``ask`` picks the context too, as in a simulator or a lab. Needs a given reference.
        maximize: Whether large outcomes are good.
        constraints: Linear constraints that every suggested or recommended decision satisfies.
        n_initial: How many results it takes before the model guides. Until then suggestions are space-filling.
            By default two per parameter and context, and two more.
        n_contexts: About how many weighted contexts stand for a continuous reference.
        refit_every: How many new rows it takes before the GP's hyperparameters are fitted again.
        method: The model, acquisition function and other parts.
        device: Where the model lives.
    """

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        contexts: Mapping[str, Parameter],
        outcome: str,
        *,
        divergence: str | Divergence = "chi2",
        radius: float | str | RadiusRule,
        seed: int = 0,
        reference: GivenReference | ObservedReference = None,
        choose_context: bool = False,
        maximize: bool = True,
        constraints: Sequence[LinearConstraint] = (),
        n_initial: int | None = None,
        n_contexts: int = 256,
        refit_every: int = 1,
        method: Method | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        names = [*parameters, *contexts, outcome]
        if not (parameters and contexts) or len(set(names)) < len(names):
            raise ValueError(f"Give at least one parameter, one context and an outcome, all named apart; got {names}.")
        n_initial = 2 * len(names) if n_initial is None else n_initial
        counts = [("seed", seed, 0), ("n_initial", n_initial, 1), ("n_contexts", n_contexts, 1)]
        for name, count, least in [*counts, ("refit_every", refit_every, 1)]:
            if not (isinstance(count, Integral) and count >= least):
                raise ValueError(f"{name} must be a whole number >= {least}, got {count!r}.")
        for name, flag in [("maximize", maximize), ("choose_context", choose_context)]:
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, got {flag!r}.")
        observed = isinstance(reference, ObservedReference)
        if choose_context and observed:
            raise ValueError(
                "choose_context=True needs a reference list or distribution: contexts that the optimizer picked say "
                "nothing about those that occur in use."
            )
        self._decisions, self._contexts, self._outcome = Space(parameters), Space(contexts), outcome
        self._domain = ConstrainedDomain(self._decisions, constraints) if constraints else Domain(self._decisions)
        self._divergence, self._radius = as_distance(divergence), as_radius_rule(radius)
        check_rule(self._radius, self._divergence)
        self._reference = Reference(reference, self._contexts, n_contexts, int(seed))
        if observed and isinstance(self._radius, CoverDistribution) and self._contexts.size == math.inf:
            raise ValueError(
                "No ball around observed values of a Real context can cover its distribution; use radius='decay:2.71', "
                "'value:LEVEL' or a constant."
            )
        self._seed, self._choose_context, self._device = int(seed), choose_context, usable(device)
        self._n_initial, self._method = n_initial, method or Method()
        self._maximize, self._refit_every = maximize, refit_every
        self._history = Ledger(self._decisions, self._contexts, outcome, choose_context)
        self._kept: list[tuple[list[Row], Results]] = []  # the latest results, and those that they were fitted on
        if not observed:
            _ = self.radius  # a rule that does not suit the reference says so before any experiment is run

    @property
    def history(self) -> pd.DataFrame:
        """A copy of the rows told so far. With the settings it is the whole state: tell it to a new optimizer."""
        return self._history.table()

    @property
    def outcome(self) -> str:
        """The name of the measured result."""
        return self._outcome

    @property
    def maximize(self) -> bool:
        """Whether large outcomes are good."""
        return self._maximize

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The kind of each parameter, by name."""
        return dict(self._decisions.parameters)

    @property
    def contexts(self) -> dict[str, Parameter]:
        """The kind of each context, by name."""
        return dict(self._contexts.parameters)

    @property
    def radius(self) -> float:
        """The radius as of now, which a rule may change as rows arrive."""
        return self._ball(spare=0)[0].radius

    def tell(self, rows: Rows) -> None:
        """Add experiments, as dicts or a DataFrame, with every parameter, every context and the outcome.

        An outcome of ``None``, or an empty cell of a DataFrame, marks a pending experiment, and ``"failed"`` a failed
        one; these may lack contexts. Within one call, every row is its own experiment. A result takes the place of a
        pending row from an earlier call whose parameters, and contexts if these are chosen, it matches up to rounding.
        If any row is wrong, none is kept.
        """
        self._history.add(rows)

    def ask(self, n: int = 1) -> list[Row]:
        """Return n experiments to run next: their parameters, and their contexts if these are chosen.

        Asking changes nothing. Tell the experiments that you start as pending, and later suggestions allow for them.
        """
        if not (isinstance(n, Integral) and 1 <= n <= MAX_BATCH):
            raise ValueError(f"n must be a whole number from 1 to {MAX_BATCH}, got {n!r}.")
        with self._seeded(self._history.rows):
            history, method, chosen = self._history, self._method, self._choose_context
            initial, ball, contexts = len(history.finished) < self._n_initial, None, []
            at_random, unfinished = not initial and method.acquisition is None, Unfinished.among(history, self._device)
            if chosen or not (initial or at_random):
                spare = (n if chosen else 1) if method._sees_untried_levels_alike else None
                ball, reference = self._ball(None, spare, history.rows)
                contexts = reference.rows
            if at_random:
                rule: Rule = SpaceFilling(self._domain.random(16 * n + 256), ball, None)
            elif initial or ball is None or history.is_flat:  # a model of flat outcomes would only visit the edges
                rule = self._space_filling(n, ball, contexts, initial)
            else:
                kind = Guided if not method._has_default_rule else LookAhead if chosen else Bounded
                rule = kind.after(unfinished, self._belief(ball))
            options, exact_only = ball if chosen else None, isinstance(rule, Guided) and not method._has_default_rule
            finished = finished_cells(history, options, exact_only) if options and not at_random else {}
            picks = fill_batch(n, rule, unfinished, finished, options)
        return [self._decisions.decode(x[None])[0] | ({} if c is None else contexts[c]) for x, c in picks]

    def recommend(self, radius: float | None = None) -> Recommendation:
        """Return the decision with the best ``value`` among those likely to work. It need not have been tried.

        ``radius`` stands in for the study's own; 0 gives the decision that is best on average.
        """
        with self._advised(radius) as adviser:
            x = adviser.best()
            return adviser.assess(x, self._decisions.decode(x[None])[0], partial(self._ball, radius))

    def assess(self, decision: Mapping[str, Any]) -> Recommendation:
        """Return the figures that ``recommend`` gives for its own choice, for any decision."""
        row = self._decisions.check(decision)
        with self._advised() as adviser:
            return adviser.assess(self._encode([row])[0], row, self._ball)

    def sweep(
        self, decisions: Sequence[Mapping[str, Any]] | None = None, radii: Sequence[float] | None = None
    ) -> Sweep:
        """Return the worst case of each decision at each radius.

        Args:
            decisions: By default the leading ones: the recommended decision first, then those that win at other radii.
            radii: By default from 0 to three times the study's radius, or to 1 if that is more. For cvar, to 1.
        """
        with self._advised() as adviser:
            if radii is None:
                widest = 3 * self.radius if 1 < 3 * self.radius < math.inf else 1
                widest = min(widest, self._divergence.largest_radius)
                radii = [widest * (step / 120) ** 2 for step in range(121)]
            if decisions is None:
                decisions = self._decisions.decode(adviser.leaders(radii[:: max(len(radii) // 6, 1)]))
            rows = [self._decisions.check(decision) for decision in decisions]
            if not (rows and len(radii)):
                raise ValueError("Give at least one decision and one radius.")
            values = adviser.belief.results.in_units(adviser.worst_cases(self._encode(rows), radii))
            return Sweep(rows, list(radii), values.tolist())

    def _recommended(self) -> Row:
        """Return the parameters of ``recommend`` without their assessment."""
        with self._advised() as adviser:
            return self._decisions.decode(adviser.best()[None])[0]

    def _screen_results(self) -> list[float]:
        """Return a quick worst case of each finished row's decision, from the most probable model alone."""
        with self._advised() as adviser:
            results = adviser.belief.results
            return results.in_units(adviser.screen().at(results.decisions)).tolist()

    @contextmanager
    def _seeded(self, rows: list[Row]) -> Iterator[None]:
        with seeded(derive_seed(self._seed, len(rows)), self._device), torch.inference_mode(False):  # for gradients
            yield

    def _encode(self, rows: list[Row]) -> Tensor:
        return self._decisions.encode(rows).to(self._device)

    def _space_filling(self, n: int, ball: Ball | None, contexts: list[Row], initial: bool) -> SpaceFilling:
        rows = self._history.rows
        points = SpaceFilling.sequence(self._domain, self._decisions.encode(rows), n, self._seed, initial)
        if ball and not initial and (failures := self._belief(ball).failures):
            points = failures.safe_first(points)
        return SpaceFilling(points, ball, Tallies.of(self.contexts, contexts, rows, self._device) if ball else None)

    def _results(self, rows: list[Row], few_contexts: bool) -> Results:
        """The hyperparameters come from the first k * floor(n / k) of n rows, whenever ``ask`` was called before."""
        if kept := [
            results for its_rows, results in self._kept if its_rows == rows and results.few_contexts == few_contexts
        ]:
            return kept[0]
        first = rows[: len(rows) // self._refit_every * self._refit_every or None]
        earlier = self._results(first, few_contexts) if len(first) < len(rows) else None
        points = self._history.points(rows).to(self._device)
        inputs = inputs_of(self._decisions, self._contexts)
        outcomes = points.new_tensor([row[self._outcome] for row in rows])
        results = Results(self._method, inputs, points, outcomes, self._maximize, self._seed, earlier, few_contexts)
        self._kept = [(rows, results), *([(first, earlier)] if earlier else [])]
        return results

    def _belief(self, ball: AmbiguitySet) -> Belief:
        history, results = (
            self._history,
            self._results(self._history.finished, len(ball.contexts) <= MOST_ROUGH_CONTEXTS),
        )
        failures = Failures.fit(results.inputs, results.points, history, ball) if history.failed else None
        return Belief(self._domain, results, ball, failures)

    @contextmanager
    def _advised(self, radius: float | None = None) -> Iterator[Adviser]:
        """Nothing within depends on the pending rows."""
        if not (rows := self._history.finished):
            raise ValueError("There is nothing to recommend from yet; at least one experiment must have an outcome.")
        with self._seeded(rows):
            alike = self._method._sees_untried_levels_alike and self._method._has_default_model
            ball, reference = self._ball(radius, spare=1 if alike else None)
            yield Adviser(self._belief(ball), self._history, reference)

    def _ball(
        self, radius: float | None = None, spare: int | None = None, tried: list[Row] | None = None
    ) -> tuple[Ball, WeightedContexts]:
        """Return the study's ball, and its contexts in plain form. Pending rows have no part in the reference.

        Of the levels that neither it nor a ``tried`` row has, only ``spare`` are added, if that is given.
        """
        history, ended, space = self._history, self._history.ended, self._contexts
        reference = self._reference.after(ended).for_adversary(self._divergence, space)
        reference, count = reference.with_missing_levels(space, tried or ended, spare)
        if radius is None:
            possible = space.size if reference.samples and space.size < math.inf else count
            step = max(len(history.finished), 1)
            radius = self._radius(self._divergence, step=step, samples=reference.samples, contexts=int(possible))
        return reference.ball(space, self._divergence, radius, self._device), reference
