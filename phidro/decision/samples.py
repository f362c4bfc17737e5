"""Posterior samples of what decisions are worth."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache

import torch
from torch import Tensor

from phidro.batches import folded
from phidro.devices import Constant
from phidro.gp.base import cholesky
from phidro.gp.batched import ANCHORS
from phidro.memory import block_entries
from phidro.policy.bound import BLURS, DOUBT, Tradeoff, wall
from phidro.policy.task import Task
from phidro.seeding import standard_normals
from phidro.space import Score
from phidro.surrogate.base import MEMBERS, Ensemble

SAMPLES = 1024
_FEWEST, _SOLVING = 128, 2**26  # samples; and the multiplications that the worst cases of one decision may take

# Turns samples of each outcome, (S, B, n, cells), into samples of k quantities, (S, B, n, k).
Quantities = Callable[[list[Tensor]], Tensor]


class RobustSamples:
    """The value of each objective in each of a fixed set of samples. There is an ensemble for each outcome."""

    def __init__(self, task: Task, ensembles: Sequence[Ensemble]) -> None:
        self.task, self.ensembles, (self._count, self._n) = task, ensembles, task.balls[0].weights.shape
        self._observations = {each.model: each.observations for each in task.objectives}
        self._rows = task.objectives[0].observations.points.shape[1]
        per_outcome = self._n * ((self._rows + ANCHORS) ** 2 + 2**15)
        affordable = _SOLVING // max(task.balls[0].work, 32 * self._n)
        self.n_samples = 2 ** (min(max(affordable, _FEWEST), SAMPLES).bit_length() - 1)
        self.cost = len(ensembles) * per_outcome + self.n_samples * sum(ball.work for ball in task.balls)  # a decision

    def outcomes(self, x: Tensor, n: int = SAMPLES, shaken: bool = False, rough: bool = False) -> list[Tensor]:
        """Return ``Ensemble.sample`` of each outcome, with at most n samples. ``rough`` ones are of the guide alone."""
        n = min(n, self.n_samples)
        samples, flat = [], folded(x, self._count)
        for model, ensemble in enumerate(self.ensembles):
            normals = _normals(self.n_samples, self._n + ANCHORS).on(x.device)
            normals = normals[_order(self.n_samples, model).on(x.device)[:n]] if model else normals[:n]
            drawn = ensemble.guide.sample(flat, normals) if rough else ensemble.sample(flat, normals, shaken)
            samples.append(self._observations[model].possible(drawn).reshape(*x.shape[:2], -1, self._n))
        return samples

    def of(self, outcomes: list[Tensor]) -> Tensor:
        """Return the value of each objective, ``(S, B, n, objectives)``."""
        pairs = zip(self.task.objectives, self.task.balls, strict=True)
        return torch.stack([scaled.value(outcomes[scaled.model], ball) for scaled, ball in pairs], -1)

    def values(self, x: Tensor, n: int = SAMPLES, quantities: Quantities | None = None) -> Tensor:
        """Return samples of the objectives' values, or of other quantities, at any number of decisions.

        Shaken rows show how far off the model could be, but blur a peak. So the samples have the tails of the shaken
        ensemble, and the median of the rows as measured.
        """
        blocks = x.split(self._block_size(len(x), 2 * n), 1)
        both = torch.cat([(quantities or self.of)(self.outcomes(block, n, shaken=True)) for block in blocks], 1)
        plain, shaken = both.mT.chunk(2, -1)
        return _centred(shaken, quantile(plain)[..., None]).mT

    @torch.no_grad()
    def medians(self, x: Tensor, quantities: Quantities | None = None) -> Tensor:
        """Return only the medians of those samples, ``(S, B, k)``, for half the work."""
        blocks = x.split(self._block_size(len(x), SAMPLES), 1)
        return torch.cat([quantile((quantities or self.of)(self.outcomes(block)).mT) for block in blocks], 1)

    def score(self, tradeoff: Tradeoff | None, n: int, rough: bool = False) -> Score:
        """Return the median of the goal, which is what ``recommend`` prints, less a wall if a limit is in doubt."""

        def score(x: Tensor) -> Tensor:
            if self.task.has_limits and not rough:
                goals, margins = self.task.split(self.values(x, n))
                medians = median(goals.mT)
            else:
                goals, margins = self.task.split(self.of(self.outcomes(x, n, rough=rough)))
                medians = quantile(goals.mT)
            total = medians[..., 0] if tradeoff is None else tradeoff(medians)
            if not self.task.has_limits:
                return total
            deviations = (margins.var(2, keepdim=True) + BLURS[-1] ** 2).sqrt()
            return total - wall(quantile((margins / deviations).amin(-1), DOUBT))

        searches = self._count if tradeoff is None else len(tradeoff.origin)
        return Score(score, self._block_size(searches, n, 1 if rough else MEMBERS))

    @torch.no_grad()
    def ranks(self, decisions: Tensor, model: int) -> Tensor:
        """Return where each decision's sample of an outcome stands within its member, ``(S, M, members, n)``.

        The ranks are correlated as the decisions' averages are under the guide, with the worst-case weights of its
        predictions. ``coupled`` puts samples in this order.
        """
        scaled, ball = next(p for p in zip(self.task.objectives, self.task.balls, strict=True) if p[0].model == model)
        latent, outcome = self.ensembles[model].guide.unwarped
        with torch.enable_grad():
            centre = latent.mean(decisions).requires_grad_()
            [weights] = torch.autograd.grad(scaled.value(outcome(centre), ball).sum(), centre)
        identity = torch.eye(decisions.shape[1], dtype=weights.dtype, device=weights.device)
        root = identity.expand(len(decisions), -1, -1)
        with suppress(ValueError):  # a posterior that is not Gaussian; independence errs on the side of doubt
            covariance = latent.covariance_of_averages(decisions, weights)
            deviations = covariance.diagonal(dim1=1, dim2=2).clamp(min=1e-300).sqrt()
            correlation = (covariance / deviations[:, None] / deviations[..., None]).clamp(-1, 1)
            root = cholesky(correlation.where(identity == 0, 1 + 1e-6), 1e-5)
        normals = root @ _independent_normals(len(identity), model).on(weights.device)
        return normals.unflatten(-1, (MEMBERS, -1)).argsort().argsort()

    def _block_size(self, searches: int, n: int, members: int = MEMBERS) -> int:
        entries = searches * self._n * max(n, members * self._rows)
        return max(2 * block_entries(self.task.ball.device) // entries, 1)


def coupled(samples: Tensor, ranks: Tensor) -> Tensor:
    """Return samples of one outcome, ``(S, M, n, k)``, with the first quantity in the order of some ``ranks``.

    They are then joint over the decisions, each of which keeps its own exact distribution. Of fewer samples than
    ranks, each comes several times.
    """
    by_member = samples.repeat_interleave(SAMPLES // samples.shape[2], 2).unflatten(2, (MEMBERS, -1))
    order = by_member[..., 0].argsort(stable=True).gather(-1, ranks)
    return by_member.take_along_dim(order[..., None], 3).flatten(2, 3)


def median(samples: Tensor) -> Tensor:
    """Return the sample that stands in the middle of the last axis."""
    return samples.sort().values[..., samples.shape[-1] // 2]


def summary(samples: Tensor) -> Tensor:
    """Return the same, and the two samples that end a central 95% interval, ``(..., 3)``."""
    ordered = samples.sort().values
    return torch.stack([ordered[..., place] for place in _places(samples.shape[-1])], -1)


def _centred(samples: Tensor, centre: Tensor) -> Tensor:
    """Move the median of the last axis to a centre. The others follow ever less, up to the ends of the interval."""
    (ordered, order), n = samples.sort(stable=True), samples.shape[-1]
    middle, low, high = (ordered[..., place, None] for place in _places(n))
    sides = torch.arange(-n // 2, n // 2, dtype=samples.dtype, device=samples.device) / (n // 2 - 1 - n // 40)
    least = ordered.minimum(low).minimum(centre).where(sides < 0, centre)
    most = ordered.maximum(high).maximum(centre).where(sides > 0, centre)
    moved = torch.addcmul(ordered, (1 - sides.abs()).clamp(min=0), centre - middle).clamp(least, most)
    return moved.gather(-1, order.argsort())


def _places(n: int) -> tuple[int, int, int]:
    return n // 2, n // 40, n - 1 - n // 40


def quantile(samples: Tensor, level: float = 0.5) -> Tensor:
    """Return a quantile of the last axis, smoothed over the samples near it so that a search can follow its slope."""
    return samples.sort().values @ _smoothing(samples.shape[-1], level).on(samples.device)


@cache
def _smoothing(n: int, level: float) -> Constant:
    shares = torch.linspace(-level, 1 - level, n, dtype=torch.float64, device="cpu")
    return Constant((-(shares / (0.12 * min(level, 1 - level))).square() / 2).softmax(0))


@lru_cache(maxsize=4)
def _normals(n: int, width: int) -> Constant:
    return Constant(standard_normals(n, width, 0, torch.device("cpu")).double())


@cache
def _order(n: int, outcome: int) -> Constant:
    """Each outcome has the same normals in another order, which makes the outcomes independent."""
    return Constant(torch.randperm(n, generator=torch.Generator().manual_seed(outcome), device="cpu"))


@lru_cache(maxsize=8)
def _independent_normals(m: int, seed: int) -> Constant:
    generator = torch.Generator().manual_seed(seed)
    return Constant(torch.randn(m, SAMPLES, generator=generator, dtype=torch.float64, device="cpu"))
