"""The best design under any criterion: multi-start stochastic ascent in a box, or a choice among candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from phidro.design.estimators.criteria import expected_information_gain
from phidro.design.estimators.estimate import Estimate, Samples
from phidro.design.model.likelihood import DesignModel, Likelihood, NoGradientError, already_probed
from phidro.design.model.prior import Prior
from phidro.design.model.quasi_random import sobol
from phidro.seeding import next_seed, seeded

_FIRST_STEP, _LAST_STEP = 0.05, 0.0005  # as fractions of the box
_WORTHWHILE = 1e-3  # a gain, as a share of the criterion
_SWEEPS = 4

Scorer = Callable[[Tensor, Samples], tuple[Tensor, Tensor]]
"""Maps k designs for each of r searches, (r, k, d), to scores (r, k) to maximise and whether they are unresolved."""


class Criterion(Protocol):
    """Scores designs (..., d). An estimate with several entries for a design counts as their sum."""

    def __call__(
        self, prior: Prior, likelihood: Likelihood, design: Tensor, *, samples: Samples | None, seed: int
    ) -> Estimate: ...


@dataclass(frozen=True)
class Search:
    """How hard to look for the best design."""

    raw_samples: int = 128
    """Sobol designs to screen."""
    restarts: int = 8
    """How many of the best screened designs to improve, and to compare in the final."""
    steps: int = 60
    """Steps in the first round of ascent, each with new samples."""
    samples: Samples = Samples(outer=64, inner=256, replicates=2)  # noqa: RUF009
    """Sample sizes for the screening and for one step."""
    final_replicates: int = 32
    """Replicates of that size for the final."""
    rounds: int = 5
    """The most rounds. One that still gains in its second half is followed by one that is twice as long."""

    def __post_init__(self) -> None:
        if min(self.raw_samples, self.restarts, self.rounds) < 1 or self.steps < 0 or self.final_replicates < 2:
            raise ValueError(
                f"A search needs a raw sample, a restart, a round, steps >= 0 and 2 final replicates; got {self}."
            )


@dataclass(frozen=True)
class DesignSpace:
    """Either a box, whose points are its lower and upper corner, or a list of candidates."""

    points: Tensor  # (n, d)
    box: bool

    @classmethod
    def checked(cls, model: DesignModel, bounds: Tensor | None, candidates: Tensor | None) -> "DesignSpace":
        """Check the space, and the likelihood across it."""
        if candidates is not None and bounds is None:
            candidates = model.as_design(candidates, "candidates")
            if candidates.ndim != 2:
                raise ValueError(f"candidates has shape {tuple(candidates.shape)}; give one design per row, (n, d).")
            space = cls(candidates.detach(), box=False)
        elif bounds is not None and candidates is None:
            bounds = model.as_design(bounds, "bounds")
            if bounds.ndim != 2 or len(bounds) != 2 or (bounds[0] > bounds[1]).any():
                raise ValueError(f"bounds is {bounds.tolist()}; give a row of lower and a row of upper limits, (2, d).")
            space = cls(bounds.detach().to(model.dtype(bounds)), box=True)
        else:
            raise ValueError("Give either bounds (2, d) or candidates (n, d).")
        with seeded(0):
            model.refuse_randomness(space.spread(32))
        return space

    def spread(self, n: int) -> Tensor:
        """Return n Sobol designs in the box, or all the candidates."""
        if not self.box:
            return self.points
        return self.points[0].lerp(self.points[1], sobol(1, n, self.points.shape[1])[0].to(self.points))


class OptimalDesign(NamedTuple):
    """The best design that a search found, and how good it is."""

    design: Tensor
    """(d,)"""
    estimate: Estimate
    """The criterion there, from samples that played no part in the choice."""


def optimize_design(
    prior: Prior,
    likelihood: Likelihood,
    bounds: Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    criterion: Criterion = expected_information_gain,
    search: Search = Search(),
    seed: int = 0,
) -> OptimalDesign:
    """Find the best design within bounds (2, d), or among candidates (n, d).

    The criterion's `Estimate.maximize` says which way is better, so a variance is minimised.
    """
    space = DesignSpace.checked(DesignModel(prior, likelihood), bounds, candidates)
    with seeded(seed):
        design = best_designs(scorer([partial(criterion, prior, likelihood)]), space, search)[0]
        return OptimalDesign(design, criterion(prior, likelihood, design, samples=None, seed=next_seed()))


def scorer(criteria: Sequence[Callable[..., Estimate]]) -> Scorer:
    """Return the scorer of one search for each criterion. The designs of a search share their random numbers."""

    def score(criterion: Callable[..., Estimate], designs: Tensor, sizes: Samples) -> tuple[Tensor, Tensor]:
        result = criterion(designs, samples=sizes, seed=next_seed())
        value, gap = (part.reshape(len(designs), -1).sum(-1) for part in (result.value, result.upper - result.lower))
        if value.isnan().any():  # it would rank above every number
            raise ValueError(f"The criterion is NaN at design {designs[value.isnan()][0].tolist()}; make it a number.")
        return value if result.maximize else -value, gap > value.abs() / 5

    def every(designs: Tensor, sizes: Samples) -> tuple[Tensor, Tensor]:
        scores, loose = zip(*(score(*pair, sizes) for pair in zip(criteria, designs, strict=True)), strict=True)
        return torch.stack(scores), torch.stack(loose)

    return every


@torch.no_grad()
@already_probed()
def best_designs(
    score: Scorer, space: DesignSpace, search: Search, rows: int = 1, hints: Tensor | None = None
) -> Tensor:
    """Screen, improve the best few, and hold a final: (rows, d). hints (rows, n, d) are screened too."""
    samples = search.samples

    def shortlist(designs: Tensor) -> tuple[Tensor, bool]:
        scores, loose = score(designs, samples)
        best = scores.topk(min(search.restarts, designs.shape[1])).indices
        return _taken(designs, best), bool(loose.gather(1, best).double().mean() > 0.5)

    designs = space.spread(search.raw_samples).expand(rows, -1, -1)
    if space.box and hints is not None:
        designs = torch.cat([designs, hints.clamp(*space.points)], 1)
    finalists, saturated = shortlist(designs)
    for factor in (1, 4, 4):
        if saturated:  # the inner sample is too small to tell good designs apart
            samples = replace(samples, inner=factor * samples.inner, proposal=True)
            finalists, saturated = shortlist(designs)
    final = replace(samples, replicates=search.final_replicates)
    if not (space.box and search.steps):
        return _taken(finalists, score(finalists, final)[0].argmax(-1, keepdim=True))[:, 0]
    for turn in range(search.rounds):
        passed = _improve(lambda designs: score(designs, samples)[0], finalists, space.points, search.steps * 2**turn)
        halfway, improved = (torch.cat([part, finalists[:, :1]], 1) for part in passed)
        best = score(improved, final)[0].topk(max(finalists.shape[1] // 2, min(finalists.shape[1], 2))).indices
        finalists = _taken(improved, best)
        if turn + 1 < search.rounds:
            before, after = score(torch.cat([_taken(halfway, best[:, :1]), finalists[:, :1]], 1), final)[0].T
            if not (after - before > _WORTHWHILE * after.abs()).any():
                break
    return finalists[:, 0]


@torch.no_grad()
@already_probed()
def best_plans(score: Scorer, space: DesignSpace, search: Search, rows: int, length: int) -> Tensor:
    """Return (rows, length, d): the best lists of designs, which are scored as one long design each.

    Among candidates, each design of a list is exchanged in turn for the best one.
    """
    if space.box:
        plans = best_designs(score, replace(space, points=space.points.repeat(1, length)), search, rows)
        return plans.unflatten(-1, (length, -1))
    drawn = space.points[torch.randint(len(space.points), (search.raw_samples, length))]
    plans = best_designs(score, replace(space, points=drawn.flatten(1)), search, rows).unflatten(-1, (length, -1))
    final = replace(search.samples, replicates=search.final_replicates)
    for _ in range(_SWEEPS):
        before = plans
        for place in range(length):
            variants = plans[:, None].repeat(1, 1 + len(space.points), 1, 1)
            variants[:, 1:, place] = space.points
            plans = variants[torch.arange(rows), score(variants.flatten(2), final)[0].argmax(-1)]
        if torch.equal(plans, before):
            break
    return plans


def _taken(designs: Tensor, places: Tensor) -> Tensor:
    return designs.take_along_dim(places[..., None], 1)


def _improve(score: Callable[[Tensor], Tensor], starts: Tensor, bounds: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Run projected Adam from each start, and return the points halfway and at the end.

    Without a gradient, move to the best of a few random neighbours.
    """
    lower, upper = bounds
    unit = ((starts - lower) / (upper - lower)).nan_to_num(0.0).requires_grad_()
    # A short memory and no epsilon, so that steps do not depend on the criterion's units or on early steep slopes.
    adam = torch.optim.Adam([unit], betas=(0.7, 0.9), eps=1e-30, maximize=True)
    smooth, halfway = True, starts
    for size in torch.linspace(0, 1, steps).tolist():
        adam.param_groups[0]["lr"] = step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** size**2
        if smooth:
            unit.grad = _gradient(lambda unit: score(torch.lerp(lower, upper, unit)), unit)
            smooth = unit.grad is not None
            adam.step()
            unit.clamp_(0, 1)
        else:
            near = unit[:, :, None].repeat(1, 1, 4, 1)
            near[:, :, 1:] = (near + 2 * step * torch.randn(near.shape).to(unit))[:, :, 1:].clamp(0, 1)
            best = score(torch.lerp(lower, upper, near).flatten(1, 2)).view(near.shape[:3]).argmax(-1)
            unit.copy_(near.take_along_dim(best[..., None, None], 2)[:, :, 0])
        halfway = torch.lerp(lower, upper, unit) if size <= 0.5 else halfway
    return halfway, torch.lerp(lower, upper, unit)


@torch.enable_grad()
def _gradient(score: Callable[[Tensor], Tensor], unit: Tensor) -> Tensor | None:
    try:
        total = score(unit).sum()
    except NoGradientError:
        return None
    gradient = torch.autograd.grad(total, unit, allow_unused=True)[0] if total.requires_grad else None
    usable = gradient is not None and gradient.nan_to_num_(0.0, 0.0, 0.0).any()
    return gradient if usable else None
