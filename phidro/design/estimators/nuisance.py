"""Inference about the nuisance parameters when the target parameters are known."""

import copy
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

from phidro.design.estimators.importance import Posteriors
from phidro.design.estimators.nested import Trials, infer, sample_weights
from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.marginals import JointPrior
from phidro.design.model.prior import VectorPrior
from phidro.distributions import declared_support, log_density


def factorize(model: DesignModel, target: list[int], nuisance: list[int]) -> DesignModel | None:
    """Return an equivalent model with independent parameters, whose target entries determine the original ones.

    Returns None if the prior of the nuisance given the target is unknown.
    """
    if isinstance(model.prior, JointPrior):
        return model if model.prior.parts_of(nuisance) else None
    prior = model.prior.distribution
    if isinstance(prior, dist.Independent):
        return model
    if isinstance(prior, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        order = torch.tensor(target + nuisance)
        back = order.argsort()
        root = torch.linalg.cholesky(prior.covariance_matrix[order][:, order])[back][:, back]
        white = dist.Normal(torch.zeros_like(prior.mean), 1.0)
        return DesignModel(white, lambda z, design: model.likelihood(prior.mean + z @ root.mT.to(z), design))
    if isinstance(prior, dist.TransformedDistribution):
        transform = dist.ComposeTransform(prior.transforms)
        if transform.bijective and transform.domain.event_dim == 0:
            base = DesignModel(prior.base_dist, lambda z, design: model.likelihood(transform(z), design))
            return factorize(base, target, nuisance)
    return None


def nuisance_posteriors(
    model: DesignModel, trials: Trials, target: list[int], nuisance: list[int]
) -> tuple[Tensor, Posteriors, Posteriors]:
    """As `average_posteriors`, for an analyst who is told the target: it becomes part of each outcome's design."""
    y, _ = model.simulate(trials.truth, trials.design[:, None], trials.noise)
    (c, n, _), d = trials.truth.shape, trials.design.shape[-1]
    back = torch.tensor(target + nuisance).argsort()

    def likelihood(unknown: Tensor, given: Tensor) -> Distribution:
        known = given[..., d:].to(unknown).expand(*unknown.shape[:-1], -1)
        return model.outcomes(torch.cat([known, unknown], -1)[..., back], given[..., :d].to(trials.design))

    def rest(theta: Tensor, rows: Tensor) -> Tensor:
        return theta[..., nuisance][rows // n]

    def join(blocks: Sequence[Posteriors]) -> Posteriors:
        return Posteriors(*(torch.cat(field)[:, 0].unflatten(0, (c, n)) for field in zip(*blocks, strict=True)))

    prior = model.prior
    told = DesignModel(
        prior.parts_of(nuisance) if isinstance(prior, JointPrior) else _Marginal(prior, nuisance), likelihood
    )
    given = torch.cat([trials.design[:, None].expand(c, n, d), trials.truth[..., target]], -1).flatten(0, 1)
    truth, outcomes = trials.truth[..., nuisance].flatten(0, 1)[:, None], y.flatten(0, 1)[:, None]
    parts = []
    for rows in torch.arange(c * n, device=y.device).split(fitting(trials.own.shape[1], y)):
        pilot = None if trials.pilot is None else rest(trials.pilot, rows)
        samples = rest(trials.own, rows), rest(trials.other, rows), pilot
        parts.append(infer(told, Trials(given[rows], truth[rows], None, *samples, trials.log_weights), outcomes[rows]))
    model.work += told.work
    own, other = (join(side) for side in zip(*parts, strict=True))
    return trials.importance * sample_weights(y, own.log_evidence), own, other


class _Marginal(Distribution):
    """Some entries of an independent prior."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, prior: VectorPrior, entries: list[int]) -> None:
        self.prior, self.entries = prior, entries
        super().__init__(event_shape=torch.Size([len(entries)]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        support = copy.copy(declared_support(self.prior.distribution))
        for name, bound in vars(support).items():
            if isinstance(bound, Tensor):
                setattr(support, name, bound.expand(self.prior.size)[self.entries])
        return constraints.independent(support, 1)

    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        return self.prior.sample(*sample_shape)[..., self.entries]

    def log_prob(self, value: Tensor) -> Tensor:
        theta = self.prior.example.repeat(*value.shape[:-1], 1)
        theta[..., self.entries] = value
        return log_density(self.prior.distribution.base_dist, theta)[..., self.entries].sum(-1)  # type: ignore[attr-defined]
