"""Whatever the order of plans, results and failures, the history holds all that was told."""

import math
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phidro import Categorical, Optimizer, Real

# Each of the first three values of x is within 1% of the next, but the first is not within 1% of the third.
DECISION = {"x": st.sampled_from([0.5, 0.506, 0.512, 0.9]), "k": st.sampled_from("aab")}
CONTEXT = {"c": st.sampled_from([0.0, 1.0])}
PLANS = st.fixed_dictionaries(DECISION | {"y": st.none()}, optional=CONTEXT)
FAILURES = st.fixed_dictionaries(DECISION | {"y": st.just("failed")}, optional=CONTEXT)
RESULTS = st.fixed_dictionaries(DECISION | CONTEXT | {"y": st.floats(-9, 9)})
ROWS = st.lists(PLANS | RESULTS | FAILURES, min_size=6, max_size=16)
FAULTS = [{"x": None}, {"x": math.inf}, {"k": "z"}, {"c": None}, {"c": "wet"}, {"y": math.nan}, {"y": "high"}]


def told(*batches):
    optimizer = Optimizer({"x": Real(0, 1), "k": Categorical(["a", "b"])}, {"c": Real(0, 1)}, "y", radius=1)
    for batch in batches:
        optimizer.tell(batch)
    return optimizer


def records(history):
    return [{name: cell for name, cell in row.items() if not pd.isna(cell)} for row in history.to_dict("records")]


def count(rows, names):
    return Counter(tuple(row.get(name) for name in names) for row in rows)


def could_settle(result, plan):
    same_context = "c" not in result or "c" not in plan or result["c"] == plan["c"]
    return abs(result["x"] - plan["x"]) < 0.01 and result["k"] == plan["k"] and same_context


@given(ROWS)
def test_each_row_is_kept_and_a_result_settles_one_pending_row_if_any_matches(rows):
    optimizer, before = told(), []
    for row in rows:
        optimizer.tell(row)
        after = records(optimizer.history)
        matches = [plan for plan in before if "y" not in plan and row["y"] is not None and could_settle(row, plan)]
        # A failure told without its context takes that of the plan which it settles.
        outcomes = [count([*before, plan | row], "xkcy") - count([plan], "xkcy") for plan in matches]
        assert count(after, "xkcy") in (outcomes or [count([*before, row], "xkcy")])
        before = after


@given(ROWS)
def test_a_history_reproduces_itself_and_does_not_depend_on_the_batches(rows):
    history = told(*rows).history
    pd.testing.assert_frame_equal(told(history).history, history)
    pd.testing.assert_frame_equal(told(rows).history, history)


@given(ROWS, ROWS, RESULTS, st.sampled_from(FAULTS), st.integers(0, 6))
def test_a_batch_with_a_bad_row_records_nothing(earlier, batch, result, fault, position):
    optimizer = told(earlier)
    before = optimizer.history
    with pytest.raises(ValueError, match=f"Row {position}: .*Nothing was recorded"):
        optimizer.tell([*batch[:position], result | fault, *batch[position:]])
    pd.testing.assert_frame_equal(optimizer.history, before)
