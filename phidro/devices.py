"""Working on any device: whether it can be used, constants that stay on it, and sums that repeat exactly."""

from typing import Any

import torch
from torch import Tensor


def usable(device: torch.device | str) -> torch.device:
    """Return a device once it has factorised a float64 matrix, or say why it cannot be used."""
    try:
        probe = torch.ones(1, 1, dtype=torch.float64, device=device)
        torch.linalg.cholesky(probe).item()
    except Exception as error:  # torch's backends each fail in a way of their own
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"The device {device!s} cannot compute in float64 here ({cause}); use cpu.") from None
    return probe.device


class Constant:
    """Numbers that are uploaded once to each device that asks for them."""

    def __init__(self, values: Any) -> None:
        self._values, self._copies = torch.as_tensor(values, device="cpu"), dict[torch.device, Tensor]()

    def on(self, device: torch.device) -> Tensor:
        """Return them on a device. They must not be changed."""
        if device not in self._copies:
            with torch.inference_mode(False):  # an inference tensor could not enter a later gradient
                self._copies[device] = self._values.to(device, copy=True)
        return self._copies[device]


def sum_by_index(amounts: Tensor, index: Tensor, count: int) -> Tensor:
    """Return the total of the amounts, ``(..., m)``, that have each index, ``(..., count)``.

    On CUDA ``scatter_add`` adds in a different order each time. ``index_put`` sorts first, and so rounds alike.
    """
    totals, index = amounts.new_zeros(*amounts.shape[:-1], count), index.expand_as(amounts)
    if amounts.is_cpu:
        return totals.scatter_add(-1, index, amounts)
    starts = torch.arange(0, totals.numel(), count, device=amounts.device).view(*amounts.shape[:-1], 1)
    return totals.flatten().index_put(((starts + index).flatten(),), amounts.flatten(), accumulate=True).view_as(totals)
