"""The decisions that may be suggested, and the one search for the best of them."""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from phidro.kernels import largest_differences
from phidro.memory import serial_blas, value_and_gradient
from phidro.space.parameters import Real, Space

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]

_ENUMERATED = 4096  # a finite space up to this size is scored whole
_ALTERNATIONS = 3
_DISCRETE_STEPS = 20
_CONSIDERED = 512  # the best raw samples; the others could hardly start a winning search
_NEIGHBOURS = 6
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


class Domain:
    """Every point of a space. A subclass narrows it by what it samples and allows, and by where it lets ascents go."""

    def __init__(self, space: Space) -> None:
        self.space, self.box = space, np.outer([0, 1], np.ones(space.width))

    @property
    def is_enumerated(self) -> bool:
        """Whether ``rank`` returns every point."""
        return self.space.size <= _ENUMERATED

    def holds(self, points: Tensor) -> Tensor:
        """Return whether each point of the space, ``(..., width)``, may be suggested."""
        return torch.ones_like(points[..., 0], dtype=torch.bool)

    def sample(self, n: int, seed: int) -> Tensor:
        """Return n evenly spread points. A larger n continues the same sequence."""
        return self.space.sample(n, seed)

    def random(self, n: int) -> Tensor:
        """Return n points drawn with torch's global generator."""
        return self.space.from_unit(torch.rand(n, len(self.space.parameters), dtype=torch.float64))

    def around(self, point: Tensor, n: int) -> Tensor:
        """Return up to n points near one, at distances from a hundredth of the ranges to a half.

        They lie on lines through other allowed points, and so keep any equality. It uses torch's global generator.
        """
        others = self.sample(4 * n, int(torch.randint(2**31, ()))).to(point)
        shares = 0.02 ** torch.rand(len(others), 1, dtype=torch.float64, device="cpu").to(point)
        shares[::2] *= -1
        near = point.lerp(others, shares).clamp(0, 1)
        for name, kind in self.space.parameters.items():
            if not isinstance(kind, Real):
                span, chances = self.space.spans[name], torch.rand(len(others), 1, device="cpu").to(point)
                near[:, span] = torch.where(chances < shares.abs(), others[:, span], point[span])
        return near[self.holds(near) & (near != point).any(-1)][:n]

    def rank(self, score: Score, known: Tensor, raw_samples: int, num_restarts: int) -> Tensor:
        """Return points, best first: local maxima, then the samples that they were found from.

        ``known`` holds the points tried so far. The search looks at them too, since late in a study the best point
        tends to lie on a narrow peak beside one of them.
        """
        if self.is_enumerated:
            points = self.space.grid().to(known)
            points = points[self.holds(points)]
            return points[score.at(points).argsort(descending=True, stable=True)]
        known = known[-raw_samples:].clamp(0, 1)
        known = known.new_tensor(np.unique(known[self.holds(known)].cpu().numpy(), axis=0))
        raw = torch.cat([self.sample(raw_samples, int(torch.randint(2**31, ()))).to(known), known])
        raw_scores = score.at(raw)
        points = self.improve(score, raw[_select_starts(raw, raw_scores, num_restarts)])
        scores = torch.cat([score.at(points), raw_scores])
        return torch.cat([points, raw])[scores.argsort(descending=True, stable=True)]

    def improve(self, score: Score, points: Tensor, climb: bool = True) -> Tensor:
        """Return a local maximum from each start: ascend in the numbers and, with ``climb``, change levels in turn."""
        for _ in range(_ALTERNATIONS):
            points = self._ascend(score, points)
            climbed = self._climb(score, points) if climb and self.space.discrete_columns else points
            if torch.equal(climbed, points):
                break
            points = climbed
        return points

    def _ascend(self, score: Score, points: Tensor) -> Tensor:
        """Improve the real columns."""
        units = np.ones(points.shape)
        units[:, self.space.discrete_columns] = 0
        return score.ascend(points, Region(units, self.box)) if units.any() else points

    def _climb(self, score: Score, points: Tensor) -> Tensor:
        """Improve the discrete columns: find the best change of each parameter, and make as many as gain together."""
        discrete = {name: kind for name, kind in self.space.parameters.items() if not isinstance(kind, Real)}
        points, moving = points.clone(), torch.arange(len(points), device=points.device)
        for _ in range(_DISCRETE_STEPS):
            here, groups = points[moving, None], []
            for name, kind in discrete.items():
                others = kind.alternatives(here[:, 0, self.space.spans[name]])
                groups.append(here.repeat(1, others.shape[-2], 1))
                groups[-1][..., self.space.spans[name]] = others
            scores = self._scores(score, torch.cat(groups, 1)).split([group.shape[1] for group in groups], 1)
            best = torch.cat([_best(group, its) for group, its in zip(groups, scores, strict=True)], 1)
            order = torch.stack([its.amax(1) for its in scores], 1).argsort(dim=1, descending=True, stable=True)
            variants = [here]
            for change in best.take_along_dim(order[..., None], 1).split(1, 1):
                variants.append(change.where(change != here, variants[-1]))
            points[moving] = _best(torch.cat(variants, 1), self._scores(score, torch.cat(variants, 1)))[:, 0]
            if not len(moving := moving[(points[moving] != here[:, 0]).any(-1)]):
                break
        return points

    def _scores(self, score: Score, variants: Tensor) -> Tensor:
        return score.at(variants.flatten(0, 1)).view(len(variants), -1).where(self.holds(variants), -torch.inf)


def distinct(kept: Tensor, candidates: Tensor, apart: float, most: int) -> Tensor:
    """Return ``kept`` and, up to ``most`` in all, each candidate that is more than ``apart`` from those before it."""
    candidates = candidates[largest_differences(candidates, kept).amin(-1) > apart]
    while len(kept) < most and len(candidates):
        kept = torch.cat([kept, candidates[:1]])
        candidates = candidates[(candidates - candidates[0]).abs().amax(-1) > apart]
    return kept


def _best(variants: Tensor, scores: Tensor) -> Tensor:
    """``(B, k, width)`` and ``(B, k)`` give ``(B, 1, width)``."""
    return variants.take_along_dim(scores.argmax(1)[:, None, None], 1)


def _select_starts(points: Tensor, scores: Tensor, n: int) -> Tensor:
    """Return the positions of ``n`` good points of the unit cube that tend to lie on different peaks.

    Half are the best points that beat all their nearest neighbours, and the rest are the best of the others.
    """
    order = scores.argsort(descending=True, stable=True)[:_CONSIDERED]
    nearest = torch.cdist(points[order], points[order]).topk(min(_NEIGHBOURS + 1, len(order)), largest=False).indices
    peak = nearest.amin(-1) == torch.arange(len(order), device=order.device)
    leading = peak & (peak.cumsum(0) <= (n + 1) // 2)
    return torch.cat([order[leading], order[~leading]])[:n]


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
