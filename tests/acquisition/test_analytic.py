from functools import partial

import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed

import phidro
from tests.gps import make_gp, plain_marginals, rand

BALL = phidro.PhiBall(torch.linspace(0, 1, 12, dtype=torch.float64)[:, None], "chi2", 0.6, weights=range(1, 13))
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 101, dtype=torch.float64)] * 2)
CLASSES = [phidro.RobustUpperConfidenceBound, phidro.RobustPosteriorMean, phidro.RobustAverageConfidenceBound]


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize(("cls", "root_beta"), [(CLASSES[0], 2), (CLASSES[1], 0)])
def test_value_and_gradient_are_the_worst_case_of_the_bound(cls, root_beta, maximize):
    model, X = make_gp(), rand(2, 3, 1, 2, seed=1).requires_grad_()
    mean, sd = plain_marginals(model, X.view(6, 2), BALL.contexts)
    expected = BALL.worst_case((mean if maximize else -mean) + root_beta * sd).value.view(2, 3)
    actual = cls(model, BALL, maximize=maximize)(X)
    torch.testing.assert_close(actual, expected)
    upstream = rand(2, 3)
    torch.testing.assert_close(torch.autograd.grad(actual, X, upstream), torch.autograd.grad(expected, X, upstream))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("cls", CLASSES)
def test_botorch_optimisers_find_the_best_point_of_a_fine_grid(cls):
    torch.manual_seed(0)
    acqf = cls(make_gp(), BALL)
    on_grid = acqf(GRID[:, None, :])
    search = {"bounds": BOUNDS, "q": 1, "num_restarts": 8, "raw_samples": 128}
    above_diagonal = [(torch.tensor([0, 1]), torch.ones(2, dtype=torch.float64), 1.2)]
    for (x, value), allowed in [
        (optimize_acqf(acqf, **search), lambda x: x[:, 0] >= 0),
        (optimize_acqf(acqf, fixed_features={0: 0.5}, **search), lambda x: x[:, 0] == 0.5),
        (optimize_acqf(acqf, inequality_constraints=above_diagonal, **search), lambda x: x.sum(-1) >= 1.2 - 1e-6),
        (optimize_acqf_mixed(acqf, fixed_features_list=[{1: 0.0}, {1: 1.0}], **search), lambda x: x[:, 1] % 1 == 0),
        (optimize_acqf_discrete(acqf, 1, GRID), lambda x: x[:, 0] >= 0),
    ]:
        assert allowed(x).all()
        assert value.item() == pytest.approx(on_grid[allowed(GRID)].max().item(), abs=2e-3)


def test_gradient_is_finite_where_the_variance_vanishes():
    points = rand(5, 2)
    model = SingleTaskGP(points, rand(5, 1))
    model.likelihood.raw_noise.data.fill_(0)
    X = points[:1, None, :1].clone().requires_grad_()
    value = phidro.RobustUpperConfidenceBound(model, phidro.PhiBall(points[:1, 1:], "kl", 1))(X)
    assert value.item() == pytest.approx(rand(5, 1)[0].item(), abs=1e-6)
    assert torch.autograd.grad(value, X)[0].isfinite().all()


def test_a_negative_beta_is_refused():
    with pytest.raises(ValueError, match="beta must be"):
        phidro.RobustUpperConfidenceBound(make_gp(), BALL, beta=-1)


@pytest.mark.parametrize("cls", [*CLASSES, partial(phidro.RobustThompsonSampling, seed=0)])
def test_whole_number_candidates_score_as_their_floats_do(cls):
    acqf, X = cls(make_gp(), BALL), torch.tensor([[[0, 1]], [[1, 0]]])
    assert torch.equal(acqf(X), acqf(X.double()))
