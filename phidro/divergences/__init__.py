"""φ-divergences and the exact worst-case expectation over their balls. Tensors only.

Symbols used throughout:

- ``values`` (v): the outcome in each context, ``(..., n_contexts)``.
- ``weights`` (p): the reference distribution, ``(n_contexts,)``; a result's ``weights`` is the adversary's q.
- ``gaps`` (u): a row of values shifted and scaled to [0, 1], so that its worst context is at 0.
- ``lam``, ``b``: the duals of ``D(q || p) <= radius`` and of ``sum(q) = 1``.
"""

from phidro.divergences.base import Divergence
from phidro.divergences.builtin import CressieRead, as_divergence
from phidro.divergences.checks import as_numbers, check_radius, normalize_weights
from phidro.divergences.solve import ConvergenceError, WorstCase, solve_worst_case, worst_case

__all__ = [
    "ConvergenceError",
    "CressieRead",
    "Divergence",
    "WorstCase",
    "as_divergence",
    "as_numbers",
    "check_radius",
    "normalize_weights",
    "solve_worst_case",
    "worst_case",
]
