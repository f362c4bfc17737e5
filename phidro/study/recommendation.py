"""What the model believes about a decision."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.models.posterior import standard_normals
from phidro.space import Row
from phidro.study.belief import Belief

_SAMPLES = 1024


@dataclass(frozen=True)
class Recommendation:
    """A decision and its assessment, in the outcome's own units and sign.

    Attributes:
        parameters: The decision.
        value: The posterior median of its worst-case expected outcome.
        interval: A central 95% posterior interval of that value.
        mean: The posterior median of its expected outcome under the reference.
        mean_interval: A central 95% posterior interval of that mean.
        contexts: The contexts of the reference.
        weights: The worst-case probability of each, for the posterior mean outcomes.
        reference_weights: The reference probability of each.
        outcomes: The posterior mean outcome in each.
    """

    parameters: Row
    value: float
    interval: tuple[float, float]
    mean: float
    mean_interval: tuple[float, float]
    contexts: list[Row]
    weights: list[float]
    reference_weights: list[float]
    outcomes: list[float]


@dataclass(frozen=True)
class Sweep:
    """How the worst case of some decisions changes with the radius.

    Attributes:
        decisions: The decisions.
        radii: The radii.
        values: For each decision, the worst case of its posterior mean outcomes at each radius. By default this is
            what ``recommend`` optimises.
    """

    decisions: list[Row]
    radii: list[float]
    values: list[list[float]]


@torch.no_grad()
def assess(belief: Belief, x: Tensor, parameters: Row, ball: PhiBall, contexts: list[Row]) -> Recommendation:
    """Return the assessment of the encoded decision x, whose plain form is ``parameters``."""
    surrogate, reachable = belief.surrogate, ball.without_unreachable()
    normals = standard_normals(_SAMPLES, len(reachable.contexts), 0, x.device)
    samples = belief.gp(reachable.contexts).sample(x, normals)
    both = surrogate.level + surrogate.scale * torch.stack(
        [reachable.worst_case(samples).value, samples @ reachable.weights]
    )
    low, middle, high = both.quantile(both.new_tensor([0.025, 0.5, 0.975]), dim=-1).tolist()
    expected = belief.gp(ball.contexts).mean(x[None])[0]
    return Recommendation(
        parameters=parameters,
        value=middle[0],
        interval=(low[0], high[0]),
        mean=middle[1],
        mean_interval=(low[1], high[1]),
        contexts=contexts,
        weights=ball.worst_case(expected).weights.tolist(),
        reference_weights=ball.weights.tolist(),
        outcomes=(surrogate.level + surrogate.scale * expected).tolist(),
    )
