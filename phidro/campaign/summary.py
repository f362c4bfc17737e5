"""A study's recommendation in words and tables, for a reader who must defend it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from phidro.campaign.advice import Advice, Suspicion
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
    choice = _frontier(advice) if advice.is_frontier else _side_by_side(named, optimizer)
    return [
        Section("The choices" if advice.is_frontier else "The choice", [*_caveats(advice), choice, _legend(advice)]),
        Section("The rivals", _rivals(first, optimizer)),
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
    name, number = forecast.outcome, f"{forecast.number or 0:g}"
    return {
        "target": f"Worst-case distance of {name} from {number}",
        "at_least": f"Lowest mean {name} (limit {number})",
        "at_most": f"Highest mean {name} (limit {number})",
    }.get(forecast.kind, f"Worst-case {name}")


def _caveats(advice: Advice) -> list[str]:
    first, lines = advice.choices[0], []
    if not advice.meets_limits:
        lines.append(f"{UNLIKELY}. The one below comes nearest, with a chance of {first.probability_feasible:.0%}.")
    elif advice.is_frontier:
        lines.append("No decision below is beaten on every goal by another. Choose by what matters most to you.")
    if advice.kept is not None:
        reach = (
            "at any radius" if first.radius == math.inf else f"out to radius {first.radius:.3g}, further than any other"
        )
        lines.append(f"This decision keeps its worst case at {advice.kept:g} or better {reach}.")
    if advice.fixed:
        lines.append(f"Fixed: {describe(advice.fixed, {})}.")
    return lines


def _legend(advice: Advice) -> str:
    noise, radius = advice.optimizer.state().noise, advice.choices[0].radius
    errors = f", with the errors of {' and '.join(noise.deviations)} in use" if noise else ""
    reach = f"{advice.divergence} radius {radius:.4g}" if radius < math.inf else "any radius"
    return f"Brackets hold 95% intervals. A worst case is the worst mean within {reach} of the reference{errors}."


def _figures(choice: Recommendation, optimizer: Optimizer, means: bool) -> dict[str, str]:
    figures = {}
    for each in choice.forecasts:
        if means:
            figures[f"Mean {each.outcome}"] = _estimate(each.mean, each.mean_interval, _precision(each))
        figures[label(each)] = _estimate(each.value, each.interval, _precision(each))
    if any(each.chance is not None for each in choice.forecasts):
        figures[_MEETING] = _chance(choice.probability_feasible)
    if optimizer.state().history.failed:
        figures["Risk of failure"] = f"{choice.failure_risk:.0%}"
    return figures


def _settings(decision: Row, optimizer: Optimizer) -> list[str]:
    return [_value(decision[name], kind) for name, kind in optimizer.parameters.items()]


def _side_by_side(choices: dict[str, Recommendation], optimizer: Optimizer) -> pd.DataFrame:
    figures = [_figures(choice, optimizer, means=True) for choice in choices.values()]
    columns = [
        [*_settings(c.parameters, optimizer), *its.values()] for c, its in zip(choices.values(), figures, strict=True)
    ]
    return pd.DataFrame({"": [*optimizer.parameters, *figures[0]], **dict(zip(choices, columns, strict=True))})


def _frontier(advice: Advice) -> pd.DataFrame:
    optimizer, figures = (
        advice.optimizer,
        [_figures(choice, advice.optimizer, means=False) for choice in advice.choices],
    )
    pairs = enumerate(zip(advice.choices, figures, strict=True), 1)
    rows = [[str(i), *_settings(c.parameters, optimizer), *its.values(), _runs(c.runs)] for i, (c, its) in pairs]
    return pd.DataFrame(rows, columns=["", *optimizer.parameters, *figures[0], "Run"])


def _rivals(choice: Recommendation, optimizer: Optimizer) -> list[Part]:
    if not choice.leaders:
        return []
    first, limited = choice.forecasts[0], any(each.chance is not None for each in choice.forecasts)
    step = _precision(first)
    leaders = [each for place, each in enumerate(choice.leaders) if place < 3 or each.probability_best >= 0.005]
    rows = [
        [
            *_settings(each.parameters, optimizer),
            _estimate(each.value, each.interval, step),
            *[_chance(each.probability_feasible)] * limited,
            _chance(each.probability_best),
            _runs(each.runs),
        ]
        for each in leaders
    ]
    columns = [*optimizer.parameters, label(first), *[_MEETING] * limited, "Chance of being best", "Run"]
    if choice.possible_gain is not None:
        advice = (
            f"Further experiments could improve the worst case by up to {_number(choice.possible_gain, step)}, with "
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
    rows = [
        [
            describe(choice.contexts[i], optimizer.contexts),
            f"{choice.reference_weights[i]:.1%}",
            f"{choice.weights[i]:.1%}",
            _number(choice.outcomes[i], _precision(choice.forecasts[0])),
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


def _chance(chance: float) -> str:
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def _estimate(value: float, interval: tuple[float, float], step: float) -> str:
    return "{} [{}, {}]".format(*(_number(each, step) for each in (value, *interval)))


def _precision(forecast: Forecast) -> float:
    return (forecast.mean_interval[1] - forecast.mean_interval[0]) / 10


def _value(value: object, kind: Parameter | None, digits: int = 0) -> str:
    if isinstance(kind, Real) and isinstance(value, float) and kind.size == math.inf and digits:
        value = rounded(value, kind.unit(value) * 10 ** (4 - digits))
    return f"{value:.{6 if kind is None else 12}g}" if isinstance(value, float) else str(value)


def _number(value: float, step: float) -> str:
    """Round to the first digit of ``step``."""
    decimals = -math.floor(math.log10(step)) if step > 0 else 2
    value = rounded(value, 10.0**-decimals)
    return f"{value:.{max(decimals, 0)}f}" if abs(decimals) <= 8 else f"{value:.15g}"
