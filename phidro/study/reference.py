"""The reference distribution of the context: a list, a torch distribution, or the contexts observed so far."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from phidro.ambiguity import Ball, PhiBall, Transport, WassersteinBall
from phidro.ambiguity.quadrature import Range, condense, discretize
from phidro.ambiguity.tabulation import Table, sobol_uniforms, wide_normals
from phidro.divergences import Divergence
from phidro.divergences.solve import normalize_weights
from phidro.kernels import squared_distances
from phidro.seeding import seeded
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Integer, Numeric, Ordinal, Parameter, Real

Context = Mapping[str, Any]
GivenReference = Sequence[Context] | Sequence[tuple[Context, float]] | Distribution | Mapping[str, Distribution]
_TABLE = 2**14  # about how many rows of a kernel density's table each tier of observations gets
_TIERS = (4, 64)  # how many observations at each end of each context are outermost, and how many are outer
_SPANNING = 128  # about how many contexts of no weight are spread over the ranges
_PLAIN = 3.2  # deviations; around an inner observation, a point further out would weigh too much in the tail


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

    def for_adversary(self, divergence: Divergence, space: Space) -> "WeightedContexts":
        """Under ``wasserstein``, add contexts of no weight all over the declared ranges, their corners first."""
        numeric = Space({name: kind for name, kind in space.parameters.items() if not isinstance(kind, Categorical)})
        if not (isinstance(divergence, Transport) and numeric.parameters):
            return self
        groups = {tuple(row[name] for name in row if name not in numeric.parameters): row for row in self.rows}
        d, n = numeric.width, max(_SPANNING // len(groups), 4)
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
        scaled = contexts * contexts.new_tensor(scales)
        cost = None if min(scales) == 1 else squared_distances(scaled, scaled, exact=True).sqrt_()
        return WassersteinBall(contexts, radius, self.weights, cost)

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
        if _by_position(kind):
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
        return _tally(*_discretized(reference, space, n, seed), space, None)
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
    """A study's setting for its reference, checked. About ``n`` contexts stand for a continuous one."""

    def __init__(self, setting: GivenReference | ObservedReference, space: Space, n: int, seed: int) -> None:
        if isinstance(setting, str):
            raise ValueError(f"reference is {setting!r}; to observe it, give None, SlidingWindow or KernelDensity.")
        if isinstance(setting, KernelDensity) and space.size < torch.inf:
            raise ValueError("A kernel density needs a real context; use the observed contexts as they are.")
        self.setting, self.space, self.n, self.seed = setting, space, n, seed
        self.given = None if isinstance(setting, ObservedReference) else given_contexts(setting, space, n, seed)
        self.given = self.given if space.parameters else WeightedContexts([{}], [1.0], None)
        self._latest: tuple[list[list], WeightedContexts] | None = None

    def knowing(self, rows: list[Row], known: Row, others: Space) -> WeightedContexts:
        """Return ``after`` for the contexts that are not known.

        A given reference says how they depend on a known value that it has. A few observed rows could not.
        """
        if not (known and others.parameters):
            return WeightedContexts([{}], [1.0], len(rows) or None) if known else self.after(rows)
        whole, listed = self.after(rows), not isinstance(self.setting, Distribution | Mapping)
        telling = [name for name in known if self.given and (listed or self.space.parameters[name].size < torch.inf)]
        pairs = list(zip(whole.rows, whole.weights, strict=True))
        alike = [(row, weight) for row, weight in pairs if all(row[name] == known[name] for name in telling)]
        kept, weights = zip(*(alike if any(weight for _, weight in alike) else pairs), strict=True)
        return _tally(list(kept), list(weights), others, whole.samples)

    def after(self, rows: list[Row]) -> WeightedContexts:
        """Return the contexts and their weights once the study has these rows, oldest first."""
        if self.given is not None:
            return self.given
        if not (drawn := [row for row in rows if self.space.covers(row)]):
            raise ValueError("No context has been observed yet, so there is no reference; tell an experiment first.")
        drawn = drawn[-self.setting.size :] if isinstance(self.setting, SlidingWindow) else drawn
        if not isinstance(self.setting, KernelDensity):
            return observed_contexts(drawn, self.space)
        observed = [[row[name] for name in self.space.parameters] for row in drawn]
        if self._latest is None or self._latest[0] != observed:  # one answer asks for the same rows several times
            contexts, weights = _smoothed(drawn, self.space, self.setting.bandwidth, self.n, self.seed)
            self._latest = observed, _tally(contexts, weights, self.space, len(drawn))
        return self._latest[1]


def _tally(rows: list[Row], weights: list[float], space: Space, samples: int | None) -> WeightedContexts:
    """Merge repeats."""
    totals: dict[tuple, float] = defaultdict(float)
    for row, weight in zip(rows, weights, strict=True):
        totals[tuple(row[name] for name in space.parameters)] += weight
    distinct = [dict(zip(space.parameters, values, strict=True)) for values in totals]
    return WeightedContexts(distinct, list(totals.values()), samples)


def _discretized(
    reference: Distribution | Mapping[str, Distribution], space: Space, n: int, seed: int
) -> tuple[list[Row], list[float]]:
    """One distribution covers all the contexts in their order; a mapping gives an independent one for each."""
    if isinstance(reference, Distribution):
        parts = [reference]
    elif set(reference) == set(space.parameters) and all(isinstance(d, Distribution) for d in reference.values()):
        parts = [reference[name] for name in space.parameters]
    else:
        raise ValueError(f"A reference given by name needs one torch Distribution for each of {[*space.parameters]}.")
    values, masses = discretize(parts, [_range(*named) for named in space.parameters.items()], n, seed)
    return _as_rows(values, space), masses.tolist()


def _range(name: str, kind: Parameter) -> Range:
    if isinstance(kind, Categorical) or _by_position(kind):
        return Range(repr(name))
    half = (kind.step or 0) / 2 if isinstance(kind, Real) and not kind.log else 0
    whole = isinstance(kind, Integer)
    return Range(repr(name), kind.low - half, kind.high + half, log=kind.log and not whole, whole=whole)


def _by_position(kind: Parameter) -> bool:
    """Return whether a distribution gives the position of a context's level, and not its value."""
    return isinstance(kind, Categorical | Ordinal) or kind.size == 1


def _smoothed(
    rows: list[Row], space: Space, bandwidth: float | None, n: int, seed: int
) -> tuple[list[Row], list[float]]:
    """Return about n contexts that stand for the density estimate, and their weights."""
    kinds = list(space.parameters.values())
    real = [j for j, kind in enumerate(kinds) if kind.size == torch.inf]
    if bandwidth is None:
        bandwidth = (4 / ((len(real) + 2) * len(rows))) ** (1 / (len(real) + 4))
    columns = [_as_numbers([row[name] for row in rows], kind) for name, kind in space.parameters.items()]
    points = torch.tensor(columns, dtype=torch.float64).T
    centres = points[:, real]
    with seeded(seed):
        source, noise, masses = _kernel_noise(centres, max(_TABLE, 16 * n))
        moved = centres[source] + bandwidth * centres.std(0, correction=0) * noise
        points = points[source]
        # The ranges stretch to take in any observation that lies outside them.
        points[:, real] = moved.clamp(centres.amin(0).clamp(max=0), centres.amax(0).clamp(min=1))
        values, masses = condense([Table.of(points, masses)], n)
    for j, kind in enumerate(kinds):
        if isinstance(kind, Real) and j in real:
            values[:, j].apply_(kind.at)
    return _as_rows(values, space), masses.tolist()


def _kernel_noise(centres: Tensor, size: int) -> tuple[Tensor, ...]:
    """Return standard normal points for every centre: the index of each one's centre, the points, and their masses.

    Centres near the edge of the data make the tails, so they get more points, which reach further.
    """
    (n, d), ranks, parts = centres.shape, centres.argsort(dim=0, stable=True).argsort(dim=0), []
    tiers = torch.bucketize(ranks.minimum(n - 1 - ranks).amin(-1), torch.tensor(_TIERS), right=True)
    for tier in tiers.unique():
        [members] = (tiers == tier).nonzero(as_tuple=True)
        copies = 2 ** (size // len(members) | 2).bit_length()  # Sobol points are evenest in powers of two
        if tier < len(_TIERS):
            noise, masses = wide_normals(len(members), copies, d)
        else:
            noise = torch.special.ndtri(sobol_uniforms(len(members), copies // 2, d)).clamp(-_PLAIN, _PLAIN)
            masses = torch.full_like(noise[..., 0], 2 / copies)
        parts.append((members.repeat_interleave(noise.shape[1]), noise.flatten(0, 1), masses.flatten()))
    return tuple(torch.cat(side) for side in zip(*parts, strict=True))


def _as_numbers(values: list, kind: Parameter) -> list[float]:
    """A level is its position, and a real value its share of the range."""
    if _by_position(kind):
        levels = _levels(kind)
        return [levels.index(kind.decode(list(kind.encode(value)))) for value in values]
    return [kind.encode(value)[0] for value in values] if kind.size == torch.inf else values


def _levels(kind: Parameter) -> list:
    return [kind.decode(columns) for columns in kind.grid().tolist()]


def _as_rows(values: Tensor, space: Space) -> list[Row]:
    columns = [_as_values(*named, its) for named, its in zip(space.parameters.items(), values.T, strict=True)]
    return [dict(zip(space.parameters, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_values(name: str, kind: Parameter, numbers: Tensor) -> list:
    if isinstance(kind, Real) and 1 < kind.size < torch.inf:
        return [kind.decode(kind.encode(value)) for value in numbers.tolist()]
    if not _by_position(kind):
        return [kind.check(value) for value in numbers.tolist()]
    if not torch.isin(numbers, torch.arange(kind.size)).all():
        raise ValueError(f"The reference of {name!r} must give positions of levels, from 0 to {kind.size - 1}.")
    levels = _levels(kind)
    return [levels[int(position)] for position in numbers]
