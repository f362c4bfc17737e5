"""The initial design keeps to any constraints that leave room."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phidro import Integer, LinearConstraint, Optimizer, Real

KINDS = st.one_of(
    st.builds(lambda low, width: Real(low, low + width), st.integers(-50, 50), st.sampled_from([1, 0.01, 30, 1000])),
    st.builds(lambda low, ratio: Real(low, low * ratio, log=True), st.sampled_from([1e-3, 1]), st.integers(2, 10_000)),
    st.builds(lambda low, steps: Integer(low, low + steps), st.integers(-5, 5), st.integers(1, 40)),
)
COEFFICIENTS = st.sampled_from([1, -1, 2, 3, 0.5, -0.1, 25])
LIMITS = {
    "equals": lambda total, slack: {"equals": total},
    "at_least": lambda total, slack: {"at_least": total - slack},
    "at_most": lambda total, slack: {"at_most": total + slack},
    "between": lambda total, slack: {"at_least": total - slack, "at_most": total + slack},
}


def values_of(kind):
    if isinstance(kind, Integer):
        return st.integers(kind.low, kind.high)
    return st.integers(1, 19).map(lambda step: kind.low + step / 20 * (kind.high - kind.low))


def weighted_sum(coefficients, row):
    return math.fsum(coefficient * row[name] for name, coefficient in coefficients.items())


def reach(coefficients, parameters):
    """How much a weighted sum can vary within the ranges."""
    return sum(abs(each) * (parameters[name].high - parameters[name].low) for name, each in coefficients.items())


@st.composite
def feasible_systems(draw, first):
    """Constraints built around one point, which shows that they can be met."""
    parameters = {f"x{i}": kind for i, kind in enumerate(draw(st.lists(KINDS, min_size=2, max_size=5)))}
    point = {name: draw(values_of(kind)) for name, kind in parameters.items()}
    constraints = []
    for limit in [first, *draw(st.lists(st.sampled_from(list(LIMITS)), max_size=2))]:
        coefficients = draw(st.dictionaries(st.sampled_from(list(parameters)), COEFFICIENTS, min_size=2))
        slack = draw(st.sampled_from([0.2, 1e-2, 1e-5])) * reach(coefficients, parameters)
        constraints.append(LinearConstraint(coefficients, **LIMITS[limit](weighted_sum(coefficients, point), slack)))
    return parameters, constraints


@pytest.mark.parametrize("first", ["between", "equals"])
@settings(max_examples=10)
@given(data=st.data(), n=st.integers(1, 4), seed=st.integers(0, 99))
def test_every_suggestion_is_in_range_of_its_type_and_within_the_constraints(first, data, n, seed):
    parameters, constraints = data.draw(feasible_systems(first))
    rows = Optimizer(parameters, {"c": Real(0, 1)}, "y", radius=1, constraints=constraints, seed=seed).ask(n)
    assert len(rows) == n
    for row in rows:
        for name, kind in parameters.items():
            assert type(row[name]) is (int if isinstance(kind, Integer) else float)
            assert kind.low <= row[name] <= kind.high
        for each in constraints:
            total, rounding = weighted_sum(each.coefficients, row), 1e-9 * reach(each.coefficients, parameters)
            assert each.equals is None or abs(total - each.equals) <= rounding
            assert each.at_least is None or total >= each.at_least - rounding
            assert each.at_most is None or total <= each.at_most + rounding
