"""The robust value as a BoTorch model."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.divergences import as_numbers
from phidro.gp import Layout, bind
from phidro.gp.dispatch import members
from phidro.models.posterior import Adversary, RobustPosterior, check_directions


class RobustModel(Model):
    """A model of x alone whose posterior samples are rho(f(x, .)) for posterior samples f of a model of (x, c).

    Give it to any Monte Carlo acquisition function, with bounds, baselines and pending points in x. Each output has
    its own adversary and keeps its sign. A ``posterior_transform`` is applied before the adversary; objectives and
    constraints see the robust values.

    Args:
        model: A BoTorch model of (x, c) with a Gaussian posterior, under any outcome transform; an ``EnsembleModel``;
            or a list of these.
        ball: The contexts and the distributions of them that the adversary may choose.
        context_dims: The model's input column for each column of the contexts. By default the last ones.
        maximize: Whether large outcomes are good, with one flag per output if there are several. ``False`` gives the
            largest expectation, as a cost or a constraint ``<= 0`` needs.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        context_dims: Sequence[int] | None = None,
        maximize: bool | Sequence[bool] = True,
    ) -> None:
        super().__init__()
        check_model(model)
        self.model = model
        self.ball = ball
        self.context_dims = context_dims
        self.maximize = check_directions(maximize, model.num_outputs)
        self._kept: list = []  # the latest question about shared rows, and its answer

    @property
    def num_outputs(self) -> int:
        return self.model.num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*map(_batch_shape, members(self.model)))

    @property
    def _is_ensemble(self) -> bool:
        return is_ensemble(self.model)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> RobustPosterior:
        """Return the joint posterior of the robust values at ``batch x q x d_x``."""
        if observation_noise is not False:
            raise UnsupportedError("A robust value is never observed, so it has no observation noise; pass False.")
        if X.ndim < 2 or X.numel() == 0:
            raise ValueError(f"X has shape {tuple(X.shape)}; give at least one point, as batch x q x d_x.")
        check_model(self.model)
        X, (contexts, repeats) = as_numbers(X), _distinct(self.ball.contexts)
        gp = bind(self.model, Layout.of(X, contexts, self.context_dims))
        maximize = check_directions(self.maximize, self.num_outputs)
        outputs = None if output_indices is None else list(output_indices)
        adversary = Adversary(self.ball, gp.layout, repeats, maximize, outputs, posterior_transform)
        return RobustPosterior(X, gp.sampler, adversary, self.batch_shape, self._kept)

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> Self:
        """Return the robust model after more observations of f. Their ``X`` has the contexts' columns too."""
        conditioned = self.model.condition_on_observations(X, Y, **kwargs)
        return type(self)(conditioned, self.ball, self.context_dims, self.maximize)

    def subset_output(self, idcs: list[int]) -> Self:
        """Return the robust model of some outputs, each with its direction."""
        maximize = check_directions(self.maximize, self.num_outputs)
        return type(self)(self.model.subset_output(idcs), self.ball, self.context_dims, [maximize[i] for i in idcs])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load through the inner model's own method, which keeps its training data in step with its transforms."""
        inner = {name.removeprefix("model."): value for name, value in state_dict.items()}
        return self.model.load_state_dict(inner, strict=strict, assign=assign)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": []}


def check_model(model: Model) -> None:
    """Refuse a model that does not give one value per output at each (x, c)."""
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}; give a BoTorch model of (x, c).")
    for member in members(model):
        name = type(member).__name__
        if getattr(getattr(member, "input_transform", None), "is_one_to_many", False):
            raise UnsupportedError(
                f"The {type(member.input_transform).__name__} of this {name} already turns one point into several. "
                "Remove it, since the ball supplies the contexts, or keep it and use PhiRiskMeasure."
            )
        if len(_batch_shape(member)) > is_ensemble(member):
            raise UnsupportedError(
                f"This {name} has the batch shape {tuple(_batch_shape(member))}; give one model, not a batch of them."
            )


def _batch_shape(model: Model) -> torch.Size:
    try:
        return model.batch_shape or torch.Size()
    except NotImplementedError:
        return torch.Size()


def _distinct(contexts: Tensor) -> tuple[Tensor, list[int] | None]:
    """Return the contexts without repeats and, if there were any, each one's position among those left."""
    positions: dict[tuple[float, ...], int] = {}
    index = [positions.setdefault(tuple(context), len(positions)) for context in contexts.tolist()]
    return (contexts, None) if len(positions) == len(index) else (contexts.new_tensor(list(positions)), index)
