"""Scores and their gradients, computed block by block so that no large graph is kept."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def map_blocks(score: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Return ``score(x)``, one number per row of x, working through ``size`` rows at a time.

    A row's score must depend on that row alone. Each block is then differentiated at once and its graph freed, so
    memory does not grow with the number of rows. Gradients flow to x only.
    """
    differentiate = x.requires_grad and torch.is_grad_enabled()
    if differentiate and 0 < len(x) <= size:
        values, gradients = value_and_gradient(score, x)
        return KnownSlopes.apply(x, values.to(x.dtype), gradients)
    scores, gradients = x.new_empty(len(x)), torch.empty_like(x)
    with torch.no_grad():
        for rows in (slice(start, start + size) for start in range(0, len(x), size)):
            if differentiate:
                scores[rows], gradients[rows] = value_and_gradient(score, x[rows])
            else:
                scores[rows] = score(x[rows])
    return KnownSlopes.apply(x, scores, gradients) if differentiate else scores


class KnownSlopes(torch.autograd.Function):
    """Values, ``(B, ...)``, whose derivatives in their own rows of x, ``(B, ..., d)``, are already known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        ctx.x = x
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        [slopes] = ctx.saved_tensors
        slopes = _Final.apply(slopes, ctx.x) if torch.is_grad_enabled() else slopes
        by_row = upstream.reshape(len(slopes), 1, -1).to(slopes) @ slopes.reshape(len(slopes), -1, slopes.shape[-1])
        return by_row[:, 0], upstream, None


class _Final(torch.autograd.Function):
    """Slopes that depend on x in a way that is not known, so that a second derivative raises and is not taken for 0."""

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, x: Tensor) -> Tensor:
        return slopes.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise NotImplementedError("This score has only a first derivative; take differences of its gradient.")


def value_and_gradient(score: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's score and its gradient, and keep no graph. A score of categories alone has the gradient 0."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        total = (value := score(x)).sum()  # with an upstream gradient in its place, torch would import SymPy
    if not value.requires_grad:
        return value, torch.zeros_like(x)
    return value.detach(), torch.autograd.grad(total, x, materialize_grads=True)[0]
