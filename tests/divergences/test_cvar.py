import math

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

import phidro
from phidro.bench import Config
from phidro.divergences import as_divergence
from tests.divergences.test_certificates import PROBLEMS
from tests.gps import make_gp, rand
from tests.study.test_optimizer import LEVELS, grid_rows, make


def linear_program(values, weights, radius):
    limits = [(0, weight / (1 - radius)) for weight in weights / weights.sum()]
    return scipy.optimize.linprog(values, A_eq=np.ones((1, len(values))), b_eq=[1], bounds=limits).fun


@pytest.mark.parametrize("radius", [0.01, 0.3, 0.7, 0.99, 0.99999])
@pytest.mark.parametrize("rows", [3, 200], ids=["sorted", "bisected"])
def test_it_equals_the_linear_program(radius, rows):
    values, weights = (8 * rand(rows, 40)).round(decimals=1), rand(40, seed=1) ** 8 * (rand(40, seed=2) > 0.2)
    for sign in (1, -1):
        result = phidro.worst_case(values, "cvar", radius, weights, maximize=sign > 0)
        expected = [sign * linear_program(sign * row.numpy(), weights.numpy(), radius) for row in values[:3]]
        assert result.value[:3].tolist() == pytest.approx(expected, abs=1e-7)


@given(PROBLEMS, st.floats(0, 1, exclude_max=True) | st.sampled_from([0.5, 1e-18, 1 - 1e-12]))
def test_its_weights_keep_their_caps_and_meet_the_bound_of_the_value_at_risk(problem, radius):
    values, weights = problem
    result, p = phidro.worst_case(values, "cvar", radius, weights), weights / weights.sum()
    assert ((result.weights >= 0) & (result.weights <= p / (1 - radius) * (1 + 1e-9))).all()
    assert (result.weights.sum(-1) - 1).abs().max() < 1e-12
    bound = result.b - ((result.b[:, None] - values - 1e-15).clamp(min=0) @ p) / (1 - radius)
    assert (result.value - bound).abs().max() < 1e-9


def test_its_ends_are_the_mean_and_the_worst_context_of_positive_weight():
    values, weights = [-9, 0, 1, 2, 3, 10], [0, 1, 1, 1, 1, 1]
    found = [phidro.worst_case(values, "cvar", radius, weights).value.item() for radius in (0, 0.7, 1)]
    assert found == pytest.approx([3.2, 1 / 3, 0])


def test_lam_is_the_slope_in_the_radius_and_between_is_the_radius_spent():
    values, weights = rand(9), rand(9, seed=1)
    here, there = (phidro.worst_case(values, "cvar", radius, weights) for radius in (0.6, 0.6 + 1e-7))
    assert here.lam.item() == pytest.approx((here.value - there.value).item() / 1e-7, rel=1e-5)
    assert as_divergence("cvar").between(here.weights, weights).item() == pytest.approx(0.6)
    assert as_divergence("cvar").between([1, 1], [1, 0]).item() == math.inf
    assert (here.weights - weights / weights.sum()).abs().sum() <= phidro.theory.l1_bound("cvar", 0.6)


def test_a_study_takes_it_with_any_rule_that_has_a_meaning():
    optimizer = make(divergence="cvar", radius=0.8, reference=LEVELS)
    optimizer.tell(grid_rows())
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.75, abs=0.03)
    assert optimizer.recommend(radius=0).parameters["x"] == pytest.approx(0.25, abs=0.03)
    assert max(optimizer.sweep().radii) == 1
    assert make(divergence="cvar", radius="decay:2.71", reference=LEVELS).radius == 1
    assert make(divergence="cvar", radius="schedule", reference=LEVELS).radius == pytest.approx(0.5 / (1 + 2**0.5))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: phidro.worst_case([0, 1], "cvar", 95),
        lambda: phidro.PhiBall([[0.0]], "cvar", 0.5).with_radius(1.5),
        lambda: make(divergence="cvar", radius=95),
        lambda: make(divergence="cvar", radius="value:0.95"),
        lambda: Config(problems=["f6"], methods=["mean"], seeds=1, initial=1, steps=1, divergence="cvar", radius=2),
        lambda: phidro.CoverDistribution()(as_divergence("cvar"), step=1, samples=100, contexts=3),
        lambda: phidro.DualUpperConfidenceBound(make_gp(), phidro.PhiBall([[0.0]], "cvar", 0.5)),
        lambda: as_divergence("cvar").conjugate(torch.zeros(1)),
    ],
)
def test_what_has_no_meaning_for_it_is_refused_by_name(mistake):
    with pytest.raises(ValueError, match="cvar"):
        mistake()
