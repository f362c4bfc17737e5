"""Whole calls on large inputs, beside commit c97a017.

Check that out beside the project first: ``git worktree add ../phidro-c97a017 c97a017``. Each call runs in a fresh
process, after a small one has paid for the imports, and is stopped at 40 seconds or 4 GB. Needs Linux, and
``cn-processed.csv`` from https://github.com/doyle-lab-ucla/ochem-data in ``PHIDRO_DATA_DIR``.
"""

import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from botorch.models import SingleTaskGP

import phidro
from benchmarks.timing import limit_memory, peak_gigabytes
from phidro import Categorical, Method, Optimizer, Outcome, Real

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT.parent / "phidro-c97a017"
PATIENCE, MEMORY = 40, 4  # seconds and gigabytes
UNIT, WORDS = Real(0, 1), [f"level {i}" for i in range(150)]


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


def reals(n: int, contexts: str = "c", **settings: Any) -> Optimizer:
    study = Optimizer(dict.fromkeys("uvw", UNIT), dict.fromkeys(contexts, UNIT), "y", **{"radius": 0.5} | settings)
    return told(study, waves, n)


def outcomes(goals: int, limits: int) -> Optimizer:
    """80 rows of outcomes that peak at different decisions."""
    wanted = [Outcome(goal="maximize")] * goals + [Outcome(at_least=-1)] * limits
    study = Optimizer(dict.fromkeys("uvw", UNIT), {"c": UNIT}, {f"y{k}": o for k, o in enumerate(wanted)}, radius=0.5)
    rows = reals(80).history
    for k in range(len(wanted)):
        rows[f"y{k}"] = rows["y"] / 20 - ((rows[[*"uvw"]] - k / len(wanted)) ** 2).mean(axis=1)
    study.tell(rows)
    return study


def own_model() -> Optimizer:
    return reals(800, method=Method(model=lambda inputs, outcomes, d_x: SingleTaskGP(inputs, outcomes)))


def first_ask(**equipment: Any) -> object:
    """The list is checked when the study is made, so that counts too."""
    return Optimizer(dict.fromkeys("uvw", Categorical(WORDS)), {"c": UNIT}, "y", radius=0.5, **equipment).ask()


def combinations(n: int, names: str) -> list[dict]:
    chance = random.Random(0)
    return [{name: chance.choice(WORDS) for name in names} for _ in range(n)]


def unknown_levels() -> Callable[[], object]:
    """Return what refuses a data file in which every row has a level that the study lacks."""
    folder = Path(tempfile.mkdtemp())
    settings = {"parameters": {"u": {"levels": WORDS}}, "contexts": {"c": {"low": 0, "high": 1}}}
    (folder / "study.yaml").write_text(json.dumps(settings | {"outcome": "y", "radius": 1}))
    pd.DataFrame({"u": [f"word {i}" for i in range(5000)], "c": 0, "y": 1}).to_csv(folder / "rows.csv", index=False)

    def refused() -> None:
        with suppress(ValueError):
            phidro.Study.load(folder / "study.yaml").optimizer(folder / "rows.csv")

    return refused


def categories() -> Optimizer:
    parameters = {f"k{i}": Categorical(range(5)) for i in range(30)}

    def outcome(row: dict) -> float:
        return sum(math.sin(i + row[name] + row["c"]) / (1 + i) for i, name in enumerate(parameters))

    return told(Optimizer(parameters, {"c": Real(0, 1)}, "y", radius=0.5), outcome, 500)


def sites() -> Optimizer:
    contexts = {"c": Real(0, 1), "site": Categorical(range(200))}
    optimizer = Optimizer(dict.fromkeys("uvw", Real(0, 1)), contexts, "y", radius=0.5)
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


NOISE, TRANSPORT = dict.fromkeys("uvw", 0.03), {"divergence": "wasserstein", "radius": 0.1}
# Each makes its input, and returns the call to time.
CASES: dict[str, Callable[[], Callable[[], object]]] = {
    "`ask(24)` on 2,000 rows": lambda: partial(reals(2000).ask, 24),
    "`ask` on 500 rows of 30 categorical parameters": lambda: categories().ask,
    "`ask` on 100 rows, with 20 sites seen of 200": lambda: sites().ask,
    "`recommend` on the same": lambda: sites().recommend,
    "`recommend` on 4,000 rows of 4 categorical columns": lambda: aminations().recommend,
    "`recommend` on 800 rows with two real contexts": lambda: reals(800, "cd").recommend,
    "`sweep` on the same": lambda: reals(800, "cd").sweep,
    "`recommend` on the same, with noise in three inputs": lambda: reals(800, "cd", input_noise=NOISE).recommend,
    "`recommend` on 1,000 such rows under `wasserstein`": lambda: reals(1000, "cd", **TRANSPORT).recommend,
    "`ask` on 80 rows under `wasserstein`, with that noise": lambda: reals(80, input_noise=NOISE, **TRANSPORT).ask,
    "`recommend` on the same, with that noise": lambda: reals(80, input_noise=NOISE, **TRANSPORT).recommend,
    "`recommend` on 800 rows with your own `SingleTaskGP`": lambda: own_model().recommend,
    "`frontier` of ten goals on 80 rows": lambda: outcomes(10, 0).frontier,
    "`recommend` with ten limits on 80 rows": lambda: outcomes(1, 10).recommend,
    "A first `ask` among 100,000 candidates": lambda: partial(first_ask, candidates=combinations(100_000, "uvw")),
    "A first `ask` with 1,000 forbidden pairs": lambda: partial(first_ask, forbidden=combinations(1000, "uv")),
    "Refusing a file of 5,000 unknown levels": unknown_levels,
}


def measure(case: str, checkout: Path) -> dict:
    """Run one case on the package in a checkout."""
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
    result = json.loads(subprocess.check_output([sys.executable, __file__, case], env=environment))
    if not Path(result["package"]).is_relative_to(checkout):
        raise SystemExit(f"There is no phidro in {checkout}.\n\n{__doc__}")
    return result


def report() -> None:
    print("\n| Call | Seconds | GB | Seconds in c97a017 | GB in c97a017 | Ratio |\n" + "|---" * 6 + "|")
    for case in CASES:
        both = measure(case, ROOT), measure(case, RELEASE)
        figures = " | ".join(f"{e['stopped'] or format(e['seconds'], '.2f')} | {e['gigabytes']:.2f}" for e in both)
        ratio = "" if any(each["stopped"] for each in both) else f"{both[1]['seconds'] / both[0]['seconds']:.1f}"
        print(f"| {case} | {figures} | {ratio} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    reals(20).ask()
    call, stopped = CASES[sys.argv[1]](), None
    limit_memory(MEMORY)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(PATIENCE)
    started = time.perf_counter()
    try:
        call()
    except KeyboardInterrupt:
        stopped = f"over {PATIENCE}"
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or "allocate" in str(error)):
            raise
        stopped = "out of memory"
    figures = {"seconds": time.perf_counter() - started, "gigabytes": peak_gigabytes(), "stopped": stopped}
    print(json.dumps(figures | {"package": phidro.__file__}))
