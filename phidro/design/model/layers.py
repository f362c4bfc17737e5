"""Small networks, and the scales of their inputs. They work in float32."""

from typing import Self

import torch
from torch import Tensor, nn


def layers(inputs: int, width: int, outputs: int, hidden: int = 2) -> nn.Sequential:
    """Return a network with some hidden layers."""
    sizes = [inputs] + [width] * (hidden - 1)
    parts = [part for size in sizes for part in (nn.Linear(size, width), nn.SiLU())]
    return nn.Sequential(*parts, nn.Linear(width, outputs)).float()


class Scale(nn.Module):
    """Brings each of some columns to about the standard normal's size, and draws wild values in."""

    centre: Tensor
    spread: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(columns, dtype=torch.float64))

    def fit(self, rows: Tensor) -> Self:
        """Take the median, and the median distance of the other values from it, which wild draws do not move."""
        self.centre = rows.double().median(0).values
        distance = (rows - self.centre).abs()
        self.spread = distance.where(distance > 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        return self

    def forward(self, values: Tensor) -> Tensor:
        return 3 * ((values - self.centre) / (4 * self.spread)).asinh()

    def inverse(self, scaled: Tensor) -> Tensor:
        return self.centre + 4 * self.spread * (scaled / 3).sinh()
