"""Named parameters, their encoding as points of the unit cube, and the search over those points."""

from phidro.space.ascent import Region, Score
from phidro.space.constraints import ConstrainedDomain, LinearConstraint
from phidro.space.domain import Domain, distinct
from phidro.space.encoding import Space
from phidro.space.equipment import Equipment, Table
from phidro.space.parameters import Categorical, Integer, Numeric, Ordinal, Parameter, Real, Row

__all__ = ["Categorical", "Integer", "LinearConstraint", "Ordinal", "Real"]
