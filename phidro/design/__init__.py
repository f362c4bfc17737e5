"""Bayesian experimental design: which experiment teaches most about the parameters?"""

from phidro.design.estimators.criteria import (
    expected_information_gain,
    expected_posterior_variance,
    worst_case_expected_gain,
)
from phidro.design.estimators.estimate import Estimate, Samples, UnresolvedWarning
from phidro.design.model.likelihood import Likelihood, NoGradientError
from phidro.design.model.prior import Particles
from phidro.design.optimize import Criterion, OptimalDesign, Search, optimize_design
from phidro.design.sequential.adaptive import AdaptiveDesign, GreedyPolicy
from phidro.design.sequential.policies import Policy, evaluate_policy, fixed_policy, random_policy
from phidro.design.sequential.smc import History, Observation

__all__ = [
    "AdaptiveDesign",
    "Criterion",
    "Estimate",
    "GreedyPolicy",
    "History",
    "Likelihood",
    "NoGradientError",
    "Observation",
    "OptimalDesign",
    "Particles",
    "Policy",
    "Samples",
    "Search",
    "UnresolvedWarning",
    "evaluate_policy",
    "expected_information_gain",
    "expected_posterior_variance",
    "fixed_policy",
    "optimize_design",
    "random_policy",
    "worst_case_expected_gain",
]
