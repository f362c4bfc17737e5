"""The best decisions so far, by their robust values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from ax.adapter.torch import TorchAdapter
from ax.api.client import Client
from ax.core.parameter import DerivedParameter
from ax.core.types import TParameterization
from ax.exceptions.core import DataRequiredError, UnsupportedError
from torch import Tensor

from phidro.integrations.ax.objectives import GoalModel, check_config, read_goals
from phidro.integrations.ax.strategy import NODE_NAME, RobustNode, encode


@dataclass(frozen=True)
class RobustArm:
    """A decision that has been tried, and what the model expects of it.

    Attributes:
        parameters: The decision, without the contexts.
        outcomes: For each metric of an objective or a constraint, the posterior mean and standard deviation of its
            worst-case expectation, in the user's units. "Worst" follows the first objective or constraint to name it.
        trial_index: The first trial that tried the decision.
    """

    parameters: TParameterization
    outcomes: dict[str, tuple[float, float]]
    trial_index: int


def best_robust_arm(client: Client) -> RobustArm:
    """Return the decision with the best expected robust value among those tried that meet the constraints."""
    if _is_multi_objective(client):
        raise UnsupportedError("There are several objectives, so no one best decision; call robust_pareto_frontier.")
    return _undominated(client)[0]


def robust_pareto_frontier(client: Client) -> list[RobustArm]:
    """Return the decisions tried that meet the constraints and thresholds, and that no other beats in robust values."""
    if not _is_multi_objective(client):
        raise UnsupportedError("There is one objective, so no frontier; call best_robust_arm.")
    return _undominated(client)


def _refused_if_robust(method: Callable[..., Any], remedy: str) -> Callable[..., Any]:
    """Ax's own recommendations pick the luckiest context too. A strategy has no say in them, so they are wrapped."""

    @wraps(method)
    def guarded(client: Client, *args: Any, **kwargs: Any) -> Any:
        if _robust_node(client) is not None:
            raise UnsupportedError(
                f"{method.__name__} would choose the contexts too, as if you could; call "
                f"phidro.integrations.ax.{remedy}(client)."
            )
        return method(client, *args, **kwargs)

    return guarded


Client.get_best_parameterization = _refused_if_robust(Client.get_best_parameterization, "best_robust_arm")
Client.get_pareto_frontier = _refused_if_robust(Client.get_pareto_frontier, "robust_pareto_frontier")


def _robust_node(client: Client) -> RobustNode | None:
    strategy = client._maybe_generation_strategy
    node = None if strategy is None else strategy.nodes_by_name.get(NODE_NAME)
    return node if isinstance(node, RobustNode) else None


def _is_multi_objective(client: Client) -> bool:
    check_config(client._experiment.optimization_config)
    return client._experiment.optimization_config.is_moo_problem


def _undominated(client: Client) -> list[RobustArm]:
    node, adapter = _fitted(client)
    ball, context_dims = node.ball.encode(adapter)
    model, goals = adapter.generator.surrogate.model, read_goals(adapter)
    tried, trial_indices = _tried(client, adapter, node)
    points = encode(adapter, tried)

    best = goals.undominated(*goals.judge(GoalModel(model, ball, context_dims, goals.rows).posterior(points).mean))
    if not len(best):
        raise DataRequiredError("No decision tried so far meets the constraints in worst-case expectation.")

    signs = goals.rows.gather(0, (goals.rows != 0).int().argmax(0, keepdim=True))[0].sign()
    posterior = GoalModel(model, ball, context_dims, signs.diag()).posterior(points[best])
    undecided = node.ball.contexts.keys() | {
        name for name, each in _derived(client).items() if node.ball.contexts.keys() & each.parameter_names_to_weights
    }
    return [
        RobustArm(
            {name: value for name, value in tried[row].items() if name not in undecided},
            _in_user_units(client, adapter, signs, mean, variance),
            trial_indices[row],
        )
        for row, mean, variance in zip(best.tolist(), posterior.mean, posterior.variance, strict=True)
    ]


def _fitted(client: Client) -> tuple[RobustNode, TorchAdapter]:
    """Return the client's robust node, and a model of all the data, whichever node is generating."""
    if (node := _robust_node(client)) is None:
        raise UnsupportedError("This client has no contexts; call configure_robust_strategy first.")
    if client._experiment.lookup_data().df.empty:
        raise DataRequiredError("No trial has data yet; complete at least one.")
    node._fit(client._experiment)
    return node, node.generator_spec.fitted_adapter


def _tried(client: Client, adapter: TorchAdapter, node: RobustNode) -> tuple[list[TParameterization], list[int]]:
    """Return each distinct decision that has data and is in the search space, in the first context, and its trial."""
    experiment, points, trial_indices = client._experiment, [], []
    derived = _derived(client)
    for trial_index, arm_name in adapter.get_training_data(filter_in_design=True).arm_data.index:
        point = {**experiment.arms_by_name[arm_name].parameters, **node.ball.rows[0]}
        point |= {name: each.compute(point) for name, each in derived.items()}
        if point not in points and experiment.search_space.check_membership(point):
            points.append(point)
            trial_indices.append(int(trial_index))
    if not points:
        raise DataRequiredError("No decision tried so far lies within the search space.")
    return points, trial_indices


def _derived(client: Client) -> dict[str, DerivedParameter]:
    parameters = client._experiment.search_space.parameters
    return {name: each for name, each in parameters.items() if isinstance(each, DerivedParameter)}


def _in_user_units(
    client: Client, adapter: TorchAdapter, signs: Tensor, means: Tensor, variances: Tensor
) -> dict[str, tuple[float, float]]:
    units, metrics = adapter.transforms["StandardizeY"], client._experiment.signature_to_metric
    return {
        metrics[key].name: (
            float(units.Ymean[key] + units.Ystd[key] * sign * mean),
            float(units.Ystd[key] * variance**0.5),
        )
        for key, sign, mean, variance in zip(adapter.outcomes, signs, means, variances, strict=True)
        if sign != 0
    }
