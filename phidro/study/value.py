"""Posterior samples of what decisions are worth."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet, reachable
from phidro.gp import ContextGP
from phidro.memory import map_blocks
from phidro.models.posterior import standard_normals
from phidro.space import Score
from phidro.study.belief import Belief
from phidro.study.outcomes import Aim
from phidro.study.tradeoffs import BLURS, Tradeoff, wall

Binder = Callable[[Tensor], list[ContextGP]]  # gives the model of each outcome in some contexts
SAMPLES = 1024
DOUBT = 0.1  # the chance of breaking a limit from which a recommendation is marked down steeply
_ALIKE = 64  # consecutive samples, which come from one member of an ensemble


class Value:
    """The value of each aim in each of a fixed set of samples. ``balls`` has the adversary of each aim."""

    def __init__(self, belief: Belief, bind: Binder, balls: Sequence[AmbiguitySet]) -> None:
        self.belief, self.balls, self.reachable = belief, balls, reduce(torch.logical_or, map(reachable, balls))
        self.gps, rows = bind(balls[0].contexts[self.reachable]), len(belief.results.points)
        normals = standard_normals(SAMPLES, n := int(self.reachable.sum()), 0, self.reachable.device).double()
        self.normals = [normals, *(normals[_shuffled(seed).to(normals.device)] for seed in range(1, len(self.gps)))]
        per_outcome = n * ((rows + min(n, 1024)) ** 2 + 2**15) * (4 if belief.noise else 1)
        self.cost = len(self.gps) * per_outcome + SAMPLES * sum(getattr(ball, "work", 0) for ball in balls)
        self.block_size = max(2**19 // (len(self.reachable) * max(SAMPLES, rows)), 1)

    def outcomes(self, x: Tensor) -> list[Tensor]:
        """``(B, d_x)`` gives ``(B, S, n)`` for each outcome. Contexts that no adversary can reach are left at 0."""
        parts = zip(self.belief.outcomes, self.gps, self.normals, strict=True)
        samples = [results.possible(gp.sample(x, normals)) for results, gp, normals in parts]
        if self.reachable.all():
            return samples
        return [s.new_zeros(len(x), SAMPLES, len(self.reachable)).masked_scatter(self.reachable, s) for s in samples]

    def of(self, outcomes: list[Tensor]) -> Tensor:
        """Return the value of each aim, ``(B, S, aims)``."""
        pairs = zip(self.belief.aims, self.balls, strict=True)
        return torch.stack([aim.value(outcomes[aim.model], ball) for aim, ball in pairs], -1)

    @torch.no_grad()
    def samples(self, x: Tensor) -> Tensor:
        """The same for any number of decisions."""
        return torch.cat([self.of(self.outcomes(block)) for block in x.split(self.block_size)])

    def score(self, tradeoff: Tradeoff | None) -> Score:
        """Return the median of the goal, which is what ``recommend`` prints, less a wall if a limit is in doubt."""

        def score(x: Tensor) -> Tensor:
            objectives, margins = self.belief.goals.split(self.of(self.outcomes(x)))
            medians = quantile(objectives.mT)
            total = medians[:, 0] if tradeoff is None else tradeoff(medians)
            if not margins.shape[-1]:
                return total
            deviations = (margins.var(1, keepdim=True) + BLURS[-1] ** 2).sqrt()
            return total - wall(quantile((margins / deviations).amin(-1), DOUBT))

        return Score(lambda X: map_blocks(score, X[:, 0], self.block_size))


def quantile(samples: Tensor, level: float = 0.5) -> Tensor:
    """Return a quantile of the last axis, smoothed over the samples near it so that a search can follow its slope."""
    shares = torch.linspace(-level, 1 - level, samples.shape[-1], dtype=samples.dtype, device=samples.device)
    return samples.sort().values @ (-(shares / (0.12 * min(level, 1 - level))).square() / 2).softmax(0)


@torch.no_grad()
def coupled(
    samples: Tensor, decisions: Tensor, aims: Sequence[Aim], gps: list[ContextGP], balls: Sequence[AmbiguitySet]
) -> Tensor:
    """Return samples of M decisions, ``(M, S, aims)``, reordered so that they are joint.

    Each decision keeps its own exact distribution. Within a member of the ensemble, their ranks are correlated as their
    averages are under the given GPs, with the worst-case weights of the predictions.
    """
    joint = []
    for place, (aim, ball) in enumerate(zip(aims, balls, strict=True)):
        latent, outcome = gps[aim.model].unwarped
        with torch.enable_grad():
            centre = latent.mean(decisions).requires_grad_()
            [weights] = torch.autograd.grad(aim.value(outcome(centre), ball).sum(), centre)
        correlation = torch.eye(len(decisions)).to(samples)
        with suppress(ValueError):  # a posterior that is not Gaussian; independence errs on the side of doubt
            covariance = latent.covariance_of_averages(decisions, weights)
            deviations = covariance.diagonal().clamp(min=1e-300).sqrt()
            correlation = (covariance / deviations / deviations[:, None]).clamp(-1, 1).fill_diagonal_(1)
        variances, axes = torch.linalg.eigh(correlation)
        generator = torch.Generator().manual_seed(place)
        normals = torch.randn(len(decisions), SAMPLES, generator=generator, dtype=torch.float64, device="cpu").to(axes)
        ranks = (
            ((axes * variances.clamp(min=0).sqrt()) @ axes.T @ normals).unflatten(1, (-1, _ALIKE)).argsort().argsort()
        )
        joint.append(samples[..., place].unflatten(1, (-1, _ALIKE)).sort().values.gather(-1, ranks).flatten(1))
    return torch.stack(joint, -1)


def _shuffled(seed: int) -> Tensor:
    return torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(seed), device="cpu")
