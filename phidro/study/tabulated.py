"""A few weighted contexts, in plain form, that stand for a distribution, for a kernel density or for many contexts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.ambiguity.quadrature import Range, condense, discretize
from phidro.ambiguity.tabulation import Table, sobol_uniforms, tabulate, wide_normals
from phidro.seeding import seeded
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Integer, Ordinal, Parameter, Real

Weighted = tuple[list[Row], list[float]]

_TABLE = 2**14  # about how many rows of a kernel density's table each tier of observations gets
_TIERS = (4, 64)  # how many observations at each end of each context are outermost, and how many are outer
_PLAIN = 3.2  # deviations; around an inner observation, a point further out would weigh too much in the tail
_OTHER_LEVEL = 1e4  # standard deviations
_NEAREST = 1024  # rows of a distribution's table that stand for it at a known value


def discretized(reference: Distribution | Mapping[str, Distribution], space: Space, n: int, seed: int) -> Weighted:
    """One distribution covers all the contexts in their order; a mapping gives an independent one for each."""
    if isinstance(reference, Distribution):
        parts = [reference]
    elif set(reference) == set(space.parameters) and all(isinstance(d, Distribution) for d in reference.values()):
        parts = [reference[name] for name in space.parameters]
    else:
        raise ValueError(f"A reference given by name needs one torch Distribution for each of {[*space.parameters]}.")
    values, masses = discretize(parts, [_range(*named) for named in space.parameters.items()], n, seed)
    return _as_rows(values, space), masses.tolist()


def conditional(reference: Distribution, space: Space, known: Row, others: Space, n: int, seed: int) -> Weighted | None:
    """Return about n contexts for the distribution of those that are not known, or ``None`` if all are independent."""
    with seeded(seed):
        (values, masses), *independent = tabulate(reference, 2 * _TABLE)
        if independent:
            return None
        draws = dict(zip(space.parameters, values.T, strict=True))
        gaps = torch.stack([_gaps(draws[name], value, space.parameters[name]) for name, value in known.items()], -1)
        distances = gaps.square().sum(-1)
        furthest = distances.kthvalue(min(_NEAREST, len(masses))).values
        kept = distances <= furthest.clamp(max=distances.min() + _OTHER_LEVEL if distances.min() > 0 else 0)
        spans, columns = [_range(*named) for named in others.parameters.items()], []
        for (name, kind), span in zip(others.parameters.items(), spans, strict=True):
            column = draws[name][kept]
            columns.append(span.confine(column if by_position(kind) else _detrended(column, gaps[kept])))
        values, masses = condense([Table.of(torch.stack(columns, -1), masses[kept])], n)
    restored = [span.restore(column) for span, column in zip(spans, values.T, strict=True)]
    return _as_rows(torch.stack(restored, -1), others), masses.tolist()


def _gaps(draws: Tensor, known: Any, kind: Parameter) -> Tensor:
    """Return how far each draw is from the known value, in standard deviations."""
    value = _as_numbers([known], kind)[0] if by_position(kind) else known
    gaps = (draws.round() if isinstance(kind, Integer) else draws) - value
    return _OTHER_LEVEL * gaps.sign() if isinstance(kind, Categorical) else gaps / (draws.std() or 1)


def _detrended(column: Tensor, gaps: Tensor) -> Tensor:
    """Return draws as they would be at the known values, by a linear fit. That is exact for a normal distribution."""
    slopes = torch.linalg.lstsq(gaps - gaps.mean(0), (column - column.mean())[:, None], driver="gelsd").solution
    return column - (gaps @ slopes)[:, 0]


def _range(name: str, kind: Parameter) -> Range:
    if isinstance(kind, Categorical) or by_position(kind):
        return Range(repr(name))
    half = (kind.step or 0) / 2 if isinstance(kind, Real) and not kind.log else 0
    whole = isinstance(kind, Integer)
    return Range(repr(name), kind.low - half, kind.high + half, log=kind.log and not whole, whole=whole)


def by_position(kind: Parameter) -> bool:
    """Return whether a distribution gives the position of a context's level, and not its value."""
    return isinstance(kind, Categorical | Ordinal) or kind.size == 1


def smoothed(rows: list[Row], space: Space, bandwidth: float | None, n: int, seed: int) -> Weighted:
    """Return about n contexts that stand for the density estimate."""
    real = [j for j, kind in enumerate(space.parameters.values()) if kind.size == torch.inf]
    if bandwidth is None:
        bandwidth = (4 / ((len(real) + 2) * len(rows))) ** (1 / (len(real) + 4))
    points = _as_points(rows, space)
    centres = points[:, real]
    with seeded(seed):
        source, noise, masses = _kernel_noise(centres, max(_TABLE, 16 * n))
        moved = centres[source] + bandwidth * centres.std(0, correction=0) * noise
        points = points[source]
        # The ranges stretch to take in any observation that lies outside them.
        points[:, real] = moved.clamp(centres.amin(0).clamp(max=0), centres.amax(0).clamp(min=1))
        return _condensed(Table.of(points, masses), space, n)


def condensed(rows: list[Row], weights: list[float], space: Space, n: int, seed: int) -> Weighted:
    """Return about n contexts that stand for many. Those that have no weight are kept as they are."""
    table = Table.of(_as_points(rows, space), torch.tensor(weights, dtype=torch.float64))
    with seeded(seed):
        some, masses = _condensed(table, space, n)
    weightless = [row for row, weight in zip(rows, weights, strict=True) if not weight]
    return some + weightless, masses + [0.0] * len(weightless)


def _as_points(rows: list[Row], space: Space) -> Tensor:
    columns = [_as_numbers([row[name] for row in rows], kind) for name, kind in space.parameters.items()]
    return torch.tensor(columns, dtype=torch.float64).T


def _condensed(points: Table, space: Space, n: int) -> Weighted:
    values, masses = condense([points], n)
    for column, kind in zip(values.T, space.parameters.values(), strict=True):
        if isinstance(kind, Real) and kind.size == torch.inf:
            column.apply_(kind.at)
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
    if by_position(kind):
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
    if not by_position(kind):
        return [kind.check(value) for value in numbers.tolist()]
    if not torch.isin(numbers, torch.arange(kind.size)).all():
        raise ValueError(f"The reference of {name!r} must give positions of levels, from 0 to {kind.size - 1}.")
    levels = _levels(kind)
    return [levels[int(position)] for position in numbers]
