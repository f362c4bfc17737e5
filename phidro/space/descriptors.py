"""From a table that describes levels to the few columns that the model gets. What several columns say counts once."""

import numpy as np
import scipy

_MOST_FEATURES = 16  # each has a length to be fitted
_FAINT = 0.05  # of a column's variance; a component with less hardly moves two levels apart
_STEPS = 10  # enough for a lone column among thousands of copies; more move a group's weight to its noisiest columns


def features_of(table: np.ndarray) -> np.ndarray:
    """Return the leading components of the weighted columns of ``(levels, columns)``, within [0, 1]."""
    table = table[:, np.ptp(table, axis=0) > 0]
    if not table.size:
        return table
    table = _standardised(table) * np.sqrt(_weights(table))
    _, sizes, axes = np.linalg.svd(table, full_matrices=False)
    table = table @ _along_columns(axes[sizes**2 > _FAINT][:_MOST_FEATURES])
    return (table - table.min(0)) / np.ptp(table, axis=0).max()


def _standardised(table: np.ndarray) -> np.ndarray:
    """Return centred columns of length 1, whose products are their correlations."""
    centred = (table - table.mean(0)) / np.ptp(table, axis=0)
    return centred / np.linalg.norm(centred, axis=0)


def _weights(table: np.ndarray) -> np.ndarray:
    """Return weights w under which each column counts about once: sum_k r²_jk w_k is near 1.

    r is the correlation of two columns' values or of their ranks, whichever is stronger. So m copies get 1 / m each,
    any number of mixtures of k factors get about k in all, and no column gets more than 1. Geneticists weigh linked
    markers so (Speed et al., 2012).
    """
    values, ranks = _standardised(table), _standardised(scipy.stats.rankdata(table, axis=0))
    alike, weights = np.maximum((values.T @ values) ** 2, (ranks.T @ ranks) ** 2), np.ones(table.shape[1])
    for _ in range(_STEPS):
        weights /= alike @ weights
    return weights


def _along_columns(axes: np.ndarray) -> np.ndarray:
    """Rotate ``(k, columns)`` axes so that each is near a column or a group of like ones, and return their transpose.

    No distance changes, but the length that the model fits to an axis is then that of one property, not of a mixture.
    The rotation is that of Damle, Minden and Ying (2019).
    """
    pivots = scipy.linalg.qr(axes, mode="r", pivoting=True)[1][: len(axes)]
    return axes.T @ scipy.linalg.polar(axes[:, np.sort(pivots)])[0]
