"""The worst case for any divergence, from phi and its conjugate alone.

The optimal weights are q = p phi*'((b - u) / lam). An inner search finds the b at which they sum to 1, and an outer
one the lam at which they spend the radius. Each search ends by mixing the weights at the two ends of its bracket,
which is exact across a kink of phi* and wherever q moves faster than float64 can move b or lam.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from phidro.divergences.divergence import Divergence
from phidro.divergences.rows import EPS, TINY, Solution, average, on_minimum, rounding_floor

_LOG_SMALLEST_GAP = -69.0  # lam * radius bounds the duality gap, so lam need not go below 1e-30 / radius
_HUGE_RATIO = 1e200  # stands for q / p outside the domain of phi*
_GAP_TOLERANCE = 1e-9
_WIDTH = 2e-14  # relative; wide enough that both ends of a collapsed bracket are distinct floats
_MAX_STEPS = 200  # bisection alone needs about 55


def solve_general(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor) -> Solution:
    """Solve rows whose ball does not hold the minimum. A row has converged if its duality gap has closed."""
    tolerance = 1e-12 * radius + rounding_floor(gaps.shape[-1])

    def slack(log_lam: Tensor) -> Tensor:
        spent = divergence._between(_balance(gaps, weights, divergence, log_lam.exp())[0], weights)
        return torch.where((spent - radius).abs() <= tolerance, 0.0, radius.log() - spent.clamp(min=TINY).log())

    # The worst case is convex in the radius and falls by at most 1, so its slope, lam, is at most 1 / radius.
    largest = -radius.clamp(min=EPS).log()
    bold_lam, lam = (end.exp() for end in bracket_root(slack, largest + _LOG_SMALLEST_GAP, largest))
    bold, _ = _balance(gaps, weights, divergence, bold_lam)
    safe, top = _balance(gaps, weights, divergence, lam)
    adversary = _mix(safe, bold, divergence._between(safe, weights), divergence._between(bold, weights), radius)

    penalty = average(divergence.conjugate(top[:, None] - gaps / lam[:, None]).where(weights > 0, 0.0), weights)
    gap = (adversary * gaps).sum(-1) - lam * (top - radius - penalty)
    closed = gap.abs() <= _GAP_TOLERANCE + 8 * lam * tolerance
    inside = divergence._between(adversary, weights) <= radius * (1 + _GAP_TOLERANCE) + 8 * tolerance
    return Solution(adversary, lam, lam * top, closed & inside)


def _balance(gaps: Tensor, weights: Tensor, divergence: Divergence, lam: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distribution that minimises E_q[u] + lam D(q || p), and its b / lam."""
    scaled = gaps / lam[:, None]
    # b / lam lies at most 1 / lam above phi'(1), and below the pole of phi*. The margin covers the error of phi'(1).
    origin = divergence.slope_at_one - 1e-3
    pole = divergence.slope_at_infinity * (1 - math.copysign(4 * EPS, divergence.slope_at_infinity))

    def top_at(height: Tensor) -> Tensor:
        return (origin + height.expm1()).clamp(max=pole)

    def masses(height: Tensor) -> Tensor:
        return weights * _ratios(divergence, top_at(height)[:, None] - scaled)

    def excess(height: Tensor) -> Tensor:
        log_mass = masses(height).sum(-1).clamp(min=TINY).log()
        return torch.where(log_mass.abs() <= 4 * EPS, 0.0, log_mass)

    highest = (1 + 2 / lam).clamp(max=(pole - origin) * (1 + 8 * EPS)).log1p()
    low, high = bracket_root(excess, torch.zeros_like(lam), highest)
    light, heavy = masses(low), masses(high)
    adversary = _mix(light, heavy, light.sum(-1), heavy.sum(-1), 1.0)
    if divergence.reaches_zero_weights:  # at the pole, the mass that is missing belongs on the minimum
        adversary += (1 - adversary.sum(-1, keepdim=True)).clamp(min=0) * on_minimum(gaps, weights)
    return adversary / adversary.sum(-1, keepdim=True), top_at(low)


def _ratios(divergence: Divergence, s: Tensor) -> Tensor:
    """Return phi*'(s), the optimal q / p."""
    with torch.inference_mode(False), torch.enable_grad():
        s = s.clone().requires_grad_()
        conjugate = divergence.conjugate(s)
        [ratios] = torch.autograd.grad(conjugate.sum(), s)
    # Autograd can give NaN on a flat stretch, as for a fractional power of a clamp; the slope there is 0.
    ratios = torch.where(ratios.isnan() & (s < divergence.slope_at_one), 0.0, ratios)
    return torch.where((conjugate < math.inf) & (ratios >= 0), ratios.clamp(max=_HUGE_RATIO), _HUGE_RATIO)


def _mix(low: Tensor, high: Tensor, at_low: Tensor, at_high: Tensor, target: Tensor | float) -> Tensor:
    """Interpolate between two sets of weights to where a quantity, linear between them, equals the target."""
    share = torch.where(at_high > at_low, (target - at_low) / (at_high - at_low), 0.0).clamp(0, 1)
    return torch.lerp(low, high, share[:, None])


def bracket_root(residual: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Shrink brackets around the roots of an increasing, possibly discontinuous function (Chandrupatla, 1997).

    Returns two points per entry: either side of the root, or twice the same one where its residual is exactly 0 or
    the root lies beyond that end.
    """
    at_lower, at_upper = residual(lower), residual(upper)
    newest, at_newest = torch.where(at_upper <= 0, upper, lower), at_lower
    opposite, at_opposite = torch.where((at_lower >= 0) & (at_upper > 0), lower, upper), at_upper
    fraction = torch.full_like(lower, 0.5)
    for _ in range(_MAX_STEPS):
        margin = _WIDTH * (1 + newest.abs()) / (opposite - newest).abs()
        active = margin < 0.5
        if not active.any():
            break
        trial = torch.where(active, newest + fraction.clamp(margin, 1 - margin) * (opposite - newest), newest)
        at_trial = residual(trial)
        crossed = active & ((at_trial > 0) != (at_newest > 0))
        dropped, at_dropped = torch.where(crossed, opposite, newest), torch.where(crossed, at_opposite, at_newest)
        opposite, at_opposite = torch.where(crossed, newest, opposite), torch.where(crossed, at_newest, at_opposite)
        newest, at_newest, opposite = trial, at_trial, torch.where(at_trial == 0, trial, opposite)

        # Inverse quadratic interpolation where it is monotone across the bracket, else bisection.
        position = (newest - opposite) / (dropped - opposite)
        level = (at_newest - at_opposite) / (at_dropped - at_opposite)
        monotone = (level.square() < position) & ((1 - level).square() < 1 - position)
        first = at_newest / (at_opposite - at_newest) * at_dropped / (at_opposite - at_dropped)
        second = at_newest / (at_dropped - at_newest) * at_opposite / (at_dropped - at_opposite)
        fraction = torch.where(monotone, first + (dropped - newest) / (opposite - newest) * second, 0.5)
    return torch.minimum(newest, opposite), torch.maximum(newest, opposite)
