"""Noticing contexts that are in other units than the model's inputs, where every decision would look alike."""

import warnings

import torch
from botorch import settings
from botorch.exceptions import InputDataWarning
from botorch.models import MultiTaskGP
from botorch.models.kernels import CategoricalKernel
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp.base import Layout

_REACH = 2.0  # widths of the rows' range; a reference may lie this far beyond them
_CHANCE = 1e-4  # that evenly drawn rows leave a larger gap; few rows say little about their range
_TAIL = 0.05  # the weight of contexts that may lie anywhere
_SHRUNKEN = 20  # a ratio of sizes


def check_units(model: Model, layout: Layout, ball: AmbiguitySet) -> None:
    """Refuse a column of the contexts that is far from the model's rows, or of another order of magnitude."""
    rows = _rows(model, len(layout.x_dims) + len(layout.c_dims))
    if rows is None or settings.validate_input_scaling.off():
        return
    normalizing = [each for each in model.modules() if isinstance(each, Normalize)]
    reach, growth = (max(_CHANCE ** (-1 / max(n, 1)), 1 + _REACH) for n in (len(rows) - 1, len(rows)))
    weights, levels = ball.weights.cpu(), _categorical_columns(model)
    for column, dim in enumerate(layout.c_dims):
        contexts, seen = ball.contexts[:, column].cpu(), rows[:, dim].tolist()
        low, high = _expected_range(seen, dim, normalizing)
        if low == high or dim in levels:
            continue
        least, most, size = contexts.min().item(), contexts.max().item(), max(-low, high)
        apart = max(least - high, low - most) > (reach - 1) * (high - low)
        large = contexts.abs() > growth * size
        enlarged = 2 * large.sum() >= len(contexts) and weights[large].sum() > _TAIL
        shrunken = least < most and _SHRUNKEN * max(-least, most) < size
        normalised = 0 <= least <= most - 0.5 <= 0.5
        problem = (
            f"Column {column} of the ball's contexts runs from {least:.4g} to {most:.4g}, but the model's input {dim} "
            f"was trained on {min(seen):.4g} to {max(seen):.4g}. Give the contexts in the units of the training "
            "inputs, before any input transform, and check context_dims. If both are right, give the model a Normalize "
            "whose bounds cover the contexts, or work within botorch.settings.validate_input_scaling(False)."
        )
        if apart or enlarged or (normalised and low > 1) or (shrunken and 2 * max(-least, most) < max(low, -high)):
            raise ValueError(problem)
        if shrunken and normalised:  # yet within the range, so it may be meant
            warnings.warn(problem, InputDataWarning, stacklevel=1)


def _expected_range(seen: list[float], dim: int, normalizing: list[Normalize]) -> tuple[float, float]:
    """Return the range of an input's rows and of its declared bounds. BoTorch expects the unit interval by default."""
    ends, size = [min(seen), max(seen)], max(map(abs, seen))
    tiny = normalizing and size <= 0.01 and len(seen) >= 10  # so many such rows, normalised, are in units of their own
    if size <= 2 and not tiny:
        ends += [0, 1]
    for each in normalizing[:1]:
        columns = each.indices.tolist() if hasattr(each, "indices") else list(range(each.bounds.shape[-1]))
        if dim in columns and not each.learn_bounds:
            ends += each.bounds[..., columns.index(dim)].flatten().tolist()
    return min(ends), max(ends)


def _rows(model: Model, width: int) -> Tensor | None:
    """Return the training inputs as the user gave them, if the model keeps them, and has so many columns."""
    owner = next((each for each in model.modules() if getattr(each, "train_inputs", None)), None)
    if owner is None or not isinstance(rows := owner.train_inputs[0], Tensor):
        return None
    if getattr(owner, "_has_transformed_inputs", False):
        rows = owner._original_train_inputs
    elif not isinstance(owner, Model) and (transform := getattr(model, "input_transform", None)) is not None:
        if not isinstance(transform, Normalize):
            return None
        rows = transform.untransform(rows)  # a variational GP keeps only the transformed ones
    if isinstance(owner, MultiTaskGP) and rows.shape[-1] == width + 1:
        rows = rows[..., torch.arange(width + 1, device=rows.device) != owner._task_feature]
    return rows[(0,) * (rows.ndim - 2)] if rows.numel() and rows.shape[-1] == width else None


def _categorical_columns(model: Model) -> set[int]:
    """Levels have no units, and a model expects some that it has not seen."""
    kernels = [each for each in model.modules() if isinstance(each, CategoricalKernel)]
    return {dim for kernel in kernels if kernel.active_dims is not None for dim in kernel.active_dims.tolist()}
