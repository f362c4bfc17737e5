"""Filling a batch: rank the decisions, take the first that makes a new experiment, condition on it, and repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.study.belief import SAME_POINT, Belief
from phidro.study.history import ROUNDING
from phidro.study.method import by_chance


class Pick(NamedTuple):
    """An encoded decision, and the position of its context among the ball's, if it has one there."""

    x: Tensor
    context: int | None


class Unfinished(NamedTuple):
    """An experiment with no number for an outcome, encoded. ``context`` is ``None`` if it is not known."""

    x: Tensor
    context: Tensor | None
    repeatable: bool  # it failed, but the same experiment has also worked


class Rule(Protocol):
    """A way to choose experiments one after another. It never changes."""

    def rank(self, crowded: list[Tensor]) -> Tensor:
        """Return decisions, best first. Those that would crowd the given ones may be put last."""

    def context_scores(self, x: Tensor) -> Tensor:
        """Return how good each context is for an experiment at x."""

    def condition(self, pick: Pick) -> Self:
        """Return the rule for the next experiment."""


@dataclass(frozen=True)
class SpaceFilling:
    """Takes the candidates in turn, each in a context drawn from the reference if contexts are chosen."""

    candidates: Tensor
    ball: AmbiguitySet | None

    def rank(self, crowded: list[Tensor]) -> Tensor:
        return self.candidates

    def context_scores(self, x: Tensor) -> Tensor:
        assert self.ball is not None
        return by_chance(None, self.ball, x)

    def condition(self, pick: Pick) -> Self:
        position = int((self.candidates == pick.x).all(-1).int().argmax())
        return replace(self, candidates=self.candidates.roll(-1 - position, 0))


@dataclass(frozen=True)
class Guided:
    """Takes x by the acquisition function and then c, as if the earlier experiments had turned out as expected."""

    belief: Belief
    ambiguity: AmbiguitySet

    @classmethod
    def after(cls, unfinished: Sequence[Unfinished], belief: Belief) -> Self:
        """Return the rule that allows for pending and failed experiments."""
        placed = [torch.cat([x, context]) for x, context, _ in unfinished if context is not None]
        rule = cls(belief.fantasize(torch.stack(placed)) if placed else belief, belief.ambiguity())
        for x, context, _ in unfinished:
            rule = rule.condition(Pick(x, None)) if context is None else rule
        return rule

    def rank(self, crowded: list[Tensor]) -> Tensor:
        acquisition = self.belief.method.acquisition
        assert acquisition is not None
        candidates = self.belief.rank(acquisition(self.belief.model, self.ambiguity))
        if not crowded:
            return candidates
        near = torch.cdist(candidates, torch.stack(crowded), p=torch.inf).amin(-1) <= 2 * ROUNDING  # once rounded
        return torch.cat([candidates[~near], candidates[near]])

    @torch.no_grad()
    def context_scores(self, x: Tensor) -> Tensor:
        return self.belief.method.context(self.belief.model, self.belief.ball, x)

    def condition(self, pick: Pick) -> Self:
        """An experiment whose context is not known is imagined in the one that the method would choose for it."""
        ball, (x, context) = self.belief.ball, pick
        if context is None:
            context = int(self.context_scores(x).where(ball.reachable, -torch.inf).argmax())
        return replace(self, belief=self.belief.fantasize(torch.cat([x, ball.contexts[context]])[None]))


def fill_batch(n: int, rule: Rule, unfinished: Sequence[Unfinished], ball: AmbiguitySet | None) -> list[Pick]:
    """Return n experiments that differ from each other and from the unfinished ones.

    ``ball`` holds the contexts to choose from; it is ``None`` if the environment sets them.
    """
    taken = [Pick(x, _position(context, ball)) for x, context, repeatable in unfinished if not repeatable]
    picks: list[Pick] = []
    while len(picks) < n:
        if picks:
            rule = rule.condition(picks[-1])
        pick = _first_new(rule, [*taken, *picks], ball)
        if pick is None and picks:
            raise ValueError(f"Only {len(picks)} distinct experiments were found; ask for fewer.")
        if pick is None:
            raise ValueError("No new experiment was found: every one is pending or has failed.")
        picks.append(pick)
    return picks


def _first_new(rule: Rule, taken: list[Pick], ball: AmbiguitySet | None) -> Pick | None:
    """Return the best decision that makes a new experiment, with the best context not yet used with it.

    If the environment sets the contexts and every decision is taken, the least used is repeated: in a new context it
    is a new experiment.
    """
    decisions, repeats = [pick.x for pick in taken], []
    candidates = rule.rank(decisions if ball is None else [])
    tried = torch.stack([x.to(candidates) for x in decisions]) if taken else candidates[:0]
    for position in range(len(candidates)):  # iterating over a tensor would first split it whole
        x = candidates[position]
        used = [taken[i].context for i in ((tried - x).abs().amax(-1) < SAME_POINT).nonzero().flatten().tolist()]
        if ball is not None:
            scores = rule.context_scores(x).where(ball.reachable, -torch.inf)
            scores[[context for context in used if context is not None]] = -torch.inf
            if scores.max() > -torch.inf:
                return Pick(x, int(scores.argmax()))
        elif not used:
            return Pick(x, None)
        repeats.append(len(used))
    return Pick(candidates[repeats.index(min(repeats))], None) if ball is None else None


def _position(context: Tensor | None, ball: AmbiguitySet | None) -> int | None:
    if context is None or ball is None:
        return None
    gap, position = (ball.contexts - context).abs().amax(-1).min(0)
    return int(position) if gap <= ROUNDING else None
