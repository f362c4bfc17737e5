"""Random landscapes of known kinds, for the suite that the defaults are chosen by.

A name such as ``peaks_3`` is a family and a number of decisions, and seeds its own landscape. Decisions and contexts
lie in the unit cube. Each outcome has mean 0 and standard deviation 1 over that cube, and is to be maximised.
This file imports nothing of phidro, so that a benchmark can give the same problems to another version.
"""

import zlib
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import RandomState  # its streams are frozen
from torch import Tensor

Function = Callable[[Tensor, Tensor], Tensor]
_FEATURES = 128  # of a draw from a GP


class RandomLandscape(NamedTuple):
    """``function`` gives ``(..., outcomes)``: the goals, and then those that must reach the ``floors``."""

    d_x: int
    contexts: list[tuple[float, ...]]  # equally likely
    function: Function
    n_goals: int
    floors: list[float]


def random_landscape(name: str) -> RandomLandscape:
    """Return the landscape of a name. With a multiple of three decisions it has two contexts, and otherwise one."""
    family, _, number = name.rpartition("_")
    random, d_x = RandomState(zlib.crc32(name.encode())), int(number)
    contexts: list[tuple[float, ...]] = (
        list(product(np.linspace(0, 1, 4).tolist(), repeat=2)) if d_x % 3 == 0 else [(i / 11,) for i in range(12)]
    )
    goals, limits = FAMILIES[family]
    parts = [make(random, d_x, len(contexts[0])) for make in (*goals, *limits)]
    x, c = _tensor(random.rand(512, 1, d_x)).expand(-1, len(contexts), -1), _tensor(contexts).expand(512, -1, -1)
    sample = torch.stack([part(x, c) for part in parts], -1)
    deviation, mean = torch.std_mean(sample, (0, 1))

    def function(x: Tensor, c: Tensor) -> Tensor:
        return (torch.stack([part(x, c) for part in parts], -1) - mean) / deviation

    # A limit lies halfway between the typical decision and the best tenth for the goals, so it shuts those out.
    averages = ((sample - mean) / deviation).mean(1)
    of_goals, of_limits = averages.tensor_split([len(goals)], -1)
    leading = of_limits[of_goals.sum(-1).topk(51).indices].median(0).values
    typical = of_limits.median(0).values
    return RandomLandscape(d_x, contexts, function, len(goals), typical.maximum((typical + leading) / 2).tolist())


def _tensor(numbers: object) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64)


def _offsets(random: RandomState, d_x: int, d_c: int, low: float = 0.2, high: float = 0.8) -> Function:
    """Return how far x is from a centre that drifts with the context."""
    centre, drift = _tensor(random.uniform(low, high, d_x)), _tensor(random.normal(0, 0.2 / d_c**0.5, (d_c, d_x)))
    return lambda x, c: x - centre - (c - 0.5) @ drift


def _axes(random: RandomState, d_x: int) -> Tensor:
    """Return turned axes, of unequal weight."""
    return _tensor(np.linalg.qr(random.normal(size=(d_x, d_x)))[0] * random.lognormal(0, 0.4, d_x))


def _draw(random: RandomState, d_x: int, d_c: int, length: float = 0.25) -> Function:
    """A draw from a GP with a Matérn 5/2 kernel, by random Fourier features."""
    lengths = np.r_[length * d_x**0.5 * random.lognormal(0, 0.4, d_x), np.full(d_c, 0.8 * d_c**0.5)]
    frequencies = random.normal(size=(d_x + d_c, _FEATURES)) / np.sqrt(random.chisquare(5, _FEATURES) / 5)
    scaled, phases = _tensor(frequencies / lengths[:, None]), _tensor(random.uniform(0, 2 * np.pi, _FEATURES))
    amplitudes = _tensor(random.normal(size=_FEATURES) * (2 / _FEATURES) ** 0.5)
    return lambda x, c: (torch.cat([x, c], -1) @ scaled + phases).cos() @ amplitudes


def _gentle(random: RandomState, d_x: int, d_c: int) -> Function:
    return _draw(random, d_x, d_c, length=0.5)


def _bowl(random: RandomState, d_x: int, d_c: int) -> Function:
    offsets, axes, slope = _offsets(random, d_x, d_c), _axes(random, d_x), _tensor(random.normal(0, 0.1, d_c))
    return lambda x, c: c @ slope - (offsets(x, c) @ axes).square().sum(-1) / d_x**0.5


def _peaks(random: RandomState, d_x: int, d_c: int) -> Function:
    """Four peaks, of which the narrower tend to be the higher. Each loses some of its height in some contexts."""
    centres = _tensor(random.uniform(0.08, 0.92, (4, d_x)))
    widths = _tensor(np.geomspace(0.16, 0.07, 4) * d_x**0.6)
    heights, slopes = _tensor(np.linspace(0.8, 1.1, 4) + random.normal(0, 0.1, 4)), random.normal(0, 0.25, (d_c, 4))

    def function(x: Tensor, c: Tensor) -> Tensor:
        shapes = (-(x[..., None, :] - centres).square().sum(-1) / (2 * widths**2)).exp()
        return (shapes * heights * (1 + (c - 0.5) @ _tensor(slopes))).norm(4, dim=-1)

    return function


def _kink(random: RandomState, d_x: int, d_c: int) -> Function:
    """Too much and too little each have their own price, as for a newsvendor."""
    offsets, prices = _offsets(random, d_x, d_c), _tensor(random.lognormal(0, 0.6, (2, d_x)))
    return lambda x, c: -(offsets(x, c).clamp(min=0) @ prices[0]) + offsets(x, c).clamp(max=0) @ prices[1]


def _cliff(random: RandomState, d_x: int, d_c: int) -> Function:
    """The first decision pays more and more, up to a drop whose place depends on the context."""
    offsets, weights = _offsets(random, d_x, d_c, 0.35, 0.75), _tensor(random.lognormal(0, 0.4, d_x - 1))
    return lambda x, c: x[..., 0] - (offsets(x, c)[..., 0] > 0).to(x) - offsets(x, c)[..., 1:].square() @ weights


def _edge(random: RandomState, d_x: int, d_c: int) -> Function:
    """Most decisions are best at an end of their range, and some of those gain fastest there."""
    slopes = _tensor(random.choice([-1, 1], d_x) * random.lognormal(0, 0.5, d_x))
    bends, ripple = _tensor(random.uniform(-1.5, 1, d_x)) * slopes.abs(), _draw(random, d_x, d_c)
    return lambda x, c: x @ slopes + (x - 0.5).square() @ bends + 0.1 * d_x**0.5 * ripple(x, c)


def _rare_highs(random: RandomState, d_x: int, d_c: int) -> Function:
    draw = _draw(random, d_x, d_c, length=0.35)
    return lambda x, c: (1.5 * draw(x, c)).exp()


def _rare_lows(random: RandomState, d_x: int, d_c: int) -> Function:
    bowl, draw = _bowl(random, d_x, d_c), _gentle(random, d_x, d_c)
    return lambda x, c: -(0.4 * draw(x, c) - 4 * bowl(x, c)).exp()


def _cost(random: RandomState, d_x: int, d_c: int) -> Function:
    prices = _tensor(random.lognormal(0, 0.4, d_x))
    return lambda x, c: -(x @ prices) * (1 + 0.2 * c[..., 0])


def _stress(random: RandomState, d_x: int, d_c: int) -> Function:
    """It grows without bound as a part gets thin."""
    loads, thinnest = _tensor(random.lognormal(0, 0.4, d_x)), random.uniform(0.03, 0.1)
    return lambda x, c: -((x + thinnest).reciprocal() @ loads) * (1 + 0.4 * c[..., -1])


FAMILIES: dict[str, tuple[list[Callable[..., Function]], list[Callable[..., Function]]]] = {  # the goals; the limits
    "draw": ([_draw], []),
    "gentle": ([_gentle], []),
    "bowl": ([_bowl], []),
    "peaks": ([_peaks], []),
    "kink": ([_kink], []),
    "cliff": ([_cliff], []),
    "edge": ([_edge], []),
    "rare_highs": ([_rare_highs], []),
    "rare_lows": ([_rare_lows], []),
    "limit": ([_gentle], [_gentle]),
    "two_limits": ([_bowl], [_gentle, _edge]),
    "steep_limit": ([_cost], [_stress]),
    "two_goals": ([_gentle, _bowl], []),
    "three_goals": ([_bowl, _bowl, _edge], []),
    "goals_and_limit": ([_bowl, _edge], [_gentle]),
}
