"""What a study believes after its rows so far, the decisions that follow from it, and their assessment."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP, Layout, Snapshot, bind, fantasize
from phidro.kernels import squared_distances
from phidro.memory import require_memory
from phidro.models.posterior import standard_normals
from phidro.seeding import derive_seed, seeded
from phidro.space import Categorical, Domain, Row, Score
from phidro.study.method import Method

SAME_POINT = 1e-3  # decisions nearer than this share of every range count as one

_LEADERS = 6
_APART = 0.05  # of a parameter's range; nearer winners are one choice
_RIVALS = 3
_RIVALS_APART = 0.25  # a nearer runner-up is only the slope of the winner's peak
_SAMPLES = 1024
Build = Callable[[Tensor, Tensor], Model]


@dataclass(frozen=True)
class Surrogate:
    """A model of standardised outcomes: outcome = level + scale * model. The scale is negative when minimising."""

    model: Model
    inputs: Tensor
    targets: Tensor
    level: float
    scale: float
    rows: Snapshot  # of the inputs and outcomes


class Fitter:
    """Builds surrogates whose hyperparameters come from the first k * floor(n / k) of n rows, for k = ``refit_every``.

    They then depend on the rows alone, not on when ``ask`` was called. The last surrogate is kept, to be reused.
    """

    def __init__(self, method: Method, d_x: int, maximize: bool, refit_every: int, seed: int) -> None:
        self.method, self.maximize, self.refit_every, self.seed = method, maximize, refit_every, seed
        self._build = partial(method._build, d_x)
        self._fitted: Surrogate | None = None
        self._latest: Surrogate | None = None

    def surrogate(self, inputs: Tensor, outcomes: Tensor) -> Surrogate:
        """Return the model of ``inputs``, ``(n, d)``, and ``outcomes``, ``(n,)``."""
        require_memory(5 * len(inputs) ** 2, f"An exact GP on {len(inputs):,} observations", inputs.device)
        n_fit = len(inputs) // self.refit_every * self.refit_every or len(inputs)
        if not (self._fitted and self._fitted.rows.matches(inputs[:n_fit], outcomes[:n_fit])):
            self._fitted = self._latest = self._standardized(inputs[:n_fit], outcomes[:n_fit], self._fit)
        if not (self._latest and self._latest.rows.matches(inputs, outcomes)):
            self._latest = self._standardized(inputs, outcomes, partial(rebuilt, self._fitted.model, self._build))
        return self._latest

    def _standardized(self, inputs: Tensor, outcomes: Tensor, build: Build) -> Surrogate:
        """Unlike BoTorch's ``Standardize``, which takes outcomes of order 1e-9 for constant, this has no units."""
        level = outcomes.mean().item()
        constant = bool((outcomes == outcomes[0]).all())
        scale = (abs(level) or 1.0 if constant else outcomes.std().item()) * (1 if self.maximize else -1)
        targets = (outcomes[:, None] - level) / scale
        return Surrogate(build(inputs, targets), inputs, targets, level, scale, Snapshot(inputs, outcomes))

    def _fit(self, inputs: Tensor, targets: Tensor) -> Model:
        with seeded(derive_seed(self.seed, len(inputs)), inputs.device):
            model = self._build(inputs, targets)
            try:
                self.method.fit(model)
            except (ModelFittingError, RuntimeError) as error:
                warnings.warn(f"The GP fit failed, so its initial hyperparameters are used: {error}", stacklevel=2)
                return self._build(inputs, targets)
        return model.eval()


def rebuilt(fitted: Model, build: Build, inputs: Tensor, targets: Tensor) -> Model:
    """Return a new model of other rows, with the hyperparameters of a fitted one."""
    model = build(inputs, targets)
    for name, value in fitted.named_parameters():
        model.get_parameter(name).data.copy_(value)
    return model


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
        tried, surrogate = torch.cat([self.tried, points]), self.surrogate
        try:
            model = fantasize(self.model, points)
        except NotImplementedError:  # a user's own model, which has no condition_on_observations
            expected = surrogate.model.posterior(tried[len(surrogate.inputs) :]).mean.detach()
            build = partial(self.method._build, self.domain.space.width)
            model = rebuilt(surrogate.model, build, tried, torch.cat([surrogate.targets, expected]))
        return replace(self, model=model, tried=tried)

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


@dataclass(frozen=True)
class Recommendation:
    """A decision and its assessment, in the outcome's own units and sign.

    Attributes:
        parameters: The decision.
        value: The posterior median of its worst-case expected outcome.
        interval: A central 95% posterior interval of that value.
        mean: The posterior median of its expected outcome under the reference.
        mean_interval: A central 95% posterior interval of that mean.
        contexts: The contexts of the reference.
        weights: The worst-case probability of each, for the posterior mean outcomes.
        reference_weights: The reference probability of each.
        outcomes: The posterior mean outcome in each.
    """

    parameters: Row
    value: float
    interval: tuple[float, float]
    mean: float
    mean_interval: tuple[float, float]
    contexts: list[Row]
    weights: list[float]
    reference_weights: list[float]
    outcomes: list[float]


@dataclass(frozen=True)
class Sweep:
    """How the worst case of some decisions changes with the radius.

    Attributes:
        decisions: The decisions.
        radii: The radii.
        values: For each decision, the worst case of its posterior mean outcomes at each radius. By default this is
            what ``recommend`` optimises.
    """

    decisions: list[Row]
    radii: list[float]
    values: list[list[float]]


@torch.no_grad()
def assess(belief: Belief, x: Tensor, parameters: Row, ball: AmbiguitySet, contexts: list[Row]) -> Recommendation:
    """Return the assessment of the encoded decision x, whose plain form is ``parameters``."""
    # The belief's ball leaves out levels that no row has. If they are out of reach, it serves as well.
    surrogate, near = belief.surrogate, belief.ball if belief.ball.reachable.sum() == ball.reachable.sum() else ball
    normals = standard_normals(_SAMPLES, int(near.reachable.sum()), 0, x.device)
    samples = x.new_zeros(_SAMPLES, len(near.contexts))
    samples[:, near.reachable] = belief.gp(near.contexts[near.reachable]).sample(x, normals)
    both = surrogate.level + surrogate.scale * torch.stack([near.worst_case(samples).value, samples @ near.weights])
    low, middle, high = both.quantile(both.new_tensor([0.025, 0.5, 0.975]), dim=-1).tolist()
    expected = belief.gp(ball.contexts).mean(x[None])[0]
    return Recommendation(
        parameters=parameters,
        value=middle[0],
        interval=(low[0], high[0]),
        mean=middle[1],
        mean_interval=(low[1], high[1]),
        contexts=contexts,
        weights=ball.worst_case(expected).weights.tolist(),
        reference_weights=ball.weights.tolist(),
        outcomes=(surrogate.level + surrogate.scale * expected).tolist(),
    )
