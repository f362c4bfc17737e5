"""Any BoTorch model, through ``model.posterior``."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import gpytorch
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.deterministic import MatheronPathModel
from botorch.models.ensemble import EnsembleModel
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from botorch.utils.transforms import is_ensemble
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.gp.base import Draws, Extend, JointSampler, Layout, constant, no_draws
from phidro.gp.gaussian import CholeskySampler, GaussianGP
from phidro.memory import require_memory

_GROUP = 32  # points that share a joint covariance, which is built and then thrown away
_CALLS_KEPT = 4  # calls whose graphs are held at once; beyond this they are recomputed in the backward pass
_PATH_FEATURES = 1024  # of each of BoTorch's paths


class GenericGP(GaussianGP):
    """Asks the model for small groups of points, so that the cost of marginals grows with n and not with n²."""

    def __init__(self, model: Model, layout: Layout, transform: PosteriorTransform | None = None) -> None:
        n, d = len(layout.contexts), len(layout.x_dims) + len(layout.c_dims)
        require_memory(n * (4 * d + 16), f"One candidate in {n:,} contexts", layout.contexts.device)
        self.model, self.layout, self.transform = model, layout, transform
        self.n_outputs = model.num_outputs if transform is None else 1
        targets = getattr(model, "train_targets", None)
        self.n_observations = targets.shape[-1] if isinstance(targets, Tensor) else math.inf
        self.points_per_call = 2048 if layout.contexts.is_cpu else 2**17
        self.block_size = max(self.points_per_call // n, 1)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.layout.join(x).flatten(0, 1)
        padded = torch.cat([points, points[-1:].expand(-len(points) % _GROUP, -1)])
        calls = padded.unflatten(0, (-1, _GROUP)).split(self.points_per_call // _GROUP)
        recompute = len(calls) > _CALLS_KEPT and points.requires_grad
        if recompute:
            self._moments(calls[0][:1].detach())  # fills the model's caches, so that both passes do the same work
        moments = partial(checkpoint, self._moments, use_reentrant=False) if recompute else self._moments
        mean, variance = self._by_output(torch.cat([moments(call) for call in calls], 1)[:, : len(points)], len(x))
        return mean, variance

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        n = len(self.layout.contexts)
        require_memory(10 * len(x) * (n * self.n_outputs) ** 2, f"The joint posterior of {n:,} contexts", x.device)
        self._require_gaussian()
        within = self.joint(self.layout.join(x))[1].view(len(x), n, self.n_outputs, n, self.n_outputs)
        return torch.einsum("bi,bimjm,bj->mb", weights.double(), within, weights.double()).squeeze(0)

    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        self._require_gaussian()
        cross = self.between(self.layout.join(x).flatten(0, 1), points)
        cross = cross.view(*weights.shape, self.n_outputs, len(points), self.n_outputs)
        return torch.einsum("bi,bimkm->mbk", weights.double(), cross).squeeze(0)

    def variance_of_result(self, points: Tensor) -> Tensor:
        return self._moments(points[:, None], noisy=True)[1].T.squeeze(0).double()

    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        outcomes = None if y is None else y.reshape(-1, len(points)).T
        return type(self)(observe(self.model, self._cast(points), outcomes), self.layout, self.transform)

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        normal = self._unwrap(self._posterior(points))[0].distribution
        covariance = normal.covariance_matrix
        if isinstance(normal, MultitaskMultivariateNormal) and not normal._interleaved:
            order = torch.arange(covariance.shape[-1], device=points.device).view(normal.num_tasks, -1).T.flatten()
            covariance = covariance[..., order, :][..., order]
        mean = normal.mean.double().reshape(*points.shape[:-2], self.n_members, -1)
        return mean.movedim(-2, 0), covariance.double().reshape(*mean.shape, -1).movedim(-3, 0)

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        # A call costs (left + right)², which for each point of the left is least when both are equally many.
        blocks, known = left.split(max(len(right), 256)), len(right) * self.n_outputs
        return torch.cat([self.joint(torch.cat([right.to(left), block]))[1][:, known:, :known] for block in blocks], 1)

    def untransform(self, samples: Tensor) -> Tensor:
        for warp in self._kind[1]:
            samples = warp(samples)
        return samples

    def path(self) -> Callable[[Tensor], Tensor]:
        """One of BoTorch's Matheron paths, or one member of an ensemble."""
        model = self.model if isinstance(self.model, EnsembleModel) else _matheron_path(self.model)
        quantile = torch.rand((), dtype=torch.float64, device="cpu").item()  # picks the member
        n, n_members = len(self.layout.contexts), self.model.batch_shape.numel() if is_ensemble(self.model) else 1
        require_memory(6 * _PATH_FEATURES * n * n_members, f"A path in {n:,} contexts", self.layout.contexts.device)

        def path(x: Tensor) -> Tensor:
            points = self._cast(self.layout.join(x).flatten(0, 1))
            if is_ensemble(self.model):
                values = model(points).flatten(0, -3)[int(quantile * n_members)]
            else:
                posterior = model.posterior(points)
                values = posterior.values[(posterior.weights.cumsum(0)[:-1] < quantile).sum()]
            return self._by_output(values[None], len(x))[0]

        return path

    @constant
    def sampler(self) -> JointSampler:
        return _MemberSampler(self) if isinstance(self.model, EnsembleModel) else CholeskySampler(self)

    @property
    def n_members(self) -> int:  # type: ignore[override]
        return self._kind[0].batch_shape.numel()

    @constant
    def _kind(self) -> tuple[GPyTorchPosterior, list[Callable[[Tensor], Tensor]]]:
        """One small question shows what kind of posterior this is, and fills the model's caches."""
        return self._unwrap(self._posterior(self.layout.join(self.layout.example, slice(1))))

    def _require_gaussian(self) -> None:
        if self._kind[1] or type(self._kind[0]) is not GPyTorchPosterior:
            kind = "TransformedPosterior" if self._kind[1] else type(self._kind[0]).__name__
            raise ValueError(
                f"The variance of an average needs a Gaussian posterior, but {type(self.model).__name__} gave a "
                f"{kind}; use RobustUpperConfidenceBound or RobustModel."
            )

    def _cast(self, points: Tensor) -> Tensor:
        numbers = [*(getattr(self.model, "train_inputs", None) or ()), *self.model.parameters(), points]
        return points.to(next(each for each in numbers if isinstance(each, Tensor)).dtype)

    def _posterior(self, points: Tensor, noisy: bool = False) -> Posterior:
        noise = {"observation_noise": True} if noisy else {}
        return self.model.posterior(self._cast(points), posterior_transform=self.transform, **noise)

    def _by_output(self, values: Tensor, n_candidates: int) -> Tensor:
        """``(k, B n, m)`` gives ``(k, m, B, n)``, without the axis of a single output."""
        return values.mT.unflatten(-1, (n_candidates, -1)).squeeze(1)

    def _moments(self, groups: Tensor, noisy: bool = False) -> Tensor:
        # GPyTorch floors variances in the outcome's own units, which would make answers depend on those units.
        with gpytorch.settings.min_variance(float_value=-math.inf, double_value=-math.inf):
            posterior = self._posterior(groups, noisy)
            if isinstance(posterior, GaussianMixturePosterior):
                mean, variance = posterior.mixture_mean, posterior.mixture_variance
            else:
                mean, variance = posterior.mean, posterior.variance
        if mean.shape != (*groups.shape[:-1], self.n_outputs):
            raise ValueError(
                f"{type(self.model).__name__} gave a posterior of shape {tuple(mean.shape)} for points of shape "
                f"{tuple(groups.shape)}; give a model of (x, c) with one output per point and no batch dimensions."
            )
        return torch.stack([mean.flatten(0, 1), variance.flatten(0, 1)])

    def _unwrap(self, posterior: Posterior) -> tuple[GPyTorchPosterior, list[Callable[[Tensor], Tensor]]]:
        """Return the Gaussian under any outcome transforms, and those transforms in the order they apply."""
        warps: list[Callable[[Tensor], Tensor]] = []
        while isinstance(posterior, TransformedPosterior):
            warps.insert(0, posterior._sample_transform)
            posterior = posterior._posterior
        # Other subclasses of GPyTorchPosterior keep only the variances in their distribution.
        if type(posterior) not in (GPyTorchPosterior, GaussianMixturePosterior):
            raise UnsupportedError(
                f"phidro cannot sample {type(self.model).__name__}: its {type(posterior).__name__} is not a joint "
                "Gaussian. Use one model per output in a ModelListGP, RobustUpperConfidenceBound or PhiRiskMeasure."
            )
        return posterior, warps


class _MemberSampler:
    """A sample of an ``EnsembleModel`` is one member, the same at every point. One normal picks it by its weight."""

    n_common, n_per_row = 1, 0

    def __init__(self, gp: GenericGP) -> None:
        self.gp = gp

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        return n_rows * len(self.gp.layout.contexts)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        quantiles = torch.special.ndtr(common[:, 0].double())

        def extend(x: Tensor, its_normals: Tensor) -> Draws:
            posterior = self.gp._posterior(self.gp.layout.join(x).flatten(0, -2))
            members = torch.searchsorted(posterior.weights.double().cumsum(0)[:-1], quantiles)
            values = posterior.values.double().unflatten(1, (len(x), 1, x.shape[1], -1))
            return lambda samples: values[members[samples]]

        return extend(rows[None], normals) if len(rows) else no_draws, extend


@torch.no_grad()
def observe(model: Model, points: Tensor, y: Tensor | None = None) -> Model:
    """Return BoTorch's own conditioning of a model on ``y``, ``(k, m)``, which by default is as expected."""
    expected = model.posterior(points).mean  # GPyTorch conditions only a model that has predicted
    y, likelihood = expected if y is None else y, getattr(model, "likelihood", None)
    if isinstance(likelihood, FixedNoiseGaussianLikelihood):
        return model.condition_on_observations(points, y, noise=likelihood.noise_covar.noise.mean(-1).expand_as(y))
    return model.condition_on_observations(points, y)


def _matheron_path(model: Model) -> MatheronPathModel:
    """BoTorch reads a model's kernel and mean, so it would silently miss what a user's own ``forward`` does."""
    if model.forward.__module__.startswith("botorch."):
        with suppress(NotImplementedError):
            return MatheronPathModel(model)
    raise UnsupportedError(
        f"No path can be drawn from this {type(model).__name__}: it needs a stock GP with RBF, Matérn or categorical "
        "kernels. Use MaxPosteriorSampling(RobustModel(model, ball)) on a set of candidates."
    )
