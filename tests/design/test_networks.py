"""Trained networks against the best static design, on sharp posteriors, and in their files."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Dirichlet, Gamma, MultivariateNormal, Normal, Poisson

from phidro.design import NetworkPolicy, Observation, evaluate_policy, train_policy
from phidro.design.model.likelihood import DesignModel
from phidro.design.networks.mixture_filter import MixtureFilter
from phidro.design.sequential.evaluation import played
from phidro.seeding import seeded
from tests.design.problems import PROBLEMS, hidden, standard_normal, tensor

DEATH, LINE = PROBLEMS["death_process_dad"], standard_normal(1)


@pytest.mark.parametrize(("steps", "noise"), [(3, 0.3), (6, 0.003)])
def test_a_network_is_as_good_as_the_best_static_design_of_a_quadratic(steps, noise):
    def likelihood(theta, x):
        return Normal((theta * x ** torch.arange(3)).sum(-1), noise)

    def gain(points):
        rows = points[:, None] ** torch.arange(3) / noise
        return (torch.eye(3) + rows.T @ rows).logdet().item() / 2

    network = train_policy(standard_normal(3), likelihood, [[-1], [1]], steps, iterations=120)
    with seeded(0):
        histories = played(DesignModel(standard_normal(3), likelihood), network, standard_normal(3).sample((8,)), steps)
    gains = [gain(torch.cat([design for design, _ in history])) for history in histories]
    assert np.mean(gains) > gain(tensor([-1, 0, 1] * (steps // 3))) - 0.08
    assert not network.needs_model


def above(theta, limit):
    return Bernoulli(logits=1000 * (theta[..., 0] - limit[..., 0]))


@cache
def bisection():
    return train_policy(LINE, above, [[-4], [4]], 8, iterations=240)


def test_a_network_follows_a_posterior_that_halves_at_every_step():
    """No eight fixed limits tell more than nine intervals apart, and no eight answers hold more than eight bits."""
    total = evaluate_policy(LINE, above, bisection(), 8, rollouts=128, contrasts=4096)
    assert math.log(9) + 2 < 0.85 * 8 * math.log(2) < total.lower < 8 * math.log(2)


def test_a_saved_network_that_follows_a_posterior_needs_its_own_model_and_then_acts_alike(tmp_path):
    bisection().save(path := tmp_path / "policy")
    policy = NetworkPolicy.load(path, prior=LINE, likelihood=above)
    with seeded(0):
        [_, history] = played(DesignModel(LINE, above), bisection(), tensor([[1.0], [-0.3]]), 8)
    for step in 7, 2, 3, 0:
        assert torch.equal(policy([(d.tolist(), y.item()) for d, y in history[:step]]), bisection()(history[:step]))
        assert policy(history[:step]).item() == pytest.approx(history[step].design.item(), abs=1e-4)
    with pytest.raises(ValueError, match="give load the prior= and likelihood="):
        NetworkPolicy.load(path)
    for prior, likelihood in (standard_normal(2), above), (LINE, lambda t, d: above(d, t)):
        with pytest.raises(ValueError, match="another prior or likelihood"):
            NetworkPolicy.load(path, prior=prior, likelihood=likelihood)


def test_a_finite_prior_and_a_likelihood_in_numpy_are_followed_too():
    def likelihood(theta, limit):
        return Bernoulli(torch.as_tensor(0.01 + 0.98 * (theta.numpy()[..., 0] > limit.numpy()[..., 0])))

    prior = Categorical(tensor([1] * 64))
    network = train_policy(prior, likelihood, [[0], [63]], 5, iterations=100)
    assert evaluate_policy(prior, likelihood, network, 5, rollouts=128, contrasts=512).lower > math.log(6) + 0.8


def test_the_rough_posterior_is_near_the_exact_one_under_a_correlated_prior():
    def likelihood(theta, design):
        return Normal((theta * design).sum(-1), 0.1)

    prior = MultivariateNormal(tensor([1, -2]), tensor([[4, 1.5], [1.5, 1]]))
    with seeded(0):
        model, designs = DesignModel(prior, likelihood), tensor([[1, 0]] * 5)
        rough, outcomes = MixtureFilter(model, model.prior, 5), likelihood(tensor([3, 0]), designs).sample()
    belief = rough.begin(1)
    for design, outcome in zip(designs, outcomes, strict=True):
        belief = rough.update(belief, (Observation(design[None], outcome[None]),))
    covariance = (prior.precision_matrix + 100 * designs.T @ designs).inverse()
    mean = covariance @ (prior.precision_matrix @ prior.mean + 100 * designs.T @ outcomes)
    width = covariance.diag().sqrt()
    assert ((belief.theta[0].mean(0) - mean).abs() < 0.4 * width).all()
    assert (belief.theta[0].std(0) / width).tolist() == pytest.approx([1.2, 1.2], abs=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_training_takes_any_precision_a_simplex_and_a_whole_outcome(dtype, default):
    def likelihood(theta, design):
        return Categorical(logits=theta * design)

    torch.set_default_dtype(default)
    try:
        network = train_policy(Dirichlet(torch.ones(3, dtype=dtype)), likelihood, [[0], [9]], 2, iterations=20)
        design = network([([5.0], 2)])
    finally:
        torch.set_default_dtype(torch.float32)
    assert design.dtype == dtype
    assert design > 6


@pytest.mark.gpu
def test_a_posterior_network_of_a_simulator_trains_and_plays_on_a_gpu(device, tmp_path, monkeypatch):
    monkeypatch.setattr("phidro.design.model.emulator._EPOCHS", 2)
    monkeypatch.setattr("phidro.design.networks.training._WORTH_A_MODEL", -99)
    bounds, simulator = tensor([[-4], [4]]).to(device), hidden(above, 1024)
    network = train_policy(LINE, simulator, bounds, 2, iterations=5, rollouts=8, contrasts=8)
    assert network.needs_model
    assert (design := network([([0.0], 1)])).device == bounds.device
    network.save(tmp_path / "policy")
    on_cpu = NetworkPolicy.load(tmp_path / "policy", prior=LINE, likelihood=simulator)
    assert on_cpu([([0.0], 1)]).item() == pytest.approx(design.item(), abs=1e-3)


def test_contrasts_with_no_slope_do_not_stop_training():
    prior = [Bernoulli(tensor(0.5)), Gamma(tensor(2), 1)]
    network = train_policy(prior, lambda t, d: Poisson(t.prod(-1) * d[..., 0]), [[0.1], [5]], 1, iterations=100)
    assert network(()).item() > 4


def test_a_network_is_saved_without_pickle_and_plays_alike_alone_and_in_a_batch(tmp_path):
    state, path = torch.get_rng_state(), tmp_path / "policy"
    train_policy(*DEATH, [[0.1], [10]], 4, seconds=0.2).save(path)
    policy = NetworkPolicy.load(path)
    assert torch.equal(state, torch.get_rng_state())
    [_, history] = played(DesignModel(*DEATH), policy, tensor([[1.0], [2.0]]), 4)
    torch.testing.assert_close(
        policy([(d.tolist(), y.tolist()) for d, y in history[:3]]), history[3].design, rtol=1e-5, atol=0
    )
    with pytest.raises(ValueError, match="trained for 4 experiments"):
        policy(history)
    np.savez(tmp_path / "other.npz", format=np.array([{}]))
    with pytest.raises(ValueError, match="not a saved policy"):
        NetworkPolicy.load(tmp_path / "other.npz")


def test_a_network_of_the_first_format_acts_as_it_did():
    """Commit c97a017 wrote the file, and gave these designs."""
    policy = NetworkPolicy.load(Path(__file__).with_name("network_format_1.npz"))
    history = [([0.5, 1.0], [0.3, -2.0]), ([2.0, -1.0], [4.0, 0.1])]
    designs = [[0.641925400, 0.906821060], [0.649959403, 0.926221731], [0.657364767, 0.943560018]]
    torch.testing.assert_close(torch.stack([policy(history[:n]) for n in range(3)]), tensor(designs), atol=1e-6, rtol=0)
