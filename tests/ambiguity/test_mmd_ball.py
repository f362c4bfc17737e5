import math
import pickle
import sys

import numpy as np
import pytest
import scipy.optimize
import torch
from botorch.optim import optimize_acqf

from phidro import ConvergenceError, MMDBall, PhiBall, RobustUpperConfidenceBound
from phidro.ambiguity import data_driven_mmd_radius, mmd_ball
from tests.gps import make_gp, plain_marginals, rand


def line(n):
    return torch.linspace(0, 1, n, dtype=torch.float64)[:, None]


def rbf(contexts, lengthscale):
    return (-(((contexts[:, None] - contexts) / lengthscale) ** 2).sum(-1) / 2).exp()


def slsqp_minimum(values, kernel, weights, radius):
    """The primal problem with the full kernel matrix, by another solver."""
    values, kernel, weights = values.numpy(), kernel.numpy(), weights.numpy()
    constraints = [
        {"type": "eq", "fun": lambda q: q.sum() - 1},
        {"type": "ineq", "fun": lambda q: 1 - (q - weights) @ kernel @ (q - weights) / radius**2},
    ]
    options = {"ftol": 1e-11, "maxiter": 500}
    bounds = [(0, 1)] * len(values)
    return scipy.optimize.minimize(values.dot, weights, bounds=bounds, constraints=constraints, options=options).fun


@pytest.mark.parametrize("radius", [0.02, 0.2, 0.6])
@pytest.mark.parametrize(("contexts", "lengthscale"), [(line(20), [0.4]), (rand(12, 2), [0.3, 0.8])])
def test_worst_case_matches_another_solver(contexts, lengthscale, radius):
    n, kernel = len(contexts), rbf(contexts, torch.tensor(lengthscale, dtype=torch.float64))
    counts, values = (4 * rand(n, seed=1)).floor(), rand(3, n, seed=2)
    result = MMDBall(contexts, radius, counts, lengthscale=lengthscale).worst_case(values)
    truth = [slsqp_minimum(row, kernel, counts / counts.sum(), radius) for row in values]
    assert result.value.tolist() == pytest.approx(truth, abs=3e-6)
    shift = result.weights - counts / counts.sum()
    assert (((shift @ kernel) * shift).sum(-1).sqrt() <= radius * (1 + 1e-7)).all()
    assert (result.weights >= 0).all()
    assert result.weights.sum(-1).tolist() == pytest.approx([1] * 3, abs=1e-12)


def test_identity_kernel_gives_the_euclidean_closed_form():
    values = rand(2, 3, 8)
    ball, spread = MMDBall(line(8), 0.05, kernel=torch.eye(8)), (values - values.mean(-1, keepdim=True)).norm(dim=-1)
    for maximize, sign in [(True, -1), (False, 1)]:
        truth = values.mean(-1) + sign * 0.05 * spread
        torch.testing.assert_close(ball.worst_case(values, maximize).value, truth, atol=1e-6, rtol=0)


def test_many_contexts_solve_and_a_larger_ball_is_worse():
    values = rand(4, 500)
    small, large = (MMDBall(line(500), radius).worst_case(values).value for radius in (0.03, 0.3))
    assert ((values.amin(-1) < large) & (large < small) & (small < values.mean(-1))).all()


def test_the_limits_are_the_mean_and_the_minimum():
    values, weights = rand(4, 6), rand(6, seed=1)
    torch.testing.assert_close(MMDBall(line(6), 0, weights).worst_case(values).value, values @ weights / weights.sum())
    for radius in (1.5, math.inf):
        assert torch.equal(MMDBall(line(6), radius, weights).worst_case(values).value, values.amin(-1))
    assert MMDBall([[0.5]], 0.1).worst_case(torch.tensor([3])).value == 3


@pytest.mark.parametrize("maximize", [True, False])
def test_gradient_matches_finite_differences(maximize):
    ball, values, direction = MMDBall(line(10), 0.15, lengthscale=0.1), rand(10).requires_grad_(), rand(10, seed=1)
    [gradient] = torch.autograd.grad(ball.worst_case(values, maximize).value, values)
    above, below = (ball.worst_case(values + step * direction, maximize).value.item() for step in (1e-3, -1e-3))
    assert (gradient @ direction).item() == pytest.approx((above - below) / 2e-3, abs=1e-3)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_of_values_and_contexts_do_not_matter(scale):
    values = rand(3, 15)
    scaled = MMDBall(scale * line(15), 0.2).worst_case(scale * (values + 5)).value
    torch.testing.assert_close(scaled / scale - 5, MMDBall(line(15), 0.2).worst_case(values).value, atol=2e-6, rtol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_row_gives_nan_and_spares_the_others(bad):
    ball, values = MMDBall(line(6), 0.2), rand(3, 6).float()
    clean = ball.worst_case(values).value
    values[1, 2] = bad
    value = ball.worst_case(values).value
    assert value.dtype == torch.float32
    assert value[1].isnan()
    assert torch.equal(value[::2], clean[::2])


def test_an_unfinished_solve_raises(monkeypatch):
    monkeypatch.setattr(mmd_ball, "_SETTINGS", [{"max_iter": 2}])
    with pytest.raises(ConvergenceError, match="MaxIterations"):
        MMDBall(line(10), 0.2).worst_case(rand(10))


def test_a_used_ball_can_be_pickled_and_moved():
    ball, values = MMDBall(line(10), 0.2, rand(10, seed=1), lengthscale=0.2), rand(2, 10)
    value = ball.worst_case(values).value
    assert torch.equal(pickle.loads(pickle.dumps(ball)).worst_case(values).value, value)
    torch.testing.assert_close(ball.to("cpu").worst_case(values).value, value, atol=1e-6, rtol=0)


def test_missing_cvxpy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(ImportError, match=r"phidro\[mmd\]"):
        MMDBall(line(4), 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengthscale": 0}, "positive number"),
        ({"lengthscale": [1, 2]}, "one per column"),
        ({"lengthscale": 1, "kernel": torch.eye(2)}, "not both"),
        ({"kernel": torch.eye(3)}, "2 x 2"),
        ({"kernel": [[1, 2], [2, 1]]}, "semidefinite"),
        ({"kernel": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"kernel": [[1, 0], [0, math.nan]]}, "finite"),
    ],
)
def test_a_bad_kernel_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MMDBall(line(2), 0.1, **options)


@pytest.mark.parametrize(("divergence", "radius"), [("chi2", 1.0), ("tv", 0.3)])
def test_a_matching_ball_is_as_pessimistic_on_fresh_functions(divergence, radius):
    phi = PhiBall(line(12), divergence, radius, 1 + rand(12))
    mmd = MMDBall.matching(phi, lengthscale=0.25)
    draws = np.random.default_rng(5).multivariate_normal(np.zeros(12), rbf(line(12), 0.25).numpy(), 200)
    functions = torch.from_numpy(np.concatenate([draws, -draws]))
    matched, target = (ball.worst_case(functions).value.mean().item() for ball in (mmd, phi))
    assert matched == pytest.approx(target, rel=0.04)


def test_matching_keeps_the_limits():
    values = rand(3, 5)
    assert MMDBall.matching(PhiBall(line(5), "kl", 0)).radius == 0
    assert torch.equal(MMDBall.matching(PhiBall(line(5), "tv", 2)).worst_case(values).value, values.amin(-1))


def test_the_data_driven_ball_holds_the_truth_at_every_step():
    assert data_driven_mmd_radius(100, delta=0.06) == pytest.approx((2 + math.sqrt(12 * math.log(10))) / 10)
    draws = torch.eye(8, dtype=torch.float64)[(8 * rand(50, 400)).long()]
    shift = draws.cumsum(1) / torch.arange(1, 401)[:, None] - 1 / 8
    distances = ((shift @ rbf(line(8), 0.1)) * shift).sum(-1).sqrt()
    assert (distances <= torch.tensor([data_driven_mmd_radius(t) for t in range(1, 401)])).all()
    with pytest.raises(ValueError, match="samples >= 1"):
        data_driven_mmd_radius(0)


def test_the_acquisition_finds_the_optimum_of_a_grid():
    torch.manual_seed(0)
    model, ball = make_gp(d=2, n=15), MMDBall(line(8), 0.2)
    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    _, value = optimize_acqf(RobustUpperConfidenceBound(model, ball), bounds, q=1, num_restarts=3, raw_samples=32)
    mean, deviation = plain_marginals(model, line(201), ball.contexts)
    assert value.item() == pytest.approx(ball.worst_case(mean + 2 * deviation).value.max().item(), abs=1e-3)
