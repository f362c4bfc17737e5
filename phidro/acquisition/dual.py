"""The dual objective of Husain, Nguyen and van den Hengel (2023), and its ascent in (x, lam, b) together."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.analytic import RobustUpperConfidenceBound, check_beta
from phidro.ambiguity import PhiBall
from phidro.divergences import as_numbers
from phidro.divergences.divergence import CVaR
from phidro.gp import ContextGP, device_of
from phidro.memory import map_blocks, value_and_gradient
from phidro.space import ConstrainedDomain, Domain, LinearConstraint, Real, Region, Score, Space

Mode = Literal["scipy", "adam"]
IndexedConstraint = tuple[Tensor, Tensor, float]

_RADII = 1e-12, 1e30  # 0 and infinity have no finite duals; 1e-12 moves a value by a millionth of its spread
_SCIPY_ROUNDS = 6
_SETTLED = 1e-5  # a round that gains less, in standard deviations of the values, is the last
_ADAM_ROUNDS = [(0.05, 0.01), (0.02, 1e-3), (3e-3, 2e-5)]  # first and last step size
_SLACK = 1e-6  # BoTorch's own tolerance for a constraint


class DualUpperConfidenceBound(AcquisitionFunction):
    """b - lam * radius - lam * E_p[phi*((b - v(x, c)) / lam)], with v = mu + sqrt(beta) sigma.

    Its maximum over (lam, b) is ``RobustUpperConfidenceBound``, whose arguments it takes and which it holds as
    ``exact``. Maximise it over all three with ``optimize_dual_acqf``: no fixed box suits the duals, so
    ``optimize_acqf`` does not.
    """

    def __init__(
        self,
        model: Model,
        ball: PhiBall,
        beta: float = 4.0,
        context_dims: Sequence[int] | None = None,
        maximize: bool = True,
        posterior_transform: PosteriorTransform | None = None,
    ) -> None:
        super().__init__(model)
        if not isinstance(ball, PhiBall):
            raise ValueError(f"Only a PhiBall has duals; use RobustUpperConfidenceBound for a {type(ball).__name__}.")
        if isinstance(ball.divergence, CVaR):
            raise ValueError("cvar has no phi, and so no dual in (lam, b); use RobustUpperConfidenceBound.")
        self.ball, self.beta, self.maximize = ball, check_beta(beta), maximize
        self._exact = RobustUpperConfidenceBound(model, ball, beta, context_dims, maximize, posterior_transform)
        self._held: ContextGP | None = None

    @property
    def exact(self) -> RobustUpperConfidenceBound:
        """The same bound with the duals eliminated."""
        exact = self._exact
        exact.model, exact.ball, exact.beta, exact.maximize = self.model, self.ball, self.beta, self.maximize
        return exact

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        """``batch x 1 x (d_x + 2)``, with columns (x, lam, b), gives ``batch``; -inf outside the dual's domain."""
        points, exact = as_numbers(X).flatten(0, -2), self.exact
        gp = self._held or exact.route(points[:, :-2])
        scores = map_blocks(lambda block: self._score(exact, gp, block), points, gp.block_size)
        return scores.view(X.shape[:-2])

    def pinned(self, like: Tensor) -> Score:
        """Return the objective as a function of x alone, at its best duals. Its ascent is joint in all three."""
        return DualScore(self, like, "scipy", decisions=torch.clone)

    def _score(self, exact: RobustUpperConfidenceBound, gp: ContextGP, points: Tensor) -> Tensor:
        values = exact.optimistic_values(gp, points[:, :-2], self.beta)
        weights, divergence, lam, b = self.ball.weights.to(values), self.ball.divergence, points[:, -2], points[:, -1]
        reachable = values if divergence.reaches_zero_weights else values.where(weights > 0, math.inf)
        excess = b - reachable.amin(-1)
        # The slack admits the exact duals of a context on the pole, which rounding can leave a hair outside.
        slack = 8 * torch.finfo(points.dtype).eps * (b.abs() + lam)
        feasible = (lam >= 0) & (excess <= slack + torch.where(lam > 0, lam * divergence.slope_at_infinity, 0.0))
        # As lam falls to 0 the objective tends to b. Masked entries get harmless arguments, to keep gradients finite.
        inside = feasible & (lam > 0)
        safe_lam = lam.where(inside, 1.0)
        s = ((b[:, None] - values) / safe_lam[:, None]).where(inside[:, None] & (weights > 0), 0.0)
        s = s - (s - divergence.slope_at_infinity * (1 - 1e-15)).clamp(min=0).detach()
        objective = b - safe_lam * (min(self.ball.radius, _RADII[1]) + divergence.conjugate(s) @ weights)
        return torch.where(feasible, torch.where(inside, objective, b), -math.inf)


class DualScore(Score):
    """The dual objective at the exact duals of each x. ``decisions`` turns the points of the search into x."""

    def __init__(self, dual: DualUpperConfidenceBound, like: Tensor, method: Mode, decisions: Callable) -> None:
        self.dual, self.method, self.decisions = dual, method, decisions
        self.exact, self.gp = dual.exact, dual.exact.route(like)
        self.ball = dual.ball.to(like.device).with_radius(float(np.clip(dual.ball.radius, *_RADII)))
        super().__init__(lambda X: map_blocks(self._eliminated, X[:, 0], self.gp.block_size))

    def values(self, x: Tensor) -> Tensor:
        """Return v in each context, ``(B, n)``."""
        return self.exact.optimistic_values(self.gp, x, self.dual.beta).double()

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        """Each round starts the duals at their exact values, which frees a lam that has stalled near 0."""
        joint, points, value = JointCoordinates(self, starts, region), starts, self.at(region.place(starts))
        adam = self.method == "adam" and region.limits is None
        for round_ in range(len(_ADAM_ROUNDS) if adam else _SCIPY_ROUNDS):
            z = joint.lift(points)
            z = adam_round(joint, z, *_ADAM_ROUNDS[round_]) if adam else joint.region.maximize(joint.objective, z)
            new_value = self.at(region.place(z[:, :-2]))
            gain, value = new_value - value, value.maximum(new_value)
            points = z[:, :-2].where(gain[:, None] > 0, points)
            if not (adam or (gain > _SETTLED * joint.spread).any()):
                break
        return points

    def forward(self, lifted: Tensor) -> Tensor:
        """Call the dual at ``(B, d_x + 2)``, without its check for a changed model, which reads from the device."""
        self.dual._held = self.gp
        try:
            return self.dual(lifted[:, None])
        finally:
            self.dual._held = None

    def _eliminated(self, points: Tensor) -> Tensor:
        """The exact bound, plus whatever a subclass's ``forward`` adds to the dual. The sum has the right gradient."""
        x = self.decisions(points)
        value, plain = self.exact.score(self.gp, x), DualUpperConfidenceBound.forward
        if type(self.dual).forward is plain:
            return value
        worst = self.ball.worst_case(self.values(x.detach()))
        lifted = torch.cat([x, worst.lam[:, None], worst.b[:, None]], -1)
        return value + (self.forward(lifted) - plain(self.dual, lifted[:, None]))


class JointCoordinates:
    """z = (a region's coordinates, ln(lam / spread), t / unit), where b = min_c v(x, c) + lam t.

    In these, steps and tolerances do not depend on the outcome's units. Tying b to the smallest value turns the dual's
    domain into a box, and keeps the objective well behaved as lam falls to 0.
    """

    def __init__(self, score: DualScore, starts: Tensor, region: Region) -> None:
        self.score, self.place, ball = score, region.place, score.ball
        divergence, weights = ball.divergence, ball.weights.double()
        self.unit = min(math.sqrt(ball.radius), 1.0)  # t is of this order
        values = self._values(starts)
        self.level = (values @ weights).mean()
        spread = ((values - self.level).square() @ weights).mean().sqrt()
        self.spread = spread.where(spread > 0, 1.0)

        # At the optimum t = phi'(q / p) in the worst context, where q / p lies between 1 and 1 / p.
        ratio = 1 / weights[weights > 0].min()
        steepest = ((divergence.phi(2 * ratio) - divergence.phi(ratio)) / ratio).item()
        if divergence.reaches_zero_weights:
            pole = divergence.slope_at_infinity - 1e-9
            steepest = min(steepest, pole) if weights.all() else pole
        # lam * radius bounds what lam adds to the value, so the ends of its range lose nothing that matters.
        lams = [math.log(1e-8 / max(ball.radius, 1.0)), math.log(1e4 / self.unit)]
        bounds = np.c_[region.bounds, lams, np.array([divergence.slope_at_one, steepest]) / self.unit]
        limits = region.limits and (np.pad(region.limits[0], [(0, 0), (0, 2)]), *region.limits[1:])
        self.region = Region(np.pad(region.units, [(0, 0), (0, 2)], constant_values=1), bounds, limits, tolerance=1e-9)
        self.bounds, self.units = starts.new_tensor(bounds), starts.new_tensor(self.region.units)

    def objective(self, z: Tensor) -> Tensor:
        """Return the dual's own ``forward`` at ``(B, d + 2)``, standardised."""
        x, lam = self.score.decisions(self.place(z[:, :-2])), self.spread * z[:, -2].exp()
        smallest = map_blocks(lambda block: self._smallest(self.score.values(block)), x, self.score.gp.block_size)
        lifted = torch.cat([x, lam[:, None], (smallest + lam * self.unit * z[:, -1])[:, None]], -1)
        return (self.score.forward(lifted) - self.level) / self.spread

    def lift(self, coordinates: Tensor) -> Tensor:
        """Return coordinates with their exact duals."""
        values = self._values(coordinates)
        worst = self.score.ball.worst_case(values)
        t = torch.where(worst.lam > 0, (worst.b - self._smallest(values)) / worst.lam, 0.0)
        duals = torch.stack([(worst.lam / self.spread).log(), t / self.unit], -1)
        return torch.cat([coordinates, duals], -1).clamp(*self.bounds)

    def _values(self, coordinates: Tensor) -> Tensor:
        return self.score.values(self.score.decisions(self.place(coordinates)))

    def _smallest(self, values: Tensor) -> Tensor:
        return values.where(self.score.ball.reachable, math.inf).amin(-1)


def adam_round(joint: JointCoordinates, z: Tensor, first: float, last: float, steps: int = 100) -> Tensor:
    """Take projected Adam steps of shrinking size, with no read from the device, and return the last points."""
    momentum, power = torch.zeros_like(z), torch.zeros_like(z)
    for step in range(1, steps + 1):
        gradient = value_and_gradient(joint.objective, z)[1]
        gradient = gradient.nan_to_num().clamp(-1e3, 1e3) * joint.units  # a step near the pole must not freeze the rest
        momentum.lerp_(gradient, 0.2)
        power.lerp_(gradient.square(), 0.05)
        direction = momentum / (1 - 0.8**step) / ((power / (1 - 0.95**step)).sqrt() + 1e-12)
        z = (z + first * (last / first) ** (step / steps) * direction).clamp(*joint.bounds)
    return z


def optimize_dual_acqf(
    acq_function: DualUpperConfidenceBound,
    bounds: Tensor,
    num_restarts: int = 8,
    raw_samples: int = 256,
    *,
    method: Mode = "scipy",
    fixed_features: Mapping[int, float] | None = None,
    inequality_constraints: Sequence[IndexedConstraint] | None = None,
    equality_constraints: Sequence[IndexedConstraint] | None = None,
) -> tuple[Tensor, Tensor]:
    """Maximise the dual objective over x, lam and b together, all restarts as one batch.

    Args:
        acq_function: The dual objective.
        bounds: ``2 x d_x``, for x alone; the duals need none.
        num_restarts: How many of the raw samples are ascended.
        raw_samples: How many random candidates are scored to choose them. They come from torch's global generator.
        method: ``"scipy"`` (L-BFGS-B, or SLSQP under constraints), or ``"adam"``, whose iterations never leave the
            tensors' device.
        fixed_features: Columns of x to hold at the given values.
        inequality_constraints: BoTorch's (indices, coefficients, rhs), for sum(coefficients * x[indices]) >= rhs.
        equality_constraints: The same, with equality. Constraints need ``method="scipy"``.

    Returns:
        The best x, ``1 x d_x``, and the objective there at its best duals: the exact ``RobustUpperConfidenceBound``.
    """
    if not isinstance(acq_function, DualUpperConfidenceBound):
        raise ValueError(f"Give a DualUpperConfidenceBound; for a {type(acq_function).__name__} use optimize_acqf.")
    if method not in ("scipy", "adam"):
        raise ValueError(f"method must be 'scipy' or 'adam', got {method!r}.")
    if method == "adam" and (inequality_constraints or equality_constraints):
        raise ValueError("Linear constraints need method='scipy'; Adam handles bounds and fixed features only.")
    bounds = as_numbers(bounds).to(device_of(acq_function.model))
    if bounds.ndim != 2 or len(bounds) != 2 or not (bounds[0] <= bounds[1]).all():
        raise ValueError("bounds must be 2 x d_x, with lower limits in the first row and upper ones in the second.")
    if not 1 <= num_restarts <= raw_samples:
        raise ValueError(f"num_restarts is {num_restarts}; give a number from 1 to raw_samples ({raw_samples}).")
    limits = bounds.to(torch.float64, copy=True)
    for column, value in (fixed_features or {}).items():
        limits[:, column] = value
    low, width = limits[0], limits[1] - limits[0]

    # The search is in the unit cube, in which a fixed column is one that has no effect.
    space, constraints = Space({str(column): Real(0, 1) for column in range(len(low))}), []
    for given, relation in [(inequality_constraints, "at_least"), (equality_constraints, "equals")]:
        for indices, coefficients, rhs in given or []:
            row = torch.zeros_like(low).index_put_((indices.to(low.device),), coefficients.to(low), accumulate=True)
            slopes, rest = dict(zip(space.parameters, (row * width).tolist(), strict=True)), rhs - (row @ low).item()
            if any(slopes.values()):
                constraints.append(LinearConstraint(slopes, **{relation: rest}))
            elif (abs(rest) if relation == "equals" else rest) > _SLACK:
                raise ValueError(f"The fixed features break the constraint on the columns {indices.tolist()}.")
    domain = ConstrainedDomain(space, constraints) if constraints else Domain(space)
    score = DualScore(acq_function, bounds, method, decisions=lambda points: low + width * points)
    x = score.decisions(domain.rank(score, limits[:0], raw_samples, num_restarts)[:1]).clamp(*limits).to(bounds)
    return x, acq_function.pinned(x).at(x)[0]
