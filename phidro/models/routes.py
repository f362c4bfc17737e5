"""Choosing how to compute a model's posterior over candidates x contexts."""

from collections.abc import Sequence
from typing import Protocol

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from torch import Tensor

from phidro.models.columns import Columns
from phidro.models.direct import DirectRoute
from phidro.models.general import GeneralRoute
from phidro.models.low_rank import LowRankRoute
from phidro.models.stationary import StationaryGP


class Route(Protocol):
    """The posterior of a fixed model in fixed contexts. x is ``(B, d_x)``; results are ``(B, n)``."""

    columns: Columns
    block_size: int  # the number of candidates to pass at once

    def mean(self, x: Tensor) -> Tensor:
        """Return the posterior means."""

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior means and variances. Rounding can leave a variance just below 0."""

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return q' Sigma q, ``(B,)``, for each candidate's own q, ``(B, n)``. Differentiable in both."""


class ContextPosterior:
    """Finds the fastest exact route for a model, and keeps it for as long as the model and contexts stay the same."""

    def __init__(self, context_dims: Sequence[int] | None = None) -> None:
        self.context_dims = context_dims
        self._kept: tuple[StationaryGP, Tensor, Route] | None = None

    def route(
        self, model: Model, contexts: Tensor, x: Tensor, posterior_transform: PosteriorTransform | None = None
    ) -> Route:
        """Return the route for candidates with the columns and device of ``x``."""
        columns = Columns.locate(x.shape[-1], contexts.shape[-1], self.context_dims)
        check_width(model, x.shape[-1], contexts.shape[-1])
        # Tensors made in inference mode could not take part in a later gradient.
        with torch.inference_mode(False), torch.no_grad():
            gp = StationaryGP.read(model) if posterior_transform is None else None
            if gp is None:
                return GeneralRoute(model, columns, contexts.to(x.device), posterior_transform)
            moved = contexts.to(gp.inputs.device, torch.float64, copy=True)
            if self._kept is not None:
                kept_gp, kept_contexts, route = self._kept
                if route.columns == columns and kept_gp.same_as(gp) and torch.equal(kept_contexts, moved):
                    return route
            route = LowRankRoute.attempt(gp, columns, moved) or DirectRoute(gp, columns, moved)
        self._kept = gp, moved, route
        return route


def check_width(model: Model, d_x: int, d_c: int) -> None:
    """Catch the commonest mistake where the model's width is certain; other transforms may add or drop columns."""
    if isinstance(model, SingleTaskGP) and isinstance(getattr(model, "input_transform", None), Normalize | None):
        d = model.train_inputs[0].shape[-1]
        if d != d_x + d_c:
            raise ValueError(
                f"The model has {d} inputs, but x has {d_x} columns and the contexts have {d_c}; "
                f"give candidates and bounds for the {d - d_c} decision columns only."
            )
