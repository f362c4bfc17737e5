"""What a surrogate is given, and what it gives back. Every tensor starts with the axis of studies."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from phidro.batches import by_study
from phidro.gp import GP
from phidro.gp.warp import Warp
from phidro.surrogate.prior import GPPrior

if TYPE_CHECKING:
    from botorch.models.model import Model

T = TypeVar("T")
MEMBERS = 8  # the most that an ensemble has
_REMEMBERED = 4  # fits of one outcome: with and without the warp, on all the rows and on those of the last refit


def ensemble_size(rows: int, cells: int = 1) -> int:
    """Return how many members a study has. A large one leaves less open, and each member costs more."""
    return 2 if cells * rows**2 > 2**31 else MEMBERS if max(rows, cells) <= 800 else MEMBERS // 2


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows that have one outcome, encoded, on the CPU.

    Models are of the targets: outcome = level + scale * target. The scale is negative if small outcomes are good.
    """

    prior: GPPrior
    points: Tensor  # (S, N, d)
    outcomes: Tensor  # (S, N)
    device: torch.device
    seeds: Sequence[int]
    memories: Sequence[dict]  # where each study keeps its latest fits of this outcome
    sign: int = 1
    deviation: float | None = None  # of a measurement, if that is known
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the outcome's true value
    limits: tuple[float, ...] = ()  # and any target
    refit_every: int = 1

    @cached_property
    def units(self) -> Tensor:
        """The level and the scale, ``(2, S)``. Unlike BoTorch's ``Standardize``, they have no floor with a unit.

        An outcome that has been constant has no spread. Its scale is the first distance that the study does know, in
        the outcome's own units: to its nearest limit, to an end of its range, of its noise, or to 0.
        """
        first, mean = self.outcomes[:, 0], self.outcomes.mean(-1)
        constant = (self.outcomes == first[:, None]).all(-1)
        spread = self.outcomes.std(-1, correction=min(self.outcomes.shape[-1] - 1, 1))
        if constant.any():
            spread = spread.where(~constant, first.clone().apply_(self._known_distance))
        return torch.stack([first.where(constant, mean), self.sign * spread])

    def _known_distance(self, value: float) -> float:
        to_limits, to_ends = (sorted(abs(each - value) for each in marks) for marks in (self.limits, self.bounds))
        distances = [*to_limits, *to_ends, self.deviation or 0, abs(value), 1.0]
        return next(each for each in distances if 0 < each < math.inf)

    @cached_property
    def targets(self) -> Tensor:
        return (self.outcomes - self.units[0, :, None]) / self.units[1, :, None]

    @cached_property
    def on_device(self) -> "Uploaded":
        units = self.units.T[:, None].expand(-1, self.points.shape[1], -1)
        whole = torch.cat([self.points, self.targets[..., None], units], -1).to(self.device)
        level, scale = whole[:, 0, -2], whole[:, 0, -1]
        noise = None if self.deviation is None else (self.deviation / scale).square()[:, None, None]
        return Uploaded(whole[..., :-3], whole[..., -3], level, scale, noise)

    @cached_property
    def warp(self) -> Warp:
        return Warp.of(self.on_device.targets)

    def in_units(self, targets: Tensor) -> Tensor:
        """Return predictions as outcomes, within their range."""
        there = self.on_device
        return torch.addcmul(by_study(there.level, targets), by_study(there.scale, targets), targets).clamp(
            *self.bounds
        )

    def possible(self, targets: Tensor) -> Tensor:
        """Return predictions within the range that the outcome can take."""
        if self.bounds == (-math.inf, math.inf):
            return targets
        ends = [by_study((end - self.on_device.level) / self.on_device.scale, targets) for end in self.bounds]
        return targets.clamp(*ends[:: self.sign])

    @cached_property
    def at_last_refit(self) -> Self:
        """The first k floor(N / k) rows, which the search takes its hyperparameters from, whatever was asked before."""
        rows = self.points.shape[1] // self.refit_every * self.refit_every
        if rows in (0, self.points.shape[1]):
            return replace(self, refit_every=1)
        return replace(self, points=self.points[:, :rows], outcomes=self.outcomes[:, :rows], refit_every=1)

    def of_studies(self, studies: list[int]) -> Self:
        """Return those of some studies."""
        if len(studies) == len(self.seeds):
            return self
        seeds, memories = [self.seeds[i] for i in studies], [self.memories[i] for i in studies]
        return replace(
            self, points=self.points[studies], outcomes=self.outcomes[studies], seeds=seeds, memories=memories
        )

    def remembered(self, kind: Hashable, fit: Callable[[Self], Sequence[T]]) -> list[T]:
        """Return each study's fit of these rows. Only those are made that a study does not have yet."""
        pairs = zip(self.points.numpy(), self.outcomes.numpy(), strict=True)
        keys = [(kind, points.tobytes(), outcomes.tobytes()) for points, outcomes in pairs]
        found = [memory.get(key) for memory, key in zip(self.memories, keys, strict=True)]
        missing = [study for study, each in enumerate(found) if each is None]
        for study, made in zip(missing, fit(self.of_studies(missing)) if missing else [], strict=True):
            found[study] = self.memories[study][keys[study]] = made
            for old in list(self.memories[study])[:-_REMEMBERED]:
                del self.memories[study][old]
        return found  # type: ignore[return-value]


class Uploaded(NamedTuple):
    """Observations on their device."""

    points: Tensor
    targets: Tensor
    level: Tensor  # (S,)
    scale: Tensor
    noise: Tensor | None  # (S, 1, 1), its variance among the targets, if that is known


class Cells(NamedTuple):
    """Where a decision is judged: in each context, ``(S, m, d_c)``, and with each error of its own, ``(K, d_x)``."""

    contexts: Tensor
    errors: Tensor | None = None


class Ensemble(Protocol):
    """All that the data leave open about the outcome in some cells. x is ``(S, B, d_x)``."""

    @property
    def guide(self) -> GP:
        """The most probable GP, which is far quicker to ask."""

    def mean(self, x: Tensor) -> Tensor:
        """Return the posterior mean, ``(S, B, n)``."""

    def sample(self, x: Tensor, normals: Tensor, shaken: bool = False) -> Tensor:
        """Return ``(S, B, samples, n)``. With ``shaken``, as many follow that allow for rows that fit badly too."""


class Posterior(Protocol):
    """The model of one outcome's targets. It never changes, and is fitted when it is first needed."""

    @property
    def observations(self) -> Observations: ...

    @property
    def gaussian(self) -> "Posterior":
        """The one that a method's own parts see, whose posterior is not warped."""

    def model(self) -> "Model":
        """Return the BoTorch model of the one study."""

    def bind(self, cells: Cells) -> GP:
        """Return the most probable GP, by which the search goes."""

    def condition(self, points: Tensor) -> "Posterior":
        """Return the posterior once experiments at ``(S, k, d)`` have turned out as expected."""

    def expecting(self, target: float) -> "Posterior":
        """Return the posterior whose search expects this target, in place of 0, where nothing has been run."""

    def ensemble(self, cells: Cells, alike: Sequence[list[int]] = ()) -> Ensemble:
        """Each of ``alike`` has the columns of levels that no row has. The first stands for the worst of them."""


class Surrogate(Protocol):
    """A way to model an outcome."""

    @property
    def batchable(self) -> bool:
        """Whether it takes more than one study at a time."""

    @property
    def knows_inputs(self) -> bool:
        """Whether it uses their kinds and a known noise, and sees all the levels alike that no row has."""

    def fit(self, observations: Observations) -> Posterior: ...
