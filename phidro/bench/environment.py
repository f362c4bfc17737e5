"""The world that a method plays against: its contexts, and the true robust values that judge each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import moocore
import numpy as np
import torch
from torch import Tensor

from phidro.ambiguity import Ball, as_distance
from phidro.bench.config import Config
from phidro.bench.optimum import Landscape, undominated
from phidro.bench.problems import Problem, as_columns
from phidro.space import Row, Space
from phidro.study import SlidingWindow
from phidro.study.reference import WeightedContexts, given_contexts, observed_contexts

_ENUMERATED = 100_000
_PAIRS_AT_ONCE = 2**18
_ROUGH_CONTEXTS = 128
_RANDOM_DECISIONS = 1024
_BEATING = 4  # of a run's decisions that beat the optimum, the best few are searched from
_INFEASIBLE = "No decision was found whose true worst case meets the problem's limits."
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

    def worst_cases(self, decisions: list[Row]) -> tuple[Tensor, Tensor]:
        """Return each decision's true value of each goal, of which more is better, and whether it meets the limits."""
        return self._worst_cases(as_columns(self.problem.parameters, decisions))

    def values(self, decisions: list[Row]) -> Tensor:
        """Return what each decision is worth: its true worst-case expectation or, of several goals, its hypervolume.

        One that breaks a limit is worth as little as the worst of the evenly spread decisions, or has no hypervolume.
        """
        return self._worth(*self.worst_cases(decisions))

    def regret(self, decision: Row) -> float:
        """Return how far a decision falls short of the optimum."""
        return self.optimum - self.values([decision]).item()

    def worth(self, answers: list[list[Row]]) -> Tensor:
        """Return the value of each answer, which is one decision or, with several goals, any number of them."""
        decisions = [decision for answer in answers for decision in answer]
        if self.problem.n_goals == 1:
            return self.values(decisions)
        goals = self._feasible_goals(as_columns(self.problem.parameters, decisions)).split([*map(len, answers)])
        return torch.tensor([self._hypervolume(each) for each in goals], dtype=torch.float64)

    def judge(self, answers: list[list[Row]]) -> list[float]:
        """Return the regret of each answer. If any beats the optimum, that is first sought again from there."""
        values = self.worth(answers)
        best, places = values.topk(min(len(values), _BEATING))
        if beating := places[best > self.optimum + ROUNDING * abs(self.optimum)].tolist():
            starts = [answers[place][0] for place in beating if self.problem.n_goals == 1]
            self.optimum = max(best[0].item(), self._climb(starts))
        return (self.optimum - values).clamp(min=0).tolist()

    @cached_property
    def optimum(self) -> float:
        """The largest true value that is known or, with several goals, the hypervolume of the front."""
        if self.problem.n_goals > 1:
            return self._hypervolume(self._front)
        if not (self._spread[1].any() or (self.problem.starts and self.worst_cases([*self.problem.starts])[1].any())):
            raise ValueError(f"{_INFEASIBLE} If you know one, list it in the problem's starts.")
        if self._space.size <= _ENUMERATED:
            return self._worth(*self._spread).max().item()
        return max(self._landscape.climb(self.peaks), self._climb(self.problem.starts))

    @cached_property
    def peaks(self) -> np.ndarray:
        """Points of the unit cube near the tops of the highest few peaks, from the highest down."""
        return (self.rough or self)._landscape.peaks()

    @property
    def random_regret(self) -> float:
        """The mean regret of a decision that is drawn at random. It is 0 if only rounding tells decisions apart."""
        regret = self.optimum - self._worth(*self._spread).mean().item()
        return regret if regret > ROUNDING * abs(self.optimum) else 0.0

    @cached_property
    def _spread(self) -> tuple[Tensor, Tensor]:
        """The ``worst_cases`` of all decisions or, if there are too many, of evenly spread ones."""
        space = self._space
        points = space.grid() if space.size <= _ENUMERATED else space.sample(_RANDOM_DECISIONS, 0)
        return self.worst_cases(space.decode(points))

    @cached_property
    def _front(self) -> Tensor:
        """The goals' values at the feasible decisions that no other beats on all of them."""
        goals, feasible = self._spread
        values = goals[feasible].numpy()
        if self._space.size > _ENUMERATED:
            sought, exact = (Landscape(self.problem.parameters, t._feasible_goals) for t in (self.rough or self, self))
            values = np.vstack([values, exact(points)]) if len(points := sought.front()) else values
        if not (kept := undominated(values)).any():
            raise ValueError(_INFEASIBLE)
        return torch.from_numpy(values[kept])

    @cached_property
    def _reference_point(self) -> Tensor:
        """A tenth of the front's span below its nadir. Where the front has no span, that of all decisions stands in."""
        nadir, ideal = self._front.aminmax(dim=0)
        return nadir - 0.1 * (ideal - nadir.where(nadir < ideal, self._spread[0].amin(0)))

    @property
    def _space(self) -> Space:
        return Space(self.problem.parameters)

    @property
    def _landscape(self) -> Landscape:
        return Landscape(self.problem.parameters, lambda x: self._worth(*self._worst_cases(x)))

    def _climb(self, starts: Sequence[Row]) -> float:
        return self._landscape.climb(self._landscape.points(starts)) if starts else -math.inf

    def _worth(self, goals: Tensor, feasible: Tensor) -> Tensor:
        if self.problem.n_goals > 1:
            return (goals - self._reference_point).clamp(min=0).prod(-1) * feasible
        return goals[:, 0] if feasible.all() else goals[:, 0].where(feasible, self._spread[0].min())

    def _hypervolume(self, goals: Tensor) -> float:
        reference = self._reference_point
        return float(moocore.hypervolume(goals.maximum(reference).numpy(), ref=reference.numpy(), maximise=True))

    def _feasible_goals(self, x: Tensor) -> Tensor:
        goals, feasible = self._worst_cases(x)
        return goals.where(feasible[:, None], -math.inf)

    @torch.no_grad()
    def _worst_cases(self, x: Tensor) -> tuple[Tensor, Tensor]:
        problem, blocks = self.problem, x.split(max(_PAIRS_AT_ONCE // len(self.ball.contexts), 1))
        rewards = (problem.rewards(problem.outcomes(block, self.contexts)) for block in blocks)
        values = torch.cat([self.ball.worst_case(each).value for each in rewards], -1)
        goals, feasible = [], torch.ones(len(x), dtype=torch.bool)
        for objective, value in zip(problem.objectives, values, strict=True):
            if objective.is_limit:
                feasible &= objective.sign * (objective.sign * value - objective.number) >= 0
            else:
                goals.append(-value.abs().sqrt() if objective.kind == "target" else value)
        return torch.stack(goals, -1), feasible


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

    def scores(self, seen: Sequence[Row], start: int | None, answers: list[tuple[int, list[Row]]]) -> Scores:
        """Judge a run's decisions and frontiers. Each comes with the number of contexts that were seen before it."""
        regrets = self._truth.judge([answer for _, answer in answers])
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

    def scores(self, seen: Sequence[Row], start: int | None, answers: list[tuple[int, list[Row]]]) -> Scores:
        regrets, optima = [], {}
        for known, answer in answers:
            truth = self.truth(seen[:known])
            if (start, known) in self._optima:
                truth.optimum = self._optima[start, known]
            regrets += truth.judge([answer])
            optima[known] = self._optima[start, known] = truth.optimum
        return Scores(regrets, truth.random_regret, optima)


def environment_of(problem: Problem, config: Config) -> Environment | Replay:
    """Return the world of a problem."""
    return Environment(problem, config) if problem.series is None else Replay(problem, config)
