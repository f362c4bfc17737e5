"""Maximising the dual objective within BoTorch's bounds, fixed features and constraints."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from phidro.acquisition.dual import DualScore, DualUpperConfidenceBound, Mode
from phidro.divergences import as_numbers
from phidro.space import ConstrainedDomain, Domain, LinearConstraint, Real, Space

IndexedConstraint = tuple[Tensor, Tensor, float]

_SLACK = 1e-6  # BoTorch's own tolerance for a constraint


def optimize_dual_acqf(
    acq_function: DualUpperConfidenceBound,
    bounds: Tensor,
    num_restarts: int = 8,
    raw_samples: int = 256,
    *,
    method: Mode = "scipy",
    fixed_features: Mapping[int, float] | None = None,
    inequality_constraints: Sequence[IndexedConstraint] | None = None,
    equality_constraints: Sequence[IndexedConstraint] | None = None,
) -> tuple[Tensor, Tensor]:
    """Maximise the dual objective over x, lam and b together, all restarts as one batch.

    Args:
        acq_function: The dual objective.
        bounds: ``2 x d_x``, for x alone; the duals need none.
        num_restarts: How many of the raw samples are ascended.
        raw_samples: How many random candidates are scored to choose them. They come from torch's global generator.
        method: ``"scipy"`` (L-BFGS-B, or SLSQP under constraints), or ``"adam"``, whose iterations never leave the
            tensors' device.
        fixed_features: Columns of x to hold at the given values.
        inequality_constraints: BoTorch's (indices, coefficients, rhs), for sum(coefficients * x[indices]) >= rhs.
        equality_constraints: The same, with equality. Constraints need ``method="scipy"``.

    Returns:
        The best x, ``1 x d_x``, and the objective there at its best duals: the exact ``RobustUpperConfidenceBound``.
    """
    if not isinstance(acq_function, DualUpperConfidenceBound):
        raise ValueError(f"Give a DualUpperConfidenceBound; for a {type(acq_function).__name__} use optimize_acqf.")
    if method not in ("scipy", "adam"):
        raise ValueError(f"method must be 'scipy' or 'adam', got {method!r}.")
    if method == "adam" and (inequality_constraints or equality_constraints):
        raise ValueError("Linear constraints need method='scipy'; Adam handles bounds and fixed features only.")
    bounds = as_numbers(bounds)
    if bounds.ndim != 2 or len(bounds) != 2 or not (bounds[0] <= bounds[1]).all():
        raise ValueError("bounds must be 2 x d_x, with lower limits in the first row and upper ones in the second.")
    if not 1 <= num_restarts <= raw_samples:
        raise ValueError(f"num_restarts is {num_restarts}; give a number from 1 to raw_samples ({raw_samples}).")
    limits = bounds.to(torch.float64, copy=True)
    for column, value in (fixed_features or {}).items():
        limits[:, column] = value
    low, width = limits[0], limits[1] - limits[0]

    # The search is in the unit cube, in which a fixed column is one that has no effect.
    space, constraints = Space({str(column): Real(0, 1) for column in range(len(low))}), []
    for given, relation in [(inequality_constraints, "at_least"), (equality_constraints, "equals")]:
        for indices, coefficients, rhs in given or []:
            row = torch.zeros_like(low).index_put_((indices,), coefficients.to(low), accumulate=True)
            slopes, rest = dict(zip(space.parameters, (row * width).tolist(), strict=True)), rhs - (row @ low).item()
            if any(slopes.values()):
                constraints.append(LinearConstraint(slopes, **{relation: rest}))
            elif (abs(rest) if relation == "equals" else rest) > _SLACK:
                raise ValueError(f"The fixed features break the constraint on the columns {indices.tolist()}.")
    domain = ConstrainedDomain(space, constraints) if constraints else Domain(space)

    def decisions(points: Tensor) -> Tensor:
        return low + width * points

    score = DualScore(acq_function, bounds, method, decisions)
    x = decisions(domain.rank(score, limits[:0], raw_samples, num_restarts)[:1]).clamp(*limits).to(bounds)
    return x, acq_function.pinned(x).at(x)[0]
