"""Outcomes that the other rows cannot explain. They are only named, and count like any other."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from phidro.batches import take
from phidro.gp.batched import kernel_between
from phidro.surrogate.base import Observations
from phidro.surrogate.default import DefaultPosterior

_DOUBTFUL, _SURPRISING = 3.5, 6.0  # standard deviations of the prediction from the other rows
_FEWEST = 5  # rows that another is judged against
_APART = 3  # the largest of log-normal outcomes is seldom so many times the next
_ENDS = (0, 0.05, 0.95, 1)  # the quantiles at which outcomes may pile up; a wrong sign lies beyond the pile
_WIDTHS = (0.02, 0.1, 0.25, 0.5, 0.9)  # the quantiles of the distance from there at which a logarithm may take over
_BLOCK = 500  # rows that are predicted from each other


def surprising_rows(observations: Observations) -> list[list[int]]:
    """Return each study's rows whose outcomes the others cannot explain, by leave-one-out.

    Such rows also distort the hyperparameters. So a first pass finds the doubtful ones, and these are judged by a GP
    that was fitted without them.
    """
    absurd = [[*{*_penalties(y), *_wrong_signs(y)}] for y in observations.sign * observations.outcomes.numpy()]
    usual = {study: np.delete(np.arange(observations.points.shape[1]), rows) for study, rows in enumerate(absurd)}
    doubtful = _named(partial(_outliers, scale=_Scale(), threshold=_DOUBTFUL), observations, usual, usual)
    others = {study: np.setdiff1d(usual[study], rows) for study, rows in doubtful.items() if rows}
    found = _named(_mistakes, observations, usual, others)
    return [sorted(rows + found.get(study, [])) for study, rows in enumerate(absurd)]


def _named(
    test: Callable[[np.ndarray, np.ndarray], list[int]],
    observations: Observations,
    judged: dict[int, np.ndarray],
    fitted: dict[int, np.ndarray],
) -> dict[int, list[int]]:
    """Return those of some rows of some studies that a test names, under GPs that are fitted to others."""
    groups, found = defaultdict(list), {study: list[int]() for study in fitted}
    for study, rows in fitted.items():
        groups[len(rows), len(judged[study])].append(study)
    for (_, count), studies in groups.items():
        some = observations.of_studies(studies)
        kept, every = (torch.from_numpy(np.stack([rows[study] for study in studies])) for rows in (fitted, judged))
        part = replace(some, points=take(some.points, kept), outcomes=take(some.outcomes, kept), refit_every=1)
        part = replace(part, deviation=None, memories=[{} for _ in studies])
        kernel, n_blocks = DefaultPosterior(part, smoothnesses=(2.5,), warped=False).kernel, -(-count // _BLOCK)
        for some_rows in (every[:, block::n_blocks] for block in range(n_blocks)):
            points, outcomes = take(some.points, some_rows).to(some.device), take(some.outcomes, some_rows)
            covariances = kernel_between(kernel, points, points)
            covariances.diagonal(dim1=1, dim2=2).add_(kernel.hyperparameters.noise[:, 0])
            each = zip(studies, some_rows.numpy(), covariances.cpu().numpy(), outcomes.numpy(), strict=True)
            for study, its, covariance, y in each:
                found[study] += its[test(covariance, y)].tolist()
    return found


def _penalties(outcomes: np.ndarray) -> list[int]:
    """Return the rows, however many, that are far larger and far worse than all the rest."""
    values = np.unique(outcomes).tolist()
    for count in range(len(values) - 1, 0, -1):
        penalty, worst, best = values[count - 1], values[count], values[-1]
        size = max(abs(worst), abs(best)) or 1
        apart = worst - penalty > 100 * (best - worst or size) and abs(penalty) > 5 * size
        if apart and (count <= 3 or abs(penalty) > 1e9 * max(size, 1)):  # many values that shrink to 0 are a slope
            return np.flatnonzero(outcomes <= penalty).tolist()
    return []


def _wrong_signs(outcomes: np.ndarray) -> list[int]:
    """Return the few rows of an ordinary size that lie on the other side of a pile of zeros from all the rest."""
    odd, usual = sorted((np.flatnonzero(outcomes < 0), np.flatnonzero(outcomes > 0)), key=len)
    if not 0 < len(odd) <= min(3, len(usual) // _FEWEST) or (outcomes == 0).mean() < 0.25:
        return []
    return odd[abs(outcomes[odd]) > 0.3 * np.median(abs(outcomes[usual]))].tolist()


def _mistakes(covariance: np.ndarray, outcomes: np.ndarray) -> list[int]:
    """Return the outliers that the long tail of a skewed outcome does not account for.

    Mistakes are few, so the scale is chosen without an eighth of the rows at most. A logarithm also shrinks a slipped
    decimal point in the tail, which therefore counts if it stands apart from all the rest.
    """
    if not (rows := _outliers(covariance, outcomes, _Scale(), _SURPRISING)):
        return []
    few = max(3, len(outcomes) // 8)
    others = np.delete(np.arange(len(outcomes)), rows[:few])
    scale = _likeliest_scale(covariance[np.ix_(others, others)], outcomes[others])
    apart = set(rows) & {*_apart(outcomes, few), *_apart(-outcomes, few)}
    return [*apart.union(_outliers(covariance, outcomes, scale, _SURPRISING))]


def _apart(outcomes: np.ndarray, most: int) -> list[int]:
    """Return the rows of the largest few outcomes, if they are several times as far above the median as the next."""
    order = np.argsort(-outcomes)[: most + 1]
    heights = outcomes[order] - np.median(outcomes)
    gaps = np.flatnonzero(heights[:-1] > _APART * heights[1:])
    return order[: gaps.max(initial=-1) + 1].tolist()


class _Scale(NamedTuple):
    """width asinh((y - end) / width), which is even near an end where outcomes pile up and logarithmic far from it."""

    end: float = 0.0
    width: float | None = None  # without one, outcomes stay as they are

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return y if self.width is None else self.width * np.arcsinh((y - self.end) / self.width)

    def slope(self, y: np.ndarray) -> np.ndarray:
        return np.ones_like(y) if self.width is None else self.width / np.hypot(y - self.end, self.width)

    def inverse(self, g: np.ndarray) -> np.ndarray:
        return g if self.width is None else self.end + self.width * np.sinh(np.clip(g / self.width, -200, 200))


def _likeliest_scale(covariance: np.ndarray, outcomes: np.ndarray) -> _Scale:
    """Return the scale on which the outcomes are most like a draw with this covariance, as Box and Cox (1964) do."""
    values, precision = np.unique(outcomes), np.linalg.inv(covariance)
    if len(values) == 1:
        return _Scale()

    def misfit(scale: _Scale) -> float:
        g = scale(outcomes)
        g = g - np.median(g)
        return np.log(g @ precision @ g) / 2 - np.log(scale.slope(outcomes)).mean()

    ends = np.quantile(outcomes, _ENDS, method="nearest")
    skewed = [_Scale(end, width) for end in ends for width in np.quantile(abs(values[values != end] - end), _WIDTHS)]
    return min([_Scale(), *skewed], key=misfit)


def _outliers(covariance: np.ndarray, outcomes: np.ndarray, scale: _Scale, threshold: float) -> list[int]:
    """Remove the most surprising row again and again, and return those up to the last that was beyond the threshold.

    Several wrong rows can hide each other, so it goes on past one that is not (Rosner, 1983). The size of the
    covariance is estimated anew from the rows that are left. A pile of equal outcomes, such as zeros, says nothing of
    how the others scatter, and counts as one row.
    """
    scaled = scale(outcomes)
    centred = scaled - np.median(scaled)
    precision, y = np.linalg.inv(covariance), centred.copy()
    misses_among_all = precision @ y / precision.diagonal()
    left, removed, found, misses = np.ones(len(y), dtype=bool), list[int](), 0, y
    for n in range(len(y) - 1, max(len(y) - 1 - len(y) // 4, _FEWEST - 1), -1):
        alpha = precision @ y
        row = int(np.flatnonzero(left)[(alpha[left] ** 2 / precision.diagonal()[left]).argmax()])
        miss, variance = alpha[row] / precision[row, row], 1 / precision[row, row]
        precision -= np.outer(variance * precision[row], precision[row])
        left[row], y[row] = False, 0
        removed.append(row)
        alpha, spread = precision @ y, np.ptp(outcomes[left])
        piled = np.unique(outcomes[left], return_counts=True)[1].max()
        deviation = max(variance * (y @ alpha) / (n - piled + 1), 0) ** 0.5
        # A miss that is small beside the spread of the outcomes is a kink that the kernel cannot follow.
        large = abs(outcomes[row] - scale.inverse(scaled[row] - miss)) > threshold * 0.05 * spread > 0
        if large and abs(miss) > threshold * deviation:
            found, misses = len(removed), centred - covariance @ alpha
        elif abs(miss) < 2 * deviation and len(removed) > found + 10:
            break
    # Rows that bear each other out, as along a cliff, are no mistakes.
    return [row for row in removed[:found] if abs(misses_among_all[row]) > 0.7 * abs(misses[row])]
