"""Picking experiments that differ from each other, and from those that are pending or have failed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phidro.ambiguity import PhiBall

SAME_POINT = 1e-3  # decisions nearer than this share of every range count as one


class Batch:
    """Experiments picked so far: encoded decisions, and the position of each one's context if that is chosen."""

    def __init__(self, choose_context: bool) -> None:
        self.choose_context = choose_context
        self.picks: list[tuple[Tensor, int | None]] = []
        self._taken = torch.empty(0, dtype=torch.float64)
        self._taken_contexts: list[int | None] = []

    def reserve(self, x: Tensor, context: int | None) -> None:
        """Rule out an experiment. ``context`` is ``None`` if it is unknown or is not one of those to choose from."""
        self._taken = torch.cat([self._taken, x[None].cpu()])
        self._taken_contexts.append(context)

    def add_first_new(self, candidates: Tensor, context_scores: Callable[[Tensor], Tensor] | None) -> int:
        """Add the first candidate that makes a new experiment, and return its position.

        If contexts are chosen, it gets the best one not yet used with it. ``context_scores(x)`` is -inf for a context
        that must not be chosen. If the environment sets them and every decision is taken, the least used is repeated:
        in a new context it is a new experiment.
        """
        repeats = []
        for position in range(len(candidates)):  # iterating over a tensor would first split it whole
            x = candidates[position]
            near = (self._taken.view(-1, len(x)) - x.cpu()).abs().amax(-1) < SAME_POINT
            used = [self._taken_contexts[index] for index in near.nonzero().flatten().tolist()]
            if self.choose_context and context_scores:
                scores = context_scores(x).clone()
                scores[[each for each in used if each is not None]] = -torch.inf
                if scores.max() > -torch.inf:
                    return self._add(candidates, position, int(scores.argmax()))
            elif not used:
                return self._add(candidates, position, None)
            repeats.append(len(used))
        if not self.choose_context:
            return self._add(candidates, repeats.index(min(repeats)), None)
        if not self.picks:
            raise ValueError("No new experiment was found: every one is pending or has failed.")
        raise ValueError(f"Only {len(self.picks)} distinct experiments were found; ask for fewer.")

    def _add(self, candidates: Tensor, position: int, context: int | None) -> int:
        self.picks.append((candidates[position], context))
        self.reserve(candidates[position], context)
        return position


def context_scorer(
    part: Callable[[Any, PhiBall, Tensor], Tensor], model: Any, ball: PhiBall
) -> Callable[[Tensor], Tensor]:
    """Return a method's scores of the contexts as a function of x, without those that cannot affect the worst case."""
    reached = (ball.weights > 0) | (ball.divergence.reaches_zero_weights and ball.radius > 0)
    scores = torch.no_grad()(partial(part, model, ball))
    return lambda x: scores(x).where(reached, -torch.inf)
