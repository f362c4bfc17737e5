"""Figures with enough digits to be told apart, and few more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

_MOST_DIGITS = 12
_DIGITS_TO_TELL_APART = 2  # figures that differ only beyond so many more are alike


@dataclass(frozen=True)
class Rounding:
    """The decimals of some figures that a reader compares. Tens are -1."""

    decimals: int

    @classmethod
    def of(cls, values: Sequence[float], intervals: Sequence[tuple[float, float]], limit: float | None = None) -> Self:
        """Keep three digits of the middle value, and two of the narrowest interval's width.

        Then add a digit or two if that sets values apart, from each other or from their limit.
        """
        size = max(abs(number) for number in [*values, *(end for interval in intervals for end in interval)]) or 1
        least = size * 10.0 ** (1 - _MOST_DIGITS)  # anything smaller is rounding error
        widths = [high - low for low, high in intervals if high - low > least]
        decimals = _decimals(min(widths, default=size), 2)
        if (middle := sorted(map(abs, values))[len(values) // 2]) > least:
            decimals = max(decimals, min(_decimals(middle, 3), decimals + 2))  # a value near 0 needs no more
        pairs = list(combinations({*values, *([] if limit is None else [limit])}, 2))
        options = range(decimals, decimals + _DIGITS_TO_TELL_APART + 1)
        apart = [pair for pair in pairs if abs(pair[0] - pair[1]) >= 10.0 ** -options[-1]]
        return cls(min(options, key=lambda d: sum(round(first, d) == round(second, d) for first, second in apart)))

    def number(self, value: float) -> str:
        value = round(value, self.decimals) + 0.0  # without a sign on 0
        return f"{value:.{max(self.decimals, 0)}f}" if abs(self.decimals) <= 8 else f"{value:.15g}"

    def estimate(self, value: float, interval: tuple[float, float]) -> str:
        return f"{self.number(value)} [{self.number(interval[0])}, {self.number(interval[1])}]"

    def upper_bound(self, value: float) -> str:
        """Round up, so that a bound stays one and is 0 only if it is 0."""
        unit = 10.0**-self.decimals
        return self.number(math.ceil(value / unit * (1 - 1e-12)) * unit)


def chance(probability: float) -> str:
    """Return a probability that was estimated from samples, and so is never quite 0 or 1."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def share(weight: float) -> str:
    """Return a weight in percent, with two digits of one that is small."""
    return f"{weight:.{max(_decimals(100 * weight, 2), 1) if weight > 1e-8 else 0}%}"


def _decimals(size: float, digits: int) -> int:
    """Return how many show so many digits of a number."""
    return digits - 1 - math.floor(math.log10(size))
