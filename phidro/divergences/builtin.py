"""The built-in divergences and their names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phidro.divergences.base import Divergence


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


@dataclass(frozen=True)
class TotalVariation(Divergence):
    """phi(t) = |t - 1|, so the radius is an L1 distance in [0, 2]."""

    def phi(self, t: Tensor) -> Tensor:
        return (t - 1).abs()

    def conjugate(self, s: Tensor) -> Tensor:
        return torch.where(s > 1, math.inf, s.clamp(min=-1))


NAMED: dict[str, Divergence] = {
    "chi2": PowerDivergence(2, scale=2),
    "kl": PowerDivergence(1),
    "tv": TotalVariation(),
    "reverse_kl": PowerDivergence(0),
    "hellinger": PowerDivergence(0.5, scale=0.5),
    "neyman_chi2": PowerDivergence(-1, scale=2),
}


def as_divergence(divergence: str | Divergence) -> Divergence:
    """Return the divergence of a name such as ``"kl"`` or ``"cressie_read:3"``, or the instance given."""
    if isinstance(divergence, Divergence):
        return divergence
    if isinstance(divergence, str):
        if divergence in NAMED:
            return NAMED[divergence]
        family, _, k = divergence.partition(":")
        if family == "cressie_read" and k.replace(".", "", 1).isdecimal():
            return CressieRead(float(k))
    raise ValueError(
        f"Unknown divergence {divergence!r}; use one of {', '.join(NAMED)}, cressie_read:K with a number K > 1, "
        "or an instance of a phidro.Divergence subclass."
    )
