"""The dual objective of Husain, Nguyen and van den Hengel (2023), and its ascent in (x, lam, b) together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.analytic import RobustUpperConfidenceBound, check_beta
from phidro.ambiguity import PhiBall, PhiBalls
from phidro.batches import batchable
from phidro.divergences import as_numbers
from phidro.divergences.divergence import CVaR
from phidro.divergences.solve import WorstCase, solve_worst_case
from phidro.gp import device_of
from phidro.gradients import map_blocks
from phidro.seeding import Streams, next_seed
from phidro.space import ConstrainedDomain, Domain, LinearConstraint, Real, Region, Score, Search, Space
from phidro.space.ascent import Function

Mode = Literal["scipy", "adam"]
IndexedConstraint = tuple[Tensor, Tensor, float]

_RADII = 1e-12, 1e30  # 0 and infinity have no finite duals; 1e-12 moves a value by a millionth of its spread
_STEPS_A_ROUND = 20  # after which the duals start again from their exact values
_THOROUGH_STEPS = 240  # enough to follow a kink in several dimensions to its top
_SLACK = 1e-6  # BoTorch's own tolerance for a constraint


@batchable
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
        if not isinstance(ball, PhiBall | PhiBalls):
            raise ValueError(f"Only a PhiBall has duals; use RobustUpperConfidenceBound for a {type(ball).__name__}.")
        if isinstance(ball.divergence, CVaR):
            raise ValueError("cvar has no phi, and so no dual in (lam, b); use RobustUpperConfidenceBound.")
        self.ball, self.beta, self.maximize = ball, check_beta(beta), maximize
        self._exact = RobustUpperConfidenceBound(model, ball, beta, context_dims, maximize, posterior_transform)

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
        gp = exact.route(points[:, :-2])

        def score(block: Tensor) -> Tensor:
            return self.objective(exact.optimistic_values(gp, block[:, :-2], self.beta), block[:, -2], block[:, -1])

        return map_blocks(score, points, gp.block_size).view(X.shape[:-2])

    def pinned(self, like: Tensor) -> Score:
        """Return the objective as a function of x alone, at its best duals. Its ascent is joint in all three."""
        return DualScore(self, like, decisions=torch.clone)

    def objective(self, values: Tensor, lam: Tensor, b: Tensor) -> Tensor:
        """Return it for v, ``(..., B, n)``, and the duals, each ``(..., B)``."""
        weights, divergence = self.ball.weights.to(values)[..., None, :], self.ball.divergence
        reachable = values if divergence.reaches_zero_weights else values.where(weights > 0, math.inf)
        excess = b - reachable.amin(-1)
        # The slack admits the exact duals of a context on the pole, which rounding can leave a hair outside.
        slack = 8 * torch.finfo(b.dtype).eps * (b.abs() + lam)
        feasible = (lam >= 0) & (excess <= slack + torch.where(lam > 0, lam * divergence.slope_at_infinity, 0.0))
        # As lam falls to 0 the objective tends to b. Masked entries get harmless arguments, to keep gradients finite.
        inside = feasible & (lam > 0)
        safe_lam = lam.where(inside, 1.0)
        s = ((b[..., None] - values) / safe_lam[..., None]).where(inside[..., None] & (weights > 0), 0.0)
        s = s - (s - divergence.slope_at_infinity * (1 - 1e-15)).clamp(min=0).detach()
        objective = b - safe_lam * (min(self.ball.radius, _RADII[1]) + (divergence.conjugate(s) * weights).sum(-1))
        return torch.where(feasible, torch.where(inside, objective, b), -math.inf)


class DualScore(Score):
    """The dual objective at the exact duals of each x. ``decisions`` turns the points of the search into x."""

    rounds = 0

    def __init__(self, dual: DualUpperConfidenceBound, like: Tensor, decisions: Function) -> None:
        self.dual, self.decisions, self.exact, self.gp = dual, decisions, dual.exact, dual.exact.route(like)
        self.is_plain = type(dual).forward is DualUpperConfidenceBound.forward
        self.weights, self.radius = (
            dual.ball.weights.to(like.device, torch.float64),
            float(np.clip(dual.ball.radius, *_RADII)),
        )
        super().__init__(self._eliminated, self.gp.block_size, steps=_STEPS_A_ROUND)

    def values(self, x: Tensor) -> Tensor:
        """Return v in each context, ``(S, B, n)``."""
        rows = x.reshape(*self.gp.batch_shape, -1, x.shape[-1])
        return self.exact.optimistic_values(self.gp, rows, self.dual.beta).double().view(*x.shape[:-1], -1)

    def duals(self, values: Tensor) -> WorstCase:
        """Return the exact ones, at a radius at which they are finite."""
        weights = self.weights if self.weights.ndim == 1 else self.weights[:, None]
        return solve_worst_case(values, weights, self.dual.ball.divergence, self.radius)

    def objective(self, x: Tensor, values: Tensor, lam: Tensor, b: Tensor) -> Tensor:
        """Return the dual's own ``forward``, which only a subclass has to work out anew."""
        if self.is_plain:
            return self.dual.objective(values, lam, b)
        return self.dual(torch.cat([x, lam[..., None], b[..., None]], -1)[0, :, None])[None]

    def ascend(self, starts: Tensor, region: Region) -> Tensor:
        """Each round starts the duals at their exact values, which frees a lam that has stalled near 0."""
        joint, points, value = JointCoordinates(self, starts, region), starts, self.at(region.place(starts))
        steps = region.steps
        while steps > 0:  # the rounds grow, since a kink takes many steps to learn
            length = min(max(region.steps - steps, _STEPS_A_ROUND), steps)
            moved = replace(joint.region, steps=length).maximize(joint.objective, joint.lift(points))[..., :-2]
            new_value, steps = self.at(region.place(moved)), steps - length
            points, value = moved.where((new_value > value)[..., None], points), value.maximum(new_value)
        return points

    def _eliminated(self, points: Tensor) -> Tensor:
        """The exact bound, plus whatever a subclass's ``forward`` adds to the dual. The sum has the right gradient."""
        values = self.values(x := self.decisions(points))
        value = self.dual.ball.worst_case(values).value
        if self.is_plain:
            return value
        worst = self.duals(values.detach())
        return value + (self.objective(x, values, worst.lam, worst.b) - self.dual.objective(values, worst.lam, worst.b))


class JointCoordinates:
    """z = (a region's coordinates, ln(lam / spread), t / unit), where b = min_c v(x, c) + lam t.

    In these, steps and tolerances do not depend on the outcome's units. Tying b to the smallest value turns the dual's
    domain into a box, and keeps the objective well behaved as lam falls to 0. The duals are stored at a tenth of their
    size, since a tenth of a range is a large move in x.
    """

    def __init__(self, score: DualScore, starts: Tensor, region: Region) -> None:
        self.score, self.place, divergence = score, region.place, score.dual.ball.divergence
        weights, values = score.weights[..., None, :], self._values(starts)
        self.unit = min(math.sqrt(score.radius), 1.0)  # t is of this order
        self.reachable = (weights > 0) | divergence.reaches_zero_weights
        self.level = (values * weights).sum(-1).mean(-1, keepdim=True)
        spread = ((values - self.level[..., None]).square() * weights).sum(-1).mean(-1, keepdim=True).sqrt()
        self.spread = spread.where(spread > 0, 1.0)

        # At the optimum t = phi'(q / p) in the worst context, where q / p lies between 1 and 1 / p.
        ratio = 1 / weights.where(weights > 0, 1.0).amin(-1, keepdim=True)
        steepest = (divergence.phi(2 * ratio) - divergence.phi(ratio)) / ratio
        if divergence.reaches_zero_weights:
            pole = divergence.slope_at_infinity - 1e-9
            steepest = steepest.clamp(max=pole).where((weights > 0).all(-1, keepdim=True), pole)
        # lam * radius bounds what lam adds to the value, so the ends of its range lose nothing that matters.
        lams = math.log(1e-8 / max(score.radius, 1.0)) / 10, math.log(1e4 / self.unit) / 10

        def project(z: Tensor) -> Tensor:
            t = z[..., -1:].clamp(min=divergence.slope_at_one / self.unit / 10).minimum(steepest / self.unit / 10)
            return torch.cat([region.project(z[..., :-2]), z[..., -2:-1].clamp(*lams), t], -1)

        holds = region.holds and (lambda z: region.holds(z[..., :-2]))  # type: ignore[misc]
        self.region = replace(region, project=project, holds=holds)

    def objective(self, z: Tensor) -> Tensor:
        """Return the dual objective at ``(S, B, k + 2)``, standardised."""
        values = self.score.values(x := self.score.decisions(self.place(z[..., :-2])))
        lam = self.spread * (10 * z[..., -2]).exp()
        b = self._smallest(values) + lam * (10 * self.unit) * z[..., -1]
        return (self.score.objective(x, values, lam, b) - self.level) / self.spread

    def lift(self, coordinates: Tensor) -> Tensor:
        """Return coordinates with their exact duals."""
        worst = self.score.duals(values := self._values(coordinates))
        t = torch.where(worst.lam > 0, (worst.b - self._smallest(values)) / worst.lam, 0.0)
        duals = torch.stack([(worst.lam / self.spread).log(), t / self.unit], -1)
        return self.region.project(torch.cat([coordinates, duals / 10], -1))

    def _values(self, coordinates: Tensor) -> Tensor:
        return self.score.values(self.score.decisions(self.place(coordinates)))

    def _smallest(self, values: Tensor) -> Tensor:
        return values.where(self.reachable, math.inf).amin(-1)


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
        method: Both take the same quasi-Newton steps in torch. ``"scipy"`` stops once they have settled. ``"adam"``
            takes them all, so that its iterations never leave the tensors' device.
        fixed_features: Columns of x to hold at the given values.
        inequality_constraints: BoTorch's (indices, coefficients, rhs), for sum(coefficients * x[indices]) >= rhs.
        equality_constraints: The same, with equality.

    Returns:
        The best x, ``1 x d_x``, and the objective there at its best duals: the exact ``RobustUpperConfidenceBound``.
    """
    if not isinstance(acq_function, DualUpperConfidenceBound):
        raise ValueError(f"Give a DualUpperConfidenceBound; for a {type(acq_function).__name__} use optimize_acqf.")
    if method not in ("scipy", "adam"):
        raise ValueError(f"method must be 'scipy' or 'adam', got {method!r}.")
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
    score = DualScore(acq_function, bounds, decisions=lambda points: low + width * points)
    search = Search(domain, Streams([next_seed()], low.device), raw_samples, num_restarts)
    starts = search.starts(score, limits[None, :0])[0]
    points = search.ascend(score, starts, _THOROUGH_STEPS, tolerance=1e-7 * (method == "scipy"))
    x = score.decisions(points[0, score.at(points).argmax(-1)]).clamp(*limits).to(bounds)
    return x, acq_function.pinned(x).at(x[None])[0, 0].to(x)
