"""The posterior of the robust value, in the form that BoTorch's samplers expect."""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.posteriors import Posterior
from botorch.sampling import MCSampler
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.normal import NormalMCSampler
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint

from phidro.ambiguity import AmbiguitySet
from phidro.gp import JointSampler, Layout, Snapshot
from phidro.gp.base import Draws, Extend
from phidro.gp.sampled import transformed
from phidro.memory import block_entries, require_memory
from phidro.seeding import standard_normals

_MOMENT_SAMPLES = 512
_SAMPLES_AT_ONCE = 32  # at least, so that a pass over a Cholesky factor serves several
_GRAPH_KEPT = 2**26  # entries; larger graphs are recomputed block by block in the backward pass


@dataclass(frozen=True)
class Adversary:
    """Selects outputs, applies a posterior transform, and then takes the worst case of each result on its own."""

    ball: AmbiguitySet
    layout: Layout
    repeats: list[int] | None  # each of the ball's contexts' position among the layout's, if some are the same
    maximize: tuple[bool, ...]  # for each output of the model
    outputs: list[int] | None
    transform: PosteriorTransform | None

    def __call__(self, outcomes: Tensor, x: Tensor) -> Tensor:
        """``(..., B, E, q, n, m)`` at the points ``(B, q, d_x)`` gives ``(..., B, E, q, m')``."""
        if self.outputs is not None:
            outcomes = outcomes[..., self.outputs]
        if self.transform is not None:
            outcomes = transformed(self.transform, outcomes, self.layout.join(x[:, None]))
        if self.repeats is not None:
            outcomes = outcomes[..., self.repeats, :]
        by_output = zip(outcomes.unbind(-1), self.directions(outcomes.shape[-1]), strict=True)
        return torch.stack([self.ball.worst_case(each, flag).value for each, flag in by_output], dim=-1)

    def directions(self, n_results: int) -> tuple[bool, ...]:
        """Return whether each result is a least expectation."""
        maximize = self.maximize if self.outputs is None else tuple(self.maximize[output] for output in self.outputs)
        return maximize if self.transform is None else (not _is_total_cost(self.transform, maximize),) * n_results


def _is_total_cost(transform: PosteriorTransform, maximize: tuple[bool, ...]) -> bool:
    """BoTorch maximises what a transform returns. Only a positive sum of minimised outputs is surely minimised."""
    if not isinstance(transform, ScalarizedPosteriorTransform):
        return False
    weights = transform.weights.tolist()
    return all(weight > 0 and not flag for weight, flag in zip(weights, maximize, strict=True) if weight != 0)


class RobustPosterior(Posterior):
    """Samples are ``sample_shape x batch x q x m``: the worst case, at each x, of one joint sample of the model.

    Base samples are flat: first the normals that all rows have in common, then those of each row in turn.
    Gradients flow to the points only.
    """

    def __init__(self, X: Tensor, sampler: JointSampler, adversary: Adversary, members: torch.Size, kept: list) -> None:
        self.X, self.sampler, self.adversary, self.members, self.kept = X, sampler, adversary, members, kept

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
        require_memory(self.sampler.entries(q), f"A joint sample at {q:,} points in {n:,} contexts", self.device)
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
        normals = torch.randn(shape, dtype=torch.float32, device="cpu")  # so that a seed means the same everywhere
        return self.rsample_from_base_samples(sample_shape, normals.to(self.device))

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        if base_samples.shape != (expected := (*sample_shape, *self.base_sample_shape)):
            raise ValueError(f"base_samples has shape {tuple(base_samples.shape)}; this posterior needs {expected}.")
        batches = self.X.reshape(self.batch_shape.numel(), *self.X.shape[-2:])
        normals = base_samples.reshape(torch.Size(sample_shape).numel(), len(batches), base_samples.shape[-1])
        if len(batches) == 1 or normals.stride(1) == 0:  # samplers give every batch the same numbers
            samples = self._sample(batches, _count_shared_rows(batches) if self.sampler.in_order else 0, normals[:, 0])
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
        return adversary(x.new_ones(1, 1, 1, len(adversary.layout.contexts), len(adversary.maximize)), x).shape[-1]

    @cached_property
    def _marginal_samples(self) -> Tensor:
        """Samples of each row on its own, which cost far less than joint ones."""
        normals = standard_normals(_MOMENT_SAMPLES, self._width(1), 0, self.device)
        samples = self._sample(self.X.reshape(-1, 1, self.X.shape[-1]), 0, normals)
        samples = samples.reshape(len(samples), *self.X.shape[:-1], *self.members, samples.shape[-1])
        return samples.transpose(-3, -2) if self.members else samples

    def _width(self, n_rows: int) -> int:
        return self.sampler.n_common + n_rows * self.sampler.n_per_row

    def _sample(self, X: Tensor, n_shared: int, normals: Tensor) -> Tensor:
        """``(B, P + q, d_x)`` and ``(S, width)`` give ``(S, B, E, P + q, m)``. The shared rows are solved once."""
        common, by_row = normals.tensor_split([self.sampler.n_common], dim=-1)
        by_row, own = by_row.unflatten(-1, (X.shape[1], self.sampler.n_per_row)), X[:, n_shared:]
        differentiate, n = torch.is_grad_enabled() and X.requires_grad, len(self.adversary.ball.contexts)
        kept = X.shape[:2].numel() + differentiate * 2 * n * own.shape[:2].numel()  # a gradient keeps the weights
        what = f"Keeping {len(normals):,} samples of {len(X):,} batches of {X.shape[1]:,} points in {n:,} contexts"
        require_memory(len(normals) * self.members.numel() * len(self.adversary.maximize) * kept, what, X.device)
        leading = X[0, :n_shared].detach(), common, by_row[:, :n_shared]
        searching = differentiate or len(X) > 1  # otherwise the question is unlikely to come again
        shared, extend = self._start(*leading) if searching else ([], self.sampler.start(*leading)[1])

        def solve(x: Tensor) -> Tensor:
            return self._worst_cases(extend(x, by_row[:, n_shared:]), x, len(normals))

        blocks = own.split(self._share_of_cache(_SAMPLES_AT_ONCE * own.shape[1]))
        large = differentiate and len(X) * self.sampler.entries(own.shape[1], n_shared) > _GRAPH_KEPT
        with torch.set_grad_enabled(differentiate):
            values = [checkpoint(solve, block, use_reentrant=False) if large else solve(block) for block in blocks]
            return torch.cat([*(each.expand(-1, len(X), -1, -1, -1) for each in shared), torch.cat(values, 1)], -2)

    def _start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[list[Tensor], Extend]:
        """Return the robust values of any shared rows, and how to go on. A search asks the same at every step."""
        question = self.sampler, self.adversary, self.adversary.transform, rows, common, normals
        if not (self.kept and self.kept[0].matches(*question)):
            self.kept.clear()  # frees the last answer before the next is built
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor could not enter a later gradient
                draws, extend = self.sampler.start(rows, common, normals)
                values = [self._worst_cases(draws, rows[None], len(normals))] if len(rows) else []
                self.kept += [Snapshot(*question), (values, extend)]
        return self.kept[1]

    def _worst_cases(self, draws: Draws, x: Tensor, n_samples: int) -> Tensor:
        """Expand a few samples at a time to all the contexts, so that those never fill the memory."""
        size = max(self._share_of_cache(x.shape[:2].numel()) // 2 * 2, _SAMPLES_AT_ONCE)
        blocks = (draws(slice(start, start + size)) for start in range(0, n_samples, size))
        worst = [self.adversary(block.expand(-1, -1, self.members.numel(), -1, -1, -1), x) for block in blocks]
        return torch.cat(worst).to(self.dtype)

    def _share_of_cache(self, n_rows: int) -> int:
        """Return how many times so many rows fit in a block, in every context."""
        return max(block_entries(self.device) // (n_rows * self.members.numel() * len(self.adversary.ball.contexts)), 1)


def _count_shared_rows(X: Tensor) -> int:
    """Return how many leading rows of ``(B, rows, d_x)`` are the same in every batch and need no gradient."""
    same = int((X[:1] == X).all(-1).all(0).cumprod(0).sum())
    if not (X.requires_grad and torch.is_grad_enabled() and same):
        return same % X.shape[1]  # with no row left to follow them, they are no baseline
    leaves = _leaves(X)
    # Irregular, so that nothing cancels, and too small to show in a gradient that a hook on the way retains.
    probe = torch.arange(X.numel(), dtype=X.dtype, device=X.device).sin().add(2).mul(1e-20).view(X.shape)

    def last_matters(n_rows: int) -> bool:
        """Ask autograd whether a gradient on so many leading rows reaches anything."""
        upstream = torch.nn.functional.pad(probe[:, :n_rows], (0, 0, 0, X.shape[1] - n_rows))
        gradients = torch.autograd.grad(X, leaves, upstream, retain_graph=True, allow_unused=True)
        return any(gradient is not None and gradient.any() for gradient in gradients)

    return bisect(range(1, same + 1), False, key=last_matters) if last_matters(same) else same % X.shape[1]


def _leaves(tensor: Tensor) -> list[GradientEdge]:
    """Return the ends of a tensor's autograd graph."""
    nodes = [get_gradient_edge(tensor).node]
    for node in nodes:
        nodes += {earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in nodes}
    return [GradientEdge(node, 0) for node in nodes if not node.next_functions]


@GetSampler.register(RobustPosterior)
def _default_sampler(posterior: RobustPosterior, sample_shape: torch.Size, *, seed: int | None = None) -> MCSampler:
    return WideNormalSampler(sample_shape, seed)


class WideNormalSampler(NormalMCSampler):
    """The default sampler of a ``RobustPosterior``. BoTorch's normal samplers work too."""

    base_samples: Tensor | None

    def _construct_base_samples(self, posterior: Posterior) -> None:
        shape = self._get_collapsed_shape(posterior)
        if self.base_samples is None or self.base_samples.shape != shape:
            n_samples = self.sample_shape.numel()
            normals = standard_normals(n_samples, shape.numel() // n_samples, self.seed, posterior.device)
            self.base_samples = normals.view(shape)
        self.base_samples = self.base_samples.to(posterior.device)
