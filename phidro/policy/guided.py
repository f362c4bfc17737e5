"""The policies that follow a model: a method's own parts, the bound, and the bound and a look-ahead in turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from phidro import gp
from phidro.ambiguity import Balls
from phidro.batches import best, best_first, choose, flagged_last, is_batchable, take, total
from phidro.criteria import BETA, PairwiseKnowledgeGradient, contenders, context_scores
from phidro.kernels import largest_differences, same
from phidro.policy.bound import ScalarisedBound, tradeoffs
from phidro.policy.filling import APART, ROUNDING, Unfinished
from phidro.policy.space_filling import by_chance
from phidro.policy.task import Task
from phidro.space import Score
from phidro.space.search import STEPS
from phidro.surrogate.base import Cells, Posterior
from phidro.surrogate.models import Models

# One experiment rarely changes the best decision, so its knowledge gradient is near zero. We multiply its predictive
# spread by this.
_SPREAD = 3
_SETTLED = 6  # the fewest like decisions in a row after which the bound may be widened
_MOVED = 0.2  # the share of the mass that the adversary must move for that
_DOUBTING = 9.0  # its beta then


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


class UpperConfidenceBound(GuidedPolicy):
    """Takes x by the bound on its average, among those that could meet the limits, and c by what it would teach.

    Several goals are weighed differently for each experiment.
    """

    @cached_property
    def gps(self) -> list[gp.GP]:
        return self.models.bind(self.task.cells)

    def _ranked(self, planned: Tensor) -> Tensor:
        return self._probed(self._ranked_by(self._bound(self._beta()), planned))

    def _bound(self, beta: float | Tensor | None) -> ScalarisedBound:
        task, turn = self.task, self.models.points.shape[1] % 31
        tradeoff = tradeoffs(task, self.gps, self.models.decisions, turn + 1)[-1] if task.n_goals > 1 else None
        return ScalarisedBound(task, self.gps, tradeoff, beta, caution=-(BETA**0.5))

    @torch.no_grad()
    def _beta(self) -> float | Tensor:
        """Widen the bound where the search has settled on a decision whose worst case is far from the reference.

        The model lends the harm that contexts do there to other decisions, which a narrow bound may then never try.
        The wait grows with the study, so that doubt costs little.
        """
        (goal, *others), ball = self.task.objectives, self.task.balls[0]
        wait = max(_SETTLED, self.models.points.shape[1] // 5)
        latest = self.models.decisions[:, -wait:]
        if others or latest.shape[1] < wait or not (settled := latest.std(1).amax(-1) < APART / 2).any():
            return BETA
        worst = ball.worst_case(goal.by_context(self.gps[0].typical(latest[:, -1:]))).weights[:, 0]
        doubting = settled & ((worst - ball.weights).abs().sum(-1) / 2 > _MOVED)
        return torch.full_like(worst[:, :1], BETA).masked_fill_(doubting[:, None], _DOUBTING)

    @torch.no_grad()
    def _probed(self, ranked: Tensor) -> Tensor:
        """With input noise a decision's worth rests on the settings around it, so the most telling one is run."""
        if self.task.probes is None:
            return ranked
        x, (positions, contexts, allowed) = ranked[:, :1], self._options
        settings, gains = self.task.search.domain.nearest(x + self.task.probes, x), []
        for its_gp, ball, maximize, open_ in self._doubts(x):
            shifts = PairwiseKnowledgeGradient.of(its_gp, ball, x, maximize).shifts(settings, contexts)[:, 0]
            gains.append(open_ * shifts.square())
        weights = take(self.task.ball.weights, positions)[:, None] * allowed
        order = best_first(_logarithm((total(gains) * weights).sum(-1) * self.models.is_safe(settings)))
        return torch.cat([take(settings, order), ranked], 1)

    def _doubts(self, x: Tensor) -> list[tuple[gp.GP, Balls, bool, Tensor | float]]:
        """Return each GP and direction that matters, and where. A target has both, and a sure limit is no doubt."""
        doubts = []
        for scaled, ball in zip(self.task.objectives, self.task.balls, strict=True):
            its_gp, open_ = self.gps[scaled.model], 1.0
            if scaled.objective.is_limit:
                value, margin = scaled.estimate(its_gp, ball, x, _DOUBTING)
                open_ = (value - margin <= scaled.floor[:, None])[..., None]  # type: ignore[assignment]
            directions = [scaled.sign > 0] if scaled.target is None else [True, False]
            doubts += [(its_gp, ball, maximize, open_) for maximize in directions]
        return doubts  # type: ignore[return-value]

    def _context_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, information, _ = self._about(x)
        return self._of_options(scores), self._of_options(information)

    @torch.no_grad()
    def _about(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return ``context_scores`` of the options, summed over the doubts."""
        _, contexts, allowed = self._options
        parts = [
            context_scores(its, ball, x, contexts, up, allowed * open_) for its, ball, up, open_ in self._doubts(x)
        ]
        return tuple(map(total, zip(*parts, strict=True)))

    @cached_property
    def _options(self) -> tuple[Tensor, Tensor, Tensor]:
        """The contexts that are scored: all or, of very many, some at random.

        They are given as positions, ``(S, j)``, as points, and by whether they are in reach, ``(S, 1, j)``.
        """
        ball, most = self.task.ball, max(self.gps[0].n_experiments // 32, 32)
        count, n = ball.weights.shape
        if n <= most:
            return torch.arange(n, device=ball.device).expand(count, -1), ball.contexts, ball.reachable[:, None]
        positions = (self.task.search.streams.uniform(n) - ball.reachable.double()).argsort()[:, :most]
        return positions, take(ball.contexts, positions), take(ball.reachable, positions)[:, None]

    def _of_options(self, amounts: Tensor) -> Tensor:
        """Return the logarithms of ``(S, k, j)`` for all the contexts. Those that are no option have none of it."""
        positions = self._options[0][:, None].expand_as(amounts)
        every = amounts.new_zeros(*amounts.shape[:2], self.task.ball.weights.shape[1])
        return _logarithm(every.scatter_(2, positions, amounts))


class LookAhead(UpperConfidenceBound):
    """For one goal where contexts are chosen: every other experiment is the (x, c) that best tells the leaders apart.

    The bound's turns find new contenders, which a look-ahead among the known ones would miss. A turn on which the
    bound offers only the leader again would say little about where its peak lies, so that goes to the look-ahead too,
    unless a context has been overlooked.
    """

    def rank(self, planned: Tensor) -> Tensor:
        by_bound = self._probed(self._candidates)
        if self._looks_ahead is None:
            return by_bound
        decisions = self._pairs.decisions[:, : self.gps[0].n_experiments // self._options[0].shape[1]]
        gains = self._gains(decisions) * self._options[2]
        if self.models.failures is not None:
            positions = self._options[0][:, None].expand_as(gains)
            gains = gains * (1 - self.models.failures.by_context(decisions).gather(2, positions))
        ahead = torch.cat([take(decisions, best_first(_logarithm(gains.amax(-1)))), self._candidates], 1)
        padding = by_bound[:, -1:].expand(-1, max(ahead.shape[1] - by_bound.shape[1], 0), -1)
        return choose(self._looks_ahead, ahead, torch.cat([by_bound, padding], 1)[:, : ahead.shape[1]])

    def _context_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._looks_ahead is None:
            return super()._context_scores(x)
        gains = self._of_options(self._gains(x))
        if self._looks_ahead.all():
            return gains, gains
        scores, information = super()._context_scores(x)
        return choose(self._looks_ahead, gains, scores), choose(self._looks_ahead, gains, information)

    @cached_property
    def _looks_ahead(self) -> Tensor | None:
        """Whether each study does on this turn, or ``None`` if none does."""
        its_turn = self.models.points.shape[1] % 2 == 0
        if not its_turn and self.task.search.domain.is_enumerated:
            return None
        offered, decisions = self._candidates[:, :1], self._pairs.decisions
        flags = ~same(decisions[:, :1], decisions).all(-1)[:, 0]  # whether there is a rival
        if not its_turn:
            flags &= ((offered - decisions[:, :1]).abs().amax((1, 2)) < APART) & ~self._about(offered)[2].flatten()
        return flags if flags.any() else None

    @cached_property
    def _candidates(self) -> Tensor:
        return self._ranked_by(self._bound(BETA), self.models.decisions[:, :0])

    @cached_property
    def _pairs(self) -> PairwiseKnowledgeGradient:
        value = self.models.cautious(self._bound(None), exploring=False)
        decisions = contenders(self.task.search, self._candidates, value)
        if self.models.failures is None:
            return PairwiseKnowledgeGradient.of(self.gps[0], self.task.balls[0], decisions)
        safe = decisions.where(self.models.is_safe(decisions)[..., None], decisions[:, :1])  # the bound finds the edge
        return replace(PairwiseKnowledgeGradient.of(self.gps[0], self.task.balls[0], safe), values=value.at(safe))

    @torch.no_grad()
    def _gains(self, decisions: Tensor) -> Tensor:
        shifts = self._pairs.shifts(decisions, self._options[1]).mul_(_SPREAD)
        return self._pairs.gains(shifts.flatten(2)).unflatten(1, shifts.shape[2:])


def default_policy(task: Task, models: Models, outcomes_count: bool) -> GuidedPolicy:
    """Return the bound, which takes turns with the look-ahead for one plain goal whose contexts are chosen."""
    plain = len(task.objectives) == 1 and task.objectives[0].target is None
    return (LookAhead if not outcomes_count and plain else UpperConfidenceBound)(task, models)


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


def _logarithm(amounts: Tensor) -> Tensor:
    return amounts.clamp(min=1e-300).log()


def _with_repeats_costing(score: Score, planned: Tensor, tried: Tensor) -> Score:
    """Each planned run of a decision costs it 0.5% of the range of the scores.

    Runs that turn out as expected never unseat a leader. Its close rivals would get no part of a plate without this.
    """
    low, high = score.at(tried).aminmax(dim=-1, keepdim=True)
    return score.through(lambda x: score(x) - 0.005 * (high - low) * same(x, planned).sum(-1))
