"""The distribution of one context, and where to place nodes on it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_RAREST = 1e-15  # a tail lighter than this joins its last value, which leaves room above the solver's limit


@dataclass(frozen=True)
class Marginal:
    """One context's distinct values, ascending, and their masses."""

    values: Tensor
    masses: Tensor

    @classmethod
    def of(cls, values: Tensor, masses: Tensor) -> "Marginal":
        """Merge repeats, and end each tail where it becomes too rare."""
        values, position = values.unique(return_inverse=True)
        masses = position.bincount(masses)
        first, after = (int((its.cumsum(0) < _RAREST).sum()) for its in (masses, masses.flip(0)))
        position = torch.arange(len(values)).clamp(first, len(values) - 1 - after) - first
        return cls(values[first : len(values) - after], position.bincount(masses))

    @cached_property
    def standard(self) -> Tensor:
        """The values less their median, in units that are the standard deviation of a normal context."""
        low, middle, high = torch.searchsorted(self.masses.cumsum(0), self.masses.new_tensor([0.16, 0.5, 0.84]))
        low, high = min(low, max(middle - 1, 0)), max(high, min(middle + 1, len(self.values) - 1))
        return (2 * (self.values - self.values[middle]) / (self.values[high] - self.values[low])).nan_to_num(0.0)

    @cached_property
    def scores(self) -> Tensor:
        """The standard values, drawn in where a tail is heavier than a normal one."""
        beyond = self.masses.cumsum(0).minimum(self.masses.flip(0).cumsum(0).flip(0))
        limit = -torch.special.ndtri(beyond.clamp(max=0.16))
        return self.standard.clamp(-limit, limit)

    @cached_property
    def piled(self) -> Tensor:
        """Whether probability piles up on each end, as it does where a tail is cut."""
        padded = torch.nn.functional.pad(self.masses, (2, 2))
        return self.masses[[0, -1]] > 8 * padded[[3, -4]] + 100 * _RAREST

    def nodes(self, n: int, even: float) -> Tensor:
        """Return n values, ascending. The share ``even`` of them is spread over the range, and the rest by mass."""
        cumulative, levels = self.masses.cumsum(0), (torch.arange(n, dtype=torch.float64) + 0.5) / n
        if even == 0 or len(self.values) == 1:
            return self.values[torch.searchsorted(cumulative, levels)]
        room = torch.gradient((self.standard / 5).asinh())[0]  # logarithmic far out, lest a heavy tail take all
        room[[0, -1]] += 0.04 * room.sum() * self.piled  # a pile stands for a whole tail
        chances = self.masses.lerp(room / room.sum(), even)
        position = torch.searchsorted(chances.cumsum(0), levels)
        nodes = self.values[position]
        if self.values.frac().any():  # snapping to the table would make the gaps uneven, and so the weights
            smooth = interpolate(chances.cumsum(0) - chances / 2, self.values, levels)
            nodes = nodes.where(chances[position] > 0.5 / n, smooth)
        nodes[[0, -1]] = self.values[[0, -1]]
        return nodes

    def onto(self, knots: Tensor) -> Tensor:
        """Return the masses of distinct knots, if each value shares its own between the two around it."""
        below, above, share = _between(knots, self.values)
        return below.bincount(self.masses * (1 - share), len(knots)) + above.bincount(self.masses * share, len(knots))


def _between(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the knots below and above each value, and how far it lies towards the upper one."""
    above = torch.searchsorted(knots, values.contiguous()).clamp(max=len(knots) - 1)
    below = (above - 1).clamp(min=0)
    return below, above, ((values - knots[below]) / (knots[above] - knots[below])).nan_to_num(0.0).clamp(0, 1)


def interpolate(knots: Tensor, heights: Tensor, values: Tensor) -> Tensor:
    """Return the piecewise linear function through ``heights``, ``(len(knots), ...)``, at each value."""
    below, above, share = _between(knots, values)
    return heights[below].lerp(heights[above], share.view(-1, *[1] * (heights.ndim - 1)))
