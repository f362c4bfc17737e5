"""Which values a torch distribution can take."""

import math
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Binomial,
    Categorical,
    ComposeTransform,
    Distribution,
    Independent,
    Multinomial,
    TransformedDistribution,
    constraints,
)


def innermost(distribution: Distribution) -> Distribution:
    """Strip every `Independent` wrapper."""
    return innermost(distribution.base_dist) if type(distribution) is Independent else distribution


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
    if isinstance(base, TransformedDistribution) and declared_support(base.base_dist) is not constraints.real:
        # torch declares the codomain of the last transform, so a shifted exponential claims the whole line.
        below = contains(base.base_dist, ComposeTransform(base.transforms).inv(value))
        inside = inside & _all_last(below, len(base.event_shape) - len(base.base_dist.event_shape))
    # torch clamps probabilities away from 0 and 1, which would make an impossible count merely unlikely.
    elif isinstance(base, Bernoulli | Binomial) and "probs" in vars(base):
        trials = getattr(base, "total_count", 1)
        inside = inside & ((base.probs > 0) | (value == 0)) & ((base.probs < 1) | (value == trials))
    elif isinstance(base, Categorical) and "probs" in vars(base) and not base.probs.all():
        chosen = value.unsqueeze(-1) == torch.arange(base.probs.shape[-1], device=value.device)
        inside = inside & (chosen & (base.probs > 0)).any(-1)
    elif isinstance(base, Multinomial):  # torch accepts any smaller total
        inside = inside & (value.sum(-1) == base.total_count)
    return _all_last(inside, len(distribution.event_shape) - len(base.event_shape))


def finite_support(distribution: Distribution, example: Tensor, limit: int) -> Tensor | None:
    """List (n, *event_shape) every value that any member of the batch can take, or None if there are over `limit`.

    example is one draw; it gives the dtype and device.
    """
    base, support, event = innermost(distribution), declared_support(distribution), distribution.event_shape
    if isinstance(distribution, Multinomial) and (distribution.total_count + 1) ** (event.numel() - 1) <= limit:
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
