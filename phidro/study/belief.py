"""What a study believes after its rows so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from botorch.models.model import Model
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP, Layout, Regression, bind, bind_members
from phidro.models.goals import Goals
from phidro.space import Domain, Score
from phidro.study.failures import Failures
from phidro.study.method import Method
from phidro.study.noise import InputNoise
from phidro.study.outcomes import Aim
from phidro.study.results import Results
from phidro.study.tradeoffs import Combined, Tradeoff, tradeoffs


@dataclass(frozen=True)
class Belief:
    """The results, what is wanted of them, any failures, the ball of the contexts, and any imagined experiments."""

    domain: Domain
    outcomes: list[Results]  # that of the first goal comes first
    goals: Goals
    aims: list[Aim]  # one for each row of the goals
    ball: AmbiguitySet
    failures: Failures | None
    noise: InputNoise | None
    goal_radius: float | None = None  # if the goals have another one than the limits
    imagined: tuple[list[Model | Regression], Tensor] | None = None  # the models that have seen them, and their points

    @property
    def results(self) -> Results:
        """Those of the first goal."""
        return self.outcomes[0]

    @property
    def method(self) -> Method:
        return self.results.method

    @property
    def n_goals(self) -> int:
        return len(self.goals.objectives)

    @property
    def models(self) -> Sequence[Model | Regression]:
        """For each outcome a BoTorch model, unless both it and the rule are the default ones."""
        if self.imagined is not None:
            return self.imagined[0]
        default = self.method._has_default_model and self.method._has_default_rule
        return [results.likeliest if default else results.model for results in self.outcomes]

    @cached_property
    def points(self) -> Tensor:
        return self.results.points if self.imagined is None else torch.cat([self.results.points, self.imagined[1]])

    def ambiguity(self, radius: float | None = None) -> AmbiguitySet:
        """Return the method's adversary, for the study's radius or another."""
        ball = self.ball if radius is None else self.ball.with_radius(radius)
        return self.noise.widened(ball) if self.noise else self.method.ambiguity(ball, len(self.results.points))

    def balls(self, radius: float | None = None) -> list[AmbiguitySet]:
        """Return the adversary of each aim. Another radius is that of the goals alone."""
        of_goals = self.ambiguity(radius := self.goal_radius if radius is None else radius)
        of_limits = of_goals if radius is None or len(self.aims) == self.n_goals else self.ambiguity()
        return [of_limits if aim.wish.is_limit else of_goals for aim in self.aims]

    def layout(self, contexts: Tensor) -> Layout:
        """Return the layout of some of an adversary's contexts."""
        if self.noise is None:
            return Layout.of(self.results.decisions, contexts)
        return self.noise.layout(Layout.of(self.results.decisions, self.ball.contexts), contexts)

    def gps(self, contexts: Tensor) -> list[ContextGP]:
        """Return the model of each outcome in some of an adversary's contexts."""
        layout = self.layout(contexts)
        return [
            bind_members([each], layout) if isinstance(each, Regression) else bind(each, layout) for each in self.models
        ]

    def fantasize(self, points: Tensor) -> Self:
        """Return the belief once experiments at the given (x, c) have turned out as expected."""
        every = points if self.imagined is None else torch.cat([self.imagined[1], points])
        pairs = zip(self.outcomes, self.models, strict=True)
        return replace(self, imagined=([results.imagining(model, points, every) for results, model in pairs], every))

    @torch.no_grad()
    def tradeoffs(self, gps: list[ContextGP], balls: list[AmbiguitySet], n: int) -> list[Tradeoff]:
        """Return n ways to weigh several goals, spread over the front of the decisions that were tried."""
        tried = self.points[-256:, : self.domain.space.width]
        objectives, feasible = self.goals.judge(Combined(self.aims, balls, gps, None, 0, 0).values(tried))
        return tradeoffs(objectives[self.goals.undominated(objectives, feasible | ~feasible.any())], n)

    def cautious(self, score: Score, like: Score, exploring: bool) -> Score:
        """Return the score, marked down where experiments fail. ``like`` is the same or a cheaper one on its scale."""
        if self.failures is None:
            return score
        return self.failures.cautious(score, like.at(self.failures.worked).median(), exploring)

    def score(self, function: Any) -> Score:
        """Return an acquisition function as a score, for the model as it is now."""
        return function.pinned(self.results.decisions) if hasattr(function, "pinned") else Score(function)

    def rank(self, score: Score, exploring: bool) -> Tensor:
        """Return allowed decisions, best first."""
        known, score = self.points[:, : self.domain.space.width], self.cautious(score, score, exploring)
        return self.domain.rank(score, known, self.method.raw_samples, self.method.num_restarts)
