"""A finished run: its experiments, and everything that produced them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd
from pydantic import BaseModel, model_validator

from phidro.bench.config import Config
from phidro.bench.environment import Environment, Replay
from phidro.campaign.spelling import is_inert
from phidro.space import Categorical, Parameter, Row

MEASURES = ["step", "regret", "cumulative_regret", "simple_regret", "seconds", "outcome"]
CODE = "its code or options"
Numbers = list[int | float]  # a level is its position


class RunId(NamedTuple):
    problem: str
    method: str
    seed: int


class Experiment(BaseModel):
    """One query. Those of the initial design have steps up to 0, and no regrets. Format 1 kept only the measures."""

    step: int
    outcome: float
    seconds: float
    regret: float | None = None
    cumulative_regret: float | None = None
    simple_regret: float | None = None
    observed: float | None = None
    x: Numbers = []
    c: Numbers = []
    recommended: Numbers = []


class Run(BaseModel):
    """What a result folder keeps of one run."""

    config: Config  # of this run alone
    fingerprints: dict[str, str]  # of the code of the "problem", its "values", the "method" and "phidro"
    optimum: float | None
    start: int | None = None  # of its stretch of a series
    provenance: dict[str, Any] = {}
    parameters: dict[str, list[str]] = {}  # the levels of each, if it has any
    contexts: dict[str, list[str]] = {}
    experiments: list[Experiment] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        steps, last = [each.step for each in self.experiments if each.step > 0], self.config.steps
        if self.experiments and (steps != list(range(1, last + 1)) or self.experiments[-1].simple_regret is None):
            raise ValueError(f"it does not have steps 1 to {last}")
        return self

    @property
    def id(self) -> RunId:
        return RunId(self.config.problems[0].name, self.config.methods[0].name, self.config.seeds[0])

    @property
    def task(self) -> dict[str, Any]:
        """What must be the same for runs on a problem to be compared."""
        config, (divergence, radius) = self.config, self.config.evaluation_ball
        ball = {"radius": radius, "divergence": divergence, "evaluation.contexts": config.evaluation.contexts}
        settings = config.model_dump(include={"initial", "steps", "noise", "reference", "choose_context"})
        return ball | settings | {"its values": self.fingerprints.get("values"), CODE: self.fingerprints.get("problem")}

    @property
    def recipe(self) -> dict[str, Any]:
        """What must be the same for the runs of a method on a problem to be pooled."""
        config, [entry] = self.config, self.config.methods
        divergence, radius = config.ball_of(entry)
        settings = {"radius": radius, "divergence": divergence, "batch": entry.batch or config.batch}
        settings |= config.model_dump(include={"contexts", "refit_every", "checkpoint_every"})
        return settings | {CODE: self.fingerprints.get("method")}

    def scored(self, environment: Environment | Replay) -> Self:
        """Return the run with the regrets that an environment gives its decisions."""
        problem, total, experiments = environment.problem, 0.0, []
        seen = [_as_row(problem.contexts, each.c) for each in self.experiments]
        counted = [(i, each.x) for i, each in enumerate(self.experiments) if each.step > 0]
        advised = [(i + 1, each.recommended) for i, each in enumerate(self.experiments) if each.recommended]
        judged = [(known, _as_row(problem.parameters, x)) for known, x in counted + advised]
        regrets = environment.regrets(seen, judged)
        of_steps, of_advice = iter(regrets[: len(counted)]), iter(regrets[len(counted) :])
        for each in self.experiments:
            measures: dict[str, float] = {}
            if each.step > 0:
                total += (regret := next(of_steps))
                measures = {"regret": regret, "cumulative_regret": total}
            if each.recommended:
                measures["simple_regret"] = next(of_advice)
            experiments.append(each.model_copy(update=measures))
        return self.model_copy(update={"experiments": experiments, "optimum": environment.optimum})

    def results(self) -> pd.DataFrame:
        """Return the measures of each counted step."""
        rows = [[getattr(each, name) for name in MEASURES] for each in self.experiments if each.step > 0]
        return pd.DataFrame(rows, columns=MEASURES, dtype=float).astype({"step": int})

    def queries(self) -> pd.DataFrame:
        """Return every experiment, in the problem's own names and levels."""
        sides = {"x": self.parameters, "c": self.contexts, "recommended": self.parameters}
        rows = [
            each.model_dump(include={"step", "observed", "outcome"})
            | {
                f"{side}.{name}": _inert(levels[int(number)]) if levels else number
                for side, names in sides.items()
                for (name, levels), number in zip(names.items(), getattr(each, side), strict=False)
            }
            for each in self.experiments
            if each.x
        ]
        return pd.DataFrame(rows, dtype=object)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Return the keys in which two tasks or recipes are known to differ."""
    return ", ".join(key for key in first if None not in (first[key], second[key]) and first[key] != second[key])


def as_record(kinds: Mapping[str, Parameter], row: Row) -> Numbers:
    """Return a decision or a context as it is stored."""
    values = ((kind, kind.check(row[name])) for name, kind in kinds.items())
    return [kind.levels.index(value) if isinstance(kind, Categorical) else value for kind, value in values]  # type: ignore[misc]


def _as_row(kinds: Mapping[str, Parameter], numbers: Sequence[float]) -> Row:
    pairs = zip(kinds.items(), numbers, strict=True)
    return {name: kind.levels[int(n)] if isinstance(kind, Categorical) else n for (name, kind), n in pairs}


def _inert(level: str) -> str:
    """A spreadsheet shows what follows an apostrophe as text."""
    return level if is_inert(level) else f"'{level}"
