"""Named parameters and the ask/tell loop."""

from phidro.study.constraints import LinearConstraint
from phidro.study.method import Method
from phidro.study.optimizer import Optimizer
from phidro.study.parameters import Categorical, Integer, Parameter, Real
from phidro.study.recommendation import Recommendation, Sweep
from phidro.study.reference import KernelDensity, SlidingWindow
from phidro.study.study_file import Study

__all__ = [
    "Categorical",
    "Integer",
    "KernelDensity",
    "LinearConstraint",
    "Method",
    "Optimizer",
    "Parameter",
    "Real",
    "Recommendation",
    "SlidingWindow",
    "Study",
    "Sweep",
]
