"""The best design under any criterion: multi-start stochastic ascent in a box, or a choice among candidates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.estimators.criteria import expected_information_gain
from phidro.design.estimators.estimate import Estimate, Samples
from phidro.design.model.likelihood import DesignModel, Likelihood, NoGradientError, already_probed
from phidro.design.model.quasi_random import sobol
from phidro.seeding import next_seed, seeded

_FIRST_STEP, _LAST_STEP = 0.05, 0.0005  # as fractions of the box


class Criterion(Protocol):
    """Scores designs (..., d). An estimate with several entries for a design counts as their sum."""

    def __call__(
        self, prior: Distribution, likelihood: Likelihood, design: Tensor, *, samples: Samples | None, seed: int
    ) -> Estimate: ...


@dataclass(frozen=True)
class Search:
    """How hard to look for the best design."""

    raw_samples: int = 128
    """Sobol designs to screen."""
    restarts: int = 8
    """How many of the best screened designs to improve, and to compare in the final."""
    steps: int = 60
    """Steps of ascent, each with new samples."""
    samples: Samples = Samples(outer=64, inner=256, replicates=2)  # noqa: RUF009
    """Sample sizes for the screening and for one step."""
    final_replicates: int = 32
    """Replicates of that size for the final."""

    def __post_init__(self) -> None:
        if min(self.raw_samples, self.restarts) < 1 or self.steps < 0 or self.final_replicates < 2:
            raise ValueError(f"A search needs a raw sample, a restart, steps >= 0 and 2 final replicates; got {self}.")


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
    prior: Distribution,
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
        design = best_design(partial(criterion, prior, likelihood), space, search)
        return OptimalDesign(design, criterion(prior, likelihood, design, samples=None, seed=next_seed()))


@torch.no_grad()
@already_probed()
def best_design(
    criterion: Callable[..., Estimate], space: DesignSpace, search: Search, hints: Tensor | None = None
) -> Tensor:
    """Screen, improve the best few, and hold a final. hints (n, d) are screened along with the Sobol designs."""
    samples = search.samples

    def evaluate(designs: Tensor, sizes: Samples) -> tuple[Tensor, Tensor]:
        """Return scores (n,) to maximise, from common random numbers, and whether their bounds are far apart."""
        result = criterion(designs, samples=sizes, seed=next_seed())
        value, gap = (part.reshape(len(designs), -1).sum(-1) for part in (result.value, result.upper - result.lower))
        if value.isnan().any():  # it would rank above every number
            raise ValueError(f"The criterion is NaN at design {designs[value.isnan()][0].tolist()}; make it a number.")
        return value if result.maximize else -value, gap > value.abs() / 5

    def shortlist(designs: Tensor) -> tuple[Tensor, bool]:
        scores, loose = evaluate(designs, samples)
        best = scores.topk(min(search.restarts, len(designs))).indices
        return designs[best], bool(loose[best].double().mean() > 0.5)

    designs = space.spread(search.raw_samples)
    if space.box and hints is not None:
        designs = torch.cat([designs, hints.clamp(*space.points)])
    finalists, saturated = shortlist(designs)
    for factor in (1, 4, 4):
        if saturated:  # the inner sample is too small to tell good designs apart
            samples = replace(samples, inner=factor * samples.inner, proposal=True)
            finalists, saturated = shortlist(designs)
    if space.box and search.steps:
        improved = _improve(lambda designs: evaluate(designs, samples)[0], finalists, space.points, search.steps)
        finalists = torch.cat([improved, finalists[:1]])
    scores, _ = evaluate(finalists, replace(samples, replicates=search.final_replicates))
    return finalists[scores.argmax()]


def _improve(score: Callable[[Tensor], Tensor], starts: Tensor, bounds: Tensor, steps: int) -> Tensor:
    """Run projected Adam from each start; without a gradient, move to the best of a few random neighbours."""
    lower, upper = bounds
    unit = ((starts - lower) / (upper - lower)).nan_to_num(0.0).requires_grad_()
    # A short memory and no epsilon, so that steps do not depend on the criterion's units or on early steep slopes.
    adam = torch.optim.Adam([unit], betas=(0.7, 0.9), eps=1e-30, maximize=True)
    smooth = True
    for size in torch.linspace(0, 1, steps).tolist():
        adam.param_groups[0]["lr"] = step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** size**2
        if smooth:
            unit.grad = _gradient(lambda unit: score(torch.lerp(lower, upper, unit)), unit)
            smooth = unit.grad is not None
            adam.step()
            unit.clamp_(0, 1)
        else:
            near = torch.cat([unit[None], (unit + 2 * step * torch.randn(3, *unit.shape).to(unit)).clamp(0, 1)])
            best = score(torch.lerp(lower, upper, near).flatten(0, 1)).view(len(near), -1).argmax(0)
            unit.copy_(near[best, torch.arange(len(unit))])
    return torch.lerp(lower, upper, unit)


@torch.enable_grad()
def _gradient(score: Callable[[Tensor], Tensor], unit: Tensor) -> Tensor | None:
    try:
        total = score(unit).sum()
    except NoGradientError:
        return None
    gradient = torch.autograd.grad(total, unit, allow_unused=True)[0] if total.requires_grad else None
    usable = gradient is not None and gradient.nan_to_num_(0.0, 0.0, 0.0).any()
    return gradient if usable else None
