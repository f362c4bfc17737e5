"""Choosing where local searches begin."""

import torch
from torch import Tensor

_CONSIDERED = 512  # the best raw samples; the others could hardly start a winning search
_NEIGHBOURS = 6


def select_starts(points: Tensor, scores: Tensor, n: int) -> Tensor:
    """Return the positions of ``n`` good points of the unit cube that tend to lie on different peaks.

    Half are the best points that beat all their nearest neighbours, and the rest are the best of the others.
    """
    order = scores.nan_to_num(-torch.inf).argsort(descending=True, stable=True)[:_CONSIDERED]
    nearest = torch.cdist(points[order], points[order]).topk(min(_NEIGHBOURS + 1, len(order)), largest=False).indices
    peak = nearest.amin(-1) == torch.arange(len(order), device=order.device)
    leading = peak & (peak.cumsum(0) <= (n + 1) // 2)
    return torch.cat([order[leading], order[~leading]])[:n]
