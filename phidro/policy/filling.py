"""Filling a batch: rank the decisions, take the first that makes a new experiment, condition on it, and repeat."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from phidro.ambiguity import Balls
from phidro.batches import best, choose, take
from phidro.kernels import ROUNDING, expanded_distances, same
from phidro.progress import counted

APART = 0.05  # of a parameter's range; nearer decisions are one choice
_SAME_PLAN = 1e-3  # a decision this near a planned one would be that experiment again
_SAME_STEP = 1e-6  # where only such decisions are left, as on a fine ladder, this is the distance that counts


class Policy(Protocol):
    """A way to choose experiments one after another. It never changes."""

    @property
    def repeats(self) -> bool:
        """Whether the best decision may be taken again, when the environment sets the contexts."""

    def rank(self, planned: Tensor) -> Tensor:
        """Return decisions, ``(S, M, d_x)``, best first. Those that would crowd the planned ones may be marked down."""

    def context_scores(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return how good each context is for an experiment at each decision, ``(S, k, n)``.

        The second result is how much each would teach. Without it, a cell is run again whenever its score is best.
        """

    def condition(self, x: Tensor, context: Tensor | None) -> "Policy":
        """Return the policy after an experiment at ``(S, 1, d_x)``, in a context of the ball, ``(S, 1)``, or in any."""


class Unfinished(NamedTuple):
    """Experiments that lack a number, encoded. The flags are by row, and the same in every study."""

    x: Tensor  # (S, U, d_x)
    contexts: Tensor  # (S, U, d_c), of which only the first ``placed`` are known
    placed: int
    failed: list[int]  # the rows that have failed and never worked
    pending: list[int]


class Finished(NamedTuple):
    """The experiments that have a result, encoded."""

    x: Tensor  # (S, N, d_x)
    contexts: Tensor  # (S, N, d_c)
    outcomes: Tensor  # (S, N), a code for each row's results, which equal ones share

    def may_vary(self) -> Tensor:
        """Return whether each row's cell could give another result.

        It cannot if its replicates agree exactly, or if those of every cell that has any do.
        """
        points = torch.cat([self.x, self.contexts], -1)
        cells = same(points, points)
        replicated, differ = cells.sum(-1) > 1, (cells & (self.outcomes[:, None] != self.outcomes[..., None])).any(-1)
        return differ.where(replicated, differ.any(-1, keepdim=True) | ~replicated.any(-1, keepdim=True))


class Picks(NamedTuple):
    """The experiments of each study. It has only the first ``found``."""

    x: Tensor  # (S, n, d_x)
    contexts: Tensor | None  # (S, n), positions among those of the ball, if they are chosen
    found: Tensor  # (S,)


def fill_decisions(n: int, policy: Policy, unfinished: Unfinished) -> Picks:
    """Return n decisions, where the environment sets the contexts. A decision may then come twice, if it must."""
    barred = unfinished.x[:, unfinished.failed + ([] if policy.repeats else unfinished.pending)]
    planned, picks = unfinished.x[:, unfinished.failed + unfinished.pending], list[Tensor]()
    for _ in counted(range(n), "Choosing experiment"):
        policy = policy.condition(picks[-1], None) if picks else policy
        ranked, taken = (
            policy.rank(torch.cat([planned, *picks], 1)),
            barred if policy.repeats else torch.cat([barred, *picks], 1),
        )
        if taken.shape[1]:  # the best that is not taken or, if all are, the best of those taken least often
            ranked = ranked[:, : 4 * taken.shape[1] + 256]
            gaps = expanded_distances(ranked, taken)
            times, nearby = ((gaps <= within**2).sum(-1) for within in (_SAME_STEP, _SAME_PLAN))
            ranked = take(ranked, nearby.add(times, alpha=taken.shape[1] + 1).argmin(-1, keepdim=True))
        picks.append(ranked[:, :1])
    return Picks(torch.cat(picks, 1), None, torch.full((len(planned),), n, device="cpu"))


def fill_cells(n: int, policy: Policy, unfinished: Unfinished, finished: Finished | None, ball: Balls) -> Picks:
    """Return n decisions with their contexts, which differ from each other and from the unfinished ones."""
    barred = [row for row in unfinished.failed + unfinished.pending if row < unfinished.placed]
    x, contexts = unfinished.x[:, barred], _positions(unfinished.contexts[:, barred], ball)
    results = None
    if finished is not None:
        positions = _positions(finished.contexts, ball)
        results = finished.x, positions, positions.masked_fill(finished.may_vary(), ball.contexts.shape[1])
    found = list[Tensor]()
    for _ in counted(range(n), "Choosing experiment"):
        policy = policy.condition(x[:, -1:], contexts[:, -1:]) if found else policy
        decision, context, exists = _new_cell(policy, (x, contexts), results, ball)
        x, contexts = torch.cat([x, decision], 1), torch.cat([contexts, context], 1)
        found.append(exists)
    return Picks(x[:, -n:], contexts[:, -n:], torch.cat(found, 1).cumprod(1).sum(1))


def _new_cell(
    policy: Policy, taken: tuple[Tensor, Tensor], results: tuple[Tensor, Tensor, Tensor] | None, ball: Balls
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best decision that has a context left in which it has not been run, with the best such context.

    A better decision is run again instead only if that would teach more, or if nothing else is left. A cell that
    cannot vary never is. ``results`` has the decisions that were run, their contexts, and those that cannot vary.
    """
    ranked = policy.rank(taken[0][:, :0])
    ranked = ranked[:, : 2 * (taken[0].shape[1] + (results[0].shape[1] if results else 0)) + 16]  # some must be left
    gaps = expanded_distances(ranked, taken[0])
    free, unrun = (
        ball.reachable[:, None] & ~_used(gaps <= each**2, taken[1], ball) for each in (_SAME_PLAN, _SAME_STEP)
    )
    free = choose(free.flatten(1).any(-1), free, unrun)
    new = again = free
    if results is not None:
        run = same(ranked, results[0])
        new, again = (free & ~_used(run, positions, ball) for positions in results[1:])
    options = torch.stack([new, again], 1)
    exists, first = options.any(-1).max(-1)
    decisions, options = take(ranked, first), options.take_along_dim(first[..., None, None], 2)[:, :, 0]
    scores, information = policy.context_scores(decisions)
    contexts = best(scores.nan_to_num().clamp(min=-1e30).where(options, -torch.inf))
    if information is None:
        repeat = exists[:, 1]
    else:
        of_new, of_repeat = information.gather(-1, contexts)[..., 0].float().unbind(1)
        repeat = ~exists[:, 0] | ((first[:, 1] < first[:, 0]) & (of_repeat > of_new))
    choice = repeat.long()[:, None]
    return take(decisions, choice), take(contexts, choice)[..., 0], exists[:, 1:]


def _used(matches: Tensor, positions: Tensor, ball: Balls) -> Tensor:
    """Return the contexts of the rows that each decision matches: ``(S, M, N)`` and ``(S, N)`` give ``(S, M, n)``."""
    n = ball.contexts.shape[1]
    used = matches.new_zeros(*matches.shape[:2], n + 1)
    return used.scatter_(2, positions[:, None].where(matches, n), True)[..., :n]


def _positions(contexts: Tensor, ball: Balls) -> Tensor:
    """Return the position of the ball's context that is each given one, up to rounding, or else their number."""
    distances, positions = expanded_distances(contexts, ball.contexts).min(-1)
    return positions.where(distances <= ROUNDING**2 * contexts.shape[-1], ball.contexts.shape[1])
