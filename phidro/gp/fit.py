"""Fitting a GP's hyperparameters."""

import math
from contextlib import AbstractContextManager
from functools import cache

import gpytorch
import numpy as np
import scipy.optimize
import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.optim.utils import get_parameters_and_bounds
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior, Prior
from linear_operator import to_dense
from linear_operator.utils.cholesky import psd_safe_cholesky
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from phidro.gp.regression import Slot, UnrecognisedError, read_kernel
from phidro.kernels import kernel_matrix

_thread_pools = cache(ThreadpoolController)  # finding them takes milliseconds
_LARGEST = 1e8  # bounds a positive hyperparameter, so that a wild line-search step cannot overflow
_MOST_ROWS = 1000  # more would hardly move the hyperparameters, at a cost that grows with their cube


def serial_blas() -> AbstractContextManager:
    """Keep SciPy's BLAS to one thread, since its idle threads would compete with torch's."""
    return _thread_pools().limit(limits=1, user_api="blas")


def fit_hyperparameters(model: GPyTorchModel) -> None:
    """Maximise the marginal likelihood times the priors, in place.

    This is the objective of ``fit_gpytorch_mll``. A plain ``SingleTaskGP`` gets there several times sooner, with
    dense algebra and with its positive parameters on a log scale; other models are handed to BoTorch. Beyond 1,000
    rows, a plain model's hyperparameters come from a fixed random 1,000 of them; it still predicts from all.
    """
    plain = type(model) is SingleTaskGP and type(model.likelihood) is GaussianLikelihood
    if not plain or model.train_targets.ndim != 1 or hasattr(model, "input_transform"):
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return

    [inputs], targets = model.train().train_inputs, model.train_targets
    if len(inputs) > _MOST_ROWS:
        rows = torch.from_numpy(np.random.default_rng(0).permutation(len(inputs))[:_MOST_ROWS]).to(inputs.device)
        inputs, targets = inputs[rows], targets[rows]
    priors = [(prior, closure, module) for _, module, prior, closure, _ in model.named_priors()]
    named, ranges = get_parameters_and_bounds(model, requires_grad=True)
    parameters = list(named.values())
    start = parameters_to_vector(parameters).detach()
    limits = np.array(
        [
            [float(limit) for limit in ranges.get(name, (-math.inf, math.inf))]
            for name, parameter in named.items()
            for _ in range(parameter.numel())
        ]
    )
    positive = limits[:, 0] > 0
    limits[positive] = np.log(limits[positive].clip(max=_LARGEST))

    def assign(free: np.ndarray) -> np.ndarray:
        values = np.exp(free, out=free.copy(), where=positive)
        vector_to_parameters(start.new_tensor(values), parameters)
        return values

    def loss(free: np.ndarray) -> tuple[float, np.ndarray]:
        values = assign(free)
        with torch.enable_grad():
            log_prior = sum(_log_density(prior, closure(module)).sum() for prior, closure, module in priors)
            value = _negative_log_likelihood(model, inputs, targets) - log_prior
        gradient = parameters_to_vector(torch.autograd.grad(value, parameters)).cpu().numpy()
        return value.item(), gradient * np.where(positive, values, 1)

    free = start.double().cpu().numpy()
    np.log(free, out=free, where=positive)
    with serial_blas():
        # A change of 1e-7 in the log posterior is far below anything that the data can tell apart.
        result = scipy.optimize.minimize(loss, free, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-7})
    if not np.isfinite([result.fun, *result.x]).all():
        raise ModelFittingError("The marginal likelihood is not finite.")
    assign(result.x)
    model.eval()


def _negative_log_likelihood(model: SingleTaskGP, inputs: Tensor, targets: Tensor) -> Tensor:
    """Up to a constant. Its gradient in K, (K^-1 - alpha alpha') / 2, is written out to spare autograd the Cholesky."""
    covariance, noise = _covariance(model.covar_module, inputs), model.likelihood.noise
    residual = targets - model.mean_module(inputs)
    with torch.no_grad():
        factor = psd_safe_cholesky(covariance.diagonal_scatter(covariance.diagonal() + noise))
        alpha = torch.cholesky_solve(residual[:, None], factor)[:, 0]
        slope = torch.cholesky_inverse(factor).addr_(alpha, alpha, beta=0.5, alpha=-0.5)
        value = residual @ alpha / 2 + factor.diagonal().log().sum()
    linearised = slope.mT.flatten() @ covariance.flatten() + slope.trace() * noise.sum() + alpha @ residual
    return value + (linearised - linearised.detach())


def _covariance(kernel: Kernel, inputs: Tensor) -> Tensor:
    try:
        terms = read_kernel(kernel, list(range(inputs.shape[-1])), Slot())
        return kernel_matrix(terms, inputs.double(), inputs.double()).to(inputs)
    except UnrecognisedError:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return to_dense(kernel(inputs))


def _log_density(prior: Prior, value: Tensor) -> Tensor:
    """Up to a constant. The log-normal is written out, since its ``log_prob`` costs as much as the Cholesky."""
    if type(prior) is not LogNormalPrior:
        return prior.log_prob(value)
    logarithm = value.log()
    return -((logarithm - prior.loc) / prior.scale).square() / 2 - logarithm
