"""Outcomes that an instrument clips."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from phidro.design.model.rescue import NoGradientError
from phidro.distributions import defined_by, log_density


class Censored(Distribution):
    """A number from `base` that reads as `low` if it is smaller, and as `high` if it is larger.

    The base is continuous and has a `cdf`. A limit carries the whole probability beyond it. It may depend on the
    design, as the end of a follow-up does, but not on theta.
    """

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support = constraints.real

    def __init__(self, base: Distribution, low: Tensor | float = -math.inf, high: Tensor | float = math.inf) -> None:
        if base.event_shape or not (ordered.all() if isinstance(ordered := low <= high, Tensor) else ordered):
            raise ValueError("Give a distribution of single numbers and low <= high; put Independent around Censored.")
        if defined_by(base, "cdf") is Distribution:
            raise TypeError(f"Censored needs the cdf of its base, which torch's {type(base).__name__} lacks.")
        shapes = [end.shape for end in (low, high) if isinstance(end, Tensor)]
        self.base = base.expand(torch.broadcast_shapes(base.batch_shape, *shapes)) if shapes else base
        self.low, self.high = low, high
        super().__init__(self.base.batch_shape, validate_args=False)

    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        """There is no `rsample`, since its gradient would miss the outcomes that cross a limit."""
        return self._clipped(self.base.sample(sample_shape)).detach()

    def icdf(self, value: Tensor) -> Tensor:
        return self._clipped(self.base.icdf(value))

    def log_prob(self, value: Tensor) -> Tensor:
        if torch.is_grad_enabled() and any(
            isinstance(end, Tensor) and end.requires_grad for end in (self.low, self.high)
        ):
            raise NoGradientError("A limit of Censored moves with the design, which autograd cannot see.")
        result = log_density(self.base, value)
        for end, sign, clipped in (self.low, 1, value <= self.low), (self.high, -1, value >= self.high):
            if clipped.any():
                tail = self._log_tail(torch.as_tensor(end, dtype=value.dtype, device=value.device), sign)
                result = tail.where(clipped, result)
        return result if (inside := self._clipped(value) == value).all() else result.where(inside, -torch.inf)

    def _clipped(self, value: Tensor) -> Tensor:
        return value.clamp(min=self.low).clamp(max=self.high)  # type: ignore[arg-type]

    def _log_tail(self, end: Tensor, sign: int) -> Tensor:
        """Return the log-probability below a limit, or above it if the sign is -1."""
        if type(self.base) is Normal:  # its cdf rounds to 0 or 1 a few standard deviations out
            return torch.special.log_ndtr(sign * (end - self.base.loc) / self.base.scale)
        tail = self.base.cdf(end) if sign > 0 else 1 - self.base.cdf(end)
        return tail.clamp(min=torch.finfo(tail.dtype).tiny).log()


class Sliding(Censored):
    """Censored outcomes whose draws between the limits carry a gradient, at a fixed quantile of that part.

    What that leaves out is the chance of each of the three parts, so a score-function term needs only `log_part`. That
    is far less noisy than one of the whole density.
    """

    has_rsample = True

    def rsample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        y = self.sample(sample_shape)
        (below, mass), density = self._middle(y), log_density(self.base, y).detach().exp()
        share = (self.base.cdf(y) - below) / mass
        between = (self.low < y) & (y < self.high) & (mass > 1e-6) & (density > 0)
        return y - (share - share.detach()) * (mass.detach() / density).where(between, 0)

    def log_part(self, value: Tensor) -> Tensor:
        """Return the log-probability of being at the lower limit, between the two or at the upper, as the value is."""
        return self._middle(value)[1].log().where((self.low < value) & (value < self.high), self.log_prob(value))

    def _middle(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities below the lower limit and between the two."""
        ends = (torch.as_tensor(end, dtype=like.dtype, device=like.device) for end in (self.low, self.high))
        low, high = (self.base.cdf(end) if end.isfinite().all() else (end > 0).to(like) for end in ends)
        return low, (high - low).clamp(min=1e-12)
