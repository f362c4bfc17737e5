"""Where ``ask`` spends experiments."""

import math
import random
from collections import Counter

import pytest
from botorch.models import SingleTaskGP

import phidro
from phidro import Categorical, Optimizer, Real
from phidro.criteria import overtaking
from tests.study.test_optimizer import LEVELS, drive, make

LOTS = {"c": Categorical(["a", "b"])}


@pytest.mark.parametrize("outcome", [lambda row: 0.0, lambda row: float(row["c"] == "a")], ids=["zero", "by lot"])
def test_outcomes_that_say_nothing_about_the_decision_keep_the_search_spreading(outcome):
    optimizer = make(parameters={"u": Real(0, 1), "v": Real(0, 1)}, contexts=LOTS)
    for step in range(32):
        row = optimizer.ask()[0] | {"c": "ab"[step % 2]}
        optimizer.tell(row | {"y": outcome(row)})
    assert len({(int(3 * u), int(3 * v)) for u, v in optimizer.history[["u", "v"]][8:].to_numpy()}) == 9


def test_flat_outcomes_do_not_send_the_search_where_runs_fail():
    optimizer = make()
    optimizer.tell([{"x": i / 39, "c": i % 2, "y": 0 if i <= 7 else "failed"} for i in range(40)])
    assert max(row["x"] for row in optimizer.ask(10)) < 0.21


def test_when_the_world_sets_the_contexts_leaders_are_repeated_and_the_hopeless_left_out():
    draw, optimizer = random.Random(0), make(parameters={"k": Categorical(range(24))}, contexts=LOTS)
    quality = [80, 78, 75, *(draw.uniform(20, 50) for _ in range(20)), 0]
    optimizer.tell([{"k": k, "c": c, "y": draw.gauss(quality[k], 5)} for k in range(24) for c in "ab"])
    counts = Counter(row["k"] for row in optimizer.ask(24))
    assert counts[23] == 0
    assert counts[0] + counts[1] + counts[2] >= 16
    assert len(counts) > 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("step", [24, 1])
def test_a_first_plate_covers_every_level_of_every_context(seed, step):
    contexts = {"c": Categorical(range(15)), "d": Categorical(range(4))}
    reference = [({"c": c, "d": d}, 30 if c == 0 else 1) for c in range(15) for d in range(4)]
    optimizer = make(contexts=contexts, reference=reference, choose_context=True, seed=seed)
    for _ in range(24 // step):
        optimizer.tell([row | {"y": None} for row in optimizer.ask(step)])
    assert (optimizer.history["c"].nunique(), optimizer.history["d"].nunique()) == (15, 4)
    assert (optimizer.history["c"] == 0).sum() == 10  # the rest follow the weights


def campaign(steps, noise, first=()):
    draw, reference = random.Random(0), [{"c": c} for c in range(3)]
    levels = [{name: Categorical(range(n))} for name, n in [("k", 6), ("c", 3)]]
    optimizer = Optimizer(*levels, "y", radius=0.5, reference=reference, choose_context=True)
    for step in range(steps):
        row = first[step] if step < len(first) else optimizer.ask()[0]
        optimizer.tell(row | {"y": 10 * row["k"] + row["c"] + draw.gauss(0, noise)})
    return [*zip(optimizer.history["k"], optimizer.history["c"], strict=True)]


def test_once_replicates_agree_no_finished_cell_is_repeated():
    assert len(set(campaign(19, noise=0, first=[{"k": 5, "c": 0}] * 2))) == 18
    with pytest.raises(ValueError, match="known exactly"):
        campaign(20, noise=0, first=[{"k": 5, "c": 0}] * 2)


def test_a_noisy_leader_is_repeated_once_that_is_all_there_is_to_learn():
    counts = Counter(k for k, _ in campaign(30, noise=2))
    assert counts[5] >= 9  # three times in each context
    assert counts[5] + counts[4] >= 16


def test_a_context_in_which_runs_fail_is_not_chosen():
    optimizer = make(reference=LEVELS, choose_context=True)
    rows = [{"x": x / 4, **context} for x in range(5) for context in LEVELS]
    optimizer.tell([row | {"y": "failed" if row["c"] == 1 else row["x"] * (1 - row["x"])} for row in rows])
    assert all(row["c"] < 1 for row in optimizer.ask(6))


def two_close_rivals(**options):
    """0 and 1 are near the same, and only context 2 has not told them apart. Context 0 is the least known overall."""
    reference = [({"c": c}, 0.01 if c == 0 else 1) for c in range(4)]
    levels = [{name: Categorical(range(n))} for name, n in [("k", 5), ("c", 4)]]
    optimizer = Optimizer(*levels, "y", radius=0.1, reference=reference, choose_context=True, **options)
    cells = [(k, c) for k in range(5) for c in (1, 2, 3) if k > 1 or c != 2] + [(4, 1)]
    optimizer.tell([{"k": k, "c": c, "y": [10, 10, 2, 1, 0][k] + math.sin(7 * k * c + c)} for k, c in cells])
    return optimizer


def test_the_default_runs_the_cells_that_decide_between_the_leaders():
    assert {(row["k"], row["c"]) for row in two_close_rivals().ask(2)} == {(0, 2), (1, 2)}


@pytest.mark.parametrize(
    ("parts", "looks_ahead"),
    [
        ({}, True),
        ({"model": lambda inputs, outcomes, d_x: SingleTaskGP(inputs, outcomes)}, True),
        ({"acquisition": phidro.RobustAverageConfidenceBound}, False),
        ({"context": lambda model, ball, x: ball.weights}, False),
    ],
)
def test_a_method_with_its_own_acquisition_or_context_never_looks_ahead(parts, looks_ahead, monkeypatch):
    calls = []
    monkeypatch.setattr("phidro.policy.rules.overtaking", lambda *arguments: calls.append(1) or overtaking(*arguments))
    two_close_rivals(method=phidro.Method(**parts)).ask(2)
    assert bool(calls) == looks_ahead


def test_a_look_ahead_keeps_the_constraints_and_finds_the_best_mixture():
    parameters = {name: Real(0, 1) for name in "uvw"} | {"k": Categorical(["a", "b"])}
    whole = phidro.LinearConstraint(dict.fromkeys("uvw", 1), equals=1)
    optimizer = make(parameters=parameters, constraints=[whole], reference=LEVELS, choose_context=True, refit_every=4)
    for _ in range(8):
        rows = optimizer.ask(4)
        assert [row["u"] + row["v"] + row["w"] for row in rows] == pytest.approx([1] * 4, abs=1e-9)
        optimizer.tell([r | {"y": r["c"] - (r["u"] - 0.5) ** 2 - (r["v"] - 0.2) ** 2 - (r["k"] == "a")} for r in rows])
    best = optimizer.recommend().parameters
    assert (best["k"], best["u"], best["v"]) == ("b", pytest.approx(0.5, abs=0.05), pytest.approx(0.2, abs=0.05))


@pytest.mark.parametrize("levels", [["A", "B"], ["A"]])
def test_with_no_rival_in_sight_experiments_still_go_to_contexts_that_matter(levels):
    draw, reference = random.Random(0), [({"c": c / 39}, 1 if c >= 20 else 1e-6) for c in range(40)]
    optimizer = make(parameters={"k": Categorical(levels)}, reference=reference, choose_context=True, radius=0.1)
    rows = [{"k": k, "c": c / 39} for k in levels for c in range(0, 40, 3)]
    optimizer.tell(
        [row | {"y": 100 * (row["k"] == "A") + math.sin(9 * row["c"]) + draw.gauss(0, 0.05)} for row in rows]
    )
    assert all(row["c"] > 0.45 for row in optimizer.ask(6))


def test_a_look_ahead_stays_out_of_a_region_that_is_known_to_fail():
    optimizer = make(reference=LEVELS, choose_context=True)
    rows = [{"x": i / 10, "c": i % 5 / 4} for i in range(11)]
    optimizer.tell([row | {"y": "failed" if row["x"] > 0.6 else row["x"] * (1 + row["c"])} for row in rows])
    assert max(row["x"] for row in optimizer.ask(12)) < 0.7


def test_a_long_list_of_contexts_is_searched_without_their_whole_covariance(monkeypatch):
    monkeypatch.setattr("phidro.gp.batched.BatchedGP._whole_prior", None)
    draw, optimizer = random.Random(0), make(reference=[{"c": c / 5000} for c in range(5000)])
    optimizer.tell([{"x": (x := draw.random()), "c": (c := draw.random()), "y": c - abs(x - 0.4)} for _ in range(60)])
    assert optimizer.ask()[0]["x"] == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_context_that_first_looks_good_is_run_again(seed):
    reference = [({"c": 0.1}, 9), ({"c": 0.9}, 1)]
    optimizer = make(parameters={"x": Real(-0.5, 1.5)}, reference=reference, choose_context=True, seed=seed)
    drive(optimizer, lambda row: -((row["x"] - row["c"]) ** 2), 16)
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.42, abs=0.02)  # the rare one has a share of 40%
