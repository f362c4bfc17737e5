"""Joint samples of an ensemble of functions."""

import torch
from botorch.models.ensemble import EnsembleModel
from torch import Tensor

from phidro.memory import require_memory
from phidro.models.columns import Columns


class MemberSource:
    """A sample is one member, the same at every point; its one normal number picks it by its weight."""

    n_common, n_per_row = 1, 0

    def __init__(self, model: EnsembleModel, columns: Columns, contexts: Tensor) -> None:
        self.model, self.columns, self.contexts = model, columns, contexts

    def entries(self, n_rows: int) -> int:
        return n_rows * len(self.contexts)

    def draw(self, shared: Tensor, own: Tensor, common: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
        """The samples are not compact: ``(S, B, 1, q, n, m)``."""
        x, n = torch.cat([shared, own.flatten(0, 1)]), len(self.contexts)
        require_memory(
            2 * len(common) * len(x) * n * self.model.num_outputs,
            f"Sampling {type(self.model).__name__} at {len(x):,} points in {n:,} contexts",
            x.device,
        )
        posterior = self.model.posterior(self.columns.join(x, self.contexts.to(x)).flatten(0, 1))
        members = torch.searchsorted(
            posterior.weights.double().cumsum(0)[:-1], torch.special.ndtr(common[:, 0].double())
        )
        values = posterior.values.double().unflatten(1, (len(x), n))[members]
        return values[:, None, None, : len(shared)], values[:, len(shared) :].unflatten(1, (len(own), 1, own.shape[1]))

    def outcomes(self, drawn: Tensor) -> Tensor:
        return drawn
