import math

import pytest
import torch
from torch.distributions import Categorical

from phidro import worst_case
from phidro.design import Particles, Samples, worst_case_expected_gain
from tests.design.problems import PROBLEMS, REFERENCE, linear, linear_worst_case, standard_normal, tensor


@pytest.mark.parametrize("table", REFERENCE["robust_discrete"].values(), ids=REFERENCE["robust_discrete"])
def test_finite_problems_are_exact_and_exceed_the_worst_information_gain_by_at_most_the_radius(table):
    prior, rows = Categorical(tensor(table["prior"])), tensor(table["rows"])
    for row in table["values"]:
        gain = worst_case_expected_gain(prior, lambda t, _: Categorical(rows[t[..., 0]]), tensor([0]), "kl", row["eps"])
        assert gain.value == pytest.approx(row["affine"], abs=1e-7)
        assert 0 <= gain.value - row["true_worst_case"] <= row["eps"]


def test_the_death_process_matches_its_table():
    for row in REFERENCE["robust_death_process"]:
        gain = worst_case_expected_gain(*PROBLEMS["death_process_dad"], tensor(row["design"]), "kl", row["eps"])
        assert gain.value == pytest.approx(row["affine"], abs=0.002)


@pytest.mark.parametrize(("point", "radius"), [(1, 0), (1, 0.1), (1, 2), (10, 0.1)])
def test_continuous_outcomes_are_averaged_before_the_worst_case(point, radius):
    gain = worst_case_expected_gain(standard_normal(1), linear, tensor([point]), "kl", radius)
    assert gain.value == pytest.approx(linear_worst_case(point, radius), abs=0.012)


@pytest.mark.parametrize("divergence", ["chi2", "tv", "hellinger"])
def test_other_balls_match_the_worst_case_of_the_exact_gains(divergence):
    theta = torch.special.ndtri((torch.arange(20_000, dtype=torch.float64) + 0.5) / 20_000)
    truth = worst_case(math.log(10) / 2 + 0.45 * (theta**2 - 1), divergence, 0.3).value.item()
    gain = worst_case_expected_gain(standard_normal(1), linear, tensor([3]), divergence, 0.3)
    assert gain.value == pytest.approx(truth, abs=0.012)


def test_a_rare_hypothesis_keeps_its_weight_with_continuous_outcomes():
    weights = tensor([0.9, 0.099, 0.001])
    gain = worst_case_expected_gain(Particles(tensor([[0], [1], [2]]), weights), linear, tensor([50]), "kl", 0.02)
    assert gain.value == pytest.approx(worst_case(-weights.log(), "kl", 0.02, weights).value.item(), abs=1e-6)


def test_the_gradient_matches_the_true_slope():
    design = tensor([1]).requires_grad_()
    worst_case_expected_gain(standard_normal(1), linear, design, "kl", 0.1, samples=Samples()).value.backward()
    slope = (linear_worst_case(1.001, 0.1) - linear_worst_case(0.999, 0.1)) / 0.002
    assert design.grad.item() == pytest.approx(slope, abs=0.02)
