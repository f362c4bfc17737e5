"""Rows that look mistyped. They are only named: each may be a real disaster, which is what a worst case is about."""

from collections.abc import Mapping

import torch
from torch import Tensor

from phidro.gp import Family, Input
from phidro.kernels import kernel_matrix
from phidro.space import Categorical, Parameter, Row
from phidro.study.history import Ledger

_FAR = 0.5  # of an input's range, beyond either end
_DOUBTFUL, _SURPRISING = 3.5, 6.0  # standard deviations of the prediction from the other rows
_FEWEST = 5  # rows that another is judged against
_BLOCK = 500  # rows that are predicted from each other


def suspects(ledger: Ledger, surprising: list[int]) -> list[int]:
    """Return the positions of the rows with far inputs, and of the given ones among those that are finished."""
    outcomes = [row[ledger.outcome] for row in ledger.rows]
    finished = [position for position, outcome in enumerate(outcomes) if isinstance(outcome, float)]
    far = [i for i, row in enumerate(ledger.rows) if outcomes[i] is not None and far_inputs(row, ledger.kinds)]
    return sorted({*far, *(finished[position] for position in surprising)})


def far_inputs(row: Row, kinds: Mapping[str, Parameter]) -> list[str]:
    """Return the names of a row's values that lie far outside their ranges."""
    numbers = {name: kind for name, kind in kinds.items() if name in row and not isinstance(kind, Categorical)}
    return [name for name, kind in numbers.items() if abs(kind.encode(row[name])[0] - 0.5) > 0.5 + _FAR]


def surprising_outcomes(inputs: list[Input], points: Tensor, outcomes: Tensor) -> list[int]:
    """Return the rows whose outcomes the others cannot explain, by leave-one-out. Large outcomes are good.

    Such rows also distort the hyperparameters. So a first pass finds the doubtful ones, and these are judged by a GP
    that was fitted without them.
    """
    absurd = _penalties(outcomes)
    usual = torch.tensor(sorted(set(range(len(points))) - set(absurd)), device=points.device)
    found, n_blocks = list[int](), -(-len(usual) // _BLOCK)
    for threshold in (_DOUBTFUL, _SURPRISING):
        kept = sorted(set(usual.tolist()) - set(found))
        others = outcomes[kept] - outcomes[kept].median()
        family = Family(inputs, points[kept], (others - others.mean()) / others.std(correction=0).clamp(min=1e-300))
        (terms, noise, _), found = family.parts(family.mode().z), []
        for rows in (usual[block::n_blocks] for block in range(n_blocks)):
            covariance = kernel_matrix(terms, points[rows], points[rows])
            covariance.diagonal().add_(noise)
            found += rows[_outliers(covariance, outcomes[rows] - outcomes[rows].median(), threshold)].tolist()
        if not found:
            break
    return sorted(absurd + found)


def _penalties(outcomes: Tensor) -> list[int]:
    """Return the rows, however many, that are far larger and far worse than all the rest."""
    values = outcomes.unique().tolist()
    for count in range(len(values) - 1, 0, -1):
        penalty, worst, best = values[count - 1], values[count], values[-1]
        size = max(abs(worst), abs(best)) or 1
        apart = worst - penalty > 100 * (best - worst or size) and abs(penalty) > 5 * size
        if apart and (count <= 3 or abs(penalty) > 1e9 * max(size, 1)):  # many values that shrink to 0 are a slope
            return (outcomes <= penalty).nonzero()[:, 0].tolist()
    return []


def _outliers(covariance: Tensor, outcomes: Tensor, threshold: float) -> list[int]:
    """Remove the most surprising row again and again, and return those up to the last that was beyond the threshold.

    Several wrong rows can hide each other, so it goes on past one that is not (Rosner, 1983). The scale of the
    covariance is estimated anew from the rows that are left.
    """
    precision, y = torch.cholesky_inverse(torch.linalg.cholesky(covariance)), outcomes.clone()
    misses_among_all = precision @ y / precision.diagonal()
    left, removed, found, misses = torch.ones_like(y, dtype=torch.bool), list[int](), 0, y
    for n in range(len(y) - 1, max(len(y) - 1 - len(y) // 4, _FEWEST - 1), -1):
        alpha = precision @ y
        row = int((alpha.square() / precision.diagonal()).where(left, -1).argmax())
        miss, variance = alpha[row] / precision[row, row], 1 / precision[row, row]
        precision.addr_(-variance * precision[row], precision[row].clone())
        left[row], y[row] = False, 0
        removed.append(row)
        alpha, spread = precision @ y, y[left].max() - y[left].min()
        deviation = (variance * (y @ alpha / n).clamp(min=0)).sqrt()
        # A miss that is small beside the spread of the outcomes is a kink that the kernel cannot follow.
        if spread > 0 and miss.abs() > threshold * deviation.clamp(min=0.05 * spread):
            found, misses = len(removed), outcomes - covariance @ alpha
        elif miss.abs() < 2 * deviation and len(removed) > found + 10:
            break
    # Rows that bear each other out, as along a cliff, are no mistakes.
    return [row for row in removed[:found] if misses_among_all[row].abs() > 0.7 * misses[row].abs()]
