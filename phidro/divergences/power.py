"""The worst case for the power family: chi2, kl, reverse_kl, hellinger, neyman_chi2 and Cressie-Read.

The optimal weights are a tilt of the reference with one parameter, theta:

    q ∝ p w,    w = z^(1 / (k - 1)),    z = max(1 - (k - 1) theta u, 0)        (w = exp(-theta u) for k = 1)

Newton's method finds the theta whose Rényi divergence, R = ln(1 + k (k - 1) D) / (k (k - 1)), meets the radius.
ln R is close to a line of slope 2 in ln theta, so a few steps suffice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.divergences.divergence import PowerDivergence
from phidro.divergences.rows import TINY, Solution, average, on_minimum, rounding_floor, weights_of

_MAX_STEPS = 40
_ACTIVE_SET_PASSES = 8
_WORTH_SORTING = 2**22  # entries; on a GPU, one sort of so many is cheaper than waiting for each pass
_ON_MINIMUM = 1e-200  # a cut that keeps the worst contexts alone
_WORTH_DROPPING = 2**14  # entries; below this, dropping converged rows costs more than it saves
_RELATIVE_TOLERANCE = 1e-12  # of R; the value is then within about 1e-12 of the range
_LOG_THETA_LIMIT = 69.0  # a tilt of 1e30 leaves a duality gap of 1e-30


class _Tilt(NamedTuple):
    """Per row, but for ``ratios``."""

    log_theta: Tensor
    renyi: Tensor
    log_mass: Tensor  # ln E_p[w]
    ratios: Tensor  # as ``_evaluate`` leaves them
    converged: Tensor


def solve_power(gaps: Tensor, weights: Tensor, divergence: PowerDivergence, radius: Tensor) -> Solution:
    """Solve rows whose ball does not hold the minimum. A row that float64 cannot resolve is marked unconverged."""
    k, radius = divergence.k, radius / divergence.scale
    order = k * (k - 1)
    target = radius if order == 0 else (order * radius).clamp(min=-1 + 2**-53).log1p() / order
    tilt = _find_tilt(gaps, weights, k, target)

    adversary = tilt.ratios if k == 1 else tilt.ratios.mul_(weights)
    adversary /= adversary.sum(-1, keepdim=True)
    log_gain = -tilt.log_mass  # ln(q / (p w))
    if k < 1 and (steepest := tilt.log_theta >= _LOG_THETA_LIMIT).any():
        # Where even the steepest tilt leaves radius unspent, the rest buys mass on the minimum directly.
        log_kept = (steepest * (k - 1) * (target - tilt.renyi)).clamp(-_LOG_THETA_LIMIT, 0)
        adversary.mul_(log_kept.exp()[:, None]).addcmul_(on_minimum(gaps, weights), -log_kept.expm1()[:, None])
        log_gain = log_gain + log_kept
    theta = tilt.log_theta.exp()
    lam = ((1 - k) * log_gain).exp() / theta
    b = (log_gain if k == 1 else ((1 - k) * log_gain).expm1() / (1 - k)) / theta
    return Solution(adversary, lam / divergence.scale, b, tilt.converged)


def solve_chi2(gaps: Tensor, weights: Tensor, divergence: PowerDivergence, radius: Tensor) -> Solution:
    """Solve k = 2 by an active set, which is far quicker.

    A row has converged if it spends exactly the radius, or less with all its weight on the minimum.
    """
    radius, scratch = radius * (2 / divergence.scale), gaps.square()
    if gaps.is_cpu or gaps.numel() > _WORTH_SORTING:
        moments = [weights.sum(-1), average(gaps, weights), average(scratch, weights)]
        cut = _chi2_cut(gaps, weights, radius, scratch, moments, _ACTIVE_SET_PASSES)
    else:
        cut = _cut_on(_active_moments(gaps, weights, radius), radius)
    ratios = torch.sub(cut.clamp(min=_ON_MINIMUM)[:, None], gaps, out=scratch).clamp_(min=0)
    mass = average(ratios, weights)
    adversary = ratios.div_(mass[:, None]) * weights
    error, spread = average(ratios.square_(), weights).sub_(1).sub_(radius), cut > 0
    converged = error.where(~spread, error.abs()).sub_(radius, alpha=_RELATIVE_TOLERANCE)
    mass.mul_(spread)
    return Solution(adversary, mass / divergence.scale, cut - mass, converged <= rounding_floor(gaps.shape[-1]))


def _find_tilt(gaps: Tensor, weights: Tensor, k: float, target: Tensor) -> _Tilt:
    """Return the tilt with R = target: Newton steps inside a shrinking bracket, on the rows that still need them."""
    tolerance = _RELATIVE_TOLERANCE * target + rounding_floor(gaps.shape[-1]) / (min(abs(k * (k - 1)), 1) or 1)
    ratios, scratch = torch.empty_like(gaps), torch.empty_like(gaps)  # fresh memory costs more than the arithmetic
    guess = _small_radius_tilt(gaps, weights, k, target, scratch)
    log_theta = guess.log().nan_to_num().clamp(-_LOG_THETA_LIMIT, _LOG_THETA_LIMIT)
    lower, upper = torch.full_like(log_theta, -math.inf), torch.full_like(log_theta, math.inf)
    set_aside = []
    for step in range(1, _MAX_STEPS + 1):
        renyi, slope, log_mass = _evaluate(gaps, weights, k, log_theta.exp(), ratios, scratch[: len(gaps)])
        short = renyi < target
        done = (renyi - target).abs() <= tolerance
        if k < 1:
            done |= short & (log_theta >= _LOG_THETA_LIMIT)
        tilt = _Tilt(log_theta, renyi, log_mass, ratios, done)
        [left] = (~done).nonzero(as_tuple=True)
        if len(left) == 0:
            break
        lower, upper = torch.where(short, log_theta, lower), torch.where(short, upper, log_theta)
        reach = 2.0 ** (0.5 + step / 2)  # lets a root far from the first guess be bracketed in a few steps
        newton = log_theta + ((target / renyi).log() * renyi / slope).clamp(-reach, reach)
        midpoint = ((lower + upper) / 2).clamp(log_theta - reach, log_theta + reach)
        moved = torch.where((lower < newton) & (newton < upper), newton, midpoint).clamp(max=_LOG_THETA_LIMIT)
        log_theta = torch.where(done, log_theta, moved)
        if 2 * len(left) <= len(gaps) and gaps.numel() > _WORTH_DROPPING and step < _MAX_STEPS:
            set_aside.append((tilt, left))
            by_row = gaps, log_theta, lower, upper, target, tolerance
            gaps, log_theta, lower, upper, target, tolerance = (each.index_select(0, left) for each in by_row)
            ratios, weights = torch.empty_like(gaps), weights_of(left, weights)
    for whole, left in reversed(set_aside):
        tilt = _Tilt(*(all_rows.index_copy_(0, left, rows) for all_rows, rows in zip(whole, tilt, strict=True)))
    return tilt


def _small_radius_tilt(gaps: Tensor, weights: Tensor, k: float, target: Tensor, scratch: Tensor) -> Tensor:
    """Return the first guess, from R ≈ theta² Var(u) / 2 for a tilt about the mean."""
    mean = average(gaps, weights)
    variance = average(torch.sub(gaps, mean[:, None], out=scratch).square_(), weights)
    theta = (2 * target / variance.clamp(min=1e-100)).sqrt()
    recentre = 1 + abs(k - 1) * theta * mean
    return theta / recentre if k > 1 else theta * recentre


def _cut_on(moments: Sequence[Tensor], radius: Tensor) -> Tensor:
    """Return the cut of q ∝ p (cut - u) on a set of contexts with the given E[1], E[u] and E[u²]."""
    mass, first, second = moments
    mean, room = first / mass, torch.addcmul(mass - 1, mass, radius).mul_(mass)
    return torch.addcmul(second, first, mean, value=-1).div_(room).sqrt_().add_(mean)


def _chi2_cut(
    gaps: Tensor, weights: Tensor, radius: Tensor, scratch: Tensor, moments: list[Tensor], passes: int
) -> Tensor:
    """Return the cut, from the moments of a set of contexts. Those beyond it leave the set, until none does."""
    cut = _cut_on(moments, radius)
    kept = average(torch.le(gaps, cut[:, None], out=scratch), weights)
    [left] = ((kept < moments[0] - 1e-12) & (kept > 0)).nonzero(as_tuple=True)
    if len(left) == 0 or passes == 0:
        return cut
    if dropping := 2 * len(left) <= len(gaps) and gaps.numel() > _WORTH_DROPPING:
        gaps, radius, scratch, kept = (each.index_select(0, left) for each in (gaps, radius, scratch, kept))
        weights = weights_of(left, weights)
    moments = [kept, average(scratch.mul_(gaps), weights), average(scratch.mul_(gaps), weights)]
    better = _chi2_cut(gaps, weights, radius, scratch, moments, passes - 1)
    return cut.index_copy_(0, left, better) if dropping else better


def _active_moments(gaps: Tensor, weights: Tensor, radius: Tensor) -> Sequence[Tensor]:
    """Return the moments of the contexts below the cut, which are those at which a cut would overspend."""
    u, order = gaps.sort()
    p = weights.expand_as(gaps).gather(-1, order)
    mass, first, second = moments = torch.stack([p, p := p * u, p * u]).cumsum(-1)
    below = torch.addcmul(first, u, mass, value=-1)  # -E[(cut - u)+] for a cut at each context
    squares = torch.addcmul(second, u, below + first, value=-1)
    last = (squares >= below.square_().mul_((1 + radius)[:, None])).sum(-1, keepdim=True).sub_(1)
    last.clamp_(min=0)  # at an infinite radius no cut overspends, and the next solver takes the row
    return moments.gather(-1, last.expand(3, -1, -1))[..., 0].unbind()


def _evaluate(
    gaps: Tensor, weights: Tensor, k: float, theta: Tensor, ratios: Tensor, scratch: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Write w into ``ratios`` (for k = 1, a multiple of p w), and return R, dR / d ln theta and ln E_p[w]."""
    if k == 1:  # in logarithms, since a tilt of e^-700 matters beside a weight as small
        top = torch.mul(gaps, -theta[:, None], out=ratios).add_(weights.log()).amax(-1)
        mass = ratios.sub_(top[:, None]).clamp_(min=-600).exp_().sum(-1)  # denormal numbers are very slow
        mean = torch.mul(ratios, gaps, out=scratch).sum(-1) / mass
        variance = scratch.mul_(gaps).sum(-1) / mass - mean.square()
        log_mass = top + mass.log()
        return -theta * mean - log_mass, theta.square() * variance, log_mass

    base = torch.mul(gaps, ((1 - k) * theta)[:, None], out=scratch).add_(1)
    if k > 1:
        base.clamp_(min=0)
    if k > 2:  # a root of exactly 0 takes the maths library's slow path
        torch.clamp(base, min=1e-30, out=ratios).pow_(1 / (k - 1) - 1).mul_(base)
    else:
        torch.pow(base, 1 / (k - 1), out=ratios)
    mass = average(ratios, weights)
    log_mass = mass.log()
    if k == 0:
        renyi = log_mass + average(base.log_(), weights)
        return renyi, average(torch.square(ratios, out=scratch), weights) / mass - mass, log_mass
    above = average(base.mul_(ratios), weights)  # E[w z]
    below = average(torch.div(ratios, base.clamp_(min=TINY), out=scratch).mul_(ratios), weights)  # E[w / z]
    return (above.log() - k * log_mass) / (k * (k - 1)), (below / mass - mass / above) / (k - 1) ** 2, log_mass
