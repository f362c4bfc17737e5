"""The results of one outcome, and the models of them."""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from botorch import settings
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from botorch.optim.utils import sample_all_priors
from gpytorch.models import ApproximateGP
from torch import Tensor

from phidro.gp import Committee, Family, FitError, Input, Mode, Regression, fantasize, fit_ensemble, fit_modes
from phidro.kernels import RBF
from phidro.memory import require_memory
from phidro.progress import stage
from phidro.seeding import derive_seed, seeded
from phidro.space import Categorical, Real, Space
from phidro.study.method import Method
from phidro.study.outcomes import Outcome
from phidro.study.suspects import surprising_outcomes

_ATTEMPTS = 3
MOST_ROUGH_CONTEXTS = 4096  # a rough kernel has no small basis, so its cost grows with the square of the contexts


def inputs_of(decisions: Space, contexts: Space, noisy: Container[str] = ()) -> list[Input]:
    """Return each parameter and context as the ensemble sees it. A setting that can be off is always real."""
    inputs = []
    for space, first in [(decisions, 0), (contexts, decisions.width)]:
        for name, kind in space.parameters.items():
            columns = [*range(first, first + space.width)][space.spans[name]]
            if not isinstance(kind, Categorical):
                real = name in noisy or (isinstance(kind, Real) and kind.size > 1)
                inputs.append(Input("real" if real else "integer", columns, first > 0))
            elif kind.width == kind.size:
                inputs.append(Input("levels", columns, first > 0))
            else:
                spread = math.sqrt(kind.features.var(0, ddof=1).sum())
                inputs.append(Input("levels", columns[: kind.size], first > 0, described=True))
                inputs.append(Input("descriptors", columns[kind.size :], first > 0, True, spread))
    return inputs if contexts.parameters else [*inputs, Input("integer", [decisions.width], True)]


@dataclass(frozen=True, eq=False)
class Results:
    """The rows that have an outcome, encoded, and the models of them, each fitted when it is first needed.

    The models are of the targets: outcome = level + scale * target. The scale is negative if small outcomes are good.
    """

    method: Method
    inputs: list[Input]
    points: Tensor
    outcomes: Tensor
    outcome: Outcome
    seed: int
    earlier: "Results | None"  # the first rows, if the method's model takes its hyperparameters from those
    few_contexts: bool  # whether a search can afford a rough kernel
    _modes: dict[bool, list[Mode]] = field(default_factory=dict)
    _ensembles: dict[int, Committee] = field(default_factory=dict)

    def __post_init__(self) -> None:
        n = len(self.points)
        require_memory(5 * n**2, f"An exact GP on {n:,} observations", self.points.device)

    @cached_property
    def level(self) -> float:
        return self.outcomes.mean().item()

    @cached_property
    def scale(self) -> float:
        """Unlike BoTorch's ``Standardize``, which takes outcomes of order 1e-9 for constant, this has no units."""
        constant = bool((self.outcomes == self.outcomes[0]).all())
        return (abs(self.level) or 1.0 if constant else self.outcomes.std().item()) * self._sign

    @cached_property
    def targets(self) -> Tensor:
        return (self.outcomes - self.level) / self.scale

    def in_units(self, targets: Tensor) -> Tensor:
        """Return predictions as outcomes, within their range."""
        return (self.level + self.scale * targets).clamp(*self.outcome._range)

    def possible(self, targets: Tensor) -> Tensor:
        """Return predictions within the range that the outcome can take."""
        ends = sorted((end - self.level) / self.scale for end in self.outcome._range)
        return targets if ends == [-math.inf, math.inf] else targets.clamp(*ends)

    @cached_property
    def decisions(self) -> Tensor:
        return self.points[:, : sum(len(each.columns) for each in self.inputs if not each.is_context)]

    def modes(self, warped: bool) -> list[Mode]:
        """Return the default model's fits, the most probable first."""
        if (warped := warped and self._noise is None) not in self._modes:  # a known noise is even without a warp
            stage("Fitting the model")
            self._modes[warped] = fit_modes(self.inputs, self.points, self.targets, warped, self._noise)
        return self._modes[warped]

    @cached_property
    def likeliest(self) -> Regression:
        """The most probable GP, warp and all, by which the default rule searches."""
        family, z = self._searched(warped=True)
        return family.regression(z, kinship=1)  # more doubt about untested levels would lure it to them

    @cached_property
    def model(self) -> Model:
        """The model that a method's own parts see. A fit that fails is tried again from random hyperparameters."""
        if self.method._has_default_model:
            family, z = self._searched(warped=False)
            return family.model(z)
        if self.earlier is not None:
            return self.earlier.rebuilt(self.points, self.targets)
        with seeded(derive_seed(self.seed, len(self.points)), self.points.device), torch.enable_grad():
            for attempt in range(_ATTEMPTS):
                model = self._build(self.points, self.targets)
                try:
                    if attempt:
                        sample_all_priors(model)
                    self.method.fit(model)
                    return model.eval()
                except (ModelFittingError, RuntimeError) as error:
                    cause = error
        raise FitError(
            f"The model could not be fitted to {len(self.points):,} rows in {_ATTEMPTS} tries: {cause}"
        ) from cause

    def imagining(self, model: Model | Regression, points: Tensor, every: Tensor) -> Model | Regression:
        """Return a model once experiments at some points have turned out as expected. They end ``every`` such point."""
        if isinstance(model, Regression):
            return model.condition(points)
        try:
            return fantasize(model, points)
        except (NotImplementedError, AttributeError):  # BoTorch's two ways to say that a model cannot be conditioned
            expected = self.model.posterior(every).mean.detach()[:, 0]
            return self.rebuilt(torch.cat([self.points, every]), torch.cat([self.targets, expected]))

    def rebuilt(self, points: Tensor, targets: Tensor) -> Model:
        """Return a new model of other rows, with the hyperparameters of this one."""
        if any(isinstance(module, ApproximateGP) for module in self.model.modules()):
            raise ValueError(
                "A variational GP learns from a new row only by a new fit, so it cannot serve batches, pending or "
                "failed rows, or refit_every > 1; use an exact GP."
            )
        model = self._build(points, targets)
        for name, value in self.model.named_parameters():
            model.get_parameter(name).data.copy_(value)
        return model

    def ensemble(self, n_contexts: int) -> Committee:
        """Return the default model's ensemble. Large studies, which leave less open, have fewer members."""
        size = 16 if (largest := max(len(self.points), n_contexts)) <= 400 else 8 if largest <= 800 else 4
        if size not in self._ensembles:
            require_memory((size + 6) * len(self.points) ** 2, f"An ensemble of {size} GPs", self.points.device)
            with seeded(derive_seed(self.seed, len(self.points)), self.points.device):
                self._ensembles[size] = fit_ensemble(self.modes(warped=True), size)
        return self._ensembles[size]

    @cached_property
    def surprising(self) -> list[int]:
        """The rows whose outcomes the others cannot explain."""
        return surprising_outcomes(self.inputs, self.points, self.outcomes * self._sign)

    @property
    def _sign(self) -> int:
        return -1 if self.outcome._is_cost else 1

    @property
    def _noise(self) -> float | None:
        return None if self.outcome.noise is None else (self.outcome.noise / self.scale) ** 2

    def _searched(self, warped: bool) -> tuple[Family, Tensor]:
        modes = (self.earlier or self).modes(warped)
        mode = next(mode for mode in modes if self.few_contexts or mode.family.smoothness == RBF)
        return replace(mode.family, points=self.points, targets=self.targets, noise=self._noise), mode.z

    def _build(self, points: Tensor, targets: Tensor) -> Model:
        with settings.validate_input_scaling(False):  # contexts may be observed outside their declared range
            return self.method.model(points, targets[:, None], self.decisions.shape[-1]).eval()
