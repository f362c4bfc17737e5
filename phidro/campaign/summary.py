"""A study's recommendation in words and tables, for a reader who must defend it."""

import math

import pandas as pd

from phidro.campaign.sheet import Sheet
from phidro.campaign.study_file import Study
from phidro.space import Row, Space
from phidro.space.parameters import Parameter, Real
from phidro.study.history import FAILED
from phidro.study.optimizer import Optimizer
from phidro.study.recommendation import APART, Recommendation
from phidro.study.suspects import far_inputs

_LISTED_CONTEXTS = 5
_CHECKED_ALONE = 5  # suspect rows; each takes a recommendation of its own


def summarize(study: Study, optimizer: Optimizer, sheet: Sheet) -> list[str | pd.DataFrame]:
    """Return lines and tables that set the robust choice beside the best on average, and then any reasons for doubt."""
    robust, decision = optimizer.recommend(), optimizer.recommend(radius=0).parameters
    agree = describe(decision, optimizer.parameters) == describe(robust.parameters, optimizer.parameters)
    choices = {"Robust choice": robust, "Best on average": robust if agree else optimizer.assess(decision)}
    labels = [*optimizer.parameters, f"Mean {optimizer.outcome}", f"Worst-case {optimizer.outcome}"]
    columns = {title: _figures(choice, optimizer) for title, choice in choices.items()}
    if any(row[optimizer.outcome] == FAILED for row in sheet.rows):
        labels.append("Risk of failure")
        columns = {title: [*columns[title], f"{choice.failure_risk:.0%}"] for title, choice in choices.items()}
    parts: list[str | pd.DataFrame] = [
        pd.DataFrame({"": labels, **columns}),
        f"Brackets hold 95% intervals. The worst case is the {'lowest' if optimizer.maximize else 'highest'} mean "
        f"within {study.divergence} radius {optimizer.radius:.4g} of the reference.",
    ]
    for title, choice in {"Both choices": robust}.items() if agree else choices.items():
        parts += ["", *_leaning(title, choice, optimizer)]
    doubts = [
        f"No result has {name} {_some(levels)}, so the outcomes there are guesses from the other levels."
        for name, levels in robust.untested.items()
    ]
    doubts += _suspects(study, optimizer, sheet, robust)
    return [*parts, "", *doubts] if doubts else parts


def what_was_read(optimizer: Optimizer, sheet: Sheet) -> list[str]:
    """Return the counts of the rows, and a line for each pending one that looks as if it were not."""
    ledger = optimizer._history
    lines = [f"{len(ledger.finished)} finished, {len(ledger.pending)} pending, {len(ledger.failed)} failed."]
    for pair in ledger.answered().items():
        plan, result = (sheet.numbers[position] for position in pair)
        lines.append(f"row {plan} is pending, but row {result} looks like its result; if it is, delete row {plan}.")
    return lines


def _suspects(study: Study, optimizer: Optimizer, sheet: Sheet, robust: Recommendation) -> list[str]:
    """Name each suspect row, and recommend again without it. Two wrong rows can each cover for the other."""

    def verdict(left_out: list[int], them: str) -> str:
        rows, other = [row for position, row in enumerate(sheet.rows) if position not in left_out], study.optimizer()
        if not any(isinstance(row[study.outcome], float) for row in rows):
            return f"The choice depends on {them}: there is no other result."
        other.tell(rows)
        choice, space = other.recommend().parameters, Space(optimizer.parameters)
        if space.encode([choice, robust.parameters]).diff(dim=0).abs().max() <= APART:
            return f"The robust choice does not depend on {them}."
        return f"The robust choice depends on {them}: otherwise it would be {describe(choice, space.parameters, 3)}."

    lines, kinds = [], optimizer.parameters | optimizer.contexts
    for position in robust.suspects:
        row = sheet.rows[position]
        causes = [f"{name} {row[name]:g} is far outside its range" for name in far_inputs(row, kinds)]
        cause = (
            " and ".join(causes) or f"{study.outcome} {row[study.outcome]:g} is far from what the other rows predict"
        )
        alone = f" {verdict([position], 'it')}" if len(robust.suspects) <= _CHECKED_ALONE else ""
        lines.append(f"Check row {sheet.numbers[position]}: {cause}. It counts as it is.{alone}")
    return [*lines, verdict(robust.suspects, "these rows together")] if len(lines) > 1 else lines


def _some(levels: list) -> str:
    return " or ".join(map(str, levels[:_LISTED_CONTEXTS] + ["others"] * (len(levels) > _LISTED_CONTEXTS)))


def describe(row: Row, kinds: dict[str, Parameter], digits: int = 4) -> str:
    """Return a decision or a context as one line, each real value to so many digits of its range."""
    return ", ".join(f"{name} {_value(row[name], kind, digits)}" for name, kind in kinds.items())


def _figures(choice: Recommendation, optimizer: Optimizer) -> list[str]:
    values = [_value(choice.parameters[name], kind) for name, kind in optimizer.parameters.items()]
    step = _precision(choice)
    estimates = [(choice.mean, *choice.mean_interval), (choice.value, *choice.interval)]
    return values + ["{} [{}, {}]".format(*(_number(each, step) for each in estimate)) for estimate in estimates]


def _leaning(title: str, choice: Recommendation, optimizer: Optimizer) -> list[str | pd.DataFrame]:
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
            _number(choice.outcomes[i], _precision(choice)),
        ]
        for i in gaining[:_LISTED_CONTEXTS]
    ]
    return [
        f"{title}: the worst case leans on {len(gaining)} of {len(gains)} contexts"
        + (", most of all on these." if len(gaining) > len(rows) else "."),
        pd.DataFrame(rows, columns=["Context", "Reference", "Worst case", f"Predicted {optimizer.outcome}"]),
    ]


def _precision(choice: Recommendation) -> float:
    return (choice.mean_interval[1] - choice.mean_interval[0]) / 10


def _value(value: object, kind: Parameter, digits: int = 4) -> str:
    if not (isinstance(kind, Real) and isinstance(value, float)):
        return str(value)
    step = (min(value, kind.high - kind.low) if kind.log else kind.high - kind.low) / 10**digits
    return f"{float(_number(value, step)):.15g}"


def _number(value: float, step: float) -> str:
    """Round to the first digit of ``step``."""
    decimals = -math.floor(math.log10(step)) if step > 0 else 6
    rounded = round(value, decimals) + 0.0
    return f"{rounded:.{max(decimals, 0)}f}" if abs(decimals) <= 8 else f"{rounded:.15g}"
