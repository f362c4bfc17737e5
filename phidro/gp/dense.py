"""A recognised kernel, evaluated between every candidate, context and training point."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Self

import torch
from botorch.exceptions import UnsupportedError
from botorch.models.transforms import Log
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.gp.base import Layout, constant, whiten
from phidro.gp.gaussian import GaussianGP
from phidro.gp.regression import Regression
from phidro.kernels import RBF, Term, kernel_matrix
from phidro.memory import block_entries, require_memory

_FREQUENCIES = 512  # of a path, for each term; each gives a sine and a cosine, so BoTorch's 1,024 features
_UNRELATED = 1e6  # a frequency at which the phases of different levels have nothing to do with each other
_ROUNDING = 1e-13  # of the prior variance; it keeps a joint covariance positive where the data leave almost none
_GRAPH_KEPT = 2**22  # kernel values of one block; beyond this they are recomputed in the backward pass


class DenseGP(GaussianGP):
    """mean = k alpha and variance = 1 - |k L^-T|², where each factor of k is a function of r_x² + r_c².

    A candidate costs n N kernel values, and n N² for its variances. This is the form of a Matérn factor that spans
    columns of both x and c. Below the public methods, everything is in the units of the regression's g.
    """

    n_observations: int

    def __init__(self, regression: Regression, layout: Layout) -> None:
        self.regression, self.layout, self.n_observations = regression, layout, len(regression.inputs)
        self.contexts = regression.normalized(layout.contexts, layout.c_dims)
        self.in_x, self.in_c = ([term.on(dims) for term in regression.terms] for dims in (layout.x_dims, layout.c_dims))
        self.block_size = self._block_size(block_entries(self.contexts.device))

    def mean(self, x: Tensor) -> Tensor:
        if self.regression.warp is not None:
            return self.marginals(x)[0]
        return self.regression.level + self._times(self._normalized(x), self._mean_weights)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        regression = self.regression
        mean, explained = self._moments(self._normalized(x))
        mean, variance = regression.level + mean, regression.amplitude.square() * (1 - explained)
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
        at_points = type(self)(replace(regression, inputs=regression.normalized(points)), self.layout)
        explained = self._whitened_average(x, weights) @ whiten(regression.factor, regression.towards(points)).T
        return regression.amplitude.square() * (at_points._average(self._normalized(x), weights.double()) - explained)

    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        if y is not None and self.regression.warp is not None:
            y = self.regression.warp(y[:, None])[0][:, 0]
        return type(self)(self.regression.condition(points, y), self.layout)

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        regression, inputs = self.regression, self.regression.normalized(points)
        cross = regression.towards(points)
        whitened = whiten(regression.factor, cross)
        covariance = kernel_matrix(regression.terms, inputs, inputs) - whitened @ whitened.mT
        covariance.diagonal(dim1=-2, dim2=-1).add_(_ROUNDING)
        return regression.level + (cross @ self._mean_weights)[None], regression.amplitude.square() * covariance[None]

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
        spectra = [_spectrum(term, regression.inputs) for term in regression.terms]
        smooth, abrupt, (of_cosine, of_sine) = (torch.cat(parts, -1) for parts in zip(*spectra, strict=True))

        angles = regression.inputs @ (smooth + abrupt)
        noise = regression.noise.sqrt() * _normals(regression.noise, len(angles))
        missed = regression.targets - angles.cos() @ of_cosine - angles.sin() @ of_sine - noise
        update = regression.amplitude * regression.solve(missed[None])[0]

        angles = self.contexts @ (smooth + abrupt)[layout.c_dims]
        cosine, sine = angles.cos(), angles.sin()
        in_contexts = torch.cat([of_cosine * cosine + of_sine * sine, of_sine * cosine - of_cosine * sine], -1)
        in_contexts, smooth, abrupt = regression.amplitude * in_contexts.T, smooth[layout.x_dims], abrupt[layout.x_dims]

        def path(x: Tensor) -> Tensor:
            x = self._normalized(x)
            angles = x @ smooth + x.detach() @ abrupt
            prior = torch.cat([angles.cos(), angles.sin()], -1) @ in_contexts
            return self.untransform((regression.level + prior + self._times(x, update))[..., None])[..., 0]

        return path

    def _block_size(self, entries: int) -> int:
        return max(entries // 2 // (len(self.contexts) * self.n_observations), 1)

    def _normalized(self, x: Tensor) -> Tensor:
        return self.regression.normalized(x, self.layout.x_dims)

    def _whitened_average(self, x: Tensor, weights: Tensor) -> Tensor:
        if (warp := self.regression.warp) is not None:
            raise ValueError(
                f"The variance of an average needs a Gaussian posterior, but {type(warp).__name__} gives a "
                "TransformedPosterior; use RobustUpperConfidenceBound or RobustModel."
            )
        return whiten(self.regression.factor, self._average(self._normalized(x), weights.double()))

    def _times(self, x: Tensor, vector: Tensor) -> Tensor:
        """Return k vector, ``(B, n)``."""
        return torch.cat([*self._by_tile(x, lambda kernel, span: kernel @ vector)], -1)

    def _average(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return weights' k, ``(B, N)``."""
        return reduce(torch.add, self._by_tile(x, lambda kernel, span: (weights[:, None, span] @ kernel)[:, 0]))

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean less its level, and |k L^-T|², each ``(B, n)``."""

        def moments(kernel: Tensor, span: slice) -> Tensor:
            return torch.stack([kernel @ self._mean_weights, whiten(self.regression.factor, kernel).square().sum(-1)])

        mean, explained = torch.cat([*self._by_tile(x, moments)], -1)
        return mean, explained

    def _prior_variance(self, weights: Tensor) -> Tensor:
        """Return weights' k_c weights, ``(B,)``. The gradient is twice the product, so no second one is needed."""
        product = weights.detach() @ self._context_covariance
        return ((2 * weights - weights.detach()) * product).sum(-1)

    def _by_tile(self, x: Tensor, work: Callable[[Tensor, slice], Tensor]) -> Iterator[Tensor]:
        """Apply ``work`` to k, ``(B, span, N)``, for spans of the contexts that fit in the cache."""
        n, kernel = len(self.contexts), self._kernel_at(x)
        width = max(block_entries(x.device) // 2 // (len(x) * self.n_observations), 256)  # fewer would starve L^-T

        def tile(span: slice) -> Tensor:
            return work(kernel(span), span)

        recompute = x.requires_grad and len(x) * n * self.n_observations > _GRAPH_KEPT and n > width
        run = partial(checkpoint, tile, use_reentrant=False) if recompute else tile
        return (run(slice(start, start + width)) for start in range(0, n, width))

    def _kernel_at(self, x: Tensor) -> Callable[[slice], Tensor]:
        """Return k as a function of a span of the contexts."""
        apart = [[factor.distances(x, self._training_x)[:, None] for factor in term.factors] for term in self.in_x]

        def kernel(span: slice) -> Tensor:
            values = []
            for term, in_x, in_c in zip(self.in_x, apart, self._context_distances, strict=True):
                factors = [f.of_distances(a + b[span]) for f, a, b in zip(term.factors, in_x, in_c, strict=True)]
                values.append(reduce(torch.mul, factors + [term.variance] * (len(self.in_x) > 1)))
            return reduce(torch.add, values)

        return kernel

    @constant
    def _mean_weights(self) -> Tensor:
        return self.regression.amplitude * self.regression.alpha

    @constant
    def _training_x(self) -> Tensor:
        return self.regression.inputs[:, self.layout.x_dims]

    @constant
    def _training_contexts(self) -> Tensor:
        return self.regression.inputs[:, self.layout.c_dims]

    @constant
    def _context_distances(self) -> list[list[Tensor]]:
        n, n_factors = len(self.contexts), sum(len(term.factors) for term in self.in_c)
        require_memory((n_factors + 2) * n * self.n_observations, f"Scoring in {n:,} contexts", self.contexts.device)
        return [[f.distances(self.contexts, self._training_contexts) for f in term.factors] for term in self.in_c]

    @constant
    def _context_covariance(self) -> Tensor:
        n = len(self.contexts)
        require_memory(5 * n**2, f"The covariance of {n:,} contexts", self.contexts.device)
        return kernel_matrix(self.in_c, self.contexts, self.contexts)


def _spectrum(term: Term, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a term's frequencies in its continuous and categorical factors, each ``(d, F)``, and 2 x F amplitudes."""
    smooth, abrupt = inputs.new_zeros(2, inputs.shape[-1], _FREQUENCIES)
    for factor in term.factors:
        frequencies = _normals(inputs, len(factor.columns), _FREQUENCIES)
        if factor.categorical:  # with the chance of the factor's value, a feature does not tell two levels apart
            uniform = torch.special.ndtr(_normals(inputs, *frequencies.shape))
            tells_apart = uniform > factor.of_distances(factor.lengths[:, None] ** -2)
            abrupt[factor.columns] += _UNRELATED * frequencies * tells_apart
            continue
        if factor.smoothness != RBF:  # a Matérn kernel's spectrum is Student's t with 2 nu degrees of freedom
            frequencies /= _normals(inputs, round(2 * factor.smoothness), _FREQUENCIES).square().mean(0).sqrt()
        smooth[factor.columns] += frequencies / factor.lengths[:, None]
    return smooth, abrupt, _normals(inputs, 2, _FREQUENCIES) * (term.variance / _FREQUENCIES).sqrt()


def _normals(like: Tensor, *shape: int) -> Tensor:
    """They are drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(shape, dtype=torch.float64, device="cpu").to(like.device)
