"""The figures of docs/benchmarks.md, from finished runs of today's code and of commit c97a017.

phidro run tables --out results/tables --jobs 2
(the same for functions, generality, risk and published; and in a checkout of that commit for tables and functions)
python -m benchmarks.outside results ../phidro-c97a017/results
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from phidro.bench import load_config
from phidro.bench.environment import environment_of
from phidro.bench.folder import ResultFolder
from phidro.bench.lookup import find_problem
from phidro.plots import COLOURS
from phidro.space import Space

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "tables.png"
LEADING = {"amination_any_additive": 1, "deoxyfluorination": 2, "borylation_above_50": 3}  # how many count as a success
# Over the 195 guided steps alone, as the runner counts, and against the true optima.
BEST_PUBLISHED = pd.Series({"ackley": 304.7, "hartmann": 49.0, "modified_branin": 813, "newsvendor": 1.93})
TODAY, EARLIER = "phidro", "commit c97a017"
RUN = ["version", "method", "problem", "seed"]


def checkpoints(name: str, folders: dict[str, Path]) -> pd.DataFrame:
    """Return the steps at which a recommendation was scored, in every finished run."""
    parts = [
        pd.DataFrame(run.results()).assign(version=version, **run.id._asdict())
        for version, path in folders.items()
        for run in ResultFolder(path / name).runs()
    ]
    return pd.concat(parts).dropna(subset="simple_regret")


@cache
def regrets(name: str, problem: str) -> np.ndarray:
    """Return the regret of every decision of a table, least first."""
    truth = environment_of(find_problem(problem), load_config(name)).truth([])
    space = Space(truth.problem.parameters)
    return np.sort(truth.optimum - truth.values(space.decode(space.grid())).numpy())


def show(title: str, by_run: pd.Series) -> pd.DataFrame:
    """Print each problem's mean and standard error, and those of the mean over problems."""
    table = by_run.groupby(RUN[:3], sort=False).agg(["mean", "sem"])
    pooled = table.groupby(RUN[:2], sort=False).agg({"mean": "mean", "sem": lambda sem: np.linalg.norm(sem) / len(sem)})
    print(f"\n{title}\n{table.to_string(float_format='%.3g')}\n{pooled.to_string(float_format='%.3g')}")
    return table


def show_geometric(ratios: pd.Series, relative_errors: pd.Series) -> None:
    mean = np.exp(np.log(ratios).mean())
    error = mean * np.linalg.norm(relative_errors) / len(ratios)
    print(f"{ratios.round(2).to_dict()}\ngeometric mean {mean:.2f} ± {error:.2f}")


def tables(folders: dict[str, Path]) -> None:
    rows = checkpoints("tables", folders)
    rows["share"] = rows["simple_regret"] / [regrets("tables", problem).mean() for problem in rows["problem"]]
    late = rows[rows["experiments"] >= 40].groupby(RUN, sort=False)["share"].mean()
    show("tables: regret over a random decision's, at 40 to 100 experiments", late)

    by_seed = rows.groupby(["version", "method", "experiments", "seed"], sort=False)["share"].mean()
    curves = by_seed.groupby(["version", "method", "experiments"], sort=False).agg(["mean", "sem"])
    print(curves["mean"].unstack().round(3).to_string())
    axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
    labels = {"phidro": "One at a time", "plates of 8": "Plates of 8", "plates of 24": "Plates of 24"}
    lines = [(TODAY, method, label) for method, label in labels.items()]
    lines.append((EARLIER, "phidro", f"One at a time, {EARLIER}"))
    for (version, method, label), colour in zip(lines, COLOURS, strict=False):
        mean, error = (curves.loc[version].loc[method][column] for column in ("mean", "sem"))
        axes.plot(mean, color=colour, label=label, linestyle="-" if version == TODAY else "--")
        axes.fill_between(mean.index, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Experiments", ylabel="Regret over a random decision's", ylim=(0, 0.9))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
    axes.legend(frameon=False)
    figure.savefig(FIGURE, dpi=150)


def last(name: str, folders: dict[str, Path], measure: str = "simple_regret") -> pd.Series:
    return checkpoints(name, folders).groupby(RUN, sort=False)[measure].last()


def generality(folders: dict[str, Path]) -> None:
    final = last("generality", folders)
    allowed = [regrets("generality", problem)[LEADING[problem] - 1] for _, _, problem, _ in final.index]
    show("generality: chance of missing", (final > np.add(allowed, 1e-9)).astype(float))


def functions(folders: dict[str, Path]) -> None:
    table = show("functions: final regret", last("functions", folders)).droplevel("method")
    now, then = (table.loc[version] for version in folders)
    show_geometric(now["mean"] / then["mean"], np.hypot(now["sem"] / now["mean"], then["sem"] / then["mean"]))
    show("functions: cumulative regret", last("functions", folders, "cumulative_regret"))


def published(folder: Path) -> None:
    table = show("published: cumulative regret", last("published", {"phidro": folder}, "cumulative_regret"))
    table = table.droplevel(["version", "method"])
    show_geometric(table["mean"] / BEST_PUBLISHED, table["sem"] / table["mean"])


if __name__ == "__main__":
    both = dict(zip([TODAY, EARLIER], map(Path, sys.argv[1:]), strict=True))
    tables(both)
    functions(both)
    generality({TODAY: both[TODAY]})
    show("risk: final gap", last("risk", {TODAY: both[TODAY]}))
    published(both[TODAY])
