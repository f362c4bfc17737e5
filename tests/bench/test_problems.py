import hashlib
import http.server
import math
import os
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import scipy.optimize
import scipy.stats
import torch
from scipy.special import ndtr

from phidro.bench import Config, measured, problems
from phidro.bench.environment import environment_of
from phidro.bench.lookup import find_problem
from phidro.bench.optimum import Landscape
from phidro.space import Categorical, Integer, Ordinal, Real, Space


def skip_without_data(problem):
    file = getattr(measured, problem.upper(), None) or measured.MEASURED[problem].args[0]
    name = file.url.rpartition("/")[2]
    if not Path(os.environ.get("PHIDRO_DATA_DIR", "no such folder"), name).exists():
        pytest.skip(f"needs {name} in PHIDRO_DATA_DIR")


def truth_of(name, radius, contexts=1024, divergence="chi2"):
    settings = {"methods": ["mean"], "seeds": 1, "initial": 1, "steps": 1, "evaluation": {"contexts": contexts}}
    return environment_of(
        find_problem(name), Config(problems=[name], divergence=divergence, radius=radius, **settings)
    ).truth([])


@pytest.mark.parametrize(
    ("name", "optimum"),
    [("ackley", -12.531), ("hartmann", 2.3169), ("modified_branin", -16.064), ("newsvendor", 0.464)],
)
def test_expected_values_peak_at_the_known_optima(name, optimum):
    assert truth_of(name, 0, 256 if name == "hartmann" else 2048).optimum == pytest.approx(optimum, rel=4e-4)


@pytest.mark.parametrize("name", ["ridge", "branin", "hartmann3", "hartmann6", "camel"])
def test_another_optimiser_reaches_each_robust_optimum_and_never_beats_it(name):
    robust, mean = truth_of(name, 1, 128), truth_of(name, 0, 128)
    space = Space(robust.problem.parameters)

    def best_decision(truth):
        points = space.sample(1024, seed=1)
        searches = [
            scipy.optimize.minimize(lambda x: truth.regret(space.decode(torch.tensor(x)[None])[0]), start.numpy())
            for start in points[truth.values(space.decode(points)).topk(3).indices]
        ]
        return space.decode(torch.tensor(min(searches, key=lambda search: search.fun).x)[None])[0]

    assert -1e-8 < robust.regret(best_decision(robust)) < 1e-6
    assert (robust.regret(best_decision(mean)) > 1e-3) == (name != "camel")


def test_the_optimum_of_hartmann6_is_on_the_higher_of_two_close_peaks():
    decision = {f"x{i + 1}": x for i, x in enumerate([0.199, 0.168, 0.504, 0.273, 0.313])}
    assert 0 <= truth_of("hartmann6", 0.7).regret(decision) < 1e-4


@pytest.mark.parametrize("radius", [0.7, 0.75])
def test_the_optimum_of_the_newsvendor_is_on_one_of_its_kinks(radius):
    truth = truth_of("newsvendor", radius, 300, "cvar")
    at_kinks = truth.values([{"x1": row["c1"]} for row in truth.rows])
    assert truth.optimum == pytest.approx(at_kinks.max().item(), abs=1e-10)


def optimum_of(parameters, function, **settings):
    problem = problems.Problem(parameters, {"c": Real(0, 1)}, lambda x, c: function(x), [{"c": 0}], **settings)
    config = Config(problems=["ridge"], methods=["mean"], radius=0, seeds=1, initial=1, steps=1)
    return environment_of(problem, config).optimum


def test_a_narrow_peak_is_found_beside_a_wide_one_that_looks_higher_on_a_grid():
    def peaks(x):
        return (1 - (x[..., 0] - 0.75).abs()).maximum(1.01 - 1000 * (x[..., 0] - 0.2004).abs())

    assert optimum_of({"x": Real(0, 1)}, peaks) == pytest.approx(1.01, abs=1e-9)


def test_the_optimum_is_found_among_every_kind_of_parameter_and_from_a_start():
    kinds = {"k": Categorical([*"abcdef"]), "o": Ordinal([1, 2, 500]), "n": Integer(1, 900, log=True)}
    kinds |= {"x": Real(1e-3, 1, log=True)}

    def function(x):
        slope = -((x - x.new_tensor([4, 2, 77, 0.02])) / x.new_tensor([5, 9, 900, 1])).abs().sum(-1)
        return slope.maximum(1 - 1e5 * (x - x.new_tensor([1, 500, 3, 0.7])).abs().sum(-1))

    assert optimum_of(kinds, function) == pytest.approx(0, abs=1e-8)
    start = {"k": "b", "o": 500, "n": 3, "x": 0.700005}
    landscape = Landscape(kinds, function)
    assert landscape.climb(landscape.points([start])) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ({"x": 1}, "a list of dicts"),
        ([{}], "'x' is missing"),
        ([{"x": 2}], "not allowed"),
        ([{"x": 1, "y": 1}], "'y' is not one of"),
    ],
)
def test_a_start_must_be_a_decision(starts, message):
    with pytest.raises(ValueError, match=message):
        optimum_of({"x": Real(0, 1)}, None, starts=starts)


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e200])
def test_an_outcome_that_is_no_ordinary_number_is_refused_with_its_place(value):
    with pytest.raises(ValueError, match=r"must give finite values.* at x = \[1.0\] and c = \[0.0\]"):
        optimum_of({"x": Real(0, 1)}, lambda x: x[..., 0].where(x[..., 0] < 1, value))


def test_the_world_draws_from_the_problem_and_is_judged_on_its_tail():
    reference = torch.distributions.Normal(1.0, 1.0)
    problem = problems.Problem({"x": Real(0, 1)}, {"c": Real(-3, 5)}, rare_tail, reference)
    config = Config(problems=["ridge"], methods=["mean"], radius=1, seeds=1, initial=1, steps=1)
    world = environment_of(problem, config)
    drawn = [row["c"] for row in world.contexts(5000, 0, torch.Generator().manual_seed(0))]
    assert scipy.stats.kstest(drawn, scipy.stats.norm(1).cdf).pvalue > 0.01
    # Here the chi2 worst case of the loss is its mean plus its deviation, and x - a x^2 peaks at 1 / (4 a).
    first, second = (math.exp(k * k / 2 - 4 * k) * ndtr(4 - k) + ndtr(-4) for k in (3, 6))
    assert world.optimum == pytest.approx(1 / (1 + 400 * (first + (second - first**2) ** 0.5)), rel=1e-3)


def rare_tail(x, c):
    return (x - x * x * (0.25 + 100 * (3 * (c - 5)).exp()))[..., 0]


def test_suzuki_has_its_published_robust_optimum_and_the_best_mean_falls_short():
    skip_without_data("suzuki")
    robust, mean = truth_of("suzuki", 1), truth_of("suzuki", 0)
    space = Space(robust.problem.parameters)
    choices = space.decode(space.grid())
    assert (len(choices), len(robust.ball.contexts)) == (308, 12)
    assert robust.optimum == pytest.approx(49.48, abs=0.005)
    assert robust.values(choices)[mean.values(choices).argmax()].item() == pytest.approx(37.47, abs=0.005)


@pytest.mark.parametrize(("name", "radius", "optimum"), [("branin_williams", 0.7, -722.663), ("f6", 0.75, -2.680)])
def test_the_risk_problems_peak_at_their_known_optima(name, radius, optimum):
    assert truth_of(name, radius, divergence="cvar").optimum == pytest.approx(optimum, abs=0.01)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("amination", (240, 15)),
        ("amination_any_additive", (12, 300)),
        ("deoxyfluorination", (20, 37)),
        ("borylation", (23, 33)),
        ("borylation_above_50", (23, 33)),
        ("arylation", (24, 64)),
        ("amidation", (96, 10)),
    ],
)
def test_each_table_gives_every_decision_the_mean_of_its_own_rows(name, shape):
    skip_without_data(name)
    table, truth = measured.MEASURED[name], truth_of(name, 0)
    rows, space = table.args[0].read(), Space(truth.problem.parameters)
    outcomes = rows["yield"] >= 50 if name.endswith("50") else rows["yield"]
    means = rows.assign(y=outcomes).groupby(table.args[1], as_index=False)["y"].mean()
    decisions = [dict(zip(space.parameters, levels, strict=True)) for levels in means[table.args[1]].to_numpy()]
    assert (space.size, len(truth.ball.contexts)) == shape
    assert truth.values(decisions).tolist() == pytest.approx(means["y"].tolist())


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A table on a loopback server, and an empty data folder."""
    (tmp_path / "table.csv").write_bytes(b"a\n1\n")
    monkeypatch.setenv("PHIDRO_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/table.csv"
        yield server, measured.DataFile(url, hashlib.sha256(b"a\n1\n").hexdigest())
        server.shutdown()


def test_data_is_downloaded_once_and_a_changed_copy_is_refused_and_kept(served, tmp_path):
    _, file = served
    assert file.read()["a"].tolist() == [1]
    (tmp_path / "table.csv").unlink()
    assert file.read()["a"].tolist() == [1]
    (tmp_path / "data/table.csv").write_text("a\n2\n")
    with pytest.raises(OSError, match="not the expected file"):
        file.read()
    assert (tmp_path / "data/table.csv").read_text() == "a\n2\n"


def test_a_download_is_tried_again(served, tmp_path, monkeypatch):
    (tmp_path / "table.csv").rename(tmp_path / "late.csv")
    pause = SimpleNamespace(sleep=lambda seconds: (tmp_path / "late.csv").rename(tmp_path / "table.csv"))
    monkeypatch.setattr("pooch.core.time", pause)
    assert served[1].read()["a"].tolist() == [1]


def test_a_download_with_the_wrong_hash_is_not_kept(served, tmp_path):
    (tmp_path / "table.csv").write_text("a\n2\n")
    with pytest.raises(OSError, match="hash was wrong"):
        served[1].read()
    assert not list((tmp_path / "data").iterdir())


def test_offline_the_message_gives_the_address_and_the_place(served, tmp_path):
    server, file = served
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match="Could not download") as error:
        file.read()
    assert file.url in str(error.value)
    assert str(tmp_path / "data/table.csv") in str(error.value)
