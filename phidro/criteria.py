"""The criteria of the default rules, for any GP and ambiguity set, with or without a leading axis of studies.

The bound on the average holds the worst-case weights q of a decision. Its robust value q . f is then Gaussian.

The pairwise knowledge gradient holds those of a few leading decisions. The result of an experiment moves a rival's lead
over the leader from d to d + s Z, for a standard normal Z. Taking the better of the two gains E max(d + s Z, 0).

A GP learns its lengths from the slopes that it has seen, so a narrower peak takes it by surprise. The gap at a decision
says how large a peak could hide there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, Balls, worst_weights
from phidro.batches import best, best_first, distinct, take
from phidro.gp import GP
from phidro.kernels import ROUNDING, expanded_distances, same
from phidro.space import Score, Search

Adversary = AmbiguitySet | Balls
Utility = Callable[[Tensor], Tensor]  # of the outcome in a context; the adversary lowers its expectation

BETA = 1.5  # of the bound on the average
WIDE_BETA = 9.0  # of the bound that says whether a decision could still turn out best
_LISTED = 16  # the decisions with the highest such bounds that compete with the leader
_PEAKS, _APART = 12, 0.2  # the same where x is not enumerated, each this share of a range from the others
_NEARBY = 32  # the decisions around the leader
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
    def of(
        cls, gp: GP, ball: Adversary, decisions: Tensor, utility: Utility = torch.positive, hedged: bool = False
    ) -> Self:
        """Hold the worst case of the predictions. A warp is taken to be a line over the likely values of an average.

        A context that is wrongly predicted to be good has no weight there, and so would never be run. If ``hedged``,
        half of the weight goes where it would if every outcome were two standard deviations worse.
        """
        latent, outcome = gp.unwarped
        centre, variance_of_average = latent.averaging(decisions)
        worst = ball.worst_case(utility(outcome(centre)))
        weights = worst.weights
        if hedged:
            doubt = 2 * standard_deviation(latent.marginals(decisions)[1])
            feared = utility(outcome(centre - doubt)).minimum(utility(outcome(centre + doubt)))
            weights = weights.lerp(worst_weights(ball, feared), 0.5)
        step = 1e-3 if latent is gp else standard_deviation(variance_of_average(weights))[..., None] + 1e-6
        slopes = (utility(outcome(centre + step)) - utility(outcome(centre - step))) / (2 * step)
        return cls(latent, decisions, weights * slopes, worst.value)

    def gains(self, shifts: Tensor) -> Tensor:
        """Return the expected gain of K experiments, ``(..., K)``, from how they move the values, ``(..., M, K)``."""
        leader = best(self.values)[..., None]
        rivals = ~same(self.decisions.take_along_dim(leader, -2), self.decisions)
        leads = self.values[..., None] - self.values[..., None].take_along_dim(leader, -2)
        return (rivals.to(shifts) @ overtaking(leads, (shifts - shifts.take_along_dim(leader, -2)).abs()))[..., 0, :]

    def shifts(self, decisions: Tensor, contexts: Tensor) -> Tensor:
        """Return the shifts, ``(..., M, k, j)``, of experiments with each of k decisions in each of j contexts."""
        return self.gp.shifts(self.decisions, self.weights, decisions, contexts)


def overtaking(leads: Tensor, spreads: Tensor) -> Tensor:
    """Return E max(lead + spread Z, 0) - max(lead, 0), for a standard normal Z."""
    spreads = spreads.clamp(min=1e-150)
    u = (leads.abs() / math.sqrt(2)).minimum(_FAR / math.sqrt(2) * spreads.detach()) / spreads  # as erfc takes it
    return torch.addcmul((-u.square()).exp(), u, u.erfc(), value=-math.sqrt(math.pi)) * spreads / math.sqrt(2 * math.pi)


def contenders(search: Search, candidates: Tensor, value: Score) -> Tensor:
    """Return the decisions that could turn out best, from some that are ranked by a wide bound on ``value``.

    Those are the leader, the highest bounds and, unless every decision is ranked, the leader's neighbours.
    """
    leaders = take(candidates, best_first(value.at(candidates))[:, :2])
    if search.domain.is_enumerated:
        return distinct(leaders[:, :1], candidates, 0, min(1 + _LISTED, candidates.shape[1]))
    leaders, values = search.improve(value, leaders)
    kept = distinct(leader := take(leaders, best(values)), candidates, _APART, 1 + _PEAKS)
    return distinct(kept, search.around(leader, 2 * _NEARBY), 0, kept.shape[1] + _NEARBY)


@torch.no_grad()
def information(pairs: PairwiseKnowledgeGradient, contexts: Tensor) -> Tensor:
    """Return how far an experiment at each of k decisions, in each of j contexts, would lower its value's variance."""
    own = (pairs.shifts(pairs.decisions, block).diagonal(dim1=-3, dim2=-2).mT for block in contexts.split(512, -2))
    return torch.cat([*own], -1).square()


def gaps(x: Tensor, tried: Tensor, spread: Tensor) -> Tensor:
    """Return the share of some evenly spread decisions that are nearer to each x than its nearest experiment is."""
    room = expanded_distances(x, tried).amin(-1, keepdim=True)
    room = room.where(room > ROUNDING**2 * x.shape[-1], 0)  # x itself was run
    return (expanded_distances(x, spread) < room - 1e-9).to(x).mean(-1)
