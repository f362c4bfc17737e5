"""The default surrogate: the most probable GP of ``prior.py`` for the search, and an ensemble around it for answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from phidro import gp
from phidro.batches import best, take
from phidro.gp.batched import BatchedGP, BatchedRegression, bound
from phidro.gp.warp import Warp
from phidro.kernels import RBF
from phidro.progress import stage
from phidro.surrogate.base import Cells, Observations, ensemble_size
from phidro.surrogate.ensemble import BoundMembers, Members
from phidro.surrogate.fit import Fit, Likelihood, fit_smoothnesses, kernel_at, regression_of
from phidro.surrogate.prior import SMOOTHNESSES, DefaultKernel, shared_prior

if TYPE_CHECKING:
    from botorch.models.model import Model


@dataclass(frozen=True)
class DefaultSurrogate:
    """It weighs some ``smoothnesses`` by their evidence. If ``blind``, it takes the contexts' effect for noise."""

    smoothnesses: tuple[float, ...] = SMOOTHNESSES
    blind: bool = False
    batchable = knows_inputs = True

    def fit(self, observations: Observations) -> "DefaultPosterior":
        if self.blind:
            observations = replace(observations, prior=shared_prior(observations.prior.inputs, blind=True))
        tried = self.smoothnesses if observations.prior.has_numbers else (RBF,)
        return DefaultPosterior(observations, tried, observations.deviation is None)  # a known noise is even as it is


@dataclass(frozen=True, eq=False)
class DefaultPosterior:
    """See ``Posterior``."""

    observations: Observations
    smoothnesses: tuple[float, ...]
    warped: bool
    imagined: BatchedRegression | None = None  # the most probable GP, once conditioned or given another prior mean
    _members: dict[int, Members] = field(default_factory=dict, init=False)

    @cached_property
    def gaussian(self) -> Self:
        return replace(self, warped=False) if self.warped else self

    @cached_property
    def regression(self) -> BatchedRegression:
        """The most probable GP. It has no doubt about untested levels as a group, which would lure a search to them."""
        if self.imagined is not None:
            return self.imagined
        return regression_of(self.observations, self.kernel, self._warp_of(self.observations))

    @cached_property
    def kernel(self) -> DefaultKernel:
        """The most probable one."""
        fit = self._fit(self.observations.at_last_refit)
        choice = best(-fit.loss)
        return kernel_at(self.observations, take(fit.z, choice), take(fit.smoothness, choice))

    def model(self) -> "Model":
        from phidro.gp.fixed import as_model

        found = self.regression
        return as_model(self.kernel.terms(), found.points[0], found.targets[0, :, 0], found.noise[0, 0, 0])

    def bind(self, cells: Cells) -> BatchedGP:
        return bound(self.regression, *cells, self.observations.points.shape[1])

    def condition(self, points: Tensor) -> Self:
        return replace(self, imagined=self.regression.condition(points))

    def expecting(self, target: float) -> Self:
        return replace(self, imagined=replace(self.regression, prior_mean=target))

    def ensemble(self, cells: Cells, alike: Sequence[list[int]] = ()) -> BoundMembers:
        n_cells = cells.contexts.shape[1] * (1 if cells.errors is None else len(cells.errors))
        size = ensemble_size(self.observations.points.shape[1], n_cells)
        if size not in self._members:
            rows = self.observations
            self._members[size] = Members.around(self._fit(rows), rows, self._warp_of(rows), size)
        return self._members[size].bind(cells, alike)

    def _warp_of(self, observations: Observations) -> Warp | None:
        return observations.warp if self.warped else None

    def _fit(self, observations: Observations) -> Fit:
        fits = observations.remembered((self.smoothnesses, self.warped), self._fit_each)
        return Fit(*map(torch.stack, zip(*fits, strict=True)))

    def _fit_each(self, observations: Observations) -> list[Fit]:
        stage("Fitting the model")
        fit = fit_smoothnesses(Likelihood.of(observations, self._warp_of(observations)), self.smoothnesses)
        if fit.loss.isinf().all(-1).any():
            rows = observations.points.shape[1]
            raise gp.FitError(f"The model could not be fitted to {rows:,} rows: their covariance is singular.")
        shared = observations.prior.n_shared  # an ensemble varies no more than these
        fit = fit._replace(curvature=fit.curvature[..., :shared, :shared].clone())
        return [Fit(*each) for each in zip(*fit, strict=True)]
