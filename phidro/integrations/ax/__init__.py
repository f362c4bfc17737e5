"""Distributionally robust optimisation with Ax's ``Client``. Import this before loading a saved client."""

from importlib.util import find_spec

if find_spec("ax") is None:
    raise ModuleNotFoundError("phidro.integrations.ax needs Ax; install the extra phidro[ax].", name="ax")

from phidro.integrations.ax.arms import RobustArm, best_robust_arm, robust_pareto_frontier
from phidro.integrations.ax.strategy import configure_robust_strategy

__all__ = ["RobustArm", "best_robust_arm", "configure_robust_strategy", "robust_pareto_frontier"]
