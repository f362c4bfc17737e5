"""Spreading runs over local cores or a Dask cluster. Results come back as they finish."""

import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import joblib
import pandas as pd
from joblib.externals.loky.process_executor import TerminatedWorkerError

from phidro.bench.provenance import provenance
from phidro.bench.trial import RunId, Trial

Outcomes = Iterator[tuple[RunId, pd.DataFrame | str]]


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
