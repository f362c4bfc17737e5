"""The worst case under autograd and torch.func, against finite differences and one-row solves."""

import pytest
import torch
from torch import func

import phidro
from tests.gps import make_gp, rand
from tests.oracles import NAMES, JensenShannon, Retyped

DIVERGENCES = {name: name for name in [*NAMES, "cvar"]} | {"own": JensenShannon(), "own tv": Retyped("tv")}
BUILT_IN = [*NAMES, "cvar"]
N = 6


def packed(name, maximize=True):
    """The worst case as a function of one vector: the values, the relative weights and the radius."""
    return lambda z: phidro.worst_case(z[..., :N], DIVERGENCES[name], z[..., -1], z[..., N:-1], maximize).value


def point(radius, seed=0):
    return torch.cat([3 * rand(N, seed=seed), 0.3 + rand(N, seed=seed + 1), torch.tensor([radius]).double()])


def differences(function, z, columns=slice(None), step=1e-5):
    moves = step * torch.eye(len(z), dtype=z.dtype)[columns]
    return (function(z + moves) - function(z - moves)) / (2 * step)


def gradients(function):
    return func.grad(lambda z: function(z).sum())


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(("radius", "maximize"), [(0.03, True), (0.3, False), (0.7, True)])
def test_the_gradient_and_the_hessian_in_values_weights_and_radius(name, radius, maximize):
    value, z = packed(name, maximize), point(radius)
    torch.testing.assert_close(func.grad(value)(z), differences(value, z), atol=1e-6, rtol=1e-5)
    expected = differences(gradients(value), z, step=1e-6)
    assert expected.abs().max() > 0.01 or value(z) == z[:N].min()
    for hessian in (torch.autograd.functional.hessian(value, z), func.hessian(value)(z)):
        torch.testing.assert_close(hessian, expected, atol=1e-4, rtol=1e-4)


def test_the_hessian_of_chi2_is_that_of_its_closed_form_while_no_weight_is_zero():
    def closed(z):
        p = z[N:-1] / z[N:-1].sum()
        return p @ z[:N] - (z[-1] * p @ (z[:N] - p @ z[:N]) ** 2).sqrt()

    z = point(0.01)
    torch.testing.assert_close(func.hessian(packed("chi2"))(z), func.hessian(closed)(z))
    third = (func.jacrev(func.jacrev(func.jacrev(each)))(z) for each in (packed("chi2"), closed))
    torch.testing.assert_close(*third)


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("radius", [0, 0.6, 1, 50])
def test_the_hessian_in_the_values_when_the_worst_context_has_no_weight(name, radius):
    radius, values = min(radius, 1) if name == "cvar" else radius, torch.tensor([-2, 0, 1, 1.5, 3.0]).double()

    def value(v):
        return phidro.worst_case(v, DIVERGENCES[name], radius, [0, 1, 2, 3, 1]).value

    expected = differences(gradients(value), values)
    torch.testing.assert_close(torch.autograd.functional.hessian(value, values), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", BUILT_IN)
def test_at_radius_zero_the_derivatives_are_those_of_the_mean(name):
    def mean(z):
        return z[:N] @ z[N:] / z[N:].sum()

    def value(z):
        return phidro.worst_case(z[:N], name, 0, z[N:]).value

    for derivative in (func.grad, func.hessian, lambda f: func.jacrev(func.grad(f))):
        torch.testing.assert_close(derivative(value)(point(0)[:-1]), derivative(mean)(point(0)[:-1]))


def test_the_slope_at_radius_zero_is_finite_only_for_tv_and_cvar():
    z = point(0)
    values, mean = z[:N].numpy(), (z[:N] @ z[N:-1] / z[N:-1].sum()).item()
    slopes = {name: func.grad(packed(name))(z)[-1].item() for name in ("kl", "tv", "cvar")}
    expected = {"kl": -torch.inf, "tv": (values.min() - values.max()) / 2, "cvar": mean - values.max()}
    assert slopes == pytest.approx(expected)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_each_row_may_have_its_own_radius_and_weights(name):
    rows, n = (400, 64) if name in BUILT_IN else (8, 5)
    values, weights = rand(rows, n), rand(rows, n, seed=1) * (rand(rows, n, seed=2) > 0.1)
    radii = torch.tensor([0, 1e-3, 0.3, 0.99999, 1, 0.7, 0.05, 1 if name == "cvar" else torch.inf]).repeat(rows // 8)
    together = phidro.worst_case(values, DIVERGENCES[name], radii, weights)
    for i in [*range(8), rows - 2]:
        alone = phidro.worst_case(values[i], DIVERGENCES[name], radii[i].item(), weights[i])
        torch.testing.assert_close((together.value[i], together.weights[i]), (alone.value, alone.weights))


@pytest.mark.parametrize("name", ["chi2", "kl", "tv", "cvar", "own"])
@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (None, None, 0), (1, 0, 1)])
def test_vmap_over_any_argument_is_a_loop(name, dims):
    def both(values, radius, weights):
        result = phidro.worst_case(values, DIVERGENCES[name], radius, weights)
        return result.value.sum(), result.weights

    batches = rand(3, 2, N), 0.5 * rand(3, seed=1), rand(3, N, seed=2)
    given = [each[0] if dim is None else each.movedim(0, dim) for each, dim in zip(batches, dims, strict=True)]
    function = func.grad(both, argnums=(0, 1, 2), has_aux=True)
    slopes, weights = torch.vmap(function, dims)(*given)
    for i in range(3):
        alone = function(*(each[0 if dim is None else i] for each, dim in zip(batches, dims, strict=True)))
        torch.testing.assert_close((tuple(each[i] for each in slopes), weights[i]), alone)


def test_a_ball_composes_too_and_only_the_value_carries_derivatives():
    ball, values = phidro.PhiBall(rand(N, 1), "kl", 0.2), rand(3, N).float().requires_grad_()
    result = ball.worst_case(values)
    assert not any(each.requires_grad for each in (result.weights, result.lam, result.b))
    torch.testing.assert_close(torch.vmap(func.grad(lambda v: ball.worst_case(v).value))(values), result.weights)
    assert func.hessian(lambda v: ball.worst_case(v).value)(values[0]).dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"radius": torch.tensor([0.1, -1, 0.1])}, "radius must be a number >= 0"),
        ({"radius": [0.1, float("nan"), 0.1]}, "radius must be a number >= 0"),
        ({"radius": [0.1, 0.2]}, r"shapes \(3,\), \(\) and \(2,\)"),
        ({"radius": [0.1, 2, 0.1], "divergence": "cvar"}, "share from 0 to 1"),
        ({"weights": torch.eye(N)[:3] * torch.tensor([[1], [0], [1]])}, "all zero in one row"),
        ({"weights": torch.ones(N, 1)}, "one weight per context"),
    ],
)
def test_a_wrong_radius_or_weight_in_any_row_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        phidro.worst_case(rand(3, N), **{"divergence": "kl", "radius": 0.1} | arguments)


def test_a_second_derivative_that_would_come_out_as_zero_raises():
    with pytest.raises(NotImplementedError, match=r"use torch\.func\.hessian"):
        func.jacfwd(func.jacfwd(packed("kl")))(point(0.1))
    score = phidro.RobustPosteriorMean(make_gp(), phidro.PhiBall(rand(N, 1), "kl", 0.2))
    with pytest.raises(NotImplementedError, match="only a first derivative"):
        torch.autograd.functional.hessian(lambda x: score(x).sum(), rand(1, 1, 2))


def test_arguments_are_checked_under_vmap():
    with pytest.raises(ValueError, match="negative"):
        torch.vmap(lambda weights: phidro.worst_case(range(N), "kl", 0.1, weights).value)(rand(3, N) - 0.5)
