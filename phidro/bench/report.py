"""Turning a folder of runs into results.csv, figures and tables."""

from dataclasses import dataclass
from pathlib import Path

import matplotlib
import pandas as pd

from phidro.bench.figures import regret_figure
from phidro.bench.folder import ResultFolder, planned_runs
from phidro.bench.summary import as_latex, as_markdown, summarize


@dataclass(frozen=True)
class Report:
    """The summary table, and a line for each run that failed or has not finished."""

    table: pd.DataFrame
    missing: list[str]


def write_report(out: Path) -> Report:
    """Write ``results.csv``, ``regret.png``, ``regret.pdf``, ``summary.md`` and ``summary.tex`` from finished runs."""
    folder = ResultFolder(Path(out))
    config = folder.config()
    problems, methods = ([entry.name for entry in entries] for entries in (config.problems, config.methods))
    runs = sorted(planned_runs(config), key=lambda run: (problems.index(run.problem), methods.index(run.method)))
    missing = [
        f"{run.problem}, {run.method}, seed {run.seed}: {folder.failure(run) or 'not finished'}"
        for run in runs
        if not folder.is_finished(run)
    ]
    notes = "\nRuns left out:\n\n" + "".join(f"    {line}\n" for line in missing) if missing else ""
    if len(missing) == len(runs):
        folder.write("summary.md", notes)
        return Report(pd.DataFrame(), missing)

    results = pd.concat([folder.load(run, config.steps) for run in runs if folder.is_finished(run)], ignore_index=True)
    # A series has no one optimum, and what counts there is the realised outcome.
    table = summarize(results, with_outcomes=None in folder.manifest()["optima"].values())
    folder.write("results.csv", results.to_csv(index=False, lineterminator="\n"))
    folder.write("summary.md", as_markdown(table) + notes)
    folder.write("summary.tex", as_latex(table))
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
        figure = regret_figure(results, methods)
        for suffix in ("png", "pdf"):
            figure.savefig(folder.path / f"regret.{suffix}", dpi=150)
    return Report(table, missing)
