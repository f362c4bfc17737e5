"""What is to be learnt, if not all of theta: some of its entries, or any function of it.

The gain about a function is that about the cell of a grid in which its value falls. The grid grows finer with the
sample, and a function with few values has a cell for each.

Axes: c trials, n outcomes, m inner parameters, k entries of the target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phidro.design.estimators.estimate import Bracket
from phidro.design.estimators.nested import Trials, listed_outcomes, sample_weights
from phidro.design.model.likelihood import DesignModel
from phidro.design.model.prior import VectorPrior
from phidro.design.model.quasi_random import sobol
from phidro.devices import sum_by_index

Target = Sequence[int] | Callable[[Tensor], Tensor] | None
"""Indices of parameters, or a function from theta (..., p) to a number (...) or a few (..., k). None means all."""

_MOST_ENTRIES = 4
_TINY = 1e-300
_CAUTIONS = (1.0, 0.01)  # the second suits outcomes that leave no doubt about the cell


def indices(target: Sequence[int] | None, size: int) -> list[int]:
    """Check a list of parameters."""
    if target is None:
        return list(range(size))
    wanted = torch.as_tensor(target).reshape(-1).tolist()
    valid = all(type(i) is int and -size <= i < size for i in wanted)
    if not valid or not wanted or len({i % size for i in wanted}) < len(wanted):
        raise ValueError(f"target is {target}; give distinct indices of the prior's {size} parameters.")
    return [i % size for i in wanted]


def as_function(target: Target, size: int) -> Callable[[Tensor], Tensor]:
    """Return the map from theta (..., p) to the target (..., k), in float64."""
    if not callable(target):
        wanted = indices(target, size)
        return lambda theta: theta[..., wanted].double()

    def checked(theta: Tensor) -> Tensor:
        rows = theta.reshape(-1, size)
        values = torch.as_tensor(target(rows), device=theta.device).double()
        if values.ndim not in (1, 2) or len(values) != len(rows) or not values.numel():
            raise ValueError(
                f"target made {tuple(values.shape)} of theta {tuple(rows.shape)}; index it as theta[..., i], and "
                "return a number or a vector for each row."
            )
        if (wrong := ~values.view(len(rows), -1).isfinite().all(-1)).any():
            raise ValueError(f"target is not finite at theta {rows[wrong][0].tolist()}.")
        return values.reshape(*theta.shape[:-1], -1)

    return checked


@dataclass(frozen=True)
class Grid:
    """Cells for the values of a target. They are equally wide in normal scores, so that the tails are resolved too."""

    edges: list[Tensor]
    smooth: list[bool]  # whether an entry has more values than cells

    @classmethod
    def over(cls, values: Tensor, sample_size: int) -> Self:
        """Fit prior draws (n, k) of the target, with as many cells as a sample of some size can fill."""
        n, k = values.shape
        if k > _MOST_ENTRIES:
            raise ValueError(f"target has {k} entries; the gain about a function can have {_MOST_ENTRIES} at most.")
        bins = 2 * round(sample_size ** (1 / (2 + k)))
        ranks = (torch.special.ndtr(torch.linspace(-3, 3, bins + 1)[1:-1]) * n).long().to(values.device)
        levels = [column.unique() for column in values.T]
        smooth = [len(its) > max(bins, min(sample_size // 16, n // 16)) for its in levels]
        edges = [
            column.sort().values[ranks] if many else (its[1:] + its[:-1]) / 2
            for column, its, many in zip(values.T, levels, smooth, strict=True)
        ]
        return cls(edges, smooth)

    def coarser(self) -> Self:
        """Return the grid with cells of twice the width."""
        pairs = zip(self.edges, self.smooth, strict=True)
        return type(self)([edges[1::2].contiguous() if many else edges for edges, many in pairs], self.smooth)

    def cells(self, values: Tensor) -> tuple[Tensor, int]:
        """Return the cell of each value (..., k), and how many cells there are."""
        cell, count = torch.zeros_like(values[..., 0], dtype=torch.long), 1
        for edges, column in zip(self.edges, values.unbind(-1), strict=True):
            cell, count = cell + count * torch.bucketize(column.contiguous(), edges), count * (len(edges) + 1)
        return cell, count


def prior_values(prior: VectorPrior, function: Callable[[Tensor], Tensor], n: int, device: torch.device) -> Tensor:
    """Return the target (n, k) at evenly spread draws from the prior."""
    return function(prior.draw(sobol(1, n, prior.size))[0].to(device))


def gain_about(function: Callable[[Tensor], Tensor]) -> Callable[[DesignModel, Trials], Bracket]:
    """Return the statistic of the gain about a function of theta.

    The own sample's shares of the cells overrate it. The other sample's, scored on the own, give a lower bound.
    """
    grids: dict[int, Grid] = {}

    def gain(model: DesignModel, trials: Trials) -> Bracket:
        listed = y = listed_outcomes(model, trials)
        if y is None:
            y, _ = model.simulate(trials.truth, trials.design[:, None], trials.noise)
        m, values, exact = trials.own.shape[1], function(trials.own), trials.other is trials.own
        if exact:
            distinct, cell = values[0].unique(dim=0, return_inverse=True)
            own = _Sample.weighed(model, trials, y, trials.own, [(cell[None], len(distinct))])
        else:
            if m not in grids:
                grids[m] = Grid.over(prior_values(model.prior, function, max(m, 4096), y.device), m)
            pair, others = (grids[m], grids[m].coarser()), function(trials.other)
            own = _Sample.weighed(model, trials, y, trials.own, [grid.cells(values) for grid in pair])
            other = _Sample.weighed(model, trials, y, trials.other, [grid.cells(others) for grid in pair])
        evidence = own.log_evidence
        weights = trials.importance * sample_weights(y, evidence) if listed is None else evidence.softmax(-1)
        high = [(weights * own.scored(level, own.log_ratio(level, 0))).sum(-1) for level in range(len(own.before))]
        if exact:
            return Bracket(high[0], torch.zeros_like(high[0]), torch.zeros_like(high[0]))
        guesses = [torch.stack([other.log_ratio(level, caution) for caution in _CAUTIONS]) for level in range(2)]
        low = [(weights * own.scored(level, its)).sum(-1).amax(0) for level, its in enumerate(guesses)]
        fine, coarse = ((most + least) / 2 for most, least in zip(high, low, strict=True))
        lost, untold = _lost_to_cells((fine - coarse).detach(), sum(grids[m].smooth))
        spread = (high[0] - low[0]) / 2 + lost
        return Bracket(fine + lost, spread, spread.where(~untold, torch.inf))

    return gain


def _lost_to_cells(drop: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    """Return the nats that a grid hides, from those that cells of twice the width hide besides.

    Under a normal posterior each entry loses ln(1 + u) / 2, where u goes with the square of the width. Also return
    whether the posterior is so much narrower than a cell that it may be far more.
    """
    ratio = (2 * drop / max(entries, 1)).exp().clamp(1, 3.5)
    return entries * (3 / (4 - ratio)).log() / 2, ratio > 3


@dataclass(frozen=True)
class _Sample:
    """One inner sample's shares of the cells of each of some grids, before and after each outcome."""

    before: list[Tensor]  # (c, 1, cells)
    after: list[Tensor]  # (c, n, cells)
    log_evidence: Tensor  # (c, n)
    doubt: Tensor  # (c, n, 1), one over the effective size

    @classmethod
    def weighed(
        cls, model: DesignModel, trials: Trials, y: Tensor, theta: Tensor, grids: list[tuple[Tensor, int]]
    ) -> Self:
        log_weights, blocks = trials.log_weights.expand(theta.shape[:2])[:, None], []
        for table in model.log_likelihood_table(y, theta, trials.design):
            joint = (table + log_weights).clamp(min=-1e30)
            mass = joint.softmax(-1)
            after = [sum_by_index(mass, cell[:, None], count) for cell, count in grids]
            blocks.append([joint.logsumexp(-1), mass.detach().square().sum(-1, keepdim=True), *after])
            model.work += 3 * mass.numel()
        log_evidence, doubt, *after = (torch.cat(part, 1) for part in zip(*blocks, strict=True))
        return cls([sum_by_index(log_weights.exp(), cell[:, None], n) for cell, n in grids], after, log_evidence, doubt)

    def log_ratio(self, level: int, caution: float) -> Tensor:
        """Return ln(posterior / prior) of each cell, as if `caution` more particles had been spread like the prior."""
        before = self.before[level]
        return (((self.after[level] + _TINY) / (before + _TINY)).clamp(min=_TINY) + caution * self.doubt).log()

    def scored(self, level: int, guess: Tensor) -> Tensor:
        """Return the contrastive bound (c, n) that a guess at the log-ratios earns."""
        return (self.after[level] * guess).sum(-1) - (self.before[level] * guess.exp()).sum(-1).log()
