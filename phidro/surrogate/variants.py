"""Copies of a user's exact GP with other hyperparameters that the data allow, by Laplace's approximation."""

import copy
import math

import gpytorch
import torch
from botorch.models.model import Model
from botorch.utils.transforms import is_ensemble
from gpytorch.constraints import Interval
from torch import Tensor

from phidro.gp.base import cholesky
from phidro.surrogate.ensemble import laplace_moves, shortened

_STEP = 1e-3  # of a finite difference
_VAGUE = 2.0  # the standard deviation of a hyperparameter, or of its logarithm, of which nothing else says anything


@torch.no_grad()
def variants(model: Model, size: int, seed: int) -> list[Model]:
    """Return an even number of them, in pairs on either side of the fit. Any other kind of model stands alone."""
    exact = isinstance(model, gpytorch.models.ExactGP) and model.train_targets.ndim == 1 and not is_ensemble(model)
    if not (exact and (gp := _Hyperparameters(model)).free):
        return [model]
    centre, generator = gp.fitted, torch.Generator().manual_seed(seed)
    normals = torch.randn(size // 2, len(centre), generator=generator, dtype=torch.float64, device="cpu").to(centre)
    moves = laplace_moves(gp.curvature(), normals[None])[0]
    rises = torch.stack([gp.loss(centre + move) for move in moves]) - gp.loss(centre)
    return [copy.deepcopy(gp.at(centre + move)) for move in shortened(moves, rises, normals.repeat_interleave(2, 0))]


class _Hyperparameters:
    """Those of a copy of a GP as one vector, in which a positive one is its logarithm.

    They are the parameters of GPyTorch's own modules that a fit may change, and so not the weights of a network.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.targets = copy.deepcopy(model), model.train_targets
        self.model.prediction_strategy = None
        self.free = [
            (parameter, constraint or Interval(-1e30, 1e30, transform=None))
            for name, parameter, constraint in self.model.named_parameters_and_constraints()
            if parameter.requires_grad and isinstance(model.get_submodule(name.rpartition(".")[0]), gpytorch.Module)
        ]
        values = [(limits.transform(raw), _is_positive(limits)) for raw, limits in self.free]
        self.fitted = torch.cat([self.targets[:0], *((v.log() if log else v).flatten() for v, log in values)])

    def at(self, vector: Tensor) -> Model:
        """Return the one copy, set to a vector."""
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
