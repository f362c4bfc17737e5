"""How well the default model of one study predicts, and from what."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.surrogate.default import DefaultPosterior

_PAIRS = 2048  # of points, between which an input is swapped


class LeftOut(NamedTuple):
    """Each measurement, its prediction from the other rows, and that prediction's 95% interval, noise included."""

    measured: Tensor
    predicted: Tensor
    low: Tensor
    high: Tensor


@torch.no_grad()
def leave_one_out(posterior: DefaultPosterior) -> LeftOut:
    """The most probable GP predicts, with the hyperparameters that it has from all the rows."""
    miss, variance = posterior.regression.leave_one_out()
    centre, margin = posterior.regression.targets[..., 0] - miss, 1.96 * variance.sqrt()
    predicted, *ends = (_outcomes(posterior, g) for g in (centre, centre - margin, centre + margin))
    return LeftOut(posterior.observations.outcomes[0], predicted, *torch.stack(ends).aminmax(dim=0))


@torch.no_grad()
def importance(posterior: DefaultPosterior, spans: Mapping[str, slice]) -> dict[str, float]:
    """Return the share of the predictions' variance in which each input has a part, as each varies like its column.

    That is Sobol's total effect, for independent inputs. An interaction counts for each input in it.
    """
    regression, generator = posterior.regression, torch.Generator().manual_seed(0)
    points, donors = pairs = regression.points.new_zeros(2, _PAIRS, regression.points.shape[-1])
    for span in spans.values():
        rows = torch.randint(regression.points.shape[1], (2, _PAIRS), generator=generator, device="cpu")
        pairs[..., span] = regression.points[0, rows][..., span]
    before, shares = _outcomes(posterior, regression.mean(points[None])), {}
    for name, span in spans.items():
        swapped = points.clone()
        swapped[:, span] = donors[:, span]
        change = _outcomes(posterior, regression.mean(swapped[None])) - before
        least = 1e-12 * posterior.observations.units[1, 0].item() ** 2
        shares[name] = (change.square().mean() / (2 * before.var() + least)).clamp(max=1).item()
    return shares


def _outcomes(posterior: DefaultPosterior, g: Tensor) -> Tensor:
    unwarp = posterior.regression.unwarp
    return posterior.observations.in_units(g if unwarp is None else unwarp(g))[0]
