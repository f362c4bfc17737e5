"""The interface of an ambiguity set."""

from typing import Protocol, Self

import torch
from torch import Tensor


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
