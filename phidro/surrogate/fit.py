"""The most probable hyperparameters of the default model, for many studies at once.

The fit is damped Newton with the average-information matrix of mixed models. With alpha = K^-1 g and
u_i = (dK / dz_i) alpha, the negative log posterior has

    gradient_i = (tr(K^-1 dK / dz_i) - u_i . alpha) / 2 + z_i,    curvature_ij = u_i' K^-1 u_j / 2 + [i = j].

A strength of the warp has u_i = -sqrt(2) dg / dz_i in the curvature.
Where the data push a variance, a strength or a squared scale below its prior, the loss grows in proportion to it. That
matrix misses this. The curvature then follows from the slope, which at the optimum is the prior's pull, so it is added.

The same matrix gives Laplace's approximation.
Steps come in rounds of a fixed length, within which nothing is read from the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from phidro.batches import choose, repeat, take
from phidro.gp.batched import BatchedRegression
from phidro.gp.warp import BENDS, Warp, standardised
from phidro.kernels import RBF, expanded_distances, keys, same
from phidro.memory import block_entries
from phidro.surrogate.base import Observations
from phidro.surrogate.prior import CONSTANT, SMOOTHNESSES, DefaultKernel, GPPrior, stationary

LIMIT = 7.0  # of each entry of z
_STEPS, _FURTHER_STEPS = 6, 3  # from the prior's start, and from the fit of another smoothness
_LONGER = {RBF: -0.6, 1.5: 0.3, 0.5: 0.7}  # how far z of a length lies from that at smoothness 5/2, as a rule
# Nats. A fit that is still far from its optimum, as those of exact results are, goes on until it is near.
_MORE_ROUNDS, _FAR, _NEAR = 8, 4.0, 0.25
_MOST_ROWS = 512  # to fit on; every GP is conditioned on all


class Fit(NamedTuple):
    """Values of z, each with its negative log posterior. Leading axes are studies, and then perhaps smoothnesses."""

    z: Tensor
    smoothness: Tensor
    loss: Tensor  # infinite where the covariance has no Cholesky factor
    gradient: Tensor
    curvature: Tensor


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The rows that G GPs are fitted to."""

    prior: GPPrior
    points: Tensor  # (G, N, d)
    basis: Tensor  # (G, N, k), of the warp
    slopes: Tensor  # (G, N, k)
    gram: Tensor  # (G, k, k)
    noise: Tensor | None  # (G, 1, 1), its variance, if that is known

    @classmethod
    def of(cls, observations: Observations, warp: Warp | None) -> Self:
        """Return that of all the rows or, of too many, of a random choice that keeps replicates together."""
        there = observations.on_device
        points, targets = there.points, there.targets
        if points.shape[1] > _MOST_ROWS:
            chance = (1e3 * keys(observations.points)).frac().abs().float()
            rows = chance.argsort(stable=True)[:, :_MOST_ROWS].to(points.device)
            points, targets = take(points, rows), take(targets, rows)
        if warp is not None:
            return cls(observations.prior, points, *warp.basis(targets), warp.gram, there.noise)
        first = torch.eye(1 + BENDS, dtype=points.dtype, device=points.device)[0]  # only the straight part counts
        basis, gram = targets[..., None] * first, first.diag().expand(len(points), -1, -1)
        return cls(observations.prior, points, basis, first.expand_as(basis), gram, there.noise)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return it with a change along the leading axis."""
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in ("points", "basis", "slopes", "gram")}
        return replace(self, noise=None if self.noise is None else change(self.noise), **changed)

    def loss(self, z: Tensor, smoothness: Tensor) -> Tensor:
        """Return -ln p(z, targets) up to a constant, ``(G,)``."""
        return torch.cat([_Evaluation(*block).loss for block in self._blocks(z, smoothness)])

    def descend(self, z: Tensor, smoothness: Tensor, steps: int) -> Fit:
        """Take Newton steps from z, each of which is kept where the loss falls, and quartered elsewhere."""
        fits = []
        for likelihood, start, its_smoothness in self._blocks(z, smoothness):
            best, damping = _Evaluation(likelihood, start, its_smoothness).fit(), torch.ones_like(start[:, :1])
            for left in reversed(range(steps)):
                step = _solve(best.curvature, best.gradient)
                step /= step.norm(torch.inf, -1, keepdim=True).clamp_(min=1)  # no entry of z moves by more than 1
                moved = torch.addcmul(best.z, damping, step, value=-1).clamp_(-LIMIT, LIMIT)
                there = _Evaluation(likelihood, moved, its_smoothness)
                # The last step is short, so the curvature before it serves, and no gradient is needed after it.
                trial = there.fit() if left else best._replace(z=moved, loss=there.loss)
                better = trial.loss < best.loss
                best = Fit(
                    *(old if new is old else choose(better, new, old) for new, old in zip(trial, best, strict=True))
                )
                damping = choose(better, damping.sqrt(), damping / 4)
            fits.append(best)
        return fits[0] if len(fits) == 1 else Fit(*map(torch.cat, zip(*fits, strict=True)))

    @cached_property
    def cells(self) -> Tensor:
        """Whether both rows are one cell, ``(G, 1, N, N)``."""
        return same(self.points, self.points)[:, None].to(self.points)

    def _blocks(self, z: Tensor, smoothness: Tensor) -> list[tuple[Self, Tensor, Tensor]]:
        rows, width = self.points.shape[1:]
        size = max(block_entries(z.device) // (2 * rows * max(rows, width)), 1)
        spans = [slice(start, start + size) for start in range(0, len(z), size)]
        return [(self.map(itemgetter(at)), z[at], smoothness[at]) for at in spans]


class _Evaluation:
    """The loss at one z. Its derivatives reuse the parts of the covariance, whose second axis is x and c."""

    def __init__(self, likelihood: Likelihood, z: Tensor, smoothness: Tensor) -> None:
        self.likelihood, self.z, prior = likelihood, z, likelihood.prior
        self.found = found = prior.hyperparameters(z, smoothness, likelihood.noise)
        scaled = (likelihood.points * found.scales)[:, None]
        self.kinds = [None if mask is None else scaled * mask.on(z.device) for mask in (prior.numbers, prior.levels)]
        numbers, levels = (None if each is None else expanded_distances(each, each) for each in self.kinds)
        sides, self.slopes = stationary(numbers, levels, smoothness, with_slope=True)
        self.terms = torch.cat([sides[:, :1] * sides[:, 1:], sides], 1).mul_(found.variances)
        if prior.is_discrete:
            self.terms = torch.cat([self.terms, likelihood.cells * found.cell[:, None]], 1)
        covariance = self.terms.sum(1).add_(CONSTANT)
        covariance.diagonal(dim1=1, dim2=2).add_(found.noise[:, 0])
        self.factor, failed = torch.linalg.cholesky_ex(covariance)

        self.coefficients = standardised(found.warp, likelihood.gram)
        self.g, self.stretch = likelihood.basis @ self.coefficients, likelihood.slopes @ self.coefficients
        self.whitened = torch.linalg.solve_triangular(self.factor, self.g, upper=False)
        logs = (self.factor.diagonal(dim1=1, dim2=2)[..., None] / self.stretch).log_()
        loss = logs.addcmul_(self.whitened, self.whitened, value=0.5).sum((1, 2)).add_(z.square().sum(-1), alpha=0.5)
        self.loss = loss.masked_fill_(failed > 0, torch.inf).nan_to_num_(torch.inf, torch.inf)

    def fit(self) -> Fit:
        likelihood, z = self.likelihood, self.z
        identity = torch.eye(self.g.shape[1], dtype=z.dtype, device=z.device)
        inverse = torch.linalg.solve_triangular(self.factor, identity, upper=False)
        alpha, precision = inverse.mT @ self.whitened, inverse.mT @ inverse
        variances, lengths = self._of_variances(alpha, precision), self._of_lengths(alpha, precision)
        warp, warp_gradient = self._of_warp(alpha)
        moves = torch.cat([variances[0], warp, lengths[0]], -1)
        # The warp's gradient is written as a trace would be, so that one formula serves all.
        traces = torch.cat([variances[1], (alpha.mT @ warp).add_(warp_gradient, alpha=2), lengths[1]], -1)
        loadings = likelihood.prior.loadings.on(z.device).T
        gradient = torch.addmm(z, torch.baddbmm(traces, alpha.mT, moves, alpha=-1)[:, 0], loadings, alpha=0.5)
        whitened = inverse @ (moves @ loadings)
        own = 1 - (z * likelihood.prior.rates.on(z.device)).clamp_(max=0)
        curvature = (whitened.mT @ whitened).mul_(0.5)
        curvature.diagonal(dim1=1, dim2=2).add_(own)
        return Fit(z, self.found.smoothness, self.loss, gradient, curvature)

    def _of_variances(self, alpha: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Return u, ``(G, N, 5)``, and the traces, ``(G, 1, 5)``, for the logarithms of a, b, c, residual and odds."""
        found, rows = self.found, alpha.shape[1]
        moves = (alpha.mT[:, None] @ self.terms)[:, :, 0].mT
        traces = precision.flatten(1)[:, None] @ self.terms.flatten(2).mT
        parts = torch.cat([moves, traces], 1)
        of_noise = torch.cat([alpha, precision.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]], 1)
        of_noise = of_noise * (found.learned_noise if self.likelihood.noise is None else 0)
        if self.likelihood.prior.is_discrete:
            own, of_cell = found.cell / (found.cell + found.learned_noise), parts[..., 3:]
            parts = torch.cat([parts[..., :3], of_cell + of_noise, of_cell - own * (of_cell + of_noise)], -1)
        else:
            parts = torch.cat([parts, of_noise, torch.zeros_like(of_noise)], -1)
        return parts[:, :rows], parts[:, rows:]

    def _of_lengths(self, alpha: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Return the same for the logarithms of the scales.

        With s a scaled column, dK = -M (s_i - s_j)² for a matrix M that all columns of its side and kind share. Once
        the square is expanded, matrix products serve all the columns at once.
        """
        sides, alpha, parts = self.terms[:, 1:3] + self.terms[:, :1], alpha[:, None], []
        for scaled, slopes in zip(self.kinds, [self.slopes, None], strict=True):
            if scaled is None:
                continue
            shared, width = sides if slopes is None else sides * slopes, scaled.shape[-1]
            squares = scaled.square()
            powers = torch.cat([torch.ones_like(scaled[..., :1]), scaled, squares], -1)
            plain, first, second = (shared @ (powers * alpha)).split([1, width, width], -1)
            moves = torch.addcmul(second, squares, plain).addcmul_(scaled, first, value=-2).neg_()
            plain, first = ((shared * precision[:, None]) @ powers[..., : 1 + width]).split([1, width], -1)
            traces = (squares * plain).addcmul_(scaled, first, value=-1)
            parts.append((moves.sum(1), traces.sum((1, 2))[:, None].mul_(-2)))
        return parts[0] if len(parts) == 1 else (parts[0][0] + parts[1][0], parts[0][1] + parts[1][1])

    def _of_warp(self, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return u, ``(G, N, k)``, and the gradient, ``(G, 1, k)``, for the logarithms of its coefficients."""
        likelihood, coefficients = self.likelihood, self.coefficients.mT
        shares = (coefficients @ likelihood.gram) * coefficients  # of each in the variance of g
        moved = torch.addcmul(likelihood.basis * coefficients, self.g, shares, value=-1)
        stretched = (likelihood.slopes * coefficients / self.stretch - shares).sum(1, keepdim=True)
        return moved * -(2**0.5), alpha.mT @ moved - stretched


def fit_smoothnesses(likelihood: Likelihood, tried: tuple[float, ...]) -> Fit:
    """Return a fit for each study and each of some smoothnesses. The later ones start from the fit of the first."""
    count, device = len(likelihood.points), likelihood.points.device
    first, *later = (torch.full((count,), SMOOTHNESSES.index(each), device=device) for each in tried)
    start = likelihood.prior.start.on(device)
    fit = likelihood.descend(start.expand(count, -1), first, _STEPS + (0 if later else _FURTHER_STEPS))
    fits = Fit(*(each[:, None] for each in fit))
    if later:
        repeated, lengths = likelihood.map(lambda t: repeat(t, len(later))), (start != 0).to(start)
        starts = torch.stack([fit.z.add(lengths, alpha=_LONGER[each]) for each in tried[1:]], 1)
        others = repeated.descend(starts.flatten(0, 1), torch.stack(later, 1).flatten(), _FURTHER_STEPS)
        fits = Fit(*(torch.cat([a, b.unflatten(0, (count, -1))], 1) for a, b in zip(fits, others, strict=True)))
    return settled(likelihood, fits)


def settled(likelihood: Likelihood, fits: Fit) -> Fit:
    """Return some fits of each study, with more steps for those that are far from an optimum that could be best."""
    unsettled = torch.zeros_like(fits.loss, dtype=torch.bool)
    for _ in range(_MORE_ROUNDS):
        # What Newton's method still promised before the last step. It understates a long way to go.
        promised = (fits.gradient * _solve(fits.curvature, fits.gradient)).sum(-1) / 2
        could_win = fits.loss - 3 * promised < fits.loss.amin(-1, keepdim=True)
        unsettled = could_win & ((promised > _FAR) | (unsettled & (promised > _NEAR)))
        studies, kinds = at = unsettled.nonzero(as_tuple=True)
        if not len(studies):
            break
        further = likelihood.map(itemgetter(studies)).descend(fits.z[at], fits.smoothness[at], 1 + _FURTHER_STEPS)
        fits = Fit(*(old.index_put((studies, kinds), new) for old, new in zip(fits, further, strict=True)))
    return fits


def kernel_at(
    observations: Observations, z: Tensor, smoothness: Tensor, kinship: Tensor | None = None
) -> DefaultKernel:
    """Return E kernels for each study. z is ``(S, E, len(z))`` and the other tensors are ``(S, E)``.

    ``kinship`` scales the covariance between the levels that no row has and the others.
    """
    there, prior, size = observations.on_device, observations.prior, z.shape[1]
    noise = None if there.noise is None else repeat(there.noise, size)
    found = prior.hyperparameters(z.flatten(0, 1), smoothness.flatten(), noise)
    if kinship is None or prior.novelty is None:
        return DefaultKernel(prior, found)
    untested = repeat(~there.points.any(1), size)[..., None] * prior.novelty.on(z.device)
    return DefaultKernel(prior, found, untested * (-2 * kinship.log()).sqrt().view(-1, 1, 1))


def regression_of(observations: Observations, kernel: DefaultKernel, warp: Warp | None) -> BatchedRegression:
    """Return the GPs of some kernels, given all the rows of their studies."""
    there, found = observations.on_device, kernel.hyperparameters
    size = len(found.noise) // len(there.points)
    points, targets, unwarp = repeat(there.points, size), repeat(there.targets, size)[..., None], None
    if warp is not None:
        basis, warp = repeat(warp.basis(there.targets)[0], size), Warp(*(repeat(each, size) for each in warp))
        targets, unwarp = basis @ standardised(found.warp, warp.gram), warp.inverse(found.warp, found.noise[:, 0])
    return BatchedRegression.of(kernel, points, targets, found.noise, unwarp)


def _solve(curvature: Tensor, gradient: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(curvature).L
    half = torch.linalg.solve_triangular(factor, gradient[..., None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
