"""The moves that are open to a Wasserstein adversary: what they cost, and which is best at a price.

Sources are the contexts of positive weight. Gaps, ``(rows, n)``, are values scaled to [0, 1]. A plan,
``(rows, sources)``, has the target of each source.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from phidro.kernels import squared_distances
from phidro.memory import block_entries, require_memory

_BITS = 6  # the last ones of a cost, which hold a region's number
REGIONS, _UNITS = 2**_BITS, 2 ** (28 - _BITS)  # the longest move has so many units, so that sums fit in 32 bits


@dataclass(frozen=True, eq=False)
class Moves:
    """Every move, at a ``cost`` or else at the distance. A price takes n² operations, until targets settle."""

    points: Tensor
    cost: Tensor | None
    sources: Tensor

    tolerance = 0.0  # a plan that adds less than this share to the adversary's gain ends the search

    @property
    def work(self) -> int:
        """About how many multiplications take as long as one worst case."""
        return 8 * len(self.sources) * len(self.points)

    @property
    def entries(self) -> int:
        """How much of a block each row takes."""
        return 4 * len(self.points)

    def open_to(self, gaps: Tensor) -> "tuple[Self | Shortlist, Tensor]":
        """Return the moves for some rows, and the lowest target of each, ``(rows, 1)``."""
        return self, gaps.argmin(-1, keepdim=True)

    def costs(self, plan: Tensor) -> Tensor:
        return self._table.gather(1, plan.T).T

    def targets(self, gaps: Tensor, lam: Tensor, safe: Tensor, bold: Tensor) -> Tensor:
        """Return the best target of each source. One that is best at a lower and at a higher price still is."""
        plan, (rows, sources) = safe.clone(), (safe != bold).nonzero(as_tuple=True)
        size = max(block_entries(gaps.device) // 8 // gaps.shape[-1], 1)
        for row, source in zip(rows.split(size), sources.split(size), strict=True):
            totals = gaps.index_select(0, row).addcmul_(self._table.index_select(0, source), lam[row, None])
            plan[row, source] = totals.min(-1).indices
        return plan

    @cached_property
    def _table(self) -> Tensor:
        n = len(self.points)
        require_memory(3 * len(self.sources) * n, f"A Wasserstein ball of {n:,} contexts", self.points.device)
        return self._from(self.sources)

    def _from(self, contexts: Tensor) -> Tensor:
        """Return the cost from some contexts to all."""
        if self.cost is not None:
            return self.cost[contexts]
        return squared_distances(self.points[contexts], self.points, exact=True).sqrt_()


class LineMoves(Moves):
    """Distances along one axis. The best target to the left is a running minimum, so a price takes n operations."""

    @property
    def work(self) -> int:
        return 256 * len(self.points)

    def costs(self, plan: Tensor) -> Tensor:
        return (self.points.take(plan) - self.points.take(self.sources)).abs_()

    def targets(self, gaps: Tensor, lam: Tensor, safe: Tensor, bold: Tensor) -> Tensor:
        orders, along, places = self._sorted
        charges, places = lam[:, None, None] * along, places.expand(len(gaps), -1, -1)
        least, where = gaps.index_select(1, orders.flatten()).view_as(charges).sub_(charges).cummin(-1)
        left, right = least.add_(charges).gather(-1, places).unbind(1)
        targets = orders.expand_as(where).gather(-1, where.gather(-1, places))
        return targets[:, 0].where(left <= right, targets[:, 1])

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        """From the left and from the right: the order, the distance from that end, and the place of each source."""
        positions = self.points[:, 0]
        orders = torch.stack([order := positions.argsort(), order.flip(0)])
        return orders, (positions[orders] - positions[orders[:, :1]]).abs(), orders.argsort()[:, self.sources]


class RegionMoves(Moves):
    """Only moves to the lowest context of each of a few regions. A price takes n operations for each region."""

    tolerance = 0.02

    @property
    def work(self) -> int:
        return 8 * REGIONS * len(self.sources)

    @property
    def entries(self) -> int:
        return max(REGIONS * len(self.sources) // 16, len(self.points))

    def open_to(self, gaps: Tensor) -> "tuple[Shortlist, Tensor]":
        (regions, longest), n = self._regions, len(self.points)
        ranks = (gaps * 2**30).long().mul_(n).add_(torch.arange(n, device=gaps.device))
        lowest = ranks.amin(-1, keepdim=True)
        ranks = lowest.repeat(1, REGIONS).scatter_reduce_(
            1, regions.expand_as(ranks), ranks, "amin", include_self=False
        )
        return Shortlist(self.sources, ranks % n, regions, self._table_to(ranks % n), longest / _UNITS), lowest % n

    def _table_to(self, targets: Tensor) -> Tensor:
        """Return the ``table`` of a ``Shortlist``. Costs are rounded up, so no plan leaves the ball."""
        if self.cost is None:
            to, of = self._expanded
            units = (to[targets] @ of).sqrt_()
        else:
            units = self.cost.T[targets][..., self.sources] * (_UNITS / self._regions[1])
        return units.ceil_().int().mul_(REGIONS)

    @cached_property
    def _expanded(self) -> tuple[Tensor, Tensor]:
        """Two float32 matrices whose product is the squared distance in units, and a little more for its rounding."""
        points = (self.points - self.points[0]) * (_UNITS / self._regions[1])
        sizes = points.square().sum(-1, keepdim=True) * (1 + 2**-20) + 1
        to, of = torch.cat([points, sizes, sizes**0], -1), torch.cat([-2 * points, sizes**0, sizes], -1)
        return to.float(), of[self.sources].T.float().contiguous()

    @cached_property
    def _regions(self) -> tuple[Tensor, Tensor]:
        """The region of each context, and a bound on any cost. Each centre is as far as can be from those before."""
        costs = [nearest := self._from(self.sources.new_zeros(1))]
        for _ in range(REGIONS - 1):
            costs.append(self._from(nearest.float().argmax(-1)))
            nearest = nearest.minimum(costs[-1])
        longest = 2 * costs[0].max() if self.cost is None else self.cost.max()
        return torch.cat(costs).float().argmin(0), longest.clamp(min=1e-100)


@dataclass(frozen=True, eq=False)
class Shortlist:
    """The moves of some rows, each of which has one target in every region."""

    sources: Tensor
    listed: Tensor  # (rows, REGIONS), the targets
    regions: Tensor  # (n,)
    table: Tensor  # (rows, REGIONS, sources): the cost in whole units, times REGIONS
    unit: Tensor

    def costs(self, plan: Tensor) -> Tensor:
        regions = self.regions.expand(len(plan), -1).gather(1, plan)
        units = self.table.gather(1, regions[:, None])[:, 0] >> _BITS
        return units.mul_(plan != self.sources).double().mul_(self.unit)

    def targets(self, gaps: Tensor, lam: Tensor, safe: Tensor, bold: Tensor) -> Tensor:
        """The least sum has its region in its last bits. ``amin`` finds it ten times as fast as ``argmin`` would."""
        in_units = (gaps / (lam[:, None] * self.unit)).nan_to_num_().clamp_(max=2 * _UNITS).int().mul_(REGIONS)
        size = max(block_entries(gaps.device) // self.table[0].numel(), 1)
        heights = in_units.gather(1, self.listed) + torch.arange(REGIONS, dtype=torch.int32, device=gaps.device)
        blocks = zip(self.table.split(size), heights[..., None].split(size), strict=True)
        least = torch.cat([(costs + added).amin(1) for costs, added in blocks])
        moved = self.listed.gather(1, (least & (REGIONS - 1)).long())
        return moved.where(least < in_units.gather(1, self.sources.expand_as(least)), self.sources)
