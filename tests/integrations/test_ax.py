"""The robust strategy with the real Ax, its real fit and its real optimiser."""

import itertools
import json
import math

import pandas as pd
import pytest

pytest.importorskip("ax")

from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, DerivedParameterConfig, RangeParameterConfig
from ax.exceptions.core import DataRequiredError, UnsupportedError

import phidro
from phidro.integrations.ax import best_robust_arm, configure_robust_strategy, robust_pareto_frontier

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ax")

# The adversary moves 0.4 of the mass to one end. Worked out by hand: see tests/models/robust/problems.py.
WINDS, BALL = [0.0, 500.0, 1000.0], {"divergence": "tv", "radius": 0.8, "weights": [90, 9, 1]}
ROBUST_OPTIMUM, LARGEST_MEAN_WIND = 0.446, 0.455
TRIED = [0.0, 0.12, 0.25, 0.38, 0.55, 0.7, 0.85, 1.0]


def real(name, low=0.0, high=1.0, scaling=None):
    return RangeParameterConfig(name=name, bounds=(low, high), parameter_type="float", scaling=scaling)


def choice(name, values, kind="str", ordered=False):
    return ChoiceParameterConfig(name=name, values=values, parameter_type=kind, is_ordered=ordered)


def bowl(x, wind):
    return -10 * (x - 0.2 - 0.6 * wind / 1000) ** 2


def make_client(metrics, objective="y", constraints=None, parameters=None, grid=None, contexts=None, **options):
    """A client that has already seen ``metrics`` on a grid."""
    client = Client(random_seed=0)
    client.configure_experiment(
        parameters or [real("x"), real("wind", high=1000.0)], parameter_constraints=options.pop("limits", None)
    )
    client.configure_optimization(objective, constraints)
    configure_robust_strategy(client, contexts or {"wind": WINDS}, **(BALL | options))
    grid = {"x": TRIED, "wind": WINDS} if grid is None else grid
    for values in itertools.product(*grid.values()) if grid else []:
        point = dict(zip(grid, values, strict=True))
        client.complete_trial(client.attach_trial(point), metrics(**point))
    return client


def ask(client, **options):
    [point] = client.get_next_trials(1, **options).values()
    return point


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Fewer restarts than Ax's 20 of 1,024 suffice in one dimension, and BoTorch need not compile its kernel."""
    monkeypatch.setattr("ax.generators.torch.botorch_modular.optimizer_argparse.NUM_RESTARTS", 3)
    monkeypatch.setattr("ax.generators.torch.botorch_modular.optimizer_argparse.RAW_SAMPLES", 32)
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)


@pytest.mark.parametrize(("objective", "unit"), [("y", 1e6), ("-y", -1e-6)])
def test_maximising_f_and_minimising_minus_f_find_the_robust_optimum(objective, unit):
    client = make_client(lambda x, wind: {"y": unit * bowl(x, wind), "tracked": x}, objective)
    point, arm = ask(client), best_robust_arm(client)
    assert point["x"] == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    assert point["wind"] in WINDS
    assert (arm.parameters, arm.trial_index, list(arm.outcomes)) == ({"x": 0.38}, 9, ["y"])
    mean, deviation = arm.outcomes["y"]
    assert mean / unit == pytest.approx(0.59 * bowl(0.38, 0) + 0.41 * bowl(0.38, 1000), abs=0.02)
    assert 0 < deviation / abs(unit) < 0.05


def test_a_loop_from_no_data_avoids_a_rare_catastrophe():
    """The mean is best at x = 1. With 0.11 on the storm, 1 + x - 2.2 x² is best at 0.23."""

    def metrics(x, weather):
        return {"y": 1 + x - (20 * x**2 if weather == "storm" else 0)}

    client = make_client(
        metrics,
        parameters=[real("x"), choice("weather", ["calm", "rain", "storm"])],
        grid={},
        contexts=[{"weather": "calm"}, {"weather": "rain"}, {"weather": "storm"}],
        radius=0.2,
        initialization_random_seed=0,
    )
    for _ in range(16):
        [(index, point)] = client.get_next_trials(1).items()
        client.complete_trial(index, metrics(**point))
    assert list(client.summarize()["generation_node"]) == ["Sobol"] * 5 + ["Robust"] * 11
    arm = best_robust_arm(client)
    x = arm.parameters["x"]
    assert x == pytest.approx(1 / 4.4, abs=0.08)
    assert arm.outcomes["y"][0] == pytest.approx(1 + x - 2.2 * x**2, abs=0.05)


def test_a_single_catastrophic_outcome_is_not_winsorised_away():
    def metrics(x, wind):
        return {"y": -20.0 if (x, wind) == (1.0, 1000.0) else x}

    arm = best_robust_arm(make_client(metrics, grid={"x": [1.0], "wind": [*WINDS, 100.0, 200.0, 300.0, 400.0, 600.0]}))
    assert arm.outcomes["y"][0] == pytest.approx(0.59 - 0.41 * 20, rel=0.25)


def test_log_scale_decisions_and_contexts_are_given_in_the_users_units():
    client = make_client(
        lambda rate, load: {"y": bowl(1 + math.log10(rate) / 4, 500 * math.log10(load))},
        parameters=[real("load", 1.0, 100.0, "log"), real("rate", 1e-4, 1.0, "log")],
        grid={"rate": [10 ** (4 * x - 4) for x in TRIED], "load": [1.0, 10.0, 100.0]},
        contexts={"load": [1, 10, 100]},
    )
    point = ask(client)
    assert 1 + math.log10(point["rate"]) / 4 == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    assert round(point["load"], 9) in (1, 10, 100)
    assert best_robust_arm(client).parameters == {"rate": pytest.approx(10 ** (4 * 0.38 - 4))}


def test_pending_trials_are_not_repeated():
    grid = {"x": [0.0, 0.5, 1.0], "wind": WINDS}
    client = make_client(lambda x, wind: {"y": bowl(x, wind)}, grid=grid)
    points = [ask(client), *client.get_next_trials(2).values()]
    assert min(abs(a["x"] - b["x"]) for a, b in itertools.combinations(points, 2)) > 0.01


def test_a_fixed_context_is_kept_and_does_not_move_the_decision():
    client = make_client(lambda x, wind: {"y": bowl(x, wind)})
    assert ask(client, fixed_parameters={"wind": 123.0}) == {"x": pytest.approx(ROBUST_OPTIMUM, abs=0.03), "wind": 123}


def test_fixed_decisions_and_parameter_constraints_hold():
    client = make_client(
        lambda x, z, wind: {"y": bowl(x, wind) - z},
        parameters=[real("x"), real("wind", high=1000.0), real("z")],
        grid={"x": [0.0, 0.12, 0.25], "z": [0.0, 0.2], "wind": WINDS},
        limits=["x + z <= 0.5"],
    )
    point = ask(client, fixed_parameters={"z": 0.2})
    assert (point["x"], point["z"]) == (pytest.approx(0.3, abs=0.01), 0.2)


@pytest.mark.parametrize(
    ("objective", "constraints", "expected"),
    [
        ("y", ["g <= 0.9"], 0.9 - LARGEST_MEAN_WIND),
        ("-y", ["g >= 0.3", "g <= 0.9"], 0.3),  # the least mean wind is 0, so each side has its own adversary
        ("y", ["g + 2 * h <= 0.6"], 0.6),  # the sum is x - wind / 1000
        ("y", ["-2 * g >= -1.8"], 0.9 - LARGEST_MEAN_WIND),
    ],
)
def test_an_outcome_constraint_holds_in_worst_case_expectation(objective, constraints, expected):
    client = make_client(lambda x, wind: {"y": x, "g": x + wind / 1000, "h": -wind / 1000}, objective, constraints)
    assert ask(client)["x"] == pytest.approx(expected, abs=0.03)
    assert best_robust_arm(client).parameters["x"] == (0.55 if expected == 0.6 else 0.38)


def test_a_relative_constraint_is_measured_from_the_baseline():
    client = make_client(lambda x, wind: {"y": x, "g": x + wind / 1000}, constraints=["g <= 1.5 * baseline"])
    client.complete_trial(client.attach_baseline({"x": 0.6, "wind": 0.0}), {"y": 0.6, "g": 0.6})
    assert ask(client)["x"] == pytest.approx(0.9 - LARGEST_MEAN_WIND, abs=0.03)


def test_a_weighted_sum_is_taken_before_the_worst_case():
    client = make_client(lambda x, wind: {"a": wind * x / 250 - (x - 0.62) ** 2, "b": wind * x / 500}, "a - 2 * b")
    assert ask(client)["x"] == pytest.approx(0.62, abs=0.07)


@pytest.mark.parametrize("thresholds", [None, ["y >= -1.5", "cost <= 1.3"]])
def test_several_objectives_give_the_robust_frontier(thresholds):
    client = make_client(lambda x, wind: {"y": bowl(x, wind), "cost": -bowl(x - 0.2, wind)}, "y, -cost", thresholds)
    assert ROBUST_OPTIMUM - 0.03 < ask(client)["x"] < ROBUST_OPTIMUM + 0.23
    frontier = sorted(arm.parameters["x"] for arm in robust_pareto_frontier(client))
    assert frontier == ([0.38, 0.55, 0.7] if thresholds is None else [0.55])
    with pytest.raises(UnsupportedError, match="robust_pareto_frontier"):
        best_robust_arm(client)


@pytest.mark.parametrize("objective", ["y", "y, -cost"])
def test_among_finitely_many_decisions_a_tried_one_is_tried_again_in_the_unseen_contexts(objective):
    def metrics(x, wind):
        return {"y": x - 9.0 * x**2 * (wind == 1000), "cost": 1.0 - x}

    client = make_client(
        metrics,
        objective,
        parameters=[choice("x", [0, 1, 2], "int", True), choice("wind", WINDS, "float", True)],
        grid={"x": [0, 1, 2], "wind": WINDS[:2]},
    )
    points = client.get_next_trials(2).values()
    assert list(client.summarize()["generation_node"][-2:]) == ["Robust"] * 2
    assert {"x": 2, "wind": 1000.0} in points
    assert len({tuple(point.values()) for point in points}) == 2


def test_a_changed_objective_takes_effect():
    client = make_client(lambda x, wind: {"y": bowl(x, wind), "later": bowl(x - 0.2, wind)})
    assert best_robust_arm(client).parameters == {"x": 0.38}
    client.configure_optimization("later")
    assert best_robust_arm(client).parameters == {"x": 0.7}
    assert ask(client)["x"] == pytest.approx(ROBUST_OPTIMUM + 0.2, abs=0.03)


def test_a_saved_client_reopens_and_goes_on_robustly(tmp_path):
    client, path = make_client(lambda x, wind: {"y": bowl(x, wind)}), str(tmp_path / "client.json")
    client.mark_trial_failed(*client.get_next_trials(1))
    client.save_to_json_file(path)
    with open(path) as file:
        text = file.read()
    # Later versions must read exactly this.
    assert json.loads(text)["generation_strategy"]["nodes"][-1] == {
        "__type": "phidro.RobustNode",
        "ball": {"contexts": {"wind": WINDS}, "divergence": "tv", "radius": 0.8, "weights": [90.0, 9.0, 1.0]},
        "torch_device": None,
    }
    assert text.count("phidro") == 1
    reopened = Client.load_from_json_file(path)
    assert best_robust_arm(reopened).parameters == {"x": 0.38}
    assert ask(reopened)["x"] == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    assert reopened.predict([{"x": 0.25, "wind": 1000.0}])[0]["y"][0] == pytest.approx(bowl(0.25, 1000), abs=0.05)


@pytest.mark.gpu
def test_a_client_runs_on_a_gpu_and_opens_without_it(tmp_path, device):
    client, path = make_client(lambda x, wind: {"y": bowl(x, wind)}, torch_device=device), tmp_path / "client.json"
    assert ask(client)["x"] == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    assert best_robust_arm(client).parameters == {"x": 0.38}
    client.save_to_json_file(str(path))
    path.write_text(path.read_text().replace(f'"{device}"', '"cuda:63"'))
    with pytest.warns(UserWarning, match="saved on cuda:63"):
        reopened = Client.load_from_json_file(str(path))
    assert best_robust_arm(reopened).parameters == {"x": 0.38}
    assert 0 <= ask(reopened)["x"] <= 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"contexts": {"rain": WINDS}}, ValueError, "'rain' is not a range or choice parameter"),
        ({"contexts": {"wind": [0, 1, 2000]}}, ValueError, "2000 is outside"),
        ({"contexts": {"wind": WINDS, "x": [0, 1, 1]}}, ValueError, "leave at least one to decide"),
        ({"contexts": {"wind": WINDS, "x": [0]}}, ValueError, "not a table"),
        ({"contexts": {"wind": []}}, ValueError, "no contexts"),
        ({"weights": [1, 2]}, ValueError, "2 entries but there are 3 contexts"),
        ({"radius": -1}, ValueError, "radius must be"),
        ({"divergence": "l2"}, ValueError, "Unknown divergence"),
        ({"divergence": phidro.CressieRead(3)}, TypeError, "give a name"),
        ({"limits": ["x + wind <= 500"]}, ValueError, "involves the context 'wind'"),
        ({"objective": "a + b, c"}, UnsupportedError, "one of several objectives is a sum"),
        ({"constraints": ["g + h <= 1.1 * baseline"]}, UnsupportedError, "both weighted and relative"),
        ({"initialization_budget": 0}, ValueError, "at least one trial"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(options, error, message):
    with pytest.raises(error, match=message):
        make_client(None, grid={}, **options)


def test_a_recommendation_that_cannot_be_made_says_why():
    with pytest.raises(DataRequiredError, match="No trial has data"):
        best_robust_arm(make_client(None, grid={}))
    client = make_client(lambda x, wind: {"y": x, "g": x + wind / 1000}, constraints=["g <= 0.3"])
    with pytest.raises(DataRequiredError, match="meets the constraints"):
        best_robust_arm(client)
    configure_robust_strategy(client, pd.DataFrame({"wind": WINDS}), "tv", 0, weights=pd.Series([90, 9, 1]))
    assert best_robust_arm(client).parameters == {"x": 0.12}
    client.configure_generation_strategy()
    with pytest.raises(UnsupportedError, match="configure_robust_strategy"):
        best_robust_arm(client)


def test_axs_own_recommendations_are_refused_only_while_the_strategy_is_robust():
    client = make_client(lambda x, wind: {"y": x + wind / 1000}, grid={"x": [0.0, 1.0], "wind": WINDS})
    with pytest.raises(UnsupportedError, match="best_robust_arm"):
        client.get_best_parameterization()
    with pytest.raises(UnsupportedError, match="robust_pareto_frontier"):
        client.get_pareto_frontier()
    client.configure_generation_strategy()
    assert client.get_best_parameterization(use_model_predictions=False)[0] == {"x": 1.0, "wind": 1000.0}


def test_a_stepped_context_and_a_parameter_derived_from_it():
    stepped = RangeParameterConfig(name="c", bounds=(0, 1), parameter_type="float", step_size=0.1)
    parameters = [real("x"), stepped, DerivedParameterConfig(name="d", expression_str="1 - c", parameter_type="float")]
    client = make_client(None, parameters=parameters, grid={}, contexts={"c": [0.3, 0.7]}, weights=None)
    for _ in range(4):
        [(index, point)] = client.get_next_trials(1).items()
        client.complete_trial(index, {"y": point["x"]})
    assert list(best_robust_arm(client).parameters) == ["x"]
