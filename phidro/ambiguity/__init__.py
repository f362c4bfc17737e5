"""Ambiguity sets: the distributions of the context that an adversary may choose from, and rules for their size."""

from phidro.ambiguity.ball import AmbiguitySet, Ball, PhiBall, reachable, worst_weights
from phidro.ambiguity.mmd_ball import MMDBall, data_driven_mmd_radius
from phidro.ambiguity.radius import CoverDistribution, CoverValue, DecayingRadius, PaperSchedule, as_radius_rule
from phidro.ambiguity.stack import Balls, PhiBalls, stacked
from phidro.ambiguity.wasserstein import Transport, WassersteinBall, as_distance

__all__ = [
    "AmbiguitySet",
    "CoverDistribution",
    "CoverValue",
    "DecayingRadius",
    "MMDBall",
    "PaperSchedule",
    "PhiBall",
    "WassersteinBall",
]
