"""The paper's closed forms. They drop q >= 0, so they are lower bounds on the worst case, and baselines only."""

from botorch.models.model import Model
from torch import Tensor

from phidro.acquisition import ContextAcquisition
from phidro.acquisition.analytic import standard_deviation
from phidro.ambiguity import AmbiguitySet, PhiBall
from phidro.divergences import as_divergence
from phidro.gp import ContextGP


class ClosedForm(ContextAcquisition):
    """E_p[mu + sqrt(beta) sigma], less sqrt(radius Var_p[mu]) for chi2 or radius / 2 (max mu - min mu) for tv."""

    def __init__(self, model: Model, ball: AmbiguitySet, beta: float) -> None:
        if not (isinstance(ball, PhiBall) and ball.divergence in map(as_divergence, ("chi2", "tv"))):
            raise ValueError("The closed forms exist for the divergences chi2 and tv only.")
        super().__init__(model, ball)
        self.beta, self.radius, self.is_tv = beta, ball.radius, ball.divergence == as_divergence("tv")

    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        (mean, variance), weights = gp.marginals(x), self.ball.weights
        if self.is_tv:
            penalty = self.radius / 2 * (mean.amax(-1) - mean.amin(-1))
        else:
            penalty = standard_deviation(self.radius * (mean - (mean @ weights)[:, None]).square() @ weights)
        return (mean + self.beta**0.5 * standard_deviation(variance)) @ weights - penalty
