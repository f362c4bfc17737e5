"""What a study believes after its rows so far, and the decisions that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from phidro.acquisition import DualUpperConfidenceBound
from phidro.ambiguity import AmbiguitySet, PhiBall
from phidro.models import ContextPosterior
from phidro.space import Space
from phidro.space.parameters import Categorical
from phidro.study.failures import Cautious
from phidro.study.method import Method
from phidro.study.search import ranked_candidates
from phidro.study.surrogate import Surrogate

_LEADERS = 6
_APART = 0.05  # of a parameter's range; nearer winners are one choice
_RIVALS = 3
_RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak


@dataclass(frozen=True)
class Belief:
    """A fitted model, the ball to be robust against, and ``failed``, the encoded decisions of failed experiments."""

    space: Space
    method: Method
    surrogate: Surrogate
    ball: PhiBall
    failed: Tensor

    def ambiguity(self, radius: float | None = None) -> AmbiguitySet:
        """Return the method's adversary, for the study's radius or another."""
        return self.method.ambiguity(self.ball if radius is None else self._ball(radius), len(self.surrogate.inputs))

    def ranked(self, acquisition: AcquisitionFunction, believed: Surrogate | None = None) -> Tensor:
        """Return allowed decisions, best first. ``believed`` is the surrogate behind the function, if not this one."""
        if len(self.failed):
            exact = acquisition.exact if isinstance(acquisition, DualUpperConfidenceBound) else acquisition
            n_numeric = sum(not isinstance(kind, Categorical) for kind in self.space.parameters.values())
            acquisition = Cautious(exact, self.surrogate.inputs[:, : self.space.width], self.failed, n_numeric)
        known = (believed or self.surrogate).inputs[:, : self.space.width]
        return ranked_candidates(acquisition, self.space, known, self.method.raw_samples, self.method.num_restarts)

    def recommended(self, radius: float | None = None) -> Tensor:
        """Return allowed decisions, the one to recommend first."""
        return self.ranked(self.method.criterion(self.surrogate.model, self.ambiguity(radius)))

    def leaders(self, radii: Sequence[float]) -> Tensor:
        """Return the recommended decision, those that win at other radii and, if these are few, some runners-up."""
        ranked = self.recommended()
        kept = ranked[:1]
        for radius in radii:
            kept = _with_distinct(kept, self.recommended(radius)[:1], _APART, _LEADERS)
        return _with_distinct(kept, ranked, _RIVALS_APART, _RIVALS)

    @torch.no_grad()
    def worst_cases(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return the worst case of the posterior mean in the outcome's units, ``(len(decisions), len(radii))``."""
        route = ContextPosterior().route(self.surrogate.model, self.ball.contexts, decisions)
        balls = [self._ball(radius) for radius in radii]
        blocks = (route.mean(block) for block in decisions.split(route.block_size))
        values = torch.cat([torch.stack([ball.worst_case(means).value for ball in balls], -1) for means in blocks])
        return self.surrogate.level + self.surrogate.scale * values

    def _ball(self, radius: float) -> PhiBall:
        return PhiBall(self.ball.contexts, self.ball.divergence, radius, self.ball.weights)


def _with_distinct(kept: Tensor, candidates: Tensor, apart: float, most: int) -> Tensor:
    for x in candidates:
        if len(kept) < most and (kept - x).abs().amax(-1).min() > apart:
            kept = torch.cat([kept, x[None]])
    return kept
