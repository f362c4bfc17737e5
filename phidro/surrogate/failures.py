"""The chance that an experiment fails: a rate of accidents, and what the decision and the context add to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from phidro.ambiguity import Balls
from phidro.batches import best, best_first, flagged_last, folded, take
from phidro.gp.base import constant
from phidro.gp.batched import BatchedGP, BatchedRegression
from phidro.kernels import same
from phidro.space import Score
from phidro.surrogate.base import Observations
from phidro.surrogate.default import DefaultPosterior
from phidro.surrogate.prior import shared_prior

_LIKELY = 0.25  # a decision that is riskier by more than this than one that worked is not recommended
_DOOMED = 0.03  # the chance, before it is run, that a decision always fails although those around it work
_LUCK = 2.5  # standard errors by which the share of failures may differ from its rate through luck alone


class Accidents(NamedTuple):
    """The failures that have nothing to do with the conditions, beside a Matérn 1/2 GP of 1 for each failed row.

    Between the last decision that worked and the first that failed, the mean of that GP rises in a line, as does the
    chance of being past an edge that could lie anywhere between them.
    """

    regression: BatchedRegression
    rate: Tensor  # (S, 1)
    beyond: Tensor  # (S, N), the share of each row's difference from that rate that luck does not explain

    @classmethod
    def among(cls, labels: Observations) -> Self:
        """``labels`` are 1 for each experiment that failed and 0 for each that worked."""
        labels = replace(labels, prior=shared_prior(labels.prior.inputs, of_chance=True))
        regression, targets = DefaultPosterior(labels, (0.5,), warped=False).regression, labels.on_device.targets
        failed, (misses, _) = labels.in_units(targets), regression.leave_one_out()
        patterned = misses.square().sum(-1, keepdim=True) < targets.square().sum(-1, keepdim=True)
        rate = _rate_of_safest(take(failed, best_first(misses - targets)), patterned)
        # A GP that passed through every row would see each failure alone, and luck could explain any one of them.
        noise = regression.noise.maximum((rate * (1 - rate) / labels.on_device.scale[:, None] ** 2)[..., None])
        regression = BatchedRegression.of(regression.kernel, regression.points, regression.targets, noise, None)
        smoother = regression.smoother()
        excess = (smoother @ (failed - rate)[..., None])[..., 0]
        by_luck = _LUCK**2 * rate * (1 - rate) * smoother.square().sum(-1)
        return cls(regression, rate, (1 - by_luck / excess.square().clamp(min=1e-300)).clamp(min=0))


def _rate_of_safest(failed: Tensor, patterned: Tensor) -> Tensor:
    """Return the share of failures among the first rows, which the other rows take for the safest.

    Accidents strike there as anywhere. It takes as many rows as give the lowest upper bound on their rate, or all if
    the rows predict each other no better than their mean does. One failure is not counted, since it may be the first
    sign of an edge.
    """
    failures, counts = failed.cumsum(-1), torch.ones_like(failed).cumsum(-1)
    share = (failures + 2) / (counts + 4)  # as in Agresti and Coull's interval
    last = best(-share - _LUCK * (share * (1 - share) / counts).sqrt()).where(patterned, failed.shape[1] - 1)
    return (take(failures, last) - 1).clamp(min=0) / (last + 1)


@dataclass(frozen=True)
class Failures:
    """The rate of accidents, plus a GP of the differences from it that luck does not explain.

    A GP smooths over a lone decision that always fails, so each decision's own record counts too.
    """

    labels: Observations
    rate: Tensor  # (S, 1)
    gp: BatchedGP
    ball: Balls
    worked: Tensor  # (S, k, d_x), the latest decisions that did
    failed: Tensor  # (S, F, d), the points at which runs did not

    @classmethod
    def fit(cls, labels: Observations, count: int, ball: Balls) -> Self:
        """``labels`` has the rows that worked, and then ``count`` that failed."""
        there, (regression, rate, beyond) = labels.on_device, Accidents.among(labels)
        differences = beyond * (labels.in_units(there.targets) - rate)
        gp = BatchedGP(replace(regression, targets=differences[..., None]), ball.contexts)
        return cls(
            labels, rate, gp, ball, there.points[:, :-count, : labels.prior.d_x][:, -256:], there.points[:, -count:]
        )

    def by_context(self, x: Tensor) -> Tensor:
        """Return the chance of failing in each context: ``(S, B, d_x)`` gives ``(S, B, n)``."""
        flat = folded(x, len(self.rate))
        chances = (self.rate[..., None] + self.gp.mean(flat)).clamp(0, 1)
        doomed = (same(flat, self.failed[..., : x.shape[-1]]) * self._doomed[:, None]).amax(-1, keepdim=True)
        return chances.maximum(doomed + (1 - doomed) * self.rate[..., None]).view(*x.shape[:2], -1)

    @constant
    def _doomed(self) -> Tensor:
        """The chance that the decision of each failed row always fails, ``(S, F)``, by Bayes' rule.

        If it does not, each of its failures was only as likely as one is for a good decision in the same context.
        """
        decisions, contexts = self.failed.tensor_split([self.worked.shape[-1]], -1)
        safest = take(self.worked, best(-self.gp.mean(self.worked).mean(-1)))
        usual = self.rate + BatchedGP(self.gp.regression, contexts).mean(safest)[:, 0].clamp(min=0)
        by_luck = (same(decisions, decisions).to(usual) @ usual.clamp(1e-9, 1).log()[..., None])[..., 0].exp()
        has_worked = same(decisions, self.labels.on_device.points[:, : -contexts.shape[1], : decisions.shape[-1]])
        return ~has_worked.any(-1) * _DOOMED / (_DOOMED + (1 - _DOOMED) * by_luck)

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
                risk = risk - scale * variance.clamp(min=1e-12).sqrt() - 0.5 / (1 + self.failed.shape[1])
            else:
                barrier = 100 * (risk - least - _LIKELY).clamp(min=0)
            risk = ((risk - least) / (1 - least).clamp(min=1e-6)).clamp(0, 1)
            if exploring:  # a small risk is worth taking, to find the edge
                risk = risk**4 / (risk**4 + (1 - risk) ** 4)
            return value - risk * ((value - typical).clamp(min=0) + 1) - barrier

        return score.through(marked_down)
