"""The loop beside commit c97a017, which played one study at a time, and beside Optuna's ``GPSampler``.

    git worktree add ../phidro-c97a017 c97a017
    pip install optuna greenlet
    python -m benchmarks.speed lockstep

Each case runs in a fresh process on one thread, first with today's code and then with that commit. The runner plays 32
seeds today. A study costs that commit the same however many there are, so it plays one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import phidro
from benchmarks.timing import example_study, observations
from phidro.bench import load_config, run_config, trial
from phidro.bench.config import Config
from phidro.bench.folder import ResultFolder

ROOT = Path(__file__).resolve().parents[1]
EARLIER = ROOT.parent / "phidro-c97a017"
IS_TODAY = hasattr(phidro, "ask_each")
UNTUNED = {"problems": ["branin_williams", "newsvendor", "f6"], "contexts": 64}  # no setting was chosen on these


def played(name: str, method: str, **changes: object) -> dict[str, float]:
    """Return the seconds of a step and of a checkpoint's recommendation, for one study of a config."""
    settings = load_config(name).model_dump() | changes | {"seeds": 32 if IS_TODAY else 1}
    settings["methods"] = [each for each in settings["methods"] if each["name"] == method]
    owner, attribute = (trial, "best_decisions") if IS_TODAY else (phidro.Optimizer, "_recommended")
    recommend, spent = getattr(owner, attribute), []

    def timed(*arguments: object) -> object:
        started, answer = time.perf_counter(), recommend(*arguments)
        spent.append(time.perf_counter() - started)
        return answer

    with tempfile.TemporaryDirectory() as folder, patch.object(owner, attribute, timed):
        run_config(Config.model_validate(settings), Path(folder), "cpu")
        steps = [each for run in ResultFolder(Path(folder)).runs() for each in run.experiments if each.step > 0]
    checkpoints = sum(bool(each.recommended) for each in steps)
    return {"step": fmean(each.seconds for each in steps), "recommendation": sum(spent) / checkpoints}


def called(method: str, rows: int, contexts: int) -> dict[str, float]:
    """Return the least seconds of a call on a study that has fitted nothing yet."""
    times = []
    for _ in range(5 if rows <= 100 else 2):
        study, started = example_study(rows, contexts), time.perf_counter()
        getattr(study, method)()
        times.append(time.perf_counter() - started)
    return {method: min(times)}


def optuna_step() -> dict[str, float]:
    """Return the least seconds of a step on the same 100 rows, with the context as a fourth input."""
    import optuna

    optuna.logging.disable_default_handler()
    space, times = dict.fromkeys("uvwc", optuna.distributions.FloatDistribution(0, 1)), []
    for seed in range(5):
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.GPSampler(seed=seed))
        for point, [value] in zip(*(each.tolist() for each in observations(100, 1)), strict=True):
            row = dict(zip(space, point, strict=True))
            study.add_trial(optuna.trial.create_trial(params=row, distributions=space, value=value))
        started = time.perf_counter()
        study.ask(space)
        times.append(time.perf_counter() - started)
    return {"ask": min(times)}


def command(name: str) -> dict[str, float]:
    """Return the least seconds of a whole process on the example."""
    files, times = [str(ROOT / "examples" / f"coating.{ending}") for ending in ("yaml", "csv")], []
    for _ in range(3):
        started = time.perf_counter()
        line = [sys.executable, "-P", "-c", "from phidro.cli import app; app()", name, *files]
        subprocess.run(line, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return {"process": min(times)}


CASES: dict[str, Callable[[], dict[str, float]]] = {
    "`paper`, `phidro`": partial(played, "paper", "phidro"),
    "The same on other problems": partial(played, "paper", "phidro", **UNTUNED),
    "`paper`, `dual`": partial(played, "paper", "chi2 dual"),
    "`paper`, `closed_form`": partial(played, "paper", "chi2 closed form"),
    "`paper`, `pointwise`": partial(played, "paper", "pointwise"),
    "`paper`, `stableopt`": partial(played, "paper", "stableopt"),
    "`tables`": partial(played, "tables", "phidro"),
    "100 rows, 256 contexts": partial(called, "ask", 100, 256),
    "70 rows, 30 contexts": partial(called, "recommend", 70, 30),
    "70 rows, 256 contexts": partial(called, "recommend", 70, 256),
    "600 rows, 256 contexts": partial(called, "recommend", 600, 256),
    "`phidro suggest`": partial(command, "suggest"),
    "`phidro recommend`": partial(command, "recommend"),
}
PEER = "Optuna's `GPSampler`, 100 rows"


def measure(case: str, checkout: Path) -> dict[str, float]:
    if not (checkout / "phidro").is_dir():
        raise SystemExit(f"There is no phidro in {checkout}.\n\n{__doc__}")
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output([sys.executable, __file__, case], env=environment))


def report(cases: tuple[str, ...] = tuple(CASES)) -> None:
    """Print a row for each case and each thing that it times."""
    print("\n| Case | Work | Today, ms | c97a017, ms | Ratio |\n" + "|---" * 5 + "|")
    for case in cases:
        ours, theirs = measure(case, ROOT), measure(case, EARLIER)
        for work, seconds in ours.items():
            figures = f"{1e3 * seconds:,.1f} | {1e3 * theirs[work]:,.0f} | {theirs[work] / seconds:.1f}"
            print(f"| {case} | {work} | {figures} |", flush=True)
    print(f"\n{PEER}: {1e3 * measure(PEER, ROOT)['ask']:.0f} ms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps((CASES | {PEER: optuna_step})[sys.argv[1]]()))
