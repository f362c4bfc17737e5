"""The figures of a benchmark."""

import io
from itertools import cycle

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phidro.plots import COLOURS

_STYLES = [(colour, line) for line in ("-", "--", ":", "-.") for colour in COLOURS]
_MEASURES = {"simple_regret": "Simple regret", "cumulative_regret": "Cumulative regret"}
_COLUMNS = 4


def drawn(results: pd.DataFrame, against_time: bool, suffix: str) -> bytes:
    """Return ``regret_figure`` as the content of a file."""
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
        regret_figure(results, against_time).savefig(file := io.BytesIO(), format=suffix, dpi=150)
    return file.getvalue()


def regret_figure(results: pd.DataFrame, against_time: bool) -> Figure:
    """Return mean regret over seeds with standard-error bands: a panel per problem and measure.

    Against time, there is only the simple regret, at the mean time that the steps so far took.
    """
    problems, methods = results["problem"].unique(), results["method"].unique()
    styles, measures = dict(zip(methods, cycle(_STYLES), strict=False)), list(_MEASURES)[: 1 if against_time else 2]
    results = results.assign(time=results.groupby(["problem", "method", "seed"])["seconds"].cumsum())
    panels = [(problem, measure) for measure in measures for problem in problems]
    columns = len(panels) if len(problems) == 1 else min(len(problems), _COLUMNS)
    rows_each = -(-len(problems) // columns)
    rows = 1 if len(problems) == 1 else rows_each * len(measures)
    figure = Figure(figsize=(max(3.1 * columns, 8), 2.6 * rows + 0.5 + len(methods) // 5 / 4), layout="constrained")
    for index, (problem, measure) in enumerate(panels):
        place = index if len(problems) == 1 else index // len(problems) * rows_each * columns + index % len(problems)
        axes = figure.add_subplot(rows, columns, place + 1)
        _draw(axes, results[results["problem"] == problem].dropna(subset=measure), measure, styles, against_time)
        axes.set(title=problem, xlabel="Seconds in ask" if against_time else "Step")
        if place % columns == 0 or len(problems) == 1:
            axes.set_ylabel(_MEASURES[measure])
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    per_line = max(int(10 * figure.get_figwidth() / (max(map(len, methods)) + 7)), 1)
    figure.legend([lines[name] for name in methods], methods, loc="outside lower center", ncols=per_line, frameon=False)
    return figure


def _draw(
    axes: Axes, results: pd.DataFrame, measure: str, styles: dict[str, tuple[str, str]], against_time: bool
) -> None:
    curves = results.groupby(["method", "step"]).agg(
        mean=(measure, "mean"), sem=(measure, "sem"), time=("time", "mean")
    )
    for rank, (method, (colour, line)) in enumerate(styles.items()):
        if method in curves.index:
            mean, error = curves.loc[method]["mean"], curves.loc[method]["sem"]
            along = curves.loc[method]["time"] if against_time else mean.index
            width, order = (1.4, 3) if rank else (2.2, 4)  # the first method stands out
            axes.plot(along, mean, color=colour, linestyle=line, linewidth=width, label=method, zorder=order)
            axes.fill_between(along, mean - error, mean + error, color=colour, alpha=0.13, linewidth=0)
    if against_time:
        axes.set_xscale("log")
    means = curves["mean"]
    if measure == "simple_regret" and 0 < 30 * means.min() < means.max():
        axes.set(yscale="log", ylim=(means.min() / 2, means.max() * 2))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
