"""Summary tables of a benchmark's results."""

import math

import pandas as pd
import scipy.stats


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
