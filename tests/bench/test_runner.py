import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pandas as pd
import pytest
import scipy.stats
import yaml
from typer.testing import CliRunner

from phidro import Method
from phidro.bench import load_config, runner, trial
from phidro.bench.lookup import find_problem
from phidro.bench.methods import METHODS
from phidro.bench.record import Run
from phidro.cli import app

OWN = "tests.bench.own_parts"
SETTINGS = {
    "problems": [{"name": "007", "use": f"{OWN}:bowl"}],
    "methods": ["phidro", {"name": "NA", "use": "random"}],
    "radius": 0,
    "initial": 6,
    "steps": 4,
    "seeds": 3,
    "checkpoint_every": 3,
}


def arguments(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(SETTINGS | changes))
    return ["run", str(folder / "config.yaml"), "--out", str(folder / "out")]


def invoke(*arguments, figures=False):
    """Figures take longer than these runs do, so they are drawn only where they are looked at."""
    with nullcontext() if figures else patch("phidro.bench.report.drawn", return_value=b""):
        return CliRunner().invoke(app, list(map(str, arguments)))


def run(folder, *options, figures=False, **changes):
    return invoke(*arguments(folder, **changes), *options, figures=figures)


def results(folder):
    return pd.read_csv(folder / "out/results.csv", dtype={"problem": str}, keep_default_na=False, na_values=[""])


def same_results(first, second):
    return results(first).drop(columns="seconds").equals(results(second).drop(columns="seconds"))


def wait_for_a_run(folder):
    deadline = time.monotonic() + 120
    while not list(folder.glob("out/runs/*.json")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_writes_true_regrets_figures_and_tables(tmp_path):
    outcome = run(tmp_path, figures=True)
    assert outcome.exit_code == 0, outcome.output
    table = results(tmp_path)
    assert table[["problem", "method"]].drop_duplicates().to_numpy().tolist() == [["007", "phidro"], ["007", "NA"]]
    assert table["step"].tolist() == [1, 2, 3, 4] * 6
    assert table["simple_regret"].notna().tolist() == [True, False, True, True] * 6
    assert table["cumulative_regret"][3] == pytest.approx(table["regret"][:4].sum())
    # The mean of -(x - c)² is -(x + 0.5)² - 0.75, and the outcome gives x away, for c = -1 or for c = 1.
    for regret, seen in zip(table["regret"], table["outcome"], strict=True):
        decisions = [c + sign * (-seen) ** 0.5 for c in (-1, 1) for sign in (-1, 1)]
        assert min(abs((x + 0.5) ** 2 - regret) for x in decisions) < 1e-8

    out = tmp_path / "out"
    assert json.loads((out / "manifest.json").read_text())["optima"] == {"007": pytest.approx(-0.75)}
    for name in ("regret", "regret_time"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    finals = table[table["step"] == 4].pivot(index="seed", columns="method", values="cumulative_regret")
    low, high = scipy.stats.ttest_rel(finals["NA"], finals["phidro"]).confidence_interval()
    for text in (outcome.stdout, (out / "summary.md").read_text()):
        assert f"{finals['NA'].mean():.3g} ± {finals['NA'].sem():.2g}" in text
        assert f"[{low:.2g}, {high:.2g}]" in text


def test_methods_share_contexts_noise_and_initial_points_and_jobs_change_nothing(tmp_path):
    twins = {"methods": ["phidro", {"name": "my_twin", "use": "phidro"}], "noise": 0.5, "seeds": [4]}
    assert run(tmp_path / "one", **twins).exit_code == run(tmp_path / "two", "--jobs", "2", **twins).exit_code == 0
    assert same_results(tmp_path / "one", tmp_path / "two")
    regrets = results(tmp_path / "one")["regret"].tolist()
    assert regrets[:4] == regrets[4:]
    assert r"my\_twin" in (tmp_path / "one/out/summary.tex").read_text()


def test_a_killed_runner_resumes_and_keeps_its_finished_runs(tmp_path):
    slow = {"methods": [f"{OWN}:slow"], "steps": 2}
    command = [sys.executable, "-c", "from phidro.cli import app; app()", *arguments(tmp_path / "cut", **slow)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        wait_for_a_run(tmp_path / "cut")
        process.kill()
    kept = {path: path.read_bytes() for path in tmp_path.glob("cut/out/runs/*.json")}
    partial = CliRunner().invoke(app, ["report", str(tmp_path / "cut/out")])
    assert partial.exit_code == 1
    assert "seed 2: not finished" in partial.stderr
    assert run(tmp_path / "cut", **slow).exit_code == run(tmp_path / "whole", **slow).exit_code == 0
    assert all(path.read_bytes() == content for path, content in kept.items())
    assert same_results(tmp_path / "cut", tmp_path / "whole")


def test_a_changed_config_or_a_foreign_folder_is_refused_and_left_alone(tmp_path):
    run(tmp_path, seeds=1)
    before = {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    changed = run(tmp_path, seeds=1, radius=0.5)
    assert changed.exit_code == 2
    assert "differs in radius" in changed.stderr
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    (tmp_path / "out/manifest.json").unlink()
    assert "no manifest.json" in run(tmp_path, seeds=1).stderr


def test_a_failed_run_stops_no_other_is_listed_and_is_tried_again(tmp_path, monkeypatch):
    settings = {"methods": [{"name": "bad", "use": f"{OWN}:broken"}, "random"], "seeds": 1}
    assert run(tmp_path, **settings).exit_code == 1
    assert set(results(tmp_path)["method"]) == {"random"}
    assert "007, bad, seed 0: ArithmeticError: this method is broken" in (tmp_path / "out/summary.md").read_text()
    monkeypatch.setenv("MENDED", "1")
    assert run(tmp_path, **settings).exit_code == 0
    assert "left out" not in (tmp_path / "out/summary.md").read_text()


def test_a_run_whose_model_cannot_be_fitted_is_no_row_of_the_table(tmp_path):
    outcome = run(tmp_path, methods=[{"name": "unfit", "use": f"{OWN}:unfit"}, "random"], seeds=1)
    assert re.search("unfit, seed 0: .*could not be fitted.*can't allocate", outcome.stderr)
    assert set(results(tmp_path)["method"]) == {"random"}


def test_a_small_problem_without_noise_runs_on_after_everything_is_known(tmp_path):
    settings = {"problems": [{"name": "tiny", "use": f"{OWN}:tiny"}], "choose_context": True, "noise": 0, "steps": 8}
    assert run(tmp_path, methods=["phidro"], seeds=1, **settings).exit_code == 0
    assert results(tmp_path)["simple_regret"].iloc[-1] == 0


def test_a_problem_may_have_settings_of_its_own(tmp_path):
    problem, own = {"name": "own", "use": f"{OWN}:bowl"}, {"steps": 2, "radius": 1, "noise": 0.1, "initial": 3}
    assert run(tmp_path / "both", problems=[problem | own, *SETTINGS["problems"]], seeds=1).exit_code == 0
    assert run(tmp_path / "alone", problems=[problem], seeds=1, **own).exit_code == 0
    both = results(tmp_path / "both").drop(columns="seconds")
    assert both.groupby("problem")["step"].max().to_dict() == {"007": 4, "own": 2}
    assert both[both["problem"] == "own"].equals(results(tmp_path / "alone").drop(columns="seconds"))


def test_a_batch_is_asked_for_before_any_of_its_results_is_known(tmp_path, monkeypatch):
    calls, ask = [], trial.ask_each

    def counted(optimizers, n, **options):
        calls.extend((len(each.history), n) for each in optimizers)
        return ask(optimizers, n, **options)

    monkeypatch.setattr(trial, "ask_each", counted)
    assert run(tmp_path, methods=[{"name": "plates", "use": "phidro", "batch": 3}], steps=7, seeds=1).exit_code == 0
    assert calls[-3:] == [(6, 3), (9, 3), (12, 1)]


def test_runs_of_another_search_are_reported_but_never_mixed_with_new_ones(tmp_path, monkeypatch):
    run(tmp_path, methods=["nothing"], seeds=1)
    monkeypatch.setattr(runner, "of_search", lambda: "a later one")
    monkeypatch.setitem(METHODS, "nothing", replace(METHODS["nothing"], raw_samples=9))
    assert run(tmp_path, methods=["nothing"], seeds=1).exit_code == 0
    assert "whose search differs" in run(tmp_path, methods=["nothing"], seeds=2).stderr


def test_a_run_that_kills_its_process_stops_no_other(tmp_path):
    outcome = run(tmp_path, "--jobs", "2", methods=[{"name": "fatal", "use": f"{OWN}:fatal"}, "random"], seeds=1)
    assert outcome.exit_code == 1
    assert "fatal, seed 0: The run's process died" in outcome.stderr
    assert set(results(tmp_path)["method"]) == {"random"}


def test_a_damaged_run_is_named(tmp_path):
    run(tmp_path, methods=["random"], seeds=1)
    [path] = tmp_path.glob("out/runs/*.json")
    path.write_text(path.read_text()[:-6])
    assert f"{path} is damaged" in CliRunner().invoke(app, ["report", str(tmp_path / "out")]).stderr


def test_a_series_is_replayed_in_stretches_and_judged_by_its_window(tmp_path):
    settings = {"problems": [f"{OWN}:seesaw"], "methods": ["nothing"], "reference": "window:3", "seeds": 2}
    outcome = run(tmp_path, **settings)
    assert results(tmp_path)["outcome"].tolist() == [-9] * 4 + [-1] * 4  # x = -2 against c = 1, then c = -1
    assert results(tmp_path)["regret"].tolist() == pytest.approx([9] * 4 + [1] * 4)
    assert "worst tenth" in outcome.stdout


def test_a_dask_cluster_finishes_every_run_after_losing_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    slow = {"methods": [f"{OWN}:slow"], "steps": 3, "seeds": 6}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        command = [sys.executable, "-c", "from phidro.cli import app; app()", *arguments(tmp_path / "far", **slow)]
        client.get_task_stream()  # starts the record
        with subprocess.Popen(
            [*command, "--scheduler", cluster.scheduler_address], cwd=Path(__file__).parents[2]
        ) as far:
            wait_for_a_run(tmp_path / "far")
            busy = client.get_task_stream()[0]["worker"]  # which has finished a run
            while any(task.state == "memory" for task in list(cluster.scheduler.tasks.values())):
                assert far.poll() is None
                time.sleep(0.02)
            os.kill(client.run(os.getpid, workers=[busy])[busy], signal.SIGKILL)
            assert far.wait(180) == 0
        finished = [each.key for each in cluster.scheduler.transition_log if each.finish == "memory"]
        assert len(finished) == len(set(finished)) == 6
    run(tmp_path / "near", **slow)
    assert same_results(tmp_path / "far", tmp_path / "near")


def test_a_stored_config_and_folder_of_format_1_still_open_whole(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    stored = pd.read_csv(tmp_path / "out/runs/branin,random,0.csv")
    assert (
        CliRunner().invoke(app, ["run", str(tmp_path / "config.yaml"), "--out", str(tmp_path / "out")]).exit_code == 0
    )
    pd.testing.assert_frame_equal(results(tmp_path), stored)


@pytest.mark.parametrize("chosen", [False, True])
def test_a_seeds_rows_do_not_depend_on_its_group(tmp_path, chosen):
    settings = {"methods": ["phidro", "pointwise"], "noise": 0.1, "radius": 1, "steps": 8, "choose_context": chosen}
    run(tmp_path / "together", seeds=3, **settings)
    for seeds in ([1], [1, 2, 0], 3):
        run(tmp_path / "apart", seeds=seeds, **settings)
    assert same_results(tmp_path / "together", tmp_path / "apart")


def test_seeds_are_played_in_groups_that_fit_the_memory_and_share_their_seconds(tmp_path, monkeypatch):
    sizes, ask, now = [], trial.ask_each, [0.0]

    def counted(optimizers, n, **options):
        sizes.append(len(optimizers))
        now[0] += 6
        return ask(optimizers, n, **options)

    monkeypatch.setattr(trial, "ask_each", counted)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(trial, "free_bytes", lambda device: 60_000)
    assert run(tmp_path, methods=["phidro"], seeds=6).exit_code == 0
    assert max(sizes) == 3
    assert set(results(tmp_path)["seconds"]) == {2}


def test_a_seed_that_fails_stops_no_other_of_its_group(tmp_path):
    settings = {"methods": ["random"], "reference": "window:3", "seeds": 2}
    outcome = run(tmp_path, problems=[{"name": "trap", "use": f"{OWN}:trap"}], **settings)
    assert re.search("trap, random, seed 1: .*must give finite values", outcome.stderr)
    assert results(tmp_path)["seed"].tolist() == [0] * 4
    for seeds in (2, 1):  # dropping the seed from the config does not hide it
        assert run(tmp_path, problems=[{"name": "trap", "use": f"{OWN}:trap"}], **settings | {"seeds": seeds}).exit_code
        assert "random & 1 (1 failed)" in (tmp_path / "out/summary.tex").read_text()
        assert "random (1 failed)" in (tmp_path / "out/overall.tex").read_text()


def test_auto_counts_the_whole_batch(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    config, problem = load_config("paper"), find_problem("branin")
    plan = Run(config=config.alone("branin", "phidro", 0), fingerprints={}, optimum=None)
    trials = [trial.Trial([plan] * n, SimpleNamespace(problem=problem), Method(), "auto", {}) for n in (1, 8, 1024)]
    assert [each._device() for each in trials] == ["cpu", "cpu", "cuda"]
