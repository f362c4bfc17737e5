"""Adaptive designs and policies for a model whose density is hidden, against the same model with its density."""

import math

import pytest
import torch
from torch.distributions import Bernoulli, Binomial, MultivariateNormal, Normal, Poisson

from phidro.design import (
    AdaptiveDesign,
    Censored,
    NetworkPolicy,
    Search,
    Simulator,
    evaluate_policy,
    fixed_policy,
    train_policy,
)
from phidro.design.model.emulator import with_density
from phidro.design.model.likelihood import DesignModel
from phidro.seeding import seeded
from tests.design.problems import hidden, standard_normal, tensor

LINE = standard_normal(1)


def slope(theta, design):
    return Normal(theta[..., 0] * design[..., 0], 1.0)


@pytest.mark.parametrize(
    "likelihood",
    [
        slope,
        lambda t, d: Poisson((t + d)[..., 0].exp()),
        lambda t, d: Binomial(5, logits=(t * d)[..., 0]),
        lambda t, d: Censored(slope(t, d), low=0),
        lambda t, d: MultivariateNormal(t * d * tensor([1, 1, 1]), 0.1 * torch.eye(3).double() + 1),
    ],
    ids=["real", "count", "bounded count", "clipped", "random effect"],
)
def test_a_learnt_density_weighs_parameters_as_the_true_one_does_and_draws_what_it_says(likelihood):
    learnt = with_density(DesignModel(LINE, hidden(likelihood)), lambda n: tensor([[1.0], [2.0]]), 0)
    grid, design = torch.special.ndtri(torch.linspace(0.005, 0.995, 100).double())[:, None], tensor([2.0])

    def score(judge, source):
        """Return the mean log-probability that a posterior on the grid gives to the truth."""
        with seeded(0):
            y = source(grid, design).sample((20,))
        return judge(grid, design).log_prob(y.unsqueeze(2)).log_softmax(-1).diagonal(0, 1, 2).mean().item()

    best = score(likelihood, likelihood)
    assert score(learnt.likelihood, likelihood) == pytest.approx(best, abs=0.05)
    assert score(learnt.likelihood, learnt.likelihood) == pytest.approx(best, abs=0.1)


def test_an_adaptive_design_finds_the_best_design_and_the_posterior():
    experiment = AdaptiveDesign(
        LINE, hidden(slope), [[-0.5], [2]], search=Search(16, 2, 0, generations=2), particles=1024
    )
    assert experiment.ask().item() > 1.8
    for outcome in 1.0, 2.5, 1.5:
        experiment.tell([2], outcome)
    assert experiment.ask().abs().item() > 1.5
    assert experiment.posterior.mean.item() == pytest.approx(10 / 13, abs=0.1)
    assert experiment.posterior.variance.item() == pytest.approx(1 / 13, rel=0.3)


@pytest.mark.parametrize("options", [{}, {"contrasts": 512}, {"target": [0]}])
def test_a_policy_gets_a_close_lower_bound_that_is_labelled(options):
    total = evaluate_policy(LINE, hidden(slope), fixed_policy(tensor([[1], [2]])), 2, rollouts=128, **options)
    assert (total.kind, total.upper.item()) == ("lower bound", math.inf)
    assert total.value.item() == pytest.approx(math.log(6) / 2 - 0.02, abs=3 * total.stderr.item())


def test_a_wrong_density_cannot_flatter_a_policy():
    """The simulator is informative while its density is learnt, but its rollouts are noise."""
    simulator = Simulator(lambda t, d: slope(t, d * (len(t) > 512)).sample(), runs=2**12)
    assert evaluate_policy(LINE, simulator, fixed_policy(tensor([[3]])), 1, rollouts=64, contrasts=256).lower < 0


def test_a_network_is_trained_on_a_simulator_and_saved_with_the_learnt_density(tmp_path):
    def above(theta, limit):
        return Bernoulli(logits=30 * (theta - limit)[..., 0])

    network = train_policy(LINE, hidden(above), [[-3], [3]], 5, iterations=100, rollouts=32, contrasts=31)
    assert evaluate_policy(LINE, above, network, 5, rollouts=128, contrasts=512).lower > math.log(6) + 0.5
    network.save(tmp_path / "policy")
    again = NetworkPolicy.load(tmp_path / "policy", prior=LINE, likelihood=Simulator(lambda theta, design: 1 / 0))
    assert torch.equal(again([([0.0], 1)]), network([([0.0], 1)]))
    with pytest.raises(ValueError, match="is impossible"):
        AdaptiveDesign(LINE, hidden(above, 1024), [[-3], [3]]).tell([0], 2)
