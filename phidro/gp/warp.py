"""A monotone transform of the outcome under which it is nearer to a GP with even noise."""

from dataclasses import dataclass

import numpy as np
import torch
from botorch.models.transforms.outcome import OutcomeTransform
from torch import Tensor

_REACH = 0.1  # of the range of the outcomes: how near an end they count as piled up
_NODES = 4096
_TABULATED = 8.0  # standard deviations of the warped outcome; beyond them the inverse is a line


@dataclass(frozen=True, eq=False)
class Stretch:
    """g is y + w (a asinh((y - low) / w) + b asinh((y - high) / w)), standardised.

    ``low`` and ``high`` are the least and the greatest outcome, and w is a tenth of their distance. A large a suits
    many outcomes near a floor, as with failed reactions, and b a ceiling. Neither is a limit: both tails stay linear.
    """

    outcomes: Tensor  # (N,), all those observed, which are not all equal
    strengths: Tensor  # (a, b)

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return g and dg / dy."""
        low, high = self.outcomes.aminmax()
        width = _REACH * (high - low)
        both = torch.cat([self.outcomes, y])
        offsets = (both[:, None] - torch.stack([low, high])) / width
        known, g = (both + width * offsets.asinh() @ self.strengths).tensor_split([len(self.outcomes)])
        slope = 1 + (1 + offsets[len(known) :].square()).rsqrt() @ self.strengths
        spread = known.std(correction=0)
        return (g - known.mean()) / spread, slope / spread


class Warp(OutcomeTransform):
    """Turns g into the outcome that is expected there, on average over a normal noise in g.

    No data say how the warp goes on above the best outcome. There it is never steeper than the outcome's standard
    deviation for each one of g, so that it does not magnify a GP's overshoot into a promise.
    """

    def __init__(self, stretch: Stretch, noise: Tensor) -> None:
        super().__init__()
        self.stretch, (low, high) = stretch, stretch.outcomes.aminmax()
        y = (low + high) / 2 + (high - low) * torch.linspace(-7, 7, 4 * _NODES, dtype=low.dtype).to(low).sinh() / 4
        grid = torch.linspace(-_TABULATED, _TABULATED, _NODES + 1, dtype=torch.float64, device="cpu").numpy()
        nodes, weights = _normal_quadrature(9)
        noisy = grid + noise.sqrt().item() * nodes[:, None]
        g, slope = stretch(y)[0], stretch(high[None])[1].clamp(max=1)
        y = y.minimum(high + slope * (y - high))
        self.table = y.new_tensor(weights @ np.interp(noisy, g.cpu().numpy(), y.cpu().numpy()))
        self.rises = self.table.diff()

    def forward(self, Y: Tensor, Yvar: None = None, X: None = None) -> tuple[Tensor, None]:
        return self.stretch(Y.flatten())[0].view(Y.shape), None

    def untransform(self, Y: Tensor, Yvar: None = None, X: None = None) -> tuple[Tensor, None]:
        return self.outcome(Y), None

    def outcome(self, g: Tensor) -> Tensor:
        """Return the outcome that is expected at values of g."""
        position = (g + _TABULATED) * (_NODES / 2 / _TABULATED)
        index = position.detach().long().clamp_(0, _NODES - 1)
        return torch.addcmul(self.table.take(index), position - index, self.rises.take(index))

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the outcome where g is normal."""
        nodes, weights = map(mean.new_tensor, _normal_quadrature(15))
        values = self.outcome(mean[..., None] + variance.clamp(min=1e-300).sqrt()[..., None] * nodes)
        return values @ weights, (values - (values @ weights)[..., None]).square() @ weights


def _normal_quadrature(n: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n)
    return nodes, weights / weights.sum()
