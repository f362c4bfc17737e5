"""Choosing the form of a model's GP, and keeping it for as long as the model stays the same."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NoReturn

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models import ModelListGP, MultiTaskGP
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Normalize
from botorch.utils.transforms import is_ensemble
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Module

from phidro.ambiguity import AmbiguitySet
from phidro.gp.base import GP, ContextGP, Layout
from phidro.gp.combined import Ensemble, Outputs, WeightedSum
from phidro.gp.dense import DenseGP
from phidro.gp.generic import GenericGP, count_outputs, observe
from phidro.gp.perturbed import Perturbed, PerturbedGP, Shifted, ShiftedGP, spreads, unspread
from phidro.gp.product import ProductGP
from phidro.gp.regression import SINGLE_GPS, Regression, read
from phidro.gp.sampled import SampledGP
from phidro.gp.units import check_units
from phidro.kernels import RBF

_CACHE = "_phidro_cache"  # an attribute of the model, so that it lives exactly as long
_LAYOUTS_KEPT = 3


class BatchModel(Model):
    """Stands for the models of many studies, before a part that takes an axis of studies. Only ``bind`` can read it."""

    num_outputs = 1

    def __init__(self, bind: Callable[[Tensor], GP]) -> None:
        super().__init__()
        self.bind = bind

    def posterior(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The models of a batch of studies have no BoTorch posterior.")


def bind(
    model: Model, layout: Layout, transform: PosteriorTransform | None = None, ball: AmbiguitySet | None = None
) -> ContextGP:
    """Return the GP of a model as it is now, in the fastest form that gives the same posterior.

    The same object comes back until the model, the layout or the transform changes. All layouts of one model share
    its Cholesky factor. A ``ball`` is the user's source of the contexts, whose units are then checked.
    """
    if isinstance(model, BatchModel):
        return model.bind(layout.contexts)  # type: ignore[return-value]
    with torch.inference_mode(False), torch.no_grad():  # an inference tensor could not enter a later gradient
        cache, question = _cache(model), (layout.contexts, *layout.c_dims, len(layout.x_dims), transform)
        for asked, gp in cache.bound:
            if asked.matches(*question):
                return gp
        layout = replace(layout, contexts=layout.contexts.clone(), example=layout.example.clone())
        gp = _dispatch(model, cache.regressions, layout, transform)
        if ball is not None and not isinstance(gp.layout, Perturbed):
            for member in members(model):
                check_units(member, layout, ball)
        cache.bound = [(Snapshot(*question), gp), *cache.bound][:_LAYOUTS_KEPT]
        return gp


def _bind_members(regressions: list[Regression], layout: Layout) -> ContextGP:
    """Return the GP of one regression, or the even mixture of several."""
    # An RBF or categorical factor is a product over its columns; a Matérn one must keep to x or to c.
    rough = [set(f.columns) for each in regressions for term in each.terms for f in term.factors if f.smoothness != RBF]
    form: Any = DenseGP if any(each & {*layout.x_dims} and each & {*layout.c_dims} for each in rough) else ProductGP
    if isinstance(layout, Perturbed):
        form = ShiftedGP if isinstance(layout, Shifted) and form is ProductGP else PerturbedGP
    forms = [form(each, layout) for each in regressions]
    return forms[0] if len(forms) == 1 else Ensemble(forms)


def fantasize(model: Model, points: Tensor) -> Model:
    """Return the model as if ``points`` had been observed at their posterior means, which shrinks only its variances.

    Binding the result takes no new Cholesky factorisation: the model's own factor is extended.
    """
    if type(model) in (ModelList, ModelListGP):
        return type(model)(*(fantasize(member, points) for member in model.models))
    with torch.inference_mode(False), torch.no_grad():
        regressions = _cache(model).regressions
        if regressions and len(regressions) == 1 and _is_bare(model):
            believed = copy.copy(model)  # BoTorch's own conditioning would factorise the covariance once more
            believed.train_inputs = (torch.cat([model.train_inputs[0], points]),)
            believed.train_targets = torch.cat([model.train_targets, regressions[0].mean(points).to(points)])
            believed.prediction_strategy = None
        else:
            believed = observe(model, points).eval()
        if regressions:
            vars(believed)[_CACHE] = _Cache(Snapshot(believed), [each.condition(points) for each in regressions])
    return believed


def members(model: Model) -> list[Model]:
    """Return the independent models in a list, however it is nested, or else the model itself."""
    if type(model) in (ModelList, ModelListGP):
        return [member for inner in model.models for member in members(inner)]
    return [model]


def device_of(model: Model) -> torch.device:
    """Return where a model's numbers are."""
    return next((each.device for each in chain(model.parameters(), model.buffers())), torch.get_default_device())


def _dispatch(
    model: Model, regressions: list[Regression] | None, layout: Layout, transform: PosteriorTransform | None
) -> ContextGP:
    if spreads(model):
        model, layout = unspread(model, layout)
        regressions = _cache(model).regressions
    _check_width(model, layout)
    parts: list[ContextGP]
    if members(model) != [model]:
        parts = [bind(member, layout) for member in members(model)]
    elif regressions is None:
        parts = [_unrecognised(model, layout)]
    else:
        groups = [regressions] if is_ensemble(model) else [[each] for each in regressions]
        parts = [_bind_members(group, layout) for group in groups]
    if transform is None:
        return parts[0] if len(parts) == 1 else Outputs(parts)
    if type(transform) is ScalarizedPosteriorTransform and transform.weights.shape == (count_outputs(model),):
        singles = [single for part in parts for single in (part.parts if type(part) is Outputs else [part])]
        if len(singles) == len(transform.weights):
            return WeightedSum(singles, transform.weights, transform.offset)
    return _unrecognised(model, layout, transform)


def _unrecognised(model: Model, layout: Layout, transform: PosteriorTransform | None = None) -> GenericGP:
    """BoTorch's posterior transforms act on a plain Gaussian. Of any other posterior they can take only samples."""
    gp = GenericGP(model, layout, transform)
    return gp if (gp.is_gaussian if transform is None else gp.is_plain) else SampledGP(model, layout, transform)


def _check_width(model: Model, layout: Layout) -> None:
    """Catch the commonest mistake where the model's width is certain; other transforms may add or drop columns."""
    d_x, d_c = len(layout.x_dims), len(layout.c_dims)
    plain = isinstance(model, SINGLE_GPS) or _cache(model).regressions
    if plain and isinstance(getattr(model, "input_transform", None), Normalize | None):
        d = model.train_inputs[0].shape[-1]
        if d != d_x + d_c:
            raise ValueError(
                f"The model has {d} inputs, but x has {d_x} columns and the contexts have {d_c}; "
                f"give candidates and bounds for the {d - d_c} decision columns only."
            )
    if isinstance(model, MultiTaskGP) and model.num_outputs > 1 and d_x + d_c > model.num_non_task_features:
        raise ValueError(
            f"With its task among x or the contexts, this {type(model).__name__} gives one output and not "
            f"{model.num_outputs}; build it with a single task in output_tasks, whichever you like."
        )


def _is_bare(model: Model) -> bool:
    """Return whether a recognised model keeps nothing about its rows but their inputs and targets, as given."""
    transformed = hasattr(model, "input_transform") or hasattr(model, "outcome_transform")
    return not transformed and type(model.likelihood) is GaussianLikelihood and model.train_targets.ndim == 1


class Snapshot:
    """A copy of modules, tensors and immutable settings. Compares by value: parameters can change without a trace."""

    def __init__(self, *things: object) -> None:
        self._state = [item.detach().clone() if isinstance(item, Tensor) else item for item in _state(things)]

    def matches(self, *things: object) -> bool:
        """Return whether all are as they were, down to a model's submodules, settings and training data."""
        state = list(_state(things))
        if len(state) != len(self._state) or not all(map(_alike, state, self._state)):
            return False
        now, then = (
            [item.detach().flatten() for item in side if isinstance(item, Tensor) and not item.is_cpu]
            for side in (state, self._state)
        )
        return not now or torch.equal(torch.cat(now), torch.cat(then))


def _state(things: tuple[object, ...]) -> Iterator[object]:
    for thing in things:
        if not isinstance(thing, Module):
            yield thing
            continue
        yield type(thing)  # to hold the model itself would keep it alive, and its factor with it
        for module in thing.modules():
            yield from (*module._modules.values(), *module._parameters.values(), *module._buffers.values())
            for held in vars(module).values():
                if type(held) in (tuple, list):
                    yield from (item for item in held if isinstance(item, Tensor))
                elif type(held) is not dict and isinstance(held, (Tensor, float, int, str)):
                    yield held


def _alike(now: object, then: object) -> bool:
    """The numbers of tensors on a GPU are left out, so that all can be compared with one read."""
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        same_kind = now.dtype == then.dtype and now.device == then.device
        return same_kind and (torch.equal(now, then) if now.is_cpu else now.shape == then.shape)
    return now is then or (type(now) is type(then) and now == then)


@dataclass
class _Cache:
    snapshot: Snapshot
    regressions: list[Regression] | None
    bound: list[tuple[Snapshot, ContextGP]] = field(default_factory=list)

    def __reduce__(self) -> tuple[type, tuple]:
        """A pickle or a deep copy of the model leaves the cache behind."""
        return type(None), ()


def _cache(model: Model) -> _Cache:
    cache = vars(model).get(_CACHE)
    if cache is None or not cache.snapshot.matches(model):
        regressions = read(model.eval())  # from here on, train_inputs are the transformed ones
        if cache is not None and regressions is None and isinstance(model, ExactGP):
            model.prediction_strategy = None  # GPyTorch would go on predicting with the old numbers
        cache = vars(model)[_CACHE] = _Cache(Snapshot(model), regressions)
    return cache
