"""Problems with limits and several goals, the landscapes, and the two kinds of user."""

import math
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
import pytest
import torch

from phidro import Integer, Outcome, Real
from phidro.bench import Config, Problem, load_config, trial
from phidro.bench.environment import environment_of
from phidro.bench.fingerprint import of_values
from phidro.bench.folder import ResultFolder
from phidro.bench.landscapes import FAMILIES
from phidro.bench.lookup import find_problem
from tests.bench.test_runner import invoke, results, run

MORE, LESS = Outcome(goal="maximize"), Outcome(goal="minimize")
ONE_STEP = {"seeds": 1, "steps": 1, "initial": 4}


def problem(kind=None, **outcomes):
    """Every outcome is x + c, and c is -1 or 1. So at a tv radius of 0.2, its worst case is x - 0.2 or x + 0.2."""
    parameters, reference = {"x": kind or Real(0, 4)}, [{"c": -1}, {"c": 1}]
    function = lambda x, c: torch.cat([x + c] * len(outcomes), -1)  # noqa: E731
    return Problem(parameters, {"c": Real(-1, 1)}, function, reference, outcome=outcomes)


def truth_of(problem):
    config = Config(problems=["any"], methods=["phidro"], divergence="tv", radius=0.2, **ONE_STEP)
    return environment_of(problem, config).truth([])


def answers(*sets):
    return [[{"x": x} for x in each] for each in sets]


@pytest.mark.parametrize(
    ("goal", "limit", "optimum", "inside", "outside", "regret"),
    [(MORE, Outcome(at_most=3), 2.6, 2.3, 2.9, 2.8), (LESS, Outcome(at_least=1), -1.4, 1.7, 1.1, 2.8)],
)
def test_a_decision_that_breaks_a_limit_is_worth_the_least(goal, limit, optimum, inside, outside, regret):
    truth = truth_of(problem(b=limit, a=goal))
    assert truth.optimum == pytest.approx(optimum)
    assert truth.judge(answers([inside], [outside])) == pytest.approx([0.5, regret], abs=0.005)


def test_a_target_is_judged_by_the_worst_root_mean_square_distance():
    truth = truth_of(problem(a=Outcome(target=2)))
    assert truth.values([{"x": 2}, {"x": 3}]).tolist() == pytest.approx([-1, -math.sqrt(0.6 * 4)])


def test_a_frontier_loses_the_hypervolume_that_its_feasible_members_leave_out():
    # The feasible x are 0, 1 and 2. From the reference point, x covers (x + 0.2) by (2.2 - x).
    truth = truth_of(problem(Integer(0, 4), a=MORE, b=LESS, limit=Outcome(at_most=3)))
    assert truth.optimum == pytest.approx(whole := 0.2 * 2.2 + 1.2 + 0.2)
    regrets = truth.judge(answers([0, 1, 2], [1], [1, 3], [0, 2], [4]))
    assert regrets == pytest.approx([0, whole - 1.44, whole - 1.44, whole - 0.84, whole], abs=1e-12)
    assert truth.random_regret == pytest.approx(whole - (0.44 + 1.44 + 0.44) / 5)


def test_the_search_finds_a_continuous_front_and_goals_that_agree_still_have_regret():
    assert truth_of(problem(a=MORE, b=LESS)).optimum == pytest.approx(4.4**2 - 4**2 / 2, rel=1e-3)
    agreeing = truth_of(problem(Integer(0, 4), a=MORE, b=MORE))
    assert agreeing.judge(answers([4], [0])) == pytest.approx([0, 0.4**2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: truth_of(problem(a=MORE, b=Outcome(at_least=9))).optimum, "meets the problem's limits"),
        (lambda: truth_of(problem(a=MORE, b=LESS, d=Outcome(at_least=9))).optimum, "meets the problem's limits"),
        (lambda: truth_of(replace(problem(a=MORE), outcome={"a": MORE, "b": LESS})).optimum, r"shape \(1024, 2, 2\)"),
        (lambda: replace(problem(a=MORE, b=LESS), starts=[{"x": 1}]), "one goal"),
        (lambda: problem(**dict.fromkeys("abdef", MORE)), "at most 4 goals"),
        (lambda: find_problem("peaks_0"), "from 1 to 20"),
        (lambda: find_problem("peaks_21"), "from 1 to 20"),
        (lambda: find_problem("peak_3"), "did you mean 'peaks_3'"),
        (lambda: find_problem("peaks"), "did you mean 'peaks_2'"),
    ],
)
def test_a_problem_that_cannot_be_scored_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_another_limit_makes_another_problem():
    assert len({of_values(problem(a=MORE, b=Outcome(at_most=limit))) for limit in (1, 1.0, 2)}) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_decisions_that_differ_and_meet_its_limits(family):
    for d in (1, 20):
        goals, feasible = truth_of(find_problem(f"{family}_{d}")).worst_cases(
            [{f"x{i + 1}": x for i, x in enumerate(row)} for row in torch.quasirandom.SobolEngine(d).draw(128).tolist()]
        )
        assert (goals.std(0) > 0.01).all()
        assert 0 < feasible.sum() < 128 or not FAMILIES[family][1]


def test_the_suite_plays_both_users_on_limits_and_goals_without_assessing(tmp_path):
    methods = [each.model_dump(exclude_none=True) for each in load_config("suite").methods]
    settings = ONE_STEP | {"problems": ["steep_limit_1", "two_goals_1"], "methods": methods, "radius": 0.5}
    with patch.object(trial.Answers, "assess", side_effect=AssertionError):
        assert (outcome := run(tmp_path, noise=0.1, **settings)).exit_code == 0, outcome.output
    assert len(results(tmp_path).query("regret >= 0 and simple_regret >= 0")) == 4
    last = ResultFolder(tmp_path / "out").runs()[-1]
    truth = environment_of(find_problem("two_goals_1"), last.config).truth([])
    frontier = [{"x1": x} for [x] in last.experiments[-1].frontier]
    assert len(frontier) > 1
    assert truth.judge([frontier]) == [pytest.approx(last.experiments[-1].simple_regret)]
    queries = pd.read_csv(tmp_path / "out/experiments.csv")
    assert queries["observed"].equals(queries["observed.y1"])
    assert queries["observed.y2"].notna().all()


def test_a_method_has_its_own_kind_of_user_and_keeps_it_in_a_folder(tmp_path):
    own = {"a": {}, "b": {"choose_context": True}, "c": {"choose_context": True, "outcomes_count": True}}
    methods = [{"name": name, "use": "random"} | settings for name, settings in own.items()]
    with patch.object(trial, "Optimizer", wraps=trial.Optimizer) as made:
        assert run(tmp_path, methods=methods, **ONE_STEP).exit_code == 0
    users = [(call.kwargs["choose_context"], call.kwargs["outcomes_count"]) for call in made.call_args_list]
    assert list(dict.fromkeys(users)) == [(False, True), (True, False), (True, True)]
    assert invoke("report", tmp_path / "out").exit_code == 0
    assert "differs in outcomes_count" in run(tmp_path, methods=methods, outcomes_count=False, **ONE_STEP).stderr
    assert "differs in choose_context" in run(tmp_path, methods=methods, choose_context=True, **ONE_STEP).stderr
    assert "needs 'reference: known'" in run(tmp_path, methods=methods, reference="observed", **ONE_STEP).stderr
