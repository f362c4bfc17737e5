"""A folder of results: a manifest, one file per finished run and one per failed run."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import filelock
import pandas as pd
from pydantic import ValidationError

from phidro.bench.config import Config
from phidro.bench.record import CODE, MEASURES, Run, RunId, differences
from phidro.files import replace_file

FORMAT = 2
_OURS = [
    "runs",
    "failures",
    "results.csv",
    "experiments.csv",
    "regret.p[dn][fg]",
    "regret_time.p[dn][fg]",
    "summary.md",
    "summary.tex",
    "overall.tex",
]
_ELSEWHERE = "choose another --out folder. `phidro report` reads several at once."


class ResultFolder:
    """Every file appears whole or not at all, so killing the runner loses only unfinished runs."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def has_manifest(self) -> bool:
        return (self.path / "manifest.json").is_file()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runners out. The system frees the lock however this process ends."""
        self._refuse_foreign_files()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"Another runner is at work in {self.path}; wait for it, or {_ELSEWHERE}") from None
        with lock:
            yield

    def claim_for_report(self) -> None:
        """Mark a folder without runs as a report's, so that the next one may replace it."""
        if not (self.has_manifest or (self.path / ".report").exists()):
            self._refuse_foreign_files()
            self.write(".report", "")

    def _refuse_foreign_files(self) -> None:
        if not self.has_manifest and (taken := [path.name for pattern in _OURS for path in self.path.glob(pattern)]):
            raise ValueError(f"{self.path} already has {taken[0]} but no manifest.json; choose another --out folder.")

    def check(self, finished: Sequence[Run], plans: Sequence[Run]) -> None:
        """Refuse plans that give a name in this folder another meaning."""
        by_problem, by_pair = {plan.id.problem: plan for plan in plans}, {plan.id[:2]: plan for plan in plans}
        by_method, growing = {plan.id.method: plan for plan in plans}, {p.id for p in plans} - {r.id for r in finished}
        for run in finished:
            problem, method, _ = run.id
            changes = {f"problem {problem!r}": differences(run.task, by_problem.get(problem, run).task)}
            recipe = by_pair.get((problem, method), run).recipe
            recipe[CODE] = by_method.get(method, run).fingerprints.get("method")
            [ours], [theirs] = by_method.get(method, run).config.methods, run.config.methods
            built_in = ":" not in ours.use and (ours.use, ours.options) == (theirs.use, theirs.options)
            if built_in and run.fingerprints["phidro"] != plans[0].fingerprints["phidro"]:
                recipe[CODE] = None  # its code is phidro's own, which is checked below
            changes[f"method {method!r}"] = differences(run.recipe, recipe)
            for what, keys in changes.items():
                if keys:
                    keys += ", unless you pass --same-code" * (keys == CODE)
                    raise ValueError(f"{self.path} holds runs of another {what} (it differs in {keys}); {_ELSEWHERE}")
            if growing and run.fingerprints["phidro"] != plans[0].fingerprints["phidro"]:
                raise ValueError(
                    f"{self.path} holds runs of phidro {run.provenance['versions']['phidro']}, whose search differs "
                    f"from the one installed; {_ELSEWHERE}"
                )

    def describe(self, config: Config, runs: Sequence[Run]) -> None:
        """Write the manifest: the latest config, and the optima and distinct set-ups of the runs."""
        setups = {json.dumps(run.provenance): run.provenance for run in runs if run.provenance}
        optima = {run.id.problem: run.optimum for run in runs}
        manifest = {"format": FORMAT, "config": config.model_dump(), "optima": optima, "provenance": [*setups.values()]}
        self.write("manifest.json", json.dumps(manifest, indent=2) + "\n")

    def manifest(self) -> dict[str, Any]:
        path = self.path / "manifest.json"
        if not self.has_manifest:
            raise ValueError(f"{self.path} has no manifest.json; give a folder that `phidro run` wrote.")
        with _whole(path, "it is not as `phidro run` wrote it"):
            manifest = json.loads(path.read_text(encoding="utf-8-sig"))
            if (version := manifest["format"]) in (1, FORMAT):
                config = Config.model_validate(manifest["config"])
                return {key: manifest[key] for key in ("format", "optima", "provenance")} | {"config": config}
        raise ValueError(f"{path} has format {version}, and this phidro reads up to {FORMAT}; upgrade phidro.")

    def runs(self) -> list[Run]:
        """Return the finished runs: those of the latest config in its order, and then the others."""
        manifest = self.manifest()
        config = manifest["config"]
        if manifest["format"] == 1:
            runs = [self._of_format_1(run, manifest) for run in planned_runs(config) if self._file(run, "csv").exists()]
        else:
            runs = [self._read(path) for path in sorted(self.path.glob("runs/[!.]*.json"))]
        orders = [e.name for e in config.problems], [e.name for e in config.methods], config.seeds
        places = [{item: place for place, item in enumerate(order)} for order in orders]
        return sorted(runs, key=lambda run: [(at.get(k, len(at)), k) for at, k in zip(places, run.id, strict=True)])

    def save(self, run: RunId, outcome: Run | str) -> None:
        """Store a finished run, or the traceback of its failure."""
        if isinstance(outcome, str):
            self.write(f"failures/{_stem(run)}.txt", outcome)
        else:
            self.write(f"runs/{_stem(run)}.json", outcome.model_dump_json() + "\n")
            (self.path / "failures" / f"{_stem(run)}.txt").unlink(missing_ok=True)

    def failures(self) -> dict[RunId, str]:
        """Return the error of each run that has failed: the line that follows the last frames of its traceback."""
        errors = {}
        for path in sorted(self.path.glob("failures/*,*,*.txt")):
            problem, method, seed = map(unquote, path.stem.split(",", 2))
            text = re.split(r'(?m)^  File ".*\n(?: .*\n)*', path.read_text(encoding="utf-8"))[-1]
            if seed.isdecimal():
                errors[RunId(problem, method, int(seed))] = text.strip().partition("\n")[0]
        return errors

    def write(self, name: str, content: str | bytes) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content.encode(errors="backslashreplace") if isinstance(content, str) else content)

    def _file(self, run: RunId, suffix: str) -> Path:
        return self.path / "runs" / f"{_stem(run)}.{suffix}"

    def _read(self, path: Path) -> Run:
        with _whole(path):
            run = Run.model_validate_json(path.read_text(encoding="utf-8-sig"))
            if not run.experiments or path.name != self._file(run.id, "json").name:
                raise ValueError(f"it is not the run {path.stem}")
            return run

    def _of_format_1(self, run: RunId, manifest: dict[str, Any]) -> Run:
        """Such a run is a table of measures. Its method is known only by its name and phidro's version."""
        config, setup = manifest["config"].alone(*run), manifest["provenance"][-1]
        with _whole(path := self._file(run, "csv")):
            if not (text := path.read_text(encoding="utf-8-sig")).endswith("\n"):
                raise ValueError("its last line is cut short")
            table = pd.read_csv(io.StringIO(text), usecols=MEASURES, dtype=object).astype(float)  # to the last digit
            if table.empty or table.drop(columns="simple_regret").isna().any(axis=None):
                raise ValueError("it lacks some numbers")
            return Run(
                config=config,
                fingerprints={"phidro": f"{config.methods[0].use} of {setup['versions']['phidro']}"},
                optimum=manifest["optima"][run.problem],
                provenance=setup,
                experiments=table.astype(object).where(table.notna(), None).to_dict("records"),  # type: ignore[arg-type]
            )


@contextmanager
def _whole(path: Path, advice: str = "delete it and run again") -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
        raise ValueError(f"{path} is damaged ({cause}); {advice}.") from None


def planned_runs(config: Config) -> list[RunId]:
    """Return every run, seed by seed, so that a benchmark cut short is still balanced."""
    return [
        RunId(problem.name, method.name, seed)
        for seed in config.seeds
        for problem in config.problems
        for method in config.methods
        if method.problems is None or problem.name in method.problems
    ]


def _stem(run: RunId) -> str:
    return ",".join(quote(str(part), safe="") for part in run)
