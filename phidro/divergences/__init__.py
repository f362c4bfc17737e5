"""φ-divergences and the exact worst-case expectation over their balls. Tensors only.

Symbols used throughout:

- ``values`` (v): the outcome in each context, ``(..., n_contexts)``.
- ``weights`` (p): the reference distribution, ``(n_contexts,)`` or by row; a result's ``weights`` is the adversary's q.
- ``gaps`` (u): a row of values shifted and scaled to [0, 1], so that its worst context is at 0.
- ``lam``, ``b``: the duals of ``D(q || p) <= radius`` and of ``sum(q) = 1``.
"""

from phidro.divergences.divergence import CressieRead, Divergence, as_divergence
from phidro.divergences.solve import ConvergenceError, WorstCase, check_radius, worst_case
from phidro.divergences.weights import as_numbers, opaque

__all__ = ["ConvergenceError", "CressieRead", "Divergence", "WorstCase", "worst_case"]
