"""Named parameters, their encoding as points of the unit cube, and the search over those points."""

from phidro.space.ascent import Region, Score
from phidro.space.constraints import ConstrainedDomain, LinearConstraint
from phidro.space.domain import Domain
from phidro.space.encoding import Space
from phidro.space.parameters import Categorical, Integer, Numeric, Ordinal, Parameter, Real, Row
from phidro.space.search import Search
from phidro.space.search_space import SearchSpace, Table

__all__ = ["Categorical", "Integer", "LinearConstraint", "Ordinal", "Real"]
