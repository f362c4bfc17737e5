"""Stationary kernels as functions of the squared distance, and a low-rank basis of a kernel matrix."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_SMALLEST_EXPONENT = -150.0  # keeps products of kernel values clear of denormal numbers, which are very slow
_RESIDUAL = 2e-15  # a few roundings of a unit diagonal, so the basis is as exact as the matrix itself


def squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return ``(len(left), len(right))``, from differences: the shortcut through a product loses near points."""
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist").square()


def rbf(squared: Tensor) -> Tensor:
    """Return exp(-r² / 2)."""
    return (squared * -0.5).clamp(min=_SMALLEST_EXPONENT).exp()


def value_and_slope(squared: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """Return a Matérn kernel (nu = 1.5 or 2.5; RBF for inf) and -2 dk / dr². Overwrites ``squared``."""
    if nu == math.inf:
        value = squared.mul_(-0.5).clamp_(min=_SMALLEST_EXPONENT).exp_()
        return value, value
    squared.mul_(2 * nu).clamp_(1e-60, _SMALLEST_EXPONENT**2)
    distance = squared.rsqrt().mul_(squared)
    decay = distance.neg().exp_()
    first_order = distance.add_(1).mul_(decay)
    if nu == 1.5:
        return first_order, decay.mul_(3)
    return squared.mul_(decay).div_(3).add_(first_order), first_order.mul_(5 / 3)


def pivoted_cholesky(column: Callable[[Tensor], Tensor], diagonal: Tensor, max_rank: int) -> Tensor | None:
    """Return F, ``(rank, m)``, with F' F equal to a kernel matrix to rounding, or None if ``max_rank`` is too few.

    ``column(index)`` gives one column of the matrix, whose ``diagonal`` is of order 1.
    """
    factor = diagonal.new_empty(max_rank, len(diagonal))
    residual = diagonal.clone()
    for rank in range(max_rank + 1):
        largest, pivot = residual.max(0, keepdim=True)
        if largest <= _RESIDUAL:
            return factor[:rank]
        if rank < max_rank:
            known = factor[:rank]
            factor[rank] = (column(pivot) - known[:, pivot][:, 0] @ known) * largest.rsqrt()
            residual.sub_(factor[rank].square())
    return None
