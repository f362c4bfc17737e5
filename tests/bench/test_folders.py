"""What a folder takes in and refuses as it grows, and what is reported from it."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from phidro.bench import runner, trial
from phidro.bench.fingerprint import Description, of_values
from phidro.bench.folder import ResultFolder
from phidro.bench.lookup import find_method, find_problem
from phidro.bench.tables import RUN, overall
from phidro.surrogate import default as fitting
from tests.bench.test_runner import OWN, invoke, results, run, same_results

MODULE = """
import functools, pathlib, numpy, phidro, scipy.stats, torch
from phidro.bench import Problem

SETTINGS = {"peak": 0.5}
BETA = 2.0
HERE, SIZES = pathlib.Path(__file__).parent, numpy.array([1e4, 1e-3])

@functools.cache
def offset():
    return float(pathlib.Path(__file__).with_suffix(".txt").read_text())

@torch.no_grad()
def f(x, c):  # a comment
    "A docstring."
    assert HERE and scipy.stats.norm and SIZES.any()
    return offset() - (x[..., 0] - SETTINGS["peak"]) ** 2 + 0 * (x[..., 0] == 0.123)

class Bound(phidro.RobustUpperConfidenceBound):
    def __init__(self, model, ball):
        super().__init__(model, ball, beta=BETA * 1)

problem = Problem({"x": phidro.Real(0, 1)}, {"c": phidro.Real(0, 1)}, f, [{"c": 0}, {"c": 1}])
method = phidro.Method(acquisition=Bound, raw_samples=16)
"""
MINE = {"problems": ["mine:problem"], "methods": ["mine:method"], "steps": 1}


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Each call stands for editing the module and starting a new process."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new="", data="0"):
        (tmp_path / "mine.py").write_text(MODULE.replace(old, new) if old else MODULE)
        (tmp_path / "mine.txt").write_text(data)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()

    write()
    yield write
    sys.modules.pop("mine", None)


def report(*arguments):
    return invoke("report", *arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("out/**/*.*")}


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (('"peak": 0.5', '"peak": 0.6'), "problem"),
        (("0 * (x", "9 * (x"), "problem"),  # which no probe would see
        (("", "", "1"), "problem"),
        (('{"c": 1}', '({"c": 1}, 2)'), "problem"),
        (('"x": phidro.Real(0, 1)', '"x": phidro.Real(0, 2)'), "problem"),
        (("BETA = 2.0", "BETA = 3.0"), "method"),
        (("BETA * 1", "BETA / 2"), "method"),
        (("raw_samples=16", "raw_samples=17"), "method"),
        (("1e-3]", "1e-6]"), "problem"),
        (("# a comment", "# another"), None),
        (('"A docstring."', '"Another."'), None),
        (("BETA = 2.0", "def more():\n    pass\n\nBETA = 2.0"), None),
    ],
)
def test_a_fingerprint_changes_with_what_it_is_of_and_nothing_else(write_module, edit, changed):
    def prints():
        problem, method = find_problem("mine:problem"), find_method("mine:method")
        np.random.random()
        code = [Description(each, "mine:").digest for each in (problem.function, method)]
        return {"problem": (code[0], of_values(problem)), "method": code[1]}

    before = prints()
    write_module(*edit)
    assert [key for key, digest in prints().items() if digest != before[key]] == [changed] * bool(changed)


def test_fingerprints_are_the_same_in_another_process():
    code = (
        "from phidro.bench import fingerprint as f, lookup as l\n"
        f"print([f.Description(l.find_method(m), m).digest for m in [*l.METHODS, '{OWN}:broken']],"
        f" [f.of_values(l.find_problem(p)) for p in ['ridge', 'newsvendor', '{OWN}:seesaw']])"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    printed = []
    exec(code, {"print": lambda *here: printed.extend(here)})
    assert there.decode().split() == "{} {}".format(*printed).split()
    assert len(set(printed[0])) == len(printed[0])


@pytest.mark.parametrize(
    ("edit", "what"), [(('"peak": 0.5', '"peak": 0.9'), "problem"), (("BETA = 2.0", "BETA = 9.0"), "method")]
)
def test_an_edited_module_is_refused_and_the_folder_left_alone(tmp_path, write_module, edit, what):
    assert run(tmp_path, seeds=1, **MINE).exit_code == 0
    before = contents(tmp_path)
    write_module(*edit)
    assert f"another {what} 'mine:{what}' (it differs in its" in run(tmp_path, seeds=2, **MINE).stderr
    assert ("has changed" in report(tmp_path / "out", "--radius", 1).stderr) == (what == "problem")
    assert before == {path: content for path, content in contents(tmp_path).items() if "rescored" not in str(path)}


def test_a_user_may_vouch_for_edited_code_but_not_for_other_values(tmp_path, write_module):
    run(tmp_path, seeds=1, **MINE)
    write_module("BETA * 1", "1 * BETA")
    assert "--same-code" in run(tmp_path, seeds=2, **MINE).stderr
    assert run(tmp_path, "--same-code", seeds=2, **MINE).exit_code == 0
    write_module(data="1")
    assert "differs in its values" in run(tmp_path, "--same-code", seeds=3, **MINE).stderr


def test_a_description_follows_inner_imports_and_copes_with_cycles_and_empty_cells(write_module):
    def inner():
        from mine import BETA

        return BETA, unset, ring

    ring = [[] for _ in range(3000)]
    for first, second in zip(ring, ring[1:] + ring[:1], strict=True):
        first += [second, second]
    before = Description(inner, "").digest
    write_module("BETA = 2.0", "BETA = 3.0")
    assert Description(inner, "").digest != before
    unset = None


def test_a_folder_grows_by_seeds_methods_and_problems_into_what_one_config_would_give(tmp_path):
    problems = [{"name": "007", "use": f"{OWN}:bowl"}, {"name": "tiny", "use": f"{OWN}:tiny"}]
    whole = {"problems": problems, "methods": ["random", "nothing"], "seeds": 2, "steps": 1}
    assert run(tmp_path / "grown", methods=["random"], seeds=1, steps=1).exit_code == 0
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("grown/out/runs/*")}
    assert run(tmp_path / "grown", **whole).exit_code == run(tmp_path / "whole", **whole).exit_code == 0
    assert same_results(tmp_path / "grown", tmp_path / "whole")
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    assert run(tmp_path / "grown", methods=["nothing"], seeds=[2], steps=1).exit_code == 0  # and loses nothing
    assert len(results(tmp_path / "grown")) == 9


def test_new_seeds_of_a_series_take_new_stretches_and_the_old_ones_keep_theirs(tmp_path):
    settings = {"problems": [f"{OWN}:seesaw"], "reference": "window:3"}
    run(tmp_path, methods=["nothing"], seeds=2, **settings)
    assert run(tmp_path, methods=["nothing", {"name": "twin", "use": "nothing"}], seeds=3, **settings).exit_code == 0
    assert [each.start for each in ResultFolder(tmp_path / "out").runs()] == [0, 30, 15] * 2


def test_a_second_runner_is_refused(tmp_path):
    with ResultFolder(tmp_path / "out").locked():
        assert "Another runner is at work" in run(tmp_path, methods=["nothing"], seeds=1).stderr
    assert run(tmp_path, methods=["nothing"], seeds=1).exit_code == 0


def test_a_worker_with_other_code_fails_its_run(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "sources_of", lambda modules: dict.fromkeys(modules, "other") | {"phidro": "other"})
    assert "another copy of phidro" in run(tmp_path, "--jobs", 2, methods=["nothing"], seeds=1).stderr


def test_every_step_pays_for_its_fit_and_none_for_the_warm_up(tmp_path, monkeypatch):
    fit, now, costs = fitting.fit_smoothnesses, [0.0], iter([100.0])
    monkeypatch.setattr(
        fitting, "fit_smoothnesses", lambda *a, **k: now.append(now[-1] + next(costs, 1.0)) or fit(*a, **k)
    )
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    monkeypatch.setattr(trial, "_WARM", set())
    run(tmp_path, methods=["phidro"], seeds=1, checkpoint_every=1)
    assert results(tmp_path)["seconds"].tolist() == [1] * 4


def test_experiments_hold_every_query_and_regrets_can_be_measured_in_another_ball(tmp_path):
    settings = {"problems": [{"name": "007", "use": f"{OWN}:bowl"}, f"{OWN}:formulas"], "methods": ["random"]}
    run(tmp_path, noise=0.1, seeds=1, **settings)
    table = pd.read_csv(tmp_path / "out/experiments.csv", dtype=str)
    assert set(table["x.kind"].dropna()) == {"'=1+1", "plain"}
    assert set(table["c.n"].dropna()) == {"1", "2"}
    bowl = table[table["problem"] == "007"].dropna(axis=1, how="all").drop(columns="method").astype(float)
    assert bowl["step"].tolist() == list(range(-5, 5))
    assert bowl["outcome"].tolist() == pytest.approx((-((bowl["x.x"] - bowl["c.c"]) ** 2)).tolist())
    assert 0.03 < (bowl["observed"] - bowl["outcome"]).std() < 0.3
    assert bowl.dropna()["step"].tolist() == [1, 3, 4]

    before = contents(tmp_path)
    assert report(tmp_path / "out", "--divergence", "tv", "--radius", 2).exit_code == 0
    rescored = pd.read_csv(tmp_path / "out/rescored-tv-2/results.csv")[:4]
    for measure, column in [("regret", "x.x"), ("simple_regret", "recommended.x")]:  # the worst context, best at x = 0
        assert rescored[measure].tolist() == pytest.approx(
            ((bowl[column][6:].abs() + 1) ** 2 - 1).tolist(), nan_ok=True
        )
    assert before.items() <= contents(tmp_path).items()
    assert "choose another --out" in report(tmp_path / "out", "--radius", 1, "--out", tmp_path / "out").stderr
    assert "Give a radius" in report(tmp_path / "out", "--divergence", "kl").stderr
    assert "share from 0 to 1" in report(tmp_path / "out", "--divergence", "cvar", "--radius", 2).stderr


def test_several_folders_are_pooled_only_where_they_agree(tmp_path):
    run(tmp_path / "a", methods=["random"], seeds=[0, 1])
    run(tmp_path / "b", methods=["random", "nothing"], seeds=[1, 2])
    run(tmp_path / "c", methods=[{"name": "random", "use": "nothing"}], seeds=1)
    run(tmp_path / "e", methods=[{"name": "random", "use": "nothing"}], seeds=[5])
    run(tmp_path / "d", methods=["nothing"], seeds=1, noise=1)
    assert report(*(tmp_path / name / "out" for name in "abce"), "--out", tmp_path / "all/out").exit_code == 0
    seeds = results(tmp_path / "all").groupby("method", sort=False)["seed"].agg(lambda each: list(each[::4]))
    assert seeds.to_dict() == {"random": [0, 1, 2], "nothing": [1, 2], "random (3)": [0, 5]}
    (tmp_path / "experiments.csv").write_text("mine")
    assert "already has experiments.csv" in report(tmp_path / "a/out", "--out", tmp_path).stderr
    assert (tmp_path / "experiments.csv").read_text() == "mine"
    assert "differs in noise" in report(tmp_path / "a/out", tmp_path / "d/out").stderr


def test_a_folder_of_format_1_is_reported_beside_new_runs_but_never_grows(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "old")
    same = {
        "problems": ["branin"],
        "methods": ["random"],
        "radius": 1,
        "initial": 4,
        "steps": 3,
        "checkpoint_every": 10,
    }
    assert "holds runs of phidro 0.1.0" in run(tmp_path / "old", seeds=2, **same).stderr
    assert json.loads((tmp_path / "old/out/manifest.json").read_text())["format"] == 1
    run(tmp_path / "new", seeds=1, **same)
    assert re.search(r"branin +random \(2\)", report(tmp_path / "old/out", tmp_path / "new/out").stdout)
    assert "cannot be rescored" in report(tmp_path / "old/out", "--radius", 2).stderr
    path = tmp_path / "old/out/runs/branin,random,0.csv"
    path.write_text(path.read_text()[:-4])
    assert "is damaged (its last line is cut short)" in report(tmp_path / "old/out").stderr


def test_the_summary_over_problems():
    curves = {
        ("p", "a"): [10, 0.5, 2, 1],
        ("p", "b"): [20, 1, 1, 0],
        ("q", "a"): [2, 2, 2, 1],
        ("q", "b"): [1, 0, 0, 2],
    }
    curves = {(*key, 0): curve for key, curve in curves.items()} | {("p", "a", 1): [9, 9, 9, 3]}
    rows = [(*key, i + 1, 10 + i, regret) for key, curve in curves.items() for i, regret in enumerate(curve)]
    table = pd.DataFrame(rows, columns=[*RUN, "step", "experiments", "simple_regret"])
    table["unit"] = table["problem"].map({"p": 10, "q": 2})
    lost = pd.DataFrame([("p", "b", 1, False)], columns=[*RUN, "failed"])
    assert overall(table, lost, 0.1).to_numpy().tolist() == [  # a seed that only one method has is not ranked
        ["a", "2", "0.35", "1.5", "not reached", "1 of 3"],
        ["b (1 unfinished)", "2", "0.5", "1.5", "11", "1 of 2"],
    ]
    assert overall(table, lost.assign(failed=True), 0.1).to_numpy().tolist() == [  # unless the other failed there
        ["a", "2", "0.35", "1.25", "not reached", "1 of 3"],
        ["b (1 failed)", "2", "0.5", "1.75", "not reached", "1 of 3"],
    ]


def test_an_error_in_one_figure_loses_no_other_and_leaves_no_part_of_a_file(tmp_path, monkeypatch):
    def savefig(figure, file, format, dpi, save=Figure.savefig):
        if format == "png":
            file.write(b"half")
            raise RuntimeError("too large")
        save(figure, file, format=format)

    monkeypatch.setattr(Figure, "savefig", savefig)
    outcome = run(tmp_path, methods=["nothing"], seeds=1, figures=True)
    assert outcome.exit_code == 1
    assert "Could not write regret.png, regret_time.png: too large" in outcome.stderr
    assert sorted(path.name for path in tmp_path.glob("out/*regret*")) == ["regret.pdf", "regret_time.pdf"]
