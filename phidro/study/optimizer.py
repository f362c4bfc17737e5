"""The ask/tell loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, CoverDistribution, PhiBall, as_radius_rule
from phidro.ambiguity.radius import RadiusRule
from phidro.divergences import Divergence, as_divergence, check_radius
from phidro.seeding import derive_seed, seeded
from phidro.space import ConstrainedDomain, Domain, LinearConstraint, Parameter, Row, Space
from phidro.study.belief import Belief, Fitter, Recommendation, Sweep, assess
from phidro.study.history import Ledger, Rows
from phidro.study.method import Method
from phidro.study.reference import GivenReference, ObservedReference, Reference, WeightedContexts
from phidro.study.rules import Guided, Rule, SpaceFilling, Unfinished, fill_batch

MAX_BATCH = 500


class Optimizer:
    """Distributionally robust Bayesian optimization over named parameters.

    A suggestion depends on the settings, the rows told so far and the seed, and on nothing else.

    Args:
        parameters: What you decide, by name.
        contexts: What you do not control in use, by name.
        outcome: The name of the measured result.
        divergence: A name or a ``Divergence``, as for ``worst_case``.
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
        n_contexts: How many samples stand for a continuous reference.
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
        self._divergence, self._radius = as_divergence(divergence), as_radius_rule(radius)
        self._reference = Reference(reference, self._contexts, n_contexts, int(seed))
        if observed and isinstance(self._radius, CoverDistribution) and self._contexts.size == math.inf:
            raise ValueError(
                "No ball around observed values of a Real context can cover its distribution; use radius='decay:2.71', "
                "'value:LEVEL' or a constant."
            )
        self._seed, self._choose_context, self._device = int(seed), choose_context, torch.device(device)
        self._n_initial, self._method = n_initial, method or Method()
        self._fitter = Fitter(self._method, self._decisions.width, maximize, refit_every, self._seed)
        self._history = Ledger(self._decisions, self._contexts, outcome)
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
        return self._fitter.maximize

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
        return self._weighted_contexts(spare=0)[1]

    def tell(self, rows: Rows) -> None:
        """Add experiments, as dicts or a DataFrame, with every parameter, every context and the outcome.

        An outcome of ``None``, or an empty cell of a DataFrame, marks a pending experiment, and ``"failed"`` a failed
        one; these may lack contexts. A result takes the place of the pending row that it matches, up to 1% of each real
        range. If any row is wrong, none is kept.
        """
        self._history.add(rows)

    def ask(self, n: int = 1) -> list[Row]:
        """Return n distinct experiments to run next: their parameters, and their contexts if these are chosen.

        Asking changes nothing. Tell the experiments that you start as pending, and later suggestions allow for them.
        """
        if not (isinstance(n, Integral) and 1 <= n <= MAX_BATCH):
            raise ValueError(f"n must be a whole number from 1 to {MAX_BATCH}, got {n!r}.")
        with self._seeded(self._history.rows):
            guided = len(self._history.finished) >= self._n_initial and self._method.acquisition is not None
            spare = n if self._choose_context else 1
            ball, contexts = self._ball(spare=spare) if guided or self._choose_context else (None, [])
            unfinished = self._unfinished()
            if guided and ball:
                rule: Rule = Guided.after(unfinished, self._belief(ball))
            else:
                rule = SpaceFilling(self._blind_candidates(n), ball)
            picks = fill_batch(n, rule, unfinished, ball if self._choose_context else None)
        return [self._decisions.decode(x[None])[0] | ({} if c is None else contexts[c]) for x, c in picks]

    def recommend(self, radius: float | None = None) -> Recommendation:
        """Return the decision with the best worst case under the model, which need not have been tried.

        ``radius`` stands in for the study's own; 0 gives the decision that is best on average.
        """
        with self._seeded(self._results()):
            belief = self._belief(self._ball(radius, spare=1)[0])
            x = belief.recommended()[0]
            return assess(belief, x, self._decisions.decode(x[None])[0], *self._ball(radius))

    def assess(self, decision: Mapping[str, Any]) -> Recommendation:
        """Return the figures that ``recommend`` gives for its own choice, for any decision."""
        row = self._decisions.check(decision)
        with self._seeded(self._results()):
            return assess(self._belief(self._ball(spare=1)[0]), self._encode([row])[0], row, *self._ball())

    def sweep(
        self, decisions: Sequence[Mapping[str, Any]] | None = None, radii: Sequence[float] | None = None
    ) -> Sweep:
        """Return the worst case of each decision at each radius.

        Args:
            decisions: By default the leading ones: the recommended decision first, then those that win at other radii.
            radii: By default from 0 to three times the study's radius, or to 1 if that is more.
        """
        with self._seeded(self._results()):
            belief = self._belief(self._ball(spare=1)[0])
            if radii is None:
                widest = 3 * self.radius if 1 < 3 * self.radius < math.inf else 1
                radii = [widest * (step / 120) ** 2 for step in range(121)]
            if decisions is None:
                decisions = self._decisions.decode(belief.leaders(radii[:: max(len(radii) // 6, 1)]))
            rows = [self._decisions.check(decision) for decision in decisions]
            if not (rows and len(radii)):
                raise ValueError("Give at least one decision and one radius.")
            return Sweep(rows, list(radii), belief.worst_cases(self._encode(rows), radii).tolist())

    @contextmanager
    def _seeded(self, rows: list[Row]) -> Iterator[None]:
        with seeded(derive_seed(self._seed, len(rows)), self._device), torch.inference_mode(False):  # for gradients
            yield

    def _encode(self, rows: list[Row]) -> Tensor:
        return self._decisions.encode(rows).to(self._device)

    def _results(self) -> list[Row]:
        if not (rows := self._history.finished):
            raise ValueError("There is nothing to recommend from yet; at least one experiment must have an outcome.")
        return rows

    def _belief(self, ball: AmbiguitySet) -> Belief:
        rows = self._history.finished
        inputs = torch.cat([self._encode(rows), self._contexts.encode(rows).to(self._device)], -1)
        surrogate = self._fitter.surrogate(inputs, inputs.new_tensor([row[self._outcome] for row in rows]))
        failed = self._encode(self._history.failed)
        return Belief(self._domain, self._method, surrogate, ball, failed, surrogate.model, inputs)

    def _ball(self, radius: float | None = None, spare: int | None = None) -> tuple[AmbiguitySet, list[Row]]:
        """Return the ball for the rows told so far, and its contexts in plain form.

        A search may need only ``spare`` of the levels that no row has, since the model cannot tell these apart.
        """
        reference, radius = self._weighted_contexts(spare if self._method._sees_untried_levels_alike else None, radius)
        contexts = self._contexts.encode(reference.rows).to(self._device)
        return PhiBall(contexts, self._divergence, radius, reference.weights), [dict(row) for row in reference.rows]

    def _weighted_contexts(self, spare: int | None, radius: float | None = None) -> tuple[WeightedContexts, float]:
        history = self._history
        reference, count = self._reference.after(history.rows).with_missing_levels(self._contexts, history.rows, spare)
        if radius is None:
            possible = self._contexts.size if reference.samples and self._contexts.size < math.inf else count
            step = max(len(history.finished), 1)
            radius = self._radius(self._divergence, step=step, samples=reference.samples, contexts=int(possible))
        return reference, check_radius(radius)

    def _blind_candidates(self, n: int) -> Tensor:
        """Continue one Sobol sequence through the initial design, untried points first; after it, draw at random."""
        domain, rows = self._domain, self._history.rows
        if len(self._history.finished) >= self._n_initial:
            return domain.random(16 * n + 256)
        candidates = domain.sample(len(rows) + 16 * n + 256, self._seed)[len(rows) :]
        tried = set(map(tuple, self._decisions.encode(rows).tolist()))
        return candidates[torch.tensor([tuple(x) in tried for x in candidates.tolist()]).int().argsort(stable=True)]

    def _unfinished(self) -> list[Unfinished]:
        history, names = self._history, [*self._decisions.parameters]
        names += self._contexts.parameters if self._choose_context else []
        worked = {tuple(row[name] for name in names) for row in history.finished} if history.failed else set()
        return [
            Unfinished(
                x=self._encode([row])[0],
                context=self._contexts.encode([row])[0].to(self._device) if self._contexts.covers(row) else None,
                repeatable=row[self._outcome] is not None and tuple(map(row.get, names)) in worked,
            )
            for row in history.failed + history.pending
        ]
