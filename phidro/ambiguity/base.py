"""The interface of an ambiguity set."""

from collections.abc import Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from phidro.divergences import as_numbers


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

    def worst_case(self, values: Tensor, maximize: bool = True) -> Response:
        """Return the worst expectation of ``values``, ``(..., n_contexts)``, differentiable in them."""

    def to(self, device: torch.device | str) -> Self:
        """Return the same set on another device."""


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
