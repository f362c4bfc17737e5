"""Regret curves."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phidro.plots import COLOURS

_STYLES = [(colour, line) for line in ("-", "--", ":", "-.") for colour in COLOURS]
_MEASURES = {"simple_regret": "Simple regret", "cumulative_regret": "Cumulative regret"}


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
            axes.plot(
                mean, color=colour, linestyle=line, linewidth=1.4 if rank else 2.2, label=method, zorder=3 + (not rank)
            )
            axes.fill_between(mean.index, mean - error, mean + error, color=colour, alpha=0.13, linewidth=0)
    means = curves["mean"]
    if measure == "simple_regret" and 0 < 30 * means.min() < means.max():
        axes.set(yscale="log", ylim=(means.min() / 2, means.max() * 2))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
