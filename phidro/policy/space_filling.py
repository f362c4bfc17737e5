"""Experiments that need no model: the initial design, and the random baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from phidro.ambiguity import Balls
from phidro.batches import flagged_last, take
from phidro.kernels import SAME, expanded_distances, keys, same
from phidro.seeding import Streams
from phidro.space import Domain


@dataclass(frozen=True)
class SpaceFilling:
    """Takes the candidates in turn, each in a context drawn from the reference if contexts are chosen.

    Given ``tallies``, each context's values are used in proportion to their weights, after each has been used once.
    """

    candidates: Tensor  # (S, M, d_x)
    streams: Streams
    ball: Balls | None
    tallies: "Tallies | None" = None
    repeats = False

    def rank(self, planned: Tensor) -> Tensor:
        """Repeats come last, so that the first few hold as many decisions as can be."""
        ordered, order = keys(self.candidates).sort()
        labels = (ordered.diff(prepend=ordered[:, :1]) > SAME).cumsum(-1).gather(1, order.argsort())
        labels, order = labels.sort(stable=True)
        repeated = labels.diff(prepend=labels[:, :1] - 1) == 0
        return flagged_last(self.candidates, repeated.gather(1, order.argsort()))

    def context_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self.ball is not None
        scores = by_chance(self.ball, self.streams)
        if self.tallies is not None:  # in ranks, since the chances would be lost in the rounding of large counts
            order = scores.argsort(descending=True)
            order = take(order, take(self.tallies.overuse(), order).float().argsort(stable=True))
            scores = -order.argsort().to(scores)
        scores = scores[:, None].expand(-1, x.shape[1], -1)
        return scores, torch.zeros_like(scores)

    def condition(self, x: Tensor, context: Tensor | None) -> Self:
        count, position = self.candidates.shape[1], same(x, self.candidates).byte().argmax(-1)
        later = take(self.candidates, (position + 1 + torch.arange(count, device=x.device)) % count)
        tallies = None if self.tallies is None or context is None else self.tallies.after(context)
        return replace(self, candidates=later, tallies=tallies)


def by_chance(ball: Balls, streams: Streams) -> Tensor:
    """Return scores of the contexts, ``(S, n)``, of which the highest is a draw from the reference."""
    return ball.weights / -streams.uniform(ball.weights.shape[-1]).log()


def sequences(domain: Domain, seeds: Sequence[int], tried: Tensor, n: int, initial: bool) -> Tensor:
    """Continue each study's Sobol sequence, with untried points first or, after the initial design, emptier ones."""
    count = tried.shape[1]
    candidates = torch.stack([domain.sample(count + 16 * n + 256, seed)[count:] for seed in seeds]).to(tried)
    spare = candidates[:, :0]
    if domain.is_enumerated:  # the sequence can miss some, as at the top of a log scale
        spare = domain.at(torch.arange(min(count + n, domain.count))).to(tried).expand(len(seeds), -1, -1)
    if not count or initial:
        candidates = torch.cat([candidates, spare], 1)
        return flagged_last(candidates, same(candidates, tried).any(-1))
    room = expanded_distances(candidates, tried).amin(-1).round(decimals=9)
    return torch.cat(
        [flagged_last(candidates, room <= room.sort().values[:, (room.shape[1] - 1) // 2, None]), spare], 1
    )


class Tallies(NamedTuple):
    """How often the values of the contexts have been used. Each tensor is ``(S, named contexts, n)``."""

    values: Tensor  # a key for each distinct value
    shares: Tensor  # the weight of each value
    counts: Tensor

    @classmethod
    def of(cls, spans: Sequence[slice], contexts: Tensor, weights: Tensor, used: Tensor) -> Self:
        """Count the ``used`` contexts that share each value of each context. One that is not known is NaN."""
        values, seen = (torch.stack([keys(rows[..., span]) for span in spans], 1) for rows in (contexts, used))
        shares = _totals(values, values, weights[:, None].expand_as(values))
        return cls(values, shares, _totals(values, seen.nan_to_num(torch.inf), torch.ones_like(seen)))

    def after(self, context: Tensor) -> Self:
        chosen = self.values.take_along_dim(context[:, None], -1)
        return self._replace(counts=self.counts + ((self.values - chosen).abs() < SAME))

    def overuse(self) -> Tensor:
        """Return the sum of each context's counts over the weights of its values; 0 if none has been used."""
        return (self.counts / self.shares.clamp(min=1e-9)).sum(1)


def _totals(values: Tensor, among: Tensor, amounts: Tensor) -> Tensor:
    """Return, for each key, the sum of the amounts that have the same one."""
    ordered, order = among.sort()
    running = torch.nn.functional.pad(amounts.gather(-1, order).cumsum(-1), (1, 0))
    low, high = (running.gather(-1, torch.searchsorted(ordered, values + side)) for side in (-SAME, SAME))
    return high - low
