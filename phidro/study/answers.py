"""The recommendations of many studies: one batched search and assessment, and then their figures in plain form."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from phidro.ambiguity import Balls, stacked
from phidro.batches import take
from phidro.decision import Forecast, Leader, Recommendation
from phidro.decision.assessment import Figures, figures
from phidro.decision.outliers import surprising_rows
from phidro.decision.recommender import Recommender
from phidro.decision.samples import SAMPLES
from phidro.kernels import ROUNDING, SAME, same
from phidro.seeding import derive_seed
from phidro.space import Row
from phidro.study.lockstep import Group, Member, answered, in_lockstep
from phidro.study.state import Contexts, StudyState
from phidro.study.suspects import suspects
from phidro.surrogate.base import MEMBERS, Cells

T = TypeVar("T")


def advised(
    states: Sequence[StudyState], work: Callable[["Answers"], Sequence[T]], radius: float | None = None
) -> list[T | Exception]:
    """Return some work's result for each study, or the error that it would raise alone. Pending rows play no part."""
    return in_lockstep(states, partial(_member, radius=radius), lambda group: work(Answers(group)))


def advised_alone(state: StudyState, work: Callable[["Answers"], T], radius: float | None = None) -> T:
    """Return it for one study."""
    return answered(advised([state], lambda answers: [work(answers)], radius))[0]


def best_decisions(states: Sequence[StudyState], radius: float | None = None) -> list[Row | Exception]:
    """Return the parameters of each recommendation, without their assessment."""
    return advised(states, Answers.best, radius)


def _member(state: StudyState, radius: float | None) -> Member:
    history = state.history
    if missing := [name for name, count in zip(history.wanted, state.counts, strict=True) if not count]:
        raise ValueError(f"There is nothing to recommend from yet; at least one experiment must have {missing[0]!r}.")
    if not (finished := history.states.count("finished")):
        raise ValueError("There is nothing to recommend from yet; every experiment has failed in some outcome.")
    contexts = state.contexts(radius, _spare(state), listed=False)
    rows, cells = contexts.reference.rows, state.n_cells(contexts)
    alike = tuple(
        (name, *levels, sum(row[name] == levels[0] for row in rows))
        for name, levels in contexts.reference.alike.items()
    )
    entries = len(history.wanted) * (MEMBERS * finished * (finished + cells) + 2 * SAMPLES * cells)
    return Member(state, contexts, derive_seed(state.seed, finished), (contexts.n_listed, alike), entries)


def _spare(state: StudyState) -> int | None:
    """One level stands for the worst of several only where small values are the bad ones."""
    plain = len(state.objectives) == 1 and state.objectives[0].kind != "target" and state.noise is None
    return 1 if plain and state.parts.levels_alike and state.parts.surrogate.knows_inputs else None


class Answers:
    """What a group of studies can be told."""

    def __init__(self, group: Group) -> None:
        self.group, self.states, self.first = group, group.states, group.first
        self.contexts: list[Contexts] = [member.contexts for member in group.members]  # type: ignore[misc]
        alike, space = self.contexts[0].reference.alike, self.first.history.contexts
        columns = [space.columns(name, levels) for name, levels in alike.items()]
        self.recommender = Recommender(*group.modelled(group.ball()), self.first.method.criterion, columns)

    def best(self) -> list[Row]:
        """Return each study's recommended decision."""
        return [rows[0] for rows in self.decoded(self.recommender.best())]

    def decoded(self, decisions: Tensor) -> list[list[Row]]:
        """Return ``(S, k, d_x)`` in plain form."""
        return [list(map(state.domain.decode, its)) for state, its in zip(self.states, decisions.cpu(), strict=True)]

    def encoded(self, decisions: Sequence[list[Row]]) -> Tensor:
        """Return k decisions of each study as ``(S, k, d_x)``."""
        pairs = zip(self.states, decisions, strict=True)
        return torch.stack([state.history.decisions.encode(rows) for state, rows in pairs]).to(self.group.device)

    @cached_property
    def suspects(self) -> list[dict[int, list[str]]]:
        """Each study's reasons to doubt rows, by their positions."""
        found = {name: surprising_rows(self.group.observations(name)) for name in self.first.history.wanted}
        return [
            suspects(state.history, state.outcomes, {name: rows[study] for name, rows in found.items()})
            for study, state in enumerate(self.states)
        ]

    @torch.no_grad()
    def assess(self, decisions: list[Row], recommender: Recommender | None = None) -> list[Recommendation]:
        """Return the figures of one decision in each study."""
        recommender, x = recommender or self.recommender, self.encoded([[row] for row in decisions])
        task, failures = recommender.task, recommender.models.failures
        radius = task.ball.radius if task.goal_radius is None else task.goal_radius
        found = Figures(*(each.cpu() for each in figures(recommender, x)))
        risks = [0.0] * len(x) if failures is None else failures.risk(x)[:, 0].tolist()
        ball, contexts, expected = self._by_context(recommender, x, radius)
        goal, choices = task.objectives[0], []
        weights, outcomes = ball.worst_case(goal.by_context(expected)).weights, goal.observations.in_units(expected)
        vectors = torch.stack([weights, ball.weights, outcomes, ball.reachable.to(weights)], 1).tolist()
        for study, (state, decision) in enumerate(zip(self.states, decisions, strict=True)):
            its, (worst, reference, predicted, reachable) = Figures(*(each[study] for each in found)), vectors[study]
            [first, *_] = forecasts = _forecasts(state, its)
            leaders, feasible = _leaders(state, decision, its) if task.n_goals == 1 else [], its.feasible[0].item()
            early = state.is_initial or state.is_flat  # the model cannot yet tell what more experiments could add
            choices.append(
                Recommendation(
                    parameters=decision,
                    value=first.value,
                    interval=first.interval,
                    mean=first.mean,
                    mean_interval=first.mean_interval,
                    contexts=[dict(row) for row in contexts[study]],
                    weights=worst,
                    reference_weights=reference,
                    outcomes=predicted,
                    failure_risk=risks[study],
                    suspects=list(self.suspects[study]),
                    untested=state.history.untested(list(compress(contexts[study], reachable))),
                    radius=radius,
                    runs=_runs(state, decision),
                    forecasts=forecasts,
                    probability_feasible=feasible,
                    leaders=leaders,
                    probability_best=leaders[0].probability_best if leaders else None,
                    possible_gain=its.gain.item() if leaders and not early and feasible >= 0.5 else None,
                )
            )
        return choices

    def _by_context(self, recommender: Recommender, x: Tensor, radius: float) -> tuple[Balls, list[list[Row]], Tensor]:
        """Return the first goal's sets with every level listed, their contexts, and the mean target at x in each."""
        task, first, device = recommender.task, self.first, self.group.device
        ball, ensemble, listed = task.balls[0], recommender.ensembles[0], self.contexts
        whole = listed
        if len(listed[0].ball.contexts) < listed[0].n_listed:
            whole = [state.contexts(radius) for state in self.states]
            listed = [state.contexts(radius, _spare(state)) for state in self.states]
            ball = self.group.adversary(stacked([each.ball for each in whole], device))
            errors = None if first.noise is None else first.noise.moves(len(whole[0].ball.contexts)).to(device)
            cells = Cells(torch.stack([each.ball.contexts for each in listed]).to(device), errors)
            ensemble = recommender.models.posteriors[0].ensemble(cells)
        expected = task.objectives[0].observations.possible(ensemble.mean(x)[:, 0])
        if listed[0].reference.alike:
            places = [some.reference.stand_ins(every.reference.rows) for some, every in zip(listed, whole, strict=True)]
            expected = take(expected, torch.tensor(places, device=device))
        rows = [
            _plain(state, each, its.contexts) for state, each, its in zip(self.states, whole, ball.balls, strict=True)
        ]
        return ball, rows, expected


def _plain(state: StudyState, contexts: Contexts, of_method: Tensor) -> list[Row]:
    """Return the plain form of the contexts of the method's set, which need not be those of the study's ball."""
    if state.noise is not None:
        return state.noise.rows(contexts.reference.rows)
    if state.parts.keeps_contexts:
        return contexts.reference.rows
    found, places = same(of_method.cpu(), contexts.ball.contexts).max(-1)
    rows = zip(state.history.contexts.decode(of_method), found.tolist(), places.tolist(), strict=True)
    return [contexts.reference.rows[place] if known else row for row, known, place in rows]


def _forecasts(state: StudyState, its: Figures) -> list[Forecast]:
    chances = [None] * (len(state.objectives) - its.met.shape[1]) + its.met[0].tolist()
    numbers = zip(state.objectives, its.values[0].tolist(), its.means[0].tolist(), chances, strict=True)
    return [
        Forecast(*objective, value, tuple(interval), mean, tuple(mean_interval), chance)
        for objective, (value, *interval), (mean, *mean_interval), chance in numbers
    ]


def _leaders(state: StudyState, decision: Row, its: Figures) -> list[Leader]:
    rows = [decision, *map(state.domain.decode, its.decisions[its.real][1:])]
    numbers = (each[its.real].tolist() for each in (its.values[:, 0], its.best, its.feasible))
    return [
        Leader(row, value, tuple(interval), best, feasible, _runs(state, row))
        for row, (value, *interval), best, feasible in zip(rows, *numbers, strict=True)
    ]


def _runs(state: StudyState, decision: Row) -> int:
    """Return how many finished experiments had a decision, with its real values perhaps rounded."""
    history, space = state.history, state.history.decisions
    slack = np.full(space.width, SAME)
    slack[[] if state.domain.is_enumerated else space.real_columns] = ROUNDING
    tried = history.encoded[history.positions("finished"), : space.width]
    return int((abs(tried - space.encode([decision]).numpy()) <= slack).all(-1).sum())
