"""The world that a method plays against: its contexts, and the ball that judges each step."""

from collections.abc import Sequence

import torch

from phidro.ambiguity import PhiBall
from phidro.bench.config import Config
from phidro.bench.problem import Problem, as_columns
from phidro.bench.truth import Truth
from phidro.space import Row, Space
from phidro.study import SlidingWindow
from phidro.study.reference import given_contexts


class Environment:
    """Contexts drawn independently from the problem's distribution, and one ball around that distribution."""

    def __init__(self, problem: Problem, config: Config) -> None:
        assert problem.reference is not None
        self.problem = problem
        space = Space(problem.contexts)
        reference, _ = given_contexts(problem.reference, space, config.evaluation.contexts, 0).with_missing_levels(
            space
        )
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
