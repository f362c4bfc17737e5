"""Independent statements of the mathematics, for tests to compare against."""

import math

import torch

import phidro

NAMES = ["chi2", "kl", "tv", "reverse_kl", "hellinger", "neyman_chi2", "cressie_read:3", "cressie_read:1.5"]


def _cressie_read(k):
    return (
        lambda t: (t**k - k * t + k - 1) / (k * (k - 1)),
        lambda s: ((1 + (k - 1) * s).clamp(min=0) ** (k / (k - 1)) - 1) / k,
        math.inf,
    )


# phi, its conjugate, and the limit of phi(t) / t
TABLE = {
    "chi2": (lambda t: (t - 1) ** 2, lambda s: torch.where(s > -2, s + s**2 / 4, -1.0), math.inf),
    "kl": (lambda t: torch.xlogy(t, t) - t + 1, lambda s: s.exp() - 1, math.inf),
    "tv": (lambda t: (t - 1).abs(), lambda s: s.clamp(min=-1), 1.0),
    "reverse_kl": (lambda t: -t.log() + t - 1, lambda s: -(1 - s).log(), 1.0),
    "hellinger": (lambda t: (t.sqrt() - 1) ** 2, lambda s: s / (1 - s), 1.0),
    "neyman_chi2": (lambda t: (t - 1) ** 2 / t, lambda s: 2 - 2 * (1 - s).sqrt(), 1.0),
    "cressie_read:3": _cressie_read(3),
    "cressie_read:1.5": _cressie_read(1.5),
    "cressie_read:10": _cressie_read(10),
    "jensen_shannon": (
        lambda t: torch.xlogy(t, 2 * t / (t + 1)) + (2 / (t + 1)).log(),
        lambda s: -(2 - s.exp()).log(),
        math.log(2),
    ),
}


class JensenShannon(phidro.Divergence):
    """As a user would type it: NaN at t = 0, and NaN beyond the conjugate's domain."""

    def phi(self, t):
        return t * t.log() - (t + 1) * ((t + 1) / 2).log()

    def conjugate(self, s):
        return -(2 - s.exp()).log()


class Retyped(phidro.Divergence):
    """A row of the table as a user's own divergence, which takes the general solver."""

    def __init__(self, name):
        self.name = name

    def phi(self, t):
        return TABLE[self.name][0](t)

    def conjugate(self, s):
        return TABLE[self.name][1](s)


def divergence_named(name):
    return JensenShannon() if name == "jensen_shannon" else name


def spent(name, q, p):
    phi, _, slope = TABLE[name]
    on = p > 0
    off = q[..., ~on].sum(-1)
    return (p[on] * phi(q[..., on] / p[on])).sum(-1) + torch.where(off > 0, off * slope, 0.0)


def dual_value(name, values, p, radius, lam, b):
    """The theorem's lower bound at (lam, b); b is lowered a hair, so that rounding cannot cross the pole."""
    _, conjugate, slope = TABLE[name]
    reachable = values if slope < math.inf else values[..., p > 0]
    low = reachable.amin(-1)
    if slope < math.inf:
        b = torch.minimum(b, low + lam * slope * (1 - 1e-14))
    s = (b[..., None] - values[..., p > 0]) / lam[..., None]
    bound = b - lam * radius - lam * (conjugate(s) @ p[p > 0])
    return torch.where(lam == 0, torch.minimum(b, low), bound)
