"""The replaceable parts of the loop, and their defaults."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from phidro.acquisition import RobustAverageConfidenceBound
from phidro.ambiguity import AmbiguitySet
from phidro.gp import Layout, bind, fit_hyperparameters


def default_gp(inputs: Tensor, outcomes: Tensor, d_x: int) -> Model:
    """An RBF GP with one lengthscale per column, for a method that has a fit of its own.

    Unlike in BoTorch's default, the output scale is learned and the noise may be small, because near an optimum
    outcomes differ by far less than their overall spread. The lengthscale prior has BoTorch's mode but is narrower:
    under the wide one, a few points can pass an input off as irrelevant, and the search then never varies it again.
    """
    d = inputs.shape[-1]
    mode, spread = 0.2 * math.sqrt(d), 0.75
    kernel = ScaleKernel(
        RBFKernel(
            ard_num_dims=d,
            lengthscale_prior=LogNormalPrior(math.log(mode) + spread**2, spread),
            lengthscale_constraint=GreaterThan(0.025, transform=None, initial_value=mode),
        ),
        outputscale_prior=LogNormalPrior(1.0, 1.0),
        # At most 1e10 times the noise, so that the covariance stays positive definite in float64.
        outputscale_constraint=Interval(1e-2, 1e4, transform=None, initial_value=1.0),
    )
    least_noise = GreaterThan(1e-6, transform=None, initial_value=1e-2)
    likelihood = GaussianLikelihood(noise_prior=LogNormalPrior(-2.0, 2.0), noise_constraint=least_noise)
    return SingleTaskGP(inputs, outcomes, likelihood=likelihood, covar_module=kernel, outcome_transform=None)


def default_acquisition(model: Model, ball: AmbiguitySet) -> AcquisitionFunction:
    """The bound on the average. It is no alias, so that a method that names the class never looks ahead."""
    return RobustAverageConfidenceBound(model, ball)


def same_ball(ball: AmbiguitySet, n_observations: int) -> AmbiguitySet:
    """The adversary that the user asked for."""
    return ball


def most_uncertain(model: Model, ball: AmbiguitySet, x: Tensor) -> Tensor:
    """Prefer the context in which the outcome at x is least known."""
    return bind(model, Layout.of(x, ball.contexts)).marginals(x[None])[1][0]


def by_chance(model: Model | None, ball: AmbiguitySet, x: Tensor) -> Tensor:
    """Draw the context from the reference distribution, with the CPU's generator on every device."""
    return ball.weights / torch.empty_like(ball.weights, device="cpu").exponential_().to(ball.weights)


@dataclass(frozen=True)
class Method:
    """How an ``Optimizer`` decides. A baseline swaps some of these parts and keeps the loop.

    The parts see the encoded problem: inputs in the unit cube, the columns of x first, and standardised outcomes
    that are always to be maximised. They may use torch's global generator, which the loop seeds and restores.

    Attributes:
        model: ``(inputs, outcomes, d_x)`` gives a GP that is not yet fitted. Unless you replace it or ``fit``, the loop
            weighs several GPs that know the kind of each input, and recommends from an ensemble of them.
        fit: Sets its hyperparameters, in place.
        ambiguity: ``(ball, n_observations)`` gives the set to be robust against, from the user's ball.
        acquisition: ``(model, set)`` gives the function whose maximum is the next x. ``None`` draws x at random.
            Unless you replace it or ``context``, the loop also looks ahead when it picks contexts.
        context: ``(model, ball, x)`` gives a score per context. If the optimizer picks contexts, it takes the best.
        criterion: ``(model, set)`` gives the function whose maximum is recommended. By default the decision with the
            best ``Recommendation.value`` is.
        raw_samples: How many quasi-random candidates a search scores.
        num_restarts: How many of them it improves by local search.
    """

    model: Callable[[Tensor, Tensor, int], Model] = default_gp
    fit: Callable[[Model], object] = fit_hyperparameters
    ambiguity: Callable[[Any, int], AmbiguitySet] = same_ball
    acquisition: Callable[[Model, AmbiguitySet], AcquisitionFunction] | None = default_acquisition
    context: Callable[[Model, Any, Tensor], Tensor] = most_uncertain
    criterion: Callable[[Model, AmbiguitySet], AcquisitionFunction] | None = None
    raw_samples: int = 512
    num_restarts: int = 8

    @property
    def _has_default_model(self) -> bool:
        return self.model is default_gp and self.fit is fit_hyperparameters

    @property
    def _has_default_rule(self) -> bool:
        return self.acquisition is default_acquisition and self.context is most_uncertain

    @property
    def _sees_untried_levels_alike(self) -> bool:
        """Whether one level of a context that no row has can stand for all the others."""
        return self.model is default_gp and self.ambiguity is same_ball
