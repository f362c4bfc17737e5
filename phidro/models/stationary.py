"""Recognising an exact GP with a stationary kernel, and reading its numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize, Standardize
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from gpytorch.means import ConstantMean, ZeroMean
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.memory import require_memory
from phidro.models.kernels import squared_distances, value_and_slope


@dataclass(frozen=True, eq=False)
class StationaryGP:
    """A float64 copy of a model, rewritten as f(z) = level + amplitude * g((z - origin) / lengths).

    g is a zero-mean GP with unit lengthscales and unit variance, observed as ``targets`` at ``inputs`` with ``noise``.
    """

    nu: float  # Matérn smoothness; inf for RBF
    inputs: Tensor  # (N, d)
    targets: Tensor  # (N,)
    noise: Tensor  # (N,), variances
    origin: Tensor  # (d,)
    lengths: Tensor  # (d,)
    level: Tensor
    amplitude: Tensor

    @classmethod
    @torch.no_grad()
    def read(cls, model: Model) -> Self | None:
        """Return the model's numbers, or None unless every part of it has exactly a known type."""
        if not _is_stationary(model):
            return None
        model.eval()  # from here on, train_inputs are the transformed ones
        inputs, targets = model.train_inputs[0].double(), model.train_targets.double()
        kernel, deviation = model.covar_module, inputs.new_ones(())
        if type(kernel) is ScaleKernel:
            kernel, deviation = kernel.base_kernel, kernel.outputscale.double().sqrt()
        lengthscale = kernel.lengthscale.double()[0]
        constant = model.mean_module.constant.double() if type(model.mean_module) is ConstantMean else 0.0

        origin, width = torch.zeros_like(inputs[0]), torch.ones_like(inputs[0])
        if (normalize := getattr(model, "input_transform", None)) is not None:
            columns = getattr(normalize, "indices", slice(None))
            origin[columns], width[columns] = normalize.offset[0].double(), normalize.coefficient[0].double()
        shift, scale = inputs.new_zeros(()), inputs.new_ones(())
        if (standardize := getattr(model, "outcome_transform", None)) is not None:
            shift, scale = standardize.means.double()[0, 0], standardize.stdvs.double()[0, 0]
        return cls(
            nu=getattr(kernel, "nu", math.inf),
            inputs=inputs / lengthscale,
            targets=(targets - constant) / deviation,
            noise=(model.likelihood.noise.double() / deviation.square()).expand(len(inputs)),
            origin=origin,
            lengths=width * lengthscale,
            level=shift + scale * constant,
            amplitude=scale * deviation,
        )

    def scaled(self, points: Tensor, columns: list[int]) -> Tensor:
        """Return the given columns of the model's input in the units of g."""
        return (points.double() - self.origin[columns]) / self.lengths[columns]

    def same_as(self, other: "StationaryGP") -> bool:
        """Return whether both give the same posterior, by value: parameters can change in place without a trace."""
        layouts = [(gp.nu, gp.inputs.shape, gp.inputs.device) for gp in (self, other)]
        return layouts[0] == layouts[1] and torch.equal(self._numbers, other._numbers)

    @cached_property
    def _numbers(self) -> Tensor:
        parts = self.inputs, self.targets, self.noise, self.origin, self.lengths, self.level, self.amplitude
        return torch.cat([part.reshape(-1) for part in parts])

    @cached_property
    def whitening(self) -> Tensor:
        """L^-T. Variances through it keep about twice the digits of those through the inverse covariance."""
        n = len(self.inputs)
        require_memory(5 * n**2, f"An exact GP on {n:,} training points", self.inputs.device)
        covariance = value_and_slope(squared_distances(self.inputs, self.inputs), self.nu)[0]
        covariance.diagonal().add_(self.noise)
        identity = torch.eye(n, dtype=covariance.dtype, device=covariance.device)
        return torch.linalg.solve_triangular(psd_safe_cholesky(covariance), identity, upper=False).T

    @cached_property
    def alpha(self) -> Tensor:
        """The weight of each training point in the posterior mean of g."""
        return self.whitening @ (self.targets @ self.whitening)


def _is_stationary(model: Model) -> bool:
    """Types are compared exactly, since a subclass may compute anything."""
    if type(model) is not SingleTaskGP or model.train_inputs[0].ndim != 2 or len(model.train_targets) == 0:
        return False
    outer = model.covar_module
    kernel = outer.base_kernel if type(outer) is ScaleKernel else outer
    normalize, standardize = getattr(model, "input_transform", None), getattr(model, "outcome_transform", None)
    return (
        (type(kernel) is RBFKernel or (type(kernel) is MaternKernel and kernel.nu > 1))
        and all(part.active_dims is None and not part.batch_shape for part in (outer, kernel))
        and type(model.mean_module) in (ConstantMean, ZeroMean)
        and not model.mean_module.batch_shape
        and type(model.likelihood) in (GaussianLikelihood, FixedNoiseGaussianLikelihood)
        and type(model.likelihood.noise_covar) in (HomoskedasticNoise, FixedGaussianNoise)
        and model.likelihood.noise.shape in ((1,), model.train_targets.shape)
        and (standardize is None or (type(standardize) is Standardize and standardize.means.shape == (1, 1)))
        and (normalize is None or (type(normalize) is Normalize and _normalizes_plainly(normalize)))
    )


def _normalizes_plainly(normalize: Normalize) -> bool:
    always = normalize.transform_on_eval and normalize.transform_on_fantasize
    return always and not normalize.reverse and normalize.offset.ndim == 2
