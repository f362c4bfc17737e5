"""The marginal posterior of a stationary kernel, one cache-sized tile of candidates x contexts at a time."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns
from phidro.models.kernels import rbf, squared_distances, value_and_slope
from phidro.models.stationary import StationaryGP


class DirectRoute:
    """mean = k alpha and variance = 1 - |k L^-T|², where k is a function of r² = r_x² + r_c².

    A candidate costs n N². The derivatives in x are written out and taken tile by tile, so no graph is kept.
    """

    def __init__(self, gp: StationaryGP, columns: Columns, contexts: Tensor) -> None:
        self.gp, self.columns = gp, columns
        n, n_train, d_x = len(contexts), len(gp.inputs), len(columns.decision)
        sharing = max(32 // (d_x + 3), 1)  # even in very many contexts, a few candidates share their distances
        require_memory(sharing * n * (4 * d_x + 16), f"Scoring candidates in {n:,} contexts", contexts.device)
        self.contexts = gp.scaled(contexts, columns.context)
        self.inputs, self.training_contexts = gp.inputs[:, columns.decision], gp.inputs[:, columns.context]
        self.origin, self.lengths = gp.origin[columns.decision], gp.lengths[columns.decision]
        self.whitening, self.alpha = gp.whitening, gp.alpha
        entries = block_entries(contexts.device)
        self.tile_points = max(entries // 4 // n_train, 256)  # fewer rows would starve the matrix product
        self.block_size = max(entries // max(n, n_train) // max(d_x, 1), sharing)

    def mean(self, x: Tensor) -> Tensor:
        return self._moments(x, with_variance=False)[0]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._moments(x, with_variance=True)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        whitened = _Averaged.apply(self._scaled(x), weights, self) @ self.whitening
        prior = (weights @ self._prior_covariance * weights).sum(-1)
        return self.gp.amplitude.square() * (prior - whitened.square().sum(-1))

    def tiles(self, towards: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Yield slices of the candidates and contexts, with k and -2 dk / dr² between them and the training points.

        ``towards`` is each training point less each candidate, ``(B, N, d_x)``, which is also -1/2 d r² / dx.
        """
        is_product = self.gp.nu == math.inf  # then one exponential per factor replaces one per entry
        decision_part = rbf(towards.square().sum(-1)) if is_product else towards.square().sum(-1)
        width = min(len(self.contexts), self.tile_points)
        height = self.tile_points // width
        for left in range(0, len(self.contexts), width):
            span = slice(left, left + width)
            context_part = squared_distances(self.contexts[span], self.training_contexts)
            context_part = rbf(context_part) if is_product else context_part
            for top in range(0, len(towards), height):
                rows = slice(top, top + height)
                if is_product:
                    kernel = decision_part[rows, None, :] * context_part
                    yield rows, span, kernel, kernel
                else:
                    yield rows, span, *value_and_slope(decision_part[rows, None, :] + context_part, self.gp.nu)

    @cached_property
    def _prior_covariance(self) -> Tensor:
        n = len(self.contexts)
        require_memory(4 * n**2, f"The covariance of {n:,} contexts", self.contexts.device)
        with torch.inference_mode(False):
            return value_and_slope(squared_distances(self.contexts, self.contexts), self.gp.nu)[0]

    def _scaled(self, x: Tensor) -> Tensor:
        return (x.double() - self.origin) / self.lengths

    def _moments(self, x: Tensor, with_variance: bool) -> tuple[Tensor, Tensor]:
        mean, explained = _Moments.apply(self._scaled(x), self, with_variance)
        return self.gp.level + self.gp.amplitude * mean, self.gp.amplitude.square() * (1 - explained)


class _Moments(torch.autograd.Function):
    """Returns k alpha and |k L^-T|², ``(2, B, n)``, and keeps their derivatives in x, ``(2, B, n, d_x)``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, route: DirectRoute, with_variance: bool) -> Tensor:
        n, differentiate = len(route.contexts), ctx.needs_input_grad[0]
        moments = x.new_zeros(2, len(x), n)
        derivatives = x.new_zeros(2, len(x), n, x.shape[-1] if differentiate else 0)
        towards = route.inputs - x[:, None, :]
        for rows, span, kernel, slope in route.tiles(towards):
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


class _Averaged(torch.autograd.Function):
    """Returns q' k, ``(B, N)``. The backward pass walks the tiles again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, route: DirectRoute) -> Tensor:
        ctx.route, ctx.towards = route, route.inputs - x[:, None, :]
        ctx.save_for_backward(weights)
        averaged = x.new_zeros(len(x), 1, len(route.inputs))
        for rows, span, kernel, _ in route.tiles(ctx.towards):
            averaged[rows] += weights[rows, None, span] @ kernel
        return averaged[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        [weights] = ctx.saved_tensors
        slopes, in_weights = torch.zeros_like(upstream)[:, None, :], torch.empty_like(weights)
        for rows, span, kernel, slope in ctx.route.tiles(ctx.towards):
            slopes[rows] += weights[rows, None, span] @ slope
            in_weights[rows, span] = (kernel @ upstream[rows, :, None])[..., 0]
        return (slopes * upstream[:, None, :] @ ctx.towards)[:, 0], in_weights, None
