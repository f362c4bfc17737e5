"""The best design under any criterion: multi-start stochastic ascent in a box, or a choice among candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phidro.design.estimators.criteria import expected_information_gain
from phidro.design.estimators.estimate import Estimate, Samples
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.model.probes import already_probed
from phidro.design.model.rescue import NoGradientError
from phidro.design.model.simulator import Simulator
from phidro.design.region import Constraints, DesignSpace
from phidro.seeding import next_seed, seeded

_FIRST_STEP, _LAST_STEP = 0.05, 0.0005  # as fractions of the box
_WORTHWHILE = 1e-3  # a gain, as a share of the criterion
_SWEEPS = 4
_RARE_OUTCOMES = 512  # simulated for each replicate, where a few of them carry the gain
_FAINT = 0.3  # nats; outcomes with a chance under a tenth can hardly teach more


class Scores(NamedTuple):
    """Of k designs for each of r searches; all are (r, k)."""

    value: Tensor  # to maximise
    biased: Tensor  # whether the inner sample is too small to resolve it
    noisy: Tensor  # whether the outcomes are too few

    def mostly(self, flags: Tensor, best: int) -> bool:
        """Whether most of the best few designs are flagged, and so cannot be told apart."""
        return bool(flags.gather(1, self.value.topk(best).indices).double().mean() > 0.5)


Scorer = Callable[[Tensor, Samples], Scores]
"""Scores designs (r, k, d)."""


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
    generations: int = 0
    """Times that the best screened designs breed, before the ascent. This finds narrow peaks and needs no gradient."""

    def __post_init__(self) -> None:
        if min(self.raw_samples, self.restarts, self.rounds, self.final_replicates - 1) < 1:
            raise ValueError(f"A search needs a raw sample, a restart, a round and 2 final replicates; got {self}.")
        if min(self.steps, self.generations) < 0:
            raise ValueError(f"A search cannot have fewer than 0 steps or generations; got {self}.")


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
    constraints: Constraints | None = None,
    integer: Sequence[int] = (),
    criterion: Criterion = expected_information_gain,
    search: Search = Search(),
    seed: int = 0,
) -> OptimalDesign:
    """Find the best design within bounds (2, d), or among candidates (n, d).

    Within bounds, `constraints` (A, b) asks for A @ design <= b, and `integer` lists the entries that are whole.
    The criterion's `Estimate.maximize` says which way is better, so a variance is minimised.
    """
    space = DesignSpace.checked(DesignModel(prior, likelihood), bounds, candidates, constraints, integer)
    searched = likelihood.remembering() if isinstance(likelihood, Simulator) else likelihood
    with seeded(seed):
        design = best_designs(scorer([partial(criterion, prior, searched)]), space, search)[0]
        return OptimalDesign(design, criterion(prior, likelihood, design, samples=None, seed=next_seed()))


def scorer(criteria: Sequence[Callable[..., Estimate]]) -> Scorer:
    """Return the scorer of one search for each criterion. The designs of a search share their random numbers."""

    def score(criterion: Callable[..., Estimate], designs: Tensor, sizes: Samples) -> Scores:
        result = criterion(designs, samples=sizes, seed=next_seed())
        parts = result.value, result.upper - result.lower, result.noise
        value, gap, noise = (part.reshape(len(designs), -1).sum(-1) for part in parts)
        if value.isnan().any():  # it would rank above every number
            raise ValueError(f"The criterion is NaN at design {designs[value.isnan()][0].tolist()}; make it a number.")
        biased, noisy = gap > value.abs() / 5, faint(value, noise, sizes) & result.maximize
        curable = result.kind == "estimate"
        return Scores(value if result.maximize else -value, biased & curable, noisy & curable)

    def every(designs: Tensor, sizes: Samples) -> Scores:
        scores = (score(*pair, sizes) for pair in zip(criteria, designs, strict=True))
        return Scores(*map(torch.stack, zip(*scores, strict=True)))

    return every


def faint(gain: Tensor, noise: Tensor, sizes: Samples) -> Tensor:
    """Whether rare outcomes may carry much of a gain: a few that were drawn by luck, or some that were not drawn."""
    unseen = 1 / (4 * sizes.outer * sizes.replicates)
    return (gain.abs() < _FAINT) & (noise / 2 + unseen > gain.abs() / 5)


@torch.no_grad()
@already_probed()
def best_designs(
    score: Scorer, space: DesignSpace, search: Search, rows: int = 1, hints: Tensor | None = None
) -> Tensor:
    """Screen, improve the best few, and hold a final: (rows, d). hints (rows, n, d) are screened too."""
    samples, seed = search.samples, next_seed()

    def screen(designs: Tensor) -> Scores:
        with seeded(seed):  # so that the scores of all generations can be compared
            return score(designs, samples)

    designs = space.spread(search.raw_samples).expand(rows, -1, -1)
    if space.box and hints is not None:
        designs = torch.cat([designs, space.nearest(hints, designs[:, :1])], 1)
    screened, kept = screen(designs), min(search.restarts, designs.shape[1])
    for factor in (1, 4, 4):
        if screened.mostly(screened.biased, kept):
            samples = replace(samples, inner=factor * samples.inner, proposal=True)
            screened = screen(designs)
    for outer in samples.outer, _RARE_OUTCOMES:  # a second look is cheap, and often shows that the noise was chance
        if screened.mostly(screened.noisy, kept):
            outer = max(outer, samples.outer)
            samples = Samples(outer, max(samples.inner, 2 * outer), max(samples.replicates, 4), samples.proposal)
            screened = screen(designs)
    scores = screened.value
    finalists = _taken(designs, scores.topk(kept).indices)
    if space.box and search.generations:
        for _ in range(search.generations):
            brood = _bred(_taken(designs, scores.argsort(-1, descending=True)), kept, space)
            designs, scores = torch.cat([designs, brood], 1), torch.cat([scores, screen(brood).value], 1)
        bred = _taken(designs, scores.topk(kept).indices)  # these are much alike, so an ascent gets only the best
        finalists = torch.cat([bred[:, :1], finalists[:, : kept - 1]], 1) if search.steps else bred
    final = replace(samples, replicates=search.final_replicates)
    if not (space.box and search.steps):
        return _taken(finalists, score(finalists, final).value.argmax(-1, keepdim=True))[:, 0]
    for turn in range(search.rounds):
        passed = _improve(lambda designs: score(designs, samples).value, finalists, space, search.steps * 2**turn)
        halfway, improved = (torch.cat([part, finalists[:, :1]], 1) for part in passed)
        best = score(improved, final).value.topk(max(finalists.shape[1] // 2, min(finalists.shape[1], 2))).indices
        finalists = _taken(improved, best)
        if turn + 1 < search.rounds:
            before, after = score(torch.cat([_taken(halfway, best[:, :1]), finalists[:, :1]], 1), final).value.T
            if not (after - before > _WORTHWHILE * after.abs()).any():
                break
    return finalists[:, 0]


@torch.no_grad()
@already_probed()
def best_plans(score: Scorer, space: DesignSpace, search: Search, hints: Tensor, length: int) -> Tensor:
    """Return (rows, length, d): the best lists of designs, which are scored as one long design each.

    In a box, some lists start with the first of the hints (rows, n, d) and go on with others. Among candidates, each
    design of a list is exchanged in turn for the best one.
    """
    rows, n, _ = hints.shape
    if space.box:
        places = torch.randint(n, (search.raw_samples // 2, length)) * (torch.arange(length) > 0)
        plans = best_designs(score, space.repeated(length), search, rows, hints[:, places].flatten(2))
        return plans.unflatten(-1, (length, -1))
    drawn = space.points[torch.randint(len(space.points), (search.raw_samples, length))]
    plans = best_designs(score, replace(space, points=drawn.flatten(1)), search, rows).unflatten(-1, (length, -1))
    final = replace(search.samples, replicates=search.final_replicates)
    for _ in range(_SWEEPS):
        before = plans
        for place in range(length):
            variants = plans[:, None].repeat(1, 1 + len(space.points), 1, 1)
            variants[:, 1:, place] = space.points
            plans = variants[torch.arange(rows), score(variants.flatten(2), final).value.argmax(-1)]
        if torch.equal(plans, before):
            break
    return plans


def _taken(designs: Tensor, places: Tensor) -> Tensor:
    return designs.take_along_dim(places[..., None], 1)


def _bred(ranked: Tensor, parents: int, space: DesignSpace) -> Tensor:
    """Return new designs near the first few of (r, n, d), which are in order of merit.

    Steps follow differences between good designs, so they shrink and turn to fit a peak or a ridge.
    """
    (r, n, d), size = ranked.shape, 4 * parents
    *luck, length = torch.rand(4, r, size).to(ranked)
    parent, first, second = (
        _taken(ranked, (its.square() * among).long()) for its, among in zip(luck, (parents, n, n), strict=True)
    )
    steps = 0.1 ** length[..., None] * (first - second) * (1 + 0.3 * torch.randn(r, size, d).to(ranked))
    return space.nearest(parent + steps, parent)


def _improve(
    score: Callable[[Tensor], Tensor], starts: Tensor, space: DesignSpace, steps: int
) -> tuple[Tensor, Tensor]:
    """Run projected Adam from each start, and return the points halfway and at the end.

    Without a gradient, or for whole numbers, move to the best of a few random neighbours.
    """
    designs, halfway, smooth, ranges = starts, starts, not space.integer.any(), space.points.diff(dim=0)[0]
    # A short memory and no epsilon, so that steps do not depend on the criterion's units or on early steep slopes.
    adam = torch.optim.Adam([move := torch.zeros_like(starts)], betas=(0.7, 0.9), eps=1e-30, maximize=True)
    for size in torch.linspace(0, 1, steps).tolist():
        adam.param_groups[0]["lr"] = step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** size**2
        if not (smooth := smooth and (gradient := _gradient(score, designs)) is not None):
            near = space.neighbours(designs, 2 * step)
            best = score(near.flatten(1, 2)).view(near.shape[:3]).argmax(-1)
            designs = near.take_along_dim(best[..., None, None], 2)[:, :, 0]
        elif space.limits is None:
            move.zero_().grad = gradient
            adam.step()
            designs = space.nearest(designs + move * ranges, designs)
        else:  # Adam's scale for each entry would turn a push against a constraint into one along it
            slope = normalize(gradient * ranges, dim=-1, eps=1e-300)
            along = ((space.nearest(designs + step * slope * ranges, designs) - designs) / ranges).nan_to_num(0.0)
            move.lerp_(normalize(along, dim=-1, eps=1e-6 * step), 0.3)
            designs = space.nearest(designs + step * move.shape[-1] ** 0.5 * move * ranges, designs)
        halfway = designs if size <= 0.5 else halfway
    return halfway, designs


@torch.enable_grad()
def _gradient(score: Callable[[Tensor], Tensor], designs: Tensor) -> Tensor | None:
    try:
        total = score(leaf := designs.detach().requires_grad_()).sum()
    except NoGradientError:
        return None
    gradient = torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    usable = gradient is not None and gradient.nan_to_num_(0.0, 0.0, 0.0).any()
    return gradient if usable else None
