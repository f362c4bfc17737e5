"""Models that can be sampled but have no density."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class Simulator:
    """Stands in for the likelihood. Every gain that is worked out from it is a lower bound.

    Args:
        sample: maps theta (n, p) and design (n, d) to n random outcomes, each a number or an array.
        runs: how many simulations an adaptive design, a policy or its evaluation learns the density from.
    """

    def __init__(self, sample: Callable[[Tensor, Tensor], Tensor], runs: int = 2**17) -> None:
        if not callable(sample):
            raise TypeError(f"sample is a {type(sample).__name__}; give a function of theta and the design.")
        if runs < 1024:
            raise ValueError(f"runs is {runs}; learning a density takes at least 1,024 simulations.")
        self.sample, self.runs = sample, runs
        self.memory: dict[str, Any] | None = None  # within a search, what one estimate leaves for the next

    def __call__(self, theta: Tensor, design: Tensor) -> NoReturn:
        raise TypeError(
            "A Simulator has no density, which this criterion needs. Use expected_information_gain, or "
            "put its random effects among the parameters theta and name the others with target=."
        )

    def remembering(self) -> "Simulator":
        """Return a copy for one search, whose estimates go on training one critic."""
        twin = Simulator(self.sample, self.runs)
        twin.memory = {}
        return twin

    @torch.no_grad()
    def outcomes(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return checked outcomes (n, ...) in float64."""
        y = torch.as_tensor(self.sample(theta.clone(), design.clone()), device=design.device).double()
        if y.shape[:1] != theta.shape[:1] or not y.numel():
            raise ValueError(
                f"The simulator made {tuple(y.shape)} of theta {tuple(theta.shape)} and design {tuple(design.shape)}; "
                "return one outcome for each row."
            )
        if (wrong := ~y.reshape(len(y), -1).isfinite().all(-1)).any():
            raise ValueError(
                f"The simulator's outcome is not finite for theta {theta[wrong][0].tolist()} and design "
                f"{design[wrong][0].tolist()}."
            )
        return y
