"""The two criteria of the default policy, for any GP and ambiguity set, with or without a leading axis of studies.

The bound on the average holds the worst-case weights q of a decision. Its robust value q . f is then Gaussian.

The pairwise knowledge gradient holds those of a few leading decisions. The result of an experiment moves the gap
between the leader and a rival by s Z, for a standard normal Z. The better of the two then gains |s| psi(gap / |s|) on
average, where psi(u) = pdf(u) - u cdf(-u).
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, Balls, worst_weights
from phidro.batches import best, best_first, distinct, take
from phidro.gp import GP
from phidro.kernels import same
from phidro.space import Score, Search

Adversary = AmbiguitySet | Balls

BETA = 1.5  # of the bound on the average
_LISTED = 24  # the decisions with the highest bounds that compete with the leader
_PEAKS = 8  # the same where x is not enumerated, each apart from the others
_NEARBY = 32  # the decisions around the leader
_OVERLOOKED = 100  # a ratio of variances
_FAR = 25.0  # standard deviations; rivals that trail by more count as this far, so that no gain rounds to 0


def standard_deviation(variance: Tensor) -> Tensor:
    """Return the root, with a finite gradient at 0 and no floor that would depend on the outcome's units."""
    return (variance.abs() + torch.finfo(variance.dtype).tiny).sqrt()  # below 0 there is only rounding error


def expectation(values: Tensor, ball: Adversary) -> Tensor:
    """Return the mean of ``(..., B, n)`` under the reference, ``(..., B)``."""
    return (values @ ball.weights.to(values)[..., None])[..., 0]


def average_parts(
    gp: GP, ball: Adversary, x: Tensor, beta: float | Tensor, maximize: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q.mu, sqrt(beta) s and s. Under a learned warp, the bound is taken first and then warped."""
    (latent, outcome), sign = gp.unwarped, 1 if maximize else -1
    centre, variance_of_average = latent.averaging(x)
    mean = outcome(centre) if maximize else -outcome(centre)
    weights = worst_weights(ball, mean)
    deviation = standard_deviation(variance_of_average(weights))
    margin = beta**0.5 * deviation
    if latent is not gp:
        hoped = outcome(centre.add(margin[..., None], alpha=sign))
        margin = (weights * ((hoped if maximize else -hoped) - mean)).sum(-1)
    return (weights.detach() * mean).sum(-1), margin, deviation


@dataclass(frozen=True, eq=False)
class PairwiseKnowledgeGradient:
    """Decisions whose robust values move as ``weights`` . f(x, .) does, for the f of ``gp``."""

    gp: GP
    decisions: Tensor  # (..., M, d_x)
    weights: Tensor  # (..., M, n)
    values: Tensor  # (..., M), to be maximised

    @classmethod
    @torch.no_grad()
    def of(cls, gp: GP, ball: Adversary, decisions: Tensor, maximize: bool = True, wary: bool = False) -> Self:
        """Hold the worst case of the predictions or, if ``wary``, of outcomes two standard deviations worse.

        A warp is taken to be a line over the likely values of an average.
        """
        latent, outcome = gp.unwarped
        centre, variance_of_average = latent.averaging(decisions)
        if wary:
            centre = centre.add(standard_deviation(latent.marginals(decisions)[1]), alpha=-2 if maximize else 2)
        worst = ball.worst_case(outcome(centre) if maximize else -outcome(centre))
        weights = worst.weights
        if latent is not gp:
            step = standard_deviation(variance_of_average(weights))[..., None] + 1e-6
            weights = weights * (outcome(centre + step) - outcome(centre - step)) / (2 * step)
        return cls(latent, decisions, weights, worst.value)

    def gains(self, shifts: Tensor) -> Tensor:
        """Return the expected gain of K experiments, ``(..., K)``, from how they move the values, ``(..., M, K)``."""
        leader = best(self.values)[..., None]
        rivals = ~same(self.decisions.take_along_dim(leader, -2), self.decisions)
        gaps = (self.values[..., None].take_along_dim(leader, -2) - self.values[..., None]).clamp(min=0) / math.sqrt(2)
        moves = (shifts - shifts.take_along_dim(leader, -2)).abs().clamp(min=1e-150)
        u = gaps.minimum(_FAR / math.sqrt(2) * moves.detach()) / moves  # over sqrt(2), as erfc takes it
        excess = torch.addcmul((-u.square()).exp(), u, u.erfc(), value=-math.sqrt(math.pi))
        return (rivals.to(moves) @ (moves * excess))[..., 0, :] / math.sqrt(2 * math.pi)

    def shifts(self, decisions: Tensor, contexts: Tensor) -> Tensor:
        """Return the shifts, ``(..., M, k, j)``, of experiments with each of k decisions in each of j contexts."""
        return self.gp.shifts(self.decisions, self.weights, decisions, contexts)


def contenders(search: Search, candidates: Tensor, value: Score) -> Tensor:
    """Return the decisions that could turn out best, from some that are ranked by an upper bound on ``value``.

    Those are the leader, the highest bounds and, unless every decision is ranked, the leader's neighbours.
    """
    leaders = take(candidates, best_first(value.at(candidates))[:, :2])
    if search.domain.is_enumerated:
        return distinct(leaders[:, :1], candidates, 0, min(1 + _LISTED, candidates.shape[1]))
    leaders, values = search.improve(value, leaders)
    kept = distinct(leader := take(leaders, best(values)), candidates, 0.02, 1 + _PEAKS)
    return distinct(kept, search.around(leader, 2 * _NEARBY), 0, kept.shape[1] + _NEARBY)


@torch.no_grad()
def information(
    gp: GP, ball: Adversary, x: Tensor, contexts: Tensor, maximize: bool = True, wary: bool = False
) -> Tensor:
    """Return how far an experiment at each of k decisions, in each of j contexts, would lower its value's variance."""
    pairs = PairwiseKnowledgeGradient.of(gp, ball, x, maximize, wary)
    own = (pairs.shifts(x, block).diagonal(dim1=-3, dim2=-2).mT for block in contexts.split(512, -2))
    return torch.cat([*own], -1).square()


def context_scores(
    gp: GP, ball: Adversary, x: Tensor, contexts: Tensor, maximize: bool = True, allowed: Tensor | float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a score and the ``information`` of each context, and whether the predictions' worst case overlooks some.

    A context that is wrongly predicted to be good has no weight, and so would never be run. That shows once the
    contexts with weight are far better known than those that a wary adversary would take.
    """
    plain, wary = (allowed * information(gp, ball, x, contexts, maximize, wary) for wary in (False, True))
    overlooked = wary.amax(-1, keepdim=True) > _OVERLOOKED * plain.amax(-1, keepdim=True)
    return wary.where(overlooked, plain), plain, overlooked
