"""The nested Monte Carlo step: simulate outcomes, and weigh two inner samples of parameters against each.

The *own* sample holds the parameter that produced the outcome, and the *other* sample is independent of it. The first
knows too much about the outcome and the second too little, so they err in opposite directions and bracket the truth.

Axes: c trials (one per design and replicate), n outcomes, m inner parameters, p entries of theta.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from phidro.design.estimators.importance import Posteriors, narrow_posteriors, weigh
from phidro.design.model.likelihood import DesignModel
from phidro.distributions import declared_support, finite_support, likely_counts

_MAX_SOBOL_OUTCOME = 64  # Sobol points gain nothing in more dimensions


class Trials(NamedTuple):
    """Designs, each with one replicate's random numbers."""

    design: Tensor  # (c, d)
    truth: Tensor  # (c, n, p), the parameters that produce outcomes; all of them are in `own`
    noise: Tensor | None  # (c, n, outcome size), uniform
    own: Tensor  # (c, m, p)
    other: Tensor  # (c, m, p)
    pilot: Tensor | None  # (c, m, p), a third sample that guides proposals; None turns them off
    log_weights: Tensor  # (m,) or (c, m)
    example: Tensor | None = None  # some outcomes, unless they are known to be continuous
    importance: Tensor | float = 1.0  # (c, n) or (c, k), if the outcomes that are weighed are not equally likely
    ranks: Tensor | None = None  # (c, k), if outcomes are numbers and only these, by size, are to be weighed


def outcome_form(model: DesignModel, designs: Tensor) -> tuple[int, Tensor | None]:
    """Return how many Sobol coordinates an outcome takes, or 0 for none, and the `example` of `Trials`."""
    probe = model.outcomes(model.prior.example.expand(2, 3, -1), designs[:1, None].detach())
    width = probe.event_shape.numel()
    return width if width <= _MAX_SOBOL_OUTCOME else 0, None if probe.has_rsample else probe.sample()


def listed_outcomes(model: DesignModel, trials: Trials) -> Tensor | None:
    """Return every possible outcome (c, n, ...), unless summing over them would cost far more than sampling."""
    if trials.example is None:
        return None
    with torch.no_grad():
        distribution = model.outcomes(trials.own[:, :1], trials.design[:, None])
        if declared_support(distribution) is not constraints.boolean:  # it may differ between parameters
            distribution = model.outcomes(trials.own, trials.design[:, None])
        y = finite_support(distribution, trials.example, limit=min(16 * trials.truth.shape[1], 4096))
        if y is None:  # a sample would miss the rare counts, which may carry all of the information
            y = likely_counts(distribution, trials.example, limit=min(trials.truth.shape[1] // 4, 256))
    return None if y is None else y.expand(len(trials.design), *y.shape)


def average_posteriors(model: DesignModel, trials: Trials) -> tuple[Tensor, Posteriors, Posteriors]:
    """Return weights (c, n) that average over outcomes, and the own and other samples' posteriors after each."""
    if (y := listed_outcomes(model, trials)) is None:
        y, _ = model.simulate(trials.truth, trials.design[:, None], trials.noise)
        if trials.ranks is not None:
            y = y.sort(1).values.take_along_dim(trials.ranks.view(len(y), -1, *y.shape[2:]), 1)
        own, other = infer(model, trials, y)
        return trials.importance * sample_weights(y, own.log_evidence), own, other
    own, other = infer_listed(model, trials, y)
    return own.log_evidence.softmax(-1), own, other


def infer_listed(model: DesignModel, trials: Trials, y: Tensor) -> tuple[Posteriors, Posteriors]:
    """As `infer`, for a complete list of outcomes."""
    own, other = infer(model, trials._replace(pilot=None), y)
    error = own.log_evidence.logsumexp(-1).abs().max()
    if not error < 0.02:  # float32 factorials of large counts are this rough
        raise ValueError(f"The likelihood's probabilities do not sum to 1: the log of their sum is {error:.3g} off.")
    # An outcome that the other sample cannot explain would make the nested bound infinite. A floor prevents that, and
    # costs the bound no more than the probability that it adds.
    floor = own.log_evidence.detach().clamp(max=math.log(1e-6 / y.shape[1]))
    return own, other._replace(log_evidence=other.log_evidence.clamp(min=floor))


def sample_weights(y: Tensor, log_density: Tensor) -> Tensor:
    """Return equal weights (..., n) for sampled outcomes; they carry the gradient if the outcomes cannot.

    This is the score-function estimator, with the other outcomes as its baseline.
    """
    n = log_density.shape[-1]
    score = torch.zeros_like(log_density) if y.requires_grad else log_density - log_density.detach()
    return 1 / n + (score - score.mean(-1, keepdim=True)) / (n - 1)


def infer(model: DesignModel, trials: Trials, y: Tensor) -> tuple[Posteriors, Posteriors]:
    """Return the own and other samples' posteriors after outcomes y (c, n, ...)."""
    own = other = weigh(model, y, trials.design, trials.own, trials.log_weights)
    if trials.other is not trials.own:
        with torch.no_grad():
            other = weigh(model, y, trials.design, trials.other, trials.log_weights)
    if trials.pilot is not None:
        for where, own_rows, other_rows in narrow_posteriors(model, y, trials.design, trials.truth, trials.pilot):
            own, other = own.replaced(where, own_rows), other.replaced(where, other_rows)
    return own, other
