"""Checks of the radius and the reference weights that users give."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def as_numbers(data: Tensor | ArrayLike) -> Tensor:
    """Return a floating-point tensor as it is, and anything else, such as a list or a pandas object, in float64."""
    if isinstance(data, Tensor):
        return data if data.is_floating_point() else data.double()
    return torch.from_numpy(np.array(data, dtype=float))


def check_radius(radius: float) -> float:
    """Return the radius as a float, or say what is wrong with it."""
    try:
        number = float(radius)
    except (TypeError, ValueError):
        raise ValueError(f"radius must be one number >= 0, got {radius!r}.") from None
    if not number >= 0:
        raise ValueError(f"radius must be a number >= 0, got {number}; use 0 for the plain mean.")
    return number


def normalize_weights(weights: Tensor | Sequence[float] | None, n: int, device: torch.device) -> Tensor:
    """Return relative weights of ``n`` contexts as a float64 distribution; equal weights for ``None``."""
    if n == 0:
        raise ValueError("There are no contexts; give at least one.")
    if weights is None:
        return torch.full((n,), 1 / n, dtype=torch.float64, device=device)
    given = as_numbers(weights).detach().to(device, torch.float64)
    if given.ndim != 1:
        raise ValueError(f"weights has shape {tuple(given.shape)}; give a vector with one weight per context.")
    if len(given) != n:
        raise ValueError(f"weights has {len(given)} entries but there are {n} contexts; give one weight per context.")
    smallest, largest = torch.stack(given.aminmax()).tolist()
    if not (smallest >= 0 and largest < torch.inf):
        raise ValueError("weights has a negative, infinite or NaN entry; give finite weights >= 0.")
    if largest == 0:
        raise ValueError("weights are all zero; give at least one context a positive weight.")
    relative = given / largest
    return relative / relative.sum()
