"""What a study says about a decision."""

from collections.abc import Hashable
from dataclasses import dataclass

from phidro.space import Row


@dataclass(frozen=True)
class Forecast:
    """How a decision is expected to do on one goal, target or limit, in the outcome's own units.

    Attributes:
        outcome: The outcome's name.
        kind: ``"maximize"``, ``"minimize"``, ``"target"``, ``"at_least"`` or ``"at_most"``.
        number: The target or the limit.
        value: The posterior median of the worst-case expectation or, for a target, of the distance from it.
        interval: A central 95% posterior interval of that value.
        mean: The posterior median of the outcome's expectation under the reference.
        mean_interval: A central 95% posterior interval of that mean.
        chance: For a limit, the chance that it holds.
    """

    outcome: str
    kind: str
    number: float | None
    value: float
    interval: tuple[float, float]
    mean: float
    mean_interval: tuple[float, float]
    chance: float | None


@dataclass(frozen=True)
class Leader:
    """A decision that could be the best.

    Attributes:
        parameters: The decision.
        value: As in a ``Recommendation``.
        interval: As in a ``Recommendation``.
        probability_best: The chance that it is the best. Where decisions are too many to list, it stands for those
            around it.
        probability_feasible: The chance that it meets all the limits.
        runs: How many finished experiments had this decision.
    """

    parameters: Row
    value: float
    interval: tuple[float, float]
    probability_best: float
    probability_feasible: float
    runs: int


@dataclass(frozen=True)
class Recommendation:
    """A decision and its assessment, in the outcome's own units and sign.

    The fields from ``value`` to ``outcomes`` are about the first goal. For a target, ``value`` is a distance from it.

    Attributes:
        parameters: The decision.
        value: The posterior median of its worst-case expected outcome.
        interval: A central 95% posterior interval of that value.
        mean: The posterior median of its expected outcome under the reference.
        mean_interval: A central 95% posterior interval of that mean.
        contexts: The contexts of the reference.
        weights: The worst-case probability of each, for the posterior mean outcomes.
        reference_weights: The reference probability of each.
        outcomes: The posterior mean outcome in each.
        failure_risk: The chance that a run of it fails, under the distribution of contexts that makes it greatest.
        suspects: The positions in the history of rows that look mistyped. They count like any other.
        untested: By context, the levels that can have weight but have no result.
        radius: The radius at which its goals were judged.
        runs: How many finished experiments had this decision.
        forecasts: One for each goal, target and limit.
        probability_feasible: The chance that it meets all the limits.
        leaders: This decision, and then its likeliest rivals. With several goals there are none.
        probability_best: The chance that this is the best decision; ``None`` with several goals.
        possible_gain: With a chance of 95%, no other decision beats it by more than this. ``None`` with several goals,
            while the limits are likely to be broken, during the initial design, and while the outcome is constant.
    """

    parameters: Row
    value: float
    interval: tuple[float, float]
    mean: float
    mean_interval: tuple[float, float]
    contexts: list[Row]
    weights: list[float]
    reference_weights: list[float]
    outcomes: list[float]
    failure_risk: float
    suspects: list[int]
    untested: dict[str, list[Hashable]]
    radius: float
    runs: int
    forecasts: list[Forecast]
    probability_feasible: float
    leaders: list[Leader]
    probability_best: float | None
    possible_gain: float | None


@dataclass(frozen=True)
class Sweep:
    """How the worst case of some decisions changes with the radius.

    Attributes:
        decisions: The decisions.
        radii: The radii.
        values: For each decision, its ``value`` at each radius, as in a ``Recommendation``.
    """

    decisions: list[Row]
    radii: list[float]
    values: list[list[float]]
