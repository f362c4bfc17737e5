"""Studies in lock-step: those of like shape are grouped, and each group becomes one task and one set of models."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from phidro.ambiguity import Balls, stacked
from phidro.gp.batched import is_large
from phidro.memory import block_entries
from phidro.policy.task import ScaledObjective, Task
from phidro.seeding import Streams, derive_seed, seeded
from phidro.space import Search
from phidro.study.history import FAILED
from phidro.study.state import Contexts, StudyState
from phidro.surrogate.base import Observations
from phidro.surrogate.failures import Failures
from phidro.surrogate.models import Models

T = TypeVar("T")
_BLOCKS = 32  # of memory, that a group's largest tensors may fill


class Member(NamedTuple):
    """A study that is ready to join a group."""

    state: StudyState
    contexts: Contexts | None
    seed: int  # of the random numbers of this answer
    shape: Hashable  # whatever else the members of a group must share
    entries: int  # about how many numbers of the group's largest tensors are its own
    unfinished: Sequence[int] = ()  # the positions of the rows without a number that a suggestion allows for

    @property
    def key(self) -> Hashable:
        state, ball = self.state, self.contexts and self.contexts.ball
        rows = state.counts, state.history.states.count("finished"), state.history.states.count(FAILED)
        if ball and is_large(max(state.counts), len(ball.contexts)):  # it has work enough for any device
            return id(state)
        return state.signature, rows, ball and (len(ball.contexts), ball.radius), self.shape


def in_lockstep(
    states: Sequence[StudyState], prepare: Callable[[StudyState], Member], work: Callable[["Group"], Sequence[T]]
) -> list[T | Exception]:
    """Return the result of some work for each study, or the error that the study would raise alone.

    A group that fails, as when it runs out of memory or one of its fits does, is halved and tried again.
    """
    results, groups = dict[int, T | Exception](), defaultdict(list)
    for position, state in enumerate(states):
        try:
            member = prepare(state)
            groups[member.key].append((position, member))
        except Exception as error:
            results[position] = error
    waiting = []
    for pairs in groups.values():
        first = pairs[0][1]
        parts = -(-len(pairs) * first.entries // (_BLOCKS * block_entries(first.state.device)))
        waiting += [pairs[part :: min(parts, len(pairs))] for part in range(min(parts, len(pairs)))]
    while waiting:
        positions, members = zip(*(pairs := waiting.pop()), strict=True)
        try:
            with Group(members).entered() as group:
                results.update(zip(positions, work(group), strict=True))
        except Exception as error:
            if len(pairs) == 1:
                results[positions[0]] = error
            else:
                waiting += [pairs[::2], pairs[1::2]]
    return [results[position] for position in range(len(states))]


def answered(results: Sequence[T | Exception]) -> list[T]:
    """Return the results, or raise the first error among them."""
    for position, result in enumerate(results):
        if isinstance(result, Exception):
            if len(results) > 1:
                result.add_note(f"This is the error of optimizer {position}. The others are unchanged.")
            raise result
    return list(results)  # type: ignore[arg-type]


class Group:
    """Studies of like shape. ``first`` speaks for the settings of all."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.states = members, [member.state for member in members]
        self.first, self.device = members[0].state, members[0].state.device
        self.streams = Streams((member.seed for member in members), self.device)

    @contextmanager
    def entered(self) -> Iterator["Group"]:
        """Seed the global generator, which only the parts that take one study at a time may use."""
        with seeded(self.members[0].seed, self.device), torch.inference_mode(False):  # for gradients
            yield self

    def stack(self, arrays: Sequence[np.ndarray]) -> torch.Tensor:
        """Return an array of each study as one tensor on the device."""
        return torch.from_numpy(np.stack(arrays)).to(self.device)

    def ball(self) -> Balls:
        """Return the studies' own balls."""
        return stacked([member.contexts.ball for member in self.members], self.device)  # type: ignore[union-attr]

    def modelled(self, ball: Balls) -> tuple[Task, Models]:
        """Return what is wanted and what is known. Every outcome that is modelled must have a result."""
        first, wanted = self.first, self.first.history.wanted
        observations = [self.observations(name) for name in wanted]
        posteriors = list(map(first.parts.surrogate.fit, observations))
        places = [wanted.index(each.outcome) for each in first.objectives]
        objectives = [
            ScaledObjective(each, at, observations[at]) for each, at in zip(first.objectives, places, strict=True)
        ]
        search = Search(first.domain, self.streams, first.method.raw_samples, first.method.num_restarts)
        errors = probes = None
        if first.noise is not None:
            errors, probes = first.noise.moves(ball.weights.shape[1]), first.noise.moves(torch.inf)
            errors, probes = errors.to(self.device), torch.cat([0 * probes[:1], probes]).to(self.device)
        adversary = cache(partial(self.adversary, ball))
        task = Task(search, objectives, ball, adversary, first.chooses_contexts, errors, probes)
        failures = Failures.fit(self.labels(), self._failed, ball) if self._failed else None
        return task, Models(posteriors, failures, observations[0].on_device.points)

    def adversary(self, ball: Balls, radius: float | None = None) -> Balls:
        """Return the method's sets for the studies' balls, at their radius or another."""
        first = self.first
        if radius is None and first.noise is None and first.parts.keeps_contexts:
            return ball
        balls = ball.balls if first.parts.batchable else [ball.first]  # a user's own part gets it on the device
        balls = balls if radius is None else [each.with_radius(radius) for each in balls]
        if first.noise is not None:
            return stacked([first.noise.widened(each) for each in balls], self.device)
        return stacked([first.method.ambiguity(each, first.counts[0]) for each in balls], self.device)

    def observations(self, name: str) -> Observations:
        """Return the rows that have an outcome."""
        points, numbers = (
            np.stack(side) for side in zip(*(s.history.measured(name) for s in self.states), strict=True)
        )
        outcome, marks = self.first.outcomes[name], [each for each in self.first.objectives if each.outcome == name]
        return self._observed(
            name,
            points,
            numbers,
            sign=-1 if outcome._is_cost else 1,
            deviation=outcome.noise,
            bounds=outcome._range,
            limits=tuple(each.number for each in marks if each.number is not None),
            refit_every=self.first.refit_every,
        )

    def _observed(self, name: str | None, points: np.ndarray, numbers: np.ndarray, **options: Any) -> Observations:
        seeds, memories = [state.seed for state in self.states], [state.fits[name] for state in self.states]
        tensors = torch.from_numpy(points), torch.from_numpy(numbers)
        return Observations(self.first.prior, *tensors, self.device, seeds, memories, **options)

    def labels(self) -> Observations:
        """Return 0 for each finished row, and then 1 for each failed one."""
        points, count = np.stack([_worked_and_failed(state) for state in self.states]), self._failed
        labels = np.tile(np.arange(points.shape[1]) >= points.shape[1] - count, (len(points), 1)).astype(float)
        return self._observed(None, points, labels, bounds=(0.0, 1.0))

    @property
    def _failed(self) -> int:
        return self.first.history.states.count(FAILED)


def _worked_and_failed(state: StudyState) -> np.ndarray:
    """A context that was not recorded is taken from a random row that worked, so that it explains nothing."""
    history = state.history
    worked, failed = (history.encoded[history.positions(each), : history.width] for each in ("finished", FAILED))
    donors = np.random.default_rng(derive_seed(state.seed, len(worked))).choice(worked, len(failed))
    return np.concatenate([worked, np.where(np.isnan(failed), donors, failed)])
