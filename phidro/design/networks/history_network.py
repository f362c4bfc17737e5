"""A network that reads the history itself, and so needs no model once it is trained."""

import torch
from torch import Tensor, nn

from phidro.design.model.layers import layers
from phidro.design.networks.network import Network
from phidro.design.sequential.rollouts import History

_MEMORY = 32  # numbers that stand for a history


class HistoryNetwork(Network[Tensor]):
    """A static plan, and a correction that depends on the sum of the experiments' codes. It starts with none.

    The order of the experiments says nothing about theta, so it is left out.
    """

    spread: Tensor

    def __init__(self, bounds: Tensor, centre: Tensor, spread: Tensor, steps: int, width: int) -> None:
        """`centre` and `spread` have the shape of an outcome, and give its scale."""
        super().__init__(bounds, centre, steps, width)
        d = bounds.shape[1]
        self.register_buffer("spread", spread)
        self.plan = nn.Parameter(torch.zeros(steps, d, dtype=torch.float32))
        self.encoder, self.decoder = layers(d + centre.numel(), width, _MEMORY), layers(_MEMORY + 1, width, d)
        for weights in self.decoder[-1].parameters():
            nn.init.zeros_(weights)
        self.to(bounds.device)

    def begin(self, rollouts: int) -> Tensor:
        return self.plan.new_zeros(rollouts, _MEMORY)

    def observe(self, summary: Tensor, history: History) -> Tensor:
        (designs, outcomes), (lower, upper) = history[-1], self.bounds
        unit = (2 * designs - lower - upper) / (upper - lower).clamp(min=1e-30)
        seen = ((outcomes - self.centre) / self.spread).asinh().reshape(len(designs), -1)
        return summary + self.encoder(torch.cat([2 * unit, seen], -1).float())

    def logits(self, summary: Tensor, step: int) -> Tensor:
        progress = torch.full_like(summary[:, :1], 4 * step / self.steps - 2)
        return self.plan[step] + self.decoder(torch.cat([summary, progress], -1))
