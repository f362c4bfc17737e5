"""Where ``ask`` spends experiments."""

import random
from collections import Counter

import pytest

from phidro import Categorical, Optimizer, Real
from tests.study.test_optimizer import LEVELS, make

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
