"""A user's own BoTorch model as a surrogate, for one study at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Self

import torch
from botorch import settings
from botorch.exceptions import ModelFittingError
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim.utils import sample_all_priors
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.models import ApproximateGP
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from phidro.gp import ContextGP, FitError, Layout, Shifted, bind, fantasize
from phidro.memory import require_memory
from phidro.seeding import derive_seed, seeded
from phidro.surrogate.base import Cells, Ensemble, Observations, ensemble_size
from phidro.surrogate.default import DefaultPosterior, DefaultSurrogate
from phidro.surrogate.variants import knows_only_its_rows, variants

_ATTEMPTS = 3


def rbf_gp(inputs: Tensor, outcomes: Tensor, d_x: int) -> Model:
    """An RBF GP with one lengthscale per column, for a method that has a fit of its own.

    Unlike in BoTorch's default, the output scale is learned and the noise may be small, because near an optimum
    outcomes differ by far less than their overall spread. The lengthscale prior has BoTorch's mode but is narrower:
    under the wide one, a few points can pass an input off as irrelevant, and the search then never varies it again.
    """
    d = inputs.shape[-1]
    mode, spread = 0.2 * math.sqrt(d), 0.75
    kernel = ScaleKernel(
        RBFKernel(
            ard_num_dims=d,
            lengthscale_prior=LogNormalPrior(math.log(mode) + spread**2, spread),
            lengthscale_constraint=GreaterThan(0.025, transform=None, initial_value=mode),
        ),
        outputscale_prior=LogNormalPrior(1.0, 1.0),
        # At most 1e10 times the noise, so that the covariance stays positive definite in float64.
        outputscale_constraint=Interval(1e-2, 1e4, transform=None, initial_value=1.0),
    )
    least_noise = GreaterThan(1e-6, transform=None, initial_value=1e-2)
    likelihood = GaussianLikelihood(noise_prior=LogNormalPrior(-2.0, 2.0), noise_constraint=least_noise)
    return SingleTaskGP(inputs, outcomes, likelihood=likelihood, covar_module=kernel, outcome_transform=None)


@dataclass(frozen=True)
class BoTorchSurrogate:
    """The ``model`` and the ``fit`` of a ``Method``."""

    build: Callable[[Tensor, Tensor, int], Model]
    train: Callable[[Model], object]
    batchable = knows_inputs = False

    def fit(self, observations: Observations) -> "BoTorchPosterior":
        return BoTorchPosterior(self, observations)


@dataclass(frozen=True, eq=False)
class BoTorchPosterior:
    """See ``Posterior``."""

    surrogate: BoTorchSurrogate
    observations: Observations
    imagined: tuple[Model, Tensor] | None = None  # the model with experiments that are yet to be run, and their points
    _variants: dict[int, list[Model]] = field(default_factory=dict, init=False)

    @property
    def gaussian(self) -> Self:
        return self

    def model(self) -> Model:
        return self._of_rows if self.imagined is None else self.imagined[0]

    def bind(self, cells: Cells) -> "OneStudy":
        return OneStudy(bind(self.model(), self._layout(cells)))

    def condition(self, points: Tensor) -> Self:
        every = points[0] if self.imagined is None else torch.cat([self.imagined[1], points[0]])
        try:
            model = fantasize(self.model(), points[0])
        except (NotImplementedError, AttributeError):  # BoTorch's two ways to say that a model cannot be conditioned
            there, expected = self.observations.on_device, self._of_rows.posterior(every).mean.detach()[:, 0]
            model = self._rebuilt(torch.cat([there.points[0], every]), torch.cat([there.targets[0], expected]))
        return replace(self, imagined=(model, every))

    def expecting(self, target: float) -> Self:
        """A user's model keeps the mean that it was given."""
        return self

    def ensemble(self, cells: Cells, alike: Sequence[list[int]] = ()) -> Ensemble:
        layout, rows = self._layout(cells), self.observations.points.shape[1]
        size = ensemble_size(2 * rows, 2 * len(layout.contexts))  # its samples take none of the default's shortcuts
        if size not in self._variants:
            self._variants[size] = variants(self._of_rows, size, derive_seed(self.observations.seeds[0], rows))
        members = [OneStudy(bind(model, layout)) for model in self._variants[size]]
        default = cache(partial(self._default.ensemble, cells)) if knows_only_its_rows(self._of_rows) else None
        return _Members(self.bind(cells), members, default)

    def _layout(self, cells: Cells) -> Layout:
        layout = Layout.of(self.observations.on_device.points[0, :, : self.observations.prior.d_x], cells.contexts[0])
        if cells.errors is None:
            return layout
        contexts, errors = layout.contexts, cells.errors
        pairs = torch.cat([contexts.repeat_interleave(len(errors), 0), errors.repeat(len(contexts), 1)], -1)
        return Shifted(pairs, layout.x_dims, layout.c_dims, layout.example, layout.x_dims)

    @cached_property
    def _default(self) -> DefaultPosterior:
        return DefaultSurrogate().fit(self.observations)

    @cached_property
    def _fitted(self) -> Model:
        return self.observations.at_last_refit.remembered("fitted", lambda rows: [self._fit(rows)])[0]

    @cached_property
    def _of_rows(self) -> Model:
        there = self.observations.on_device
        if self.observations.at_last_refit.points.shape == there.points.shape:
            return self._fitted
        return self._rebuilt(there.points[0], there.targets[0])

    def _fit(self, observations: Observations) -> Model:
        """A fit that fails is tried again from random hyperparameters."""
        points, targets = observations.on_device.points[0], observations.on_device.targets[0]
        with seeded(derive_seed(observations.seeds[0], len(points)), points.device), torch.enable_grad():
            for attempt in range(_ATTEMPTS):
                model = self._build(points, targets)
                try:
                    if attempt:
                        sample_all_priors(model)
                    self.surrogate.train(model)
                    if any(each.isnan().any() for each in model.parameters()):
                        raise ModelFittingError("a hyperparameter is NaN")
                    return model.eval()
                except torch.OutOfMemoryError:
                    raise
                except (ModelFittingError, RuntimeError) as error:
                    cause = error
        raise FitError(
            f"The model could not be fitted to {len(points):,} rows in {_ATTEMPTS} tries: {cause}"
        ) from cause

    def _rebuilt(self, points: Tensor, targets: Tensor) -> Model:
        """Return a new model of other rows, with the fitted hyperparameters."""
        if any(isinstance(module, ApproximateGP) for module in self._fitted.modules()):
            raise ValueError(
                "A variational GP learns from a new row only by a new fit, so it cannot serve batches, pending or "
                "failed rows, or refit_every > 1; use an exact GP."
            )
        model = self._build(points, targets)
        for name, value in self._fitted.named_parameters():
            model.get_parameter(name).data.copy_(value)
        return model

    def _build(self, points: Tensor, targets: Tensor) -> Model:
        require_memory(5 * len(points) ** 2, f"An exact GP on {len(points):,} observations", points.device)
        with settings.validate_input_scaling(False):  # contexts may be observed outside their declared range
            return self.surrogate.build(points.clone(), targets[:, None].clone(), self.observations.prior.d_x).eval()


class OneStudy:
    """A ``ContextGP`` with a leading axis of length 1."""

    batch_shape = (1,)

    def __init__(self, gp: ContextGP) -> None:
        self.gp, self.block_size, self.n_experiments = gp, gp.block_size, gp.n_experiments

    @property
    def unwarped(self) -> tuple[Self, Callable[[Tensor], Tensor]]:
        return self, self.gp.unwarped[1]

    def mean(self, x: Tensor) -> Tensor:
        return _numbers(self.gp.mean(x[0]))

    def typical(self, x: Tensor) -> Tensor:
        return _numbers(self.gp.typical(x[0]))

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.gp.marginals(x[0])
        return _numbers(mean), _numbers(variance)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.gp.variance_of_average(x[0], weights[0])[None]

    def averaging(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self.mean(x), partial(self.variance_of_average, x)

    def covariance_of_averages(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.gp.covariance_of_averages(x[0], weights[0])[None]

    def shifts(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> Tensor:
        return self.gp.shifts(x[0], weights[0], decisions[0], contexts[0])[None]

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        return self.gp.sample(x[0], normals[:, : len(self.gp.layout.contexts)].contiguous())[None]


def _numbers(predictions: Tensor) -> Tensor:
    """Return them with the axis of studies. A search would pass over a NaN in silence."""
    if predictions.isnan().any():
        raise ValueError("The method's model predicts NaN for some decisions or contexts.")
    return predictions[None]


@dataclass(frozen=True, eq=False)
class _Members:
    """See ``Ensemble``.

    No hyperparameter makes up for a wrong kernel. So unless the model knows more than the ``default`` one could, half
    of the shaken samples are the default's.
    """

    guide: OneStudy
    members: list[OneStudy]
    default: Callable[[], Ensemble] | None

    def mean(self, x: Tensor) -> Tensor:
        return torch.stack([member.mean(x) for member in self.members]).mean(0)

    def sample(self, x: Tensor, normals: Tensor, shaken: bool = False) -> Tensor:
        shares = zip(self.members, normals.chunk(len(self.members)), strict=True)
        own = torch.cat([member.sample(x, its) for member, its in shares], 2)
        if not shaken:
            return own
        if self.default is None:
            return torch.cat([own, own], 2)
        half = len(normals) // 2
        return torch.cat([own, own[:, :, ::2], self.default().sample(x, normals[:half], shaken=True)[:, :, half:]], 2)
