"""Turning a folder of runs into results.csv, summary tables and regret curves."""

import math
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import matplotlib
import pandas as pd
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phidro.bench.folder import ResultFolder, planned_runs
from phidro.plots import COLOURS

_STYLES = [(colour, line) for line in ("-", "--", ":", "-.") for colour in COLOURS]
_MEASURES = {"simple_regret": "Simple regret", "cumulative_regret": "Cumulative regret"}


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
    left = [run for run in runs if not folder.is_finished(run)]
    missing = [f"{run.problem}, {run.method}, seed {run.seed}: {folder.failure(run) or 'not finished'}" for run in left]
    notes = "\nRuns left out:\n\n" + "".join(f"    {line}\n" for line in missing) if missing else ""
    if len(missing) == len(runs):
        folder.write("summary.md", notes)
        return Report(pd.DataFrame(), missing)

    results = pd.concat(
        [folder.load(run, config.of(run.problem).steps) for run in runs if run not in left], ignore_index=True
    )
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


def summarize(results: pd.DataFrame, with_outcomes: bool) -> pd.DataFrame:
    """Return a table of text with a row per problem and method, in the order of the results.

    Figures are means over seeds ± their standard errors. Each "Δ" is the 95% t-interval of the difference from the
    problem's first method, paired by seed.
    """
    runs = results.groupby(["problem", "method", "seed"], sort=False)
    measures = {"simple regret": runs["simple_regret"].last(), "cumulative regret": runs["cumulative_regret"].last()}
    if with_outcomes:
        worst_tenth = runs["outcome"].apply(lambda run: run.nsmallest(math.ceil(len(run) / 10)).mean())
        measures = {"mean outcome": runs["outcome"].mean(), "worst tenth": worst_tenth} | measures
    finals = pd.DataFrame(measures)
    rows = []
    for problem, of_problem in finals.groupby("problem", sort=False):
        by_method = {name: each.droplevel([0, 1]) for name, each in of_problem.groupby("method", sort=False)}
        first = next(iter(by_method.values()))
        for method, seeds in by_method.items():
            row = {"problem": problem, "method": method, "seeds": str(len(seeds))}
            for position, name in enumerate(measures):
                row[name] = _mean_and_error(seeds[name])
                if position < 2:
                    row[f"Δ {name}"] = "" if seeds is first else _interval((seeds[name] - first[name]).dropna())
            rows.append(row)
    return pd.DataFrame(rows)


def as_markdown(table: pd.DataFrame) -> str:
    """Return a summary as a Markdown table."""
    lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(table: pd.DataFrame) -> str:
    """Return a summary as a LaTeX table for the booktabs package."""
    styled = table.style.hide(axis="index").format(escape="latex")
    latex = styled.to_latex(hrules=True, column_format="ll" + "r" * (table.shape[1] - 2))
    return latex.replace("±", r"$\pm$").replace("Δ", r"$\Delta$")


def _mean_and_error(values: pd.Series) -> str:
    return _figure(values.mean(), 3) + (f" ± {_figure(scipy.stats.sem(values), 2)}" if len(values) > 1 else "")


def _interval(differences: pd.Series) -> str:
    if len(differences) < 2:
        return ""
    margin = scipy.stats.t.ppf(0.975, len(differences) - 1) * scipy.stats.sem(differences)
    return f"[{_figure(differences.mean() - margin, 2)}, {_figure(differences.mean() + margin, 2)}]"


def _figure(number: float, digits: int) -> str:
    return f"{number:.0f}" if abs(number) >= 10**digits - 0.5 else f"{number:.{digits}g}"


def regret_figure(results: pd.DataFrame, methods: list[str]) -> Figure:
    """Return mean regret over seeds with standard-error bands: a panel per problem and measure."""
    problems, styles = results["problem"].unique(), dict(zip(methods, cycle(_STYLES), strict=False))
    if len(problems) == 1:
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        panels = figure.subplots(1, 2, squeeze=False).T
    else:
        figure = Figure(figsize=(max(3.1 * len(problems), 8), 5.8), layout="constrained")
        panels = figure.subplots(2, len(problems), squeeze=False)
    for row, (measure, label) in zip(panels, _MEASURES.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, problem in zip(row, problems, strict=True):
            _draw(axes, results[results["problem"] == problem].dropna(subset=measure), measure, styles)
            axes.set(title=problem, xlabel="Step")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    shown = [method for method in methods if method in lines]
    figure.legend([lines[name] for name in shown], shown, loc="outside lower center", ncols=6, frameon=False)
    return figure


def _draw(axes: Axes, results: pd.DataFrame, measure: str, styles: dict[str, tuple[str, str]]) -> None:
    curves = results.groupby(["method", "step"])[measure].agg(["mean", "sem"])
    for rank, (method, (colour, line)) in enumerate(styles.items()):
        if method in curves.index:
            mean, error = curves.loc[method]["mean"], curves.loc[method]["sem"]
            width, order = (1.4, 3) if rank else (2.2, 4)  # the first method stands out
            axes.plot(mean, color=colour, linestyle=line, linewidth=width, label=method, zorder=order)
            axes.fill_between(mean.index, mean - error, mean + error, color=colour, alpha=0.13, linewidth=0)
    means = curves["mean"]
    if measure == "simple_regret" and 0 < 30 * means.min() < means.max():
        axes.set(yscale="log", ylim=(means.min() / 2, means.max() * 2))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
