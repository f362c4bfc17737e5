"""A model whose posterior is not Gaussian: an ensemble, a network, or anything else that can be sampled."""

from collections.abc import Callable

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.posteriors import Posterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from phidro.gp.base import Draws, Extend, JointSampler, constant, no_draws
from phidro.gp.generic import GROUP, GenericGP
from phidro.seeding import derive_seed, seeded

_MOMENT_SAMPLES = 256


class SampledGP(GenericGP):
    """It asks the posterior for nothing but samples, or an ensemble's members. Any transform is applied to those."""

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points, weights = self.layout.join(x), None
        if self._has_members:
            posterior = self._posterior(points.flatten(0, 1))
            values, weights = self._checked(posterior.values, (points.shape[:2].numel(),)), posterior.weights
        elif self.transform is None and self._has_moments:
            return super().marginals(x)
        else:  # every candidate has the same random numbers, so that its score is a function of x alone
            groups = (group for each in points for group in each.split(GROUP))
            values = torch.cat([self.draw(group, _MOMENT_SAMPLES, 0).flatten(0, 1) for group in groups], 1)
        if self.transform is not None:
            values = transformed(self.transform, values.unflatten(1, points.shape[:2]), points).flatten(1, 2)
        members = EnsemblePosterior(values, weights)
        mean, variance = self._by_output(torch.stack([members.mean, members.variance]), len(x))
        return mean, variance

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        first = normals.reshape(-1, *normals.shape[-2:])[0, :, :1]
        samples = self.sampler.start(x[:0], first, first[:, :0])[1](x[:, None], first[:, :0])(slice(None))
        each = torch.arange(len(first), device=x.device)  # an ensemble's members take turns
        return samples[each, :, each % self.n_members, 0].permute(3, 1, 0, 2).squeeze(0)

    def path(self) -> Callable[[Tensor], Tensor]:
        """One member of an ensemble, picked by its weight."""
        if not self._has_members:
            return super().path()
        quantile = torch.rand(1, dtype=torch.float64, device="cpu").to(self.layout.contexts.device)
        return lambda x: self._by_output(self.members(self.layout.join(x).flatten(0, 1), quantile), len(x))[0]

    @constant
    def sampler(self) -> JointSampler:
        return _MemberSampler(self) if self._has_members else _SeededSampler(self)

    @property
    def n_members(self) -> int:  # type: ignore[override]
        return self.model.batch_shape.numel() if is_ensemble(self.model) else 1

    def members(self, points: Tensor, quantiles: Tensor) -> Tensor:
        """Return the member at each of S quantiles of the weights: ``(k, d)`` gives ``(S, k, m)``."""
        posterior = self._posterior(points)
        values = self._checked(posterior.values, points.shape[:-1])
        return values[torch.searchsorted(posterior.weights.double().cumsum(0)[:-1], quantiles)]

    def draw(self, points: Tensor, n_samples: int, seed: int) -> Tensor:
        """Return samples that are joint over ``(k, d)``, ``(S, E, k, m)``. The seed covers a network's dropout too."""
        with seeded(seed, points.device):
            try:
                samples = self._posterior(points).rsample(torch.Size([n_samples]))
            except NotImplementedError as error:
                raise UnsupportedError(
                    f"The posterior of {type(self.model).__name__} cannot be sampled; give it an rsample method."
                ) from error
        shape = (*self.model.batch_shape, len(points)) if is_ensemble(self.model) else (len(points),)
        return self._checked(samples, shape).view(n_samples, self.n_members, len(points), -1)

    @constant
    def _has_members(self) -> bool:
        return isinstance(self._example, EnsemblePosterior) and not is_ensemble(self.model)

    def _checked(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return ``(S, *shape, m)`` in float64. Outputs that form a table are flattened."""
        if values.shape[1 : 1 + len(shape)] != shape or values.shape[1 + len(shape) :].numel() != self._n_given:
            raise self._misshapen(values.shape[1:], shape)
        return values.double().reshape(len(values), *shape, -1)

    def _posterior(self, points: Tensor, noisy: bool = False) -> Posterior:
        return self._untransformed(points, noisy)

    @constant
    def _has_moments(self) -> bool:
        try:
            return self._example.mean.shape == self._example.variance.shape == (1, self.n_outputs)
        except (AttributeError, NotImplementedError):
            return False


class _MemberSampler:
    """A sample of an ensemble is one member, the same at every point. One normal picks it by its weight."""

    n_common, n_per_row, in_order = 1, 0, True

    def __init__(self, gp: SampledGP) -> None:
        self.gp = gp

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        return n_rows * len(self.gp.layout.contexts)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        def extend(x: Tensor, its_normals: Tensor) -> Draws:
            return self._values(self.gp.layout.join(x), common[:, 0]).__getitem__

        return extend(rows[None], normals) if len(rows) else no_draws, extend

    def _values(self, points: Tensor, normals: Tensor) -> Tensor:
        """``(B, q, n, d)`` and ``(S,)`` give ``(S, B, E, q, n, m)``."""
        values = self.gp.members(points.flatten(0, -2), torch.special.ndtr(normals.double()))
        return values.unflatten(1, points.shape[:-1])[:, :, None]


class _SeededSampler(_MemberSampler):
    """The normals seed the posterior's own ``rsample``. Each batch starts from that seed, and is drawn whole."""

    in_order = False

    def _values(self, points: Tensor, normals: Tensor) -> Tensor:
        seed = derive_seed(*normals.float().abs().cpu().view(torch.int32).tolist())
        values = torch.stack([self.gp.draw(batch.flatten(0, 1), len(normals), seed) for batch in points], 1)
        return values.unflatten(3, points.shape[1:3])


def transformed(transform: PosteriorTransform, outcomes: Tensor, points: Tensor) -> Tensor:
    """Apply a posterior transform to samples ``(..., q, n, m)`` at the points ``(..., q, n, d)``."""
    flat, dtype = outcomes.flatten(-3, -2), points.dtype
    if type(transform) is ScalarizedPosteriorTransform:  # whose weights are often left in float32
        transform, dtype = ScalarizedPosteriorTransform(transform.weights.to(flat), transform.offset), flat.dtype
    values = transform.evaluate(Y=flat.to(dtype), X=points.flatten(-3, -2))
    if values.shape[: flat.ndim - 1] != flat.shape[:-1]:
        raise UnsupportedError(
            f"{type(transform).__name__} mixes different points; give a posterior transform whose evaluate() maps "
            "the outputs at each point on their own."
        )
    return values.reshape(*outcomes.shape[:-1], -1)
