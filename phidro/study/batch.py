"""Picking experiments that differ from each other."""

from collections.abc import Callable

import torch
from torch import Tensor

_SAME_POINT = 1e-3  # decisions nearer than this share of every range count as one


class Batch:
    """Experiments picked so far: encoded decisions, and the position of each one's context if that is chosen."""

    def __init__(self) -> None:
        self.picks: list[tuple[Tensor, int | None]] = []

    def add_first_new(self, candidates: Tensor, context_scores: Callable[[Tensor], Tensor] | None) -> None:
        """Add the first candidate that makes a new experiment, in its best context not yet used with it.

        ``context_scores(x)`` is -inf for a context that must not be chosen; ``None`` leaves the context to chance.
        """
        for x in candidates:
            used = [context for taken, context in self.picks if (taken - x).abs().max() < _SAME_POINT]
            if context_scores is None:
                if not used:
                    self.picks.append((x, None))
                    return
                continue
            scores = context_scores(x).clone()
            scores[used] = -torch.inf
            if scores.max() > -torch.inf:
                self.picks.append((x, int(scores.argmax())))
                return
        raise ValueError(f"Only {len(self.picks)} distinct experiments were found; ask for fewer.")
