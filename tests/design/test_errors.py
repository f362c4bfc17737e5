from dataclasses import replace

import pytest
import torch
from torch.distributions import Binomial, Independent, Normal, Uniform

from phidro import design
from tests.design.problems import PositiveNormal, linear, standard_normal, tensor

ONE = tensor([1.0])


class NanInTheTail(Normal):
    def log_prob(self, value):
        return super().log_prob(value).where((value - self.loc).abs() < 5, torch.nan)


class DeniesItsDraws(Normal):
    def log_prob(self, value):
        return super().log_prob(value).where(value > self.loc, -torch.inf)


class Doubled(Binomial):
    def log_prob(self, value):
        return super().log_prob(value) + 0.7


class Unnormalised(PositiveNormal):
    def log_prob(self, value):
        return self.normal.log_prob(value)


@pytest.mark.parametrize(
    ("likelihood", "error", "message"),
    [
        (lambda t, d: Normal(t * d, 1.0), ValueError, "batch shape.*Independent"),
        (lambda t, d: Normal(t[0] * d[0], 1.0), ValueError, "batch shape"),
        (lambda t, d: Independent(Normal(t[..., 0], 1.0), 1), ValueError, "batch shape"),
        (lambda t, d: t * d, TypeError, "returned a Tensor"),
        (lambda t, d: NanInTheTail(t[..., 0], 1.0), ValueError, "log-density is NaN"),
        (lambda t, d: Normal(t[..., 0].log(), 1.0, validate_args=False), ValueError, "NaN"),
        (lambda t, d: Normal(t[..., 0], 0.0, validate_args=False), ValueError, "NaN.*zero scale"),
        (lambda t, d: DeniesItsDraws(t[..., 0], 1.0), ValueError, "own draws impossible"),
        (lambda t, d: Doubled(5, logits=t[..., 0]), ValueError, "do not sum to 1"),
    ],
)
def test_a_faulty_likelihood_is_named(likelihood, error, message):
    with pytest.raises(error, match=message):
        design.expected_information_gain(standard_normal(1), likelihood, ONE)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"prior": ONE}, TypeError, "prior is a Tensor"),
        ({"prior": Normal(torch.zeros(2, 2), 1.0)}, ValueError, "one vector"),
        ({"prior": Unnormalised(), "design": tensor([1e3])}, ValueError, "integrates to about 0.8"),
        ({"target": lambda theta: theta.sum()}, ValueError, "for each row"),
        ({"target": lambda theta: theta[..., 0].log()}, ValueError, r"not finite at theta \[-"),
        ({"target": [1]}, ValueError, "distinct indices"),
        ({"target": []}, ValueError, "distinct indices"),
        ({"design": tensor(1)}, ValueError, r"\(\.\.\., d\)"),
        ({"design": tensor([torch.nan])}, ValueError, "design contains NaN"),
        ({"tolerance": 0}, ValueError, "tolerance"),
    ],
)
def test_a_faulty_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        design.expected_information_gain(**{"prior": standard_normal(1), "likelihood": linear, "design": ONE} | changes)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "either bounds"),
        ({"bounds": [[0], [1]], "candidates": [[0]]}, "either bounds"),
        ({"bounds": [[1], [0]]}, "row of lower"),
        ({"candidates": [0, 1]}, "one design per row"),
    ],
)
def test_a_faulty_design_space_is_named(space, message):
    with pytest.raises(ValueError, match=message):
        design.optimize_design(standard_normal(1), linear, **space)


def test_a_gradient_that_autograd_would_get_wrong_is_refused():
    def likelihood(theta, slope):
        return Independent(Uniform(theta * slope - 1, theta * slope + 1), 1)

    with pytest.raises(design.NoGradientError):
        design.expected_information_gain(standard_normal(1), likelihood, ONE.clone().requires_grad_())


def test_a_design_whose_criterion_is_nan_does_not_win():
    def criterion(prior, likelihood, designs, **options):
        gain = design.expected_information_gain(prior, likelihood, designs, **options)
        return replace(gain, value=gain.value - designs[..., 0].sqrt())

    with pytest.raises(ValueError, match=r"NaN at design \[-1.0\]"):
        design.optimize_design(standard_normal(1), linear, candidates=[[-1.0], [1.0]], criterion=criterion)
