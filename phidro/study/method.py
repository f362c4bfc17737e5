"""The replaceable parts of the loop, and their defaults. BoTorch loads only once a part needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from phidro import gp
from phidro.ambiguity import AmbiguitySet
from phidro.batches import batchable, is_batchable
from phidro.policy.guided import AcquisitionPolicy, GuidedPolicy
from phidro.policy.rules import default_policy
from phidro.policy.task import Task
from phidro.surrogate.base import Surrogate
from phidro.surrogate.default import DefaultSurrogate
from phidro.surrogate.models import Models

if TYPE_CHECKING:
    from botorch.acquisition import AcquisitionFunction
    from botorch.models.model import Model

RAW_SAMPLES, NUM_RESTARTS = 96, 3


def default_gp(inputs: Tensor, outcomes: Tensor, d_x: int) -> "Model":
    """The GP of a method that has a fit of its own."""
    from phidro.surrogate.adapter import rbf_gp

    return rbf_gp(inputs, outcomes, d_x)


def default_fit(model: "Model") -> None:
    """The fit of a method that has a model of its own."""
    gp.fit_hyperparameters(model)


@batchable
def default_acquisition(model: "Model", ball: AmbiguitySet) -> "AcquisitionFunction":
    """The bound on the average. It is no alias, so that a method that names the class never looks ahead."""
    from phidro.acquisition import RobustAverageConfidenceBound

    return RobustAverageConfidenceBound(model, ball)


@batchable
def same_ball(ball: AmbiguitySet, n_observations: int) -> AmbiguitySet:
    """The adversary that the user asked for."""
    return ball


@batchable
def most_uncertain(model: "Model", ball: AmbiguitySet, x: Tensor) -> Tensor:
    """Prefer the context in which the outcome at x is least known."""
    return gp.bind(model, gp.Layout.of(x, ball.contexts)).marginals(x[..., None, :])[1][..., 0, :]


class Parts(NamedTuple):
    """What a method builds, and what these parts can do. The loop asks nothing else about them."""

    surrogate: Surrogate
    policy: Callable[[Task, Models, bool], GuidedPolicy] | None  # its last argument says whether outcomes count
    batchable: bool  # whether they take many studies at once
    any_objectives: bool  # whether they know of limits, targets, several goals and errors in x
    keeps_contexts: bool  # whether the adversary has the contexts of the study's ball, and reaches no others
    levels_alike: bool  # whether one level of a context that no row has can stand for all the others


@dataclass(frozen=True)
class Method:
    """How an ``Optimizer`` decides. A baseline swaps some of these parts and keeps the loop.

    The parts see the encoded problem: inputs in the unit cube, the columns of x first, and standardised outcomes
    that are always to be maximised. They may use torch's global generator, which the loop seeds and restores.

    Attributes:
        model: ``(inputs, outcomes, d_x)`` gives a GP that is not yet fitted. Unless you replace it or ``fit``, the loop
            weighs several GPs that know the kind of each input, and recommends from an ensemble of them.
        fit: Sets its hyperparameters, in place.
        ambiguity: ``(ball, n_observations)`` gives the set to be robust against, from the user's ball.
        acquisition: ``(model, set)`` gives the function whose maximum is the next x. ``None`` draws x at random.
            Unless you replace it or ``context``, the loop also looks ahead when it picks contexts.
        context: ``(model, ball, x)`` gives a score per context. If the optimizer picks contexts, it takes the best.
            ``None`` draws one from the reference.
        criterion: ``(model, set)`` gives the function whose maximum is recommended. By default the decision with the
            best ``Recommendation.value`` is.
        raw_samples: How many quasi-random candidates a search scores.
        num_restarts: How many of them it improves by local search.
    """

    model: "Callable[[Tensor, Tensor, int], Model] | DefaultSurrogate" = default_gp
    fit: "Callable[[Model], object]" = default_fit
    ambiguity: Callable[[Any, int], AmbiguitySet] = same_ball
    acquisition: "Callable[[Model, AmbiguitySet], AcquisitionFunction] | None" = default_acquisition
    context: "Callable[[Model, Any, Tensor], Tensor] | None" = most_uncertain
    criterion: "Callable[[Model, AmbiguitySet], AcquisitionFunction] | None" = None
    raw_samples: int = RAW_SAMPLES
    num_restarts: int = NUM_RESTARTS

    def parts(self) -> Parts:
        """Build the surrogate and the policy."""
        surrogate: Surrogate
        if isinstance(self.model, DefaultSurrogate):
            surrogate = self.model
        elif (self.model, self.fit) == (default_gp, default_fit):
            surrogate = DefaultSurrogate()
        else:
            from phidro.surrogate.adapter import BoTorchSurrogate

            surrogate = BoTorchSurrogate(self.model, self.fit)
        own_rule = (self.acquisition, self.context) != (default_acquisition, most_uncertain)
        policy: Any = partial(AcquisitionPolicy.of, acquisition=self.acquisition, context=self.context)
        others = self.ambiguity, self.acquisition, self.context, self.criterion
        return Parts(
            surrogate=surrogate,
            policy=None if self.acquisition is None else policy if own_rule else default_policy,
            batchable=surrogate.batchable and all(map(is_batchable, others)),
            any_objectives=(self.acquisition is None or not own_rule) and self.criterion is None,
            keeps_contexts=self.ambiguity is same_ball,
            levels_alike=self.ambiguity is same_ball and self.model is default_gp,
        )
