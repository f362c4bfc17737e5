"""What regret is measured from, and in which unit."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from phidro.bench.folder import ResultFolder
from tests.bench import own_parts
from tests.bench.test_runner import OWN, invoke, results, run

NEEDLE = {"problems": [{"name": "needle", "use": f"{OWN}:needle"}], "seeds": 1, "steps": 1, "initial": 3}
LUCKY = {"name": "lucky", "use": f"{OWN}:aiming", "options": {"at": 0.12349}}  # on the needle, which is 1.6 there


def normalised(folder):
    lines = (line.split(" | ") for line in (folder / "summary.md").read_text().split("\n\n")[1].splitlines()[2:])
    return {line[0].removeprefix("| "): line[2] for line in lines}


def as_stored_by_c97a017(folder, lower=0):
    """It kept neither the unit nor the starts, and may have found a lower optimum."""
    for path in folder.glob("runs/*.json"):
        stored = json.loads(path.read_text())
        del stored["optima"], stored["random_regret"], stored["fingerprints"]["starts"]
        stored["optimum"] -= lower
        for each in (each for each in stored["experiments"] if each["step"] == 1):
            each.update({key: each[key] - lower for key in ("regret", "cumulative_regret", "simple_regret")})
        path.write_text(json.dumps(stored))


def test_rounding_puts_no_floor_under_regret(tmp_path):
    run(tmp_path, **NEEDLE | {"problems": [f"{OWN}:kink"], "methods": [LUCKY | {"options": {"at": 0.12345}}]})
    assert results(tmp_path)[["regret", "simple_regret"]].max(axis=None) < 0.003  # 0.1235 would have 0.05


@pytest.mark.parametrize(
    "settings", [{}, {"problems": [{"name": "needle", "use": f"{OWN}:needle_in_a_series"}], "reference": "window:2"}]
)
def test_a_run_that_beats_the_optimum_raises_it_for_every_run(tmp_path, settings):
    def check(folder):
        table = results(folder).set_index("method")
        for measure in ("regret", "cumulative_regret", "simple_regret"):
            assert table.loc["nothing", measure] == pytest.approx(2, abs=1e-6)
            assert table.loc["lucky", measure] == pytest.approx(0.4, abs=0.1)
        assert float(normalised(folder / "out")["nothing"]) == pytest.approx(
            2 / 1.5, abs=0.01
        )  # a random decision is worth 0.5

    run(tmp_path / "a", methods=["nothing"], **NEEDLE | settings)
    assert results(tmp_path / "a")["regret"].tolist() == [1]
    run(tmp_path / "b", methods=[LUCKY], **NEEDLE | settings)
    invoke("report", tmp_path / "a/out", tmp_path / "b/out", "--out", tmp_path / "both/out")
    check(tmp_path / "both")
    run(tmp_path / "a", methods=["nothing", LUCKY], **NEEDLE | settings)
    check(tmp_path / "a")
    assert ResultFolder(tmp_path / "a/out").runs()[0].experiments[-1].regret == pytest.approx(2)
    optima = json.loads((tmp_path / "a/out/manifest.json").read_text())["optima"]
    assert optima == {"needle": None if settings else pytest.approx(2)}
    invoke("report", tmp_path / "a/out", "--radius", 1, "--out", tmp_path / "rescored/out")
    check(tmp_path / "rescored")


def test_starts_that_are_added_later_rescore_the_finished_runs(tmp_path, monkeypatch):
    run(tmp_path, methods=["nothing"], **NEEDLE)
    monkeypatch.setattr(f"{OWN}.needle", own_parts.needle_with_a_start())
    assert run(tmp_path, methods=["nothing"], **NEEDLE).exit_code == 0
    assert results(tmp_path)["regret"].tolist() == pytest.approx([2])


def test_normalised_regret_is_in_units_of_a_random_decisions_whatever_the_methods(tmp_path):
    """The regret is (x + 0.5)², which is 9 / 4 at the lower limit and 19 / 12 on average over [-2, 2]."""
    for name, methods in {"a": ["nothing"], "b": ["random", "nothing"]}.items():
        run(tmp_path / name, methods=methods, seeds=1, steps=1)
        assert normalised(tmp_path / name / "out")["nothing"] == f"{27 / 19:.3g}"


def test_an_older_folder_gains_the_unit_and_the_better_optimum(tmp_path):
    settings = {"problems": ["branin", *NEEDLE["problems"]], "methods": ["nothing"], "seeds": 1, "steps": 1}
    run(tmp_path, **settings)
    table, figures = results(tmp_path), normalised(tmp_path / "out")
    as_stored_by_c97a017(tmp_path / "out", lower=0.25)
    assert invoke("report", tmp_path / "out").exit_code == 0  # which imports no problem of the user's
    assert (table["regret"] - results(tmp_path)["regret"]).tolist() == pytest.approx([0, 0.25])
    assert normalised(tmp_path / "out")["nothing"].endswith("(on 1)")
    assert "leaves out runs on needle" in (tmp_path / "out/summary.md").read_text()
    assert run(tmp_path, **settings).exit_code == 0
    pd.testing.assert_frame_equal(results(tmp_path), table)
    assert normalised(tmp_path / "out") == figures


def test_a_folder_of_format_1_gains_them_too(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1/out", tmp_path / "out")
    run(tmp_path / "new", problems=["branin"], methods=["nothing"], radius=1, seeds=1, steps=1)
    unit, path = ResultFolder(tmp_path / "new/out").runs()[0].random_regret, tmp_path / "out/manifest.json"
    path.write_text(path.read_text().replace("-52.46", "-62.46"))
    invoke("report", tmp_path / "out")
    assert results(tmp_path)["simple_regret"].iloc[-1] == pytest.approx(93.319097)
    assert normalised(tmp_path / "out") == {"random": f"{93.319097 / unit:.3g}"}


def test_a_folder_that_inherited_a_radius_keeps_it_and_grows_with_a_config_that_states_it(tmp_path):
    settings = {"radius": 0.5, "steps": 1, "methods": [{"name": "nothing", "divergence": "kl"}]}
    assert run(tmp_path, format=1, seeds=1, evaluation={"divergence": "cvar"}, **settings).exit_code == 0
    assert invoke("report", tmp_path / "out").exit_code == 0
    settings["methods"][0]["radius"] = 0.5
    assert run(tmp_path, seeds=2, evaluation={"divergence": "cvar", "radius": 0.5}, **settings).exit_code == 0
    assert results(tmp_path)["regret"].tolist() == pytest.approx([4, 4])  # the worst half is best at x = 0


def test_one_radius_is_not_given_to_two_divergences(tmp_path):
    for name in ("kl", "tv"):
        run(tmp_path / name, methods=["nothing"], **NEEDLE | {"divergence": name})
    assert "judged in kl and tv" in invoke("report", tmp_path / "kl/out", tmp_path / "tv/out", "--radius", 1).stderr


def test_an_infinite_outcome_that_only_one_method_meets_fails_the_run(tmp_path):
    method = LUCKY | {"options": {"at": 0.12345}}
    outcome = run(tmp_path, **NEEDLE | {"problems": [f"{OWN}:pit"], "methods": [method, "nothing"]})
    assert "lucky, seed 0: ValueError: The problem's function must give finite values" in outcome.stderr
    assert results(tmp_path)["method"].tolist() == ["nothing"]
