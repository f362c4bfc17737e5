"""Choosing the context in which to try a decision."""

import torch
from botorch.models.model import Model
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from phidro.models.robust.gaussian import covariance_by_point

_BLOCK = 256  # options that share a joint covariance, of which only the diagonal is used
_NOISE = 1e-6  # assumed of a pending trial; Ax has standardised the metrics


@torch.no_grad()
def least_known(model: Model, options: Tensor, pending: Tensor) -> int:
    """Return the row of ``options`` whose outputs will have the most variance once the ``pending`` trials are in."""
    variances = []
    for block in options.split(_BLOCK):
        covariance = covariance_by_point(model.posterior(torch.cat([pending, block])).distribution)
        variances.append(_variance(covariance, len(pending) * model.num_outputs).view(len(block), -1).sum(-1))
    return int(torch.cat(variances).argmax())


def _variance(covariance: Tensor, known: int) -> Tensor:
    """Return the variances of the other values once the first ``known`` ones are observed."""
    noise = torch.full_like(covariance[0, :known], _NOISE).diag()
    factor = psd_safe_cholesky(covariance[:known, :known] + noise)
    explained = torch.linalg.solve_triangular(factor, covariance[:known, known:], upper=False)
    return covariance.diagonal()[known:] - explained.square().sum(0)
