"""The ask/tell loop."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import pandas as pd
import torch
from torch.distributions import Distribution

from phidro.ambiguity import Ball, CoverDistribution, as_distance, as_radius_rule
from phidro.ambiguity.radius import RadiusRule, check_rule
from phidro.divergences import Divergence
from phidro.memory import usable
from phidro.progress import counted, stage
from phidro.space import Equipment, LinearConstraint, Parameter, Row, Space, Table
from phidro.space.parameters import as_number
from phidro.study.guided import Bounded, Guided, LookAhead
from phidro.study.history import Ledger, Rows
from phidro.study.knowledge import Knowledge
from phidro.study.method import Method
from phidro.study.noise import InputNoise, error_name
from phidro.study.outcomes import Outcome, as_outcomes, wanted_of, wishes_of
from phidro.study.recommendation import Recommendation, Sweep
from phidro.study.reference import GivenReference, ObservedReference, Reference
from phidro.study.rules import Rule, SpaceFilling, Tallies, Unfinished, fill_batch, finished_cells

Fixed = Mapping[str, Any] | None
UNLIKELY = "No decision is likely to meet the limits"
MAX_BATCH = 500


class Optimizer:
    """Distributionally robust Bayesian optimization over named parameters.

    A suggestion depends on the settings, the rows told so far and the seed, and on nothing else.

    Args:
        parameters: What you decide, by name.
        contexts: What you do not control in use, by name. With ``input_noise`` there need be none.
        outcome: The name of the measured result, or an ``Outcome`` for each of several names.
        divergence: A name or a ``Divergence``, as for ``worst_case``; or ``"wasserstein"``, in which each range has
            length 1 and two levels are 1 apart.
        radius: How far the true distribution of the context may lie from the reference: a number, or a rule.
        seed: A non-negative integer.
        reference: A list of contexts or of (context, weight) pairs; a torch ``Distribution`` of all the contexts, or
            a dict with one for each; or, from the contexts observed, ``None`` (all), ``SlidingWindow`` or
            ``KernelDensity``.
        choose_context: Whether ``ask`` picks the context too, as in a simulator or a lab. Needs a given reference.
        maximize: Whether large outcomes are good, for a single one that has no goal of its own.
        constraints: Linear constraints that every suggested or recommended decision satisfies.
        forbidden: Combinations of values that are never suggested or recommended, each a dict. A value may be a list.
        candidates: The only decisions that are, as a DataFrame or a list of dicts.
        input_noise: By parameter, the standard deviation of its error in later use. Experiments have none.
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
        outcome: str | Mapping[str, Outcome],
        *,
        divergence: str | Divergence = "chi2",
        radius: float | str | RadiusRule,
        seed: int = 0,
        reference: GivenReference | ObservedReference = None,
        choose_context: bool = False,
        maximize: bool = True,
        constraints: Sequence[LinearConstraint] = (),
        forbidden: Sequence[Mapping[str, Any]] = (),
        candidates: Table | None = None,
        input_noise: Mapping[str, float] | None = None,
        n_initial: int | None = None,
        n_contexts: int = 256,
        refit_every: int = 1,
        method: Method | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        outcomes, method = as_outcomes(outcome, maximize), method or Method()
        names = [*parameters, *contexts, *outcomes, *map(error_name, input_noise or ())]
        if not (parameters and (contexts or input_noise)) or len(set(names)) < len(names):
            raise ValueError(
                f"Give at least one parameter, a context or input_noise, and an outcome, all named apart: {names}."
            )
        n_initial = 2 * (len(parameters) + len(contexts) + 1) if n_initial is None else n_initial
        counts = [("seed", seed, 0), ("n_initial", n_initial, 1), ("n_contexts", n_contexts, 1)]
        for name, count, least in [*counts, ("refit_every", refit_every, 1)]:
            if not (isinstance(count, Integral) and count >= least):
                raise ValueError(f"{name} must be a whole number >= {least}, got {count!r}.")
        for name, flag in [("maximize", maximize), ("choose_context", choose_context)]:
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, got {flag!r}.")
        observed = isinstance(reference, ObservedReference)
        if choose_context and observed and contexts:
            raise ValueError(
                "choose_context=True needs a reference list or distribution: contexts that the optimizer picked say "
                "nothing about those that occur in use."
            )
        _check_method(method, outcomes, bool(input_noise))
        decisions, space = Space(parameters), Space(contexts)
        equipment, rule = Equipment(decisions, constraints, forbidden, candidates), as_radius_rule(radius)
        check_rule(rule, distance := as_distance(divergence))
        if observed and isinstance(rule, CoverDistribution) and space.size == math.inf:
            raise ValueError(
                "No ball around observed values of a Real context can cover its distribution; use radius='decay:2.71', "
                "'value:LEVEL' or a constant."
            )
        self._choose_context = choose_context and bool(contexts)
        self._history = Ledger(decisions, space, list(outcomes), wanted_of(outcomes), self._choose_context)
        self._knowledge = Knowledge(
            ledger=self._history,
            outcomes=outcomes,
            equipment=equipment,
            reference=Reference(reference, space, max(n_contexts // (4 if input_noise else 1), 1), int(seed)),
            divergence=distance,
            rule=rule,
            noise=InputNoise(input_noise, decisions) if input_noise else None,
            method=method,
            n_initial=n_initial,
            refit_every=refit_every,
            seed=int(seed),
            device=usable(device),
            domain=equipment.domain({}),
        )
        if not (observed and contexts):
            _ = self.radius  # a rule that does not suit the reference says so before any experiment is run

    @property
    def history(self) -> pd.DataFrame:
        """A copy of the rows told so far. With the settings it is the whole state: tell it to a new optimizer."""
        return self._history.table()

    @property
    def outcome(self) -> str:
        """The name of the measured result or, of several, that of the first goal."""
        return self._knowledge.wishes[0].outcome

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Every outcome, by name."""
        return dict(self._knowledge.outcomes)

    @property
    def maximize(self) -> bool:
        """Whether a large ``value`` is good."""
        return self._knowledge.wishes[0].kind == "maximize"

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The kind of each parameter, by name."""
        return dict(self._history.decisions.parameters)

    @property
    def contexts(self) -> dict[str, Parameter]:
        """The kind of each context, by name."""
        return dict(self._history.contexts.parameters)

    @property
    def radius(self) -> float:
        """The radius as of now, which a rule may change as rows arrive."""
        return self._knowledge.ball(spare=0)[0].radius

    def tell(self, rows: Rows) -> None:
        """Add experiments, as dicts or a DataFrame, with every parameter, every context and the outcome.

        An outcome of ``None``, or an empty cell of a DataFrame, marks a pending experiment, and ``"failed"`` a failed
        one; these may lack contexts. Within one call, every row is its own experiment. A result takes the place of a
        pending row from an earlier call whose parameters, and contexts if these are chosen, it matches up to rounding.
        Of several outcomes, a row may lack some; tell the whole row again to add them. If any row is wrong, none is
        kept.
        """
        self._history.add(rows)

    def ask(self, n: int = 1, fixed: Fixed = None) -> list[Row]:
        """Return n experiments to run next: their parameters, and their contexts if these are chosen or fixed.

        Asking changes nothing. Tell the experiments that you start as pending, and later suggestions allow for them.
        ``fixed`` has values for parameters that are to be held, and for contexts that are known beforehand.
        """
        if not (isinstance(n, Integral) and 1 <= n <= MAX_BATCH):
            raise ValueError(f"n must be a whole number from 1 to {MAX_BATCH}, got {n!r}.")
        knowledge, history, chosen = self._knowledge.holding(fixed), self._history, self._choose_context
        with knowledge.seeded(history.rows):
            method, wishes, ball, contexts = knowledge.method, knowledge.wishes, None, []
            initial = knowledge.is_initial
            at_random = not initial and method.acquisition is None
            unfinished = Unfinished.among(history, knowledge.device)
            if chosen or not (initial or at_random):
                spare = (n if chosen else 1) if method._sees_untried_levels_alike else None
                ball, reference = knowledge.ball(None, spare, history.rows)
                contexts = self._printable(reference.rows, knowledge) if chosen else reference.rows
            if at_random:
                rule: Rule = SpaceFilling(knowledge.domain.random(16 * n + 256), ball, None)
            elif initial or ball is None or knowledge.is_flat:
                rule = self._space_filling(knowledge, n, ball, contexts, initial)  # a flat model would visit the edges
            else:
                plain = len(wishes) == 1 and wishes[0].kind != "target"
                kind = Guided if not method._has_default_rule else LookAhead if chosen and plain else Bounded
                rule = kind.after(unfinished, knowledge.belief(ball))
            options, exact_only = ball if chosen else None, isinstance(rule, Guided) and not method._has_default_rule
            finished = finished_cells(history, contexts, exact_only) if options and not at_random else {}
            picks = fill_batch(n, rule, unfinished, finished, options)
        return [knowledge.domain.decode(x) | (knowledge.known if c is None else contexts[c]) for x, c in picks]

    def recommend(
        self,
        radius: float | None = None,
        *,
        fixed: Fixed = None,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> Recommendation:
        """Return the decision with the best ``value`` among those likely to work and to meet the limits.

        It need not have been tried. If none is likely to meet the limits, it is the likeliest, with a warning.

        Args:
            radius: Stands in for the study's own; 0 gives the decision that is best on average.
            fixed: As for ``ask``.
            at_least: In place of a radius, a value to keep. The decision that keeps it out to the largest radius is
                returned, with that ``radius``. Limits keep the study's radius.
            at_most: The same where a small value is good.
        """
        knowledge = self._with_one_goal().holding(fixed)
        wanted, wrong = (at_least, at_most) if self.maximize else (at_most, at_least)
        if wrong is not None or not (wanted is None or radius is None):
            raise ValueError(
                f"Give either radius or {'at_least' if self.maximize else 'at_most'}, for {self.outcome!r}."
            )
        with knowledge.advised(radius) as (adviser, reference):
            stage("Searching for the best decision")
            if wanted is None:
                x = adviser.best()
            else:
                least = adviser.belief.aims[0].of_units(as_number(wanted))
                x, reach = adviser.satisficing(least, knowledge.divergence.largest_radius)
                adviser = adviser.at(reach or 0.0)
            choice = knowledge.assessor(adviser, reference).assess(knowledge.domain.decode(x))
        if wanted is not None and reach is None:
            raise ValueError(
                f"No decision is expected to reach {wanted:g} even at radius 0; the best has {choice.value:.4g}."
            )
        return _checked([choice])[0]

    def frontier(self, radius: float | None = None, *, fixed: Fixed = None) -> list[Recommendation]:
        """Return up to 24 decisions that no other beats on every goal, from the best on the first goal down.

        They are likely to meet the limits, as for ``recommend``. With one goal there is one.
        """
        knowledge = self._knowledge.holding(fixed)
        with knowledge.advised(radius) as (adviser, reference):
            decisions = adviser.frontier() if adviser.belief.n_goals > 1 else adviser.best()[None]
            assessor, rows = knowledge.assessor(adviser, reference), list(map(knowledge.domain.decode, decisions))
            choices = [assessor.assess(row) for row in counted(rows, "Assessing decision")]
        return _checked(choices)

    def assess(self, decision: Mapping[str, Any], *, fixed: Fixed = None) -> Recommendation:
        """Return the figures that ``recommend`` gives for its own choice, for any decision."""
        row, knowledge = self._history.decisions.check(decision), self._knowledge.holding(fixed)
        with knowledge.advised() as (adviser, reference):
            return knowledge.assessor(adviser, reference).assess(row)

    def sweep(
        self,
        decisions: Sequence[Mapping[str, Any]] | None = None,
        radii: Sequence[float] | None = None,
        *,
        fixed: Fixed = None,
    ) -> Sweep:
        """Return the worst case of each decision at each radius, for the first goal.

        Args:
            decisions: By default the leading ones: the recommended decision first, then those that win at other radii.
            radii: By default from 0 to three times the study's radius, or to 1 if that is more. For cvar, to 1.
            fixed: As for ``ask``.
        """
        knowledge, space = self._knowledge.holding(fixed), self._history.decisions
        with knowledge.advised() as (adviser, _):
            radii = self._radii(120) if radii is None else radii
            if decisions is None:
                decisions = list(map(knowledge.domain.decode, adviser.leaders(radii[:: max(len(radii) // 6, 1)])))
            rows = [space.check(decision) for decision in decisions]
            if not (rows and len(radii)):
                raise ValueError("Give at least one decision and one radius.")
            values = adviser.worst_cases(space.encode(rows).to(knowledge.device), radii)
            return Sweep(rows, list(radii), adviser.belief.aims[0].in_units(values).tolist())

    def _radii(self, steps: int) -> list[float]:
        widest = min(
            3 * self.radius if 1 < 3 * self.radius < math.inf else 1, self._knowledge.divergence.largest_radius
        )
        return [widest * (step / steps) ** 2 for step in range(steps + 1)]

    def _recommended(self, radius: float | None = None, fixed: Fixed = None) -> Row:
        """Return the parameters of ``recommend`` without their assessment."""
        with (knowledge := self._with_one_goal().holding(fixed)).advised(radius) as (adviser, _):
            return knowledge.domain.decode(adviser.best())

    def _fork(self, rows: list[Row] | None = None) -> Self:
        """Return a twin, with these rows or others, whose fits are not kept here."""
        twin = copy.copy(self)
        twin._history = copy.copy(self._history)
        twin._history.rows = list(self._history.rows if rows is None else rows)
        twin._knowledge = replace(self._knowledge, ledger=twin._history, kept=dict(self._knowledge.kept))
        return twin

    def _with_one_goal(self) -> Knowledge:
        if len(goals := [wish.outcome for wish in self._knowledge.wishes if not wish.is_limit]) > 1:
            raise ValueError(f"There are goals for {goals}, so no one decision is best; call frontier().")
        return self._knowledge

    def _printable(self, contexts: list[Row], knowledge: Knowledge) -> list[Row]:
        """Return contexts to suggest. Those that the user did not write lose their needless digits."""
        setting = knowledge.reference.setting
        written = [] if isinstance(setting, Distribution | Mapping) else knowledge.reference.after([]).rows
        exact = {pair for row in [*written, knowledge.known] for pair in row.items()}
        return [
            self._history.contexts.tidy(row) | dict(pair for pair in row.items() if pair in exact) for row in contexts
        ]

    def _space_filling(
        self, knowledge: Knowledge, n: int, ball: Ball | None, contexts: list[Row], initial: bool
    ) -> Rule:
        rows, encode = self._history.rows, self._history.decisions.encode
        points = SpaceFilling.sequence(knowledge.domain, encode(rows), n, knowledge.seed, initial)
        if ball and not initial and (failures := knowledge.belief(ball).failures):
            points = failures.safe_first(points)
        return SpaceFilling(points, ball, Tallies.of(self.contexts, contexts, rows, knowledge.device) if ball else None)


def _check_method(method: Method, outcomes: dict[str, Outcome], noisy: bool) -> None:
    """A method's own parts take one model and one set, and know of no limits, targets or errors in x."""
    wishes, rule = wishes_of(outcomes), method._has_default_rule or method.acquisition is None
    if (noisy or len(wishes) > 1 or wishes[0].kind == "target") and not (rule and method.criterion is None):
        raise ValueError(
            "Several goals, limits, a target and input_noise need the default acquisition, context and criterion."
        )
    if noisy and method.ambiguity is not Method.ambiguity:
        raise ValueError("input_noise needs the default ambiguity set.")
    if not method._has_default_model and any(each.noise is not None for each in outcomes.values()):
        raise ValueError("An outcome's noise needs the default model and fit; give your own model that noise itself.")


def _checked(choices: list[Recommendation]) -> list[Recommendation]:
    if (chance := max(choice.probability_feasible for choice in choices)) < 0.5:
        warnings.warn(f"{UNLIKELY}: the one returned has a chance of {chance:.0%}.", stacklevel=3)
    return choices
