"""Policies that search for each design under a particle posterior: for one experiment, or for all that are left."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from phidro.design.estimators.criteria import expected_information_gain, information_bound
from phidro.design.estimators.estimate import Samples, over_trials
from phidro.design.estimators.nested import Trials, outcome_form
from phidro.design.model.emulator import with_density
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Particles, Prior
from phidro.design.model.quasi_random import shifted, sobol_net
from phidro.design.optimize import Criterion, Scorer, Scores, Search, best_designs, best_plans, faint, scorer
from phidro.design.region import Constraints, DesignSpace
from phidro.design.sequential.rollouts import BatchPolicy, History, Observation, Policy, Trail, select
from phidro.design.sequential.smc import ParticlePosterior
from phidro.seeding import next_seed, seeded

_PLANNING = Search(32, restarts=3, steps=20, samples=Samples(64, 128, 2), final_replicates=16, rounds=1, generations=6)
_ENTRIES = 2**23  # of all the particles in a batch
_MOST_SIMULATED = 4096  # outcomes that quantiles stand for
_HINTS = 16  # the latest designs join each search, since the best one tends to move little


class GreedyPolicy(BatchPolicy):
    """Maps a history to the design that is best for the next experiment alone, under a particle posterior.

    The same history and seed always give the same design. The arguments are those of `AdaptiveDesign`, with lighter
    defaults, because scoring a policy takes thousands of decisions.
    """

    def __init__(
        self,
        prior: Prior,
        likelihood: Likelihood,
        bounds: Tensor | None = None,
        *,
        candidates: Tensor | None = None,
        constraints: Constraints | None = None,
        integer: Sequence[int] = (),
        criterion: Criterion = expected_information_gain,
        search: Search | None = None,
        particles: int = 1024,
        seed: int = 0,
    ) -> None:
        if particles < 16:
            raise ValueError(f"particles is {particles}; a posterior needs at least 16, and usually a thousand.")
        self._prior, model = prior, DesignModel(prior, likelihood)
        self._space = DesignSpace.checked(model, bounds, candidates, constraints, integer)
        self._model = with_density(model, self._space.spread, seed)
        inner = 64 if criterion is expected_information_gain else 256  # other criteria are noisier
        self._criterion, self._search = criterion, search or _quick(self._space.points.shape[1], inner)
        with seeded(seed):
            self._update_seed, self._search_seed = next_seed(), next_seed()
            design = self._space.spread(1)[0]
            self._example = Observation(design, self._model.simulate(self._model.prior.sample(3), design[None])[0][0])
            self._first = ParticlePosterior.from_prior(self._model, particles, design.device)
            self._trail = Trail(self._first)
            self.most_rollouts = max(1, min(self.most_rollouts, _ENTRIES // self._first.theta.numel()))
            # A faulty criterion must fail before an experiment is spent.
            criterion(self._first.as_distribution(), self.likelihood, design[None], samples=Samples(16, 16, 2), seed=0)

    @property
    def likelihood(self) -> Likelihood:
        """The one that was given, or the density that was learnt from a `Simulator`."""
        return self._model.likelihood

    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        return self._decide(self._belief(history))[0]

    def start(self, rollouts: int) -> Policy:
        """Rollouts whose outcomes have been equal so far share a posterior and a search."""
        belief, every = self._first, torch.arange(rollouts, device=self._example.design.device)
        groups = torch.zeros_like(every)

        def decide(history: History) -> Tensor:
            nonlocal belief, groups
            if history:
                keys = torch.cat([groups[:, None], history[-1].outcome.reshape(rollouts, -1).double()], 1)
                distinct, branches = keys.unique(dim=0, return_inverse=True)
                heads = every.new_empty(len(distinct)).scatter_(0, branches, every)
                latest = select(history[-1:], heads)
                belief, groups = self._updated(belief.select(groups[heads]), latest, simulated=True), branches
            return self._decide(belief)[groups]

        return decide

    def posterior(self, history: Sequence[tuple[Tensor, Tensor]]) -> Particles:
        """Return the posterior after pairs of design and outcome."""
        return self._belief(history).as_distribution()

    def observation(self, design: Tensor, outcome: Tensor) -> Observation:
        """Check a design and an outcome, given as tensors, lists or numbers, and pair them."""
        return self._example.like(design, outcome)

    def _belief(self, history: Sequence[tuple[Tensor, Tensor]]) -> ParticlePosterior:
        return self._trail.follow(history, self.observation, self._updated)

    def _updated(self, belief: ParticlePosterior, history: History, simulated: bool = False) -> ParticlePosterior:
        with seeded(self._update_seed + len(belief.history)):
            return belief.update(history[-1], simulated)

    def _decide(self, belief: ParticlePosterior) -> Tensor:
        with seeded(self._search_seed + len(belief.history)):
            return self._next(belief)

    def _next(self, belief: ParticlePosterior) -> Tensor:
        hints = torch.stack([design for design, _ in belief.history[-_HINTS:]], 1) if belief.history else None
        score = self._scorer(belief, self.likelihood)
        return best_designs(score, self._space, self._search, len(belief.theta), hints)

    def _scorer(self, belief: ParticlePosterior, likelihood: Likelihood, length: int = 1) -> Scorer:
        """Return the scorer of plans of so many designs."""
        if not belief.history:
            return scorer([partial(self._criterion, self._prior, likelihood)])
        if self._criterion is expected_information_gain:
            model = self._model.with_likelihood(likelihood)
            return partial(_gains, model, belief, *outcome_form(model, self._example.design.repeat(1, length)))
        rows = range(len(belief.theta))
        return scorer([partial(self._criterion, belief.as_distribution(row), likelihood) for row in rows])


class LookaheadPolicy(GreedyPolicy):
    """Plans the experiments that are left together, runs the one that is best alone, and plans again.

    Args:
        steps: how many experiments there will be in all.
        horizon: the most that are planned together. A plan should not teach more than about ln(particles) - 2 nats.

    The other arguments are those of `GreedyPolicy`.
    """

    def __init__(
        self,
        prior: Prior,
        likelihood: Likelihood,
        bounds: Tensor | None = None,
        *,
        steps: int,
        horizon: int | None = None,
        candidates: Tensor | None = None,
        constraints: Constraints | None = None,
        integer: Sequence[int] = (),
        criterion: Criterion = expected_information_gain,
        search: Search | None = None,
        particles: int = 1024,
        seed: int = 0,
    ) -> None:
        if steps < 1 or (horizon is not None and horizon < 1):
            raise ValueError(f"Give at least 1 step and a horizon of at least 1; got {steps} and {horizon}.")
        super().__init__(
            prior,
            likelihood,
            bounds,
            candidates=candidates,
            constraints=constraints,
            integer=integer,
            criterion=criterion,
            search=search,
            particles=particles,
            seed=seed,
        )
        self._steps, self._horizon, self._planning = steps, horizon or steps, search or _PLANNING

    def _next(self, belief: ParticlePosterior) -> Tensor:
        if (length := min(self._steps - len(belief.history), self._horizon)) <= 1:
            return super()._next(belief)

        def together(theta: Tensor, plan: Tensor) -> Distribution:
            return Independent(self._model.outcomes(theta.unsqueeze(-2), plan.unflatten(-1, (length, -1))), 1)

        hints = torch.stack([super()._next(belief), *(design for design, _ in belief.history[-_HINTS:])], 1)
        plans = best_plans(self._scorer(belief, together, length), self._space, self._planning, hints, length)
        final = replace(self._planning.samples, replicates=self._planning.final_replicates)
        scores = self._scorer(belief, self.likelihood)(plans, final).value
        return plans.take_along_dim(scores.argmax(-1)[:, None, None], 1)[:, 0]


def _quick(d: int, inner: int) -> Search:
    """Return the default search for designs of d entries. Breeding is the cheaper for few, and an ascent for many."""
    effort = {"generations": 4 * d, "steps": 0} if d <= 8 else {"generations": 4, "steps": 12}
    return Search(raw_samples=16, restarts=3, samples=Samples(32, inner, 2), final_replicates=8, rounds=1, **effort)


def _gains(
    model: DesignModel, belief: ParticlePosterior, width: int, example: Tensor | None, designs: Tensor, sizes: Samples
) -> Scores:
    """Score designs (r, k, d) by the contrastive bound, each row under its own posterior.

    Where the outcome is one number, many are simulated, and a few quantiles of these stand for them all.
    `width` and `example` are the `outcome_form`.
    """
    (r, k, _), n, copies = designs.shape, belief.theta.shape[1], sizes.replicates
    inner = min(sizes.inner, max(n, sizes.outer))
    # Simulating is far cheaper than weighing, so a search that asks for more outcomes gets many more.
    outer = max(inner, min(sizes.outer**2 // 16, _MOST_SIMULATED)) if width == 1 else sizes.outer
    uniform = shifted(_net(max(inner, outer), 1 + width), copies).to(designs.device)
    picks = belief.pick(uniform[..., 0].flatten()).unflatten(1, (copies, -1))
    exact, flat = n <= inner and not belief.sampled, designs.flatten(0, 1)
    ranks, weights = _quantiles(outer, min(sizes.outer, max(sizes.outer // 4, 8), 64), copies, designs.device)

    def trials(index: Tensor) -> Trials:
        copy, design = index // (r * k), index % (r * k)
        drawn = picks[design // k, copy]
        own = belief.theta[design // k] if exact else drawn[:, :inner]
        log_weights = belief.log_weights[design // k] if exact else uniform.new_full((inner,), -math.log(inner))
        noise = uniform[copy, :outer, 1:] if width else None
        every = Trials(flat[design], drawn[:, :outer], noise, own, own, None, log_weights, example)
        return every._replace(ranks=ranks[copy], importance=weights[copy]) if width == 1 else every

    count, size = copies * r * k, picks.shape[2] * max(width, 4)
    gains = over_trials(information_bound, model, trials, count, size, designs).value.view(copies, r, k)
    gain = gains.mean(0)
    return Scores(gain, (gain > math.log(inner) - 2) & (inner < n), faint(gain, gains.std(0) / copies**0.5, sizes))


@lru_cache(maxsize=16)
def _net(n: int, dim: int) -> Tensor:
    """Scrambling would take a tenth of a search, and the shifts of a net are random enough."""
    with seeded(0):
        return sobol_net(n, dim)


def _quantiles(n: int, few: int, copies: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a few ranks (copies, few) among n outcomes, and their weights, whose mean is 1.

    They crowd towards both ends, where the rare outcomes are, and reach the least and the greatest.
    """
    angles = (torch.arange(few * copies, device=device).double() + 0.5).view(few, copies).T * math.pi / (few * copies)
    return (n * (1 - angles.cos()) / 2).long(), angles.sin() / angles.sin().mean()
