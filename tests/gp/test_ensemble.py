import math

import pytest
import scipy.integrate
import scipy.stats
import torch
from botorch.sampling.pathwise import draw_matheron_paths, gen_kernel_features

from phidro import PhiBall
from phidro.acquisition.analytic import BETA, average_parts
from phidro.acquisition.lookahead import Contest
from phidro.gp import Family, Input, Layout, bind, bind_members, fit_modes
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


def test_the_botorch_model_of_a_family_has_its_posterior():
    inputs = [Input("levels", [0, 1], False), *(Input("real", [i], i == 3) for i in (2, 3))]
    points = torch.cat([torch.eye(2).double()[(rand(33, seed=1) * 2).long()], rand(33, 2)], -1)
    family = Family(inputs, points[:30], standardised(outcome(points[:30, 1:])[:, 0]))
    z = family.mode().z
    posterior = family.model(z).posterior(Layout.of(points[30:, :3], points[:5, 3:]).join(points[30:, :3]))
    gp = bind_members([family.regression(z)], Layout.of(points[30:, :3], points[:5, 3:]))
    for ours, theirs in zip(gp.marginals(points[30:, :3]), (posterior.mean, posterior.variance), strict=True):
        torch.testing.assert_close(ours, theirs[..., 0], atol=1e-7, rtol=0)
    assert type(bind(family.model(z), gp.layout)) is type(gp)
    torch.manual_seed(0)
    model = family.model(z)
    features = gen_kernel_features(model.covar_module, num_inputs=4, num_outputs=80_000)(points)
    kernel = model.covar_module(points).to_dense()
    torch.testing.assert_close(features @ features.T, kernel, atol=0.03 * kernel.max().item(), rtol=0)
    paths = draw_matheron_paths(model, torch.Size([64]))(points[:30])
    torch.testing.assert_close(paths.mean(0), model.posterior(points[:30]).mean[:, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize(("shape", "rough"), [(lambda t: (3 * t).sin(), False), (lambda t: (t - 0.5).abs(), True)])
def test_the_evidence_chooses_a_rough_kernel_for_a_kink_and_a_smooth_one_for_a_wave(shape, rough):
    points = rand(80, 2)
    [best, *_] = fit_modes(INPUTS, points, standardised(shape(points[:, 0]) + 0.1 * points[:, 1]), warped=True)
    assert (best.family.smoothness < math.inf) == rough


def test_rows_that_crowd_along_a_kink_leave_the_far_losses_known():
    points = torch.cat([rand(40, 2), rand(300, 2, seed=1) ** 3 * tensor([0.03, 0.3])])
    x, c = points.T
    revenue = 0.1 * (c - x).clamp(min=0) + x.minimum(c) - 5 * (x - c).clamp(min=0)
    [best, *_] = fit_modes(INPUTS, points, standardised(revenue), warped=True)
    line = torch.linspace(0.3, 1, 15, dtype=torch.float64)[:, None]
    gp = bind_members([best.family.regression(best.z)], Layout.of(line, points[40:70, 1:]))
    value, margin, _ = average_parts(gp, PhiBall(gp.layout.contexts, "chi2", 1), line, BETA)
    bounds = (value + margin) * revenue.std() + revenue.mean()
    assert bounds.max() < -0.5  # the truth is below -1


def test_replicates_that_differ_still_show_the_noise():
    points, noise = rand(8, 2).repeat(12, 1), 0.2 * torch.special.ndtri(rand(96, seed=1))
    values = outcome(points)[:, 0] + noise
    [best, *_] = fit_modes(INPUTS, points, standardised(values), warped=False)
    assert (best.family.parts(best.z)[1].sqrt() * values.std()).item() == pytest.approx(0.2, rel=0.35)


def test_a_look_ahead_under_a_warp_moves_the_values_about_as_real_results_do():
    points, x = rand(25, 2), tensor([[0.3], [0.7]])
    family = Family(INPUTS, points, standardised((2 * outcome(points)[:, 0]).exp()), warped=True)
    ball, z = PhiBall(rand(6, 1, seed=1), "chi2", 0.5), tensor([0, 0, 0, -1, 0, 3, 0, -1.5, -1.5, 0, 0])
    gp = bind_members([family.regression(z)], Layout.of(x, ball.contexts))
    (latent, _), contest, point = gp.unwarped, Contest.of(gp, ball, x), tensor([[0.35, 0.8]])
    step, ends = latent.variance_of_result(point).sqrt(), []
    for sign in (1, -1):
        moved = latent.condition(point, latent.regression.mean(point) + sign * step)
        ends.append(ball.worst_case(gp.unwarped[1](moved.mean(x))).value)
    torch.testing.assert_close(contest.shifts_at(point)[:, 0], (ends[0] - ends[1]) / 2, rtol=0.1, atol=1e-3)
    assert contest.shifts_at(point).abs().max() > 0.01
