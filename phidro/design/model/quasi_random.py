"""Scrambled Sobol points."""

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from phidro.seeding import next_seed

_CELLS = 2**SobolEngine.MAXBIT


def sobol_net(n: int, dim: int) -> Tensor:
    """Return the binary digits, as integers (n, dim), of scrambled Sobol points."""
    points = SobolEngine(dim, scramble=True, seed=next_seed()).draw(n, dtype=torch.float64)
    return (points * _CELLS).long().clamp(max=_CELLS - 1)


def shifted(net: Tensor, copies: int) -> Tensor:
    """Return independent digital shifts of a net (n, dim): (copies, n, dim), float64, uniform inside (0, 1)."""
    return ((net ^ torch.randint(_CELLS, (copies, 1, net.shape[-1]))).double() + 0.5) / _CELLS


def sobol(copies: int, n: int, dim: int) -> Tensor:
    """Return independent sets of scrambled Sobol points, (copies, n, dim)."""
    return shifted(sobol_net(n, dim), copies)
