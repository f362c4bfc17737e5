"""A GP over candidates x contexts: the one core behind every acquisition function, the loop and Ax.

``bind(model, layout)`` reads a BoTorch model and returns a ``ContextGP`` in the fastest form that its structure allows.

Symbols: B candidates x with d_x columns; n contexts c with d_c columns; N training points; L the Cholesky factor of
their covariance, noise included; r the rank of a basis of the contexts; S samples; E members of an ensemble;
m outputs.
"""

from phidro.gp.base import ContextGP, JointSampler, Layout
from phidro.gp.dispatch import Snapshot, bind, bind_members, device_of, fantasize
from phidro.gp.ensemble import Committee, Family, Input, Mode, fit_ensemble, fit_modes
from phidro.gp.fit import FitError, fit_hyperparameters
from phidro.gp.perturbed import Perturbed, Shifted, spreads
from phidro.gp.regression import Regression
