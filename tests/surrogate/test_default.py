"""The default model: its warp, its loss and fit, and its posterior, each against an independent computation."""

import math

import pytest
import scipy.integrate
import scipy.optimize
import scipy.stats
import torch
from botorch.sampling.pathwise import draw_matheron_paths, gen_kernel_features

from phidro import Categorical, Integer, PhiBall, Real
from phidro.ambiguity import stacked
from phidro.criteria import PairwiseKnowledgeGradient
from phidro.gp import Layout, bind
from phidro.gp.batched import ANCHORS, BatchedGP, BatchedRegression, InterpolatedGP, bound, kernel_between
from phidro.gp.product import ProductGP
from phidro.gp.warp import Warp, standardised
from phidro.kernels import kernel_matrix
from phidro.space import Space
from phidro.surrogate.base import Cells, Observations
from phidro.surrogate.default import DefaultPosterior, DefaultSurrogate
from phidro.surrogate.fit import Likelihood, kernel_at, regression_of
from phidro.surrogate.prior import SMOOTHNESSES, prior_of
from tests.gps import outcome, rand
from tests.models.problems import tensor

CPU, UNIT = torch.device("cpu"), Real(0, 1)
SPACES = {
    "real": ({"x": UNIT}, {"c": UNIT}),
    "mixed": ({"k": Categorical([0, 1]), "x": UNIT}, {"c": UNIT}),
    "cells": ({"k": Categorical(range(3), [[0], [1], [5]]), "n": Integer(0, 3)}, {"c": Categorical(range(4))}),
}


def observed(points, values, space="real", **options):
    return Observations(prior_of(*map(Space, SPACES[space])), points[None], values[None], CPU, [0], [{}], **options)


def rows_of(space, n, seed=0):
    return torch.cat([Space(side).sample(n, seed + i) for i, side in enumerate(SPACES[space])], -1)


def wavy(space, n, **options):
    points = rows_of(space, n)
    return observed(points, (3 * points @ rand(points.shape[-1])).sin().exp() + 0.1 * rand(n, seed=5), space, **options)


def at(observations, z, smoothness=0):
    kernel = kernel_at(observations, z[None, None], torch.tensor([[smoothness]]))
    return regression_of(observations, kernel, Warp.of(observations.targets))


def size_of(observations):
    return len(observations.prior.start.on(CPU))


def warped(warp, y, coefficients):
    basis, slopes = warp.basis(y[None])
    return (each[0] @ standardised(coefficients, warp.gram)[0, :, 0] for each in (basis, slopes))


def test_the_inverse_undoes_the_warp_whose_slope_is_its_derivative():
    y, coefficients = (
        observed(rand(50, 2), rand(50) ** 4).targets[0].requires_grad_(),
        tensor([[[1], [20], [3], [30], [9]]]),
    )
    g, slope = warped(warp := Warp.of(y.detach()[None]), y, coefficients)
    assert [g.mean().item(), g.std(correction=0).item()] == pytest.approx([0, 1], abs=1e-12)
    torch.testing.assert_close(torch.autograd.grad(g.sum(), y)[0], slope)
    torch.testing.assert_close(warp.inverse(coefficients, tensor([[0.0]]))(g[None])[0], y, atol=1e-3, rtol=0)


def test_the_expected_outcome_allows_for_the_noise_and_the_uncertainty_under_the_warp():
    warp, coefficients = Warp.of(observed(rand(50, 2), rand(50) ** 4).targets), tensor([[[1], [20], [0], [0], [0]]])
    exact, density = warp.inverse(coefficients, tensor([[0.0]])), scipy.stats.norm(0.3, 0.5).pdf
    truth = scipy.integrate.quad(lambda g: exact(tensor([[g]])).item() * density(g), -4, 4, epsabs=1e-4)[0]
    mean, _ = warp.inverse(coefficients, tensor([[0.09]])).moments(tensor([[0.3]]), tensor([[0.16]]))
    assert mean.item() == pytest.approx(truth, abs=2e-3)


@pytest.mark.parametrize("smoothness", range(4))
@pytest.mark.parametrize("space", SPACES)
def test_the_loss_is_the_density_of_the_outcomes_and_the_prior_and_has_its_gradient(space, smoothness):
    observations = wavy(space, 12)
    z, kind, points = rand(size_of(observations), seed=1) - 0.5, torch.tensor([smoothness]), observations.points[0]
    kernel, likelihood = at(observations, z, smoothness).kernel, Likelihood.of(observations, observations.warp)
    g, slopes = warped(Warp.of(observations.targets), observations.targets[0], kernel.hyperparameters.warp)
    covariance = kernel_matrix(kernel.terms(), points, points) + kernel.hyperparameters.noise[0] * torch.eye(12)
    expected = scipy.stats.multivariate_normal(cov=covariance).logpdf(g) + slopes.log().sum().item()
    expected += scipy.stats.norm.logpdf(z).sum() - (12 + len(z)) * scipy.stats.norm.logpdf(0)
    assert -likelihood.loss(z[None], kind).item() == pytest.approx(expected, abs=1e-2 if smoothness == 3 else 1e-5)
    slope = scipy.optimize.approx_fprime(z.numpy(), lambda z: likelihood.loss(tensor(z)[None], kind).item(), 1e-6)
    assert likelihood.descend(z[None], kind, 0).gradient[0].tolist() == pytest.approx(slope, abs=1e-3)


@pytest.mark.parametrize("deviation", [None, 0.05])
@pytest.mark.parametrize("space", SPACES)
def test_the_fit_ends_within_a_nat_of_a_general_optimiser(space, deviation):
    observations = wavy(space, 40, deviation=deviation)
    posterior = DefaultSurrogate().fit(observations)
    fit, likelihood = posterior._fit(observations), Likelihood.of(observations, posterior._warp_of(observations))
    kind = fit.smoothness[0, fit.loss.argmin(), None]
    best = scipy.optimize.minimize(lambda z: likelihood.loss(tensor(z)[None], kind).item(), [0.0] * fit.z.shape[-1])
    assert fit.loss.min() < best.fun + 1


def test_skewed_outcomes_get_a_warp_and_plain_ones_do_not():
    points = rand(80, 2)
    plain = torch.sin(5 * points[:, 0]) + points[:, 1] + 0.3 * rand(80, seed=1)
    fits = [DefaultPosterior(observed(points, values), (2.5,), True) for values in (plain, (3 * plain).exp())]
    floors = [each.kernel.hyperparameters.warp[0, 1::2].sum() for each in fits]
    assert floors[0] < 1 < 10 < floors[1]


@pytest.mark.parametrize("n", [3, 150])
def test_a_warped_members_moments_are_those_of_its_samples(n):
    points, x = rand(15, 2), rand(1, 2, 1, seed=1)
    gp = BatchedGP(at(observed(points, outcome(points)[:, 0].exp()), rand(11) + 1), rand(1, n, 1, seed=2))
    samples = gp.sample(x, torch.special.ndtri(rand(40_000, n + ANCHORS)))
    mean, variance = gp.marginals(x)
    assert ((samples.mean(2) - mean).abs() < 0.03 * variance.sqrt()).all()
    torch.testing.assert_close(samples.var(2), variance, rtol=0.1, atol=0)


@pytest.mark.parametrize("smoothness", range(4))
def test_samples_through_anchors_have_nearly_the_covariance_of_the_contexts(smoothness):
    regression = at(wavy("real", 30), torch.zeros(11, dtype=torch.float64), smoothness)
    gp, x = BatchedGP(regression, contexts := rand(1, 400, 1, seed=2)).unwarped[0], tensor([[[0.4]]])
    root = gp.sample(x, torch.eye(400 + ANCHORS).double()) - gp.mean(x)[:, :, None]
    for weights in (torch.ones(400).double(), (contexts[0, :, 0] < 0.2).double(), rand(400) ** 20):
        exact = gp.variance_of_average(x, weights[None, None]).item()
        assert (root[0, 0] @ weights).square().sum().item() == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("errors", [None, 0.1 * rand(3, 1, seed=4) * tensor([0, 0, 1])])
def test_every_answer_of_the_batched_gp_is_that_of_its_botorch_model(errors):
    posterior = DefaultSurrogate().fit(wavy("mixed", 30)).gaussian.condition(rows_of("mixed", 2, 7)[None])
    x, decisions, contexts, others = (
        rows_of("mixed", 3, 3)[:, :3],
        rows_of("mixed", 2, 5)[:, :3],
        rand(5, 1),
        rand(4, 1),
    )
    gp, moves = posterior.bind(Cells(contexts[None], errors)), torch.zeros(1, 3) if errors is None else errors
    cells = torch.stack([torch.cat([each + move, c]) for each in x for c in contexts for move in moves])
    runs = torch.stack([torch.cat([each, c]) for each in decisions for c in others])
    normal, k = posterior.model().posterior(torch.cat([cells, runs])).distribution, len(cells)
    weights, covariance = rand(3, k // 3, seed=6), normal.covariance_matrix
    averages, spread = torch.block_diag(*weights), (covariance.diag()[k:] + posterior.regression.noise[0, 0]).sqrt()
    pairs = [
        (gp.marginals(x[None])[0], normal.mean[:k]),
        (gp.marginals(x[None])[1], normal.variance[:k]),
        (gp.variance_of_average(x[None], weights[None]), (averages @ covariance[:k, :k] @ averages.T).diag()),
        (gp.covariance_of_averages(x[None], weights[None]), averages @ covariance[:k, :k] @ averages.T),
        (gp.shifts(x[None], weights[None], decisions[None], others[None]), averages @ covariance[:k, k:] / spread),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.flatten(), theirs.flatten(), atol=1e-5, rtol=1e-5)


def test_the_prior_of_very_many_contexts_is_all_but_exact(monkeypatch):
    regression, contexts = at(wavy("real", 30), torch.zeros(11, dtype=torch.float64)), rand(1, 2500, 1, seed=2)
    x, weights = rand(1, 3, 1), (rand(1, 3, 2500, seed=3) ** tensor([[1], [30], [3000]])).softmax(-1)
    ours = BatchedGP(regression, contexts).variance_of_average(x, weights)
    monkeypatch.setattr("phidro.gp.batched._WHOLE_PRIOR", 2500)
    torch.testing.assert_close(ours, BatchedGP(regression, contexts).variance_of_average(x, weights), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("smoothness", "form"), [(1, InterpolatedGP), (3, BatchedGP)])
def test_a_large_study_is_interpolated_only_where_that_changes_nothing(smoothness, form):
    regression, contexts = at(wavy("real", 30), torch.zeros(11).double(), smoothness), rand(1, 300, 1, seed=2)
    x, weights, normals = rand(1, 3, 1), rand(1, 3, 300, seed=3).softmax(-1), torch.special.ndtri(rand(9, 364))
    ours, exact = bound(regression, contexts, None, rows=2000), BatchedGP(regression, contexts)
    assert type(ours) is form
    calls = [("marginals", x), ("variance_of_average", x, weights), ("covariance_of_averages", x, weights)]
    for name, *arguments in [*calls, ("shifts", x, weights, x, contexts[:, :4]), ("sample", x, normals)]:
        answers = (getattr(gp, name)(*arguments) for gp in (ours, exact))
        torch.testing.assert_close(*answers, rtol=1e-3, atol=1e-3 if name == "sample" else 1e-6)


def test_the_botorch_model_of_a_fit_takes_the_product_form_and_gives_paths():
    posterior = DefaultSurrogate().fit(observations := wavy("mixed", 30)).gaussian
    model, points = posterior.model(), observations.points[0]
    assert type(bind(model, Layout.of(points[:, :3], points[:5, 3:]))) is ProductGP
    torch.manual_seed(0)
    features = gen_kernel_features(model.covar_module, num_inputs=4, num_outputs=80_000)(points)
    kernel = kernel_between(posterior.kernel, points[None], points[None])[0]
    torch.testing.assert_close(features @ features.T, kernel, atol=0.03 * kernel.max().item(), rtol=0)
    paths = draw_matheron_paths(model, torch.Size([64]))(points)
    torch.testing.assert_close(paths.mean(0), model.posterior(points).mean[:, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize(("shape", "rough"), [(lambda t: (3 * t).sin(), False), (lambda t: (t - 0.5).abs(), True)])
def test_the_evidence_chooses_a_rough_kernel_for_a_kink_and_a_smooth_one_for_a_wave(shape, rough):
    points = rand(80, 2)
    kernel = DefaultSurrogate().fit(observed(points, shape(points[:, 0]) + 0.1 * points[:, 1])).kernel
    assert (SMOOTHNESSES[kernel.hyperparameters.smoothness] < math.inf) == rough


def test_a_lower_prior_mean_is_a_gp_of_shifted_targets():
    posterior, contexts, x = DefaultSurrogate().fit(wavy("real", 12)).gaussian, rand(1, 5, 1), rand(1, 4, 1, seed=3)
    found, lowered = posterior.regression, posterior.expecting(-1.5)
    shifted = BatchedRegression.of(found.kernel, found.points, found.targets + 1.5, found.noise, None)
    expected = BatchedGP(shifted, contexts).mean(x) - 1.5
    torch.testing.assert_close(lowered.bind(Cells(contexts)).mean(x), expected)
    torch.testing.assert_close(lowered.condition(rand(1, 2, 2, seed=4)).bind(Cells(contexts)).mean(x), expected)
    assert (expected - posterior.bind(Cells(contexts)).mean(x)).abs().max() > 1e-3


def test_replicates_that_differ_still_show_the_noise():
    points, noise = rand(8, 2).repeat(12, 1), 0.2 * torch.special.ndtri(rand(96, seed=1))
    values = outcome(points)[:, 0] + noise
    found = DefaultSurrogate().fit(observed(points, values)).gaussian.kernel.hyperparameters
    assert (found.noise.sqrt() * values.std()).item() == pytest.approx(0.2, rel=0.35)


def test_a_look_ahead_under_a_warp_moves_the_values_about_as_real_results_do():
    points, x, point = rand(25, 2), tensor([[[0.3], [0.7]]]), tensor([[[0.35, 0.8]]])
    now = at(observed(points, (2 * outcome(points)[:, 0]).exp()), tensor([0, 0, 0, -1, 0, 3, 0, -3, -3, -1.5, -1.5]))
    ball, ends = stacked([PhiBall(rand(6, 1, seed=1), "chi2", 0.5)], CPU), []
    mean, variance = BatchedGP(now, point[..., 1:]).unwarped[0].marginals(point[..., :1])
    for sign in (1, -1):
        targets = torch.cat([now.targets, mean + sign * (variance + now.noise).sqrt()], 1)
        then = BatchedRegression.of(now.kernel, torch.cat([now.points, point], 1), targets, now.noise, now.unwarp)
        ends.append(ball.worst_case(BatchedGP(then, ball.contexts).typical(x)).value)
    pairs = PairwiseKnowledgeGradient.of(BatchedGP(now, ball.contexts), ball, x)
    shifts = pairs.shifts(point[..., :1], point[..., 1:])[..., 0, 0]
    torch.testing.assert_close(shifts, (ends[0] - ends[1]) / 2, rtol=0.1, atol=1e-3)
    assert shifts.abs().max() > 0.01
