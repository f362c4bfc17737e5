"""The stated errors of the shortcuts that large problems take."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import phidro
from phidro.gp import Layout, bind, fantasize, fit_hyperparameters
from phidro.study.method import default_gp
from tests.gps import make_gp, outcome, plain_marginals, rand
from tests.models.problems import GAUSSIAN, joined


def sampled_moments(draw, width):
    """Samples are affine in the normals, so unit vectors give their exact mean and covariance."""
    samples = draw(torch.eye(width + 1, dtype=torch.float64)[:, 1:]).flatten(1)
    return samples[0], (samples[1:] - samples[0]).T @ (samples[1:] - samples[0])


@pytest.mark.parametrize("kernel", [MaternKernel, RBFKernel])
@pytest.mark.parametrize(("n", "d_c", "error"), [(20, 1, 2e-6), (600, 3, 2e-6), (1600, 3, 0.15)])
def test_samples_at_one_candidate_have_the_covariance_of_the_posterior(kernel, n, d_c, error):
    model, x, contexts = make_gp(d=2 + d_c, covar_module=kernel()), rand(1, 2, seed=1), rand(n, d_c, seed=2)
    gp, exact = bind(model, Layout.of(x, contexts)), model.posterior(joined(x, contexts)).distribution
    mean, covariance = sampled_moments(lambda normals: gp.sample(x, normals)[0], n)
    torch.testing.assert_close(mean, exact.mean)
    assert ((covariance - exact.covariance_matrix) / exact.stddev.outer(exact.stddev)).abs().max() < error
    assert covariance.mean().item() == pytest.approx(exact.covariance_matrix.mean().item(), rel=1e-3)


@pytest.mark.parametrize(("nu", "d_c", "error"), [(2.5, 1, 1e-4), (2.5, 2, 0.1), (2.5, 4, 0.3), (0.5, 2, 0.3)])
def test_rows_in_256_contexts_are_exact_alone_and_nearly_so_together(nu, d_c, error):
    model, contexts = make_gp(d=2 + d_c, n=50, covar_module=MaternKernel(nu)), rand(256, d_c, seed=2)
    x = rand(1, 2, seed=1) + torch.tensor([[0], [0.02], [0.1], [-0.3]])
    sampler, exact = bind(model, Layout.of(x, contexts)).sampler, model.posterior(joined(x, contexts)).distribution

    def draw(normals):
        return sampler.start(x, normals[:, :0], normals.view(-1, 4, 256))[0](slice(None))

    gap = (sampled_moments(draw, 4 * 256)[1] - exact.covariance_matrix) / exact.stddev.outer(exact.stddev)
    by_rows = gap.abs().view(4, 256, 4, 256).amax((1, 3))
    assert by_rows.diagonal().max() < 2e-6
    assert by_rows.max() < error

    torch.manual_seed(0)  # what an improvement depends on: the differences between the rows' worst cases
    both = draw(torch.randn(6000, 4 * 256)), exact.sample(torch.Size([6000]))
    ours, theirs = (phidro.worst_case(each.reshape(-1, 4, 256), "chi2", 0.5).value.diff() for each in both)
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.05 if nu > 1 else 0.4, atol=0)


@pytest.mark.parametrize(("nu", "d_c", "error"), [(2.5, 1, 0.1), (2.5, 4, 0.1), (0.5, 2, 1.2)])
def test_many_rows_keep_their_differences_with_8_anchors_and_their_samples_when_followed(nu, d_c, error, monkeypatch):
    monkeypatch.setattr("phidro.gp.gaussian._JOINT", 32)
    model, contexts = make_gp(d=2 + d_c, n=50, covar_module=MaternKernel(nu)), rand(64, d_c, seed=2)
    x = rand(1, 2, seed=1) + torch.tensor([[0], [0.02], [0.1], [-0.3]])
    sampler, exact = bind(model, Layout.of(x, contexts)).sampler, model.posterior(joined(x, contexts)).distribution
    torch.manual_seed(0)
    normals = torch.randn(4000, 4, 64)
    leading = sampler.start(x, normals[:, :0], normals)[0](slice(None))
    alone = sampler.start(x[:0], normals[:, :0], normals[:, :0])[1](x[None], normals)(slice(None))
    torch.testing.assert_close(alone, leading)
    both = leading, exact.sample(torch.Size([4000]))
    ours, theirs = (phidro.worst_case(each.reshape(-1, 4, 64), "chi2", 0.5).value.diff() for each in both)
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=error, atol=0)


def test_the_variance_of_a_diffuse_average_of_many_contexts_errs_by_under_1e_8_of_the_prior_variance():
    model, x, contexts = make_gp(d=10, lengthscale=1.0, outcome_transform=None), rand(2, 2), rand(1500, 8, seed=1)
    weights = (3 * rand(2, 1500, seed=2)).softmax(-1)
    joint = model.posterior(joined(x, contexts).view(2, 1500, -1)).distribution.covariance_matrix
    actual = bind(model, Layout.of(x, contexts)).variance_of_average(x, weights)
    assert 0 < (actual - torch.einsum("bi,bij,bj->b", weights, joint, weights)).abs().max() < 1e-8


def test_a_fit_on_a_subset_predicts_from_all_rows_nearly_as_a_full_fit_does(monkeypatch):
    points, x, contexts = rand(400, 2), rand(20, 1, seed=1), rand(20, 1, seed=2)
    means = []
    for most in (400, 100):
        monkeypatch.setattr("phidro.gp.fit._MOST_ROWS", most)
        model = default_gp(points, outcome(points) + 0.3 * rand(400, 1, seed=3), 1)
        fit_hyperparameters(model)
        means.append(plain_marginals(model, x, contexts))
    assert 0 < ((means[0][0] - means[1][0]) / means[0][1]).square().mean().sqrt() < 0.5


@pytest.mark.parametrize("name", ["default", "bare", "fixed_noise", "matern", "two_outputs", "list", "saas"])
def test_a_fantasy_keeps_the_mean_shrinks_the_variance_and_takes_no_new_factor(name, monkeypatch):
    model = make_gp(outcome_transform=None) if name == "bare" else GAUSSIAN[name]()
    x, contexts = rand(2, 2, seed=1), rand(5, 1, seed=2)
    layout, new = Layout.of(x, contexts), joined(x, contexts)[[0, 7]]
    mean, variance = bind(model, layout).marginals(x)
    monkeypatch.delattr("phidro.gp.regression.psd_safe_cholesky")
    believed = fantasize(model, new)
    new_mean, new_variance = bind(believed, layout).marginals(x)
    torch.testing.assert_close(new_mean, mean)
    assert (new_variance < variance).all()
    posterior = believed.posterior(joined(x, contexts))
    expected = getattr(posterior, "mixture_variance", posterior.variance)
    torch.testing.assert_close(new_variance.reshape(-1, 10), expected.T.detach(), atol=1e-8, rtol=1e-6)
    assert phidro.gp.bind(model, layout).n_observations + 2 == bind(believed, layout).n_observations
