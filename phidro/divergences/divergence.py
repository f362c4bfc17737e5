"""What a φ-divergence is, and the built-in ones by name."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NoReturn, TypeGuard

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from phidro.divergences.weights import normalize_pair


class Divergence(ABC):
    """D(q || p) = sum_i p_i phi(q_i / p_i), for a convex phi with phi(1) = 0.

    To define your own, give ``phi`` and ``conjugate`` as elementwise torch functions. The solver differentiates
    ``conjugate`` with autograd, and checks each of its answers against both.
    """

    largest_radius: ClassVar[float] = math.inf

    @abstractmethod
    def phi(self, t: Tensor) -> Tensor:
        """Return phi(t) for t >= 0."""

    @abstractmethod
    def conjugate(self, s: Tensor) -> Tensor:
        """Return phi*(s) = sup over t >= 0 of s t - phi(t). It may be inf or NaN above ``slope_at_infinity``."""

    @cached_property
    def slope_at_infinity(self) -> float:
        """The limit of phi(t) / t: the price of a unit of mass on a context of zero weight.

        It is read off phi at 1e75 and 1e150. Set it in a subclass whose ratio has not settled by then.
        """
        t = torch.tensor([1e75, 1e150], dtype=torch.float64, device="cpu")
        near, far = (self.phi(t) / t).tolist()
        return far if math.isclose(near, far, rel_tol=1e-9, abs_tol=1e-12) else math.inf

    @cached_property
    def slope_at_one(self) -> float:
        """phi'(1), which is 0 for every built-in divergence. A nonzero slope shifts the dual b and nothing else."""
        t = torch.tensor([1 - 2**-20, 1 + 2**-20], dtype=torch.float64, device="cpu")
        below, above = self.phi(t).tolist()
        return (above - below) * 2**19

    @cached_property
    def phi_at_zero(self) -> float:
        """The limit of phi at 0, also for a phi written with t * log(t), which is NaN there."""
        exact, near = self.phi(torch.tensor([0, 1e-300], dtype=torch.float64, device="cpu")).tolist()
        return near if math.isnan(exact) else exact

    @property
    def reaches_zero_weights(self) -> bool:
        """Whether the adversary can move mass to a context of zero weight."""
        return math.isfinite(self.slope_at_infinity)

    def between(self, weights: Tensor | ArrayLike, reference: Tensor | ArrayLike) -> Tensor:
        """Return D(weights || reference): the least radius at which a ball around ``reference`` holds ``weights``.

        Both are ``(..., n_contexts)`` and relative, so counts are fine. Their leading dimensions broadcast.
        """
        return self._between(*normalize_pair(weights, reference))

    def _between(self, weights: Tensor, reference: Tensor) -> Tensor:
        """``between`` for rows that already sum to 1. It checks nothing, so it never reads from the device."""
        supported = reference > 0
        ratio = weights / reference.where(supported, 1.0)
        terms = torch.where(ratio == 0, self.phi_at_zero, self.phi(ratio))
        unsupported = torch.where(weights > 0, weights * self.slope_at_infinity, 0.0)
        return torch.where(supported, reference * terms, unsupported).sum(-1)


@dataclass(frozen=True)
class PowerDivergence(Divergence):
    """phi(t) = scale * (t^k - k t + k - 1) / (k (k - 1)), with its limits at k = 0 and k = 1."""

    k: float
    scale: float = 1.0

    def phi(self, t: Tensor) -> Tensor:
        k = self.k
        if k == 1:
            return self.scale * (torch.xlogy(t, t) - (t - 1))
        if k == 0:
            return self.scale * (t - 1 - t.log())
        return self.scale * (t**k - 1 - k * (t - 1)) / (k * (k - 1))

    def conjugate(self, s: Tensor) -> Tensor:
        k, s = self.k, s / self.scale
        if k == 1:
            return self.scale * s.expm1()
        base = 1 + (k - 1) * s
        if k > 1:
            return self.scale * (base.clamp(min=0) ** (k / (k - 1)) - 1) / k
        inside = -base.log() if k == 0 else (base ** (k / (k - 1)) - 1) / k
        return torch.where(base < 0, math.inf, self.scale * inside)


class CressieRead(PowerDivergence):
    """phi(t) = (t^k - k t + k - 1) / (k (k - 1)) for k > 1. k = 2 is half of ``chi2``; k -> 1 is ``kl``."""

    def __init__(self, k: float) -> None:
        if not 1 < k < math.inf:
            raise ValueError(
                f"CressieRead needs a finite k > 1, got {k}; for k <= 1 use 'kl', 'hellinger', 'reverse_kl' "
                "or 'neyman_chi2'."
            )
        super().__init__(float(k))


def is_power(divergence: Divergence) -> TypeGuard[PowerDivergence]:
    """Return whether a divergence is of the power family. A subclass is not, since it may have changed phi."""
    return type(divergence) in (PowerDivergence, CressieRead)


@dataclass(frozen=True)
class TotalVariation(Divergence):
    """phi(t) = |t - 1|, so the radius is an L1 distance in [0, 2]."""

    def phi(self, t: Tensor) -> Tensor:
        return (t - 1).abs()

    def conjugate(self, s: Tensor) -> Tensor:
        return torch.where(s > 1, math.inf, s.clamp(min=-1))


@dataclass(frozen=True)
class CVaR(Divergence):
    """D(q || p) = 1 - min_i p_i / q_i, whose ball gives the mean of the worst 1 - radius of the outcomes.

    It is no sum over the contexts, so it has no phi.
    """

    largest_radius: ClassVar[float] = 1.0

    @property
    def reaches_zero_weights(self) -> bool:
        return False

    def phi(self, t: Tensor) -> NoReturn:
        raise ValueError("cvar has no phi: its ball is a cap on each weight. Use a divergence such as 'chi2' for this.")

    def conjugate(self, s: Tensor) -> NoReturn:
        self.phi(s)

    def _between(self, weights: Tensor, reference: Tensor) -> Tensor:
        ratio = torch.where(weights > 0, reference / weights, math.inf).amin(-1)
        return torch.where(ratio > 0, (1 - ratio).clamp(min=0), math.inf)


NAMED: dict[str, Divergence] = {
    "chi2": PowerDivergence(2, scale=2),
    "kl": PowerDivergence(1),
    "tv": TotalVariation(),
    "reverse_kl": PowerDivergence(0),
    "hellinger": PowerDivergence(0.5, scale=0.5),
    "neyman_chi2": PowerDivergence(-1, scale=2),
    "cvar": CVaR(),
}


def as_divergence(divergence: str | Divergence) -> Divergence:
    """Return the divergence of a name such as ``"kl"`` or ``"cressie_read:3"``, or the instance given."""
    if isinstance(divergence, Divergence):
        return divergence
    if isinstance(divergence, str):
        if divergence in NAMED:
            return NAMED[divergence]
        if divergence == "wasserstein":
            raise ValueError("wasserstein depends on where the contexts lie; use a WassersteinBall, or Optimizer.")
        family, _, k = divergence.partition(":")
        if family == "cressie_read" and k.replace(".", "", 1).isdecimal():
            return CressieRead(float(k))
    raise ValueError(
        f"Unknown divergence {divergence!r}; use one of {', '.join(NAMED)}, cressie_read:K with a number K > 1, "
        "or an instance of a phidro.Divergence subclass."
    )
