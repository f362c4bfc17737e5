import csv
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from phidro import cli
from phidro.campaign import Study

STUDY, DATA = "coating.yaml", "coating.csv"


@pytest.fixture(autouse=True)
def in_a_copy_of_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples"))


def phidro(*arguments):
    return CliRunner().invoke(cli.app, arguments)


def test_suggest_prints_what_the_optimizer_asks_and_nothing_else():
    before = Path(DATA).read_bytes()
    result = phidro("suggest", STUDY, DATA, "-n", "2")
    asked = [{name: str(value) for name, value in row.items()} for row in Study.load(STUDY).optimizer(DATA).ask(2)]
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
    assert re.fullmatch(re.escape(start) + rb"\r\n(;[a-z]+;\d+,\d+;\d+,\d+;;\r\n){2}", Path("new.csv").read_bytes())


def test_recommend_sets_the_robust_choice_beside_the_best_on_average_and_plots():
    for name in (STUDY, DATA):
        text = (
            Path(name)
            .read_text()
            .replace("urethane", '"[/b]:smile: $\\\\x$"' if name == STUDY else "[/b]:smile: $\\x$")
        )
        Path(name).write_text(text)
    before = Path(DATA).read_bytes()
    result = phidro("recommend", STUDY, DATA, "--plot", "plots/coating.png")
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
    assert (result.returncode, result.stderr.decode().splitlines()[1:]) == (2, ["Error: [Errno 32] Broken pipe"])
    assert Path("coating.png").stat().st_size > 10**4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["--help"], ["suggest", STUDY, "new.csv"]])
def test_a_full_disk_is_one_line(arguments):
    with open("/dev/full", "w") as full:
        said = as_a_process(*arguments, stdout=full).stderr.decode().splitlines()
    assert [line for line in said if not line.startswith("new.csv")] == ["Error: [Errno 28] No space left on device"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["suggest", STUDY, "bad.csv"], "bad.csv, row 3, column 'resin': 'glue' is not a level"),
        (["suggest", "absent.yaml", DATA], "absent.yaml"),
        (["suggest", DATA, STUDY], "coating.csv must hold 'key: value' lines"),
        (["suggest", STUDY, DATA, "-n", "501"], "from 1 to 500"),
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
