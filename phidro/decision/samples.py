"""Posterior samples of what decisions are worth."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.gp.base import cholesky
from phidro.gp.batched import ANCHORS
from phidro.memory import block_entries
from phidro.policy.bound import BLURS, Tradeoff, wall
from phidro.policy.task import Task
from phidro.seeding import standard_normals
from phidro.space import Score
from phidro.surrogate.base import MEMBERS, Ensemble

SAMPLES = 1024
DOUBT = 0.1  # the chance of breaking a limit from which a recommendation is marked down steeply


class RobustSamples:
    """The value of each objective in each of a fixed set of samples. There is an ensemble for each outcome."""

    def __init__(self, task: Task, ensembles: Sequence[Ensemble]) -> None:
        self.task, self.ensembles, (self._count, self._n) = task, ensembles, task.balls[0].weights.shape
        self._observations = {each.model: each.observations for each in task.objectives}
        self._rows = task.objectives[0].observations.points.shape[1]
        per_outcome = self._n * ((self._rows + ANCHORS) ** 2 + 2**15)
        self.cost = len(ensembles) * per_outcome + SAMPLES * sum(ball.work for ball in task.balls)  # of a decision

    def outcomes(self, x: Tensor, n: int = SAMPLES, shaken: bool = False, rough: bool = False) -> list[Tensor]:
        """``(S, B, d_x)`` gives ``(S, B, n, cells)`` for each outcome. ``rough`` ones are of the guide alone."""
        samples = []
        for model, ensemble in enumerate(self.ensembles):
            normals = _normals(self._n + ANCHORS, model).on(x.device)[:n]
            drawn = ensemble.guide.sample(x, normals) if rough else ensemble.sample(x, normals, shaken)
            samples.append(self._observations[model].possible(drawn))
        return samples

    def of(self, outcomes: list[Tensor]) -> Tensor:
        """Return the value of each objective, ``(S, B, n, objectives)``."""
        pairs = zip(self.task.objectives, self.task.balls, strict=True)
        return torch.stack([scaled.value(outcomes[scaled.model], ball) for scaled, ball in pairs], -1)

    @torch.no_grad()
    def values(self, x: Tensor, n: int = SAMPLES, shaken: bool = False) -> Tensor:
        """The same for any number of decisions."""
        return torch.cat([self.of(self.outcomes(block, n, shaken)) for block in x.split(self._block_size(n), 1)], 1)

    def score(self, tradeoff: Tradeoff | None, n: int, rough: bool = False) -> Score:
        """Return the median of the goal, which is what ``recommend`` prints, less a wall if a limit is in doubt."""

        def score(x: Tensor) -> Tensor:
            goals, margins = self.task.split(self.of(self.outcomes(x, n, rough=rough)))
            medians = quantile(goals.mT)
            total = medians[..., 0] if tradeoff is None else tradeoff(medians)
            if not margins.shape[-1]:
                return total
            deviations = (margins.var(2, keepdim=True) + BLURS[-1] ** 2).sqrt()
            return total - wall(quantile((margins / deviations).amin(-1), DOUBT))

        return Score(score, self._block_size(n, 1 if rough else MEMBERS))

    @torch.no_grad()
    def coupled(self, samples: Tensor, decisions: Tensor) -> Tensor:
        """Return samples of M decisions, ``(S, M, n, objectives)``, reordered so that they are joint.

        Each decision keeps its own exact distribution. Within a member of the ensemble, their ranks are correlated as
        their averages are under the guide, with the worst-case weights of its predictions.
        """
        joint, (m, n) = [], samples.shape[1:3]
        identity = torch.eye(m, dtype=samples.dtype, device=samples.device)
        for place in range(samples.shape[-1]):
            scaled, ball = self.task.objectives[place], self.task.balls[place]
            latent, outcome = self.ensembles[scaled.model].guide.unwarped
            with torch.enable_grad():
                centre = latent.mean(decisions).requires_grad_()
                [weights] = torch.autograd.grad(scaled.value(outcome(centre), ball).sum(), centre)
            root = identity
            with suppress(ValueError):  # a posterior that is not Gaussian; independence errs on the side of doubt
                covariance = latent.covariance_of_averages(decisions, weights)
                deviations = covariance.diagonal(dim1=1, dim2=2).clamp(min=1e-300).sqrt()
                correlation = (covariance / deviations[:, None] / deviations[..., None]).clamp(-1, 1)
                root = cholesky(correlation.where(identity == 0, 1 + 1e-6), 1e-5)
            normals = root @ _independent_normals(m, n, place).on(samples.device)
            ranks = normals.unflatten(-1, (MEMBERS, -1)).argsort().argsort()
            ordered = samples[..., place].unflatten(-1, (MEMBERS, -1)).sort().values
            joint.append(ordered.gather(-1, ranks.expand_as(ordered)).flatten(2))
        return torch.stack(joint, -1)

    def _block_size(self, n: int, members: int = MEMBERS) -> int:
        entries = self._count * self._n * max(n, members * self._rows)
        return max(2 * block_entries(self.task.ball.device) // entries, 1)


def quantile(samples: Tensor, level: float = 0.5) -> Tensor:
    """Return a quantile of the last axis, smoothed over the samples near it so that a search can follow its slope."""
    return samples.sort().values @ _smoothing(samples.shape[-1], level).on(samples.device)


@cache
def _smoothing(n: int, level: float) -> Constant:
    shares = torch.linspace(-level, 1 - level, n, dtype=torch.float64, device="cpu")
    return Constant((-(shares / (0.12 * min(level, 1 - level))).square() / 2).softmax(0))


@lru_cache(maxsize=4)
def _normals(width: int, outcome: int) -> Constant:
    """Each outcome has the same normals in another order, which makes the outcomes independent."""
    normals = standard_normals(SAMPLES, width, 0, torch.device("cpu")).double()
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(outcome), device="cpu")
    return Constant(normals[order] if outcome else normals)


@lru_cache(maxsize=8)
def _independent_normals(m: int, n: int, seed: int) -> Constant:
    return Constant(torch.randn(m, n, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu"))
