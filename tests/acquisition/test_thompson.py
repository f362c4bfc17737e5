import pickle

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.generation import MaxPosteriorSampling
from botorch.models.transforms.input import Warp
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from gpytorch.kernels import MaternKernel
from scipy.stats import ks_2samp

import phidro
from phidro.gp import fit_hyperparameters
from tests.gps import make_gp, rand
from tests.models.problems import (
    BALL,
    BOUNDS,
    CONTEXTS,
    MODELS,
    ROBUST_OPTIMUM,
    bowl,
    joined,
    known_gp,
    tensor,
    tv_worst_case,
)

GRID = torch.linspace(0, 1, 101, dtype=torch.float64)[:, None]
DRAWN = {name: MODELS[name] for name in ["default", "matern", "log", "two_outputs", "list", "saas", "members"]} | {
    "rough": lambda: make_gp(covar_module=MaternKernel(nu=0.5)),
    "mixed": MODELS["mixed"],
    "product": lambda: make_gp(covar_module=MaternKernel(active_dims=[0, 1]) * MaternKernel(1.5, active_dims=[2])),
    "warped": lambda: make_gp(input_transform=Warp(3, [0, 2])),
    "noisy": lambda: make_gp(covar_module=MaternKernel(nu=1.5), noise=0.5),
}


def thompson(model, seed=0):
    transform = ScalarizedPosteriorTransform(tensor([1.0, -0.1])) if model.num_outputs > 1 else None
    return phidro.RobustThompsonSampling(model, BALL, posterior_transform=transform, seed=seed)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_batch_gathers_at_the_robust_optimum(sign):
    torch.manual_seed(0)
    acquisition = phidro.RobustThompsonSampling(known_gp(lambda x, c: sign * bowl(x, c)), BALL, maximize=sign > 0)
    x, _ = optimize_acqf(acquisition, BOUNDS, q=6, num_restarts=2, raw_samples=16, sequential=True)
    assert (x - ROBUST_OPTIMUM).abs().max() < 0.02
    assert len(x.unique()) == 6
    x, _ = optimize_acqf_discrete(acquisition, q=3, choices=GRID)
    assert (x - ROBUST_OPTIMUM).abs().max() < 0.03


@pytest.mark.parametrize("name", DRAWN)
def test_draws_have_the_distribution_of_the_robust_value(name):
    torch.manual_seed(0)
    model, x, n = (
        DRAWN[name](),
        torch.cat([rand(40, 3)[:1, :2], rand(2, 2, seed=1)]),
        {"saas": 20, "warped": 40}.get(name, 200),
    )
    acquisition, draws = thompson(model), []
    for n_pending in range(n):
        acquisition.set_X_pending(x.new_zeros(n_pending, 2))
        draws.append(acquisition(x[:, None]))
    stock = model.posterior(joined(x, CONTEXTS)).rsample(torch.Size([4000])).detach()
    expected = tv_worst_case((stock @ tensor([1.0, -0.1])[: model.num_outputs]).view(-1, 3, 3))
    # Rounding makes the atoms of an ensemble coincide.
    assert ks_2samp(torch.stack(draws).round(decimals=9), expected.round(decimals=9)).pvalue.min() > 1e-3


@pytest.mark.parametrize("name", DRAWN)
def test_a_draw_is_one_smooth_function(name):
    acquisition, x = thompson(DRAWN[name]()), rand(4, 1, 2, seed=1).requires_grad_()
    values, direction = acquisition(x), rand(4, 1, 2, seed=2)
    torch.testing.assert_close(acquisition(x[2:3]), values[2:3])
    direction[..., 0] *= name != "mixed"  # whose first column is a category
    slopes = (acquisition(x + 1e-7 * direction) - acquisition(x - 1e-7 * direction)) / 2e-7
    [gradient] = torch.autograd.grad(values.sum(), x)
    torch.testing.assert_close((gradient * direction).sum((1, 2)), slopes, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["default", "warped"])
def test_the_seed_fixes_the_draw_and_a_stale_one_never_answers(name):
    acquisition, x = thompson(DRAWN[name]()), rand(4, 1, 2, seed=1)
    state, first = torch.get_rng_state(), acquisition(x)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(pickle.loads(pickle.dumps(acquisition))(x), first)
    assert not torch.allclose(thompson(acquisition.model, seed=1)(x), first)

    fit_hyperparameters(acquisition.model)
    refitted = acquisition(x)
    torch.testing.assert_close(refitted, thompson(acquisition.model)(x))
    assert not torch.allclose(refitted, first)
    acquisition.ball = phidro.PhiBall(CONTEXTS / 2, "tv", 0.8, BALL.weights)
    torch.testing.assert_close(
        acquisition(x), phidro.RobustThompsonSampling(acquisition.model, acquisition.ball, seed=0)(x)
    )
    assert acquisition.to(torch.float32)(x.float()).dtype == torch.float32


def test_what_cannot_be_drawn_is_refused_with_a_remedy_that_works():
    with pytest.raises(UnsupportedError, match="sequential=True"):
        optimize_acqf(thompson(known_gp(bowl)), BOUNDS, q=2, num_restarts=1, raw_samples=2)
    with pytest.raises(UnsupportedError, match="has 2 outputs"):
        phidro.RobustThompsonSampling(MODELS["two_outputs"](), BALL)
    with pytest.raises(UnsupportedError, match=r"SingleTaskGP.*MaxPosteriorSampling"):
        thompson(MODELS["sum_kernel"]())(rand(1, 2))
    with pytest.raises(UnsupportedError, match="Subclassed"):
        thompson(MODELS["subclass"]())(rand(1, 2))
    chosen = MaxPosteriorSampling(phidro.RobustModel(known_gp(bowl), BALL))(GRID, num_samples=5)
    assert (chosen - ROBUST_OPTIMUM).abs().max() < 0.03
