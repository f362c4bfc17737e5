"""Models that can be sampled but have no density."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class Simulator:
    """Stands in for the likelihood in `expected_information_gain` and `optimize_design`, which give a lower bound.

    Args:
        sample: maps theta (n, p) and design (n, d) to n random outcomes, each a number or an array.
    """

    def __init__(self, sample: Callable[[Tensor, Tensor], Tensor]) -> None:
        if not callable(sample):
            raise TypeError(f"sample is a {type(sample).__name__}; give a function of theta and the design.")
        self.sample = sample
        self.memory: dict[str, Any] | None = None  # within a search, what one estimate leaves for the next

    def __call__(self, theta: Tensor, design: Tensor) -> NoReturn:
        raise TypeError(
            "A Simulator has no density, so only expected_information_gain and optimize_design take one. For the rest, "
            "put its random effects among the parameters theta and name the others with target=."
        )

    def remembering(self) -> "Simulator":
        """Return a copy for one search, whose estimates go on training one critic."""
        twin = Simulator(self.sample)
        twin.memory = {}
        return twin

    @torch.no_grad()
    def outcomes(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return checked outcomes (n, size) in float64."""
        y = torch.as_tensor(self.sample(theta.clone(), design.clone()), device=design.device).double()
        if y.shape[:1] != theta.shape[:1] or not y.numel():
            raise ValueError(
                f"The simulator made {tuple(y.shape)} of theta {tuple(theta.shape)} and design {tuple(design.shape)}; "
                "return one outcome for each row."
            )
        if (wrong := ~(y := y.reshape(len(y), -1)).isfinite().all(-1)).any():
            raise ValueError(
                f"The simulator's outcome is not finite for theta {theta[wrong][0].tolist()} and design "
                f"{design[wrong][0].tolist()}."
            )
        return y
