"""The decision to recommend, and what can be said about any decision."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, reachable
from phidro.gp import ContextGP, Layout, bind_members
from phidro.kernels import largest_differences
from phidro.memory import map_blocks
from phidro.models.posterior import standard_normals
from phidro.space import Region, Row, Score, distinct
from phidro.study.belief import Belief
from phidro.study.history import Ledger
from phidro.study.reference import WeightedContexts
from phidro.study.suspects import suspects

_SAMPLES = 1024
_LEADERS = 6
APART = 0.05  # of a parameter's range; nearer decisions are one choice
_RIVALS = 3
_RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak
_WORK = 2**33  # multiplications for each member, which take a few seconds in all; the search stops short of more
_ASCENT = 32  # the cost of an ascent, in values


@dataclass(frozen=True)
class Recommendation:
    """A decision and its assessment, in the outcome's own units and sign.

    Attributes:
        parameters: The decision.
        value: The posterior median of its worst-case expected outcome.
        interval: A central 95% posterior interval of that value.
        mean: The posterior median of its expected outcome under the reference.
        mean_interval: A central 95% posterior interval of that mean.
        contexts: The contexts of the reference.
        weights: The worst-case probability of each, for the posterior mean outcomes.
        reference_weights: The reference probability of each.
        outcomes: The posterior mean outcome in each.
        failure_risk: The chance that a run of it fails, under the distribution of contexts that makes it greatest.
        suspects: The positions in the history of rows that look mistyped. They count like any other.
        untested: By context, the levels that can have weight but have no result.
    """

    parameters: Row
    value: float
    interval: tuple[float, float]
    mean: float
    mean_interval: tuple[float, float]
    contexts: list[Row]
    weights: list[float]
    reference_weights: list[float]
    outcomes: list[float]
    failure_risk: float
    suspects: list[int]
    untested: dict[str, list[Hashable]]


@dataclass(frozen=True)
class Sweep:
    """How the worst case of some decisions changes with the radius.

    Attributes:
        decisions: The decisions.
        radii: The radii.
        values: For each decision, the worst case of its posterior mean outcomes at each radius.
    """

    decisions: list[Row]
    radii: list[float]
    values: list[list[float]]


class Value(Score):
    """The posterior median of each decision's worst case, from fixed samples: what ``recommend`` prints."""

    def __init__(self, bind: Callable[[Tensor], ContextGP], ball: AmbiguitySet, rows: int) -> None:
        self.ball, self.reachable = ball, reachable(ball)
        self.gp = bind(ball.contexts[self.reachable])
        self.normals = standard_normals(_SAMPLES, n := int(self.reachable.sum()), 0, ball.contexts.device).double()
        self.cost = n * ((rows + min(n, 1024)) ** 2 + 2**15) + _SAMPLES * getattr(ball, "work", 0)
        size = max(2**19 // (len(self.reachable) * max(_SAMPLES, rows)), 1)
        super().__init__(lambda X: map_blocks(lambda x: median(ball.worst_case(self.samples(x)).value), X[:, 0], size))

    def samples(self, x: Tensor) -> Tensor:
        """``(B, d_x)`` gives ``(B, S, n)``. Contexts that the adversary cannot reach are left at 0."""
        samples = self.gp.sample(x, self.normals)
        if not self.reachable.all():
            samples = samples.new_zeros(len(x), _SAMPLES, len(self.reachable)).masked_scatter(self.reachable, samples)
        return samples

    def both(self, x: Tensor) -> Tensor:
        """Return samples of one decision's worst case and of its mean under the reference, ``(2, S)``."""
        samples = self.samples(x[None])[0]
        return torch.stack([self.ball.worst_case(samples).value, samples @ self.ball.weights.double()])


class _Costly(Score):
    """A score that is dear to evaluate, and whose ascent starts near its peak."""

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        return super().ascend(starts, replace(region, units=region.units / 10, tolerance=1e-5, steps=_ASCENT // 3))


def median(samples: Tensor) -> Tensor:
    """Return the median of the last axis, smoothed over the samples near it so that a search can follow its slope."""
    shares = torch.linspace(-0.5, 0.5, samples.shape[-1], dtype=samples.dtype, device=samples.device)
    return samples.sort().values @ (-(shares / 0.06).square() / 2).softmax(0)


class Adviser:
    """Searches with the most probable GP, judges by the ensemble, and takes intervals from its shaken members.

    A method's own model does all three. ``reference`` has the contexts of the belief's ball in plain form.
    """

    def __init__(self, belief: Belief, ledger: Ledger, reference: WeightedContexts) -> None:
        self.belief, self.ledger, self.reference, self.ball = belief, ledger, reference, belief.ambiguity()
        self.judge: Callable[[Tensor], ContextGP] = belief.gp
        self.guide = self.doubter = self.judge
        if belief.method._has_default_model:
            likeliest, members, shaken = belief.results.ensemble(len(reference.rows))
            layout, space = partial(Layout.of, belief.results.decisions), ledger.contexts
            alike = [space.columns(name, levels) for name, levels in reference.alike.items()]
            self.judge = lambda contexts: bind_members(members, layout(contexts), alike)
            self.doubter = lambda contexts: bind_members(shaken, layout(contexts), alike)
            self.guide = lambda contexts: bind_members([likeliest], layout(contexts))

    @cached_property
    def value(self) -> Value:
        return Value(self.judge, self.ball, len(self.belief.results.points))

    def screen(self, radius: float | None = None) -> Score:
        """Return the worst case of the guide's predictions, which leaves out what uncertainty costs."""
        ball = self.belief.ambiguity(radius)
        gp = self.guide(ball.contexts)
        return Score(lambda X: map_blocks(lambda x: ball.worst_case(gp.typical(x)).value, X[:, 0], gp.block_size))

    def ranked(self, radius: float | None = None) -> Tensor:
        """Return allowed decisions, best first, by the method's own criterion or else by the screen."""
        belief, criterion = self.belief, self.belief.method.criterion
        if criterion is None:
            return belief.rank(self.screen(radius), exploring=False)
        return belief.rank(belief.score(criterion(belief.results.model, belief.ambiguity(radius))), exploring=False)

    def best(self) -> Tensor:
        """Return the decision to recommend, ``(d_x,)``."""
        belief, ranked = self.belief, self.ranked()
        if belief.method.criterion is not None or (affordable := _WORK // self.value.cost) < 2:
            return ranked[0]
        screen = self.screen()
        value = belief.cautious(self.value, screen, exploring=False)
        if continuous := belief.domain.space.size == torch.inf:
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
        return (
            belief.domain.improve(_Costly(value), best, climb=False)[0]
            if continuous and affordable >= _ASCENT
            else best[0]
        )

    def leaders(self, radii: Sequence[float]) -> Tensor:
        """Return the recommended decision, those that win at other radii and, if these are few, some runners-up."""
        kept = self.best()[None]
        for radius in radii:
            kept = distinct(kept, self.ranked(radius)[:1], APART, _LEADERS)
        return distinct(kept, self.ranked(), _RIVALS_APART, _RIVALS)

    @torch.no_grad()
    def worst_cases(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return the worst case of the posterior mean, ``(len(decisions), len(radii))``."""
        balls = [self.belief.ambiguity(radius) for radius in radii]
        gp = self.judge(balls[0].contexts)
        blocks = (gp.mean(block) for block in decisions.split(gp.block_size))
        return torch.cat([torch.stack([ball.worst_case(means).value for ball in balls], -1) for means in blocks])

    @torch.no_grad()
    def assess(
        self, x: Tensor, parameters: Row, whole: Callable[[], tuple[AmbiguitySet, WeightedContexts]]
    ) -> Recommendation:
        """Return the assessment of x. ``whole`` builds the ball and reference in which no level stands for others."""
        results, failures, ledger = self.belief.results, self.belief.failures, self.ledger
        ball, contexts = self.ball, self._contexts()
        centres = results.in_units(median(self.value.both(x)))
        doubts = results.in_units(Value(self.doubter, ball, len(results.points)).both(x))
        low, high = doubts.quantile(doubts.new_tensor([0.025, 0.975]), dim=-1)
        (value, mean), ends = centres.tolist(), torch.stack([low.minimum(centres), high.maximum(centres)], -1).tolist()
        expected = self.judge(ball.contexts).mean(x[None])[0]
        if self.reference.alike:
            ball, reference = whole()
            contexts = reference.rows
            expected = expected[self.reference.stand_ins(contexts)]
        return Recommendation(
            parameters=parameters,
            value=value,
            interval=tuple(ends[0]),
            mean=mean,
            mean_interval=tuple(ends[1]),
            contexts=[dict(row) for row in contexts],
            weights=ball.worst_case(expected).weights.tolist(),
            reference_weights=ball.weights.tolist(),
            outcomes=results.in_units(expected).tolist(),
            failure_risk=0.0 if failures is None else failures.risk(x[None]).item(),
            suspects=suspects(ledger, results.surprising),
            untested=ledger.untested(list(compress(contexts, reachable(ball).tolist()))),
        )

    def _contexts(self) -> list[Row]:
        """Return the plain form of the contexts of the method's set, which need not be those of the study's ball."""
        known = dict(zip(map(tuple, self.belief.ball.contexts.tolist()), self.reference.rows, strict=True))
        return [known.get(tuple(c.tolist())) or self.ledger.contexts.decode(c[None])[0] for c in self.ball.contexts]
