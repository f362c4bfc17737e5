"""Ambiguity sets: the distributions of the context that an adversary may choose from, and rules for their size."""

from phidro.ambiguity.ball import AmbiguitySet, PhiBall, Response
from phidro.ambiguity.mmd_ball import MMDBall, data_driven_mmd_radius
from phidro.ambiguity.radius import (
    ConstantRadius,
    CoverDistribution,
    CoverValue,
    DecayingRadius,
    PaperSchedule,
    RadiusRule,
    as_radius_rule,
)

__all__ = [
    "AmbiguitySet",
    "ConstantRadius",
    "CoverDistribution",
    "CoverValue",
    "DecayingRadius",
    "MMDBall",
    "PaperSchedule",
    "PhiBall",
    "RadiusRule",
    "Response",
    "as_radius_rule",
    "data_driven_mmd_radius",
]
