"""A confidence bound on the worst-case average, in place of the worst-case average of confidence bounds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.acquisition.base import ContextAcquisition, check_beta, standard_deviation
from phidro.ambiguity import AmbiguitySet, PhiBall
from phidro.models import Route


class RobustAverageConfidenceBound(ContextAcquisition):
    """q.mu + sqrt(beta) s + curiosity ln(s), where q is the worst case of the mean mu(x, .) and s^2 = q' Sigma q.

    rho(f) <= q.f for every q in the ball, so the first two terms bound the robust value from above. The pointwise bound
    adds up errors in different contexts that average out, and this one does not, so it is usually tighter.

    The last term is off by default. Once s is tiny, a bound repeats its best decision and learns nothing more about
    where the peak lies. ``curiosity`` is what a nat of entropy in q.f is worth, in the outcome's units. It moves such
    experiments onto the peak's slopes, at a cost of about half its value each.

    The model's posterior must be Gaussian. The other arguments are those of ``ContextAcquisition``.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        beta: float = 1.5,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
        curiosity: float = 0.0,
    ) -> None:
        super().__init__(model, ball, context_dims, maximize, posterior_transform)
        if not 0 <= curiosity < math.inf:
            raise ValueError(f"curiosity must be a finite number >= 0, got {curiosity}; 0 gives the plain bound.")
        self.beta, self.curiosity = check_beta(beta), float(curiosity)

    def score(self, route: Route, x: Tensor) -> Tensor:
        mean = self.optimistic_values(route, x, beta=0)
        weights = _WorstWeights.apply(mean, self.ball)
        deviation = standard_deviation(route.variance_of_average(x, weights))
        return (weights.detach() * mean).sum(-1) + self.beta**0.5 * deviation + self.curiosity * deviation.log()


class _WorstWeights(torch.autograd.Function):
    """The adversary's q, differentiable in the values.

    q is the gradient of rho, so its Jacobian is symmetric, and the product with a vector is a derivative along that
    vector. One more solve gives it, for any ambiguity set.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, ball: AmbiguitySet) -> Tensor:
        weights = ball.worst_case(values).weights
        ctx.ball = ball
        ctx.save_for_backward(values, weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values, weights = ctx.saved_tensors
        centred, direction = (each.double() - each.double().mean(-1, keepdim=True) for each in (values, upstream))
        # The root of the accuracy of q, which is 1e-12 for a φ-ball in float64 and about 1e-6 otherwise.
        share = 1e-6 if isinstance(ctx.ball, PhiBall) and weights.dtype == torch.float64 else 1e-3
        step = share * centred.abs().amax(-1, keepdim=True) / direction.abs().amax(-1, keepdim=True)
        usable = (step > 0) & step.isfinite()
        step = step.where(usable, 1.0)
        moved = ctx.ball.worst_case(centred + step * direction).weights
        return torch.where(usable, (moved - weights) / step, 0.0).to(values.dtype), None
