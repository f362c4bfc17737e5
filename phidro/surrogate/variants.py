"""Copies of a user's exact GP with other hyperparameters that the data allow, by Laplace's approximation."""

import copy
import math

import gpytorch
import torch
from botorch.models.kernels import CategoricalKernel
from botorch.models.model import Model
from botorch.utils.transforms import is_ensemble
from gpytorch import kernels
from gpytorch.constraints import Interval
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import Tensor

from phidro.gp.base import cholesky
from phidro.surrogate.ensemble import laplace_moves, shortened

_PLAIN_KERNELS = (
    *(kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel, kernels.ConstantKernel, CategoricalKernel),
    *(kernels.ScaleKernel, kernels.AdditiveKernel, kernels.ProductKernel),
)
_STEP = 1e-3  # of a finite difference
_VAGUE = 2.0  # the standard deviation of a hyperparameter, or of its logarithm, of which nothing else says anything


@torch.no_grad()
def variants(model: Model, size: int, seed: int) -> list[Model]:
    """Return an even number of them, in pairs on either side of the fit. Any other kind of model stands alone."""
    exact = isinstance(model, gpytorch.models.ExactGP) and model.train_targets.ndim == 1 and not is_ensemble(model)
    try:
        gp = _Hyperparameters(copy.deepcopy(model)) if exact else None
    except RuntimeError:  # torch cannot copy a model that keeps a tensor which it has computed
        gp = None
    if gp is None or not gp.free:
        return [model]
    centre, generator = gp.fitted, torch.Generator().manual_seed(seed)
    normals = torch.randn(size // 2, len(centre), generator=generator, dtype=torch.float64, device="cpu").to(centre)
    moves = laplace_moves(gp.curvature(), normals[None])[0]
    rises = torch.stack([gp.loss(centre + move) for move in moves]) - gp.loss(centre)
    return [copy.deepcopy(gp.at(centre + move)) for move in shortened(moves, rises, normals.repeat_interleave(2, 0))]


def knows_only_its_rows(model: Model) -> bool:
    """Return whether a model has learned no more than that near points are alike, with no trend, period or law."""
    parts = [each for each in model.modules() if isinstance(each, kernels.Kernel)]
    flat = all(type(each) in (ConstantMean, ZeroMean) for each in model.modules() if isinstance(each, Mean))
    learned = any(parameter.requires_grad for each in parts for parameter in each.parameters())
    return flat and learned and all(isinstance(each, _PLAIN_KERNELS) for each in parts)


class _Hyperparameters:
    """Those of a GP as one vector, in which a positive one is its logarithm.

    They are the parameters of GPyTorch's own modules that a fit may change, and so not the weights of a network.
    An input transform stays as it is, since the model holds its rows already transformed.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.targets = model, model.train_targets
        self.model.prediction_strategy = None
        self.free = [
            (parameter, constraint or Interval(-1e30, 1e30, transform=None))
            for name, parameter, constraint in self.model.named_parameters_and_constraints()
            if parameter.requires_grad
            and not name.startswith("input_transform")
            and isinstance(model.get_submodule(name.rpartition(".")[0]), gpytorch.Module)
        ]
        values = [(limits.transform(raw), _is_positive(limits)) for raw, limits in self.free]
        self.fitted = torch.cat([self.targets[:0], *((v.log() if log else v).flatten() for v, log in values)])

    def at(self, vector: Tensor) -> Model:
        """Return the GP, set to a vector."""
        for (raw, limits), part in zip(self.free, vector.split([raw.numel() for raw, _ in self.free]), strict=True):
            value = (part.exp() if _is_positive(limits) else part).view_as(raw)
            raw.copy_(limits.inverse_transform(value.clamp(limits.lower_bound, limits.upper_bound)).nan_to_num())
        return self.model

    def loss(self, vector: Tensor) -> Tensor:
        """Return the negative log posterior, up to a constant."""
        residuals, covariance, penalty = self._parts(vector)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        whitened = torch.linalg.solve_triangular(factor, residuals[:, None], upper=False)
        loss = whitened.square().sum() / 2 + factor.diagonal().log().sum() + penalty
        return loss.where(failed == 0, math.inf).nan_to_num(math.inf, math.inf)

    def curvature(self) -> Tensor:
        """Return the average-information matrix, as in ``fit.py``, plus the curvature of the priors."""
        residuals, covariance, penalty = self._parts(self.fitted)
        factor, moves, bends = cholesky(covariance, 1e-8), [], []
        alpha = torch.cholesky_solve(residuals[:, None], factor)[:, 0]
        for step in _STEP * torch.eye(len(self.fitted)).to(alpha):
            up, down = self._parts(self.fitted + step), self._parts(self.fitted - step)
            moves.append(((up[1] - down[1]) @ alpha / 2**0.5 + down[0] - up[0]) / (2 * _STEP))
            bends.append((up[2] + down[2] - 2 * penalty) / _STEP**2)
        whitened = torch.linalg.solve_triangular(factor, torch.stack(moves, -1), upper=False)
        return whitened.T @ whitened + torch.stack(bends).nan_to_num(0, 0, 0).clamp(min=_VAGUE**-2).diag()

    def _parts(self, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets less their prior mean, their covariance, and the negative log prior."""
        model = self.at(vector)
        prior = model.likelihood(model.forward(*model.train_inputs), *model.train_inputs)
        logs = (each.log_prob(closure(module)).sum() for _, module, each, closure, _ in model.named_priors())
        return self.targets - prior.mean, prior.covariance_matrix, -sum(logs, self.targets.new_zeros(()))


def _is_positive(limits: Interval) -> bool:
    return bool((limits.lower_bound >= 0).all())
