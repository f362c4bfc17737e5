"""The exact worst-case expectation over a φ-divergence ball."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from phidro.divergences.divergence import CressieRead, CVaR, Divergence, PowerDivergence, TotalVariation, as_divergence
from phidro.divergences.general import solve_general
from phidro.divergences.power import solve_chi2, solve_power
from phidro.divergences.rows import TINY, Solution, on_minimum
from phidro.divergences.trimming import solve_cvar, solve_total_variation
from phidro.divergences.weights import as_numbers, normalize_weights
from phidro.memory import block_entries, require_memory


class ConvergenceError(RuntimeError):
    """A worst case could not be certified, so none is returned."""


@dataclass(frozen=True)
class WorstCase:
    """The adversary's answer to each row of values.

    Attributes:
        value: ``(...)``, the worst expectation. Its gradient in the values is ``weights``.
        weights: ``(..., n_contexts)``, the distribution that attains it.
        lam: ``(...)``, the dual of the radius: how fast the value worsens as the radius grows.
        b: ``(...)``, the dual of the total mass, in the outcome's units and sign.

    Where the optimal duals are a limit, they are that limit. At radius 0, ``lam`` is infinite and ``b`` is the mean.
    Once the ball holds a distribution on the worst value alone, ``lam`` is 0 and ``b`` is that value. Under ``cvar``,
    ``b`` is the value at risk and ``lam`` is finite, at every radius.
    """

    value: Tensor
    weights: Tensor
    lam: Tensor
    b: Tensor


def worst_case(
    values: Tensor | Sequence[float],
    divergence: str | Divergence,
    radius: float,
    weights: Tensor | Sequence[float] | None = None,
    maximize: bool = True,
) -> WorstCase:
    """Return min E_q[values] over all q with D(q || weights) <= radius.

    Args:
        values: ``(..., n_contexts)``. The result has their dtype and device. A row with a NaN or infinite value
            gives NaN, and leaves the other rows alone.
        divergence: ``"chi2"``, ``"kl"``, ``"tv"``, ``"reverse_kl"``, ``"hellinger"``, ``"neyman_chi2"``, ``"cvar"``,
            or a ``Divergence`` such as ``CressieRead(3)``.
        radius: The size of the ball; 0 gives the plain mean. For ``"cvar"`` it is the share of the best outcomes
            that is left out, so 0.7 gives the mean of the worst 30%, and 1 the worst context.
        weights: ``(n_contexts,)``, relative, so counts are fine. Equal by default.
        maximize: Whether large values are good. With ``False`` the worst case is the largest expectation.

    >>> round(worst_case([0, 1, 2, 3, 10], "tv", radius=1).value.item(), 9)
    0.4
    """
    values = as_numbers(values)
    if values.ndim == 0:
        raise ValueError("values is a single number; give one value per context in its last dimension.")
    reference = normalize_weights(weights, values.shape[-1], values.device)
    divergence = as_divergence(divergence)
    return solve_worst_case(values, reference, divergence, check_radius(radius, divergence), maximize)


def solve_worst_case(
    values: Tensor, weights: Tensor, divergence: Divergence, radius: float, maximize: bool = True
) -> WorstCase:
    """``worst_case`` for arguments that are already checked: ``weights`` is a float64 distribution."""
    copies = values.element_size() / 8 * (1 if maximize else 2)
    require_memory(copies * values.numel(), f"The worst case of values of shape {tuple(values.shape)}", values.device)
    if maximize:
        return WorstCase(*_Minimum.apply(values, weights, divergence, radius))
    value, adversary, lam, b = _Minimum.apply(-values, weights, divergence, radius)
    return WorstCase(-value, adversary, lam, -b)


class _Minimum(torch.autograd.Function):
    """Solves block by block. The gradient is the adversary's weights (Danskin), so autograd never sees the solver."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Tensor, divergence: Divergence, radius: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        n = values.shape[-1]
        value, lam, b = (values.new_empty(values.shape[:-1]) for _ in range(3))
        adversary = values.new_empty(values.shape)
        rows, outputs = values.reshape(-1, n), (value.view(-1), adversary.view(-1, n), lam.view(-1), b.view(-1))
        size = max(block_entries(values.device) // n, 1)
        for start in range(0, len(rows), size):
            solved = _solve_values(rows[start : start + size].double(), weights, divergence, radius)
            for output, block in zip(outputs, solved, strict=True):
                output[start : start + size] = block
        ctx.save_for_backward(adversary)
        ctx.mark_non_differentiable(adversary, lam, b)
        ctx.set_materialize_grads(False)
        return value, adversary, lam, b

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, None, None, None]:
        [adversary] = ctx.saved_tensors
        return None if gradient is None else gradient[..., None] * adversary, None, None, None


def _solve_values(
    values: Tensor, weights: Tensor, divergence: Divergence, radius: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Shift and scale each row to gaps in [0, 1], solve, and return to the units of the values."""
    low, high = values.amin(-1), values.amax(-1)
    poison = low * 0 + high * 0  # NaN for a row with a value that is not finite, else 0
    if unreachable := (radius == 0 or not divergence.reaches_zero_weights) and not weights.all():
        values = values.where(weights > 0, values[:, weights.argmax(), None])  # out of reach, so without effect
        low, high = values.amin(-1), values.amax(-1)
    span = (high - low).clamp_(min=TINY)
    gaps = (values - low[:, None]).div_(span[:, None]).nan_to_num_(0.0)
    span += poison

    adversary, lam, b, converged = _solve_gaps(gaps, weights, divergence, radius)
    if not converged.all():
        raise ConvergenceError(
            f"The worst case for {type(divergence).__name__} at radius {radius} did not converge in "
            f"{int((~converged).sum())} rows. Check that phi is convex with phi(1) = 0, and that conjugate(s) is "
            "the supremum of s * t - phi(t) over t >= 0."
        )
    if unreachable:
        adversary *= weights.sign()
    value = torch.addcmul(low, span, gaps.mul_(adversary).sum(-1))
    return value, adversary.add_(poison[:, None]), span * lam, torch.addcmul(low, span, b)


def _solve_gaps(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: float) -> Solution:
    """Try the solvers that suit the divergence, quickest first, each on the rows that are left."""
    if isinstance(divergence, CVaR):
        return solve_cvar(gaps, weights, radius)
    if radius == 0:
        mean = gaps @ weights
        return Solution(weights.expand_as(gaps).clone(), mean + math.inf, mean, mean.isfinite())
    solvers: list[Callable[..., Solution]] = [_solve_on_minimum, solve_general]
    if type(divergence) is TotalVariation:  # the type must be exact, since a subclass may have changed phi
        solvers = [_solve_on_minimum, solve_total_variation]
    elif type(divergence) is PowerDivergence or type(divergence) is CressieRead:
        solvers = [solve_chi2] * (divergence.k == 2) + [_solve_on_minimum, solve_power, solve_general]
    solution = solvers[0](gaps, weights, divergence, radius)
    for solver in solvers[1:]:
        [left] = (~solution.converged).nonzero(as_tuple=True)
        if len(left) == 0:
            break
        if len(left) == len(gaps):
            solution = solver(gaps, weights, divergence, radius)
        else:
            solution.update(left, solver(gaps[left], weights, divergence, radius))
    return solution


def _solve_on_minimum(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: float) -> Solution:
    """Solve the rows whose ball holds a distribution that lies wholly on their minimum."""
    mask = gaps.sign()
    outside = mask @ weights
    inside = mask.neg_().add_(1) @ weights
    gained = torch.where(inside > 0, inside * divergence.phi(1 / inside), divergence.slope_at_infinity)
    cost = torch.where(outside > 0, gained + outside * divergence.phi_at_zero, 0.0).nan_to_num(math.inf, math.inf)
    reached = cost <= radius
    return Solution(on_minimum(gaps, weights) if reached.any() else mask, outside * 0, outside * 0, reached)


def check_radius(radius: float, divergence: Divergence | None = None) -> float:
    """Return the radius as a float, or say what is wrong with it."""
    try:
        number = float(radius)
    except (TypeError, ValueError):
        raise ValueError(f"radius must be one number >= 0, got {radius!r}.") from None
    if not number >= 0:
        raise ValueError(f"radius must be a number >= 0, got {number}; use 0 for the plain mean.")
    if divergence is not None and number > divergence.largest_radius:
        raise ValueError(f"A cvar radius is a share from 0 to 1, got {number}; 0.9 gives the mean of the worst 10%.")
    return number
