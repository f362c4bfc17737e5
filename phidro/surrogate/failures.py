"""The chance that an experiment fails, as a function of the decision and the context."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from phidro.ambiguity import Balls
from phidro.batches import flagged_last
from phidro.gp.batched import BatchedGP
from phidro.space import Score
from phidro.surrogate.base import Cells, Observations
from phidro.surrogate.default import DefaultPosterior

_LIKELY = 0.25  # a greater risk is recommended only if no decision is safer


@dataclass(frozen=True)
class Failures:
    """A Matérn 1/2 GP of 1 for each experiment that failed and 0 for each that worked.

    Between the last decision that worked and the first that failed, its mean rises in a line, as does the chance of
    being past an edge that could lie anywhere between them. Failures that follow no pattern become its noise.
    """

    labels: Observations
    gp: BatchedGP
    ball: Balls
    worked: Tensor  # (S, k, d_x), the latest decisions that did
    count: int  # of the failures

    @classmethod
    def fit(cls, labels: Observations, count: int, ball: Balls) -> Self:
        """``labels`` has the rows that worked, and then ``count`` that failed."""
        gp = DefaultPosterior(labels, smoothnesses=(0.5,), warped=False).bind(Cells(ball.contexts))
        return cls(labels, gp, ball, labels.on_device.points[:, :-count, : labels.prior.d_x][:, -256:], count)

    def by_context(self, x: Tensor) -> Tensor:
        """Return the chance of failing in each context: ``(S, B, d_x)`` gives ``(S, B, n)``."""
        return self.labels.in_units(self.gp.mean(x))

    def risk(self, x: Tensor) -> Tensor:
        """Return the chance of failing under the distribution of contexts that makes it greatest, ``(S, B)``."""
        return self.ball.worst_case(self.by_context(x), maximize=False).value

    @cached_property
    def least(self) -> Tensor:
        """The least risk of a decision that worked."""
        return self.risk(self.worked).amin(-1, keepdim=True)

    def is_safe(self, x: Tensor) -> Tensor:
        """Return whether each decision is not clearly riskier than one that worked."""
        return self.risk(x) - self.least <= _LIKELY

    def safe_first(self, x: Tensor) -> Tensor:
        """Return decisions in their order, but for those that are not safe."""
        return flagged_last(x, ~self.is_safe(x))

    def cautious(self, score: Score, typical: Tensor, exploring: bool) -> Score:
        """Return the score less risk * (its lead over a typical decision that worked + 1).

        A decision that is sure to fail thus scores 1, a standard deviation of the outcome, below the typical one.
        Only the risk that a better decision could avoid counts. An experiment is given the benefit of the doubt,
        the more so while failures are few enough to be accidents. A recommendation is not.
        """
        least, scale = self.least, self.labels.on_device.scale[:, None]

        def marked_down(x: Tensor) -> Tensor:
            value = score(x)
            risk, barrier = self.risk(x), torch.zeros_like(value)
            if exploring:
                variance = self.gp.variance_of_average(x, self.ball.weights[:, None].expand(-1, x.shape[1], -1))
                risk = risk - scale * variance.clamp(min=1e-12).sqrt() - 0.5 / (1 + self.count)
            else:
                barrier = 100 * (risk - least.clamp(min=_LIKELY)).clamp(min=0)
            risk = ((risk - least) / (1 - least).clamp(min=1e-6)).clamp(0, 1)
            if exploring:  # a small risk is worth taking, to find the edge
                risk = risk**4 / (risk**4 + (1 - risk) ** 4)
            return value - risk * ((value - typical).clamp(min=0) + 1) - barrier

        return score.through(marked_down)
