"""The dual objective of Husain, Nguyen and van den Hengel (2023)."""

import math
from collections.abc import Sequence

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from phidro.acquisition.analytic import RobustUpperConfidenceBound
from phidro.acquisition.base import check_beta
from phidro.ambiguity import PhiBall
from phidro.models import Route, map_blocks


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
        points, exact = X.flatten(0, -2), self.exact
        route = exact.route(points[:, :-2])
        scores = map_blocks(lambda block: self._score(exact, route, block), points, route.block_size)
        return scores.view(X.shape[:-2])

    def _score(self, exact: RobustUpperConfidenceBound, route: Route, points: Tensor) -> Tensor:
        values = exact.optimistic_values(route, points[:, :-2], self.beta)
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
        objective = b - safe_lam * (self.ball.radius + divergence.conjugate(s) @ weights)
        return torch.where(feasible, torch.where(inside, objective, b), -math.inf)
