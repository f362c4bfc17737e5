"""The asymptotic confidence radii, how often they cover by simulation, and how many samples they need.

No sample size is enough for every truth: a context that is rare enough stays unseen. The sizes here are those that
suffice for two stated truths, a long tail of bad values and contexts of uneven probability.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import scipy
import torch

from phidro.divergences import Divergence, worst_case

TOLERATED_MISSES = 1.2  # times the stated rate, so a 95% rule must cover 94%
HIGHEST_LEVEL = 0.99  # rarer misses would take minutes to count
_EXPECTED_MISSES = 500  # the tolerance is then over four standard errors, so a sound rule does not fail by chance
_VALUE_SIZES = (10, 20, 30, 50, 100, 200, 300, 500, 1000, 2000, 5000)
_SIZES_PER_CONTEXT = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 10_000)
_BLOCK = 2**18  # entries simulated at once

Sampler = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def curvature(divergence: Divergence) -> float | None:
    """Return phi''(1), or ``None`` if it is not a positive number, as at the kink of tv."""
    steps = torch.tensor([2**-11, 2**-12], dtype=torch.float64, device="cpu")
    coarse, fine = ((divergence.phi(1 + steps) + divergence.phi(1 - steps)) / steps**2).tolist()
    return (4 * fine - coarse) / 3 if fine > 0 and math.isclose(coarse, fine, rel_tol=1e-2) else None


def value_radius(divergence: Divergence, samples: int, level: float) -> float:
    """Return phi''(1) χ²(1, 2 level - 1) / 2n, whose worst case is a lower confidence bound as n grows."""
    return _chi_square_radius(divergence, samples, 2 * level - 1, degrees=1)


def distribution_radius(divergence: Divergence, samples: int, contexts: int, level: float) -> float:
    """Return phi''(1) χ²(m - 1, level) / 2n, whose ball is a confidence region as n grows."""
    return _chi_square_radius(divergence, samples, level, degrees=contexts - 1)


def long_bad_tail(generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Draw values of mean 0 and skewness -2: one minus an exponential."""
    return 1 - generator.exponential(size=shape)


def uneven_contexts(contexts: int) -> np.ndarray:
    """Return probabilities that rise evenly, the largest five times the smallest."""
    weights = np.linspace(1, 5, contexts)
    return weights / weights.sum()


def value_coverage(
    divergence: Divergence, radius: float, samples: int, truth: Sampler, trials: int, seed: int = 0
) -> float:
    """Return the share of samples whose worst case is at most the true mean. ``truth`` draws values of mean 0."""
    generator, missed = np.random.default_rng(seed), 0
    for rows in _blocks(trials, samples):
        values = truth(generator, (rows, samples))
        hopeful = torch.from_numpy(values[values.mean(-1) > 0])  # a worst case never exceeds the sample's mean
        missed += int((worst_case(hopeful, divergence, radius).value > 0).sum())
    return 1 - missed / trials


def distribution_coverage(
    divergence: Divergence, radius: float, samples: int, truth: np.ndarray, trials: int, seed: int = 0
) -> float:
    """Return the share of samples from the probabilities ``truth`` whose ball holds ``truth``."""
    generator, covered = np.random.default_rng(seed), 0
    for rows in _blocks(trials, len(truth)):
        empirical = torch.from_numpy(generator.multinomial(samples, truth, rows) / samples)
        covered += int((divergence._between(torch.from_numpy(truth), empirical) <= radius).sum())
    return covered / trials


@lru_cache
def samples_to_cover_value(divergence: Divergence, level: float) -> int | None:
    """Return the first round sample size at which ``value_radius`` delivers on a long bad tail, if any."""
    for samples in _VALUE_SIZES:
        radius = value_radius(divergence, samples, level)
        if _delivers(value_coverage(divergence, radius, samples, long_bad_tail, _trials(level)), level):
            return samples
    return None


@lru_cache
def samples_to_cover_distribution(divergence: Divergence, contexts: int, level: float) -> int | None:
    """Return the round sample size from which ``distribution_radius`` delivers on uneven contexts, if any.

    The search runs downwards: a bounded divergence covers at tiny sizes, where its ball holds everything, then fails.
    """
    enough, truth = None, uneven_contexts(contexts)
    for samples in (contexts * each for each in reversed(_SIZES_PER_CONTEXT)):
        radius = distribution_radius(divergence, samples, contexts, level)
        if not _delivers(distribution_coverage(divergence, radius, samples, truth, _trials(level)), level):
            break
        enough = samples
    return enough


def _chi_square_radius(divergence: Divergence, samples: int, probability: float, degrees: int) -> float:
    if (second_derivative := curvature(divergence)) is None:
        raise ValueError(f"A χ² radius needs phi''(1) > 0, which {type(divergence).__name__} does not have.")
    return second_derivative * 2 * float(scipy.special.gammaincinv(degrees / 2, probability)) / (2 * samples)


def _delivers(coverage: float, level: float) -> bool:
    return 1 - coverage <= TOLERATED_MISSES * (1 - level)


def _trials(level: float) -> int:
    return round(_EXPECTED_MISSES / (1 - level))


def _blocks(trials: int, width: int) -> Iterator[int]:
    size = max(_BLOCK // width, 1)
    return (min(size, trials - start) for start in range(0, trials, size))
