"""The ask/tell loop."""

from phidro.study.method import Method
from phidro.study.optimizer import Optimizer
from phidro.study.recommendation import Recommendation, Sweep
from phidro.study.reference import KernelDensity, SlidingWindow

__all__ = ["KernelDensity", "Method", "Optimizer", "Recommendation", "SlidingWindow", "Sweep"]
