"""What a benchmark problem is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phidro.divergences import as_numbers
from phidro.space import Categorical, Parameter, Row
from phidro.study.reference import GivenReference


@dataclass(frozen=True)
class Problem:
    """A known function to maximise, and where its contexts come from.

    Attributes:
        parameters: The decision, as for ``Optimizer``.
        contexts: The context, as for ``Optimizer``.
        function: ``f(x, c)`` without noise. x is ``(..., parameters)`` and c is ``(..., contexts)``, float64, with the
            same leading shape, in their own units; a category is the position of its level.
        reference: The true distribution of the context, as for ``Optimizer``.
        series: In place of a distribution, the contexts in the order in which they occurred.
    """

    parameters: Mapping[str, Parameter]
    contexts: Mapping[str, Parameter]
    function: Callable[[Tensor, Tensor], Tensor]
    reference: GivenReference | None = None
    series: Sequence[Row] | None = None

    def __post_init__(self) -> None:
        if (self.reference is None) == (self.series is None):
            raise ValueError("A Problem needs either a reference or a series.")

    def outcomes(self, x: Tensor, contexts: Tensor) -> Tensor:
        """Return f for each row of x in each context, ``(len(x), len(contexts))``."""
        shape = (len(x), len(contexts))
        values = as_numbers(self.function(x[:, None, :].expand(*shape, -1), contexts.expand(*shape, -1)))
        if values.shape != shape or not values.isfinite().all():
            raise ValueError(f"The problem's function must give finite values of shape {shape}; got {values}.")
        return values


def as_columns(kinds: Mapping[str, Parameter], rows: Sequence[Row]) -> Tensor:
    """Return rows in the form that a problem's function takes."""
    return torch.tensor(
        [
            [
                kind.levels.index(row[name]) if isinstance(kind, Categorical) else row[name]
                for name, kind in kinds.items()
            ]
            for row in rows
        ],
        dtype=torch.float64,
    )
