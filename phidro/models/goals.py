"""Several objectives and limits as linear goals to raise, each against an adversary of its own."""

from dataclasses import dataclass
from typing import Self

import torch
from botorch.utils.multi_objective.pareto import is_non_dominated
from torch import Tensor

Limits = tuple[Tensor, Tensor]  # rows, (k, m), and floors, (k,), which ask for rows @ outcomes >= floors


@dataclass(frozen=True)
class Goals:
    """Maximise ``objectives @ y`` subject to ``bounded @ y >= floors``, where y is the m standardised outcomes.

    The value of each row is its least expectation. So a weighted sum is taken before the worst case, and an outcome
    that is bounded on both sides is pushed down for one bound and up for the other.
    """

    objectives: Tensor  # (n_objectives, m)
    thresholds: Tensor  # (n_objectives,), NaN where there is none
    bounded: Tensor  # (n_limits, m)
    floors: Tensor  # (n_limits,)

    @classmethod
    def standardised(
        cls, objectives: Tensor, limits: Limits, level: Tensor, scale: Tensor, thresholds: Limits | None = None
    ) -> Self:
        """Return goals that are given in the units of the outcomes, which are level + scale * y."""

        def restated(rows: Tensor, floors: Tensor) -> Limits:
            lengths = (rows * scale).norm(dim=-1)
            return rows * scale / lengths[:, None], (floors - rows @ level) / lengths

        objectives, _ = restated(objectives, objectives[:, 0])
        least = torch.full_like(objectives[:, 0], torch.nan)
        for row, floor in zip(*restated(*thresholds), strict=True) if thresholds else ():
            least[objectives @ row > 0] = floor
        return cls(objectives, least, *restated(*limits))

    @property
    def rows(self) -> Tensor:
        """The objectives, then what the limits bound."""
        return torch.cat([self.objectives, self.bounded])

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objectives among values of the ``rows``, and by how much each limit is met."""
        return values[..., : len(self.objectives)], values[..., len(self.objectives) :] - self.floors

    def judge(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objectives, and whether all the limits hold."""
        objectives, margins = self.split(values)
        return objectives, (margins >= 0).all(-1)

    def undominated(self, objectives: Tensor, feasible: Tensor) -> Tensor:
        """Return the positions of the feasible points that reach the thresholds, and that no other one beats."""
        [allowed] = (feasible & ~(objectives < self.thresholds).any(-1)).nonzero(as_tuple=True)
        return allowed[is_non_dominated(objectives[allowed])]
