"""The ambiguity sets of many studies as one, with a leading axis."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from phidro.ambiguity.ball import AmbiguitySet, PhiBall, Response, Reweighting, reachable, worst_weights
from phidro.ambiguity.wasserstein import WassersteinBall
from phidro.divergences import WorstCase
from phidro.divergences.solve import minimum, solve_worst_case


class Balls:
    """Sets of equally many contexts, on one device. Values are ``(S, ..., n)``, and each study meets its own set."""

    def __init__(self, balls: Sequence[AmbiguitySet], device: torch.device) -> None:
        self.balls, self.device = balls, device
        self._contexts = torch.stack([ball.contexts for ball in balls]).double()
        self._weights = torch.stack([ball.weights for ball in balls]).double()
        self._same_weights = bool((self._weights == self._weights[:1]).all())
        self.radius: float = getattr(balls[0], "radius", 0.0)

    @property
    def work(self) -> int:
        """The cost of one worst case, if it is more than a few passes."""
        return getattr(self.first, "work", 0)

    @cached_property
    def contexts(self) -> Tensor:
        """``(S, n, d_c)``."""
        return self._contexts.to(self.device)

    @cached_property
    def weights(self) -> Tensor:
        """``(S, n)``."""
        return self._weights.to(self.device)

    @cached_property
    def reachable(self) -> Tensor:
        """``(S, n)``."""
        return torch.stack([reachable(ball) for ball in self.balls]).to(self.device)

    @cached_property
    def first(self) -> AmbiguitySet:
        """That of the first study, on the device."""
        return self._on_device(self.balls[0])

    def worst_case(self, values: Tensor, maximize: bool = True) -> Response:
        if len(self._distinct) == 1:
            answer = self.first.worst_case(values.flatten(0, -2), maximize)
            return Reweighting(answer.value.view(values.shape[:-1]), answer.weights.reshape(values.shape))
        answers = [ball.worst_case(its, maximize) for ball, its in zip(self._distinct, values, strict=True)]
        return Reweighting(torch.stack([a.value for a in answers]), torch.stack([a.weights for a in answers]))

    def _worst_weights(self, values: Tensor) -> Tensor:
        if len(self._distinct) == 1:
            return worst_weights(self.first, values.flatten(0, -2)).view(values.shape)
        return torch.stack([worst_weights(ball, its) for ball, its in zip(self._distinct, values, strict=True)])

    @cached_property
    def _distinct(self) -> list[AmbiguitySet]:
        """One set for all, if they are the same. Those of a study take their costs from their contexts."""
        same = self._same_weights and bool((self._contexts == self._contexts[:1]).all())
        if same and all(type(ball) is WassersteinBall for ball in self.balls):
            return [self.first]
        return [self.first, *map(self._on_device, self.balls[1:])]

    def _on_device(self, ball: AmbiguitySet) -> AmbiguitySet:
        ball = ball if ball.contexts.device == self.device else ball.to(self.device)
        return ball._for_search() if type(ball) is WassersteinBall else ball


class PhiBalls(Balls):
    """φ-balls of one divergence and radius, which one call of the solver serves."""

    def __init__(self, balls: Sequence[PhiBall], device: torch.device) -> None:
        super().__init__(balls, device)
        self.divergence = balls[0].divergence

    @cached_property
    def reachable(self) -> Tensor:
        return (self.weights > 0) | (self.divergence.reaches_zero_weights and self.radius > 0)

    def worst_case(self, values: Tensor, maximize: bool = True) -> WorstCase:
        return solve_worst_case(values, self._by_row(values), self.divergence, self.radius, maximize)

    def _worst_weights(self, values: Tensor) -> Tensor:
        return minimum(values, self._by_row(values), self.divergence, self.radius)[1]

    def _by_row(self, values: Tensor) -> Tensor:
        return self.weights[0] if self._same_weights else self.weights[:, *[None] * (values.ndim - 2)]


def stacked(balls: Sequence[AmbiguitySet], device: torch.device) -> Balls:
    """Return the sets of some studies. If they are φ-balls, they have one divergence and one radius."""
    return (PhiBalls if all(type(ball) is PhiBall for ball in balls) else Balls)(balls, device)  # type: ignore[arg-type]
