"""The next experiments of many studies: rows in, one batched policy, rows out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import NamedTuple

import torch
from torch.distributions import Distribution

from phidro.ambiguity import Balls
from phidro.policy.filling import Finished, Policy, Unfinished, fill_cells, fill_decisions
from phidro.policy.space_filling import SpaceFilling, Tallies, sequences
from phidro.seeding import derive_seed
from phidro.space import Row
from phidro.study.history import FAILED, History
from phidro.study.lockstep import Group, Member, in_lockstep
from phidro.study.state import StudyState
from phidro.surrogate.failures import Accidents

MAX_BATCH = 500
_ACCIDENTS = 3  # fewer do not show that accidents happen


class ExhaustedError(ValueError):
    """Fewer experiments are left than were asked for: only ``found``."""

    def __init__(self, found: int) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        if self.found:
            return f"Only {self.found} distinct experiments were found; ask for fewer."
        return "No new experiment was found: every one is pending or has failed, or is known exactly."


class _Shape(NamedTuple):
    phase: str  # "initial", "random", "flat" or "guided"
    n_rows: int
    unfinished: tuple[tuple[bool, str], ...]  # for each such row, whether its context is unknown, and its state


def suggestions(states: Sequence[StudyState], n: int) -> list[list[Row] | Exception]:
    """Return n experiments for each study, or the error that it would raise alone."""
    if not (isinstance(n, Integral) and 1 <= n <= MAX_BATCH):
        raise ValueError(f"n must be a whole number from 1 to {MAX_BATCH}, got {n!r}.")
    members = partial(_member, n=n, accidents=_accidents(states))
    return in_lockstep(states, members, partial(_suggest, n=n))  # type: ignore[arg-type]


def _accidents(states: Sequence[StudyState]) -> dict[StudyState, list[int]]:
    """Return the failed rows of each study that are as if they had not been run, so that they get one more try.

    Those are first failures that are put down to accidents, once a few have happened. It matters only where no
    parameter is real, since a real one always leaves another experiment just beside the failed one.
    """

    def member(state: StudyState) -> Member:
        return Member(state, None, state.seed, None, 4 * len(state.history.rows) ** 2)

    def lost(group: Group) -> list[list[int]]:
        flags = (Accidents.among(group.labels()).beyond[:, len(group.first.history.finished) :] == 0).tolist()
        return [_first_failures(state.history, its) for state, its in zip(group.states, flags, strict=True)]

    barring = [s for s in states if s.history.states.count(FAILED) >= _ACCIDENTS and s.domain.is_finite]
    guided = [state for state in barring if _phase(state) == "guided"]
    found = zip(guided, in_lockstep(guided, member, lost), strict=True)
    return {state: rows for state, rows in found if isinstance(rows, list)}  # an error comes again with the suggestion


def _first_failures(history: History, accidental: list[bool]) -> list[int]:
    plans = [tuple(map(row.get, history.planned)) for row in history.failed]
    times, enough = Counter(plans), sum(accidental) >= _ACCIDENTS
    rows = zip(history.positions(FAILED), plans, accidental, strict=True)
    return [position for position, plan, lost in rows if enough and lost and times[plan] == 1]


def _phase(state: StudyState) -> str:
    if state.is_initial:
        return "initial"
    return "random" if not state.parts.policy else "flat" if state.is_flat else "guided"


def _member(state: StudyState, n: int, accidents: Mapping[StudyState, list[int]]) -> Member:
    rows, chosen, contexts, phase = state.history.rows, state.chooses_contexts, None, _phase(state)
    if chosen or phase in ("flat", "guided"):
        spare = (n if chosen else 1) if state.parts.levels_alike else None
        contexts = state.contexts(None, spare, rows, listed=False)
    unfinished = _unfinished(state.history, accidents.get(state, []))
    shape = _Shape(phase, len(rows), tuple(unfinished.values()))
    cells = state.n_cells(contexts) if contexts else 1
    looking_ahead = 1024 * (min(cells, 512) + len(rows)) * chosen
    entries = len(state.counts) * (len(rows) + cells) * (len(rows) + min(cells, 2048)) + looking_ahead + 512 * n
    return Member(state, contexts, derive_seed(state.seed, len(rows)), shape, entries, list(unfinished))


def _unfinished(history: History, accidents: list[int]) -> dict[int, tuple[bool, str]]:
    """Return the kind of each row that lacks a number by its position, those with a known context first."""
    failed, kinds = sorted(set(history.positions(FAILED)) - set(accidents)), []
    worked = {tuple(map(row.get, history.planned)) for row in history.finished} if failed else set()
    for position in failed + history.positions("pending") + history.awaiting():
        row, kind = history.rows[position], FAILED if history.states[position] == FAILED else "pending"
        again = kind == FAILED and tuple(map(row.get, history.planned)) in worked
        kinds.append(((not history.contexts.covers(row), "has also worked" if again else kind), position))
    return {position: kind for kind, position in sorted(kinds)}


def _suggest(group: Group, n: int) -> list[list[Row] | Exception]:
    first, shape, d_x = group.first, group.members[0].shape, group.first.prior.d_x
    assert isinstance(shape, _Shape)
    lines = group.stack([member.state.history.encoded[list(member.unfinished)] for member in group.members])
    in_state = [[i for i, (_, state) in enumerate(shape.unfinished) if state == each] for each in (FAILED, "pending")]
    placed = sum(not unknown for unknown, _ in shape.unfinished)
    unfinished = Unfinished(lines[..., :d_x], lines[..., d_x : first.history.width], placed, *in_state)
    ball = group.ball() if group.members[0].contexts else None
    policy = _policy(group, shape.phase, n, ball, unfinished)
    if ball is not None and first.chooses_contexts:
        picks = fill_cells(n, policy, unfinished, None if shape.phase == "random" else _finished(group), ball)
    else:
        picks = fill_decisions(n, policy, unfinished)
    contexts = [[None] * n] * len(group.states) if picks.contexts is None else picks.contexts.tolist()
    by_study = zip(group.members, picks.x.cpu(), contexts, picks.found.tolist(), strict=True)
    return [_rows(member, x, its) if found == n else ExhaustedError(found) for member, x, its, found in by_study]


def _policy(group: Group, phase: str, n: int, ball: Balls | None, unfinished: Unfinished) -> Policy:
    first, d_x = group.first, group.first.prior.d_x
    if phase == "guided":
        assert ball is not None
        assert first.parts.policy is not None
        return first.parts.policy(*group.modelled(ball), first.outcomes_count).after(unfinished)
    lines = group.stack([state.history.encoded[:, : first.history.width] for state in group.states])
    if phase == "random":
        seeds = [member.seed for member in group.members]
        return SpaceFilling(sequences(first.domain, seeds, lines[:, :0, :d_x], n, True), group.streams, ball)
    # After the initial design the outcomes are flat, and a model of them would only visit the edges.
    points = sequences(first.domain, [state.seed for state in group.states], lines[..., :d_x], n, phase == "initial")
    if ball is not None and phase == "flat" and (failures := group.modelled(ball)[1].failures):
        points = failures.safe_first(points)
    spans, tallies = list(first.history.contexts.spans.values()), None
    if ball is not None and first.chooses_contexts:
        tallies = Tallies.of(spans, ball.contexts, ball.weights, lines[..., d_x:])
    return SpaceFilling(points, group.streams, ball, tallies)


def _finished(group: Group) -> Finished:
    lines = group.stack([state.history.encoded[state.history.positions("finished")] for state in group.states])
    d_x, width = group.first.prior.d_x, group.first.history.width
    return Finished(lines[..., :d_x], lines[..., d_x:width], lines[..., -1])


def _rows(member: Member, decisions: torch.Tensor, contexts: Sequence[int | None]) -> list[Row]:
    state, reference = member.state, member.contexts.reference.rows if member.contexts else []
    return [
        state.domain.decode(x) | (state.known if position is None else _printable(reference[position], state))
        for x, position in zip(decisions, contexts, strict=True)
    ]


def _printable(context: Row, state: StudyState) -> Row:
    """Return a context to suggest. Values that the user did not write lose their needless digits."""
    if (tidy := state.history.contexts.tidy(context)) == context:
        return tidy
    given = state.reference.given
    written = given.rows if given and not isinstance(state.reference.setting, Distribution | Mapping) else []
    exact = {pair for row in [*written, state.known] for pair in row.items()}
    return tidy | dict(pair for pair in context.items() if pair in exact)
