"""How far `possible_gain` and `probability_best` can be trusted, along campaigns on the six tables of yields.

python -m benchmarks.stopping [FIRST_SEED] [SEEDS]
"""

import sys

import numpy as np
import pandas as pd
import torch

from phidro import Optimizer
from phidro.bench import load_config
from phidro.bench.environment import environment_of
from phidro.bench.lookup import find_problem
from phidro.bench.problems import as_columns

PLATE, CHECKED = 10, (20, 50, 100, 200)


def campaign(name: str, seed: int) -> list[dict]:
    """Run plates with chosen substrates, and judge the recommendation after some of them."""
    problem, records = find_problem(name), []
    truth = environment_of(problem, load_config("tables")).truth([])
    settings = {"reference": problem.reference, "choose_context": True, "n_initial": PLATE, "seed": seed}
    study = Optimizer(problem.parameters, problem.contexts, "yield", radius=0.5, **settings)
    for done in range(PLATE, CHECKED[-1] + 1, PLATE):
        rows = study.ask(PLATE)
        yields = problem.function(*(as_columns(kinds, rows) for kinds in (problem.parameters, problem.contexts)))
        study.tell([row | {"yield": y} for row, y in zip(rows, yields.tolist(), strict=True)])
        if done in CHECKED:
            choice = study.recommend()
            figures = {"gain": choice.possible_gain, "chance": choice.probability_best}
            records.append({"table": name, "experiments": done, "regret": truth.regret(choice.parameters)} | figures)
    return records


def summary(studies: pd.DataFrame) -> pd.Series:
    return pd.Series(
        {
            "Studies": len(studies),
            "Regret within the gain": f"{np.mean(studies['regret'] <= studies['gain'] + 1e-9):.0%}",
            "Mean gain": f"{studies['gain'].mean():.1f}",
            "Mean regret": f"{studies['regret'].mean():.1f}",
            "Stated chance": f"{studies['chance'].mean():.0%}",
            "Was best": f"{np.mean(studies['regret'] < 1e-9):.0%}",
        }
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:] or (0, 8))
    names = [entry.name for entry in load_config("tables").problems]
    table = pd.DataFrame(
        [row for seed in range(first, first + count) for name in names for row in campaign(name, seed)]
    )
    bands = pd.cut(table["gain"], [-1, 2, 10, 20, 100]), pd.cut(table["chance"], [-1, 0.2, 0.5, 0.8, 1])
    for groups in ("experiments", "table", *bands, np.zeros(len(table))):
        print(table.groupby(groups, observed=True)[[*table.columns[2:]]].apply(summary).to_string(), "\n")
