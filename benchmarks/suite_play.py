"""Play a half of the suite with whichever phidro is imported, and keep what it ran and what it said.

    python benchmarks/suite_play.py CONFIG FOLDER FIRST_SEED SEEDS [PATTERN]

It uses only what commit c97a017 has too. `benchmarks.suite` scores the files.
"""

import json
import re
import runpy
import sys
import time
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch
import yaml

import phidro
from phidro import Optimizer, Outcome, Real
from phidro.bench.lookup import find_problem
from phidro.bench.problems import as_columns

ROOT = Path(__file__).resolve().parents[1]
LANDSCAPES = runpy.run_path(str(ROOT / "phidro" / "bench" / "landscapes.py"))
USERS = {"outcomes": False, "answer": True}  # what counts, and whether the optimizer then chooses the contexts
ask_each = getattr(phidro, "ask_each", lambda studies: [study.ask() for study in studies])
recommend_each = getattr(phidro, "recommend_each", lambda studies: [study.recommend() for study in studies])


def described(name: str) -> tuple[dict, dict, dict, list[dict], Callable]:
    """Return a problem's parameters, contexts, outcomes, equally likely contexts and function."""
    if name.rpartition("_")[0] not in LANDSCAPES["FAMILIES"]:
        table = find_problem(name)
        goal, function = {"y1": Outcome(goal="maximize")}, lambda x, c: table.function(x, c)[..., None]
        return dict(table.parameters), dict(table.contexts), goal, list(table.reference), function
    its = LANDSCAPES["random_landscape"](name)
    reference = [{f"c{i}": value for i, value in enumerate(context, 1)} for context in its.contexts]
    outcomes = [Outcome(goal="maximize")] * its.n_goals + [Outcome(at_least=floor) for floor in its.floors]
    parameters, contexts = {f"x{i + 1}": Real(0, 1) for i in range(its.d_x)}, dict.fromkeys(reference[0], Real(0, 1))
    return parameters, contexts, {f"y{i}": each for i, each in enumerate(outcomes, 1)}, reference, its.function


def play(config: dict, entry: dict, user: str, seeds: range) -> list[dict]:
    """Return each seed's decisions, its advice half way and at the end, and its share of the seconds."""
    parameters, contexts, outcomes, reference, function = described(entry["name"])
    settings = {key: config[key] for key in ("divergence", "radius", "refit_every")}
    settings |= {"reference": reference, "choose_context": USERS[user], "n_initial": entry["initial"]}
    studies = [Optimizer(parameters, contexts, outcomes, seed=seed, **settings) for seed in seeds]
    generators, several = (
        [torch.Generator().manual_seed(seed) for seed in seeds],
        sum(map(is_goal, outcomes.values())) > 1,
    )
    runs, started = [{"seed": seed, "decisions": [], "advice": []} for seed in seeds], time.process_time()
    for step in range(1 - entry["initial"], entry["steps"] + 1):
        met = [reference[torch.randint(len(reference), (), generator=each)] for each in generators]
        noise = torch.stack([torch.randn(len(outcomes), generator=each, dtype=torch.float64) for each in generators])
        rows = [context | row for context, [row] in zip(met, ask_each(studies), strict=True)]
        results = function(as_columns(parameters, rows), as_columns(contexts, rows)) + entry["noise"] * noise
        for study, run, row, result in zip(studies, runs, rows, results.tolist(), strict=True):
            study.tell(row | dict(zip(outcomes, result, strict=True)))
            run["decisions"] += [{name: row[name] for name in parameters}] * (step > 0)
        if step == entry["steps"] or (step == entry["steps"] // 2 and not several):
            advice = [s.frontier() for s in studies] if several else [[each] for each in recommend_each(studies)]
            for run, choices in zip(runs, advice, strict=True):
                run["advice"].append(list(map(figures, choices)))
    return [run | {"seconds": (time.process_time() - started) / len(runs)} for run in runs]


def is_goal(outcome: Outcome) -> bool:
    return outcome.goal is not None


def figures(choice: phidro.Recommendation) -> dict:
    names = "parameters", "interval", "possible_gain", "probability_feasible"
    leaders = [(leader.parameters, leader.probability_best, leader.probability_feasible) for leader in choice.leaders]
    return {name: getattr(choice, name) for name in names} | {"leaders": leaders}


def main(name: str, folder: Path, seeds: range, pattern: str = "") -> None:
    """Write the files that the folder lacks. Studies in lock-step are played together, and others seed by seed."""
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    size = len(seeds) if hasattr(phidro, "ask_each") else 1
    folder.mkdir(parents=True, exist_ok=True)
    for first, entry, user in product(seeds[::size], config["problems"], USERS):
        path = folder / f"{entry['name']}.{user}.{first}.json"
        if re.search(pattern, path.name) and not path.exists():
            path.write_text(json.dumps(play(config, entry, user, range(first, first + size))))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[3:5])
    main(sys.argv[1], Path(sys.argv[2]), range(first, first + count), *sys.argv[5:])
