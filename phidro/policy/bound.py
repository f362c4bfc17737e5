"""One confidence bound for several goals and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import softplus

from phidro.batches import folded
from phidro.gp import GP
from phidro.policy.task import Task
from phidro.space import Region, Score

DOUBT = 0.1  # the chance of breaking a limit from which a recommendation is marked down steeply
CAUTION = NormalDist().inv_cdf(1 - DOUBT)  # the same in standard deviations
# The least uncertainty of a limit's value, in standard deviations of its outcome. An ascent starts with the larger
# ones, which leave a softer wall to slide along.
BLURS = (0.1, 0.02, 0.002)
_STEPS_ALONG_A_WALL = 12  # at each of them


@dataclass(frozen=True)
class Tradeoff:
    """A ray through the goals' values. The furthest point along it is on the Pareto front, even a concave one."""

    origin: Tensor  # (S, 1, k)
    direction: Tensor

    @classmethod
    def together(cls, rays: Sequence["Tradeoff"]) -> "Tradeoff":
        """Return the rays of one study along the leading axis."""
        return cls(torch.cat([ray.origin for ray in rays]), torch.cat([ray.direction for ray in rays]))

    def __call__(self, goals: Tensor) -> Tensor:
        """``(S, B, k)`` gives ``(S, B)``: a smooth least progress, and a little of the rest to break ties."""
        progress = (goals - self.origin) / self.direction
        return self.direction.amin(-1) * -(-50 * progress).logsumexp(-1) / 50 + 0.002 * goals.sum(-1)


@torch.no_grad()
def tradeoffs(task: Task, gps: Sequence[GP], tried: Tensor, n: int) -> list[Tradeoff]:
    """Return n rays that spread over the front of some decisions. The first k favour one goal each."""
    goals, feasible = task.judge(ScalarisedBound(task, gps).values(tried[:, -256:]))
    front, k = undominated(goals, feasible | ~feasible.any(-1, keepdim=True))[..., None], task.n_goals
    low, high = goals.where(front, torch.inf).amin(1, True), goals.where(front, -torch.inf).amax(1, True)
    span = (high - low).clamp(min=0.25)
    cuts = torch.quasirandom.SobolEngine(k - 1).fast_forward(1).draw(max(n - k, 1), dtype=torch.float64).sort().values
    shares = cuts.diff(prepend=0 * cuts[:, :1], append=cuts[:, :1] ** 0).to(goals)
    alone = [Tradeoff(low - 100 * (1 - one), span) for one in torch.eye(k).to(goals)]
    return [*alone, *(Tradeoff(low + its * span, span) for its in shares)][:n]


def undominated(goals: Tensor, feasible: Tensor) -> Tensor:
    """Return whether each of ``(S, M, k)`` is feasible and beaten by no other that is. Of equals, the first wins."""
    leads = goals[:, None] - goals[:, :, None]
    earlier = torch.ones_like(leads[..., 0], dtype=torch.bool).tril_(-1)
    beaten = (leads >= 0).all(-1) & ((leads > 0).any(-1) | earlier) & feasible[:, None]
    return feasible & ~beaten.any(-1)


def wall(sureness: Tensor) -> Tensor:
    """Return what a limit costs that is met by so many standard deviations more than is asked.

    It is nothing well inside, and soon more than any goal can gain. Far outside it still slopes towards the inside.
    """
    return 6 * softplus(-sureness, beta=8).log1p()


@dataclass
class ScalarisedBound(Score):
    """The goals' upper bounds or, with no ``beta``, their predicted values, less a wall for each limit.

    A limit must be met by ``caution`` standard deviations, which may be negative. ``gps`` has one GP per outcome.
    With several ``blurs``, a search ends by following the walls.
    """

    task: Task
    gps: Sequence[GP]
    tradeoff: Tradeoff | None = None
    beta: float | Tensor | None = None
    caution: float = 0.0
    blurs: tuple[float, ...] = BLURS
    steps: int = 0

    def __post_init__(self) -> None:
        self._studies = len(self.task.ball.balls)
        searches = 1 if self.tradeoff is None else len(self.tradeoff.origin) // self._studies
        self.block_size = max(min(gp.block_size for gp in self.gps) // searches, 1)
        self.steps = max(self.steps, _STEPS_ALONG_A_WALL * self.task.has_limits * (len(self.blurs) > 1))

    def function(self, x: Tensor) -> Tensor:  # type: ignore[override]
        parts = [self._of(x, place) for place in range(len(self.task.objectives))]
        goals = [value for value, _ in parts[: self.task.n_goals]]
        total = goals[0] if self.tradeoff is None else self.tradeoff(torch.stack(goals, -1))
        for limit, (value, deviation) in list(zip(self.task.objectives, parts, strict=True))[self.task.n_goals :]:
            total = total - wall((value - limit.floor[:, None]) / (deviation + self.blurs[-1]))
        return total

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        for blur in self.blurs if self.task.has_limits else self.blurs[-1:]:
            starts = Score.ascend(replace(self, blurs=(blur,)), starts, region)
        return starts

    def values(self, x: Tensor) -> Tensor:
        """Return the value of each objective, ``(S, B, objectives)``. A limit's is already moved by its caution."""
        return torch.stack([self._of(x, place)[0] for place in range(len(self.task.objectives))], -1)

    def _of(self, x: Tensor, place: int) -> tuple[Tensor, Tensor | float]:
        scaled, ball = self.task.objectives[place], self.task.balls[place]
        gp, shape, x = self.gps[scaled.model], x.shape[:2], folded(x, self._studies)
        if scaled.objective.is_limit:
            value, deviation = (each.view(shape) for each in scaled.estimate(gp, ball, x, 1.0))
            return value - self.caution * deviation, deviation
        if self.beta is None:
            return scaled.value(gp.typical(x), ball).view(shape), 0.0
        return torch.add(*scaled.estimate(gp, ball, x, self.beta)).view(shape), 0.0
