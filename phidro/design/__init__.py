"""Bayesian experimental design: which experiment teaches most about the parameters?"""

from phidro.design.adaptive import AdaptiveDesign, GreedyPolicy
from phidro.design.criteria import expected_information_gain, expected_posterior_variance
from phidro.design.estimate import Estimate, UnresolvedWarning
from phidro.design.model import Likelihood, NoGradientError
from phidro.design.optimize import Criterion, OptimalDesign, Search, optimize_design
from phidro.design.policies import Policy, evaluate_policy, fixed_policy, random_policy
from phidro.design.posterior import History, Observation
from phidro.design.prior import Particles
from phidro.design.replicates import Samples
from phidro.design.robust import worst_case_expected_gain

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
