"""The world that a method plays against: its contexts, and the true robust values that judge each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import scipy.optimize
import torch
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.bench.config import Config
from phidro.bench.problems import Problem, as_columns
from phidro.space import Row, Space
from phidro.study import SlidingWindow
from phidro.study.reference import given_contexts

_ENUMERATED = 100_000
_PAIRS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Truth:
    """A problem's function under one ball, whose contexts are in the form that the function takes."""

    problem: Problem
    ball: PhiBall

    def values(self, decisions: list[Row]) -> Tensor:
        """Return the true worst-case expectation of each decision."""
        blocks = as_columns(self.problem.parameters, decisions).split(max(_PAIRS_AT_ONCE // len(self.ball.contexts), 1))
        return torch.cat([self.ball.worst_case(self.problem.outcomes(x, self.ball.contexts)).value for x in blocks])

    def regret(self, decision: Row) -> float:
        """Return how far a decision falls short of the optimum. A negative result is never clipped."""
        return self.optimum - self.values([decision]).item()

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
        self.problem, space = problem, Space(problem.contexts)
        given = given_contexts(problem.reference, space, config.evaluation.contexts, 0)
        reference, _ = given.with_missing_levels(space)
        self._rows = reference.rows
        ball = PhiBall(as_columns(problem.contexts, self._rows), *config.evaluation_ball, reference.weights)
        self._truth = Truth(problem, ball)
        self.optimum: float | None = self._truth.optimum  # found once, before copies go to the workers

    def contexts(self, n: int, seed: int, generator: torch.Generator) -> Sequence[Row]:
        """Return the contexts of one run."""
        return [self._rows[i] for i in self._truth.ball.weights.multinomial(n, True, generator=generator)]

    def truth(self, seen: Sequence[Row]) -> Truth:
        """Return what judges the decision that follows the contexts ``seen``."""
        return self._truth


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

    def contexts(self, n: int, seed: int, generator: torch.Generator) -> Sequence[Row]:
        seeds = self._config.seeds
        start = seeds.index(seed) * (len(self._series) - n) // max(len(seeds) - 1, 1)
        return self._series[start : start + n]

    def truth(self, seen: Sequence[Row]) -> Truth:
        window = self._config.observed_reference
        recent = seen[-window.size :] if isinstance(window, SlidingWindow) else seen
        return Truth(self.problem, PhiBall(as_columns(self.problem.contexts, recent), *self._config.evaluation_ball))


def environment_of(problem: Problem, config: Config) -> Environment | Replay:
    """Return the world of a problem."""
    return Environment(problem, config) if problem.series is None else Replay(problem, config)
