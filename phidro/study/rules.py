"""Filling a batch: rank the decisions, take the first that makes a new experiment, condition on it, and repeat."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from phidro.ambiguity import AmbiguitySet
from phidro.kernels import squared_distances
from phidro.progress import counted
from phidro.space import Domain, Row
from phidro.study.history import FAILED, ROUNDING, Ledger
from phidro.study.method import by_chance

APART = 0.05  # of a parameter's range; nearer decisions are one choice
SAME_POINT = 1e-3  # decisions nearer than this share of every range count as one


class ExhaustedError(ValueError):
    """Fewer experiments are left than were asked for: only ``found``."""

    def __init__(self, found: int) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        if self.found:
            return f"Only {self.found} distinct experiments were found; ask for fewer."
        return "No new experiment was found: every one is pending or has failed, or is known exactly."


class Pick(NamedTuple):
    """An encoded decision, and the position of its context among the ball's, if it has one there."""

    x: Tensor
    context: int | None


class Unfinished(NamedTuple):
    """An experiment that lacks a number, encoded. ``context`` is ``None`` if it is not known."""

    x: Tensor
    context: Tensor | None
    state: str  # "pending", "failed" or "has also worked"

    @classmethod
    def among(cls, ledger: Ledger, device: torch.device) -> list[Self]:
        """Return the failed rows, the pending ones, and those that await some of their outcomes."""
        worked = {tuple(map(row.get, ledger.planned)) for row in ledger.finished} if ledger.failed else set()
        rows, experiments = ledger.failed + ledger.pending + ledger.awaiting, []
        for row, x in zip(rows, ledger.decisions.encode(rows).to(device), strict=True):
            context, again = ledger.encoded_context(row), tuple(map(row.get, ledger.planned)) in worked
            state = "pending" if ledger.state(row) != FAILED else "has also worked" if again else FAILED
            experiments.append(cls(x, None if context is None else context.to(device), state))
        return experiments


# By decision, the contexts in which it has a result, and whether another run there could give another one.
Finished = Mapping[tuple[float, ...], Mapping[int, bool]]


def _key(point: list[float]) -> tuple[float, ...]:
    return tuple(round(number, 12) for number in point)


def finished_cells(ledger: Ledger, contexts: list[Row], exact_only: bool) -> Finished:
    """A cell cannot vary if its replicates agree exactly, or if those of every cell that has any do."""
    rows, cells = ledger.finished, defaultdict(list)
    places = {tuple(context): place for place, context in enumerate(ledger.contexts.encode(contexts).tolist())}
    encoded = (space.encode(rows).tolist() for space in (ledger.decisions, ledger.contexts))
    for row, x, context in zip(rows, *encoded, strict=True):
        if tuple(context) in places:
            cells[_key(x), places[tuple(context)]].append(tuple(map(row.get, ledger.outcomes)))
    differ = {cell: len(set(outcomes)) > 1 for cell, outcomes in cells.items() if len(outcomes) > 1}
    noisy, finished = any(differ.values()) or not differ, defaultdict[tuple, dict](dict)
    for x, place in cells:
        if not ((varies := differ.get((x, place), noisy)) and exact_only):
            finished[x][place] = varies
    return finished


class Rule(Protocol):
    """A way to choose experiments one after another. It never changes."""

    @property
    def repeats(self) -> bool:
        """Whether the best decision may be taken again, when the environment sets the contexts."""

    def rank(self, crowded: list[Tensor]) -> Tensor:
        """Return decisions, best first. Those that would crowd the given ones may be marked down."""

    def context_scores(self, x: Tensor) -> Tensor:
        """Return how good each context is for an experiment at x."""

    def condition(self, pick: Pick) -> Self:
        """Return the rule for the next experiment."""

    def information(self, pick: Pick) -> float:
        """Return how much an experiment would teach about the worth of its decision."""


@dataclass(frozen=True)
class SpaceFilling:
    """Takes the candidates in turn, each in a context drawn from the reference if contexts are chosen.

    Given ``tallies``, each context's values are used in proportion to their weights, after each has been used once.
    """

    candidates: Tensor
    ball: AmbiguitySet | None
    tallies: "Tallies | None"
    repeats = False

    @staticmethod
    def sequence(domain: Domain, tried: Tensor, n: int, seed: int, initial: bool) -> Tensor:
        """Continue one Sobol sequence, untried points first. After the initial design, its emptier half comes first."""
        candidates = domain.sample(len(tried) + 16 * n + 256, seed)[len(tried) :]
        if not len(tried):
            return candidates
        room = squared_distances(candidates, tried, exact=True).amin(-1)
        return candidates[(room <= (0 if initial else room.median())).int().argsort(stable=True)]

    def rank(self, crowded: list[Tensor]) -> Tensor:
        return self.candidates

    def context_scores(self, x: Tensor) -> Tensor:
        assert self.ball is not None
        chance = by_chance(None, self.ball, x)
        return chance if self.tallies is None else chance / (1 + chance) - 1e3 * self.tallies.overuse(self.ball.weights)

    def condition(self, pick: Pick) -> Self:
        position = int((self.candidates == pick.x).all(-1).int().argmax())
        tallies = None if self.tallies is None or pick.context is None else self.tallies.after(pick.context)
        return replace(self, candidates=self.candidates.roll(-1 - position, 0), tallies=tallies)

    def information(self, pick: Pick) -> float:
        return 0.0


class Tallies(NamedTuple):
    """How often the values of the contexts have been used. Each column is one named context."""

    values: Tensor  # (n, k), a number for each distinct value
    counts: Tensor  # (n, k)

    @classmethod
    def of(cls, names: Iterable[str], contexts: list[Row], used: list[Row], device: torch.device) -> Self:
        """Count the used rows that share each value of each context."""
        values, counts = [[0] * len(contexts)], [[0] * len(contexts)]  # a study may have no named context
        for name in names:
            numbers, tally = (
                {row[name]: i for i, row in enumerate(contexts)},
                Counter(r[name] for r in used if name in r),
            )
            values.append([numbers[row[name]] for row in contexts])
            counts.append([tally[row[name]] for row in contexts])
        return cls(torch.tensor(values, device=device).T, torch.tensor(counts, device=device).T)

    def after(self, context: int) -> Self:
        return self._replace(counts=self.counts + (self.values == self.values[context]))

    def overuse(self, weights: Tensor) -> Tensor:
        """Return the sum of each context's counts over the weights of its values; 0 if none has been used."""
        weights = weights[:, None].expand(self.values.shape)
        shares = torch.zeros_like(weights).scatter_add(0, self.values, weights).gather(0, self.values)
        return (self.counts / shares.clamp(min=1e-9)).sum(-1)


def fill_batch(
    n: int, rule: Rule, unfinished: Sequence[Unfinished], finished: Finished, ball: AmbiguitySet | None
) -> list[Pick]:
    """Return n experiments that differ from each other and from the unfinished ones.

    ``ball`` holds the contexts to choose from. It is ``None`` if the environment sets them, and a decision in a new
    context is then a new experiment.
    """
    free = ball is None and rule.repeats
    barred = [each for each in unfinished if each.state == "failed" or (each.state == "pending" and not free)]
    taken = [Pick(x, _position(context, ball)) for x, context, _ in barred]
    picks: list[Pick] = []
    for _ in counted(range(n), "Choosing experiment"):
        if picks:
            rule = rule.condition(picks[-1])
        if ball is not None:
            pick = _new_cell(rule, taken + picks, finished, ball)
        else:
            planned = [each.x for each in unfinished if each.state != "has also worked"] + [each.x for each in picks]
            pick = _least_used(rule.rank(planned), taken if free else taken + picks)
        if pick is None:
            raise ExhaustedError(len(picks))
        picks.append(pick)
    return picks


def _least_used(candidates: Tensor, taken: list[Pick]) -> Pick:
    """Return the best decision that is not taken or, if all are, the best of those taken least often."""
    counts = []
    for x, used in _with_uses(candidates, taken):
        if not used:
            return Pick(x, None)
        counts.append((len(used), x))
    return Pick(min(counts, key=lambda pair: pair[0])[1], None)


def _new_cell(rule: Rule, taken: list[Pick], finished: Finished, ball: AmbiguitySet) -> Pick | None:
    """Return the best decision that has a context left in which it has not been run, with the best such context.

    A better decision is run again instead only if that would teach more, or if nothing else is left. A cell that
    cannot vary never is.
    """
    replicate = None
    for x, used in _with_uses(rule.rank([]), taken):
        scores, done = rule.context_scores(x).where(ball.reachable, -torch.inf), finished.get(_key(x.tolist()), {})
        scores[[context for context in used if context is not None]] = -torch.inf
        exact = [context for context, varies in done.items() if not varies]
        new = _best_context(x, scores, without=[*done])
        if new is not None:
            return replicate if replicate and rule.information(replicate) > rule.information(new) else new
        replicate = replicate or _best_context(x, scores, exact)
    return replicate


def _best_context(x: Tensor, scores: Tensor, without: list[int]) -> Pick | None:
    best, context = scores.index_fill(0, scores.new_tensor(without, dtype=torch.long), -torch.inf).max(0)
    return Pick(x, int(context)) if best > -torch.inf else None


def _with_uses(candidates: Tensor, taken: list[Pick]) -> Iterator[tuple[Tensor, list[int | None]]]:
    """Yield each candidate with the contexts in which it is taken."""
    tried = torch.stack([pick.x.to(candidates) for pick in taken]) if taken else candidates[:0]
    for position in range(len(candidates)):  # iterating over a tensor would first split it whole
        same = (tried - candidates[position]).abs().amax(-1) < SAME_POINT
        yield candidates[position], [taken[i].context for i in same.nonzero().flatten().tolist()]


def _position(context: Tensor | None, ball: AmbiguitySet | None) -> int | None:
    """Return the position of the ball's context that is the given one, up to rounding."""
    if context is None or ball is None:
        return None
    gap, position = (ball.contexts - context).abs().amax(-1).min(0)
    return int(position) if gap <= ROUNDING else None
