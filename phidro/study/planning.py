"""Filling a batch: evenly while there is no model, and by the acquisition function once there is one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.study.batch import Batch, context_scorer
from phidro.study.belief import Belief
from phidro.study.history import ROUNDING
from phidro.study.method import by_chance
from phidro.study.surrogate import Fitter


class Unfinished(NamedTuple):
    """An experiment with no number for an outcome, encoded. ``context`` is ``None`` if it is not known."""

    x: Tensor
    context: Tensor | None
    repeatable: bool  # it failed, but the same experiment has also worked


def blind_batch(
    n: int, candidates: Tensor, unfinished: Sequence[Unfinished], ball: PhiBall | None, choose_context: bool
) -> Batch:
    """Take the candidates in turn, each in a context drawn from the reference if contexts are chosen."""
    batch = _reserving(unfinished, ball, choose_context)
    scores = context_scorer(by_chance, None, ball) if ball else None
    for _ in range(n):
        candidates = candidates.roll(-1 - batch.add_first_new(candidates, scores), 0)
    return batch


def guided_batch(
    n: int, belief: Belief, fitter: Fitter, unfinished: Sequence[Unfinished], choose_context: bool
) -> Batch:
    """Choose experiments one by one, each as if the earlier and unfinished ones had given their expected outcomes.

    An experiment whose context is not known is imagined in the one that the method would choose for it.
    """
    method, surrogate, ball, ambiguity = belief.method, belief.surrogate, belief.ball, belief.ambiguity()
    assert method.acquisition is not None
    batch = _reserving(unfinished, ball, choose_context)

    def imagine(x: Tensor, context: int | None) -> None:
        nonlocal surrogate
        if context is None:
            context = int(context_scorer(method.context, surrogate.model, ball)(x).argmax())
        surrogate = fitter.believing(surrogate, torch.cat([x, ball.contexts[context]])[None])

    if placed := [torch.cat([x, context]) for x, context, _ in unfinished if context is not None]:
        surrogate = fitter.believing(surrogate, torch.stack(placed))
    for each in unfinished:
        if each.context is None:
            imagine(each.x, None)
    while True:
        candidates = belief.ranked(method.acquisition(surrogate.model, ambiguity), surrogate)
        if not choose_context:
            taken = [x for x, _, repeatable in unfinished if not repeatable] + [x for x, _ in batch.picks]
            candidates = _near_last(candidates, taken)
        batch.add_first_new(candidates, context_scorer(method.context, surrogate.model, ball))
        if len(batch.picks) == n:
            return batch
        imagine(*batch.picks[-1])


def _reserving(unfinished: Sequence[Unfinished], ball: PhiBall | None, choose_context: bool) -> Batch:
    """Return an empty batch that will not repeat the unfinished experiments."""
    batch = Batch(choose_context)
    for x, context, repeatable in unfinished:
        if not repeatable:
            batch.reserve(x, _position(context, ball) if ball and context is not None else None)
    return batch


def _near_last(candidates: Tensor, taken: list[Tensor]) -> Tensor:
    """Move to the back those candidates that, once rounded, could be one of the decisions taken."""
    if not taken:
        return candidates
    near = torch.cdist(candidates, torch.stack(taken), p=torch.inf).amin(-1) <= 2 * ROUNDING
    return torch.cat([candidates[~near], candidates[near]])


def _position(context: Tensor, ball: PhiBall) -> int | None:
    gap, position = (ball.contexts - context).abs().amax(-1).min(0)
    return int(position) if gap <= ROUNDING else None
