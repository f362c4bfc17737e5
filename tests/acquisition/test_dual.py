import math

import pytest
import scipy.optimize
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.test_functions import Hartmann

import phidro
from tests.gps import make_gp, plain_marginals, rand
from tests.oracles import NAMES, divergence_named, dual_value

CONTEXTS = torch.linspace(0, 1, 16, dtype=torch.float64)[:, None]
WEIGHTS = torch.cat([0.1 + rand(15), torch.zeros(1)])
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
ALL = [*NAMES[:7], "jensen_shannon"]


def dual_of(name="kl", radius=0.3, model=None, weights=WEIGHTS, **options):
    ball = phidro.PhiBall(CONTEXTS, divergence_named(name), radius, weights)
    return phidro.DualUpperConfidenceBound(model or make_gp(), ball, **options)


@pytest.mark.parametrize("name", ALL)
def test_forward_is_the_theorem_and_meets_the_exact_bound_at_the_exact_duals(name):
    dual, x = dual_of(name), rand(5, 2, seed=1)
    mean, sd = (part.detach() for part in plain_marginals(dual.model, x, CONTEXTS))
    worst = dual.ball.worst_case(mean + 2 * sd)

    def forward(lam, b):
        return dual(torch.cat([x, lam[:, None], b[:, None]], -1)[:, None, :])

    exact = dual.ball.worst_case(dual.exact.optimistic_values(dual.exact.route(x), x, 4.0))
    torch.testing.assert_close(forward(exact.lam, exact.b), worst.value)
    lam, b = 1.5 * worst.lam + 0.1, worst.b - 0.1
    torch.testing.assert_close(forward(lam, b), dual_value(name, mean + 2 * sd, dual.ball.weights, 0.3, lam, b))
    assert (forward(lam, b) < worst.value).all()
    assert torch.autograd.gradcheck(dual, torch.cat([x, lam[:, None], b[:, None]], -1)[:2, None].requires_grad_())


def test_forward_is_minus_infinity_outside_the_domain_and_b_where_lam_is_zero():
    X = torch.tensor([[0.5, 0.5, -1, 0], [0.5, 0.5, 0.1, 50], [0.5, 0.5, 0, 50], [0.5, 0.5, 0, -50]]).double()
    values = dual_of("hellinger")(X.requires_grad_()[:, None, :])
    assert values.tolist() == [-math.inf, -math.inf, -math.inf, -50]
    assert torch.autograd.grad(values.sum(), X)[0].isfinite().all()


@pytest.mark.parametrize("method", ["scipy", "adam"])
@pytest.mark.parametrize(("radius", "scale"), [(1e-4, 1e3), (0.5, 1.0), (20, 1e-3)])
@pytest.mark.parametrize("name", ALL)
def test_joint_ascent_ends_at_the_optimum_of_the_exact_class(name, radius, scale, method):
    torch.manual_seed(0)
    dual = dual_of(name, radius, make_gp(d=2, n=20, scale=scale), WEIGHTS if len(name) % 2 else None)
    best = dual.exact(torch.linspace(0, 1, 501, dtype=torch.float64)[:, None, None]).max()
    x, value = phidro.optimize_dual_acqf(dual, BOUNDS[:, :1], num_restarts=4, raw_samples=8, method=method)
    assert x.shape == (1, 1)
    assert value.item() == pytest.approx(dual.exact(x).item(), abs=1e-9 * scale)
    assert value >= best - 1e-3 * dual.model.outcome_transform.stdvs.item()


@pytest.mark.parametrize("method", ["scipy", "adam"])
@pytest.mark.parametrize("radius", [0, 0.3, math.inf])
def test_minimising_in_wide_bounds_with_a_fixed_feature(method, radius):
    torch.manual_seed(0)
    stretch = torch.tensor([1e3, 1e-2, 1], dtype=torch.float64)
    dual = dual_of("chi2", radius, make_gp(points=rand(40, 3) * stretch, input_transform=Normalize(3)), maximize=False)
    x, value = phidro.optimize_dual_acqf(dual, BOUNDS * stretch[:2], method=method, fixed_features={-1: 0.004})
    line = torch.stack([torch.linspace(0, 1e3, 2001), torch.full((2001,), 0.004)], -1).double()
    assert x[0, 1] == 0.004
    assert -1e-4 < value - dual.exact(line[:, None, :]).max() < 2e-3  # the grid misses the tip of a kink


@pytest.mark.parametrize(
    ("name", "method"), [("chi2", "scipy"), ("tv", "scipy"), ("hellinger", "scipy"), ("chi2", "adam")]
)
@pytest.mark.parametrize("kind", ["inequality_constraints", "equality_constraints"])
def test_linear_constraints_bind_x_alone(name, method, kind):
    torch.manual_seed(0)
    dual, bounds = dual_of(name), BOUNDS * 0.9 + 0.1
    constraint = {kind: [(torch.tensor([0, 1]), torch.tensor([1.0, 2.0], dtype=torch.float64), 1.5)]}
    x, value = phidro.optimize_dual_acqf(dual, bounds, method=method, **constraint)
    grid = torch.cartesian_prod(*(torch.linspace(0.1, 1, n, dtype=torch.float64) for n in (181, 361)))
    excess = grid[:, 0] + 2 * grid[:, 1] - 1.5
    expected = dual.exact(grid[(excess if kind.startswith("in") else -excess.abs()) > -1e-9, None, :]).max()
    assert x[0, 0] + 2 * x[0, 1] >= 1.5 - 1e-6
    assert -1e-4 < value - expected < 5e-3
    assert value < phidro.optimize_dual_acqf(dual, bounds)[1] - 0.01


def test_a_constraint_and_a_fixed_feature_hold_together():
    constraint = [(torch.tensor([0, -1]), torch.ones(2, dtype=torch.float64), 1.0)]
    x, _ = phidro.optimize_dual_acqf(dual_of(), BOUNDS, fixed_features={1: 0.3}, inequality_constraints=constraint)
    assert x[0, 1] == 0.3
    assert x[0, 0] >= 0.7 - 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sgd"}, "method must be"),
        ({"bounds": BOUNDS.flip(0)}, "bounds must be"),
        ({"bounds": BOUNDS.repeat(1, 2)}, "decision columns only"),
    ],
)
def test_bad_requests_say_what_to_change(options, message):
    with pytest.raises(ValueError, match=message):
        phidro.optimize_dual_acqf(dual_of(), **{"bounds": BOUNDS, **options})


@pytest.mark.parametrize("method", ["scipy", "adam"])
def test_the_ascent_maximises_the_forward_of_a_subclass(method):
    class Tethered(phidro.DualUpperConfidenceBound):
        def forward(self, X):
            return super().forward(X) - 1e3 * (X[..., 0, :2] - 0.9).square().sum(-1) + 100

    torch.manual_seed(0)
    dual = Tethered(make_gp(), phidro.PhiBall(CONTEXTS, "kl", 0.3))
    x, value = phidro.optimize_dual_acqf(dual, BOUNDS, method=method)
    assert x.tolist() == [pytest.approx([0.9, 0.9], abs=0.01)]
    assert value.item() == pytest.approx((dual.exact(x) - 1e3 * (x - 0.9).square().sum() + 100).item())


@pytest.mark.parametrize(("name", "radius"), [("hellinger", 20), ("chi2", 100), ("tv", 1.5)])
def test_joint_ascent_follows_a_kink_in_five_dimensions_to_its_top(name, radius):
    points, bounds = rand(60, 6), BOUNDS[:, :1].repeat(1, 5)
    model = SingleTaskGP(points, -Hartmann(6)(points)[:, None])
    model.covar_module.lengthscale = 0.5
    dual, spread = dual_of(name, radius, model, None, beta=1.0), model.outcome_transform.stdvs.item()
    torch.manual_seed(0)
    x, value = phidro.optimize_dual_acqf(dual, bounds)

    # Near the worst context alone, the top is that of a smooth problem with a constraint for each context.
    def bounds_above(z):
        mean, sd = plain_marginals(model, torch.tensor(z[None, :-1]), CONTEXTS)
        return ((mean + sd)[0].detach() - z[-1]).numpy()

    above = {"type": "ineq", "fun": bounds_above}
    start, box = [*x[0].tolist(), value.item() - spread], [(0, 1)] * 5 + [(None, None)]
    top = scipy.optimize.minimize(lambda z: -z[-1], start, bounds=box, constraints=above, method="SLSQP").x
    assert value > dual.exact(torch.tensor(top[None, :-1])) - 1e-4 * spread
    assert name == "tv" or value.item() == pytest.approx(top[-1], abs=1e-3 * spread)
