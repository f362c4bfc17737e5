"""A kernel that is a sum of products k_x k_c, so that the contexts are paid for once and not for each candidate."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.gp.base import JointSampler, cholesky, constant, unwhiten, whiten
from phidro.gp.dense import ROUNDING, DenseGP
from phidro.gp.gaussian import BLOCK, JITTER, CholeskySampler
from phidro.gp.matheron import MatheronSampler
from phidro.kernels import RBF, correlations, pivoted_cholesky
from phidro.memory import block_entries, require_memory

_MAX_RANK = 256
_MAX_SAMPLED_RANK = 1024
_NARROW = 8  # columns of the contexts; with more, or a Matérn kernel, a basis is seldom small and the attempt is slow
_SMALL = 2**18  # entries of k_c; for means and averages, a smaller one is used sooner than a basis is found


class _Basis(NamedTuple):
    """The k_c of term t between the training points and the contexts is ``at_training[t].T @ at_contexts``."""

    at_training: Tensor  # V, (T, r, N); each term has rows of its own, and 0 in the others
    at_contexts: Tensor  # U, (r, n)


class ProductGP(DenseGP):
    """Means and averages need only products with k_c. Variances are cheap where k_c = V' U has a small rank r:

        variance = 1 - diag(U' A A' U),    A = (V * k_x) L^-T

    A candidate then costs r N² + n r² in place of n N².
    """

    @constant
    def sampler(self) -> JointSampler:
        bases = self._bases(_MAX_SAMPLED_RANK)
        return CholeskySampler(self) if bases is None else MatheronSampler(self, bases)

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        """The prior covariance of the contexts is the same for every candidate, so all are drawn at once."""
        if len(self.contexts) > 2 * BLOCK:
            return super().sample(x, normals)
        regression, in_c = self.regression, self._whole_context_kernel
        cross = reduce(torch.add, map(torch.mul, self._decision_kernel(self._normalized(x)).split(1, 1), in_c))
        whitened = whiten(regression.factor, cross)
        covariance = torch.baddbmm(self._context_covariance, whitened, whitened.mT, alpha=-1)
        covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + JITTER).add_(ROUNDING)
        g = (cross @ regression.alpha)[:, None] + normals.double() @ cholesky(covariance, 1e-12).mT
        return self.untransform(regression.outcome(g))

    @property
    def n_experiments(self) -> int:  # type: ignore[override]
        return min(max(2**30 // self.n_observations**2, 1024), 2**14)  # the variance of each costs N²

    def shifts(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> Tensor:
        """Each average's covariance with f is a sum of kernels, so one matrix product gives it in every context."""
        regression, at = self.regression, self._normalized(decisions)
        same = torch.equal(contexts, self.layout.contexts)
        grid = self if same else ProductGP(regression, replace(self.layout, contexts=contexts))
        solved = unwhiten(regression.factor, self._whitened_average(x, weights))
        explained = reduce(
            torch.matmul, grid._context_kernel, (self._decision_kernel(at) * solved[:, None, None]).flatten(2)
        )
        in_x, in_c = self._prior_factors(self._normalized(x), weights.double(), at, grid.contexts)
        variance = self._with_noise(grid._moments(at, regression.alpha)[1])
        return torch.baddbmm(explained, in_x.mT, in_c, beta=-1) * (regression.amplitude.square() * variance.rsqrt())

    def covariance_of_averages(self, x: Tensor, weights: Tensor) -> Tensor:
        at, weights, whitened = self._normalized(x), weights.double(), self._whitened_average(x, weights)
        blocks = zip(self.contexts.split(1024), weights.split(1024, -1), strict=True)
        factors = ((self._prior_factors(at, weights, at, block), its) for block, its in blocks)
        prior = sum((in_x * (in_c @ its.T)).sum(1) for (in_x, in_c), its in factors)
        return self.regression.amplitude.square() * (prior - whitened @ whitened.T)

    def _prior_covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        in_x, in_c = self._prior_factors(x, weights, points[:, self.layout.x_dims], points[:, self.layout.c_dims])
        return (in_x * in_c).sum(1)

    def _prior_factors(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """Return each term's k_x towards k decisions, ``(B, T, k)``, and its weights' k_c towards j contexts."""
        in_c = [weights @ each for each in self._covariances(self.contexts, contexts)]
        return torch.stack([*correlations(self.in_x, x, decisions)], 1), torch.stack(in_c, 1)

    def _block_size(self, entries: int) -> int:
        return max(entries // max(len(self.contexts), len(self.in_x) * self.n_observations), 8)

    def _times(self, x: Tensor, vector: Tensor) -> Tensor:
        return reduce(torch.matmul, self._context_kernel, (self._decision_kernel(x) * vector).flatten(1))

    def _average(self, x: Tensor, weights: Tensor) -> Tensor:
        in_c = reduce(torch.matmul, (matrix.T for matrix in reversed(self._context_kernel)), weights)
        return (in_c.view(len(x), len(self.in_x), -1) * self._decision_kernel(x)).sum(1)

    def _prior_variance(self, weights: Tensor) -> Tensor:
        if self._large_basis is None:
            return super()._prior_variance(weights)
        return (weights @ self._large_basis.at_contexts.T).square().sum(-1)

    def _moments(self, x: Tensor, vector: Tensor, with_variance: bool = True) -> tuple[Tensor, Tensor]:
        n, n_train, basis = len(self.contexts), self.n_observations, self._basis
        rank = n if basis is None else len(basis.at_contexts)
        if basis is None or rank * n_train**2 + rank**2 * (n_train + n) > 0.7 * n * n_train * (n_train + 100):
            return super()._moments(x, vector)
        kernel, explained = self._decision_kernel(x), []
        size = max(block_entries(x.device) // 4 // (rank * n_train), 1)
        for block in kernel.split(size):
            cross = reduce(torch.add, map(torch.mul, block.split(1, 1), basis.at_training))
            whitened = whiten(self.regression.factor, cross)
            gram = whitened @ whitened.detach().mT  # half of the gradient, which is symmetric
            if self._outer_products is None:
                explained.append(torch.stack([(each @ basis.at_contexts * basis.at_contexts).sum(0) for each in gram]))
            else:
                explained.append(gram.flatten(1) @ self._outer_products)
        mean = (kernel * vector).flatten(1) @ basis.at_training.mT.flatten(0, 1) @ basis.at_contexts
        half = torch.cat(explained)
        return mean, half.detach().lerp(half, 2)

    def _decision_kernel(self, x: Tensor) -> Tensor:
        """Return each term's k_x towards the training points, ``(B, T, N)``."""
        return torch.stack([*correlations(self.in_x, x, self.training_x)], 1)

    def _covariances(self, left: Tensor, right: Tensor) -> Iterator[Tensor]:
        """Yield each term's k_c, with its variance."""
        return map(torch.mul, (term.variance for term in self.in_c), correlations(self.in_c, left, right))

    def _bases(self, max_rank: int) -> list[Tensor] | None:
        """Return each term's basis at the training points and then the contexts, if the ranks' sum allows it."""
        points = torch.cat([self.training_c, self.contexts])
        bases: list[Tensor] = []
        require_memory(2 * max_rank * len(points), f"A basis of {len(self.contexts):,} contexts", points.device)
        for term in self.in_c:
            if (basis := pivoted_cholesky(term.correlation, points, max_rank - sum(map(len, bases)))) is None:
                return None
            bases.append(basis * term.variance.sqrt())
        return bases

    @constant
    def _basis(self) -> _Basis | None:
        rough = any(f.smoothness != RBF and f.columns for term in self.in_c for f in term.factors)
        if rough or self.contexts.shape[-1] > _NARROW:
            return None
        if (bases := self._bases(min(len(self.contexts) // 2, _MAX_RANK))) is None:
            return None
        at_training = torch.block_diag(*(basis[:, : self.n_observations] for basis in bases))
        at_training = at_training.unflatten(1, (len(bases), -1)).transpose(0, 1).contiguous()
        return _Basis(at_training, torch.cat([basis[:, self.n_observations :] for basis in bases]))

    @constant
    def _large_basis(self) -> _Basis | None:
        n = len(self.contexts)
        return self._basis if n * (n + self.n_observations) > _SMALL else None

    @constant
    def _context_kernel(self) -> list[Tensor]:
        """k_c, ``(T N, n)``, as the shortest product of matrices."""
        rows, n, basis = len(self.in_c) * self.n_observations, len(self.contexts), self._large_basis
        if basis is not None and len(basis.at_contexts) * (rows + n) < rows * n:
            return [basis.at_training.mT.flatten(0, 1), basis.at_contexts]
        require_memory(5 * rows * n, f"Scoring in {n:,} contexts", self.contexts.device)
        return [torch.cat([*self._covariances(self.training_c, self.contexts)])]

    @constant
    def _whole_context_kernel(self) -> Tensor:
        """The same multiplied out, ``(T, n, N)``."""
        return reduce(torch.matmul, self._context_kernel).unflatten(0, (len(self.in_c), -1)).mT.contiguous()

    @constant
    def _outer_products(self) -> Tensor | None:
        """u u' for each context, ``(r², n)``, which makes all variances one matrix product; None if it is too large."""
        assert self._basis is not None
        basis = self._basis.at_contexts
        if len(basis) * basis.numel() > 16 * block_entries(basis.device):
            return None
        return (basis[:, None, :] * basis).flatten(0, 1)
