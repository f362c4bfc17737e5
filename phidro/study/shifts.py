"""A radius from the shifts that past contexts have shown."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from phidro.divergences import Divergence, as_divergence

_RESAMPLES = 400
_MOST_CELLS = 1000
_PER_CELL = 5  # rows of a typical group


def radius_from_shifts(
    contexts: pd.DataFrame | Iterable[Mapping[str, Any]],
    by: str | Sequence[Any],
    divergence: str | Divergence = "chi2",
    level: float = 0.9,
    bins: int | None = None,
) -> float:
    """Return the radius at which a ball around the other groups would have held a group's contexts.

    Each group's divergence from the rest is estimated, less the part that sampling alone explains. If groups are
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
    """Return each group's divergence from all the others."""
    return np.array([shift(own, counts.sum(0) - own, divergence) for own in counts])


def shift(counts: np.ndarray, reference: np.ndarray, divergence: Divergence) -> float:
    """Return the divergence of one sample from another, less its bias by the bootstrap.

    Each gets one more row, spread as both are together, so that a cell which one lacks by chance is not infinitely far.
    """
    extra, random = (counts + reference) / (counts + reference).sum(), np.random.default_rng(0)
    again = (
        random.multinomial(each.sum(), (each + extra) / (each.sum() + 1), _RESAMPLES) for each in (counts, reference)
    )
    seen = divergence.between(counts + extra, reference + extra).item()
    resampled = divergence.between(*(each + extra for each in again)).median().item()
    return min(max(2 * seen - resampled, 0.0), max(seen, 0.0))
