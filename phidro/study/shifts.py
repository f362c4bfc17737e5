"""A radius from the shifts that past contexts have shown."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from pandas.api.types import is_numeric_dtype

from phidro.divergences import Divergence, as_divergence

_SHUFFLES = 199
# How often chance may pass for a shift. One cell or group that did would set the radius; a whole table adds little.
_CHANCE_OF_ONE, _CHANCE_OF_ALL = 0.01, 0.25
_MOST_CELLS = 1000
_PER_CELL = 5  # rows of a typical group; a cell with fewer in all the groups together is rare


def radius_from_shifts(
    contexts: pd.DataFrame | Iterable[Mapping[str, Any]],
    by: str | Sequence[Any],
    divergence: str | Divergence = "chi2",
    level: float = 0.9,
    bins: int | None = None,
) -> float:
    """Return the radius at which a ball around the other groups would have held a group's contexts.

    Each group's divergence from the rest is found, without the part that chance explains. If groups are
    exchangeable, a new one is within the radius with the chance ``level``. Of G groups that can be at most G / (G + 1),
    at which the largest shift is returned.

    Args:
        contexts: A table of past contexts. Every column but ``by`` is a context.
        by: The name of the column with each row's period or site, or those labels themselves.
        divergence: A name or a ``Divergence``, as for ``worst_case``.
        level: The share of groups to cover.
        bins: Into how many equally full bins a column of numbers is cut. By default a typical group has about five
            rows for each combination of bins, and there are 2 to 10. Shifts within a bin are not seen.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
    if divergence == "wasserstein":
        raise ValueError("Shifts are measured by a φ-divergence such as chi2, not by the Wasserstein distance.")
    found = np.sort(shifts(group_counts(contexts, by, bins), as_divergence(divergence)))
    return float(found[min(math.ceil((len(found) + 1) * level - 1e-9), len(found)) - 1])


def group_counts(contexts: Any, by: str | Sequence[Any], bins: int | None) -> np.ndarray:
    """Return how many rows each group has in each cell."""
    table = pd.DataFrame(contexts).reset_index(drop=True)
    if isinstance(by, str) and by not in table:
        raise ValueError(f"There is no column {by!r} to group by; the table has {list(table.columns)}.")
    labels = table.pop(by) if isinstance(by, str) else pd.Series(list(by))
    if len(labels) != len(table) or table.empty or table.isna().any(axis=None) or labels.isna().any():
        raise ValueError("Give at least one column of contexts and a group for each row, with no cell missing.")
    if labels.nunique() < 2 or (size := labels.value_counts().median()) < _PER_CELL:
        raise ValueError(f"Give at least two groups, most of which have {_PER_CELL} rows or more.")
    numbers = [name for name in table if is_numeric_dtype(table[name]) and table[name].nunique() > (bins or 10)]
    if bins is None:
        others = len(table.drop(columns=numbers).assign(one=1).drop_duplicates())
        bins = int(np.clip((size / _PER_CELL / others) ** (1 / max(len(numbers), 1)), 2, 10))
    if bins < 2:
        raise ValueError(f"bins must be 2 or more, got {bins}.")
    for name in numbers:  # equal values stay together, as at a floor
        table[name] = (table[name].rank(method="min") - 1) * bins // len(table)
    cells = table.groupby(list(table.columns), sort=False, observed=True).ngroup()
    if cells.max() >= min(_MOST_CELLS, len(table) / 2):
        raise ValueError(f"The rows fall into {cells.max() + 1} combinations, too many to compare; give fewer columns.")
    return pd.crosstab(pd.factorize(labels)[0], cells).to_numpy()


def shifts(counts: np.ndarray, divergence: Divergence) -> np.ndarray:
    """Return each group's divergence from all the others, once its shares are shrunk towards those of all the rows.

    The shrinking leaves the shares with the variance that is real.
    """
    totals = counts.sum(0)
    expected = np.outer(counts.sum(1), totals) / counts.sum()
    signal = _signal_to_noise(counts, expected)
    shrunk = expected + np.sqrt(signal / (1 + signal)) * (counts - expected)
    return divergence.between(shrunk, totals - shrunk).numpy().clip(min=0) * signal.any(1)


def _signal_to_noise(counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the real variance of each count over that of sampling, by Pearson's χ² beside that of shuffled rows.

    A cell has its own ratio if it stands out or, unless it is rare, if the table does as a whole. A group that stands
    out has at least its own, since one shift among many still groups adds little to any cell's.
    """
    common, sizes = counts.sum(0) >= _PER_CELL, counts.sum(1, keepdims=True)

    def statistics(table: np.ndarray) -> tuple[np.ndarray, ...]:
        squares = (table - expected) ** 2 / expected
        return squares.sum(0), (by_group := squares @ common), by_group.sum(keepdims=True)

    shuffled = scipy.stats.random_table(sizes[:, 0], counts.sum(0), seed=np.random.default_rng(0))
    tables = [statistics(counts), *(statistics(shuffled.rvs()) for _ in range(_SHUFFLES))]
    tests = map(_excess, map(np.array, zip(*tables, strict=True)), [_CHANCE_OF_ONE, _CHANCE_OF_ONE, _CHANCE_OF_ALL])
    (by_cell, cells), (by_group, groups), (_, whole) = tests
    by_cell = by_cell * (cells | (whole & common)) * sizes / sizes.mean()
    return np.maximum(by_cell, np.outer(by_group * groups, common))


def _excess(statistics: np.ndarray, chance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return by what share the first row exceeds the mean of the others, and where chance does not explain that.

    The bar is set by the largest score of each row, so it allows for the number of columns.
    """
    means = statistics[1:].mean(0) + 1e-9
    scores = (statistics - means) / (statistics[1:].std(0) + means / 10)
    bar = np.quantile(scores[1:].max(1), 1 - chance, method="higher")
    return (statistics[0] / means - 1).clip(min=0), scores[0] > bar + 1e-9
