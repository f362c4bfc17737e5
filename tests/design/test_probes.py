"""A likelihood that draws random numbers, or whose density is not that of its draws, would give a wrong gain."""

import math
import random

import numpy as np
import pytest
import torch
from torch.distributions import (
    AffineTransform,
    Bernoulli,
    Categorical,
    Independent,
    MixtureSameFamily,
    Normal,
    Poisson,
    TransformedDistribution,
)

from phidro import design
from phidro.design.model.likelihood import DesignModel
from phidro.design.model.probes import probe
from tests.design.problems import PROBLEMS, linear, standard_normal, tensor

PRIOR, BOUNDS = standard_normal(1), [[0.0], [1.0]]
REFUSAL = "draws random numbers.*among the parameters theta.*target=.*marginal"
PRIVATE, PRIVATE_NUMPY = torch.Generator().manual_seed(0), np.random.default_rng(0)


def changed(family, term):
    """Return a subclass whose log-density has a term too many."""
    return type("Own", (family,), {"log_prob": lambda self, y: family.log_prob(self, y) + term(self, y)})


Unscaled = changed(Normal, lambda self, y: self.scale.log())


class Stretch(AffineTransform):
    def log_abs_det_jacobian(self, x, y):
        return torch.zeros_like(x)


def with_effect(draw):
    return lambda theta, d: Normal((theta[..., 0] + draw(theta.shape[:-1])) * d[..., 0], 1.0)


def own_criterion(prior, likelihood, designs, *, samples, seed):
    return design.expected_information_gain(prior, linear, designs, samples=samples, seed=seed)


@pytest.mark.parametrize(
    "likelihood",
    [
        with_effect(torch.randn),
        with_effect(lambda shape: 0.01 * torch.randn(shape)),
        with_effect(lambda shape: 5.0 * (torch.rand(shape) < 0.02)),
        with_effect(lambda shape: torch.randn(shape, generator=PRIVATE)),
        with_effect(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(1))),
        with_effect(lambda shape: torch.tensor(np.random.normal(size=shape))),
        with_effect(lambda shape: torch.tensor(PRIVATE_NUMPY.normal(size=shape))),
        with_effect(lambda shape: random.gauss(0, 1)),
        lambda theta, d: Normal(torch.randn_like(d[..., 0]), 1.0),
        lambda theta, d: Bernoulli(logits=theta[..., 0] + torch.randn_like(theta[..., 0])),
        lambda theta, d: Categorical(logits=torch.randn(*theta.shape[:-1], 3)),
    ],
)
def test_hidden_draws_are_refused_whatever_their_source(likelihood):
    with pytest.raises(ValueError, match=REFUSAL):
        design.expected_information_gain(PRIOR, likelihood, [1.0])


@pytest.mark.parametrize(
    "enter",
    [
        lambda f: design.expected_information_gain(standard_normal(2), f, [[0.0], [1.0]], target=[0]),
        lambda f: design.expected_posterior_variance(PRIOR, f, [1.0], samples=design.Samples()),
        lambda f: design.worst_case_expected_gain(PRIOR, f, [1.0], "kl", 0.1),
        lambda f: design.optimize_design(PRIOR, f, BOUNDS, criterion=own_criterion),
        lambda f: design.GreedyPolicy(PRIOR, f, candidates=[[0.0], [1.0]]),
        lambda f: design.AdaptiveDesign(PRIOR, f, BOUNDS),
        lambda f: design.evaluate_policy(PRIOR, f, design.fixed_policy(tensor([[0.0], [1.0]])), 2),
    ],
)
def test_every_entry_point_refuses_both_faults_even_if_one_design_hides_them(enter):
    with pytest.raises(ValueError, match=REFUSAL):
        enter(with_effect(torch.randn))
    with pytest.raises(ValueError, match="not normalised"):
        enter(lambda theta, d: Unscaled(0.0, (theta[..., 0] * d[..., 0]).exp()))


def test_the_two_ways_that_the_error_names_give_the_true_gain():
    def in_theta(theta, d):
        return Normal(theta.sum(-1) * d[..., 0], 1.0)

    def marginal(theta, d):
        return Normal(theta[..., 0] * d[..., 0], (1 + d[..., 0] ** 2).sqrt())

    one = design.expected_information_gain(standard_normal(2), in_theta, [1.0], target=[0], tolerance=0.01)
    other = design.expected_information_gain(PRIOR, marginal, [1.0])
    assert [one.value.item(), other.value.item()] == pytest.approx([math.log(1.5) / 2] * 2, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_that_varies_is_not_randomness_however_sharp_the_density(dtype):
    def likelihood(theta, d):
        rounding = 1 + torch.finfo(dtype).eps * torch.randint(-2, 3, theta.shape[:-1]).to(dtype)
        return Normal((10 + theta[..., 0]) * rounding, 1e-4)

    probe(DesignModel(Normal(torch.zeros(1, dtype=dtype), 1), likelihood), torch.ones(1, 1, dtype=dtype))


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        *PROBLEMS.values(),
        (PRIOR, lambda theta, d: Normal(d[..., 0], 1.0)),
        (PRIOR, lambda theta, d: Normal(theta[..., 0].log(), 1.0, validate_args=False)),
        (PRIOR, lambda theta, d: MixtureSameFamily(Categorical(tensor([0.5, 0.5])), Normal(theta * d, 1.0))),
    ],
)
def test_an_honest_likelihood_passes_and_leaves_the_random_state_alone(prior, likelihood):
    state, width = torch.get_rng_state(), 1 if likelihood is PROBLEMS["ab_test"][1] else 2
    probe(DesignModel(prior, likelihood), torch.ones(1, width, dtype=torch.float64))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda t, d: Unscaled(t[..., 0], (0.3 * t[..., 1]).exp()),
        lambda t, d: Independent(Unscaled(1e4 * t[..., :1], t[..., 1:].exp().expand(*t.shape[:-1], 20)), 1),
        lambda t, d: design.Censored(Unscaled(0.0, t[..., 0].exp()), high=1),
        lambda t, d: TransformedDistribution(Normal(t[..., 0], 1.0), Stretch(0.0, t[..., 1].exp())),
        lambda t, d: changed(Poisson, lambda self, y: self.rate)(50 + t[..., 0].exp()),
        lambda t, d: changed(Normal, Normal.log_prob)(t[..., 0], 1.0),
    ],
)
def test_a_density_that_is_not_that_of_the_draws_is_refused(likelihood):
    with pytest.raises(ValueError, match="not normalised"):
        design.expected_information_gain(standard_normal(2), likelihood, [1.0])


@pytest.mark.parametrize("sharpness", [0, 1, 1e6])
@pytest.mark.parametrize("prior", [standard_normal(2), [Bernoulli(tensor(0.5)), Categorical(tensor([1, 2, 3]))]])
def test_an_honest_density_of_ones_own_passes(prior, sharpness):
    normal, poisson = (changed(family, lambda self, y: 0) for family in (Normal, Poisson))
    for likelihood in (
        lambda t, d: normal(sharpness * t[..., 0], t[..., 1].exp()),
        lambda t, d: Independent(poisson((0.01 + sharpness) * t.exp()), 1),
    ):
        probe(DesignModel(prior, likelihood), tensor([[1]]))


def test_a_missing_constant_does_no_harm():
    likelihood = changed(Normal, lambda self, y: 3)
    gain = design.expected_information_gain(PRIOR, lambda t, d: likelihood(t[..., 0], 1.0), [1.0])
    assert gain.value.item() == pytest.approx(math.log(2) / 2, abs=0.01)
