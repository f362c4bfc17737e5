import io
import math

import pandas as pd
import pytest

from phidro.space import Categorical, Integer, LinearConstraint, Real
from tests.study.test_optimizer import LEVELS, grid_rows, make, two_peaks

MIXED = {"x": Real(0, 1), "n": Integer(1, 4), "k": Categorical(["a", "b"])}


def pending(rows):
    return [row | {"y": None} for row in rows]


@pytest.mark.parametrize("n_initial", [4, 40], ids=["guided", "initial"])
def test_the_history_is_the_whole_state_also_after_saving_it_as_csv(n_initial):
    options = {"parameters": MIXED, "contexts": {"c": Real(0, 1), "m": Integer(0, 3)}, "n_initial": n_initial}
    optimizer = make(**options)
    started = optimizer.ask(9)
    optimizer.tell(pending(started))
    optimizer.tell([row | {"c": i / 7, "m": i % 3, "y": row["x"] * i} for i, row in enumerate(started[:1:-1])])
    optimizer.tell([started[1] | {"y": "failed"}, {"x": 0.5, "n": 2, "k": "a", "c": 0.3, "y": None}])
    history = optimizer.history
    assert list(history) == ["x", "n", "k", "c", "m", "y"]
    assert history["y"].isna().tolist() == [True, *[False] * 8, True]
    saved = pd.read_csv(io.StringIO(history.to_csv(index=False)))
    for table in (history, saved):
        resumed = make(**options)
        resumed.tell(table)
        pd.testing.assert_frame_equal(resumed.history, history)
        assert resumed.ask() == optimizer.ask()


def test_a_result_settles_the_nearest_pending_row_even_if_rounded():
    optimizer = make()
    optimizer.tell(pending([{"x": 0.71234}, {"x": 0.71234, "c": 1}, {"x": 0.2}]))
    optimizer.tell([{"x": 0.71, "c": 1, "y": 5}, {"x": 0.4, "c": 0, "y": 6}])
    assert optimizer.history.fillna(-1).to_numpy().tolist() == [
        [0.71234, -1, -1],
        [0.71, 1, 5],
        [0.2, -1, -1],
        [0.4, 0, 6],
    ]


def test_a_level_of_none_is_not_taken_for_an_unknown_context():
    options = {"parameters": {"k": Categorical(["a", None])}, "contexts": {"c": Categorical([None, "b"])}}
    optimizer, resumed = make(**options), make(**options)
    optimizer.tell(pd.DataFrame({"k": ["a", None], "c": [None, "b"], "y": [1, 2]}))
    optimizer.tell([{"k": "a", "y": "failed"}, {"k": None, "c": None, "y": "failed"}])
    resumed.tell(optimizer.history)
    assert resumed.recommend().reference_weights == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"x": 0.5, "c": 0.5, "Y": 1}], "'y' is missing; give None"),
        ([{"x": 0.5, "c": 0.5, "y": math.nan}], "nan is not a finite number; give None"),
        (pd.DataFrame({"x": [0.5], "c": [None], "y": [1]}, index=["r7"]), "Row r7: 'c'"),
        (pd.DataFrame({"x": [0.5], "c": [0.5], "y": ["high"]}), "'high' is not a finite number"),
        (pd.DataFrame([[0.5, 0.5, 1, 2]], columns=["x", "c", "y", "y"]), "two columns named 'y'"),
        (({"x": 0.5, "c": 0.5, "y": 1} for _ in range(10**9)), "at most 5,000 rows"),
    ],
)
def test_rows_that_could_be_misread_are_refused_whole(rows, message):
    optimizer = make()
    with pytest.raises(ValueError, match=message):
        optimizer.tell(rows)
    assert optimizer.history.empty


@pytest.mark.parametrize("options", [{}, {"reference": LEVELS, "choose_context": True}], ids=["revealed", "chosen"])
def test_the_initial_design_spreads_out_and_goes_on_past_pending_rows(options):
    optimizer = make(**options)
    first = optimizer.ask(4)
    optimizer.tell(pending(first))
    assert sorted(int(8 * row["x"]) for row in first + optimizer.ask(4)) == list(range(8))


def test_pending_rows_with_no_context_count_as_explored_and_leave_the_recommendation_alone():
    optimizer = make(outcomes_count=False)
    optimizer.tell([{"x": x, "c": 0.5, "y": math.sin(40 * x)} for x in (0.4, 0.43, 0.46, 0.5, 0.54, 0.57, 0.6)])
    before, [first] = optimizer.recommend(), optimizer.ask()
    optimizer.tell(pending([first]))
    assert abs(optimizer.ask()[0]["x"] - first["x"]) > 0.03
    assert optimizer.recommend() == before


def test_pending_and_failed_experiments_are_not_suggested_while_the_space_lasts():
    optimizer = make(parameters={"x": Integer(0, 1)}, reference=LEVELS[:2], choose_context=True, n_initial=2)
    optimizer.tell([{"x": x, "c": 0.0, "y": x} for x in (0, 1)])
    optimizer.tell(
        [{"x": 1, "c": 0.25, "y": "Failed"}, {"x": 0, "c": 0.251, "y": None}, {"x": 1, "c": 0, "y": "failed"}]
    )
    assert sorted((row["x"], row["c"]) for row in optimizer.ask(2)) == [(0, 0), (1, 0)]  # (1, 0) has also worked
    optimizer.tell(pending(optimizer.ask(2)))
    with pytest.raises(ValueError, match="every one is pending or has failed"):
        optimizer.ask()


@pytest.mark.parametrize("maximize", [True, False])
def test_a_region_that_fails_is_left_although_the_outcome_improves_towards_it(maximize):
    optimizer, failures = make(maximize=maximize, refit_every=4), []
    for step in range(20):
        [row] = optimizer.ask()
        failures += [row["x"]] * (row["x"] > 0.6)
        outcome = "failed" if row["x"] > 0.6 else row["x"] * (1 if maximize else -1)
        optimizer.tell(row | LEVELS[step % 5] | {"y": outcome})
    assert len(failures) <= 8  # some four of them in the initial design
    result = optimizer.recommend()
    assert 0.5 < result.parameters["x"] < min(failures)
    assert abs(result.mean) == pytest.approx(result.parameters["x"], abs=0.01)  # the model holds no made-up outcome


def test_a_choice_that_only_ever_failed_is_not_recommended():
    optimizer = make(parameters={"k": Categorical(["a", "b"])})
    optimizer.tell([{"k": "a", "y": "failed"}, {"k": "b", "c": 0.5, "y": 3}])
    assert optimizer.recommend().parameters == {"k": "b"}


@pytest.mark.parametrize("reference", [None, [{"c": "dry"}, {"c": "wet"}]], ids=["observed", "listed"])
@pytest.mark.parametrize(("divergence", "moved"), [("tv", 0.25), ("chi2", 0)])
def test_a_level_never_observed_counts_for_the_divergences_that_reach_it(reference, divergence, moved):
    contexts = {"c": Categorical(["dry", "wet", "icy"])}
    optimizer = make(contexts=contexts, divergence=divergence, radius=0.5, reference=reference)
    optimizer.tell([{"x": x / 5, "c": c, "y": x + (c == "dry") / 9} for x in range(6) for c in ("dry", "wet")])
    result = optimizer.recommend()
    assert (result.contexts[2], result.reference_weights[2]) == ({"c": "icy"}, 0)
    assert result.weights[2] == pytest.approx(moved)


def test_a_context_outside_its_range_is_used_and_so_is_that_of_a_failure():
    optimizer = make(radius=0)
    optimizer.tell([{"x": x / 3, "c": c, "y": c} for x in range(4) for c in (0, 1, 1.5)])
    optimizer.tell([{"x": 0.5, "c": 1.5, "y": "failed"}] * 4)
    result = optimizer.recommend()
    assert result.outcomes == pytest.approx([0, 1, 1.5], abs=0.03)
    assert result.reference_weights == [0.25, 0.25, 0.5]


@pytest.mark.gpu
def test_a_campaign_on_a_gpu_matches_the_cpu(device):
    results = []
    for where in ("cpu", device):
        optimizer = make(device=where, constraints=[LinearConstraint({"x": 1}, at_most=0.7)])
        optimizer.tell([{"x": 0.1, "y": "failed"}, {"x": 0.4, "c": 0.5, "y": None}])
        assert len(optimizer.ask(2)) == 2
        optimizer.tell(grid_rows()[::2])
        results.append([optimizer.ask(2)[0]["x"], optimizer.sweep().values[0][0]])
    assert results[1] == pytest.approx(results[0], abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sweep_sets_the_robust_choice_against_the_best_on_average(sign):
    optimizer = make(maximize=sign > 0)
    optimizer.tell(grid_rows(lambda row: sign * two_peaks(row)))
    robust, average, sweep = optimizer.recommend(), optimizer.recommend(radius=0), optimizer.sweep()
    assert [row["x"] for row in sweep.decisions[:2]] == pytest.approx([0.75, 0.25], abs=0.02)
    assert sweep.decisions[0] == robust.parameters
    assert (sweep.radii[0], sweep.radii[-1]) == (0, 3)
    assert sweep.values[1][0] == pytest.approx(average.mean, abs=0.01)
    fragile = optimizer.assess(average.parameters)
    assert sign * fragile.mean > sign * robust.mean
    assert sign * fragile.value < sign * robust.value - 0.5
    assert optimizer.sweep([fragile.parameters], [1.0]).values == [[pytest.approx(fragile.value, abs=0.02)]]
