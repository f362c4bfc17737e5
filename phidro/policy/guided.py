"""The policies that follow a model: what they all do, and the one that takes a method's own parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from phidro import gp
from phidro.ambiguity import Balls
from phidro.batches import best, flagged_last, is_batchable, take
from phidro.kernels import ROUNDING, largest_differences, same
from phidro.policy.filling import Unfinished
from phidro.policy.space_filling import by_chance
from phidro.policy.task import Task
from phidro.space import Score
from phidro.space.search import STEPS
from phidro.surrogate.base import Cells, Posterior
from phidro.surrogate.models import Models


@dataclass(frozen=True)
class GuidedPolicy:
    """Takes x by a score and then c, as if the earlier experiments had turned out as expected."""

    task: Task
    models: Models

    @property
    def repeats(self) -> bool:
        return self.task.search.domain.is_finite  # beside a real value there is always another

    def after(self, unfinished: Unfinished) -> Self:
        """Return the policy that allows for pending and failed experiments."""
        policy, placed = self, torch.cat([unfinished.x, unfinished.contexts], -1)[:, : unfinished.placed]
        if unfinished.placed:
            policy = replace(self, models=self.models.condition(placed))
        for row in range(unfinished.placed, unfinished.x.shape[1]):
            policy = policy.condition(unfinished.x[:, row, None], None)
        return policy

    def rank(self, planned: Tensor) -> Tensor:
        ranked = self._ranked(planned)
        if self.repeats or not planned.shape[1]:
            return ranked
        return flagged_last(ranked, largest_differences(ranked, planned).amin(-1) <= 2 * ROUNDING)  # once rounded

    @torch.no_grad()
    def context_scores(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        scores, information = self._context_scores(x)
        if self.models.failures is not None:
            low, high = scores.aminmax(dim=-1, keepdim=True)
            scores = scores - (self.models.failures.by_context(x) > 0.5) * (high - low + 1)
        return scores, information

    def condition(self, x: Tensor, context: Tensor | None) -> Self:
        """An experiment whose context is not known is imagined in the one that the policy would choose for it."""
        ball = self.task.ball
        if context is None:
            context = best(self.context_scores(x)[0][:, 0].where(ball.reachable, -torch.inf))
        return replace(self, models=self.models.condition(torch.cat([x, take(ball.contexts, context)], -1)))

    def _ranked(self, planned: Tensor) -> Tensor:
        raise NotImplementedError

    def _ranked_by(self, score: Score, planned: Tensor) -> Tensor:
        if self.repeats and planned.shape[1]:
            tried = self.models.decisions[:, : self.models.posteriors[0].observations.points.shape[1]]
            score = _with_repeats_costing(score, planned, tried[:, -256:])
        return self.task.search.rank(self.models.cautious(score, exploring=True), self.models.decisions)

    def _context_scores(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError


@dataclass(frozen=True)
class AcquisitionPolicy(GuidedPolicy):
    """Takes x by a method's acquisition function, and c by its score of the contexts or, with none, by chance."""

    acquisition: Callable
    context: Callable | None

    @classmethod
    def of(cls, task: Task, models: Models, outcomes_count: bool, **parts: Any) -> Self:
        return cls(task, replace(models, posteriors=[each.gaussian for each in models.posteriors]), **parts)

    def _ranked(self, planned: Tensor) -> Tensor:
        rank = partial(self._ranked_by, planned=planned)
        return ranked_by_part("acquisition function", self.acquisition, self.task, self.models, rank)

    def _context_scores(self, x: Tensor) -> tuple[Tensor, None]:
        ball = self.task.ball
        if self.context is None:
            return by_chance(ball, self.task.search.streams)[:, None].expand(-1, x.shape[1], -1), None
        # Without a figure for the information, only the last decision is ever taken.
        last = x[:, -1] if is_batchable(self.context) else x[0, -1]
        with _in_own_units():
            scores = self.context(*_arguments(self.context, self.models.posteriors[0], ball), last)
        if scores.isnan().any():
            raise ValueError(f"The method's score of the contexts, {_name(self.context)}, returned NaN.")
        return scores.double().view(len(x), 1, -1).expand(-1, x.shape[1], -1), None


@contextmanager
def _in_own_units() -> Iterator[None]:
    """The loop encodes the contexts and the rows alike, so its parts need not check that their units agree."""
    from botorch import settings

    with settings.validate_input_scaling(False):
        yield


@_in_own_units()
def ranked_by_part(role: str, make: Callable, task: Task, models: Models, rank: Callable[[Score], Tensor]) -> Tensor:
    """Return decisions as they ``rank`` by a method's acquisition function or criterion, for the model as it is now.

    A search passes over scores that are not numbers, and would end on an ordinary decision. So they are an error.
    """
    from phidro.acquisition.analytic import as_score

    function = make(*_arguments(make, models.posteriors[0], task.balls[0]))
    score = function.pinned(models.decisions) if hasattr(function, "pinned") else as_score(function)
    score.steps = max(score.steps, 0 if is_batchable(make) else STEPS)  # its peaks may be of any width
    unchecked, highest = score.function, []

    def recorded(x: Tensor) -> Tensor:
        highest.append((scores := unchecked(x)).detach().amax(-1))
        return scores

    score.function = recorded
    ranked = rank(score)
    if not torch.stack(highest).amax(0).isfinite().all():
        raise ValueError(
            f"The method's {role}, {_name(make)}, returned NaN or infinity. Only -inf is allowed, to rule out some "
            "decisions; a logarithm or a root of a negative number is the usual cause."
        )
    return ranked


def _name(part: Callable) -> str:
    return getattr(getattr(part, "func", part), "__name__", type(part).__name__)


def _arguments(part: Callable, posterior: Posterior, ball: Balls) -> tuple[Any, Any]:
    """Return the model and the set that a part takes: those of all the studies, or of the only one."""
    if is_batchable(part):
        return gp.BatchModel(lambda contexts: posterior.bind(Cells(contexts))), ball
    return posterior.model(), ball.first


def _with_repeats_costing(score: Score, planned: Tensor, tried: Tensor) -> Score:
    """Each planned run of a decision costs it 0.5% of the range of the scores.

    Runs that turn out as expected never unseat a leader. Its close rivals would get no part of a plate without this.
    """
    low, high = score.at(tried).aminmax(dim=-1, keepdim=True)
    return score.through(lambda x: score(x) - 0.005 * (high - low) * same(x, planned).sum(-1))
