"""Plots of a study. Each function returns a matplotlib figure, and opens no window."""

import textwrap
from string import ascii_uppercase

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from phidro.campaign.summary import describe
from phidro.space import Categorical, Parameter
from phidro.study import Optimizer, Recommendation
from phidro.study.history import FAILED

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_GREY = "#999999"
_BINS = 12
_MOST_PANELS = 6
_MOST_LEVELS = 16


def robustness(optimizer: Optimizer) -> Figure:
    """Plot the worst case against the radius for the leading choices, and mark each radius where the best changes."""
    figure = _figure(7, 4.8)
    _draw_robustness(figure.subplots(), optimizer)
    return figure


def weights(optimizer: Optimizer, choice: Recommendation | None = None) -> Figure:
    """Plot the reference beside the worst-case distribution, for each context. By default for the robust choice."""
    figure = _figure(max(5, 3.6 * min(len(optimizer.contexts), 3)), 3.4 * _panel_rows(optimizer))
    _draw_weights(figure, optimizer, choice or optimizer.recommend())
    return figure


def progress(optimizer: Optimizer) -> Figure:
    """Plot each outcome, and the best worst case among the decisions tried so far, as the model now sees them."""
    figure = _figure(7, 4)
    _draw_progress(figure.subplots(), optimizer)
    return figure


def overview(optimizer: Optimizer) -> Figure:
    """Plot ``robustness``, ``weights`` and ``progress`` on one page."""
    heights = [4.8, 3.2 * _panel_rows(optimizer), 3.4]
    figure = _figure(8.5, sum(heights))
    top, middle, bottom = figure.subfigures(3, 1, squeeze=False, height_ratios=heights).flat
    _draw_robustness(top.subplots(), optimizer)
    _draw_weights(middle, optimizer, optimizer.recommend())
    _draw_progress(bottom.subplots(), optimizer)
    return figure


def _draw_robustness(axes: Axes, optimizer: Optimizer) -> None:
    sweep = optimizer.sweep()
    radii, values = np.array(sweep.radii), np.array(sweep.values)
    for letter, colour, decision, curve in zip(ascii_uppercase, COLOURS, sweep.decisions, values, strict=False):
        label = f"{letter}{' (recommended)' * (letter == 'A')}: {describe(decision, optimizer.parameters, digits=2)}"
        axes.plot(radii, curve, color=colour, linewidth=2.4 if letter == "A" else 1.4, label=_text(label, 100))
    scores = values if optimizer.maximize else -values
    best = scores.argmax(0)
    for step in np.flatnonzero(np.diff(best)):
        old, new, ends = best[step], best[step + 1], slice(step, step + 2)
        lead = scores[new, ends] - scores[old, ends]
        flip = np.interp(0, lead, radii[ends]), np.interp(0, lead, values[new, ends])
        axes.plot(*flip, "o", color="black", markersize=5)
        note = f"{ascii_uppercase[old]} to {ascii_uppercase[new]}\nat {flip[0]:.2g}"
        axes.annotate(note, flip, (3, 7 if optimizer.maximize else -24), textcoords="offset points", fontsize="small")
    if optimizer.radius <= radii[-1]:
        axes.axvline(optimizer.radius, color=_GREY, linestyle="--", label=f"The study's radius, {optimizer.radius:.3g}")
    # Near 0 most worst cases fall with the root of the radius.
    axes.set_xscale("function", functions=(lambda radius: np.sqrt(np.maximum(radius, 0)), np.square))
    ticks = [float(f"{radii[-1] * (step / 6) ** 2:.1g}") for step in range(7)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(0, radii[-1])
    _finish(axes, "Radius (square-root scale)", f"Worst case of the predicted {optimizer.outcome}")
    axes.set_title("Where the decision flips" if np.ptp(best) else "One choice leads at every radius shown")
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.16), frameon=False, fontsize="small")


def _draw_weights(figure: FigureBase, optimizer: Optimizer, choice: Recommendation) -> None:
    shares = {name: _shares(choice, name, kind) for name, kind in optimizer.contexts.items()}
    shown = sorted(shares, key=lambda name: -_shift(shares[name]).sum())[:_MOST_PANELS]
    rows = _panel_rows(optimizer)
    for place, name in enumerate(shown, 1):
        axes, table = figure.add_subplot(rows, -(-len(shown) // rows), place), shares[name]
        if isinstance(optimizer.contexts[name], Categorical):
            table = table.iloc[np.sort(_shift(table).to_numpy().argsort()[-_MOST_LEVELS:])]
            centres, labels = np.arange(len(table)), [_text(level, 28, lines=1) for level in table.index]
            crowded = len(labels) * max(map(len, labels)) > 36
            axes.set_xticks(centres, labels, rotation=40 * crowded, ha="right" if crowded else "center", size="small")
        else:
            centres = table.index.to_numpy()
            if len(centres) <= 6:
                axes.set_xticks(centres)
        width = 0.4 * (np.diff(centres).min() if len(centres) > 1 else 1)
        for side, colour, column in zip((-0.5, 0.5), (_GREY, COLOURS[1]), table, strict=True):
            axes.bar(centres + side * width, table[column], width, color=colour, label=column)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _finish(axes, name, "Probability")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Where the worst case puts its weight")


def _shares(choice: Recommendation, name: str, kind: Parameter) -> pd.DataFrame:
    """Return both distributions of one context, by level, by value or, if values are many, by the middle of a bin."""
    table = pd.DataFrame({"Reference": choice.reference_weights, "Worst case": choice.weights})
    values = [context[name] for context in choice.contexts]
    if isinstance(kind, Categorical):
        by_level = table.groupby(np.array([kind.levels.index(value) for value in values])).sum()
        return by_level.set_axis([str(kind.levels[position]) for position in by_level.index])
    distinct = np.unique(values)
    if len(distinct) > 1 and np.diff(distinct).min() < np.ptp(distinct) / (2 * _BINS):
        edges = np.histogram_bin_edges(values, _BINS)
        return table.groupby(((edges[:-1] + edges[1:]) / 2)[np.digitize(values, edges[1:-1])]).sum()
    return table.groupby(np.array(values)).sum()


def _shift(shares: pd.DataFrame) -> pd.Series:
    return (shares["Worst case"] - shares["Reference"]).abs()


def _draw_progress(axes: Axes, optimizer: Optimizer) -> None:
    history = optimizer.history.rename(index=lambda position: position + 1)
    failed = history[optimizer.outcome] == FAILED
    finished = history[~failed].dropna(subset=optimizer.outcome)
    worst = optimizer._screen_results()
    best = (np.maximum if optimizer.maximize else np.minimum).accumulate(worst)
    axes.plot(finished[optimizer.outcome].astype(float), "o", color=_GREY, markersize=4, label="Measured")
    axes.step(finished.index, best, where="post", color=COLOURS[0], label="Best predicted worst case so far")
    if failed.any():
        floor = axes.get_xaxis_transform()
        axes.plot(history.index[failed], [0.03] * failed.sum(), "x", color=COLOURS[1], transform=floor, label="Failed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(axes, "Experiment", optimizer.outcome)
    axes.set_title("Progress")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False)


def _figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=150, layout="constrained")


def _panel_rows(optimizer: Optimizer) -> int:
    return 1 if len(optimizer.contexts) <= 3 else 2


def _finish(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=_text(x_label, 40), ylabel=_text(y_label, 40))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25, linewidth=0.5)
    axes.set_axisbelow(True)


def _text(text: str, width: int, lines: int = 2) -> str:
    """Return a user's words on a few lines, and not as mathtext."""
    return textwrap.fill(text, width, max_lines=lines, placeholder="...").replace("$", r"\$")
