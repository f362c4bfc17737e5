"""Outcomes that the other rows cannot explain. They are only named, and count like any other."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from phidro.batches import take
from phidro.gp.batched import kernel_between
from phidro.surrogate.base import Observations
from phidro.surrogate.default import DefaultPosterior

_DOUBTFUL, _SURPRISING = 3.5, 6.0  # standard deviations of the prediction from the other rows
_FEWEST = 5  # rows that another is judged against
_BLOCK = 500  # rows that are predicted from each other


def surprising_rows(observations: Observations) -> list[list[int]]:
    """Return each study's rows whose outcomes the others cannot explain, by leave-one-out.

    Such rows also distort the hyperparameters. So a first pass finds the doubtful ones, and these are judged by a GP
    that was fitted without them.
    """
    absurd = [_penalties(outcomes) for outcomes in observations.sign * observations.outcomes.numpy()]
    usual = {study: np.delete(np.arange(observations.points.shape[1]), rows) for study, rows in enumerate(absurd)}
    doubtful = _beyond(_DOUBTFUL, observations, usual, usual)
    others = {study: np.setdiff1d(usual[study], rows) for study, rows in doubtful.items() if rows}
    found = _beyond(_SURPRISING, observations, usual, others)
    return [sorted(rows + found.get(study, [])) for study, rows in enumerate(absurd)]


def _beyond(
    threshold: float, observations: Observations, judged: dict[int, np.ndarray], fitted: dict[int, np.ndarray]
) -> dict[int, list[int]]:
    """Return the outliers among some rows of some studies, under GPs that are fitted to others."""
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
            centred = (outcomes - outcomes.median(-1, keepdim=True).values).numpy()
            for study, its, covariance, y in zip(studies, some_rows, covariances.cpu().numpy(), centred, strict=True):
                found[study] += its[_outliers(covariance, y, threshold)].tolist()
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


def _outliers(covariance: np.ndarray, outcomes: np.ndarray, threshold: float) -> list[int]:
    """Remove the most surprising row again and again, and return those up to the last that was beyond the threshold.

    Several wrong rows can hide each other, so it goes on past one that is not (Rosner, 1983). The scale of the
    covariance is estimated anew from the rows that are left.
    """
    precision, y = np.linalg.inv(covariance), outcomes.copy()
    misses_among_all = precision @ y / precision.diagonal()
    left, removed, found, misses = np.ones(len(y), dtype=bool), list[int](), 0, y
    for n in range(len(y) - 1, max(len(y) - 1 - len(y) // 4, _FEWEST - 1), -1):
        alpha = precision @ y
        row = int(np.flatnonzero(left)[(alpha[left] ** 2 / precision.diagonal()[left]).argmax()])
        miss, variance = alpha[row] / precision[row, row], 1 / precision[row, row]
        precision -= np.outer(variance * precision[row], precision[row])
        left[row], y[row] = False, 0
        removed.append(row)
        alpha, spread = precision @ y, y[left].max() - y[left].min()
        deviation = max(variance * (y @ alpha) / n, 0) ** 0.5
        # A miss that is small beside the spread of the outcomes is a kink that the kernel cannot follow.
        if spread > 0 and abs(miss) > threshold * max(deviation, 0.05 * spread):
            found, misses = len(removed), outcomes - covariance @ alpha
        elif abs(miss) < 2 * deviation and len(removed) > found + 10:
            break
    # Rows that bear each other out, as along a cliff, are no mistakes.
    return [row for row in removed[:found] if abs(misses_among_all[row]) > 0.7 * abs(misses[row])]
