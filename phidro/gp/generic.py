"""Any BoTorch model with a Gaussian posterior, under any outcome transform, through ``model.posterior``."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import gpytorch
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models import HigherOrderGP, KroneckerMultiTaskGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.deterministic import MatheronPathModel
from botorch.models.fully_bayesian import AbstractFullyBayesianSingleTaskGP
from botorch.models.model import Model
from botorch.models.utils import gpt_posterior_settings
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.gp.base import Layout, cholesky, constant, whiten
from phidro.gp.gaussian import GaussianGP
from phidro.memory import require_memory
from phidro.seeding import seeded

GROUP = 32  # points that share a joint covariance, which is built and then thrown away
_CALLS_KEPT = 4  # calls whose graphs are held at once; beyond this they are recomputed in the backward pass
_JITTER = 1e-10  # of a result's variance, for a model without noise
_PATH_FEATURES = 1024  # of each of BoTorch's paths


class GenericGP(GaussianGP):
    """Asks the model for small groups of points, so that the cost of marginals grows with n and not with n²."""

    def __init__(self, model: Model, layout: Layout, transform: PosteriorTransform | None = None) -> None:
        n, d = len(layout.contexts), len(layout.x_dims) + len(layout.c_dims)
        require_memory(n * (4 * d + 16), f"One candidate in {n:,} contexts", layout.contexts.device)
        self.model, self.layout, self.transform = model, layout, transform
        self._n_given = count_outputs(model)
        self.n_outputs = self._n_given if transform is None else 1
        targets = getattr(model, "train_targets", None)
        self.n_observations = targets.shape[-1] if isinstance(targets, Tensor) else math.inf
        self.points_per_call = 2048 if layout.contexts.is_cpu else 2**17
        self.block_size = max(self.points_per_call // n, 1)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.layout.join(x).flatten(0, 1)
        calls = _grouped(points, GROUP).split(self.points_per_call // GROUP)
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

    def condition(self, points: Tensor, y: Tensor | None = None) -> "GenericGP":
        return _Pending(self, points) if y is None and self.is_plain else self._observed(points, y)

    def _observed(self, points: Tensor, y: Tensor | None) -> "GenericGP":
        outcomes = None if y is None else y.reshape(-1, len(points)).T
        kind = GenericGP if self.is_gaussian else type(self)
        return kind(observe(self.model, self._cast(points), outcomes), self.layout, self.transform)

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        normal = _unwrap(self._posterior(points))[0].distribution
        covariance = normal.covariance_matrix
        if isinstance(normal, MultitaskMultivariateNormal) and not normal._interleaved:
            order = torch.arange(covariance.shape[-1], device=points.device).view(normal.num_tasks, -1).T.flatten()
            covariance = covariance[..., order, :][..., order]
        mean = normal.mean.double().reshape(*points.shape[:-2], self.n_members, -1)
        return mean.movedim(-2, 0), covariance.double().reshape(*mean.shape, -1).movedim(-3, 0)

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        # A call costs (left + right)², which for each point of the left is least when both are equally many.
        size = math.ceil(len(left) / math.ceil(len(left) / max(len(right), GROUP)))
        groups, known = _grouped(left, size), len(right) * self.n_outputs
        both = torch.cat([right.to(left).expand(len(groups), -1, -1), groups], 1)
        calls = both.split(max(self.points_per_call // both.shape[1], 1))
        cross = torch.cat([self.joint(call)[1][..., known:, :known].flatten(1, 2) for call in calls], 1)
        return cross[:, : len(left) * self.n_outputs]

    def untransform(self, samples: Tensor) -> Tensor:
        for warp in self._kind[1]:
            samples = warp(samples)
        return samples

    def path(self) -> Callable[[Tensor], Tensor]:
        """One of BoTorch's Matheron paths."""
        model, n = _matheron_path(self.model), len(self.layout.contexts)
        member = int(torch.rand((), dtype=torch.float64, device="cpu") * self.n_members)
        entries = 6 * _PATH_FEATURES * n * self.n_members
        require_memory(entries, f"A path in {n:,} contexts", self.layout.contexts.device)

        def path(x: Tensor) -> Tensor:
            points = self._cast(self.layout.join(x).flatten(0, 1))
            return self._by_output(model(points).reshape(self.n_members, len(points), -1)[member, None], len(x))[0]

        return path

    @property
    def n_members(self) -> int:  # type: ignore[override]
        return self._kind[0].batch_shape.numel()

    @property
    def is_gaussian(self) -> bool:
        """Whether the posterior is, or is a mixture of Gaussians, under any outcome transforms."""
        # Other subclasses of GPyTorchPosterior keep only the variances in their distribution.
        return type(self._kind[0]) in (GPyTorchPosterior, GaussianMixturePosterior)

    @property
    def is_plain(self) -> bool:
        """Whether it is one Gaussian, with no such transform."""
        return type(self._example) is GPyTorchPosterior

    @constant
    def _example(self) -> Posterior:
        """One small question shows what kind of posterior this is, and fills the model's caches."""
        with seeded(0, self.layout.contexts.device):  # a network with dropout would move the user's random stream
            return self._untransformed(self.layout.join(self.layout.example, slice(1)))

    @constant
    def _kind(self) -> tuple[Posterior, list[Callable[[Tensor], Tensor]]]:
        return _unwrap(self._example)

    def _require_gaussian(self) -> None:
        if not self.is_plain:
            raise ValueError(
                f"The variance of an average needs a Gaussian posterior, but {type(self.model).__name__} gave a "
                f"{type(self._example).__name__}; use RobustUpperConfidenceBound or RobustModel."
            )

    def _cast(self, points: Tensor) -> Tensor:
        numbers = [*(getattr(self.model, "train_inputs", None) or ()), *self.model.parameters(), points]
        return points.to(next(each for each in numbers if isinstance(each, Tensor)).dtype)

    def _posterior(self, points: Tensor, noisy: bool = False) -> Posterior:
        posterior = self._untransformed(points, noisy)
        return posterior if self.transform is None else self.transform(posterior=posterior, X=self._cast(points))

    def _untransformed(self, points: Tensor, noisy: bool = False) -> Posterior:
        """A model of the user's own may ignore a posterior transform, so it is never given one."""
        if type(self.model) is KroneckerMultiTaskGP:
            return _kronecker_posterior(self.model, self._cast(points), noisy)
        return self.model.posterior(self._cast(points), **{"observation_noise": True} if noisy else {})

    def _by_output(self, values: Tensor, n_candidates: int) -> Tensor:
        """``(k, B n, m)`` gives ``(k, m, B, n)``, without the axis of a single output."""
        return values.mT.unflatten(-1, (n_candidates, -1)).squeeze(1)

    def _moments(self, groups: Tensor, noisy: bool = False) -> Tensor:
        # GPyTorch floors variances in the outcome's own units, which would make answers depend on those units.
        with gpytorch.settings.min_variance(float_value=-math.inf, double_value=-math.inf):
            posterior = self._posterior(groups, noisy)
            if isinstance(posterior, GaussianMixturePosterior):
                mean, variance = posterior.mixture_mean, posterior.mixture_variance
            elif isinstance(posterior, TransformedPosterior) and posterior._mean_transform is None:
                raise UnsupportedError("Under this outcome transform a mean has no formula; use RobustModel.")
            else:
                mean, variance = posterior.mean, posterior.variance
        if mean.shape != (*groups.shape[:-1], self.n_outputs):
            raise self._misshapen(mean.shape, groups.shape[:-1])
        return torch.stack([mean.flatten(0, 1), variance.flatten(0, 1)])

    def _misshapen(self, shape: tuple[int, ...], points: tuple[int, ...]) -> ValueError:
        return ValueError(
            f"{type(self.model).__name__} gave a posterior of shape {tuple(shape)} for {tuple(points)} points; give a "
            f"model of (x, c) with {self._n_given} outputs at each point and no batch dimensions."
        )


class _Pending(GenericGP):
    """A Gaussian posterior after experiments that turn out as expected. The mean stays, and the covariance shrinks.

    It needs nothing but the joint posterior, so it serves models that BoTorch cannot condition.
    """

    def __init__(self, before: GenericGP, points: Tensor) -> None:
        super().__init__(before.model, before.layout, before.transform)
        self.before, self.points = before, points.detach()
        self.n_observations = before.n_observations + len(points)
        with torch.no_grad():
            results = before.variance_of_result(points).view(self.n_outputs, -1).T.flatten()
            covariance = before.joint(points)[1][0].diagonal_scatter(results * (1 + _JITTER))
            self.factor = cholesky(covariance, _JITTER * results.max().item())

    def condition(self, points: Tensor, y: Tensor | None = None) -> GenericGP:
        if y is not None:
            return self._observed(self.points, None).condition(points, y)
        return _Pending(self.before, torch.cat([self.points, points]))

    def path(self) -> Callable[[Tensor], Tensor]:
        return self._observed(self.points, None).path()

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        known, leading = len(self.factor), self.points.to(points).expand(*points.shape[:-2], -1, -1)
        mean, covariance = self.before.joint(torch.cat([leading, points], -2))
        explained = whiten(self.factor, covariance[..., known:, :known])
        return mean[..., known:], covariance[..., known:, known:] - explained @ explained.mT

    def _moments(self, groups: Tensor, noisy: bool = False) -> Tensor:
        mean, variance = self.before._moments(groups, noisy)
        explained = whiten(self.factor, self.before.between(groups.flatten(0, 1), self.points)[0])
        return torch.stack([mean, variance - explained.square().sum(-1).view_as(variance)])


def count_outputs(model: Model) -> int:
    """Return how many numbers a model gives at a point. A ``HigherOrderGP`` counts its whole table as one."""
    return model.target_shape.numel() if isinstance(model, HigherOrderGP) else model.num_outputs


def _grouped(points: Tensor, size: int) -> Tensor:
    """Return ``(k, d)`` in groups of a size, filled up with the last point."""
    return torch.cat([points, points[-1:].expand(-len(points) % size, -1)]).unflatten(0, (-1, size))


def _unwrap(posterior: Posterior) -> tuple[Posterior, list[Callable[[Tensor], Tensor]]]:
    """Return the posterior under any outcome transforms, and those transforms in the order they apply."""
    warps: list[Callable[[Tensor], Tensor]] = []
    while isinstance(posterior, TransformedPosterior):
        warps.insert(0, posterior._sample_transform)
        posterior = posterior._posterior
    return posterior, warps


def _kronecker_posterior(model: KroneckerMultiTaskGP, points: Tensor, noisy: bool) -> Posterior:
    """Return GPyTorch's prediction, which has the covariances that BoTorch's own posterior leaves out."""
    with gpt_posterior_settings(), gpytorch.settings.fast_pred_var(False):
        normal = model.eval()(model.transform_inputs(points))
        normal = model.likelihood(normal) if noisy else normal
    posterior, transform = GPyTorchPosterior(normal), getattr(model, "outcome_transform", None)
    return posterior if transform is None else transform.untransform_posterior(posterior, X=points)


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
    variational = isinstance(model, SingleTaskVariationalGP) and model.num_outputs == 1
    if variational:
        model.model.variational_strategy._clear_cache()  # it has the batch shape of the latest question
    stock = variational or isinstance(model, SingleTaskGP | AbstractFullyBayesianSingleTaskGP)
    if stock and model.forward.__module__.startswith("botorch."):
        with suppress(NotImplementedError):
            return MatheronPathModel(model)
    raise UnsupportedError(
        f"No path can be drawn from this {type(model).__name__}: it needs a stock GP with RBF, Matérn or categorical "
        "kernels. Use MaxPosteriorSampling(RobustModel(model, ball)) on a set of candidates."
    )
