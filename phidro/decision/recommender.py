"""The search for the decisions to recommend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import scipy
import torch
from torch import Tensor

from phidro.batches import best_first, distinct, flagged_last, repeats, take
from phidro.criteria import WIDE_BETA, contenders
from phidro.decision.samples import SAMPLES, Quantities, RobustSamples, coupled, median, quantile
from phidro.kernels import same
from phidro.policy.bound import CAUTION, DOUBT, ScalarisedBound, Tradeoff, tradeoffs, undominated
from phidro.policy.filling import APART
from phidro.policy.guided import ranked_by_part
from phidro.policy.task import Task
from phidro.progress import counted, stage
from phidro.space import Score
from phidro.surrogate.base import Ensemble
from phidro.surrogate.models import Models

RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak
_LEADERS, _RIVALS = 6, 3
_WORK = 2**33  # multiplications for each member, which take a few seconds in all; the search stops short of more
# The race for the best value: how many decisions run in each heat, and with how many samples.
_SCREENED, _SHORTLIST, _FINALISTS = (48, 32), (4, 128), (2, SAMPLES)
_POLISH_STEPS, _POLISH_COST = 3, 128  # of the winner's ascent, and the number of values that must be affordable for it
_FRONT = 24  # the ways to weigh the goals that are searched, and the most decisions on a frontier
_CONTENDERS, _LISTED_CONTENDERS = 48, 128
_STARTS = 24  # of the search for other peaks
_WIDEST = 1e6  # a radius that stands for any


@dataclass(frozen=True)
class Recommender:
    """Searches with the most probable GPs, and judges by the ensembles. Decisions are ``(S, k, d_x)``.

    ``criterion`` is that of a ``Method``, and ``alike`` is as for ``Posterior.ensemble``. ``frontier``, ``satisficing``
    and ``leaders`` return as many decisions as they find, and so take one study only.
    """

    task: Task
    models: Models
    criterion: Callable | None = None
    alike: Sequence[list[int]] = ()

    @cached_property
    def ensembles(self) -> list[Ensemble]:
        return [posterior.ensemble(self.task.cells, self.alike) for posterior in self.models.posteriors]

    @cached_property
    def samples(self) -> RobustSamples:
        return RobustSamples(self.task, self.ensembles)

    def at(self, radius: float) -> Self:
        """Return the recommender whose goals have another radius."""
        return replace(self, task=replace(self.task, goal_radius=radius))

    def screen(self, tradeoff: Tradeoff | None = None) -> ScalarisedBound:
        """Return the worst case of the guides' predictions, which leaves out what uncertainty costs a goal."""
        guides = [ensemble.guide for ensemble in self.ensembles]
        return ScalarisedBound(self.task, guides, tradeoff, caution=CAUTION)

    def ranked(self, screen: Score | None = None) -> Tensor:
        """Return allowed decisions, best first, by the method's own criterion or else by a screen."""
        if self.criterion is None:
            return self._rank(screen or self.screen())
        models = replace(self.models, posteriors=[self.models.posteriors[0].gaussian])
        return ranked_by_part("criterion", self.criterion, self.task, models, self._rank)

    def best(self, tradeoff: Tradeoff | None = None) -> Tensor:
        """Return the decision to recommend. Ever fewer decisions are compared, on ever more samples."""
        if self.criterion is not None:
            return self.ranked()[:, :1]
        search, ranked = self.task.search, self._rank(screen := self.screen(tradeoff))
        if (affordable := _WORK // self.samples.cost) < _SHORTLIST[0]:
            return ranked[:, :1]
        if self.task.has_limits and not search.domain.is_enumerated:
            for _ in range(2):
                ranked = self._rank(screen := self._corrected(screen, ranked[:, :1]))
        # The rays share the work, and leave most of it for their winners, which are all sampled in full.
        if tradeoff is not None and (affordable := affordable // (4 * len(ranked))) < _SHORTLIST[0]:
            return ranked[:, :1]

        def value(n: int, rough: bool = False) -> Score:
            return self.models.cautious(self.samples.score(tradeoff, n, rough), exploring=False, like=screen)

        def heat(runners: Tensor, size: tuple[int, int], rough: bool = False) -> Tensor:
            runners = runners[:, : min(size[0], affordable)]
            scores = value(size[1], rough).at(runners).masked_fill(repeats(runners), -torch.inf)
            return take(runners, best_first(scores))

        if continuous := not search.domain.is_finite:
            # Uncertainty costs least where experiments were run, so those decisions compete with the screen's peaks.
            tried = flagged_last(ranked, ~same(ranked, self.models.decisions).any(-1))
            ranked = distinct(distinct(ranked[:, :1], ranked, 3 * APART, 4), tried, APART, 8)
        if ranked.shape[1] > _SHORTLIST[0]:
            ranked = heat(ranked, _SCREENED, rough=True)
        ranked = heat(ranked, _SHORTLIST)
        if tradeoff is not None:
            return ranked[:, :1]
        if continuous and affordable >= _POLISH_COST:
            polished = search.ascend(value(_SHORTLIST[1]), ranked[:, :1], _POLISH_STEPS, first_step=0.01)
            ranked = torch.cat([polished, ranked[:, 1:]], 1)
        return heat(ranked, _FINALISTS)[:, :1]

    def contenders(self, x: Tensor) -> Tensor:
        """Return a decision, and then those that could well be better. A study with too few has its first again."""
        stage("Finding the rivals")
        search, screen = self.task.search, self.screen()
        most = _LISTED_CONTENDERS if search.domain.is_enumerated else _CONTENDERS
        most = max(min(most, _WORK // self.samples.cost), 2)
        try:
            others = self._rank(replace(screen, beta=WIDE_BETA, caution=-2.0))
        except ValueError:  # a user's model whose posterior is not Gaussian has no such bound
            others = self._rank(screen)
        if not search.domain.is_enumerated:
            value = self.models.cautious(screen, exploring=False)
            peaks, heights = search.improve(
                value, distinct(x, others, RIVALS_APART, min(2 * most, _STARTS)), climb=False
            )
            peaks = distinct(x, take(peaks, best_first(heights)), RIVALS_APART, _RIVALS)
            others = peaks if most <= _RIVALS else torch.cat([peaks, contenders(search, others, value)], 1)
        others = flagged_last(others.where((safe := self.models.is_safe(others))[..., None], x), ~safe)
        return distinct(x, others, 0, most)

    @torch.no_grad()
    def frontier(self) -> Tensor:
        """Return decisions that no other beats on every goal, by falling value of the first one.

        Several ways to weigh the goals are searched side by side, along the axis that otherwise holds studies.
        """
        stage("Weighing the goals")
        task, domain, guides = self.task, self.task.search.domain, self.screen().gps
        count = max(_FRONT, task.n_goals)
        rays = Tradeoff.together(tradeoffs(task, guides, self.models.decisions, count))
        search = replace(task.search, streams=task.search.streams.split(count))
        found = replace(self, task=replace(task, search=search)).best(rays).transpose(0, 1)
        found = distinct(found[:, :1], found, 0 if domain.is_finite else APART / 5, count)
        if domain.is_enumerated:  # the rays can pass between two of them
            screen, blocks = self.screen(rays), domain.blocks(found.device)
            scores = torch.cat([screen.at(b[None]).where(self.models.is_safe(b[None]), -torch.inf) for b in blocks], 1)
            nearest = (scores - scores.amax(-1, keepdim=True)).amax(0, keepdim=True)
            order = best_first(nearest)[:, : min(8 * _LISTED_CONTENDERS, int(nearest.isfinite().sum()))]
            every = domain.at(order)
            found = distinct(_unique(found), every, 0, min(_WORK // self.samples.cost, 4 * _LISTED_CONTENDERS))
        found = _unique(found)
        values = self.samples.values(found) if task.has_limits else self.samples.medians(found)[:, :, None]
        goals, margins = task.split(values)
        chances = (margins >= 0).all(-1).double().mean(-1)
        if chances.max() < 0.5:  # the likeliest to meet the limits or, if none has a chance, the nearest
            return take(found, (chances + 1e-6 * margins.amin(-1).mean(-1)).argmax(-1, keepdim=True))
        kept = undominated(medians := median(goals.mT), chances >= chances.max().clamp(max=1 - 2 * DOUBT))
        return _thinned(found[kept][medians[kept][:, 0].argsort(descending=True)][None], _FRONT)

    def satisficing(self, least: float, widest: float) -> tuple[Tensor, float | None]:
        """Return the decision that keeps a value to the largest radius, and that radius: ``None`` if none has it.

        The best decision at the radius that one decision reaches can only reach further.
        """
        x = self.at(0).best()
        radius = self._reach(x, least, widest)
        for _ in counted(range(8), "Widening the radius, round") if radius is not None else ():
            assert radius is not None
            further = self._reach(other := self.at(radius).best(), least, widest)
            if further is None or further < radius:
                break
            x, radius, settled = other, further, further <= 1.001 * radius
            if settled:
                break
        return x, radius

    def leaders(self, radii: Sequence[float]) -> Tensor:
        """Return the recommended decision, those that win at other radii and, if these are few, some runners-up."""
        if self.task.n_goals > 1:
            return _thinned(self.frontier(), _LEADERS)
        kept, winners = self.best(), [self.at(radius).ranked()[:, :1] for radius in radii]
        kept = _unique(distinct(kept, torch.cat([kept, *winners], 1), APART, _LEADERS))
        return _unique(distinct(kept, self.ranked(), RIVALS_APART, _RIVALS))

    def worst_cases(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return the first goal's value at each radius, ``(S, k, R)``."""
        return self._of_first_goal(max(radii)).medians(decisions, self._at_radii(radii))

    @torch.no_grad()
    def curves(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return joint samples of the same, ``(S, k, R, n)``."""
        samples = self._of_first_goal(max(radii))
        drawn = samples.values(decisions, quantities=self._at_radii(radii)).split(1, -1)
        ranks = [
            RobustSamples(replace(samples.task, goal_radius=radius), samples.ensembles).ranks(decisions, 0)
            for radius in radii
        ]
        return torch.cat(list(map(coupled, drawn, ranks)), -1).mT

    def _of_first_goal(self, radius: float) -> RobustSamples:
        task = replace(self.task, objectives=self.task.objectives[:1], goal_radius=radius)
        return RobustSamples(task, [self.models.posteriors[0].ensemble(task.cells, self.alike)])

    def _at_radii(self, radii: Sequence[float]) -> Quantities:
        goal, balls = self.task.objectives[0], list(map(self.task.adversary, radii))
        return lambda outcomes: torch.stack([goal.value(outcomes[0], ball) for ball in balls], -1)

    def _rank(self, score: Score) -> Tensor:
        tried = self.models.decisions.expand(len(self.task.search.streams.generators), -1, -1)
        return self.task.search.rank(self.models.cautious(score, exploring=False), tried)

    @torch.no_grad()
    def _corrected(self, screen: ScalarisedBound, x: Tensor) -> ScalarisedBound:
        """Return the screen with its limits moved, so that at x it is as sure of them as the ensemble is."""
        excess = (screen.values(x) - quantile(self.samples.values(x).mT, DOUBT))[:, 0].unbind(-1)
        objectives = [replace(scaled, slack=its) for scaled, its in zip(self.task.objectives, excess, strict=True)]
        return replace(screen, task=replace(self.task, objectives=objectives))

    @torch.no_grad()
    def _reach(self, x: Tensor, least: float, widest: float) -> float | None:
        goal, outcomes = self.task.objectives[0], self._of_first_goal(1).outcomes(x)[0]

        def excess(root: float) -> float:
            return quantile(goal.value(outcomes, self.task.adversary(root**4))).item() - least

        if excess(0) < 0:
            return None
        top = min(widest, _WIDEST) ** 0.25
        return widest if excess(top) >= 0 else math.nextafter(scipy.optimize.brentq(excess, 0, top, rtol=1e-6) ** 4, 0)


def _unique(decisions: Tensor) -> Tensor:
    return decisions[~repeats(decisions)][None]


def _thinned(decisions: Tensor, most: int) -> Tensor:
    """Return evenly spaced ones, with the first and the last."""
    count = decisions.shape[1]
    return decisions[:, torch.linspace(0, count - 1, min(count, most)).round().long().tolist()]
