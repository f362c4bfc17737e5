import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributions import Independent, Normal, Uniform

from phidro.design import (
    Samples,
    Search,
    expected_information_gain,
    expected_posterior_variance,
    optimize_design,
    worst_case_expected_gain,
)
from tests.design.problems import PROBLEMS, linear, standard_normal, tensor

SHORT = Search(raw_samples=8, restarts=2, steps=25, samples=Samples(32, 128, 2), final_replicates=4)
ROBUST = partial(worst_case_expected_gain, divergence="kl", radius=0.1)


@pytest.mark.parametrize(
    ("name", "bounds", "criterion", "best", "value"),
    [
        ("huan_marzouk_2", [[0, 0], [1, 1]], expected_information_gain, [0.2, 1], 3.7373),
        ("death_process_dad", [[0.01], [10]], expected_information_gain, [1.276], 1.3559),
        ("death_process_dad", [[0.01], [10]], expected_posterior_variance, [0.834], 0.063375),
        ("death_process_dad", [[0.01], [10]], ROBUST, [1.162], 1.1231),
        ("death_process_markov", [[0.01, 0.01], [10, 10]], expected_information_gain, [0.544, 2.134], 0.98327),
        ("pharmacokinetic", [[0], [24]], expected_information_gain, [17], 1.2003),
    ],
)
def test_the_tabulated_optima_are_found(name, bounds, criterion, best, value):
    design, estimate = optimize_design(*PROBLEMS[name], tensor(bounds), criterion=criterion)
    assert design.sort().values.tolist() == pytest.approx(best, rel=0.03)
    assert estimate.value.item() == pytest.approx(value, rel=0.01)


def test_the_best_split_of_the_ab_test_is_chosen_among_integers():
    design, estimate = optimize_design(*PROBLEMS["ab_test"], candidates=torch.arange(11).unsqueeze(-1))
    assert design.tolist() == [5]
    assert estimate.value == pytest.approx(4.5412, abs=0.02)


def test_a_custom_criterion_is_maximised_and_reported_from_fresh_samples():
    seeds = []

    def net_gain(prior, likelihood, design, *, samples, seed):
        seeds.append(seed)
        gain = expected_information_gain(prior, likelihood, design, samples=samples, seed=seed)
        return replace(gain, value=gain.value - 0.3 * design[..., 0])

    design, estimate = optimize_design(standard_normal(1), linear, [[1], [8]], criterion=net_gain)
    assert design.item() == pytest.approx(3, abs=0.2)  # where d / (1 + d^2) = 0.3
    assert estimate.value == pytest.approx(math.log(10) / 2 - 0.9, abs=0.01)
    assert seeds[-1] not in seeds[:-1]


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda t, d: Independent(Normal(t * d.sin().detach(), 1.0), 1),
        lambda t, d: Independent(Uniform(t * d.sin() - 1, t * d.sin() + 1), 1),
        lambda t, d: linear(t, 1e4 * d.sin()),
    ],
    ids=["no gradient", "moving support", "nine nats"],
)
def test_awkward_likelihoods_are_optimised_too(likelihood):
    design, _ = optimize_design(standard_normal(1), likelihood, [[-1], [4]], search=SHORT)
    assert design.item() == pytest.approx(math.pi / 2, abs=0.1)


def test_the_seed_decides_the_design_and_equal_bounds_fix_an_entry():
    state = torch.get_rng_state()
    search = partial(optimize_design, *PROBLEMS["huan_marzouk_2"], [[0, 0.5], [1, 0.5]], search=SHORT)
    first, again = search().design, search().design
    assert torch.equal(first, again)
    assert first[1] == 0.5
    assert torch.equal(state, torch.get_rng_state())
