"""A few weighted contexts that stand for a continuous distribution, in its tails as well as in its bulk.

A worst case rests on rare contexts, which a plain sample lacks. So a large table of the distribution is condensed:
some contexts are placed by probability and the others evenly over the range. Their weights undo that, and are then
adjusted until they reproduce the table's marginals and cross moments.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.ambiguity.calibration import Moments
from phidro.ambiguity.marginal import Marginal, interpolate
from phidro.ambiguity.tabulation import Table, at_normal_scores, sobol_uniforms, tabulate
from phidro.seeding import seeded

_MOST_CLIPPED = 0.25  # beyond this share, a wrong unit is likelier than a tail
_LIGHTEST = 1e-18  # the solver's limit
_FEW = 16  # fewer contexts cannot spare any for the tails
_TRIES = 16  # arrangements of the nodes, of which the best is kept
_LATTICE = 6  # in more dimensions, Sobol points are the more even

_Map = Callable[[Tensor], Tensor | None]


class Range(NamedTuple):
    """The values that a context can take. ``name`` is for errors."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    log: bool = False
    whole: bool = False

    def check(self, values: Tensor, masses: Tensor) -> None:
        """Say what is wrong if a distribution does not suit the range."""
        values = values.round() if self.whole else values
        if not self.confine(values).isfinite().all():
            raise ValueError(f"The reference of {self.name} has NaN or infinite values; check it, or bound it.")
        if (share := masses[(values < self.low) | (values > self.high)].sum()) > _MOST_CLIPPED:
            raise ValueError(
                f"{share:.0%} of the reference of {self.name} lies outside its range, {self.low} to {self.high}; "
                "widen the range or check the units."
            )

    def confine(self, values: Tensor) -> Tensor:
        """Move what lies beyond the range to its ends, and return it on the scale of the context."""
        values = (values.round() if self.whole else values).clamp(self.low, self.high)
        return values.log() if self.log else values

    def restore(self, values: Tensor) -> Tensor:
        """Return confined values in their own units. An outermost one that rounding keeps off an end is put on it."""
        restored = values.exp().clamp(self.low, self.high) if self.log else values
        for end, outermost in (self.low, values.min()), (self.high, values.max()):
            if abs(outermost - (math.log(end) if self.log else end)) < 1e-7 * (values.max() - values.min()):
                restored = restored.where(values != outermost, end)
        return restored


@torch.no_grad()
def discretize(parts: Sequence[Distribution], ranges: Sequence[Range], n: int, seed: int) -> Table:
    """Return about n distinct contexts for independent distributions, whose draws fill the ranges in order."""
    if (width := sum((part.batch_shape + part.event_shape).numel() for part in parts)) != len(ranges):
        raise ValueError(f"The reference gives {width} numbers per sample, but there are {len(ranges)} contexts.")
    with seeded(seed):
        tables = [table for part in parts for table in tabulate(part, max(16 * n, 2**13))]
        columns = [(column, masses) for values, masses in tables for column in values.T]
        for each, (column, masses) in zip(ranges, columns, strict=True):
            each.check(column, masses)
            column.copy_(each.confine(column))
        if width == 1 and parts[0].has_enumerate_support:  # every value is kept, however many
            n = max(n, len(tables[0].values.unique()))

        def from_normals(z: Tensor) -> Tensor | None:
            if (draws := at_normal_scores(parts[0], z)) is None:
                return None
            return torch.stack([each.confine(its) for each, its in zip(ranges, draws.T, strict=True)], -1)

        values, masses = condense(tables, n, from_normals)
    return Table(torch.stack([each.restore(its) for each, its in zip(ranges, values.T, strict=True)], -1), masses)


def condense(tables: Sequence[Table], n: int, from_normals: _Map = lambda z: None) -> Table:
    """Return about n distinct rows that stand for one table, or for independent tables of one column each.

    ``from_normals`` turns standard normal points into draws from a table of several columns, if there is such a map.
    """
    marginals = [Marginal.of(column, masses) for values, masses in tables for column in values.T]
    joint = tables[0] if len(marginals) > len(tables) else None
    if joint is None and math.prod(len(each.values) for each in marginals) <= n:
        values = torch.cartesian_prod(*(each.values for each in marginals)).view(-1, len(tables))
        masses = torch.cartesian_prod(*(each.masses for each in marginals)).view(-1, len(tables)).prod(-1)
    else:
        if joint is None:
            tries = _paired(marginals, n)
        else:
            tries = _mapped(from_normals, marginals, n) or _thinned(joint, marginals, n)
        values, masses = tries[0] if len(marginals) == 1 or n < _FEW else Moments(marginals, joint).calibrated(tries)
    values, position = (values + 0.0).unique(dim=0, return_inverse=True)  # no negative zeros
    masses = position.bincount(masses / masses.sum())
    return Table.of(values, masses.where(masses >= _LIGHTEST, 0))


def _even_share(n: int, d: int) -> float:
    """Return the share of nodes to spread evenly. It falls as the contexts grow in number or the nodes get few."""
    return 0.0 if n < _FEW else 0.7 * min(1, 3 / d) ** 1.5 * min(1, (n ** (1 / min(d, 3)) - 2) / 4)


def _paired(marginals: list[Marginal], n: int) -> list[Table]:
    """Give each independent context n nodes, and return even ways to combine them, as in a Latin hypercube."""
    d, columns, weights = len(marginals), [], []
    for marginal in marginals:
        columns.append(marginal.nodes(n, _even_share(n, d)))
        knots, position, counts = columns[-1].unique(return_inverse=True, return_counts=True)
        weights.append((n * marginal.onto(knots) / counts)[position])
    # A lattice integrates periodic functions best, and weights that fade towards the ends make any function so.
    if 1 < d <= _LATTICE and n >= _FEW and max(each.scores.abs().max() for each in marginals) > 2:
        orders = list((_lattice(n, d) + torch.randint(n, (_TRIES, d, 1))) % n)
    else:
        orders = [sobol_uniforms(n, d).T.argsort().argsort()]
    values, factors = torch.stack(columns), torch.stack(weights)
    return [Table.of(values.gather(1, order).T, factors.gather(1, order).prod(0)) for order in orders]


def _lattice(n: int, d: int) -> Tensor:
    """Return d orders of n places. The step of each minimises the lattice's error bound, given the steps before it."""
    steps = torch.tensor([step for step in range(1, n // 2) if math.gcd(step, n) == 1])
    orders = steps[:: len(steps) // 256 + 1, None] * torch.arange(n) % n
    terms = 1 + 2 * math.pi**2 * ((orders.double() / n - 0.5).square() - 1 / 12) * min(1, 2 / d)
    chosen = [0]
    for _ in range(d - 1):
        chosen.append(int((terms @ terms[chosen].prod(0)).argmin()))
    return orders[chosen]


def _mapped(from_normals: _Map, marginals: list[Marginal], n: int) -> list[Table]:
    """Return the images of independent normal contexts that go as far out as the marginals, if there is a map."""
    if from_normals(torch.zeros(1, len(marginals), dtype=torch.float64)) is None:
        return []
    reach = max(3, *(float(each.scores.abs().max()) for each in marginals))
    z = torch.linspace(-8, 8, max(16 * n, 2**12), dtype=torch.float64)
    normal = Marginal.of(z.clamp(-reach, reach), (-z.square() / 2).softmax(0))
    images = ((from_normals(points), masses) for points, masses in _paired([normal] * len(marginals), n))
    return [Table(values, masses) for values, masses in images if values is not None]


def _thinned(table: Table, marginals: list[Marginal], n: int) -> list[Table]:
    """Return draws of n rows of a table, evenly along a space-filling curve, with a greater chance in the tails."""
    values, masses = table
    boosts, places, d = [], [], len(marginals)
    for marginal, column in zip(marginals, values.T, strict=True):
        knots, counts = marginal.nodes(64, _even_share(n, min(d, 3))).unique(return_counts=True)
        heights = torch.stack([(counts / marginal.onto(knots)).log(), (counts.cumsum(0) - counts / 2) / 64], -1)
        boost, place = interpolate(knots, heights, column).T
        boosts.append(boost)
        places.append(place)
    boost, place = torch.stack(boosts, -1), torch.stack(places, -1)
    # Half of the rows look into one context's tail, and half into several, as far as these are separate tails.
    alike = torch.linalg.eigvalsh(_correlation(place, masses))[-1].clamp(min=max(1, d / 3))
    chance = ((masses.log() + boost.logsumexp(-1)).softmax(0) + (masses.log() + boost.sum(-1) / alike).softmax(0)) / 2
    digits = torch.stack([(place[:, k % d] * 2 ** (k // d + 1)).long() % 2 for k in range(20)], -1)
    order = (digits << torch.arange(19, -1, -1)).sum(-1).argsort(stable=True)
    levels = (torch.arange(n) + torch.rand(_TRIES, 1, dtype=torch.float64)) / n
    draws = order[torch.searchsorted(chance[order].cumsum(0), levels).clamp(max=len(order) - 1)]
    return [Table.of(values[picks], masses[picks] / chance[picks]) for picks in draws]


def _correlation(values: Tensor, masses: Tensor) -> Tensor:
    centred = torch.nn.functional.normalize((values - masses @ values) * masses.sqrt()[:, None], dim=0)
    return centred.T @ centred
