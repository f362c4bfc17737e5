"""Rows that look mistyped. They are only named: each may be a real disaster, which is what a worst case is about."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from phidro.space import Numeric
from phidro.space.parameters import Parameter
from phidro.study.history import History
from phidro.study.outcomes import Outcome

_FAR = 0.5  # of an input's range, beyond either end
_IMPOSSIBLE = 0.25  # the same for an outcome; a yield of 110% is an ordinary measurement


def is_far(kind: Parameter, value: Any) -> bool:
    """Return whether a value is so far outside its declared range that it looks mistyped."""
    return isinstance(kind, Numeric) and kind.size > 1 and abs(kind.encode(value)[0] - 0.5) > 0.5 + _FAR


def suspects(
    history: History, outcomes: Mapping[str, Outcome], surprising: Mapping[str, list[int]]
) -> dict[int, list[str]]:
    """Return the reasons to doubt rows, by position. ``surprising`` counts among the rows that have an outcome."""
    reasons = defaultdict(list)
    for position, row in enumerate(history.rows):
        for name, kind in history.kinds.items() if history.state(row) != "pending" else ():
            if name in row and is_far(kind, row[name]):
                reasons[position].append(f"{name} {row[name]:g} is far outside its range")
    for name, outcome in outcomes.items():
        values, (low, high) = {position: row[name] for position, row in history.having(name).items()}, outcome._range
        inside = [min(max(value, low), high) for value in values.values()] + [
            e for e in (low, high) if abs(e) < math.inf
        ]
        slack = _IMPOSSIBLE * (max(inside, default=0) - min(inside, default=0)) + 4 * (outcome.noise or 0)
        for place, (position, value) in enumerate(values.items()):
            if not low - slack <= value <= high + slack:
                reasons[position].append(f"{name} {value:g} is far outside what it can be")
            elif place in surprising.get(name, ()):
                reasons[position].append(f"{name} {value:g} is far from what the other rows predict")
    return dict(sorted(reasons.items()))
