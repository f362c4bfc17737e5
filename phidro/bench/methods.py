"""The default method and its baselines. Each swaps parts of ``Method``; none has a loop of its own."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from pydantic import Field, PositiveInt
from torch import Tensor

from phidro.acquisition import (
    ContextAcquisition,
    DualUpperConfidenceBound,
    RobustAverageConfidenceBound,
    RobustPosteriorMean,
    RobustUpperConfidenceBound,
)
from phidro.ambiguity import AmbiguitySet, Ball, MMDBall, PhiBall, PhiBalls, data_driven_mmd_radius
from phidro.batches import batchable
from phidro.criteria import BETA, expectation, standard_deviation
from phidro.divergences import as_divergence
from phidro.gp import ContextGP, Layout, bind
from phidro.space import Score
from phidro.study import Method
from phidro.study.method import NUM_RESTARTS, RAW_SAMPLES
from phidro.surrogate.default import DefaultSurrogate

Width = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@batchable
class ClosedForm(ContextAcquisition):
    """E_p[mu + sqrt(beta) sigma], less sqrt(radius Var_p[mu]) for chi2 or radius / 2 (max mu - min mu) for tv."""

    def __init__(self, model: Model, ball: AmbiguitySet, beta: float) -> None:
        if not (isinstance(ball, PhiBall | PhiBalls) and ball.divergence in map(as_divergence, ("chi2", "tv"))):
            raise ValueError("The closed forms exist for the divergences chi2 and tv only.")
        super().__init__(model, ball)
        self.beta, self.radius, self.is_tv = beta, ball.radius, ball.divergence == as_divergence("tv")

    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        mean, variance = gp.marginals(x)
        if self.is_tv:
            penalty = self.radius / 2 * (mean.amax(-1) - mean.amin(-1))
        else:
            deviations = mean - expectation(mean, self.ball)[..., None]
            penalty = standard_deviation(self.radius * expectation(deviations.square(), self.ball))
        return expectation(mean + self.beta**0.5 * standard_deviation(variance), self.ball) - penalty


@batchable
def _reference_only(ball: Ball, n_observations: int) -> Ball:
    return ball.with_radius(0)


@batchable
def _worst_context(ball: PhiBall, n_observations: int) -> PhiBall:
    return PhiBall(ball.contexts, "chi2", math.inf, ball.weights)


@batchable
def _any_one_context(ball: PhiBall, n_observations: int) -> PhiBall:
    return PhiBall(ball.contexts[:1], "chi2", 0)


def _matched_mmd(ball: PhiBall, n_observations: int) -> MMDBall:
    return MMDBall.matching(ball)


def _data_driven_mmd(ball: PhiBall, n_observations: int) -> MMDBall:
    return MMDBall(ball.contexts, data_driven_mmd_radius(n_observations), ball.weights)


@batchable
def _most_pessimistic(model: Model, ball: PhiBall, x: Tensor, beta: float) -> Tensor:
    """StableOpt's choice: the context with the smallest lower confidence bound."""
    mean, variance = bind(model, Layout.of(x, ball.contexts)).marginals(x[..., None, :])
    return ((beta * variance.clamp(min=0)).sqrt() - mean)[..., 0, :]


@batchable
class _Least(AcquisitionFunction):
    """Prefers every parameter at its lower limit, whatever the data say."""

    def __init__(self, model: Model, ball: AmbiguitySet) -> None:
        super().__init__(model)

    def forward(self, X: Tensor) -> Tensor:
        return -X.sum((-2, -1))

    def pinned(self, like: Tensor) -> Score:
        return Score(lambda x: self(x[..., None, :]), block_size=2**14, steps=8)


def _searching(
    method: Method, raw_samples: PositiveInt = RAW_SAMPLES, num_restarts: PositiveInt = NUM_RESTARTS
) -> Method:
    return replace(method, raw_samples=raw_samples, num_restarts=num_restarts)


def _bound(
    make: Callable[[float], Method],
    beta: Width = BETA,
    raw_samples: PositiveInt = RAW_SAMPLES,
    num_restarts: PositiveInt = NUM_RESTARTS,
) -> Method:
    """Every such bound has one beta unless a config says otherwise, so that none wins by its width."""
    return _searching(make(beta), raw_samples, num_restarts)


def _with(acquisition: Callable = RobustUpperConfidenceBound, **parts: Any) -> Callable[..., Method]:
    return partial(_bound, lambda beta: Method(acquisition=partial(acquisition, beta=beta), **parts))


def _stableopt(beta: float) -> Method:
    bound, context = partial(RobustUpperConfidenceBound, beta=beta), partial(_most_pessimistic, beta=beta)
    return Method(ambiguity=_worst_context, acquisition=bound, context=context)


METHODS = {
    "phidro": partial(_searching, Method()),
    "mean": partial(_searching, Method(ambiguity=_reference_only)),
    "average": _with(RobustAverageConfidenceBound),
    "pointwise": _with(),
    "dual": _with(DualUpperConfidenceBound),
    "closed_form": _with(ClosedForm, criterion=partial(ClosedForm, beta=0)),
    "mmd": _with(ambiguity=_matched_mmd, criterion=RobustPosteriorMean),
    "mmd_data_driven": _with(ambiguity=_data_driven_mmd, criterion=RobustPosteriorMean),
    "stableopt": partial(_bound, _stableopt),
    "gp_ucb": _with(model=DefaultSurrogate(blind=True), ambiguity=_any_one_context, context=None),
    "random": Method(acquisition=None),
    "nothing": Method(acquisition=_Least, criterion=_Least, context=None, raw_samples=8),
}
