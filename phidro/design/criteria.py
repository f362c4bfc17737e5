"""How much an experiment is expected to narrow the posterior: by entropy, and by variance."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.estimate import Estimate, estimate
from phidro.design.model import Likelihood, Model
from phidro.design.nested import Trials, average_posteriors
from phidro.design.nuisance import factorize, nuisance_posteriors
from phidro.design.prior import Prior
from phidro.design.replicates import Bracket, Samples
from phidro.design.weighing import Posteriors


def expected_information_gain(
    prior: Distribution,
    likelihood: Likelihood,
    design: Tensor,
    *,
    target: Sequence[int] | None = None,
    tolerance: float = 0.004,
    samples: Samples | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate E[ln p(y | theta, d) - ln p(y | d)] in nats: prior entropy less expected posterior entropy.

    Args:
        prior: a distribution over parameter vectors (p,).
        likelihood: maps theta (..., p) and design (..., d) to a distribution with their broadcast batch shape.
        design: (..., d). The estimate has shape (...).
        target: the indices of the parameters to learn about; the rest are nuisance. The prior must then be
            independent or Gaussian.
        tolerance: the standard error to aim for, in nats.
        samples: fixed sample sizes, in place of adapting them to the tolerance.
        seed: the same seed gives the same estimate.
    """
    model = Model(Prior(prior), likelihood)
    wanted = _indices(target, model.prior.size)
    nuisance = [i for i in range(model.prior.size) if i not in wanted]
    if nuisance:
        model = factorize(model, wanted, nuisance)

    def gain(model: Model, trials: Trials) -> Bracket:
        total, gap = _information(*average_posteriors(model, trials))
        if not nuisance:
            return Bracket(total, torch.zeros_like(gap), gap)
        # The chain rule: I(target; y) = I(theta; y) - I(nuisance; y | target).
        wasted, wasted_gap = _information(*nuisance_posteriors(model, trials, wanted, nuisance))
        return Bracket(total - wasted, wasted_gap, gap)

    return estimate(gain, model, design, tolerance=tolerance, samples=samples, seed=seed)


def expected_posterior_variance(
    prior: Distribution,
    likelihood: Likelihood,
    design: Tensor,
    *,
    target: Sequence[int] | None = None,
    tolerance: float = 0.01,
    samples: Samples | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate E[Var(theta_i | y, d)] for each parameter in `target`, or for all: shape (..., parameters).

    The arguments are those of `expected_information_gain`, but the tolerance is relative and any prior takes a target.
    """
    model = Model(Prior(prior), likelihood)
    wanted = _indices(target, model.prior.size)

    def variance(model: Model, trials: Trials) -> Bracket:
        weights, own, other = average_posteriors(model, trials)
        # No guess beats the posterior mean, so the squared error of the other sample's mean is an upper bound.
        spread, excess = (weights[:, None] @ part[..., wanted] for part in (own.variance, (own.mean - other.mean) ** 2))
        return Bracket(spread[:, 0], torch.zeros_like(spread[:, 0]), excess[:, 0])

    result = estimate(variance, model, design, tolerance=tolerance, relative=True, samples=samples, seed=seed)
    return replace(result, maximize=False)


def _information(weights: Tensor, own: Posteriors, other: Posteriors) -> tuple[Tensor, Tensor]:
    """Return the contrastive bound (c,), and the nested bound's excess over it."""
    excess = (own.log_evidence - other.log_evidence).where(weights > 0, 0)
    return (weights * own.information).sum(-1), (weights * excess).sum(-1)


def _indices(target: Sequence[int] | None, size: int) -> list[int]:
    if target is None:
        return list(range(size))
    indices = torch.as_tensor(target).reshape(-1).tolist()
    valid = all(type(i) is int and -size <= i < size for i in indices)
    if not valid or not indices or len({i % size for i in indices}) < len(indices):
        raise ValueError(f"target is {target}; give distinct indices of the prior's {size} parameters.")
    return [i % size for i in indices]
