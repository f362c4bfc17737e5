"""A GP over candidates x contexts: the posterior algebra behind every acquisition function, the loop and Ax.

``bind(model, layout)`` reads a BoTorch model and returns a ``ContextGP`` in the fastest form that its structure allows.
``BatchedGP`` is the form with a leading axis, in which the loop keeps the default model of many studies.

Symbols: B candidates x with d_x columns; n contexts c with d_c columns; N training points; L the Cholesky factor of
their covariance, noise included; r the rank of a basis of the contexts; S samples; E members of an ensemble;
m outputs; G GPs along a leading axis.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from phidro.gp.base import GP, ContextGP, JointSampler, Layout

if TYPE_CHECKING:
    from phidro.gp.dispatch import BatchModel, Snapshot, bind, device_of, fantasize
    from phidro.gp.fit import FitError, fit_hyperparameters
    from phidro.gp.perturbed import Perturbed, Shifted, spreads

# The names that need BoTorch load on first use, so that the default loop starts without it.
_READERS = {
    "dispatch": ["BatchModel", "Snapshot", "bind", "device_of", "fantasize"],
    "fit": ["FitError", "fit_hyperparameters"],
    "perturbed": ["Perturbed", "Shifted", "spreads"],
}


def __getattr__(name: str) -> Any:
    for module, names in _READERS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
