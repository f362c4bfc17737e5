"""The marginal posterior of any BoTorch model, through ``model.posterior``."""

import math
from functools import partial

import gpytorch
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.memory import require_memory
from phidro.models.columns import Columns

_GROUP = 32  # points that share a joint covariance, which is built and then thrown away
_CALLS_KEPT = 4  # calls whose graphs are held at once; beyond this they are recomputed in the backward pass


class GeneralRoute:
    """Asks the model for small groups of points, so that cost grows with n and not with n²."""

    def __init__(
        self, model: Model, columns: Columns, contexts: Tensor, posterior_transform: PosteriorTransform | None
    ) -> None:
        n, d = len(contexts), len(columns.decision) + len(columns.context)
        require_memory(n * (4 * d + 16), f"One candidate in {n:,} contexts", contexts.device)
        self.model, self.columns, self.contexts = model, columns, contexts
        self.posterior_transform = posterior_transform
        self.points_per_call = 2048 if contexts.is_cpu else 2**17
        self.block_size = max(self.points_per_call // n, 1)

    def mean(self, x: Tensor) -> Tensor:
        return self.marginals(x)[0]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.columns.join(x, self.contexts.to(x.dtype)).flatten(0, 1)
        padded = torch.cat([points, points[-1:].expand(-len(points) % _GROUP, -1)])
        calls = padded.unflatten(0, (-1, _GROUP)).split(self.points_per_call // _GROUP)
        recompute = len(calls) > _CALLS_KEPT and points.requires_grad
        if recompute:
            self._moments(calls[0][:1].detach())  # fills the model's caches, so that both passes do the same work
        moments = partial(checkpoint, self._moments, use_reentrant=False) if recompute else self._moments
        mean, variance = torch.cat([moments(call) for call in calls], -1)[:, : len(points)].unflatten(1, (len(x), -1))
        return mean, variance

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        n = len(self.contexts)
        require_memory(10 * len(x) * n**2, f"The joint posterior of {n:,} contexts", x.device)
        points = self.columns.join(x, self.contexts.to(x.dtype))
        posterior = self.model.posterior(points, posterior_transform=self.posterior_transform)
        if type(posterior) is not GPyTorchPosterior:
            raise ValueError(
                f"The variance of an average needs a Gaussian posterior, but {type(self.model).__name__} gave a "
                f"{type(posterior).__name__}; use RobustUpperConfidenceBound or RobustModel."
            )
        return (weights[:, None, :] @ posterior.distribution.covariance_matrix @ weights[:, :, None])[:, 0, 0]

    def _moments(self, groups: Tensor) -> Tensor:
        # GPyTorch floors variances in the outcome's own units, which would make answers depend on those units.
        with gpytorch.settings.min_variance(float_value=-math.inf, double_value=-math.inf):
            posterior = self.model.posterior(groups, posterior_transform=self.posterior_transform)
            if isinstance(posterior, GaussianMixturePosterior):
                mean, variance = posterior.mixture_mean, posterior.mixture_variance
            else:
                mean, variance = posterior.mean, posterior.variance
        if mean.shape != (*groups.shape[:-1], 1):
            raise ValueError(
                f"{type(self.model).__name__} gave a posterior of shape {tuple(mean.shape)} for points of shape "
                f"{tuple(groups.shape)}; give a model of (x, c) with one output per point and no batch dimensions."
            )
        return torch.stack([mean.flatten(), variance.flatten()])
