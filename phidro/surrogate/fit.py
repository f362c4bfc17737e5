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
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from phidro.batches import choose, repeat
from phidro.gp.batched import BatchedRegression
from phidro.gp.warp import Warp
from phidro.kernels import RBF, SAME, expanded_distances, keys, same
from phidro.memory import block_entries
from phidro.surrogate.base import Observations, Uploaded
from phidro.surrogate.prior import CONSTANT, SMOOTHNESSES, DefaultKernel, GPPrior, Hyperparameters, stationary

T = TypeVar("T")

LIMIT = 7.0  # of each entry of z
_STEPS, _FURTHER_STEPS = 6, 3  # from the prior's start, and from the fit of another smoothness
_LONGER = {RBF: -0.6, 1.5: 0.3, 0.5: 0.7}  # how far z of a length lies from that at smoothness 5/2, as a rule
# Nats. A fit that is still far from its optimum, as those of exact results are, goes on until it is near.
_MORE_ROUNDS, _FAR, _NEAR = 8, 4.0, 0.25
_ALIKE, _ALIKE_TARGETS = 0.04, 0.2  # of each real range, and of the standard deviation of the targets
_PADDED = 64  # the rows of a fit are a multiple of this, so that studies keep one shape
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
    """The rows that G GPs are fitted to. A row whose ``counts`` is 0 only fills the shape."""

    prior: GPPrior
    points: Tensor  # (G, N, d)
    counts: Tensor  # (G, N, 1)
    basis: Tensor  # (G, N, 3), of the warp
    slopes: Tensor  # (G, N, 3)
    gram: Tensor  # (G, 3, 3)
    noise: Tensor | None  # (G, 1, 1), its variance, if that is known

    @classmethod
    def of(cls, prior: GPPrior, there: Uploaded, warp: Warp | None) -> Self:
        """Return that of all the rows."""
        counts = torch.ones_like(there.targets[..., None])
        if warp is not None:
            return cls(prior, there.points, counts, *warp.basis(there.targets), warp.gram, there.noise)
        first = torch.eye(3, dtype=counts.dtype, device=counts.device)[0]  # only the first coefficient, 1, counts
        gram = first.diag().expand(len(counts), -1, -1)
        return cls(prior, there.points, counts, there.targets[..., None] * first, counts * first, gram, there.noise)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return it with a change along the leading axis."""
        changed: dict[str, Any] = {
            name: change(getattr(self, name)) for name in ("points", "counts", "basis", "slopes", "gram")
        }
        return replace(self, noise=None if self.noise is None else change(self.noise), **changed)

    def on_rows(self, rows: Tensor, counts: Tensor) -> Self:
        """Return that of some rows, ``(G, k)``."""
        points, basis, slopes = (t.take_along_dim(rows[..., None], 1) for t in (self.points, self.basis, self.slopes))
        return replace(self, points=points, counts=counts[..., None], basis=basis * counts[..., None], slopes=slopes)

    def warped(self, found: Hyperparameters) -> tuple[Tensor, Tensor]:
        """Return g, ``(G, N, 1)``, and the coefficients that give it."""
        coefficients = found.warp * (found.warp.mT @ self.gram @ found.warp).rsqrt()
        return self.basis @ coefficients, coefficients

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
    def pairs(self) -> Tensor:
        """Whether both rows count, ``(G, N, N)``."""
        return self.counts * self.counts.mT

    @cached_property
    def counted(self) -> Tensor:
        """The identity matrix of the rows that count."""
        return self.counts[..., 0].diag_embed()

    @cached_property
    def fixed(self) -> Tensor:
        """The constant term of the covariance, and a variance of 1 for each row that does not count."""
        return (1 - self.counts[..., 0]).diag_embed().add_(self.pairs, alpha=CONSTANT)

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
        covariance = torch.addcmul(likelihood.fixed, self.terms.sum(1), likelihood.pairs)
        covariance.diagonal(dim1=1, dim2=2).addcmul_(found.noise[:, 0], likelihood.counts[..., 0])
        self.factor, failed = torch.linalg.cholesky_ex(covariance)

        self.g, self.coefficients = likelihood.warped(found)
        self.stretch = likelihood.slopes @ self.coefficients
        self.whitened = torch.linalg.solve_triangular(self.factor, self.g, upper=False)
        logs = (
            self.factor.diagonal(dim1=1, dim2=2)[..., None]
            .log()
            .addcmul(likelihood.counts, self.stretch.log(), value=-1)
        )
        loss = logs.addcmul_(self.whitened, self.whitened, value=0.5).sum((1, 2)).add_(z.square().sum(-1), alpha=0.5)
        self.loss = loss.masked_fill_(failed > 0, torch.inf).nan_to_num_(torch.inf, torch.inf)

    def fit(self) -> Fit:
        likelihood, z = self.likelihood, self.z
        inverse = torch.linalg.solve_triangular(self.factor, likelihood.counted, upper=False)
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
        """Return u, ``(G, N, 3)``, and the gradient, ``(G, 1, 3)``, for the logarithms of its coefficients."""
        likelihood, coefficients = self.likelihood, self.coefficients.mT
        shares = (coefficients @ likelihood.gram) * coefficients  # of each in the variance of g
        moved = torch.addcmul(likelihood.basis * coefficients, self.g, shares, value=-1)
        stretched = likelihood.counts.mT @ (likelihood.slopes * coefficients / self.stretch - shares)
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


class Likelihoods(NamedTuple):
    """Those of all the studies, in groups that fit equally many rows."""

    groups: list[tuple[Tensor | None, Likelihood]]  # the positions of the studies, unless they are all in one group

    def each(self, work: Callable[..., T], *arguments: Tensor) -> T:
        """Return a record of tensors by study, from a function of a likelihood and of its studies' arguments."""
        parts = [work(its, *(a if at is None else a[at] for a in arguments)) for at, its in self.groups]
        if len(parts) == 1:
            return parts[0]
        order = torch.cat([at for at, _ in self.groups]).argsort()  # type: ignore[misc]
        return type(parts[0])(*(torch.cat(field)[order] for field in zip(*parts, strict=True)))  # type: ignore[call-overload]


def likelihoods(observations: Observations, warped: bool) -> Likelihoods:
    """Return them on the rows that are to be fitted, padded to a size that depends on the study alone."""
    there, prior = observations.on_device, observations.prior
    whole = Likelihood.of(prior, there, Warp.of(there.targets) if warped else None)
    order, kept = _rows_to_fit(prior, observations.points, observations.targets)
    sizes, groups = (-(-kept // _PADDED) * _PADDED).clamp(max=order.shape[1]), []
    for size in sizes.unique().tolist():
        [studies] = (sizes == size).nonzero(as_tuple=True)
        rows = order[studies, :size].where(torch.arange(size, device="cpu") < kept[studies, None], -1)
        rows, at = rows.to(observations.device), None if len(studies) == len(sizes) else studies.to(observations.device)
        some = whole if at is None else whole.map(itemgetter(at))
        groups.append((at, some.on_rows(rows.clamp(min=0), (rows >= 0).to(there.targets))))
    return Likelihoods(groups)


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


def regression_of(
    observations: Observations, kernel: DefaultKernel, warp: Warp | None, unwarped: Tensor | None = None
) -> BatchedRegression:
    """Return the GPs of some kernels, given all the rows of their studies. Those flagged ``unwarped`` have no bend."""
    there, found = observations.on_device, kernel.hyperparameters
    size = len(found.noise) // len(there.points)
    points, targets, unwarp = repeat(there.points, size), repeat(there.targets, size)[..., None], None
    if warp is not None:
        basis, coefficients = repeat(warp.basis(there.targets)[0], size), found.warp.clone()
        if unwarped is not None:
            coefficients[:, 1:] *= ~unwarped.view(-1, 1, 1)
        warp = Warp(*(repeat(each, size) for each in warp))
        targets, unwarp = basis @ warp.standardised(coefficients), warp.inverse(coefficients, found.noise[:, 0])
    return BatchedRegression.of(kernel, points, targets, found.noise, unwarp)


def _rows_to_fit(prior: GPPrior, points: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return an order of each study's rows, ``(G, N)``, and how many of the first ones are to be fitted.

    Of the rows that are alike in their real inputs and in their outcomes too, one is enough. A search crowds its rows.
    Were all to count, the lengths would shrink to fit the least wrinkle among them, such as a kink, and the model would
    forget what it knew of the rest of the space. Of too many rows, a random choice is kept, with replicates together.
    """
    repeated = torch.zeros_like(targets, dtype=torch.bool)
    if not prior.is_discrete:
        cells = torch.cat([points, (targets[..., None] / _ALIKE_TARGETS).round()], -1)
        cells[..., prior.real_columns] = (cells[..., prior.real_columns] / _ALIKE).round()
        ordered, order = keys(cells).sort(stable=True)
        repeated.scatter_(1, order[:, 1:], ordered.diff() < SAME)
    chance = (1e3 * keys(points)).frac().abs().float() if points.shape[1] > _MOST_ROWS else 0
    return (2 * repeated + chance).argsort(stable=True), (~repeated).sum(-1).clamp(max=_MOST_ROWS)


def _solve(curvature: Tensor, gradient: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(curvature).L
    half = torch.linalg.solve_triangular(factor, gradient[..., None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
