"""Choosing how to sample each part of a model."""

import torch
from botorch.models.ensemble import EnsembleModel
from botorch.models.model import Model
from torch import Tensor

from phidro.models.columns import Columns
from phidro.models.robust.gaussian import GaussianSource
from phidro.models.robust.members import MemberSource
from phidro.models.robust.parts import Part, split
from phidro.models.robust.product import ProductSource
from phidro.models.robust.snapshot import Snapshot
from phidro.models.robust.source import Source


class Sources:
    """The fastest source for each part of a model as it is now, in the distinct contexts among the given ones."""

    def __init__(self, model: Model, contexts: Tensor, columns: Columns, x: Tensor) -> None:
        positions: dict[tuple[float, ...], int] = {}
        index = [positions.setdefault(tuple(context), len(positions)) for context in contexts.tolist()]
        self.repeats = None if len(positions) == len(index) else index  # each context's position among the distinct
        # Tensors made in inference mode could not take part in a later gradient.
        with torch.inference_mode(False), torch.no_grad():
            distinct = contexts.new_tensor(list(positions), device=x.device)
            self.parts = [_choose(part, columns, distinct, x.flatten(0, -2)[:1]) for part in split(model, columns)]
        self._snapshot = Snapshot(model, contexts, columns, x.dtype, x.device)
        self.last: tuple[Snapshot, Tensor] | None = None  # the robust values of the latest shared rows

    def suit(self, model: Model, contexts: Tensor, columns: Columns, x: Tensor) -> bool:
        """Return whether these are still the sources for the given arguments."""
        return self._snapshot.matches(model, contexts, columns, x.dtype, x.device)


def _choose(part: Part, columns: Columns, contexts: Tensor, x: Tensor) -> Source:
    if isinstance(part.model, EnsembleModel):
        return MemberSource(part.model, columns, contexts)
    product = None if part.gp is None else ProductSource.attempt(part.gp, columns, contexts, part.warp)
    return product or GaussianSource(part.model, columns, contexts, x)
