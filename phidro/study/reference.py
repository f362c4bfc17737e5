"""The reference distribution of the context: a list, a torch distribution, or the contexts observed so far."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.quasirandom import SobolEngine

from phidro.distributions import from_uniform
from phidro.divergences.solve import normalize_weights
from phidro.seeding import seeded
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Integer, Parameter, Real

Context = Mapping[str, Any]
GivenReference = Sequence[Context] | Sequence[tuple[Context, float]] | Distribution | Mapping[str, Distribution]
_MOST_CLIPPED = 0.25  # beyond this share, a wrong unit is likelier than a tail


@dataclass(frozen=True)
class WeightedContexts:
    """Distinct contexts with relative weights, and the size of the sample behind them, if there is one."""

    rows: list[Row]
    weights: list[float]
    samples: int | None

    def with_missing_levels(
        self, space: Space, tried: Sequence[Row] = (), spare: int | None = None
    ) -> tuple["WeightedContexts", int]:
        """Add each level that no context has: it has no weight, yet some divergences can reach it.

        Of the levels that no ``tried`` row has either, only ``spare`` are added, if that is given. The second result
        is the number of contexts that there are with all of them.
        """
        rows, count = list(self.rows), len(self.rows)
        for name, kind in space.parameters.items():
            if isinstance(kind, Categorical):
                listed, known = {row[name] for row in self.rows}, {row[name] for row in tried if name in row}
                missing = [level for level in kind.levels if level not in listed]
                skipped = set() if spare is None else set([level for level in missing if level not in known][spare:])
                others = {tuple((row | {name: None}).values()): row for row in self.rows if missing}.values()
                rows += [row | {name: level} for level in missing if level not in skipped for row in others]
                count += len(missing) * len(others)
        return WeightedContexts(rows, self.weights + [0.0] * (len(rows) - len(self.rows)), self.samples), count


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


def given_contexts(reference: GivenReference, space: Space, n: int, seed: int) -> WeightedContexts:
    """Return a user's list of contexts or of (context, weight) pairs, or n samples of their distribution."""
    if isinstance(reference, Distribution | Mapping):
        return _tally(*sample_contexts(reference, space, n, seed), space, None)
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


class Reference:
    """A study's setting for its reference, checked. ``n`` samples stand for a continuous one."""

    def __init__(self, setting: GivenReference | ObservedReference, space: Space, n: int, seed: int) -> None:
        if isinstance(setting, str):
            raise ValueError(f"reference is {setting!r}; to observe it, give None, SlidingWindow or KernelDensity.")
        if isinstance(setting, KernelDensity) and space.size < torch.inf:
            raise ValueError("A kernel density needs a real context; use the observed contexts as they are.")
        self.setting, self.space, self.n, self.seed = setting, space, n, seed
        self.given = None if isinstance(setting, ObservedReference) else given_contexts(setting, space, n, seed)

    def after(self, rows: list[Row]) -> WeightedContexts:
        """Return the contexts and their weights once the study has these rows, oldest first."""
        if self.given is not None:
            return self.given
        if not (drawn := [row for row in rows if self.space.covers(row)]):
            raise ValueError("No context has been observed yet, so there is no reference; tell an experiment first.")
        drawn = rows = drawn[-self.setting.size :] if isinstance(self.setting, SlidingWindow) else drawn
        if isinstance(self.setting, KernelDensity):
            drawn = _smooth(rows, self.space, self.setting.bandwidth, self.n, self.seed)
        return _tally(drawn, [1.0] * len(drawn), self.space, len(rows))


def _smooth(rows: list[Row], space: Space, bandwidth: float | None, n: int, seed: int) -> list[Row]:
    """Return at least n quasi-random samples of the density estimate, equally many around each row."""
    kinds = {name: kind for name, kind in space.parameters.items() if isinstance(kind, Real)}
    reals = Space(kinds)
    if bandwidth is None:
        bandwidth = (4 / ((reals.width + 2) * len(rows))) ** (1 / (reals.width + 4))
    copies = -(-n // len(rows))
    points = reals.encode(rows)
    uniform = SobolEngine(reals.width, scramble=True, seed=seed).draw(copies * len(rows), dtype=torch.float64)
    noise = bandwidth * points.std(0, correction=0) * torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    # The ranges stretch to take in any observation that lies outside them.
    low, high = points.amin(0).clamp(max=0), points.amax(0).clamp(min=1)
    moved = (points.repeat_interleave(copies, 0) + noise).clamp(low, high)
    values = ({name: kinds[name].at(share) for name, share in zip(kinds, p, strict=True)} for p in moved.tolist())
    return [rows[i // copies] | its for i, its in enumerate(values)]


def _tally(rows: list[Row], weights: list[float], space: Space, samples: int | None) -> WeightedContexts:
    """Merge repeats."""
    totals: dict[tuple, float] = defaultdict(float)
    for row, weight in zip(rows, weights, strict=True):
        totals[tuple(row[name] for name in space.parameters)] += weight
    distinct = [dict(zip(space.parameters, values, strict=True)) for values in totals]
    return WeightedContexts(distinct, list(totals.values()), samples)


def sample_contexts(
    reference: Distribution | Mapping[str, Distribution], space: Space, n: int, seed: int
) -> tuple[list[Row], list[float]]:
    """Return contexts and weights: the whole support if it is small, else n samples, clipped to their ranges.

    One distribution covers all the contexts in their order; a mapping gives an independent one for each.
    """
    if isinstance(reference, Distribution):
        parts = [reference]
    elif set(reference) == set(space.parameters) and all(isinstance(d, Distribution) for d in reference.values()):
        parts = [reference[name] for name in space.parameters]
    else:
        raise ValueError(f"A reference given by name needs one torch Distribution for each of {[*space.parameters]}.")
    widths = [(part.batch_shape + part.event_shape).numel() for part in parts]
    if sum(widths) != len(space.parameters):
        raise ValueError(
            f"The reference gives {sum(widths)} numbers per sample, but there are {len(space.parameters)} contexts."
        )
    draws, weights = _enumerate(parts, n) or (_draw(parts, widths, n, seed), torch.ones(n, dtype=torch.float64))
    columns = [_as_values(*named, its, weights) for named, its in zip(space.parameters.items(), draws.T, strict=True)]
    return [dict(zip(space.parameters, row, strict=True)) for row in zip(*columns, strict=True)], weights.tolist()


def _enumerate(parts: Sequence[Distribution], most: int) -> tuple[Tensor, Tensor] | None:
    if not all(part.has_enumerate_support and not part.batch_shape + part.event_shape for part in parts):
        return None
    supports = [part.enumerate_support() for part in parts]
    if len(parts) > 1 and torch.Size(map(len, supports)).numel() > most:
        return None
    masses = [part.log_prob(support).exp().double().cpu() for part, support in zip(parts, supports, strict=True)]
    points = torch.cartesian_prod(*(support.double().cpu() for support in supports)).reshape(-1, len(parts))
    return points, torch.cartesian_prod(*masses).reshape(-1, len(parts)).prod(-1)


def _draw(parts: Sequence[Distribution], widths: list[int], n: int, seed: int) -> Tensor:
    """Map Sobol points through each inverse CDF; a distribution without one is sampled at random."""
    uniform = SobolEngine(sum(widths), scramble=True, seed=seed).draw(n, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    columns = []
    with seeded(seed), torch.no_grad():
        for part, levels in zip(parts, uniform.split(widths, -1), strict=True):
            draws = from_uniform(part, levels.reshape(n, *part.batch_shape, *part.event_shape).to(part.sample().device))
            columns.append((part.sample((n,)) if draws is None else draws).reshape(n, -1).double().cpu())
    return torch.cat(columns, -1)


def _as_values(name: str, kind: Parameter, draws: Tensor, weights: Tensor) -> list:
    if isinstance(kind, Categorical):
        if not torch.isin(draws, torch.arange(kind.size)).all():
            raise ValueError(f"The reference of {name!r} must give positions of levels, from 0 to {kind.size - 1}.")
        return [kind.levels[int(position)] for position in draws]
    draws = draws.round() if isinstance(kind, Integer) else draws
    clipped = draws.clamp(kind.low, kind.high)
    if (share := weights[clipped != draws].sum() / weights.sum()) > _MOST_CLIPPED:
        raise ValueError(
            f"{share:.0%} of the reference of {name!r} lies outside its range, {kind.low} to {kind.high}; "
            "widen the range or check the units."
        )
    return [kind.check(value) for value in clipped.tolist()]
