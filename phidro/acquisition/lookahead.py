"""Choosing whole experiments, x and c together, by the pairwise knowledge gradient of ``phidro.criteria``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from torch import Tensor

from phidro.acquisition.analytic import RobustAverageConfidenceBound, RobustPosteriorMean
from phidro.acquisition.base import UnitFreeAcquisition
from phidro.ambiguity import AmbiguitySet, reachable
from phidro.batches import repeats
from phidro.criteria import WIDE_BETA, PairwiseKnowledgeGradient, Utility, contenders, information, standard_deviation
from phidro.divergences import as_numbers
from phidro.gp import ContextGP, Perturbed, device_of
from phidro.gradients import map_blocks
from phidro.seeding import Streams, next_seed
from phidro.space import Domain, Real, Score, Search, Space


class RobustKnowledgeGradient(UnitFreeAcquisition):
    """How much an experiment at (x, c) is expected to improve the robust value of the decision that looks best.

    It scores whole rows of the model's input, so optimise it within the bounds of x and of c. The score is the sum of
    the gains against each rival of the leading decision, with the worst-case weights of each held as they are now. For
    two decisions that is the knowledge gradient at fixed weights. Build a new one when the model changes.

    Args:
        model: A BoTorch model of (x, c) with a Gaussian posterior.
        ball: The contexts and the distributions of them that the adversary may choose.
        bounds: ``2 x d_x``, the box of x in which the leader and its rivals are sought, with torch's global generator.
        context_dims: The model's input column for each column of the contexts. By default the last ones.
        maximize: Whether large outcomes are good.
        posterior_transform: Applied before the adversary; needed for a model with several outputs.
        X_pending: ``m x d``, experiments that are under way. They are taken to turn out as expected.
        decisions: ``M x d_x``, the decisions that compete, in place of a search. Give them if x is not a box.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        bounds: Tensor | Sequence[Sequence[float]],
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
        X_pending: Tensor | None = None,
        decisions: Tensor | None = None,
    ) -> None:
        super().__init__(model)
        bounds = as_numbers(bounds).to(device_of(model))
        if bounds.ndim != 2 or len(bounds) != 2 or not (bounds.isfinite().all() and (bounds[0] <= bounds[1]).all()):
            raise ValueError(f"bounds is {bounds.tolist()}; give a row of lower and a row of upper ends of x, 2 x d_x.")
        settings: dict[str, Any] = {
            "context_dims": context_dims,
            "maximize": maximize,
            "posterior_transform": posterior_transform,
        }
        value = RobustPosteriorMean(model, ball, **settings)
        self._gp = gp = _with_choice(value.route(bounds))
        if decisions is None and torch.equal(*bounds):
            raise ValueError("bounds allow only one decision, so none compete; use choose_context for its context.")
        if decisions is None:
            bound = RobustAverageConfidenceBound(model, ball, beta=WIDE_BETA, **settings)
            decisions = _contenders_in_box(bounds, value, bound)
        elif (decisions := as_numbers(decisions)).shape[1:] != bounds.shape[1:] or len(decisions) < 2:
            raise ValueError(
                f"decisions has shape {tuple(decisions.shape)}; give two or more rows of {bounds.shape[1]} columns."
            )
        self._now = PairwiseKnowledgeGradient.of(gp, ball, decisions.detach().to(bounds.device), _utility(value))
        self._width = bounds.shape[1] + ball.contexts.shape[1]
        self.set_X_pending(X_pending)

    @property
    def decisions(self) -> Tensor:
        """The decisions that compete, ``M x d_x``."""
        return self._now.decisions

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Replace the experiments that are under way."""
        self._pending = self._now
        if X_pending is not None and X_pending.numel():
            self._pending = replace(self._now, gp=self._gp.condition(self._rows(X_pending).detach()))
        super().set_X_pending(X_pending)

    def forward(self, X: Tensor) -> Tensor:
        """Score experiments: ``batch x 1 x d`` gives ``batch``."""
        if (X := X[None] if X.ndim == 2 else X).shape[-2:-1] != (1,):
            raise ValueError(
                f"X has shape {tuple(X.shape)}, but experiments are scored one at a time, as batch x 1 x d; for a "
                "batch, call optimize_acqf with sequential=True."
            )
        return map_blocks(self._gains, self._rows(X), 256).view(X.shape[:-2])

    def _gains(self, rows: Tensor) -> Tensor:
        pairs = self._pending
        return pairs.gains(pairs.gp.shifts_at(pairs.decisions, pairs.weights, rows))  # type: ignore[attr-defined]

    def _rows(self, X: Tensor) -> Tensor:
        if X.shape[-1] != self._width:
            raise ValueError(
                f"An experiment has {self._width} columns, those of x and of c, but got {X.shape[-1]}; optimise "
                "within the bounds of both."
            )
        return as_numbers(X).reshape(-1, self._width)


def choose_context(
    model: Model,
    ball: AmbiguitySet,
    x: Tensor | Sequence[float],
    context_dims: Sequence[int] | None = None,
    maximize: bool = True,
    posterior_transform: PosteriorTransform | None = None,
) -> Tensor:
    """Return the context in which an experiment at x says most about the robust value of x.

    ``(..., d_x)`` gives ``(..., d_c)``, rows of the ball's contexts. Contexts count by their weights in the worst case
    of the predictions, and as much by those if outcomes were two standard deviations worse. The decisions of a batch
    are taken in turn, each as if the earlier experiments had turned out as expected. For the other arguments, see
    ``RobustKnowledgeGradient``.
    """
    x, options = as_numbers(x).detach().to(device_of(model)), ball.contexts[reachable(ball)].to(device_of(model))
    if x.ndim == 0:
        raise ValueError("x is a single number; give one value for each column of the decision.")
    value = RobustPosteriorMean(model, ball, context_dims, maximize, posterior_transform)
    gp, rows = _with_choice(value.route(x)), x.reshape(-1, 1, x.shape[-1])
    chosen = options.new_empty(len(rows), options.shape[-1])
    for i, row in enumerate(rows):
        pairs = PairwiseKnowledgeGradient.of(gp, ball, row, _utility(value), hedged=True)
        chosen[i] = options[information(pairs, options).argmax()]
        if i + 1 < len(rows):
            gp = gp.condition(replace(gp.layout, contexts=chosen[i, None]).join(row[0]))
    return chosen.view(*x.shape[:-1], options.shape[-1])


def _utility(value: RobustPosteriorMean) -> Utility:
    return torch.positive if value.maximize else torch.negative


def _with_choice(gp: ContextGP) -> ContextGP:
    if isinstance(gp.layout, Perturbed):
        raise ValueError(
            "This model's input transform makes its contexts from x, so an experiment has none to choose; use "
            "RobustAverageConfidenceBound."
        )
    return gp


def _contenders_in_box(bounds: Tensor, value: RobustPosteriorMean, bound: RobustAverageConfidenceBound) -> Tensor:
    """The search is in the unit cube, and in standard deviations from the mean value, so that units play no part."""
    domain = Domain(Space({str(column): Real(0, 1) for column in range(bounds.shape[1])}))
    place = partial(torch.lerp, *bounds.double())
    search = Search(domain, Streams([next_seed()], bounds.device), raw_samples=512, num_restarts=8)
    of_value, of_bound = value.pinned(bounds), bound.pinned(bounds)
    variance, level = torch.var_mean(of_value.at(place(search.draw(64))))
    spread = standard_deviation(variance) + 1e-9 * of_bound.at(bounds[None].double()).abs().max()

    def in_cube(score: Score) -> Score:
        return score.through(lambda points: (score(place(points)) - level) / spread)

    nothing = bounds.new_empty(1, 0, bounds.shape[1], dtype=torch.float64)
    found = contenders(search, search.rank(in_cube(of_bound), nothing), in_cube(of_value))
    return place(found[~repeats(found)]).to(bounds)
