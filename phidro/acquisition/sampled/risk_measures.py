"""The worst-case expectation as a BoTorch risk measure."""

from collections.abc import Callable, Sequence

from botorch.acquisition.multi_objective.multi_output_risk_measures import MultiOutputRiskMeasureMCObjective
from botorch.acquisition.risk_measures import RiskMeasureMCObjective
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.models.robust.adversary import check_directions


class PhiRiskMeasure(RiskMeasureMCObjective):
    """The worst expectation over the points that ``AppendFeatures`` or ``InputPerturbation`` makes of each x.

    Args:
        ball: Has one context for each row of the feature or perturbation set, in the same order.
        maximize: Whether large outcomes are good. With ``False`` the objective is that of the negated outcome, since
            acquisition functions maximise it.
        preprocessing_function: Maps samples ``(..., q n, m)`` to ``(..., q n)`` before the adversary.
    """

    def __init__(
        self,
        ball: AmbiguitySet,
        maximize: bool = True,
        preprocessing_function: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(len(ball.contexts), preprocessing_function)
        self.ball = ball
        [self.maximize] = check_directions(maximize, 1)

    def forward(self, samples: Tensor, X: Tensor | None = None) -> Tensor:
        """``sample_shape x batch x (q n) x m`` gives ``sample_shape x batch x q``."""
        self.n_w = _count_contexts(self.ball, samples, X)
        values = self._prepare_samples(samples)
        return self.ball.worst_case(values if self.maximize else -values).value


class MultiOutputPhiRiskMeasure(MultiOutputRiskMeasureMCObjective):
    """``PhiRiskMeasure`` for several objectives, each with its own adversary.

    Args:
        ball: Has one context for each row of the feature or perturbation set, in the same order.
        maximize: One flag for all the objectives, or one each. Those with ``False`` are negated.
        preprocessing_function: Maps samples ``(..., q n, m)`` to the objectives before the adversary.
    """

    def __init__(
        self,
        ball: AmbiguitySet,
        maximize: bool | Sequence[bool] = True,
        preprocessing_function: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(len(ball.contexts), preprocessing_function)
        self.ball = ball
        self.maximize = maximize

    def forward(self, samples: Tensor, X: Tensor | None = None) -> Tensor:
        """``sample_shape x batch x (q n) x m`` gives ``sample_shape x batch x q x m``."""
        self.n_w = _count_contexts(self.ball, samples, X)
        values = self._prepare_samples(samples)
        m = values.shape[-1]
        flags = check_directions([self.maximize] * m if isinstance(self.maximize, bool) else self.maximize, m)
        return self.ball.worst_case((values * values.new_tensor([1 if flag else -1 for flag in flags])).mT).value


def _count_contexts(ball: AmbiguitySet, samples: Tensor, X: Tensor | None) -> int:
    n, rows = len(ball.contexts), samples.shape[-2]
    if rows % n or (X is not None and rows != n * X.shape[-2]):
        raise ValueError(
            f"The samples have {rows} rows, which is not {n} for each point; give a ball with one context for each "
            "row of the model's feature or perturbation set. For a model without one, use RobustModel."
        )
    return n
