"""The search for a problem's best decision, or its front. It needs no gradient, so there may be kinks and levels.

Points lie in the unit cube, with one coordinate for each parameter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import moocore
import numpy as np
import scipy.optimize
import scipy.spatial
import scipy.stats
import torch
from torch import Tensor

from phidro.bench.problems import as_columns
from phidro.space import Categorical, Ordinal, Parameter, Row

_GRID, _SAMPLES = 1025, 4096  # first points, for one parameter and for several
_POPULATIONS, _GENERATIONS = (64, 32, 8), 16  # how many go on in each round, and how long a round is
_PEAKS = 4  # that are climbed to their tops
_APART = 0.02  # of a range; nearer points count as one peak
_RESTARTS = 8  # of Nelder-Mead, whose simplex can collapse on a kink
_FRONT_ROUNDS, _OFFSPRING = 24, 1024  # of the search for a front, and the points that each round tries


@dataclass(frozen=True)
class Landscape:
    """The value of every decision. ``function`` takes decisions in the form that a problem's function does.

    For ``front`` it gives a value for each goal, and -inf where a limit is broken.
    """

    kinds: Mapping[str, Parameter]
    function: Callable[[Tensor], Tensor]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the values of points, ``(..., parameters)``."""
        flat = points.reshape(-1, len(self.kinds)).T
        columns = [_column(kind, shares) for kind, shares in zip(self.kinds.values(), flat, strict=True)]
        values = self.function(torch.from_numpy(np.stack(columns, -1))).numpy()
        return values.reshape(points.shape[:-1] + values.shape[1:])

    def points(self, decisions: Sequence[Row]) -> np.ndarray:
        """Return where some decisions lie."""
        shares = [[_share(kind, row[name]) for name, kind in self.kinds.items()] for row in decisions]
        return np.array(shares, dtype=float).reshape(-1, len(self.kinds))

    def peaks(self) -> np.ndarray:
        """Return points on the highest few peaks that a search of the whole cube finds."""
        if (d := len(self.kinds)) == 1:
            grid = np.linspace(0, 1, _GRID)[:, None]
            values = np.pad(self(grid), 1, constant_values=-np.inf)
            tops = (values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:])
            return grid[tops][np.argsort(-values[1:-1][tops])[: 8 * _PEAKS]]
        generator = np.random.default_rng(0)
        sample = scipy.stats.qmc.Sobol(d, seed=generator).random(_SAMPLES)
        values = self(sample)
        # A population starts from a point that beats its nearest neighbours, and from the points around it.
        around = scipy.spatial.KDTree(sample).query(sample, min(4 * d + 4, 48))[1]
        is_top = values >= values[around[:, : d + 2]].max(1)
        members = around[np.lexsort((-values, ~is_top))[: _POPULATIONS[0]]]
        points, values = sample[members], values[members]
        for kept in (*_POPULATIONS[1:], _PEAKS):
            for _ in range(_GENERATIONS):
                points, values = self._evolved(points, values, generator)
            chosen = _highest_apart(_leaders(points, values), values.max(1))[:kept]
            points, values = points[chosen], values[chosen]
        return _leaders(points, values)

    def climb(self, starts: np.ndarray) -> float:
        """Return the highest value that a local search from any of the starts finds."""
        return self._zoom(starts) if len(self.kinds) == 1 else max(map(self._nelder_mead, starts))

    def front(self) -> np.ndarray:
        """Return points that no other beats on every goal. Each round takes steps of many lengths from those so far."""
        generator = np.random.default_rng(0)
        points = scipy.stats.qmc.Sobol(len(self.kinds), seed=generator).random(_SAMPLES)
        kept = undominated(values := self(points))
        for _ in range(_FRONT_ROUNDS if kept.any() else 0):
            parents = generator.choice(points[kept], _OFFSPRING)
            steps = 0.3 * 0.01 ** generator.random((_OFFSPRING, 1)) * generator.normal(size=parents.shape)
            trials = (parents + steps).clip(0, 1)
            points, values = np.vstack([points[kept], trials]), np.vstack([values[kept], self(trials)])
            kept = undominated(values)
        return points[kept]

    def _evolved(
        self, points: np.ndarray, values: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """One generation of differential evolution in each population, ``(populations, members, parameters)``."""
        first, second = (points[:, generator.permutation(points.shape[1])] for _ in range(2))
        lengths = generator.uniform(0.4, 1, (*values.shape, 1))
        trials = (points + lengths * (_leaders(points, values)[:, None] - points + first - second)).clip(0, 1)
        # A quarter are the leader with about one coordinate drawn anew, which finds other levels and far peaks.
        redrawn = generator.random(points.shape) < 1 / points.shape[-1]
        jumps = np.where(redrawn, generator.random(points.shape), _leaders(points, values)[:, None])
        trials = np.where(redrawn.any(-1, keepdims=True) & (generator.random(lengths.shape) < 0.25), jumps, trials)
        better = (new := self(trials)) >= values
        return np.where(better[..., None], trials, points), np.where(better, new, values)

    def _zoom(self, points: np.ndarray) -> float:
        """Lay ever finer grids around each point, down to a spacing of 2e-13."""
        for reach in 1 / (_GRID - 1) / 16.0 ** np.arange(8):
            grids = (points[:, None] + reach * np.linspace(-1, 1, 33)[:, None]).clip(0, 1)
            points = _leaders(grids, values := self(grids))
        return float(values.max())

    def _nelder_mead(self, point: np.ndarray) -> float:
        """The first simplex reaches the next level of each parameter that has levels."""
        best, steps = float(self(point)), np.array([max(_APART, 1.01 / kind.size) for kind in self.kinds.values()])
        for _ in range(_RESTARTS):
            simplex = np.vstack([point, point + np.diag(np.where(point < 0.5, steps, -steps))])
            options = {"initial_simplex": simplex, "xatol": 1e-9, "fatol": np.inf, "adaptive": True}
            # Beyond the cube lies its mirror image, since a simplex that is clipped to a face never leaves it.
            found = scipy.optimize.minimize(lambda x: -self(_folded(x)), point, method="Nelder-Mead", options=options)
            point, gain, best = _folded(found.x), -found.fun - best, max(best, -float(found.fun))
            if gain <= 1e-10 * (abs(best) + np.ptp(self(simplex))):
                break
        return best


def undominated(values: np.ndarray) -> np.ndarray:
    """Return which rows are finite and beaten by no other. Of equal ones, that is the first."""
    kept = np.isfinite(values).all(1)
    if kept.any():
        kept[kept] = moocore.is_nondominated(values[kept], maximise=True)
    return kept


def _column(kind: Parameter, shares: np.ndarray) -> np.ndarray:
    """Levels have equal stretches of a coordinate."""
    if isinstance(kind, Categorical | Ordinal):
        numbers = as_columns({"": kind}, [{"": level} for level in kind.levels]).numpy()[:, 0]
        return numbers[(shares * kind.size).astype(int).clip(max=kind.size - 1)]
    if kind.size == np.inf:
        return kind.at(shares).clip(kind.low, kind.high)
    rungs, places = kind.snap(torch.from_numpy(shares)[:, None]).unique(return_inverse=True)
    return np.array([kind.decode([rung]) for rung in rungs.tolist()], dtype=float)[places[:, 0].numpy()]


def _share(kind: Parameter, value: float) -> float:
    if isinstance(kind, Categorical | Ordinal):
        return (kind.levels.index(value) + 0.5) / kind.size
    return kind.encode(value)[0]


def _leaders(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    return points[np.arange(len(points)), values.argmax(1)]


def _highest_apart(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the positions of the points that have no better one nearby, best first."""
    order = np.argsort(-values, kind="stable")
    near = abs(points[order, None] - points[order]).max(-1) < _APART
    return order[~np.tril(near, -1).any(1)]


def _folded(point: np.ndarray) -> np.ndarray:
    return abs(point - 2 * np.round(point / 2))
