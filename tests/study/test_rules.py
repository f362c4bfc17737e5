"""The two default rules, and the figures of an answer where nothing has been run."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch

from phidro import Categorical, Optimizer, Outcome, Real, ask_each, recommend_each
from phidro.criteria import gaps, overtaking

UNIT, LOTS = Real(0, 1), [{"lot": 0}, {"lot": 1}]


def studies(count, outcome="y", parameters=None, **options):
    parameters, contexts = parameters or {"u": UNIT, "v": UNIT}, {"lot": Categorical([0, 1])}
    settings = {"radius": 0.25, "reference": LOTS, "refit_every": 2} | options
    return [Optimizer(parameters, contexts, outcome, seed=seed, **settings) for seed in range(count)]


def play(optimizers, measure, plates):
    for size in plates:
        for optimizer, rows in zip(optimizers, ask_each(optimizers, size), strict=True):
            rows = [{"lot": i % 2} | row for i, row in enumerate(rows, len(optimizer.history))]
            optimizer.tell([row | measure(**row) for row in rows])
    return optimizers


def two_peaks(u, v, lot):
    broad, narrow = (u - 0.7) ** 2 + (v - 0.3) ** 2, (u - 0.2) ** 2 + (v - 0.8) ** 2
    return {"y": math.exp(-broad / 0.14) + 1.25 * math.exp(-narrow / 0.03) - 0.05 * lot}


def regrets(choices):
    top = two_peaks(0.2, 0.8, 0)["y"]
    return np.array([top - two_peaks(**choice.parameters, lot=0)["y"] for choice in choices])


@pytest.mark.parametrize(("lead", "spread"), [(-1.0, 0.5), (0.0, 2.0), (0.7, 1.0)])
def test_overtaking_is_the_expected_gain_from_a_new_leader(lead, spread):
    truth = scipy.integrate.quad(lambda z: (lead + spread * z) * scipy.stats.norm.pdf(z), -lead / spread, np.inf)[0]
    found = overtaking(*torch.tensor([lead, spread], dtype=torch.float64)).item()
    assert found == pytest.approx(truth - max(lead, 0), abs=1e-9)


def test_a_gap_is_the_length_of_the_empty_interval_around_a_decision():
    tried, x = torch.tensor([[[0.1], [0.7]]]).double(), torch.tensor([[[0.1], [0.4], [0.6], [1.0]]]).double()
    found = gaps(x, tried, torch.linspace(0, 1, 1001).double()[None, :, None])
    assert found[0].tolist() == pytest.approx([0, 0.6, 0.2, 0.3], abs=2e-3)


def test_outcomes_count_by_default_only_if_the_world_sets_the_contexts():
    counts = [studies(1, choose_context=chosen)[0].state().outcomes_count for chosen in (False, True)]
    alone = Optimizer({"u": UNIT}, {}, "y", radius=0.25, input_noise={"u": 0.1})
    assert [*counts, alone.state().outcomes_count] == [True, False, False]
    with pytest.raises(ValueError, match="outcomes_count must be True or False"):
        studies(1, outcomes_count="no")


def test_each_rule_wins_by_its_own_measure_and_a_missed_peak_is_within_the_gain():
    live, lab = (play(studies(8, outcomes_count=flag), two_peaks, [8] + [4] * 8) for flag in (True, False))
    earned = [np.mean([each.history["y"][8:].mean() for each in kind]) for kind in (live, lab)]
    assert earned[0] > earned[1] + 0.2
    assert (regrets(recommend_each(lab)) < 0.05).sum() >= 7
    missed = regrets(choices := recommend_each(live))
    assert (missed > 0.2).any()
    assert (missed <= [choice.possible_gain for choice in choices]).all()


def test_the_possible_gain_vanishes_once_no_gap_is_left():
    [sparse], [dense] = studies(1, parameters={"u": UNIT}), studies(1, parameters={"u": UNIT})
    for optimizer, points in (sparse, np.linspace(0, 0.5, 40)), (dense, np.linspace(0, 1, 80)):
        optimizer.tell([{"u": u, "lot": i % 2, "y": -(abs(u - 0.25) ** 2)} for i, u in enumerate(points)])
    open_, settled = sparse.recommend(), dense.recommend()
    assert open_.possible_gain > 20 * settled.possible_gain
    assert open_.probability_best < 0.8 < 0.9 < settled.probability_best


@pytest.mark.parametrize("counting", [True, False])
def test_both_rules_find_the_lightest_part_under_a_steep_limit(counting):
    def measure(a, b, lot):
        return {"mass": a + b, "stress": (1 + 0.3 * lot) * (2 / a + 1 / b)}

    outcomes, sizes = {"mass": Outcome(goal="minimize"), "stress": Outcome(at_most=2)}, Real(0.25, 8)
    optimizers = play(studies(4, outcomes, {"a": sizes, "b": sizes}, outcomes_count=counting), measure, [8] + [3] * 8)
    found = [measure(**choice.parameters, lot=0.75) for choice in recommend_each(optimizers)]
    least = 1.225 * (1 + 2**0.5) ** 2 / 2
    assert max(each["stress"] for each in found) < 2.02
    assert np.median([each["mass"] for each in found]) < 1.15 * least
    if counting:  # a live system keeps to the safe side
        assert np.mean([each.history["stress"][-12:].mean() for each in optimizers]) < 2


def test_a_skewed_table_that_is_measured_in_full_leaves_no_doubt():
    random, cells = np.random.default_rng(0), [(k, c) for k in range(3) for c in range(60)]
    rows = [{"k": k, "c": c, "y": math.exp(1.2 * (k == 1) + (1 + 0.5 * k) * random.normal())} for k, c in cells]
    optimizer = Optimizer({"k": Categorical(range(3))}, {"c": Categorical(range(60))}, "y", radius=0.5)
    optimizer.tell(rows)
    choice = optimizer.recommend()
    assert choice.parameters == {"k": 1}
    assert choice.probability_best > 0.8
    assert choice.interval[0] > 0


def test_the_knowledge_gradient_spreads_a_batch_along_the_front_of_two_goals():
    def measure(u, v, lot):
        return {"p": u - (v - 0.6) ** 2 - 0.1 * lot, "q": -(u**2) - (v - 0.6) ** 2}

    goals = dict.fromkeys("pq", Outcome(goal="maximize"))
    [optimizer] = play(studies(1, goals, choose_context=True), measure, [8, 6, 6])
    front = np.array([list(choice.parameters.values()) for choice in optimizer.frontier()])
    assert front[:, 1] == pytest.approx(0.6, abs=0.1)
    assert np.diff(np.sort(np.r_[0, front[:, 0], 1])).max() < 0.25
    assert np.ptp(optimizer.history["u"][-6:]) > 0.4


@pytest.mark.parametrize("outcome", [Outcome(goal="maximize", high=100), Outcome(target=99.5)])
def test_the_possible_gain_is_never_more_than_is_possible(outcome):
    [optimizer], grid = studies(1, {"y": outcome}), [(u, v) for u in (0, 0.5, 1) for v in (0, 0.5, 1)]
    rows = [{"u": u, "v": v, "y": 99.5 - 80 * ((u - 0.5) ** 2 + (v - 0.5) ** 2)} for u, v in grid]
    optimizer.tell([row | lot for row in rows for lot in LOTS])
    assert optimizer.recommend().possible_gain < 5


def test_no_peak_hides_beyond_a_limit_among_failures_or_beside_a_rounded_level():
    outcomes, points = {"y": Outcome(goal="maximize"), "load": Outcome(at_most=0.3)}, np.linspace(0, 1, 15)
    [limited], [failing] = studies(1, outcomes, {"u": UNIT}), studies(1, parameters={"u": UNIT})
    [ladder] = studies(1, parameters={"u": Real(0, 1, step=0.25)})
    limited.tell([{"u": u, "y": math.exp(7 * u), "load": u} | lot for u in points for lot in LOTS])
    failing.tell([{"u": u, "y": -((u - 0.3) ** 2) if u < 0.6 else "failed"} | lot for u in points for lot in LOTS])
    ladder.tell([{"u": u / 4 - 0.002 * (u > 0), "y": -((u / 4 - 0.5) ** 2)} | lot for u in range(5) for lot in LOTS])
    assert limited.recommend().possible_gain < 1
    assert failing.recommend().probability_best > 0.9
    assert ladder.recommend().probability_best > 0.95


def test_a_live_system_tries_the_levels_that_might_meet_a_limit():
    def measure(k, lot):
        return {"y": k - 0.1 * lot, "load": 0.3 * (k % 4)}

    outcomes = {"y": Outcome(goal="maximize"), "load": Outcome(at_most=0.1)}
    optimizers = play(studies(4, outcomes, {"k": Categorical(range(12))}), measure, [6] + [1] * 22)
    assert [choice.parameters["k"] for choice in recommend_each(optimizers)] == [8] * 4


def test_a_limit_on_an_outcome_that_spans_decades_is_met_closely():
    outcomes = {"y": Outcome(goal="maximize"), "wear": Outcome(at_most=math.exp(3))}
    optimizers = studies(4, outcomes)
    for seed, optimizer in enumerate(optimizers):
        points = enumerate(scipy.stats.qmc.Sobol(2, seed=seed).random(16))
        optimizer.tell(
            [{"u": u, "v": v, "lot": i % 2, "y": u + v, "wear": math.exp(6 * u + 4.5 * v)} for i, (u, v) in points]
        )
    found = np.array([list(choice.parameters.values()) for choice in recommend_each(optimizers)])
    assert (found @ [6, 4.5]).max() < 3.1
    assert np.median(found.sum(1)) > 0.45  # of at most 2/3


@pytest.mark.parametrize("counting", [True, False])
def test_a_context_that_is_only_predicted_to_be_good_gets_run(counting):
    settings = {"reference": [{"c": c} for c in range(4)], "choose_context": True, "outcomes_count": counting}
    optimizer = Optimizer({"u": UNIT}, {"c": Categorical(range(4))}, "y", radius=math.inf, **settings)
    optimizer.tell([{"u": u, "c": c, "y": c - 4 * (u - 0.5) ** 2} for u in np.linspace(0, 1, 7) for c in range(3)])
    assert 3 in [row["c"] for row in optimizer.ask(4)]
