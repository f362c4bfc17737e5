"""The summary tables of a benchmark."""

import math

import numpy as np
import pandas as pd
import scipy.stats

RUN = ["problem", "method", "seed"]


def summarize(results: pd.DataFrame, with_outcomes: bool) -> pd.DataFrame:
    """Return a table of text with a row per problem and method, in the order of the results.

    Figures are means over seeds ± their standard errors. Each "Δ" is the 95% t-interval of the difference from the
    problem's first method, paired by seed.
    """
    runs = results.groupby(RUN, sort=False)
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


def overall(results: pd.DataFrame, reach: float) -> pd.DataFrame:
    """Return a table of text with a row per method, over the problems that it ran on.

    A problem's regrets are divided by its first method's mean at the first step. Ranks are by the last regret, within
    each problem and seed. A run reaches a level at the checkpoint from which it stays at or below it.
    """
    checked = results.dropna(subset="simple_regret")
    firsts = checked[checked["step"] == 1].groupby(RUN[:2], sort=False)["simple_regret"].mean()
    units = checked["problem"].map(firsts.groupby("problem").first())
    checked = checked.assign(share=checked["simple_regret"] / units.where(units > 0))
    finals = checked.groupby(RUN, sort=False)[["simple_regret", "share"]].last()
    finals["rank"] = finals.groupby(["problem", "seed"])["simple_regret"].rank()
    stays = checked[::-1].groupby(RUN, sort=False)["share"].cummax() <= reach
    needed = checked["experiments"].where(stays, math.inf).groupby([checked[key] for key in RUN]).min()
    finals["needed"] = needed.where(finals["share"].notna().reindex(needed.index))
    rows = []
    for method, runs in finals.groupby("method", sort=False):
        counts = np.sort(runs["needed"].dropna())
        middle = counts[(len(counts) - 1) // 2] if len(counts) else math.nan
        rows.append(
            {
                "method": method,
                "problems": str(runs.index.unique("problem").size),
                "normalised regret": _over_problems(runs["share"].dropna()),
                "rank": _over_problems(runs["rank"]),
                f"experiments to reach {reach:g}": f"{middle:.0f}" if middle < math.inf else "not reached",
                "runs that reach it": f"{np.isfinite(counts).sum()} of {len(counts)}",
            }
        )
    return pd.DataFrame(rows)


def _over_problems(values: pd.Series) -> str:
    """Return the mean of the problems' means, with its standard error over the seeds."""
    if values.empty:
        return ""
    by_problem = values.groupby("problem").agg(["mean", "sem"])
    error = np.linalg.norm(by_problem["sem"]) / len(by_problem)
    return _figure(by_problem["mean"].mean(), 3) + (f" ± {_figure(float(error), 2)}" if error >= 0 else "")


def as_markdown(table: pd.DataFrame) -> str:
    """Return a summary as a Markdown table."""
    lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(table: pd.DataFrame) -> str:
    """Return a summary as a LaTeX table for the booktabs package."""
    styled = table.style.hide(axis="index").format(escape="latex")
    latex = styled.to_latex(hrules=True, column_format="".join("l" if name in RUN else "r" for name in table))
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
