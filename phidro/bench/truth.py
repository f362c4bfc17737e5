"""The true robust value of a decision, and its maximum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import scipy.optimize
import torch
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.bench.problem import Problem, as_columns
from phidro.space import Row, Space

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
