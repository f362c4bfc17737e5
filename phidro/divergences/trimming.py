"""The worst cases that take the mass off the best contexts: total variation and CVaR."""

import torch
from torch import Tensor

from phidro.divergences.divergence import Divergence
from phidro.divergences.rows import TINY, Solution, average, on_minimum, weights_of

_SORT_UP_TO = 4096  # entries; beyond this a sort on the CPU costs more than the bisection's many small calls
_SUMMED_FROM_BELOW = 1e-4  # a smaller tail would be lost in the rounding of the mass above it
LEAST_KEPT = 1e-100  # stands for 0, where the tail is the worst context of positive weight


def solve_total_variation(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor) -> Solution:
    """Move radius / 2 of the mass from the best contexts to the worst. Contexts tied at the cut share the loss."""
    moved = radius / 2
    cut = _cut(gaps, weights, moved)
    above = torch.gt(gaps, cut, out=torch.empty_like(gaps))
    tied = torch.eq(gaps, cut, out=torch.empty_like(gaps))
    lost = ((moved - average(above, weights)) / average(tied, weights).clamp(min=TINY)).clamp(0, 1)
    kept = above.addcmul_(tied, lost[:, None]).neg_().add_(1).mul_(weights)
    dual = cut[:, 0] / 2
    return Solution(kept.addcmul_(on_minimum(gaps, weights), moved[:, None]), dual, dual.clone(), dual.isfinite())


def solve_cvar(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor) -> Solution:
    """Keep the worst 1 - radius of the mass. b is the value at risk, and contexts tied there share what is left."""
    kept, cut = (1 - radius).clamp(min=LEAST_KEPT), _cut(gaps, weights, radius.clamp(min=TINY))
    [thin] = (kept <= _SUMMED_FROM_BELOW).nonzero(as_tuple=True)
    if len(thin):
        cut[thin] = -_cut_by_sorting(-gaps[thin], weights_of(thin, weights), kept[thin])
    below = torch.lt(gaps, cut, out=torch.empty_like(gaps))
    tied = torch.eq(gaps, cut, out=torch.empty_like(gaps))
    share = ((kept - average(below, weights)) / average(tied, weights).clamp(min=TINY)).clamp(0, 1)
    adversary = below.addcmul_(tied, share[:, None]).mul_(weights)
    adversary /= adversary.sum(-1, keepdim=True)
    lam = torch.linalg.vecdot(adversary, cut - gaps) / kept
    return Solution(adversary, lam, cut[:, 0], lam.isfinite())


def _cut(gaps: Tensor, weights: Tensor, moved: Tensor) -> Tensor:
    """Return the largest gap with a mass of ``moved`` at or above it, ``(rows, 1)``."""
    return (_cut_by_sorting if gaps.numel() <= _SORT_UP_TO or not gaps.is_cpu else _cut_by_bisection)(
        gaps, weights, moved
    )


def _cut_by_sorting(gaps: Tensor, weights: Tensor, moved: Tensor) -> Tensor:
    ordered, order = gaps.sort(descending=True)
    position = (weights.expand_as(gaps).gather(-1, order).cumsum(-1) < moved[:, None]).sum(-1, keepdim=True)
    return ordered.gather(-1, position.clamp(max=gaps.shape[-1] - 1))


def _cut_by_bisection(gaps: Tensor, weights: Tensor, moved: Tensor) -> Tensor:
    """Seven halvings more than n contexts need leave a few rows in a hundred to sort."""
    mask = torch.empty_like(gaps)
    upper = torch.ones_like(gaps[:, :1])  # the mass above it stays below `moved`
    for halving in range(1, gaps.shape[-1].bit_length() + 7):
        step = 0.5**halving
        too_little = average(torch.gt(gaps, upper - step, out=mask), weights) < moved
        upper.sub_(too_little[:, None].to(upper.dtype), alpha=step)
    cut = torch.le(gaps, upper, out=mask).mul_(gaps).amax(-1, keepdim=True)
    [crowded] = (average(torch.ge(gaps, cut, out=mask), weights) < moved).nonzero(as_tuple=True)
    cut[crowded] = _cut_by_sorting(gaps[crowded], weights_of(crowded, weights), moved[crowded])
    return cut
