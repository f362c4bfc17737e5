"""The search for the decisions to recommend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import scipy.optimize
import scipy.special
import torch
from torch import Tensor

from phidro.acquisition.lookahead import contenders
from phidro.gp import ContextGP, bind_members
from phidro.kernels import largest_differences
from phidro.progress import counted, stage
from phidro.space import Region, Score, distinct
from phidro.study.belief import Belief
from phidro.study.rules import APART
from phidro.study.tradeoffs import Combined, Tradeoff
from phidro.study.value import DOUBT, Value, coupled, quantile

RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak
_LEADERS, _RIVALS = 6, 3
_WORK = 2**33  # multiplications for each member, which take a few seconds in all; the search stops short of more
_ASCENT = 32  # the cost of an ascent, in values
_TRADEOFFS, _FRONT = 9, 24  # how many are searched for a frontier, and the most decisions on it
_CONTENDERS, _LISTED_CONTENDERS = 16, 128
_WIDEST = 1e6  # a radius that stands for any


class _Costly(Score):
    """A score that is dear to evaluate, and whose ascent starts near its peak."""

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        return super().ascend(starts, replace(region, units=region.units / 10, tolerance=1e-5, steps=_ASCENT // 3))


class Adviser:
    """Searches with the most probable GPs, judges by the ensembles, and takes intervals from their shaken members.

    A method's own model does all three. ``alike`` is as for ``bind_members``.
    """

    def __init__(self, belief: Belief, alike: Sequence[list[int]] = ()) -> None:
        self.belief, self.alike, self.balls = belief, alike, belief.balls()
        self.guide, self.judge, self.doubter = (
            partial(self._bound, role) for role in ("likeliest", "members", "shaken")
        )

    @cached_property
    def value(self) -> Value:
        return Value(self.belief, self.judge, self.balls)

    @cached_property
    def doubt(self) -> Value:
        return Value(self.belief, self.doubter, self.balls)

    @cached_property
    def guides(self) -> list[ContextGP]:
        return self.guide(self.balls[0].contexts)

    def at(self, radius: float) -> Self:
        """Return the adviser whose goals have another radius."""
        return type(self)(replace(self.belief, goal_radius=radius), self.alike)

    def screen(self, tradeoff: Tradeoff | None = None) -> Combined:
        """Return the worst case of the guides' predictions, which leaves out what uncertainty costs a goal."""
        return Combined(self.belief.aims, self.balls, self.guides, tradeoff, 0, -scipy.special.ndtri(DOUBT))

    def ranked(self, screen: Score | None = None) -> Tensor:
        """Return allowed decisions, best first, by the method's own criterion or else by a screen."""
        belief, criterion = self.belief, self.belief.method.criterion
        score = belief.score(criterion(belief.results.model, self.balls[0])) if criterion else screen or self.screen()
        return belief.rank(score, exploring=False)

    def best(self, tradeoff: Tradeoff | None = None) -> Tensor:
        """Return the decision to recommend, ``(d_x,)``."""
        belief, ranked = self.belief, self.ranked(screen := self.screen(tradeoff))
        if belief.method.criterion is not None or (affordable := _WORK // self.value.cost) < 2:
            return ranked[0]
        if belief.aims[-1].wish.is_limit and not belief.domain.is_enumerated:
            for _ in range(2):
                ranked = self.ranked(screen := self._corrected(screen, ranked[0]))
        value = belief.cautious(self.value.score(tradeoff), screen, exploring=False)
        if continuous := not belief.domain.is_finite:
            # Uncertainty costs least where experiments were run, so those decisions compete with the screen's peaks.
            tried = ranked[largest_differences(ranked, belief.results.decisions).amin(-1) == 0]
            peaks = distinct(ranked[:1], ranked, 3 * APART, min(4, affordable // 2))
            ranked = distinct(peaks, tried, APART, min(8, affordable))
        ranked, values = ranked[:affordable], ranked.new_empty(0)
        hopes = belief.cautious(screen, screen, exploring=False).at(ranked)
        for block in ranked.split(32):
            values = torch.cat([values, value.at(block)])
            if hopes[len(values) - 1] + (values - hopes[: len(values)]).max() + 0.1 < values.max():
                break  # none of the rest is likely to gain more over its screening than the luckiest so far
        best = ranked[values.argmax(), None]
        polish = continuous and affordable >= _ASCENT and tradeoff is None
        return belief.domain.improve(_Costly(value), best, climb=False)[0] if polish else best[0]

    def frontier(self) -> Tensor:
        """Return decisions that no other beats on every goal, by falling value of the first one."""
        belief, rays = (
            self.belief,
            self.belief.tradeoffs(self.guides, self.balls, _TRADEOFFS * (self.belief.n_goals - 1)),
        )
        found = torch.stack([self.best(ray) for ray in counted(rays, "Weighing the goals, in way")])
        found = distinct(found[:1], found, 0 if belief.domain.is_finite else APART / 5, len(found))
        most = min(_WORK // self.value.cost, 4 * _LISTED_CONTENDERS)
        if belief.domain.is_enumerated:  # the rays can pass between two of them
            every = belief.domain.every.to(found)
            every = every if belief.failures is None else torch.cat([found, every[belief.failures.is_safe(every)]])
            scores = torch.stack([self.screen(ray).at(every) for ray in rays])
            found = distinct(found, every[(scores.amax(-1, keepdim=True) - scores).amin(0).argsort()[:most]], 0, most)
        objectives, margins = belief.goals.split(self.value.samples(found))
        chances = (margins >= 0).all(-1).double().mean(-1)
        if chances.max() < 0.5:  # the likeliest to meet the limits or, if none has a chance, the nearest
            return found[(chances + 1e-6 * margins.amin(-1).mean(-1)).argmax(), None]
        kept = belief.goals.undominated(
            medians := quantile(objectives.mT), chances >= chances.max().clamp(max=1 - 2 * DOUBT)
        )
        kept = kept[medians[kept, 0].argsort(descending=True)]
        return found[kept[torch.linspace(0, len(kept) - 1, min(len(kept), _FRONT)).round().long().to(kept)]]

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

    def contenders(self, x: Tensor) -> Tensor:
        """Return a decision, and then those that could well be better."""
        stage("Finding the rivals")
        belief, screen = self.belief, self.screen()
        hopeful = replace(screen, beta=4.0, caution=-2.0) if belief.method._has_default_model else screen
        others, most = belief.rank(hopeful, exploring=False), _LISTED_CONTENDERS
        if not belief.domain.is_enumerated:
            value, most = belief.cautious(screen, screen, False), _CONTENDERS
            peaks = belief.domain.improve(value, distinct(x[None], others, RIVALS_APART, 2 * most), climb=False)
            peaks = distinct(x[None], peaks[value.at(peaks).argsort(descending=True)], RIVALS_APART, _RIVALS)
            others = torch.cat([peaks, contenders(belief.domain, others, value)])
        others = others if belief.failures is None else others[belief.failures.is_safe(others)]
        return distinct(x[None], others, 1e-9, max(min(most, _WORK // self.value.cost), 2))

    def leaders(self, radii: Sequence[float]) -> Tensor:
        """Return the recommended decision, those that win at other radii and, if these are few, some runners-up."""
        if self.belief.n_goals > 1:
            found = self.frontier()
            return found[torch.linspace(0, len(found) - 1, min(len(found), _LEADERS)).round().long().to(found.device)]
        kept = self.best()[None]
        for radius in radii:
            kept = distinct(kept, self.at(radius).ranked()[:1], APART, _LEADERS)
        return distinct(kept, self.ranked(), RIVALS_APART, _RIVALS)

    @torch.no_grad()
    def worst_cases(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return the first goal's value for the posterior mean, ``(len(decisions), len(radii))``."""
        belief, balls = self.belief, [self.belief.ambiguity(radius) for radius in radii]
        gp, aim = self.judge(balls[0].contexts)[0], belief.aims[0]
        means = torch.cat([belief.results.possible(gp.mean(block)) for block in decisions.split(gp.block_size)])
        return torch.stack([aim.value(means, ball) for ball in balls], -1)

    @torch.no_grad()
    def curves(self, decisions: Tensor, radii: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Return the first goal's value at each radius, ``(R, M)``, and joint samples of it, ``(R, M, S)``."""
        widest, aim = self.at(max(radii)), self.belief.aims[0]
        sure, shaken = (
            torch.cat([value.outcomes(x[None])[0] for x in decisions]) for value in (widest.value, widest.doubt)
        )
        medians, samples = [], []
        for ball in map(self.belief.ambiguity, counted(radii, "Drawing radius")):
            medians.append(quantile(aim.value(sure, ball)))
            samples.append(coupled(aim.value(shaken, ball)[..., None], decisions, [aim], self.guides, [ball])[..., 0])
        return torch.stack(medians), torch.stack(samples)

    def _bound(self, role: str, contexts: Tensor) -> list[ContextGP]:
        belief = self.belief
        if not belief.method._has_default_model:
            return belief.gps(contexts)
        committees = [getattr(results.ensemble(len(self.balls[0].contexts)), role) for results in belief.outcomes]
        if role == "likeliest":
            return [bind_members([each], belief.layout(contexts)) for each in committees]
        return [bind_members(members, belief.layout(contexts), self.alike) for members in committees]

    @torch.no_grad()
    def _corrected(self, screen: Combined, x: Tensor) -> Combined:
        """Return the screen with its limits moved, so that at x it is as sure of them as the ensemble is."""
        excess = screen.values(x[None])[0] - quantile(self.value.samples(x[None])[0].T, DOUBT)
        pairs = zip(self.belief.aims, excess.tolist(), strict=True)
        return replace(screen, aims=[aim._replace(floor=aim.floor + its) for aim, its in pairs])

    @torch.no_grad()
    def _reach(self, x: Tensor, least: float, widest: float) -> float | None:
        aim, outcomes = self.belief.aims[0], self.at(1).value.outcomes(x[None])[0][0]

        def excess(root: float) -> float:
            return quantile(aim.value(outcomes, self.belief.ambiguity(root**4))).item() - least

        if excess(0) < 0:
            return None
        top = min(widest, _WIDEST) ** 0.25
        return widest if excess(top) >= 0 else math.nextafter(scipy.optimize.brentq(excess, 0, top, rtol=1e-6) ** 4, 0)
