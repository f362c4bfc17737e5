"""What the model believes about a decision."""

from dataclasses import dataclass

import torch
from botorch.models.model import Model
from botorch.utils.sampling import draw_sobol_normal_samples
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.models import ContextPosterior
from phidro.space import Row
from phidro.study.surrogate import Surrogate

_SAMPLES = 1024
_JOINT_CONTEXTS = 512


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
def assess(surrogate: Surrogate, ball: AmbiguitySet, x: Tensor, parameters: Row, contexts: list[Row]) -> Recommendation:
    """Return the assessment of the encoded decision x, whose plain form is ``parameters``."""
    samples = sample_outcomes(surrogate.model, x, ball.contexts)
    both = surrogate.level + surrogate.scale * torch.stack([ball.worst_case(samples).value, samples @ ball.weights])
    low, middle, high = both.quantile(both.new_tensor([0.025, 0.5, 0.975]), dim=-1).tolist()
    expected = ContextPosterior().route(surrogate.model, ball.contexts, x[None]).mean(x[None])[0]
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


def sample_outcomes(model: Model, x: Tensor, contexts: Tensor) -> Tensor:
    """Return posterior samples of the outcome at x in each context, ``(samples, n)``.

    They are exact up to 1,024 contexts. Beyond that, each block of 512 is drawn jointly with the same 512 random
    anchors, so only the correlation that the anchors leave unexplained is lost between blocks.
    """
    order = torch.randperm(len(contexts)).to(x.device)
    points = torch.cat([x.expand(len(contexts), -1), contexts[order]], -1)
    anchors, rest = points[:_JOINT_CONTEXTS], points[_JOINT_CONTEXTS:]
    shared = draw_sobol_normal_samples(len(anchors), _SAMPLES, device=x.device, dtype=x.dtype)
    blocks: list[Tensor] = []
    for block in rest.split(_JOINT_CONTEXTS):
        joint = model.posterior(torch.cat([anchors, block])).distribution
        covariance = joint.covariance_matrix.clone()
        covariance.diagonal().add_(1e-10)  # outcomes are standardised; nearby contexts make the matrix singular
        normal = torch.cat([shared, torch.randn_like(shared[:, : len(block)])], -1)
        drawn = joint.mean + normal @ psd_safe_cholesky(covariance).T
        blocks.append(drawn[:, len(anchors) :] if blocks else drawn)
    return torch.cat(blocks, -1)[:, order.argsort()]
