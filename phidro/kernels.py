"""Kernels that are sums of products of RBF, Matérn and categorical factors, and factorisations of their matrices."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.devices import Constant
from phidro.memory import block_entries

RBF = math.inf  # a Matérn kernel of infinite smoothness

_SMALLEST_EXPONENT = -150.0  # keeps products of kernel values clear of denormal numbers, which are very slow
_FEW_COLUMNS = 8
_UNRELATED = 1e6  # a frequency at which the phases of different levels have nothing to do with each other
SAME = 1e-11  # between keys: far more than roundings add up to, and far less than the finest step of a parameter
ROUNDING = 0.01  # a real value within this share of its range from a planned one is that value, rounded
_RESIDUAL = 2e-15  # a few roundings of a unit diagonal, so a complete basis is as exact as the matrix itself


@dataclass(frozen=True, eq=False)
class Factor:
    """A function of r² = sum_i ((a_i - b_i) / lengths_i)² over some columns of the points a and b.

    A categorical factor is an RBF in which two unequal values are 1 apart.
    """

    smoothness: float  # 0.5, 1.5, 2.5 or RBF
    columns: list[int]
    lengths: Tensor  # one for each of those columns
    categorical: bool = False

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        """``(..., a, d)`` and ``(..., b, d)`` give ``(..., a, b)``."""
        if self.categorical:
            return (self.distances(left, right) / -2).exp()
        return _Stationary.apply(self._scaled(left), self._scaled(right), self.smoothness)

    def distances(self, left: Tensor, right: Tensor) -> Tensor:
        """Return r²."""
        if not (self.categorical and self.columns):
            return squared_distances(self._scaled(left), self._scaled(right))
        weights = zip(self.columns, self.lengths**-2, strict=True)
        return reduce(torch.add, ((left[..., :, None, i] != right[..., None, :, i]) * weight for i, weight in weights))

    def precisions(self, d: int) -> Tensor:
        """Return 1 / length² in each of d columns, which is 0 in those that the factor ignores."""
        return self.lengths**-2 @ torch.eye(d, dtype=self.lengths.dtype, device=self.lengths.device)[self.columns]

    def on(self, columns: Sequence[int]) -> Self:
        """Return the part of r² that comes from the given columns, for points that have those columns alone."""
        places = {column: place for place, column in enumerate(columns)}
        kept = [i for i, column in enumerate(self.columns) if column in places]
        return replace(self, columns=[places[self.columns[i]] for i in kept], lengths=self.lengths[kept])

    def _scaled(self, points: Tensor) -> Tensor:
        return (points if self.columns == list(range(points.shape[-1])) else points[..., self.columns]) / self.lengths


@dataclass(frozen=True, eq=False)
class Term:
    """A product of factors, times the variance that it contributes. With no factors it is a constant."""

    variance: Tensor
    factors: list[Factor]

    def correlation(self, left: Tensor, right: Tensor, known: Mapping[Factor, Tensor] | None = None) -> Tensor:
        """Return the product without the variance. The values of the factors may be ``known`` already."""
        if values := [known[factor] if known else factor(left, right) for factor in self.factors if factor.columns]:
            return reduce(torch.mul, values)
        return left.new_ones(*left.shape[:-1], right.shape[-2])

    def frequencies(self, d: int, n: int) -> tuple[Tensor, Tensor]:
        """Draw n from the spectrum: their parts in the continuous and in the categorical factors, each ``(d, n)``."""
        smooth, abrupt = self.variance.new_zeros(2, d, n)
        for factor in self.factors:
            frequencies = normals_like(smooth, len(factor.columns), n)
            if factor.categorical:  # with the chance of the factor's value, a feature does not tell two levels apart
                uniform = torch.special.ndtr(normals_like(smooth, *frequencies.shape))
                tells_apart = uniform > (factor.lengths[:, None] ** -2 / -2).exp()
                abrupt[factor.columns] += _UNRELATED * frequencies * tells_apart
                continue
            if factor.smoothness != RBF:  # a Matérn kernel's spectrum is Student's t with 2 nu degrees of freedom
                frequencies /= normals_like(smooth, round(2 * factor.smoothness), n).square().mean(0).sqrt()
            smooth[factor.columns] += frequencies / factor.lengths[:, None]
        return smooth, abrupt


def normals_like(like: Tensor, *shape: int) -> Tensor:
    """Draw with the CPU's global generator, so that a seed means the same on every device."""
    return torch.randn(shape, dtype=torch.float64, device="cpu").to(like)


def terms_on(terms: Sequence[Term], columns: Sequence[int]) -> list[Term]:
    """Return the terms with each factor cut down to the given columns. Those that shared a factor still do."""
    cut = {factor: factor.on(columns) for factor in _factors(terms)}
    return [Term(term.variance, [cut[factor] for factor in term.factors]) for term in terms]


def correlations(terms: Sequence[Term], left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """Yield that of each term. A factor that several share is computed once."""
    known = {factor: factor(left, right) for factor in _factors(terms) if factor.columns}
    return (term.correlation(left, right, known) for term in terms)


def kernel_matrix(terms: Sequence[Term], left: Tensor, right: Tensor) -> Tensor:
    """Return the sum of the terms: ``(..., a, d)`` and ``(..., b, d)`` give ``(..., a, b)``."""
    return reduce(torch.add, map(torch.mul, (term.variance for term in terms), correlations(terms, left, right)))


def _factors(terms: Sequence[Term]) -> list[Factor]:
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


def squared_distances(left: Tensor, right: Tensor, exact: bool = False) -> Tensor:
    """Return |a - b|² between all rows: ``(..., a, d)`` and ``(..., b, d)`` give ``(..., a, b)``.

    Equal rows of many columns are sure to give 0 only if ``exact``.
    """
    if exact or left.shape[-1] <= _FEW_COLUMNS or right.numel() == 0:
        if left.is_cpu:
            return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist").square()
        return _by_differences(left, right, lambda differences: torch.linalg.vecdot(differences, differences))
    # Expanding the square is far faster, but loses digits with the points' distance from the origin. The median of a
    # few points is an origin that an outlier does not move.
    origin = right[..., :5, :].median(-2, keepdim=True).values
    return expanded_distances(left - origin, right - origin).clamp_(min=0)


def expanded_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return |a|² - 2 a.b + |b|² between all rows. For points near the origin that is |a - b|², up to a rounding."""
    sizes = (left * left).sum(-1, keepdim=True)
    others = sizes if right is left else (right * right).sum(-1, keepdim=True)
    return (left @ (-2 * right).mT).add_(sizes).add_(others.mT)


def same(left: Tensor, right: Tensor) -> Tensor:
    """Return which rows are the same point: ``(..., a, d)`` and ``(..., b, d)`` give ``(..., a, b)``.

    Encodings of one value can differ by a rounding, as between devices, so points are never compared with ``==``.
    """
    return (keys(left)[..., :, None] - keys(right)[..., None, :]).abs_() < SAME


def keys(points: Tensor) -> Tensor:
    """Return one number for each point, ``(...)``, which different points all but never share."""
    return points.detach().double() @ _direction(points.shape[-1]).on(points.device)


@cache
def _direction(width: int) -> Constant:
    return Constant(1 + np.random.default_rng(0).random(width))


def largest_differences(left: Tensor, right: Tensor) -> Tensor:
    """Return max |a - b| over the columns: ``(..., a, d)`` and ``(..., b, d)`` give ``(..., a, b)``."""
    if left.is_cpu:
        return torch.cdist(left, right, torch.inf)
    return _by_differences(left, right, lambda differences: differences.abs().amax(-1))


def _by_differences(left: Tensor, right: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
    """CUDA's exact ``cdist`` spends a block of threads on each pair, so plain differences are far quicker there."""
    size = max(block_entries(left.device) // max(left.shape[:-2].numel() * right.shape[-2:].numel(), 1), 1)
    blocks = [reduction(block[..., None, :] - right[..., None, :, :]) for block in left.split(size, -2)]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -2)


def value_and_slope(squared: Tensor, smoothness: float) -> tuple[Tensor, Tensor]:
    """Return a Matérn kernel's k and -2 dk / dr². Overwrites ``squared``."""
    if smoothness == RBF:
        value = squared.mul_(-0.5).clamp_(min=_SMALLEST_EXPONENT).exp_()
        return value, value
    squared.mul_(2 * smoothness).clamp_(1e-60, _SMALLEST_EXPONENT**2)
    distance = squared.rsqrt().mul_(squared)  # twice as fast as a root
    decay = distance.neg().exp_()
    if smoothness == 0.5:  # a cone, whose tip has no slope
        return decay, (decay / distance).mul_(distance > 1e-12)
    first_order = distance.add_(1).mul_(decay)
    if smoothness == 1.5:
        return first_order, decay.mul_(3)
    return torch.addcmul(first_order, squared, decay, value=1 / 3, out=squared), first_order.mul_(5 / 3)


class _Stationary(torch.autograd.Function):
    """k(|a - b|²) between all rows. Autograd's own gradient would divide by distances, which can be 0."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, smoothness: float) -> Tensor:
        value, slope = value_and_slope(squared_distances(left, right), smoothness)
        ctx.save_for_backward(left, right, slope)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        left, right, slope = ctx.saved_tensors
        pull = upstream * slope
        sides = zip(ctx.needs_input_grad, [(pull, left, right), (pull.mT, right, left)], strict=False)
        return *(w @ b - w.sum(-1, keepdim=True) * a if needed else None for needed, (w, a, b) in sides), None


def pivoted_cholesky(kernel: Callable[[Tensor, Tensor], Tensor], points: Tensor, max_rank: int) -> Tensor | None:
    """Return F, ``(rank, len(points))``, with F' F equal to a correlation matrix, or None if that rank is too low."""
    factor = points.new_empty(min(max_rank, len(points)), len(points))
    residual = points.new_ones(len(points))
    for rank in range(len(factor) + 1):
        largest, pivot = residual.max(0, keepdim=True)
        if largest <= _RESIDUAL or rank == len(points):
            return factor[:rank]
        if rank < len(factor):
            known = factor[:rank]
            factor[rank] = (kernel(points[pivot], points)[0] - known[:, pivot][:, 0] @ known) * largest.rsqrt()
            residual.sub_(factor[rank].square()).index_fill_(0, pivot, 0)
    return None
