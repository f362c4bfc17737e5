"""Gradient ascent on the dual in (x, lam, b) together."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from botorch.optim.parameter_constraints import evaluate_feasibility
from botorch.utils.sampling import draw_sobol_samples, get_polytope_samples
from torch import Tensor

from phidro.acquisition.dual import DualUpperConfidenceBound
from phidro.acquisition.joint_objective import JointObjective
from phidro.acquisition.scipy_ascent import LinearConstraint, ascend_scipy
from phidro.acquisition.starts import select_starts
from phidro.models.blocks import as_floats

Mode = Literal["scipy", "adam"]

_SCIPY_ROUNDS = 6
_SETTLED = 1e-5  # a round that gains less, in standard deviations of the values, is the last
_ADAM_ROUNDS = [(0.05, 0.01), (0.02, 1e-3), (3e-3, 2e-5)]  # first and last step size
_ADAM_STEPS = 100


def optimize_dual_acqf(
    acq_function: DualUpperConfidenceBound,
    bounds: Tensor,
    num_restarts: int = 8,
    raw_samples: int = 256,
    *,
    method: Mode = "scipy",
    fixed_features: Mapping[int, float] | None = None,
    inequality_constraints: Sequence[LinearConstraint] | None = None,
    equality_constraints: Sequence[LinearConstraint] | None = None,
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
        The best x, ``1 x d_x``, and the exact ``RobustUpperConfidenceBound`` there.
    """
    if not isinstance(acq_function, DualUpperConfidenceBound):
        raise ValueError(f"Give a DualUpperConfidenceBound; for a {type(acq_function).__name__} use optimize_acqf.")
    bounds = as_floats(bounds) if isinstance(bounds, Tensor) else torch.tensor(bounds, dtype=torch.float64)
    if bounds.ndim != 2 or len(bounds) != 2 or not (bounds[0] <= bounds[1]).all():
        raise ValueError("bounds must be 2 x d_x, with lower limits in the first row and upper ones in the second.")
    if not 1 <= num_restarts <= raw_samples:
        raise ValueError(f"num_restarts is {num_restarts}; give a number from 1 to raw_samples ({raw_samples}).")
    columns = torch.arange(bounds.shape[-1], device=bounds.device)  # resolves negative positions against x, not z
    fixed = {int(columns[column]): value for column, value in (fixed_features or {}).items()}
    inequalities, equalities = (
        [(columns[indices], coefficients, rhs) for indices, coefficients, rhs in constraints or []]
        for constraints in (inequality_constraints, equality_constraints)
    )
    bounds = bounds.clone()
    for column, value in fixed.items():
        bounds[:, column] = value
    starts = _sample_starts(acq_function, bounds, num_restarts, raw_samples, inequalities, equalities)
    x = ascend_dual(acq_function, starts, bounds, method, (), inequalities, equalities)
    with torch.no_grad():
        value, best = acq_function.exact(x[:, None, :]).max(0)
    return x[best][None], value


def _sample_starts(
    dual: DualUpperConfidenceBound,
    bounds: Tensor,
    num_restarts: int,
    raw_samples: int,
    inequalities: list[LinearConstraint],
    equalities: list[LinearConstraint],
) -> Tensor:
    """Return promising feasible points, ``(num_restarts, d_x)``."""
    width = bounds[1] - bounds[0]
    if inequalities or equalities:
        # BoTorch's polytope sampler needs an interior, so a column of no width is widened and pinned by an equality.
        [flat] = (width == 0).nonzero(as_tuple=True)
        pins = [(column[None], bounds.new_ones(1), bounds[0, column].item()) for column in flat]
        roomy = bounds.index_add(1, flat, bounds.new_tensor([[-1], [1]]).expand(2, len(flat)))
        raw = get_polytope_samples(raw_samples, roomy, inequalities or None, equalities + pins or None)
    else:
        raw = draw_sobol_samples(bounds, raw_samples, 1)[:, 0]
    raw = raw.clamp(*bounds)
    with torch.no_grad():
        return raw[select_starts(raw / width.where(width > 0, 1.0), dual.exact(raw[:, None, :]), num_restarts)]


def ascend_dual(
    dual: DualUpperConfidenceBound,
    starts: Tensor,
    bounds: Tensor,
    method: Mode = "scipy",
    held: Sequence[int] = (),
    inequalities: Sequence[LinearConstraint] = (),
    equalities: Sequence[LinearConstraint] = (),
) -> Tensor:
    """Ascend from each feasible start, ``(restarts, d_x)``, and return the best x that each one reached.

    Each round starts the duals at their exact values, which frees a lam that has stalled near 0. The ``held``
    columns stay as they are in each start.
    """
    if method not in ("scipy", "adam"):
        raise ValueError(f"method must be 'scipy' or 'adam', got {method!r}.")
    if method == "adam" and (inequalities or equalities):
        raise ValueError("Linear constraints need method='scipy'; Adam handles bounds and fixed features only.")
    objective = JointObjective(dual, bounds, starts)
    x, (z, value) = starts, objective.lift(starts)
    for round_ in range(_SCIPY_ROUNDS if method == "scipy" else len(_ADAM_ROUNDS)):
        if method == "scipy":
            ascended = _scipy_round(objective, z, held, inequalities, equalities)
        else:
            ascended = adam_round(objective, z, held, *_ADAM_ROUNDS[round_])
        new_x = objective.decisions(ascended).clamp(*bounds)
        new_z, new_value = objective.lift(new_x)
        gain = new_value - value
        better = (gain > 0) & evaluate_feasibility(new_x[:, None, :], list(inequalities), list(equalities))
        x, z = torch.where(better[:, None], new_x, x), torch.where(better[:, None], new_z, z)
        value = torch.where(better, new_value, value)
        if method == "scipy" and not (better & (gain > _SETTLED)).any():
            break
    return x


def adam_round(
    objective: JointObjective, z: Tensor, held: Sequence[int], first: float, last: float, steps: int = _ADAM_STEPS
) -> Tensor:
    """Take projected Adam steps of shrinking size, with no read from the device, and return the last points."""
    free = torch.ones_like(z[0])
    free[list(held)] = 0
    momentum, power = torch.zeros_like(z), torch.zeros_like(z)
    for step in range(1, steps + 1):
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            [gradient] = torch.autograd.grad(objective(z).sum(), z)
        gradient = gradient.nan_to_num().clamp(-1e3, 1e3) * free  # one step near the pole must not freeze the rest
        momentum.lerp_(gradient, 0.2)
        power.lerp_(gradient.square(), 0.05)
        direction = momentum / (1 - 0.8**step) / ((power / (1 - 0.95**step)).sqrt() + 1e-12)
        z = (z.detach() + first * (last / first) ** (step / steps) * direction).clamp(objective.lower, objective.upper)
    return z


def _scipy_round(
    objective: JointObjective,
    z: Tensor,
    held: Sequence[int],
    inequalities: Sequence[LinearConstraint],
    equalities: Sequence[LinearConstraint],
) -> Tensor:
    def in_unit_cube(constraints: Sequence[LinearConstraint]) -> list[LinearConstraint]:
        scaled = []
        for indices, coefficients, rhs in constraints:
            rest = rhs - (coefficients.double() @ objective.origin[indices]).item()
            slopes = coefficients * objective.width[indices]
            if (size := slopes.abs().max().item()) > 0:
                scaled.append((indices, slopes / size, rest / size))
        return scaled

    return ascend_scipy(
        lambda points: objective(points[:, 0]),
        z,
        objective.lower,
        objective.upper,
        held,
        {"maxiter": 200, "ftol": 1e-9} if inequalities or equalities else {"maxiter": 200},
        inequalities=in_unit_cube(inequalities),
        equalities=in_unit_cube(equalities),
    )
