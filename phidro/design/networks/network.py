"""What the two kinds of network share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic

from torch import Tensor, nn

from phidro.design.sequential.rollouts import History, Policy, Summary


class Network(nn.Module, ABC, Generic[Summary]):
    """Keeps a summary of each of r histories, and maps it to the logits of the next design's place in its box."""

    bounds: Tensor  # (2, d)
    centre: Tensor  # a typical outcome

    def __init__(self, bounds: Tensor, centre: Tensor, steps: int, width: int) -> None:
        super().__init__()
        self.steps, self.width = steps, width
        self.register_buffer("bounds", bounds)
        self.register_buffer("centre", centre)

    @abstractmethod
    def begin(self, rollouts: int) -> Summary:
        """Return the summary of empty histories."""

    @abstractmethod
    def observe(self, summary: Summary, history: History) -> Summary:
        """Return the summary of histories, from that of all but their last experiments."""

    @abstractmethod
    def logits(self, summary: Summary, step: int) -> Tensor:
        """Return (r, d)."""

    def decide(self, summary: Summary, step: int) -> Tensor:
        """Return the designs (r, d) that follow so many experiments."""
        if step >= self.steps:
            raise ValueError(f"This policy was trained for {self.steps} experiments, but step {step + 1} needs one.")
        return self.in_box(self.logits(summary, step))

    def in_box(self, logits: Tensor) -> Tensor:
        lower, upper = self.bounds.unbind()
        return lower.lerp(upper, logits.to(lower.dtype).sigmoid())

    def player(self, rollouts: int, decide: Callable[[Summary, int], Tensor] | None = None) -> Policy:
        """Return a policy of whole batches. Training gives its own way to `decide`."""
        summary = self.begin(rollouts)

        def play(history: History) -> Tensor:
            nonlocal summary
            summary = self.observe(summary, history) if history else summary
            return (decide or self.decide)(summary, len(history))

        return play
