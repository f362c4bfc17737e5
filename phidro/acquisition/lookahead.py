"""Choosing whole experiments, x and c together, by what they would reveal about the best decision.

Hold the worst-case weights of a few leading decisions. Their robust values are then Gaussian, and the result of an
experiment moves the gap between the leader and a rival by s Z, for a standard normal Z. The better of the two then
gains |s| psi(gap / |s|) on average, where psi(u) = pdf(u) - u cdf(-u).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from torch import Tensor

from phidro.acquisition.analytic import RobustAverageConfidenceBound, RobustPosteriorMean, standard_deviation
from phidro.ambiguity import AmbiguitySet, reachable
from phidro.divergences import as_numbers
from phidro.gp import ContextGP, Perturbed, device_of
from phidro.memory import map_blocks
from phidro.space import Domain, Real, Score, Space, distinct

_HOPEFULS = 24  # the decisions with the highest bounds
_PEAKS = 8  # the same where x is not enumerated, each apart from the others
_NEARBY = 32  # the decisions around the leader
_OVERLOOKED = 100  # a ratio of variances
_FAR = 25.0  # standard deviations; rivals that trail by more count as this far, so that no gain rounds to 0


@dataclass(frozen=True, eq=False)
class Contest:
    """Decisions whose robust values move as ``weights`` . f(x, .) does, for the f of ``gp``."""

    gp: ContextGP
    decisions: Tensor  # (M, d_x)
    weights: Tensor  # (M, n)
    values: Tensor  # (M,), to be maximised

    @classmethod
    @torch.no_grad()
    def of(
        cls, gp: ContextGP, ball: AmbiguitySet, decisions: Tensor, maximize: bool = True, wary: bool = False
    ) -> Self:
        """Hold the worst case of the predictions or, if ``wary``, of outcomes two standard deviations worse.

        A warp is taken to be a line over the likely values of an average.
        """
        latent, outcome = gp.unwarped
        centre = latent.mean(decisions)
        if wary:
            centre = centre.add(standard_deviation(latent.marginals(decisions)[1]), alpha=-2 if maximize else 2)
        worst = ball.worst_case(outcome(centre) if maximize else -outcome(centre))
        weights = worst.weights
        if latent is not gp:
            step = standard_deviation(latent.variance_of_average(decisions, weights))[:, None] + 1e-6
            weights = weights * (outcome(centre + step) - outcome(centre - step)) / (2 * step)
        return cls(latent, decisions, weights, worst.value)

    def gains(self, shifts: Tensor) -> Tensor:
        """Return the expected gain of each experiment, ``(...)``, from how it moves the values, ``(M, ...)``."""
        best, leader = self.values.max(0)
        rivals = torch.arange(len(self.values), device=leader.device) != leader
        moves = (shifts[rivals] - shifts[leader]).movedim(0, -1).abs().clamp(min=1e-150)
        u = (best - self.values[rivals]).minimum(_FAR * moves.detach()) / moves
        excess = 1 / math.sqrt(2 * math.pi) - u / 2 * torch.special.erfcx(u / math.sqrt(2))
        return (moves * excess * (u.square() / -2).exp()).sum(-1)

    def shifts_at(self, points: Tensor) -> Tensor:
        """Return the shifts, ``(M, k)``, of experiments at k whole points."""
        return self.gp.shifts_at(self.decisions, self.weights, points)

    def shifts(self, decisions: Tensor, contexts: Tensor) -> Tensor:
        """Return the shifts, ``(M, k, j)``, of experiments with each of k decisions in each of j contexts."""
        return self.gp.shifts(self.decisions, self.weights, decisions, contexts)


def contenders(domain: Domain, hopefuls: Tensor, value: Score) -> Tensor:
    """Return the decisions that could turn out best, from some that are ranked by an upper bound on ``value``.

    Those are the leader, the highest bounds and, unless every decision is ranked, the leader's neighbours.
    """
    best = hopefuls[value.at(hopefuls).argsort(descending=True, stable=True)[:2]]
    if domain.is_enumerated:
        return distinct(best[:1], hopefuls, 0, 1 + _HOPEFULS)
    best = domain.improve(value, best)
    leader = best[value.at(best).argmax(), None]
    kept = distinct(leader, hopefuls, 0.02, 1 + _PEAKS)
    return distinct(kept, domain.around(leader[0], _NEARBY), 0, len(kept) + _NEARBY)


class RobustKnowledgeGradient(AcquisitionFunction):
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
        gp = _with_choice(value.route(bounds))
        if decisions is None and torch.equal(*bounds):
            raise ValueError("bounds allow only one decision, so none compete; use choose_context for its context.")
        if decisions is None:
            decisions = _contenders_in_box(bounds, value, RobustAverageConfidenceBound(model, ball, **settings))
        elif (decisions := as_numbers(decisions)).shape[1:] != bounds.shape[1:] or len(decisions) < 2:
            raise ValueError(
                f"decisions has shape {tuple(decisions.shape)}; give two or more rows of {bounds.shape[1]} columns."
            )
        self._now = Contest.of(gp, ball, decisions.detach().to(bounds.device), value.maximize)
        self._width = bounds.shape[1] + ball.contexts.shape[1]
        self.set_X_pending(X_pending)

    @property
    def decisions(self) -> Tensor:
        """The decisions that compete, ``M x d_x``."""
        return self._now.decisions

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Replace the experiments that are under way."""
        self._contest = self._now
        if X_pending is not None and X_pending.numel():
            self._contest = replace(self._now, gp=self._now.gp.condition(self._rows(X_pending).detach()))
        super().set_X_pending(X_pending)

    def forward(self, X: Tensor) -> Tensor:
        """Score experiments: ``batch x 1 x d`` gives ``batch``."""
        if (X := X[None] if X.ndim == 2 else X).shape[-2:-1] != (1,):
            raise ValueError(
                f"X has shape {tuple(X.shape)}, but experiments are scored one at a time, as batch x 1 x d; for a "
                "batch, call optimize_acqf with sequential=True."
            )
        contest = self._contest
        gains = map_blocks(lambda rows: contest.gains(contest.shifts_at(rows)), self._rows(X), 256)
        return gains.view(X.shape[:-2])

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

    ``(..., d_x)`` gives ``(..., d_c)``, rows of the ball's contexts. The decisions of a batch are taken in turn, each
    as if the earlier experiments had turned out as expected. For the other arguments, see ``RobustKnowledgeGradient``.
    """
    x, options = as_numbers(x).detach().to(device_of(model)), ball.contexts[reachable(ball)].to(device_of(model))
    if x.ndim == 0:
        raise ValueError("x is a single number; give one value for each column of the decision.")
    value = RobustPosteriorMean(model, ball, context_dims, maximize, posterior_transform)
    gp, rows = _with_choice(value.route(x)), x.reshape(-1, 1, x.shape[-1])
    chosen = options.new_empty(len(rows), options.shape[-1])
    for i, row in enumerate(rows):
        chosen[i] = options[context_scores(gp, ball, row[0], options, value.maximize)[0].argmax()]
        if i + 1 < len(rows):
            gp = gp.condition(replace(gp.layout, contexts=chosen[i, None]).join(row[0]))
    return chosen.view(*x.shape[:-1], options.shape[-1])


@torch.no_grad()
def information(
    gp: ContextGP, ball: AmbiguitySet, x: Tensor, contexts: Tensor, maximize: bool = True, wary: bool = False
) -> Tensor:
    """Return how far an experiment at x in each of some contexts would lower the variance of its robust value."""
    contest = Contest.of(gp, ball, x[None], maximize, wary)
    return torch.cat([contest.shifts(x[None], block)[0, 0] for block in contexts.split(512)]).square()


def context_scores(
    gp: ContextGP, ball: AmbiguitySet, x: Tensor, contexts: Tensor, maximize: bool = True
) -> tuple[Tensor, bool]:
    """Return the information in each context, and whether the predictions' own worst case overlooks some.

    A context that is wrongly predicted to be good has no weight, and so would never be run. That shows once the
    contexts with weight are far better known than those that a wary adversary would take.
    """
    plain, wary = (information(gp, ball, x, contexts, maximize, wary) for wary in (False, True))
    overlooked = bool(wary.max() > _OVERLOOKED * plain.max())
    return wary if overlooked else plain, overlooked


def _with_choice(gp: ContextGP) -> ContextGP:
    if isinstance(gp.layout, Perturbed):
        raise ValueError(
            "This model's input transform makes its contexts from x, so an experiment has none to choose; use "
            "RobustAverageConfidenceBound."
        )
    return gp


def _contenders_in_box(bounds: Tensor, value: RobustPosteriorMean, bound: RobustAverageConfidenceBound) -> Tensor:
    """The search is in the unit cube, and in standard deviations of the values, so that units play no part."""
    domain = Domain(Space({str(column): Real(0, 1) for column in range(bounds.shape[1])}))
    place = partial(torch.lerp, *bounds.double())
    spread = standard_deviation(value.pinned(bounds).at(place(domain.sample(64, 0).to(bounds.device))).var())
    spread = spread + 1e-9 * bound.pinned(bounds).at(bounds.double()).abs().max()

    def in_cube(score: Callable[[Tensor], Tensor]) -> Score:
        return Score(lambda X: score(place(X)) / spread)

    nothing = bounds.new_empty(0, bounds.shape[1], dtype=torch.float64)
    hopefuls = domain.rank(in_cube(bound.pinned(bounds)), nothing, raw_samples=512, num_restarts=8)
    return place(contenders(domain, hopefuls, in_cube(value.pinned(bounds)))).to(bounds)
