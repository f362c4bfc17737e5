"""Censored outcomes, lists of priors, and likelihoods that overflow or use NumPy."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.distributions import (
    Bernoulli,
    Categorical,
    Exponential,
    Gamma,
    Independent,
    Laplace,
    Normal,
    StudentT,
    Uniform,
)

from phidro.design import (
    AdaptiveDesign,
    Censored,
    GreedyPolicy,
    LookaheadPolicy,
    Samples,
    Search,
    evaluate_policy,
    expected_information_gain,
    fixed_policy,
    optimize_design,
)
from tests.design.problems import linear, standard_normal, tensor

SHORT = Search(raw_samples=8, restarts=2, steps=25, samples=Samples(32, 128, 2), final_replicates=4)


@pytest.mark.parametrize(("family", "truth"), [(Normal, stats.norm), (Laplace, stats.laplace)])
def test_a_limit_has_the_probability_beyond_it(family, truth):
    expected = [-math.inf, truth.logcdf(-1), truth.logpdf(0.5), truth.logsf(9)]
    assert Censored(family(tensor(0), 1), -1, 9).log_prob(tensor([-2, -1, 0.5, 9])).tolist() == pytest.approx(expected)


def test_the_gain_of_a_censored_outcome_and_its_slope_match_quadrature():
    def entropy(mean, deviation):
        inside = integrate.quad(lambda z: -stats.norm.pdf(z) * stats.norm.logpdf(z, 0, 1), -mean / deviation, 40)[0]
        below = stats.norm.cdf(-mean / deviation)
        return inside + (1 - below) * math.log(deviation) - below * math.log(below)

    def exact(slope):
        nodes, weights = np.polynomial.hermite_e.hermegauss(24)
        return entropy(0, math.hypot(slope, 1)) - weights @ [entropy(slope * t, 1) for t in nodes] / weights.sum()

    design = tensor([2.0]).requires_grad_()
    gain = expected_information_gain(standard_normal(1), lambda t, d: Censored(Normal((t * d)[..., 0], 1), 0), design)
    assert gain.value.item() == pytest.approx(exact(2), abs=0.01)
    assert torch.autograd.grad(gain.value, design)[0].item() == pytest.approx((exact(2.1) - exact(1.9)) / 0.2, rel=0.1)


RIVALS = [Categorical(tensor([0.25, 0.75])), Normal(tensor(0), 1)]


def rival_models(theta, design):
    """The first model has no effect, and the second has one of unknown size."""
    return Normal(theta[..., 0] * theta[..., 1] * design[..., 0], 1.0)


def test_models_are_compared_under_a_list_of_priors():
    parts = [(0.25, stats.norm(0, 1)), (0.75, stats.norm(0, 26**0.5))]
    y = np.linspace(-40, 40, 8001)
    mixed = sum(share * part.pdf(y) for share, part in parts)
    exact = -np.trapezoid(mixed * np.log(mixed), y) - sum(share * part.entropy() for share, part in parts)
    assert expected_information_gain(RIVALS, rival_models, [5.0], target=[0]).value == pytest.approx(exact, abs=0.012)

    experiment = AdaptiveDesign(RIVALS, rival_models, [[0], [50]])
    for _ in range(4):
        experiment.tell([50], 0.0)
    effect = 0.75 / math.sqrt(1 + 4 * 50**2)
    assert experiment.posterior.mean[0].item() == pytest.approx(effect / (effect + 0.25), rel=0.35)
    assert experiment.ask().item() == 50


def test_a_sharp_experiment_on_a_list_of_priors_is_resolved():
    total = evaluate_policy(RIVALS, rival_models, fixed_policy(tensor([[1e6]])), 1, rollouts=64)
    assert total.converged
    assert total.value == pytest.approx(0.75 * math.log(1e6) + stats.entropy([1, 3]), abs=0.15)


def test_a_list_of_finite_priors_is_exact():
    coins = [Bernoulli(tensor(0.5)), Categorical(tensor([1, 1, 1]))]
    assert expected_information_gain(coins, linear, [99.0]).value == pytest.approx(math.log(6), abs=0.004)


def test_the_search_goes_on_while_it_gains():
    def logistic(theta, design):
        runs = design.unflatten(-1, (16, 4))
        return Independent(Bernoulli(logits=theta[..., :1] + (theta[..., None, 1:] * runs).sum(-1)), 1)

    prior = Uniform(tensor([-3, 4, 5, -6, -2.5]), tensor([3, 10, 11, 0, 3.5]))
    assert optimize_design(prior, logistic, [[-1] * 64, [1] * 64]).estimate.value > 3.36  # one round finds 3.29


def overflowing(limit, raises):
    def likelihood(theta, design):
        return Normal((theta * design.sin()).where(theta.abs() < limit, torch.nan)[..., 0], 1e-4, validate_args=raises)

    return likelihood


@pytest.mark.parametrize("raises", [True, False])
def test_parameters_of_negligible_mass_end_no_search(raises):
    best = optimize_design(standard_normal(1), overflowing(5.5, raises), [[-1], [4]], search=SHORT)
    assert best.design.item() == pytest.approx(math.pi / 2, abs=0.1)
    assert best.estimate.value == pytest.approx(math.log(1e4), abs=0.02)


def test_a_likely_parameter_that_raises_an_error_is_named():
    with pytest.raises(ValueError, match=r"raised this for theta \[-?[23]\.\d+\] and design \[1\.0\]"):
        expected_information_gain(standard_normal(1), overflowing(2, True), [1.0])


def test_a_numpy_likelihood_is_optimised_without_gradients():
    def likelihood(theta, design):
        return Normal(torch.as_tensor(theta.numpy()[..., 0] * np.sin(design.numpy()[..., 0])), 1.0)

    best = optimize_design(standard_normal(1), likelihood, [[-1], [4]], search=SHORT)
    assert best.design.item() == pytest.approx(math.pi / 2, abs=0.1)


def allocation(theta, counts):
    return Independent(Normal(theta * tensor([3, 1, 0.3]) * (counts + 1e-9).sqrt(), 1.0), 1)


def test_a_budget_is_shared_as_by_water_filling():
    best = optimize_design(standard_normal(3), allocation, [[0] * 3, [9] * 3], constraints=([[1, 1, 1]], [2]))
    assert best.design.tolist() == pytest.approx([13 / 9, 5 / 9, 0], abs=0.06)
    assert best.design.sum() <= 2 + 1e-8


def test_whole_numbers_meet_an_equality():
    settings = {"constraints": ([[1, 1, 1], [-1, -1, -1]], [7, -7]), "integer": [0, 1, 2]}
    assert optimize_design(standard_normal(3), allocation, [[0] * 3, [9] * 3], **settings).design.tolist() == [4, 3, 0]
    planner = LookaheadPolicy(standard_normal(3), allocation, [[0] * 3, [9] * 3], steps=2, search=SHORT, **settings)
    assert (design := planner([])).sum() == 7
    assert design.equal(design.round())
    with pytest.raises(ValueError, match="No design was found"):
        optimize_design(standard_normal(3), allocation, [[0] * 3, [2] * 3], **settings)


def test_a_follow_up_may_end_when_the_design_says():
    def lifetime(theta, design):
        return Censored(Exponential(theta[..., 0].exp()), high=design[..., 0])

    assert lifetime(tensor([0]), tensor([2])).log_prob(tensor([1, 2, 3])).tolist() == pytest.approx([-1, -2, -math.inf])
    assert optimize_design(standard_normal(1), lifetime, [[0.1], [2]], search=SHORT).design > 1.7
    with pytest.raises(TypeError, match="StudentT lacks"):
        Censored(StudentT(3.0), high=2)


def test_a_missing_derivative_does_not_end_a_search():
    def waiting(theta, design):
        return Censored(Gamma(1 + design[..., 0], theta[..., 0].exp()), high=50)

    assert optimize_design(standard_normal(1), waiting, [[0], [4]], search=SHORT).design > 3


def test_a_rare_sum_of_whole_numbers_is_found_on_every_seed():
    coins = tensor([1, 2, 3, 5, 7, 11])
    space = {"constraints": (torch.stack([coins, -coins]), [100, -100]), "integer": np.arange(6)}
    search = Search(raw_samples=1, steps=0, samples=Samples(8, 8, 2), final_replicates=2)
    for seed in range(10):
        policy = GreedyPolicy(
            standard_normal(1),
            lambda t, d: Normal(t[..., 0], 1.0),
            [[0] * 6, [20] * 6],
            search=search,
            seed=seed,
            **space,
        )
        assert policy(()) @ coins == 100
