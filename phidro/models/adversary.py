"""From samples of the outcomes in every context to robust values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.gp import Layout


@dataclass(frozen=True)
class Adversary:
    """Selects outputs, applies a posterior transform, and then takes the worst case of each result on its own."""

    ball: AmbiguitySet
    layout: Layout
    repeats: list[int] | None  # each of the ball's contexts' position among the layout's, if some are the same
    maximize: tuple[bool, ...]  # for each output of the model
    outputs: list[int] | None
    transform: PosteriorTransform | None

    def __call__(self, outcomes: Tensor, x: Tensor) -> Tensor:
        """``(..., B, E, q, n, m)`` at the points ``(B, q, d_x)`` gives ``(..., B, E, q, m')``."""
        maximize = self.maximize
        if self.outputs is not None:
            outcomes, maximize = outcomes[..., self.outputs], tuple(maximize[output] for output in self.outputs)
        if self.transform is not None:
            outcomes = transformed(self.transform, outcomes, self.layout.join(x[:, None]))
            maximize = (not _is_total_cost(self.transform, maximize),) * outcomes.shape[-1]
        if self.repeats is not None:
            outcomes = outcomes[..., self.repeats, :]
        worst = [
            self.ball.worst_case(each, flag).value for each, flag in zip(outcomes.unbind(-1), maximize, strict=True)
        ]
        return torch.stack(worst, dim=-1)


def transformed(transform: PosteriorTransform, outcomes: Tensor, points: Tensor) -> Tensor:
    """Apply a posterior transform to samples ``(..., q, n, m)`` at the points ``(..., q, n, d)``."""
    flat, dtype = outcomes.flatten(-3, -2), points.dtype
    if type(transform) is ScalarizedPosteriorTransform:  # whose weights are often left in float32
        transform, dtype = ScalarizedPosteriorTransform(transform.weights.to(flat), transform.offset), flat.dtype
    values = transform.evaluate(Y=flat.to(dtype), X=points.flatten(-3, -2))
    if values.shape[: flat.ndim - 1] != flat.shape[:-1]:
        raise UnsupportedError(
            f"{type(transform).__name__} mixes different points; give a posterior transform whose evaluate() maps "
            "the outputs at each point on their own."
        )
    return values.reshape(*outcomes.shape[:-1], -1)


def _is_total_cost(transform: PosteriorTransform, maximize: tuple[bool, ...]) -> bool:
    """BoTorch maximises what a transform returns. Only a positive sum of minimised outputs is surely minimised."""
    if not isinstance(transform, ScalarizedPosteriorTransform):
        return False
    weights = transform.weights.tolist()
    return all(weight > 0 and not flag for weight, flag in zip(weights, maximize, strict=True) if weight != 0)


def check_directions(maximize: bool | Sequence[bool], n_outputs: int) -> tuple[bool, ...]:
    """Return one flag per output, or say what is wrong with those given."""
    flags = np.atleast_1d(maximize.cpu() if isinstance(maximize, Tensor) else maximize)
    if flags.dtype != bool or flags.shape != (n_outputs,):
        raise ValueError(
            f"maximize is {maximize!r}; give one True or False for each of the {n_outputs} outputs: True where large "
            "values are good, False for a cost or a constraint <= 0."
        )
    return tuple(flags.tolist())
