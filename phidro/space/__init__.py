"""Named parameters, their encoding as points of the unit cube, and the search over those points."""

from phidro.space.constraints import ConstrainedDomain, LinearConstraint
from phidro.space.domain import Domain, Region, Score, distinct
from phidro.space.parameters import Categorical, Integer, Parameter, Real, Row, Space

__all__ = ["Categorical", "Integer", "LinearConstraint", "Real"]
