"""Joint samples of a sum of products by Matheron's rule, at a cost that is linear in the number of contexts."""

from typing import NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.gp.base import Draws, Extend, extended, next_rows, no_draws
from phidro.gp.dense import DenseGP
from phidro.kernels import Term
from phidro.memory import block_entries, require_memory

_JITTER = 1e-11  # of the prior variance; a baseline repeats the training x, so k_x is singular without it


class _Known(NamedTuple):
    """The functions h_j of one term at some x: their values there are ``coefficients @ factor.T``."""

    term: Term
    x: Tensor  # (k, d_x)
    factor: Tensor  # (k, k), the Cholesky factor of k_x
    coefficients: Tensor  # (S, r, k)

    def rows(self, x: Tensor) -> Tensor:
        """Return the rows that each batch of ``(B, q, d_x)`` adds to the factor, ``(B, q, k + q)``."""
        return next_rows(self.factor, self.term.correlation(x, self.x), self.term.correlation(x, x), _JITTER)


class MatheronSampler:
    """In a basis u_1..u_r of the contexts, the prior of a term k_x k_c is f(x, c) = sum_j u_j(c) h_j(x).

    The h_j are independent GPs with the kernel k_x, so they share one small Cholesky factor. Matheron's rule makes a
    prior sample a posterior one: add k(., training) K^-1 (targets - sample at the training points - noise).
    """

    def __init__(self, gp: DenseGP, bases: list[Tensor]) -> None:
        """Each basis, ``(r, N + n)``, is given at the training points and then at the contexts."""
        self.gp, regression, n, n_train = gp, gp.regression, len(gp.contexts), len(gp.regression.inputs)
        require_memory((6 + len(bases)) * n_train**2, f"Sampling a GP on {n_train:,} points", gp.contexts.device)
        self.training_x, noise = regression.inputs[:, gp.layout.x_dims], regression.noise.diag()
        self.factors, self.at_training, at_contexts = [], [], []
        for term, basis in zip(gp.in_x, bases, strict=True):
            kernel = term.correlation(self.training_x, self.training_x)
            self.factors.append(next_rows(kernel[:0, :0], kernel[:, :0], kernel, _JITTER))
            if n < len(basis):  # rotate, so that only n directions reach the contexts; the others act as noise
                basis = torch.linalg.qr(basis[:, n_train:], mode="complete").Q.T @ basis
                noise += kernel * (basis[n:, :n_train].T @ basis[n:, :n_train])
            self.at_training.append(basis[:n, :n_train])
            at_contexts.append(basis[:n, n_train:])
        self.noise_factor, self.at_contexts = psd_safe_cholesky(noise), regression.amplitude * torch.cat(at_contexts)
        self.ranks = [len(basis) for basis in at_contexts]
        self.n_per_row = sum(self.ranks)
        self.n_common = (self.n_per_row + 1) * n_train

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        return 6 * len(self.ranks) * n_rows * (len(self.training_x) + n_leading + n_rows)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        gp, n_train = self.gp, len(self.training_x)
        size = len(common) * self.n_per_row * (n_train + len(rows))
        require_memory(2 * size, f"Drawing {len(common):,} samples of a GP on {n_train:,} points", rows.device)
        parts = zip(gp.in_x, self.factors, self._condition(common), strict=True)
        known = [_Known(term, self.training_x, factor, coefficients) for term, factor, coefficients in parts]
        if len(rows) == 0:
            return no_draws, lambda x, its_normals: self._follow(known, x, its_normals)
        x = gp.regression.normalized(rows, gp.layout.x_dims)
        longer = [
            _Known(
                each.term,
                torch.cat([each.x, x]),
                extended(each.factor, each.rows(x[None])[0]),
                torch.cat([each.coefficients, its_normals.mT], -1),
            )
            for each, its_normals in zip(known, normals.split(self.ranks, -1), strict=True)
        ]
        return self._follow(known, rows[None], normals), lambda x, its_normals: self._follow(longer, x, its_normals)

    def _follow(self, known: list[_Known], x: Tensor, normals: Tensor) -> Draws:
        x = self.gp.regression.normalized(x, self.gp.layout.x_dims)
        rows = [each.rows(x).flatten(0, 1).T for each in known]

        def draws(samples: slice) -> Tensor:
            parts = zip(known, normals[samples].mT.split(self.ranks, 1), rows, strict=True)
            h = torch.cat([torch.cat([k.coefficients[samples], fresh], -1) @ its for k, fresh, its in parts], 1)
            values = torch.addmm(self.gp.regression.level, h.mT.flatten(0, 1), self.at_contexts)
            return self.gp.untransform(values.view(len(h), len(x), 1, x.shape[1], -1, 1))

        return draws

    def _condition(self, common: Tensor) -> list[Tensor]:
        """Return each term's coefficients, ``(S, r, N)``, of posterior samples of the h_j at the training x."""
        regression, normals = self.gp.regression, common.unflatten(-1, (self.n_per_row + 1, -1))
        coefficients = [part.to(torch.float64, copy=True) for part in normals[:, 1:].split(self.ranks, 1)]
        size = max(block_entries(common.device) // 2 // self.n_common, 1)
        for start in range(0, len(common), size):
            block = slice(start, start + size)
            terms = list(zip((each[block] for each in coefficients), self.factors, self.at_training, strict=True))
            missed = regression.targets - normals[block, 0].double() @ self.noise_factor.T
            for prior, factor, basis in terms:
                missed -= (prior @ factor.T).mul_(basis).sum(1)
            update = regression.solve(missed)
            for prior, factor, basis in terms:
                prior += (update[:, None] * basis) @ factor
        return coefficients
