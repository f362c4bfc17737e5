"""What any torch distribution can tell: its possible values, their log-densities, and draws from uniform numbers."""

import math
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

_NEGLIGIBLE = -12  # the log-probability of a count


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


def likely_counts(distribution: Distribution, example: Tensor, limit: int) -> Tensor | None:
    """As `finite_support`, for counts with no upper bound: stop where every member of the batch finds them too rare."""
    base, event = innermost(distribution), distribution.event_shape
    unbounded = declared_support(distribution) is constraints.nonnegative_integer
    if not unbounded or base.event_shape or defined_by(base, "mean") is Distribution:
        return None
    top = 3 + 3 * base.mean.max().item()
    while top + 1 <= limit ** (1 / event.numel()):
        if log_density(base, example.new_tensor(int(top))).max() < _NEGLIGIBLE:
            return torch.cartesian_prod(*[torch.arange(int(top))] * event.numel()).reshape(-1, *event).to(example)
        top *= 1.5
    return None


def _all_last(mask: Tensor, dims: int) -> Tensor:
    return mask.flatten(-dims).all(-1) if dims > 0 else mask


def log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """Return `log_prob`, but -inf outside the support, where torch raises an error or returns nonsense."""
    base = innermost(distribution)
    if declared_support(base) is constraints.real and not isinstance(base, dist.TransformedDistribution):
        return _unvalidated(distribution).log_prob(value)
    inside = contains(distribution, value)
    if isinstance(base, dist.Categorical):  # its values are used as indices
        value = value.clamp(0, base.param_shape[-1] - 1)
    log_prob = _unvalidated(distribution).log_prob(value)
    return log_prob if inside.all() else log_prob.where(inside, -torch.inf)


def _unvalidated(distribution: Distribution) -> Distribution:
    clone, state = object.__new__(type(distribution)), vars(distribution)  # several times faster than copy.copy
    parts = {name: _unvalidated(part) for name, part in state.items() if isinstance(part, Distribution)}
    vars(clone).update(state | parts, _validate_args=False)
    return clone


def defined_by(instance: object, method: str) -> type:
    """Return the class that supplies a method; a subclass with its own density must not be taken for its parent."""
    return next(cls for cls in type(instance).__mro__ if method in vars(cls))


def from_uniform(distribution: Distribution, uniform: Tensor) -> Tensor | None:
    """Map uniform numbers (..., *event_shape) to draws, or return None if the distribution has no such map."""
    family = defined_by(distribution, "log_prob")
    if isinstance(distribution, dist.Independent) and family is dist.Independent:
        return from_uniform(distribution.base_dist, uniform)
    if isinstance(distribution, dist.TransformedDistribution) and family is dist.TransformedDistribution:
        base = distribution.base_dist
        same_shape = base.batch_shape + base.event_shape == distribution.batch_shape + distribution.event_shape
        draws = from_uniform(base, uniform) if same_shape else None
        return None if draws is None else dist.ComposeTransform(distribution.transforms)(draws)
    eps = torch.finfo(uniform.dtype).eps
    uniform = uniform.clamp(eps, 1 - eps)  # float32 rounds the outermost points to 0 and 1
    if isinstance(distribution, dist.MultivariateNormal) and family is dist.MultivariateNormal:
        normal = torch.special.ndtri(uniform).to(distribution.loc)
        return distribution.loc + torch.einsum("...ij,...j->...i", distribution.scale_tril, normal)
    if issubclass(defined_by(distribution, "icdf"), family):
        with suppress(NotImplementedError):
            return distribution.icdf(uniform)
    return None


def onto_support(distribution: Distribution) -> dist.Transform:
    """Return a map from free coordinates onto the support, in which a density has no poles."""
    try:
        return dist.biject_to(declared_support(distribution))
    except NotImplementedError:
        return dist.identity_transform
