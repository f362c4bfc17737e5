"""The default rules: a bound when every outcome counts, and the knowledge gradient when only the answer does.

Both take several goals along one ray, which differs from each experiment to the next.
"""

from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.batches import best, best_first, repeats, take, total
from phidro.criteria import (
    WIDE_BETA,
    PairwiseKnowledgeGradient,
    contenders,
    gaps,
    information,
    overtaking,
    standard_deviation,
)
from phidro.gp import GP
from phidro.gradients import value_and_gradient
from phidro.policy.bound import BLURS, CAUTION, ScalarisedBound, Tradeoff, tradeoffs
from phidro.policy.guided import GuidedPolicy
from phidro.policy.task import Task
from phidro.surrogate.models import Models

NARROW_BETA = 0.75
# A search crowds its best region, so the mean of its rows flatters every empty corner. When outcomes count, the rule
# expects such places to be this many standard deviations worse.
PESSIMISM = 1.5
# One experiment rarely changes the best decision, so its knowledge gradient is near zero. We multiply its predictive
# spread by this.
SPREAD = 3.0
OWN_VALUE = 1.0  # the worth of learning the answer's own value, which also shows where the model is wrong about it
GAP_VALUE = 0.5  # the worth of running in a gap, in standard deviations of the outcome, over the gap's square
_RAYS = 31  # that are taken in turn


def default_policy(task: Task, models: Models, outcomes_count: bool) -> GuidedPolicy:
    """Return the rule for one kind of user."""
    if not outcomes_count:
        return KnowledgeGradient(task, models)
    if task.search.domain.has_numbers:  # levels have no corners
        raised = {each.model for each in task.objectives[: task.n_goals] if each.target is None}
        posteriors = [its.expecting(-PESSIMISM) if at in raised else its for at, its in enumerate(models.posteriors)]
        models = replace(models, posteriors=posteriors)
    return UpperConfidenceBound(task, models)


class _Options(NamedTuple):
    """The contexts in which experiments are scored: all or, of very many, some at random."""

    positions: Tensor  # (S, j)
    contexts: Tensor  # (S, j, d_c)
    reachable: Tensor  # (S, 1, j)
    weights: Tensor  # (S, 1, j), in the reference


class _Rule(GuidedPolicy):
    @cached_property
    def gps(self) -> list[GP]:
        return self.models.bind(self.task.cells)

    def _bound(self, beta: float | None, caution: float) -> ScalarisedBound:
        return ScalarisedBound(self.task, self.gps, self._ray, beta, caution, BLURS[1:2])

    @cached_property
    def _ray(self) -> Tradeoff | None:
        turn = self.models.points.shape[1] % _RAYS
        return tradeoffs(self.task, self.gps, self.models.decisions, turn + 1)[-1] if self.task.n_goals > 1 else None

    def _settings_around(self, x: Tensor) -> Tensor:
        """With input noise a decision's worth rests on the settings around it, so these are experiments too."""
        assert self.task.probes is not None
        return self.task.search.domain.nearest(x + self.task.probes, x)

    def _worth(self, x: Tensor) -> Tensor:
        """Return what an experiment at each decision would teach in each of the options, ``(S, k, j)``."""
        raise NotImplementedError

    @torch.no_grad()
    def _context_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        worth = self._worth(x) * self._options.reachable
        every = worth.new_zeros(*worth.shape[:2], self.task.ball.weights.shape[1])
        scores = _logarithm(every.scatter_(2, self._options.positions[:, None].expand_as(worth), worth))
        return scores, scores

    @cached_property
    def _options(self) -> _Options:
        ball, most = self.task.ball, max(self.gps[0].n_experiments // 32, 32)
        count, n = ball.weights.shape
        if n <= most:
            positions = torch.arange(n, device=ball.device).expand(count, -1)
            return _Options(positions, ball.contexts, ball.reachable[:, None], ball.weights[:, None])
        positions = (self.task.search.streams.uniform(n) - ball.reachable.double()).argsort()[:, :most]
        reachable, weights = (take(each, positions)[:, None] for each in (ball.reachable, ball.weights))
        return _Options(positions, take(ball.contexts, positions), reachable, weights)


class UpperConfidenceBound(_Rule):
    """Takes the x with the highest bound on its average, among those that look set to meet the limits.

        x = argmax  q . mu(x) + sqrt(beta) s(x)

    If contexts are chosen, it takes the one that says most about that decision's values.
    """

    def _ranked(self, planned: Tensor) -> Tensor:
        # Real values can edge up to a limit from its safe side. A level or a step can only be tried.
        caution = -CAUTION if self.task.search.domain.space.discrete_columns else NARROW_BETA**0.5
        ranked = self._ranked_by(self._bound(NARROW_BETA, caution), planned)
        return ranked if self.task.probes is None else torch.cat([self._most_telling(ranked[:, :1]), ranked], 1)

    @torch.no_grad()
    def _most_telling(self, x: Tensor) -> Tensor:
        """Return the settings around a decision, by how much they would say about it."""
        settings, task, gains = self._settings_around(x), self.task, []
        for scaled, ball, in_doubt in zip(task.objectives, task.balls, self._in_doubt(x), strict=True):
            shifts = scaled.linearised(self.gps[scaled.model], ball, x).shifts(settings, self._options.contexts)
            gains.append(in_doubt * shifts[:, 0].square())
        expected = (total(gains) * self._options.weights).sum(-1)
        return take(settings, best_first(_logarithm(expected * self.models.is_safe(settings))))

    def _worth(self, x: Tensor) -> Tensor:
        return total(
            in_doubt * information(scaled.linearised(self.gps[scaled.model], ball, x), self._options.contexts)
            for scaled, ball, in_doubt in zip(self.task.objectives, self.task.balls, self._in_doubt(x), strict=True)
        )

    def _in_doubt(self, x: Tensor) -> list[Tensor | float]:
        """Return whether each objective needs to be better known. A limit that is surely met does not."""
        doubts: list[Tensor | float] = [1.0] * self.task.n_goals
        for limit, ball in self.task.limits:
            value, margin = limit.estimate(self.gps[limit.model], ball, x, WIDE_BETA)
            doubts.append((value - margin <= limit.floor[:, None])[..., None])
        return doubts


class _Standings(NamedTuple):
    """Those of M contenders."""

    objectives: list[PairwiseKnowledgeGradient]
    leader: Tensor  # (S, 1), the position of the best that is sure enough to meet the limits
    leads: Tensor  # (S, M, 1), over it
    slopes: Tensor  # (S, M, goals), of the leads in each goal
    limits: list[tuple[Tensor, Tensor]]  # by how much each is met, and its variance, (S, M, 1)


class KnowledgeGradient(_Rule):
    """Takes the experiment that is expected to improve the final answer most.

        gain(x, c) = sum over rivals of P E max(d + SPREAD s Z, 0)  +  OWN_VALUE |s_0|  +  GAP_VALUE gap(x)²

    A rival leads the present answer by d. The experiment moves that lead by s Z, and the answer's own value by s_0 Z.
    P is the chance that the rival is then sure enough to meet the limits. If the world sets the contexts, the gain is
    averaged over the reference.
    """

    @torch.no_grad()
    def _ranked(self, planned: Tensor) -> Tensor:
        x, options = self._experiments(), self._options
        gains = self._worth(x) * options.reachable
        if self.models.failures is not None:
            gains *= 1 - self.models.failures.by_context(x).gather(2, options.positions[:, None].expand_as(gains))
        gains = gains.amax(-1) if self.task.chooses_contexts else (gains * options.weights).sum(-1)
        return torch.cat([take(x, best_first(_logarithm(gains))), self._candidates], 1)

    def _experiments(self) -> Tensor:
        """Return the decisions that are worth scoring: the contenders, and the middle of the widest gap."""
        x = self._contenders[:, : self.gps[0].n_experiments // self._options.positions.shape[1]]
        others = [take(self._spread, best(self._gaps(self._spread) * self.models.is_safe(self._spread)))]
        if self.task.probes is not None:
            others.append(self._settings_around(take(self._contenders, self._standings.leader)))
        return self._safe(torch.cat([x, *others], 1))

    def _worth(self, x: Tensor) -> Tensor:
        standings, n_goals = self._standings, self.task.n_goals
        shifts = [each.shifts(x, self._options.contexts).flatten(2) for each in standings.objectives]  # (S, M, k j)
        of_goals = [its.mul_(slopes) for its, slopes in zip(shifts, standings.slopes.split(1, -1), strict=False)]
        own = [take(each, standings.leader) for each in of_goals]
        spreads = _length(list(map(torch.sub, of_goals, own))).mul_(SPREAD)
        gains = overtaking(standings.leads, spreads).add_(standings.leads.clamp(min=0))
        for (margin, variance), its in zip(standings.limits, shifts[n_goals:], strict=True):
            doubt_left = (variance - its.square()).clamp_(min=0).sqrt_()
            gains *= torch.special.ndtr(((margin - CAUTION * doubt_left) / (SPREAD * its.abs() + 1e-150)).clamp_(-25))
        gains = ((~repeats(self._contenders)[:, None]).to(gains) @ gains).add_(_length(own), alpha=OWN_VALUE)
        return gains.view(*x.shape[:2], -1).add_(self._gaps(x).square()[..., None], alpha=GAP_VALUE)

    @cached_property
    def _candidates(self) -> Tensor:
        return self._ranked_by(self._bound(WIDE_BETA, caution=-CAUTION), self.models.decisions[:, :0])

    @cached_property
    def _contenders(self) -> Tensor:
        value = self.models.cautious(self._bound(None, CAUTION), exploring=False)
        return self._safe(contenders(self.task.search, self._candidates, value))

    @cached_property
    def _standings(self) -> _Standings:
        task, x = self.task, self._contenders
        objectives = [
            scaled.linearised(self.gps[scaled.model], ball, x)
            for scaled, ball in zip(task.objectives, task.balls, strict=True)
        ]
        goals = torch.stack([each.values for each in objectives[: task.n_goals]], -1)
        values, slopes = value_and_gradient(self._ray or partial(torch.sum, dim=-1), goals)
        sure, limits = torch.ones_like(values, dtype=torch.bool), []
        for (limit, _), its in zip(task.limits, objectives[task.n_goals :], strict=True):
            margin, variance = its.values - limit.floor[:, None], its.gp.variance_of_average(x, its.weights)
            sure &= margin >= CAUTION * standard_deviation(variance)
            limits.append((margin[..., None], variance[..., None]))
        answers = values.where(sure, values.amin(-1, keepdim=True) - 1)  # having no answer is worse than any
        leader = best(answers)
        return _Standings(objectives, leader, (values - take(answers, leader))[..., None], slopes, limits)

    @cached_property
    def _spread(self) -> Tensor:
        return self.task.search.spread()

    def _gaps(self, x: Tensor) -> Tensor:
        return gaps(x, self.models.decisions, self._spread)

    def _safe(self, x: Tensor) -> Tensor:
        """Return the decisions with the first in place of any that is likely to fail."""
        return x if self.models.failures is None else x.where(self.models.is_safe(x)[..., None], x[:, :1])


def _length(shifts: list[Tensor]) -> Tensor:
    """Return the size of the sum of some shifts, each of which has a Z of its own."""
    return reduce(torch.hypot, shifts).abs()


def _logarithm(amounts: Tensor) -> Tensor:
    return amounts.clamp(min=1e-300).log()
