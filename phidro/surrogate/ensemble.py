"""An ensemble of default GPs that allows for what the data leave open about them.

Its members are equally likely. They differ in smoothness, hyperparameters, warp and untested levels. The E members of
each study lie side by side along the leading axis of one batch of GPs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phidro.batches import best, best_first, repeat, take, total
from phidro.gp.base import cholesky, constant
from phidro.gp.batched import BatchedGP, BatchedRegression, bound
from phidro.gp.warp import Warp
from phidro.memory import block_entries
from phidro.seeding import Streams, derive_seed
from phidro.surrogate.base import Cells, Observations
from phidro.surrogate.fit import LIMIT, Fit, Likelihood, kernel_at, regression_of

MOVE = 2.5  # the multiple of its misfit by which a shake moves a row
_SHAKES = 8  # of each member


@dataclass(frozen=True, eq=False)
class Members:
    """The most probable GP of each study, and its members."""

    observations: Observations
    guide: BatchedRegression
    regression: BatchedRegression
    signs: Tensor  # (S, E, R, N), in which direction each shake of each member moves each row

    @classmethod
    def around(cls, fit: Fit, observations: Observations, warp: Warp | None, size: int) -> Self:
        """Return an even number of members, in pairs on either side of the fits, by Laplace's approximation."""
        prior, (count, rows), device = observations.prior, observations.outcomes.shape, observations.device
        streams = Streams((derive_seed(seed, rows) for seed in observations.seeds), device)
        normals, signs = streams.normal(size // 2, prior.n_shared), streams.normal(size // 2, _SHAKES, rows).sign()
        kinships = (streams.uniform(size).argsort().to(normals) + 0.5) / size

        top = Fit(*(take(each, best(-fit.loss)) for each in fit))
        likeliest = kernel_at(observations, top.z, top.smoothness, kinships.new_full((count, 1), 0.5))
        drawn = _draw(Likelihood.of(observations, warp), _by_evidence(fit, size // 2), normals)
        members = regression_of(observations, kernel_at(observations, *drawn, kinships), warp)
        return cls(observations, regression_of(observations, likeliest, warp), members, _both_ways(signs))

    @constant
    def shakes(self) -> Tensor:
        """The changes of alpha once the rows have been moved by a multiple of their misfit: a wild bootstrap.

        A misfit is how far a row is from its leave-one-out prediction, beyond what the GP expects. The samples then
        differ more where the noise is larger than elsewhere, or where no kernel fits, as at a cliff. If every input is
        discrete, a cell's own deviation already explains such a row, and none is moved.
        """
        if self.observations.prior.is_discrete:
            return torch.zeros_like(self.signs[:, :, :1]).flatten(0, 1)
        miss, variance = self.guide.leave_one_out()
        misfit = (miss.square() - 2 * variance).clamp(min=0).sqrt()
        moves = MOVE * self.signs * misfit[:, None, None]
        return self.regression.unwhiten(self.regression.whiten(moves.flatten(0, 1)))

    def bind(self, cells: Cells, alike: Sequence[list[int]]) -> "BoundMembers":
        (_, size, _, rows), errors = self.signs.shape, cells.errors
        contexts, guide = repeat(cells.contexts, size), bound(self.guide, *cells, rows)
        if alike:
            return BoundMembers(self, guide, _LeastOfAlike(self.regression, contexts, alike, size))
        return BoundMembers(self, guide, bound(self.regression, contexts, errors, rows))


@dataclass(frozen=True, eq=False)
class BoundMembers:
    """The members in some cells; see ``Ensemble``."""

    members: Members
    guide: BatchedGP
    gps: BatchedGP

    def mean(self, x: Tensor) -> Tensor:
        return self.gps.mean(repeat(x, self._size)).unflatten(0, (len(x), -1)).mean(1)

    def sample(self, x: Tensor, normals: Tensor, shaken: bool = False) -> Tensor:
        """The members take equal shares of the normals, in turn."""
        shares = normals.unflatten(0, (self._size, -1)).repeat(len(x), 1, 1)
        samples = self.gps.sample(repeat(x, self._size), shares, self.members.shakes if shaken else None)
        by_member = samples.unflatten(2, (1 + shaken, -1)).unflatten(0, (len(x), -1))
        return by_member.movedim(1, 3).flatten(2, 4)

    @property
    def _size(self) -> int:
        return self.members.signs.shape[1]


def _by_evidence(fit: Fit, n: int) -> Fit:
    """Return n of each study's fits, the most probable first, each about as often as its probability says."""
    order = best_first(-fit.loss)
    shares = (-take(fit.loss, order)).softmax(-1).cumsum(-1)[:, :-1]
    levels = (torch.arange(n, dtype=shares.dtype, device=shares.device) + 0.5) / n
    return Fit(*(take(each, take(order, (shares[:, None] < levels[:, None]).sum(-1))) for each in fit))


def _draw(likelihood: Likelihood, centres: Fit, normals: Tensor) -> tuple[Tensor, Tensor]:
    """Return a pair of z around each fit, and their smoothnesses. Each column of levels keeps its own deviation."""
    shared = normals.shape[-1]
    moves = torch.nn.functional.pad(
        laplace_moves(centres.curvature[..., :shared, :shared], normals), (0, centres.z.shape[-1] - shared)
    )
    z, smoothness, least = (_twice(each) for each in (centres.z, centres.smoothness, centres.loss))
    repeated = likelihood.map(lambda each: repeat(each, z.shape[1]))
    rise = repeated.loss((z + moves).clamp(-LIMIT, LIMIT).flatten(0, 1), smoothness.flatten()).view_as(least) - least
    return (z + shortened(moves, rise, _twice(normals))).clamp(-LIMIT, LIMIT), smoothness


def laplace_moves(curvature: Tensor, normals: Tensor) -> Tensor:
    """Return a pair of opposite moves for each of some standard normal vectors, ``(S, n, k)``."""
    root = torch.linalg.cholesky_ex(curvature).L
    return _both_ways(torch.linalg.solve_triangular(root.mT, normals[..., None], upper=True)[..., 0])


def shortened(moves: Tensor, rise: Tensor, normals: Tensor) -> Tensor:
    """The posterior can fall far more steeply on one side than a normal does. There the move is shortened."""
    allowed = normals.square().sum(-1) / 2
    return moves * (allowed / rise.maximum(allowed)).sqrt()[..., None]  # enough if the loss rises like a square


def _twice(values: Tensor) -> Tensor:
    return torch.stack([values, values], 2).flatten(1, 2)


def _both_ways(moves: Tensor) -> Tensor:
    return torch.stack([moves, -moves], 2).flatten(1, 2)


class _LeastOfAlike(BatchedGP):
    """In its samples, one level that no row has stands for the least outcome among several such levels.

    Each group lists the context columns of the levels of one input, and the contexts have only the first. Such levels
    share a part of f, and each adds an independent part of its own that no row says anything about.
    """

    def __init__(self, regression: BatchedRegression, contexts: Tensor, groups: Sequence[list[int]], size: int) -> None:
        super().__init__(regression, contexts)
        self._groups, self._least, self._size = [], dict[int, Tensor](), size
        for first, second, *others in groups:
            places = contexts[..., first].argsort(descending=True, stable=True)[:, : int(contexts[0, :, first].sum())]
            ours, twins = take(contexts, places), take(contexts, places)
            twins[..., first], twins[..., second] = ours[..., second], ours[..., first]
            own = total(self.kernel.in_c(ours, ours)) - total(self.kernel.in_c(ours, twins))
            every = torch.arange(contexts.shape[1], device=places.device)
            self._groups.append(((places[..., None] == every).to(contexts), own, 2 + len(others)))

    def prior_covariance(self, cells: Tensor | None = None) -> Tensor:
        """Return only the part that the levels share."""
        covariance = super().prior_covariance(cells)
        for places, own, _ in self._groups:
            covariance = covariance - (places.mT if cells is None else take(places.mT, cells)) @ own @ places
        return covariance

    @property
    def _own_variance(self) -> Tensor:
        own = total((each.diagonal(dim1=1, dim2=2)[:, None] @ places)[:, 0] for places, each, _ in self._groups)
        return super()._own_variance - own

    def _latent_samples(self, in_x: list[Tensor], normals: Tensor) -> Tensor:
        if (n_samples := normals.shape[-2]) not in self._least:
            self._least[n_samples] = total(self._draw_least(*group, n_samples) for group in self._groups)
        return super()._latent_samples(in_x, normals) + self._least[n_samples][:, None]

    def _draw_least(self, places: Tensor, own: Tensor, count: int, n_samples: int) -> Tensor:
        """Return the least of the levels' own parts, ``(G, samples, n)``. They come from a pool, which is quicker."""
        generator, width, studies = torch.Generator().manual_seed(count), own.shape[-1], len(own) // self._size
        normals = torch.randn(self._size, 4 * count + 64, width, generator=generator, dtype=torch.float32, device="cpu")
        normals = torch.cat([normals, -normals], 1).to(own).repeat(studies, 1, 1)
        picks = torch.randint(normals.shape[1], (n_samples, count), generator=generator, device="cpu").to(own.device)
        jitter = 1e-8 * self.kernel.variance * torch.eye(width, dtype=own.dtype, device=own.device)
        pool = normals @ cholesky(own + jitter, 1e-8).mT
        blocks = picks.split(max(block_entries(own.device) // (len(own) * count * width), 1))
        return torch.cat([pool[:, block].amin(2) for block in blocks], 1) @ places
