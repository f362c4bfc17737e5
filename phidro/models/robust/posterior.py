"""The posterior of the robust value, in the form that BoTorch's samplers expect."""

from collections.abc import Sequence
from functools import cached_property

import torch
from botorch.posteriors import Posterior
from botorch.sampling import MCSampler
from botorch.sampling.get_sampler import GetSampler
from torch import Tensor

from phidro.memory import require_memory
from phidro.models.blocks import block_entries
from phidro.models.robust.adversary import Adversary
from phidro.models.robust.choice import Sources
from phidro.models.robust.normals import WideNormalSampler, standard_normals
from phidro.models.robust.rows import count_shared_rows
from phidro.models.robust.snapshot import Snapshot

_MOMENT_SAMPLES = 512


class RobustPosterior(Posterior):
    """Samples are ``sample_shape x batch x q x m``: the worst case, at each x, of one joint sample of the model.

    Base samples are flat: first the normals that all rows have in common, then those of each row in turn.
    Gradients flow to the points only.
    """

    def __init__(self, X: Tensor, sources: Sources, adversary: Adversary, members: torch.Size) -> None:
        self.X, self.sources, self.adversary, self.members = X, sources, adversary, members
        self._common = [source.n_common for source in sources.parts]
        self._per_row = [source.n_per_row for source in sources.parts]

    @property
    def device(self) -> torch.device:
        return self.X.device

    @property
    def dtype(self) -> torch.dtype:
        return self.X.dtype

    @property
    def batch_shape(self) -> torch.Size:
        return self.X.shape[:-2]

    @property
    def base_sample_shape(self) -> torch.Size:
        """Every sampler asks for this first, so a hopeless request is refused here, before any number is drawn."""
        q, n = self.X.shape[-2], len(self.adversary.ball.contexts)
        entries = max(source.entries(q) for source in self.sources.parts)
        require_memory(entries, f"A joint sample of this model at {q:,} points in {n:,} contexts", self.device)
        return torch.Size([*self.batch_shape, self._width(q)])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    @property
    def mean(self) -> Tensor:
        """An estimate from 512 fixed samples, so it is a smooth function of x."""
        return self._marginal_samples.mean(0)

    @property
    def variance(self) -> Tensor:
        """An estimate from the same samples as ``mean``."""
        return self._marginal_samples.var(0)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        sample_shape = torch.Size([1] if sample_shape is None else sample_shape)
        shape = sample_shape + self.base_sample_shape
        require_memory(shape.numel(), f"A table of base samples of shape {tuple(shape)}", self.device)
        return self.rsample_from_base_samples(sample_shape, torch.randn(shape, dtype=torch.float32, device=self.device))

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        if base_samples.shape != (expected := (*sample_shape, *self.base_sample_shape)):
            raise ValueError(
                f"base_samples has shape {tuple(base_samples.shape)}, but this posterior needs {expected}."
            )
        batches = self.X.reshape(self.batch_shape.numel(), *self.X.shape[-2:])
        normals = base_samples.reshape(torch.Size(sample_shape).numel(), len(batches), base_samples.shape[-1])
        if len(batches) == 1 or normals.stride(1) == 0:  # samplers give every batch the same numbers
            samples = self._sample(batches, count_shared_rows(self.X), normals[:, 0])
        else:
            samples = torch.cat([self._sample(x[None], 0, normals[:, i]) for i, x in enumerate(batches)], dim=1)
        return samples.reshape(*sample_shape, *self.batch_shape, *self.members, *samples.shape[-2:])

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        return torch.Size([*sample_shape, *self.batch_shape, *self.members, self.X.shape[-2], self._n_outputs])

    @cached_property
    def _n_outputs(self) -> int:
        """Only running a posterior transform tells how many outputs it has."""
        adversary, x = self.adversary, self.X.detach().flatten(0, -2)[None, :1]
        if adversary.transform is None:
            return len(adversary.outputs or adversary.maximize)
        return adversary(x.new_ones(1, 1, 1, len(adversary.ball.contexts), len(adversary.maximize)), x).shape[-1]

    @cached_property
    def _marginal_samples(self) -> Tensor:
        """Samples of each row on its own, which cost far less than joint ones."""
        normals = standard_normals(_MOMENT_SAMPLES, self._width(1), 0, self.device)
        samples = self._sample(self.X.reshape(-1, 1, self.X.shape[-1]), 0, normals)
        samples = samples.reshape(len(samples), *self.X.shape[:-1], *self.members, samples.shape[-1])
        return samples.transpose(-3, -2) if self.members else samples

    def _width(self, n_rows: int) -> int:
        return sum(self._common) + n_rows * sum(self._per_row)

    def _sample(self, X: Tensor, n_shared: int, normals: Tensor) -> Tensor:
        """``(B, P + q, d_x)`` and ``(S, width)`` give ``(S, B, E, P + q, m)``. The shared rows are solved once."""
        shared, own = X[0, :n_shared].detach(), X[:, n_shared:]
        common, by_row = normals.tensor_split([sum(self._common)], dim=-1)
        by_row = by_row.unflatten(-1, (X.shape[1], sum(self._per_row)))
        inputs = zip(self.sources.parts, common.split(self._common, -1), by_row.split(self._per_row, -1), strict=True)
        differentiate, n = torch.is_grad_enabled() and X.requires_grad, len(self.adversary.ball.contexts)
        kept = X.shape[:2].numel() + differentiate * 2 * n * own.shape[:2].numel()  # a gradient keeps the weights
        require_memory(
            len(normals) * self.members.numel() * len(self.adversary.maximize) * kept,
            f"Keeping {len(normals):,} samples of {len(X):,} batches of {X.shape[1]:,} points in {n:,} contexts",
            X.device,
        )
        with torch.set_grad_enabled(differentiate):
            draws = [source.draw(shared, own, *its_normals) for source, *its_normals in inputs]
            at_shared, at_own = zip(*draws, strict=True)
            values = [self._worst_cases(at_own, own)] if own.numel() else []
            if n_shared:
                values.insert(0, self._shared_worst_cases(at_shared, shared[None]).expand(-1, len(X), -1, -1, -1))
            return torch.cat(values, dim=-2)

    @torch.no_grad()
    def _shared_worst_cases(self, drawn: Sequence[Tensor], x: Tensor) -> Tensor:
        """An optimiser asks about the same baseline at every step, so the last answer is kept."""
        question = (self.adversary, self.adversary.transform, x)
        if self.sources.last is None or not self.sources.last[0].matches(*question, *drawn):
            self.sources.last = Snapshot(*question, uncopied=drawn), self._worst_cases(drawn, x)
        return self.sources.last[1]

    def _worst_cases(self, drawn: Sequence[Tensor], x: Tensor) -> Tensor:
        """Expand a few samples at a time to all the contexts, so that those never fill the memory."""
        entries = x.shape[:2].numel() * self.members.numel() * len(self.adversary.ball.contexts)
        size = max(block_entries(x.device) // entries, 1)
        worst = []
        for blocks in zip(*(samples.split(size) for samples in drawn), strict=True):
            parts = [source.outcomes(block) for source, block in zip(self.sources.parts, blocks, strict=True)]
            parts = [part.expand(-1, -1, self.members.numel(), -1, -1, -1) for part in parts]
            worst.append(self.adversary(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1), x))
        return torch.cat(worst).to(self.dtype)


@GetSampler.register(RobustPosterior)
def _default_sampler(posterior: RobustPosterior, sample_shape: torch.Size, *, seed: int | None = None) -> MCSampler:
    return WideNormalSampler(sample_shape, seed)
