"""Whatever the order of plans, results and failures, the history holds all that was told."""

import math
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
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


def told(*batches, chosen=False):
    parameters, reference = {"x": Real(0, 1), "k": Categorical(["a", "b"])}, [{"c": 0}, {"c": 1}]
    optimizer = Optimizer(parameters, {"c": Real(0, 1)}, "y", radius=1, reference=reference, choose_context=chosen)
    for batch in batches:
        optimizer.tell(batch)
    return optimizer


def records(history):
    return [{name: cell for name, cell in row.items() if not pd.isna(cell)} for row in history.to_dict("records")]


def count(rows, names):
    return Counter(tuple(row.get(name) for name in names) for row in rows)


def could_settle(result, plan, chosen):
    same_context = not chosen or "c" not in result or "c" not in plan or result["c"] == plan["c"]
    return abs(result["x"] - plan["x"]) < 0.01 and result["k"] == plan["k"] and same_context


@settings(max_examples=20)
@given(ROWS, st.booleans())
def test_each_row_is_kept_and_a_later_result_settles_one_pending_row_if_any_matches(rows, chosen):
    optimizer, before = told(chosen=chosen), []
    for row in rows:
        optimizer.tell(row)
        after = records(optimizer.history)
        plans = [
            plan for plan in before if "y" not in plan and row["y"] is not None and could_settle(row, plan, chosen)
        ]
        # A failure told without its context takes that of the plan which it settles, unless that was a forecast.
        outcomes = [count([*before, plan | row if chosen else row], "xkcy") - count([plan], "xkcy") for plan in plans]
        assert count(after, "xkcy") in (outcomes or [count([*before, row], "xkcy")])
        before = after


@given(ROWS)
def test_every_row_of_one_table_is_its_own_experiment_so_a_history_reproduces_itself(rows):
    assert records(told(rows).history) == [{name: v for name, v in row.items() if v is not None} for row in rows]
    history = told(*rows).history
    pd.testing.assert_frame_equal(told(history).history, history)


def test_close_plans_are_each_settled_by_their_own_result_in_any_order():
    plans = [{"x": 0.5 + 0.004 * i, "k": "a", "y": None} for i in range(24)]
    history = told(plans, [plan | {"c": 0, "y": i} for i, plan in [*enumerate(plans)][::-2]]).history
    assert history["x"].tolist() == [plan["x"] for plan in plans]
    assert history["y"].fillna(-1).tolist() == [i if i % 2 else -1 for i in range(24)]


def test_a_forecast_breaks_a_tie_and_never_bars_a_match():
    plans = [{"x": 0.501, "k": "a", "c": 0, "y": None}, {"x": 0.503, "k": "a", "c": 1, "y": None}]
    for result, settled in [({"x": 0.5, "c": 0.9}, 1), ({"x": 0.501, "c": 1}, 0), ({"x": 0.5, "c": 0.2}, 0)]:
        assert told(plans, result | {"k": "a", "y": 1}).history["y"].notna().tolist() == [settled == 0, settled == 1]


@pytest.mark.parametrize(
    ("planned", "result", "settles"),
    [(3.47e-4, 3e-4, True), (3.27e-4, 4e-4, False), (0.0149, 0.01, True), (0.0149, 0.012, False), (0.5, 1.0, False)],
)
def test_on_a_log_scale_a_result_may_be_rounded_to_the_digits_that_it_shows(planned, result, settles):
    optimizer = Optimizer({"x": Real(1e-4, 1e3, log=True)}, {"c": Real(0, 1)}, "y", radius=1)
    optimizer.tell({"x": planned, "y": None})
    optimizer.tell({"x": result, "c": 0, "y": 1})
    assert len(optimizer.history) == 2 - settles


@given(ROWS, ROWS, RESULTS, st.sampled_from(FAULTS), st.integers(0, 6))
def test_a_batch_with_a_bad_row_records_nothing(earlier, batch, result, fault, position):
    optimizer = told(earlier)
    before = optimizer.history
    with pytest.raises(ValueError, match=f"Row {position}: .*Nothing was recorded"):
        optimizer.tell([*batch[:position], result | fault, *batch[position:]])
    pd.testing.assert_frame_equal(optimizer.history, before)
