"""Which of some contexts tell how the rest of a context is distributed, once a part of it is known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from phidro.space import Categorical, Parameter, Row, Space

_PROBES = 256  # rows that are predicted from the others
_SURE = 2.0  # standard errors
_OTHER_LEVEL = 1e9  # a squared distance beyond any between numbers
_QUANTILES = np.linspace(0, 1, 10)[1:-1]


class _Neighbourhood(NamedTuple):
    error: float
    size: int
    names: list[str]


def neighbours(rows: Sequence[Row], weights: Sequence[float], known: Row, space: Space) -> list[bool]:
    """Return whether each row is among those nearest to the known values. Rows that are equally near go together.

    How many to take, and by which of the known contexts, is chosen by how well each row's other contexts are predicted
    from its own neighbours. So a known context that tells nothing about the others leaves all the rows in.
    """
    points, masses = space.encode([*rows, rows[0] | known]).numpy(), np.asarray(weights)
    counted = np.flatnonzero(masses > 0)

    def distances(origins: np.ndarray, names: list[str]) -> np.ndarray:
        return np.sum([_squared_distances(points[:, space.spans[n]], origins, space.parameters[n]) for n in names], 0)

    [away] = distances(np.array([-1]), list(known))[:, counted]
    alike = np.count_nonzero(away < _OTHER_LEVEL)
    others = np.hstack([points[:-1, span] for name, span in space.spans.items() if name not in known])
    if 0 < alike <= 2 and _stand_apart(others[counted], away < _OTHER_LEVEL):
        return (distances(np.array([-1]), list(known))[0] < _OTHER_LEVEL).tolist()
    probes = counted[away.argsort(kind="stable")][: min(alike if alike > 1 else len(away), _PROBES)]
    events = _events(others)

    def best_by(names: list[str]) -> _Neighbourhood:
        return _Neighbourhood(*_cross_validated(distances(probes, names), probes, events, masses), names)

    chosen = best_by(list(known))
    while len(chosen.names) > 1:
        fewer = min(best_by([name for name in chosen.names if name != dropped]) for dropped in chosen.names)
        if fewer.error >= chosen.error:
            break
        chosen = fewer
    [away] = distances(np.array([-1]), chosen.names)
    return (away <= np.sort(away[counted])[chosen.size - 1]).tolist()


def _squared_distances(columns: np.ndarray, origins: np.ndarray, kind: Parameter) -> np.ndarray:
    """Return them from some rows to all but the last, in one context. A number is in its standard deviations."""
    if isinstance(kind, Categorical):
        levels = columns[:, : kind.size].argmax(-1)
        return _OTHER_LEVEL * (levels[origins, None] != levels[:-1])
    squares = ((columns[origins] - columns[:-1, 0]) / (columns[:-1].std() or 1)) ** 2
    return squares.round(9)  # so that the steps on either side of a value are equally near


def _stand_apart(points: np.ndarray, few: np.ndarray) -> bool:
    """Return whether rows too few to cross-validate are further from the rest than any of the rest is from another."""
    if np.count_nonzero(~few) < 2:
        return False
    rest = scipy.spatial.KDTree(points[~few])
    return bool(rest.query(points[few])[0].min() > 2 * rest.query(points[~few], 2)[0].max())


def _events(columns: np.ndarray) -> np.ndarray:
    """Return whether each row is below each of some quantiles of each column. Every column weighs the same."""
    cuts = [np.unique(np.quantile(column, _QUANTILES)) for column in columns.T]
    return np.hstack([(column[:, None] <= its) / len(its) ** 0.5 for column, its in zip(columns.T, cuts, strict=True)])


def _cross_validated(gaps: np.ndarray, probes: np.ndarray, events: np.ndarray, masses: np.ndarray) -> tuple[float, int]:
    """Return the least Brier score of the probes' events, and the largest number of neighbours that gives it.

    Fewer than all the rows count only if they predict better beyond doubt.
    """
    gaps = np.where(masses > 0, gaps, np.inf)
    gaps[np.arange(len(probes)), probes] = np.inf
    ordered, count, weights = np.sort(gaps), int(np.count_nonzero(masses)), masses[probes] / masses[probes].sum()
    if count <= 2:
        return np.inf, count

    def errors(size: int) -> np.ndarray:
        shares = (gaps <= ordered[:, min(size, count - 1) - 1, None]) * masses
        return ((shares @ events / shares.sum(-1, keepdims=True) - events[probes]) ** 2).sum(-1)

    of_all = errors(count)
    best = (weights @ of_all, count)
    for size in np.unique(np.geomspace(2, count, 16).round().astype(int))[::-1].tolist():
        gains = of_all - (its := errors(size))
        doubt = np.linalg.norm(weights * (gains - weights @ gains))
        if weights @ gains > _SURE * doubt and weights @ its < best[0] * (1 - 1e-9):
            best = (weights @ its, size)
    return best
