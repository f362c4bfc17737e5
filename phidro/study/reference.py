"""The reference distribution of the context: a list, a torch distribution, or the contexts observed so far."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, product
from typing import Any

import torch
from torch import distributions
from torch.distributions import Distribution

from phidro.ambiguity import Ball, PhiBall, Transport, WassersteinBall
from phidro.divergences import Divergence
from phidro.divergences.solve import normalize_weights
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Numeric, Parameter
from phidro.study.conditioning import neighbours
from phidro.study.tabulated import by_position, condensed, conditional, discretized, smoothed

Context = Mapping[str, Any]
GivenReference = Sequence[Context] | Sequence[tuple[Context, float]] | Distribution | Mapping[str, Distribution]
_GRID = 20  # a list with more values of a number is a sample, in which a value may occur once by chance
_SPANNING = 128  # about how many contexts of no weight are spread over the ranges


@dataclass(frozen=True)
class WeightedContexts:
    """Distinct contexts with relative weights, and the size of the sample behind them, if there is one."""

    rows: list[Row]
    weights: list[float]
    samples: int | None
    alike: Mapping[str, list] = field(default_factory=dict)  # levels for which the first of them stands

    def stand_ins(self, rows: list[Row]) -> list[int]:
        """Return the position of each context among these, or of the one that stands for it."""
        places = {tuple(row.values()): place for place, row in enumerate(self.rows)}
        first = {(name, level): levels[0] for name, levels in self.alike.items() for level in levels}
        return [places[tuple(first.get(pair, pair[1]) for pair in row.items())] for row in rows]

    def adding(self, known: Row, space: Space) -> "WeightedContexts":
        """Return them with the known values of the rest of a space."""
        return replace(self, rows=[{name: (row | known)[name] for name in space.parameters} for row in self.rows])

    def for_adversary(self, divergence: Divergence, space: Space, noisy: bool = False) -> "WeightedContexts":
        """Under ``wasserstein``, add contexts of no weight all over the declared ranges, their corners first."""
        numeric = Space({name: kind for name, kind in space.parameters.items() if not isinstance(kind, Categorical)})
        if not (isinstance(divergence, Transport) and numeric.parameters):
            return self
        groups = {tuple(row[name] for name in row if name not in numeric.parameters): row for row in self.rows}
        d, n = numeric.width, max(_SPANNING // (8 if noisy else 1) // len(groups), 4)
        if numeric.size <= n:
            points = numeric.grid()
        elif d == 1:
            points = torch.linspace(0, 1, n // 2 + 1, dtype=torch.float64)[:, None]
        else:
            points = numeric.sample(n, 0)
            corners = points.new_tensor([*product([0, 1], repeat=d)]) if 2**d <= n // 2 else points[: n // 2].round()
            points = torch.cat([corners, points[len(corners) :]])
        rows = self.rows + [row | values for row in groups.values() for values in numeric.decode(points)]
        return _tally(rows, self.weights + [0.0] * (len(rows) - len(self.rows)), space, self.samples)

    def ball(self, space: Space, divergence: Divergence, radius: float) -> Ball:
        """Return the ball around these contexts, encoded. A range has length 1, and two levels are 1 apart."""
        contexts = space.encode(self.rows)
        if not isinstance(divergence, Transport):
            return PhiBall(contexts, divergence, radius, self.weights)
        scales = [1.0] * space.width
        for name, kind in space.parameters.items():
            if isinstance(kind, Categorical):
                scales[space.spans[name]] = [0.5**0.5] * kind.size + [0.0] * (kind.width - kind.size)
        return WassersteinBall(contexts, radius, self.weights, scales)

    def with_missing_levels(
        self, space: Space, tried: Sequence[Row] = (), spare: int | None = None
    ) -> tuple["WeightedContexts", int]:
        """Add each level that no context has: it has no weight, yet some divergences can reach it.

        Of the levels that no ``tried`` row has either, only ``spare`` are added, if that is given. The second result
        is the number of contexts that there are with all of them.
        """
        rows, count, alike = list(self.rows), len(self.rows), {}
        for name, kind in space.parameters.items():
            if isinstance(kind, Categorical):
                listed, known = {row[name] for row in self.rows}, {row[name] for row in tried if name in row}
                missing = [level for level in kind.levels if level not in listed]
                untried = [level for level in missing if level not in known]
                if skipped := set() if spare is None or kind.descriptors else set(untried[spare:]):
                    alike[name] = untried
                others = {tuple((row | {name: None}).values()): row for row in self.rows if missing}.values()
                rows += [row | {name: level} for level in missing if level not in skipped for row in others]
                count += len(missing) * len(others)
        return WeightedContexts(rows, self.weights + [0.0] * (len(rows) - len(self.rows)), self.samples, alike), count


@dataclass(frozen=True)
class SlidingWindow:
    """A reference made of the last ``size`` observed contexts, for an environment that drifts."""

    size: int

    def __post_init__(self) -> None:
        if not (isinstance(self.size, int) and self.size >= 1):
            raise ValueError(f"SlidingWindow needs a whole size >= 1, got {self.size!r}.")


@dataclass(frozen=True)
class KernelDensity:
    """A reference that smooths the observed real contexts with Gaussians, clipped to the contexts' ranges.

    ``bandwidth`` is in standard deviations of each context; by default Silverman's rule sets it.
    """

    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.bandwidth is not None and not 0 < self.bandwidth < torch.inf:
            raise ValueError(f"KernelDensity needs a bandwidth > 0, got {self.bandwidth!r}.")


ObservedReference = SlidingWindow | KernelDensity | None


def named_reference(name: str) -> ObservedReference:
    """Return what a settings file means by ``observed``, ``kde`` or ``window:N``."""
    kind, _, size = name.partition(":")
    return SlidingWindow(int(size)) if size else KernelDensity() if kind == "kde" else None


def uniform_reference(space: Space) -> dict[str, Distribution]:
    """Return the distribution that is even over every level and range, on the range's own scale."""

    def uniform(kind: Parameter) -> Distribution:
        if by_position(kind):
            return distributions.Categorical(torch.ones(int(kind.size), dtype=torch.float64))
        assert isinstance(kind, Numeric)
        margin = 0 if kind.log else (kind.top - kind.low) / (kind.size - 1) / 2  # rounding gives the ends their share
        ends = torch.tensor([kind.low - margin, kind.top + margin], dtype=torch.float64)
        if kind.log:
            return distributions.TransformedDistribution(
                distributions.Uniform(*ends.log()), distributions.ExpTransform()
            )
        return distributions.Uniform(*ends)

    return {name: uniform(kind) for name, kind in space.parameters.items()}


def given_contexts(reference: GivenReference, space: Space, n: int, seed: int) -> WeightedContexts:
    """Return a user's list of contexts or of (context, weight) pairs, or about n that stand for a distribution."""
    if isinstance(reference, Distribution | Mapping):
        return _tally(*discretized(reference, space, n, seed), space, None)
    rows, weights = [], []
    for position, entry in enumerate(reference):
        row, weight = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, 1.0)
        if not isinstance(row, Mapping) or not set(row) <= set(space.parameters):
            raise ValueError(
                f"reference[{position}] is {entry!r}; give a dict of {[*space.parameters]}, or a (dict, weight) pair."
            )
        try:
            rows.append(space.check(row))
        except ValueError as error:
            raise ValueError(f"reference[{position}]: {error}.") from None
        weights.append(weight)
    return _tally(rows, normalize_weights(weights, len(rows), torch.device("cpu")).tolist(), space, None)


def observed_contexts(rows: Sequence[Row], space: Space) -> WeightedContexts:
    """Return the contexts of some rows, each as often as it occurs."""
    return _tally(list(rows), [1.0] * len(rows), space, len(rows))


class Reference:
    """A study's setting for its reference, checked.

    About ``n`` contexts stand for a continuous one, and about ``most`` for any that has more real ones than that.
    """

    def __init__(
        self, setting: GivenReference | ObservedReference, space: Space, n: int, seed: int, most: float = torch.inf
    ) -> None:
        if isinstance(setting, str):
            raise ValueError(f"reference is {setting!r}; to observe it, give None, SlidingWindow or KernelDensity.")
        if isinstance(setting, KernelDensity) and space.size < torch.inf:
            raise ValueError("A kernel density needs a real context; use the observed contexts as they are.")
        self.setting, self.space, self.n, self.seed, self.most = setting, space, n, seed, most
        self.given = None if isinstance(setting, ObservedReference) else given_contexts(setting, space, n, seed)
        self.given = self.given if space.parameters else WeightedContexts([{}], [1.0], None)
        self._latest: tuple[tuple, WeightedContexts] | None = None

    def after(self, rows: list[Row], known: Row | None = None) -> WeightedContexts:
        """Return the distribution of the contexts that are not known, once the study has these rows, oldest first."""
        others = self.without(known := known or {})
        if known and not others.parameters:
            return WeightedContexts([{}], [1.0], len(rows) or None)
        drawn = self._observed(rows, known) if self.given is None else []
        question = [[row[name] for name in self.space.parameters] for row in drawn], known
        if self._latest is None or self._latest[0] != question:  # one answer asks the same several times
            found = self._of_sample(drawn, known, others) if self.given is None else self._of_given(known, others)
            if len(found.rows) > self.most and others.size == torch.inf:
                fewer = condensed(found.rows, found.weights, others, int(self.most), self.seed)
                found = _tally(*fewer, others, found.samples)
            self._latest = question, found
        return self._latest[1]

    def without(self, known: Row) -> Space:
        """Return the space of the contexts that are not known."""
        return Space({name: kind for name, kind in self.space.parameters.items() if name not in known})

    def _observed(self, rows: list[Row], known: Row) -> list[Row]:
        """A window that lacks a known level goes back to the latest rows that have it."""
        if not (drawn := [row for row in rows if self.space.covers(row)]):
            raise ValueError("No context has been observed yet, so there is no reference; tell an experiment first.")
        if not isinstance(self.setting, SlidingWindow):
            return drawn
        levels = [name for name in known if isinstance(self.space.parameters[name], Categorical)]
        alike = [all(row[name] == known[name] for name in levels) for row in drawn]
        lacking = any(alike) and not any(alike[-self.setting.size :])
        return list(compress(drawn, alike) if lacking else drawn)[-self.setting.size :]

    def _of_sample(self, rows: list[Row], known: Row, others: Space) -> WeightedContexts:
        if known:
            rows = list(compress(rows, neighbours(rows, [1.0] * len(rows), known, self.space)))
        if isinstance(self.setting, KernelDensity) and others.size == torch.inf:
            return _tally(*smoothed(rows, others, self.setting.bandwidth, self.n, self.seed), others, len(rows))
        return observed_contexts(rows, others)

    def _of_given(self, known: Row, others: Space) -> WeightedContexts:
        """A list says exactly how the others occur with one of its few values. For another, its neighbours do."""
        assert self.given is not None
        rows, weights = self.given.rows, self.given.weights
        if not known:
            return self.given
        if isinstance(self.setting, Mapping):
            return _tally(rows, weights, others, None)
        if isinstance(self.setting, Distribution):
            dependent = conditional(self.setting, self.space, known, others, self.n, self.seed)
            return _tally(*(dependent or (rows, weights)), others, None)
        unlisted = False
        for name, value in known.items():
            alike = [row[name] == value for row in rows]
            few = isinstance(self.space.parameters[name], Categorical) or len({row[name] for row in rows}) <= _GRID
            if few and any(compress(weights, alike)):
                rows, weights = list(compress(rows, alike)), list(compress(weights, alike))
            else:
                unlisted = True
        near = neighbours(rows, weights, known, self.space) if unlisted else [True] * len(rows)
        return _tally(list(compress(rows, near)), list(compress(weights, near)), others, None)


def _tally(rows: list[Row], weights: list[float], space: Space, samples: int | None) -> WeightedContexts:
    """Merge repeats."""
    totals: dict[tuple, float] = defaultdict(float)
    for row, weight in zip(rows, weights, strict=True):
        totals[tuple(row[name] for name in space.parameters)] += weight
    distinct = [dict(zip(space.parameters, values, strict=True)) for values in totals]
    return WeightedContexts(distinct, list(totals.values()), samples)
