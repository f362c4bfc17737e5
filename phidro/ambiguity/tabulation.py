"""A distribution as a large weighted table of values, which goes as far into its tails as the distribution allows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution
from torch.quasirandom import SobolEngine

from phidro.distributions import declared_support, defined_by, from_uniform, innermost, log_density, onto_support
from phidro.seeding import next_seed

_REACH = 7.9  # in normal deviations; float64 cannot tell a further quantile from 1
_WIDER = 2.5
_DRAWS = 2**16
_LOST = 0.01  # a density whose total is further from 1 does not describe the draws


class Table(NamedTuple):
    """Values, ``(m, d)``, and their masses, ``(m,)``, which sum to 1. Both are float64 on the CPU."""

    values: Tensor
    masses: Tensor

    @classmethod
    def of(cls, values: Tensor, masses: Tensor) -> "Table":
        """Keep the rows that have mass."""
        values, masses = values.reshape(len(values), -1).double().cpu(), masses.double().cpu()
        return cls(values[masses > 0], masses[masses > 0] / masses.sum())

    def joined(self, values: Tensor, masses: Tensor) -> "Table":
        """Add rows."""
        return Table.of(torch.cat([self.values, values]), torch.cat([self.masses, masses]))


def tabulate(distribution: Distribution, size: int) -> list[Table]:
    """Return a table of about ``size`` rows or more for each number in a draw, or one for all if they are dependent."""
    values, masses = _tabulate(distribution, size)
    if masses.ndim == 1:
        return [Table.of(values, masses)]
    return [Table.of(*pair) for pair in zip(values.reshape(len(values), -1).T, masses.flatten(1).T, strict=True)]


def at_normal_scores(distribution: Distribution, z: Tensor) -> Tensor | None:
    """Map standard normal points, ``(m, d)``, to draws of the same shape, or return None if there is no such map."""
    example = distribution.sample()
    draws = from_uniform(distribution, torch.special.ndtr(z.to(example.device)).reshape(-1, *example.shape))
    return None if draws is None else draws.reshape(z.shape).to(z)


def sobol_uniforms(*shape: int) -> Tensor:
    """Return scrambled Sobol points, ``(..., d)``."""
    engine = SobolEngine(shape[-1], scramble=True, seed=next_seed())
    return engine.draw(math.prod(shape[:-1]), dtype=torch.float64).clamp(1e-9, 1 - 1e-9).view(shape)


def wide_normals(sets: int, n: int, d: int) -> tuple[Tensor, Tensor]:
    """Return sets of points, ``(sets, n, d)``, and masses that make each standard normal. Half are spread wider."""
    z = torch.special.ndtri(sobol_uniforms(sets, n, d))
    wider = 1 + (_WIDER - 1) * min(1, 3 / d) ** 0.5
    z[:, n // 2 :] *= wider
    masses = (d * math.log(wider) - z.square().sum(-1) * (1 - wider**-2) / 2).sigmoid()
    return z, masses / masses.sum(-1, keepdim=True)


def _tabulate(distribution: Distribution, size: int) -> tuple[Tensor, Tensor]:
    """Return values, ``(m, ...)``, and relative masses: of the same shape if entries are independent, else ``(m,)``."""
    family, shape = defined_by(distribution, "log_prob"), distribution.batch_shape + distribution.event_shape
    if isinstance(distribution, dist.Independent) and family is dist.Independent:
        return _tabulate(distribution.base_dist, size)
    if isinstance(distribution, dist.TransformedDistribution) and family is dist.TransformedDistribution:
        transform = dist.ComposeTransform(distribution.transforms)
        if transform.domain.event_dim == 0:
            values, masses = _tabulate(distribution.base_dist, size)
            return transform(values.to(distribution.sample().device)), masses
    if distribution.event_shape.numel() == 1:
        z = torch.linspace(-_REACH, _REACH, size, dtype=torch.float64)[:, None].expand(-1, shape.numel())
        masses = (-z.square() / 2).exp()
    else:
        z, masses = (part[0] for part in wide_normals(1, 4 * size, shape.numel()))
    if (mapped := at_normal_scores(distribution, z)) is not None:
        return mapped.reshape(-1, *shape), masses
    draws = distribution.sample(torch.Size([_DRAWS]))
    if defined_by(innermost(distribution), "log_prob") is not Distribution:
        values, masses = (_weigh_jointly if distribution.event_shape else _weigh_grid)(distribution, draws)
        if ((masses.sum(0) - 1).abs() < _LOST).all():
            return values, masses
    return draws.double(), torch.ones(_DRAWS if distribution.event_shape else draws.shape, dtype=torch.float64)


def _weigh_grid(distribution: Distribution, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The trapezoid rule for single numbers. Draws find the peaks, steps from them the slopes, and a grid the tails."""
    whole, bijection = declared_support(distribution).is_discrete, onto_support(distribution)
    some = bijection.inv(draws[:4096].double()).nan_to_num(posinf=40.0, neginf=-40.0)
    steps = torch.linspace(-12, 12, 2**14).to(some).sinh().view(-1, *[1] * (draws.ndim - 1))
    scale = some.std(0) + whole
    beside = some + scale * torch.randn(4, *some.shape).to(some) * 1e-5 ** torch.rand(4, *some.shape).to(some)
    grid = torch.cat([some, *beside, some.median(0).values + steps * scale]).sort(0).values
    grid = grid.round() if whole else grid
    values, log_densities = _at(distribution, bijection, grid, draws.dtype)
    return values, log_densities.exp() * torch.gradient(grid, dim=0)[0]


def _weigh_jointly(distribution: Distribution, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Importance sampling for vectors, from the draws and from as many of a wide Laplace distribution."""
    if declared_support(distribution).is_discrete or distribution.batch_shape:
        return draws, torch.zeros(len(draws))
    bijection = onto_support(distribution)
    own = bijection.inv(draws.double()).nan_to_num(posinf=40.0, neginf=-40.0)
    wide = dist.Laplace(own.mean(0), 1.5 * own.std(0) + 1e-300)
    points = torch.cat([own, wide.icdf(sobol_uniforms(len(own), own[0].numel()).to(own).view_as(own))])
    values, log_densities = _at(distribution, bijection, points, draws.dtype)
    return values, (log_densities - wide.log_prob(points).flatten(1).sum(-1)).sigmoid() / len(own)


def _at(distribution: Distribution, bijection: dist.Transform, free: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the values at free coordinates, and the log-density of these; one that overflows counts as 0."""
    values = bijection(free)
    log_densities = log_density(distribution, values.to(dtype))
    stretch = bijection.log_abs_det_jacobian(free, values).reshape(*log_densities.shape, -1).sum(-1)
    return values, (log_densities + stretch).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
