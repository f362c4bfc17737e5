"""Joint samples of a sum of products by Matheron's rule, at a cost that is linear in the number of contexts."""

from functools import partial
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
    """The r functions h_j of one term at k known x. Their values there are (mean + deviations) @ factor.T."""

    term: Term
    x: Tensor  # (k, d_x)
    factor: Tensor  # (k, k), the Cholesky factor of k_x
    mean: Tensor  # (r, k)
    deviations: Tensor  # (S, r, k); only the first of each pair, if samples come in pairs of opposite sign

    def rows(self, x: Tensor) -> Tensor:
        """Return the rows that each batch of ``(B, q, d_x)`` adds to the factor, ``(B, q, k + q)``."""
        return next_rows(self.factor, self.term.correlation(x, self.x), self.term.correlation(x, x), _JITTER)

    def followed_by(self, x: Tensor, normals: Tensor) -> "_Known":
        """Return the functions at P more x too, ``(P, d_x)``, from normals, ``(S, P, r)``."""
        factor, mean = extended(self.factor, self.rows(x[None])[0]), torch.nn.functional.pad(self.mean, (0, len(x)))
        return _Known(self.term, torch.cat([self.x, x]), factor, mean, torch.cat([self.deviations, normals.mT], -1))

    def at(self, x: Tensor, normals: Tensor) -> Draws:
        """Return samples at ``(B, q, d_x)`` from normals, ``(S, q, r)``. They are ``(s, B q, r)``."""
        explained, remainder = self.rows(x).flatten(0, 1).T.tensor_split([len(self.x)])
        mean, paired = self.mean @ explained, len(self.deviations) < len(normals)

        def draws(samples: slice) -> Tensor:
            h = self.deviations[slice(samples.start // 2, samples.stop // 2) if paired else samples] @ explained
            h = (torch.stack([mean + h, mean - h], 1).flatten(0, 1) if paired else mean + h).mT
            return h + remainder.T @ normals[samples].double()

        return draws


class MatheronSampler:
    """In a basis u_1..u_r of the contexts, the prior of a term k_x k_c is f(x, c) = sum_j u_j(c) h_j(x).

    The h_j are independent GPs with the kernel k_x, so they share one small Cholesky factor. Matheron's rule makes a
    prior sample a posterior one: add k(., training) K^-1 (targets - sample at the training points - noise).
    """

    in_order = True

    def __init__(self, gp: DenseGP, bases: list[Tensor]) -> None:
        """Each basis, ``(r, N + n)``, is given at the training points and then at the contexts."""
        self.gp, regression, n, n_train = gp, gp.regression, len(gp.contexts), gp.n_observations
        require_memory((6 + len(bases)) * n_train**2, f"Sampling a GP on {n_train:,} points", gp.contexts.device)
        self.factors, self.at_training, at_contexts, noise = [], [], [], regression.noise.diag()
        for term, basis in zip(gp.in_x, bases, strict=True):
            kernel = term.correlation(gp.training_x, gp.training_x)
            self.factors.append(next_rows(kernel[:0, :0], kernel[:, :0], kernel, _JITTER))
            if n < len(basis):  # rotate, so that only n directions reach the contexts; the others act as noise
                basis = torch.linalg.qr(basis[:, n_train:], mode="complete").Q.T @ basis
                noise += kernel * (basis[n:, :n_train].T @ basis[n:, :n_train])
            self.at_training.append(basis[:n, :n_train].contiguous())
            at_contexts.append(basis[:n, n_train:])
        self.noise_factor, self.at_contexts = psd_safe_cholesky(noise), regression.amplitude * torch.cat(at_contexts)
        self.ranks = [len(basis) for basis in at_contexts]
        self.n_per_row = sum(self.ranks)
        self.n_common = (self.n_per_row + 1) * n_train

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        return 6 * len(self.ranks) * n_rows * (self.gp.n_observations + n_leading + n_rows)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        gp, size = self.gp, common.numel() + normals.numel()
        require_memory(2 * size, f"Drawing {len(common):,} samples of {gp.n_observations:,} points", rows.device)
        paired = all(len(each) % 2 == 0 and torch.equal(each[::2], -each[1::2]) for each in (common, normals))
        kept, x = slice(None, None, 2 if paired else 1), gp.regression.normalized(rows, gp.layout.x_dims)
        known = self._condition(common[kept])
        shares = zip(known, normals[kept].split(self.ranks, -1), strict=True)
        longer = [each.followed_by(x, its) for each, its in shares] if len(rows) else known
        return self._follow(known, rows[None], normals) if len(rows) else no_draws, partial(self._follow, longer)

    def _follow(self, known: list[_Known], x: Tensor, normals: Tensor) -> Draws:
        x = self.gp.regression.normalized(x, self.gp.layout.x_dims)
        terms = [each.at(x, its) for each, its in zip(known, normals.split(self.ranks, -1), strict=True)]

        def draws(samples: slice) -> Tensor:
            h = torch.cat([term(samples) for term in terms], -1)
            values = (h @ self.at_contexts).add_(self.gp.regression.level)
            return self.gp.untransform(values.view(len(h), len(x), 1, x.shape[1], -1, 1))

        return draws

    def _condition(self, common: Tensor) -> list[_Known]:
        """Return posterior samples of each term's h_j at the training x."""
        gp, normals = self.gp, common.unflatten(-1, (self.n_per_row + 1, -1))
        deviations = [part.to(torch.float64, copy=True).contiguous() for part in normals[:, 1:].split(self.ranks, 1)]
        size = max(block_entries(common.device) // 2 // self.n_common, 1)
        for noise, *priors in zip(normals[:, 0].split(size), *(each.split(size) for each in deviations), strict=True):
            terms = list(zip(priors, self.factors, self.at_training, strict=True))
            at_training = sum(((prior @ factor.T).mul_(basis).sum(1) for prior, factor, basis in terms))
            update = gp.regression.solve(noise.double() @ self.noise_factor.T + at_training)
            for prior, factor, basis in terms:
                prior.flatten(0, 1).addmm_((update[:, None] * basis).flatten(0, 1), factor, alpha=-1)
        return [
            _Known(term, gp.training_x, factor, (gp.regression.alpha * basis) @ factor, its)
            for term, factor, basis, its in zip(gp.in_x, self.factors, self.at_training, deviations, strict=True)
        ]
