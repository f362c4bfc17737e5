"""The marginal posterior of a stationary kernel, one cache-sized tile of candidates x contexts at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns
from phidro.models.kernels import squared_distances, value_and_slope
from phidro.models.stationary import StationaryGP


class DirectRoute:
    """mean = k alpha and variance = 1 - |k L^-T|², where k is a function of r² = r_x² + r_c².

    A candidate costs n N². The derivatives in x are written out and taken tile by tile, so no graph is kept.
    """

    def __init__(self, gp: StationaryGP, columns: Columns, contexts: Tensor) -> None:
        self.gp, self.columns = gp, columns
        n, n_train, d_x = len(contexts), len(gp.inputs), len(columns.decision)
        require_memory(n * (4 * d_x + 16), f"One candidate in {n:,} contexts", contexts.device)
        self.contexts = gp.scaled(contexts, columns.context)
        self.inputs, self.training_contexts = gp.inputs[:, columns.decision], gp.inputs[:, columns.context]
        self.origin, self.lengths = gp.origin[columns.decision], gp.lengths[columns.decision]
        self.whitening, self.alpha = gp.whitening, gp.alpha
        entries = block_entries(contexts.device)
        self.tile_points = max(entries // 4 // n_train, 256)  # fewer rows would starve the matrix product
        self.block_size = max(entries // max(n, n_train) // max(d_x, 1), 1)

    def mean(self, x: Tensor) -> Tensor:
        return self._moments(x, with_variance=False)[0]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._moments(x, with_variance=True)

    def _moments(self, x: Tensor, with_variance: bool) -> tuple[Tensor, Tensor]:
        mean, explained = _Tiled.apply((x.double() - self.origin) / self.lengths, self, with_variance)
        return self.gp.level + self.gp.amplitude * mean, self.gp.amplitude.square() * (1 - explained)


class _Tiled(torch.autograd.Function):
    """Returns k alpha and |k L^-T|², ``(2, B, n)``, and keeps their derivatives in x, ``(2, B, n, d_x)``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, route: DirectRoute, with_variance: bool) -> Tensor:
        n, differentiate = len(route.contexts), ctx.needs_input_grad[0]
        moments = x.new_zeros(2, len(x), n)
        derivatives = x.new_zeros(2, len(x), n, x.shape[-1] if differentiate else 0)
        towards = route.inputs - x[:, None, :]  # -1/2 d r² / dx, (B, N, d_x)
        decision_part = towards.square().sum(-1)
        width = min(n, route.tile_points)
        height = route.tile_points // width
        for left in range(0, n, width):
            span = slice(left, left + width)
            context_part = squared_distances(route.contexts[span], route.training_contexts)
            for top in range(0, len(x), height):
                rows = slice(top, top + height)
                kernel, slope = value_and_slope(decision_part[rows, None, :] + context_part, route.gp.nu)
                moments[0, rows, span] = kernel @ route.alpha
                if differentiate:
                    derivatives[0, rows, span] = slope @ (route.alpha[:, None] * towards[rows])
                if with_variance:
                    whitened = kernel @ route.whitening
                    if differentiate:
                        derivatives[1, rows, span] = (whitened @ route.whitening.T).mul_(slope) @ (2 * towards[rows])
                    moments[1, rows, span] = whitened.square_().sum(-1)
        ctx.save_for_backward(derivatives)
        return moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        [derivatives] = ctx.saved_tensors
        return (upstream[..., None, :] @ derivatives).sum((0, 2)), None, None
