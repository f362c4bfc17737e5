"""A BoTorch model of x alone whose samples are robust values: a thin adapter over ``phidro.gp``.

Beside the symbols of that package: each of the B batches of a query has P *shared* rows, the same in every batch,
followed by q rows of its *own*.
"""

from phidro.models.model import RobustModel

__all__ = ["RobustModel"]
