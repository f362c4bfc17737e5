"""Trials of a likelihood for two faults that would give a wrong gain with no error."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.simulator import Simulator
from phidro.distributions import log_density
from phidro.seeding import seeded

_PROBES, _DRAWS = 128, 512
_MOST_EXCESS = 80  # an honest density gives under 33 ± 10
_SEARCHING = ContextVar("searching", default=False)


@contextmanager
def already_probed() -> Iterator[None]:
    """Skip `probe` in the many small estimates of a search, whose whole space has been probed."""
    token = _SEARCHING.set(True)
    try:
        yield
    finally:
        _SEARCHING.reset(token)


@torch.no_grad()
def probe(model: DesignModel, designs: Tensor) -> None:
    """Raise an error if the likelihood draws random numbers, or if its density is not that of its outcomes.

    designs: (n, d), of which some are tried. Torch's random state is left as it was.
    """
    if _SEARCHING.get() or isinstance(model.likelihood, Simulator):
        return
    designs = designs[torch.linspace(0, len(designs) - 1, _PROBES).round().long()].repeat(2, 1, 1)
    with seeded(0):
        theta = model.prior.sample(_PROBES)
        first, second = model.outcomes(theta, designs), model.outcomes(theta, designs)
        try:
            y = first.sample()[0]
        except RuntimeError:  # its parameters are invalid, which the estimators explain
            return
        _refuse_randomness(first, second, y)
        if _has_own_density(first):
            _refuse_miscalibration(model.outcomes(torch.stack([theta, _neighbours(model, theta)]), designs))


def _refuse_randomness(first: Distribution, second: Distribution, y: Tensor) -> None:
    """Equal arguments must give equal densities, in the two rows of one call and from one call to the next.

    Every estimator takes the likelihood for a function, and would count its hidden draws as something learnt.
    """
    eps = torch.finfo(torch.result_type(y, 1.0)).eps
    nudged = y.where(y == y.round(), y * (1 + 32 * eps)) if y.is_floating_point() else y
    one, other = log_density(first, y), log_density(second, y)
    # Sums may round differently each time, which a sharp density magnifies as it does the nudge.
    rounding = (log_density(first, nudged) - one).abs().nan_to_num(0.0, 0.0) + max(1e-3, eps**0.25)
    if ((one - other).abs() > rounding).any() or ((one - one.flip(0)).abs() > rounding).any():
        raise ValueError(
            "The likelihood draws random numbers: the same theta and design gave different densities. Put the "
            "random effect among the parameters theta and name the others with target=, or return the marginal "
            "distribution of the outcome, such as a MixtureSameFamily or a Normal with the variances added."
        )


def _has_own_density(part: object) -> bool:
    """Whether a distribution, or anything that it is built from, comes from neither torch nor phidro."""
    if isinstance(part, list | tuple):
        return any(map(_has_own_density, part))
    if not isinstance(part, Distribution | Transform):
        return False
    if "log_prob" in vars(part) or not type(part).__module__.startswith(("torch.", "phidro.")):
        return True
    return _has_own_density(list(vars(part).values()))


def _neighbours(model: DesignModel, theta: Tensor) -> Tensor:
    """Return other parameters (n, p), near and far, so that some give similar outcomes however sharp the density."""
    prior, others = model.prior, model.prior.sample(len(theta))
    if not prior.continuous:
        return others
    z = prior.unconstrain(theta)
    n, q = z.shape
    moved = (torch.arange(n)[:, None] % 2 == 0) | (torch.randint(q, (n, 1)) == torch.arange(q))  # all entries, or one
    shares = moved * 0.01 ** torch.rand(n, 1).square()
    return prior.place(z.lerp(prior.unconstrain(others), shares.to(z)))[0]


def _refuse_miscalibration(pairs: Distribution) -> None:
    """Draw from both of each pair (2, n), and let the densities say which one made each outcome.

    If they are right, so are those chances: neither is named too often, and they are neither too sure nor too unsure.
    A factor that is the same for all parameters cancels here, as it does in every criterion.
    """
    errors, variances = torch.zeros(()), torch.ones(())  # the 1 keeps a single surprise from counting for much
    block = fitting(2 * pairs.batch_shape.numel() * pairs.event_shape.numel(), pairs.sample())
    for draws in torch.arange(_DRAWS).split(block):
        fits = log_density(pairs, pairs.sample(draws.shape).unsqueeze(2)).double()  # (draws, source, judge, n)
        possible = fits.diagonal(0, 1, 2).mT.isfinite()  # the estimators explain a draw that is not
        first = (fits[:, :, 0] - fits[:, :, 1]).sigmoid().where(possible.all(1, keepdim=True), torch.nan)
        residuals = torch.stack([1 - first[:, 0], -first[:, 1]], 1)
        features = torch.stack([torch.ones_like(first), 2 * first - 1])
        errors = errors + (features * residuals).nansum((1, 2))
        variances = variances + (features.square() * first * (1 - first)).nansum((1, 2))
    if ((errors.square() / variances - 2).clamp(min=0).sum(-1) > _MOST_EXCESS).any():
        raise ValueError(
            "The likelihood's log_prob is not normalised, or does not match its draws. Keep every term that depends "
            "on theta, such as -ln(scale), the mass within a truncation or the Jacobian of a transform."
        )
