"""Independent replicates of a statistic at many designs, in blocks of bounded size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.design.estimators.nested import Trials
from phidro.design.model.likelihood import BLOCK, DesignModel
from phidro.design.model.quasi_random import shifted, sobol_net
from phidro.memory import KnownSlopes

_MAX_SOBOL_OUTCOME = 64  # Sobol points gain nothing in more dimensions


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
    probe = model.outcomes(prior.example.expand(2, 3, -1), designs[:1, None].detach())
    width, example = probe.event_shape.numel(), None if probe.has_rsample else probe.sample()
    net = sobol_net(sizes.inner, prior.size + (width if width <= _MAX_SOBOL_OUTCOME else 0))
    noise = shifted(net[: sizes.outer, prior.size :], copies).to(device) if width <= _MAX_SOBOL_OUTCOME else None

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
            example=example,
            importance=1.0 if importance is None else importance[copy],
        )
        return _with_slope(statistic, model, trials)

    size = max(1, BLOCK // (sizes.inner * max(width, 16)))
    blocks = torch.arange(copies * len(designs), device=device).split(size)
    parts = [run(block) for block in blocks]
    return Bracket(*(torch.cat(part).unflatten(0, (copies, -1)) for part in zip(*parts, strict=True)))


def _with_slope(statistic: Statistic, model: DesignModel, trials: Trials) -> Bracket:
    """Evaluate a block and take its gradient at once, so that autograd keeps a slope and not every table."""
    design = trials.design
    with torch.set_grad_enabled(design.requires_grad):
        leaf = design.detach().requires_grad_(design.requires_grad)
        value, below, above = statistic(model, trials._replace(design=leaf))
    if value.requires_grad:
        totals = value.reshape(len(design), -1).sum(0)
        slopes = [torch.autograd.grad(total, leaf, retain_graph=True, materialize_grads=True)[0] for total in totals]
        value = KnownSlopes.apply(design, value.detach(), torch.stack(slopes, 1))
    return Bracket(value, below.detach(), above.detach())
