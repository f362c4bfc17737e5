"""A kernel that is a sum of products k_x k_c, so that the contexts are paid for once and not for each candidate."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.gp.base import JointSampler, constant, whiten
from phidro.gp.dense import DenseGP
from phidro.gp.gaussian import CholeskySampler
from phidro.gp.matheron import MatheronSampler
from phidro.kernels import pivoted_cholesky
from phidro.memory import block_entries, require_memory

_MAX_RANK = 256
_MAX_SAMPLED_RANK = 1024
_NARROW = 8  # columns of the contexts; with more, a basis is seldom found and the attempt is slow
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
        return torch.stack([term.correlation(x, self.training_x) for term in self.in_x], 1)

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
        rows, (n, d_c) = len(self.in_c) * self.n_observations, self.contexts.shape
        basis = self._large_basis if d_c <= _NARROW else None
        if basis is not None and len(basis.at_contexts) * (rows + n) < rows * n:
            return [basis.at_training.mT.flatten(0, 1), basis.at_contexts]
        require_memory(5 * rows * n, f"Scoring in {n:,} contexts", self.contexts.device)
        return [torch.cat([term.variance * term.correlation(self.training_c, self.contexts) for term in self.in_c])]

    @constant
    def _outer_products(self) -> Tensor | None:
        """u u' for each context, ``(r², n)``, which makes all variances one matrix product; None if it is too large."""
        assert self._basis is not None
        basis = self._basis.at_contexts
        if len(basis) * basis.numel() > 16 * block_entries(basis.device):
            return None
        return (basis[:, None, :] * basis).flatten(0, 1)
