"""A number survives being written and read, and being encoded and decoded."""

import math
from decimal import Decimal

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from phidro.campaign.spelling import read_number, write_number
from phidro.space import Integer, Real, Space

# Three decimals look like a group of thousands, also before an exponent.
THOUSANDTHS = st.builds("{}e{}".format, st.integers(-99_999, 99_999), st.sampled_from([-3, -12, 20])).map(float)
REALS = st.floats(-1e100, 1e100) | THOUSANDTHS
INTEGERS = st.integers(-(2**53), 2**53)


@pytest.mark.parametrize("mark", ".,")
@given(number=REALS | INTEGERS)
@example(number=1.234)
@example(number=-1.234e-9)
def test_a_written_number_reads_back_exactly_whatever_the_file_says_of_its_marks(mark, number):
    text = write_number(number, mark)
    assert set(text) <= set(f"0123456789e+-{mark}")
    assert float(text.replace(mark, ".")) == number
    assert [read_number(text, decimal) for decimal in (None, ".", ",")] == [number] * 3


@pytest.mark.parametrize("mark", ".,")
@given(st.integers(-(10**14), 10**14), st.integers(1, 6), st.data())
def test_a_number_with_groups_of_thousands_keeps_its_value(mark, digits, places, data):
    number = Decimal(digits).scaleb(-places)
    group = data.draw(st.sampled_from(["", " ", "'", "\u2019", "," if mark == "." else "."]))
    assert read_number(f"{number:,f}".translate({ord(","): group, ord("."): mark}), mark) == float(number)


@given(st.floats(-1e6, 1e6), st.floats(0.01, 1e6), st.floats(0, 1), st.sampled_from([1e-50, 1, 1e50]))
def test_a_real_is_encoded_as_its_share_of_the_range_and_decoded_again(start, width, share, unit):
    low, high = start * unit, (start + width) * unit
    assert_round_trip(Real(low, high), (1 - share) * low + share * high, share, abs=1e-14 * max(-low, high))


@given(st.floats(-50, 50), st.floats(0.01, 40), st.floats(0, 1))
def test_a_real_on_a_log_scale_is_encoded_as_its_share_of_the_decades_and_decoded_again(start, decades, share):
    kind = Real(10**start, 10 ** (start + decades), log=True)
    assert_round_trip(kind, 10 ** (start + share * decades), share, rel=1e-12, abs=0)


def assert_round_trip(kind, value, share, **tolerance):
    space = Space({"x": kind})
    points = space.encode([{"x": x} for x in (kind.low, value, kind.high)])
    assert points[:, 0].tolist() == pytest.approx([0, share, 1], abs=1e-7)
    low, decoded, high = (row["x"] for row in space.decode(points))
    assert kind.low == low <= decoded <= high == kind.high
    assert decoded == pytest.approx(value, **tolerance)


@given(st.integers(-(10**12), 10**12), st.integers(1, 10**12), st.floats(0, 1), st.floats(-0.49, 0.49))
def test_an_integer_is_decoded_exactly_from_anywhere_within_half_a_step(low, steps, share, nudge):
    space, index = Space({"n": Integer(low, low + steps)}), math.floor(share * steps)
    point = space.encode([{"n": low + index}])
    assert point.item() == pytest.approx(index / steps)
    decoded = [row["n"] for row in space.decode(torch.cat([point, point + nudge / steps]))]
    assert [(type(n), n) for n in decoded] == [(int, low + index)] * 2
