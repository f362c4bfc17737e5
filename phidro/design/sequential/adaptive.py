"""Designs chosen one at a time, each in the light of the outcomes so far."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.estimators.criteria import expected_information_gain
from phidro.design.estimators.estimate import Samples, UnresolvedWarning
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Particles
from phidro.design.optimize import Criterion, DesignSpace, Search, best_design
from phidro.design.sequential.smc import History, Observation, ParticlePosterior
from phidro.seeding import next_seed, seeded

_QUICK = Search(raw_samples=32, restarts=4, steps=12, samples=Samples(32, 128, replicates=2), final_replicates=4)
_HINTS = 16  # the latest designs join each search, since the best one tends to move little
_REMEMBERED_STEPS = 8  # simulated histories coincide only while they are short


class GreedyPolicy:
    """Maps a history to the design that is best for the next experiment alone, under a particle posterior.

    The same history and seed always give the same design. The arguments are those of `AdaptiveDesign`, with lighter
    defaults, because scoring a policy takes thousands of decisions.
    """

    def __init__(
        self,
        prior: Distribution,
        likelihood: Likelihood,
        bounds: Tensor | None = None,
        *,
        candidates: Tensor | None = None,
        criterion: Criterion = expected_information_gain,
        search: Search = _QUICK,
        particles: int = 1024,
        seed: int = 0,
    ) -> None:
        if particles < 16:
            raise ValueError(f"particles is {particles}; a posterior needs at least 16, and usually a thousand.")
        self._model = DesignModel(prior, likelihood)
        self._space = DesignSpace.checked(self._model, bounds, candidates)
        self._criterion, self._search = criterion, search
        with seeded(seed):
            self._update_seed, self._search_seed = next_seed(), next_seed()
            design = self._space.spread(1)[0]
            self._example = Observation(design, self._model.simulate(self._model.prior.sample(3), design[None])[0][0])
            self._trail = [ParticlePosterior.from_prior(self._model, particles, design.device)]  # the latest history's
            # A criterion that cannot take particles must say so before an experiment is spent.
            criterion(self._trail[0].as_distribution(), likelihood, design[None], samples=Samples(16, 16, 2), seed=0)
        self._decisions: dict[str, Tensor] = {}

    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the next design (d,) after pairs of design and outcome."""
        observations = tuple(self.observation(*pair) for pair in history)
        if len(history) > _REMEMBERED_STEPS:
            return self._decide(observations)
        key = repr([[part.tolist() for part in observation] for observation in observations])
        if key not in self._decisions:
            self._decisions[key] = self._decide(observations)
        return self._decisions[key].clone()

    def posterior(self, history: Sequence[tuple[Tensor, Tensor]]) -> Particles:
        """Return the posterior after pairs of design and outcome."""
        for step, pair in enumerate(history, start=1):
            if self._has_seen(step, pair):  # far cheaper than checking the pair again
                continue
            observation = self.observation(*pair)
            if not self._has_seen(step, observation):
                with seeded(self._update_seed + step):
                    self._trail[step:] = [self._trail[step - 1].update(observation)]
        return self._trail[len(history)].as_distribution()

    def observation(self, design: Tensor, outcome: Tensor) -> Observation:
        """Check a design and an outcome, given as tensors, lists or numbers, and pair them."""
        example = self._example
        return Observation(_like(example.design, design, "design"), _like(example.outcome, outcome, "outcome"))

    def _has_seen(self, step: int, pair: tuple[Tensor, Tensor]) -> bool:
        """Whether the latest history had equal tensors at this step."""
        return step < len(self._trail) and all(
            isinstance(given, Tensor) and given.device == seen.device and given.equal(seen)
            for given, seen in zip(pair, self._trail[step].history[-1], strict=True)
        )

    def _decide(self, history: History) -> Tensor:
        belief = self.posterior(history) if history else self._model.prior.distribution
        hints = torch.stack([design for design, _ in history[-_HINTS:]]) if history else None
        with seeded(self._search_seed + len(history)):
            criterion = partial(self._criterion, belief, self._model.likelihood)
            return best_design(criterion, self._space, self._search, hints)


class AdaptiveDesign:
    """Ask for a design, run the experiment, tell the outcome, and repeat.

    Args:
        prior: a distribution over parameter vectors (p,).
        likelihood: the distribution of one experiment's outcome. Outcomes must be independent given theta.
        bounds: (2, d), the box to search; or give
        candidates: (n, d), the designs to choose among.
        criterion: what each design is to be best for.
        search: how hard to look for it.
        particles: the size of the posterior's sample.
        seed: the same seed and outcomes give the same designs.
    """

    def __init__(
        self,
        prior: Distribution,
        likelihood: Likelihood,
        bounds: Tensor | None = None,
        *,
        candidates: Tensor | None = None,
        criterion: Criterion = expected_information_gain,
        search: Search = Search(),  # noqa: B008
        particles: int = 4096,
        seed: int = 0,
    ) -> None:
        self.history: History = ()
        self._criterion, self._likelihood = criterion, likelihood
        options = {"candidates": candidates, "criterion": criterion, "search": search, "particles": particles}
        self.policy = GreedyPolicy(prior, likelihood, bounds, seed=seed, **options)  # type: ignore[arg-type]

    @property
    def posterior(self) -> Particles:
        """The current belief. It can serve as the prior of any criterion but the gain about a target."""
        return self.policy.posterior(self.history)

    def ask(self) -> Tensor:
        """Return the best next design (d,), with an `UnresolvedWarning` if the particles are too few to score it."""
        design, belief = self.policy(self.history), self.posterior
        if self.history and belief.sampled:
            samples = Samples(outer=16, inner=max(len(belief.atoms), 16), replicates=8)
            score = self._criterion(belief, self._likelihood, design[None], samples=samples, seed=0)
            if not score.converged.all() and (score.upper - score.lower).sum() > score.value.sum().abs() / 5:
                warnings.warn(
                    f"{len(belief.atoms)} particles cannot resolve what this design teaches, so another may be "
                    "better; give more particles.",
                    UnresolvedWarning,
                    stacklevel=2,
                )
        return design

    def tell(self, design: Tensor, outcome: Tensor) -> None:
        """Record an experiment, asked for or not. An impossible outcome raises an error and is not recorded."""
        self.policy.posterior((*self.history, (design, outcome)))
        self.history += (self.policy.observation(design, outcome),)


def _like(example: Tensor, given: Tensor, name: str) -> Tensor:
    """Return a copy of a design or outcome with the example's shape, dtype and device, or say why it cannot be."""
    value = torch.as_tensor(given, dtype=torch.float64, device=example.device).detach()
    if value.shape != example.shape and not value.numel() == example.numel() == 1:
        raise ValueError(f"The {name} has shape {tuple(value.shape)}, but this model's have {tuple(example.shape)}.")
    if not value.isfinite().all():
        raise ValueError(f"The {name} {value.tolist()} is not finite; leave out an experiment that failed.")
    if not example.is_floating_point() and (value != value.round()).any():
        raise ValueError(f"The {name} {value.tolist()} is impossible: this model's are whole numbers.")
    return value.to(example.dtype, copy=True).reshape(example.shape)
