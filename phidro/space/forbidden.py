"""Forbidden combinations of values, all checked at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.devices import Constant
from phidro.kernels import SAME, keys
from phidro.space.encoding import Space

Entries = Sequence[Mapping[str, Sequence[Any]]]  # each forbids the decisions with one of these values for each name


class Forbidden:
    """A set of entries is a row of 64-bit words, with a bit for each entry."""

    def __init__(self, space: Space, entries: Entries) -> None:
        self.entries, self._spans = entries, space.spans
        self.values = defaultdict[str, dict[Any, list[int]]](lambda: defaultdict(list))  # the entries that have each
        for position, entry in enumerate(entries):
            for name, values in entry.items():
                for value in values:
                    self.values[name][value].append(position)
        self._tables = {name: self._table(name, space.parameters[name].encode) for name in self.values}

    def hits(self, points: Tensor) -> Tensor:
        """Return whether each point, ``(..., width)``, is forbidden."""
        matched = points.new_full((*points.shape[:-1], 1), -1 if self.entries else 0, dtype=torch.int64)
        for name in self._tables:
            matched = matched & self.matched(name, points[..., self._spans[name]])
        return matched.any(-1)

    def matched(self, name: str, columns: Tensor) -> Tensor:
        """Return the entries that list each encoded value of a parameter, or do not name it, ``(..., words)``."""
        edges, sets = (each.on(columns.device) for each in self._tables[name])
        return sets[torch.bucketize(keys(columns), edges)]

    def without(self, names: Sequence[str]) -> np.ndarray:
        """Return the entries that name none of some parameters."""
        return _packed(np.array([entry.keys().isdisjoint(names) for entry in self.entries], dtype=bool))

    def _table(self, name: str, encode: Any) -> tuple[Constant, Constant]:
        """Return the edges of a narrow bucket around the key of each listed value, and the entries of each bucket."""
        listed = self.values[name]
        centres, order = keys(torch.from_numpy(np.array([*map(encode, listed)], dtype=float))).sort()
        sets = np.tile(self.without([name]), (2 * len(listed) + 1, 1))
        for bucket, positions in zip(2 * order.argsort().numpy() + 1, listed.values(), strict=True):
            sets[bucket] |= _packed(np.bincount(positions, minlength=len(self.entries)) > 0)
        margin = (centres.diff(prepend=centres[:1] - 1).min() / 3).clamp(max=SAME)
        return Constant(torch.stack([centres - margin, centres + margin], -1).flatten()), Constant(sets)


def _packed(flags: np.ndarray) -> np.ndarray:
    return np.packbits(np.pad(flags, (0, -len(flags) % 64))).view(np.int64)
