"""Outcomes that an instrument clips."""

import math
from itertools import permutations
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from phidro.distributions import log_density


class Censored(Distribution):
    """A number from `base` that reads as `low` if it is smaller, and as `high` if it is larger.

    The base is continuous and has a `cdf`. A limit carries the whole probability beyond it.
    """

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support = constraints.real

    def __init__(self, base: Distribution, low: float = -math.inf, high: float = math.inf) -> None:
        if base.event_shape or not low < high:
            raise ValueError("Give a distribution of single numbers and low < high; put Independent around Censored.")
        self.base, self.low, self.high = base, low, high
        super().__init__(base.batch_shape, validate_args=False)

    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        """There is no `rsample`, since its gradient would miss the outcomes that cross a limit."""
        return self.base.sample(sample_shape).clamp(self.low, self.high)

    def icdf(self, value: Tensor) -> Tensor:
        return self.base.icdf(value).clamp(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        result, above = log_density(self.base, value), value >= self.high
        if (clipped := above | (value <= self.low)).any():
            if result.numel() > 2 * self.batch_shape.numel():  # many values share each distribution's two tails
                high, low = (self._log_tail(value.new_tensor(end), side) for end, side in self._ends(above))
                tails = high.where(above, low)
            else:
                tails = self._log_tail(value, above)
            result = tails.where(clipped, result)
        return result.where((self.low <= value) & (value <= self.high), -torch.inf)

    def _ends(self, like: Tensor) -> list[tuple[float, Tensor]]:
        """An end at infinity is never reached, and the other stands in for it, so that gradients stay finite."""
        high, low = (end if math.isfinite(end) else other for end, other in permutations((self.high, self.low)))
        return [(high, like.new_tensor(True)), (low, like.new_tensor(False))]

    def _log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        if type(self.base) is Normal:  # its cdf rounds to 0 or 1 a few standard deviations out
            return torch.special.log_ndtr((value - self.base.loc) / self.base.scale * (1 - 2 * above.int()))
        below = self.base.cdf(value)
        return (1 - below).where(above, below).clamp(min=torch.finfo(below.dtype).tiny).log()
