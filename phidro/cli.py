"""The ``phidro`` command. Heavy imports wait inside the commands, so that ``--help`` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

app = typer.Typer(
    help="Distributionally robust Bayesian optimization with φ-divergences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as quickstart.")],
    out: Annotated[Path | None, typer.Option(help="The folder of results.", show_default="results/CONFIG")] = None,
    device: Annotated[Device, typer.Option(help="Where the models run.")] = Device.auto,
    jobs: Annotated[int, typer.Option(min=1, help="How many runs go at once.")] = 1,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")] = None,
) -> None:
    """Run a benchmark, or resume it, and report on it."""
    from phidro.bench import load_config, run_config

    out = out or Path("results", Path(config).stem)
    sys.path += [str(Path(config).resolve().parent), str(Path.cwd())]  # where a config's own problems and methods lie
    with _plain_errors():
        run_config(load_config(config), out, device.value, jobs, scheduler)
    report(out)


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="A folder that `phidro run` wrote.")]) -> None:
    """Write a benchmark's regret curves and tables. Exits with 1 if any run failed or is unfinished."""
    from phidro.bench import write_report

    with _plain_errors():
        written = write_report(folder)
    table = Table(*written.table.columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in written.table.to_numpy():
        table.add_row(*row)
    natural_width = Console(width=1000).measure(table).maximum  # a narrow terminal must not cut figures short
    Console(width=max(natural_width, 1), emoji=False).print(table, crop=False)
    for line in written.missing:
        typer.echo(f"Left out: {line}", err=True)
    typer.echo(f"Results are in {folder}", err=True)
    raise typer.Exit(1 if written.missing else 0)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Show a user's mistake as one line, without a traceback."""
    try:
        yield
    except (ValueError, OSError, MemoryError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
