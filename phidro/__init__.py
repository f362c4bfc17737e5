"""Distributionally robust Bayesian optimization with φ-divergences, and Bayesian experimental design."""

from importlib import import_module, util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phidro import design as design
    from phidro import plots as plots
    from phidro import theory as theory
    from phidro.acquisition import *  # noqa: F403
    from phidro.ambiguity import *  # noqa: F403
    from phidro.campaign import *  # noqa: F403
    from phidro.divergences import *  # noqa: F403
    from phidro.models import *  # noqa: F403
    from phidro.space import *  # noqa: F403
    from phidro.study import *  # noqa: F403

__version__ = "0.2.0.dev0"

# The public names are those in each part's __all__. They load on first use, so the command need not wait for torch.
_PARTS = ["divergences", "ambiguity", "space", "study", "campaign", "models", "acquisition"]


def __getattr__(name: str) -> Any:
    parts = (import_module(f"phidro.{part}") for part in _PARTS)
    if name == "__all__":
        return [*(public for part in parts for public in part.__all__), "design", "plots", "theory"]
    if name.isidentifier() and util.find_spec(f"phidro.{name}"):
        return import_module(f"phidro.{name}")
    if not name.startswith("_") and (home := next((part for part in parts if name in part.__all__), None)):
        return getattr(home, name)
    raise AttributeError(f"module 'phidro' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
