"""The generation node, and how it is saved."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from ax.adapter.registry import Generators, MBM_X_trans
from ax.adapter.transforms.derelativize import Derelativize
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.experiment_status import ExperimentStatus
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY

from phidro.integrations.ax.acquisition import RobustAcquisition
from phidro.integrations.ax.goals import Goals
from phidro.integrations.ax.reference import NamedBall

NODE_NAME = "Robust"
_SAVED_TYPE = "phidro.RobustNode"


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
        adapter = spec.fitted_adapter
        adapter.generator.acquisition_class = partial(
            RobustAcquisition, Goals.read(adapter), *self.ball.encode(adapter)
        )


def _save(node: RobustNode) -> dict[str, Any]:
    return {"__type": _SAVED_TYPE, "ball": asdict(node.ball), "torch_device": node.torch_device}


def _load(ball: dict[str, Any], torch_device: str | None) -> RobustNode:
    return RobustNode(NamedBall(**ball), torch_device)


CORE_ENCODER_REGISTRY[RobustNode] = _save
CORE_DECODER_REGISTRY[_SAVED_TYPE] = _load
