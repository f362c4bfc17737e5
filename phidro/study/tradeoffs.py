"""One score for several goals and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP
from phidro.memory import map_blocks
from phidro.space import Region, Score
from phidro.study.outcomes import Aim

# The least uncertainty of a limit's value, in standard deviations of its outcome. An ascent starts with the larger
# ones, which leave a softer wall to slide along.
BLURS = (0.1, 0.02, 0.002)


@dataclass(frozen=True)
class Tradeoff:
    """A ray through the goals' values. The furthest point along it is on the Pareto front, even a concave one."""

    origin: Tensor
    direction: Tensor

    def __call__(self, objectives: Tensor) -> Tensor:
        """``(..., k)`` gives ``(...)``: a smooth least progress, and a little of the rest to break ties."""
        progress = (objectives - self.origin) / self.direction
        return self.direction.min() * -(-50 * progress).logsumexp(-1) / 50 + 0.002 * objectives.sum(-1)


def tradeoffs(front: Tensor, n: int) -> list[Tradeoff]:
    """Return rays that spread over the values of a known front, ``(M, k)``. The first k favour one goal each."""
    (low, high), k = front.aminmax(dim=0), front.shape[-1]
    span = (high - low).clamp(min=0.25)
    cuts = torch.quasirandom.SobolEngine(k - 1).fast_forward(1).draw(max(n - k, 1), dtype=torch.float64).sort().values
    shares = cuts.diff(prepend=0 * cuts[:, :1], append=cuts[:, :1] ** 0).to(front)
    alone = [Tradeoff(low - 100 * (1 - one), span) for one in torch.eye(k).to(front)]
    return [*alone, *(Tradeoff(low + its * span, span) for its in shares)][:n]


def wall(sureness: Tensor) -> Tensor:
    """Return what a limit costs that is met by so many standard deviations more than is asked.

    It is nothing well inside, and soon more than any goal can gain. Far outside it still slopes towards the inside.
    """
    return 6 * softplus(-sureness, beta=8).log1p()


@dataclass
class Combined(Score):
    """The goals' predicted values, or with ``beta`` their upper bounds, less a wall for each limit.

    A limit must be met by ``caution`` standard deviations, which may be negative. All but the models are by aim.
    """

    aims: Sequence[Aim]
    balls: Sequence[AmbiguitySet]
    gps: Sequence[ContextGP]
    tradeoff: Tradeoff | None
    beta: float
    caution: float
    blur: float = BLURS[-1]

    def __call__(self, X: Tensor) -> Tensor:
        return map_blocks(self._score, X[:, 0], min(gp.block_size for gp in self.gps))

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        for blur in BLURS if self.aims[-1].wish.is_limit else [self.blur]:
            starts = Score.ascend(replace(self, blur=blur), starts, region)
        return starts

    def values(self, x: Tensor) -> Tensor:
        """Return the value of each aim, ``(B, aims)``. That of a limit is already moved by its caution."""
        return torch.stack([value for value, _ in map(partial(self._of, x), self.aims, self.balls)], -1)

    def _score(self, x: Tensor) -> Tensor:
        objectives, costs = [], []
        for aim, ball in zip(self.aims, self.balls, strict=True):
            value, deviation = self._of(x, aim, ball)
            if deviation is None:
                objectives.append(value)
            else:
                costs.append(wall((value - aim.floor) / (deviation + self.blur)))
        total = objectives[0] if self.tradeoff is None else self.tradeoff(torch.stack(objectives, -1))
        return total - sum(costs) if costs else total

    def _of(self, x: Tensor, aim: Aim, ball: AmbiguitySet) -> tuple[Tensor, Tensor | None]:
        gp = self.gps[aim.model]
        if aim.wish.is_limit:
            value, deviation = aim.estimate(gp, ball, x, 1.0)
            return value - self.caution * deviation, deviation
        return torch.add(*aim.estimate(gp, ball, x, self.beta)) if self.beta else aim.value(gp.typical(x), ball), None
