"""Estimates with their noise and their bias, from independent replicates that grow until both are small."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from phidro.design.estimators.nested import Trials, outcome_form
from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.probes import probe
from phidro.design.model.quasi_random import shifted, sobol_net
from phidro.design.model.rescue import NoGradientError
from phidro.gradients import KnownSlopes
from phidro.seeding import seeded

# No larger sample follows one that took this much work per design. A bias is worth more effort than noise is.
_ENOUGH_FOR_BIAS, _ENOUGH_FOR_NOISE = 2**32, 2**27
_MAX_DRAWS = 2**19  # nor one with this many draws from the prior, which must all fit in memory


@dataclass(frozen=True)
class Samples:
    """Sample sizes for one design. Powers of two suit Sobol points best."""

    outer: int = 128
    """Simulated outcomes per replicate; more of them reduce the noise."""
    inner: int = 512
    """Parameters weighed against each outcome; more of them close the bounds."""
    replicates: int = 32
    """Independent repeats, whose scatter gives the noise."""
    proposal: bool = False
    """Whether to fit an importance proposal to each outcome that few prior draws explain."""

    def __post_init__(self) -> None:
        if not 2 <= self.outer <= self.inner or self.replicates < 2:
            raise ValueError(f"Sample sizes need 2 <= outer <= inner and at least 2 replicates; got {self}.")


class Bracket(NamedTuple):
    """One trial's estimate, and how far below and above it the truth may lie in expectation."""

    value: Tensor
    below: Tensor
    above: Tensor


Statistic = Callable[[DesignModel, Trials], Bracket]


def replicate(statistic: Statistic, model: DesignModel, designs: Tensor, sizes: Samples) -> Bracket:
    """Return the statistic for each replicate and design, (replicates, designs, ...). Designs share their draws."""
    prior, copies, device = model.prior, sizes.replicates, designs.device
    width, example = outcome_form(model, designs)
    net = sobol_net(sizes.inner, prior.size + width)
    noise = shifted(net[: sizes.outer, prior.size :], copies).to(device) if width else None

    def draw() -> Tensor:
        return prior.draw(shifted(net[:, : prior.size], copies)).to(device)

    own, pilot, importance, finite = draw(), None, None, prior.finite
    truth = own[:, : sizes.outer]
    log_weights = torch.full((sizes.inner,), -math.log(sizes.inner), dtype=torch.float64, device=device)
    if finite is None or len(finite.atoms) > sizes.inner:
        other = draw()
        if sizes.proposal and prior.continuous:
            pilot = draw()
    elif finite.sampled:  # summing over a sample as if it were exact would hide all that it misses
        own, other = (half.pick(shifted(net[:, :1], copies)[..., 0]).to(device) for half in finite.halves())
        truth = own[:, : sizes.outer]
    else:
        own = other = finite.atoms.to(device).expand(copies, -1, -1)
        log_weights = finite.weights.to(device).log()
        if ((finite.weights > 0) & (finite.weights < 1 / sizes.outer)).any():  # a rare atom can dominate a variance
            picked = finite.pick_evenly(shifted(net[: sizes.outer, :1], copies)[..., 0])
            truth, importance = (part.to(device) for part in picked)

    def trials(index: Tensor) -> Trials:
        copy, inner = index // len(designs), own[index // len(designs)]
        return Trials(
            design=designs[index % len(designs)],
            truth=truth[copy],
            noise=None if noise is None else noise[copy],
            own=inner,
            other=inner if other is own else other[copy],
            pilot=None if pilot is None else pilot[copy],
            log_weights=log_weights,
            example=example,
            importance=1.0 if importance is None else importance[copy],
        )

    parts = over_trials(statistic, model, trials, copies * len(designs), sizes.inner * max(width or 256, 16), designs)
    return Bracket(*(part.unflatten(0, (copies, -1)) for part in parts))


def over_trials(
    statistic: Statistic, model: DesignModel, trials: Callable[[Tensor], Trials], count: int, size: int, like: Tensor
) -> Bracket:
    """Return the statistic of so many trials, which are made in blocks from their numbers. Each has `size` entries."""
    blocks = torch.arange(count, device=like.device).split(fitting(size, like))
    return Bracket(*map(torch.cat, zip(*(_with_slope(statistic, model, trials(its)) for its in blocks), strict=True)))


def _with_slope(statistic: Statistic, model: DesignModel, trials: Trials) -> Bracket:
    """Evaluate a block and take its gradient at once, so that autograd keeps a slope and not every table."""
    design = trials.design
    with torch.set_grad_enabled(design.requires_grad):
        leaf = design.detach().requires_grad_(design.requires_grad)
        value, below, above = statistic(model, trials._replace(design=leaf))
    if value.requires_grad:
        totals = value.reshape(len(design), -1).sum(0)
        try:
            slopes = [torch.autograd.grad(each, leaf, retain_graph=True, materialize_grads=True)[0] for each in totals]
        except NotImplementedError as error:
            raise NoGradientError(f"The likelihood cannot be differentiated in the design: {error}") from error
        value = KnownSlopes.apply(design, value.detach(), torch.stack(slopes, 1))
    return Bracket(value, below.detach(), above.detach())


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate. Every tensor has one entry per design, or per design and parameter."""

    value: Tensor
    """The best estimate; differentiable in the design."""
    stderr: Tensor
    """Its standard error: the noise, combined with a bias taken to be uniform between the bounds."""
    lower: Tensor
    """A lower bound in expectation."""
    upper: Tensor
    """An upper bound in expectation."""
    noise: Tensor
    """The standard error from sampling alone."""
    converged: Tensor
    """Whether the bounds agree. If not, trust only the interval between them."""
    maximize: bool = True
    """Whether a larger value means a better design."""
    kind: Literal["estimate", "lower bound"] = "estimate"
    """A lower bound, as from a `Simulator`, may fall short by any amount. Its `stderr` is only the noise."""


class UnresolvedWarning(UserWarning):
    """The bounds on an estimate still disagree at the largest sample size."""


def combine(replicates: Bracket, tolerance: Tensor | float, dtype: torch.dtype) -> Estimate:
    """Pool replicates, the first axis. The bounds agree if they are within 4 tolerances, or within the noise."""
    centre, below, above = (part.detach() for part in replicates)
    down, up = below.mean(0).clamp(min=0), above.mean(0).clamp(min=0)
    gap = down + up
    allowed = (2 * _standard_error(centre)).clamp(min=4 * tolerance)
    # The midpoint cancels the leading bias, but a nested bound that is far off must not drag the value with it.
    shift = ((above - below) / 2 * (allowed / gap).clamp(max=1)).nan_to_num(0.0, 0.0, 0.0)
    value, noise = replicates.value.mean(0) + shift.mean(0).clamp(-down, up), _standard_error(centre + shift)
    fields = value, noise.hypot(gap / 12**0.5), centre.mean(0) - down, centre.mean(0) + up, noise
    value, stderr, lower, upper, noise = (field.to(dtype) for field in fields)
    return Estimate(value, stderr, lower, upper, noise, converged=gap <= allowed)


def lower_bound(replicates: Tensor, dtype: torch.dtype) -> Estimate:
    """Pool replicates of a lower bound that has no upper one, and label the result as such."""
    result = combine(Bracket(replicates, *torch.zeros_like(replicates).expand(2, *replicates.shape)), 0.0, dtype)
    unknown = torch.full_like(result.value, torch.inf)
    return replace(result, upper=unknown, converged=unknown.isfinite(), kind="lower bound")


def _standard_error(replicates: Tensor) -> Tensor:
    """Return the standard error of the mean, widened so that two of them cover 95%.

    Sobol replicates are few, and skewed by their outermost point. The factor is the Edgeworth correction for both.
    """
    n, deviation = len(replicates), replicates.std(0)
    skew = ((replicates - replicates.mean(0)) / deviation).pow(3).mean(0).nan_to_num(0.0)
    return deviation / n**0.5 * (1 + (5 / 4 + 7 / 6 * skew**2) / n)


def warn_if_unresolved(estimate: Estimate, stacklevel: int) -> None:
    if not estimate.converged.all():
        worst = (estimate.upper - estimate.lower).where(~estimate.converged, 0).argmax()
        warnings.warn(
            f"The bounds still disagree for {int((~estimate.converged).sum())} of {estimate.converged.numel()} values "
            f"(at worst {estimate.lower.flatten()[worst]:.4g} to {estimate.upper.flatten()[worst]:.4g}); "
            "trust only the interval, or ask for more samples.",
            UnresolvedWarning,
            stacklevel=stacklevel + 1,
        )


def estimate(
    statistic: Statistic,
    model: DesignModel,
    design: Tensor,
    *,
    tolerance: float,
    relative: bool = False,
    samples: Samples | None,
    seed: int,
) -> Estimate:
    """Average a statistic at designs (..., d); with no `samples`, add to them until the tolerance is met."""
    if not tolerance > 0:
        raise ValueError(f"tolerance is {tolerance}; give a positive standard error to aim for.")
    design = model.as_design(design)
    probe(model, design.reshape(-1, design.shape[-1]))

    def refine(designs: Tensor, sizes: Samples) -> dict[str, Tensor]:
        model.work = 0
        replicates = replicate(statistic, model, designs, sizes)
        work = model.work / len(designs)
        aim = tolerance * (replicates.value.detach().mean(0).abs() if relative else 1.0)
        result = combine(replicates, aim, model.dtype(design))
        fields = {name: field for name, field in vars(result).items() if isinstance(field, Tensor)}
        if samples is not None:
            return fields
        unfinished = result.stderr > aim
        biased = unfinished & (result.upper - result.lower > result.noise.clamp(min=2.5 * aim))
        biased, unfinished = (flags.reshape(len(designs), -1).any(-1) for flags in (biased, unfinished))
        curable = biased & (not model.prior.used_up(sizes.inner))
        remedies = (curable, _less_biased, _ENOUGH_FOR_BIAS), (unfinished & ~biased, _less_noisy, _ENOUGH_FOR_NOISE)
        for chosen, enlarge, enough in remedies:
            if chosen.any() and work < enough and sizes.replicates * sizes.inner < _MAX_DRAWS:
                better = refine(designs[chosen], enlarge(sizes, model))
                fields = {name: field.index_put((chosen,), better[name]) for name, field in fields.items()}
        return fields

    with seeded(seed):
        fields = refine(design.reshape(-1, design.shape[-1]), samples or Samples())
    shaped = {name: field.reshape(design.shape[:-1] + field.shape[1:]) for name, field in fields.items()}
    result = Estimate(**shaped, maximize=True, kind="estimate")
    if samples is None:
        warn_if_unresolved(result, stacklevel=3)
    return result


def _less_biased(sizes: Samples, model: DesignModel) -> Samples:
    if not sizes.proposal and model.prior.continuous:
        return replace(sizes, proposal=True)
    return replace(sizes, inner=4 * sizes.inner)


def _less_noisy(sizes: Samples, model: DesignModel) -> Samples:
    if 2 * sizes.outer <= sizes.inner:
        return replace(sizes, outer=2 * sizes.outer, replicates=2 * sizes.replicates)
    return replace(sizes, replicates=4 * sizes.replicates)
