"""A finished run: its experiments, and everything that produced them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator

from phidro.bench.config import Config
from phidro.bench.environment import ROUNDING, Environment, Replay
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

    model_config = ConfigDict(allow_inf_nan=False)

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
    frontier: list[Numbers] = []  # in its place, with several goals
    measured: dict[str, float] = {}  # each observed outcome, if there are several

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.recommended or self.frontier) or self.simple_regret is not None


class Run(BaseModel):
    """What a result folder keeps of one run."""

    config: Config  # of this run alone
    fingerprints: dict[
        str, str
    ]  # of the code of the "problem", its "values", the "method" and "phidro"; and of "starts"
    optimum: float | None
    optima: dict[int, float] = {}  # in its place for a series, by the number of contexts seen
    random_regret: float | None = None  # the unit of normalised regret, which commit c97a017 did not store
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
        if any(None in (each.regret, each.cumulative_regret) for each in self.experiments if each.step > 0):
            raise ValueError("a step has no regret")
        return self

    @property
    def id(self) -> RunId:
        return RunId(self.config.problems[0].name, self.config.methods[0].name, self.config.seeds[0])

    @property
    def task(self) -> dict[str, Any]:
        """What must be the same for runs on a problem to be compared."""
        config, (divergence, radius) = self.config, self.config.evaluation_ball
        ball = {"radius": radius, "divergence": divergence, "evaluation.contexts": config.evaluation.contexts}
        settings = config.model_dump(include={"initial", "steps", "noise", "reference"})
        return ball | settings | {"its values": self.fingerprints.get("values"), CODE: self.fingerprints.get("problem")}

    @property
    def recipe(self) -> dict[str, Any]:
        """What must be the same for the runs of a method on a problem to be pooled."""
        config, [entry] = self.config, self.config.methods
        divergence, radius = config.ball_of(entry)
        settings = {"radius": radius, "divergence": divergence, "batch": entry.batch or config.batch}
        settings["choose_context"], settings["outcomes_count"] = config.user_of(entry)
        settings |= config.model_dump(include={"contexts", "refit_every", "checkpoint_every"})
        return settings | {CODE: self.fingerprints.get("method")}

    def scored(self, environment: Environment | Replay) -> Self:
        """Return the run with the regrets that an environment gives its decisions."""
        problem = environment.problem
        seen = [_as_row(problem.contexts, each.c) for each in self.experiments]
        judged = [(known, [_as_row(problem.parameters, x) for x in answer]) for known, answer, _ in self._judged()]
        regrets, random_regret, optima = environment.scores(seen, self.start, judged)
        return self._with(regrets, optimum=environment.optimum, optima=optima, random_regret=random_regret)

    def best_values(self) -> Iterator[tuple[Hashable, float]]:
        """Yield each of the run's balls, with the best value that it knows there: an old run may beat its optimum."""
        if self.optimum is not None:
            yield self._ball(0), self.optimum - min(0, *(regret for _, _, regret in self._judged()))
        yield from ((self._ball(known), optimum) for known, optimum in self.optima.items())

    def against(self, optima: Mapping[Hashable, float]) -> Self:
        """Return the run with its regrets measured from the optima of its balls, where those beat its own."""
        own = self.optima if self.optimum is None else {0: self.optimum}
        gains = {known: optima[self._ball(known)] - value for known, value in own.items()}
        if all(gain <= ROUNDING * abs(own[known]) for known, gain in gains.items()):
            return self
        judged = [(regret, gains.get(known) or gains.get(0, 0)) for known, _, regret in self._judged()]
        raised = {known: optima[self._ball(known)] for known in own}
        unit = None if self.random_regret is None else self.random_regret + judged[-1][1]
        regrets = [max(regret + gain, 0) for regret, gain in judged]
        return self._with(regrets, optimum=raised.pop(0, None), optima=raised, random_regret=unit)

    def _ball(self, known: int) -> Hashable:
        """Equal for decisions that are judged in the same ball."""
        return self.id.problem, self.start, known

    def _judged(self) -> Iterator[tuple[int, list[Numbers], Any]]:
        """Yield all that has a regret, in order: the contexts seen before it, its decisions, and that regret."""
        for each in (each for each in self.experiments if each.step > 0):
            known = self.config.initial + each.step - 1
            yield known, [each.x], each.regret
            if each.is_checkpoint:
                yield known + 1, each.frontier or [each.recommended], each.simple_regret

    def _with(self, regrets: Iterable[float], **changes: Any) -> Self:
        """Return the run with other regrets, in the order of ``_judged``."""
        regrets, total, experiments = iter(regrets), 0.0, []
        for each in self.experiments:
            measures: dict[str, float] = {}
            if each.step > 0:
                total += (regret := next(regrets))
                measures = {"regret": regret, "cumulative_regret": total}
            if each.is_checkpoint:
                measures["simple_regret"] = next(regrets)
            experiments.append(each.model_copy(update=measures))
        return self.model_copy(update=changes | {"experiments": experiments})

    def results(self) -> list[dict[str, Any]]:
        """Return the measures of each counted step, the experiments up to it, and the unit of normalised regret."""
        return [
            {name: math.nan if (value := getattr(each, name)) is None else value for name in MEASURES}
            | {"experiments": each.step + self.config.initial, "unit": self.random_regret or math.nan}
            for each in self.experiments
            if each.step > 0
        ]

    def queries(self) -> list[dict[str, Any]]:
        """Return every experiment, in the problem's own names and levels."""
        sides = {"x": self.parameters, "c": self.contexts, "recommended": self.parameters}
        return [
            {"step": each.step, "outcome": each.outcome, "observed": each.observed}
            | {f"observed.{name}": value for name, value in each.measured.items()}
            | {
                f"{side}.{name}": _inert(levels[int(number)]) if levels else number
                for side, names in sides.items()
                for (name, levels), number in zip(names.items(), getattr(each, side), strict=False)
            }
            for each in self.experiments
            if each.x
        ]


def best_known(runs: Iterable[Run]) -> dict[Hashable, float]:
    """Return the best value that any of some comparable runs knows in each ball, for ``Run.against``."""
    optima: dict[Hashable, float] = {}
    for ball, value in (pair for run in runs for pair in run.best_values()):
        optima[ball] = max(optima.get(ball, -math.inf), value)
    return optima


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
