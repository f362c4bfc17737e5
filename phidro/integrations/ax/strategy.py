"""Setting up a client."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from ax.adapter.registry import Generators
from ax.api.client import Client
from ax.core.experiment_status import ExperimentStatus
from ax.core.parameter import ChoiceParameter, Parameter
from ax.core.trial_status import TrialStatus
from ax.core.types import TParamValue
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MinTrials

from phidro.divergences import check_radius
from phidro.integrations.ax.goals import check_config
from phidro.integrations.ax.node import NODE_NAME, RobustNode
from phidro.integrations.ax.reference import NamedBall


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
    if initialization_budget < 1:
        raise ValueError(f"initialization_budget is {initialization_budget}; a model needs at least one trial.")
    try:
        columns = {str(name): values for name, values in pd.DataFrame(contexts).to_dict("list").items()}
    except ValueError as error:
        raise ValueError(f"contexts is not a table ({error}); give equally long lists of values, by name.") from None
    parameters = client._experiment.search_space.parameters
    columns = {name: [_on_grid(value, parameters.get(name)) for value in values] for name, values in columns.items()}
    listed = None if weights is None else np.asarray(weights, dtype=float).tolist()
    ball = NamedBall(columns, divergence, check_radius(radius), listed)
    ball.check(client._experiment.search_space)
    if client._experiment.optimization_config is not None:
        check_config(client._experiment.optimization_config)
    nodes = [_sobol_node(initialization_budget, initialization_random_seed), RobustNode(ball, torch_device)]
    client.set_generation_strategy(GenerationStrategy(name=f"Sobol+{NODE_NAME}", nodes=nodes))


def _sobol_node(budget: int, seed: int | None) -> GenerationNode:
    """Hands over once the budget is started and half of it has data, as in Ax's default strategy."""
    started = MinTrials(
        budget, NODE_NAME, use_all_trials_in_exp=True, not_in_statuses=[TrialStatus.FAILED, TrialStatus.ABANDONED]
    )
    observed = MinTrials(
        max(budget // 2, 1),
        NODE_NAME,
        use_all_trials_in_exp=True,
        only_in_statuses=[TrialStatus.COMPLETED],
        count_only_trials_with_data=True,
    )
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
