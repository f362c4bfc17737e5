"""Named parameters and the ask/tell loop."""

from phidro.study.method import Method
from phidro.study.optimizer import Optimizer
from phidro.study.parameters import Categorical, Integer, Parameter, Real
from phidro.study.recommendation import Recommendation
from phidro.study.reference import KernelDensity, SlidingWindow

__all__ = [
    "Categorical",
    "Integer",
    "KernelDensity",
    "Method",
    "Optimizer",
    "Parameter",
    "Real",
    "Recommendation",
    "SlidingWindow",
]
