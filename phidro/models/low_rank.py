"""The posterior of a product kernel whose context factor has low rank."""

import math
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns
from phidro.models.kernels import pivoted_cholesky, rbf, squared_distances
from phidro.models.stationary import StationaryGP

_MAX_RANK = 256


class LowRankRoute:
    """An RBF kernel is k_x k_c, and k_c between the contexts and the training points is U V with a small rank r.

        mean = U (V * k_x) alpha,    variance = 1 - diag(U A A' U'),    A = (V * k_x) L^-T

    A candidate costs r N² + n r² in place of n N².
    """

    def __init__(self, gp: StationaryGP, columns: Columns, basis: Tensor) -> None:
        self.gp, self.columns = gp, columns
        n_train = len(gp.inputs)
        self.at_training = basis[:, :n_train].contiguous()  # V, (r, N)
        self.at_contexts = basis[:, n_train:].contiguous()  # U', (r, n)
        self.inputs = gp.inputs[:, columns.decision]
        self.origin, self.lengths = gp.origin[columns.decision], gp.lengths[columns.decision]
        self.whitening, self.mean_weights = gp.whitening, (self.at_training * gp.alpha).T
        per_candidate = max(self.at_contexts.shape[1], n_train * max(len(basis), len(columns.decision)))
        sharing = min(len(basis) // 2 + 1, 8)  # once U outgrows the cache, each pass over it should serve several
        self.block_size = max(block_entries(basis.device) // per_candidate, sharing)

    @classmethod
    def attempt(cls, gp: StationaryGP, columns: Columns, contexts: Tensor) -> Self | None:
        """Return the route if the kernel is a product and the rank is low enough to pay."""
        if gp.nu != math.inf:
            return None
        n, n_train = len(contexts), len(gp.inputs)
        # The rank r at which r N² + r² (N + n) reaches 0.7 of the direct route's n N (N + 100).
        budget, linear, quadratic = 0.7 * n * n_train * (n_train + 100), n_train**2, n_train + n
        max_rank = min(int((math.sqrt(linear**2 + 4 * quadratic * budget) - linear) / (2 * quadratic)), _MAX_RANK)
        require_memory(2 * max_rank * (n + n_train), f"A basis of {n:,} contexts", contexts.device)
        points = torch.cat([gp.inputs[:, columns.context], gp.scaled(contexts, columns.context)])
        basis = pivoted_cholesky(
            lambda pivot: rbf(squared_distances(points[pivot], points)[0]), torch.ones_like(points[:, 0]), max_rank
        )
        return None if basis is None else cls(gp, columns, basis)

    def mean(self, x: Tensor) -> Tensor:
        return self._mean(self._decision_kernel(x))

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kernel = self._decision_kernel(x)
        return self._mean(kernel), self.gp.amplitude.square() * (1 - _Explained.apply(kernel, self))

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        average = weights @ self.at_contexts.T
        whitened = (average @ self.at_training * self._decision_kernel(x)) @ self.whitening
        return self.gp.amplitude.square() * (average.square().sum(-1) - whitened.square().sum(-1))

    @cached_property
    def outer_products(self) -> Tensor | None:
        """u u' for each context, ``(r², n)``, which makes all variances one matrix product; None if it is too large."""
        basis = self.at_contexts
        if len(basis) * basis.numel() > 4 * block_entries(basis.device):
            return None
        return (basis[:, None, :] * basis).flatten(0, 1)

    def _decision_kernel(self, x: Tensor) -> Tensor:
        scaled = (x.double() - self.origin) / self.lengths
        return rbf((scaled[:, None, :] - self.inputs).square().sum(-1))

    def _mean(self, kernel: Tensor) -> Tensor:
        return self.gp.level + (self.gp.amplitude * kernel @ self.mean_weights) @ self.at_contexts


class _Explained(torch.autograd.Function):
    """diag(U A A' U'), ``(B, n)``, from k_x, ``(B, N)``, never holding B x r x n numbers."""

    @staticmethod
    def forward(ctx: Any, kernel: Tensor, route: LowRankRoute) -> Tensor:
        whitened = (route.at_training * kernel[:, None, :]) @ route.whitening
        gram = whitened @ whitened.mT
        ctx.route, ctx.whitened = route, whitened
        if route.outer_products is not None:
            return gram.flatten(1) @ route.outer_products
        ctx.width = max(block_entries(kernel.device) // 2 // gram[..., 0].numel(), 1)
        return torch.cat([(gram @ tile).mul_(tile).sum(-2) for tile in route.at_contexts.split(ctx.width, -1)], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        route = ctx.route
        if route.outer_products is not None:
            in_gram = (upstream @ route.outer_products.T).unflatten(1, (len(route.at_contexts), -1))
        else:
            tiles = zip(upstream.split(ctx.width, -1), route.at_contexts.split(ctx.width, -1), strict=True)
            in_gram = sum((part[:, None, :] * tile) @ tile.T for part, tile in tiles)
        return 2 * (in_gram @ ctx.whitened @ route.whitening.T).mul_(route.at_training).sum(-2), None
