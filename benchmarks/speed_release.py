"""Whole calls on large studies, beside release 0.1.0.

Check the release out beside the project first: ``git worktree add ../phidro-0.1.0 724fb97``. Each call runs in a
fresh process, after a small one has paid for the imports. Needs Linux, and ``cn-processed.csv`` from
https://github.com/doyle-lab-ucla/ochem-data in ``PHIDRO_DATA_DIR``.
"""

import json
import math
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

import phidro
from benchmarks.timing import limit_memory, peak_gigabytes
from phidro import Categorical, Optimizer, Real

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT.parent / "phidro-0.1.0"
PATIENCE = 400  # seconds
DIVERGENCES = ["chi2", "kl", "tv", "reverse_kl", "hellinger", "neyman_chi2", "cressie_read:3"]


def told(optimizer: Optimizer, outcome: Callable[[dict], float], n: int, seen: int | None = None) -> Optimizer:
    """Tell n noisy random rows, among the first ``seen`` levels of each category."""
    chance, kinds, rows = random.Random(0), optimizer.parameters | optimizer.contexts, []
    for _ in range(n):
        row = {
            name: chance.random() if isinstance(kind, Real) else chance.choice(kind.levels[:seen])
            for name, kind in kinds.items()
        }
        rows.append(row | {"y": outcome(row) + chance.gauss(0, 0.1)})
    optimizer.tell(rows)
    return optimizer


def waves(row: dict) -> float:
    return sum(math.sin(5 * row[name] + 4 * row["c"]) for name in "uvw") + 0.5 * math.sin(row.get("site", 0))


def reals(n: int) -> Optimizer:
    return told(Optimizer(dict.fromkeys("uvw", Real(0, 1)), {"c": Real(0, 1)}, "y", radius=0.5), waves, n)


def categories() -> Optimizer:
    parameters = {f"k{i}": Categorical(range(5)) for i in range(30)}

    def outcome(row: dict) -> float:
        return sum(math.sin(i + row[name] + row["c"]) / (1 + i) for i, name in enumerate(parameters))

    return told(Optimizer(parameters, {"c": Real(0, 1)}, "y", radius=0.5), outcome, 500)


def sites(declared: int, divergence: str) -> Optimizer:
    contexts = {"c": Real(0, 1), "site": Categorical(range(declared))}
    optimizer = Optimizer(dict.fromkeys("uvw", Real(0, 1)), contexts, "y", divergence=divergence, radius=0.5)
    return told(optimizer, waves, 100, seen=20)


def aminations() -> Optimizer:
    """All 3,600 measured yields, and 400 of them again with noise, as replicates."""
    table = pd.read_csv(Path(os.environ["PHIDRO_DATA_DIR"], "cn-processed.csv"))
    again, chance = table.sample(400, random_state=0), random.Random(0)
    table = pd.concat([table, again.assign(**{"yield": [y + chance.gauss(0, 5) for y in again["yield"]]})])
    *decisions, context = ["base_name", "ligand_name", "additive_id", "substrate_id"]
    kinds = [{name: Categorical(sorted(table[name].unique())) for name in names} for names in (decisions, [context])]
    optimizer = Optimizer(*kinds, "yield", radius=0.5)
    optimizer.tell(table)
    return optimizer


CASES: dict[str, tuple[Callable[[], Optimizer], Callable[[Optimizer], object]]] = {
    "ask(24), 2,000 rows": (partial(reals, 2000), lambda optimizer: optimizer.ask(24)[0]),
    "recommend, 4,000 rows of 4 categories": (aminations, lambda optimizer: optimizer.recommend().parameters),
    "ask, 500 rows of 30 categories": (categories, lambda optimizer: len(optimizer.ask())),
    "ask, 20 sites seen of 200": (partial(sites, 200, "chi2"), Optimizer.ask),
    "recommend, 20 sites seen of 200": (partial(sites, 200, "chi2"), lambda optimizer: optimizer.recommend().value),
}


def timed(build: Callable[[], Optimizer], call: Callable[[Optimizer], object]) -> tuple[float, object]:
    optimizer, started = build(), time.perf_counter()
    answer = call(optimizer)
    return time.perf_counter() - started, answer


def measure(case: str, checkout: Path) -> dict:
    """Run one case on the package in a checkout."""
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
    try:
        printed = subprocess.check_output([sys.executable, __file__, case], env=environment, timeout=PATIENCE)
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        return {"seconds": math.nan, "gigabytes": math.nan, "answer": type(error).__name__}
    result = json.loads(printed)
    if not Path(result["package"]).is_relative_to(checkout):
        raise SystemExit(f"There is no phidro in {checkout}.\n\n{__doc__}")
    return result


def report() -> None:
    """Print a row for each case, and then the price of declaring sites that no row has."""
    print("\n| case | s | GB | 0.1.0, s | 0.1.0, GB | ratio | answer | answer of 0.1.0 |\n" + "|---" * 8 + "|")
    for case in CASES:
        ours, theirs = measure(case, ROOT), measure(case, RELEASE)
        figures = " | ".join(f"{each['seconds']:.2f} | {each['gigabytes']:.2f}" for each in (ours, theirs))
        ratio = theirs["seconds"] / ours["seconds"]
        print(f"| {case} | {figures} | {ratio:.1f} | {ours['answer']} | {theirs['answer']} |", flush=True)
    print("\n| divergence | call | 20 declared, s | 200 declared, s | ratio |\n" + "|---" * 5 + "|")
    for name in DIVERGENCES:
        for call in (Optimizer.ask, Optimizer.recommend):
            few, many = (min(timed(partial(sites, n, name), call)[0] for _ in range(2)) for n in (20, 200))
            print(f"| {name} | {call.__name__} | {few:.3f} | {many:.3f} | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    reals(20).ask()
    limit_memory(16)
    seconds, answer = timed(*CASES[sys.argv[1]])
    print(json.dumps({"seconds": seconds, "gigabytes": peak_gigabytes(), "answer": answer, "package": phidro.__file__}))
