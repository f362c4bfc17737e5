"""Finding the baseline rows that noisy acquisition functions put in front of every candidate."""

import torch
from torch import Tensor


def count_shared_rows(X: Tensor) -> int:
    """Return how many leading rows of ``batch x q x d`` are the same in every batch and need no gradient."""
    rows = X.detach().reshape(-1, *X.shape[-2:])[:, : _count_constant_rows(X)]
    return int((rows == rows[:1]).all(-1).all(0).cumprod(0).sum())


def select_columns(X: Tensor, columns: list[int]) -> Tensor:
    """Return ``X[..., columns]`` in a form whose shared rows can still be found."""
    constant = _count_constant_rows(X)
    return torch.cat([X[..., :constant, columns].detach(), X[..., constant:, columns]], dim=-2)


def _count_constant_rows(X: Tensor) -> int:
    """Ask autograd whether X is ``cat([constants, ...], dim=-2)``. Any other history gives 0, which is only slower."""
    if not (X.requires_grad and torch.is_grad_enabled()):
        return X.shape[-2]
    node = X.grad_fn
    if node is None or node.name() != "CatBackward0" or node.next_functions[0][0] is not None:
        return 0
    first = node(X.detach())[0]  # type: ignore[operator]  # the backward of cat cuts its argument into the pieces
    along_rows = first is not None and first.shape[:-2] == X.shape[:-2] and first.shape[-1:] == X.shape[-1:]
    return first.shape[-2] if along_rows else 0
