"""Distributionally robust Bayesian optimization with φ-divergences, and Bayesian experimental design."""

from importlib import import_module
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

# Names are imported on first use, so that the command line does not wait for torch.
_EXPORTS = {
    "divergences": ["ConvergenceError", "CressieRead", "Divergence", "WorstCase", "worst_case"],
    "ambiguity": [
        "AmbiguitySet",
        "CoverDistribution",
        "CoverValue",
        "DecayingRadius",
        "MMDBall",
        "PaperSchedule",
        "PhiBall",
    ],
    "models": ["RobustModel"],
    "acquisition": [
        "DualUpperConfidenceBound",
        "MultiOutputPhiRiskMeasure",
        "PhiRiskMeasure",
        "RobustAverageConfidenceBound",
        "RobustPosteriorMean",
        "RobustThompsonSampling",
        "RobustUpperConfidenceBound",
        "optimize_dual_acqf",
    ],
    "space": ["Categorical", "Integer", "LinearConstraint", "Real"],
    "study": ["KernelDensity", "Method", "Optimizer", "Recommendation", "SlidingWindow", "Sweep"],
    "campaign": ["Study"],
}
_SUBMODULES = ["design", "plots", "theory"]
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"phidro.{name}")
    if name in _HOMES:
        return getattr(import_module(f"phidro.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'phidro' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
