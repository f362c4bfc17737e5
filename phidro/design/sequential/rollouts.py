"""Policies, which map a history to a design, and simulated runs of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.model.likelihood import DesignModel, fitting
from phidro.distributions import defined_by


class Observation(NamedTuple):
    """One experiment: its design (d,) and what was seen."""

    design: Tensor
    outcome: Tensor

    def like(self, design: Tensor, outcome: Tensor) -> "Observation":
        """Return another experiment, given as tensors, lists or numbers, in the form of this one."""
        return Observation(_like(self.design, design, "design"), _like(self.outcome, outcome, "outcome"))


History = tuple[Observation, ...]
"""The experiments so far, oldest first."""

Policy = Callable[[History], Tensor]
"""Maps the pairs of design and outcome so far to the next design (d,)."""

Summary = TypeVar("Summary")
"""What a policy keeps of the histories of a batch."""


class BatchPolicy(ABC):
    """A policy that can also play many rollouts at once, which `evaluate_policy` then does."""

    most_rollouts: int = 4096
    """How many are played at once."""

    @abstractmethod
    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the next design (d,) after pairs of design and outcome."""

    @abstractmethod
    def start(self, rollouts: int) -> Policy:
        """Return a policy whose histories and designs have a first axis of rollouts.

        It is called once for each step, in order, so it may remember what it has worked out.
        """


class Trail(Generic[Summary]):
    """The summary after each step of the latest history, so that a history that grows by a step costs one update."""

    def __init__(self, first: Summary) -> None:
        self.summaries, self._given, self._history = [first], list[list](), list[Observation]()

    def follow(
        self,
        history: Sequence[tuple[Tensor, Tensor]],
        check: Callable[[Tensor, Tensor], Observation],
        update: Callable[[Summary, History], Summary],
    ) -> Summary:
        """Return the summary of pairs of design and outcome. `update` gets them checked, as a batch of one."""
        for step, pair in enumerate(history):
            given = [
                (part if type(part) is Tensor else torch.as_tensor(part, dtype=torch.float64)).tolist() for part in pair
            ]
            if self._given[step : step + 1] != [given]:
                longer = [*self._history[:step], Observation(*(part[None] for part in check(*pair)))]
                self.summaries[step + 1 :] = [update(self.summaries[step], tuple(longer))]
                self._given[step:], self._history = [given], longer
        return self.summaries[len(history)]


@dataclass(frozen=True)
class _Blind(BatchPolicy):
    designs: Callable[[int, int], Tensor]  # from the step and the number of rollouts

    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        return self.designs(len(history), 1)[0]

    def start(self, rollouts: int) -> Policy:
        return lambda history: self.designs(len(history), rollouts)


def fixed_policy(designs: Tensor) -> Policy:
    """Return the policy that runs designs (steps, d) in order, whatever the outcomes."""

    def of_step(step: int, rollouts: int) -> Tensor:
        if step >= len(designs):
            raise ValueError(f"This fixed policy has {len(designs)} designs, but step {step + 1} needs one.")
        design = designs[step]  # a list is left as one, since the model decides its dtype
        return design.expand(rollouts, *design.shape) if isinstance(design, Tensor) else [design] * rollouts

    return _Blind(of_step)


def random_policy(designs: Distribution) -> Policy:
    """Return the policy that draws each design (d,) afresh. Within `evaluate_policy`, that seed governs the draws."""
    shape = designs.batch_shape + designs.event_shape or (1,)
    return _Blind(lambda step, rollouts: designs.sample(torch.Size([rollouts])).reshape(rollouts, *shape))


def plays_batches(policy: Policy) -> TypeGuard[BatchPolicy]:
    """Whether a policy has a `start`, and no subclass has changed its `__call__` since."""
    return isinstance(policy, BatchPolicy) and issubclass(defined_by(policy, "start"), defined_by(policy, "__call__"))


def roll_out(model: DesignModel, policy: Policy, truths: Tensor, steps: int) -> History:
    """Play a policy of whole batches against parameters (r, p). Outcomes carry the designs' gradients if they can."""
    history: History = ()
    for _ in range(steps):
        designs = model.as_design(policy(history), "The policy's design")
        if designs.shape[:-1] != truths.shape[:1]:
            raise ValueError(f"The policy returned shape {tuple(designs.shape[1:])}; it must return one design (d,).")
        history += (Observation(designs.clone(), model.draw(truths, designs)),)
    return history


def alone(policy: Policy) -> Policy:
    """Return a function of one history as a policy of a batch of one."""

    def decide(history: History) -> Tensor:
        design = policy(select(history, 0))
        return design[None] if isinstance(design, Tensor) else [design]  # type: ignore[return-value]

    return decide


def select(history: History, rows: Tensor | int) -> History:
    """Return the histories of some rollouts."""
    return tuple(Observation(design[rows], outcome[rows]) for design, outcome in history)


def log_likelihoods(model: DesignModel, history: History, theta: Tensor) -> Tensor:
    """Return (steps, r, n): the log-likelihood of each outcome of r histories, for their own parameters (r, n, p)."""
    designs, outcomes = (torch.stack(part).unsqueeze(2) for part in zip(*history, strict=True))
    width = outcomes[:, 0].numel()
    rows, columns = fitting(width * theta.shape[1], outcomes), fitting(width, outcomes)
    blocks = zip(outcomes.split(rows, 1), theta.split(rows), designs.split(rows, 1), strict=True)
    return torch.cat(
        [
            torch.cat([model.log_likelihood(y, part[None], x) for part in its.split(columns, 1)], 2)
            for y, its, x in blocks
        ],
        1,
    )


def _like(example: Tensor, given: Tensor, name: str) -> Tensor:
    """Return a copy of a design or outcome with the example's shape, dtype and device, or say why it cannot be."""
    value = torch.as_tensor(given, dtype=torch.float64, device=example.device).detach()
    if value.shape != example.shape and value.squeeze().shape not in (example.squeeze().shape, (example.numel(),)):
        raise ValueError(f"The {name} has shape {tuple(value.shape)}, but this model's have {tuple(example.shape)}.")
    if not math.isfinite(value.sum()):
        raise ValueError(f"The {name} {value.tolist()} is not finite; leave out an experiment that failed.")
    if not example.is_floating_point() and (value != value.round()).any():
        raise ValueError(f"The {name} {value.tolist()} is impossible: this model's are whole numbers.")
    return value.to(example.dtype, copy=True).reshape(example.shape)
