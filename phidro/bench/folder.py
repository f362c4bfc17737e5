"""A folder of results: a manifest, one file per finished run and one per failed run."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd

from phidro.bench.config import Config

FORMAT = 1
_OURS = ["runs", "failures", "results.csv", "regret.p[dn][fg]", "summary.md", "summary.tex"]
MEASURES = ["step", "regret", "cumulative_regret", "simple_regret", "seconds", "outcome"]


class RunId(NamedTuple):
    problem: str
    method: str
    seed: int


class ResultFolder:
    """Every file appears whole or not at all, so killing the runner loses only unfinished runs."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, config: Config) -> None:
        """Refuse a folder that holds anything but results of this very config."""
        if (self.path / "manifest.json").exists():
            stored = self.config()
            if changed := [key for key in Config.model_fields if getattr(stored, key) != getattr(config, key)]:
                raise ValueError(
                    f"{self.path} holds results of another config (it differs in {', '.join(changed)}); "
                    "choose another --out folder."
                )
        elif taken := [path.name for pattern in _OURS for path in self.path.glob(pattern)]:
            raise ValueError(f"{self.path} already has {taken[0]} but no manifest.json; choose another --out folder.")

    def begin(self, config: Config, optima: dict[str, float | None], provenance: dict[str, Any]) -> None:
        """Write the manifest. On resuming, it keeps every distinct set-up that contributed runs."""
        setups = self.manifest()["provenance"] if (self.path / "manifest.json").exists() else []
        versions = {setup["versions"]["phidro"] for setup in setups} - {provenance["versions"]["phidro"]}
        if versions and any(self.path.glob("runs/*.csv")):
            raise ValueError(
                f"{self.path} holds runs of phidro {min(versions)}, whose methods differ from this version's; choose "
                "another --out folder. `phidro report` still reads it."
            )
        setups += [] if provenance in setups else [provenance]
        manifest = {"format": FORMAT, "config": config.model_dump(), "optima": optima, "provenance": setups}
        self.write("manifest.json", json.dumps(manifest, indent=2) + "\n")

    def manifest(self) -> dict[str, Any]:
        path = self.path / "manifest.json"
        if not path.is_file():
            raise ValueError(f"{self.path} has no manifest.json; give a folder that `phidro run` wrote.")
        try:
            manifest = json.loads(path.read_text(encoding="utf-8-sig"))
            version, _, _ = manifest["format"], manifest["config"], manifest["provenance"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged, or was not written by `phidro run`.") from None
        if version != FORMAT:
            raise ValueError(f"{path} has format {version}, and this phidro reads format {FORMAT}; upgrade phidro.")
        return manifest

    def config(self) -> Config:
        return Config.model_validate(self.manifest()["config"])

    def is_finished(self, run: RunId) -> bool:
        return (self.path / "runs" / f"{_stem(run)}.csv").exists()

    def save(self, run: RunId, outcome: pd.DataFrame | str) -> None:
        """Store a run's results, or the traceback of its failure."""
        if isinstance(outcome, str):
            self.write(f"failures/{_stem(run)}.txt", outcome)
        else:
            self.write(f"runs/{_stem(run)}.csv", outcome.to_csv(index=False, lineterminator="\n"))
            (self.path / "failures" / f"{_stem(run)}.txt").unlink(missing_ok=True)

    def load(self, run: RunId, steps: int) -> pd.DataFrame:
        """Return a finished run. Its names come from ``run``, so that one such as NA or 007 stays text."""
        path = self.path / "runs" / f"{_stem(run)}.csv"
        try:
            results = pd.read_csv(path, usecols=MEASURES, dtype=float)
            if results["step"].to_list() != list(range(1, steps + 1)) or results.iloc[-1].isna().any():
                raise ValueError(f"it does not have steps 1 to {steps}")
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}); delete it and run again.") from None
        return results.astype({"step": int}).assign(**run._asdict())[[*RunId._fields, *MEASURES]]

    def failure(self, run: RunId) -> str | None:
        """Return the last line of a failed run's traceback."""
        path = self.path / "failures" / f"{_stem(run)}.txt"
        return path.read_text(encoding="utf-8").strip().rpartition("\n")[2] if path.exists() else None

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{path.name}.{os.getpid()}.part")
        with unfinished.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)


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
