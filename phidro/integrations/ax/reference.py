"""The ambiguity set in the user's terms: named parameters in their own units."""

from dataclasses import dataclass

import torch
from ax.adapter.torch import TorchAdapter
from ax.adapter.transforms.one_hot import OH_PARAM_INFIX
from ax.core.observation import ObservationFeatures
from ax.core.search_space import SearchSpace
from ax.core.types import TParameterization, TParamValue
from torch import Tensor

from phidro.ambiguity import PhiBall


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
