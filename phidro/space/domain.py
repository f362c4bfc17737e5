"""The decisions that may be suggested, and the one search for the best of them."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.kernels import largest_differences, squared_distances
from phidro.space.ascent import Region, Score
from phidro.space.encoding import Space
from phidro.space.parameters import Row

Forbidden = Sequence[
    Mapping[str, Sequence[Any]]
]  # each entry forbids the decisions with one of these values for each name

SIFTED = 2**14  # Sobol points among which the allowed ones are sought
_ENUMERATED = 4096  # a finite space up to this size is scored whole
_ALTERNATIONS = 3
_DISCRETE_STEPS = 20
_CONSIDERED = 512  # the best raw samples; the others could hardly start a winning search
_NEIGHBOURS = 6
_SPREAD = 256  # the first candidates of a list's sequence, each of which is as far as can be from those before it


class Domain:
    """The points of a space that are not forbidden.

    A subclass narrows it by what it samples and allows, and by where it lets ascents go.
    """

    def __init__(self, space: Space, forbidden: Forbidden = ()) -> None:
        self.space, self.box = space, np.outer([0, 1], np.ones(space.width))
        self._forbidden = [
            [(space.spans[name], np.array([*map(space.parameters[name].encode, its)])) for name, its in entry.items()]
            for entry in forbidden
        ]

    @property
    def is_finite(self) -> bool:
        return self.space.size < math.inf

    @property
    def is_enumerated(self) -> bool:
        """Whether ``rank`` returns every point."""
        return self.space.size <= _ENUMERATED

    @cached_property
    def every(self) -> Tensor:
        """The points of a domain that is enumerated."""
        return (grid := self.space.grid())[self.holds(grid)]

    def holds(self, points: Tensor) -> Tensor:
        """Return whether each point of the space, ``(..., width)``, may be suggested."""
        allowed = torch.ones_like(points[..., 0], dtype=torch.bool)
        for entry in self._forbidden:
            gaps = [(points[..., None, span] - points.new_tensor(its)).abs().amax(-1).amin(-1) for span, its in entry]
            allowed &= torch.stack(gaps).amax(0) > 1e-12
        return allowed

    def decode(self, point: Tensor) -> Row:
        """Return a point as a decision that is allowed, without needless digits."""
        return self.space.tidy(self.space.decode(point[None])[0])

    def sample(self, n: int, seed: int) -> Tensor:
        """Return n evenly spread points, or none if none is found. A larger n continues the same sequence."""
        points = self.space.sample(max(n, SIFTED) if self._forbidden else n, seed)
        return cycled(points[self.holds(points)], n)

    def random(self, n: int) -> Tensor:
        """Return n points drawn with torch's global generator."""
        if self._forbidden or type(self) is not Domain:
            return self.sample(n, seed=int(torch.randint(2**31, ())))
        return self.space.from_unit(torch.rand(n, len(self.space.parameters), dtype=torch.float64))

    def nearest(self, points: Tensor) -> Tensor:
        """Return allowed points at or beside some others, which may be fewer."""
        if self.is_enumerated:
            return self.every.to(points)[squared_distances(points, self.every.to(points)).argmin(-1)]
        return (points := self.space.snap(points))[self.holds(points)]

    def around(self, point: Tensor, n: int) -> Tensor:
        """Return up to n points near one, at distances from a hundredth of the ranges to a half.

        They lie on lines through other allowed points, and so keep any equality. It uses torch's global generator.
        """
        others = self.sample(4 * n, int(torch.randint(2**31, ()))).to(point)
        shares = 0.02 ** torch.rand(len(others), 1, dtype=torch.float64, device="cpu").to(point)
        shares[::2] *= -1
        near = point.lerp(others, shares).clamp(0, 1)
        for name, kind in self.space.parameters.items():
            if kind.size < math.inf:
                span, chances = self.space.spans[name], torch.rand(len(others), 1, device="cpu").to(point)
                near[:, span] = torch.where(chances < shares.abs(), others[:, span], point[span])
        return near[self.holds(near) & (near != point).any(-1)][:n]

    def rank(self, score: Score, known: Tensor, raw_samples: int, num_restarts: int) -> Tensor:
        """Return points, best first: local maxima, then the samples that they were found from.

        ``known`` holds the points tried so far. The search looks at them too, since late in a study the best point
        tends to lie on a narrow peak beside one of them.
        """
        if self.is_enumerated:
            points = self.every.to(known)
            return points[score.at(points).argsort(descending=True, stable=True)]
        known = self.space.snap(known[-raw_samples:])
        known = known.new_tensor(np.unique(known[self.holds(known)].cpu().numpy(), axis=0))
        raw = torch.cat([self.sample(raw_samples, int(torch.randint(2**31, ()))).to(known), known])
        raw_scores = score.at(raw)
        points = self.improve(score, raw[_select_starts(raw, raw_scores, num_restarts)])
        scores = torch.cat([score.at(points), raw_scores])
        return torch.cat([points, raw])[scores.argsort(descending=True, stable=True)]

    def improve(self, score: Score, points: Tensor, climb: bool = True) -> Tensor:
        """Return a local maximum from each start: ascend in the numbers and, with ``climb``, change levels in turn."""
        for _ in range(_ALTERNATIONS):
            points = self._ascend(score, points)
            climbed = self._climb(score, points) if climb and self.space.discrete_columns else points
            if torch.equal(climbed, points):
                break
            points = climbed
        return points

    def _ascend(self, score: Score, points: Tensor) -> Tensor:
        """Improve the real columns."""
        units = np.ones(points.shape)
        units[:, self.space.discrete_columns] = 0
        return score.ascend(points, Region(units, self.box)) if units.any() else points

    def _climb(self, score: Score, points: Tensor) -> Tensor:
        """Improve the discrete columns: find the best change of each parameter, and make as many as gain together."""
        discrete = {name: kind for name, kind in self.space.parameters.items() if kind.size < math.inf}
        points, moving = points.clone(), torch.arange(len(points), device=points.device)
        for _ in range(_DISCRETE_STEPS):
            here, groups = points[moving, None], []
            for name, kind in discrete.items():
                others = kind.alternatives(here[:, 0, self.space.spans[name]])
                groups.append(here.repeat(1, others.shape[-2], 1))
                groups[-1][..., self.space.spans[name]] = others
            scores = self._scores(score, torch.cat(groups, 1)).split([group.shape[1] for group in groups], 1)
            best = torch.cat([_best(group, its) for group, its in zip(groups, scores, strict=True)], 1)
            order = torch.stack([its.amax(1) for its in scores], 1).argsort(dim=1, descending=True, stable=True)
            variants = [here]
            for change in best.take_along_dim(order[..., None], 1).split(1, 1):
                variants.append(change.where(change != here, variants[-1]))
            points[moving] = _best(torch.cat(variants, 1), self._scores(score, torch.cat(variants, 1)))[:, 0]
            if not len(moving := moving[(points[moving] != here[:, 0]).any(-1)]):
                break
        return points

    def _scores(self, score: Score, variants: Tensor) -> Tensor:
        return score.at(variants.flatten(0, 1)).view(len(variants), -1).where(self.holds(variants), -torch.inf)


class ListedDomain(Domain):
    """Some decisions, each of which is given back as it was written."""

    is_finite = is_enumerated = True

    def __init__(self, within: Domain, rows: list[Row]) -> None:
        super().__init__(within.space)
        points = self.space.encode(rows)
        kept = within.holds(points) & ((self.space.snap(points) - points).abs().amax(-1) <= 1e-9)
        self._rows = {tuple(point): row for point, row, ok in zip(points.tolist(), rows, kept, strict=True) if ok}
        self.every = points.new_tensor(list(self._rows)).view(-1, self.space.width)

    def decode(self, point: Tensor) -> Row:
        return dict(self._rows[tuple(point.tolist())])

    def sample(self, n: int, seed: int) -> Tensor:
        points = self.every[torch.randperm(len(self.every), generator=torch.Generator().manual_seed(seed))]
        room, count = torch.full((len(points),), math.inf, dtype=points.dtype), min(n, len(points), _SPREAD)
        for step in range(count):
            chosen = room.argmax()
            room = room.minimum((points - points[chosen]).square().sum(-1))
            room[chosen] = step - count  # which keeps the order
        return cycled(points[room.clamp(max=0).argsort(stable=True)], n)


def cycled(points: Tensor, n: int) -> Tensor:
    """Return n of the points, from the first again if they run out."""
    return points[torch.arange(n) % len(points)] if len(points) else points


def distinct(kept: Tensor, candidates: Tensor, apart: float, most: int) -> Tensor:
    """Return ``kept`` and, up to ``most`` in all, each candidate that is more than ``apart`` from those before it."""
    candidates = candidates[largest_differences(candidates, kept).amin(-1) > apart]
    while len(kept) < most and len(candidates):
        kept = torch.cat([kept, candidates[:1]])
        candidates = candidates[(candidates - candidates[0]).abs().amax(-1) > apart]
    return kept


def _best(variants: Tensor, scores: Tensor) -> Tensor:
    """``(B, k, width)`` and ``(B, k)`` give ``(B, 1, width)``."""
    return variants.take_along_dim(scores.argmax(1)[:, None, None], 1)


def _select_starts(points: Tensor, scores: Tensor, n: int) -> Tensor:
    """Return the positions of ``n`` good points of the unit cube that tend to lie on different peaks.

    Half are the best points that beat all their nearest neighbours, and the rest are the best of the others.
    """
    order = scores.argsort(descending=True, stable=True)[:_CONSIDERED]
    nearest = torch.cdist(points[order], points[order]).topk(min(_NEIGHBOURS + 1, len(order)), largest=False).indices
    peak = nearest.amin(-1) == torch.arange(len(order), device=order.device)
    leading = peak & (peak.cumsum(0) <= (n + 1) // 2)
    return torch.cat([order[leading], order[~leading]])[:n]
