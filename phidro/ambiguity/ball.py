"""The interface of an ambiguity set, and the φ-divergence ball."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.ambiguity.quadrature import Range, discretize
from phidro.divergences import Divergence, WorstCase, as_divergence, as_numbers, check_radius
from phidro.divergences.solve import minimum, normalize_weights, solve_worst_case
from phidro.seeding import seeded

Matrix = Tensor | Sequence[Sequence[float]]


class Response(Protocol):
    """An adversary's answer: the worst expectation, ``(...)``, and the distribution that attains it."""

    @property
    def value(self) -> Tensor: ...

    @property
    def weights(self) -> Tensor: ...


@dataclass(frozen=True)
class Reweighting:
    """The worst expectation, ``(...)``, and its gradient: the distribution that attains it, ``(..., n_contexts)``."""

    value: Tensor
    weights: Tensor


class AmbiguitySet(Protocol):
    """An immutable set of distributions over finitely many contexts."""

    @property
    def contexts(self) -> Tensor:
        """``(n_contexts, d_c)``."""

    @property
    def weights(self) -> Tensor:
        """``(n_contexts,)``, the reference distribution."""

    @property
    def reachable(self) -> Tensor:
        """``(n_contexts,)``: whether each context can have weight in the set."""

    def worst_case(self, values: Tensor, maximize: bool = True) -> Response:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``, differentiable in them."""

    def with_radius(self, radius: float) -> Self:
        """Return the set of another size."""

    def to(self, device: torch.device | str) -> Self:
        """Return the same set on another device."""


def reachable(ball: AmbiguitySet) -> Tensor:
    """Return whether each context can have weight. In a set that does not say, all can."""
    return getattr(ball, "reachable", torch.ones_like(ball.weights, dtype=torch.bool))


def worst_weights(ball: Any, values: Tensor) -> Tensor:
    """Return the distribution that gives the least expectation of the values, differentiable in them."""
    if type(ball).__module__.startswith(__package__):  # a subclass may solve another way
        return ball._worst_weights(values)
    return ByDifferences.apply(values, lambda moved: ball.worst_case(moved).weights)


class ByDifferences(torch.autograd.Function):
    """The worst-case weights of a set that has no formula for their derivative.

    They are a gradient, so their Jacobian is symmetric, and its product with a vector takes one more solve.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.solve, weights = solve, solve(values)
        ctx.save_for_backward(values, weights)
        return weights

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values, weights = (each.detach() for each in ctx.saved_tensors)
        if not upstream.any():
            return upstream, None
        centred, direction = (each.double() - each.double().mean(-1, keepdim=True) for each in (values, upstream))
        # 1e-3 is the root of the accuracy of a cone solver.
        step = 1e-3 * centred.abs().amax(-1, keepdim=True) / direction.abs().amax(-1, keepdim=True)
        usable = (step > 0) & step.isfinite()
        step = step.where(usable, 1.0)
        moved = ctx.solve((centred + step * direction).detach())
        return torch.where(usable, (moved - weights) / step, 0.0).to(values.dtype), None


class Ball(ABC):
    """The contexts, the reference distribution and the radius of an ambiguity set, checked and copied."""

    def __init__(self, contexts: Matrix, radius: float, weights: Tensor | Sequence[float] | None) -> None:
        contexts = as_numbers(contexts)
        if contexts.numel() == 0:
            raise ValueError("There are no contexts; give at least one, with at least one column.")
        if contexts.ndim != 2:
            raise ValueError(
                f"contexts has shape {tuple(contexts.shape)}; give one row per context, (n_contexts, d_c). "
                "For a single context variable use contexts.unsqueeze(-1)."
            )
        if not contexts.isfinite().all():
            raise ValueError("contexts has a NaN or infinite entry; give finite numbers.")
        self._contexts, self._radius = contexts.detach().clone(), check_radius(radius)
        self._weights = normalize_weights(weights, len(contexts), contexts.device)

    @property
    def contexts(self) -> Tensor:
        """``(n_contexts, d_c)``."""
        return self._contexts

    @property
    def weights(self) -> Tensor:
        """``(n_contexts,)``, the reference distribution, in the dtype of the contexts."""
        return self._weights.to(self._contexts.dtype)

    @property
    def radius(self) -> float:
        """The size of the ball."""
        return self._radius

    @abstractmethod
    def worst_case(self, values: Tensor, maximize: bool = True) -> Response: ...

    @abstractmethod
    def with_radius(self, radius: float) -> Self: ...

    @abstractmethod
    def to(self, device: torch.device | str) -> Self: ...

    @property
    def reachable(self) -> Tensor:
        """``(n_contexts,)``: whether each context can have weight in the ball."""
        return (self._weights > 0) | (self._radius > 0)

    @abstractmethod
    def _worst_weights(self, values: Tensor) -> Tensor:
        """See ``worst_weights``."""

    def _checked(self, values: Tensor) -> Tensor:
        if (values := as_numbers(values)).shape[-1:] != self._weights.shape:
            raise ValueError(
                f"values has shape {tuple(values.shape)} but there are {len(self._weights)} contexts; "
                "give one value per context in the last dimension."
            )
        return values


class PhiBall(Ball):
    """All distributions q over the contexts with D(q || weights) <= radius. Immutable.

    Args:
        contexts: ``(n_contexts, d_c)``, in the units of the model's inputs.
        divergence: A name or a ``Divergence``, as for ``worst_case``.
        radius: The size of the ball; 0 gives the plain mean.
        weights: ``(n_contexts,)``, relative, so counts are fine. Equal by default.
    """

    def __init__(
        self,
        contexts: Matrix,
        divergence: str | Divergence,
        radius: float,
        weights: Tensor | Sequence[float] | None = None,
    ) -> None:
        self._divergence = as_divergence(divergence)
        super().__init__(contexts, check_radius(radius, self._divergence), weights)

    @classmethod
    def from_distribution(
        cls,
        distribution: Distribution,
        divergence: str | Divergence,
        radius: float,
        bounds: Matrix | None = None,
        n_contexts: int = 256,
        seed: int = 0,
    ) -> Self:
        """Return the ball around a distribution, on weighted contexts that reach into its tails.

        Args:
            distribution: Of ``d_c`` numbers. The contexts have the device and the floating-point type of its draws.
            divergence: A name or a ``Divergence``, as for ``worst_case``.
            radius: The size of the ball; 0 gives the plain mean.
            bounds: ``2 x d_c``, the lower and upper ends of each context. Probability beyond them goes on them.
                A tail also ends where its probability falls to 1e-15.
            n_contexts: About how many contexts stand for the distribution.
            seed: The same seed gives the same contexts.
        """
        if not isinstance(distribution, Distribution):
            raise TypeError(f"distribution is a {type(distribution).__name__}; give a torch Distribution.")
        if not (isinstance(n_contexts, Integral) and n_contexts >= 1):
            raise ValueError(f"n_contexts must be a whole number >= 1, got {n_contexts!r}.")
        with seeded(seed):
            example = as_numbers(distribution.sample())
        width = example.numel()
        bounds = as_numbers([[-torch.inf] * width, [torch.inf] * width] if bounds is None else bounds)
        if bounds.shape != (2, width) or not (bounds[0] <= bounds[1]).all():
            raise ValueError(f"bounds is {bounds.tolist()}; give a row of lower and a row of upper ends, 2 x {width}.")
        ranges = [Range(f"context {j}", *ends) for j, ends in enumerate(bounds.T.tolist())]
        contexts, weights = discretize([distribution], ranges, n_contexts, seed)
        return cls(contexts.to(example), divergence, radius, weights)

    @property
    def divergence(self) -> Divergence:
        """The divergence that measures the ball."""
        return self._divergence

    def worst_case(self, values: Tensor, maximize: bool = True) -> WorstCase:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``; see ``phidro.worst_case``."""
        values = self._checked(values)
        return solve_worst_case(values, self._weights.to(values.device), self._divergence, self._radius, maximize)

    def _worst_weights(self, values: Tensor) -> Tensor:
        return minimum(self._checked(values), self._weights.to(values.device), self._divergence, self._radius)[1]

    @property
    def reachable(self) -> Tensor:
        """``(n_contexts,)``: whether each context can have weight in the ball."""
        return (self._weights > 0) | (self._divergence.reaches_zero_weights and self._radius > 0)

    def with_radius(self, radius: float) -> Self:
        """Return the ball of another size."""
        return type(self)(self._contexts, self._divergence, radius, self._weights)

    def to(self, device: torch.device | str) -> Self:
        """Return the same ball on another device."""
        return type(self)(self._contexts.to(device), self._divergence, self._radius, self._weights)

    def __repr__(self) -> str:
        return f"PhiBall({len(self._contexts)} contexts, {self._divergence!r}, radius={self._radius})"
