"""A model of x alone whose samples are robust values.

Symbols, beside those of ``phidro.models``: S samples; E members of a fully Bayesian model (1 otherwise); m outputs.
Each of the B batches of a query has P *shared* rows, the same in every batch, followed by q rows of its *own*.
"""

from phidro.models.robust.model import RobustModel
from phidro.models.robust.posterior import RobustPosterior

__all__ = ["RobustModel", "RobustPosterior"]
