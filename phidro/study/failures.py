"""The chance that an experiment fails, as a function of the decision and the context."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP, Family, Input, Layout, bind_members
from phidro.space import Score
from phidro.study.history import Ledger

_LIKELY = 0.25  # a greater risk is recommended only if no decision is safer


@dataclass(frozen=True)
class Failures:
    """A Matérn 1/2 GP of 1 for each experiment that failed and 0 for each that worked.

    Between the last decision that worked and the first that failed, its mean rises in a line, as does the chance of
    being past an edge that could lie anywhere between them. Failures that follow no pattern become its noise.
    """

    gp: ContextGP
    ball: AmbiguitySet
    worked: Tensor  # the latest decisions that did
    level: float
    scale: float
    count: int  # of the failures

    @classmethod
    def fit(cls, inputs: list[Input], worked: Tensor, ledger: Ledger, ball: AmbiguitySet) -> Self:
        """Return the model of the whole points that worked and the ledger's failed rows."""
        # A context that was not recorded is taken from a random row that worked, so that it explains nothing.
        finished = ledger.finished
        donors = torch.randint(len(finished), (len(ledger.failed),), device="cpu").tolist()
        rows = [finished[donor] | row for donor, row in zip(donors, ledger.failed, strict=True)]
        failed = ledger.points(rows).to(worked)
        labels = torch.cat([torch.zeros_like(worked[:, 0]), torch.ones_like(failed[:, 0])])
        level, scale = labels.mean().item(), labels.std(correction=0).item()
        family = Family(inputs, torch.cat([worked, failed]), (labels - level) / scale, smoothness=0.5)
        decisions = worked[-256:, : -ball.contexts.shape[-1]]
        gp = bind_members([family.regression(family.mode().z)], Layout.of(decisions, ball.contexts))
        return cls(gp, ball, decisions, level, scale, len(failed))

    def by_context(self, x: Tensor) -> Tensor:
        """Return the chance of failing in each context: ``(B, d_x)`` gives ``(B, n)``."""
        return (self.level + self.scale * self.gp.mean(x)).clamp(0, 1)

    def risk(self, x: Tensor) -> Tensor:
        """Return the chance of failing under the distribution of contexts that makes it greatest, ``(B,)``."""
        return self.ball.worst_case(self.by_context(x), maximize=False).value

    @cached_property
    def least(self) -> Tensor:
        """The least risk of a decision that worked."""
        return self.risk(self.worked).min()

    def is_safe(self, x: Tensor) -> Tensor:
        """Return whether each decision is not clearly riskier than one that worked."""
        return (self.risk(x.to(self.worked)) - self.least <= _LIKELY).to(x.device)

    def safe_first(self, x: Tensor) -> Tensor:
        """Return decisions in their order, but for those that are not safe."""
        return x[(~self.is_safe(x)).int().argsort(stable=True)]

    def cautious(self, score: Score, typical: Tensor, exploring: bool) -> Score:
        """Return the score less risk * (its lead over a typical decision that worked + 1).

        A decision that is sure to fail thus scores 1, a standard deviation of the outcome, below the typical one.
        Only the risk that a better decision could avoid counts. An experiment is given the benefit of the doubt,
        the more so while failures are few enough to be accidents. A recommendation is not.
        """
        least = self.least

        def marked_down(X: Tensor) -> Tensor:
            x, value = X[:, 0], score(X)
            risk, barrier = self.risk(x), torch.zeros_like(value)
            if exploring:
                variance = self.gp.variance_of_average(x, self.ball.weights.expand(len(x), -1))
                risk = risk - self.scale * variance.clamp(min=1e-12).sqrt() - 0.5 / (1 + self.count)
            else:
                barrier = 100 * (risk - least.clamp(min=_LIKELY)).clamp(min=0)
            risk = ((risk - least) / (1 - least).clamp(min=1e-6)).clamp(0, 1)
            if exploring:  # a small risk is worth taking, to find the edge
                risk = risk**4 / (risk**4 + (1 - risk) ** 4)
            return value - risk * ((value - typical).clamp(min=0) + 1) - barrier

        return Score(marked_down)
