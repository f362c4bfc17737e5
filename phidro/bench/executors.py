"""Spreading runs over local cores or a Dask cluster. Results come back as they finish."""

from collections.abc import Iterator, Sequence

import joblib
import pandas as pd

from phidro.bench.trial import RunId, Trial

Outcomes = Iterator[tuple[RunId, pd.DataFrame | str]]


def on_cores(trials: Sequence[Trial], jobs: int) -> Outcomes:
    """Run in ``jobs`` local processes."""
    parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
    yield from parallel(joblib.delayed(trial.attempt)() for trial in trials)


def on_cluster(trials: Sequence[Trial], scheduler: str) -> Outcomes:
    """Run on a Dask cluster, which needs no shared disk. Dask reruns whatever a lost worker held."""
    try:
        import distributed
    except ImportError:
        raise ValueError("--scheduler needs Dask; install the extra phidro[dask].") from None
    with distributed.Client(scheduler) as client:
        runs = {client.submit(trial.attempt, pure=False): trial.id for trial in trials}
        for future in distributed.as_completed(runs):
            try:
                outcome = future.result()
            except Exception as error:  # such as a run that kills every worker that takes it
                outcome = runs[future], f"{type(error).__name__}: {error}"
            yield outcome
