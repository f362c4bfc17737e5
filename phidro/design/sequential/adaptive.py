"""Designs chosen one at a time, each in the light of the outcomes so far."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from phidro.design.estimators.criteria import expected_information_gain
from phidro.design.estimators.estimate import Samples, UnresolvedWarning
from phidro.design.model.likelihood import Likelihood
from phidro.design.model.prior import Particles, Prior
from phidro.design.optimize import Criterion, Search
from phidro.design.region import Constraints
from phidro.design.sequential.planning import GreedyPolicy
from phidro.design.sequential.rollouts import History


class AdaptiveDesign:
    """Ask for a design, run the experiment, tell the outcome, and repeat.

    Args:
        prior: a distribution over parameter vectors (p,).
        likelihood: the distribution of one experiment's outcome, or a `Simulator`, whose density is then learnt.
            Outcomes must be independent given theta.
        bounds: (2, d), the box to search; or give
        candidates: (n, d), the designs to choose among.
        constraints: (A, b), if designs within the bounds must have A @ design <= b.
        integer: the entries of such designs that are whole numbers.
        criterion: what each design is to be best for.
        search: how hard to look for it.
        particles: the size of the posterior's sample.
        seed: the same seed and outcomes give the same designs.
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
        search: Search = Search(generations=8),  # noqa: B008
        particles: int = 4096,
        seed: int = 0,
    ) -> None:
        self.history: History = ()
        self._criterion = criterion
        self.policy = GreedyPolicy(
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

    @property
    def posterior(self) -> Particles:
        """The current belief. It can serve as the prior of any criterion."""
        return self.policy.posterior(self.history)

    def ask(self) -> Tensor:
        """Return the best next design (d,), with an `UnresolvedWarning` if the particles are too few to score it."""
        design, belief = self.policy(self.history), self.posterior
        if self.history and belief.sampled:
            samples = Samples(outer=16, inner=max(len(belief.atoms), 16), replicates=8)
            score = self._criterion(belief, self.policy.likelihood, design[None], samples=samples, seed=0)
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
        history = (*self.history, self.policy.observation(design, outcome))
        self.policy.posterior(history)
        self.history = history
