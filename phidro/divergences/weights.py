"""Numbers and relative weights as a user gives them, turned into tensors and distributions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def as_numbers(data: Tensor | ArrayLike) -> Tensor:
    """Return a floating-point tensor as it is, and anything else, such as a list or a pandas object, in float64."""
    if isinstance(data, Tensor):
        return data if data.is_floating_point() else data.double()
    return torch.from_numpy(np.array(data, dtype=float))


def normalize_weights(
    weights: Tensor | Sequence[float] | None, n: int, device: torch.device, by_row: bool = False
) -> Tensor:
    """Return relative weights of ``n`` contexts as a float64 distribution; equal weights for ``None``."""
    if n == 0:
        raise ValueError("There are no contexts; give at least one.")
    if weights is None:
        return torch.full((n,), 1 / n, dtype=torch.float64, device=device)
    given = as_numbers(weights).to(device, torch.float64)
    if given.ndim != 1 and not (by_row and given.shape[-1:] == (n,)):
        raise ValueError(f"weights has shape {tuple(given.shape)}; give a vector with one weight per context.")
    if given.shape[-1] != n:
        raise ValueError(f"weights has {len(given)} entries but there are {n} contexts; give one weight per context.")
    return _normalize_rows(given if by_row else given.detach(), "weights")


def normalize_pair(weights: Tensor | ArrayLike, reference: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
    """Return two batches of relative weights on the same contexts as distributions of one dtype, on one device."""
    q, p = as_numbers(weights), as_numbers(reference)
    batches = zip(q.shape[-2::-1], p.shape[-2::-1], strict=False)
    if not (q.ndim and p.ndim and q.shape[-1] == p.shape[-1] > 0 and all(a == b or 1 in (a, b) for a, b in batches)):
        raise ValueError(
            f"weights has shape {tuple(q.shape)} and reference has shape {tuple(p.shape)}; give each one weight per "
            "context in its last dimension, and leading dimensions that broadcast."
        )
    device, dtype = p.device if q.is_cpu else q.device, torch.promote_types(q.dtype, p.dtype)
    return _normalize_rows(q.to(device, dtype), "weights"), _normalize_rows(p.to(device, dtype), "reference weights")


def _normalize_rows(weights: Tensor, name: str) -> Tensor:
    """Scale each row to sum to 1. Dividing by its largest first prevents overflow."""
    if weights.numel() == 0:
        return weights
    relative = weights / opaque(partial(_largest, name), weights)
    return relative / relative.sum(-1, keepdim=True)


def _largest(name: str, weights: Tensor) -> Tensor:
    """Return the largest weight of each row, or say what is wrong with them, with one read from the device."""
    largest = weights.amax(-1, keepdim=True)
    smallest, emptiest, fullest = torch.stack([weights.amin(), *largest.aminmax()]).tolist()
    if not (smallest >= 0 and fullest < torch.inf):
        raise ValueError(f"The {name} have a negative, infinite or NaN entry; give finite weights >= 0.")
    if emptiest == 0:
        where = " in one row" if weights.ndim > 1 else ""
        raise ValueError(f"The {name} are all zero{where}; give at least one context a positive weight.")
    return largest


def opaque(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Return ``function(tensor)`` as a constant. It may branch on the numbers, even under ``torch.vmap``.

    It must treat leading axes as a batch, and keep them.
    """
    return _Opaque.apply(function, tensor.detach())


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        return function(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        """Nothing is kept, since there is no derivative."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple, function: Callable[[Tensor], Tensor], tensor: Tensor) -> tuple[Tensor, int]:
        return _Opaque.apply(function, tensor.movedim(in_dims[1], 0)), 0
