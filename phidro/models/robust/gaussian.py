"""Joint samples of any model with a Gaussian posterior, through ``model.posterior``."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns

# Of each value's own variance, so that units play no part. Near contexts make the covariance singular, and with
# less than this, rounding makes the samples too rough in x for a line search.
_JITTER = 1e-6
_COPIES = 8  # of a covariance matrix that are alive while it is built and factorised
_GRAPH_KEPT = 2**26  # entries; larger graphs are recomputed block by block in the backward pass


class _Moments(NamedTuple):
    """A Gaussian over M values, ordered by row, then context, then output."""

    mean: Tensor  # (..., E, M)
    deviation: Tensor  # (..., E, M)
    correlation: Tensor  # (..., E, M, M)


class GaussianSource:
    """Factorises the covariance of the shared rows once, and extends the factor for a few batches at a time.

    P shared rows in n contexts cost (P n)² in memory.
    """

    n_common = 0

    def __init__(self, model: Model, columns: Columns, contexts: Tensor, x: Tensor) -> None:
        self.model, self.columns, self.contexts = model, columns, contexts.to(x)
        self.n_per_row = len(contexts) * model.num_outputs
        # One small question shows what kind of posterior this is, and fills the model's caches.
        gaussian, self.warps = self._unwrap(model.posterior(columns.join(x[0], self.contexts[:1])))
        self.n_members = gaussian.batch_shape.numel()

    def entries(self, n_rows: int) -> int:
        return _COPIES * self.n_members * (n_rows * self.n_per_row) ** 2

    def draw(self, shared: Tensor, own: Tensor, common: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
        """The compact samples are the Gaussian values, ``(S, B, E, q, n m)``."""
        n_shared, (n_batches, q, _), width = len(shared), own.shape, self.n_per_row
        size, entries = self._plan(n_shared, n_batches, q)
        require_memory(
            entries + 3 * len(by_row) * self.n_members * (n_shared + n_batches * q) * width,
            f"Drawing {len(by_row):,} samples of {n_batches:,} batches of {n_shared + q:,} points",
            own.device,
        )
        normals = by_row.double().flatten(1).T  # ((P + q) n m, S)
        factor = normals.new_empty(self.n_members, 0, 0)
        at_shared = normals.new_empty(1, self.n_members, 0, len(by_row))
        at_own = normals.new_empty(n_batches, self.n_members, 0, len(by_row))
        if n_shared:
            with torch.no_grad():
                mean, deviation, correlation = self._moments(shared)
                factor = _cholesky(correlation)
                at_shared = (mean[..., None] + deviation[..., None] * (factor @ normals[: n_shared * width]))[None]
        if q:
            blocks, extend = own.split(size), partial(self._extend, shared, factor, normals)
            if own.requires_grad and len(blocks) > 1 and len(blocks) * entries > _GRAPH_KEPT:
                extend = partial(checkpoint, extend, use_reentrant=False)
            at_own = torch.cat([extend(block) for block in blocks])
        return (
            at_shared.movedim(-1, 0).unflatten(-1, (n_shared, width)),
            at_own.movedim(-1, 0).unflatten(-1, (q, width)),
        )

    def outcomes(self, drawn: Tensor) -> Tensor:
        values = drawn.unflatten(-1, (len(self.contexts), -1))
        for warp in self.warps:
            values = warp(values)
        return values

    def _plan(self, n_shared: int, n_batches: int, q: int) -> tuple[int, int]:
        """Return the number of batches to ask about at once, and the entries that this takes."""
        shared, own, budget = n_shared * self.n_per_row, q * self.n_per_row, block_entries(self.contexts.device)
        if n_shared == 0:
            size = min(max(budget // max(own, 1) ** 2, 1), n_batches)
            return size, size * self.entries(q)
        # One call costs (shared + size * own)², which per batch is least when both terms are equal.
        size = min(max(max(shared, min(math.isqrt(budget) // 2, 2048)) // max(own, 1), 1), n_batches)
        return size, self.entries(n_shared + size * q)

    def _extend(self, shared: Tensor, factor: Tensor, normals: Tensor, own: Tensor) -> Tensor:
        """Return samples of some batches given those of the shared rows, ``(b, E, q n m, S)``."""
        known = factor.shape[-1]
        if known == 0:
            mean, deviation, correlation = self._moments(own)
            return mean[..., None] + deviation[..., None] * (_cholesky(correlation) @ normals)
        joint, batches = self._moments(torch.cat([shared, own.flatten(0, 1)])), (len(own), -1)
        cross, within = joint.correlation[:, known:].split([known, joint.mean.shape[-1] - known], dim=-1)
        explained = torch.linalg.solve_triangular(factor.mT, cross, upper=True, left=False).unflatten(1, batches)
        within = within.unflatten(2, batches).unflatten(1, batches).diagonal(dim1=1, dim2=3).movedim(-1, 1)
        rows = torch.cat([explained, _cholesky(within - explained @ explained.mT)], dim=-1)
        mean, deviation = (part[:, known:, None].unflatten(1, batches) for part in (joint.mean, joint.deviation))
        return (mean + deviation * (rows @ normals)).transpose(0, 1)

    def _moments(self, x: Tensor) -> _Moments:
        points = self.columns.join(x, self.contexts).flatten(-3, -2)
        normal = self._unwrap(self.model.posterior(points))[0].distribution
        mean = normal.mean.double().reshape(*x.shape[:-2], self.n_members, -1)
        covariance = covariance_by_point(normal).double().reshape(*mean.shape, -1)
        deviation = covariance.diagonal(dim1=-2, dim2=-1).abs().clamp(min=1e-300).sqrt()
        return _Moments(mean, deviation, covariance / deviation[..., None] / deviation[..., None, :])

    def _unwrap(self, posterior: Posterior) -> tuple[GPyTorchPosterior, list[Callable[[Tensor], Tensor]]]:
        """Return the Gaussian under any outcome transforms, and those transforms in the order they apply."""
        warps: list[Callable[[Tensor], Tensor]] = []
        while isinstance(posterior, TransformedPosterior):
            warps.insert(0, posterior._sample_transform)
            posterior = posterior._posterior
        # Other subclasses of GPyTorchPosterior keep only the variances in their distribution.
        if type(posterior) not in (GPyTorchPosterior, GaussianMixturePosterior):
            raise UnsupportedError(
                f"RobustModel cannot sample {type(self.model).__name__}: its {type(posterior).__name__} is neither a "
                "joint Gaussian nor an ensemble. Use one model per output in a ModelListGP, or PhiRiskMeasure."
            )
        return posterior, warps


def covariance_by_point(normal: MultivariateNormal) -> Tensor:
    """Return the dense covariance, ordered by point and then by output."""
    covariance = normal.covariance_matrix
    if not isinstance(normal, MultitaskMultivariateNormal) or normal._interleaved:
        return covariance
    order = torch.arange(covariance.shape[-1], device=covariance.device).view(normal.num_tasks, -1).T.flatten()
    return covariance[..., order, :][..., order]


def _cholesky(correlation: Tensor) -> Tensor:
    identity = torch.eye(correlation.shape[-1], dtype=correlation.dtype, device=correlation.device)
    return psd_safe_cholesky(correlation.add(identity, alpha=_JITTER), jitter=10 * _JITTER, max_tries=5)
