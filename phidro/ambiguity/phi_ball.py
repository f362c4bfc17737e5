"""The φ-divergence ball."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from phidro.ambiguity.base import as_contexts, check_values
from phidro.divergences import Divergence, WorstCase, as_divergence, check_radius, normalize_weights, solve_worst_case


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

    def to(self, device: torch.device | str) -> Self:
        """Return the same ball on another device."""
        return type(self)(self._contexts.to(device), self._divergence, self._radius, self._weights)

    def __repr__(self) -> str:
        return f"PhiBall({len(self._contexts)} contexts, {self._divergence!r}, radius={self._radius})"
