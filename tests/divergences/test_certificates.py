"""Weights inside the ball bound the worst case from above, and any duals from below: equal bounds prove it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phidro
from tests.oracles import NAMES, dual_value, spent


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda power: 10.0**power)


# Ties, near ties and values of any size; weights that are equal, zero or tiny.
GAPS = st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 1) | powers_of_ten(-16, 0)
WEIGHTS = st.sampled_from([1.0, 0.0]) | st.floats(0.01, 1) | powers_of_ten(-30, 0)
RADII = st.floats(0.01, 3) | powers_of_ten(-10, 12)


@st.composite
def small_problems(draw):
    n = draw(st.integers(1, 8))
    rows = draw(st.lists(st.lists(GAPS, min_size=n, max_size=n), min_size=1, max_size=4))
    weights = draw(st.lists(WEIGHTS, min_size=n, max_size=n).filter(any))
    return torch.tensor(rows, dtype=torch.float64), torch.tensor(weights, dtype=torch.float64)


@st.composite
def large_problems(draw):
    """Rows that differ in skew and in ties, so that one call empties few contexts in some and most in others."""
    n, generator = draw(st.integers(9, 300)), torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    uniform = torch.rand(6, n, generator=generator, dtype=torch.float64)
    skewed = uniform[:4] ** torch.tensor([[1], [3], [20], [100]])
    rows = torch.cat([skewed, 1 - skewed, (skewed * 4).round() / 4])
    weights = uniform[4] ** draw(st.sampled_from([0, 1, 10, 40]))
    weights[uniform[5] < draw(st.sampled_from([0, 0.5])) * uniform[5].max()] = 0
    return rows, weights


PROBLEMS = small_problems() | large_problems()


def assert_certified(name, problem, radius, scale=1.0, shift=0.0, maximize=True):
    gaps, weights = problem
    sign, p = 1 if maximize else -1, weights / weights.sum()
    values = scale * (gaps + shift)
    result = phidro.worst_case(sign * values, name, radius, weights, maximize)
    value, q, size = sign * result.value, result.weights, values.abs().max()
    assert (q >= 0).all()
    assert (q.sum(-1) - 1).abs().max() < 1e-12
    assert spent(name, q, p).max() <= radius * (1 + 1e-9) + 1e-13
    assert ((q * values).sum(-1) - value).abs().max() <= 1e-12 * size
    assert (result.lam >= 0).all()
    # Any b gives a bound. It is lowered by its own rounding error, which a tiny lam would magnify without limit.
    low, b = values.amin(-1), sign * result.b - 1e-15 * result.b.abs()
    bound = low + dual_value(name, values - low[:, None], p, radius, result.lam, b - low)
    assert (value - bound).abs().max() <= 1e-8 * scale


@pytest.mark.parametrize("name", NAMES)
@given(PROBLEMS, RADII, powers_of_ten(-100, 100), st.sampled_from([0, -0.5, 100]), st.booleans())
def test_the_worst_case_is_certified_at_any_scale_and_in_both_directions(name, problem, radius, scale, shift, maximize):
    assert_certified(name, problem, radius, scale, shift, maximize)


@given(PROBLEMS, st.data())
def test_chi2_is_certified_around_each_radius_at_which_a_context_is_emptied(problem, data):
    # The weights are proportional to p * (level - values)+, so a context is emptied as the level passes its value.
    gaps, weights = problem
    p = weights / weights.sum()
    for level in data.draw(st.lists(st.sampled_from(gaps[0].tolist()), min_size=1, max_size=3)):
        q = p * (level - gaps[0]).clamp(min=0)
        radius = spent("chi2", q / q.sum(), p).item()
        if 1e-10 < radius < 1e12:
            for factor in (1 - 1e-6, 1, 1 + 1e-6):
                assert_certified("chi2", problem, radius * factor)


@given(PROBLEMS, st.floats(0.01, 1))
def test_chi2_is_the_mean_less_a_multiple_of_the_deviation_until_a_context_is_emptied(problem, share):
    gaps, weights = problem
    values, p = gaps[0], weights / weights.sum()
    mean = (p @ values).item()
    deviation = math.sqrt(p @ (values - mean) ** 2)
    root_of_radius = share * deviation / max(values[p > 0].max().item() - mean, 1e-3)
    result = phidro.worst_case(values, "chi2", root_of_radius**2, weights)
    assert result.value.item() == pytest.approx(mean - root_of_radius * deviation, abs=1e-9)


@given(st.sampled_from(NAMES), small_problems())
def test_radius_zero_gives_the_reference_and_its_mean(name, problem):
    values, weights = problem
    result, p = phidro.worst_case(values, name, 0, weights), weights / weights.sum()
    torch.testing.assert_close(result.weights, p.expand_as(values), rtol=1e-12, atol=0)
    torch.testing.assert_close(result.value, values @ p, rtol=0, atol=1e-12)
