"""The interface of an ambiguity set, and the φ-divergence ball."""

from collections.abc import Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from phidro.divergences import (
    Divergence,
    WorstCase,
    as_divergence,
    as_numbers,
    check_radius,
    normalize_weights,
    solve_worst_case,
)


class Response(Protocol):
    """An adversary's answer: the worst expectation, ``(...)``, and the distribution that attains it."""

    @property
    def value(self) -> Tensor: ...

    @property
    def weights(self) -> Tensor: ...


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


class PhiBall:
    """All distributions q over the contexts with D(q || weights) <= radius. Immutable.

    Args:
        contexts: ``(n_contexts, d_c)``, in the units of the model's inputs.
        divergence: A name or a ``Divergence``, as for ``worst_case``.
        radius: The size of the ball; 0 gives the plain mean.
        weights: ``(n_contexts,)``, relative, so counts are fine. Equal by default.
    """

    def __init__(
        self,
        contexts: Tensor | Sequence[Sequence[float]],
        divergence: str | Divergence,
        radius: float,
        weights: Tensor | Sequence[float] | None = None,
    ) -> None:
        self._contexts = as_contexts(contexts)
        self._divergence = as_divergence(divergence)
        self._radius = check_radius(radius)
        self._weights = normalize_weights(weights, len(self._contexts), self._contexts.device)

    @property
    def contexts(self) -> Tensor:
        """``(n_contexts, d_c)``."""
        return self._contexts

    @property
    def weights(self) -> Tensor:
        """``(n_contexts,)``, the reference distribution, in the dtype of the contexts."""
        return self._weights.to(self._contexts.dtype)

    @property
    def divergence(self) -> Divergence:
        """The divergence that measures the ball."""
        return self._divergence

    @property
    def radius(self) -> float:
        """The size of the ball."""
        return self._radius

    def worst_case(self, values: Tensor, maximize: bool = True) -> WorstCase:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``; see ``phidro.worst_case``."""
        values = check_values(values, len(self._weights))
        return solve_worst_case(values, self._weights.to(values.device), self._divergence, self._radius, maximize)

    @property
    def reachable(self) -> Tensor:
        """``(n_contexts,)``: whether each context can have weight in the ball."""
        return (self._weights > 0) | (self._divergence.reaches_zero_weights and self._radius > 0)

    def with_radius(self, radius: float) -> Self:
        """Return the ball of another size."""
        return type(self)(self._contexts, self._divergence, radius, self._weights)

    def without_unreachable(self) -> Self:
        """Return the ball on its ``reachable`` contexts alone, which gives the same worst cases."""
        kept = self.reachable
        return (
            self
            if kept.all()
            else type(self)(self._contexts[kept], self._divergence, self._radius, self._weights[kept])
        )

    def to(self, device: torch.device | str) -> Self:
        """Return the same ball on another device."""
        return type(self)(self._contexts.to(device), self._divergence, self._radius, self._weights)

    def __repr__(self) -> str:
        return f"PhiBall({len(self._contexts)} contexts, {self._divergence!r}, radius={self._radius})"


def as_contexts(contexts: Tensor | Sequence[Sequence[float]]) -> Tensor:
    """Return a private floating-point copy of a table of contexts, or say what is wrong with it."""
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
    return contexts.detach().clone()


def check_values(values: Tensor, n_contexts: int) -> Tensor:
    """Return the values as a floating-point tensor, if there is one per context."""
    values = as_numbers(values)
    if values.shape[-1:] != (n_contexts,):
        raise ValueError(
            f"values has shape {tuple(values.shape)} but there are {n_contexts} contexts; "
            "give one value per context in the last dimension."
        )
    return values
