"""The world that a method plays against: its contexts, and the true robust values that judge each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from phidro.ambiguity import Ball, as_distance
from phidro.bench.config import Config
from phidro.bench.optimum import Landscape
from phidro.bench.problems import Problem, as_columns
from phidro.space import Row, Space
from phidro.study import SlidingWindow
from phidro.study.reference import WeightedContexts, given_contexts, observed_contexts

_ENUMERATED = 100_000
_PAIRS_AT_ONCE = 2**18
_ROUGH_CONTEXTS = 128
_RANDOM_DECISIONS = 1024
_BEATING = 4  # of a run's decisions that beat the optimum, the best few are searched from
ROUNDING = 1e-12  # of a value; its sums differ by less between one batch of decisions and another


class Scores(NamedTuple):
    """What an environment makes of a run's decisions."""

    regrets: list[float]
    random_regret: float  # of a decision that is drawn at random, at the end of the run
    optima: dict[int, float]  # of a series, by the number of contexts seen


@dataclass
class Truth:
    """A problem's function under one ball. ``rows`` are its contexts.

    The peaks are sought on ``rough``, if that is given, which has fewer contexts. They are always climbed here.
    """

    problem: Problem
    ball: Ball
    rows: list[Row]
    rough: "Truth | None" = None

    @classmethod
    def around(cls, problem: Problem, reference: WeightedContexts, config: Config) -> Self:
        """Return the truth in a config's evaluation ball."""
        space, (name, radius) = Space(problem.contexts), config.evaluation_ball
        reference = reference.for_adversary(divergence := as_distance(name), space).with_missing_levels(space)[0]
        return cls(problem, reference.ball(space, divergence, radius), reference.rows)

    @cached_property
    def contexts(self) -> Tensor:
        """The contexts in the form that the function takes."""
        return as_columns(self.problem.contexts, self.rows)

    def values(self, decisions: list[Row]) -> Tensor:
        """Return the true worst-case expectation of each decision."""
        return self._values(as_columns(self.problem.parameters, decisions))

    def regret(self, decision: Row) -> float:
        """Return how far a decision falls short of the optimum."""
        return self.optimum - self.values([decision]).item()

    def judge(self, decisions: list[Row]) -> list[float]:
        """Return the regret of each decision. If any beats the optimum, that is first sought again from there."""
        values = self.values(decisions)
        best, places = values.topk(min(len(values), _BEATING))
        if beating := places[best > self.optimum + ROUNDING * abs(self.optimum)].tolist():
            self.optimum = max(best[0].item(), self._climb([decisions[place] for place in beating]))
        return (self.optimum - values).clamp(min=0).tolist()

    @cached_property
    def optimum(self) -> float:
        """The largest true value that is known."""
        if self._space.size <= _ENUMERATED:
            return self._spread.max().item()
        peaks = (self.rough or self)._landscape.peaks()
        return max(self._landscape.climb(peaks), self._climb(self.problem.starts))

    @property
    def random_regret(self) -> float:
        """The mean regret of a decision that is drawn at random. It is 0 if only rounding tells decisions apart."""
        regret = self.optimum - self._spread.mean().item()
        return regret if regret > ROUNDING * abs(self.optimum) else 0.0

    @cached_property
    def _spread(self) -> Tensor:
        """The values of all decisions or, if there are too many, of evenly spread ones."""
        space = self._space
        points = space.grid() if space.size <= _ENUMERATED else space.sample(_RANDOM_DECISIONS, 0)
        return self.values(space.decode(points))

    @property
    def _space(self) -> Space:
        return Space(self.problem.parameters)

    @property
    def _landscape(self) -> Landscape:
        return Landscape(self.problem.parameters, self._values)

    def _climb(self, starts: Sequence[Row]) -> float:
        return self._landscape.climb(self._landscape.points(starts)) if starts else -math.inf

    @torch.no_grad()
    def _values(self, x: Tensor) -> Tensor:
        blocks = x.split(max(_PAIRS_AT_ONCE // len(self.ball.contexts), 1))
        return torch.cat([self.ball.worst_case(self.problem.outcomes(block, self.contexts)).value for block in blocks])


class Environment:
    """Contexts drawn independently from the problem's distribution, and one ball around that distribution."""

    def __init__(self, problem: Problem, config: Config) -> None:
        assert problem.reference is not None
        given = given_contexts(problem.reference, Space(problem.contexts), config.evaluation.contexts, 0)
        self.problem, self._truth, self.starts = problem, Truth.around(problem, given, config), dict[int, int]()
        if len(problem.parameters) > 1 and len(given.rows) > 2 * _ROUGH_CONTEXTS:
            few = given_contexts(problem.reference, Space(problem.contexts), _ROUGH_CONTEXTS, 0)
            self._truth.rough = Truth.around(problem, few, config)

    @property
    def optimum(self) -> float | None:
        """The best true value that is known."""
        return self._truth.optimum

    def prepare(self) -> None:
        """Find what judges every run, so that the copies that go to the workers need not."""
        self._truth.random_regret  # noqa: B018

    def resume(self, optimum: float | None, starts: Mapping[int, int]) -> None:
        """Keep to what finished runs were judged by."""
        if optimum is not None:
            self._truth.optimum = optimum

    def contexts(self, n: int, seed: int, generator: torch.Generator) -> Sequence[Row]:
        """Return the contexts of one run."""
        return [self._truth.rows[i] for i in self._truth.ball.weights.multinomial(n, True, generator=generator)]

    def truth(self, seen: Sequence[Row]) -> Truth:
        """Return what judges the decision that follows the contexts ``seen``."""
        return self._truth

    def scores(self, seen: Sequence[Row], start: int | None, decisions: list[tuple[int, Row]]) -> Scores:
        """Judge a run's decisions. Each comes with the number of contexts that were seen before it."""
        regrets = self._truth.judge([decision for _, decision in decisions])
        return Scores(regrets, self._truth.random_regret, {})


class Replay:
    """Contexts replayed from a series. Each seed is a stretch of it, and the stretches are spread evenly.

    A step is judged in the ball around the contexts that came before it, so the optimum moves.
    """

    def __init__(self, problem: Problem, config: Config) -> None:
        assert problem.series is not None
        self.problem, self._series, self._config = problem, problem.series, config
        self.optimum: float | None = None
        self._optima: dict[tuple[int | None, int], float] = {}  # by the start of a stretch and the contexts seen
        if config.reference == "known":
            raise ValueError("A series has no known distribution; set reference to observed, kde or window:N.")
        if config.initial + config.steps > len(problem.series):
            raise ValueError(f"The series has {len(problem.series)} entries, fewer than initial + steps.")
        self._last = len(problem.series) - config.initial - config.steps
        self.starts = {seed: i * self._last // max(len(config.seeds) - 1, 1) for i, seed in enumerate(config.seeds)}

    def prepare(self) -> None:
        """Each stretch has optima of its own, which are left to the workers."""

    def resume(self, optimum: float | None, starts: Mapping[int, int]) -> None:
        """Finished seeds keep their stretches. If the seeds have changed, each new one halves the widest gap."""
        if not starts.items() <= self.starts.items():
            self.starts = dict(starts)
            for seed in (seed for seed in self._config.seeds if seed not in starts):
                taken = sorted(self.starts.values())
                low, high = max(pairwise([-taken[0], *taken, 2 * self._last - taken[-1]]), key=lambda g: g[1] - g[0])
                self.starts[seed] = (low + high) // 2

    def contexts(self, n: int, seed: int, generator: torch.Generator) -> Sequence[Row]:
        return self._series[self.starts[seed] : self.starts[seed] + n]

    def truth(self, seen: Sequence[Row]) -> Truth:
        window = self._config.observed_reference
        recent = seen[-window.size :] if isinstance(window, SlidingWindow) else seen
        return Truth.around(self.problem, observed_contexts(recent, Space(self.problem.contexts)), self._config)

    def scores(self, seen: Sequence[Row], start: int | None, decisions: list[tuple[int, Row]]) -> Scores:
        regrets, optima = [], {}
        for known, decision in decisions:
            truth = self.truth(seen[:known])
            if (start, known) in self._optima:
                truth.optimum = self._optima[start, known]
            regrets += truth.judge([decision])
            optima[known] = self._optima[start, known] = truth.optimum
        return Scores(regrets, truth.random_regret, optima)


def environment_of(problem: Problem, config: Config) -> Environment | Replay:
    """Return the world of a problem."""
    return Environment(problem, config) if problem.series is None else Replay(problem, config)
