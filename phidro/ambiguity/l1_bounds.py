"""Gamma, which bounds the L1 distance by a divergence: ||q - p||_1 <= Gamma(D(q || p)).

tv                  b
chi2, neyman_chi2   sqrt(b)
kl, reverse_kl      min(sqrt(2 b), 2 sqrt(1 - exp(-b)))        (Pinsker; Bretagnolle and Huber)
hellinger           2 sqrt(b)
CressieRead(k)      sqrt(max(k, 2) b)
"""

import math

from phidro.divergences import CressieRead, Divergence, as_divergence, check_radius
from phidro.divergences.divergence import PowerDivergence, TotalVariation


def l1_bound(divergence: str | Divergence, radius: float) -> float:
    """Return Gamma(radius): no distribution in the ball is further than this from the reference, in L1. At most 2."""
    divergence, radius = as_divergence(divergence), check_radius(radius)
    if type(divergence) is TotalVariation:
        return min(radius, 2.0)
    k, scale = _power(divergence)
    ceiling = 2 * math.sqrt(-math.expm1(-radius / scale)) if k in (0, 1) else 2.0
    return min(math.sqrt(max(2, k, 1 - k) * radius / scale), ceiling)


def radius_within_l1(divergence: str | Divergence, distance: float) -> float:
    """Return the inverse of Gamma: the radius whose ``l1_bound`` is the given distance, from 0 to below 2."""
    divergence = as_divergence(divergence)
    if not 0 <= distance < 2:
        raise ValueError(f"distance must be at least 0 and below 2, the largest L1 distance; got {distance}.")
    if type(divergence) is TotalVariation:
        return float(distance)
    k, scale = _power(divergence)
    floor = -math.log1p(-(distance**2) / 4) if k in (0, 1) else 0.0
    return scale * max(distance**2 / max(2, k, 1 - k), floor)


def _power(divergence: Divergence) -> tuple[float, float]:
    """Return k and the scale. The type must be exact, since a subclass may have changed phi."""
    if type(divergence) is PowerDivergence or type(divergence) is CressieRead:
        return divergence.k, divergence.scale
    raise ValueError(
        f"No bound on the L1 distance is known for {type(divergence).__name__}, and the paper's schedule and regret "
        "bound need one. Use a built-in divergence, or a constant or decaying radius."
    )
