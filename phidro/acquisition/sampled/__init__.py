"""Robust objectives and acquisition functions that work on posterior samples."""

from phidro.acquisition.sampled.risk_measures import MultiOutputPhiRiskMeasure, PhiRiskMeasure
from phidro.acquisition.sampled.thompson import RobustThompsonSampling

__all__ = ["MultiOutputPhiRiskMeasure", "PhiRiskMeasure", "RobustThompsonSampling"]
