"""Running every unfinished run of a config."""

from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from phidro.bench.config import Config
from phidro.bench.environment import environment_of
from phidro.bench.executors import on_cluster, on_cores, worker_provenance
from phidro.bench.folder import ResultFolder, planned_runs
from phidro.bench.registry import find_method, find_problem
from phidro.bench.trial import Trial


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
    environments = {name: environment_of(problem, config) for name, problem in problems.items()}
    folder.begin(
        config, {name: each.optimum for name, each in environments.items()}, worker_provenance(device, scheduler)
    )

    trials = [Trial(run, config, environments[run.problem], *methods[run.method], device) for run in pending]
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        bar = progress.add_task("Runs", total=len(planned), completed=len(planned) - len(pending))
        for run, outcome in on_cluster(trials, scheduler) if scheduler else on_cores(trials, jobs):
            folder.save(run, outcome)
            progress.advance(bar)
