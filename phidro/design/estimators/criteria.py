"""What an experiment is expected to teach: by entropy, by variance, and under the worst prior near the nominal."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from phidro.design.estimators import nested
from phidro.design.estimators.estimate import Bracket, Estimate, Samples, estimate
from phidro.design.estimators.importance import Posteriors
from phidro.design.estimators.nested import Trials
from phidro.design.estimators.nuisance import factorize, nuisance_posteriors
from phidro.design.estimators.targets import Target, as_function, gain_about, indices
from phidro.design.estimators.variational import variational_gain
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.model.quasi_random import sobol
from phidro.design.model.simulator import Simulator
from phidro.divergences import Divergence, WorstCase, worst_case

_LOG_TINY = -700.0  # stands in for ln 0 where it is multiplied by 0


def expected_information_gain(
    prior: Prior,
    likelihood: Likelihood,
    design: Tensor,
    *,
    target: Target = None,
    tolerance: float = 0.004,
    samples: Samples | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate E[ln p(y | theta, d) - ln p(y | d)] in nats: prior entropy less expected posterior entropy.

    Args:
        prior: a distribution over parameter vectors (p,), or a list of independent ones.
        likelihood: maps theta (..., p) and design (..., d) to a distribution with their broadcast batch shape. A
            `Simulator` gives a lower bound, whatever the tolerance.
        design: (..., d). The estimate has shape (...).
        target: the indices of the parameters to learn about, or a function of theta; the rest is nuisance.
        tolerance: the standard error to aim for, in nats.
        samples: fixed sample sizes, in place of adapting them to the tolerance.
        seed: the same seed gives the same estimate.
    """
    model = DesignModel(prior, likelihood)
    function = as_function(target, model.prior.size)
    if isinstance(likelihood, Simulator):
        return variational_gain(model, likelihood, function, design, samples, seed)
    factored = None
    if not callable(target):
        wanted = indices(target, model.prior.size)
        nuisance = [i for i in range(model.prior.size) if i not in wanted]
        factored = factorize(model, wanted, nuisance) if nuisance else model
    if factored is None:
        return estimate(gain_about(function), model, design, tolerance=tolerance, samples=samples, seed=seed)

    def gain(model: DesignModel, trials: Trials) -> Bracket:
        total, _, gap = whole = information_bound(model, trials)
        if not nuisance:
            return whole
        # The chain rule: I(target; y) = I(theta; y) - I(nuisance; y | target).
        wasted, wasted_gap = _information(*nuisance_posteriors(model, trials, wanted, nuisance))
        return Bracket(total - wasted, wasted_gap, gap)

    return estimate(gain, factored, design, tolerance=tolerance, samples=samples, seed=seed)


def expected_posterior_variance(
    prior: Prior,
    likelihood: Likelihood,
    design: Tensor,
    *,
    target: Target = None,
    tolerance: float = 0.01,
    samples: Samples | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate E[Var(theta_i | y, d)] for each entry of the `target`, or for all of theta: shape (..., entries).

    The arguments are those of `expected_information_gain`, but the tolerance is relative.
    """
    model = DesignModel(prior, likelihood)
    model.quantities = as_function(target, model.prior.size)

    def variance(model: DesignModel, trials: Trials) -> Bracket:
        weights, own, other = nested.average_posteriors(model, trials)
        # No guess beats the posterior mean, so the squared error of the other sample's mean is an upper bound.
        spread, excess = (weights[:, None] @ part for part in (own.variance, (own.mean - other.mean) ** 2))
        return Bracket(spread[:, 0], torch.zeros_like(spread[:, 0]), excess[:, 0])

    result = estimate(variance, model, design, tolerance=tolerance, relative=True, samples=samples, seed=seed)
    return replace(result, maximize=False)


def worst_case_expected_gain(
    prior: Prior,
    likelihood: Likelihood,
    design: Tensor,
    divergence: str | Divergence,
    radius: float,
    *,
    tolerance: float = 0.004,
    samples: Samples | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate min E_q[D(theta)] over priors q in a ball around the nominal p, with D = KL(p(y | theta) || p(y)).

    This is the worst-case expected gain of an analyst who keeps the nominal prior (Go and Isaac, 2022). It is an upper
    bound on the worst-case information gain, min I_q(theta; y), and for a KL ball exceeds it by at most the radius.

    `divergence` and `radius` are those of `phidro.worst_case`; the other arguments are those of
    `expected_information_gain`, which is the case of radius 0.
    """

    def gain(model: DesignModel, trials: Trials) -> Bracket:
        listed_prior = trials.other is trials.own
        adversary = partial(worst_case, divergence=divergence, radius=radius)
        solve = partial(adversary, weights=trials.log_weights.exp()) if listed_prior else adversary
        if (y := nested.listed_outcomes(model, trials)) is not None:
            gains, excess = _summed_gains(model, trials, y)
            result, optimism = solve(gains), gains.new_zeros(())
        else:
            halves, excess = _sampled_gains(model, trials, trials.own if listed_prior else _few(trials.own))
            gains = halves.mean(0)
            result = solve(gains)
            # The adversary exploits noise in the gains. Scored on outcomes that it has not seen, it cannot.
            optimism = (solve(halves.detach()).weights * halves.flip(0)).sum(-1).mean(0) - result.value
        above = optimism + (result.weights * excess).where(result.weights > 0, 0).sum(-1)
        below = torch.zeros_like(above) if listed_prior else _finite_sample_bias(adversary, gains, result)
        return Bracket(result.value, below, above)

    return estimate(gain, DesignModel(prior, likelihood), design, tolerance=tolerance, samples=samples, seed=seed)


def information_bound(model: DesignModel, trials: Trials) -> Bracket:
    """Return the gain about all the parameters."""
    total, gap = _information(*nested.average_posteriors(model, trials))
    return Bracket(total, torch.zeros_like(gap), gap)


def _information(weights: Tensor, own: Posteriors, other: Posteriors) -> tuple[Tensor, Tensor]:
    """Return the contrastive bound (c,), and the nested bound's excess over it."""
    excess = (own.log_evidence - other.log_evidence).where(weights > 0, 0)
    return (weights * own.information).sum(-1), (weights * excess).sum(-1)


def _summed_gains(model: DesignModel, trials: Trials, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return D (c, m) at the own sample, summed over every outcome, and how much the other sample would add to it."""
    own, other = nested.infer_listed(model, trials, y)
    evidence = torch.stack([own.log_evidence, other.log_evidence.detach()], 1).clamp(min=_LOG_TINY)
    gains = evidence.new_zeros(())
    for table in model.log_likelihood_table(y, trials.own, trials.design):
        block, evidence = evidence.tensor_split([table.shape[1]], dim=-1)
        mass = table.exp()
        gains = gains + (mass * table.clamp(min=_LOG_TINY)).sum(1, keepdim=True) - block @ mass
    return gains[:, 0], gains[:, 1] - gains[:, 0]


def _sampled_gains(model: DesignModel, trials: Trials, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Return two independent estimates (2, c, n) of D at theta (c, n, p), and how much the other sample would add.

    Only errors that differ between thetas mislead the adversary, so each estimate gives all thetas the same noise, in
    mirrored pairs. That shifts them all by one error. The mean of D is the information gain, so a third set of
    outcomes, with unshared noise, can take that error out.
    """
    c, n, _ = theta.shape
    pairs = max(1, min(n // 8, 16), trials.truth.shape[1] // n)
    shape = c, 3, n, 2 * pairs
    truth, noise = theta.repeat(1, 3, 1).repeat_interleave(2 * pairs, 1), None
    if trials.noise is not None:
        size = trials.noise.shape[-1]
        shared = sobol(c * 2, pairs, size).view(c, 2, 1, pairs, size).expand(-1, -1, n, -1, -1)
        unshared = sobol(c * n, 2 * pairs, size).view(c, 1, n, 2 * pairs, size)
        noise = torch.cat([torch.cat([shared, 1 - shared], 3), unshared], 1)
    y, log_likelihood = model.simulate(truth, trials.design[:, None], noise)
    own, other = nested.infer(model, trials._replace(truth=truth), y)
    evidence = own.log_evidence.clamp(min=log_likelihood.detach() + _LOG_TINY)  # a listed theta may have weight 0
    weights = nested.sample_weights(y, log_likelihood.view(shape))
    gains = (weights * (log_likelihood - evidence).view(shape)).sum(-1)[:, :2]
    information = (weights * own.information.view(shape)).sum(-1)[:, 2:]
    halves = gains + (information - gains) @ trials.log_weights[:n].softmax(0).unsqueeze(-1)
    excess = (own.log_evidence - other.log_evidence).nan_to_num(0.0, torch.inf).view(shape)
    return halves.transpose(0, 1), excess.mean((1, 3))


def _few(theta: Tensor) -> Tensor:
    """Keep about sqrt(2 m) of the draws (c, m, p), since each needs outcomes of its own."""
    return theta[:, : 2 ** (theta.shape[1].bit_length() // 2)]


def _finite_sample_bias(adversary: Callable[[Tensor], WorstCase], gains: Tensor, result: WorstCase) -> Tensor:
    """A sample offers the adversary less than the prior does; half of it offers less again, by about as much."""
    halves = gains.detach().tensor_split(2, dim=-1)
    return 2 * (sum(adversary(half).value for half in halves) / 2 - result.value)
