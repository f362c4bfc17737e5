"""Exact GPs along a leading axis, for a kernel that is a sum of products: k = sum_t X_t(x, x') C_t(c, c').

The contexts are then paid for once, and a candidate's means and averages take only matrix products. Every tensor starts
with the axis of the G GPs. A GP's numbers never depend on the others.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Protocol, Self

import torch
from torch import Tensor

from phidro.batches import total
from phidro.gp.base import cholesky, constant, extended, farthest_first, next_rows, whiten
from phidro.gp.warp import InverseWarp
from phidro.memory import block_entries, require_memory

ANCHORS = 64  # contexts that are sampled exactly, through which any others are correlated
_FEW_ROWS = 256  # up to here, a product with L^-T is faster than a triangular solve
_WHOLE_PRIOR, _INDUCING = 2048, 512  # beyond so many contexts, their prior covariance is taken through so many of them
_NODES, _UNEXPLAINED = (48, 256), 1e-10  # the numbers of nodes to try, and the share of the variance they may miss
_JITTER = 1e-6  # of each variance, since near contexts make a covariance singular
_ROUNDING = 1e-11  # of the prior variance; it keeps a covariance positive where the data leave almost none


class SeparableKernel(Protocol):
    """``(G, a, d)`` and ``(G, b, d)`` give a tensor for each term, which is or broadcasts to ``(G, a, b)``."""

    @property
    def d_x(self) -> int: ...

    @property
    def variance(self) -> Tensor:
        """``(G, 1, 1)``."""

    def in_x(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return each X_t, which is 1 between equal decisions."""

    def in_c(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return each C_t, at its full shape."""


def _products(left: Iterable[Tensor], right: Iterable[Tensor]) -> Tensor:
    """Return the sum of the products of some terms, of which the first has the whole shape."""
    (a, b), *rest = zip(left, right, strict=True)
    return reduce(lambda so_far, pair: so_far.addcmul_(*pair), rest, a * b)


def _squared_norm(rows: Tensor) -> Tensor:
    return torch.linalg.vecdot(rows, rows) if rows.requires_grad else torch.linalg.vector_norm(rows, dim=-1).square_()


def kernel_between(kernel: SeparableKernel, left: Tensor, right: Tensor) -> Tensor:
    """Return the covariance of whole points, ``(G, a, b)``. It is built in blocks that stay in the cache."""
    size, d_x = max(block_entries(left.device) // right.shape[:2].numel(), 64), kernel.d_x
    blocks = [
        _products(kernel.in_x(rows[..., :d_x], right[..., :d_x]), kernel.in_c(rows[..., d_x:], right[..., d_x:]))
        for rows in left.split(size, 1)
    ]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


@dataclass(frozen=True, eq=False)
class BatchedRegression:
    """GPs g that are observed as ``targets`` at ``points``. The outcome is ``unwarp(g)``, or g itself."""

    kernel: SeparableKernel
    points: Tensor  # (G, N, d)
    targets: Tensor  # (G, N, 1)
    noise: Tensor  # (G, 1, 1), its variance
    factor: Tensor  # L
    unwarp: InverseWarp | None
    prior_mean: float = 0.0

    @classmethod
    def of(
        cls, kernel: SeparableKernel, points: Tensor, targets: Tensor, noise: Tensor, unwarp: InverseWarp | None
    ) -> Self:
        count, n = points.shape[:2]
        require_memory((2 * count + 3) * n**2, f"An exact GP on {n:,} observations", points.device)
        covariance = kernel_between(kernel, points, points)
        covariance.diagonal(dim1=1, dim2=2).add_(noise[:, 0])
        return cls(kernel, points, targets, noise, cholesky(covariance, 1e-8), unwarp)

    @constant
    def alpha(self) -> Tensor:
        """The weight of each training point in the posterior mean, ``(G, 1, N)``."""
        return self.unwhiten(self.whiten(self.targets.mT - self.prior_mean))

    def whiten(self, rows: Tensor) -> Tensor:
        """Return rows L^-T, for ``(G, ..., N)``."""
        if self.points.shape[1] > _FEW_ROWS:
            return whiten(self.factor, rows)
        return (rows.flatten(1, -2) @ self._inverse_factor.mT).view(rows.shape)

    def unwhiten(self, rows: Tensor) -> Tensor:
        """Return rows L^-1, for ``(G, k, N)``."""
        return torch.linalg.solve_triangular(self.factor.mT, rows.mT, upper=True).mT

    def mean(self, points: Tensor) -> Tensor:
        """Return the posterior mean of g at whole points, ``(G, k, 1)``."""
        return kernel_between(self.kernel, points, self.points) @ self.alpha.mT + self.prior_mean

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Return how far each target is above its prediction from the others, and that prediction's variance.

        Both are ``(G, N)``, and the variance includes the noise.
        """
        variance = self._inverse_factor.square().sum(1).reciprocal()
        return variance * self.alpha[:, 0], variance

    def smoother(self) -> Tensor:
        """Return the weight of each target in the posterior mean at each row, ``(G, N, N)``."""
        weights = (self._inverse_factor.mT @ self._inverse_factor).mul_(-self.noise)
        weights.diagonal(dim1=1, dim2=2).add_(1)
        return weights

    def condition(self, points: Tensor) -> Self:
        """Return the GPs once experiments at ``(G, k, d)`` have turned out as expected."""
        cross, within = (kernel_between(self.kernel, points, right) for right in (self.points, points))
        within.diagonal(dim1=1, dim2=2).add_(self.noise[:, 0])
        return replace(
            self,
            points=torch.cat([self.points, points], 1),
            targets=torch.cat([self.targets, cross @ self.alpha.mT + self.prior_mean], 1),
            factor=extended(self.factor, next_rows(self.factor, cross, within)),
        )

    @constant
    def _inverse_factor(self) -> Tensor:
        identity = torch.eye(self.points.shape[1], dtype=self.factor.dtype, device=self.factor.device)
        return torch.linalg.solve_triangular(self.factor, identity, upper=False)


class BatchedGP:
    """The posteriors in each GP's own contexts, ``(G, m, d_c)``, with the methods of ``ContextGP``.

    Given K ``errors``, ``(K, d_x)``, each candidate is moved by each of them. There are then n = m K cells, which take
    the place of the contexts, with the errors in their inner order. An experiment has no error.
    """

    def __init__(self, regression: BatchedRegression, contexts: Tensor, errors: Tensor | None = None) -> None:
        self.regression, self.kernel, self.contexts, self.errors = regression, regression.kernel, contexts, errors
        self.unwarp, self.n_errors = regression.unwarp, 1 if errors is None else len(errors)
        count, rows, m = len(contexts), regression.points.shape[1], contexts.shape[1]
        self.batch_shape, self._entries = (count,), block_entries(contexts.device)
        self.block_size = max(self._entries // (count * self.n_errors * max(m, rows)), 8)
        self.n_experiments = min(max(2**30 // rows**2, 1024), 2**14)  # the variance of each costs N²
        self._training_x, self._training_c = regression.points.tensor_split([self.kernel.d_x], -1)
        self._nodes = contexts  # those in which the posterior is computed

    @property
    def unwarped(self) -> tuple[Self, Callable[[Tensor], Tensor]]:
        if self.unwarp is None:
            return self, _unchanged
        return self._latent, self.unwarp

    @constant
    def _latent(self) -> Self:
        latent = copy(self)
        latent.unwarp = None
        return latent

    def mean(self, x: Tensor) -> Tensor:
        return self.typical(x) if self.unwarp is None else self.marginals(x)[0]

    def typical(self, x: Tensor) -> Tensor:
        return (self.unwarp or _unchanged)(self._centre(self._towards(x)))

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        in_x = self._towards(x)
        mean = self._centre(in_x)
        variance = self.kernel.variance - self._explained_by_cell(in_x)
        return (mean, variance) if self.unwarp is None else self.unwarp.moments(mean, variance)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._variance_of_average(self._towards(x), weights)

    def averaging(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        in_x = self._towards(x)
        return self._centre(in_x), partial(self._variance_of_average, in_x)

    def covariance_of_averages(self, x: Tensor, weights: Tensor) -> Tensor:
        moved, table, whitened = (
            self._moved(x),
            self._by_error(weights),
            self._whitened_average(self._towards(x), weights),
        )
        in_c = (each @ table.mT for each in self._averaged_towards(table, self._nodes))
        prior = self._summed(self._summed(_products(self.kernel.in_x(moved, moved), in_c)).mT)
        return prior - whitened @ whitened.mT

    def shifts(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> Tensor:
        regression, kernel = self.regression, self.kernel
        in_x, in_c = kernel.in_x(decisions, self._training_x), kernel.in_c(contexts, self._training_c)
        solved = regression.unwhiten(self._whitened_average(self._towards(x), weights))[:, :, None]
        explained = (
            ((solved * a[:, None]).flatten(1, 2) @ b.mT).unflatten(1, (x.shape[1], -1))
            for a, b in zip(in_x, in_c, strict=True)
        )
        prior_in_x = (each[..., None] for each in kernel.in_x(self._moved(x), decisions))
        prior_in_c = (each[:, :, None] for each in self._averaged_towards(self._by_error(weights), contexts))
        covariance = self._summed(_products(prior_in_x, prior_in_c)).sub_(total(explained))
        variance = (kernel.variance - self._explained(in_x, in_c)).clamp_(min=0) + regression.noise
        return covariance.mul_(variance.rsqrt()[:, None])

    def sample(self, x: Tensor, normals: Tensor, moved: Tensor | None = None) -> Tensor:
        """``normals`` is ``(S, n + ANCHORS)``, or has the leading axis too. The result is ``(G, B, S, n)``.

        ``moved``, ``(G, R, N)``, has changes of ``alpha``. With it, the same S samples follow once more, each as it is
        after one of these, in turn.
        """
        samples = self._latent_samples(in_x := self._towards(x), normals)
        if moved is not None:
            weighted = [(each[:, None] * moved[:, :, None]).expand(-1, -1, in_x[0].shape[1], -1) for each in in_x]
            shifts = self._times([each.flatten(1, 2) for each in weighted], 1.0).unflatten(1, (moved.shape[1], -1))
            turns = torch.arange(samples.shape[2], device=x.device) % moved.shape[1]
            samples = torch.cat([samples, samples + shifts.transpose(1, 2)[:, :, turns]], 2)
        return (self.unwarp or _unchanged)(samples)

    def _latent_samples(self, in_x: list[Tensor], normals: Tensor) -> Tensor:
        """Samples of g are exact for few cells. Of more, each has its exact variance, and so have the anchors together.

        What the anchors leave unexplained in the others is independent.
        """
        normals, variance = normals.unsqueeze(-3), self.kernel.variance[..., None]
        mean, (anchors, prior) = self._centre(in_x), self._anchors
        if anchors is None:
            whitened = self._by_cell(self._whitened(in_x))
            root = _root(prior[:, None] - whitened @ whitened.mT, variance)
            return (normals[..., : root.shape[-1]] @ root.mT).add_(mean[:, :, None])
        with_anchors, by_cell = self._explained_with(anchors[:, None], in_x)
        covariance = prior[:, None] - with_anchors  # (G, B, anchors, n)
        root = _root(covariance @ anchors[:, None].mT, variance)
        loadings = torch.linalg.solve_triangular(root, covariance, upper=False)
        rest = self._own_variance[:, None] - by_cell - (loadings * loadings).sum(-2)
        shared, own = normals.tensor_split([ANCHORS], -1)
        return (shared @ loadings).addcmul_(own, rest.clamp(min=1e-300).sqrt()[:, :, None]).add_(mean[:, :, None])

    def _explained_with(self, anchors: Tensor, in_x: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return what the rows explain of each cell's covariance with the anchors, and of its variance."""
        whitened = self._whitened(in_x).unflatten(1, (-1, self.n_errors)).flatten(2, 3)  # by error, then by context
        weights = anchors.unflatten(-1, (-1, self.n_errors)).mT.flatten(-2)
        parts = torch.cat([(weights @ whitened) @ whitened.mT, _squared_norm(whitened)[:, :, None]], 2)
        parts = parts.unflatten(-1, (self.n_errors, -1)).mT.flatten(-2)
        return parts[:, :, :-1], parts[:, :, -1]

    def prior_covariance(self, cells: Tensor | None = None) -> Tensor:
        """Return that of some contexts, ``(G, k)``, or of all, with all the contexts: ``(G, k, m)``."""
        rows = self.contexts if cells is None else self.contexts.take_along_dim(cells[..., None], 1)
        return total(self.kernel.in_c(rows, self.contexts))

    def _times_prior(self, weights: Tensor) -> Tensor:
        """Return ``(G, k, n)`` times the prior covariance of a candidate's pairs of a context and an error."""
        table = weights.unflatten(2, (-1, self.n_errors))
        by_error = ((table @ in_x[:, None]).mT.flatten(1, 2) @ in_c for in_x, in_c in self._prior_factors)
        return self._by_cell(total(by_error))

    @constant
    def _prior_factors(self) -> list[tuple[Tensor, Tensor]]:
        assert self.errors is not None
        errors = self.errors.expand(len(self.contexts), -1, -1)
        in_x = (each.expand(-1, self.n_errors, self.n_errors) for each in self.kernel.in_x(errors, errors))
        return list(zip(in_x, self.kernel.in_c(self.contexts, self.contexts), strict=True))

    @property
    def _own_variance(self) -> Tensor:
        """The prior variance of each cell, which broadcasts to ``(G, n)``."""
        return self.kernel.variance[:, 0]

    @constant
    def _anchors(self) -> tuple[Tensor | None, Tensor]:
        """Their weights on the cells and their prior covariance with them, each ``(G, anchors, n)``.

        They are cells that lie far apart, and the average of all, whose variance a worst case depends on most. Few
        cells are their own anchors.
        """
        cells, n = self.contexts, self.contexts.shape[1] * self.n_errors
        every = torch.arange(n, device=cells.device).expand(len(cells), -1)
        if n <= ANCHORS + ANCHORS // 2:
            identity = (every[..., None] == every[:, None]).to(cells)
            return None, self.prior_covariance() if self.errors is None else self._times_prior(identity)
        if self.errors is not None:
            errors = self.errors.repeat(len(cells), cells.shape[1], 1)
            cells = torch.cat([cells.repeat_interleave(self.n_errors, 1), errors], -1)
        chosen = farthest_first(cells, ANCHORS - 1)
        weights = (chosen[..., None] == every[:, None]).to(cells)
        weights = torch.cat([weights, torch.full_like(weights[:, :1], 1 / n)], 1)
        if self.errors is not None:
            return weights, self._times_prior(weights)
        blocks = every.split(max(self._entries // (len(cells) * n), 64), 1)
        average = total(self.prior_covariance(block).sum(1, keepdim=True) for block in blocks) / n
        return weights, torch.cat([self.prior_covariance(chosen), average], 1)

    @constant
    def _towards_contexts(self) -> list[Tensor]:
        """Each C_t between the nodes and the training points, ``(G, m, N)``."""
        require_memory(
            6 * self._nodes.shape[:2].numel() * self._training_c.shape[1],
            f"Scoring in {self._nodes.shape[1]:,} contexts",
            self._nodes.device,
        )
        return self.kernel.in_c(self._nodes, self._training_c)

    def _towards(self, x: Tensor) -> list[Tensor]:
        """Return each X_t between the moved candidates and the training points."""
        return self.kernel.in_x(self._moved(x), self._training_x)

    def _centre(self, in_x: list[Tensor]) -> Tensor:
        """Return the posterior mean of g, ``(G, B, n)``."""
        departure, prior_mean = self._times(in_x, self.regression.alpha), self.regression.prior_mean
        return departure + prior_mean if prior_mean else departure

    def _times(self, in_x: list[Tensor], vector: Tensor | float) -> Tensor:
        """Return k vector, ``(G, B, n)``."""
        return self._by_cell(total((a * vector) @ b.mT for a, b in zip(in_x, self._towards_contexts, strict=True)))

    def _whitened(self, in_x: list[Tensor]) -> Tensor:
        """Return k L^-T for each decision in each node, ``(G, k, m, N)``."""
        cross = _products((a[:, :, None] for a in in_x), (b[:, None] for b in self._towards_contexts))
        return self.regression.whiten(cross)

    def _explained_by_cell(self, in_x: list[Tensor]) -> Tensor:
        return self._by_cell(self._explained(in_x, self._towards_contexts))

    def _explained(self, in_x: list[Tensor], in_c: list[Tensor]) -> Tensor:
        """Return |k L^-T|² for each of some decisions in each of some contexts, ``(G, k, j)``."""
        count, size, parts = in_x[0].shape[1], max(self._entries // in_c[0].numel(), 1), []
        for start in range(0, count, size):
            rows = (a[:, start : start + size, None] if a.shape[1] == count else a[:, :, None] for a in in_x)
            whitened = self.regression.whiten(_products(rows, (b[:, None] for b in in_c)))
            parts.append(_squared_norm(whitened))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _variance_of_average(self, in_x: list[Tensor], weights: Tensor) -> Tensor:
        return self._prior_variance(weights) - _squared_norm(self._whitened_average(in_x, weights))

    def _whitened_average(self, in_x: list[Tensor], weights: Tensor) -> Tensor:
        table = self._by_error(weights)
        cross = _products(in_x, (table @ each for each in self._towards_contexts))
        return self.regression.whiten(self._summed(cross))

    def _averaged_towards(self, table: Tensor, contexts: Tensor) -> list[Tensor]:
        """Return weights' C_t towards j contexts, each ``(G, B, j)``, without a whole large C_t."""
        blocks = contexts.split(max(self._entries // self._nodes.shape[:2].numel(), 64), 1)
        parts = [[table @ each for each in self.kernel.in_c(self._nodes, block)] for block in blocks]
        return [torch.cat(term, -1) for term in zip(*parts, strict=True)]

    def _prior_variance(self, weights: Tensor) -> Tensor:
        if self.errors is not None:
            return (self._times_prior(weights) * weights).sum(-1)
        if weights.shape[-1] <= _WHOLE_PRIOR:
            return ((weights @ self._whole_prior) * weights).sum(-1)
        basis, rest = self._low_rank_prior
        return (weights @ basis.mT).square().sum(-1) + (weights.square() * rest).sum(-1)

    @constant
    def _whole_prior(self) -> Tensor:
        return self.prior_covariance()

    @constant
    def _low_rank_prior(self) -> tuple[Tensor, Tensor]:
        """Nyström's basis of the contexts, and the variance that it leaves in each.

        The training contexts are among its points, so the data never explain more variance than it has.
        """
        spread = self.contexts.take_along_dim(farthest_first(self.contexts, _INDUCING)[..., None], 1)
        inducing = torch.cat([spread, self._training_c], 1)
        within = total(self.kernel.in_c(inducing, inducing))
        within.diagonal(dim1=1, dim2=2).mul_(1 + _ROUNDING)
        cross = total(self.kernel.in_c(inducing, self.contexts))
        basis = torch.linalg.solve_triangular(cholesky(within, 1e-10), cross, upper=False)
        return basis, (self.kernel.variance - basis.square().sum(1, keepdim=True)).clamp(min=0)

    def _moved(self, x: Tensor) -> Tensor:
        """``(G, B, d_x)`` gives ``(G, B K, d_x)``."""
        return x if self.errors is None else (x[:, :, None] + self.errors).flatten(1, 2)

    def _by_error(self, weights: Tensor) -> Tensor:
        """``(G, B, n)`` gives ``(G, B K, m)``."""
        return weights if self.errors is None else weights.unflatten(2, (-1, self.n_errors)).mT.flatten(1, 2)

    def _by_cell(self, values: Tensor) -> Tensor:
        """``(G, B K, m, ...)`` gives ``(G, B, n, ...)``."""
        return values if self.errors is None else values.unflatten(1, (-1, self.n_errors)).transpose(2, 3).flatten(2, 3)

    def _summed(self, values: Tensor) -> Tensor:
        """``(G, B K, ...)`` gives ``(G, B, ...)``."""
        return values if self.errors is None else values.unflatten(1, (-1, self.n_errors)).sum(2)


class InterpolatedGP(BatchedGP):
    """The same where the outcome in a few contexts, the nodes, settles that in all the others.

    That holds for a smooth kernel in few dimensions. f(x, contexts) is then ``spread`` @ f(x, nodes).
    """

    def __init__(self, regression: BatchedRegression, contexts: Tensor, nodes: Tensor, spread: Tensor) -> None:
        super().__init__(regression, contexts)
        self._nodes, self._spread, self._node_prior = nodes, spread, total(self.kernel.in_c(nodes, nodes))

    def _explained_by_cell(self, in_x: list[Tensor]) -> Tensor:
        parts = []
        for rows in range(in_x[0].shape[1]):  # one candidate is work enough at these sizes
            whitened = self._whitened([a[:, rows, None] if a.shape[1] > 1 else a for a in in_x])[:, 0]
            parts.append((self._spread @ (whitened @ whitened.mT) * self._spread).sum(-1))
        return torch.stack(parts, 1)

    def _explained_with(self, anchors: Tensor, in_x: list[Tensor]) -> tuple[Tensor, Tensor]:
        whitened, spread = self._whitened(in_x), self._spread[:, None]
        with_nodes = spread @ (whitened @ whitened.mT)
        return (anchors @ spread) @ with_nodes.mT, (with_nodes * spread).sum(-1)

    def _prior_variance(self, weights: Tensor) -> Tensor:
        table = self._by_error(weights)
        return ((table @ self._node_prior) * table).sum(-1)

    def _by_error(self, weights: Tensor) -> Tensor:
        return weights @ self._spread

    def _by_cell(self, values: Tensor) -> Tensor:
        return values @ self._spread.mT


def is_large(rows: int, contexts: int) -> bool:
    """Return whether a study is worth interpolating. The choice is made for all G GPs, so it must be bound alone."""
    return contexts >= 3 * _NODES[0] and contexts * rows * (contexts + rows) > 2**26


def bound(regression: BatchedRegression, contexts: Tensor, errors: Tensor | None, rows: int) -> BatchedGP:
    """Return the GPs of a study with so many rows in some cells, through nodes if these leave nothing unexplained."""
    kernel = regression.kernel
    for count in _NODES if errors is None and is_large(rows, contexts.shape[1]) else ():
        if 3 * count <= contexts.shape[1]:
            nodes = contexts.take_along_dim(farthest_first(contexts, count)[..., None], 1)
            within = total(kernel.in_c(nodes, nodes))
            within.diagonal(dim1=1, dim2=2).mul_(1 + 1e-13)
            root = cholesky(within, 1e-12)
            basis = torch.linalg.solve_triangular(root, total(kernel.in_c(nodes, contexts)), upper=False)
            if ((basis * basis).sum(1, keepdim=True) > (1 - _UNEXPLAINED) * within[:, :1, :1]).all():
                spread = torch.linalg.solve_triangular(root.mT, basis, upper=True).mT
                return InterpolatedGP(regression, contexts, nodes, spread)
    return BatchedGP(regression, contexts, errors)


def _root(covariance: Tensor, prior_variance: Tensor) -> Tensor:
    covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + _JITTER).add_(prior_variance[..., 0], alpha=_ROUNDING)
    return cholesky(covariance, 1e-10)


def _unchanged(values: Tensor) -> Tensor:
    return values
