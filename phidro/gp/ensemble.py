"""A family of GPs for real responses, and an ensemble that allows for what the data leave open about them.

    k = a k_x k_c + b k_x + c k_c + constant + d [same cell]

k_x and k_c are each a Matérn or RBF factor in the numbers times a factor in the levels. The last term exists only if
every input is discrete: a cell then has a deviation of its own, which only replicates can tell from noise. With a real
input, noise is never part of f, or the adversary would exploit it. The GP is that of the warped outcome.

The hyperparameters are functions of a vector z whose prior is standard normal. It holds seven general ones, then a
length for each input, and then a deviation from that length for each column.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
import scipy.special
import torch
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from torch import Tensor

from phidro.gp.fit import FitError, Surprise, minimize
from phidro.gp.fixed import as_model
from phidro.gp.regression import Regression
from phidro.gp.warp import Stretch, Warp
from phidro.kernels import RBF, Factor, Term, kernel_matrix
from phidro.memory import value_and_gradient

# The mean and the standard deviation of the logarithms of a, b, c and the noise with d, in variances of the warped
# outcome; of d over the noise; and of the warp's two strengths. Real inputs can be known far more precisely than cells.
_REAL_PRIORS = [*[(-1.0, 1.5)] * 3, (-3.5, 2.0), (1.5, 2.0), (-3.0, 2.0), (-3.0, 2.0)]
_DISCRETE_PRIORS = [*[(-1.0, 1.0)] * 3, (-2.5, 1.0), *_REAL_PRIORS[4:]]
_NUMERIC = ("real", "integer")
_OWN_SHARE = 0.3  # of the squared distance between two levels with descriptors, before any data
_DESCRIBED_NOVELTY = (
    0.03  # of the distance of untested levels as a group, since descriptors say most of how they differ
)
_GENERAL = len(_REAL_PRIORS)
# Multiples of a row's misfit, set by the coverage on cliffs and on tables. A cell's own term already explains most.
_MOVE, _MOVE_OF_CELLS = 3.0, 1.25
_DRAWS: dict = {"dtype": torch.float32, "device": "cpu"}  # so that a seed means the same whatever torch's defaults
_WORTH_TRYING = 1.0  # nats: how far a smoothness may trail the one before it, for a rougher one to be fitted
_LIMIT = 7.0  # of each entry of z
_ALIKE, _ALIKE_TARGETS = 0.04, 0.2  # of each real range, and of the standard deviation of the targets
_MOST_ROWS = 512  # to fit on; every member is conditioned on all


class Input(NamedTuple):
    """One parameter or context, and its columns. One with descriptors is two inputs: its levels, and those."""

    kind: Literal["real", "integer", "levels", "descriptors"]
    columns: list[int]
    is_context: bool
    described: bool = False
    spread: float = 1.0  # of descriptors: how far apart two levels are in them, over how far in their own columns


@dataclass(frozen=True, eq=False)
class Family:
    """The GPs of standardised ``targets``, ``(N,)``, at ``points``, ``(N, d)``, that have one smoothness."""

    inputs: list[Input]
    points: Tensor
    targets: Tensor
    smoothness: float = 2.5
    warped: bool = False
    noise: float | None = None  # its variance, if that is known

    def mode(self, start: Tensor | None = None) -> "Mode":
        """Return the most probable hyperparameters."""
        rows, size = self._rows_to_fit(), _GENERAL + len(self.inputs) + self.points.shape[-1]

        def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = value_and_gradient(lambda z: self.loss(z, rows), self.points.new_tensor(z))
            return value.item(), gradient.cpu().numpy()

        # From long lengths, the search can settle on an input that does nothing and wiggles in another.
        short = [0.0] * _GENERAL + [-1.5 * (each.kind in _NUMERIC) for each in self.inputs]
        first = np.pad(short, (0, self.points.shape[-1])) if start is None else start.cpu().numpy()
        limits = np.tile([-_LIMIT, _LIMIT], (size, 1))
        for more_noise in (0, 2):
            try:
                z, least = minimize(loss, first + more_noise * (np.arange(size) == 3), limits, ftol=1e-5, gtol=0.05)
                return Mode(self, rows, self.points.new_tensor(z), least)
            except (ModelFittingError, RuntimeError) as error:
                cause = error
        raise FitError(f"The model could not be fitted to {len(self.points):,} rows in 2 tries: {cause}") from cause

    def loss(self, z: Tensor, rows: Tensor) -> Tensor:
        """Return -ln p(z, the targets of some rows), up to a constant."""
        terms, noise, stretch = self.parts(z)
        g, slopes = stretch(self.targets[rows]) if stretch else (self.targets[rows], torch.ones_like(noise))
        covariance = kernel_matrix(terms, self.points[rows], self.points[rows])
        return Surprise.apply(covariance, noise[None], g) - slopes.log().sum() + z @ z / 2

    def regression(self, z: Tensor, kinship: float = 0.5) -> Regression:
        """Return the GP with these hyperparameters, given all the rows.

        The levels that no row has may have been left out for one reason, as when all the chlorides are. So they may
        differ from the others together: ``kinship`` scales the covariance between the two groups.
        """
        terms, noise, stretch = self.parts(z)
        for each in self.inputs if kinship < 1 else []:
            if each.kind == "levels" and (untested := [i for i in each.columns if not self.points[:, i].any()]):
                lengths = z.new_full(
                    (len(untested),), (-2 * math.log(kinship) * (_DESCRIBED_NOVELTY if each.described else 1)) ** -0.5
                )
                novel = Factor(RBF, untested, lengths, pooled=True)
                terms = [Term(term.variance, term.factors and [*term.factors, novel]) for term in terms]
        g = stretch(self.targets)[0] if stretch else self.targets
        return replace(Regression.of(terms, self.points, g, noise), warp=stretch and Warp(stretch, noise))

    def model(self, z: Tensor) -> Model:
        """Return the GP of a family with no warp as a BoTorch model."""
        terms, noise, _ = self.parts(z)
        return as_model(terms, self.points, self.targets, noise)

    @property
    def is_discrete(self) -> bool:
        return all(each.kind != "real" for each in self.inputs)

    def parts(self, z: Tensor) -> tuple[list[Term], Tensor, Stretch | None]:
        """Return the kernel, the variance of the noise and the warp."""
        general, by_input, by_column = z.split([_GENERAL, len(self.inputs), self.points.shape[-1]])
        centre, spread = z.new_tensor(_DISCRETE_PRIORS if self.is_discrete else _REAL_PRIORS).T
        values = torch.addcmul(centre, spread, general).exp()
        (a, b, c, residual, odds), n = values[:5], sum(each.kind != "descriptors" for each in self.inputs)
        owners = [i for i, each in enumerate(self.inputs) for _ in each.columns]
        numeric = 0.45 * math.sqrt(n) * (0.75 * by_input[owners]).exp()
        levels = math.sqrt(n / 2) * ((by_input[owners] + by_column / 2) / -2).exp()  # they share their input's prior
        if any(each.described for each in self.inputs):  # the data may give either part of a level nearly all the say
            shares = {"levels": _OWN_SHARE, "descriptors": 1 - _OWN_SHARE}
            described = [self.inputs[owner] for owner in owners]
            scales = z.new_tensor([e.spread / shares[e.kind] ** 0.5 if e.described else 1 for e in described])
            levels = levels * scales * (by_input[owners] * z.new_tensor([e.described for e in described]) / -4).exp()
        kinds = [(_NUMERIC, self.smoothness, numeric), (("levels", "descriptors"), RBF, levels)]
        in_x, in_c = (
            [Factor(nu, at, lengths[at]) for names, nu, lengths in kinds if (at := self._columns(names, side))]
            for side in ([False], [True])
        )
        terms = [Term(a, in_x + in_c), Term(b, in_x), Term(c, in_c), Term(z.new_tensor(0.5), [])]
        if self.is_discrete:
            cell = [
                Factor(RBF, columns, z.new_full((len(columns),), 0.1), categorical=kind == "integer")
                for kind in ("integer", "levels")
                if (columns := self._columns([kind], [False, True]))
            ]
            terms, residual = [*terms, Term(residual * odds / (1 + odds), cell)], residual / (1 + odds)
        residual = residual if self.noise is None else z.new_tensor(self.noise)
        noise = residual + 1e-7 + 1e-10 * (a + b + c)  # which keeps the covariance positive definite in float64
        return terms, noise, Stretch(self.targets, values[5:]) if self.warped else None

    def _rows_to_fit(self) -> Tensor:
        """Of the rows that are alike in their real inputs and in their outcomes too, one is enough.

        A search crowds its rows. Were all to count, the lengths would shrink to fit the least wrinkle among them, such
        as a kink, and the model would forget what it knew of the rest of the space.
        """
        if self.is_discrete:
            return _some_cells(self.points)
        cells, real = torch.cat([self.points, self.targets[:, None]], -1), self._columns(["real"], [False, True])
        cells[:, real], cells[:, -1] = (cells[:, real] / _ALIKE).round(), (cells[:, -1] / _ALIKE_TARGETS).round()
        rows = torch.from_numpy(np.sort(np.unique(cells.cpu().numpy(), axis=0, return_index=True)[1])).to(cells.device)
        return rows[_some_cells(self.points[rows])]

    def _columns(self, kinds: Sequence[str], sides: list[bool]) -> list[int]:
        return [i for each in self.inputs if each.kind in kinds and each.is_context in sides for i in each.columns]


@dataclass(frozen=True, eq=False)
class Mode:
    """The most probable z of a family, and its loss on the rows that were used."""

    family: Family
    rows: Tensor
    z: Tensor
    loss: float

    def draw(self, pairs: int) -> list[Tensor]:
        """Return pairs of z on either side of the mode, by Laplace's approximation. Columns keep their deviations."""
        size, step = _GENERAL + len(self.family.inputs), 1e-3
        normals = torch.randn(pairs, size, **_DRAWS).to(self.z)
        units = torch.eye(size, len(self.z)).to(self.z)
        here, *moved = (value_and_gradient(self._loss, z)[1][:size] for z in [self.z, *(self.z + step * units)])
        hessian = (torch.stack(moved) - here) / step
        curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
        # The data never make a hyperparameter less certain than its prior did.
        moves = normals @ (axes * curvatures.clamp(min=1).rsqrt()) @ axes.T @ units
        rises = normals.square().sum(-1) / 2
        return [self._near(sign * move, rise) for move, rise in zip(moves, rises, strict=True) for sign in (1, -1)]

    def _near(self, move: Tensor, rise: Tensor) -> Tensor:
        """The posterior can fall far more steeply on one side than a normal does. There the move is shortened."""
        for _ in range(6):
            if self._loss(z := (self.z + move).clamp(-_LIMIT, _LIMIT)) <= self.loss + rise + 1:
                return z
            move = 0.6 * move
        return self.z

    def _loss(self, z: Tensor) -> Tensor:
        return self.family.loss(z, self.rows)


def fit_modes(
    inputs: list[Input], points: Tensor, targets: Tensor, warped: bool, noise: float | None = None
) -> list[Mode]:
    """Return the modes of several smoothnesses, the most probable first. Rougher ones are tried while they gain."""
    family = Family(inputs, points, targets, warped=warped and bool(targets.diff().any()), noise=noise)
    if not any(each.kind in _NUMERIC for each in inputs):
        return [replace(family, smoothness=RBF).mode()]
    first = family.mode()
    modes = [replace(family, smoothness=RBF).mode(first.z), first]
    for smoothness in (1.5, 0.5):
        if modes[-1].loss < modes[-2].loss + _WORTH_TRYING:
            modes.append(replace(family, smoothness=smoothness).mode(modes[-1].z))
    return sorted(modes, key=lambda mode: mode.loss)


class Committee(NamedTuple):
    """What the data leave open about f."""

    likeliest: Regression
    members: list[Regression]  # equally likely; they differ in smoothness, hyperparameters, warp and untested levels
    shaken: list[Regression]  # the same with their ill-fitting rows moved, which widens intervals but blurs a peak


def fit_ensemble(modes: list[Mode], size: int) -> Committee:
    """Return an even number of members, drawn around the modes with torch's global generator."""
    best, points = modes[0], modes[0].family.points
    likeliest, discrete = best.family.regression(best.z), best.family.is_discrete
    misfits, unwarped = {best.family.warped: _misfit(likeliest)}, []
    if not discrete and size >= 8 and isinstance(likeliest.warp, Warp) and likeliest.warp.stretch.strengths.max() > 1:
        # A warp is judged mostly where the outcomes crowd, and can bend a plain trend there. A quarter go without it.
        plain = replace(best.family, warped=False).mode(best.z)
        misfits[False], unwarped = _misfit(plain.family.regression(plain.z)), [plain] * (size // 8)
    pairs = [*_by_evidence(modes, size // 2 - len(unwarped)), *unwarped]
    drawn = [(mode.family, z) for mode, its in groupby(pairs) for z in mode.draw(len([*its]))]
    kinships = ((torch.randperm(size, **_DRAWS) + 0.5) / size).tolist()
    signs = torch.randn(size // 2, 1, len(points), **_DRAWS).sign().to(points) * points.new_tensor([[1], [-1]])
    members, shaken = [], []
    for (family, z), kinship, its_signs in zip(drawn, kinships, signs.flatten(0, 1), strict=True):
        members.append(member := family.regression(z, kinship))
        moves = (_MOVE_OF_CELLS if discrete else _MOVE) * its_signs * misfits[family.warped] / member.amplitude
        shaken.append(replace(member, targets=member.targets + moves))
    return Committee(likeliest, members, shaken)


def _by_evidence(modes: list[Mode], n: int) -> list[Mode]:
    """Return n of the modes, the most probable first, each about as often as its probability says."""
    shares = scipy.special.softmax([-mode.loss for mode in modes]).cumsum()[:-1]
    return [modes[position] for position in shares.searchsorted((np.arange(n) + 0.5) / n)]


def _misfit(gp: Regression) -> Tensor:
    """Return how far each row is from its leave-one-out prediction, beyond what the GP expects.

    Each shaken member moves the rows by a multiple of this, up or down at random: a wild bootstrap. They then
    disagree where the noise is larger than elsewhere, or where no kernel fits, as at a cliff. On average no row moves.
    """
    variance = 1 / torch.cholesky_inverse(gp.factor).diagonal()
    excess = (variance * gp.alpha).square() - 2 * variance
    return gp.amplitude * excess.clamp(min=0).sqrt()


def _some_cells(points: Tensor) -> Tensor:
    """Return the positions of a fixed random choice of rows, in which replicates stay together."""
    cells = np.unique(points.cpu().numpy(), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(np.random.default_rng(0).permutation(len(points))[cells], kind="stable")
    return torch.from_numpy(np.sort(order[:_MOST_ROWS])).to(points.device)
