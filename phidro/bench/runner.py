"""Running every unfinished run of a config, on local cores or a Dask cluster."""

import importlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from types import ModuleType

from joblib.externals.loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from phidro.bench.config import Config
from phidro.bench.environment import Environment, Replay, environment_of
from phidro.bench.fingerprint import Description, of_search, of_values
from phidro.bench.folder import FORMAT, ResultFolder, planned_runs
from phidro.bench.lookup import find_method, find_problem
from phidro.bench.problems import Problem
from phidro.bench.record import Run, RunId, best_known
from phidro.bench.trial import Trial, sources_of
from phidro.devices import usable

Outcomes = Iterator[tuple[RunId, Run | str]]


def run_config(
    config: Config,
    out: Path,
    device: str = "auto",
    jobs: int = 1,
    scheduler: str | None = None,
    same_code: bool = False,
) -> None:
    """Run what ``out`` still lacks, and save each group of runs as it ends. A failed run stops no other.

    With ``same_code`` you vouch that the problems and methods compute what they did for the runs that ``out`` has.
    """
    if device != "auto" and scheduler is None:
        usable(device)
    methods = {entry.name: find_method(entry.use, entry.options) for entry in config.methods}
    problems = {entry.name: find_problem(entry.use) for entry in config.problems}
    environments = {name: environment_of(problem, config.of(name)) for name, problem in problems.items()}
    # Before any function is called, since it may keep a log or a cache.
    of_problem = {
        e.name: Description(problems[e.name].function if ":" in e.use else None, e.use) for e in config.problems
    }
    of_method = {entry.name: Description(methods[entry.name], entry.use) for entry in config.methods}
    values = {name: of_values(problem) for name, problem in problems.items()}
    starts = {name: Description(problem.starts, "").digest for name, problem in problems.items()}
    modules = {"phidro"}.union(*(each.modules for each in [*of_problem.values(), *of_method.values()]))
    sources = sources_of(modules) if scheduler or jobs > 1 else {}

    def plan(run: RunId) -> Run:
        code = {"problem": of_problem[run.problem].digest, "method": of_method[run.method].digest}
        marks = code | {"values": values[run.problem], "starts": starts[run.problem], "phidro": of_search()}
        return Run(config=config.alone(*run), fingerprints=marks, optimum=None, **_levels(problems[run.problem]))

    plans, folder = [plan(run) for run in planned_runs(config)], ResultFolder(Path(out))
    with folder.locked():
        finished = folder.runs() if folder.has_manifest else []
        for key in ("problem", "method") if same_code else ():
            stored = {getattr(run.id, key): run.fingerprints[key] for run in finished if key in run.fingerprints}
            for each in plans:
                each.fingerprints[key] = stored.get(getattr(each.id, key), each.fingerprints[key])
        folder.check(finished, plans)
        done = {run.id for run in finished}
        for name, environment in environments.items():
            others, on_it = ([run for run in finished if (run.id.problem == name) == side] for side in (False, True))
            finished = others + _resumed(environment, starts[name], on_it, folder)
        missing = defaultdict(list)
        for each in (each for each in plans if each.id not in done):
            environment = environments[each.id.problem]
            environment.prepare()
            each.optimum, each.start = environment.optimum, environment.starts.get(each.id.seed)
            missing[each.id.problem, each.id.method].append(each)
        trials = [
            Trial(runs, environments[problem], methods[method], device, sources, 1 if scheduler else jobs)
            for (problem, method), runs in missing.items()
        ]
        if trials or folder.manifest()["format"] == FORMAT:
            _settle(finished + _play(trials, folder, config, finished, jobs, scheduler), folder, config)


def _resumed(environment: Environment | Replay, starts: str, runs: list[Run], folder: ResultFolder) -> list[Run]:
    """Keep to a problem's finished runs. If their optimum was not sought from these starts, they are scored again."""
    outdated = any(run.parameters and run.fingerprints.get("starts") != starts for run in runs)
    optimum = max((run.optimum for run in runs if run.optimum is not None), default=None)
    stretches = {run.id.seed: run.start for run in runs if run.start is not None}
    environment.resume(None if outdated else optimum, stretches)
    if not outdated:
        return runs
    scored = [run.scored(environment) for run in runs]
    optima = best_known(runs + scored)
    for run in (scored := [run.against(optima) for run in scored]):
        run.fingerprints["starts"] = starts
        folder.save(run.id, run)
    return scored


def _settle(runs: list[Run], folder: ResultFolder, config: Config) -> None:
    """A run that beat the optimum has raised its own. Measure the others from that too."""
    optima = best_known(runs)
    settled = [run.against(optima) for run in runs]
    for run in (new for old, new in zip(runs, settled, strict=True) if new is not old):
        folder.save(run.id, run)
    if settled:
        folder.describe(config, settled)


def _play(
    trials: list[Trial], folder: ResultFolder, config: Config, finished: list[Run], jobs: int, scheduler: str | None
) -> list[Run]:
    """Save each run as it ends, and return those that did not fail."""
    played = []
    known = [*finished, *(plan for trial in trials for plan in trial.plans)]
    folder.describe(config, known)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        bar = progress.add_task("Runs", total=len(known), completed=len(finished))
        for run, outcome in on_cluster(trials, scheduler) if scheduler and trials else on_cores(trials, jobs):
            folder.save(run, outcome)
            if isinstance(outcome, Run):
                played.append(outcome)
                if all(outcome.provenance != each.provenance for each in known):
                    known.insert(0, outcome)
                    folder.describe(config, known)
            progress.advance(bar)
    return played


def _levels(problem: Problem) -> dict:
    return {
        side: {name: [str(level) for level in getattr(kind, "levels", ())] for name, kind in kinds.items()}
        for side, kinds in [("parameters", problem.parameters), ("contexts", problem.contexts)]
    }


def _groups(trials: Sequence[Trial], workers: int) -> list[Trial]:
    """Return the runs in groups that are played in lock-step, and that leave no worker without one."""
    share = -(-sum(len(trial.plans) for trial in trials) // max(workers, 1))
    return [group for trial in trials for group in trial.groups(share)]


def on_cores(trials: Sequence[Trial], jobs: int) -> Outcomes:
    """Run in ``jobs`` local processes. If one dies, the groups that it may have held are tried again one at a time.

    A group that kills its process alone too is halved, so that in the end only the seeds at fault fail.
    """
    waiting = {group.plans[0].id: group for group in _groups(trials, jobs)}
    while waiting:
        try:
            for outcomes in _in_processes(list(waiting.values()), jobs):
                del waiting[outcomes[0][0]]
                yield from outcomes
        except TerminatedWorkerError:
            suspects = [waiting.pop(run) for run in list(waiting)[:jobs]]
            while suspects:
                try:
                    for outcomes in _in_processes([group := suspects.pop()], jobs):
                        yield from outcomes
                except TerminatedWorkerError:
                    if len(group.plans) > 1:
                        suspects += group.groups(-(-len(group.plans) // 2))
                    else:
                        yield group.plans[0].id, "The run's process died, as when it runs out of memory."


def _in_processes(groups: Sequence[Trial], jobs: int) -> Iterator[list[tuple[RunId, Run | str]]]:
    """The processes are new, so that none has an old copy of a module."""
    if jobs == 1:
        yield from (group.attempt() for group in groups)
        return
    pool = ProcessPoolExecutor(min(jobs, len(groups)), env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    try:
        yield from (future.result() for future in as_completed([pool.submit(group.attempt) for group in groups]))
    finally:
        pool.shutdown(kill_workers=True)


def on_cluster(trials: Sequence[Trial], scheduler: str) -> Outcomes:
    """Run on a Dask cluster, which needs no shared disk. Dask reruns whatever a lost worker held."""
    distributed = _dask()
    with distributed.Client(scheduler) as client:
        if any(threads > 1 for threads in client.nthreads().values()):
            Console(stderr=True).print("A worker plays one group at a time; start more with --nworkers N --nthreads 1.")
        groups = {client.submit(each.attempt, pure=False): each for each in _groups(trials, len(client.nthreads()))}
        for future in (ended := distributed.as_completed(groups)):
            group, outcomes = groups.pop(future), []
            try:
                outcomes = future.result()
            except Exception as error:  # such as a run that kills every worker that takes it
                if len(group.plans) == 1:
                    outcomes = [(group.plans[0].id, f"{type(error).__name__}: {error}")]
                for half in group.groups(-(-len(group.plans) // 2)) if not outcomes else ():
                    groups[again := client.submit(half.attempt, pure=False)] = half
                    ended.add(again)
            future.release()  # or Dask would run it again when the worker that holds its result is lost
            yield from outcomes


def _dask() -> ModuleType:
    try:
        return importlib.import_module("distributed")
    except ImportError:
        raise ValueError("--scheduler needs Dask; install the extra phidro[dask].") from None
