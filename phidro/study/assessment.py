"""What can be said about a decision: its figures, its rivals and the reasons for doubt."""

from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, reachable
from phidro.kernels import largest_differences
from phidro.space import Row, distinct
from phidro.study.adviser import RIVALS_APART, Adviser
from phidro.study.history import ROUNDING, Ledger
from phidro.study.recommendation import Forecast, Leader, Recommendation
from phidro.study.reference import WeightedContexts
from phidro.study.value import Value, coupled, quantile

_LEADERS = 5
_SURE = 0.95  # the chance that no decision is better by more than the possible gain


class Assessor:
    """``reference`` has the contexts of the adviser's ball. In ``whole``'s, no level stands for others.

    While it is too ``early``, the model cannot tell what further experiments could add.
    """

    def __init__(
        self,
        adviser: Adviser,
        ledger: Ledger,
        reference: WeightedContexts,
        whole: Callable[[], tuple[AmbiguitySet, WeightedContexts]],
        suspects: list[int],
        early: bool,
    ) -> None:
        self.adviser, self.belief, self.ledger = adviser, adviser.belief, ledger
        self.reference, self.whole, self.suspects, self.early = reference, whole, suspects, early

    @torch.no_grad()
    def assess(self, parameters: Row) -> Recommendation:
        belief, ball, contexts = self.belief, self.adviser.balls[0], self._contexts()
        x, aim = self.ledger.decisions.encode([parameters])[0].to(ball.contexts), belief.aims[0]
        forecasts, feasible = self._forecasts(x)
        expected = belief.results.possible(self.adviser.judge(ball.contexts)[0].mean(x[None])[0])
        radius = belief.ball.radius if belief.goal_radius is None else belief.goal_radius  # type: ignore[attr-defined]
        if self.reference.alike:
            ball, reference = self.whole()
            ball, contexts = ball.with_radius(radius), reference.rows
            expected = expected[self.reference.stand_ins(contexts)]
        leaders, gain = self._rivals(x, parameters, forecasts[0], feasible) if belief.n_goals == 1 else ([], None)
        return Recommendation(
            parameters=parameters,
            value=forecasts[0].value,
            interval=forecasts[0].interval,
            mean=forecasts[0].mean,
            mean_interval=forecasts[0].mean_interval,
            contexts=[dict(row) for row in contexts],
            weights=ball.worst_case(aim.by_context(expected)).weights.tolist(),
            reference_weights=ball.weights.tolist(),
            outcomes=belief.results.in_units(expected).tolist(),
            failure_risk=0.0 if belief.failures is None else belief.failures.risk(x[None]).item(),
            suspects=list(self.suspects),
            untested=self.ledger.untested(list(compress(contexts, reachable(ball).tolist()))),
            radius=radius,
            runs=self._runs(x),
            forecasts=forecasts,
            probability_feasible=feasible,
            leaders=leaders,
            probability_best=leaders[0].probability_best if leaders else None,
            possible_gain=None if self.early or feasible < 0.5 else gain,
        )

    def _forecasts(self, x: Tensor) -> tuple[list[Forecast], float]:
        """Return them with the chance that all the limits hold."""

        def figures(value: Value) -> tuple[Tensor, list[Tensor]]:
            outcomes = value.outcomes(x[None])
            return value.of(outcomes)[0], [each[0] @ value.balls[0].weights.double() for each in outcomes]

        (values, means), (doubted_values, doubted_means) = figures(self.adviser.value), figures(self.adviser.doubt)
        forecasts = []
        for place, aim in enumerate(self.belief.aims):
            mean = _summary(means[aim.model], doubted_means[aim.model], self.belief.outcomes[aim.model].in_units)
            chance = (values[:, place] >= aim.floor).double().mean().item() if aim.wish.is_limit else None
            value = _summary(values[:, place], doubted_values[:, place], aim.in_units)
            forecasts.append(Forecast(*aim.wish, *value, *mean, chance))
        return forecasts, self.belief.goals.judge(values)[1].double().mean().item()

    def _rivals(self, x: Tensor, parameters: Row, own: Forecast, chance: float) -> tuple[list[Leader], float]:
        """Return the leaders and the possible gain. A rival counts in the samples in which it meets the limits."""
        adviser, belief, aim = self.adviser, self.belief, self.belief.aims[0]
        decisions = adviser.contenders(x)
        samples = coupled(adviser.doubt.samples(decisions), decisions, belief.aims, adviser.guides, adviser.balls)
        objectives, feasible = belief.goals.judge(samples)
        best = objectives[..., 0].where(feasible, -torch.inf).amax(0)
        winners = (feasible & (objectives[..., 0] >= best - 1e-9)).to(best)  # several can tie at the end of a range
        gain = (best - objectives[0, :, 0]).clamp(min=0).quantile(_SURE).item() * abs(aim.scale)
        wins = (winners / winners.sum(0).clamp(min=1)).mean(-1)

        apart = 0 if belief.domain.is_enumerated else RIVALS_APART
        order = quantile(objectives[..., 0]).argsort(descending=True)  # among those that never win
        order = order[wins[order].argsort(descending=True, stable=True)]
        heads = distinct(decisions[:1], decisions[order], apart, len(decisions))
        gaps = largest_differences(heads, decisions)
        chances = torch.zeros_like(heads[:, 0]).index_add_(0, gaps.argmin(0), wins)
        leaders = [Leader(parameters, own.value, own.interval, chances[0].item(), chance, self._runs(x))]
        for head in (1 + chances[1:].argsort(descending=True, stable=True)[: _LEADERS - 1]).tolist():
            rival, doubts = heads[head], objectives[gaps[head].argmin(), :, 0]
            values, within = belief.goals.judge(adviser.value.samples(rival[None])[0])
            figures = *_summary(values[:, 0], doubts, aim.in_units), chances[head].item(), within.double().mean().item()
            leaders.append(Leader(belief.domain.decode(rival), *figures, self._runs(rival)))
        return leaders, gain

    def _runs(self, x: Tensor) -> int:
        space = self.ledger.decisions
        slack = torch.full_like(x, ROUNDING)
        slack[space.discrete_columns if not self.belief.domain.is_enumerated else slice(None)] = 1e-9
        return int(((space.encode(self.ledger.finished).to(x) - x).abs() <= slack).all(-1).sum())

    def _contexts(self) -> list[Row]:
        """Return the plain form of the contexts of the method's set, which need not be those of the study's ball."""
        if self.belief.noise:
            return self.belief.noise.rows(self.reference.rows)
        known = dict(zip(map(tuple, self.belief.ball.contexts.tolist()), self.reference.rows, strict=True))
        contexts = self.adviser.balls[0].contexts
        return [known.get(tuple(c.tolist())) or self.ledger.contexts.decode(c[None])[0] for c in contexts]


def _summary(
    samples: Tensor, doubts: Tensor, in_units: Callable[[Tensor], Tensor]
) -> tuple[float, tuple[float, float]]:
    """Return the median of some samples, and the interval of their shaken twins, which is made to hold it."""
    centre, *ends = in_units(
        torch.cat([quantile(samples)[None], doubts.quantile(doubts.new_tensor([0.025, 0.975]))])
    ).tolist()
    return centre, (min(centre, *ends), max(centre, *ends))
