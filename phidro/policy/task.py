"""What a batch of studies wants: its objectives, the decisions that it may make, and its adversary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from phidro.ambiguity import Balls
from phidro.batches import by_study
from phidro.criteria import PairwiseKnowledgeGradient, average_parts, expectation, standard_deviation
from phidro.gp import GP
from phidro.space import Search
from phidro.surrogate.base import Cells, Observations

Kind = Literal["maximize", "minimize", "target", "at_least", "at_most"]


class Objective(NamedTuple):
    """A goal or a target of one outcome, or an outcome constraint (a limit), in its own units."""

    outcome: str
    kind: Kind
    number: float | None

    @property
    def is_limit(self) -> bool:
        return self.kind in ("at_least", "at_most")

    @property
    def sign(self) -> int:
        return -1 if self.kind in ("minimize", "at_most") else 1


@dataclass(frozen=True, eq=False)
class ScaledObjective:
    """An objective as a value to raise, for the targets y of its outcome's model."""

    objective: Objective
    model: int  # the position of that model
    observations: Observations
    slack: Tensor | float = 0.0  # by which a search tightens a limit

    @property
    def sign(self) -> int:
        """That of y in the value."""
        return self.objective.sign * self.observations.sign

    @cached_property
    def target(self) -> Tensor | None:
        return self._scaled(self.objective.number) if self.objective.kind == "target" else None

    @cached_property
    def floor(self) -> Tensor:
        """The least value that meets a limit, ``(S,)``."""
        return self.sign * self._scaled(self.objective.number) + self.slack

    def by_context(self, y: Tensor) -> Tensor:
        """Return what the adversary lowers the expectation of."""
        return -(y - by_study(self.target, y)).square() if self.target is not None else y if self.sign > 0 else -y

    def value(self, y: Tensor, ball: Balls) -> Tensor:
        """Return the value of targets in every context, ``(S, ..., n)``."""
        least = ball.worst_case(self.by_context(y)).value
        return least if self.target is None else -standard_deviation(least)

    def estimate(self, gp: GP, ball: Balls, x: Tensor, beta: float | Tensor) -> tuple[Tensor, Tensor]:
        """Return the value of the predictions at ``(S, B, d_x)``, and what sqrt(beta) standard deviations could add."""
        if self.target is None:
            return average_parts(gp, ball, x, beta, self.sign > 0)[:2]
        mean, variance = gp.marginals(x)
        return self.value(mean, ball), standard_deviation(beta * expectation(variance, ball))

    def linearised(self, gp: GP, ball: Balls, x: Tensor) -> PairwiseKnowledgeGradient:
        """Return the values at x, and the weights by which they follow the outcome in each context."""
        pairs = PairwiseKnowledgeGradient.of(gp, ball, x, self.by_context, hedged=True)
        if self.target is None:
            return pairs
        miss = standard_deviation(pairs.values)
        return replace(pairs, values=-miss, weights=pairs.weights / (2 * miss[..., None] + 1e-6))

    def possible(self, value: Tensor) -> Tensor:
        """Return the nearest values that the objective can have."""
        return self.sign * self.observations.possible(self.sign * value) if self.target is None else value.clamp(max=0)

    def in_units(self, value: Tensor) -> Tensor:
        if self.target is None:
            return self.observations.in_units(self.sign * value)
        return -by_study(self.scale, value) * value

    def of_units(self, number: float) -> Tensor:
        return self.sign * self._scaled(number) if self.target is None else -number / self.scale

    @property
    def scale(self) -> Tensor:
        """The size of a unit of value, in those of the outcome."""
        return self.observations.on_device.scale.abs()

    def _scaled(self, number: float | None) -> Tensor:
        assert number is not None
        return (number - self.observations.on_device.level) / self.observations.on_device.scale


@dataclass(frozen=True, eq=False)
class Task:
    """The search has the domain and the studies' random numbers."""

    search: Search
    objectives: list[ScaledObjective]  # the goals, and then the limits
    ball: Balls  # the studies' own, among whose contexts experiments are chosen
    adversary: Callable[[float | None], Balls]  # gives the method's sets, at the studies' radius or another
    chooses_contexts: bool
    errors: Tensor | None = None  # (K, d_x), by which a decision may be off in use; the adversary reweighs them too
    probes: Tensor | None = None  # such errors at which to consider running an experiment, the first being 0
    goal_radius: float | None = None  # if the goals have another one than the limits

    @cached_property
    def n_goals(self) -> int:
        return sum(not each.objective.is_limit for each in self.objectives)

    @property
    def has_limits(self) -> bool:
        return self.n_goals < len(self.objectives)

    @cached_property
    def balls(self) -> list[Balls]:
        """The adversary of each objective."""
        return [self.adversary(None if each.objective.is_limit else self.goal_radius) for each in self.objectives]

    @property
    def limits(self) -> list[tuple[ScaledObjective, Balls]]:
        """Each with its adversary."""
        return list(zip(self.objectives, self.balls, strict=True))[self.n_goals :]

    @property
    def cells(self) -> Cells:
        return Cells(self.balls[0].contexts) if self.errors is None else Cells(self.ball.contexts, self.errors)

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the goals' part of ``(S, ..., objectives)``, and by how much each limit is met."""
        goals, limits = values.tensor_split([self.n_goals], -1)
        floors = [by_study(each.floor, values) for each in self.objectives[self.n_goals :]]
        return goals, limits - torch.cat(floors, -1) if floors else limits

    def judge(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the goals' values, and whether all the limits hold."""
        goals, margins = self.split(values)
        return goals, (margins >= 0).all(-1)
