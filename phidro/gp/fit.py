"""Fitting a GP's hyperparameters."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import gpytorch
import numpy as np
import scipy.optimize
import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import ModelList
from botorch.optim.utils import get_parameters_and_bounds
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior
from linear_operator import to_dense
from linear_operator.utils.cholesky import psd_safe_cholesky
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from phidro.gp.regression import Slot, UnrecognisedError, read_kernel
from phidro.kernels import kernel_matrix

_LARGEST = 1e8  # bounds a positive hyperparameter, so that a wild line-search step cannot overflow
_MOST_ROWS = 1000  # more would hardly move the hyperparameters, at a cost that grows with their cube
_thread_pools = cache(ThreadpoolController)  # finding them takes milliseconds


class FitError(ModelFittingError, ValueError):
    """No model could be fitted to the rows."""


def fit_hyperparameters(model: GPyTorchModel) -> None:
    """Maximise the marginal likelihood times the priors, in place.

    This is the objective of ``fit_gpytorch_mll``. A plain ``SingleTaskGP`` gets there several times sooner, with
    dense algebra and with its positive parameters on a log scale; other models are handed to BoTorch. Beyond 1,000
    rows, a plain model's hyperparameters come from a fixed random 1,000 of them. It still predicts from all.
    """
    if isinstance(model, ModelList):
        for member in model.models:
            fit_hyperparameters(member)
        return
    if not isinstance(model, gpytorch.models.ExactGP):
        raise ValueError(
            f"A {type(model).__name__} is not an exact GP; use one, or give the Method a fit that suits it."
        )
    plain = type(model) is SingleTaskGP and type(model.likelihood) is GaussianLikelihood
    if not plain or model.train_targets.ndim != 1 or hasattr(model, "input_transform"):
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return

    [inputs], targets = model.train().train_inputs, model.train_targets
    if len(inputs) > _MOST_ROWS:
        rows = np.random.default_rng(0).permutation(len(inputs))[:_MOST_ROWS].tolist()
        inputs, targets = inputs[rows], targets[rows]
    named, ranges = get_parameters_and_bounds(model, requires_grad=True)
    parameters = list(named.values())
    names = np.repeat(list(named), [parameter.numel() for parameter in parameters])
    limits = np.array([[float(limit) for limit in ranges.get(name, (-math.inf, math.inf))] for name in names])
    positive = limits[:, 0] > 0
    limits[positive] = np.log(limits[positive].clip(max=_LARGEST))
    units = np.where(positive, 0.3, 0.9)  # in which the loss curves about alike, so that the search takes fewer steps

    # On the log scale, a log-normal prior on a parameter is a parabola. Its log_prob costs as much as the Cholesky.
    (centre, precision), other_priors = np.zeros((2, len(names))), []
    for _, module, prior, closure, _ in model.named_priors():
        its = positive & np.isin(names, [name for name in named if named[name] is closure(module)])
        if type(prior) is LogNormalPrior and prior.loc.numel() == 1 and its.any() and not precision[its].any():
            centre[its], precision[its] = (prior.loc - prior.scale**2).item(), prior.scale.item() ** -2
        else:
            other_priors.append((prior, closure, module))

    def assign(free: np.ndarray) -> np.ndarray:
        values = np.exp(free, out=free.copy(), where=positive)
        vector_to_parameters(targets.new_tensor(values), parameters)
        return values

    @torch.enable_grad()
    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        values, pull = assign(free := units * steps), precision * (free - centre)
        value = _negative_log_likelihood(model, inputs, targets)
        for prior, closure, module in other_priors:
            value = value - prior.log_prob(closure(module)).sum()
        gradient = parameters_to_vector(torch.autograd.grad(value, parameters)).cpu().numpy()
        return value.item() + pull @ (free - centre) / 2, units * (gradient * np.where(positive, values, 1) + pull)

    free = parameters_to_vector(parameters).detach().double().cpu().numpy()
    np.log(free, out=free, where=positive)
    # These tolerances leave about 0.001 nats of the log posterior, far below anything that the data can tell apart.
    assign(units * _minimize(loss, free / units, limits / units[:, None], ftol=1e-7, gtol=0.02, maxcor=20)[0])
    model.eval()


def _minimize(loss: Callable, start: np.ndarray, limits: np.ndarray, **options: float) -> tuple[np.ndarray, float]:
    """Return the hyperparameters that minimise a loss, which gives its gradient too, and that loss."""
    with _thread_pools().limit(limits=1, user_api="blas"):  # SciPy's idle threads would compete with torch's
        result = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=limits, options=options)
    if not np.isfinite([result.fun, *result.x, *result.jac]).all():
        raise ModelFittingError("The marginal likelihood is not finite.")
    return result.x, result.fun


def _negative_log_likelihood(model: SingleTaskGP, inputs: Tensor, targets: Tensor) -> Tensor:
    try:
        terms = read_kernel(model.covar_module, list(range(inputs.shape[-1])), Slot())
        covariance = kernel_matrix(terms, inputs.double(), inputs.double()).to(inputs)
    except UnrecognisedError:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            covariance = to_dense(model.covar_module(inputs))
    mean = model.mean_module.constant if type(model.mean_module) is ConstantMean else model.mean_module(inputs)
    return _NegativeLogLikelihood.apply(covariance, model.likelihood.noise, targets - mean)


class _NegativeLogLikelihood(torch.autograd.Function):
    """-ln N(residual; 0, K + noise) up to a constant. Its gradient in K is (K^-1 - alpha alpha') / 2."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
        ctx.factor = psd_safe_cholesky(covariance.diagonal_scatter(covariance.diagonal() + noise))
        ctx.alpha = torch.cholesky_solve(residual[:, None], ctx.factor)[:, 0]
        return residual @ ctx.alpha / 2 + ctx.factor.diagonal().log().sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slope = torch.cholesky_inverse(ctx.factor).addr_(ctx.alpha, ctx.alpha, alpha=-1).mul_(upstream / 2).mT
        return slope, slope.trace()[None], upstream * ctx.alpha
