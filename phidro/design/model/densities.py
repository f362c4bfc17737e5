"""Which values a torch distribution can take, and their log-densities, singly or as a table for all pairs."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints
from torch.nn.functional import softplus

# The matrix product cancels terms of this size, and so keeps the log-density to 1e-6 in float64.
_LARGEST_TERM = 1e10


def innermost(distribution: Distribution) -> Distribution:
    """Strip every `Independent` wrapper."""
    return innermost(distribution.base_dist) if type(distribution) is dist.Independent else distribution


def declared_support(distribution: Distribution) -> constraints.Constraint:
    """Return the support without `Independent` wrappers; the real line if the distribution declares none."""
    support = None
    with suppress(NotImplementedError):
        support = innermost(distribution).support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return constraints.real if support is None or constraints.is_dependent(support) else support


def contains(distribution: Distribution, value: Tensor) -> Tensor:
    """Return whether each value (..., *event_shape) is possible; broadcasts against the batch shape."""
    base, support = innermost(distribution), declared_support(distribution)
    inside = _all_last(support.check(value), len(base.event_shape) - support.event_dim)
    if isinstance(base, dist.TransformedDistribution) and declared_support(base.base_dist) is not constraints.real:
        # torch declares the codomain of the last transform, so a shifted exponential claims the whole line.
        below = contains(base.base_dist, dist.ComposeTransform(base.transforms).inv(value))
        inside = inside & _all_last(below, len(base.event_shape) - len(base.base_dist.event_shape))
    # torch clamps probabilities away from 0 and 1, which would make an impossible count merely unlikely.
    elif isinstance(base, dist.Bernoulli | dist.Binomial) and "probs" in vars(base):
        trials = getattr(base, "total_count", 1)
        inside = inside & ((base.probs > 0) | (value == 0)) & ((base.probs < 1) | (value == trials))
    elif isinstance(base, dist.Categorical) and "probs" in vars(base) and not base.probs.all():
        chosen = value.unsqueeze(-1) == torch.arange(base.probs.shape[-1], device=value.device)
        inside = inside & (chosen & (base.probs > 0)).any(-1)
    elif isinstance(base, dist.Multinomial):  # torch accepts any smaller total
        inside = inside & (value.sum(-1) == base.total_count)
    return _all_last(inside, len(distribution.event_shape) - len(base.event_shape))


def finite_support(distribution: Distribution, example: Tensor, limit: int) -> Tensor | None:
    """List (n, *event_shape) every value that any member of the batch can take, or None if there are over `limit`.

    example is one draw; it gives the dtype and device.
    """
    base, support, event = innermost(distribution), declared_support(distribution), distribution.event_shape
    if isinstance(distribution, dist.Multinomial) and (distribution.total_count + 1) ** (event.numel() - 1) <= limit:
        total = distribution.total_count
        counts = [(*some, total - sum(some)) for some in product(range(total + 1), repeat=event.numel() - 1)]
        return example.new_tensor([row for row in counts if row[-1] >= 0])
    if support is constraints.boolean:
        support = constraints.integer_interval(0, 1)
    if isinstance(support, constraints.integer_interval):
        shape, size = distribution.batch_shape + event, event.numel()
        lows = torch.as_tensor(support.lower_bound).expand(shape).reshape(-1, size).amin(0).tolist()
        highs = torch.as_tensor(support.upper_bound).expand(shape).reshape(-1, size).amax(0).tolist()
        if math.prod(high - low + 1 for low, high in zip(lows, highs, strict=True)) > limit:
            return None
        axes = [torch.arange(int(low), int(high) + 1) for low, high in zip(lows, highs, strict=True)]
        return torch.cartesian_prod(*axes).reshape(-1, *event).to(example)
    if base.has_enumerate_support and base.event_shape == event:
        values = base.enumerate_support(expand=False)
        if len(values) <= limit and values[0].numel() == event.numel():
            return values.reshape(-1, *event)
    return None


def _all_last(mask: Tensor, dims: int) -> Tensor:
    return mask.flatten(-dims).all(-1) if dims > 0 else mask


def log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """Return `log_prob`, but -inf outside the support, where torch raises an error or returns nonsense."""
    inside, base = contains(distribution, value), innermost(distribution)
    if isinstance(base, dist.Categorical):  # its values are used as indices
        value = value.clamp(0, base.param_shape[-1] - 1)
    log_prob = _unvalidated(distribution).log_prob(value)
    return log_prob if inside.all() else log_prob.where(inside, -torch.inf)


def log_density_table(distribution: Distribution) -> Callable[[Tensor], Tensor] | None:
    """Return a map from outcomes (c, n, *event) to log-densities (c, n, m), for a batch (c, 1, m) of distributions.

    An exponential family has ln p(y | theta) = statistics(y) . natural(theta), so one matrix product gives the whole
    table whatever the size of an outcome. Returns None for the families, and the parameters, where this is not safe.
    """
    base, (c, _, m) = innermost(distribution), distribution.batch_shape

    def columns(parameter: Tensor) -> Tensor:
        return parameter.reshape(c, m, -1).double()

    if type(base) is dist.Normal:
        loc, scale = columns(base.loc), columns(base.scale)
        centre = loc[:, :1].detach()
        standard = (loc - centre) / scale
        constant = -(standard.square() / 2 + (scale * (2 * torch.pi) ** 0.5).log()).sum(-1, keepdim=True)
        natural = torch.cat([standard / scale, -0.5 / scale.square(), constant], -1)

        def statistics(y: Tensor) -> list[Tensor]:
            return [y - centre, (y - centre).square()]

    elif type(base) is dist.Binomial or type(base) is dist.Bernoulli:
        logits = columns(base.logits)
        trials = columns(base.total_count) if isinstance(base, dist.Binomial) else torch.ones_like(logits)
        if (trials != trials[:, :1]).any():
            return None
        constant = ((trials[:, :1] + 1).lgamma() - trials * softplus(logits, threshold=40)).sum(-1, keepdim=True)
        natural = torch.cat([logits, -torch.ones_like(constant), constant], -1)

        def statistics(y: Tensor) -> list[Tensor]:
            failures = trials[:, :1] - y
            factorials = (y + 1).lgamma() + (failures.clamp(min=0) + 1).lgamma()
            return [y, factorials.where(failures >= 0, _LARGEST_TERM).sum(-1, keepdim=True)]

    elif type(base) is dist.Multinomial and base is distribution:
        constant = base.logits.new_zeros(c, m, 1, dtype=torch.float64)
        natural = torch.cat([columns(base.logits).clamp(min=-_LARGEST_TERM), constant + 1, constant], -1)

        def statistics(y: Tensor) -> list[Tensor]:
            return [y, (y.sum(-1, keepdim=True) + 1).lgamma() - (y + 1).lgamma().sum(-1, keepdim=True)]

    else:
        return None

    def table(outcomes: Tensor) -> Tensor:
        y = outcomes.reshape(*outcomes.shape[:2], -1).double()
        return torch.cat([*statistics(y), torch.ones_like(y[..., :1])], -1) @ natural.mT

    return table if constant.abs().max() < _LARGEST_TERM and natural.isfinite().all() else None


def _unvalidated(distribution: Distribution) -> Distribution:
    clone = copy.copy(distribution)
    parts = {name: _unvalidated(part) for name, part in vars(clone).items() if isinstance(part, Distribution)}
    vars(clone).update(parts, _validate_args=False)
    return clone
