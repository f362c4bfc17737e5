"""The ask/tell loop."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import pandas as pd
import torch

from phidro.ambiguity import CoverDistribution, Transport, as_distance, as_radius_rule
from phidro.ambiguity.radius import RadiusRule, check_rule
from phidro.decision import Recommendation, Sweep
from phidro.devices import usable
from phidro.divergences import Divergence
from phidro.policy.task import Objective
from phidro.progress import counted, stage
from phidro.space import LinearConstraint, Parameter, Row, SearchSpace, Space, Table
from phidro.space.parameters import as_number
from phidro.study.answers import Answers, advised, advised_alone
from phidro.study.history import History, Rows
from phidro.study.lockstep import answered
from phidro.study.method import Method, Parts
from phidro.study.noise import InputNoise, error_name
from phidro.study.outcomes import Outcome, as_outcomes, objectives_of, wanted_of
from phidro.study.reference import GivenReference, ObservedReference, Reference
from phidro.study.state import StudyState
from phidro.study.suggestions import suggestions
from phidro.surrogate.prior import prior_of

Fixed = Mapping[str, Any] | None
UNLIKELY = "No decision is likely to meet the limits"
_CELLS = 18  # pairs of a context and an error, for each of a study's n_contexts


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
        outcomes_count: Whether every experiment's own outcome matters, as in a live system, or only the final answer.
            By default it does when the world sets the contexts, and otherwise it does not.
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
        outcomes_count: bool | None = None,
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
        counting = bool(contexts) and not choose_context if outcomes_count is None else outcomes_count
        for name, flag in [("maximize", maximize), ("choose_context", choose_context), ("outcomes_count", counting)]:
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, got {flag!r}.")
        observed = isinstance(reference, ObservedReference)
        if choose_context and observed and contexts:
            raise ValueError(
                "choose_context=True needs a reference list or distribution: contexts that the optimizer picked say "
                "nothing about those that occur in use."
            )
        _check_parts(parts := method.parts(), outcomes, bool(input_noise))
        decisions, space = Space(parameters), Space(contexts)
        search_space, rule = SearchSpace(decisions, constraints, forbidden, candidates), as_radius_rule(radius)
        check_rule(rule, distance := as_distance(divergence))
        if observed and isinstance(rule, CoverDistribution) and space.size == math.inf:
            raise ValueError(
                "No ball around observed values of a Real context can cover its distribution; use radius='decay:2.71', "
                "'value:LEVEL' or a constant."
            )
        chosen, device = choose_context and bool(contexts), usable(device)
        noise = InputNoise(input_noise, decisions) if input_noise else None
        n_contexts, most = _room_for_contexts(n_contexts, noise, distance)
        shared = search_space, space.parameters, outcomes, distance, chosen, counting, input_noise, refit_every, device
        self._state = StudyState(
            history=History(decisions, space, list(outcomes), wanted_of(outcomes), chosen),
            outcomes=outcomes,
            objectives=objectives_of(outcomes),
            search_space=search_space,
            reference=Reference(reference, space, n_contexts, int(seed), most),
            chooses_contexts=chosen,
            outcomes_count=bool(counting),
            divergence=distance,
            rule=rule,
            noise=noise,
            method=method,
            parts=parts,
            prior=prior_of(decisions, space, input_noise or ()),
            n_initial=n_initial,
            refit_every=refit_every,
            seed=int(seed),
            device=device,
            domain=search_space.domain({}),
            description=repr(shared),
        )
        if not (observed and contexts):
            _ = self.radius  # a rule that does not suit the reference says so before any experiment is run

    @property
    def history(self) -> pd.DataFrame:
        """A copy of the rows told so far. With the settings it is the whole state: tell it to a new optimizer."""
        return self._state.history.table()

    @property
    def outcome(self) -> str:
        """The name of the measured result or, of several, that of the first goal."""
        return self._state.objectives[0].outcome

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Every outcome, by name."""
        return dict(self._state.outcomes)

    @property
    def maximize(self) -> bool:
        """Whether a large ``value`` is good."""
        return self._state.objectives[0].kind == "maximize"

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The kind of each parameter, by name."""
        return dict(self._state.history.decisions.parameters)

    @property
    def contexts(self) -> dict[str, Parameter]:
        """The kind of each context, by name."""
        return dict(self._state.history.contexts.parameters)

    @property
    def radius(self) -> float:
        """The radius as of now, which a rule may change as rows arrive."""
        return self._state.contexts(spare=0, listed=False).ball.radius

    def state(self) -> StudyState:
        """Return the settings and the rows, as plots, campaigns and the runner read them."""
        return self._state

    def tell(self, rows: Rows) -> None:
        """Add experiments, as dicts or a DataFrame, with every parameter, every context and the outcome.

        An outcome of ``None``, or an empty cell of a DataFrame, marks a pending experiment, and ``"failed"`` a failed
        one; these may lack contexts. Within one call, every row is its own experiment. A result takes the place of a
        pending row from an earlier call whose parameters, and contexts if these are chosen, it matches up to rounding.
        Of several outcomes, a row may lack some; tell the whole row again to add them. If any row is wrong, none is
        kept.
        """
        self._state.history.add(rows)

    def ask(self, n: int = 1, fixed: Fixed = None) -> list[Row]:
        """Return n experiments to run next: their parameters, and their contexts if these are chosen or fixed.

        Asking changes nothing. Tell the experiments that you start as pending, and later suggestions allow for them.
        ``fixed`` has values for parameters that are to be held, and for contexts that are known beforehand.
        """
        return answered(suggestions([self._state.holding(fixed)], n))[0]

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
        _require_one_goal(self._state.objectives)
        state = self._state.holding(fixed)
        wanted, wrong = (at_least, at_most) if self.maximize else (at_most, at_least)
        if wrong is not None or not (wanted is None or radius is None):
            raise ValueError(
                f"Give either radius or {'at_least' if self.maximize else 'at_most'}, for {self.outcome!r}."
            )
        if wanted is None:
            return _checked(answered(advised([state], _recommendations, radius)))[0]

        def keeping(answers: Answers) -> Recommendation:
            least = answers.recommender.task.objectives[0].of_units(as_number(wanted)).item()
            x, reach = answers.recommender.satisficing(least, state.divergence.largest_radius)
            [choice] = answers.assess(answers.decoded(x)[0], answers.recommender.at(reach or 0.0))
            if reach is None:
                raise ValueError(
                    f"No decision is expected to reach {wanted:g} even at radius 0; the best has {choice.value:.4g}."
                )
            return choice

        return _checked([advised_alone(state, keeping)])[0]

    def frontier(self, radius: float | None = None, *, fixed: Fixed = None) -> list[Recommendation]:
        """Return up to 24 decisions that no other beats on every goal, from the best on the first goal down.

        They are likely to meet the limits, as for ``recommend``. With one goal there is one.
        """

        def assessed(answers: Answers) -> list[Recommendation]:
            recommender = answers.recommender
            [rows] = answers.decoded(recommender.frontier() if recommender.task.n_goals > 1 else recommender.best())
            return [answers.assess([row])[0] for row in counted(rows, "Assessing decision")]

        return _checked(advised_alone(self._state.holding(fixed), assessed, radius))

    def assess(self, decision: Mapping[str, Any], *, fixed: Fixed = None) -> Recommendation:
        """Return the figures that ``recommend`` gives for its own choice, for any decision."""
        row = self._state.history.decisions.check(decision)
        return advised_alone(self._state.holding(fixed), lambda answers: answers.assess([row])[0])

    def sweep(
        self,
        decisions: Sequence[Mapping[str, Any]] | None = None,
        radii: Sequence[float] | None = None,
        *,
        fixed: Fixed = None,
    ) -> Sweep:
        """Return the ``value`` of each decision at each radius, for the first goal.

        Args:
            decisions: By default the leading ones: the recommended decision first, then those that win at other radii.
            radii: By default from 0 to three times the study's radius, or to 1 if that is more. For cvar, to 1.
            fixed: As for ``ask``.
        """

        def swept(answers: Answers) -> Sweep:
            recommender, at = answers.recommender, self._radii(24) if radii is None else radii
            if decisions is None:
                [rows] = answers.decoded(recommender.leaders(at[:: max(len(at) // 6, 1)]))
            else:
                rows = list(map(self._state.history.decisions.check, decisions))
            if not (rows and len(at)):
                raise ValueError("Give at least one decision and one radius.")
            values = recommender.worst_cases(answers.encoded([rows]), at)
            return Sweep(rows, list(at), recommender.task.objectives[0].in_units(values)[0].tolist())

        return advised_alone(self._state.holding(fixed), swept)

    def _radii(self, steps: int) -> list[float]:
        widest = min(3 * self.radius if 1 < 3 * self.radius < math.inf else 1, self._state.divergence.largest_radius)
        return [widest * (step / steps) ** 2 for step in range(steps + 1)]


def ask_each(optimizers: Iterable[Optimizer], n: int = 1, *, return_exceptions: bool = False) -> list[Any]:
    """Return ``[each.ask(n) for each in optimizers]``, with the studies of like shape computed as one batch.

    A study's answer does not depend on the others. If some fail, the first error is raised once all have been tried;
    with ``return_exceptions``, each error takes the place of its answer.
    """
    results = suggestions(_states(optimizers), n)
    return results if return_exceptions else answered(results)


def recommend_each(optimizers: Iterable[Optimizer], *, return_exceptions: bool = False) -> list[Any]:
    """Return ``[each.recommend() for each in optimizers]``, computed as by ``ask_each``."""
    results = advised(_states(optimizers), _recommendations)
    for result in results:
        if isinstance(result, Recommendation):
            _checked([result])
    return results if return_exceptions else answered(results)


def _states(optimizers: Iterable[Optimizer]) -> list[StudyState]:
    given = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    if isinstance(optimizers, Optimizer) or not all(isinstance(each, Optimizer) for each in given):
        raise ValueError("Give a list of phidro.Optimizer objects; for a single one, call its own method.")
    return [each.state() for each in given]


def _recommendations(answers: Answers) -> list[Recommendation]:
    _require_one_goal(answers.first.objectives)
    stage("Searching for the best decision")
    return answers.assess(answers.best())


def _require_one_goal(objectives: list[Objective]) -> None:
    if len(goals := [each.outcome for each in objectives if not each.is_limit]) > 1:
        raise ValueError(f"There are goals for {goals}, so no one decision is best; call frontier().")


def _room_for_contexts(n_contexts: int, noise: InputNoise | None, distance: Divergence) -> tuple[int, float]:
    """Return how many contexts stand for a distribution, and the most that are kept as they are listed or observed.

    Input noise pairs each context with many errors, and a Wasserstein ball pairs them with each other.
    """
    if noise is None:
        return n_contexts, n_contexts if isinstance(distance, Transport) else math.inf
    few = max(n_contexts // 4, 1)
    if isinstance(distance, Transport):
        return few, max(few // 2, 1)
    return few, max(few, _CELLS * n_contexts // len(noise.moves(math.inf)))


def _check_parts(parts: Parts, outcomes: dict[str, Outcome], noisy: bool) -> None:
    """A method's own parts take one model and one set, and know of no limits, targets or errors in x."""
    objectives = objectives_of(outcomes)
    if (noisy or len(objectives) > 1 or objectives[0].kind == "target") and not parts.any_objectives:
        raise ValueError(
            "Several goals, limits, a target and input_noise need the default acquisition, context and criterion."
        )
    if noisy and not parts.keeps_contexts:
        raise ValueError("input_noise needs the default ambiguity set.")
    if not parts.surrogate.knows_inputs and any(each.noise is not None for each in outcomes.values()):
        raise ValueError("An outcome's noise needs the default model and fit; give your own model that noise itself.")


def _checked(choices: list[Recommendation]) -> list[Recommendation]:
    if (chance := max(choice.probability_feasible for choice in choices)) < 0.5:
        warnings.warn(f"{UNLIKELY}: the one returned has a chance of {chance:.0%}.", stacklevel=3)
    return choices
