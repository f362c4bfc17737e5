"""The robust value as a BoTorch model."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.divergences import as_numbers
from phidro.gp import Layout, bind, spreads
from phidro.gp.dispatch import members
from phidro.gp.generic import count_outputs
from phidro.models.directions import check_caller, check_directions
from phidro.models.posterior import Adversary, RobustPosterior

_NEVER_OBSERVED = (
    "A robust value is never observed, so it has no observation noise, training data or fantasies, which knowledge "
    "gradient and entropy search need. To look ahead, use phidro.RobustKnowledgeGradient on the model of (x, c)."
)


class NeverObservedError(UnsupportedError, AttributeError):
    """It is an ``AttributeError`` too, since BoTorch asks some models whether they have training data."""


class RobustModel(Model):
    """A model of x alone whose posterior samples are rho(f(x, .)) for posterior samples f of a model of (x, c).

    Give it to any Monte Carlo acquisition function, with bounds, baselines and pending points in x. Each output has
    its own adversary and keeps its sign. A ``posterior_transform`` is applied before the adversary; objectives and
    constraints see the robust values. A stock acquisition function that wants an output the other way is refused.

    Args:
        model: Any BoTorch model of (x, c) whose posterior can be sampled.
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
        self.maximize = check_directions(maximize, self.num_outputs)
        self._kept: list = []  # the latest question about shared rows, and its answer

    @property
    def num_outputs(self) -> int:
        return count_outputs(self.model)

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
            raise UnsupportedError(_NEVER_OBSERVED)
        if X.ndim < 2 or X.numel() == 0:
            raise ValueError(f"X has shape {tuple(X.shape)}; give at least one point, as batch x q x d_x.")
        check_model(self.model)
        X, contexts = as_numbers(X), self.ball.contexts
        contexts, repeats = (contexts, None) if any(map(spreads, members(self.model))) else _distinct(contexts)
        gp = bind(self.model, Layout.of(X, contexts, self.context_dims), ball=self.ball)
        check_caller(self, X, posterior_transform)
        maximize = check_directions(self.maximize, self.num_outputs)
        outputs = None if output_indices is None else list(output_indices)
        adversary = Adversary(self.ball, gp.layout, repeats, maximize, outputs, posterior_transform)
        return RobustPosterior(X, gp.sampler, adversary, self.batch_shape, self._kept)

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> Self:
        """Return the robust model after more observations of f. Their ``X`` has the contexts' columns too."""
        if any(map(spreads, members(self.model))):
            raise UnsupportedError("BoTorch cannot condition a model whose input transform is one-to-many; refit it.")
        inputs = getattr(members(self.model)[0], "train_inputs", None)
        if inputs and isinstance(X, Tensor) and X.shape[-1] == inputs[0].shape[-1] - self.ball.contexts.shape[-1]:
            raise UnsupportedError(f"X lacks the columns of the contexts. {_NEVER_OBSERVED}")
        for member in members(self.model):
            if getattr(member, "prediction_strategy", True) is None:  # GPyTorch conditions only after a prediction
                member.eval()(member.train_inputs[0][..., :1, :])
        conditioned = self.model.condition_on_observations(X, Y, **kwargs)
        return type(self)(conditioned, self.ball, self.context_dims, self.maximize)

    def fantasize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, and name the class that looks ahead."""
        raise UnsupportedError(_NEVER_OBSERVED)

    def __getattr__(self, name: str) -> Any:
        if name in ("train_inputs", "train_targets", "likelihood"):
            raise NeverObservedError(_NEVER_OBSERVED)
        return super().__getattr__(name)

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


@DrawMatheronPaths.register(RobustModel)
class RobustPaths(SamplePath):
    """The worst case of each of BoTorch's sample paths, for ``PathwiseThompsonSampling`` and its like."""

    def __init__(self, robust: RobustModel, **settings: Any) -> None:
        super().__init__()
        if robust.num_outputs > 1 or is_ensemble(robust) or members(robust.model) != [robust.model]:
            raise UnsupportedError("For several outputs, a list or an ensemble, use phidro.RobustThompsonSampling.")
        self.paths, self.spreads = DrawMatheronPaths(robust.model, **settings), spreads(robust.model)
        self.ball, self.context_dims = robust.ball, robust.context_dims
        [self.maximize] = check_directions(robust.maximize, 1)
        self._unchecked = [robust]  # until the first points show which columns are the contexts

    def forward(self, x: Tensor) -> Tensor:
        if self._unchecked:
            check_caller(self._unchecked[0], x, of_paths=True)
            bind(self._unchecked[0].model, Layout.of(x, self.ball.contexts, self.context_dims), ball=self.ball)
            self._unchecked.clear()
        points = x if self.spreads else Layout.of(x, self.ball.contexts, self.context_dims).join(x).flatten(-3, -2)
        return self.ball.worst_case(self.paths(points).unflatten(-1, (x.shape[-2], -1)), self.maximize).value

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.paths.set_ensemble_as_batch(ensemble_as_batch)


def check_model(model: Model) -> None:
    """Refuse a model that does not give one value per output at each (x, c)."""
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}; give a BoTorch model of (x, c).")
    for member in members(model):
        name = type(member).__name__
        if len(_batch_shape(member)) > is_ensemble(member):
            raise UnsupportedError(
                f"This {name} has the batch shape {tuple(_batch_shape(member))}; give one model, not a batch of them."
            )


def check_one_output(model: Model, transform: PosteriorTransform | None) -> None:
    """Refuse a model that leaves several numbers to maximise."""
    if (m := count_outputs(model)) != 1 and not getattr(transform, "scalarize", transform is not None):
        raise UnsupportedError(f"{type(model).__name__} has {m} outputs; give a posterior_transform that makes one.")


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
