"""Estimates with their noise and their bias, and the loop that adds samples until both are small."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from phidro.design.model import BLOCK, Model
from phidro.design.nested import Trials
from phidro.design.sampling import seeded, sobol

# No larger sample follows one that took this much work per design. A bias is worth more effort than noise is.
_ENOUGH_FOR_BIAS, _ENOUGH_FOR_NOISE = 2**32, 2**27
_MAX_DRAWS = 2**19  # nor one with this many draws from the prior, which must all fit in memory
_MAX_SOBOL_OUTCOME = 64  # Sobol points gain nothing in more dimensions


@dataclass(frozen=True)
class Samples:
    """Sample sizes for one design. Powers of two suit Sobol points best."""

    outer: int = 256
    """Simulated outcomes per replicate; more of them reduce the noise."""
    inner: int = 512
    """Parameters weighed against each outcome; more of them close the bounds."""
    replicates: int = 16
    """Independent repeats, whose scatter gives the noise."""
    proposal: bool = False
    """Whether to fit an importance proposal to each outcome that few prior draws explain."""

    def __post_init__(self) -> None:
        if not 2 <= self.outer <= self.inner or self.replicates < 2:
            raise ValueError(f"Sample sizes need 2 <= outer <= inner and at least 2 replicates; got {self}.")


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


class Bracket(NamedTuple):
    """One trial's estimate, and how far below and above it the truth may lie in expectation."""

    value: Tensor
    below: Tensor
    above: Tensor


Statistic = Callable[[Model, Trials], Bracket]


class UnresolvedWarning(UserWarning):
    """The bounds on an estimate still disagree at the largest sample size."""


def combine(replicates: Bracket, tolerance: Tensor | float, dtype: torch.dtype) -> Estimate:
    """Pool replicates, the first axis. The bounds agree if they are within 4 tolerances, or within the noise."""
    centre, below, above = (part.detach() for part in replicates)
    down, up = below.mean(0).clamp(min=0), above.mean(0).clamp(min=0)
    gap, root_n = down + up, len(centre) ** 0.5
    allowed = (2 * centre.std(0) / root_n).clamp(min=4 * tolerance)
    # The midpoint cancels the leading bias, but a nested bound that is far off must not drag the value with it.
    shift = ((above - below) / 2 * (allowed / gap).clamp(max=1)).nan_to_num(0.0, 0.0, 0.0)
    value, noise = replicates.value.mean(0) + shift.mean(0).clamp(-down, up), (centre + shift).std(0) / root_n
    fields = value, noise.hypot(gap / 12**0.5), centre.mean(0) - down, centre.mean(0) + up, noise
    value, stderr, lower, upper, noise = (field.to(dtype) for field in fields)
    return Estimate(value, stderr, lower, upper, noise, converged=gap <= allowed)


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
    model: Model,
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

    def refine(designs: Tensor, sizes: Samples) -> dict[str, Tensor]:
        model.meter.work = 0
        replicates = _replicate(statistic, model, designs, sizes)
        work = model.meter.work / len(designs)
        aim = tolerance * (replicates.value.detach().mean(0).abs() if relative else 1.0)
        result = combine(replicates, aim, model.dtype(design))
        fields = {name: field for name, field in vars(result).items() if isinstance(field, Tensor)}
        if samples is not None:
            return fields
        unfinished = result.stderr > aim
        biased = unfinished & (~result.converged | (result.stderr > 2**0.5 * result.noise))
        biased, unfinished = (flags.reshape(len(designs), -1).any(-1) for flags in (biased, unfinished))
        remedies = (biased, _less_biased, _ENOUGH_FOR_BIAS), (unfinished & ~biased, _less_noisy, _ENOUGH_FOR_NOISE)
        for chosen, enlarge, enough in remedies:
            if chosen.any() and work < enough and sizes.replicates * sizes.inner < _MAX_DRAWS:
                better = refine(designs[chosen], enlarge(sizes, model))
                fields = {name: field.index_put((chosen,), better[name]) for name, field in fields.items()}
        return fields

    with seeded(seed):
        fields = refine(design.reshape(-1, design.shape[-1]), samples or Samples())
    shaped = {name: field.reshape(design.shape[:-1] + field.shape[1:]) for name, field in fields.items()}
    result = Estimate(**shaped, maximize=True)
    if samples is None:
        warn_if_unresolved(result, stacklevel=3)
    return result


def _less_biased(sizes: Samples, model: Model) -> Samples:
    if not sizes.proposal and model.prior.continuous:
        return replace(sizes, proposal=True)
    return replace(sizes, inner=4 * sizes.inner)


def _less_noisy(sizes: Samples, model: Model) -> Samples:
    if 2 * sizes.outer <= sizes.inner:
        return replace(sizes, outer=2 * sizes.outer, replicates=2 * sizes.replicates)
    return replace(sizes, replicates=4 * sizes.replicates)


def _replicate(statistic: Statistic, model: Model, designs: Tensor, sizes: Samples) -> Bracket:
    """Return the statistic for each replicate and design, (replicates, designs, ...). Designs share their draws."""
    prior, copies, device = model.prior, sizes.replicates, designs.device
    width = model.outcomes(prior.example.expand(2, 3, -1), designs[:1, None]).event_shape.numel()
    uniform = sobol(copies, sizes.inner, prior.size + (width if width <= _MAX_SOBOL_OUTCOME else 0)).to(device)
    noise = uniform[:, : sizes.outer, prior.size :] if width <= _MAX_SOBOL_OUTCOME else None
    own = prior.draw(uniform[..., : prior.size]).to(device)
    truth, pilot = own[:, : sizes.outer], None
    if prior.finite is not None and len(prior.finite.atoms) <= sizes.inner:
        own = other = prior.finite.atoms.to(device).expand(copies, -1, -1)
        log_weights = prior.finite.weights.to(device).log()
    else:
        other = prior.draw(sobol(copies, sizes.inner, prior.size)).to(device)
        log_weights = uniform.new_full((sizes.inner,), 1 / sizes.inner).log()
        if sizes.proposal and prior.continuous:
            pilot = prior.draw(sobol(copies, sizes.inner, prior.size)).to(device)

    def run(index: Tensor) -> Bracket:
        copy, inner = index // len(designs), own[index // len(designs)]
        trials = Trials(
            design=designs[index % len(designs)],
            truth=truth[copy],
            noise=None if noise is None else noise[copy],
            own=inner,
            other=inner if other is own else other[copy],
            pilot=None if pilot is None else pilot[copy],
            log_weights=log_weights,
        )
        return statistic(model, trials)

    size = max(1, BLOCK // (sizes.inner * max(width, 16)))
    blocks = torch.arange(copies * len(designs), device=device).split(size)
    # Autograd would keep every table; past a few blocks it is better to compute each again on the way back.
    again = designs.requires_grad and len(blocks) * size * sizes.outer * sizes.inner > 32 * BLOCK
    parts = [checkpoint(run, block, use_reentrant=False) if again else run(block) for block in blocks]
    return Bracket(*(torch.cat(part).unflatten(0, (copies, -1)) for part in zip(*parts, strict=True)))
