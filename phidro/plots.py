"""Plots of a study. Each function returns a matplotlib figure, and opens no window. ``fixed`` is as for ``ask``."""

import math
import textwrap
from collections.abc import Callable, Sequence
from itertools import combinations
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from phidro.campaign.summary import describe, label
from phidro.decision import diagnostics
from phidro.decision.samples import summary
from phidro.policy.filling import APART
from phidro.progress import counted, reported_to
from phidro.space import Categorical, Parameter, Space
from phidro.study import Forecast, Optimizer, Recommendation
from phidro.study.answers import Answers, advised_alone
from phidro.study.optimizer import Fixed
from phidro.surrogate.default import DefaultPosterior

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_GREY = "#999999"
_WIDTH, _LINE = 8.0, 0.17  # inches: of a page, and the height of a line of small text
_BINS = 12
_MOST_PANELS = 6
_MOST_LEVELS = 16
_CLEAR = 0.9  # the chance of being better at which one decision clearly leads another


class _Panel(NamedTuple):
    """A part of a page, which is as high as its names need."""

    height: float
    draw: Callable[[FigureBase], None]


def robustness(optimizer: Optimizer, fixed: Fixed = None) -> Figure:
    """Plot the worst case of the leading choices against the radius, with 95% intervals.

    A change of the best one is marked only if each clearly leads the other at some radius.
    """
    return _page(_robustness(optimizer, fixed))


def weights(optimizer: Optimizer, choice: Recommendation | None = None) -> Figure:
    """Plot the reference beside the worst-case distribution, for each context. By default for the robust choice."""
    return _page(*_weights(optimizer, choice or optimizer.frontier()[0]))


def progress(optimizer: Optimizer, fixed: Fixed = None) -> Figure:
    """Plot what would have been recommended along the way, with its interval and what could still be gained."""
    return _page(_progress(optimizer, fixed, optimizer.recommend(fixed=fixed)))


def frontier(optimizer: Optimizer, choices: Sequence[Recommendation] | None = None) -> Figure:
    """Plot the decisions of ``frontier`` on each pair of goals, with 95% intervals."""
    return _page(_frontier(choices or optimizer.frontier()))


def predictions(optimizer: Optimizer) -> Figure:
    """Plot each measurement against its prediction from all the other rows."""
    return _page(*(_predictions(name, posterior) for name, posterior in _posteriors(optimizer).items()))


def importance(optimizer: Optimizer) -> Figure:
    """Plot the share of each outcome's predicted variation in which each parameter and context has a part."""
    spans = Space(optimizer.parameters | optimizer.contexts).spans
    shares = {name: diagnostics.importance(its, spans) for name, its in _posteriors(optimizer).items()}
    table = pd.DataFrame(shares)
    table = table.loc[table.max(axis=1).sort_values(ascending=False).index]
    return _page(_bars(table, COLOURS, "Share of the variation, with interactions", "Which inputs matter"))


def overview(optimizer: Optimizer, fixed: Fixed = None, choices: Sequence[Recommendation] | None = None) -> Figure:
    """Plot ``robustness``, ``weights`` and ``progress`` together. For several goals, ``frontier`` and ``weights``."""
    first, *_ = choices = choices or optimizer.frontier(fixed=fixed)
    if not first.leaders:
        return _page(_frontier(choices), *_weights(optimizer, first))
    latest = first if first.radius == optimizer.radius else optimizer.frontier(fixed=fixed)[0]
    return _page(_robustness(optimizer, fixed), *_weights(optimizer, first), _progress(optimizer, fixed, latest))


def _page(*panels: _Panel) -> Figure:
    heights = [panel.height for panel in panels]
    figure = Figure(figsize=(_WIDTH, sum(heights)), dpi=150, layout="constrained")
    for part, panel in zip(
        figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat, panels, strict=True
    ):
        panel.draw(part)
    return figure


def _robustness(optimizer: Optimizer, fixed: Fixed) -> _Panel:
    radii, objectives = np.array(optimizer._radii(16)), optimizer.state().objectives

    def curves(answers: Answers) -> tuple[Any, ...]:
        decisions, goal = answers.recommender.leaders(radii[::3].tolist()), answers.recommender.task.objectives[0]
        samples = answers.recommender.curves(decisions, radii.tolist()).transpose(1, 2)
        medians, ends = (found := summary(samples))[..., 0], found[..., 1:].movedim(-1, 1)
        leads = (samples[:, :, :, None] > samples[:, :, None]).double().mean(-1).amax(1) >= _CLEAR
        numbers = goal.in_units(ends), goal.in_units(medians), medians, leads
        return answers.decoded(decisions)[0], *(each[0].cpu().numpy() for each in numbers)

    decisions, ends, values, scores, leads = advised_alone(optimizer.state().holding(fixed), curves)
    names = [describe(decision, optimizer.parameters, digits=2) for decision in decisions]
    first = " (recommended)" * (sum(not each.is_limit for each in objectives) == 1)
    labels = [_text(f"{ascii_uppercase[i]}{first * (i == 0)}: {name}", 100) for i, name in enumerate(names)]

    def draw(figure: FigureBase) -> None:
        axes, best = figure.subplots(), scores.argmax(1)
        for i, (colour, text) in enumerate(zip(COLOURS, labels, strict=False)):
            axes.plot(radii, values[:, i], color=colour, linewidth=1.4 if i else 2.4, label=text)
            axes.fill_between(radii, *ends[..., i], color=colour, alpha=0.12, linewidth=0)
        for step in np.flatnonzero(np.diff(best)):
            old, new, span = best[step], best[step + 1], slice(step, step + 2)
            if leads[old, new] and leads[new, old]:
                lead = scores[span, new] - scores[span, old]
                flip = np.interp(0, lead, radii[span] ** 0.5) ** 2, np.interp(0, lead, values[span, new])
                axes.plot(*flip, "o", color="black", markersize=5)
                note = f"{ascii_uppercase[old]} to {ascii_uppercase[new]}\nat {flip[0]:.2g}"
                axes.annotate(note, flip, (3, 7), textcoords="offset points", fontsize="small")
        if optimizer.radius <= radii[-1]:
            axes.axvline(
                optimizer.radius, color=_GREY, linestyle="--", label=f"The study's radius, {optimizer.radius:.3g}"
            )
        # Near 0 most worst cases fall with the root of the radius.
        axes.set_xscale("function", functions=(lambda radius: np.sqrt(np.maximum(radius, 0)), np.square))
        ticks = [float(f"{radii[-1] * (step / 6) ** 2:.1g}") for step in range(7)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xlim(0, radii[-1])
        title = "Where the decision flips" if axes.texts else "No clear flip at these radii"
        _finish(axes, "Radius (square-root scale)", label(objectives[0]), f"{title}; bands are 95% intervals")
        figure.legend(loc="outside lower left", frameon=False, fontsize="small")

    return _Panel(3.8 + _LINE * 1.2 * _lines(labels), draw)


def _weights(optimizer: Optimizer, choice: Recommendation) -> list[_Panel]:
    shares = {name: _shares(choice, name, optimizer.contexts.get(name)) for name in choice.contexts[0]}
    varying = [name for name in shares if len(shares[name]) > 1] or list(shares)
    panels = []
    for name in sorted(varying, key=lambda name: -_shift(shares[name]).sum())[:_MOST_PANELS]:
        table, title = shares[name], f"Where the worst case puts its weight: {name}"
        if isinstance(optimizer.contexts.get(name), Categorical):
            table = table.iloc[np.sort(_shift(table).to_numpy().argsort()[-_MOST_LEVELS:])]
            panels.append(_bars(table, [_GREY, COLOURS[1]], "Probability", title))
        else:
            panels.append(_histogram(table, name, title))
    return panels


def _bars(table: pd.DataFrame, colours: Sequence[str], x_label: str, title: str) -> _Panel:
    """The bars lie flat, so that long names have room."""
    names, k = [_text(str(name), 44) for name in table.index], table.shape[1]

    def draw(figure: FigureBase) -> None:
        axes, places, series = figure.subplots(), np.arange(len(table)), [_text(str(name), 40) for name in table]
        bars = [
            axes.barh(places + 0.8 * (i + 0.5) / k - 0.4, table[column], 0.8 / k, color=colours[i % len(colours)])
            for i, column in enumerate(table)
        ]
        axes.set_yticks(places, names, size="small")
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _finish(axes, x_label, "", title, grid="x")
        axes.legend(bars, series, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")

    tallest = max(_LINE * max(_lines([name]) for name in names), 0.09 * k) + 0.08
    return _Panel(max(1 + _LINE * _lines([_text(title, 60)]) + len(table) * tallest, 1.8), draw)


def _histogram(table: pd.DataFrame, name: str, title: str) -> _Panel:
    def draw(figure: FigureBase) -> None:
        axes, centres = figure.subplots(), table.index.to_numpy()
        if len(centres) <= 6:
            axes.set_xticks(centres)
        width = 0.4 * (np.diff(centres).min() if len(centres) > 1 else 1)
        for side, colour, column in zip((-0.5, 0.5), (_GREY, COLOURS[1]), table, strict=True):
            axes.bar(centres + side * width, table[column], width, color=colour, label=column)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _finish(axes, name, "Probability", title)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")

    return _Panel(2.2 + 2 * _LINE * _lines([_text(title, 60)]), draw)


def _shares(choice: Recommendation, name: str, kind: Parameter | None) -> pd.DataFrame:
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


def _progress(optimizer: Optimizer, fixed: Fixed, latest: Recommendation) -> _Panel:
    history, name, objective = optimizer.state().history, optimizer.outcome, optimizer.state().objectives[0]
    ends = np.unique(np.linspace(0, last := len(history.rows), 7 if last <= 400 else 4).round().astype(int))[1:-1]
    choices = {}
    for end in counted(ends.tolist(), "Replaying the study, step"):
        earlier = optimizer.state().fork(history.rows[:end]).holding(fixed)
        if min(earlier.counts) > 2:
            with reported_to(None):
                [choices[end]] = advised_alone(earlier, lambda answers: answers.assess(answers.best()))
    choices[last] = latest
    gaps = history.decisions.encode([each.parameters for each in choices.values()])
    same = ((gaps - gaps[-1]).abs().amax(-1) <= 2 * APART).numpy()
    counts, (values, errors) = np.array([*choices]), _with_errors([each.forecasts[0] for each in choices.values()])
    hopes = values + np.array([each.possible_gain for each in choices.values()], float) * (
        1 if optimizer.maximize else -1
    )

    def draw(figure: FigureBase) -> None:
        axes, measured = figure.subplots(), pd.Series({i + 1: row[name] for i, row in history.having(name).items()})
        measured = measured if objective.number is None else (measured - objective.number).abs()
        axes.plot(measured, "o", color=_GREY, alpha=0.6, markersize=3, label="Measured")
        hopeful = hopes.clip(*((0, math.inf) if objective.kind == "target" else optimizer.outcomes[name]._range))
        axes.fill_between(
            counts, values, hopeful, color=COLOURS[2], alpha=0.2, linewidth=0, label="Could still be gained"
        )
        axes.errorbar(counts, values, errors, color=COLOURS[0], capsize=3, label="Worst case of the choice then, 95%")
        for its, face, text in [(same, COLOURS[0], "Today's choice"), (~same, "white", "Another choice")]:
            if its.any():
                axes.plot(counts[its], values[its], "o", color=COLOURS[0], markerfacecolor=face, zorder=3, label=text)
        if failed := [i + 1 for i, row in enumerate(history.rows) if history.state(row) == "failed"]:
            axes.plot(
                failed,
                [0.03] * len(failed),
                "x",
                color=COLOURS[1],
                transform=axes.get_xaxis_transform(),
                label="Failed",
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _finish(
            axes,
            "Experiments",
            f"Distance of {name} from its target" if objective.kind == "target" else name,
            "Progress",
        )
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")

    return _Panel(4.0, draw)


def _frontier(choices: Sequence[Recommendation]) -> _Panel:
    goals = [place for place, each in enumerate(choices[0].forecasts) if each.chance is None]
    if not (pairs := list(combinations(goals, 2))[:_MOST_PANELS]):
        raise ValueError("A frontier needs two goals or more.")
    rows = -(-len(pairs) // 2)

    def draw(figure: FigureBase) -> None:
        for place, pair in enumerate(pairs, 1):
            axes = figure.add_subplot(rows, min(len(pairs), 2), place)
            (x, x_errors), (y, y_errors) = (_with_errors([choice.forecasts[i] for choice in choices]) for i in pair)
            axes.errorbar(x, y, y_errors, x_errors, "o", color=COLOURS[0], ecolor=_GREY, elinewidth=0.8)
            for number, point in enumerate(zip(x, y, strict=True), 1):
                axes.annotate(str(number), point, (4, 4), textcoords="offset points", fontsize="small")
            x_label, y_label = (label(choices[0].forecasts[i]) for i in pair)
            _finish(axes, x_label, y_label, "", grid="both")
        figure.suptitle("The frontier, numbered as it is listed; bars are 95% intervals")

    return _Panel(4.2 * rows, draw)


def _predictions(name: str, posterior: DefaultPosterior) -> _Panel:
    measured, predicted, low, high = (each.cpu().numpy() for each in diagnostics.leave_one_out(posterior))
    missed = (np.clip(measured, *posterior.observations.bounds) - np.clip(measured, low, high)) != 0

    def draw(figure: FigureBase) -> None:
        axes, error = figure.subplots(), np.sqrt(np.mean((measured - predicted) ** 2))
        axes.vlines(measured, low, high, color=_GREY, alpha=0.5, linewidth=0.6, label="95% interval")
        for its, colour, text in [(~missed, COLOURS[0], "Within it"), (missed, COLOURS[1], "Outside it")]:
            axes.plot(measured[its], predicted[its], "o", color=colour, markersize=3.5, label=f"{text}: {its.sum()}")
        axes.axline((measured.mean(),) * 2, slope=1, color="black", linewidth=0.8)
        title = f"Typical error {error:.3g}, beside a spread of {measured.std():.3g}"
        _finish(axes, f"Measured {name}", "Predicted from the other rows", title, grid="both")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")

    return _Panel(4.2, draw)


def _posteriors(optimizer: Optimizer) -> dict[str, DefaultPosterior]:
    posteriors = advised_alone(optimizer.state(), lambda answers: answers.recommender.models.posteriors)
    if not all(isinstance(each, DefaultPosterior) for each in posteriors):
        raise ValueError("This plot needs the default model and fit.")
    return dict(zip(optimizer.state().history.wanted, posteriors, strict=True))  # type: ignore[arg-type]


def _with_errors(forecasts: list[Forecast]) -> tuple[np.ndarray, np.ndarray]:
    values = np.array([each.value for each in forecasts])
    return values, abs(np.array([each.interval for each in forecasts]).T - values)


def _finish(axes: Axes, x_label: str, y_label: str, title: str, grid: str = "y") -> None:
    axes.set(xlabel=_text(x_label, 48), ylabel=_text(y_label, 36), title=_text(title, 60))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, alpha=0.25, linewidth=0.5)  # type: ignore[arg-type]
    axes.set_axisbelow(True)


def _text(text: str, width: int) -> str:
    """Return all of a user's words, on as many lines as they need, and not as mathtext."""
    return textwrap.fill(text, width).replace("$", r"\$")


def _lines(texts: list[str]) -> int:
    return sum(text.count("\n") + 1 for text in texts)
