"""Joint samples of a product kernel by Matheron's rule, at a cost that is linear in the number of contexts."""

import math
from typing import Self

import torch
from botorch.models.transforms.outcome import OutcomeTransform
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns
from phidro.models.kernels import pivoted_cholesky, rbf, squared_distances
from phidro.models.robust.snapshot import Snapshot
from phidro.models.stationary import StationaryGP

_MAX_RANK = 1024
_JITTER = 1e-11  # of the prior variance; a baseline repeats the training x, so k_x is singular without it


class ProductSource:
    """An RBF kernel is k_x k_c. In a basis u_1..u_r of the contexts, its prior is f(x, c) = sum_j u_j(c) h_j(x).

    The h_j are independent GPs with the kernel k_x, so they share one small Cholesky factor. Matheron's rule makes a
    prior sample a posterior one: add k(., training) K^-1 (targets - sample at the training points - noise).
    """

    def __init__(self, gp: StationaryGP, columns: Columns, basis: Tensor, warp: OutcomeTransform | None) -> None:
        self.gp, self.whitening, self.columns, self.warp = gp, gp.whitening, columns, warp
        n_train, n = len(gp.inputs), basis.shape[1] - len(gp.inputs)
        require_memory(8 * n_train**2, f"Sampling a GP on {n_train:,} training points", basis.device)
        if n < len(basis):  # rotate, so that only n directions reach the contexts
            basis = torch.linalg.qr(basis[:, n_train:], mode="complete").Q.T @ basis
        self.at_training, self.at_contexts = basis[:n, :n_train], basis[:n, n_train:] * gp.amplitude
        self.inputs = gp.inputs[:, columns.decision]
        kernel = _kernel(self.inputs, self.inputs)
        self.factor = _cholesky(kernel)
        unseen = basis[n:, :n_train]  # the other directions act as correlated noise
        self.noise_factor = psd_safe_cholesky(kernel * (unseen.T @ unseen) + gp.noise.diag())
        self.n_per_row = len(self.at_contexts)
        self.n_common = (self.n_per_row + 1) * n_train
        self.block_size = max(block_entries(basis.device) // 2 // self.n_common, 1)
        self._kept: tuple[Snapshot, list[Tensor]] | None = None

    @classmethod
    def attempt(
        cls, gp: StationaryGP, columns: Columns, contexts: Tensor, warp: OutcomeTransform | None
    ) -> Self | None:
        """Return the source if the kernel is a product and the basis is of a workable size."""
        if gp.nu != math.inf:
            return None
        points = torch.cat([gp.inputs[:, columns.context], gp.scaled(contexts, columns.context)])
        max_rank = min(len(points), _MAX_RANK)
        require_memory(2 * max_rank * len(points), f"A basis of {len(contexts):,} contexts", points.device)
        basis = pivoted_cholesky(
            lambda pivot: _kernel(points[pivot], points)[0], torch.ones_like(points[:, 0]), max_rank
        )
        return None if basis is None else cls(gp, columns, basis, warp)

    def entries(self, n_rows: int) -> int:
        return 6 * (len(self.inputs) + n_rows) ** 2

    def draw(self, shared: Tensor, own: Tensor, common: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
        """The compact samples are the values of the h_j, ``(S, B, 1, q, r)``."""
        n_shared, (n_batches, q, _), n_train = len(shared), own.shape, len(self.inputs)
        require_memory(
            self.entries(n_shared)
            + 6 * n_batches * q * (n_train + n_shared + q)
            + 3 * len(common) * self.n_per_row * (n_train + n_shared + n_batches * q),
            f"Drawing {len(common):,} samples of {n_batches:,} batches of {n_shared + q:,} points",
            own.device,
        )
        shared, own = (self.gp.scaled(x, self.columns.decision) for x in (shared, own))
        shared_rows = torch.cat(_next_rows(self.factor, self.inputs, shared), dim=-1)
        factor = torch.cat([torch.nn.functional.pad(self.factor, (0, n_shared)), shared_rows])
        explained, remainder = _next_rows(factor, torch.cat([self.inputs, shared]), own)
        own_rows = torch.cat([explained, remainder], dim=-1).flatten(0, 1)

        at_shared, at_own = shared.new_empty(len(common), n_shared, self.n_per_row), []  # no gradient reaches the first
        blocks = self._coefficients(common), by_row.split(self.block_size), at_shared.split(self.block_size)
        for coefficients, normals, block in zip(*blocks, strict=True):
            coefficients = torch.cat([coefficients, normals.mT], dim=-1)  # (s, r, N + P + q)
            block.copy_((coefficients[..., : len(factor)] @ shared_rows.T).mT.detach())
            at_own.append((coefficients @ own_rows.T).mT)
        return at_shared[:, None, None], torch.cat(at_own).unflatten(1, (n_batches, 1, q))

    def outcomes(self, drawn: Tensor) -> Tensor:
        values = (drawn @ self.at_contexts).add_(self.gp.level)[..., None]
        return values if self.warp is None else self.warp.untransform(values)[0]

    def _coefficients(self, common: Tensor) -> list[Tensor]:
        """An optimiser gives the same normals at every step, so the last answer is kept."""
        if self._kept is None or not self._kept[0].matches(common):
            self._kept = Snapshot(common), [self._condition(block) for block in common.detach().split(self.block_size)]
        return self._kept[1]

    def _condition(self, common: Tensor) -> Tensor:
        """Return C, ``(s, r, N)``, such that ``factor @ C_j`` is a posterior sample of h_j at the training x."""
        normals = common.unflatten(-1, (self.n_per_row + 1, -1))
        noise, prior = normals[:, 0].double() @ self.noise_factor.T, normals[:, 1:].double().contiguous()
        missed = self.gp.targets - noise - (prior @ self.factor.T).mul_(self.at_training).sum(1)
        update = missed @ self.whitening @ self.whitening.T
        return ((update[:, None] * self.at_training) @ self.factor).add_(prior)


def _next_rows(factor: Tensor, known: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows that ``new`` points, ``(..., q, d_x)``, add to the Cholesky factor of k_x on ``known`` ones."""
    cross = _kernel(new.flatten(0, -2), known)
    explained = torch.linalg.solve_triangular(factor.T, cross, upper=True, left=False).unflatten(0, new.shape[:-1])
    return explained, _cholesky(_kernel(new, new) - explained @ explained.mT)


def _kernel(left: Tensor, right: Tensor) -> Tensor:
    return rbf(squared_distances(left, right))


def _cholesky(covariance: Tensor) -> Tensor:
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    return psd_safe_cholesky(covariance + _JITTER * identity)
