"""A study's recommendation in words and tables, for a reader who must defend it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from phidro.campaign.advice import Advice, Suspicion
from phidro.campaign.rounding import Rounding, chance, share
from phidro.campaign.sheet import Sheet
from phidro.policy.task import Objective
from phidro.space import Parameter, Real, Row
from phidro.space.parameters import rounded
from phidro.study import Forecast, Optimizer, Recommendation
from phidro.study.optimizer import UNLIKELY

Part = str | pd.DataFrame
_MEETING = "Chance of meeting the limits"
_LISTED = 5  # contexts, levels or row numbers


class Section(NamedTuple):
    title: str
    parts: list[Part]


def sections(advice: Advice) -> list[Section]:
    """Return the choice, its rivals, its reasons and any grounds for doubt. A section may be empty."""
    optimizer, first = advice.optimizer, advice.choices[0]
    named = {"Choice 1" if advice.is_frontier else "Robust choice": first}
    if advice.average is not None:
        named["Best on average"] = advice.average
    reasons = {"Both choices": first} if advice.average is first else named
    untested = [
        f"No result has {name} {_some(levels, ' or ')}, so the outcomes there are guesses from the other levels."
        for name, levels in advice.untested.items()
    ]
    roundings = _roundings([*advice.choices, *named.values()])
    choice = _frontier(advice, roundings) if advice.is_frontier else _side_by_side(named, optimizer, roundings)
    return [
        Section("The choices" if advice.is_frontier else "The choice", [*_caveats(advice), choice, _legend(advice)]),
        Section("The rivals", _rivals(first, optimizer, roundings[0])),
        Section("The reasons", [part for pair in reasons.items() for part in _leaning(*pair, optimizer)]),
        Section("Untested levels", list(untested)),
        Section("Suspect rows", [line for each in advice.suspicions if (line := _suspicion(each, optimizer))]),
    ]


def what_was_read(optimizer: Optimizer, sheet: Sheet) -> list[str]:
    """Return the counts of the rows, and a line for each pending one that looks as if it were not."""
    history = optimizer.state().history
    lines = [f"{len(history.finished)} finished, {len(history.pending)} pending, {len(history.failed)} failed."]
    if sheet.skipped:
        lines.append(f"{len(sheet.skipped)} skipped for a blank cell: row {_some(sheet.skipped, ', ')}.")
    if sheet.hidden:
        lines.append(f"{len(sheet.hidden)} hidden or filtered out, but counted: row {_some(sheet.hidden, ', ')}.")
    for pair in history.answered().items():
        plan, result = (sheet.numbers[position] for position in pair)
        lines.append(f"row {plan} is pending, but row {result} looks like its result; if it is, delete row {plan}.")
    return lines


def describe(row: Row, kinds: Mapping[str, Parameter], digits: int = 4) -> str:
    """Return a decision or a context as one line, each real value to so many digits of its range."""
    return ", ".join(f"{name} {_value(value, kinds.get(name), digits)}" for name, value in row.items())


def label(forecast: Forecast | Objective) -> str:
    """Return what the value of a goal, a target or a limit is."""
    name, number = forecast.outcome, f"{forecast.number or 0:.12g}"
    return {
        "target": f"Worst-case distance of {name} from {number}",
        "at_least": f"Lowest mean {name} (limit {number})",
        "at_most": f"Highest mean {name} (limit {number})",
    }.get(forecast.kind, f"Worst-case {name}")


def _caveats(advice: Advice) -> list[str]:
    first, lines = advice.choices[0], []
    if not advice.meets_limits:
        lines.append(f"{UNLIKELY}. The one below comes nearest, with a chance of {chance(first.probability_feasible)}.")
    elif advice.is_frontier:
        lines.append("No decision below is beaten on every goal by another. Choose by what matters most to you.")
    if advice.kept is not None:
        reach = (
            "at any radius" if first.radius == math.inf else f"out to radius {first.radius:.3g}, further than any other"
        )
        lines.append(f"This decision keeps its worst case at {advice.kept:.12g} or better {reach}.")
    if advice.fixed:
        lines.append(f"Fixed: {describe(advice.fixed, {})}.")
    return lines


def _legend(advice: Advice) -> str:
    noise, radius = advice.optimizer.state().noise, advice.choices[0].radius
    errors = f", with the errors of {' and '.join(noise.deviations)} in use" if noise else ""
    reach = f"{advice.divergence} radius {radius:.4g}" if radius < math.inf else "any radius"
    return f"Brackets hold 95% intervals. A worst case is the worst mean within {reach} of the reference{errors}."


def _roundings(choices: list[Recommendation]) -> list[Rounding]:
    """Return that of each forecast. It serves all choices and rivals, so that no figure is printed two ways."""
    roundings = []
    for place, forecasts in enumerate(zip(*(choice.forecasts for choice in choices), strict=True)):
        estimates = [*forecasts, *(choices[0].leaders if place == 0 else [])]
        limit = forecasts[0].number if forecasts[0].kind in ("at_least", "at_most") else None
        roundings.append(Rounding.of([each.value for each in estimates], [each.interval for each in estimates], limit))
    return roundings


def _means(choices: Collection[Recommendation]) -> list[Rounding]:
    return [
        Rounding.of([each.mean for each in forecasts], [each.mean_interval for each in forecasts])
        for forecasts in zip(*(choice.forecasts for choice in choices), strict=True)
    ]


def _figures(
    choice: Recommendation, optimizer: Optimizer, roundings: list[Rounding], means: Sequence[Rounding] = ()
) -> dict[str, str]:
    figures = {}
    for place, each in enumerate(choice.forecasts):
        if means:
            figures[f"Mean {each.outcome}"] = means[place].estimate(each.mean, each.mean_interval)
        figures[label(each)] = roundings[place].estimate(each.value, each.interval)
    if any(each.chance is not None for each in choice.forecasts):
        figures[_MEETING] = chance(choice.probability_feasible)
    if optimizer.state().history.failed:
        figures["Risk of failure"] = chance(choice.failure_risk)
    return figures


def _settings(decision: Row, optimizer: Optimizer) -> list[str]:
    return [_value(decision[name], kind) for name, kind in optimizer.parameters.items()]


def _side_by_side(choices: dict[str, Recommendation], optimizer: Optimizer, roundings: list[Rounding]) -> pd.DataFrame:
    figures = [_figures(choice, optimizer, roundings, _means(choices.values())) for choice in choices.values()]
    columns = [
        [*_settings(c.parameters, optimizer), *its.values()] for c, its in zip(choices.values(), figures, strict=True)
    ]
    return pd.DataFrame({"": [*optimizer.parameters, *figures[0]], **dict(zip(choices, columns, strict=True))})


def _frontier(advice: Advice, roundings: list[Rounding]) -> pd.DataFrame:
    optimizer = advice.optimizer
    figures = [_figures(choice, optimizer, roundings) for choice in advice.choices]
    pairs = enumerate(zip(advice.choices, figures, strict=True), 1)
    rows = [[str(i), *_settings(c.parameters, optimizer), *its.values(), _runs(c.runs)] for i, (c, its) in pairs]
    return pd.DataFrame(rows, columns=["", *optimizer.parameters, *figures[0], "Run"])


def _rivals(choice: Recommendation, optimizer: Optimizer, rounding: Rounding) -> list[Part]:
    if not choice.leaders:
        return []
    first, limited = choice.forecasts[0], any(each.chance is not None for each in choice.forecasts)
    leaders = [each for place, each in enumerate(choice.leaders) if place < 3 or each.probability_best >= 0.005]
    rows = [
        [
            *_settings(each.parameters, optimizer),
            rounding.estimate(each.value, each.interval),
            *[chance(each.probability_feasible)] * limited,
            chance(each.probability_best),
            _runs(each.runs),
        ]
        for each in leaders
    ]
    columns = [*optimizer.parameters, label(first), *[_MEETING] * limited, "Chance of being best", "Run"]
    if choice.possible_gain is not None:
        gain = rounding.upper_bound(choice.possible_gain)
        advice = (
            f"Further experiments could improve the worst case by up to {gain}, with "
            "95% certainty no more. Stop once that is too little to matter."
        )
    elif choice.probability_feasible < 0.5:
        advice = "What further experiments could add cannot be told until a decision meets the limits."
    else:
        advice = "The results are too few or too alike to tell what further experiments could add. Go on."
    around = "." if optimizer.state().domain.is_enumerated else ", each with those around it."
    return [f"The leading decisions{around}", pd.DataFrame(rows, columns=columns), advice]


def _leaning(title: str, choice: Recommendation, optimizer: Optimizer) -> list[Part]:
    """List the contexts that gain the most weight."""
    gains = [worst - usual for worst, usual in zip(choice.weights, choice.reference_weights, strict=True)]
    gaining = sorted((i for i, gain in enumerate(gains) if gain > 1e-9), key=lambda i: -gains[i])
    if not gaining:
        return [f"{title}: the worst case moves no weight between contexts."]
    rounding = Rounding.of([choice.outcomes[i] for i in gaining[:_LISTED]], [choice.forecasts[0].mean_interval])
    rows = [
        [
            describe(choice.contexts[i], optimizer.contexts),
            share(choice.reference_weights[i]),
            share(choice.weights[i]),
            rounding.number(choice.outcomes[i]),
        ]
        for i in gaining[:_LISTED]
    ]
    return [
        f"{title}: the worst case leans on {len(gaining)} of {len(gains)} contexts"
        + (", most of all on these." if len(gaining) > len(rows) else "."),
        pd.DataFrame(rows, columns=["Context", "Reference", "Worst case", f"Predicted {optimizer.outcome}"]),
    ]


def _suspicion(suspicion: Suspicion, optimizer: Optimizer) -> str:
    rows, reasons, them = suspicion.rows, suspicion.reasons, "it" if suspicion.reasons else "these rows together"
    lines = [f"Check row {rows[0]}: {' and '.join(reasons)}. It counts as it is."] if reasons else []
    if suspicion.changes_choice is False:
        lines.append(f"The robust choice does not depend on {them}.")
    elif suspicion.otherwise is not None:
        other = describe(suspicion.otherwise, optimizer.parameters, 3)
        lines.append(f"The robust choice depends on {them}: otherwise it would be {other}.")
    elif suspicion.changes_choice:
        lines.append(f"The choice depends on {them}: there is no other result.")
    return " ".join(lines)


def _some(items: Sequence, joiner: str) -> str:
    return joiner.join(map(str, [*items[:_LISTED], *[f"{len(items) - _LISTED} more"] * (len(items) > _LISTED)]))


def _runs(count: int) -> str:
    return {0: "not yet", 1: "once"}.get(count, f"{count} times")


def _value(value: object, kind: Parameter | None, digits: int = 0) -> str:
    if isinstance(kind, Real) and isinstance(value, float) and kind.size == math.inf and digits:
        value = rounded(value, kind.unit(value) * 10 ** (4 - digits))
    return f"{value:.12g}" if isinstance(value, float) else str(value)
