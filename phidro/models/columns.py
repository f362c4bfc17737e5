"""Which of a model's input columns are the decision and which the context."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Columns:
    """Positions in the model's input of each column of x and of c."""

    decision: list[int]
    context: list[int]

    @classmethod
    def locate(cls, d_x: int, d_c: int, context_dims: Sequence[int] | None) -> Self:
        """Contexts are the last columns unless ``context_dims`` says otherwise; x fills the rest in order."""
        d = d_x + d_c
        if isinstance(context_dims, int):
            raise ValueError(f"context_dims must be a list of positions; give [{context_dims}].")
        dims = range(d_x, d) if context_dims is None else context_dims
        context = [int(dim) % d for dim in dims if -d <= dim < d]
        if not len(set(context)) == len(dims) == d_c:
            raise ValueError(
                f"context_dims is {list(dims)}; give {d_c} distinct positions among the model's {d} inputs, "
                "one for each column of the contexts."
            )
        return cls([dim for dim in range(d) if dim not in context], context)

    def join(self, x: Tensor, contexts: Tensor) -> Tensor:
        """Return every candidate in every context: ``(..., d_x)`` and ``(n, d_c)`` give ``(..., n, d)``."""
        joined = x.new_empty(*x.shape[:-1], len(contexts), len(self.decision) + len(self.context))
        joined[..., self.decision] = x[..., None, :]
        joined[..., self.context] = contexts
        return joined
