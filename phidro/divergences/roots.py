"""A batched bracketing root finder."""

from collections.abc import Callable

import torch
from torch import Tensor

_WIDTH = 2e-14  # relative; wide enough that both ends of a collapsed bracket are distinct floats
_MAX_STEPS = 200  # bisection alone needs about 55


def bracket_root(residual: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Shrink brackets around the roots of an increasing, possibly discontinuous function (Chandrupatla, 1997).

    Returns two points per entry: either side of the root, or twice the same one where its residual is exactly 0 or
    the root lies beyond that end.
    """
    at_lower, at_upper = residual(lower), residual(upper)
    newest, at_newest = torch.where(at_upper <= 0, upper, lower), at_lower
    opposite, at_opposite = torch.where((at_lower >= 0) & (at_upper > 0), lower, upper), at_upper
    fraction = torch.full_like(lower, 0.5)
    for _ in range(_MAX_STEPS):
        margin = _WIDTH * (1 + newest.abs()) / (opposite - newest).abs()
        active = margin < 0.5
        if not active.any():
            break
        trial = torch.where(active, newest + fraction.clamp(margin, 1 - margin) * (opposite - newest), newest)
        at_trial = residual(trial)
        crossed = active & ((at_trial > 0) != (at_newest > 0))
        dropped, at_dropped = torch.where(crossed, opposite, newest), torch.where(crossed, at_opposite, at_newest)
        opposite, at_opposite = torch.where(crossed, newest, opposite), torch.where(crossed, at_newest, at_opposite)
        newest, at_newest, opposite = trial, at_trial, torch.where(at_trial == 0, trial, opposite)

        # Inverse quadratic interpolation where it is monotone across the bracket, else bisection.
        position = (newest - opposite) / (dropped - opposite)
        level = (at_newest - at_opposite) / (at_dropped - at_opposite)
        monotone = (level.square() < position) & ((1 - level).square() < 1 - position)
        first = at_newest / (at_opposite - at_newest) * at_dropped / (at_opposite - at_dropped)
        second = at_newest / (at_dropped - at_newest) * at_opposite / (at_dropped - at_opposite)
        fraction = torch.where(monotone, first + (dropped - newest) / (opposite - newest) * second, 0.5)
    return torch.minimum(newest, opposite), torch.maximum(newest, opposite)
