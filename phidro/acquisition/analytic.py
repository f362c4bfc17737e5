"""Acquisition functions that solve the adversary's problem exactly at each candidate."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from botorch.acquisition.analytic import AnalyticAcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.base import UnitFreeAcquisition
from phidro.ambiguity import AmbiguitySet
from phidro.batches import batchable
from phidro.criteria import BETA, average_parts, standard_deviation
from phidro.divergences import as_numbers
from phidro.gp import ContextGP, Layout, bind
from phidro.gradients import map_blocks
from phidro.models.directions import check_directions
from phidro.models.model import check_one_output
from phidro.space import Score
from phidro.space.search import STEPS


class ContextAcquisition(UnitFreeAcquisition, AnalyticAcquisitionFunction):
    """Scores each candidate x from a model's posterior at x in every context of an ambiguity set.

    Args:
        model: A BoTorch model of (x, c).
        ball: The contexts and the distributions of them that the adversary may choose.
        context_dims: The model's input column for each column of the contexts. By default the last ones.
        maximize: Whether large outcomes are good. With ``False`` the score is that of the negated outcome.
        posterior_transform: Applied before the adversary; needed for a model with several outputs.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
    ) -> None:
        super().__init__(model, posterior_transform)
        check_one_output(model, posterior_transform)
        self.ball = ball
        [self.maximize] = check_directions(maximize, 1)
        self.context_dims = context_dims

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        """Score candidates: ``batch x 1 x d_x`` gives ``batch``."""
        gp = self.route(X)
        return map_blocks(partial(self.score, gp), as_numbers(X).flatten(0, -2), gp.block_size).view(X.shape[:-2])

    def pinned(self, like: Tensor) -> Score:
        """Return ``forward`` for the model as it is now. A search that uses it skips the check for a changed model."""
        if type(self).forward is not ContextAcquisition.forward:
            return as_score(self)
        gp = self.route(like)

        def scores(x: Tensor) -> Tensor:
            return self.score(gp, x.reshape(*gp.batch_shape, -1, x.shape[-1])).view(x.shape[:-1])

        return Score(scores, gp.block_size)

    @abstractmethod
    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        """Score one block of candidates: ``(B, d_x)`` gives ``(B,)``."""

    def route(self, x: Tensor) -> ContextGP:
        """Return the GP of the model as it is now, in the ball's contexts, for candidates like ``x``."""
        layout = Layout.of(x, self.ball.contexts, self.context_dims)
        return bind(self.model, layout, self.posterior_transform, self.ball)

    def optimistic_values(self, gp: ContextGP, x: Tensor, beta: float) -> Tensor:
        """Return mu + sqrt(beta) sigma in each context, ``(B, n)``, with mu negated when minimising."""
        mean, variance = gp.marginals(x) if beta else (gp.mean(x), None)
        mean = mean if self.maximize else -mean
        return mean if variance is None else mean.add(standard_deviation(variance), alpha=math.sqrt(beta))


@batchable
class RobustPosteriorMean(ContextAcquisition):
    """rho(mu(x, .)), the worst expectation of the posterior mean. Arguments are those of ``ContextAcquisition``."""

    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        return self.ball.worst_case(self.optimistic_values(gp, x, beta=0)).value


@batchable
class RobustUpperConfidenceBound(ContextAcquisition):
    """rho(mu(x, .) + sqrt(beta) sigma(x, .)), the worst expectation of the pointwise upper confidence bound.

    ``beta`` weighs exploration as in BoTorch's ``UpperConfidenceBound``. The other arguments are those of
    ``ContextAcquisition``.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        beta: float = 4.0,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
    ) -> None:
        super().__init__(model, ball, context_dims, maximize, posterior_transform)
        self.beta = check_beta(beta)

    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        return self.ball.worst_case(self.optimistic_values(gp, x, self.beta)).value


@batchable
class RobustAverageConfidenceBound(ContextAcquisition):
    """q.mu + sqrt(beta) s + curiosity ln(s), where q is the worst case of the mean mu(x, .) and s^2 = q' Sigma q.

    rho(f) <= q.f for every q in the ball, so the first two terms bound the robust value from above. The pointwise bound
    adds up errors in different contexts that average out, and this one does not, so it is usually tighter.

    The last term is off by default. Once s is tiny, a bound repeats its best decision and learns nothing more about
    where the peak lies. ``curiosity`` is what a nat of entropy in q.f is worth, in the outcome's units. It moves such
    experiments onto the peak's slopes, at a cost of about half its value each.

    The model's posterior must be Gaussian. The other arguments are those of ``ContextAcquisition``.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        beta: float = BETA,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
        curiosity: float = 0.0,
    ) -> None:
        super().__init__(model, ball, context_dims, maximize, posterior_transform)
        if not 0 <= curiosity < math.inf:
            raise ValueError(f"curiosity must be a finite number >= 0, got {curiosity}; 0 gives the plain bound.")
        self.beta, self.curiosity = check_beta(beta), float(curiosity)

    def score(self, gp: ContextGP, x: Tensor) -> Tensor:
        value, margin, deviation = average_parts(gp, self.ball, x, self.beta, self.maximize)
        return (value + margin).add(deviation.log(), alpha=self.curiosity) if self.curiosity else value + margin


def as_score(function: Callable[[Tensor], Tensor]) -> Score:
    """Return any acquisition function as the score of one study."""
    return Score(lambda x: function(x[0, :, None])[None], block_size=2**14, steps=STEPS)


def check_beta(beta: float) -> float:
    """Return beta as a float, or say what is wrong with it."""
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta must be a finite number >= 0, got {beta}; 4 gives two standard deviations.")
    return float(beta)
