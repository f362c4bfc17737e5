"""How well the default model predicts, and from what."""

from typing import NamedTuple

import torch
from torch import Tensor

from phidro.gp import Regression
from phidro.study.history import Ledger
from phidro.study.results import Results

_PAIRS = 2048  # of points, between which an input is swapped


class LeftOut(NamedTuple):
    """Each measurement, its prediction from the other rows, and that prediction's 95% interval, noise included."""

    measured: Tensor
    predicted: Tensor
    low: Tensor
    high: Tensor


@torch.no_grad()
def leave_one_out(results: Results) -> LeftOut:
    """The most probable GP predicts, with the hyperparameters that it has from all the rows."""
    gp = results.likeliest
    variance = 1 / torch.cholesky_inverse(gp.factor).diagonal()
    centre, margin = gp.targets - variance * gp.alpha, 1.96 * variance.sqrt()
    predicted, *ends = (_outcomes(gp, gp.outcome(g)) for g in (centre, centre - margin, centre + margin))
    low, high = (results.level + results.scale * torch.stack(ends)).aminmax(dim=0)
    return LeftOut(
        results.outcomes,
        results.in_units(predicted),
        low.clamp(*results.outcome._range),
        high.clamp(*results.outcome._range),
    )


@torch.no_grad()
def importance(results: Results, ledger: Ledger) -> dict[str, float]:
    """Return the share of the predictions' variance in which each input has a part, as each varies like its column.

    That is Sobol's total effect, for independent inputs. An interaction counts for each input in it.
    """
    gp, generator = results.likeliest, torch.Generator().manual_seed(0)
    spans = {
        name: slice(first + span.start, first + span.stop)
        for space, first in [(ledger.decisions, 0), (ledger.contexts, ledger.decisions.width)]
        for name, span in space.spans.items()
    }
    points, donors = pairs = results.points.new_zeros(2, _PAIRS, results.points.shape[-1])
    for span in spans.values():
        rows = torch.randint(len(results.points), (2, _PAIRS), generator=generator, device="cpu")
        pairs[..., span] = results.points[rows][..., span]
    before, shares = results.possible(_outcomes(gp, gp.mean(points))), {}
    for name, span in spans.items():
        swapped = points.clone()
        swapped[:, span] = donors[:, span]
        change = results.possible(_outcomes(gp, gp.mean(swapped))) - before
        shares[name] = (change.square().mean() / (2 * before.var() + 1e-12)).clamp(max=1).item()
    return shares


def _outcomes(gp: Regression, values: Tensor) -> Tensor:
    return values if gp.warp is None else gp.warp.untransform(values)[0]
