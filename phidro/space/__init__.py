"""Named parameters, their encoding as points of the unit cube, and the search over those points."""

from phidro.space.constraints import LinearConstraint
from phidro.space.encoding import Row, Space
from phidro.space.parameters import Categorical, Integer, Parameter, Real

__all__ = ["Categorical", "Integer", "LinearConstraint", "Parameter", "Real", "Row", "Space"]
