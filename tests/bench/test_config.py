from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from phidro.bench import Config, load_config, run_config, write_report
from phidro.bench.config import shipped_configs
from phidro.bench.lookup import find_method
from phidro.bench.measured import MEASURED
from phidro.cli import app
from tests.bench.test_problems import skip_without_data

CLEAN = "problems: [ridge]\nmethods: [random]\nradius: 0.001\ninitial: 3\nsteps: 2\nseeds: 2\n"


def test_a_file_as_people_save_it_means_the_same(tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    typed = "# µ\n" + CLEAN.replace("0.001", "1e-3  ").replace("seeds: 2", "\nseeds:\n- 0\n- 1") + "choose_context: no"
    (tmp_path / "typed.yaml").write_text(typed, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "typed.yaml") == load_config(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("radius", "raduis", "unknown key 'raduis'; did you mean 'radius'?"),
        ("[random]", "[{name: mean, radios: 1}]", "methods.0: unknown key 'radios'; did you mean 'radius'?"),
        ("radius: 0.001\n", "", "radius: Field required"),
        ("0.001", "-1", "radius must be"),
        ("0.001", "schedule", "give evaluation.radius"),
        ("steps: 2", "steps: 2\nsteps: 3", "line 6: 'steps' is given twice"),
        ("seeds: 2", "seeds: 99999999999", "at most 10000"),
        ("[ridge]", "[ridge", "line 2"),
        ("[ridge]", "[rigde]", "did you mean 'ridge'?"),
        ("[ridge]", "[ridge, Ridge]", "lists one twice"),
        ("[random]", "[{name: '=1+1', use: mean}]", "must start with a letter or digit"),
        ("[random]", "[{name: ../up, use: mean}]", "must start with a letter or digit"),
        ("[random]", "[no_such_module:method]", "Could not import the method"),
        ("[random]", "[math:pi]", "must be a Method"),
        ("[random]", "[{name: pointwise, options: {bet: 1}}]", "options of pointwise are ['beta', 'raw_samples'"),
        ("[random]", "[{name: pointwise, options: {beta: -1}}]", "option beta of pointwise is '-1'"),
        ("[random]", "[{name: random, options: {beta: 1}}]", "takes no options"),
        ("[random]", "[{name: pointwise, options: {beta: []}}]", "from 1 to 100 settings"),
        ("[random]", "[{name: phidro, divergence: wasserstein, radius: schedule}]", "wasserstein has no phi"),
        ("seeds: 2", "seeds: 2\nevaluation: {divergence: cvar}", "give evaluation a radius for cvar"),
        (
            "[ridge]\nmethods: [random]\nradius: 0.001",
            "[{name: ridge, radius: 0.5}]\nmethods: [random]\nradius: 0\nevaluation: {divergence: cvar}",
            "the radius 0.5 is for chi2",
        ),
        (CLEAN, "", "must hold 'key: value' lines"),
        (CLEAN, "\udcb5", "not UTF-8"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(tmp_path, old, new, message):
    (tmp_path / "bad.yaml").write_text(CLEAN.replace(old, new), errors="surrogateescape")
    outcome = CliRunner().invoke(app, ["run", str(tmp_path / "bad.yaml"), "--out", str(tmp_path / "out")])
    assert outcome.exit_code == 2
    [line] = outcome.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "radius"),
    [({"radius": 0}, 0), ({"radius": "schedule"}, "schedule"), ({"radius": 1, "divergence": "kl"}, 1)],
)
def test_a_radius_passes_to_a_method_where_it_means_the_same(settings, radius):
    parts = {"problems": ["ridge"], "methods": [{"name": "mean", "divergence": "kl"}], "evaluation": {"radius": 1}}
    config = Config(seeds=1, initial=1, steps=1, **parts, **settings)
    assert config.ball_of(config.methods[0]) == ("kl", radius)


def test_options_reach_a_method_in_their_types_and_a_list_sweeps_one(tmp_path):
    own = "{name: own, use: 'tests.bench.own_parts:with_options', options: {label: 007, count: 3, a: .5, b: True}}"
    methods = f"[{{name: pointwise, options: {{beta: [0.5, 4]}}}}, {{name: mean, batch: [1, 8]}}, {own}]"
    (tmp_path / "config.yaml").write_text(CLEAN.replace("[random]", methods))
    entries = load_config(tmp_path / "config.yaml").methods
    assert [each.name for each in entries[:4]] == [
        "pointwise beta=0.5",
        "pointwise beta=4",
        "mean batch=1",
        "mean batch=8",
    ]
    narrow, wide, _, _, own = (find_method(each.use, each.options) for each in entries)
    assert (narrow.acquisition.keywords, wide.acquisition.keywords, entries[3].batch) == ({"beta": 0.5}, {"beta": 4}, 8)
    assert (own.raw_samples, own.criterion.args, own.criterion.keywords) == (3, ("007",), {"a": 0.5, "b": True})


SLOW_ON_A_GPU = {"mmd", "tv dual", "kl dual", "tv closed form", "plates of 24"}  # on the simulated one, that is
ON_A_GPU = [pytest.param(name, True, marks=pytest.mark.gpu) for name in ("paper", "tables")]


@pytest.mark.parametrize(("name", "on_gpu"), [*((name, False) for name in shipped_configs()), *ON_A_GPU])
def test_a_short_twin_of_each_shipped_config_runs(name, on_gpu, device, tmp_path):
    config = load_config(name)
    problem = config.problems[0]
    if problem.use in MEASURED:
        skip_without_data(problem.use)
    short = {
        "problems": [problem.model_copy(update={"steps": None})],
        "seeds": [0, 1] if on_gpu else [0],
        "steps": 1 if on_gpu else 2,
        "contexts": min(config.contexts, 32),
    }
    short["evaluation"] = config.evaluation.model_copy(update={"contexts": 64})
    short["methods"] = [method.model_copy(update={"problems": None}) for method in config.methods]
    short["methods"] = [method for method in short["methods"] if not on_gpu or method.name not in SLOW_ON_A_GPU]
    run_config(config.model_copy(update=short), tmp_path, device if on_gpu else "cpu")
    with patch("phidro.bench.report.drawn", return_value=b""):
        report = write_report(tmp_path)
    assert report.missing == []
    assert report.table["method"].tolist() == [method.name for method in short["methods"]]
