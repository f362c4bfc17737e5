"""What acquisition functions over candidates x contexts share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from botorch.acquisition.analytic import AnalyticAcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.models import ContextPosterior, Route, map_blocks


class ContextAcquisition(AnalyticAcquisitionFunction):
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
        self.ball = ball
        self.maximize = maximize
        self._posterior = ContextPosterior(context_dims)

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        """Score candidates: ``batch x 1 x d_x`` gives ``batch``."""
        return self.pinned(X)(X)

    def pinned(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Return ``forward`` for the model as it is now. A search that uses it skips the check for a changed model."""
        route = self.route(like)
        return lambda X: map_blocks(partial(self.score, route), X.flatten(0, -2), route.block_size).view(X.shape[:-2])

    @abstractmethod
    def score(self, route: Route, x: Tensor) -> Tensor:
        """Score one block of candidates: ``(B, d_x)`` gives ``(B,)``."""

    def route(self, x: Tensor) -> Route:
        """Return the posterior of the model as it is now, for candidates like ``x``."""
        return self._posterior.route(self.model, self.ball.contexts, x, self.posterior_transform)

    def optimistic_values(self, route: Route, x: Tensor, beta: float) -> Tensor:
        """Return mu + sqrt(beta) sigma in each context, ``(B, n)``, with mu negated when minimising."""
        mean, variance = route.marginals(x) if beta else (route.mean(x), None)
        mean = mean if self.maximize else -mean
        return mean if variance is None else mean.add(standard_deviation(variance), alpha=math.sqrt(beta))


def standard_deviation(variance: Tensor) -> Tensor:
    """Return the root, with a finite gradient at 0 and no floor that would depend on the outcome's units."""
    return (variance.abs() + torch.finfo(variance.dtype).tiny).sqrt()  # below 0 there is only rounding error


def check_beta(beta: float) -> float:
    """Return beta as a float, or say what is wrong with it."""
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta must be a finite number >= 0, got {beta}; 4 gives two standard deviations.")
    return float(beta)
