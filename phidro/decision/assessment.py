"""The figures of a decision and of its rivals. All are reductions of one tensor of joint samples over a shortlist."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phidro.batches import best_first, distinct, repeats, take
from phidro.criteria import gaps
from phidro.decision.recommender import RIVALS_APART, Recommender
from phidro.decision.samples import SAMPLES, coupled, median, summary
from phidro.devices import Constant
from phidro.kernels import largest_differences
from phidro.policy.bound import CAUTION
from phidro.policy.task import Task

_LEADERS = 5
_LONG, _FEWER = 16, 128  # on a longer shortlist, a decision that is no leader has only so many samples
_SURE = 0.95  # the chance that no decision is better by more than the possible gain
HIDDEN_PEAKS = 30.0  # how many higher peaks are expected to hide, over the mean square of the gaps
_HEIGHT = 0.5  # their mean height above the best decision, over its lead on a typical one
_UNIFORM = Constant((np.random.default_rng(0).permutation(SAMPLES) + 0.5) / SAMPLES)


class Figures(NamedTuple):
    """Those of L leaders in each study, in the outcomes' own units. The first is the decision that is assessed."""

    decisions: Tensor  # (S, L, d_x)
    real: Tensor  # (S, L), false for one that is there only to fill the shape
    values: Tensor  # (S, L, objectives, 3): the median, and the ends of the interval
    means: Tensor  # the same for the expectation under the reference
    met: Tensor  # (S, L, limits), the chance of meeting each
    feasible: Tensor  # (S, L), the chance of meeting all
    best: Tensor  # (S, L), the chance of being best
    gain: Tensor  # (S,), what another decision could gain over the first


@torch.no_grad()
def figures(recommender: Recommender, x: Tensor) -> Figures:
    """Return those of one decision in each study. With several goals, it has no rivals."""
    task = recommender.task
    shortlist = recommender.contenders(x) if task.n_goals == 1 else x
    samples = _JointSamples(recommender, shortlist)
    in_full = shortlist.shape[1] <= _LONG or recommender.samples.n_samples <= _FEWER
    joint = samples.draw(SAMPLES if in_full else _FEWER)
    safe = recommender.models.is_safe(shortlist)
    entered = ~repeats(shortlist) & (safe | ~safe.any(-1, keepdim=True))  # one that is likely to fail is never best
    regions = _regions(task, shortlist, joint, entered)
    chances = _chances(task, entered, joint, regions)
    leaders = _likeliest(chances)[:, :_LEADERS]
    if not in_full:
        joint = samples.refined(joint, leaders)
        chances = _chances(task, entered, joint, regions)
        leaders = take(leaders, _likeliest(take(chances, leaders)))

    values, means = take(joint, leaders).unbind(-1)
    met, (goals, feasible) = task.split(values)[1] >= 0, task.judge(joint[..., 0])
    hidden, further = _hidden_peak(recommender, shortlist)
    own = goals[:, 0, :, 0]
    best = task.objectives[0].possible(goals[..., 0].where(feasible, -torch.inf).amax(1).maximum(own) + further)
    return Figures(
        decisions=take(shortlist, leaders),
        real=take(chances, leaders) >= 0,
        values=_in_units(summary(values.mT), [each.in_units for each in task.objectives]),
        means=_in_units(summary(means.mT), [each.observations.in_units for each in task.objectives]),
        met=met.double().mean(2),
        feasible=met.all(-1).double().mean(2),
        best=take(chances, leaders) * (1 - hidden),
        gain=(best - own).clamp(min=0).quantile(_SURE, dim=-1) * task.objectives[0].scale,
    )


def _hidden_peak(recommender: Recommender, shortlist: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chance that a higher peak hides in the gaps, ``(S, 1)``, and samples of what it adds to the best.

    Such peaks are a Poisson process, and their heights are exponential. They count only where a decision could work and
    meet the limits. A level cannot hide, since the GP knows of them all.
    """
    task, models, spread = recommender.task, recommender.models, recommender.task.search.spread()
    x = torch.cat([spread, shortlist], 1)
    goals, feasible = task.judge(replace(recommender.screen(), caution=-CAUTION).values(x))
    open_, values, n = feasible & models.is_safe(x), goals[..., 0], spread.shape[1]
    room = (gaps(spread, models.decisions, spread).square() * open_[:, :n]).mean(-1, keepdim=True)
    chance = -(-HIDDEN_PEAKS * task.search.domain.has_numbers * room).expm1()
    ordered = values[:, :n].where(open_[:, :n], torch.inf).sort().values
    typical = take(ordered, open_[:, :n].sum(-1, keepdim=True) // 2)
    lead = (values.where(open_, -torch.inf).amax(-1, keepdim=True) - typical).clamp(min=0)
    return chance, _HEIGHT * lead * (chance / _UNIFORM.on(chance.device)).clamp(min=1).log()


class _JointSamples:
    """Draws ``(S, M, SAMPLES, objectives, 2)``: each objective's value, and its outcome's mean under the reference."""

    def __init__(self, recommender: Recommender, shortlist: Tensor) -> None:
        self.task, self.samples, self.shortlist = recommender.task, recommender.samples, shortlist
        models = range(len(recommender.ensembles)) if shortlist.shape[1] > 1 else ()
        self.ranks = [self.samples.ranks(shortlist, model) for model in models]

    def draw(self, n: int, positions: Tensor | None = None) -> Tensor:
        """Return those of all the decisions or of some, from n samples."""
        decisions = self.shortlist if positions is None else take(self.shortlist, positions)
        drawn = self.samples.values(decisions, n, self._quantities).unflatten(-1, (-1, 2))
        if not self.ranks:
            return drawn
        by_place = dict[int, Tensor]()
        for model, ranks in enumerate(self.ranks):
            places = [place for place, each in enumerate(self.task.objectives) if each.model == model]
            its = torch.cat([drawn[..., place, :] for place in places], -1)
            its = coupled(its, ranks if positions is None else take(ranks, positions))
            by_place |= dict(zip(places, its.split(2, -1), strict=True))
        return torch.stack([by_place[place] for place in sorted(by_place)], -2)

    def refined(self, joint: Tensor, positions: Tensor) -> Tensor:
        """Return the tensor with all the samples drawn for some decisions."""
        matches = torch.arange(joint.shape[1], device=joint.device)[:, None] == positions[:, None]
        chosen, place = matches.max(-1)
        return take(self.draw(SAMPLES, positions), place).where(chosen[..., None, None, None], joint)

    def _quantities(self, outcomes: list[Tensor]) -> Tensor:
        weights = self.task.balls[0].weights[:, None, :, None]
        means = torch.cat([outcomes[each.model] @ weights for each in self.task.objectives], -1)
        return torch.stack([self.samples.of(outcomes), means], -1).flatten(-2)


def _wins(task: Task, entered: Tensor, joint: Tensor) -> tuple[Tensor, Tensor]:
    """Return each decision's share of the win in each sample, and whether it meets the limits there."""
    goals, feasible = task.judge(joint[..., 0])
    feasible = feasible & entered[..., None]
    values = goals[..., 0].where(feasible, -torch.inf)
    winners = (values > values.amax(1, keepdim=True) - 1e-9).to(values)  # several can tie at the end of a range
    return winners / winners.sum(1, keepdim=True).clamp(min=1), feasible


def _regions(task: Task, shortlist: Tensor, joint: Tensor, entered: Tensor) -> Tensor:
    """Return whether each decision stands for each other, ``(S, M, M)``.

    Where decisions are too many to list, the likeliest winners stand for their neighbours.
    """
    order = best_first(median(joint[..., 0, 0]))  # among those that never win
    order = take(order, best_first(take(_wins(task, entered, joint)[0].mean(-1), order)))
    apart = 0 if task.search.domain.is_enumerated else RIVALS_APART
    heads = distinct(shortlist[:, :1], take(shortlist, order), apart, shortlist.shape[1])
    distances, places = largest_differences(heads, shortlist).float(), torch.arange(heads.shape[1], device=heads.device)
    return take(distances.argmin(2), distances.argmin(1))[:, None] == places[:, None]


def _chances(task: Task, entered: Tensor, joint: Tensor, regions: Tensor) -> Tensor:
    """Return the chance that each decision meets the limits and stands for the best, or -1 if it stands for none."""
    wins, feasible = _wins(task, entered, joint)
    return (regions.to(wins) @ wins * feasible).mean(-1).where(regions.any(-1), -1)


def _likeliest(chances: Tensor) -> Tensor:
    """Return the first position, and then the others by falling chance."""
    return best_first(torch.cat([chances[:, :1] + 2, chances[:, 1:]], 1))


def _in_units(summaries: Tensor, conversions: list[Callable[[Tensor], Tensor]]) -> Tensor:
    """A conversion may turn an interval around."""
    converted = torch.stack([convert(its) for convert, its in zip(conversions, summaries.unbind(2), strict=True)], 2)
    return torch.stack([converted[..., 0], *converted.aminmax(dim=-1)], -1)
