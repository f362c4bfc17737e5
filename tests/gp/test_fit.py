import pytest
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_matern_kernel_with_gamma_prior
from gpytorch.mlls import ExactMarginalLogLikelihood

from phidro.gp import fit_hyperparameters
from phidro.study.method import default_gp
from tests.gps import outcome, rand

BUILDERS = {
    "botorch": SingleTaskGP,
    "phidro": lambda X, Y: default_gp(X, (Y - Y.mean()) / Y.std(), 2),
    "scaled_matern": lambda X, Y: SingleTaskGP(X, Y, covar_module=get_matern_kernel_with_gamma_prior(3)),
    "fixed_noise": lambda X, Y: SingleTaskGP(X, Y, train_Yvar=0.01 + rand(40, 1)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_fit_reaches_the_marginal_likelihood_that_botorch_reaches(name):
    points = rand(40, 3)
    ours, theirs = (BUILDERS[name](points, outcome(points) + 0.2 * rand(40, 1, seed=1)) for _ in range(2))

    def objective(model):
        return ExactMarginalLogLikelihood(model.likelihood, model.train())(model(points), model.train_targets).item()

    unfitted = objective(ours)
    fit_hyperparameters(ours)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(theirs.likelihood, theirs))
    assert objective(ours) == pytest.approx(objective(theirs), abs=1e-4)
    assert objective(ours) > unfitted + 1e-3
