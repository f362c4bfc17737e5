"""Bayesian experimental design: which experiment teaches most about the parameters?"""

from phidro.design.estimators.criteria import (
    expected_information_gain,
    expected_posterior_variance,
    worst_case_expected_gain,
)
from phidro.design.estimators.estimate import Estimate, Samples, UnresolvedWarning
from phidro.design.estimators.targets import Target
from phidro.design.model.censored import Censored
from phidro.design.model.likelihood import Likelihood
from phidro.design.model.prior import Particles
from phidro.design.model.rescue import NoGradientError
from phidro.design.model.simulator import Simulator
from phidro.design.networks.policy import NetworkPolicy
from phidro.design.networks.training import train_policy
from phidro.design.optimize import Criterion, OptimalDesign, Search, optimize_design
from phidro.design.sequential.adaptive import AdaptiveDesign
from phidro.design.sequential.evaluation import evaluate_policy
from phidro.design.sequential.planning import GreedyPolicy, LookaheadPolicy
from phidro.design.sequential.rollouts import BatchPolicy, History, Observation, Policy, fixed_policy, random_policy

__all__ = [
    "AdaptiveDesign",
    "BatchPolicy",
    "Censored",
    "Criterion",
    "Estimate",
    "GreedyPolicy",
    "History",
    "Likelihood",
    "LookaheadPolicy",
    "NetworkPolicy",
    "NoGradientError",
    "Observation",
    "OptimalDesign",
    "Particles",
    "Policy",
    "Samples",
    "Search",
    "Simulator",
    "Target",
    "UnresolvedWarning",
    "evaluate_policy",
    "expected_information_gain",
    "expected_posterior_variance",
    "fixed_policy",
    "optimize_design",
    "random_policy",
    "train_policy",
    "worst_case_expected_gain",
]
