"""Test functions, all maximised on the unit cube."""

from collections.abc import Callable
from functools import partial

import torch
from botorch.test_functions import Ackley, Branin, Hartmann, SixHumpCamel, SyntheticTestFunction
from torch import Tensor
from torch.distributions import Distribution, Normal, TransformedDistribution, Uniform
from torch.distributions.transforms import AffineTransform, PowerTransform

from phidro.bench.problem import Problem
from phidro.space import Real
from phidro.study.reference import GivenReference


def ridge() -> Problem:
    """A high peak that collapses in unusual contexts, beside a lower one that holds in all of them."""
    return _unit_problem(_ridge, 1, 1, _normal(1))


def on_grid(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is one of 30 evenly spaced contexts of equal weight."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, [{"c1": i / 29} for i in range(30)])


def with_normal_context(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is N(0.5, 0.2²), clipped to [0, 1]."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, _normal(1))


def modified_branin() -> Problem:
    """-sqrt(B(x1, c1) B(c2, x2)) for the Branin function B, with two normal contexts."""
    return _unit_problem(partial(_modified_branin, Branin()), 2, 2, _normal(2))


def newsvendor() -> Problem:
    """Buy x at 5, sell up to the demand c at 9 and the rest at 1. Demand is Burr XII (2, 20)."""
    # c = ((1 - u)^(-1/20) - 1)^(1/2) for uniform u
    steps = [PowerTransform(_double(-1 / 20)), AffineTransform(-1.0, 1.0), PowerTransform(_double(0.5))]
    return _unit_problem(newsvendor_profit, 1, 1, TransformedDistribution(Uniform(_double(0), _double(1)), steps))


def newsvendor_profit(x: Tensor, c: Tensor) -> Tensor:
    """9 min(x, c) - 5 x + max(x - c, 0)."""
    return (9 * torch.minimum(x, c) - 5 * x + (x - c).clamp(min=0))[..., 0]


SYNTHETIC: dict[str, Callable[[], Problem]] = {
    "ridge": ridge,
    "branin": partial(on_grid, Branin),
    "hartmann3": partial(on_grid, partial(Hartmann, 3)),
    "hartmann6": partial(on_grid, partial(Hartmann, 6)),
    "camel": partial(on_grid, SixHumpCamel),
    "ackley": partial(with_normal_context, partial(Ackley, 3)),
    "hartmann": partial(with_normal_context, partial(Hartmann, 6)),
    "modified_branin": modified_branin,
    "newsvendor": newsvendor,
}


def _unit_problem(
    function: Callable[[Tensor, Tensor], Tensor], d_x: int, d_c: int, reference: GivenReference
) -> Problem:
    parameters = {f"x{i + 1}": Real(0, 1) for i in range(d_x)}
    return Problem(parameters, {f"c{i + 1}": Real(0, 1) for i in range(d_c)}, function, reference)


def _double(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _normal(d_c: int) -> Distribution:
    return Normal(_double(0.5).expand(d_c), 0.2)


def _negated(function: SyntheticTestFunction, x: Tensor, c: Tensor) -> Tensor:
    low, high = function.bounds
    return -function.evaluate_true(low + (high - low) * torch.cat([x, c], -1))


def _modified_branin(branin: Branin, x: Tensor, c: Tensor) -> Tensor:
    return -(_negated(branin, x[..., :1], c[..., :1]) * _negated(branin, c[..., 1:], x[..., 1:])).sqrt()


def _ridge(x: Tensor, c: Tensor) -> Tensor:
    fragile = (2.0 - 14 * (c - 0.5).square()) * torch.exp(-(((x - 0.25) / 0.15) ** 2))
    steady = (1.1 + 0.2 * c) * torch.exp(-(((x - 0.75) / 0.15) ** 2))
    return (fragile + steady)[..., 0]
