"""Scoring many candidates in bounded memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def map_blocks(score: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Return ``score(x)``, one number per row of x, working through ``size`` rows at a time.

    A row's score must depend on that row alone. Each block is then differentiated at once and its graph freed, so
    memory does not grow with the number of rows. Gradients flow to x only.
    """
    x = as_floats(x)
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiated.apply(x, score, size)
    scores = x.new_empty(len(x))
    with torch.no_grad():
        for start in range(0, len(x), size):
            scores[start : start + size] = score(x[start : start + size])
    return scores


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, score: Callable[[Tensor], Tensor], size: int) -> Tensor:
        scores, gradients = x.new_empty(len(x)), torch.empty_like(x)
        for start in range(0, len(x), size):
            block = x[start : start + size].detach().requires_grad_()
            with torch.enable_grad():
                scored = score(block)
            scores[start : start + size] = scored
            [gradients[start : start + size]] = torch.autograd.grad(scored, block, torch.ones_like(scored))
        ctx.save_for_backward(gradients)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        [gradients] = ctx.saved_tensors
        return upstream[:, None] * gradients, None, None


def as_floats(points: Tensor) -> Tensor:
    """Return whole-number points as float64, so that results in their dtype are not truncated."""
    return points if points.is_floating_point() else points.double()


def block_entries(device: torch.device) -> int:
    """Return how many entries an intermediate tensor should hold: cache-sized on a CPU, 1 GB on a GPU."""
    return 2**18 if device.type == "cpu" else 2**27
