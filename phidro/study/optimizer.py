"""The ask/tell loop."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from phidro.ambiguity import PhiBall, RadiusRule, as_radius_rule
from phidro.divergences import Divergence, as_divergence
from phidro.study.batch import Batch
from phidro.study.method import Method, by_chance
from phidro.study.parameters import Parameter, as_number
from phidro.study.recommendation import Recommendation, assess
from phidro.study.reference import (
    GivenReference,
    ObservedReference,
    WeightedContexts,
    given_contexts,
    observed_contexts,
)
from phidro.study.search import ranked_candidates
from phidro.study.seeding import derive_seed, seeded
from phidro.study.space import Row, Space
from phidro.study.surrogate import Fitter, Surrogate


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
        n_initial: How many experiments are space-filling. By default two per parameter and context, and two more.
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
        if choose_context and isinstance(reference, ObservedReference):
            raise ValueError(
                "choose_context=True needs a reference list or distribution: contexts that the optimizer picked say "
                "nothing about those that occur in use."
            )
        self._decisions, self._contexts, self._outcome = Space(parameters), Space(contexts), outcome
        self._divergence, self._radius = as_divergence(divergence), as_radius_rule(radius)
        self._seed, self._choose_context, self._device = int(seed), choose_context, torch.device(device)
        self._n_initial, self._n_contexts, self._method = n_initial, n_contexts, method or Method()
        self._reference = (
            reference
            if isinstance(reference, ObservedReference)
            else given_contexts(reference, self._contexts, n_contexts, self._seed)
        )
        self._fitter = Fitter(self._method, self._decisions.width, maximize, refit_every, self._seed)
        self._rows: list[Row] = []

    def tell(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Record experiments, each a dict of every parameter, every context and the outcome. All or none are kept."""
        checked = []
        for position, row in enumerate([rows] if isinstance(rows, Mapping) else rows):
            try:
                checked.append(self._decisions.check(row) | self._contexts.check(row) | self._check_outcome(row))
            except ValueError as error:
                raise ValueError(f"Row {position}: {error}. Nothing was recorded.") from None
        self._rows += checked

    def ask(self, n: int = 1) -> list[Row]:
        """Return n distinct experiments to run next: their parameters, and their contexts if these are chosen."""
        if not (isinstance(n, Integral) and n >= 1):
            raise ValueError(f"n must be a whole number >= 1, got {n!r}.")
        with seeded(derive_seed(self._seed, len(self._rows)), self._device):
            guided = len(self._rows) >= self._n_initial and self._method.acquisition is not None
            ball, contexts = self._ball() if guided or self._choose_context else (None, [])
            batch = self._guided_batch(n, ball) if guided and ball else self._blind_batch(n, ball)
        return [self._decisions.decode(x[None])[0] | ({} if c is None else contexts[c]) for x, c in batch.picks]

    def recommend(self) -> Recommendation:
        """Return the decision with the best worst case under the model, which need not have been tried."""
        if not self._rows:
            raise ValueError("There is nothing to recommend from yet; tell at least one experiment first.")
        with seeded(derive_seed(self._seed, len(self._rows)), self._device):
            surrogate, (ball, contexts) = self._surrogate(), self._ball()
            criterion = self._method.criterion(surrogate.model, self._method.ambiguity(ball, len(self._rows)))
            x = self._search(criterion, surrogate)[0]
            return assess(surrogate, ball, x, self._decisions.decode(x[None])[0], contexts)

    def _blind_batch(self, n: int, ball: PhiBall | None) -> Batch:
        """Continue one Sobol sequence through the initial design; after it, draw at random."""
        space, told = self._decisions, len(self._rows)
        if told < self._n_initial:
            candidates = space.sample(told + 16 * n + 256, self._seed)[told:]
            tried = (candidates[:, None, :] == space.encode(self._rows)).all(-1).any(-1)
            candidates = candidates[tried.int().argsort(stable=True)]
        else:
            candidates = space.from_unit(torch.rand(16 * n + 256, len(space.parameters), dtype=torch.float64))
        batch = Batch()
        for _ in range(n):
            batch.add_first_new(candidates, partial(_context_scores, by_chance, None, ball) if ball else None)
        return batch

    def _guided_batch(self, n: int, ball: PhiBall) -> Batch:
        """Choose experiments one by one, each as if the earlier ones had given their expected outcomes."""
        method, surrogate, batch = self._method, self._surrogate(), Batch()
        assert method.acquisition is not None
        ambiguity = method.ambiguity(ball, len(self._rows))
        while True:
            context_scores = partial(_context_scores, method.context, surrogate.model, ball)
            candidates = self._search(method.acquisition(surrogate.model, ambiguity), surrogate)
            batch.add_first_new(candidates, context_scores if self._choose_context else None)
            if len(batch.picks) == n:
                return batch
            x, context = batch.picks[-1]
            context = int(context_scores(x).argmax()) if context is None else context
            surrogate = self._fitter.believing(surrogate, torch.cat([x, ball.contexts[context]])[None])

    def _search(self, acquisition: AcquisitionFunction, surrogate: Surrogate) -> Tensor:
        known = surrogate.inputs[:, : self._decisions.width]
        return ranked_candidates(
            acquisition, self._decisions, known, self._method.raw_samples, self._method.num_restarts
        )

    def _surrogate(self) -> Surrogate:
        inputs = torch.cat([self._decisions.encode(self._rows), self._contexts.encode(self._rows)], -1)
        outcomes = inputs.new_tensor([row[self._outcome] for row in self._rows])
        return self._fitter.surrogate(inputs.to(self._device), outcomes.to(self._device))

    def _ball(self) -> tuple[PhiBall, list[Row]]:
        """Return the ball for the rows told so far, and its contexts in plain form."""
        reference = self._reference
        if not isinstance(reference, WeightedContexts):
            reference = observed_contexts(reference, self._rows, self._contexts, self._n_contexts, self._seed)
        rows, step = reference.rows, max(len(self._rows), 1)
        radius = self._radius(self._divergence, step=step, samples=reference.samples, contexts=len(rows))
        ball = PhiBall(self._contexts.encode(rows).to(self._device), self._divergence, radius, reference.weights)
        return ball, [dict(row) for row in rows]

    def _check_outcome(self, row: Mapping[str, Any]) -> Row:
        if self._outcome not in row:
            raise ValueError(f"{self._outcome!r} is missing")
        try:
            return {self._outcome: as_number(row[self._outcome])}
        except ValueError as error:
            raise ValueError(f"{self._outcome!r}: {error}") from None


def _context_scores(part: Callable[[Any, PhiBall, Tensor], Tensor], model: Any, ball: PhiBall, x: Tensor) -> Tensor:
    """Return a method's scores of the contexts, without those that cannot affect the worst case."""
    with torch.no_grad():
        scores = part(model, ball, x)
    return (
        scores
        if ball.divergence.reaches_zero_weights and ball.radius > 0
        else scores.where(ball.weights > 0, -torch.inf)
    )
