"""What is measured, and what is wanted of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from phidro.acquisition.analytic import average_parts, standard_deviation
from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP
from phidro.models.goals import Goals
from phidro.space.parameters import as_number

Kind = Literal["maximize", "minimize", "target", "at_least", "at_most"]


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


class Wish(NamedTuple):
    """A goal, a target or a limit of one outcome, in its own units."""

    outcome: str
    kind: Kind
    number: float | None

    @property
    def is_limit(self) -> bool:
        return self.kind in ("at_least", "at_most")

    @property
    def sign(self) -> int:
        return -1 if self.kind in ("minimize", "at_most") else 1


def as_outcomes(outcome: str | Mapping[str, Outcome], maximize: bool) -> dict[str, Outcome]:
    """Return the outcomes by name. A single one with no goal or target has that of ``maximize``."""
    outcomes = dict(outcome) if isinstance(outcome, Mapping) else {outcome: Outcome()}
    for name, each in outcomes.items():
        if not isinstance(each, Outcome):
            raise ValueError(f"The outcome {name!r} is {each!r}; give a phidro.Outcome.")
    if any(not wish.is_limit for wish in wishes_of(outcomes)):
        if not maximize:
            raise ValueError("maximize is for a single outcome without a goal; give each outcome its own goal.")
        return outcomes
    if len(outcomes) != 1:
        raise ValueError("Give at least one outcome a goal or a target.")
    return {name: replace(each, goal="maximize" if maximize else "minimize") for name, each in outcomes.items()}


def wanted_of(outcomes: Mapping[str, Outcome]) -> list[str]:
    """Return the outcomes that have a goal or a limit, with that of the first goal first."""
    return list(dict.fromkeys(wish.outcome for wish in wishes_of(outcomes)))


def wishes_of(outcomes: Mapping[str, Outcome]) -> list[Wish]:
    """Return the goals and targets, and then the limits."""
    wishes = [Wish(name, each.goal, None) for name, each in outcomes.items() if each.goal]
    kinds: list[Kind] = ["target", "at_least", "at_most"]
    wishes += [
        Wish(n, k, getattr(each, k)) for n, each in outcomes.items() for k in kinds if getattr(each, k) is not None
    ]
    return sorted(wishes, key=lambda wish: (wish.is_limit, list(outcomes).index(wish.outcome)))


class Aim(NamedTuple):
    """A wish as a value to raise, for the model of a standardised outcome: the outcome is level + scale * y."""

    wish: Wish
    model: int  # the position of that model
    level: float
    scale: float
    sign: float  # of y in the value
    floor: float  # of a limit

    @property
    def target(self) -> float | None:
        return (self.wish.number - self.level) / self.scale if self.wish.kind == "target" else None  # type: ignore[operator]

    def by_context(self, y: Tensor) -> Tensor:
        """Return what the adversary lowers the expectation of."""
        return -(y - self.target).square() if self.target is not None else y if self.sign > 0 else -y

    def value(self, y: Tensor, ball: AmbiguitySet) -> Tensor:
        """Return the value of outcomes in every context, ``(..., n)``."""
        least = ball.worst_case(self.by_context(y)).value
        return least if self.target is None else -standard_deviation(least)

    def estimate(self, gp: ContextGP, ball: AmbiguitySet, x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """Return the value of the predictions at ``(B, d_x)``, and what sqrt(beta) standard deviations could add."""
        if self.target is None:
            return average_parts(gp, ball, x, beta, self.sign > 0)[:2]
        mean, variance = gp.marginals(x)
        return self.value(mean, ball), standard_deviation(beta * variance @ ball.weights.to(variance))

    def in_units(self, value: Tensor) -> Tensor:
        return self.level + self.scale * self.sign * value if self.target is None else -abs(self.scale) * value

    def of_units(self, number: float) -> float:
        return self.sign * (number - self.level) / self.scale if self.target is None else -number / abs(self.scale)


def standardised(wishes: list[Wish], units: Mapping[str, tuple[float, float]], like: Tensor) -> tuple[Goals, list[Aim]]:
    """Return the wishes for models of the outcomes that have these levels and scales."""
    places, (level, scale) = [list(units).index(wish.outcome) for wish in wishes], like.new_tensor([*units.values()]).T
    signs, k = like.new_tensor([wish.sign for wish in wishes]), sum(not wish.is_limit for wish in wishes)
    rows = signs[:, None] * torch.eye(len(units)).to(like)[places]
    floors = signs[k:] * like.new_tensor([wish.number for wish in wishes[k:]])
    goals = Goals.standardised(rows[:k], (rows[k:], floors), level, scale)
    columns = zip(wishes, places, goals.rows.sum(-1).tolist(), [-math.inf] * k + goals.floors.tolist(), strict=True)
    return goals, [Aim(wish, place, *units[wish.outcome], sign, floor) for wish, place, sign, floor in columns]
