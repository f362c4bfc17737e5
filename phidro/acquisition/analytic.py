"""Acquisition functions that solve the adversary's problem exactly at each candidate."""

from collections.abc import Sequence

from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from torch import Tensor

from phidro.acquisition.base import ContextAcquisition, check_beta
from phidro.ambiguity import AmbiguitySet
from phidro.models import Route


class RobustPosteriorMean(ContextAcquisition):
    """rho(mu(x, .)), the worst expectation of the posterior mean. Arguments are those of ``ContextAcquisition``."""

    def score(self, route: Route, x: Tensor) -> Tensor:
        return self.ball.worst_case(self.optimistic_values(route, x, beta=0)).value


class RobustUpperConfidenceBound(ContextAcquisition):
    """rho(mu(x, .) + sqrt(beta) sigma(x, .)), the worst expectation of the pointwise upper confidence bound.

    ``beta`` weighs exploration as in BoTorch's ``UpperConfidenceBound``. The other arguments are those of
    ``ContextAcquisition``.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        beta: float = 4.0,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
    ) -> None:
        super().__init__(model, ball, context_dims, maximize, posterior_transform)
        self.beta = check_beta(beta)

    def score(self, route: Route, x: Tensor) -> Tensor:
        return self.ball.worst_case(self.optimistic_values(route, x, self.beta)).value
