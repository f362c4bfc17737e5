"""The ask/tell loop."""

from phidro.decision import Forecast, Leader, Recommendation, Sweep
from phidro.study.method import Method
from phidro.study.optimizer import Optimizer, ask_each, recommend_each
from phidro.study.outcomes import Outcome
from phidro.study.reference import KernelDensity, SlidingWindow
from phidro.study.shifts import radius_from_shifts

__all__ = [
    "Forecast",
    "KernelDensity",
    "Leader",
    "Method",
    "Optimizer",
    "Outcome",
    "Recommendation",
    "SlidingWindow",
    "Sweep",
    "ask_each",
    "radius_from_shifts",
    "recommend_each",
]
