"""Thompson sampling of the robust value."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.sampled.paths import Path, draw_path
from phidro.ambiguity import AmbiguitySet
from phidro.models import map_blocks
from phidro.models.blocks import as_floats
from phidro.models.columns import Columns
from phidro.models.robust.adversary import check_directions, transformed
from phidro.models.robust.parts import check_model, split
from phidro.models.robust.snapshot import Snapshot
from phidro.seeding import derive_seed, seeded


class RobustThompsonSampling(AcquisitionFunction):
    """rho(f(x, .)) for one function f drawn from the posterior.

    Each number of pending points has its own f. So ``optimize_acqf(..., q=q, sequential=True)`` and
    ``optimize_acqf_discrete`` return the maximisers of q independent draws, at a cost that is linear in q.

    Args:
        model: A BoTorch model of (x, c) with an RBF or Matérn kernel, an ``EnsembleModel``, or a list of these.
        ball: The contexts and the distributions of them that the adversary may choose.
        context_dims: The model's input column for each column of the contexts. By default the last ones.
        maximize: Whether large outcomes are good. With ``False`` the score is that of the negated outcome.
        posterior_transform: Applied before the adversary; needed for a model with several outputs.
        seed: Fixes the draws. By default it comes from torch's global generator.
    """

    def __init__(
        self,
        model: Model,
        ball: AmbiguitySet,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
        seed: int | None = None,
    ) -> None:
        check_model(model)
        super().__init__(model)
        if model.num_outputs != 1 and not getattr(posterior_transform, "scalarize", False):
            raise UnsupportedError(
                f"{type(model).__name__} has {model.num_outputs} outputs; give a posterior_transform that makes one."
            )
        self.ball = ball
        self.context_dims = context_dims
        [self.maximize] = check_directions(maximize, 1)
        self.posterior_transform = posterior_transform
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self.X_pending: Tensor | None = None
        self._drawn: tuple[Snapshot, list[Path]] | None = None

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        """Score candidates: ``batch x 1 x d_x`` gives ``batch``."""
        if X.shape[-2] != 1:
            # A joint optimiser keeps the restart with the best sum, in which most draws are at a local optimum.
            raise UnsupportedError(
                f"X has q = {X.shape[-2]}, but each Thompson sample is maximised on its own; pass sequential=True."
            )
        x = as_floats(X).flatten(0, -2)
        columns = Columns.locate(x.shape[-1], self.ball.contexts.shape[-1], self.context_dims)
        paths = self._paths(columns, x)
        size = min(path.block_size for path in paths)
        return map_blocks(partial(self._score, paths, columns), x, size).view(X.shape[:-2])

    def _score(self, paths: list[Path], columns: Columns, x: Tensor) -> Tensor:
        values = torch.cat([path(x) for path in paths], dim=-1)
        if self.posterior_transform is not None:
            values = transformed(self.posterior_transform, values, columns.join(x, self.ball.contexts.to(x)))
        return self.ball.worst_case(values[..., 0] if self.maximize else -values[..., 0]).value

    def _paths(self, columns: Columns, x: Tensor) -> list[Path]:
        """Return the current draw from the model as it is now."""
        n_pending, contexts = 0 if self.X_pending is None else self.X_pending.shape[-2], self.ball.contexts
        question = (self.model, contexts, self.seed, n_pending, columns, x.dtype, x.device)
        if self._drawn is None or not self._drawn[0].matches(*question):
            seed = derive_seed(self.seed, n_pending)
            # Tensors made in inference mode could not take part in a later gradient.
            with torch.inference_mode(False), torch.no_grad(), seeded(seed, x.device):
                paths = [draw_path(part, columns, x, contexts.to(x.device)) for part in split(self.model, columns)]
            self._drawn = Snapshot(*question), paths
        return self._drawn[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_drawn": None}
