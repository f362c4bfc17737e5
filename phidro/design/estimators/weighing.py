"""Summaries of the posteriors that a weighted sample of parameters gives.

Axes: c designs, n outcomes of each, m parameter vectors, p entries of one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from phidro.design.model.likelihood import DesignModel


class Posteriors(NamedTuple):
    """What one inner sample says about the posterior after each outcome."""

    log_evidence: Tensor  # (c, n)
    information: Tensor  # (c, n), KL(posterior || prior)
    mean: Tensor  # (c, n, p)
    variance: Tensor  # (c, n, p)

    def replaced(self, where: tuple[Tensor, ...], rows: "Posteriors") -> "Posteriors":
        """Return a copy with r posteriors, (r, 1, ...), put in at the r given places."""
        return Posteriors(*(old.index_put(where, new.squeeze(1)) for old, new in zip(self, rows, strict=True)))


def weigh(model: DesignModel, y: Tensor, design: Tensor, theta: Tensor, log_weights: Tensor) -> Posteriors:
    """Weigh parameters (c, m, p), which stand for the prior with log_weights (m,) or (c, m), by each outcome."""
    origin = theta[:, :1].double()  # keeps the second moments from cancelling
    centred, log_weights = theta - origin, log_weights.expand(theta.shape[:2]).unsqueeze(-1)
    features = torch.cat([torch.ones_like(log_weights), log_weights.nan_to_num(neginf=0.0), centred, centred**2], -1)
    blocks = []
    for table in model.log_likelihood_table(y, theta, design):
        joint = table + log_weights.mT
        peak = joint.detach().amax(-1, keepdim=True)
        joint = joint.sub_(peak.nan_to_num(neginf=0.0)).clamp_(min=-200)  # so that 0 ln 0 is 0, with no denormals
        mass = joint.exp()
        blocks.append(torch.cat([peak, torch.linalg.vecdot(mass, joint).unsqueeze(-1), mass @ features], -1))
    p = theta.shape[-1]
    peak, mass_joint, total, mass_prior, first, second = torch.cat(blocks, 1).split([1, 1, 1, 1, p, p], -1)
    information = (mass_joint - mass_prior) / total - total.log()
    mean = first / total
    return Posteriors((peak + total.log())[..., 0], information[..., 0], origin + mean, second / total - mean**2)
