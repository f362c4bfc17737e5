"""The one search for the best decisions of many studies: samples, then their neighbours, then the gradient.

Points are ``(S, B, width)``. Rounds of random neighbours need only the order of the scores. So they cross kinks and
jumps, take few and large operations, and end on the same point however the scores were rounded.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from phidro.batches import best, best_first, distinct, take
from phidro.seeding import Streams
from phidro.space.ascent import Region, Score
from phidro.space.domain import ENUMERATED, Domain

STEPS = 40  # of an ascent that is to end on its peak
_FEW_NUMBERS = 3  # with more, neighbours alone make too little progress
_PAIRS = 6  # of neighbours, on opposite sides of their start
_APART, _FIRST_REACH = 0.15, 0.15  # of each range: between the starts, and to the furthest of their first neighbours
_DISCRETE_STEPS = 32
_SPREAD = 256


@dataclass(frozen=True)
class Search:
    """It scores ``raw_samples`` evenly spread points, and improves ``num_restarts`` of them."""

    domain: Domain
    streams: Streams
    raw_samples: int
    num_restarts: int

    def rank(self, score: Score, known: Tensor) -> Tensor:
        """Return allowed points, best first: local maxima, then the samples that they were found from.

        Of a domain that is enumerated these are all the points or, if it is a long list, the best few thousand.

        ``known`` holds the points tried so far. The search looks at them too, since late in a study the best point
        tends to lie on a narrow peak beside one of them.
        """
        if self.domain.is_enumerated:
            blocks = (each.expand(len(known), -1, -1) for each in self.domain.blocks(known.device))
            order = best_first(torch.cat([score.at(block) for block in blocks], 1))
            return self.domain.at(order[:, : ENUMERATED + 2 * known.shape[1]])
        starts, raw, raw_scores = self.starts(score, known)
        points, scores = self.improve(score, starts)
        return take(torch.cat([points, raw], 1), best_first(torch.cat([scores, raw_scores], 1)))

    def starts(self, score: Score, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return good points that tend to lie on different peaks, and then all the samples and their scores."""
        drawn, known = self.draw(self.raw_samples), self.domain.space.snap(known[:, -self.raw_samples :])
        raw = torch.cat([drawn, self.domain.allowed(known, drawn[:, :1])], 1)
        ordered = take(raw, best_first(scores := score.at(raw)))
        return distinct(ordered[:, :1], ordered, _APART, self.num_restarts), raw, scores

    def draw(self, n: int) -> Tensor:
        """Return n allowed points for each study: a random stretch of one evenly spread sequence."""
        pool = self.domain.pool(n).on(self.streams.device)
        first = (self.streams.uniform(1) * len(pool)).long()
        return pool[(first + torch.arange(n, device=pool.device)) % len(pool)]

    def spread(self) -> Tensor:
        """Return allowed points that stand for all."""
        if not self.domain.is_enumerated:
            return self.draw(_SPREAD)
        if (count := self.domain.count) <= _SPREAD:
            return self.domain.every.on(self.streams.device).expand(len(self.streams.generators), -1, -1)
        return self.domain.at((self.streams.uniform(_SPREAD) * count).long())

    def improve(self, score: Score, points: Tensor, climb: bool = True) -> tuple[Tensor, Tensor]:
        """Return a local maximum from each start, and its score. With ``climb``, levels and steps change too."""
        space, scores = self.domain.space, None
        for _ in range(2 if climb and self.domain.movable_columns and space.discrete_columns else 1):
            if climb and space.discrete_columns:
                points, scores = self._climb(score, points)
            if score.rounds and self.domain.movable_columns:
                points, scores = self._explore(score, points)
            steps = max(score.steps, STEPS // 2 if len(space.real_columns) > _FEW_NUMBERS else 0)
            if steps and space.real_columns:
                points, scores = self.ascend(score, points, steps), None
        return points, score.at(points) if scores is None else scores

    def ascend(self, score: Score, points: Tensor, steps: int, **options: float) -> Tensor:
        """Return the points with their real columns improved along the gradient."""
        columns = self.domain.real_columns.on(points.device)
        place = partial(points.index_copy, -1, columns)

        def project(coordinates: Tensor) -> Tensor:
            return self.domain.project(place(coordinates), real_only=True).index_select(-1, columns)

        holds = (lambda coordinates: self.domain.holds(place(coordinates))) if self.domain.is_narrowed else None
        return place(score.ascend(points.index_select(-1, columns), Region(project, place, holds, steps, **options)))

    def around(self, points: Tensor, n: int) -> Tensor:
        """Return n points near each study's one, ``(S, 1, width)``, from a hundredth of the ranges away to a half.

        They lie on lines through other allowed points, and so keep any equality.
        """
        others, space = self.draw(n), self.domain.space
        shares, *chances = self.streams.uniform(n, 1 + len(space.parameters)).split(1, -1)
        shares = 0.02**shares
        shares[:, ::2] *= -1
        near = points.lerp(others, shares).clamp(0, 1)
        for (name, kind), chance in zip(space.parameters.items(), chances, strict=True):
            if kind.size < torch.inf:
                span = space.spans[name]
                near[..., span] = others[..., span].where(chance < shares.abs(), points[..., span])
        return self.domain.allowed(near, points)

    def _explore(self, score: Score, points: Tensor) -> tuple[Tensor, Tensor]:
        """Move each start to the best of some neighbours, round after round.

        Their distances shrink from pair to pair, and the reach follows the length of the move that won.
        """
        moves = self.streams.normal(score.rounds, points.shape[1], _PAIRS, points.shape[-1])
        moves = moves * self.domain.movable.on(points.device)
        lengths = 2 ** (-0.6 * torch.arange(_PAIRS, dtype=moves.dtype, device=moves.device))[:, None]
        moves = moves * (lengths / moves.norm(dim=-1, keepdim=True))
        moves = torch.cat([torch.zeros_like(moves[..., :1, :]), moves, -moves], -2)
        points, reach = points[:, :, None], torch.full_like(points[:, :, None, :1], _FIRST_REACH)
        for its_moves in moves.unbind(1):
            neighbours = self.domain.allowed(self.domain.project(torch.addcmul(points, reach, its_moves)), points)
            scores = score.at(neighbours.flatten(1, 2)).view(neighbours.shape[:-1])
            winner = best(scores)
            moved = neighbours.take_along_dim(winner[..., None], 2)
            reach = (moved - points).norm(dim=-1, keepdim=True).mul_(1.5).maximum(reach / 8)
            points = moved
        return points[:, :, 0], scores.gather(-1, winner)[..., 0]

    def _climb(self, score: Score, points: Tensor) -> tuple[Tensor, Tensor]:
        """Improve the discrete columns: find the best change of each parameter, and make as many as gain together."""
        space, here = self.domain.space, points[:, :, None]
        for _ in range(_DISCRETE_STEPS):
            groups = []
            for name, kind in space.parameters.items():
                if kind.size < torch.inf:
                    others = kind.alternatives(here[:, :, 0, space.spans[name]])
                    groups.append(here.repeat(1, 1, others.shape[-2], 1))
                    groups[-1][..., space.spans[name]] = others
                    groups[-1] = self.domain.with_exchanges(groups[-1], here)
            allowed, scores = self._scored(score, torch.cat(groups, 2), here)
            sizes = [each.shape[2] for each in groups]
            groups, by_group = list(allowed.split(sizes, 2)), scores.split(sizes, 2)
            changes = torch.cat(
                [g.take_along_dim(best(s)[..., None], 2) for g, s in zip(groups, by_group, strict=True)], 2
            )
            order = best_first(torch.stack([each.amax(-1) for each in by_group], -1))
            variants = [here]
            for change in changes.take_along_dim(order[..., None], 2).split(1, 2):
                variants.append(change.where(change != here, variants[-1]))
            allowed, values = self._scored(score, torch.cat(variants, 2), here)
            here = allowed.take_along_dim((winner := best(values))[..., None], 2)
            if not winner.any():  # a start that has stopped stays, so it does not matter how long the others go on
                break
        return here[:, :, 0], values.gather(-1, winner)[..., 0]

    def _scored(self, score: Score, variants: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``(S, B, k, width)`` once the real columns have made up for each change, and the scores."""
        allowed = self.domain.allowed(self.domain.project(variants, real_only=True), here)
        return allowed, score.at(allowed.flatten(1, 2)).view(allowed.shape[:-1])
