import pytest
from hypothesis import given
from hypothesis import strategies as st

from phidro.campaign.rounding import Rounding, share


@pytest.mark.parametrize(
    ("value", "interval", "text"),
    [
        (42.5, (1.3, 98.5), "42.5 [1.3, 98.5]"),
        (42.4, (1.3, 5000), "42 [1, 5000]"),
        (-1e-7, (-1, 1), "0.000 [-1.000, 1.000]"),
        (1000.00123, (1000.0011, 1000.0014), "1000.00123 [1000.00110, 1000.00140]"),
        (1234567, (1e6, 1.5e6), "1230000 [1000000, 1500000]"),
        (4.251e-12, (1e-12, 9e-12), "4.25e-12 [1e-12, 9e-12]"),
        (5, (5 - 1e-15, 5 + 1e-15), "5.00 [5.00, 5.00]"),
        (0, (0, 0), "0.0 [0.0, 0.0]"),
    ],
)
def test_an_estimate_keeps_its_digits_however_wide_its_interval(value, interval, text):
    assert Rounding.of([value], [interval]).estimate(value, interval) == text


def test_a_value_is_told_apart_from_its_limit_and_small_figures_from_zero():
    rounding = Rounding.of([2.003], [(1, 3)], limit=2)
    assert (rounding.number(2.003), rounding.upper_bound(1e-4), share(0.00023)) == ("2.003", "0.001", "0.023%")


@given(st.lists(st.integers(10_000, 99_999), min_size=2, max_size=6), st.floats(0.01, 5), st.integers(-20, 20))
def test_rivals_print_apart_in_their_order_and_near_their_values(digits, width, power):
    values = sorted({number * 10.0**power for number in digits})
    rounding = Rounding.of(values, [(value * (1 - width), value * (1 + width)) for value in values])
    printed = [float(rounding.number(value)) for value in values]
    assert printed == sorted(set(printed))
    assert printed == pytest.approx(values, rel=0.005, abs=0)
