"""Robust objectives and acquisition functions that work on posterior samples."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.monte_carlo import SampleReducingMCAcquisitionFunction
from botorch.acquisition.multi_objective.base import MultiObjectiveMCAcquisitionFunction
from botorch.acquisition.multi_objective.multi_output_risk_measures import MultiOutputRiskMeasureMCObjective
from botorch.acquisition.objective import ConstrainedMCObjective, PosteriorTransform
from botorch.acquisition.risk_measures import RiskMeasureMCObjective
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.base import UnitFreeAcquisition
from phidro.ambiguity import AmbiguitySet
from phidro.divergences import as_numbers
from phidro.gp import ContextGP, Layout, bind
from phidro.gp.sampled import transformed
from phidro.gradients import map_blocks
from phidro.models.directions import check_directions
from phidro.models.model import check_model, check_one_output
from phidro.seeding import derive_seed, next_seed, seeded


class RobustThompsonSampling(UnitFreeAcquisition):
    """rho(f(x, .)) for one function f drawn from the posterior.

    Each number of pending points has its own f. So ``optimize_acqf(..., q=q, sequential=True)`` and
    ``optimize_acqf_discrete`` return the maximisers of q independent draws, at a cost that is linear in q.

    Args:
        model: A BoTorch model of (x, c) with RBF, Matérn or categorical kernels, an ``EnsembleModel``, or a list.
        ball: The contexts and the distributions of them that the adversary may choose.
        context_dims: The model's input column for each column of the contexts. By default the last ones.
        maximize: Whether large outcomes are good. With ``False`` the score is that of the negated outcome.
        posterior_transform: Applied before the adversary; needed for a model with several outputs.
        seed: Fixes the draws. By default it comes from torch's global generator.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
        seed: int | None = None,
    ) -> None:
        check_model(model)
        super().__init__(model)
        check_one_output(model, posterior_transform)
        self.ball = ball
        self.context_dims = context_dims
        [self.maximize] = check_directions(maximize, 1)
        self.posterior_transform = posterior_transform
        self.seed = next_seed() if seed is None else seed
        self.X_pending: Tensor | None = None
        self._drawn: tuple[tuple[ContextGP, int], Callable[[Tensor], Tensor]] | None = None

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        """Score candidates: ``batch x 1 x d_x`` gives ``batch``."""
        if X.shape[-2] != 1:
            # A joint optimiser keeps the restart with the best sum, in which most draws are at a local optimum.
            raise UnsupportedError(
                f"X has q = {X.shape[-2]}, but each Thompson sample is maximised on its own; pass sequential=True."
            )
        x, n_pending = as_numbers(X).flatten(0, -2), 0 if self.X_pending is None else self.X_pending.shape[-2]
        gp = bind(self.model, Layout.of(x, self.ball.contexts, self.context_dims), ball=self.ball)
        seed = derive_seed(self.seed, n_pending)
        if self._drawn is None or self._drawn[0] != (gp, seed):
            # Tensors made in inference mode could not take part in a later gradient.
            with torch.inference_mode(False), torch.no_grad(), seeded(seed, x.device):
                self._drawn = (gp, seed), gp.path()
        return map_blocks(partial(self._score, gp, self._drawn[1]), x, gp.block_size).view(X.shape[:-2])

    def _score(self, gp: ContextGP, path: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        values = path(x).reshape(gp.n_outputs, len(x), -1).movedim(0, -1)
        if self.posterior_transform is not None:
            values = transformed(self.posterior_transform, values, gp.layout.join(x))
        return self.ball.worst_case(values[..., 0] if self.maximize else -values[..., 0]).value

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_drawn": None}


class PhiRiskMeasure(RiskMeasureMCObjective):
    """The worst expectation over the points that ``AppendFeatures`` or ``InputPerturbation`` makes of each x.

    It refuses an acquisition function with ``constraints``, for which there is ``RobustModel``.

    Args:
        ball: Has one context for each row of the feature or perturbation set, in the same order.
        maximize: Whether large outcomes are good. With ``False`` the objective is that of the negated outcome, since
            acquisition functions maximise it.
        preprocessing_function: Maps samples ``(..., q n, m)`` to ``(..., q n)`` before the adversary.
    """

    def __init__(
        self,
        ball: AmbiguitySet,
        maximize: bool = True,
        preprocessing_function: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(len(ball.contexts), preprocessing_function)
        self.ball = ball
        [self.maximize] = check_directions(maximize, 1)

    def forward(self, samples: Tensor, X: Tensor | None = None) -> Tensor:
        """``sample_shape x batch x (q n) x m`` gives ``sample_shape x batch x q``."""
        self.n_w = _count_contexts(self.ball, samples, X)
        values = self._prepare_samples(samples)
        return self.ball.worst_case(values if self.maximize else -values).value


class MultiOutputPhiRiskMeasure(MultiOutputRiskMeasureMCObjective):
    """``PhiRiskMeasure`` for several objectives, each with its own adversary.

    Args:
        ball: Has one context for each row of the feature or perturbation set, in the same order.
        maximize: One flag for all the objectives, or one each. Those with ``False`` are negated.
        preprocessing_function: Maps samples ``(..., q n, m)`` to the objectives before the adversary.
    """

    def __init__(
        self,
        ball: AmbiguitySet,
        maximize: bool | Sequence[bool] = True,
        preprocessing_function: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        # BoTorch also puts thresholds and observations through the preprocessing, so that must include the signs.
        super().__init__(len(ball.contexts), self._signed_objectives)
        self.ball = ball
        self.maximize = maximize
        self._objectives = preprocessing_function

    def forward(self, samples: Tensor, X: Tensor | None = None) -> Tensor:
        """``sample_shape x batch x (q n) x m`` gives ``sample_shape x batch x q x m``."""
        self.n_w = _count_contexts(self.ball, samples, X)
        return self.ball.worst_case(self._prepare_samples(samples).mT).value

    def _signed_objectives(self, outcomes: Tensor) -> Tensor:
        values = outcomes if self._objectives is None else self._objectives(outcomes)
        m = values.shape[-1]
        flags = check_directions([self.maximize] * m if isinstance(self.maximize, bool) else self.maximize, m)
        return values * values.new_tensor([1 if flag else -1 for flag in flags])


def _count_contexts(ball: AmbiguitySet, samples: Tensor, X: Tensor | None) -> int:
    """Return the number of rows that each point has in the samples, or refuse a use that would give a wrong answer."""
    n, rows = len(ball.contexts), samples.shape[-2]
    if rows % n or (X is not None and rows != n * X.shape[-2]):
        raise ValueError(
            f"The samples have {rows} rows, which is not {n} for each point; give a ball with one context for each "
            "row of the model's feature or perturbation set. For a model without one, use RobustModel."
        )
    if n > 1 and _caller_has_constraints():
        raise UnsupportedError(
            "A risk measure cannot be combined with constraints: BoTorch would call a point feasible if it is so in "
            "any one context. Remove the risk measure and the model's feature or perturbation set, and use "
            "RobustModel(model, ball, maximize=[True, False]), whose constraints hold in worst-case expectation."
        )
    return n


def _caller_has_constraints() -> bool:
    """Return whether the BoTorch code that is calling an objective will apply outcome constraints to its samples.

    BoTorch applies them to the rows of all the contexts, as if those were a batch of points, and keeps the best. It
    passes an objective only the samples and X, and has no hook for joining one, so the call stack alone can tell.
    The nearest acquisition function decides: one of the user's own may treat its constraints properly, and beyond it
    the word means an optimiser's limits on x.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, MultiObjectiveMCAcquisitionFunction | ConstrainedMCObjective):
            return bool(owner.constraints)
        if isinstance(owner, AcquisitionFunction):
            return isinstance(owner, SampleReducingMCAcquisitionFunction) and bool(owner._constraints)
        if frame.f_globals.get("__name__", "").startswith("botorch.acquisition.") and frame.f_locals.get("constraints"):
            return True  # a plain function, such as prune_inferior_points
    return False
