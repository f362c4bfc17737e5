"""The prior of the default model, for G GPs at once.

    k = a k_x k_c + b k_x + c k_c + constant + d [same cell]

k_x and k_c are each a Matérn or RBF factor in the numbers times a factor in the levels. The last term exists only if
every input is discrete: a cell then has a deviation of its own, which only replicates can tell from noise. With a real
input, noise is never part of f, or the adversary would exploit it. The GP is that of the warped outcome.

The logarithms of the hyperparameters are linear in a vector z, whose prior is standard normal.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.gp.warp import BENDS
from phidro.kernels import RBF, Factor, Term, expanded_distances, same
from phidro.space import Categorical, Real, Space

CONSTANT = 0.5  # the variance of the constant term
SMOOTHNESSES = (2.5, RBF, 1.5, 0.5)  # a smoothness is a position among these
# The mean and the standard deviation of the logarithms of a, b, c and the residual, in variances of the warped outcome;
# of the odds that the residual is the cell's own and not noise; and of the warp's strengths, at which a narrow bend
# rises as far as a wide one. Real inputs can be known far more precisely than cells.
_REAL_PRIORS = [*[(-1.0, 1.5)] * 3, (-5.5, 2.5), (1.5, 2.0), *[(-3.0, 2.0)] * 2, *[(-1.3, 2.0)] * 2]
_DISCRETE_PRIORS = [*[(-1.0, 1.0)] * 3, (-2.5, 1.0), *_REAL_PRIORS[4:]]
# Whether a run fails is a toss of a coin, so more of it is noise, and a lone failure is seldom the fault of its cell.
_CHANCE_PRIORS = [*[(-2.0, 1.5)] * 3, (-1.0, 2.0), (-1.5, 2.0), *_REAL_PRIORS[5:]]
_GENERAL = 6 + BENDS  # hyperparameters before the scales, among them the warp's first coefficient, which is 1
_OWN_SHARE = 0.3  # of the squared distance between two levels with descriptors, before any data
_DESCRIBED_NOVELTY = 0.03  # of the distance of untested levels as a group; descriptors say most of how they differ
_TIP = 1e-9  # is added to r², so that no rounding of it shows at the sharp tip of a rough kernel
# k = (p0 + p1 r + p2 r²) exp(e1 r + e2 r²), and -2 dk / dr² = (s0 + s1 r + s2 / r) times the same exponential.
_MATERN = Constant(
    np.array(
        [  # p0, p1, p2, e1, e2, s0, s1, s2
            [1, 5**0.5, 5 / 3, -(5**0.5), 0, 5 / 3, 5**1.5 / 3, 0],
            [1, 0, 0, 0, -0.5, 1, 0, 0],
            [1, 3**0.5, 0, -(3**0.5), 0, 3, 0, 0],
            [math.exp(_TIP**0.5), 0, 0, -1, 0, 0, 0, math.exp(_TIP**0.5)],
        ]
    )
)


class Input(NamedTuple):
    """One parameter or context, and its columns. One with descriptors is two inputs: its levels, and those."""

    kind: Literal["real", "integer", "levels", "descriptors"]
    columns: range
    is_context: bool
    described: bool = False
    spread: float = 1.0  # of descriptors: how far apart two levels are in them, over how far in their own columns

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("real", "integer")


class Hyperparameters(NamedTuple):
    """Those of G GPs. Each variance is ``(G, 1, 1)``."""

    variances: Tensor  # (G, 3, 1, 1): a, b and c
    cell: Tensor  # d
    noise: Tensor
    learned_noise: Tensor  # what z says of it, even if it is known
    warp: Tensor  # (G, 1 + BENDS, 1), its coefficients
    scales: Tensor  # (G, 1, d), 1 over the length in each column
    smoothness: Tensor  # (G,)


class GPPrior:
    """z has its general entries, then one for the length of each input, and then one for each column of levels.

    A ``blind`` prior takes the effect of the contexts for noise. One ``of_chance`` is for whether runs fail.
    """

    def __init__(self, inputs: tuple[Input, ...], blind: bool = False, of_chance: bool = False) -> None:
        self.inputs, self.blind, self.of_chance = inputs, blind, of_chance
        self.is_discrete = not blind and all(each.kind != "real" for each in inputs)
        self.has_numbers = any(each.is_numeric for each in inputs)
        owners = [each for each in inputs for _ in each.columns]
        self.d_x, self.n_shared = sum(not each.is_context for each in owners), len(_REAL_PRIORS) + len(inputs)
        self.real_columns = [column for column, each in enumerate(owners) if each.kind == "real"]
        centre, loadings = self._logarithms(owners)
        self.centre, self.loadings = Constant(centre), Constant(loadings)
        # How fast the logarithm of a variance, a strength or a squared scale rises with each entry of z.
        rates = loadings * np.r_[np.ones(_GENERAL), np.full(len(owners), 2)]
        self.rates = Constant(rates.max(-1) + rates.min(-1))
        # From long lengths, a fit can settle on an input that does nothing and wiggles in another.
        short = [0.0] * len(_REAL_PRIORS) + [-1.5 * each.is_numeric for each in inputs]
        self.start = Constant(np.pad(short, (0, sum(not each.is_numeric for each in owners))))
        sides = np.array([[each.is_context == side for each in owners] for side in (False, True)], dtype=float)
        numeric = np.array([each.is_numeric for each in owners])
        # Which columns of x, and which of c, are numbers or levels: (2, 1, d) for each kind that there is.
        self.numbers, self.levels = (Constant(sides[:, None] * at) if at.any() else None for at in (numeric, ~numeric))
        self._kinds = [{each.is_numeric for each in inputs if each.is_context == side} for side in (False, True)]
        groups = [each for each in inputs if each.kind == "levels"]
        novelty = [
            [(c in g.columns) * _DESCRIBED_NOVELTY ** (g.described / 2) for g in groups] for c in range(len(owners))
        ]
        self.novelty = Constant(np.array(novelty)) if groups else None

    def hyperparameters(self, z: Tensor, smoothness: Tensor, noise: Tensor | None = None) -> Hyperparameters:
        """Return those of z, ``(G, len(z))``. The variance of the ``noise`` may be known."""
        values = torch.addmm(self.centre.on(z.device), z, self.loadings.on(z.device)).exp()[..., None]
        variances, residual, odds, warp, scales = values.split([3, 1, 1, 1 + BENDS, values.shape[1] - _GENERAL], 1)
        learned = residual / (1 + odds) if self.is_discrete else residual
        floor = variances.sum(1, keepdim=True).mul_(1e-10).add_(1e-7)  # keeps the covariance definite in float64
        total = floor + (learned if noise is None else noise)
        return Hyperparameters(variances[..., None], residual - learned, total, learned, warp, scales.mT, smoothness)

    def correlation(self, left: Tensor, right: Tensor, found: Hyperparameters, side: int) -> Tensor:
        """Return k_x between decisions, or for ``side`` 1 k_c between contexts."""
        span, squares = slice(self.d_x, None) if side else slice(self.d_x), list[Tensor | None]()
        for numeric, mask in (True, self.numbers), (False, self.levels):
            if mask is None or numeric not in self._kinds[side]:
                squares.append(None)
                continue
            scales = found.scales[..., span]
            scales = scales * mask.on(left.device)[side, :, span] if len(self._kinds[side]) > 1 else scales
            squares.append(expanded_distances((left if numeric else left.detach()) * scales, right * scales))
        numbers, levels = squares
        if numbers is None or not numbers.requires_grad:
            return stationary(numbers, levels, found.smoothness)[0]
        with torch.no_grad():  # the written slope takes far fewer operations than autograd's
            value, slope = stationary(numbers, levels, found.smoothness, with_slope=True)
        assert slope is not None
        return torch.addcmul(value, value * slope, numbers - numbers.detach(), value=-0.5)

    def _logarithms(self, owners: list[Input]) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre and the loadings that give a, b, c, the residual, the odds, the warp and the scales."""
        general = np.array(_CHANCE_PRIORS if self.of_chance else _DISCRETE_PRIORS if self.is_discrete else _REAL_PRIORS)
        n, own = sum(each.kind != "descriptors" for each in self.inputs), self.n_shared
        centre = np.zeros(_GENERAL + len(owners))
        loadings = np.zeros((self.n_shared + sum(not each.is_numeric for each in owners), len(centre)))
        places = [*range(5), *range(6, _GENERAL)]
        centre[places], loadings[range(len(general)), places] = general.T
        for place, each in enumerate(owners, _GENERAL):
            shared = len(general) + self.inputs.index(each)
            if each.is_numeric:
                centre[place], loadings[shared, place] = -math.log(0.45 * math.sqrt(n)), -0.75
                continue
            # The levels of an input share its prior. The data may give their descriptors nearly all the say, or none.
            share = (_OWN_SHARE if each.kind == "levels" else 1 - _OWN_SHARE) if each.described else 1
            centre[place] = -math.log(each.spread * math.sqrt(n / 2 / share))
            loadings[shared, place] = 0.75 if each.described else 0.5
            loadings[own, place] = 0.5 if each.kind == "descriptors" else 0.25  # many a descriptor is idle
            own += 1
        centre[_GENERAL + self.d_x :] -= 100 * self.blind
        return centre, loadings


shared_prior = lru_cache(maxsize=64)(GPPrior)  # so that like studies upload its constants once


def prior_of(decisions: Space, contexts: Space, noisy: Container[str] = ()) -> GPPrior:
    """Return the prior over some parameters and contexts. A setting that can be off is always real."""
    inputs = []
    for space, first in [(decisions, 0), (contexts, decisions.width)]:
        for name, kind in space.parameters.items():
            columns = range(first, first + space.width)[space.spans[name]]
            if not isinstance(kind, Categorical):
                real = name in noisy or (isinstance(kind, Real) and kind.size > 1)
                inputs.append(Input("real" if real else "integer", columns, first > 0))
            elif kind.width == kind.size:
                inputs.append(Input("levels", columns, first > 0))
            else:
                spread = math.sqrt(kind.features.var(0, ddof=1).sum())
                inputs.append(Input("levels", columns[: kind.size], first > 0, described=True))
                inputs.append(Input("descriptors", columns[kind.size :], first > 0, True, spread))
    if not contexts.parameters:
        inputs.append(Input("integer", range(decisions.width, decisions.width + 1), True))
    return shared_prior(tuple(inputs))


def stationary(
    numbers: Tensor | None, levels: Tensor | None, smoothness: Tensor, with_slope: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return k from r² in the numbers and in the levels, ``(G, ...)``, and perhaps -2 d ln k / dr² in the numbers."""
    if numbers is None:
        assert levels is not None
        return _decay(levels * -0.5), None
    shape = _MATERN.on(numbers.device).index_select(0, smoothness).view(-1, 8, *[1] * (numbers.ndim - 1))
    p0, p1, p2, e1, e2, s0, s1, s2 = shape.unbind(1)
    squared = numbers.add(_TIP).clamp_(_TIP / 2, 1e8)
    inverse = squared.rsqrt()
    r = squared * inverse  # twice as fast as a root
    exponent = (e1 * r).addcmul_(e2, squared)
    polynomial = torch.addcmul(p0, p1, r).addcmul_(p2, squared)
    value = _decay(exponent if levels is None else exponent.add_(levels, alpha=-0.5)).mul_(polynomial)
    return value, torch.addcmul(s0, s1, r).addcmul_(s2, inverse).div_(polynomial) if with_slope else None


def _decay(exponent: Tensor) -> Tensor:
    return exponent.clamp_(-150, 0).exp_()  # products then stay clear of denormal numbers, which are very slow


@dataclass(frozen=True, eq=False)
class DefaultKernel:
    """The kernel at given hyperparameters, as a ``SeparableKernel``.

    The levels that no row has may have been left out for one reason, as when all the chlorides are. So they may differ
    from the others together. ``novelty``, ``(G, d, inputs)``, takes a point to how far apart that puts it.
    """

    prior: GPPrior
    hyperparameters: Hyperparameters
    novelty: Tensor | None = None

    @property
    def d_x(self) -> int:
        return self.prior.d_x

    @property
    def variance(self) -> Tensor:
        return self.hyperparameters.variances.sum(1) + self.hyperparameters.cell + CONSTANT

    def in_x(self, left: Tensor, right: Tensor) -> list[Tensor]:
        smooth = self.prior.correlation(left, right, self.hyperparameters, side=0)
        if self.novelty is not None:
            smooth = smooth * _kinship(left, right, self.novelty[:, : self.d_x])
        terms = [smooth, smooth.new_ones(len(smooth), 1, 1)]
        return [*terms, same(left, right).to(smooth)] if self.prior.is_discrete else terms

    def in_c(self, left: Tensor, right: Tensor) -> list[Tensor]:
        found, (a, b, c) = self.hyperparameters, self.hyperparameters.variances.unbind(1)
        smooth = self.prior.correlation(left, right, found, side=1)
        both, alone = torch.addcmul(b, a, smooth), c * smooth
        if self.novelty is not None:
            kinship = _kinship(left, right, self.novelty[:, self.d_x :])
            both, alone = both * kinship, alone * kinship
        terms = [both, alone + CONSTANT]
        return [*terms, found.cell * same(left, right)] if self.prior.is_discrete else terms

    def terms(self) -> list[Term]:
        """Return the kernel of the first GP in the form that a BoTorch model takes."""
        found, inputs = self.hyperparameters, self.prior.inputs
        lengths, (a, b, c) = 1 / found.scales[0, 0], found.variances[0].flatten()
        sides: list[list[Factor]] = [[], []]
        for side, factors in enumerate(sides):
            for numeric, smoothness in (True, SMOOTHNESSES[int(found.smoothness[0])]), (False, RBF):
                if at := [i for e in inputs if (e.is_context, e.is_numeric) == (side, numeric) for i in e.columns]:
                    factors.append(Factor(smoothness, at, lengths[at]))
        in_x, in_c = sides
        terms = [Term(a, in_x + in_c), Term(b, in_x), Term(c, in_c), Term(a.new_tensor(CONSTANT), [])]
        if not self.prior.is_discrete:
            return terms
        steps = [1e-6 if each.is_numeric else 0.1 for each in inputs for _ in each.columns]
        return [*terms, Term(found.cell[0, 0, 0], [Factor(RBF, list(range(len(steps))), a.new_tensor(steps))])]


def _kinship(left: Tensor, right: Tensor, novelty: Tensor) -> Tensor:
    return _decay(expanded_distances(left.detach() @ novelty, right.detach() @ novelty) * -0.5)
