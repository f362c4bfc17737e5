"""The ``phidro`` command. Heavy imports wait inside the commands, so that ``--help`` is quick."""

import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table

from phidro import __version__

if TYPE_CHECKING:
    import pandas as pd

    from phidro.campaign import Study
    from phidro.campaign.sheet import Sheet
    from phidro.study import Optimizer

StudyPath = Annotated[Path, typer.Argument(metavar="STUDY.yaml", help="The study's settings.")]
DataPath = Annotated[Path, typer.Argument(metavar="DATA", help="Its experiments, as CSV or .xlsx.")]
Fixes = Annotated[
    list[str] | None, typer.Option("--fix", metavar="NAME=VALUE", help="Hold a parameter, or give a known context.")
]
_PATIENCE = 3.0  # seconds before progress is shown


class _Command(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Write UTF-8 to files and pipes on every system, since Windows' default has no φ, and miss no failed write."""
        if sys.stdout is None:
            sys.exit("Error: standard output is closed.")
        if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):  # unbuffered, a short write goes unnoticed
            sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
        with _plain_errors():
            return super().__call__(*args, **kwargs)


app = _Command(
    help="Distributionally robust Bayesian optimization with φ-divergences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"phidro {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def suggest(
    study_file: StudyPath,
    data: DataPath,
    n: Annotated[int, typer.Option("-n", min=1, help="How many experiments.")] = 1,
    fix: Fixes = None,
    append: Annotated[bool, typer.Option("--append", help="Also add them to the data file: all, or none.")] = False,
) -> None:
    """Print the next experiments as CSV. In the data file they are pending until their outcomes are filled in."""
    from phidro.campaign.appending import append_rows
    from phidro.campaign.grids import is_workbook

    with _plain_errors():
        if (redirected := _is_standard_output(data)) and is_workbook(data):
            raise ValueError(f"CSV rows cannot be sent to the workbook {data}; use --append.")
        if append and not data.exists() and data.suffix.lower() not in (".csv", ".xlsx"):
            raise ValueError(f"The name of a new data file must end in .csv or .xlsx, got {data}.")
        study, optimizer, sheet = _read(study_file, data, may_be_new=True)
        with _progress_shown():
            rows = optimizer.ask(n, study._fixed(fix or []))
        if not redirected:  # first, so that no row is added by a command that fails
            typer.echo(sheet.format(rows).encode(), nl=False)
        if append or redirected:
            added = append_rows(data, sheet, rows, sys.stdout.fileno() if redirected else None)
            where = f"row {added[0]}" if len(added) == 1 else f"rows {added[0]} to {added[-1]}"
            typer.echo(f"{data}: added {len(added)} pending, in {where}.", err=True)


@app.command()
def recommend(
    study_file: StudyPath,
    data: DataPath,
    fix: Fixes = None,
    at_least: Annotated[float | None, typer.Option(help="Keep this worst case out to the largest radius.")] = None,
    at_most: Annotated[float | None, typer.Option(help="The same where small values are good.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .pdf or .svg file.")] = None,
    page: Annotated[
        Path | None, typer.Option("--report", metavar="FILE.html", help="Also write one whole page.")
    ] = None,
) -> None:
    """Print the robust choice and its rivals or, for several goals, the robust Pareto set."""
    with _plain_errors():
        for option, path, endings in [
            ("--plot", plot, [".png", ".pdf", ".svg"]),
            ("--report", page, [".html", ".htm"]),
        ]:
            if path and (
                path.suffix.lower() not in endings or path.resolve() in (data.resolve(), study_file.resolve())
            ):
                raise ValueError(f"{option} needs a file of its own that ends in {' or '.join(endings)}, got {path}.")
        from phidro.campaign.advice import Advice
        from phidro.campaign.summary import sections

        study, optimizer, sheet = _read(study_file, data, may_be_new=False)
        with _progress_shown():
            fixed = study._fixed(fix or [])
            advice = Advice.of(optimizer, sheet, study.divergence, fixed, at_least=at_least, at_most=at_most)
        try:
            parts = [part for _, its in sections(advice) if its for part in ["", *its]][1:]
            typer.echo(advice.as_json()) if as_json else _print(*parts)
        finally:  # the files are wanted even if no one reads the text to its end
            if plot or page:
                from phidro.page import write_files

                with _progress_shown():
                    write_files(advice, plot, page, f"{study_file.name} and {data.name}")
        for path in filter(None, (plot, page)):
            typer.echo(f"Wrote {path}", err=True)


@app.command()
def radius(
    study_file: StudyPath,
    history: Annotated[Path, typer.Argument(help="Past contexts, as CSV or .xlsx, with a column of periods or sites.")],
    by: Annotated[str, typer.Option(help="The name of that column.")],
    level: Annotated[float, typer.Option(help="The share of such shifts to cover.")] = 0.9,
) -> None:
    """Print the radius that would have covered the shifts of the study's contexts between periods or sites."""
    from phidro.campaign import Study
    from phidro.campaign.columns import Columns
    from phidro.campaign.sheet import Sheet
    from phidro.study.shifts import radius_from_shifts

    with _plain_errors():
        columns = (study := Study.load(study_file)).columns
        labels = [] if by in columns.contexts else [by]
        controls = [name for name in columns.controls if name in columns.contexts]
        rows = Sheet.read(history, Columns(columns.contexts, {}, [], columns.blanks, controls, labels)).rows
        spellings = dict[str, str]()
        for label in (row[by] for row in rows if labels):
            if (first := spellings.setdefault(label.casefold(), label)) != label:
                raise ValueError(f"{history}, column {by!r}: {first!r} and {label!r} differ only in case; change one.")
        typer.echo(f"{radius_from_shifts(rows, by, study.divergence, level):.3g}")
        groups = len({row[by] for row in rows})
        typer.echo(f"{groups} groups can vouch for a share of at most {groups / (groups + 1):.0%}.", err=True)


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as quickstart.")],
    out: Annotated[Path | None, typer.Option(help="The folder of results.", show_default="results/CONFIG")] = None,
    device: Annotated[
        Device, typer.Option(help="Where the models run; auto takes a GPU for large groups only.")
    ] = Device.auto,
    jobs: Annotated[int, typer.Option(min=1, help="How many groups of runs go at once.")] = 1,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")] = None,
    same_code: Annotated[bool, typer.Option("--same-code", help="Vouch that edited code computes the same.")] = False,
) -> None:
    """Run a benchmark, or resume or extend it, and report on it."""
    from phidro.bench import load_config, run_config

    out = out or Path("results", Path(config).stem)
    sys.path += [str(Path(config).resolve().parent), str(Path.cwd())]  # where a config's own problems and methods lie
    with _plain_errors():
        run_config(load_config(config), out, device.value, jobs, scheduler, same_code)
    report([out])


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that `phidro run` wrote.")],
    out: Annotated[Path | None, typer.Option(help="Where to write.", show_default="the folder, or a new one")] = None,
    divergence: Annotated[str | None, typer.Option(help="Measure regret in this divergence instead.")] = None,
    radius: Annotated[float | None, typer.Option(help="Measure regret at this radius instead.")] = None,
    reach: Annotated[float, typer.Option(help="Count the experiments to this normalised regret.")] = 0.1,
) -> None:
    """Write a benchmark's regret curves and tables. Exits with 1 if any run or file is missing."""
    from phidro.bench import write_report

    sys.path.append(str(Path.cwd()))  # where the problems lie that are to be rescored
    with _plain_errors():
        written = write_report(*folders, into=out, divergence=divergence, radius=radius, reach=reach)
        _print(written.table, written.overall)
    for line in [*(f"Left out: {line}" for line in written.missing), *written.errors]:
        typer.echo(line, err=True)
    if not written.errors:
        typer.echo(f"Results are in {written.folder}", err=True)
    raise typer.Exit(1 if written.missing or written.errors else 0)


def _print(*parts: "str | pd.DataFrame") -> None:
    console = Console(width=10**5, markup=False, emoji=False, highlight=False)  # no figure is cut short
    with console.capture() as text:
        for part in parts:
            console.print(part if isinstance(part, str) else _table(part))
    typer.echo(text.get(), nl=False)


def _table(cells: "pd.DataFrame") -> Table:
    table = Table(*cells.columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in cells.to_numpy():
        table.add_row(*row)
    return table


def _read(study_file: Path, data: Path, may_be_new: bool) -> tuple["Study", "Optimizer", "Sheet"]:
    """Read both files, and say what the data hold."""
    from phidro.campaign import Study
    from phidro.campaign.sheet import Sheet
    from phidro.campaign.summary import what_was_read

    study, new = Study.load(study_file), may_be_new and not data.exists()
    sheet = Sheet.empty(study.columns, study.sheets) if new else Sheet.read(data, study.columns, study.sheets)
    optimizer = study.optimizer()
    optimizer.tell(sheet.rows)
    for line in ["it does not exist, so this is a new study."] if new else what_was_read(optimizer, sheet):
        typer.echo(f"{data}: {line}", err=True)
    return study, optimizer, sheet


def _is_standard_output(path: Path) -> bool:
    """Return whether the shell is appending our output to this file."""
    with suppress(OSError):
        return os.path.samestat(os.fstat(sys.stdout.fileno()), path.stat())
    return False


@contextmanager
def _progress_shown() -> Iterator[None]:
    """Once work has taken a few seconds, say what it is at: in place on a terminal, and now and then elsewhere."""
    from phidro.progress import reported_to

    console, stages, done, started = Console(stderr=True), ["Starting"], threading.Event(), time.monotonic()

    def show() -> None:
        wait = _PATIENCE
        live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        with live if console.is_terminal else nullcontext():
            while not done.wait(wait):
                line = f"{stages[-1]} ... {time.monotonic() - started:.0f} s"
                wait = 0.3 if console.is_terminal else 10
                live.update(line, refresh=True) if console.is_terminal else typer.echo(line, err=True)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        with reported_to(stages.append):
            yield
    finally:
        done.set()
        thread.join()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Show a user's mistake, a closed pipe or a full disk in plain words, without a traceback."""
    try:
        yield
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError":  # torch may not be loaded
            raise
        typer.echo(f"Error: {error}", err=True)
        try:
            sys.stdout.flush()
        except OSError:  # Python would try once more as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(2) from None
