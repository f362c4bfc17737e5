"""Splitting a model into parts that are independent of each other."""

import copy
from dataclasses import dataclass

import torch
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.model import Model, ModelList
from botorch.models.transforms import ChainedOutcomeTransform, Log, Standardize
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.transforms import is_ensemble

from phidro.models.columns import Columns
from phidro.models.routes import check_width
from phidro.models.stationary import StationaryGP


@dataclass(frozen=True)
class Part:
    """A model of some of the outputs. Where ``gp`` is known, the outcome is that GP untransformed by ``warp``."""

    model: Model
    gp: StationaryGP | None
    warp: OutcomeTransform | None


def split(model: Model, columns: Columns) -> list[Part]:
    """Return parts whose outputs, in order, are those of the model."""
    check_model(model)
    for member in _members(model):
        check_width(member, len(columns.decision), len(columns.context))
    return [part for member in _members(model) for part in _outputs(member.eval()) or [_read(member)]]


def check_model(model: Model) -> None:
    """Refuse a model that does not give one value per output at each (x, c)."""
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}; give a BoTorch model of (x, c).")
    for member in _members(model):
        name = type(member).__name__
        if getattr(getattr(member, "input_transform", None), "is_one_to_many", False):
            raise UnsupportedError(
                f"The {type(member.input_transform).__name__} of this {name} already turns one point into several. "
                "Remove it, since the ball supplies the contexts, or keep it and use PhiRiskMeasure."
            )
        if len(batch_shape(member)) > is_ensemble(member):
            raise UnsupportedError(
                f"This {name} has the batch shape {tuple(batch_shape(member))}; give one model, not a batch of them."
            )


def batch_shape(model: Model) -> torch.Size:
    """Return the batch shape, also for a list of unlike models and for those that define none."""
    return torch.broadcast_shapes(*(_own_batch_shape(member) for member in _members(model)))


def _own_batch_shape(model: Model) -> torch.Size:
    try:
        return model.batch_shape
    except NotImplementedError:
        return torch.Size()


def _members(model: Model) -> list[Model]:
    if type(model) in (ModelList, ModelListGP):
        return [member for inner in model.models for member in _members(inner)]
    return [model]


def _outputs(model: Model) -> list[Part] | None:
    """Return the outputs of a stationary ``SingleTaskGP`` one by one. BoTorch cannot separate those of every model."""
    if type(model) is not SingleTaskGP or model.num_outputs == 1:
        return None
    try:
        parts = [_read(model.subset_output([output])) for output in range(model.num_outputs)]
    except (IndexError, RuntimeError, UnsupportedError):
        return None
    return parts if all(part.gp is not None for part in parts) else None


def _read(model: Model) -> Part:
    """Look for a stationary GP, also under an outcome transform that takes logarithms."""
    warp = getattr(model, "outcome_transform", None)
    steps = {type(step) for step in (warp.values() if isinstance(warp, ChainedOutcomeTransform) else [warp])}
    if not {Log} <= steps <= {Log, Standardize}:
        return Part(model, StationaryGP.read(model), None)
    unwarped = copy.copy(model)
    unwarped._modules = {name: module for name, module in model._modules.items() if module is not warp}
    return Part(model, StationaryGP.read(unwarped), warp)
