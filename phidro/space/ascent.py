"""Scores of decisions, and their ascent from many starts at once."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from phidro.memory import serial_blas, value_and_gradient

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]

_TRIALS = 8  # of a line search; one that needs more has met a jump in the score, as under cvar


@dataclass(frozen=True)
class Region:
    """Where ascents may go, in coordinates in which all the limits are linear.

    Attributes:
        units: ``(B, d)``, the size of a large move of each start in each column; 0 holds it as it is.
        bounds: ``(2, d)``.
        limits: Linear constraints, as a matrix, ``(k, d)``, and the least and the greatest value of each row.
        place: Turns coordinates, ``(B, d)``, into the points that are scored.
        tolerance: The gain, in standard deviations of the outcome, below which a step is the last.
        steps: The most steps.
    """

    units: np.ndarray
    bounds: np.ndarray
    limits: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    place: Callable[[Tensor], Tensor] = torch.clone
    tolerance: float = 2e-7
    steps: int = 100

    def maximize(self, function: Callable[[Tensor], Tensor], starts: Tensor) -> Tensor:
        """Return a local maximum of a function of coordinates from each start, by L-BFGS-B or, under limits, SLSQP."""

        def losses(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, gradients = value_and_gradient(function, torch.from_numpy(points).to(starts))
            return -values.double().cpu().numpy(), -gradients.double().cpu().numpy()

        pairs = zip(starts.double().cpu().numpy(), self.units, strict=True)
        with serial_blas():
            found = _in_step([partial(self._descend, start, units) for start, units in pairs], losses)
        return torch.from_numpy(np.stack(found)).to(starts)

    def _descend(self, start: np.ndarray, units: np.ndarray, loss: Loss) -> np.ndarray:
        free, constraints = units > 0, []
        if not free.any():
            return start
        if self.limits is not None:
            matrix, lower, upper = self.limits
            rates, sums = (matrix * units)[:, free], matrix @ start
            groups = (lower == upper) & rates.any(-1), (lower != upper) & rates.any(-1)  # SLSQP wants them apart
            lower, upper = lower - sums, upper - sums
            constraints = [optimize.LinearConstraint(rates[at], lower[at], upper[at]) for at in groups if at.any()]

        def moved(move: np.ndarray) -> np.ndarray:
            point = start.copy()
            point[free] += units[free] * move
            return point.clip(*self.bounds)

        def loss_of_move(move: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = loss(moved(move))
            return value, (gradient * units)[free]

        found = optimize.minimize(
            loss_of_move,
            np.zeros(free.sum()),
            jac=True,
            method="SLSQP" if constraints else "L-BFGS-B",
            bounds=optimize.Bounds(*(self.bounds - start)[:, free] / units[free]),
            constraints=constraints,
            options={"maxiter": self.steps, "ftol": self.tolerance}
            | ({} if constraints else {"maxfun": 2 * self.steps, "maxls": _TRIALS}),
        )
        point = moved(found.x)
        for bound in self.bounds:  # adding a move can miss a bound by a rounding
            point = np.where(abs(point - bound) < 1e-13, bound, point)
        return point


class Score:
    """A function to maximise over decisions, which takes ``batch x 1 x d_x`` as in BoTorch."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def __call__(self, X: Tensor) -> Tensor:
        return self.function(X)

    @torch.no_grad()
    def at(self, points: Tensor) -> Tensor:
        """Return the scores of ``(B, d_x)``, with NaN as the worst."""
        return self(points[:, None, :]).nan_to_num(-torch.inf)

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        """Return better coordinates for each start. A subclass may know a better way than the plain gradient."""
        return region.maximize(lambda coordinates: self(region.place(coordinates)[:, None, :]), starts)


def _in_step(
    searches: list[Callable[[Loss], np.ndarray]], losses: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
) -> list[np.ndarray]:
    """Run searches that each call a loss, and answer one call of each with a single call of ``losses``.

    SciPy has no public way to pause an optimiser, so each waits in a thread of its own. All losses are computed in the
    caller's thread, and in the same order on every run.
    """
    questions: SimpleQueue[tuple[int, np.ndarray | None]] = SimpleQueue()
    answers: list[SimpleQueue[tuple[float, np.ndarray] | None]] = [SimpleQueue() for _ in searches]

    def loss(index: int, point: np.ndarray) -> tuple[float, np.ndarray]:
        questions.put((index, point))
        if (answer := answers[index].get()) is None:
            raise CancelledError
        return answer

    def run(index: int) -> np.ndarray:
        try:
            return searches[index](partial(loss, index))
        finally:
            questions.put((index, None))

    with ThreadPoolExecutor(len(searches)) as pool:
        try:
            results, running = pool.map(run, range(len(searches))), len(searches)
            while asked := {i: p for i, p in sorted(questions.get() for _ in range(running)) if p is not None}:
                for index, *answer in zip(asked, *losses(np.stack([*asked.values()])), strict=True):
                    answers[index].put(tuple(answer))
                running = len(asked)
        finally:
            for waiting in answers:  # after an error, no search may be left waiting
                waiting.put(None)
    return list(results)
