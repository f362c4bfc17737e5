"""The world that a method plays against: its contexts, and the true robust values that judge each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import scipy.optimize
import torch
from torch import Tensor

from phidro.ambiguity import Ball, as_distance
from phidro.bench.config import Config
from phidro.bench.problems import Problem, as_columns
from phidro.space import Row, Space
from phidro.study import SlidingWindow
from phidro.study.reference import WeightedContexts, given_contexts, observed_contexts

_ENUMERATED = 100_000
_PAIRS_AT_ONCE = 2**18


@dataclass
class Truth:
    """A problem's function under one ball. ``rows`` are its contexts."""

    problem: Problem
    ball: Ball
    rows: list[Row]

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
        blocks = as_columns(self.problem.parameters, decisions).split(max(_PAIRS_AT_ONCE // len(self.ball.contexts), 1))
        return torch.cat([self.ball.worst_case(self.problem.outcomes(x, self.contexts)).value for x in blocks])

    def regrets(self, decisions: list[Row]) -> list[float]:
        """Return how far each decision falls short of the optimum. A negative result is never clipped."""
        return (self.optimum - self.values(decisions)).tolist()

    def regret(self, decision: Row) -> float:
        """Return that of one decision."""
        return self.regrets([decision])[0]

    @cached_property
    def optimum(self) -> float:
        """The largest true value, found numerically."""
        space = Space(self.problem.parameters)
        if space.size <= _ENUMERATED:
            return self.values(space.decode(space.grid())).max().item()

        def value(uniform: Tensor) -> Tensor:
            return self.values(space.decode(space.from_unit(uniform)))

        return _zoom(value) if len(space.parameters) == 1 else _evolve(value, len(space.parameters))


def _zoom(value: Callable[[Tensor], Tensor]) -> float:
    """Maximise on [0, 1] by ever finer grids around the best point, down to a spacing of 1e-10."""
    low, high = 0.0, 1.0
    for n in (513, 65, 65, 65, 65, 65):
        grid = torch.linspace(low, high, n, dtype=torch.float64)
        best, where = value(grid[:, None]).max(0)
        low, high = grid[(where - 1).clamp(min=0)].item(), grid[(where + 1).clamp(max=n - 1)].item()
    return best.item()


def _evolve(value: Callable[[Tensor], Tensor], d: int) -> float:
    """Maximise on the unit cube by differential evolution, which needs no gradient, from the best Sobol points."""
    sample = torch.quasirandom.SobolEngine(d, scramble=True, seed=0).draw(2048, dtype=torch.float64)
    result = scipy.optimize.differential_evolution(
        lambda population: -value(torch.as_tensor(population.T)).numpy(),
        [(0, 1)] * d,
        init=sample[value(sample).topk(12 * d).indices].numpy(),
        tol=1e-9,
        seed=0,
        polish=False,
        vectorized=True,
        updating="deferred",
    )
    return -float(result.fun)


class Environment:
    """Contexts drawn independently from the problem's distribution, and one ball around that distribution."""

    def __init__(self, problem: Problem, config: Config) -> None:
        assert problem.reference is not None
        given = given_contexts(problem.reference, Space(problem.contexts), config.evaluation.contexts, 0)
        self.problem, self._truth, self.starts = problem, Truth.around(problem, given, config), dict[int, int]()

    @property
    def optimum(self) -> float | None:
        """The best true value. It is found once, so ask for it before copies go to the workers."""
        return self._truth.optimum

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

    def regrets(self, seen: Sequence[Row], decisions: list[tuple[int, Row]]) -> list[float]:
        """Return the regret of each decision, which comes with the number of contexts that were seen before it."""
        return self._truth.regrets([decision for _, decision in decisions])


class Replay:
    """Contexts replayed from a series. Each seed is a stretch of it, and the stretches are spread evenly.

    A step is judged in the ball around the contexts that came before it, so the optimum moves.
    """

    def __init__(self, problem: Problem, config: Config) -> None:
        assert problem.series is not None
        self.problem, self._series, self._config = problem, problem.series, config
        self.optimum: float | None = None
        if config.reference == "known":
            raise ValueError("A series has no known distribution; set reference to observed, kde or window:N.")
        if config.initial + config.steps > len(problem.series):
            raise ValueError(f"The series has {len(problem.series)} entries, fewer than initial + steps.")
        self._last = len(problem.series) - config.initial - config.steps
        self.starts = {seed: i * self._last // max(len(config.seeds) - 1, 1) for i, seed in enumerate(config.seeds)}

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

    def regrets(self, seen: Sequence[Row], decisions: list[tuple[int, Row]]) -> list[float]:
        return [self.truth(seen[:known]).regret(decision) for known, decision in decisions]


def environment_of(problem: Problem, config: Config) -> Environment | Replay:
    """Return the world of a problem."""
    return Environment(problem, config) if problem.series is None else Replay(problem, config)
