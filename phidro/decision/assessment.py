"""The figures of a decision and of its rivals, in the outcomes' own units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.batches import best_first, distinct, repeats, take
from phidro.decision.recommender import RIVALS_APART, Recommender
from phidro.decision.samples import SAMPLES, quantile
from phidro.kernels import largest_differences

_LEADERS = 5
_SURE = 0.95  # the chance that no decision is better by more than the possible gain
_FEW_CELLS = 1024  # of all the rivals together; more have a quarter of the samples


class Rivals(NamedTuple):
    """The L likeliest rivals of each study's decision. One that is ``real`` is not there only to fill the shape."""

    decisions: Tensor  # (S, L, d_x)
    real: Tensor  # (S, L)
    figures: Tensor  # (S, L, 5): the value, the ends of its interval, and the chances of being best and feasible
    chance: Tensor  # (S,), that the decision itself is best
    gain: Tensor  # (S,)


@torch.no_grad()
def forecasts(recommender: Recommender, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numbers of each ``Forecast``, ``(S, objectives, 7)``, and the chance that all the limits hold."""
    task, samples = recommender.task, recommender.samples
    outcomes = [samples.outcomes(x, shaken=shaken) for shaken in (False, True)]
    values, shaken_values = (samples.of(each)[:, 0] for each in outcomes)
    met, numbers = task.split(values)[1] >= 0, []
    for place, scaled in enumerate(task.objectives):
        means, shaken_means = (
            (each[scaled.model][:, 0] @ task.balls[0].weights[..., None])[..., 0] for each in outcomes
        )
        value = _summary(values[..., place], shaken_values[..., place], scaled.in_units)
        chance = met[..., place - task.n_goals].double().mean(-1) if scaled.objective.is_limit else value[:, 0] * 0
        numbers.append(
            torch.cat([value, _summary(means, shaken_means, scaled.observations.in_units), chance[:, None]], -1)
        )
    return torch.stack(numbers, 1), met.all(-1).double().mean(-1)


@torch.no_grad()
def rivals(recommender: Recommender, x: Tensor) -> Rivals:
    """A rival counts in the samples in which it meets the limits."""
    task, samples, goal = recommender.task, recommender.samples, recommender.task.objectives[0]
    decisions = recommender.contenders(x)
    n = SAMPLES if decisions.shape[1] * task.balls[0].weights.shape[1] <= _FEW_CELLS else SAMPLES // 4
    goals, feasible = task.judge(samples.coupled(samples.values(decisions, n, shaken=True), decisions))
    values, feasible = goals[..., 0], feasible & ~repeats(decisions)[..., None]
    best = values.where(feasible, -torch.inf).amax(1, keepdim=True)
    winners = (feasible & (values >= best - 1e-9)).to(best)  # several can tie at the end of a range
    gain = (best - values[:, :1]).clamp(min=0).quantile(_SURE, dim=-1)[:, 0] * goal.scale
    wins = (winners / winners.sum(1, keepdim=True).clamp(min=1)).mean(-1)

    order = best_first(quantile(values))  # among those that never win
    order = take(order, best_first(take(wins, order)))
    apart = 0 if task.search.domain.is_enumerated else RIVALS_APART
    heads = distinct(x, take(decisions, order), apart, decisions.shape[1])
    gaps, places = largest_differences(heads, decisions).float(), torch.arange(heads.shape[1], device=x.device)
    chances = ((gaps.argmin(1, keepdim=True) == places[:, None]) * wins[:, None]).sum(-1)
    likeliest = 1 + best_first(chances.masked_fill(repeats(heads), -1)[:, 1:])[:, : _LEADERS - 1]
    leaders, shaken = take(heads, likeliest), take(values, take(gaps.argmin(2), likeliest))
    own, within = task.judge(samples.values(leaders))
    figures = [_summary(own[..., 0], shaken, goal.in_units), take(chances, likeliest)[..., None]]
    figures.append(within.double().mean(-1, keepdim=True))
    return Rivals(leaders, ~take(repeats(heads), likeliest), torch.cat(figures, -1), chances[:, 0], gain)


def _summary(samples: Tensor, shaken: Tensor, in_units: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the median of some samples, and the interval of their shaken twins, which is made to hold it."""
    ends = [shaken.quantile(level, dim=-1) for level in (0.025, 0.975)]
    figures = in_units(torch.stack([quantile(samples), *ends], -1))
    return torch.stack([figures[..., 0], *figures.aminmax(dim=-1)], -1)
