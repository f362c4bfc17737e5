"""Samples of any Gaussian posterior, from Cholesky factors of its covariance."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.gp.base import ContextGP, Draws, Extend, JointSampler, constant, farthest_first, next_rows, no_draws

# Of each value's own variance, so that units play no part. Near contexts make the covariance singular, and with
# less than this, rounding makes the samples too rough in x for a line search.
JITTER = 1e-6
_COPIES = 6  # of a covariance matrix that are alive while it is built and factorised
_ANCHORS = 64  # contexts whose covariance between candidates is exact
_JOINT, _FEWEST_ANCHORS = 4096, 8  # more rows than fit in so many points have fewer anchors, down to this
BLOCK = 512  # contexts of one candidate that are drawn together


class GaussianGP(ContextGP):
    """A GP that can give its joint posterior at any points. Values are ordered by point, and then by output."""

    n_members = 1

    @abstractmethod
    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, ``(E, ..., k m)``, and the covariance, ``(E, ..., k m, k m)``, at ``(..., k, d)``."""

    @abstractmethod
    def between(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the covariance of two sets of points, ``(E, len(left) m, len(right) m)``."""

    def untransform(self, samples: Tensor) -> Tensor:
        """Return samples of the Gaussian, ``(..., m)``, as outcomes."""
        return samples

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        """Exact up to 1,024 contexts. Beyond that, blocks of 512 are correlated only through the first one."""
        return torch.stack([self._sample_one(each, normals) for each in x], -3)

    def _sample_one(self, x: Tensor, normals: Tensor) -> Tensor:
        n_samples, n = normals.shape[-2:]
        shuffled = torch.randperm(n, generator=torch.Generator().manual_seed(0), device="cpu").to(x.device)
        by_context = normals.double().view(-1, n_samples, n).permute(1, 2, 0)
        each = torch.arange(n_samples, device=x.device)  # an ensemble's members take turns
        samples, first, first_normals = [], _Leading.nothing(self, x), by_context[:, :0]
        for which, its_normals in zip(shuffled.split(BLOCK), by_context.split(BLOCK, 1), strict=True):
            points = self.layout.join(x, which)
            mean, deviation, rows = first.followed_by(self, points[None])
            standard = torch.cat([first_normals, its_normals], 1).flatten(1) @ rows[:, 0].mT
            samples.append(torch.addcmul(mean, deviation, standard)[each % self.n_members, each])
            if len(samples) == 1:
                first, first_normals = _Leading(points, deviation[:, 0], rows[:, 0]), its_normals
        values = torch.cat(samples, -1).view(n_samples, n, -1)[:, shuffled.argsort()]
        return self.untransform(values).movedim(-1, 0).squeeze(0)

    @constant
    def sampler(self) -> JointSampler:
        return CholeskySampler(self)


class _Leading(NamedTuple):
    """Points that are drawn first: their standard deviations and the Cholesky factor of their correlations."""

    points: Tensor  # (k, d)
    deviation: Tensor  # (E, k m)
    factor: Tensor  # (E, k m, k m)

    @classmethod
    def nothing(cls, gp: GaussianGP, like: Tensor) -> "_Leading":
        empty = like.new_empty(gp.n_members, 0, 0, dtype=torch.float64)
        return cls(like.new_empty(0, 0), empty.sum(-1), empty)

    def followed_by(self, gp: GaussianGP, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means, deviations and next rows of the factor for batches of points, each ``(E, B, ...)``."""
        mean, covariance = gp.joint(points)
        deviation = covariance.diagonal(dim1=-2, dim2=-1).abs().clamp(min=1e-300).sqrt()
        cross = covariance[..., :0]
        if len(self.points):
            cross = gp.between(points.flatten(0, 1), self.points).unflatten(1, (len(points), -1))
            cross = cross / (deviation[..., None] * self.deviation[:, None, None, :])
        correlation = covariance / (deviation[..., None] * deviation[..., None, :])
        return mean, deviation, next_rows(self.factor, cross, correlation, JITTER)


class _Drawn(NamedTuple):
    """The P rows that every batch follows."""

    anchors: _Leading
    innovations: Tensor  # (E, P, normals): what each row's last anchor adds to its others, scaled to variance 1
    links: Tensor  # (E, P, P), the Cholesky factor of the innovations' correlations
    normals: Tensor  # (S, P, n m)


class CholeskySampler:
    """Draws all rows jointly in up to 64 contexts, the anchors, and then each row's other contexts given its anchors.

    Every row has its exact distribution over all the contexts, and so have the anchors of all rows together. With more
    contexts, what the anchors leave unexplained is correlated between rows as is the part of the last anchor that the
    others leave unexplained. P rows then take (64 P)² + P n² numbers in place of (P n)².
    More than 64 rows have fewer anchors, so that a whole baseline or a set of candidates can be drawn at once.
    """

    n_common, in_order = 0, True

    def __init__(self, gp: GaussianGP, n_anchors: int = _ANCHORS) -> None:
        self.gp, self.n_members, self.n_anchors = gp, gp.n_members, min(n_anchors, len(gp.layout.contexts))
        self.order = _anchors_first(gp.layout.contexts, self.n_anchors)
        self.n_per_row = len(self.order) * gp.n_outputs
        self.anchored = self.n_anchors * gp.n_outputs  # values of one row

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        anchored = self._for(n_leading or n_rows).anchored
        return _COPIES * self.n_members * n_rows * ((n_leading + n_rows) * anchored**2 + self.n_per_row**2)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        none = _Leading.nothing(self.gp, rows)
        drawn = _Drawn(none, none.factor, none.factor, normals[:, :0])
        if not len(rows):
            return no_draws, lambda x, its_normals: self._for(x.shape[1])._follow(drawn, x, its_normals)[0]
        sampler = self._for(len(rows))
        draws, drawn = sampler._follow(drawn, rows[None], normals)
        return draws, lambda x, its_normals: sampler._follow(drawn, x, its_normals)[0]

    def _for(self, n_rows: int) -> "CholeskySampler":
        """Return the sampler of a baseline of so many rows, which is the same with and without rows to follow it."""
        affordable = max(_JOINT // n_rows, _FEWEST_ANCHORS)
        return self if affordable >= self.n_anchors else CholeskySampler(self.gp, affordable)

    def _follow(self, drawn: _Drawn, x: Tensor, normals: Tensor) -> tuple[Draws, _Drawn]:
        """Sample batches that follow the rows drawn. If there were none, also return the first batch as those."""
        gp, q, a = self.gp, x.shape[1], self.anchored
        anchors = gp.layout.join(x, self.order[: self.n_anchors]).flatten(1, 2)
        mean, deviation, rows = drawn.anchors.followed_by(gp, anchors)
        normals = torch.cat([drawn.normals, normals], 1)
        first = drawn._replace(anchors=_Leading(anchors[0], deviation[:, 0], rows[:, 0]), normals=normals)
        mean, deviation, rows = (part.unflatten(2, (q, a)) for part in (mean, deviation, rows))
        if a < self.n_per_row:
            whole = _Leading.nothing(gp, x).followed_by(gp, gp.layout.join(x, self.order).flatten(0, 1))
            mean, deviation, root = (part.unflatten(1, (len(x), q)) for part in whole)
            rows = torch.linalg.solve_triangular(root[..., :a, :a], rows, upper=False)
            innovations = rows[..., -1, :]
            cross = innovations[..., : drawn.innovations.shape[-1]] @ drawn.innovations[:, None].mT
            links = next_rows(drawn.links, cross, innovations @ innovations.mT, JITTER)
            first = first._replace(innovations=innovations[:, 0], links=links[:, 0])

        def draws(samples: slice) -> Tensor:
            block = normals[samples].double().movedim(0, -1)  # (P + q, n m, s)
            standard = rows @ block[:, :a].flatten(0, 1)
            if a < self.n_per_row:
                unexplained = (links @ block[:, a:].flatten(1)).unflatten(-1, (-1, block.shape[-1]))
                standard = root @ torch.cat([standard, unexplained], -2)
            values = torch.addcmul(mean[..., None], deviation[..., None], standard).permute(4, 1, 0, 2, 3)
            return gp.untransform(values.unflatten(-1, (len(self.order), -1))[..., self.order.argsort(), :])

        return draws, first


def _anchors_first(contexts: Tensor, n_anchors: int) -> Tensor:
    """Return an order of the contexts in which each anchor is as far as can be from those before it."""
    order = torch.arange(len(contexts), device=contexts.device)
    if len(contexts) <= n_anchors:
        return order
    others = torch.ones_like(order).index_fill_(0, farthest_first(contexts, n_anchors), 0)
    return others.argsort(stable=True)
