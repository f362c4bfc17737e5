"""Targets that are functions of theta, and simulators, where the gain is known."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.distributions import Bernoulli, Categorical, Dirichlet, Independent, Normal

from phidro.design import (
    AdaptiveDesign,
    Particles,
    Samples,
    Search,
    Simulator,
    evaluate_policy,
    expected_information_gain,
    expected_posterior_variance,
    fixed_policy,
    optimize_design,
)
from tests.design.problems import PROBLEMS, hidden, standard_normal, tensor

PAIR = standard_normal(2)


def direction(theta, angle):
    return Normal(theta[..., 0] * angle[..., 0].cos() + theta[..., 1] * angle[..., 0].sin(), 0.5)


def total(theta):
    return theta.sum(-1)


def gain_about_total(angle):
    return -math.log(1 - math.cos(angle - math.pi / 4) ** 2 / 1.25) / 2


@pytest.mark.parametrize("angle", [0.0, math.pi / 4, 3 * math.pi / 4])
def test_the_gain_about_a_rising_function_of_a_sum_is_that_of_a_normal(angle):
    gain = expected_information_gain(PAIR, direction, [angle], target=lambda theta: total(theta).exp(), tolerance=0.01)
    assert gain.converged
    assert gain.value.item() == pytest.approx(gain_about_total(angle), abs=0.015)


def test_the_gain_about_a_sign_matches_quadrature():
    def left(y):
        return stats.norm.pdf(y, 0, 1.25**0.5) * stats.bernoulli.entropy(stats.norm.cdf(0.8 * y / 0.2**0.5))

    gain = expected_information_gain(PAIR, direction, [0.0], target=lambda theta: theta[..., 0] > 0)
    assert gain.value.item() == pytest.approx(math.log(2) - integrate.quad(left, -9, 9)[0], abs=0.008)


def test_a_function_of_a_finite_prior_is_exact():
    def above(theta, limit):
        return Bernoulli((theta[..., 0] > limit[..., 0]).double())

    gain = expected_information_gain(Categorical(tensor([1] * 4)), above, [0.5], target=lambda theta: theta % 2)
    assert gain.value.item() == pytest.approx(math.log(2) - 0.75 * stats.bernoulli.entropy(1 / 3), abs=1e-6)


def test_one_share_of_a_dirichlet_can_be_the_target():
    def first(theta, design):
        return Bernoulli(theta[..., 0])

    for prior in Dirichlet(tensor([1, 1])), [Dirichlet(tensor([1, 1])), Normal(tensor(0), 1)]:
        gain = expected_information_gain(prior, first, [1.0], target=[1])
        assert gain.value.item() == pytest.approx(math.log(2) - 0.5, abs=0.005)


def test_a_gain_beyond_the_grid_is_not_passed_off_as_resolved():
    sharp = expected_information_gain(
        PAIR, lambda t, d: Normal(total(t), 1e-4), [0.0], target=total, samples=Samples(64, 2048, 4)
    )
    assert not sharp.converged
    assert sharp.lower < math.log(2**0.5 / 1e-4) < sharp.upper


def test_the_variance_of_a_function():
    variance = expected_posterior_variance(PAIR, direction, [math.pi / 4], target=total)
    assert variance.value.item() == pytest.approx(2 * 0.2, rel=0.03)


@pytest.mark.parametrize(("target", "angle"), [(total, math.pi / 4), ([1], math.pi / 2)])
def test_an_adaptive_design_keeps_to_its_target(target, angle):
    criterion, search = partial(expected_information_gain, target=target), Search(16, 2, 20, Samples(64, 512, 2), 8, 1)
    experiment = AdaptiveDesign(PAIR, direction, [[0], [math.pi]], criterion=criterion, search=search)
    experiment.tell([angle], 0.3)  # to learn all of theta, the next would be square to this one
    assert experiment.policy(experiment.history).item() == pytest.approx(angle, abs=0.15)


def test_a_policy_is_scored_on_a_target_by_a_lower_bound():
    policy = fixed_policy(tensor([[math.pi / 4], [3 * math.pi / 4], [math.pi / 4]]))
    gain = evaluate_policy(PAIR, direction, policy, 3, target=total, rollouts=512)
    assert gain.kind == "lower bound"
    assert gain.value.item() == pytest.approx(math.log(9) / 2 - 0.02, abs=3 * gain.stderr.item())


def test_a_sampled_posterior_does_not_give_the_target_away():
    def likelihood(theta, design):
        return Independent(Normal(theta * design, 1.0), 1)

    belief = Particles(standard_normal(3).sample((1024,)), sampled=True)
    assert evaluate_policy(belief, likelihood, fixed_policy([[0.0, 30, 30]]), 1, rollouts=64, target=[0]).lower < 0.05


def test_a_sharper_design_is_not_scored_lower():
    gains = expected_information_gain(
        PAIR,
        lambda t, d: Normal(t[..., 0] * d[..., 0], 1.0),
        [[5.0], [15.0], [100.0], [1000.0]],
        target=lambda theta: theta[..., 0],
        samples=Samples(64, 256, 16),
    )
    assert gains.value.diff().min() > -0.03


@pytest.mark.parametrize(("problem", "design"), [("pharmacokinetic", [0.5, 5.0, 20.0]), ("huan_marzouk_1", [0.2])])
def test_a_simulator_gives_a_close_lower_bound_that_is_labelled(problem, design):
    prior, likelihood = PROBLEMS[problem]
    state, known = torch.get_rng_state(), expected_information_gain(prior, likelihood, design)
    bound = expected_information_gain(prior, hidden(likelihood), design)
    assert torch.equal(state, torch.get_rng_state())
    assert (bound.kind, bound.upper.item(), bound.converged.item()) == ("lower bound", math.inf, False)
    assert known.kind == "estimate"
    assert known.value - 0.1 < bound.value < known.value + 3 * bound.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_networks_work_with_either_prior_when_the_default_dtype_is_float64(dtype, monkeypatch):
    monkeypatch.setattr("phidro.design.estimators.variational._STEPS", 100)
    torch.set_default_dtype(torch.float64)
    try:
        bound = expected_information_gain(Normal(torch.zeros(2, dtype=dtype), 1), hidden(direction), [0.0])
    finally:
        torch.set_default_dtype(torch.float32)
    assert bound.value.item() == pytest.approx(math.log(5) / 2, abs=0.05)


def test_a_random_effect_in_numpy_and_a_posterior_with_two_modes():
    def sample(theta, design):
        noise = np.random.default_rng(int(torch.randint(2**31, ()))).normal(size=(2, len(theta)))
        return np.abs(theta[:, 0].numpy()) + 0.3 * noise[0] + design[:, 0].numpy() * noise[1]

    noises = tensor([[0.0], [0.4]])
    bound = expected_information_gain(PAIR, Simulator(sample), noises, target=[0])
    known = expected_information_gain(
        PAIR, lambda t, d: Normal(t[..., 0].abs(), (0.09 + d[..., 0] ** 2) ** 0.5), noises
    )
    torch.testing.assert_close(bound.value, known.value, atol=0.03, rtol=0)


def test_the_best_design_of_a_simulator_is_found():
    criterion, search = partial(expected_information_gain, target=total), Search(16, 4, 20, rounds=1)
    best = optimize_design(PAIR, hidden(direction), [[0], [math.pi]], criterion=criterion, search=search)
    assert gain_about_total(best.design.item()) > gain_about_total(math.pi / 4) - 0.02
    assert best.estimate.kind == "lower bound"


def test_what_needs_a_density_says_so_and_a_faulty_simulator_is_named():
    with pytest.raises(TypeError, match="has no density"):
        expected_posterior_variance(PAIR, hidden(direction), [0.0])
    with pytest.raises(ValueError, match="one outcome for each row"):
        expected_information_gain(PAIR, Simulator(lambda theta, design: theta.sum()), [0.0])
    with pytest.raises(ValueError, match=r"not finite for theta \[-"):
        expected_information_gain(PAIR, Simulator(lambda theta, design: theta[:, 0].log()), [0.0])
