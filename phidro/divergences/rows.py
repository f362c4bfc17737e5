"""What the solvers share.

Each takes rows of gaps, ``(rows, n_contexts)`` in float64, weights for all of them or for each, and a radius for each.
It returns a ``Solution``.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EPS = torch.finfo(torch.float64).eps
TINY = torch.finfo(torch.float64).tiny


class Solution(NamedTuple):
    """The adversary's weights, ``(rows, n_contexts)``, and its duals in units of the gaps, ``(rows,)``."""

    weights: Tensor
    lam: Tensor
    b: Tensor
    converged: Tensor

    def update(self, rows: Tensor, other: "Solution") -> None:
        """Overwrite the given rows with another solution."""
        for mine, theirs in zip(self, other, strict=True):
            mine[rows] = theirs


def average(x: Tensor, weights: Tensor) -> Tensor:
    """Return E_p[x] for each row."""
    return x @ weights if weights.ndim == 1 else torch.linalg.vecdot(x, weights)


def weights_of(rows: Tensor | slice, weights: Tensor) -> Tensor:
    """Return the weights of some of the rows."""
    return weights if weights.ndim == 1 else weights[rows]


def on_minimum(gaps: Tensor, weights: Tensor) -> Tensor:
    """Return the distribution on each row's worst contexts: in proportion to their weights, or even if all are 0."""
    share = torch.eq(gaps, 0, out=torch.empty_like(gaps)).mul_(weights + TINY)
    return share.div_(share.sum(-1, keepdim=True))


def rounding_floor(n_contexts: int) -> float:
    """Return the rounding error of a weighted mean of order 1, below which no divergence can be resolved."""
    return EPS * (8 + n_contexts**0.5)
