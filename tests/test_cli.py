import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from phidro import __version__, cli, progress, radius_from_shifts
from phidro.campaign import Study

STUDY, DATA = "coating.yaml", "coating.csv"


@pytest.fixture(autouse=True)
def in_a_copy_of_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples"))


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(cli, "_PATIENCE", 1e6)


def phidro(*arguments):
    return CliRunner().invoke(cli.app, arguments)


def test_suggest_prints_what_the_optimizer_asks_and_nothing_else():
    before = Path(DATA).read_bytes()
    result = phidro("suggest", STUDY, DATA, "-n", "2")
    asked = [
        {name: str(value).removesuffix(".0") for name, value in row.items()}
        for row in Study.load(STUDY).optimizer(DATA).ask(2)
    ]
    assert list(csv.DictReader(io.StringIO(result.stdout))) == [
        row | dict.fromkeys(["surface", "humidity", "adhesion"], "") for row in asked
    ]
    assert re.fullmatch(r"coating.csv: \d+ finished, 2 pending, \d+ failed.\n", result.stderr)
    assert Path(DATA).read_bytes() == before


def test_with_no_data_suggest_gives_the_initial_design_and_goes_on_from_its_own_output():
    whole, first = (phidro("suggest", STUDY, "new.csv", "-n", n) for n in ("4", "2"))
    assert "does not exist" in first.stderr
    assert not Path("new.csv").exists()
    Path("new.csv").write_text(first.stdout)
    second = phidro("suggest", STUDY, "new.csv", "-n", "2")
    assert "0 finished, 2 pending" in second.stderr
    assert len({*whole.stdout.splitlines()}) == 5
    assert first.stdout.splitlines() == whole.stdout.splitlines()[:3]
    assert len({*first.stdout.splitlines(), *second.stdout.splitlines()}) == 5


def test_output_sent_to_the_end_of_the_data_file_continues_it(monkeypatch):
    start = b"adhesion;resin;hardener;thinner;surface;humidity\r\n7,5;epoxy;10;5;steel;50"
    Path("new.csv").write_bytes(start)
    with open("new.csv", "a", encoding="utf-8") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        cli.suggest(Path(STUDY), Path("new.csv"), 2)
    assert re.fullmatch(re.escape(start) + rb"\r\n(;[a-z]+;[\d,]+;[\d,]+;;\r\n){2}", Path("new.csv").read_bytes())


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
def test_append_starts_a_file_and_adds_to_it_the_rows_that_it_prints(name):
    results = [phidro("suggest", STUDY, name, "-n", n, "--append") for n in "31"]
    said = [f"{name}: added 3 pending, in rows 2 to 4.", f"{name}: added 1 pending, in row 5."]
    assert [result.stderr.splitlines()[-1] for result in results] == said
    Path("printed.csv").write_text("".join(result.stdout for result in results))
    added, meant = (Study.load(STUDY).optimizer(each).history for each in (name, "printed.csv"))
    assert len(added) == 4
    assert added.equals(meant)


def test_the_version_is_printed():
    assert phidro("--version").stdout == f"phidro {__version__}\n"


def test_recommend_sets_the_robust_choice_beside_the_best_on_average_and_plots():
    for name in (STUDY, DATA):
        text = (
            Path(name)
            .read_text()
            .replace("urethane", '"[/b]:smile: $\\\\x$"' if name == STUDY else "[/b]:smile: $\\x$")
        )
        Path(name).write_text(text)
    before = Path(DATA).read_bytes()
    result = phidro("recommend", STUDY, DATA, "--plot", "plots/coating.png", "--report", "coating.html")
    assert result.exit_code == 0, result.output
    assert re.search(r"Robust choice +Best on average", result.stdout)
    assert re.search(r"resin +\[/b\]:smile: \$\\x\$ +epoxy", result.stdout)
    mean, worst = (
        [float(number) for number in re.findall(r"[\d.]+", re.search(f"{label} adhesion(.*)", result.stdout)[1])]
        for label in ("Mean", "Worst-case")
    )
    assert mean[1] < mean[0] < mean[2] < mean[3]
    assert worst[4] < worst[3] < worst[5] < worst[0]
    assert re.search(r"Best on average: the worst case leans(.*\n){4} surface galvanised", result.stdout)
    assert Path("plots/coating.png").read_bytes().startswith(b"\x89PNG")
    assert Path(DATA).read_bytes() == before
    assert re.search(r"Chance of being best +Run", result.stdout)
    page = Path("coating.html").read_text()
    assert "[/b]:smile: $\\x$" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3


def small_study(outcome, rows):
    Path("s.yaml").write_text(
        "parameters: {k: {levels: [a, <b>x</b>, c]}, T: {low: 0, high: 10, step: 5}}\n"
        "contexts: {lot: {levels: [u, v]}}\n"
        f"outcome: {outcome}\nradius: 0.2\ndivergence: tv\n"
    )
    Path("d.csv").write_text("k,T,lot,y,z\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


GRID = [
    (k, T, lot, T + 3 * (k == "a") - 2 * (lot == "v"), T) for k in ("a", "<b>x</b>") for T in (0, 5, 10) for lot in "uv"
]


def test_json_has_what_python_gives_with_fixed_values_and_a_value_to_keep():
    small_study("y", GRID)
    said = json.loads(phidro("recommend", "s.yaml", "d.csv", "--json", "--fix", "t=5", "--at-least", "6.5").stdout)
    choice = Study.load("s.yaml").optimizer("d.csv").recommend(fixed={"T": 5}, at_least=6.5)
    assert said["recommendation"] == json.loads(json.dumps(asdict(choice)))
    assert (choice.parameters, choice.radius) == ({"k": "a", "T": 5}, pytest.approx(0.5, abs=0.15))
    assert (said["experiments"]["finished"], said["untested"], said["fixed"]) == (12, {"k": ["c"]}, {"T": 5})
    plate = phidro("suggest", "s.yaml", "d.csv", "-n", "2", "--fix", "T=10", "--fix", "lot=V").stdout
    assert re.fullmatch(r"k,T,lot,y,z\n([^,]+,10,v,,\n){2}", plate)


def test_several_goals_give_a_frontier_and_users_text_stays_text_on_the_page():
    small_study("{y: {goal: maximize}, z: {goal: minimize}}", GRID)
    result = phidro("recommend", "s.yaml", "d.csv", "--report", "r.html", "--fix", "k=<b>x</b>")
    assert re.findall(r"\d +<b>x</b> +(\d+) ", result.stdout) == ["10", "5", "0"]
    page = Path("r.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page


def test_limits_that_nothing_meets_are_said_first():
    small_study("{y: {goal: maximize}, z: {at_least: 40}}", GRID)
    assert phidro("recommend", "s.yaml", "d.csv").stdout.startswith("No decision is likely to meet the limits.")


def test_radius_prints_what_the_helper_gives():
    rows = [
        {"lot": lot, "site": site}
        for site, share in zip("abc", (5, 10, 15), strict=True)
        for lot in "u" * share + "v" * 10
    ]
    small_study("y", [])
    pd.DataFrame(rows).to_excel("past.xlsx")
    assert float(phidro("radius", "s.yaml", "past.xlsx", "--by", "site").stdout) == pytest.approx(
        radius_from_shifts(rows, "site", "tv"), rel=0.01
    )


def test_radius_does_not_take_two_spellings_of_a_site_for_two_sites():
    small_study("y", [])
    Path("past.csv").write_text("lot,site\nu,North\nv,South\nv,north\n")
    assert "'North' and 'north' differ only in case" in phidro("radius", "s.yaml", "past.csv", "--by", "site").stderr


def test_slow_work_says_where_it_is(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_PATIENCE", 0.2)
    said, deadline = "", time.monotonic() + 30
    with cli._progress_shown():
        for _ in progress.counted(["only"], "Choosing experiment"):
            while not said and time.monotonic() < deadline:
                said = time.sleep(0.05) or capsys.readouterr().err
    assert said.startswith("Choosing experiment 1 of 1 ...")


def test_recommend_names_mistyped_rows_and_says_whether_the_choice_depends_on_them():
    Path("s.yaml").write_text(
        "parameters: {k: {levels: [a, b]}}\ncontexts: {c: {low: 0, high: 1}, lot: {levels: [u, v]}}\n"
        "outcome: y\nradius: 0.1\ndivergence: tv\n"
    )
    rows = [[k, c / 10, "u", round((k == "a") + 5 + c / 10, 2)] for k in "ab" for c in range(11)]

    def printed(position, column, value):
        changed = [row.copy() for row in rows]
        changed[position][column] = value
        Path("d.csv").write_text("A title\nk,c,lot,y\n" + "".join(",".join(map(str, row)) + "\n" for row in changed))
        return phidro("recommend", "s.yaml", "d.csv").stdout

    assert "Check row" not in (clean := printed(0, 1, 0))
    assert "No result has lot v" in clean
    assert re.search(
        r"row 8: y -1e\+50 is far from .* depends on it: otherwise it would be k a\.", printed(5, 3, -1e50)
    )
    assert re.search(r"row 17: y -54 is far from .* does not depend on it", printed(14, 3, -54))
    assert re.search(r"row 12: c 9 is far outside its range", printed(9, 1, 9))


def test_a_pending_row_that_a_later_one_seems_to_answer_is_named_and_stays_pending():
    Path("new.csv").write_text(
        "resin,hardener,thinner,surface,humidity,adhesion\nepoxy,10.04,5,,,\n\nepoxy,10,5,steel,50,7\n"
    )
    said = phidro("suggest", STUDY, "new.csv").stderr
    assert "1 finished, 1 pending" in said
    assert "row 2 is pending, but row 4 looks like its result" in said


def as_a_process(*arguments, **streams):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", "from phidro.cli import app; app()", *arguments]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, **streams)


def test_redirected_output_is_utf_8_whatever_the_system_prefers():
    assert "φ-divergences" in as_a_process("--help", stdout=subprocess.PIPE).stdout.decode()


def test_a_closed_pipe_is_one_line_and_the_plot_is_still_written():
    reader, writer = os.pipe()
    os.close(reader)
    result = as_a_process("recommend", STUDY, DATA, "--plot", "coating.png", stdout=writer)
    os.close(writer)
    said = [line for line in result.stderr.decode().splitlines()[1:] if not line.endswith(" s")]
    assert (result.returncode, said) == (2, ["Error: [Errno 32] Broken pipe"])
    assert Path("coating.png").stat().st_size > 10**4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["--help"], ["suggest", STUDY, "new.csv"]])
def test_a_full_disk_is_one_line(arguments):
    with open("/dev/full", "w") as full:
        said = as_a_process(*arguments, stdout=full).stderr.decode().splitlines()
    assert [line for line in said if not line.startswith("new.csv")] == ["Error: [Errno 28] No space left on device"]


@pytest.mark.parametrize("output", [DATA, "copy.csv"])
def test_unbuffered_output_that_is_cut_short_is_an_error_and_never_spoils_the_data(output, monkeypatch):
    resource, before = pytest.importorskip("resource"), Path(DATA).read_bytes()
    shutil.copy(DATA, "copy.csv")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    with open(output, "ab") as file:
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(before) + 12,) * 2)
        result = as_a_process("suggest", STUDY, DATA, stdout=file, preexec_fn=limit)
    assert (result.returncode, b"File too large" in result.stderr, Path(DATA).read_bytes()) == (2, True, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["suggest", STUDY, "bad.csv"], "bad.csv, row 3, column 'resin': 'glue' is not a level"),
        (["suggest", "absent.yaml", DATA], "absent.yaml"),
        (["suggest", DATA, STUDY], "coating.csv must hold 'key: value' lines"),
        (["suggest", STUDY, DATA, "-n", "501"], "from 1 to 500"),
        (["suggest", STUDY, DATA, "--fix", "resin"], "give name=value"),
        (["suggest", STUDY, DATA, "--fix", "hardener=40"], "the nearest value that is allowed is 30"),
        (["suggest", STUDY, "new.ods", "--append"], "must end in .csv or .xlsx"),
        (["recommend", STUDY, DATA, "--report", "page.txt"], "--report needs a file of its own"),
        (["recommend", STUDY, "absent.csv"], "absent.csv"),
        (["recommend", STUDY, "empty.csv"], "nothing to recommend"),
        (["recommend", STUDY, DATA, "--plot", DATA], "--plot needs a file of its own"),
    ],
)
def test_a_mistake_is_one_line_on_standard_error(arguments, message):
    Path("bad.csv").write_text(re.sub(r"(adhesion\n)\w+", r"\1glue", Path(DATA).read_text()))
    Path("empty.csv").touch()
    result = phidro(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"Error: .*{re.escape(message)}.*", result.stderr.splitlines()[-1])


def test_a_gpu_that_runs_out_of_memory_is_one_line(monkeypatch):
    def ask(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("phidro.Optimizer.ask", ask)
    files = [str(Path(__file__).parents[1] / "examples" / f"coating.{ending}") for ending in ("yaml", "csv")]
    outcome = CliRunner().invoke(cli.app, ["suggest", *files])
    assert (outcome.exit_code, outcome.stderr.splitlines()[-1]) == (2, "Error: CUDA out of memory")
