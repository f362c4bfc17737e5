"""Scrambled Sobol points, and quasi-random draws from torch distributions."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import ComposeTransform, Distribution, Independent, MultivariateNormal, TransformedDistribution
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


def defined_by(distribution: Distribution, method: str) -> type:
    """Return the class that supplies a method; a subclass with its own density must not be taken for its parent."""
    return next(cls for cls in type(distribution).__mro__ if method in vars(cls))


def from_uniform(distribution: Distribution, uniform: Tensor) -> Tensor | None:
    """Map uniform numbers (..., *event_shape) to draws, or return None if the distribution has no such map."""
    family = defined_by(distribution, "log_prob")
    if isinstance(distribution, Independent) and family is Independent:
        return from_uniform(distribution.base_dist, uniform)
    if isinstance(distribution, TransformedDistribution) and family is TransformedDistribution:
        base = distribution.base_dist
        same_shape = base.batch_shape + base.event_shape == distribution.batch_shape + distribution.event_shape
        draws = from_uniform(base, uniform) if same_shape else None
        return None if draws is None else ComposeTransform(distribution.transforms)(draws)
    eps = torch.finfo(uniform.dtype).eps
    uniform = uniform.clamp(eps, 1 - eps)  # float32 rounds the outermost points to 0 and 1
    if isinstance(distribution, MultivariateNormal) and family is MultivariateNormal:
        normal = torch.special.ndtri(uniform).to(distribution.loc)
        return distribution.loc + torch.einsum("...ij,...j->...i", distribution.scale_tril, normal)
    if issubclass(defined_by(distribution, "icdf"), family):
        with suppress(NotImplementedError):
            return distribution.icdf(uniform)
    return None
