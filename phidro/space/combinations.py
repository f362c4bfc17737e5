"""Finding the allowed combinations of levels and steps where they are too rare to be met by chance.

A combination has a position for each parameter: that of its level or step, or for a real one its share of the range.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import scipy
import torch

from phidro.space.encoding import Space
from phidro.space.forbidden import Forbidden
from phidro.space.parameters import Ordinal
from phidro.space.polytope import TOLERANCE

_TRIED = 2**17  # ways to extend the combinations by one parameter
_NODES = 10_000  # of an integer program
_INFEASIBLE = 2  # the status that SciPy gives one


class _Step(NamedTuple):
    """The combinations up to one parameter."""

    parameter: int
    parents: np.ndarray  # the combination of the step before that each extends
    positions: np.ndarray
    is_complete: bool  # whether every extension was tried


@dataclass(frozen=True)
class Combinations:
    """Those that are not forbidden, and whose shares s can have ``lower <= matrix @ s <= upper``."""

    space: Space
    forbidden: Forbidden
    matrix: np.ndarray  # (constraints, parameters)
    lower: np.ndarray
    upper: np.ndarray

    def are_at_most(self, n: int) -> bool:
        """Return whether they can all be listed, and are no more than n."""
        count = 1
        for step in self._steps():
            if not step.is_complete:
                return False
            count = len(step.positions)
        return count <= n

    def listed(self, n: int) -> tuple[np.ndarray, bool]:
        """Return up to n, with 0 for each real parameter, and whether there is no other."""
        steps = [*self._steps()]
        count = len(steps[-1].positions) if steps else 1
        rows = np.random.default_rng(0).permutation(count)[:n]
        found = np.zeros((len(rows), len(self._kinds)))
        for step in reversed(steps):
            found[:, step.parameter], rows = step.positions[rows], step.parents[rows]
        return np.unique(found, axis=0), count <= n and all(step.is_complete for step in steps)

    def solved(self, n: int) -> tuple[np.ndarray, bool]:
        """Return up to n by an integer program with random costs, and whether it proves that there is none.

        Its unknowns are the positions, and then for each of the ``_stretches`` whether its parameter lies in it.
        """
        kinds, stretches = self._kinds, [*self._stretches()]
        k, (owners, firsts, lasts) = len(kinds), np.array([each[:3] for each in stretches]).reshape(-1, 3).T
        tops = np.array([1 if kind.size == math.inf else kind.size - 1 for kind in kinds], dtype=float)
        uneven = np.array([isinstance(kind, Ordinal) for kind in kinds])
        own, eye = (owners == np.arange(k)[:, None]).astype(float), np.eye(k)
        named = own.any(-1)
        shares = [self._shares(j, np.array([first]))[0] * uneven[j] for j, first, _, _ in stretches]
        sums = np.c_[self.matrix * ~uneven / tops.clip(min=1), self.matrix @ (own * shares)]
        units = np.sqrt(abs(sums).min(-1, initial=1, where=sums != 0) * abs(sums).max(-1, initial=1e-12))
        bans = scipy.sparse.lil_array((len(self.forbidden.entries), k + len(stretches)))
        for column, (*_, entries) in enumerate(stretches, k):
            bans[entries, column] = 1
        limit = scipy.optimize.LinearConstraint
        constraints = [
            limit(sums / units[:, None], self.lower / units, self.upper / units),
            limit(np.c_[0 * eye, own][named], 1, 1),
            limit(np.c_[eye, -own * firsts][named], lb=0),
            limit(np.c_[eye, -own * lasts][named], ub=0),
            limit(bans, ub=np.array([len(entry) - 1 for entry in self.forbidden.entries])),
        ]
        whole, found = np.r_[[kind.size < math.inf for kind in kinds], np.ones(len(stretches))], []
        for costs in np.random.default_rng(0).normal(size=(n, k + len(stretches))):
            result = scipy.optimize.milp(
                costs / np.r_[tops.clip(min=1), np.ones(len(stretches))],
                integrality=whole,
                bounds=scipy.optimize.Bounds(0, np.r_[tops, np.ones(len(stretches))]),
                constraints=constraints,
                options={"node_limit": _NODES, "mip_rel_gap": math.inf},
            )
            if result.x is None:
                break
            found.append(np.where(whole, result.x.round(), result.x)[:k])
        return np.array(found).reshape(-1, k), result.status == _INFEASIBLE

    def _steps(self) -> Iterator[_Step]:
        """Grow the combinations by a parameter at a time, the most restricted first.

        One is dropped as soon as it is forbidden or out of reach of the constraints. Where there are too many ways to
        go on, a random part of them is taken.
        """
        random, names, kinds = np.random.default_rng(0), [*self.space.parameters], self._kinds
        ties = (self.matrix != 0).sum(0) + [sum(name in entry for entry in self.forbidden.entries) for name in names]
        discrete = [j for j, kind in enumerate(kinds) if kind.size < math.inf]
        sums, matched = np.zeros((1, len(self.matrix))), self.forbidden.without([])[None]
        to_come = np.ones(len(kinds), dtype=bool)
        for j in sorted(discrete, key=lambda j: (kinds[j].size > 1, -ties[j])):
            to_come[j] = False
            firsts, counts = self._within_reach(j, sums, to_come)
            if is_complete := bool(counts.sum() <= _TRIED):
                rows = np.arange(len(counts)).repeat(counts.astype(int))
                positions = np.arange(len(rows)) + (firsts + counts - counts.cumsum())[rows]
            else:
                rows = np.arange(len(counts)).repeat(random.multinomial(_TRIED, counts / counts.sum()))
                positions = firsts[rows] + np.floor(counts[rows] * random.random(_TRIED))
            matched = matched[rows] & self._matched(j, positions)
            kept = ~(matched & self.forbidden.without([*compress(names, to_come)])).any(-1)
            rows, positions, matched = rows[kept], positions[kept], matched[kept]
            sums = sums[rows] + np.outer(self._shares(j, positions), self.matrix[:, j])
            yield _Step(j, rows, positions, is_complete)

    @cached_property
    def _kinds(self) -> list:
        return [*self.space.parameters.values()]

    def _within_reach(self, j: int, sums: np.ndarray, to_come: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first position of a parameter at which the rest could meet each constraint, and their number."""
        kind, weights, named = self._kinds[j], self.matrix[:, j], self.matrix[:, j] != 0
        least = self.lower - TOLERANCE - self.matrix.clip(min=0) @ to_come
        most = self.upper + TOLERANCE - self.matrix.clip(max=0) @ to_come
        ends = np.where(weights > 0, [least, most], [most, least])[:, None, named]
        low, high = (ends - sums[:, named]) / weights[named]
        low, high = low.max(-1, initial=0), high.min(-1, initial=1)
        if isinstance(kind, Ordinal):
            ladder = self._shares(j, np.arange(kind.size))
            firsts, ends = ladder.searchsorted(low), ladder.searchsorted(high, "right")
        else:
            firsts, ends = np.ceil(low * (kind.size - 1)), np.floor(high * (kind.size - 1)) + 1
        return firsts, (ends - firsts).clip(min=0)

    def _matched(self, j: int, positions: np.ndarray) -> np.ndarray:
        """Return ``Forbidden.matched`` for some positions of a parameter."""
        if (name := [*self.space.parameters][j]) not in self.forbidden.values:
            return self.forbidden.without([])
        distinct, places = np.unique(positions, return_inverse=True)
        return self.forbidden.matched(name, self._kinds[j].encoded(torch.tensor(distinct).double())).numpy()[places]

    def _stretches(self) -> Iterator[tuple[int, int, int, list[int]]]:
        """Yield the runs of positions that are alike: the parameter, the first and last, and the entries with them."""
        for j, (name, kind) in enumerate(self.space.parameters.items()):
            listed = {kind.position(value): entries for value, entries in self.forbidden.values.get(name, {}).items()}
            listed.pop(None, None)
            if isinstance(kind, Ordinal) or name in self.forbidden.values:
                cuts = range(kind.size) if isinstance(kind, Ordinal) else [*listed, *(each + 1 for each in listed)]
                for first, end in pairwise(sorted({0, *cuts, int(kind.size)})):
                    yield j, first, end - 1, listed.get(first, [])

    def _shares(self, j: int, positions: np.ndarray) -> np.ndarray:
        if isinstance(kind := self._kinds[j], Ordinal):
            return kind.encoded(torch.tensor(positions)).numpy()[:, 0]
        return positions / max(kind.size - 1, 1)
