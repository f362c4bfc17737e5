"""The exact worst-case expectation over a φ-divergence ball."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.divergences.derivatives import Change, Optimum
from phidro.divergences.divergence import CVaR, Divergence, TotalVariation, as_divergence, is_power
from phidro.divergences.general import solve_general
from phidro.divergences.power import solve_chi2, solve_power
from phidro.divergences.rows import TINY, Solution, average, on_minimum, weights_of
from phidro.divergences.trimming import solve_cvar, solve_total_variation
from phidro.divergences.weights import as_numbers, normalize_weights, opaque
from phidro.memory import block_entries, require_memory

Solver = Callable[[Tensor, Tensor, Any, Tensor], Solution]


class ConvergenceError(RuntimeError):
    """A worst case could not be certified, so none is returned."""


@dataclass(frozen=True)
class WorstCase:
    """The adversary's answer to each row of values.

    Attributes:
        value: ``(...)``, the worst expectation. Its gradient is ``weights`` in the values, and ``-lam`` in the radius
            if large values are good. Only this field carries derivatives.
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
    radius: float | Tensor | Sequence[float],
    weights: Tensor | Sequence[float] | None = None,
    maximize: bool = True,
) -> WorstCase:
    """Return min E_q[values] over all q with D(q || weights) <= radius.

    The value can be differentiated twice in the values, the radius and the weights, also with ``torch.func``.

    Args:
        values: ``(..., n_contexts)``. The result has their dtype and device. A row with a NaN or infinite value
            gives NaN, and leaves the other rows alone.
        divergence: ``"chi2"``, ``"kl"``, ``"tv"``, ``"reverse_kl"``, ``"hellinger"``, ``"neyman_chi2"``, ``"cvar"``,
            or a ``Divergence`` such as ``CressieRead(3)``.
        radius: The size of the ball; 0 gives the plain mean. For ``"cvar"`` it is the share of the best outcomes
            that is left out, so 0.7 gives the mean of the worst 30%, and 1 the worst context. It is one number, or
            ``(...)`` for the rows of values.
        weights: ``(n_contexts,)`` or ``(..., n_contexts)``, relative, so counts are fine. Equal by default.
        maximize: Whether large values are good. With ``False`` the worst case is the largest expectation.

    >>> round(worst_case([0, 1, 2, 3, 10], "tv", radius=1).value.item(), 9)
    0.4
    """
    values = as_numbers(values)
    if values.ndim == 0:
        raise ValueError("values is a single number; give one value per context in its last dimension.")
    reference = normalize_weights(weights, values.shape[-1], values.device, by_row=True)
    divergence = as_divergence(divergence)
    if not (isinstance(radius, Tensor) or np.ndim(radius)):
        return solve_worst_case(values, reference, divergence, check_radius(radius, divergence), maximize)
    radii = as_numbers(radius).to(values.device, torch.float64)
    opaque(partial(_check_radii, divergence), radii)
    if isinstance(divergence, TotalVariation):  # whose slope at 0 is finite
        radii = radii + 1e-300
    return solve_worst_case(values, reference, divergence, radii, maximize)


def solve_worst_case(
    values: Tensor, weights: Tensor, divergence: Divergence, radius: float | Tensor, maximize: bool = True
) -> WorstCase:
    """``worst_case`` for arguments that are already checked: ``weights`` is a float64 distribution."""
    _require_room(values, 1 if maximize else 2)
    value, *rest = minimum(values if maximize else -values, weights, divergence, radius)
    adversary, lam, b = (each.detach() for each in rest)
    return WorstCase(value, adversary, lam, b) if maximize else WorstCase(-value, adversary, lam, -b)


def minimum(values: Tensor, weights: Tensor, divergence: Divergence, radius: float | Tensor) -> tuple[Tensor, ...]:
    """Return the fields of a ``WorstCase``, each with its derivatives."""
    if weights.ndim > 1 or isinstance(radius, Tensor):
        shapes = values.shape[:-1], weights.shape[:-1], getattr(radius, "shape", ())
        try:
            rows = np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(
                "The rows of values, of weights and of radius have the shapes {}, {} and {}; give one radius and one "
                "set of weights, or one for each row of values.".format(*map(tuple, shapes))
            ) from None
        values, weights = values.expand(*rows, -1), weights.expand(*rows, -1) if weights.ndim > 1 else weights
        radius = radius.expand(rows) if isinstance(radius, Tensor) else radius
        _require_room(values, 1)
    return _Minimum.apply(values, weights, radius, divergence)


def _require_room(values: Tensor, copies: int) -> None:
    entries = copies * values.element_size() / 8 * values.numel()
    require_memory(entries, f"The worst case of values of shape {tuple(values.shape)}", values.device)


class _Minimum(torch.autograd.Function):
    """Solves block by block. Its derivatives come from the optimum alone, so autograd never sees the solver."""

    @staticmethod
    def forward(values: Tensor, weights: Tensor, radius: float | Tensor, divergence: Divergence) -> tuple[Tensor, ...]:
        n, size = values.shape[-1], max(block_entries(values.device) // values.shape[-1], 1)
        rows, weights = values.reshape(-1, n), weights.reshape(-1, n) if weights.ndim > 1 else weights
        radii = radius.reshape(-1) if isinstance(radius, Tensor) else weights.new_full((len(rows),), radius)
        solvers = _solvers(divergence, may_be_zero=isinstance(radius, Tensor) or radius == 0)
        shapes = [values.shape[:end] for end in (-1, None, -1, -1)]
        if 0 < len(rows) <= size:
            solved = _solve_values(rows.double(), weights, divergence, radii, solvers)
            return tuple(part.to(values.dtype).view(shape).detach() for part, shape in zip(solved, shapes, strict=True))
        outputs = tuple(map(values.new_empty, shapes))
        for block in (slice(start, start + size) for start in range(0, len(rows), size)):
            solved = _solve_values(rows[block].double(), weights_of(block, weights), divergence, radii[block], solvers)
            for output, part in zip(outputs, solved, strict=True):
                output.view(-1, *part.shape[1:])[block] = part
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        values, weights, ctx.radius, ctx.divergence = inputs
        saved = values, weights, *output[1:], *[ctx.radius] * isinstance(ctx.radius, Tensor)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, value: Tensor | None, weights: Tensor | None, lam: Tensor | None, b: Tensor | None) -> tuple:
        """The weights, -lam and b are gradients themselves, so their Jacobian is its own transpose."""
        optimum, needed = _optimum(ctx), ctx.needs_input_grad[:3]
        parts = [] if value is None else [optimum.gradient(value, needed)]
        if not (weights is None and lam is None and b is None):
            parts.append(optimum.hessian(Change(weights, None, None if lam is None else -lam, b), any(needed[1:])))
        return *(reduce(torch.add, (p[i] for p in parts)) if parts and needed[i] else None for i in range(3)), None

    @staticmethod
    def jvp(ctx: Any, values: Tensor | None, weights: Tensor | None, radius: Tensor | None, _: None) -> tuple:
        optimum, change = _optimum(ctx), Change(values, weights, radius, None)
        if sum(each.key().name == "Jvp" for each in torch._C._functorch.get_interpreter_stack() or ()) > 1:
            raise NotImplementedError("torch would drop the outer of two forward derivatives; use torch.func.hessian.")
        moved = optimum.hessian(change, whole=True)
        tangents = optimum.slope(change), moved.values, -moved.radius, moved.mass
        return tuple(each.to(optimum.values.dtype) for each in tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, values: Tensor, weights: Tensor, radius: Any, divergence: Divergence) -> tuple:
        row_axes = values.ndim - 1 - (in_dims[0] is not None)
        values, weights, radius = (
            each if dim is None else each.movedim(dim, 0)
            for each, dim in zip((values, weights, radius), in_dims, strict=False)
        )
        if in_dims[1] is not None and weights.ndim == 2:
            weights = weights[:, *[None] * row_axes]
        return minimum(values, weights, divergence, radius), (0, 0, 0, 0)


def _optimum(ctx: Any) -> Optimum:
    values, reference, weights, lam, b, *radius = ctx.saved_tensors
    return Optimum(ctx.divergence, values, reference, radius[0] if radius else ctx.radius, weights, lam, b)


def _solve_values(
    values: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor, solvers: list[Solver]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Shift and scale each row to gaps in [0, 1], solve, and return to the units of the values."""
    low, high = values.amin(-1), values.amax(-1)
    poison = low * 0 + high * 0  # NaN for a row with a value that is not finite, else 0
    if masked := not (weights.is_cpu and weights.all()):  # asking a GPU would take longer than the work
        reachable = (weights > 0) | (radius > 0)[:, None] if divergence.reaches_zero_weights else weights > 0
        stand_in = values.gather(-1, weights.argmax(-1, keepdim=True).expand(len(values), 1))
        values = values.where(reachable, stand_in)
        low, high = values.amin(-1), values.amax(-1)
    span = (high - low).clamp_(min=TINY)
    gaps = (values - low[:, None]).div_(span[:, None]).nan_to_num_(0.0)
    span += poison

    adversary, lam, b, _ = _solve_gaps(gaps, weights, divergence, radius, solvers)
    if masked:
        adversary *= reachable
    value = torch.addcmul(low, span, gaps.mul_(adversary).sum(-1))
    return value, adversary.add_(poison[:, None]), span * lam, torch.addcmul(low, span, b)


def _solvers(divergence: Divergence, may_be_zero: bool) -> list[Solver]:
    """Return those that suit a divergence, quickest first. Its type must be exact: a subclass may have changed phi."""
    if isinstance(divergence, CVaR):
        return [solve_cvar]
    solvers: list[Solver] = [_solve_on_minimum, solve_general]
    if type(divergence) is TotalVariation:
        solvers = [_solve_on_minimum, solve_total_variation]
    elif is_power(divergence):
        solvers = [*[solve_chi2] * (divergence.k == 2), _solve_on_minimum, solve_power, solve_general]
    return [_solve_at_zero, *solvers] if may_be_zero else solvers


def _solve_gaps(
    gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor, solvers: list[Solver]
) -> Solution:
    """Try each solver on the rows that those before it have left."""
    if not solvers:
        raise ConvergenceError(
            f"The worst case for {type(divergence).__name__} at radius {radius[0]:g} did not converge in "
            f"{len(gaps)} rows. Check that phi is convex with phi(1) = 0, and that conjugate(s) is "
            "the supremum of s * t - phi(t) over t >= 0."
        )
    solution = solvers[0](gaps, weights, divergence, radius)
    [left] = (~solution.converged).nonzero(as_tuple=True)
    if len(left) == len(gaps):
        return _solve_gaps(gaps, weights, divergence, radius, solvers[1:])
    if len(left):
        solution.update(left, _solve_gaps(gaps[left], weights_of(left, weights), divergence, radius[left], solvers[1:]))
    return solution


def _solve_at_zero(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor) -> Solution:
    """Solve the rows whose ball holds the reference alone."""
    mean = average(gaps, weights)
    return Solution(weights.expand_as(gaps).clone(), mean + math.inf, mean, radius == 0)


def _solve_on_minimum(gaps: Tensor, weights: Tensor, divergence: Divergence, radius: Tensor) -> Solution:
    """Solve the rows whose ball holds a distribution that lies wholly on their minimum."""
    mask = gaps.sign()
    outside = average(mask, weights)
    inside = average(mask.neg_().add_(1), weights)
    gained = torch.where(inside > 0, inside * divergence.phi(1 / inside), divergence.slope_at_infinity)
    cost = torch.where(outside > 0, gained + outside * divergence.phi_at_zero, 0.0).nan_to_num(math.inf, math.inf)
    reached = cost <= radius
    needed = not gaps.is_cpu or reached.any()
    return Solution(on_minimum(gaps, weights) if needed else mask, outside * 0, outside * 0, reached)


def _check_radii(divergence: Divergence, radii: Tensor) -> Tensor:
    for extreme in torch.stack(radii.aminmax()).tolist() if radii.numel() else []:
        check_radius(extreme, divergence)
    return radii.clone()


def check_radius(radius: Any, divergence: Divergence | None = None) -> float:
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
