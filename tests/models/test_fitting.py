import pytest
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_matern_kernel_with_gamma_prior
from gpytorch.mlls import ExactMarginalLogLikelihood

from phidro.models import fit_hyperparameters
from tests.gps import outcome, rand


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"covar_module": get_matern_kernel_with_gamma_prior(3)}, lambda: {"train_Yvar": 0.01 + rand(40, 1)}],
    ids=["default", "scaled_matern", "fixed_noise"],
)
def test_fit_reaches_the_marginal_likelihood_that_botorch_reaches(options):
    points = rand(40, 3)
    ours, theirs = (SingleTaskGP(points, outcome(points) + 0.2 * rand(40, 1, seed=1), **options()) for _ in range(2))

    def objective(model):
        return ExactMarginalLogLikelihood(model.likelihood, model.train())(model(points), model.train_targets).item()

    unfitted = objective(ours)
    fit_hyperparameters(ours)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(theirs.likelihood, theirs))
    assert objective(ours) == pytest.approx(objective(theirs), abs=1e-4)
    assert objective(ours) > unfitted + 1e-3
