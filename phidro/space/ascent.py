"""Scores of decisions, and their ascent from many starts in many studies at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from phidro.gradients import value_and_gradient

Function = Callable[[Tensor], Tensor]

_NUDGE = 1e-6  # a move along the gradient whose projection shows which part of it the limits allow
_BITS = 11  # of a slope that are kept. Along a kink, the steps would magnify how a batch or a device has rounded it.
_CHECK_EVERY = 4  # steps; asking whether all have settled makes the host wait for the device


@dataclass(frozen=True)
class Region:
    """Where ascents may go. Coordinates are ``(S, B, k)``.

    Attributes:
        project: Returns the nearest coordinates that are allowed.
        place: Turns coordinates into the points that are scored.
        holds: Returns whether a projection has succeeded, if it can fail.
        steps: The most steps.
        first_step: Its length.
        tolerance: The length below which a step is a start's last. At 0 nothing is read from the device.
    """

    project: Function
    place: Function
    holds: Function | None
    steps: int
    first_step: float = 0.02
    tolerance: float = 1e-5

    def maximize(self, function: Function, starts: Tensor) -> Tensor:
        """Return a local maximum of a function of coordinates from each start, by projected BFGS.

        Every start tries one point a step, and moves there if it is better. A point that is worse still teaches the
        curvature. Across a kink or a limit that curvature is huge, so the next steps run along it.
        """
        x, identity = starts, torch.eye(starts.shape[-1], dtype=starts.dtype, device=starts.device)
        value, slope = self._evaluate(function, x)
        inverse = identity * (self.first_step / _norm(slope))[..., None]
        length, going = torch.ones_like(value), torch.ones_like(value, dtype=torch.bool)
        for step in range(1, self.steps + 1):
            move = length * (inverse @ slope[..., None])[..., 0]
            trial = self.project(x + move / _norm(move).clamp(min=1))
            new_value, new_slope = self._evaluate(function, trial)
            moved, turned = trial - x, slope - new_slope
            rise, bend = (moved * slope).sum(-1, keepdim=True), (moved * turned).sum(-1, keepdim=True)
            better, curved = going & (new_value > value), (bend > 0.1 * rise.abs()) & new_value.isfinite()
            scaled = moved / bend.where(curved, torch.inf)
            left = identity - scaled[..., None] * turned[..., None, :]
            inverse = left @ inverse @ left.mT + scaled[..., None] * moved[..., None, :]
            shorter = length * torch.where(curved, 0.7, 0.25)
            length = torch.where(better, torch.where(curved, 1.0, 4 * length), shorter)
            x, value, slope = trial.where(better, x), new_value.where(better, value), new_slope.where(better, slope)
            going &= (_norm(move) > self.tolerance) | (better & ~curved)
            if self.tolerance and step % _CHECK_EVERY == 0 and not going.any():
                break
        return x

    def _evaluate(self, function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = value_and_gradient(function, x)
        value, gradient = value.nan_to_num(-torch.inf, None, -torch.inf), gradient.nan_to_num(0, 0, 0)
        scale = _NUDGE / _norm(gradient)
        slope = (self.project(torch.addcmul(x, scale, gradient)) - x) / scale
        unit = _norm(slope).log2().floor().sub(_BITS).exp2()
        slope = (slope / unit).round() * unit
        return (value if self.holds is None else value.where(self.holds(x), -torch.inf))[..., None], slope


class Score:
    """A function to maximise over the decisions of each study: ``(S, B, d_x)`` gives ``(S, B)``.

    A search spends ``rounds`` on random neighbours, and then up to ``steps`` on the gradient.
    """

    rounds, steps = 5, 0

    def __init__(self, function: Function, block_size: int, steps: int = 0) -> None:
        self.function, self.block_size, self.steps = function, block_size, steps

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1] <= self.block_size:
            return self.function(x)
        return torch.cat([self.function(block) for block in x.tensor_split(-(-x.shape[1] // self.block_size), 1)], 1)

    @torch.no_grad()
    def at(self, x: Tensor) -> Tensor:
        """Return the scores without a gradient, and with NaN as the worst."""
        return self(x).nan_to_num(-torch.inf)

    def through(self, function: Function) -> "Score":
        """Return another function that is worth the same effort."""
        return Score(function, self.block_size, self.steps)

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        """Return better coordinates for each start. A subclass may know a better way than the plain gradient."""
        return region.maximize(lambda coordinates: self(region.place(coordinates)), starts)


def _norm(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=-1, keepdim=True).clamp(min=1e-100)
