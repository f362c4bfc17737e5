"""What is measured, and what is wanted of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from phidro.policy.task import Kind, Objective
from phidro.space.parameters import as_number


@dataclass(frozen=True)
class Outcome:
    """A measured result. One with no goal, target or limit is only kept in the history.

    Attributes:
        goal: ``"maximize"`` or ``"minimize"`` its worst-case expectation.
        target: In place of a goal, a value to hit. The worst-case root-mean-square distance from it is minimised.
        at_least: A limit for its lowest expectation.
        at_most: A limit for its highest expectation.
        low: The least that its true value can be. No prediction lies below, though a measurement may.
        high: The most that its true value can be.
        noise: The standard deviation of a measurement, if it is known.
    """

    goal: Literal["maximize", "minimize"] | None = None
    target: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    low: float | None = None
    high: float | None = None
    noise: float | None = None

    def __post_init__(self) -> None:
        if self.goal not in (None, "maximize", "minimize"):
            raise ValueError(f"An outcome's goal is 'maximize' or 'minimize', got {self.goal!r}.")
        if self.goal and self.target is not None:
            raise ValueError("An outcome has a goal or a target, not both.")
        given = {key: as_number(value) for key, value in vars(self).items() if key != "goal" and value is not None}
        if given.get("noise", 0) < 0:
            raise ValueError(f"An outcome's noise is a standard deviation >= 0, got {self.noise}.")
        for first, second in [("low", "high"), ("at_least", "at_most"), ("at_least", "high"), ("low", "at_most")]:
            if not given.get(first, -math.inf) < given.get(second, math.inf):
                raise ValueError(f"An outcome needs {first} < {second}, got {given[first]:g} and {given[second]:g}.")
        if self.target is not None and not self._range[0] <= self.target <= self._range[1]:
            raise ValueError(f"An outcome's target must lie between its low and high, got {self.target:g}.")

    @property
    def _range(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    @property
    def _is_cost(self) -> bool:
        return self.goal == "minimize" or (self.goal, self.target, self.at_least) == (None,) * 3


def as_outcomes(outcome: str | Mapping[str, Outcome], maximize: bool) -> dict[str, Outcome]:
    """Return the outcomes by name. A single one with no goal or target has that of ``maximize``."""
    outcomes = dict(outcome) if isinstance(outcome, Mapping) else {outcome: Outcome()}
    for name, each in outcomes.items():
        if not isinstance(each, Outcome):
            raise ValueError(f"The outcome {name!r} is {each!r}; give a phidro.Outcome.")
    if any(not objective.is_limit for objective in objectives_of(outcomes)):
        if not maximize:
            raise ValueError("maximize is for a single outcome without a goal; give each outcome its own goal.")
        return outcomes
    if len(outcomes) != 1:
        raise ValueError("Give at least one outcome a goal or a target.")
    return {name: replace(each, goal="maximize" if maximize else "minimize") for name, each in outcomes.items()}


def wanted_of(outcomes: Mapping[str, Outcome]) -> list[str]:
    """Return the outcomes that have a goal or a limit, with that of the first goal first."""
    return list(dict.fromkeys(objective.outcome for objective in objectives_of(outcomes)))


def objectives_of(outcomes: Mapping[str, Outcome]) -> list[Objective]:
    """Return the goals and targets, and then the limits."""
    objectives = [Objective(name, each.goal, None) for name, each in outcomes.items() if each.goal]
    kinds: list[Kind] = ["target", "at_least", "at_most"]
    objectives += [
        Objective(n, k, getattr(each, k)) for n, each in outcomes.items() for k in kinds if getattr(each, k) is not None
    ]
    return sorted(objectives, key=lambda objective: (objective.is_limit, list(outcomes).index(objective.outcome)))
