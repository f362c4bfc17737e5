"""Rules that set the radius of a φ-ball as data arrive.

The paper's schedule uses Gamma, which bounds the L1 distance by a divergence: ||q - p||_1 <= Gamma(D(q || p)).

tv                  b
chi2, neyman_chi2   sqrt(b)
kl, reverse_kl      min(sqrt(2 b), 2 sqrt(1 - exp(-b)))        (Pinsker; Bretagnolle and Huber)
hellinger           2 sqrt(b)
CressieRead(k)      sqrt(max(k, 2) b)
cvar                2 b
"""

import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Protocol

from phidro.ambiguity import coverage
from phidro.ambiguity.wasserstein import Transport
from phidro.divergences import Divergence, as_divergence, check_radius
from phidro.divergences.divergence import CVaR, TotalVariation, is_power

_L1_PER_RADIUS: dict[type, float] = {TotalVariation: 1.0, CVaR: 2.0}
_ALWAYS_VALID = "On finitely many contexts, any sample suits divergence='tv' with radius='distribution:{}'."


class RadiusRule(Protocol):
    """Gives the radius for one step of an optimization."""

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        """Return the radius.

        Args:
            divergence: The divergence that measures the ball.
            step: The number of observations so far, at least 1.
            samples: The size of the sample that the reference was made from; ``None`` if it was given outright.
            contexts: The number of contexts.
        """


@dataclass(frozen=True)
class ConstantRadius:
    """The same radius at every step: for a shift that more data will not remove."""

    radius: float

    def __post_init__(self) -> None:
        check_radius(self.radius)

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        return check_radius(self.radius, divergence)


@dataclass(frozen=True)
class PaperSchedule:
    """Gamma^-1(1 / (sqrt(t) + sqrt(t + 1))) at step t, which keeps the paper's regret bound of order sqrt(T)."""

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        _check_count("step", step)
        return radius_within_l1(divergence, 1 / (math.sqrt(step) + math.sqrt(step + 1)))


@dataclass(frozen=True)
class DecayingRadius:
    """scale / samples, or scale / step for a reference given outright. Works at any size and claims no coverage."""

    scale: float

    def __post_init__(self) -> None:
        if not (isinstance(self.scale, Real) and 0 <= self.scale < math.inf):
            raise ValueError(f"The scale of a decaying radius must be a finite number >= 0, got {self.scale!r}.")

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        count = _check_count("step", step) if samples is None else _check_count("samples", samples)
        return min(self.scale / count, divergence.largest_radius)


@dataclass(frozen=True)
class _Covering:
    level: float = 0.95
    samples: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.level, Real) and 0.5 < self.level < 1):
            raise ValueError(f"level must lie between 0.5 and 1, such as 0.95; got {self.level!r}.")
        if self.samples is not None:
            _check_count("samples", self.samples)


@dataclass(frozen=True)
class CoverValue(_Covering):
    """phi''(1) χ²(1, 2 level - 1) / 2n: one decision's worst case is below its true mean with probability ``level``.

    The formula is asymptotic, so the rule refuses a sample at which it falls short in simulation. It is not for tv.

    Attributes:
        level: The confidence level.
        samples: n, the size of the sample behind the reference. By default the one that the caller passes.
    """

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        n = _sample_size(self, samples)
        _check_simulable(self, divergence)
        needed = _remembered(coverage.samples_to_cover_value, divergence)(divergence, self.level)
        return _if_enough(self, coverage.value_radius(divergence, n, self.level), n, needed, "")


@dataclass(frozen=True)
class CoverDistribution(_Covering):
    """A ball that holds the true distribution on the m contexts with probability ``level``.

    For tv the radius is sqrt(2 / n ln((2^m - 2) / (1 - level))), which holds for any n. For the others it is
    phi''(1) χ²(m - 1, level) / 2n, which is asymptotic, so the rule refuses a sample at which it falls short in
    simulation. The m contexts must be all that can occur. Attributes are those of ``CoverValue``.
    """

    def __call__(self, divergence: Divergence, *, step: int, samples: int | None, contexts: int) -> float:
        n, m = _sample_size(self, samples), _check_count("contexts", contexts)
        if m == 1:
            return 0.0
        if type(divergence) is TotalVariation:
            log_subsets = m * math.log(2) + math.log1p(-(2.0 ** (1 - m)))
            return min(math.sqrt(2 / n * (log_subsets - math.log(1 - self.level))), 2.0)
        _check_simulable(self, divergence)
        needed = _remembered(coverage.samples_to_cover_distribution, divergence)(divergence, m, self.level)
        radius = coverage.distribution_radius(divergence, n, m, self.level)
        return _if_enough(self, radius, n, needed, f" on {m} contexts")


_NAMED: dict[str, Callable] = {"value": CoverValue, "distribution": CoverDistribution, "decay": DecayingRadius}


def as_radius_rule(spec: float | str | RadiusRule) -> RadiusRule:
    """Return the rule for a number or for a name such as ``"schedule"`` or ``"value:0.95"``, or the rule given."""
    if isinstance(spec, str):
        name, _, argument = spec.partition(":")
        if spec == "schedule":
            return PaperSchedule()
        if name in _NAMED and (number := _as_number(argument)) is not None:
            return _NAMED[name](number)
    elif callable(spec) and not isinstance(spec, type):
        return spec
    if not isinstance(spec, bool) and (number := _as_number(spec)) is not None:
        return ConstantRadius(number)
    raise ValueError(
        f"Unknown radius {spec!r}; give a number >= 0, 'schedule', 'value:LEVEL' or 'distribution:LEVEL' with a level "
        "such as 0.95, 'decay:SCALE' for SCALE / samples, or a rule such as phidro.CoverValue(0.95, samples=500)."
    )


def check_rule(rule: RadiusRule, divergence: Divergence) -> None:
    """Refuse a rule that no data could make right for a divergence."""
    if isinstance(rule, ConstantRadius):
        check_radius(rule.radius, divergence)
    elif isinstance(rule, _Covering) and isinstance(divergence, CVaR):
        _check_simulable(rule, divergence)
    elif isinstance(rule, _Covering | PaperSchedule) and isinstance(divergence, Transport):
        raise ValueError(Transport.NO_PHI)


def _as_number(spec: object) -> float | None:
    """Text counts too, since YAML reads 1e-3 as text."""
    try:
        return float(spec)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None


def _check_count(name: str, count: int) -> int:
    if not (isinstance(count, Integral) and count >= 1):
        raise ValueError(f"{name} must be a whole number >= 1, got {count!r}.")
    return int(count)


def _sample_size(rule: _Covering, samples: int | None) -> int:
    if (n := rule.samples or samples) is None:
        name = type(rule).__name__
        raise ValueError(
            f"{name} needs the size of the sample behind the reference, but this reference was given outright. "
            f"If it was counted from n draws, use {name}({rule.level}, samples=n); otherwise give a number."
        )
    return _check_count("samples", n)


def _check_simulable(rule: _Covering, divergence: Divergence) -> None:
    if isinstance(divergence, CVaR):
        reason = "has no meaning for cvar, whose radius is a share of the outcomes and not a sampling error"
    elif coverage.curvature(divergence) is None:
        reason = f"needs phi''(1) > 0, which {type(divergence).__name__} does not have"
    elif rule.level > coverage.HIGHEST_LEVEL:
        reason = f"is asymptotic, and simulation cannot check a level above {coverage.HIGHEST_LEVEL}"
    else:
        return
    raise ValueError(f"{type(rule).__name__}({rule.level}) {reason}. {_ALWAYS_VALID.format(rule.level)}")


def _remembered(search: Callable[..., int | None], divergence: Divergence) -> Callable[..., int | None]:
    """A user's divergence may be a mutable dataclass, which cannot key the search's cache."""
    return search if isinstance(divergence, Hashable) else inspect.unwrap(search)


def _if_enough(rule: _Covering, radius: float, n: int, needed: int | None, where: str) -> float:
    """Return the radius, or refuse and say what to use instead."""
    if needed is not None and n >= needed:
        return radius
    need = "fell short at every size simulated" if needed is None else f"needs {needed} samples in simulation"
    raise ValueError(
        f"{type(rule).__name__}({rule.level}) cannot deliver its level from {n} samples{where}: with this divergence "
        f"it {need}; of the named ones, 'neyman_chi2' needs the fewest. To start from few observations use "
        f"radius='decay:{radius * n:.3g}', the same radius with no claim of coverage, or a constant. "
        f"{_ALWAYS_VALID.format(rule.level)}"
    )


def l1_bound(divergence: str | Divergence, radius: float) -> float:
    """Return Gamma(radius): no distribution in the ball is further than this from the reference, in L1. At most 2."""
    radius = check_radius(radius, divergence := as_divergence(divergence))
    if type(divergence) in _L1_PER_RADIUS:
        return min(_L1_PER_RADIUS[type(divergence)] * radius, 2.0)
    k, scale = _power(divergence)
    ceiling = 2 * math.sqrt(-math.expm1(-radius / scale)) if k in (0, 1) else 2.0
    return min(math.sqrt(max(2, k, 1 - k) * radius / scale), ceiling)


def radius_within_l1(divergence: str | Divergence, distance: float) -> float:
    """Return the inverse of Gamma: the radius whose ``l1_bound`` is the given distance, from 0 to below 2."""
    divergence = as_divergence(divergence)
    if not 0 <= distance < 2:
        raise ValueError(f"distance must be at least 0 and below 2, the largest L1 distance; got {distance}.")
    if type(divergence) in _L1_PER_RADIUS:
        return distance / _L1_PER_RADIUS[type(divergence)]
    k, scale = _power(divergence)
    floor = -math.log1p(-(distance**2) / 4) if k in (0, 1) else 0.0
    return scale * max(distance**2 / max(2, k, 1 - k), floor)


def _power(divergence: Divergence) -> tuple[float, float]:
    """Return k and the scale."""
    if is_power(divergence):
        return divergence.k, divergence.scale
    raise ValueError(
        f"No bound on the L1 distance is known for {type(divergence).__name__}, and the paper's schedule and regret "
        "bound need one. Use a built-in divergence, or a constant or decaying radius."
    )
