"""What a study believes after its rows so far."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from botorch import settings
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from botorch.optim.utils import sample_all_priors
from gpytorch.models import ApproximateGP
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import (
    Committee,
    ContextGP,
    Family,
    FitError,
    Input,
    Layout,
    Mode,
    Regression,
    bind,
    bind_members,
    fantasize,
    fit_ensemble,
    fit_modes,
)
from phidro.kernels import RBF
from phidro.memory import require_memory
from phidro.seeding import derive_seed, seeded
from phidro.space import Categorical, Domain, Integer, Score, Space
from phidro.study.failures import Failures
from phidro.study.method import Method
from phidro.study.suspects import surprising_outcomes

_ATTEMPTS = 3
MOST_ROUGH_CONTEXTS = 4096  # a rough kernel has no small basis, so its cost grows with the square of the contexts


def inputs_of(decisions: Space, contexts: Space) -> list[Input]:
    """Return each parameter and context as the ensemble sees it."""
    kinds: dict[type, Any] = {Categorical: "levels", Integer: "integer"}
    return [
        Input(kinds.get(type(space.parameters[name]), "real"), [*range(first, first + space.width)][span], first > 0)
        for space, first in [(decisions, 0), (contexts, decisions.width)]
        for name, span in space.spans.items()
    ]


@dataclass(frozen=True, eq=False)
class Results:
    """The finished rows, encoded, and the models of them, each fitted when it is first needed.

    The models are of the targets: outcome = level + scale * target. The scale is negative when minimising.
    """

    method: Method
    inputs: list[Input]
    points: Tensor
    outcomes: Tensor
    maximize: bool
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
        return (abs(self.level) or 1.0 if constant else self.outcomes.std().item()) * (1 if self.maximize else -1)

    @cached_property
    def targets(self) -> Tensor:
        return (self.outcomes - self.level) / self.scale

    def in_units(self, targets: Tensor) -> Tensor:
        return self.level + self.scale * targets

    @cached_property
    def decisions(self) -> Tensor:
        return self.points[:, : sum(len(each.columns) for each in self.inputs if not each.is_context)]

    def modes(self, warped: bool) -> list[Mode]:
        """Return the default model's fits, the most probable first."""
        if warped not in self._modes:
            self._modes[warped] = fit_modes(self.inputs, self.points, self.targets, warped)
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
        return surprising_outcomes(self.inputs, self.points, self.outcomes * (1 if self.maximize else -1))

    def _searched(self, warped: bool) -> tuple[Family, Tensor]:
        modes = (self.earlier or self).modes(warped)
        mode = next(mode for mode in modes if self.few_contexts or mode.family.smoothness == RBF)
        return replace(mode.family, points=self.points, targets=self.targets), mode.z

    def _build(self, points: Tensor, targets: Tensor) -> Model:
        with settings.validate_input_scaling(False):  # contexts may be observed outside their declared range
            return self.method.model(points, targets[:, None], self.decisions.shape[-1]).eval()


@dataclass(frozen=True)
class Belief:
    """The results, the failures if there are any, the ball to be robust against, and any imagined experiments."""

    domain: Domain
    results: Results
    ball: AmbiguitySet
    failures: Failures | None
    imagined: tuple[Model | Regression, Tensor] | None = None  # the model that has seen them, and its points

    @property
    def method(self) -> Method:
        return self.results.method

    @property
    def model(self) -> Model | Regression:
        """A BoTorch model, unless both it and the rule are the default ones."""
        if self.imagined is not None:
            return self.imagined[0]
        default = self.method._has_default_model and self.method._has_default_rule
        return self.results.likeliest if default else self.results.model

    @property
    def points(self) -> Tensor:
        return self.results.points if self.imagined is None else self.imagined[1]

    def ambiguity(self, radius: float | None = None) -> AmbiguitySet:
        """Return the method's adversary, for the study's radius or another."""
        ball = self.ball if radius is None else self.ball.with_radius(radius)
        return self.method.ambiguity(ball, len(self.results.points))

    def gp(self, contexts: Tensor) -> ContextGP:
        """Return the model in the given contexts."""
        model, layout = self.model, Layout.of(self.results.decisions, contexts)
        return bind_members([model], layout) if isinstance(model, Regression) else bind(model, layout)

    def fantasize(self, points: Tensor) -> Self:
        """Return the belief once experiments at the given (x, c) have turned out as expected."""
        results, every = self.results, torch.cat([self.points, points])
        if isinstance(self.model, Regression):
            return replace(self, imagined=(self.model.condition(points), every))
        try:
            model = fantasize(self.model, points)
        except (NotImplementedError, AttributeError):  # BoTorch's two ways to say that a model cannot be conditioned
            expected = results.model.posterior(every[len(results.points) :]).mean.detach()[:, 0]
            model = results.rebuilt(every, torch.cat([results.targets, expected]))
        return replace(self, imagined=(model, every))

    def cautious(self, score: Score, like: Score, exploring: bool) -> Score:
        """Return the score, marked down where experiments fail. ``like`` is the same or a cheaper one on its scale."""
        if self.failures is None:
            return score
        return self.failures.cautious(score, like.at(self.failures.worked).median(), exploring)

    def score(self, function: Any) -> Score:
        """Return an acquisition function as a score, for the model as it is now."""
        return function.pinned(self.results.decisions) if hasattr(function, "pinned") else Score(function)

    def rank(self, score: Score, exploring: bool) -> Tensor:
        """Return allowed decisions, best first."""
        known, score = self.points[:, : self.domain.space.width], self.cautious(score, score, exploring)
        return self.domain.rank(score, known, self.method.raw_samples, self.method.num_restarts)
