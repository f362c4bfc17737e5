import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log
from gpytorch.kernels import MaternKernel

import phidro
from tests.gps import make_gp, rand
from tests.oracles import NAMES

CONTEXTS = torch.linspace(0, 1, 40, dtype=torch.float64)[:, None]
WEIGHTS = 0.1 + rand(40)


@pytest.mark.parametrize("maximize", [True, False])
def test_it_is_the_quantile_of_the_worst_case_average_and_so_bounds_the_robust_value(maximize):
    torch.manual_seed(0)
    model, ball, x = make_gp(n=15), phidro.PhiBall(CONTEXTS, "kl", 0.3, WEIGHTS), rand(2, seed=1)
    bound = phidro.RobustAverageConfidenceBound(model, ball, beta=1.0, maximize=maximize)(x[None, None]).item()
    posterior, sign = model.posterior(torch.cat([x.expand(40, -1), CONTEXTS], -1)), 1 if maximize else -1
    samples = sign * posterior.rsample(torch.Size([20_000]))[..., 0].detach()
    averages = samples @ ball.worst_case(sign * posterior.mean[:, 0]).weights
    assert (averages <= bound).double().mean().item() == pytest.approx(0.8413, abs=0.01)
    assert (ball.worst_case(samples).value <= bound).double().mean() > 0.8413


def test_curiosity_prices_the_entropy_of_the_worst_case_average():
    model, ball, X = make_gp(n=15), phidro.PhiBall(CONTEXTS, "chi2", 0.5, WEIGHTS), rand(2, 1, 2, seed=1)
    plain, curious = (phidro.RobustAverageConfidenceBound(model, ball, curiosity=price)(X) for price in (0, 0.2))
    posterior = model.posterior(torch.cat([X.expand(2, 40, 2), CONTEXTS.expand(2, 40, 1)], -1)).mvn
    weights = ball.worst_case(posterior.mean).weights
    variance = torch.einsum("bi,bij,bj->b", weights, posterior.covariance_matrix, weights)
    entropy = torch.distributions.Normal(0, variance.sqrt()).entropy()
    assert (curious - plain).diff().item() == pytest.approx(0.2 * entropy.diff().item(), abs=1e-8)


@pytest.mark.parametrize("curiosity", [-1, float("nan"), float("inf")])
def test_a_bad_curiosity_is_refused(curiosity):
    with pytest.raises(ValueError, match="curiosity must be"):
        phidro.RobustAverageConfidenceBound(make_gp(), phidro.PhiBall(CONTEXTS, "chi2", 0.5), curiosity=curiosity)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("radius", [0, 1e-4, 0.5, 50])
@pytest.mark.parametrize("options", [dict, lambda: {"covar_module": MaternKernel()}], ids=["rbf", "matern"])
def test_gradient_matches_finite_differences(name, radius, options):
    ball = phidro.PhiBall(CONTEXTS, name, radius, WEIGHTS)
    acqf = phidro.RobustAverageConfidenceBound(make_gp(**options()), ball, curiosity=0.1)
    assert torch.autograd.gradcheck(acqf, rand(3, 1, 2, seed=1).requires_grad_(), atol=1e-5, rtol=1e-4)


def test_gradient_matches_finite_differences_for_an_mmd_ball():
    pytest.importorskip("cvxpy")
    acqf = phidro.RobustAverageConfidenceBound(make_gp(), phidro.MMDBall(CONTEXTS[::4], 0.2, lengthscale=0.1))
    # A shorter step would measure the convex solver's own error.
    assert torch.autograd.gradcheck(acqf, rand(3, 1, 2, seed=1).requires_grad_(), eps=3e-3, atol=0.01, rtol=0.01)


def test_gradient_is_zero_far_from_the_data_where_the_mean_is_flat():
    X = torch.full((1, 1, 2), 50.0, dtype=torch.float64, requires_grad=True)
    value = phidro.RobustAverageConfidenceBound(make_gp(), phidro.PhiBall(CONTEXTS, "chi2", 0.5))(X)
    assert torch.autograd.grad(value, X)[0].abs().max() < 1e-12


def test_a_posterior_that_is_not_gaussian_is_refused_by_name():
    model = SingleTaskGP(rand(9, 3), (2 * rand(9, 1) - 1).exp(), outcome_transform=Log())
    with pytest.raises(ValueError, match="TransformedPosterior"):
        phidro.RobustAverageConfidenceBound(model, phidro.PhiBall(CONTEXTS, "chi2", 0.5))(rand(1, 1, 2))
