"""Running every unfinished run of a config, on local cores or a Dask cluster."""

import importlib
import math
import pkgutil
import platform
import shutil
import subprocess
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import joblib
import pandas as pd
import torch
from joblib.externals.loky.process_executor import TerminatedWorkerError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from phidro.bench.config import Config, MethodEntry
from phidro.bench.environment import Environment, Replay, environment_of
from phidro.bench.folder import MEASURES, ResultFolder, RunId, planned_runs
from phidro.bench.measured import MEASURED
from phidro.bench.methods import METHODS
from phidro.bench.problems import SYNTHETIC, Problem, as_columns
from phidro.documents import nearest
from phidro.seeding import derive_seed
from phidro.space import Row
from phidro.study import Method, Optimizer
from phidro.study.rules import ExhaustedError

_OUTCOME = "f(x, c)"
_ONE_RUN_PER_PROCESS = threading.Lock()  # the threads of a Dask worker share torch's global generator
T = TypeVar("T")
Outcomes = Iterator[tuple[RunId, pd.DataFrame | str]]


@dataclass(frozen=True)
class Trial:
    """Everything that a run needs, so that a worker reads no file."""

    id: RunId
    config: Config
    environment: Environment | Replay
    entry: MethodEntry
    method: Method
    device: str

    def attempt(self) -> tuple[RunId, pd.DataFrame | str]:
        """Return the run's results, or the traceback of its failure."""
        with _ONE_RUN_PER_PROCESS:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # results then do not depend on the number of jobs, and small GPs run faster
            try:
                return self.id, self.run()
            except Exception:
                return self.id, traceback.format_exc()
            finally:
                torch.set_num_threads(threads)

    def run(self) -> pd.DataFrame:
        """Return a row for each step after the initial design. Methods share its points, the contexts and the noise."""
        config, problem, optimizer = self.config, self.environment.problem, self.optimizer()
        n = config.initial + config.steps
        generator = torch.Generator().manual_seed(derive_seed(self.id.seed))
        noise = config.noise * torch.randn(n, generator=generator, dtype=torch.float64)
        contexts = self.environment.contexts(n, self.id.seed, generator)
        records, cumulative, batch = [], 0.0, self.entry.batch or config.batch
        waiting: list[Row] = []
        for index, step in enumerate(range(1 - config.initial, config.steps + 1)):
            if not waiting:
                size, started = 1 if step < 1 else min(batch, n - index), time.perf_counter()
                waiting = _at_most(size, optimizer)
                seconds = (time.perf_counter() - started) / max(len(waiting), 1)
            if waiting:  # if not, a small problem without noise has nothing left, and the last experiment is repeated
                row = contexts[index] | waiting.pop(0)
            outcome = problem.outcomes(*(as_columns(kinds, [row]) for kinds in (problem.parameters, problem.contexts)))
            optimizer.tell([row | {_OUTCOME: (outcome + noise[index]).item()}])
            if step >= 1:
                regret, simple_regret = self.environment.truth(contexts[:index]).regret(row), math.nan
                if step % config.checkpoint_every == 0 or step in (1, config.steps):
                    truth = self.environment.truth(contexts[: index + 1])
                    simple_regret = truth.regret(optimizer._recommended())
                cumulative += regret
                records.append((*self.id, step, regret, cumulative, simple_regret, seconds, outcome.item()))
        return pd.DataFrame(records, columns=[*RunId._fields, *MEASURES])

    def optimizer(self) -> Optimizer:
        config, problem = self.config, self.environment.problem
        return Optimizer(
            problem.parameters,
            problem.contexts,
            _OUTCOME,
            divergence=self.entry.divergence or config.divergence,
            radius=config.radius if self.entry.radius is None else self.entry.radius,
            seed=self.id.seed,
            reference=problem.reference if config.reference == "known" else config.observed_reference,
            choose_context=config.choose_context,
            n_initial=config.initial,
            n_contexts=config.contexts,
            refit_every=config.refit_every,
            method=self.method,
            device=resolve_device(self.device),
        )


def _at_most(n: int, optimizer: Optimizer) -> list[Row]:
    """Return n experiments, or as many as are left."""
    try:
        return optimizer.ask(n)
    except ExhaustedError as error:
        return optimizer.ask(error.found) if error.found else []


def run_config(config: Config, out: Path, device: str = "auto", jobs: int = 1, scheduler: str | None = None) -> None:
    """Run what ``out`` still lacks, and save each run as it finishes. A failed run is recorded and stops no other."""
    if device == "cuda" and scheduler is None and not torch.cuda.is_available():
        raise ValueError("No CUDA device is available; use --device cpu.")
    folder = ResultFolder(Path(out))
    folder.check(config)
    planned = planned_runs(config)
    pending = [run for run in planned if not folder.is_finished(run)]
    if not pending:
        return
    methods = {entry.name: (entry, find_method(entry.use)) for entry in config.methods}
    problems = {entry.name: find_problem(entry.use) for entry in config.problems}
    environments = {name: environment_of(problem, config.of(name)) for name, problem in problems.items()}
    optima = {name: each.optimum for name, each in environments.items()}
    folder.begin(config, optima, worker_provenance(device, scheduler))

    trials = [
        Trial(run, config.of(run.problem), environments[run.problem], *methods[run.method], device) for run in pending
    ]
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        bar = progress.add_task("Runs", total=len(planned), completed=len(planned) - len(pending))
        for run, outcome in on_cluster(trials, scheduler) if scheduler else on_cores(trials, jobs):
            folder.save(run, outcome)
            progress.advance(bar)


def find_problem(name: str) -> Problem:
    """Return a built-in problem, or the user's own at ``module:attribute``."""
    return _find(name, SYNTHETIC | MEASURED, Problem)


def find_method(name: str) -> Method:
    """Return a built-in method, or the user's own at ``module:attribute``."""
    return _find(name, METHODS, Method)


def _find(name: str, built_in: Mapping[str, object], kind: type[T]) -> T:
    what = kind.__name__
    if name in built_in:
        found = built_in[name]
    elif ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"Could not import the {what.lower()} {name!r}: {error}.") from error
    else:
        raise ValueError(
            f"Unknown {what.lower()} {name!r}; did you mean {nearest(name, list(built_in))!r}? "
            f"Use one of {', '.join(built_in)}, or module:attribute for your own."
        )
    found = found() if callable(found) else found
    if not isinstance(found, kind):
        raise ValueError(f"{name} must be a {what}, or a function that returns one; got a {type(found).__name__}.")
    return found


def on_cores(trials: Sequence[Trial], jobs: int) -> Outcomes:
    """Run in ``jobs`` local processes. If one dies, the runs that it may have held are tried again one at a time."""
    waiting = {trial.id: trial for trial in trials}
    while waiting:
        try:
            for run, outcome in _in_processes(list(waiting.values()), jobs):
                del waiting[run]
                yield run, outcome
        except TerminatedWorkerError:
            for run in list(waiting)[:jobs]:
                try:
                    yield from _in_processes([waiting.pop(run)], jobs)
                except TerminatedWorkerError:
                    yield run, "The run's process died, as when it runs out of memory."


def _in_processes(trials: Sequence[Trial], jobs: int) -> Outcomes:
    parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
    return parallel(joblib.delayed(trial.attempt)() for trial in trials)


def on_cluster(trials: Sequence[Trial], scheduler: str) -> Outcomes:
    """Run on a Dask cluster, which needs no shared disk. Dask reruns whatever a lost worker held."""
    distributed = _dask()
    with distributed.Client(scheduler) as client:
        runs = {client.submit(trial.attempt, pure=False): trial.id for trial in trials}
        for future in distributed.as_completed(runs):
            try:
                outcome = future.result()
            except Exception as error:  # such as a run that kills every worker that takes it
                outcome = runs[future], f"{type(error).__name__}: {error}"
            yield outcome


def worker_provenance(device: str, scheduler: str | None) -> dict[str, Any]:
    """Return the provenance of the machine that does the work: this one, or a worker of the cluster."""
    if not scheduler:
        return provenance(device)
    with _dask().Client(scheduler) as client:
        return client.submit(provenance, device, pure=False).result()


def _dask() -> ModuleType:
    try:
        return importlib.import_module("distributed")
    except ImportError:
        raise ValueError("--scheduler needs Dask; install the extra phidro[dask].") from None


def resolve_device(device: str) -> str:
    """Return what ``auto`` means on this machine."""
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def provenance(device: str) -> dict[str, Any]:
    """Return the versions, the commit of a checkout of phidro, and the device."""
    device = resolve_device(device)
    packages = ["phidro", "torch", "botorch", "gpytorch", "scipy", "numpy"]
    return {
        "versions": {"python": platform.python_version()} | {package: version(package) for package in packages},
        "commit": _commit(),
        "device": torch.cuda.get_device_name() if device == "cuda" else f"cpu ({platform.machine()})",
    }


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
