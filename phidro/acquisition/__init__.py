"""Robust acquisition functions for BoTorch, and the joint optimiser of the dual."""

from phidro.acquisition.analytic import RobustPosteriorMean, RobustUpperConfidenceBound
from phidro.acquisition.average import RobustAverageConfidenceBound
from phidro.acquisition.base import ContextAcquisition
from phidro.acquisition.dual import DualUpperConfidenceBound
from phidro.acquisition.joint_ascent import ascend_dual, optimize_dual_acqf
from phidro.acquisition.starts import select_starts

__all__ = [
    "ContextAcquisition",
    "DualUpperConfidenceBound",
    "RobustAverageConfidenceBound",
    "RobustPosteriorMean",
    "RobustUpperConfidenceBound",
    "ascend_dual",
    "optimize_dual_acqf",
    "select_starts",
]
