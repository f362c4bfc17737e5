"""What a study believes after its rows so far, and the decisions that follow from it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from botorch import settings
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP, Layout, bind, fantasize
from phidro.kernels import squared_distances
from phidro.memory import require_memory
from phidro.seeding import derive_seed, seeded
from phidro.space import Categorical, Domain, Score
from phidro.study.method import Method

SAME_POINT = 1e-3  # decisions nearer than this share of every range count as one

_LEADERS = 6
_APART = 0.05  # of a parameter's range; nearer winners are one choice
_RIVALS = 3
_RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak


@dataclass(frozen=True)
class Surrogate:
    """A model of standardised outcomes: outcome = level + scale * model. The scale is negative when minimising."""

    model: Model
    inputs: Tensor
    targets: Tensor
    level: float
    scale: float


class Fitter:
    """Builds surrogates whose hyperparameters come from the first k * floor(n / k) of n rows, for k = ``refit_every``.

    They then depend on the rows alone, not on when ``ask`` was called. The last surrogate is kept, to be reused.
    """

    def __init__(self, method: Method, d_x: int, maximize: bool, refit_every: int, seed: int) -> None:
        self.method, self.d_x, self.maximize, self.refit_every, self.seed = method, d_x, maximize, refit_every, seed
        self._fitted: Surrogate | None = None
        self._latest: Surrogate | None = None

    def surrogate(self, inputs: Tensor, outcomes: Tensor) -> Surrogate:
        """Return the model of ``inputs``, ``(n, d)``, and ``outcomes``, ``(n,)``."""
        require_memory(5 * len(inputs) ** 2, f"An exact GP on {len(inputs):,} observations", inputs.device)
        n_fit = len(inputs) // self.refit_every * self.refit_every or len(inputs)
        fitted_data, data = self._standardize(inputs[:n_fit], outcomes[:n_fit]), self._standardize(inputs, outcomes)
        if self._fitted is None or not _holds(self._fitted, *fitted_data):
            self._fitted = self._latest = Surrogate(self._fit(*fitted_data[:2]), *fitted_data)
        if self._latest is None or not _holds(self._latest, *data):
            self._latest = Surrogate(self.with_fitted_parameters(*data[:2]), *data)
        return self._latest

    def with_fitted_parameters(self, inputs: Tensor, targets: Tensor) -> Model:
        """Return a new model of other rows, with the hyperparameters of the last fit."""
        assert self._fitted is not None
        model = self._build(inputs, targets)
        for name, value in self._fitted.model.named_parameters():
            model.get_parameter(name).data.copy_(value)
        return model

    def _standardize(self, inputs: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor, float, float]:
        """Unlike BoTorch's ``Standardize``, which takes outcomes of order 1e-9 for constant, this has no units."""
        level = outcomes.mean().item()
        constant = bool((outcomes == outcomes[0]).all())
        scale = (abs(level) or 1.0 if constant else outcomes.std().item()) * (1 if self.maximize else -1)
        return inputs, (outcomes[:, None] - level) / scale, level, scale

    def _build(self, inputs: Tensor, targets: Tensor) -> Model:
        with settings.validate_input_scaling(False):  # contexts may be observed outside their declared range
            return self.method.model(inputs, targets, self.d_x).eval()

    def _fit(self, inputs: Tensor, targets: Tensor) -> Model:
        with seeded(derive_seed(self.seed, len(inputs)), inputs.device):
            model = self._build(inputs, targets)
            try:
                self.method.fit(model)
            except (ModelFittingError, RuntimeError) as error:
                warnings.warn(f"The GP fit failed, so its initial hyperparameters are used: {error}", stacklevel=2)
                return self._build(inputs, targets)
        return model.eval()


def _holds(surrogate: Surrogate, inputs: Tensor, targets: Tensor, level: float, scale: float) -> bool:
    same_units = (surrogate.level, surrogate.scale) == (level, scale)
    return same_units and torch.equal(surrogate.inputs, inputs) and torch.equal(surrogate.targets, targets)


@dataclass(frozen=True)
class Belief:
    """A fitted model, the ball to be robust against, and ``failed``, the encoded decisions of failed experiments.

    ``model`` is the surrogate's own until experiments are imagined; ``tried`` then has their inputs too.
    """

    domain: Domain
    method: Method
    surrogate: Surrogate
    ball: AmbiguitySet
    failed: Tensor
    model: Model
    tried: Tensor

    def ambiguity(self, radius: float | None = None) -> AmbiguitySet:
        """Return the method's adversary, for the study's radius or another."""
        ball = self.ball if radius is None else self.ball.with_radius(radius)
        return self.method.ambiguity(ball, len(self.surrogate.inputs))

    def gp(self, contexts: Tensor) -> ContextGP:
        """Return the model in the given contexts."""
        return bind(self.model, Layout.of(self.tried[:, : self.domain.space.width], contexts))

    def fantasize(self, points: Tensor) -> Self:
        """Return the belief once experiments at the given (x, c) have turned out as expected."""
        return replace(self, model=fantasize(self.model, points), tried=torch.cat([self.tried, points]))

    def rank(self, acquisition: AcquisitionFunction) -> Tensor:
        """Return allowed decisions, best first."""
        space = self.domain.space
        known = self.tried[:, : space.width]
        score = acquisition.pinned(known) if hasattr(acquisition, "pinned") else Score(acquisition)
        if len(self.failed):
            n_numeric = sum(not isinstance(kind, Categorical) for kind in space.parameters.values())
            score = _cautious(score, self.surrogate.inputs[:, : space.width], self.failed, n_numeric)
        return self.domain.rank(score, known, self.method.raw_samples, self.method.num_restarts)

    def recommended(self, radius: float | None = None) -> Tensor:
        """Return allowed decisions, the one to recommend first."""
        return self.rank(self.method.criterion(self.model, self.ambiguity(radius)))

    def leaders(self, radii: Sequence[float]) -> Tensor:
        """Return the recommended decision, those that win at other radii and, if these are few, some runners-up."""
        ranked = self.recommended()
        kept = ranked[:1]
        for radius in radii:
            kept = _with_distinct(kept, self.recommended(radius)[:1], _APART, _LEADERS)
        return _with_distinct(kept, ranked, _RIVALS_APART, _RIVALS)

    @torch.no_grad()
    def worst_cases(self, decisions: Tensor, radii: Sequence[float]) -> Tensor:
        """Return the worst case of the posterior mean in the outcome's units, ``(len(decisions), len(radii))``."""
        gp, balls = self.gp(self.ball.contexts), [self.ball.with_radius(radius) for radius in radii]
        blocks = (gp.mean(block) for block in decisions.split(gp.block_size))
        values = torch.cat([torch.stack([ball.worst_case(means).value for ball in balls], -1) for means in blocks])
        return self.surrogate.level + self.surrogate.scale * values


def _cautious(score: Score, worked: Tensor, failed: Tensor, n_numeric: int) -> Score:
    """Return the score less risk(x) * (its lead over the median decision that worked + 1).

    A decision that has only failed therefore scores at least 1, a standard deviation of the outcome, below that
    median. The risk is the share of failures among the experiments, each weighted by its distance from x to the power
    -8: at a tried decision it is the rate of failure there, and elsewhere the nearest experiments set it. An imagined
    success at a fixed distance from every x limits how far one failure reaches, so it cannot ban a whole level.
    """
    tried, typical = torch.cat([failed, worked]), score.at(worked[-256:]).median()
    reach = 0.3 * max(n_numeric, 1) ** 0.5  # three quarters of the distance between random points

    def marked_down(X: Tensor) -> Tensor:
        squared = torch.nn.functional.pad(squared_distances(X[:, 0], tried), (0, 1), value=reach**2)
        risk = (-4 * (squared + SAME_POINT**2).log()).softmax(-1)[..., : len(failed)].sum(-1)
        value = score(X)
        return value - risk * ((value - typical).clamp(min=0) + 1)

    return Score(marked_down)


def _with_distinct(kept: Tensor, candidates: Tensor, apart: float, most: int) -> Tensor:
    while len(kept) < most and len(candidates := candidates[torch.cdist(candidates, kept, torch.inf).amin(-1) > apart]):
        kept = torch.cat([kept, candidates[:1]])
    return kept
