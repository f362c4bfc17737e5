"""Robust acquisition functions for BoTorch, and the joint optimiser of the dual."""

from phidro.acquisition.analytic import (
    ContextAcquisition,
    RobustAverageConfidenceBound,
    RobustPosteriorMean,
    RobustUpperConfidenceBound,
)
from phidro.acquisition.dual import DualUpperConfidenceBound, optimize_dual_acqf
from phidro.acquisition.lookahead import RobustKnowledgeGradient, choose_context
from phidro.acquisition.sampled import MultiOutputPhiRiskMeasure, PhiRiskMeasure, RobustThompsonSampling

__all__ = [
    "DualUpperConfidenceBound",
    "MultiOutputPhiRiskMeasure",
    "PhiRiskMeasure",
    "RobustAverageConfidenceBound",
    "RobustKnowledgeGradient",
    "RobustPosteriorMean",
    "RobustThompsonSampling",
    "RobustUpperConfidenceBound",
    "choose_context",
    "optimize_dual_acqf",
]
