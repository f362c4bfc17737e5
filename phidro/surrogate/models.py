"""The models of a batch of studies together."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from phidro.gp import GP
from phidro.space import Score
from phidro.surrogate.base import Cells, Posterior
from phidro.surrogate.failures import Failures


@dataclass(frozen=True)
class Models:
    """A posterior for each outcome, that of the first goal first, and the model of any failures."""

    posteriors: list[Posterior]
    failures: Failures | None
    points: Tensor  # (S, N, d), those of the first posterior, and then any that are yet to be run

    @property
    def decisions(self) -> Tensor:
        """The decisions of the points."""
        return self.points[..., : self.posteriors[0].observations.prior.d_x]

    def bind(self, cells: Cells) -> list[GP]:
        return [posterior.bind(cells) for posterior in self.posteriors]

    def condition(self, points: Tensor) -> Self:
        """Return the models once experiments at ``(S, k, d)`` have turned out as expected."""
        posteriors = [posterior.condition(points) for posterior in self.posteriors]
        return replace(self, posteriors=posteriors, points=torch.cat([self.points, points], 1))

    def cautious(self, score: Score, exploring: bool, like: Score | None = None) -> Score:
        """Return the score, marked down where experiments fail. ``like`` is a cheaper one on the same scale."""
        if self.failures is None:
            return score
        ordered = (like or score).at(self.failures.worked).sort().values
        return self.failures.cautious(score, ordered[:, (ordered.shape[1] - 1) // 2, None], exploring)

    def is_safe(self, x: Tensor) -> Tensor:
        """Return whether each decision is not clearly likelier to fail than one that worked."""
        return torch.ones_like(x[..., 0], dtype=torch.bool) if self.failures is None else self.failures.is_safe(x)
