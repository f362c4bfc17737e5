"""Ax's objectives and outcome constraints as linear goals to raise."""

from dataclasses import dataclass
from typing import Self

import torch
from ax.adapter.adapter_utils import extract_objective_weight_matrix
from ax.adapter.torch import TorchAdapter
from ax.core.optimization_config import OptimizationConfig, PreferenceOptimizationConfig
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.types import ComparisonOp
from ax.exceptions.core import UnsupportedError
from ax.utils.common.sympy import parse_objective_expression
from torch import Tensor


@dataclass(frozen=True)
class Goals:
    """Maximise ``objectives @ y`` subject to ``bounded @ y >= floors``, where y is the standardised metrics.

    They are read from the user's expressions, because Ax 1.3 hands a constraint to its models without its weights.
    """

    objectives: Tensor  # (n_objectives, n_metrics)
    thresholds: Tensor  # (n_objectives,), NaN where there is none
    bounded: Tensor  # (n_constraints, n_metrics)
    floors: Tensor  # (n_constraints,)

    @classmethod
    def read(cls, adapter: TorchAdapter) -> Self:
        """Return the goals of the adapter's experiment."""
        check_config(config := adapter._experiment.optimization_config)
        config = adapter.transforms["Derelativize"].transform_optimization_config(config.clone(), adapter)
        units = adapter.transforms["StandardizeY"]
        units._check_metrics_available(_signatures(config), "objective or constraint")

        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=adapter.device)

        mean, deviation = (tensor([unit[metric] for metric in adapter.outcomes]) for unit in (units.Ymean, units.Ystd))

        def standardised(constraints: list[OutcomeConstraint]) -> tuple[Tensor, Tensor]:
            signs = tensor([1 if constraint.op == ComparisonOp.GEQ else -1 for constraint in constraints])
            weights = [[dict(c.metric_weights).get(metric, 0) for metric in adapter.outcomes] for c in constraints]
            rows = signs[:, None] * tensor(weights).view(len(constraints), len(mean))
            floors = signs * tensor([constraint.bound for constraint in constraints]) - rows @ mean
            lengths = (rows * deviation).norm(dim=-1)
            return rows * deviation / lengths[:, None], floors / lengths

        objectives = tensor(extract_objective_weight_matrix(config.objective, adapter.outcomes)) * deviation
        objectives /= objectives.norm(dim=-1, keepdim=True)
        thresholds = torch.full_like(objectives[:, 0], torch.nan)
        for row, floor in zip(*standardised(getattr(config, "objective_thresholds", [])), strict=True):
            thresholds[objectives @ row > 0] = floor
        return cls(objectives, thresholds, *standardised(config.outcome_constraints))

    @property
    def rows(self) -> Tensor:
        """The objectives, then what the constraints bound."""
        return torch.cat([self.objectives, self.bounded])

    def judge(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objectives among values of the ``rows``, and whether the constraints hold."""
        return values[..., : len(self.objectives)], (values[..., len(self.objectives) :] >= self.floors).all(-1)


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
