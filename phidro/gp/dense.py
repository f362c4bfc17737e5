"""A recognised kernel, evaluated between every candidate, context and training point."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Self

import torch
from botorch.exceptions import UnsupportedError
from botorch.models.transforms import Log
from torch import Tensor

from phidro.gp.base import Layout, constant, unwhiten, whiten
from phidro.gp.gaussian import GaussianGP
from phidro.gp.regression import Regression
from phidro.gradients import KnownSlopes
from phidro.kernels import RBF, Factor, kernel_matrix, normals_like, terms_on, value_and_slope
from phidro.memory import block_entries, require_memory

_FREQUENCIES = 512  # of a path, for each term; each gives a sine and a cosine, so BoTorch's 1,024 features
# Weights' deviations from their mean go through k_c in float32, at twice the speed, if the contexts are many and the
# sum of the squared weights is small. The error is then under 1e-8 of the prior variance.
_MANY_CONTEXTS, _DIFFUSE = 1024, 0.01
_FEW_ROWS = 256  # up to here, a product with L^-T is faster than a triangular solve
ROUNDING = 1e-13  # of the prior variance; it keeps a joint covariance positive where the data leave almost none


class DenseGP(GaussianGP):
    """mean = k alpha and variance = 1 - |k L^-T|², where each factor of k is a function of r_x² + r_c².

    A candidate costs n N kernel values, and n N² for its variances. This is the form of a Matérn factor that spans
    columns of both x and c. Below the public methods, everything is in the units of the regression's g.
    """

    n_observations: int

    def __init__(self, regression: Regression, layout: Layout) -> None:
        self.regression, self.layout, self.n_observations = regression, layout, len(regression.inputs)
        self.contexts = regression.normalized(layout.contexts, layout.c_dims)
        self.in_x, self.in_c = (terms_on(regression.terms, dims) for dims in (layout.x_dims, layout.c_dims))
        self.training_x, self.training_c = regression.inputs[:, layout.x_dims], regression.inputs[:, layout.c_dims]
        self._x_origin, self._x_width = regression.origin[layout.x_dims], regression.width[layout.x_dims]
        self.block_size = self._block_size(block_entries(self.contexts.device))

    def mean(self, x: Tensor) -> Tensor:
        return self.typical(x) if self.regression.warp is None else self.marginals(x)[0]

    def typical(self, x: Tensor) -> Tensor:
        return self.untransform(self.regression.outcome(self._times(self._normalized(x), self.regression.alpha)))

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        regression = self.regression
        mean, explained = self._moments(self._normalized(x), self.regression.alpha)
        mean, variance = regression.outcome(mean), regression.amplitude.square() * (1 - explained)
        if regression.warp is None:
            return mean, variance
        if type(regression.warp) is not Log:
            raise UnsupportedError(f"Under {type(regression.warp).__name__} a mean has no formula; use RobustModel.")
        mean = (mean + variance / 2).exp()
        return mean, variance.expm1() * mean.square()

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        explained = self._whitened_average(x, weights).square().sum(-1)
        return self.regression.amplitude.square() * (self._prior_variance(weights.double()) - explained)

    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        regression = self.regression
        prior = self._prior_covariance(self._normalized(x), weights.double(), regression.normalized(points))
        explained = self._whitened_average(x, weights) @ whiten(regression.factor, regression.towards(points)).T
        return regression.amplitude.square() * (prior - explained)

    def variance_of_result(self, points: Tensor) -> Tensor:
        explained = whiten(self.regression.factor, self.regression.towards(points)).square().sum(-1)
        return self._with_noise(explained)

    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        if y is not None and self.regression.warp is not None:
            y = self.regression.warp(y[:, None])[0][:, 0]
        return type(self)(self.regression.condition(points, y), self.layout)

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        regression, inputs = self.regression, self.regression.normalized(points)
        cross = regression.towards(points)
        whitened = whiten(regression.factor, cross)
        covariance = kernel_matrix(regression.terms, inputs, inputs) - whitened @ whitened.mT
        covariance.diagonal(dim1=-2, dim2=-1).add_(ROUNDING)
        return regression.outcome(cross @ regression.alpha)[None], regression.amplitude.square() * covariance[None]

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        regression = self.regression
        prior = kernel_matrix(regression.terms, regression.normalized(left), regression.normalized(right))
        of_left, of_right = (whiten(regression.factor, regression.towards(points)) for points in (left, right))
        return regression.amplitude.square() * torch.addmm(prior, of_left, of_right.T, alpha=-1)[None]

    def untransform(self, samples: Tensor) -> Tensor:
        return samples if self.regression.warp is None else self.regression.warp.untransform(samples)[0]

    def path(self) -> Callable[[Tensor], Tensor]:
        """A prior of random Fourier features, corrected by the posterior mean of what it misses (Matheron's rule).

        cos(w.x + w.c + phase) splits into a factor in x and one in c, so all the contexts cost one matrix product.
        """
        regression, layout, n = self.regression, self.layout, len(self.contexts)
        require_memory(6 * _FREQUENCIES * len(self.in_x) * n, f"A path in {n:,} contexts", self.contexts.device)
        spectra = [term.frequencies(regression.inputs.shape[-1], _FREQUENCIES) for term in regression.terms]
        smooth, abrupt = (torch.cat(parts, -1) for parts in zip(*spectra, strict=True))
        variances = torch.cat([term.variance.expand(_FREQUENCIES) for term in regression.terms])
        of_cosine, of_sine = normals_like(variances, 2, len(variances)) * (variances / _FREQUENCIES).sqrt()

        angles = regression.inputs @ (smooth + abrupt)
        noise = regression.noise.sqrt() * normals_like(regression.noise, len(angles))
        missed = regression.targets - angles.cos() @ of_cosine - angles.sin() @ of_sine - noise
        update = regression.solve(missed[None])[0]

        angles = self.contexts @ (smooth + abrupt)[layout.c_dims]
        cosine, sine = angles.cos(), angles.sin()
        in_contexts = torch.cat([of_cosine * cosine + of_sine * sine, of_sine * cosine - of_cosine * sine], -1)
        in_contexts, smooth, abrupt = in_contexts.T, smooth[layout.x_dims], abrupt[layout.x_dims]

        def path(x: Tensor) -> Tensor:
            x = self._normalized(x)
            angles = x @ smooth + x.detach() @ abrupt
            prior = torch.cat([angles.cos(), angles.sin()], -1) @ in_contexts
            return self.untransform(regression.outcome(prior + self._times(x, update))[..., None])[..., 0]

        return path

    def _block_size(self, entries: int) -> int:
        return max(2 * entries // (len(self.contexts) * self.n_observations), 1)  # an average keeps its kernel values

    def _normalized(self, x: Tensor) -> Tensor:
        return (x.double() - self._x_origin) / self._x_width

    def _whitened_average(self, x: Tensor, weights: Tensor) -> Tensor:
        if (warp := self.regression.warp) is not None:
            raise ValueError(
                f"The variance of an average needs a Gaussian posterior, but {type(warp).__name__} gives a "
                "TransformedPosterior; use RobustUpperConfidenceBound or RobustModel."
            )
        return whiten(self.regression.factor, self._average(self._normalized(x), weights.double()))

    def _with_noise(self, explained: Tensor) -> Tensor:
        """Return the variance of a result, in the units of f."""
        return self.regression.amplitude.square() * ((1 - explained).clamp(min=ROUNDING) + self.regression.noise.mean())

    def _prior_covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        """Return that of each average with g at whole points, ``(B, k)``."""
        every = replace(self.layout, contexts=self.contexts).join(x)
        pairs = zip(weights, every, strict=True)
        return torch.stack([its @ kernel_matrix(self.regression.terms, rows, points) for its, rows in pairs])

    def _times(self, x: Tensor, vector: Tensor) -> Tensor:
        """Return k vector, ``(B, n)``."""
        return self._moments(x, vector, with_variance=False)[0]

    def _average(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return weights' k, ``(B, N)``. Autograd sees to the weights."""
        total = x.new_zeros(len(x), self.n_observations)
        slopes = x.new_zeros(*total.shape, x.shape[-1] * x.requires_grad)
        for rows, span, kernel, parts in self._tiles(x):
            total[rows] += (weights[rows, None, span] @ kernel)[:, 0]
            for slope, towards in parts:
                slopes[rows] += (weights[rows, None, span].detach() @ slope).mT * towards
        return KnownSlopes.apply(x, total, slopes)

    def _moments(self, x: Tensor, vector: Tensor, with_variance: bool = True) -> tuple[Tensor, Tensor]:
        """Return k vector and |k L^-T|², each ``(B, n)``."""
        factor, moments = self.regression.factor, x.new_zeros(len(x), 2, len(self.contexts))
        slopes = x.new_zeros(*moments.shape, x.shape[-1] * x.requires_grad)
        inverse = self._inverse_factor if with_variance and len(factor) <= _FEW_ROWS else None
        for rows, span, kernel, parts in self._tiles(x):
            moments[rows, 0, span] = kernel @ vector
            for slope, towards in parts:
                slopes[rows, 0, span] += slope @ (vector[:, None] * towards)
            if with_variance:
                whitened = solved = whiten(factor, kernel) if inverse is None else kernel @ inverse
                if parts:
                    solved = unwhiten(factor, whitened) if inverse is None else whitened @ inverse.T
                for slope, towards in parts:
                    slopes[rows, 1, span] += (solved * slope if len(parts) > 1 else solved.mul_(slope)) @ (2 * towards)
                moments[rows, 1, span] = whitened.square_().sum(-1)
        mean, explained = KnownSlopes.apply(x, moments, slopes).unbind(1)
        return mean, explained

    def _prior_variance(self, weights: Tensor) -> Tensor:
        """Return weights' k_c weights, ``(B,)``. The gradient is twice the product, so no second one is needed."""
        fixed = weights.detach()
        if fixed.is_cpu and fixed.shape[-1] > _MANY_CONTEXTS and fixed.square().sum(-1).max() < _DIFFUSE:
            level, (sums, single) = fixed.mean(-1, keepdim=True), self._single_context_covariance
            half = torch.linalg.vecdot(weights, torch.addcmul((fixed - level).float() @ single, level, sums))
        else:
            half = torch.linalg.vecdot(weights, fixed @ self._context_covariance)
        return half.detach().lerp(half, 2)

    def _tiles(self, x: Tensor) -> Iterator[tuple[slice, slice, Tensor, list[tuple[Tensor, Tensor]]]]:
        """Yield cache-sized slices of the candidates and the contexts, k there, ``(b, span, N)``, and dk / dx.

        That is a sum over the factors of -2 dk / dr², shaped like k, times -1/2 dr² / dx, ``(b, N, d_x)``.
        """
        n, differentiate, x = len(self.contexts), x.requires_grad and torch.is_grad_enabled(), x.detach()
        points = max(block_entries(x.device) // 4 // self.n_observations, 256)  # fewer would starve the solve
        width = min(n, points)
        in_x = [[_part(f, x, self.training_x)[:, None] for f in term.factors] for term in self.in_x]
        offsets = self.training_x - x[:, None] if differentiate else x[:0]
        towards = [[offsets * f.precisions(x.shape[-1]) for f in term.factors if differentiate] for term in self.in_x]
        for top, left in product(range(0, len(x), points // width), range(0, n, width)):
            rows, span, kernels, parts = slice(top, top + points // width), slice(left, left + width), [], []
            for term, its_x, its_c, its_towards in zip(self.in_x, in_x, self._context_parts, towards, strict=True):
                pairs = [_joined(f, a[rows], b[span]) for f, a, b in zip(term.factors, its_x, its_c, strict=True)]
                values = [value for value, _ in pairs] + [term.variance] * (len(self.in_x) > 1 or not pairs)
                kernels.append(reduce(torch.mul, values))
                for i, each in enumerate(its_towards):
                    if term.factors[i].columns and not term.factors[i].categorical:
                        parts.append((reduce(torch.mul, values[:i] + values[i + 1 :], pairs[i][1]), each[rows]))
            shape = len(x[rows]), len(self.contexts[span]), self.n_observations  # which a constant lacks
            yield rows, span, reduce(torch.add, kernels).expand(shape), parts

    @constant
    def _inverse_factor(self) -> Tensor:
        return whiten(self.regression.factor, torch.ones_like(self.regression.noise).diag())

    @constant
    def _context_parts(self) -> list[list[Tensor]]:
        n, n_factors = len(self.contexts), sum(len(term.factors) for term in self.in_c)
        require_memory((n_factors + 2) * n * self.n_observations, f"Scoring in {n:,} contexts", self.contexts.device)
        return [[_part(f, self.contexts, self.training_c) for f in term.factors] for term in self.in_c]

    @constant
    def _context_covariance(self) -> Tensor:
        n = len(self.contexts)
        require_memory(5 * n**2, f"The covariance of {n:,} contexts", self.contexts.device)
        return kernel_matrix(self.in_c, self.contexts, self.contexts)

    @constant
    def _single_context_covariance(self) -> tuple[Tensor, Tensor]:
        return self._context_covariance.sum(0), self._context_covariance.float().clamp_(min=1e-20)  # no denormals


def _part(factor: Factor, left: Tensor, right: Tensor) -> Tensor:
    """Return what some columns contribute to a factor: an RBF's value, which multiplies, or else r², which adds."""
    return factor(left, right) if factor.smoothness == RBF else factor.distances(left, right)


def _joined(factor: Factor, in_x: Tensor, in_c: Tensor) -> tuple[Tensor, Tensor]:
    """Return a factor's k and -2 dk / dr² from its two parts."""
    if factor.smoothness == RBF:
        return (value := in_x * in_c), value
    return value_and_slope(in_x + in_c, factor.smoothness)
