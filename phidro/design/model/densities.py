"""Log-densities of every outcome under every parameter, by one matrix product."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution
from torch.distributions.utils import clamp_probs
from torch.nn.functional import softplus

from phidro.distributions import innermost

# The matrix product cancels terms of this size, and so keeps the log-density to 1e-6 in float64.
_LARGEST_TERM = 1e10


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

    elif type(base) is dist.Bernoulli and "logits" not in vars(base):
        probs = clamp_probs(base.probs)
        yes, no = columns(probs).log(), (1 - columns(probs)).log()
        constant = no.sum(-1, keepdim=True)
        natural = torch.cat([yes - no, constant], -1)

        def statistics(y: Tensor) -> list[Tensor]:
            return [y]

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

    elif type(base) is dist.Poisson:
        rate = columns(base.rate)
        constant = -rate.sum(-1, keepdim=True)
        natural = torch.cat([rate.log(), -torch.ones_like(constant), constant], -1)

        def statistics(y: Tensor) -> list[Tensor]:
            return [y, (y + 1).lgamma().sum(-1, keepdim=True)]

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
