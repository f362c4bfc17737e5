"""Ax's objectives and outcome constraints as linear goals to raise, and the robust model of those goals."""

from functools import partial

import torch
from ax.adapter.adapter_utils import extract_objective_weight_matrix
from ax.adapter.torch import TorchAdapter
from ax.core.optimization_config import OptimizationConfig, PreferenceOptimizationConfig
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.types import ComparisonOp
from ax.exceptions.core import UnsupportedError
from ax.utils.common.sympy import parse_objective_expression
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import Posterior, TransformedPosterior
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.models import RobustModel
from phidro.models.goals import Goals, Limits


def read_goals(adapter: TorchAdapter) -> Goals:
    """Return the goals of an experiment, for its standardised metrics.

    They are read from the user's expressions, because Ax 1.3 hands a constraint to its models without its weights.
    """
    check_config(config := adapter._experiment.optimization_config)
    config = adapter.transforms["Derelativize"].transform_optimization_config(config.clone(), adapter)
    units = adapter.transforms["StandardizeY"]
    units._check_metrics_available(_signatures(config), "objective or constraint")
    tensor = partial(torch.tensor, dtype=torch.float64, device=adapter.device)

    def limits(constraints: list[OutcomeConstraint]) -> Limits:
        signs = tensor([1 if constraint.op == ComparisonOp.GEQ else -1 for constraint in constraints])
        weights = [[dict(c.metric_weights).get(metric, 0) for metric in adapter.outcomes] for c in constraints]
        rows = tensor(weights).view(len(constraints), len(adapter.outcomes))
        return signs[:, None] * rows, signs * tensor([constraint.bound for constraint in constraints])

    level, scale = (tensor([unit[metric] for metric in adapter.outcomes]) for unit in (units.Ymean, units.Ystd))
    objectives = tensor(extract_objective_weight_matrix(config.objective, adapter.outcomes))
    thresholds = limits(getattr(config, "objective_thresholds", []))
    return Goals.standardised(objectives, limits(config.outcome_constraints), level, scale, thresholds)


def check_config(config: OptimizationConfig | None) -> None:
    """Refuse what Ax accepts but would silently turn into something else."""
    if config is None:
        raise UnsupportedError("There is no objective; call client.configure_optimization first.")
    if isinstance(config, PreferenceOptimizationConfig):
        raise UnsupportedError("The robust strategy does not support a PreferenceOptimizationConfig.")
    objective = config.objective
    if config.is_moo_problem and len(parse_objective_expression(objective.expression)) != len(objective.metric_weights):
        raise UnsupportedError(
            f"In {objective.expression!r}, one of several objectives is a sum; report that sum as a metric of its own."
        )
    for constraint in config.all_constraints:
        if constraint.relative and [weight for _, weight in constraint.metric_weights] != [1]:
            raise UnsupportedError(f"{constraint} is both weighted and relative; give its bound as a number.")


def _signatures(config: OptimizationConfig) -> list[str]:
    return [metric for part in (config.objective, *config.all_constraints) for metric in part.metric_signatures]


class GoalModel(Model):
    """Output i is the least expectation of ``goals[i] @ metrics``. It ignores the contexts in Ax's whole points."""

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
    ) -> Posterior:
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
