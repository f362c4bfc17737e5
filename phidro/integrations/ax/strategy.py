"""The robust generation strategy: its ball in the user's terms, its node, and setting up a client with it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from ax.adapter.registry import Generators, MBM_X_trans
from ax.adapter.torch import TorchAdapter
from ax.adapter.transforms.derelativize import Derelativize
from ax.adapter.transforms.one_hot import OH_PARAM_INFIX
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.api.client import Client
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.experiment_status import ExperimentStatus
from ax.core.observation import ObservationFeatures
from ax.core.parameter import ChoiceParameter, Parameter
from ax.core.search_space import SearchSpace
from ax.core.trial_status import TrialStatus
from ax.core.types import TParameterization, TParamValue
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MinTrials
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.devices import usable
from phidro.divergences import as_divergence, check_radius
from phidro.integrations.ax.acquisition import RobustAcquisition
from phidro.integrations.ax.objectives import check_config, read_goals

NODE_NAME = "Robust"
_SAVED_TYPE = "phidro.RobustNode"


@dataclass(frozen=True)
class NamedBall:
    """A ``PhiBall`` as plain data. A saved client holds exactly these fields, so they must keep their meaning."""

    contexts: dict[str, list[TParamValue]]  # a column of values for each context parameter
    divergence: str
    radius: float
    weights: list[float] | None

    @property
    def rows(self) -> list[TParameterization]:
        return [dict(zip(self.contexts, row, strict=True)) for row in zip(*self.contexts.values(), strict=True)]

    def check(self, space: SearchSpace) -> None:
        """Refuse settings that make no ball, and contexts that the search space does not allow."""
        self._ball(torch.zeros(len(self.rows), 1))
        for name, values in self.contexts.items():
            if name not in space.tunable_parameters:
                raise ValueError(
                    f"The context {name!r} is not a range or choice parameter of the experiment, which has "
                    f"{list(space.tunable_parameters)}."
                )
            if outside := [value for value in values if not space[name].validate(value)]:
                raise ValueError(f"The context value {outside[0]!r} is outside {space[name]}.")
        if set(space.tunable_parameters) == set(self.contexts):
            raise ValueError("Every parameter is a context; leave at least one to decide.")
        for constraint in space.parameter_constraints:
            if bound := sorted(constraint.constraint_dict.keys() & self.contexts.keys()):
                raise ValueError(f"{constraint} involves the context {bound[0]!r}, which is the adversary's to choose.")

    def encode(self, adapter: TorchAdapter) -> tuple[PhiBall, list[int]]:
        """Return the ball in the units of the adapter's model, and the columns of its contexts there."""
        self.check(adapter._search_space)
        example = adapter.get_training_data(filter_in_design=True).convert_to_list_of_observations()[0].features
        points = encode(adapter, [{**example.parameters, **row} for row in self.rows])
        dims = [dim for dim, name in enumerate(adapter.parameters) if name.split(OH_PARAM_INFIX)[0] in self.contexts]
        return self._ball(points[:, dims]), dims

    def _ball(self, contexts: Tensor) -> PhiBall:
        return PhiBall(contexts, self.divergence, self.radius, self.weights)


def encode(adapter: TorchAdapter, points: list[TParameterization]) -> Tensor:
    """Return whole parameterizations as the model's inputs: logarithms taken and categories spread over columns."""
    return adapter.transform_observation_features([ObservationFeatures(dict(point)) for point in points])


class RobustNode(GenerationNode):
    """Ax's default model and acquisition function, on the robust values of the decisions."""

    def __init__(self, ball: NamedBall, torch_device: str | None) -> None:
        self.ball, self.torch_device = ball, torch_device
        options = {
            # Affine in the outcomes only: Ax's Winsorize and BilogY would erase the very losses that are feared.
            "transforms": [*MBM_X_trans, Derelativize, StandardizeY],
            "transform_configs": {"Derelativize": {"use_raw_status_quo": True}},
            "use_p_feasible": False,  # Ax would judge feasibility by single observations
            "torch_device": None if torch_device is None else torch.device(torch_device),
        }
        spec = GeneratorSpec(Generators.BOTORCH_MODULAR, generator_kwargs=options)
        super().__init__(NODE_NAME, [spec], suggested_experiment_status=ExperimentStatus.OPTIMIZATION)

    def _fit(self, experiment: Experiment, data: Data | None = None, **kwargs: Any) -> None:
        """Only a fitted adapter knows the units of its metrics and contexts."""
        spec = self.generator_spec
        if spec._fitted_adapter and spec._fitted_adapter._optimization_config != experiment.optimization_config:
            spec._fitted_adapter = None  # Ax would refit it, but keep the objective that it was made with
        super()._fit(experiment, data, **kwargs)
        goals, (ball, context_dims) = read_goals(spec.fitted_adapter), self.ball.encode(spec.fitted_adapter)
        spec.fitted_adapter.generator.acquisition_class = partial(RobustAcquisition, goals, ball, context_dims)


def _save(node: RobustNode) -> dict[str, Any]:
    return {"__type": _SAVED_TYPE, "ball": asdict(node.ball), "torch_device": node.torch_device}


def _load(ball: dict[str, Any], torch_device: str | None) -> RobustNode:
    try:
        usable(torch_device or "cpu")
    except ValueError:
        warnings.warn(
            f"This client was saved on {torch_device}, which is not here, so it runs on the CPU.", stacklevel=1
        )
        torch_device = None
    return RobustNode(NamedBall(**ball), torch_device)


CORE_ENCODER_REGISTRY[RobustNode] = _save
CORE_DECODER_REGISTRY[_SAVED_TYPE] = _load


def configure_robust_strategy(
    client: Client,
    contexts: Mapping[str, Sequence[TParamValue]] | Sequence[Mapping[str, TParamValue]] | pd.DataFrame,
    divergence: str,
    radius: float,
    weights: Sequence[float] | None = None,
    initialization_budget: int = 5,
    initialization_random_seed: int | None = None,
    torch_device: str | None = None,
) -> None:
    """Make a client optimise worst-case expectations over some of its parameters.

    Call it in place of ``client.configure_generation_strategy``. Outcome constraints then mean "holds in worst-case
    expectation". Each trial gets the context that the model knows least about, unless ``fixed_parameters`` gives one.

    Args:
        client: A client whose experiment is configured, with the contexts among its parameters.
        contexts: A table with a row per context and a column per context parameter, in the parameters' own units:
            a dict of columns, a list of rows or a data frame.
        divergence: A name, as for ``worst_case``.
        radius: The size of the ball; 0 gives the plain mean.
        weights: One per context, relative, so counts are fine. Equal by default.
        initialization_budget: The number of quasi-random trials that come first. Existing trials count.
        initialization_random_seed: Their seed.
        torch_device: Where to fit and optimise, such as ``"cuda"``.
    """
    if not isinstance(divergence, str):
        raise TypeError(
            f"divergence is {divergence!r}; give a name such as 'kl' or 'cressie_read:3', which Ax can save."
        )
    usable(torch_device or "cpu")
    if initialization_budget < 1:
        raise ValueError(f"initialization_budget is {initialization_budget}; a model needs at least one trial.")
    try:
        columns = {str(name): values for name, values in pd.DataFrame(contexts).to_dict("list").items()}
    except ValueError as error:
        raise ValueError(f"contexts is not a table ({error}); give equally long lists of values, by name.") from None
    parameters = client._experiment.search_space.parameters
    columns = {name: [_on_grid(value, parameters.get(name)) for value in values] for name, values in columns.items()}
    listed = None if weights is None else np.asarray(weights, dtype=float).tolist()
    ball = NamedBall(columns, divergence, check_radius(radius, as_divergence(divergence)), listed)
    ball.check(client._experiment.search_space)
    if client._experiment.optimization_config is not None:
        check_config(client._experiment.optimization_config)
    nodes = [_sobol_node(initialization_budget, initialization_random_seed), RobustNode(ball, torch_device)]
    client.set_generation_strategy(GenerationStrategy(name=f"Sobol+{NODE_NAME}", nodes=nodes))


def _sobol_node(budget: int, seed: int | None) -> GenerationNode:
    """Hands over once the budget is started and half of it has data, as in Ax's default strategy."""
    enough = partial(MinTrials, transition_to=NODE_NAME, use_all_trials_in_exp=True)
    started = enough(budget, not_in_statuses=[TrialStatus.FAILED, TrialStatus.ABANDONED])
    observed = enough(max(budget // 2, 1), only_in_statuses=[TrialStatus.COMPLETED], count_only_trials_with_data=True)
    return GenerationNode(
        "Sobol",
        [GeneratorSpec(Generators.SOBOL, generator_kwargs={"seed": seed})],
        transition_criteria=[started, observed],
        suggested_experiment_status=ExperimentStatus.INITIALIZATION,
    )


def _on_grid(value: TParamValue, parameter: Parameter | None) -> TParamValue:
    """Return a stepped parameter's own spelling of a value, such as 0.30000000000000004 for 0.3."""
    if isinstance(value, float) and isinstance(parameter, ChoiceParameter):
        return next((each for each in parameter.values if isinstance(each, float) and math.isclose(each, value)), value)
    return value
