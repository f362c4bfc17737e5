"""Ax's objectives and constraints as the outputs of a robust model."""

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.posteriors import Posterior, TransformedPosterior
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.models import RobustModel, RobustPosterior


class GoalModel(Model):
    """Output i is the least expectation of ``goals[i] @ metrics``. Takes Ax's whole points and ignores their contexts.

    Each goal has its own adversary. So a weighted sum is taken before the worst case, and a metric that is bounded on
    both sides is pushed down for one bound and up for the other.
    """

    def __init__(self, model: Model, ball: AmbiguitySet, context_dims: list[int], goals: Tensor) -> None:
        super().__init__()
        self.robust = RobustModel(model, ball, context_dims, [True] * model.num_outputs)
        self.context_dims = context_dims
        self.goals = _Linear(goals)

    @property
    def num_outputs(self) -> int:
        return len(self.goals.matrix)

    @property
    def batch_shape(self) -> torch.Size:
        return self.robust.batch_shape

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> RobustPosterior:
        if output_indices is not None or posterior_transform is not None:
            raise UnsupportedError("GoalModel takes no output_indices or posterior_transform; use an objective.")
        x = X[..., [dim for dim in range(X.shape[-1]) if dim not in self.context_dims]]
        return self.robust.posterior(x, observation_noise=observation_noise, posterior_transform=self.goals)


class _Linear(PosteriorTransform):
    scalarize = False

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def evaluate(self, Y: Tensor, X: Tensor | None = None) -> Tensor:
        return Y @ self.matrix.T

    def forward(self, posterior: Posterior, X: Tensor | None = None) -> Posterior:
        return TransformedPosterior(posterior, self.evaluate)
