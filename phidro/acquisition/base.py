"""What lets BoTorch's optimiser find the same point whatever the outcome's units."""

import inspect
from traceback import walk_stack
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

_TRANSPARENT = "torch.", "botorch.acquisition.fixed_feature", "botorch.utils.transforms", __name__
_RESOLUTION = 1e-6  # of a score; in a smaller unit, its rounding would exceed SciPy's tolerance


class UnitFreeAcquisition(AcquisitionFunction):
    """Scores are in the outcome's units, but SciPy sees them standardised.

    SciPy's first step and its tolerances are absolute, so on scores near 1e-6 it would stop where it starts. BoTorch
    has no hook for this, and the call stack alone tells that SciPy is asking. ``optimize_acqf`` scores its result anew.
    """

    _ascent: tuple[Tensor, Tensor, Tensor] | None = None  # the latest one's starts, level and unit

    def __call__(self, X: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scores = super().__call__(X, *args, **kwargs)
        if (starts := _starts_of_ascent()) is None:
            return scores
        if self._ascent is None or self._ascent[0] is not starts:
            level = scores.detach().max()
            slope = torch.autograd.grad(scores.sum(), X, retain_graph=True)[0] if scores.requires_grad else level
            unit = slope.abs().max().maximum(_RESOLUTION * level.abs())
            self._ascent = starts, level, unit.where(unit > 0, 1.0)
        return (scores - self._ascent[1]) / self._ascent[2]


def _starts_of_ascent() -> Tensor | None:
    """Return the initial conditions of ``gen_candidates_scipy``, if a score goes straight to its objective."""
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    caller = next((frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_TRANSPARENT)), None)
    if caller is None or caller.f_code.co_qualname != "gen_candidates_scipy.<locals>.f":
        return None
    ascent = next(frame for frame in frames if frame.f_code.co_name == "gen_candidates_scipy")
    return ascent.f_locals["initial_conditions"]
