import pytest
import scipy.integrate
import scipy.stats
import torch

from phidro.gp import Family, Input, Layout, bind_members
from phidro.gp.warp import Stretch, Warp
from phidro.kernels import kernel_matrix
from tests.gps import outcome, rand
from tests.models.problems import tensor

INPUTS = [Input("real", [0], False), Input("real", [1], True)]


def standardised(values):
    return (values - values.mean()) / values.std()


def test_the_warp_undoes_the_stretch_whose_slope_is_its_derivative():
    y = standardised(rand(50) ** 4).requires_grad_()
    stretch = Stretch(y.detach(), tensor([20.0, 3.0]))
    g, slope = stretch(y)
    torch.testing.assert_close(torch.autograd.grad(g.sum(), y)[0], slope)
    torch.testing.assert_close(Warp(stretch, tensor(0.0)).untransform(g)[0], y, atol=1e-3, rtol=0)


def test_the_expected_outcome_allows_for_the_noise_and_the_uncertainty_under_the_warp():
    stretch = Stretch(standardised(rand(50) ** 4), tensor([20.0, 0.0]))
    exact, density = Warp(stretch, tensor(0.0)), scipy.stats.norm(0.3, 0.5).pdf
    truth = scipy.integrate.quad(lambda g: exact.untransform(tensor(g))[0].item() * density(g), -4, 4, epsabs=1e-4)[0]
    assert Warp(stretch, tensor(0.09)).moments(tensor(0.3), tensor(0.16))[0].item() == pytest.approx(truth, abs=2e-3)


def test_the_loss_is_the_density_of_the_outcomes_and_the_prior():
    points, z = rand(12, 2), rand(11, seed=1) - 0.5
    family = Family(INPUTS, points, standardised(outcome(points)[:, 0]), warped=True)
    terms, noise, stretch = family.parts(z)
    g, slopes = stretch(family.targets)
    normal = scipy.stats.multivariate_normal(cov=kernel_matrix(terms, points, points) + noise * torch.eye(12))
    expected = normal.logpdf(g) + slopes.log().sum() + scipy.stats.norm.logpdf(z).sum()
    assert -family.loss(z, torch.arange(12)).item() == pytest.approx(expected - 23 * scipy.stats.norm.logpdf(0))


def test_skewed_outcomes_get_a_warp_and_plain_ones_do_not():
    points = rand(80, 2)
    plain = torch.sin(5 * points[:, 0]) + points[:, 1] + 0.3 * rand(80, seed=1)
    floors = []
    for values in (plain, (3 * plain).exp()):
        family = Family(INPUTS, points, standardised(values), warped=True)
        floors.append(family.parts(family.mode().z)[2].strengths[0])
    assert floors[0] < 0.5 < 10 < floors[1]


def test_a_warped_members_means_are_those_of_its_samples():
    points, x = rand(15, 2), rand(2, 1, seed=1)
    member = Family(INPUTS, points, standardised(outcome(points)[:, 0].exp()), warped=True).regression(rand(11) + 1)
    gp = bind_members([member], Layout.of(x, rand(3, 1, seed=2)))
    samples = gp.sample(x, torch.special.ndtri(rand(40_000, 3)))
    mean, variance = gp.marginals(x)
    assert ((samples.mean(1) - mean).abs() < 0.03 * variance.sqrt()).all()
    torch.testing.assert_close(samples.var(1), variance, rtol=0.1, atol=0)
