"""One function drawn from a model's posterior, evaluated at candidates x contexts."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch
from botorch.exceptions import UnsupportedError
from botorch.models.deterministic import MatheronPathModel
from botorch.models.ensemble import EnsembleModel
from botorch.models.model import Model
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.columns import Columns
from phidro.models.direct import DirectRoute
from phidro.models.low_rank import LowRankRoute
from phidro.models.robust.parts import Part
from phidro.models.stationary import StationaryGP

_FREQUENCIES = 512  # each gives a sine and a cosine, so BoTorch's 1,024 features


class Path(Protocol):
    block_size: int  # the number of candidates to pass at once

    def __call__(self, x: Tensor) -> Tensor:
        """``(B, d_x)`` gives ``(B, n, m)``."""


def draw_path(part: Part, columns: Columns, x: Tensor, contexts: Tensor) -> Path:
    """Draw a path with torch's global generator, for candidates like ``x``."""
    if part.gp is not None:
        return StationaryPath(part.gp, part.warp, columns, contexts)
    return GeneralPath(part, columns, contexts.to(x))


class StationaryPath:
    """A prior of random Fourier features, corrected by the posterior mean of what it misses (Matheron's rule).

    cos(w.x + w.c + phase) splits into a factor in x and one in c, so all the contexts cost one matrix product.
    """

    def __init__(self, gp: StationaryGP, warp: OutcomeTransform | None, columns: Columns, contexts: Tensor) -> None:
        require_memory(6 * _FREQUENCIES * len(contexts), f"A path in {len(contexts):,} contexts", contexts.device)
        self.gp, self.warp, self.columns = gp, warp, columns

        def normals(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.float64, device="cpu").to(gp.inputs.device)

        frequencies = normals(gp.inputs.shape[-1], _FREQUENCIES)
        if gp.nu != math.inf:  # a Matérn kernel's spectrum is Student's t with 2 nu degrees of freedom
            frequencies = frequencies / normals(round(2 * gp.nu), _FREQUENCIES).square().mean(0).sqrt()
        of_cosine, of_sine = normals(2, _FREQUENCIES) / math.sqrt(_FREQUENCIES)

        angles = gp.inputs @ frequencies
        observed = angles.cos() @ of_cosine + angles.sin() @ of_sine + gp.noise.sqrt() * normals(len(gp.inputs))
        missed = replace(gp, targets=gp.targets - observed)
        self.update = LowRankRoute.attempt(missed, columns, contexts) or DirectRoute(missed, columns, contexts)

        self.frequencies = frequencies[columns.decision]
        angles = gp.scaled(contexts, columns.context) @ frequencies[columns.context]
        cosine, sine = angles.cos(), angles.sin()
        factors = torch.cat([of_cosine * cosine + of_sine * sine, of_sine * cosine - of_cosine * sine], dim=-1)
        self.context_factors = gp.amplitude * factors.T
        self.block_size = self.update.block_size

    def __call__(self, x: Tensor) -> Tensor:
        angles = self.gp.scaled(x, self.columns.decision) @ self.frequencies
        prior = torch.cat([angles.cos(), angles.sin()], dim=-1) @ self.context_factors
        values = (prior + self.update.mean(x))[..., None]
        return values if self.warp is None else self.warp.untransform(values)[0]


class GeneralPath:
    """One of BoTorch's Matheron paths, or one member of an ensemble."""

    def __init__(self, part: Part, columns: Columns, contexts: Tensor) -> None:
        self.model, self.columns, self.contexts = part.model, columns, contexts
        if not isinstance(part.model, EnsembleModel):
            self.model = _matheron_path(part.model)
        self.batched = is_ensemble(part.model)
        self.quantile = torch.rand((), dtype=torch.float64, device="cpu").item()  # picks the member
        per_candidate = 2 * _FREQUENCIES * len(contexts) * (part.model.batch_shape.numel() if self.batched else 1)
        require_memory(6 * per_candidate, f"A path in {len(contexts):,} contexts", contexts.device)
        self.block_size = max(4 * block_entries(contexts.device) // per_candidate, 1)

    def __call__(self, x: Tensor) -> Tensor:
        points = self.columns.join(x, self.contexts).flatten(0, 1)
        if self.batched:
            members = self.model(points).flatten(0, -3)
            values = members[int(self.quantile * len(members))]
        else:
            posterior = self.model.posterior(points)
            values = posterior.values[(posterior.weights.cumsum(0)[:-1] < self.quantile).sum()]
        return values.unflatten(0, (len(x), -1))


def _matheron_path(model: Model) -> MatheronPathModel:
    """BoTorch reads a model's kernel and mean, so it would silently miss what a user's own ``forward`` does."""
    if model.forward.__module__.startswith("botorch."):
        with suppress(NotImplementedError):
            return MatheronPathModel(model)
    raise UnsupportedError(
        f"BoTorch cannot draw paths from this {type(model).__name__}: it needs a stock GP with an RBF or Matérn "
        "kernel. Use MaxPosteriorSampling(RobustModel(model, ball)) on a set of candidates."
    )
