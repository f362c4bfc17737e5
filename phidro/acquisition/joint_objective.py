"""The dual objective in coordinates that suit gradient ascent."""

import math

import torch
from torch import Tensor

from phidro.acquisition.dual import DualUpperConfidenceBound
from phidro.divergences import solve_worst_case
from phidro.models import map_blocks


class JointObjective:
    """The dual in z = (x scaled to the unit cube, ln lam, t / unit), where b = min_c v(x, c) + lam t.

    Values are standardised, so steps and tolerances do not depend on the outcome's units. Tying b to the smallest
    value turns the dual's domain into a box, and keeps the objective well behaved as lam falls to 0. Evaluating it
    reads nothing back from the device.
    """

    def __init__(self, dual: DualUpperConfidenceBound, bounds: Tensor, starts: Tensor) -> None:
        self.exact, self.ball = dual.exact, dual.ball.to(bounds.device)
        self.route = self.exact.route(starts)
        self.origin, self.width = bounds[0].double(), (bounds[1] - bounds[0]).double()
        self.dtype = bounds.dtype
        divergence, weights = self.ball.divergence, self.ball.weights.double()
        self.reference = weights / weights.sum()
        [self.supported] = weights.nonzero(as_tuple=True)
        self.weights = self.reference[self.supported]
        # Radius 0 has no finite duals; 1e-12 has, and moves the value by a millionth of its spread.
        self.radius = min(max(self.ball.radius, 1e-12), 1e30)
        self.unit = min(math.sqrt(self.radius), 1.0)  # t is of this order

        values = self._values(starts)[:, self.supported]
        level = values @ self.weights
        spread = ((values - level.mean()).square() @ self.weights).mean().sqrt()
        self.level, self.spread = level.mean(), spread.where(spread > 0, 1.0)

        # At the optimum t = phi'(q / p) in the worst context, where q / p lies between 1 and 1 / p.
        ratio = 1 / self.weights.min()
        steepest = ((divergence.phi(2 * ratio) - divergence.phi(ratio)) / ratio).item()
        if divergence.reaches_zero_weights:
            pole = divergence.slope_at_infinity - 1e-9
            steepest = pole if len(self.supported) < len(weights) else min(steepest, pole)
        # lam * radius bounds what lam adds to the value, so the ends of its range lose nothing that matters.
        lams = [math.log(1e-8 / max(self.radius, 1.0)), math.log(1e4 / self.unit)]
        duals = self.origin.new_tensor(
            [[lams[0], divergence.slope_at_one / self.unit], [lams[1], steepest / self.unit]]
        )
        self.lower = torch.cat([torch.zeros_like(self.origin), duals[0]])
        self.upper = torch.cat([torch.ones_like(self.origin), duals[1]])

    def __call__(self, z: Tensor) -> Tensor:
        """``(restarts, d_x + 2)`` gives ``(restarts,)``."""
        return map_blocks(self._score, z, self.route.block_size)

    def decisions(self, z: Tensor) -> Tensor:
        """Return the x of each z."""
        return (self.origin + self.width * z[:, :-2]).to(self.dtype)

    def lift(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each x as a z with its exact duals, and its exact standardised value."""
        values = (self._values(x) - self.level) / self.spread
        worst = solve_worst_case(values, self.reference, self.ball.divergence, self.radius)
        t = torch.where(worst.lam > 0, (worst.b - self._smallest(values)) / worst.lam, 0.0)
        unit_x = (x - self.origin) / self.width.where(self.width > 0, 1.0)
        z = torch.cat([unit_x, worst.lam.log()[:, None], t[:, None] / self.unit], -1)
        return z.clamp(self.lower, self.upper), worst.value

    def _score(self, z: Tensor) -> Tensor:
        values = (self._values(self.decisions(z)) - self.level) / self.spread
        lam, t, smallest = z[:, -2].exp(), z[:, -1] * self.unit, self._smallest(values)
        s = t[:, None] - (values[:, self.supported] - smallest[:, None]) / lam[:, None]
        return smallest + lam * (t - self.radius - self.ball.divergence.conjugate(s) @ self.weights)

    def _values(self, x: Tensor) -> Tensor:
        return self.exact.optimistic_values(self.route, x, self.exact.beta).double()

    def _smallest(self, values: Tensor) -> Tensor:
        return (values if self.ball.divergence.reaches_zero_weights else values[:, self.supported]).amin(-1)
