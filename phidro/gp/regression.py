"""An exact GP as plain numbers, and reading them from a BoTorch model.

Types are compared exactly throughout, since a subclass may compute anything.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import torch
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.models.fully_bayesian import FullyBayesianSingleTaskGP, SaasFullyBayesianSingleTaskGP
from botorch.models.kernels import CategoricalKernel
from botorch.models.map_saas import AdditiveMapSaasSingleTaskGP, EnsembleMapSaasSingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Bilog, ChainedOutcomeTransform, Log, Normalize, Power, Standardize
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.transforms import is_ensemble
from gpytorch import kernels
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from gpytorch.means import ConstantMean, ZeroMean
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.gp.base import constant, extended, next_rows, unwhiten, whiten
from phidro.gp.fixed import FixedKernel
from phidro.kernels import RBF, Factor, Term, kernel_matrix
from phidro.memory import block_entries, require_memory

SINGLE_GPS = (SingleTaskGP, MixedSingleTaskGP, AdditiveMapSaasSingleTaskGP)
_ENSEMBLES = (EnsembleMapSaasSingleTaskGP, FullyBayesianSingleTaskGP, SaasFullyBayesianSingleTaskGP)


@dataclass(frozen=True, eq=False)
class Regression:
    """f(z) = level + amplitude * g((z - origin) / width), in float64. The outcome is f, untransformed by any ``warp``.

    g is a GP with mean 0 and variance 1, observed as ``targets`` at ``inputs``.
    """

    terms: list[Term]
    inputs: Tensor  # (N, d)
    targets: Tensor  # (N,)
    noise: Tensor  # (N,), variances
    factor: Tensor  # L
    origin: Tensor  # (d,)
    width: Tensor  # (d,)
    level: Tensor
    amplitude: Tensor
    warp: OutcomeTransform | None

    @classmethod
    def of(cls, terms: list[Term], inputs: Tensor, targets: Tensor, noise: Tensor) -> Self:
        """Return the GP with mean 0 and the given kernel, with no transforms."""
        variance = torch.stack([term.variance for term in terms]).sum()
        terms, noise = [Term(t.variance / variance, t.factors) for t in terms], noise.expand_as(targets) / variance
        require_memory(5 * len(inputs) ** 2, f"An exact GP on {len(inputs):,} training points", inputs.device)
        covariance = inputs.new_zeros(len(inputs), len(inputs))
        size = max(block_entries(inputs.device) // len(inputs), 1)
        for end in range(size, len(inputs) + size, size):  # the lower triangle, in blocks that stay in the cache
            covariance[end - size : end, :end] = kernel_matrix(terms, inputs[end - size : end], inputs[:end])
        covariance.diagonal().add_(noise)
        origin, amplitude, factor = torch.zeros_like(inputs[0]), variance.sqrt(), psd_safe_cholesky(covariance)
        return cls(
            terms, inputs, targets / amplitude, noise, factor, origin, origin + 1, 0 * amplitude, amplitude, None
        )

    @constant
    def alpha(self) -> Tensor:
        """The weight of each training point in the posterior mean of g."""
        return self.solve(self.targets[None])[0]

    def solve(self, rows: Tensor) -> Tensor:
        """Return rows times the inverse of the training covariance."""
        return unwhiten(self.factor, whiten(self.factor, rows))

    def normalized(self, points: Tensor, dims: list[int] | slice = slice(None)) -> Tensor:
        """Return some columns of the model's input as inputs of g."""
        return (points.double() - self.origin[dims]) / self.width[dims]

    def towards(self, points: Tensor) -> Tensor:
        """Return the prior covariance of g between whole points and the training points."""
        return kernel_matrix(self.terms, self.normalized(points), self.inputs)

    def outcome(self, g: Tensor) -> Tensor:
        """Return f for values of g."""
        return torch.addcmul(self.level, self.amplitude, g)

    def mean(self, points: Tensor) -> Tensor:
        """Return the posterior mean of f at whole points."""
        return self.outcome(self.towards(points) @ self.alpha)

    @torch.no_grad()
    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        """Return the regression with more values of f, by default the expected ones, each with the average noise."""
        inputs, cross, noise = self.normalized(points), self.towards(points), self.noise.mean().expand(len(points))
        targets = cross @ self.alpha if y is None else (y - self.level) / self.amplitude
        rows = next_rows(self.factor, cross, kernel_matrix(self.terms, inputs, inputs) + noise.diag())
        olds, news = (self.inputs, self.targets, self.noise), (inputs, targets, noise)
        inputs, targets, noise = (torch.cat(pair) for pair in zip(olds, news, strict=True))
        return replace(self, inputs=inputs, targets=targets, noise=noise, factor=extended(self.factor, rows))


class UnrecognisedError(Exception):
    """A part of a model is not exactly of a known type and shape."""


def read(model: Model) -> list[Regression] | None:
    """Return a copy of each output, or each ensemble member, of a model in eval mode; None if it is not recognised."""
    if type(model) not in SINGLE_GPS + _ENSEMBLES or model.covar_module is None or model.train_targets.numel() == 0:
        return None
    batch = model.batch_shape + ((model.num_outputs,) if model.num_outputs > 1 else ())
    if len(batch) > 1 or len(model.batch_shape) != is_ensemble(model):
        return None
    try:
        return [_regression(model, Slot(batch, index)) for index in range(batch.numel())]
    except UnrecognisedError:
        return None


@dataclass(frozen=True)
class Slot:
    """One position along the batch axis of a model, if it has one."""

    batch: tuple[int, ...] = ()
    index: int = 0

    def __call__(self, tensor: Tensor, ndim: int) -> Tensor:
        """Return this position's part of a tensor that has ``ndim`` axes after the batch axis."""
        leading = tensor.shape[: tensor.ndim - ndim]
        _require(leading in ((), self.batch))
        return (tensor[self.index] if leading else tensor).to(torch.float64, copy=True)


def read_kernel(kernel: kernels.Kernel, columns: list[int], slot: Slot, selects: bool = True) -> list[Term]:
    """Return a kernel of the given columns as a sum of products, differentiable in its hyperparameters."""
    if selects and kernel.active_dims is not None:
        columns = [columns[dim] for dim in kernel.active_dims.tolist()]
    kind = type(kernel)
    if kind is FixedKernel and columns == list(range(len(columns))):
        return kernel.terms
    if kind is kernels.ScaleKernel:  # which takes over the active_dims of its base, and bypasses them there
        terms = read_kernel(kernel.base_kernel, columns, slot, selects=False)
        return [Term(slot(kernel.outputscale, 0) * term.variance, term.factors) for term in terms]
    if kind is kernels.AdditiveKernel:
        return [term for part in kernel.kernels for term in read_kernel(part, columns, slot)]
    if kind is kernels.ProductKernel:
        return [
            Term(torch.stack([term.variance for term in terms]).prod(), [f for term in terms for f in term.factors])
            for terms in product(*(read_kernel(part, columns, slot) for part in kernel.kernels))
        ]
    if kind is kernels.ConstantKernel:
        return [Term(slot(kernel.constant, 1)[0], [])]
    _require(kind in (kernels.RBFKernel, kernels.MaternKernel, CategoricalKernel))
    lengths = slot(kernel.lengthscale, 2)[0]
    _require(len(lengths) in (1, len(columns)))
    if kind is CategoricalKernel:  # exp(-mean(unequal / lengthscale))
        _require(kernel.lengthscale.dtype == torch.float64)  # levels that are equal in float32 may differ in float64
        lengths = (lengths * len(columns) / 2).sqrt()
    factor = Factor(getattr(kernel, "nu", RBF), columns, lengths.expand(len(columns)), kind is CategoricalKernel)
    return [Term(lengths.new_ones(()), [factor])]


def _regression(model: Model, slot: Slot) -> Regression:
    likelihood = model.likelihood
    _require(type(model.mean_module) in (ConstantMean, ZeroMean))
    _require(type(likelihood) in (GaussianLikelihood, FixedNoiseGaussianLikelihood))
    _require(type(likelihood.noise_covar) in (HomoskedasticNoise, FixedGaussianNoise))
    inputs, targets, noise = slot(model.train_inputs[0], 2), slot(model.train_targets, 1), slot(likelihood.noise, 1)
    _require(len(noise) in (1, len(inputs)))
    terms = read_kernel(model.covar_module, list(range(inputs.shape[-1])), slot)
    prior_mean = slot(model.mean_module.constant, 0) if type(model.mean_module) is ConstantMean else 0.0
    origin, width = _read_input_transform(model, slot, inputs[0])
    warp, shift, scale = _read_outcome_transform(model, slot)

    plain = Regression.of(terms, inputs, targets - prior_mean, noise)
    level, amplitude = (shift + scale * prior_mean).to(inputs), scale * plain.amplitude
    return replace(plain, origin=origin, width=width, level=level, amplitude=amplitude, warp=warp)


def _read_input_transform(model: Model, slot: Slot, like: Tensor) -> tuple[Tensor, Tensor]:
    origin, width = torch.zeros_like(like), torch.ones_like(like)
    if (normalize := getattr(model, "input_transform", None)) is not None:
        _require(type(normalize) is Normalize and not normalize.reverse)
        _require(normalize.transform_on_eval and normalize.transform_on_fantasize)
        columns = getattr(normalize, "indices", slice(None))
        slot = slot if is_ensemble(model) else Slot()  # all outputs share the transform
        origin[columns], width[columns] = slot(normalize.offset, 2)[0], slot(normalize.coefficient, 2)[0]
    return origin, width


def _read_outcome_transform(model: Model, slot: Slot) -> tuple[OutcomeTransform | None, Tensor, Tensor]:
    """Return the warp, shift and scale of a transform that warps, standardises, or does one and then the other."""
    transform: Any = getattr(model, "outcome_transform", None)
    steps = list(transform.values()) if type(transform) is ChainedOutcomeTransform else [transform]
    shift, scale = torch.tensor([0, 1], device="cpu")
    if type(steps[-1]) is Standardize:
        standardize, output = steps.pop(), slot.index if model.num_outputs > 1 else 0
        shift, scale = (slot(each, 2)[0, output] for each in (standardize.means, standardize.stdvs))
    if steps in ([], [None]):
        return None, shift, scale
    _require(len(steps) == 1 and type(steps[0]) in (Log, Power, Bilog))
    _require(steps[0]._outputs is None and not is_ensemble(model))
    return steps[0], shift, scale


def _require(recognised: bool) -> None:
    if not recognised:
        raise UnrecognisedError
