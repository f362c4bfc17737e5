"""Adjusting the weights of a few contexts until they have the moments of the distribution that they stand for.

A feature is a function of the contexts whose true mean is known. Most are functions of the scores z, which are the
contexts on the scale of standard normal ones.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phidro.ambiguity.marginal import Marginal, interpolate
from phidro.ambiguity.tabulation import Table

_RATES = (6, 3, 8, 1.5)  # by importance; the mean of exp(k z) rests on scores near k, so these watch the whole tail
_LEEWAY = 1.2  # few rows lie in several tails at once, so the means there are held only within this factor
_DAMPING = 0.02  # leaves alone what only a wild change of the weights could mend
_STEPS = 16


@dataclass(frozen=True)
class Moments:
    """The true means of features. ``joint`` is the table of all the contexts, unless they are independent."""

    marginals: list[Marginal]
    joint: Table | None

    def calibrated(self, tries: list[Table]) -> Table:
        """Return the try with the truest tails, with weights adjusted to every feature."""
        n, d = tries[0].values.shape
        axes = torch.cat([torch.eye(d), -torch.eye(d)]).double()
        along = torch.cat([rate * axes for rate in _RATES[: max(n // (12 * d), 1)]])
        across = _RATES[0] * _diagonals(d)
        rates = torch.cat([along, across / 2, across])
        truth = self._mean_growth(rates)

        def growth(rows: Table) -> Tensor:
            return (self._scores(rows.values) @ rates.T).exp() / truth

        rows = self._completed(min(tries, key=lambda rows: float((rows.masses @ growth(rows)).log().norm())))
        # A weight can always fall, but it can rise only in a corner that has a row. Few corners can each get one.
        least = torch.zeros_like(truth)
        for k in range(len(rates) - len(across), len(rates)) if d <= 3 and n >= 4 * len(across) else ():
            least[k] = 1 / _LEEWAY
            if (found := rows.masses @ growth(rows)[:, k]) < least[k]:
                extra = Table(self._typical(rates[k])[None], rows.masses[:1])
                rows = rows.joined(extra.values, (1 - found) / growth(extra)[:, k])
        most = torch.full_like(truth, _LEEWAY)
        least[: len(along)] = most[: len(along)] = 1
        others = self._along_each(rows.values) + self._in_pairs(rows.values)
        features, means = (torch.cat(side, -1) for side in zip(*others, strict=True))
        limits = torch.cat([least, means]), torch.cat([most, means])
        return Table(rows.values, _adjusted(rows.masses, torch.cat([growth(rows), features], -1), *limits))

    def _scores(self, values: Tensor) -> Tensor:
        pairs = zip(self.marginals, values.T, strict=True)
        return torch.stack([interpolate(each.values, each.scores, column) for each, column in pairs], -1)

    @cached_property
    def _joint_scores(self) -> Tensor:
        assert self.joint is not None
        return self._scores(self.joint.values)

    def _mean_growth(self, rates: Tensor) -> Tensor:
        """Return the mean of exp(rate . z) for each of the rates, ``(k, d)``."""
        if self.joint is not None:
            return torch.cat([self.joint.masses @ (self._joint_scores @ some.T).exp_() for some in rates.split(8)])
        means = rates.new_ones(len(rates))
        for each, column in zip(self.marginals, rates.T, strict=True):
            distinct, position = column.unique(return_inverse=True)
            means *= (each.masses @ (each.scores[:, None] * distinct).exp_())[position]
        return means

    def _typical(self, rate: Tensor) -> Tensor:
        """Return a row, ``(d,)``, from the middle of those on which the mean of exp(rate . z) rests."""

        def middle(masses: Tensor, scores: Tensor, rate: Tensor) -> Tensor:
            return (scores - (masses.log() + scores @ rate).softmax(0) @ scores).norm(dim=-1).argmin()

        if self.joint is not None:
            return self.joint.values[middle(self.joint.masses, self._joint_scores, rate)]
        pairs = zip(self.marginals, rate[:, None], strict=True)
        return torch.stack([each.values[middle(each.masses, each.scores[:, None], its)] for each, its in pairs])

    def _completed(self, rows: Table) -> Table:
        """Add the table's likeliest row for each end of a range, or each of a few values, that the rows lack."""
        if self.joint is None:
            return rows
        n = len(rows.values)
        for j, each in enumerate(self.marginals):
            needed = torch.arange(len(each.values)) if len(each.values) <= n else torch.tensor([0, -1])
            lacking = needed[~torch.isin(each.values[needed], rows.values[:, j])]
            picks = self.joint.masses.where(self.joint.values[:, j] == each.values[lacking, None], 0).argmax(-1)
            rows = rows.joined(self.joint.values[picks], each.masses[lacking])
        return rows

    def _along_each(self, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return features and their means: each context's mass around some knots, and on its ends."""
        (n, d), found = values.shape, []
        size = min(max(n // (10 * d), 2), 32)
        for each, column in zip(self.marginals, values.T, strict=True):
            # Knots lie in the bulk and on the ends. One in a tail, between rows, would drag a far row's weight up.
            bulk = each.nodes(size, even=0) if len(each.values) > n // 4 else column
            knots = torch.cat([bulk, column.min()[None], column.max()[None]]).unique()
            ends = torch.tensor([0, -1])[each.piled]
            found.append((interpolate(knots, torch.eye(len(knots)).double(), column), each.onto(knots)))
            found.append(((column[:, None] == each.values[ends]).double(), each.masses[ends]))
        return found

    def _in_pairs(self, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the same for as many products of two contexts' powers as the rows can bear."""
        (n, d), z, found = values.shape, self._scores(values), []
        first, second = torch.triu_indices(d, d, 1)

        def power(scores: Tensor, exponent: int) -> Tensor:
            return (scores / 4).tanh() ** exponent  # bounded, so that no far row dominates

        for a, b in [(1, 1), (1, 2), (2, 1), (2, 2)][: n // (8 * len(first)) or int(2 * d * d < n)]:
            if self.joint is None:
                sides = (torch.stack([each.masses @ power(each.scores, p) for each in self.marginals]) for p in (a, b))
                means = torch.outer(*sides)
            else:
                means = (power(self._joint_scores, a).T * self.joint.masses) @ power(self._joint_scores, b)
            found.append((power(z, a)[:, first] * power(z, b)[:, second], means[first, second]))
        return found


def _diagonals(d: int) -> Tensor:
    """Return unit vectors between the axes: to every edge and corner of a cube, or random ones if those are many."""
    steps = torch.randint(-1, 2, (32, d)) if d > 3 else torch.cartesian_prod(*[torch.arange(-1, 2)] * d)
    return normalize(steps[steps.abs().sum(-1) > 1].double(), dim=-1)


def _adjusted(masses: Tensor, features: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """Change the logarithms of the masses least, so that the mean of each feature lies between its limits.

    These are damped Gauss-Newton steps. A row that adds little to every mean hardly moves, however far out it lies.
    """
    for _ in range(_STEPS):
        means = masses @ features
        active = (means <= least) | (means >= most)
        parts = masses[:, None] * features[:, active]
        scale = parts.norm(dim=0).clamp(min=1e-30)
        parts, residual = parts / scale, (means.clamp(least, most) - means)[active] / scale
        step = parts @ torch.linalg.solve(parts.T @ parts + _DAMPING * torch.eye(len(scale)), residual)
        masses = masses * step.clamp(-0.5, 0.5).exp()
    return masses
