"""Rows that look mistyped. They are only named: each may be a real disaster, which is what a worst case is about."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from phidro.gp import Family, Input
from phidro.kernels import kernel_matrix
from phidro.space import Numeric
from phidro.space.parameters import Parameter
from phidro.study.history import Ledger
from phidro.study.outcomes import Outcome

_FAR = 0.5  # of an input's range, beyond either end
_IMPOSSIBLE = 0.25  # the same for an outcome; a yield of 110% is an ordinary measurement
_DOUBTFUL, _SURPRISING = 3.5, 6.0  # standard deviations of the prediction from the other rows
_FEWEST = 5  # rows that another is judged against
_BLOCK = 500  # rows that are predicted from each other


def is_far(kind: Parameter, value: Any) -> bool:
    """Return whether a value is so far outside its declared range that it looks mistyped."""
    return isinstance(kind, Numeric) and kind.size > 1 and abs(kind.encode(value)[0] - 0.5) > 0.5 + _FAR


def suspects(
    ledger: Ledger, outcomes: Mapping[str, Outcome], surprising: Mapping[str, list[int]]
) -> dict[int, list[str]]:
    """Return the reasons to doubt rows, by position. ``surprising`` counts among the rows that have an outcome."""
    reasons = defaultdict(list)
    for position, row in enumerate(ledger.rows):
        for name, kind in ledger.kinds.items() if ledger.state(row) != "pending" else ():
            if name in row and is_far(kind, row[name]):
                reasons[position].append(f"{name} {row[name]:g} is far outside its range")
    for name, outcome in outcomes.items():
        values, (low, high) = {position: row[name] for position, row in ledger.having(name).items()}, outcome._range
        inside = [min(max(value, low), high) for value in values.values()] + [
            e for e in (low, high) if abs(e) < math.inf
        ]
        slack = _IMPOSSIBLE * (max(inside, default=0) - min(inside, default=0)) + 4 * (outcome.noise or 0)
        for place, (position, value) in enumerate(values.items()):
            if not low - slack <= value <= high + slack:
                reasons[position].append(f"{name} {value:g} is far outside what it can be")
            elif place in surprising.get(name, ()):
                reasons[position].append(f"{name} {value:g} is far from what the other rows predict")
    return dict(sorted(reasons.items()))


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
