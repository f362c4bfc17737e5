"""A GP over candidates x contexts.

Symbols: B candidates x with d_x columns; n contexts c with d_c columns; N training points; L the Cholesky factor
of the training covariance, noise included.
"""

from phidro.models.blocks import map_blocks
from phidro.models.fitting import fit_hyperparameters
from phidro.models.routes import ContextPosterior, Route

__all__ = ["ContextPosterior", "Route", "fit_hyperparameters", "map_blocks"]
