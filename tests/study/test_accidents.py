"""Failures that have nothing to do with the conditions count against no decision, and the others still do."""

from itertools import product

import numpy as np
import pytest

import phidro
from phidro import Categorical, Optimizer, Ordinal, Real

YIELDS = {"Pd": 88, "Ni": 66, "Cu": 50, "Fe": 35, "Co": 20}


def plates(fails, count=12):
    """Return the recommendations after full screens, whose wells fail with a chance that depends on the row."""
    studies = []
    for seed in range(count):
        rng, parameters = np.random.default_rng(seed), {"metal": Categorical(list(YIELDS)), "hours": Ordinal([1, 2, 4])}
        study = Optimizer(parameters, {"substrate": Categorical(range(5))}, "y", radius=0.5)
        for metal, hours, substrate in product(YIELDS, (1, 2, 4), range(5)):
            row, y = (
                {"metal": metal, "hours": hours, "substrate": substrate},
                YIELDS[metal] * hours**0.5 / 2 - substrate,
            )
            study.tell(row | {"y": "failed" if rng.random() < fails(row) else y + rng.normal()})
        studies.append(study)
    return phidro.recommend_each(studies)


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.35])
def test_wells_lost_at_random_leave_the_best_decision_and_give_their_rate(rate):
    choices = plates(lambda row: rate)
    assert sum(choice.parameters == {"metal": "Pd", "hours": 4} for choice in choices) >= 11
    assert np.mean([choice.failure_risk for choice in choices]) == pytest.approx(rate, abs=0.06)


def test_a_level_that_always_fails_is_avoided_among_accidents():
    choices = plates(lambda row: 1 if row["metal"] == "Pd" else 0.2, count=6)
    assert {choice.parameters["metal"] for choice in choices} == {"Ni"}
    assert np.mean([choice.failure_risk for choice in choices]) == pytest.approx(0.2, abs=0.07)


def test_a_lone_decision_that_always_fails_is_avoided_among_accidents():
    choices = plates(lambda row: 1 if (row["metal"], row["hours"]) == ("Pd", 4) else 0.25)
    assert {"metal": "Pd", "hours": 4} not in [choice.parameters for choice in choices]


def test_a_decision_that_always_fails_has_no_chance_of_being_best():
    study = Optimizer({"x": Real(0, 1, step=0.25)}, {"c": Categorical([0, 1])}, "y", radius=0.5)
    study.tell([{"x": x / 4, "c": c, "y": "failed" if x == 4 else x} for x in range(5) for c in (0, 1)])
    doomed = study.assess({"x": 1})
    assert (doomed.probability_best, doomed.failure_risk) == pytest.approx((0, 1), abs=0.3)
    assert doomed.leaders[1].parameters == {"x": 0.75}


def test_a_chosen_cell_that_was_lost_gets_one_more_try():
    lots = [{"lot": lot} for lot in range(3)]
    settings = {"radius": 0.5, "reference": lots, "choose_context": True}
    study = Optimizer({"metal": Categorical(list(YIELDS))}, {"lot": Categorical(range(3))}, "y", **settings)
    lost = [{"metal": "Pd", "lot": 0}, {"metal": "Ni", "lot": 1}, {"metal": "Fe", "lot": 2}]
    cells = [{"metal": metal} | lot for metal in YIELDS for lot in lots]
    study.tell([cell | {"y": "failed" if cell in lost else YIELDS[cell["metal"]] - cell["lot"]} for cell in cells])
    assert lost[0] in study.ask(6)
    study.tell(lost[0] | {"y": "failed"})
    assert lost[0] not in study.ask(6)


def test_accidents_do_not_move_a_real_optimum():
    studies = [Optimizer({"x": Real(0, 1)}, {"c": Categorical([0, 1])}, "y", radius=0.5) for _ in range(8)]
    for seed, study in enumerate(studies):
        for step, (x, luck) in enumerate(np.random.default_rng(seed).random((40, 2))):
            study.tell({"x": x, "c": step % 2, "y": "failed" if luck < 0.2 else -((x - 0.6) ** 2)})
    assert np.median([abs(choice.parameters["x"] - 0.6) for choice in phidro.recommend_each(studies)]) < 0.01


@pytest.mark.parametrize(("accidents", "tried_again"), [(4, True), (0, False)])
def test_a_level_whose_only_run_failed_is_tried_again_once_accidents_are_known_to_happen(accidents, tried_again):
    study = Optimizer({"metal": Categorical(list(YIELDS))}, {"c": Categorical([0, 1])}, "y", radius=0.5)
    others, yields = list(YIELDS)[1:], YIELDS | {"Cu": 66, "Fe": 66}
    study.tell([{"metal": m, "c": c, "y": yields[m] + c + 9 * k} for m, c, k in product(others, (0, 1), range(2))])
    study.tell([{"metal": m, "c": i % 2, "y": "failed"} for i, m in enumerate(["Pd", *others[:accidents]])])
    asked = []
    for step in range(6):
        asked += study.ask()
        study.tell(asked[-1] | {"c": step % 2, "y": yields[asked[-1]["metal"]] + 9 * (step % 3 == 0)})
    assert ({"metal": "Pd"} in asked) == tried_again
