"""The summary tables of a benchmark."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd
import scipy.stats

RUN = ["problem", "method", "seed"]


def summarize(results: pd.DataFrame, lost: pd.DataFrame, with_outcomes: bool) -> pd.DataFrame:
    """Return a table of text with a row per problem and method, in the order of the results.

    Figures are means over seeds ± their standard errors. Each "Δ" is the 95% t-interval of the difference from the
    problem's first method, paired by seed. ``lost`` has a row for each run without results, and says if it "failed".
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
            losses = _losses(lost[(lost["problem"] == problem) & (lost["method"] == method)])
            row = {"problem": problem, "method": method, "seeds": f"{len(seeds)}{losses}"}
            for position, name in enumerate(measures):
                row[name] = _mean_and_error(seeds[name])
                if position < 2:
                    row[f"Δ {name}"] = "" if seeds is first else _interval((seeds[name] - first[name]).dropna())
            rows.append(row)
    return pd.DataFrame(rows)


def overall(results: pd.DataFrame, lost: pd.DataFrame, reach: float) -> pd.DataFrame:
    """Return a table of text with a row per method, over the problems that it ran on.

    Regrets are divided by their "unit", the regret of a random decision. Ranks are by the last regret, within each
    problem and seed that all of its methods have. A run reaches a level at the checkpoint from which it stays at or
    below it. A failed run ranks last, and reaches nothing.
    """
    checked = results.dropna(subset="simple_regret")
    checked = checked.assign(share=checked["simple_regret"] / checked["unit"])
    finals = checked.groupby(RUN, sort=False)[["simple_regret", "share"]].last()
    stays = checked[::-1].groupby(RUN, sort=False)["share"].cummax() <= reach
    needed = checked["experiments"].where(stays, math.inf).groupby([checked[key] for key in RUN]).min()
    finals["needed"] = needed.where(finals["share"].notna().reindex(needed.index))
    if len(failed := lost.query("failed == True").set_index(RUN)[[]]):
        finals = pd.concat([finals, failed.assign(simple_regret=math.inf, needed=math.inf)])
    finals["rank"] = _ranks(finals["simple_regret"])
    rows, n_problems = [], finals.index.unique("problem").size
    for method, label in with_losses(results["method"].unique(), lost).items():
        runs = finals.xs(method, level="method")
        counts, covered = np.sort(runs["needed"].dropna()), runs.index.unique("problem").size
        middle = counts[(len(counts) - 1) // 2] if len(counts) else math.nan
        median = "not reached" if middle == math.inf else f"{middle:.0f}" if len(counts) else ""
        rows.append(
            {
                "method": label,
                "problems": str(covered) if covered == n_problems else f"{covered} of {n_problems}",
                "normalised regret": _over_problems(runs["share"].dropna(), covered),
                "rank": _over_problems(runs["rank"].dropna(), covered),
                f"experiments to reach {reach:g}": median,
                "runs that reach it": f"{np.isfinite(counts).sum()} of {len(counts)}",
            }
        )
    return pd.DataFrame(rows)


def with_losses(methods: Iterable[str], lost: pd.DataFrame) -> dict[str, str]:
    """Return a label for each method that says how many of its runs are missing."""
    return {method: method + _losses(lost[lost["method"] == method]) for method in methods}


def _losses(lost: pd.DataFrame) -> str:
    counts = {"failed": (failed := int(lost["failed"].sum())), "unfinished": len(lost) - failed}
    return f" ({', '.join(f'{n} {what}' for what, n in counts.items() if n)})" if len(lost) else ""


def _ranks(regrets: pd.Series) -> pd.Series:
    """A seed that some methods lack would flatter the others, so it has no ranks."""
    runs, by_seed = regrets.index.to_frame(index=False), regrets.groupby(["problem", "seed"])
    everyone = runs.groupby("problem")["method"].transform("nunique").to_numpy()
    return by_seed.rank().where(by_seed.transform("size") == everyone)


def _over_problems(values: pd.Series, n_problems: int) -> str:
    """Return the mean of the problems' means, with its standard error over the seeds, and say if some have none."""
    if values.empty:
        return ""
    by_problem = values.groupby("problem").agg(["mean", "sem"])
    error = np.linalg.norm(by_problem["sem"]) / len(by_problem)
    text = _figure(by_problem["mean"].mean(), 3) + (f" ± {_figure(float(error), 2)}" if error >= 0 else "")
    return text if len(by_problem) == n_problems else f"{text} (on {len(by_problem)})"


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
