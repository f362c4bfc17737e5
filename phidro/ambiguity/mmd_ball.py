"""The maximum mean discrepancy ball of kernel DRBO (Kirschner, Bogunovic, Jegelka and Krause, 2020)."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from phidro.ambiguity.ball import Ball, ByDifferences, Matrix, PhiBall, Reweighting
from phidro.divergences.solve import ConvergenceError, normalize_weights
from phidro.kernels import RBF, Factor

Lengthscale = float | Sequence[float] | Tensor

_NEGLIGIBLE = 1e-8  # eigenvalues below this share of radius² move an MMD by less than the solver's own tolerance
_GAP_TOLERANCE = 1e-6  # of a row's range; the duality gap decides whether a solve counts, not the solver's status
_SETTINGS: list[dict[str, bool]] = [  # Clarabel's, fastest first; its defaults alone often fail at 500 contexts
    {"equilibrate_enable": False, "iterative_refinement_enable": False},
    {"equilibrate_enable": False},
    {},
]
_TINY = np.finfo(float).tiny
_MATCHING_DRAWS = 128  # each is used with both signs


class MMDBall(Ball):
    """All distributions q over the contexts with sqrt((q - weights)' K (q - weights)) <= radius. Immutable.

    Each row of values costs one cone program on the CPU, certified to 1e-6 of the row's range. Needs ``phidro[mmd]``.

    Args:
        contexts: ``(n_contexts, d_c)``, in the units of the model's inputs.
        radius: The size of the ball; 0 gives the plain mean.
        weights: ``(n_contexts,)``, relative, so counts are fine. Equal by default.
        lengthscale: Of the RBF kernel K; one number, or one per column. By default the median distance between
            distinct contexts.
        kernel: ``(n_contexts, n_contexts)``, a positive semidefinite K to use in place of the RBF kernel.
    """

    def __init__(
        self,
        contexts: Matrix,
        radius: float,
        weights: Tensor | Sequence[float] | None = None,
        *,
        lengthscale: Lengthscale | None = None,
        kernel: Matrix | None = None,
    ) -> None:
        super().__init__(contexts, radius, weights)
        self._kernel = _kernel_matrix(self._contexts.cpu().double(), lengthscale, kernel)
        self._program = _Program(self._kernel.numpy(), self._weights.cpu().numpy(), self._radius)

    @classmethod
    def matching(cls, ball: PhiBall, *, lengthscale: Lengthscale | None = None, kernel: Matrix | None = None) -> Self:
        """Return the MMD ball that is as pessimistic as a φ-ball, on the same contexts and weights.

        Both have the same average worst case over a fixed set of 256 functions drawn from GP(0, K): their mean
        widths are equal. The search costs some two thousand solves, and its answer is remembered.
        """
        matrix = _kernel_matrix(ball.contexts.cpu().double(), lengthscale, kernel)
        target = ball.worst_case(torch.from_numpy(_prior_draws(matrix.numpy()))).value.mean().item()
        weights = normalize_weights(ball.weights, len(matrix), matrix.device)
        radius = _radius_for(target, matrix.numpy().tobytes(), weights.numpy().tobytes()) if ball.radius else 0.0
        return cls(ball.contexts, radius, weights, kernel=matrix)

    @property
    def kernel(self) -> Tensor:
        """``(n_contexts, n_contexts)``, the matrix K."""
        return self._kernel.to(self._contexts, copy=True)

    def worst_case(self, values: Tensor, maximize: bool = True) -> Reweighting:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``. A row that is not finite gives NaN."""
        values = self._checked(values)
        adversary = self._worst_weights(values if maximize else -values)
        fixed = adversary.detach()
        curvature = (adversary - fixed) * (values - values.detach()) / 2  # 0, with the Hessian of the worst case
        return Reweighting((fixed * values + curvature).sum(-1), fixed)

    def _worst_weights(self, values: Tensor) -> Tensor:
        def solve(values: Tensor) -> Tensor:
            rows = values.detach().reshape(-1, len(self._weights)).cpu().double().numpy()
            return torch.from_numpy(self._program.minimize(rows)).to(values).view(values.shape)

        return ByDifferences.apply(values, solve)

    def with_radius(self, radius: float) -> Self:
        """Return the ball of another size."""
        return type(self)(self._contexts, radius, self._weights, kernel=self._kernel)

    def to(self, device: torch.device | str) -> Self:
        """Return the same ball on another device."""
        return type(self)(self._contexts.to(device), self._radius, self._weights, kernel=self._kernel)

    def __repr__(self) -> str:
        return f"MMDBall({len(self._contexts)} contexts, radius={self._radius})"


def data_driven_mmd_radius(samples: int, delta: float = 0.05) -> float:
    """Return Kirschner et al.'s radius after t samples, (2 + sqrt(2 ln(6 t² / delta))) / sqrt(t).

    For a kernel bounded by 1, the ball around the empirical distribution then holds the true one at every t at once,
    with probability at least 1 - delta.
    """
    if not (samples >= 1 and 0 < delta < 1):
        raise ValueError(f"Give samples >= 1 and 0 < delta < 1; got samples={samples} and delta={delta}.")
    return (2 + math.sqrt(2 * math.log(6 * samples**2 / delta))) / math.sqrt(samples)


class _Program:
    """min gaps' q over the ball: a cone program that is compiled once, with a low-rank root in place of K."""

    def __init__(self, kernel: np.ndarray, weights: np.ndarray, radius: float) -> None:
        try:
            import cvxpy as cp
        except ImportError as error:
            raise ImportError("MMDBall needs CVXPY and Clarabel; install the extra phidro[mmd].") from error
        self.kernel, self.weights, self.radius = kernel, weights, radius
        self.holds_point_mass = _distances_to_point_masses(kernel, weights) <= radius
        if radius > 0 and not self.holds_point_mass.all():
            self.root = _root(kernel, _NEGLIGIBLE * radius**2) / radius
            gaps, q = cp.Parameter(len(weights), value=weights), cp.Variable(len(weights))
            inside = cp.SOC(cp.Constant(1.0), self.root @ q - self.root @ weights)
            self.problem = cp.Problem(cp.Minimize(gaps @ q), [cp.sum(q) == 1, q >= 0, inside])
            self.data, self.chain, _ = self.problem.get_problem_data(cp.CLARABEL)

    def minimize(self, rows: np.ndarray) -> np.ndarray:
        """Return the worst distribution for each row of values."""
        adversary = np.full_like(rows, np.nan)
        for position in np.flatnonzero(np.isfinite(rows).all(-1)):
            row = rows[position]
            worst, span = row.argmin(), np.ptp(row)
            if self.radius == 0 or span == 0:
                adversary[position] = self.weights
            elif self.holds_point_mass[worst]:
                adversary[position] = np.arange(len(row)) == worst
            else:
                adversary[position] = self._solve((row - row[worst]) / span)
        return adversary

    def _solve(self, gaps: np.ndarray) -> np.ndarray:
        # The parameter is the compiled cost vector. Setting it there spares most of the time of a small solve.
        data = self.data | {"c": gaps}
        for settings in _SETTINGS:
            solution = self.chain.solve_via_data(self.problem, data, solver_opts=dict(settings))
            adversary = self._feasible(np.array(solution.x))
            if gaps @ adversary - self._lower_bound(gaps, np.array(solution.z[-len(self.root) :])) <= _GAP_TOLERANCE:
                return adversary
        raise ConvergenceError(
            f"Clarabel did not close the duality gap on an MMD ball of radius {self.radius} ({solution.status}). "
            "A radius near 0 is ill-conditioned; use a larger one, or 0 for the plain mean."
        )

    def _feasible(self, point: np.ndarray) -> np.ndarray:
        """Move the solver's point onto the simplex, then towards the reference until it is in the ball."""
        point = point.clip(min=_TINY)
        shift = point / point.sum() - self.weights
        return self.weights + shift / np.maximum(np.linalg.norm(self.root @ shift), 1)

    def _lower_bound(self, gaps: np.ndarray, dual: np.ndarray) -> float:
        """Return the dual objective, which no q in the ball can undercut, whatever the cone's multiplier is."""
        prices = dual @ self.root
        return (gaps - prices).min() + prices @ self.weights - np.linalg.norm(dual)

    def __reduce__(self) -> tuple[Any, ...]:
        """A solved problem holds Clarabel's own objects, which cannot be pickled."""
        return type(self), (self.kernel, self.weights, self.radius)


def _kernel_matrix(contexts: Tensor, lengthscale: Lengthscale | None, kernel: Matrix | None) -> Tensor:
    """Return K in float64 on the CPU, or say what is wrong with the arguments."""
    if kernel is None:
        return _rbf(contexts, lengthscale)
    if lengthscale is not None:
        raise ValueError("Give a lengthscale or a kernel matrix, not both.")
    n, matrix = len(contexts), torch.as_tensor(kernel, dtype=torch.float64, device="cpu").detach()
    if matrix.shape != (n, n):
        raise ValueError(f"kernel has shape {tuple(matrix.shape)} but there are {n} contexts; make it {n} x {n}.")
    slack = 1e-6 * matrix.abs().max()  # admits a matrix computed in float32
    symmetric = slack.isfinite() and (matrix - matrix.T).abs().max() <= slack
    if not (symmetric and torch.linalg.eigvalsh(matrix)[0] >= -n * slack):
        raise ValueError("kernel must be finite, symmetric and positive semidefinite.")
    return (matrix + matrix.T) / 2


def _rbf(contexts: Tensor, lengthscale: Lengthscale | None) -> Tensor:
    if lengthscale is None:
        distances = torch.pdist(contexts)
        lengthscale = distances[distances > 0].median() if distances.any() else 1.0
    scale, d_c = torch.as_tensor(lengthscale, dtype=torch.float64, device="cpu").detach().flatten(), contexts.shape[-1]
    if len(scale) not in (1, d_c) or not (scale > 0).all():
        raise ValueError(f"lengthscale is {scale.tolist()}; give one positive number, or one per column ({d_c}).")
    return Factor(RBF, list(range(d_c)), scale)(contexts, contexts)


def _root(kernel: np.ndarray, negligible: float = 0.0) -> np.ndarray:
    """Return R with R' R = K and few rows, leaving out eigenvalues that are negligible or mere rounding."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    kept = eigenvalues >= min(max(negligible, 1e-14 * eigenvalues[-1]), eigenvalues[-1])
    return (eigenvectors[:, kept] * np.sqrt(eigenvalues[kept])).T


def _distances_to_point_masses(kernel: np.ndarray, weights: np.ndarray) -> np.ndarray:
    embedding = kernel @ weights
    return np.sqrt((kernel.diagonal() - 2 * embedding + weights @ embedding).clip(min=0))


def _prior_draws(kernel: np.ndarray) -> np.ndarray:
    """Return the same quasi-random draws from N(0, K) at every call, in pairs of opposite sign."""
    root = _root(kernel)[::-1]  # Sobol's first coordinates are its most even, so they get the largest eigenvalues
    signs = np.copysign(1, root @ np.cos(np.arange(len(kernel))))  # LAPACK's own may differ between machines
    uniform = SobolEngine(len(root), scramble=True, seed=0).draw(_MATCHING_DRAWS, dtype=torch.float64)
    draws = (signs * torch.special.ndtri(uniform.clamp(min=1e-9)).numpy()) @ root
    return np.concatenate([draws, -draws])


@lru_cache(maxsize=8)
def _radius_for(target: float, kernel_bytes: bytes, weights_bytes: bytes) -> float:
    """Return the radius at which the prior draws have the given average worst case. Bytes can key the cache."""
    weights = np.frombuffer(weights_bytes)
    kernel = np.frombuffer(kernel_bytes).reshape(len(weights), -1)
    draws = _prior_draws(kernel)

    def excess(radius: float) -> float:
        return (_Program(kernel, weights, radius).minimize(draws) * draws).sum(-1).mean() - target

    everything = float(_distances_to_point_masses(kernel, weights).max())
    if excess(0.0) <= 0:
        return 0.0
    if excess(everything) >= -1e-12 * abs(target):
        return everything
    return scipy.optimize.brentq(excess, 0.0, everything, rtol=1e-3)
