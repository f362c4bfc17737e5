"""A small network from a history to the next design."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, nn

from phidro.design.estimators.variational import layers
from phidro.design.sequential.rollouts import BatchPolicy, History, Observation, Policy

_FORMAT = 1
_MEMORY = 32  # numbers that stand for a history


class NetworkPolicy(BatchPolicy):
    """What `train_policy` returns. Each experiment is encoded, and the sum of the codes decides the next design.

    The order of the experiments says nothing about theta, so it is left out.
    """

    def __init__(self, bounds: Tensor, centre: Tensor, spread: Tensor, steps: int, width: int) -> None:
        """`centre` and `spread` have the shape of an outcome, and give its scale."""
        self.bounds, self.centre, self.spread, self.steps, self.width = bounds, centre, spread, steps, width
        d = bounds.shape[1]
        parts = {"encoder": layers(d + centre.numel(), width, _MEMORY), "decoder": layers(_MEMORY + 1, width, d)}
        self.network = nn.ModuleDict(parts).to(bounds.device, torch.float32)

    @torch.no_grad()
    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        memory = self.bounds.new_zeros(1, _MEMORY, dtype=torch.float32)
        if history:
            rows = partial(torch.as_tensor, dtype=torch.float64, device=self.bounds.device)
            given = (torch.stack([rows(each).flatten() for each in part]) for part in zip(*history, strict=True))
            example = Observation(*(part.flatten().expand(len(history), -1) for part in (self.bounds[0], self.centre)))
            designs, outcomes = example.like(*given)
            memory = self._encode(designs, outcomes.view(-1, *self.centre.shape)).sum(0, keepdim=True)
        return self._in_box(self._logits(memory, len(history)))[0]

    def start(self, rollouts: int, nudge: Callable[[Tensor], Tensor] = torch.positive) -> Policy:
        """In training, `nudge` changes the logits of the designs."""
        memory = self.bounds.new_zeros(rollouts, _MEMORY, dtype=torch.float32)

        def decide(history: History) -> Tensor:
            nonlocal memory
            memory = memory + self._encode(*history[-1]) if history else memory
            return self._in_box(nudge(self._logits(memory, len(history))))

        return decide

    def save(self, path: Path | str) -> None:
        """Write the policy as a NumPy archive of plain arrays, which runs no code when it is loaded."""
        tensors = {"bounds": self.bounds, "centre": self.centre, "spread": self.spread, **self.network.state_dict()}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        with open(path, "wb") as file:
            np.savez(file, format=_FORMAT, steps=self.steps, width=self.width, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path | str, device: torch.device | str = "cpu") -> Self:
        """Read what `save` wrote."""
        try:
            with np.load(path, allow_pickle=False) as archive:
                saved = {name: torch.as_tensor(array, device=device) for name, array in archive.items()}
            if (version := int(saved.pop("format"))) != _FORMAT:
                raise ValueError(f"it has format {version}, which needs a later phidro")
            bounds, centre, spread, steps, width = map(saved.pop, ("bounds", "centre", "spread", "steps", "width"))
            with torch.random.fork_rng([]):
                policy = cls(bounds, centre, spread, int(steps), int(width))
            policy.network.load_state_dict(saved)
        except (ValueError, KeyError, TypeError, RuntimeError, EOFError, BadZipFile) as error:
            raise ValueError(f"{path} is not a saved policy that can be read: {error}") from None
        return policy

    def _encode(self, designs: Tensor, outcomes: Tensor) -> Tensor:
        lower, upper = self.bounds
        unit = (2 * designs - lower - upper) / (upper - lower).clamp(min=1e-30)
        seen = ((outcomes - self.centre) / self.spread).asinh().reshape(len(designs), -1)
        return self.network["encoder"](torch.cat([2 * unit, seen], -1).float())

    def _logits(self, memory: Tensor, step: int) -> Tensor:
        if step >= self.steps:
            raise ValueError(f"This policy was trained for {self.steps} experiments, but step {step + 1} needs one.")
        progress = torch.full_like(memory[:, :1], 4 * step / self.steps - 2)
        return self.network["decoder"](torch.cat([memory, progress], -1))

    def _in_box(self, logits: Tensor) -> Tensor:
        return torch.lerp(*self.bounds, logits.to(self.bounds).sigmoid())  # type: ignore[call-overload]
