"""Several outcomes, limits, targets, ranges and a known noise, on problems whose answers are worked out by hand."""

import math
import random

import numpy as np
import pandas as pd
import pytest

import phidro
from phidro import Categorical, Optimizer, Outcome, Real

# Under tv at radius 0.6, the weight of c = 1 is anything from 0.2 to 0.8.
BALL = {"divergence": "tv", "radius": 0.6, "reference": [{"c": 0}, {"c": 1}]}
NINE = np.linspace(0, 1, 9)
BEST = Outcome(goal="maximize")


def study(outcomes, measure, xs=NINE, **settings):
    optimizer = Optimizer({"x": Real(0, 1)}, {"c": Real(0, 1)}, outcomes, **BALL | settings)
    optimizer.tell([{"x": x, "c": c} | measure(x, c) for x in xs for c in (0, 1)])
    return optimizer


def run(optimizer, measure, rounds, size=1):
    world = random.Random(0)
    for _ in range(rounds):
        rows = [{"c": world.choice([0, 1])} | row for row in optimizer.ask(size)]
        optimizer.tell([row | measure(*(row[name] for name in (*optimizer.parameters, "c"))) for row in rows])


def test_each_limit_has_its_own_adversary():
    def measure(x, c):
        return {"yield": 100 * x, "impurity": 4 * x + 2 * c}

    def best(limit, goal="maximize"):
        return study({"yield": Outcome(goal=goal), "impurity": limit}, measure).recommend()

    choice = best(Outcome(at_most=4))  # the highest mean is 4 x + 1.6; the plain mean would allow 0.75
    assert choice.parameters["x"] == pytest.approx(0.6, abs=0.02)
    assert choice.probability_feasible > 0.85
    _, limit = choice.forecasts
    assert (limit.outcome, limit.kind, limit.chance) == ("impurity", "at_most", choice.probability_feasible)
    assert (limit.value, limit.mean) == pytest.approx(4 * choice.parameters["x"] + np.array([1.6, 1]), abs=0.02)
    assert best(Outcome(at_least=2, at_most=4), "minimize").parameters["x"] == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("chosen", [False, True])
def test_a_campaign_finds_the_best_decision_along_a_limit(chosen):
    def measure(u, v, c):
        return {"gain": u + v, "load": u**2 + v**2 + 0.25 * c}

    outcomes = {"gain": BEST, "load": Outcome(at_most=0.7)}
    optimizer = Optimizer(
        {"u": Real(0, 1), "v": Real(0, 1)}, {"c": Real(0, 1)}, outcomes, **BALL, choose_context=chosen
    )
    run(optimizer, measure, 11, size=2)
    u, v = optimizer.recommend().parameters.values()
    assert u**2 + v**2 <= 0.502
    assert u + v > 0.97  # the best is at (0.5, 0.5)
    assert chosen or optimizer.history["gain"][-6:].between(0.9, 1.1).sum() >= 4


def test_a_limit_that_nothing_meets_is_said():
    optimizer = study({"y": BEST, "z": Outcome(at_most=0.5)}, lambda x, c: {"y": x, "z": x + c})
    with pytest.warns(UserWarning, match="No decision is likely to meet the limits"):
        choice = optimizer.recommend()
    assert choice.probability_feasible < 0.05
    assert choice.parameters["x"] < 0.15  # the nearest to meeting it


def test_a_target_is_hit_in_the_worst_case():
    def measure(x, c):
        return {"pH": 4 + 4 * x + 2 * c}

    settings = {"reference": [({"c": 0}, 9), ({"c": 1}, 1)], "radius": 0.4}  # c = 1 has a weight of up to 0.3
    optimizer = study({"pH": Outcome(target=7)}, measure, xs=[0, 0.3, 1], **settings)
    run(optimizer, measure, 6)
    choice = optimizer.recommend()
    assert choice.parameters["x"] == pytest.approx(0.6, abs=0.01)
    assert choice.value == pytest.approx(math.sqrt(0.7 * 0.6**2 + 0.3 * 1.4**2), abs=0.02)
    assert optimizer.recommend(radius=0).parameters["x"] == pytest.approx(0.7, abs=0.01)


def test_the_frontier_is_that_of_the_worst_cases():
    cells = {"cheap": (2, 0, 1), "mid": (4, 0, 2.5), "dear": (8, 0, 3), "poor": (3, 0, 2.8), "lucky": (1, 9, 2.9)}
    outcomes = {"y": BEST, "cost": Outcome(goal="minimize")}
    optimizer = Optimizer({"k": Categorical(list(cells))}, {"c": Real(0, 1)}, outcomes, **BALL)
    optimizer.tell([{"k": k, "c": c, "y": a + b * c, "cost": p} for k, (a, b, p) in cells.items() for c in (0, 1) * 3])
    assert [each.parameters["k"] for each in optimizer.frontier()] == ["dear", "mid", "cheap"]
    assert [each.parameters["k"] for each in optimizer.frontier(radius=0)] == ["dear", "lucky", "mid", "cheap"]
    with pytest.raises(ValueError, match=r"call frontier\(\)"):
        optimizer.recommend()


def test_a_campaign_spreads_over_a_concave_frontier_within_a_limit():
    def measure(u, v, c):
        return {"a": u**2 - (v - 0.3) ** 2, "b": u + (v - 0.3) ** 2, "heat": u + 0.25 * c}

    outcomes = {"a": BEST, "b": Outcome(goal="minimize"), "heat": Outcome(at_most=1)}
    optimizer = Optimizer({"u": Real(0, 1), "v": Real(0, 1)}, {"c": Real(0, 1)}, outcomes, **BALL)
    run(optimizer, measure, 6, size=4)
    front = pd.DataFrame([choice.parameters for choice in optimizer.frontier()])
    assert front["u"].is_monotonic_decreasing
    assert 0.76 < front["u"].max() <= 0.805
    assert front["u"].min() < 0.1
    assert front["u"].diff().abs().max() < 0.3
    assert (front["v"] - 0.3).abs().median() < 0.05


def test_a_row_may_lack_some_outcomes_and_the_history_is_still_the_whole_state():
    outcomes = {"y": BEST, "z": Outcome(at_most=1.4), "note": Outcome()}
    optimizer = study(outcomes, lambda x, c: {"y": x})
    assert len(optimizer.ask(2)) == 2
    with pytest.raises(ValueError, match="must have 'z'"):
        optimizer.recommend()
    optimizer.tell([{"x": x / 4, "c": c, "z": x / 4 + c} for x in range(5) for c in (0, 1)])
    optimizer.tell([{"x": 0.1, "y": None}])
    choice = optimizer.recommend()
    assert (choice.parameters["x"], choice.failure_risk) == (pytest.approx(0.6, abs=0.03), 0)
    twin = study(outcomes, None, xs=[])
    twin.tell(optimizer.history)
    assert twin.ask() == optimizer.ask()


def test_a_failure_counts_although_another_outcome_has_a_number():
    def measure(x, c):
        return {"y": "failed" if x > 0.7 else x, "z": x, "cost": 3 * x}

    for z in (Outcome(), Outcome(at_most=2)):
        optimizer = study({"y": BEST, "z": z, "cost": Outcome()}, measure)
        assert 0.55 < optimizer.recommend().parameters["x"] < 0.7
        assert optimizer.assess({"x": 1}).failure_risk > 0.9


def test_a_row_is_completed_later_and_is_not_asked_for_meanwhile():
    outcomes = {"y": BEST, "z": Outcome(at_most=2), "cost": Outcome()}
    optimizer = study(outcomes, lambda x, c: {"y": math.sin(9 * x) + c, "z": x}, [0, 0.3, 0.6, 1], choose_context=True)
    [first] = optimizer.ask()
    optimizer.tell(first | {"cost": 7})
    optimizer.tell(first | {"z": 0.5})
    [second] = optimizer.ask()
    assert abs(second["x"] - first["x"]) > 0.01 or second["c"] != first["c"]
    optimizer.tell(whole := first | {"y": 1.0, "z": 0.5, "cost": 7})
    assert optimizer.history[8:].to_dict("records") == [whole]
    optimizer.tell(whole)
    assert len(optimizer.history) == 10  # a replicate


def test_no_gain_is_given_while_the_results_cannot_show_it():
    assert study({"y": BEST}, lambda x, c: {"y": 0}).recommend().possible_gain is None
    assert study({"y": BEST}, lambda x, c: {"y": x}, [0, 1]).recommend().possible_gain is None
    with pytest.warns(UserWarning, match="No decision is likely"):
        choice = study({"y": BEST, "z": Outcome(at_most=-1)}, lambda x, c: {"y": x, "z": x}).recommend()
    assert choice.possible_gain is None
    assert max(each.probability_feasible for each in choice.leaders) < 0.01


def listed(outcomes, measure):
    optimizer = Optimizer({"k": Categorical([0, 1, 2])}, {"c": Real(0, 1)}, outcomes, **BALL)
    optimizer.tell([{"k": k, "c": c} | measure(k, c) for k in range(3) for c in (0, 1)] * 2)
    return optimizer


def test_a_frontier_with_no_feasible_or_safe_decision_has_the_nearest():
    outcomes = {"y": BEST, "w": BEST, "z": Outcome(at_most=-5)}
    with pytest.warns(UserWarning, match="No decision is likely"):
        [nearest] = listed(outcomes, lambda k, c: {"y": k, "w": -k, "z": k}).frontier()
    assert nearest.parameters == {"k": 0}
    failing = listed({"y": BEST, "w": BEST}, lambda k, c: {"y": "failed" if k == 2 else k, "w": -k})
    assert [each.failure_risk > 0.9 for each in failing.frontier(fixed={"k": 2})] == [True]


def test_decisions_at_the_end_of_a_range_share_the_chance_of_being_best():
    choice = listed({"y": Outcome(high=100, noise=0.1)}, lambda k, c: {"y": 104 if k else 50}).recommend()
    assert [each.probability_best for each in choice.leaders] == pytest.approx([0.5, 0.5, 0], abs=0.05)


def test_a_fixed_context_far_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="fixed 'c' is 80, far outside its range"):
        study({"y": BEST}, lambda x, c: {"y": x}).ask(fixed={"c": 80})


def test_no_prediction_leaves_the_range_but_a_measurement_may():
    def measure(x, c):
        return {"y": 103 / (1 + math.exp(8 - 20 * x)) + 7 * (x == 1) * c}

    free, bounded = (study({"y": outcome}, measure) for outcome in (BEST, Outcome(low=0, high=100)))
    assert free.recommend().value > 100
    for choice in (bounded.recommend(), bounded.assess({"x": 0})):
        numbers = [
            choice.value,
            *choice.interval,
            *choice.mean_interval,
            *choice.outcomes,
            *choice.leaders[-1].interval,
        ]
        assert 0 <= min(numbers) <= max(numbers) <= 100
    assert np.max(bounded.sweep().values) <= 100
    assert bounded.history["y"].max() > 109
    assert 17 not in choice.suspects
    bounded.tell([{"x": 0.9, "c": 0, "y": 128}])
    assert 18 in bounded.recommend().suspects


def test_a_known_noise_decides_whether_one_high_result_is_believed():
    def best(noise):
        optimizer = Optimizer(
            {"k": Categorical(list("abcd"))}, {"c": Real(0, 1)}, {"y": Outcome(noise=noise)}, radius=0
        )
        rows = [("a", 12), *[("b", 10 + d) for d in (-0.1, 0.1) * 8], *[(k, 2 + d) for k in "cd" for d in (0, 0.1) * 4]]
        optimizer.tell([{"k": k, "c": 0, "y": y} for k, y in rows])
        return optimizer.recommend()

    exact, noisy = best(0.1), best(6)
    assert (exact.parameters, noisy.parameters) == ({"k": "a"}, {"k": "b"})
    assert np.ptp(noisy.interval) == pytest.approx(2 * 1.96 * 6 / 4, rel=0.25)


def test_satisficing_finds_the_decision_that_keeps_a_value_furthest():
    # At tv radius r, the worst case is 10 - 4 x² - 4 (1 - x) r.
    optimizer = study("y", lambda x, c: {"y": 10 - 4 * x**2 + (1 - x) * 8 * (0.5 - c)})
    choice = optimizer.recommend(at_least=8)  # r = (2 - 4 x²) / (4 - 4 x) is largest at x = 1 - 1 / sqrt(2)
    assert choice.parameters["x"] == pytest.approx(1 - 0.5**0.5, abs=0.03)
    assert (choice.radius, choice.value) == pytest.approx((2 - 2**0.5, 8), abs=0.01)
    assert optimizer.recommend(at_least=0).radius == math.inf
    with pytest.raises(ValueError, match="even at radius 0"):
        optimizer.recommend(at_least=11)
    cost = study("y", lambda x, c: {"y": 4 * x**2 + (1 - x) * 8 * (0.5 - c)}, maximize=False)
    assert cost.recommend(at_most=2).radius == pytest.approx(choice.radius, abs=0.02)
    with pytest.raises(ValueError, match="at_most"):
        cost.recommend(at_least=2)


def test_leaders_share_the_chance_of_being_best_and_the_possible_gain_is_that_of_two_means():
    truth = {"a": 5, "b": 5, "c": 0, "d": 1}
    optimizer = Optimizer({"k": Categorical(list(truth))}, {"c": Real(0, 1)}, {"y": Outcome(noise=1)}, radius=0)
    for copies in (2, 16):
        optimizer.tell([{"k": k, "c": 0, "y": y + d} for k, y in truth.items() for d in (-1, 1) * copies])
        choice = optimizer.recommend()
        first, second, *rest = choice.leaders
        assert {first.parameters["k"], second.parameters["k"]} == {"a", "b"}
        assert (choice.probability_best, second.probability_best) == pytest.approx((0.5, 0.5), abs=0.07)
        assert sum(each.probability_best for each in rest) < 0.01
        # The difference of two equal means of n results each has the standard deviation sqrt(2 / n).
        assert choice.possible_gain == pytest.approx(1.645 * math.sqrt(2 / choice.runs), rel=0.25)
    assert (choice.runs, optimizer.assess({"k": "c"}).possible_gain) == (36, pytest.approx(5.4, abs=0.3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Outcome(goal="max"), "'maximize' or 'minimize'"),
        (lambda: Outcome(goal="maximize", target=1), "not both"),
        (lambda: Outcome(at_least=2, at_most=1), "at_least < at_most"),
        (lambda: Outcome(target=101, high=100), "between its low and high"),
        (lambda: Outcome(noise=-1), ">= 0"),
        (lambda: study({"y": Outcome(at_most=1), "z": Outcome()}, None, []), "at least one outcome a goal"),
        (lambda: study({"y": BEST}, None, [], maximize=False), "its own goal"),
        (lambda: study({"y": "maximize"}, None, []), "give a phidro.Outcome"),
        (
            lambda: study({"y": BEST, "z": BEST}, None, [], method=phidro.Method(acquisition=print)),
            "default acquisition",
        ),
        (lambda: study({"y": BEST, "z": BEST}, lambda x, c: {"w": 1}), "'y' or 'z' is missing"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
