"""Turning folders of runs into tables of results, summaries and regret curves."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from pathlib import Path

import pandas as pd

from phidro.bench import fingerprint
from phidro.bench.config import Evaluation
from phidro.bench.curves import drawn
from phidro.bench.environment import Environment, Replay, environment_of
from phidro.bench.folder import ResultFolder, planned_runs
from phidro.bench.lookup import find_problem
from phidro.bench.record import MEASURES, Run, RunId, best_known, differences
from phidro.bench.tables import RUN, as_latex, as_markdown, overall, summarize, with_losses


@dataclass(frozen=True)
class Report:
    """What a report says, and where it is.

    Attributes:
        table: The summary, with a row for each problem and method.
        missing: A line for each run that failed or has not finished.
        overall: The summary over problems, with a row for each method.
        folder: Where the files are.
        errors: A line for each cause that kept some files from being written.
    """

    table: pd.DataFrame
    missing: list[str]
    overall: pd.DataFrame
    folder: Path
    errors: list[str] = field(default_factory=list)


def write_report(
    out: Path,
    *others: Path,
    into: Path | None = None,
    divergence: str | None = None,
    radius: float | None = None,
    reach: float = 0.1,
) -> Report:
    """Write the tables and figures of the finished runs in some folders.

    Args:
        out: A folder that ``run_config`` wrote.
        others: More of them.
        into: Where to write. By default ``out`` itself, or a new folder for several or for another ball.
        divergence: With ``radius``, another ball in which to measure regret. This imports the problems.
        radius: That ball's size.
        reach: The normalised regret to which experiments are counted.
    """
    if not 0 <= reach < math.inf:
        raise ValueError(f"reach must be a number >= 0, such as 0.1; got {reach}.")
    if divergence is not None and radius is None:
        raise ValueError(f"Give a radius for {divergence}, since a radius means something else in each divergence.")
    folders = [ResultFolder(Path(each)) for each in (out, *others)]
    target = _target(folders, into, "" if radius is None else "-".join(filter(None, [divergence, f"{radius:g}"])))
    by_folder = [folder.runs() for folder in folders]
    by_folder = _completed(by_folder) if radius is None else _rescored(by_folder, divergence, radius)
    runs, left_out, notes = _merged(folders, by_folder)
    optima = best_known(chain(*by_folder))
    runs = {name: run.against(optima) for name, run in runs.items()}
    missing = ["{}, {}, seed {}: ".format(*name) + (error or "not finished") for name, error in left_out.items()]
    notes += _without_unit(runs)
    notes += "\nRuns left out:\n\n" + "".join(f"    {line}\n" for line in missing) if missing else ""
    target.claim_for_report()
    if not runs:
        target.write("summary.md", notes)
        return Report(pd.DataFrame(), missing, pd.DataFrame(), target.path)

    results = _stacked(runs, Run.results)
    lost = pd.DataFrame([(*name, error is not None) for name, error in left_out.items()], columns=[*RUN, "failed"])
    # A series has no one optimum, and what counts there is the realised outcome.
    table = summarize(results, lost, with_outcomes=any(run.optimum is None for run in runs.values()))
    ranking = overall(results, lost, reach)
    labelled = results.assign(method=results["method"].map(with_losses(results["method"].unique(), lost)))
    files: dict[str, Callable[[], str | bytes]] = {
        "results.csv": lambda: _as_csv(results[RUN + MEASURES]),
        "summary.md": lambda: f"{as_markdown(table)}\n{as_markdown(ranking)}{notes}",
        "summary.tex": partial(as_latex, table),
        "overall.tex": partial(as_latex, ranking),
    }
    if recorded := {name: run for name, run in runs.items() if run.parameters}:
        files["experiments.csv"] = lambda: _as_csv(_stacked(recorded, Run.queries, object))
    for stem, suffix in product(["regret", "regret_time"], ["png", "pdf"]):
        files[f"{stem}.{suffix}"] = partial(drawn, labelled, stem == "regret_time", suffix)
    return Report(table, missing, ranking, target.path, _write_each(target, files))


def _target(folders: Sequence[ResultFolder], into: Path | None, ball: str) -> ResultFolder:
    """A folder of runs holds no report but its own."""
    first, *others = (folder.path for folder in folders)
    if into is None:
        into = first.resolve().with_name("+".join(each.path.resolve().name for each in folders)) if others else first
        into = into / f"rescored-{ball.replace(':', '-')}" if ball else into
    target = ResultFolder(Path(into))
    if target.has_manifest and (others or ball or target.path.resolve() != first.resolve()):
        raise ValueError(f"{into} holds runs and their own report; choose another --out folder.")
    return target


def _world(run: Run, worlds: dict[str, Environment | Replay]) -> Environment | Replay:
    """Return what judges a run. Runs of one task share it."""
    if (task := str((use := run.config.problems[0].use, run.task))) not in worlds:
        problem = find_problem(use)
        if run.parameters and fingerprint.of_values(problem) != run.fingerprints["values"]:
            raise ValueError(f"{use} has changed since these runs, so it cannot rescore them.")
        worlds[task] = environment_of(problem, run.config)
    return worlds[task]


def _rescored(by_folder: list[list[Run]], divergence: str | None, radius: float) -> list[list[Run]]:
    worlds: dict[str, Environment | Replay] = {}
    if divergence is None and len(used := {run.config.evaluation_ball[0] for run in chain(*by_folder)}) > 1:
        raise ValueError(f"These runs were judged in {' and '.join(sorted(used))}; give the radius its divergence.")

    def rescored(run: Run) -> Run:
        if not run.parameters:
            raise ValueError("A folder of format 1 does not hold its decisions, so it cannot be rescored.")
        ball = {"divergence": divergence or run.config.evaluation_ball[0], "radius": radius}
        evaluation = Evaluation.checked(run.config.evaluation.model_dump() | ball)
        run = run.model_copy(update={"config": run.config.model_copy(update={"evaluation": evaluation})})
        return run.scored(_world(run, worlds))

    return [[rescored(run) for run in runs] for runs in by_folder]


def _completed(by_folder: list[list[Run]]) -> list[list[Run]]:
    """Score again the runs that lack a random decision's regret. A plain report imports none of the user's code."""
    worlds, unavailable = dict[str, Environment | Replay](), set[str]()

    def completed(run: Run) -> Run:
        if run.random_regret is not None or ":" in (use := run.config.problems[0].use) or use in unavailable:
            return run
        try:
            world = _world(run, worlds)
        except (OSError, ValueError):  # its data is out of reach, or it has changed
            unavailable.add(use)
            return run
        if run.parameters:
            return (scored := run.scored(world)).against(best_known([run, scored]))
        if run.optimum is None or world.optimum is None:
            return run
        # Format 1 has no decisions, and had other contexts stand for a continuous one. Listed ones are the same.
        exact = isinstance(world.problem.reference, Sequence)
        unit = world.truth([]).random_regret + (run.optimum - world.optimum) * exact
        run, today = (run.model_copy(update=each) for each in ({"random_regret": unit}, {"optimum": world.optimum}))
        return run.against(best_known([run, today])) if exact else run

    return [[completed(run) for run in runs] for runs in by_folder]


def _without_unit(runs: Mapping[RunId, Run]) -> str:
    if not (problems := dict.fromkeys(name.problem for name, run in runs.items() if run.random_regret is None)):
        return ""
    return (
        f"\nNormalised regret leaves out runs on {', '.join(problems)}, which do not hold a random decision's regret. "
        "`phidro run` with their config adds it to a folder of format 2.\n"
    )


def _merged(
    folders: Sequence[ResultFolder], by_folder: list[list[Run]]
) -> tuple[dict[RunId, Run], dict[RunId, str | None], str]:
    """Return the runs by their labels, the error of each missing one that has failed, and notes.

    A name that means two methods is numbered.
    """
    merged, left, notes = dict[RunId, Run](), dict[RunId, str | None](), ""
    for number, (folder, runs) in enumerate(zip(folders, by_folder, strict=True), 1):
        by_problem = {name.problem: run for name, run in merged.items()}
        by_seed = {(name.problem, name.seed): run for name, run in merged.items()}
        for run in runs:
            problem, _, seed = run.id
            _check_comparable(folder, run, by_problem.get(problem, run), by_seed.get((problem, seed), run))
        labels = {name: _label(name, runs, merged, number) for name in {run.id.method for run in runs}}
        if any(label == f"{name} ({number})" for name, label in labels.items()):
            notes += f"\nMethods marked ({number}) are from folder {number}, and differ from those of the same name.\n"
        for run in runs:
            merged.setdefault(run.id._replace(method=labels.get(run.id.method, run.id.method)), run)
        # A seed that has failed still counts against its method once the config has dropped it.
        failures, pairs = folder.failures(), {run.id[:2] for run in runs}
        for each in [*planned_runs(folder.manifest()["config"]), *(each for each in failures if each[:2] in pairs)]:
            name = each._replace(method=labels.get(each.method, each.method))
            left[name] = failures.get(each, left.get(name))
    missing = {name: error for name, error in left.items() if name not in merged}
    places = {problem: place for place, problem in enumerate(dict.fromkeys(name.problem for name in merged))}
    return dict(sorted(merged.items(), key=lambda pair: places[pair[0].problem])), missing, notes


def _label(method: str, runs: list[Run], merged: Mapping[RunId, Run], number: int) -> str:
    """Return the label that earlier folders have for this very method, or else a new one."""
    ours = {run.id.problem: run for run in runs if run.id.method == method}
    earlier = [(name.method, run) for name, run in merged.items() if run.id.method == method]

    def differs(other: Run) -> bool:
        run = ours.get(other.id.problem) or next(iter(ours.values()))
        made_alike = all(run.fingerprints.get(key) == other.fingerprints.get(key) for key in ("method", "phidro"))
        return not made_alike or bool(other.id.problem in ours and differences(run.recipe, other.recipe))

    others = {label for label, run in earlier if differs(run)}
    return next((label for label, _ in earlier if label not in others), f"{method} ({number})" if others else method)


def _check_comparable(folder: ResultFolder, run: Run, of_problem: Run, of_seed: Run) -> None:
    """Format 1 does not say what its problems were, so there the optimum has to tell."""
    keys, unsure = differences(run.task, of_problem.task), not (run.parameters and of_problem.parameters)
    if unsure and not math.isclose(run.optimum or 0, of_problem.optimum or 0, rel_tol=1e-6, abs_tol=1e-9):
        keys = keys or "its optimum"
    if run.start != of_seed.start:
        keys = keys or f"the stretch of seed {run.id.seed}"
    if keys:
        raise ValueError(f"In {folder.path}, {run.id.problem!r} is another problem than before (it differs in {keys}).")


def _stacked(runs: Mapping[RunId, Run], rows: Callable[[Run], list[dict]], dtype: type | None = None) -> pd.DataFrame:
    return pd.DataFrame([name._asdict() | row for name, run in runs.items() for row in rows(run)], dtype=dtype)


def _as_csv(table: pd.DataFrame) -> str:
    return table.to_csv(index=False, lineterminator="\n")


def _write_each(folder: ResultFolder, files: Mapping[str, Callable[[], str | bytes]]) -> list[str]:
    """Write every file that can be, and return a line for each cause of failure."""
    failed = defaultdict(list)
    for name, content in files.items():
        try:
            folder.write(name, content())
        except Exception as error:
            failed[getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]].append(name)
    return [f"Could not write {', '.join(names)}: {cause}" for cause, names in failed.items()]
