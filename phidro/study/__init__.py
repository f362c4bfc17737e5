"""The ask/tell loop."""

from phidro.study.method import Method
from phidro.study.optimizer import Optimizer
from phidro.study.outcomes import Outcome
from phidro.study.recommendation import Forecast, Leader, Recommendation, Sweep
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
    "radius_from_shifts",
]
