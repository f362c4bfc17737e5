"""A study's recommendation in words and tables, for a reader who must defend it."""

import math

import pandas as pd

from phidro.space import Row
from phidro.space.parameters import Parameter, Real
from phidro.study.belief import Recommendation
from phidro.study.optimizer import Optimizer

_LISTED_CONTEXTS = 5


def summarize(optimizer: Optimizer, divergence: str) -> list[str | pd.DataFrame]:
    """Return lines and tables of text that set the robust choice beside the one that is best on average."""
    robust, decision = optimizer.recommend(), optimizer.recommend(radius=0).parameters
    agree = describe(decision, optimizer.parameters) == describe(robust.parameters, optimizer.parameters)
    choices = {"Robust choice": robust, "Best on average": robust if agree else optimizer.assess(decision)}
    labels = [*optimizer.parameters, f"Mean {optimizer.outcome}", f"Worst-case {optimizer.outcome}"]
    columns = {title: _figures(choice, optimizer) for title, choice in choices.items()}
    parts: list[str | pd.DataFrame] = [
        pd.DataFrame({"": labels, **columns}),
        f"Brackets hold 95% intervals. The worst case is the {'lowest' if optimizer.maximize else 'highest'} mean "
        f"within {divergence} radius {optimizer.radius:.4g} of the reference.",
    ]
    for title, choice in {"Both choices": robust}.items() if agree else choices.items():
        parts += ["", *_leaning(title, choice, optimizer)]
    return parts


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
