"""Keeping a search away from decisions that failed, with no invented outcome in the model."""

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from phidro.study.batch import SAME_POINT


class Cautious(AcquisitionFunction):
    """An acquisition function less risk(x) * (its lead over the median decision that worked + 1).

    A decision that has only failed therefore scores at least 1, a standard deviation of the outcome, below that
    median. The risk is the share of failures among the experiments, each weighted by its distance from x to the power
    -8: at a tried decision it is the rate of failure there, and elsewhere the nearest experiments set it. An imagined
    success at a fixed distance from every x limits how far one failure reaches, so it cannot ban a whole level.

    Args:
        acquisition: The function to be maximised.
        worked: ``(n, d_x)``, the decision of each finished experiment.
        failed: ``(m, d_x)``, that of each failed one.
        n_numeric: The number of real and integer parameters.
    """

    def __init__(self, acquisition: AcquisitionFunction, worked: Tensor, failed: Tensor, n_numeric: int) -> None:
        super().__init__(acquisition.model)
        self.acquisition, self.tried, self.n_failed = acquisition, torch.cat([failed, worked]), len(failed)
        self.reach = 0.3 * max(n_numeric, 1) ** 0.5  # three quarters of the distance between random points
        with torch.no_grad():
            self.typical = acquisition(worked[-256:, None, :]).median()

    def forward(self, X: Tensor) -> Tensor:
        """Score candidates: ``batch x 1 x d_x`` gives ``batch``."""
        x = X[..., 0, :]
        squared = x.square().sum(-1, keepdim=True) - 2 * x @ self.tried.T + self.tried.square().sum(-1)
        squared = torch.nn.functional.pad(squared, (0, 1), value=self.reach**2)
        risk = (-4 * (squared + SAME_POINT**2).log()).softmax(-1)[..., : self.n_failed].sum(-1)
        score = self.acquisition(X)
        return score - risk * ((score - self.typical).clamp(min=0) + 1)
