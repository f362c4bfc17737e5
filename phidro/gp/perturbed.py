"""Contexts that move x: errors in a setting, and input transforms that turn each x into many points."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from botorch.models.model import Model
from botorch.models.transforms.input import AppendFeatures, ChainedInputTransform, InputPerturbation, InputTransform
from torch import Tensor
from torch.nn import Module

from phidro.devices import sum_by_index
from phidro.gp.base import Layout, constant, whiten
from phidro.gp.dense import DenseGP
from phidro.gp.product import ProductGP
from phidro.gp.regression import Regression
from phidro.kernels import correlations, kernel_matrix
from phidro.memory import block_entries

M = TypeVar("M", bound=Module)


class Perturbed(Layout):
    """A layout in which the contexts move x. If it is ``rigid``, they move every x alike."""

    rigid: bool = True


@dataclass(frozen=True, eq=False)
class Spread(Perturbed):
    """The points are those that a model's input transform makes."""

    spread: Callable[[Tensor], Tensor]  # (..., 1, d_x) gives (..., n, d)
    rigid: bool = True

    def join(self, x: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        return self.spread(x[..., None, :])[..., which, :]


@dataclass(frozen=True, eq=False)
class Shifted(Perturbed):
    """After their own columns, the contexts have errors that add to some columns of x. An experiment's has none."""

    columns: list[int]

    @property
    def plain(self) -> Layout:
        return Layout(self.contexts[:, : len(self.c_dims)], self.x_dims, self.c_dims, self.example)

    def join(self, x: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        errors, points = self.contexts[which, len(self.c_dims) :].to(x.dtype), self.plain.join(x, which)
        return points + errors @ torch.eye(points.shape[-1]).to(errors)[self.columns[: errors.shape[-1]]]


class PerturbedGP(DenseGP):
    """A recognised kernel at each candidate's own n points, which take the place of x below the public methods."""

    layout: Perturbed

    def __init__(self, regression: Regression, layout: Perturbed) -> None:
        self.regression, self.layout, self.n_observations = regression, layout, len(regression.inputs)
        n = len(layout.contexts)
        widest = self.n_observations if layout.rigid else max(n, self.n_observations)
        self.block_size = max(block_entries(layout.contexts.device) // (2 * n * widest), 1)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        explained, weights = self._whitened_average(x, weights).square().sum(-1), weights.double()
        within = self._rigid_covariance if self.layout.rigid else self._within(x)
        prior = torch.linalg.vecdot((weights[:, None] @ within)[:, 0], weights)
        return self.regression.amplitude.square() * (prior - explained)

    def path(self) -> Callable[[Tensor], Tensor]:
        whole = self.regression.inputs[0]
        path = DenseGP(self.regression, Layout.of(whole, whole.new_empty(1, 0))).path()
        return lambda x: path(self.layout.join(x).flatten(0, 1)).view(len(x), -1)

    def _normalized(self, x: Tensor) -> Tensor:
        return self.regression.normalized(self.layout.join(x))

    def _moments(self, x: Tensor, vector: Tensor, with_variance: bool = True) -> tuple[Tensor, Tensor]:
        cross = self._between(x, self.regression.inputs)
        whitened = whiten(self.regression.factor, cross) if with_variance else cross[..., :0]
        return cross @ vector, whitened.square().sum(-1)

    def _average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._prior_covariance(x, weights, self.regression.inputs)

    def _prior_covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return (weights[:, None] @ self._between(x, points))[:, 0]

    def _between(self, x: Tensor, points: Tensor) -> Tensor:
        return kernel_matrix(self.regression.terms, x.flatten(0, 1), points).unflatten(0, x.shape[:2])

    def _within(self, x: Tensor) -> Tensor:
        return kernel_matrix(self.regression.terms, points := self._normalized(x), points)

    @constant
    def _rigid_covariance(self) -> Tensor:
        return self._within(self.layout.example[None].double())[0]


class ShiftedGP(PerturbedGP):
    """For a sum of products, K errors in m contexts are K candidates of the product form: (K + m) N kernel values."""

    layout: Shifted

    def __init__(self, regression: Regression, layout: Shifted) -> None:
        super().__init__(regression, layout)
        contexts, of_context = layout.plain.contexts.unique(dim=0, return_inverse=True)
        errors, of_error = layout.contexts[:, len(layout.c_dims) :].unique(dim=0, return_inverse=True)
        self.inner = ProductGP(regression, replace(layout.plain, contexts=contexts))
        self.moves = errors @ torch.eye(len(layout.x_dims)).to(errors)[layout.columns]
        self.cells, self.block_size = (
            of_error * len(contexts) + of_context,
            max(self.inner.block_size // len(errors), 1),
        )

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        table, explained = self._table(weights.double()), self._whitened_average(x, weights).square().sum(-1)
        prior = sum(((in_x @ table @ in_c) * table).sum((-2, -1)) for in_x, in_c in self._factors)
        return self.regression.amplitude.square() * (prior - explained)

    def _normalized(self, x: Tensor) -> Tensor:
        return self.inner._normalized(x[:, None] + self.moves).flatten(0, 1)

    def _times(self, x: Tensor, vector: Tensor) -> Tensor:
        return self._listed(self.inner._times(x, vector))

    def _moments(self, x: Tensor, vector: Tensor, with_variance: bool = True) -> tuple[Tensor, Tensor]:
        mean, explained = map(self._listed, self.inner._moments(x, vector))
        return mean, explained

    def _average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.inner._average(x, self._table(weights).flatten(0, 1)).unflatten(0, (len(weights), -1)).sum(1)

    def _prior_covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        by_error = self.inner._prior_covariance(x, self._table(weights).flatten(0, 1), points)
        return by_error.unflatten(0, (len(weights), -1)).sum(1)

    def _table(self, weights: Tensor) -> Tensor:
        """``(B, n)`` gives ``(B, K, m)``."""
        table = sum_by_index(weights, self.cells, len(self.moves) * len(self.inner.contexts))
        return table.unflatten(1, (len(self.moves), -1))

    def _listed(self, values: Tensor) -> Tensor:
        """``(B K, m)`` gives ``(B, n)``."""
        return values.reshape(-1, len(self.moves) * values.shape[-1])[:, self.cells]

    @constant
    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        """Each term's kernel between the errors, and between the contexts."""
        moves, contexts = self.inner._normalized(self.moves), self.inner.contexts
        in_c = self.inner._covariances(contexts, contexts)
        return list(zip(correlations(self.inner.in_x, moves, moves), in_c, strict=True))


def spreads(model: Model) -> bool:
    """Return whether a model answers for several points when it is asked about one."""
    return any(map(_spreads, _steps(model)))


def unspread(model: Model, layout: Layout) -> tuple[Model, Layout]:
    """Return the model without its one-to-many step, and the layout that does that step's work."""
    steps = _steps(model.eval())
    end = max(place for place, step in enumerate(steps) if _spreads(step)) + 1
    last, n = steps[end - 1], len(layout.contexts)
    if type(last) is AppendFeatures and last._f is None and sum(map(_spreads, steps)) == 1:
        features = last.feature_set.to(layout.contexts)
        if features.shape != layout.contexts.shape or not torch.allclose(features, layout.contexts):
            raise ValueError("The ball's contexts are not the model's feature set; give both the same rows, in order.")
        return _with_steps(model, steps[: end - 1] + steps[end:]), Layout.of(layout.example, layout.contexts)

    spread = _chain([_shallow(step) for step in steps[:end]])  # InputPerturbation changes itself at every call
    count, width = spread(layout.example[None]).shape
    if count != n:
        raise ValueError(
            f"The model's {type(last).__name__} makes {count} points of each x, but the ball has {n} contexts; give "
            "one context for each, in the same order."
        )
    additive = type(last) is InputPerturbation and not last.multiplicative and last.bounds is None
    rigid = additive and isinstance(last.perturbation_set, Tensor) and sum(map(_spreads, steps)) == 1
    moved = Spread(layout.contexts, list(range(width)), [], layout.example, spread, rigid)
    return _with_steps(model, steps[end:]), moved


def _steps(model: Model) -> list[InputTransform]:
    transform = getattr(model, "input_transform", None)
    if isinstance(transform, ChainedInputTransform):
        return list(transform.values())
    return [] if transform is None else [transform]


def _spreads(step: InputTransform) -> bool:
    return getattr(step, "is_one_to_many", False) and step.transform_on_eval


def _chain(steps: list[InputTransform]) -> InputTransform:
    return steps[0] if len(steps) == 1 else ChainedInputTransform(**{f"_{i}": s for i, s in enumerate(steps)}).eval()


def _with_steps(model: Model, steps: list[InputTransform]) -> Model:
    plain = _shallow(model)
    del plain.input_transform
    if steps:
        plain.input_transform = _chain(steps)
    return plain


def _shallow(module: M) -> M:
    """Return a copy that shares the module's tensors and submodules, but not the tables that hold them."""
    twin = copy.copy(module)
    vars(twin).update(_modules=dict(module._modules), _buffers=dict(module._buffers))
    return twin
