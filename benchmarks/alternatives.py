"""Methods that differ from a built-in one in one part, for the configs in this folder."""

from functools import partial

import torch
from botorch.acquisition import AcquisitionFunction, qLogNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel
from torch import Tensor

import phidro
from phidro.bench.methods import ClosedForm
from phidro.gp import Layout, bind
from phidro.study.method import FadingBound, by_chance, default_gp


def _matern_gp(inputs: Tensor, outcomes: Tensor, d_x: int) -> SingleTaskGP:
    model = default_gp(inputs, outcomes, d_x)
    rbf = model.covar_module.base_kernel
    model.covar_module.base_kernel = MaternKernel(
        ard_num_dims=inputs.shape[-1],
        lengthscale_prior=rbf.lengthscale_prior,
        lengthscale_constraint=rbf.raw_lengthscale_constraint,
    )
    return model.to(inputs)


def _botorch_gp(inputs: Tensor, outcomes: Tensor, d_x: int) -> SingleTaskGP:
    return SingleTaskGP(inputs, outcomes, outcome_transform=None)


def _noisy_improvement(model: SingleTaskGP, ball: phidro.AmbiguitySet) -> AcquisitionFunction:
    baseline = model.train_inputs[0][:, : -ball.contexts.shape[-1]]
    return qLogNoisyExpectedImprovement(phidro.RobustModel(model, ball), baseline)


def _most_feared(model: SingleTaskGP, ball: phidro.PhiBall, x: Tensor) -> Tensor:
    """Weigh each context's uncertainty by how much the worst case leans on it, with the reference as a floor."""
    mean, variance = bind(model, Layout.of(x, ball.contexts)).marginals(x[None])
    return (ball.worst_case(mean[0]).weights + ball.weights) * torch.sqrt(variance[0].abs())


beta_4 = phidro.Method(acquisition=partial(FadingBound, beta=4.0))
beta_half = phidro.Method(acquisition=partial(FadingBound, beta=0.5))
no_curiosity = phidro.Method(acquisition=phidro.RobustAverageConfidenceBound)
pointwise = phidro.Method(acquisition=partial(phidro.RobustUpperConfidenceBound, beta=1.5))
closed_form = phidro.Method(acquisition=partial(ClosedForm, beta=1.5), criterion=partial(ClosedForm, beta=0))
thompson = phidro.Method(acquisition=phidro.RobustThompsonSampling)
noisy_improvement = phidro.Method(acquisition=_noisy_improvement, raw_samples=128, num_restarts=4)
matern = phidro.Method(model=_matern_gp)
botorch_gp = phidro.Method(model=_botorch_gp)
random_context = phidro.Method(context=by_chance)
feared_context = phidro.Method(context=_most_feared)
