"""Samples of the robust value have the distribution that the inner model implies."""

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models.deterministic import GenericDeterministicModel
from botorch.models.model import ModelList
from botorch.models.transforms import Normalize
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from gpytorch.kernels import MaternKernel

import phidro
from tests.gps import make_gp, outcome, rand
from tests.models.problems import (
    BALL,
    CONTEXTS,
    GAUSSIAN,
    MODELS,
    WEIGHTS,
    Members,
    bowl,
    joined,
    known_gp,
    robust,
    tensor,
    tv_worst_case,
    two_outputs,
)

KERNELS = {"product": dict, "general": lambda: {"covar_module": MaternKernel()}}


def sample(model, X, n=64, **options):
    posterior = model.posterior(X, **options)
    return get_sampler(posterior, torch.Size([n]), seed=0)(posterior)


def linear_moments(model, X):
    """At radius 0 a sample is affine in the base samples, so unit vectors give its exact mean and covariance."""
    posterior = model.posterior(X)
    *batch, width = posterior.base_sample_shape
    units = torch.eye(width + 1, dtype=torch.float64)[:, 1:].view(-1, *[1] * len(batch), width).expand(-1, *batch, -1)
    samples = posterior.rsample_from_base_samples(torch.Size([width + 1]), units).flatten(-2)
    root = (samples[1:] - samples[0]).movedim(0, -1)
    return samples[0], root @ root.mT


def exact_moments(model, x, ball):
    """The mean and covariance of the weighted average over the contexts, ordered by row and then output."""
    posterior, q, n, m = model.posterior(joined(x, ball.contexts)), len(x), len(ball.contexts), model.num_outputs
    covariance = posterior.distribution.covariance_matrix
    mean = torch.einsum("...qnm,n->...qm", posterior.mean.unflatten(-2, (q, n)), ball.weights).flatten(-2)
    layout = (q, n, m) if getattr(posterior.distribution, "_interleaved", True) else (m, q, n)
    formula = "...qnmrkl,n,k->...qmrl" if layout == (q, n, m) else "...mqnlrk,n,k->...qmrl"
    covariance = torch.einsum(formula, covariance.view(*mean.shape[:-1], *layout, *layout), ball.weights, ball.weights)
    return mean, covariance.reshape(*mean.shape, -1)


@pytest.mark.parametrize("name", GAUSSIAN)
@pytest.mark.parametrize("n_shared", [0, 3])
def test_the_mean_and_covariance_across_rows_are_those_of_the_model(name, n_shared):
    model, ball = GAUSSIAN[name](), phidro.PhiBall(rand(5, 1, seed=1), "kl", 0, rand(5, seed=2))
    X = torch.cat([rand(40, 3)[:n_shared, :2].expand(4, -1, -1), rand(4, 2, 2, seed=3)], dim=-2)
    mean, covariance = linear_moments(robust(model, ball), X)
    for batch, x in enumerate(X):
        expected = exact_moments(model, x, ball)
        torch.testing.assert_close(mean[batch], expected[0], rtol=0, atol=1e-8)
        torch.testing.assert_close(covariance[batch], expected[1], rtol=0, atol=2e-6 * expected[1].max().item() + 1e-8)


@pytest.mark.parametrize(("n_contexts", "d_c", "noise"), [(1, 1, 1e-3), (60, 1, 1e-4), (30, 3, 1e-4), (80, 2, 1e-1)])
def test_the_product_form_errs_by_under_1e_8_of_the_prior_variance(n_contexts, d_c, noise):
    model, contexts = make_gp(d=1 + d_c, n=30, noise=noise), 1.4 * rand(n_contexts, d_c, seed=1) - 0.2
    x = torch.cat([model.train_inputs[0][:3, :1], rand(3, 1, seed=2), tensor([[1.5], [1.5]])])
    for weights in torch.eye(n_contexts, dtype=torch.float64)[[0, -1]]:
        ball = phidro.PhiBall(contexts, "kl", 0, weights)
        actual, expected = linear_moments(robust(model, ball), x), exact_moments(model, x, ball)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-8 * model.outcome_transform.stdvs.item() ** 2)


def test_a_cholesky_sample_errs_by_1e_6_of_the_posterior_variance():
    model, x = make_gp(covar_module=MaternKernel()), rand(3, 2, seed=2)
    ball = phidro.PhiBall(rand(60, 1, seed=1), "kl", 0, torch.eye(60)[-1])
    actual, expected = linear_moments(robust(model, ball), x)[1], exact_moments(model, x, ball)[1]
    torch.testing.assert_close(actual, expected + 1e-6 * expected.diag().diag(), rtol=1e-8, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_robust_values_agree_with_botorchs_samples_solved_by_hand(name):
    torch.manual_seed(0)
    model, x, n = MODELS[name](), rand(3, 2, seed=1), 4000
    signs = tensor([1.0, -1.0])[: model.num_outputs]
    stock = model.posterior(joined(x, CONTEXTS)).rsample(torch.Size([n])).detach().unflatten(-2, (3, 3))
    expected = signs * tv_worst_case((signs * stock).mT)
    posterior = robust(model, BALL).posterior(x)
    actual, deviation = posterior.rsample(torch.Size([n])), expected.std(0)
    assert actual.shape == expected.shape == posterior._extended_shape(torch.Size([n]))
    assert ((actual.mean(0) - expected.mean(0)).abs() < 4.5 * deviation * (2 / n) ** 0.5).all()
    torch.testing.assert_close(actual.std(0), deviation, rtol=0.1, atol=0)
    assert ((posterior.mean - expected.mean(0)).abs() < 0.12 * deviation).all()
    torch.testing.assert_close(posterior.variance.sqrt(), deviation, rtol=0.2, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_baseline_keeps_its_samples_when_candidates_are_appended(name):
    model, baseline = robust(MODELS[name](), phidro.PhiBall(rand(20, 1), "chi2", 0.5)), rand(40, 3)[:4, :2]
    alone = model.posterior(baseline)
    longer = model.posterior(torch.cat([baseline.expand(3, -1, -1), rand(3, 2, 2, seed=1)], dim=-2))
    first, second = (get_sampler(posterior, torch.Size([8])) for posterior in (alone, longer))
    expected = first(alone)
    second._update_base_samples(longer, first)
    together = second(longer)
    torch.testing.assert_close(together[:, 2, ..., :4, :], expected)
    # One batch alone has no rows of its own, so it takes another path.
    torch.testing.assert_close(second(model.posterior(longer.X[2:])), together[:, 2:], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["default", "matern", "two_outputs", "log", "saas", "members"])
@pytest.mark.parametrize("wrt", ["candidates", "every row", "columns"])
def test_gradients_match_finite_differences(name, wrt):
    model, baseline = robust(MODELS[name](), phidro.PhiBall(rand(6, 1), "kl", 0.3)), rand(1, 2, 2, seed=1)
    baseline, candidates = baseline.expand(2, -1, -1), rand(2, 1, 2, seed=2)
    whole = torch.cat([baseline, candidates], dim=-2)
    point, build = {
        "candidates": (candidates, lambda x: torch.cat([baseline, x], dim=-2)),
        "every row": (whole, lambda x: x),
        "columns": (whole[..., 1:], lambda x: torch.cat([whole[..., :1], x], dim=-1)),
    }[wrt]

    def value(x):
        return sample(model, build(x), n=4).sin().sum()

    direction, leaf = rand(*point.shape, seed=3) - 0.5, point.clone().requires_grad_()
    [gradient] = torch.autograd.grad(value(leaf), leaf)
    slope = (value(point + 1e-5 * direction) - value(point - 1e-5 * direction)) / 2e-5
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-4)


def test_recomputing_blocks_in_the_backward_pass_gives_the_same_gradient(monkeypatch):
    model = robust(make_gp(covar_module=MaternKernel()), phidro.PhiBall(rand(70, 1), "kl", 0.3))

    def gradient():
        x = rand(7, 1, 2, seed=1).requires_grad_()
        return torch.autograd.grad(sample(model, torch.cat([rand(2, 2).expand(7, -1, -1), x], -2), n=4).sum(), x)

    kept = gradient()
    monkeypatch.setattr("phidro.models.posterior._GRAPH_KEPT", 0)
    torch.testing.assert_close(gradient(), kept)


def test_a_shared_baseline_is_solved_once_and_not_again_at_the_next_step():
    class Counting(phidro.PhiBall):
        rows = 0

        def worst_case(self, values, maximize=True):
            self.rows += values.shape[:-1].numel()
            return super().worst_case(values, maximize)

    ball = Counting(rand(6, 1), "kl", 0.3)
    model = robust(make_gp(), ball)
    for seed, batches in enumerate([5, 1]):
        x = rand(batches, 1, 2, seed=seed + 1).requires_grad_()
        sample(model, torch.cat([rand(7, 2).expand(batches, -1, -1), x], dim=-2), n=10)
    assert ball.rows == 10 * (7 + 5 + 1)


def test_rsample_is_independent_across_batches_and_a_sampler_is_not():
    torch.manual_seed(0)
    posterior = robust(make_gp(), BALL).posterior(rand(1, 2).expand(2, 1, 2))
    assert torch.corrcoef(posterior.rsample(torch.Size([1000])).flatten(1).T)[0, 1].abs() < 0.12
    samples = SobolQMCNormalSampler(torch.Size([4, 2]))(posterior)
    assert samples.shape == (4, 2, 2, 1, 1)
    torch.testing.assert_close(samples[:, :, 0], samples[:, :, 1])


def test_the_weights_are_honoured():
    x = tensor([[0.12], [0.62]])
    values = bowl(x, CONTEXTS.T)
    for radius, expected in [(0, values @ WEIGHTS), (0.8, tv_worst_case(values))]:
        model = robust(known_gp(bowl), phidro.PhiBall(CONTEXTS, "tv", radius, [90, 9, 1]))
        torch.testing.assert_close(model.posterior(x).mean[:, 0], expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_duplicated_context_equals_one_with_the_summed_weight(kernel):
    model, X = make_gp(**KERNELS[kernel]()), rand(3, 2, 2)
    twice = phidro.PhiBall(CONTEXTS[[0, 1, 0, 2]], "kl", 0.3, [0.5, 0.09, 0.4, 0.01])
    once = phidro.PhiBall(CONTEXTS, "kl", 0.3, WEIGHTS)
    torch.testing.assert_close(sample(robust(model, twice), X), sample(robust(model, once), X))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("scale", [-1.0, 1e-6, 1e6])
def test_samples_follow_the_sign_and_the_units_of_the_outcome(kernel, scale):
    ball, x = phidro.PhiBall(rand(30, 1), "chi2", 0.5), rand(3, 2, seed=1)
    plain = robust(make_gp(**KERNELS[kernel]()), ball).posterior(x)
    scaled = robust(make_gp(scale=scale, **KERNELS[kernel]()), ball, maximize=scale > 0).posterior(x)
    shape, normals = torch.Size([8]), torch.special.ndtri(rand(8, *plain.base_sample_shape))
    actual = scaled.rsample_from_base_samples(shape, normals * (1 if scale > 0 else -1))
    torch.testing.assert_close(actual / scale, plain.rsample_from_base_samples(shape, normals), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_contexts_on_scales_of_1_and_1000_in_any_columns_work_under_normalize(kernel):
    points, contexts, scales, x = rand(40, 3), rand(9, 2, seed=1), tensor([1000.0, 1.0, 1.0]), rand(3, 1, seed=2)
    box = torch.stack([0 * scales, scales])
    raw = make_gp(points=points * scales, input_transform=Normalize(3, bounds=box), **KERNELS[kernel]())
    unit = make_gp(points=points, **KERNELS[kernel]())
    ball = phidro.PhiBall(contexts * tensor([1.0, 1000.0]), "kl", 0, rand(9))
    actual = linear_moments(robust(raw, ball, context_dims=[2, 0]), x)[0]
    means = unit.posterior(joined(x, contexts)[:, [2, 0, 1]]).mean.view(3, 9)
    torch.testing.assert_close(actual, means @ ball.weights)


def test_a_posterior_transform_comes_before_the_adversary():
    x, values = tensor([[0.12], [0.62]]), bowl(tensor([[0.12], [0.62]]), CONTEXTS.T)

    def mean(model, weights):
        transform = ScalarizedPosteriorTransform(torch.tensor(weights))
        return model.posterior(x, posterior_transform=transform).mean[:, 0]

    def check(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.03)

    for maximize in (True, False):
        check(mean(robust(known_gp(bowl), BALL, maximize=maximize), [-1.0]), tv_worst_case(-values))
    pair = known_gp(bowl, lambda x, c: x - bowl(x, c))
    check(mean(robust(pair, BALL), [1.0, 1.0]), x[:, 0])  # the contexts cancel, which two adversaries would miss
    check(mean(robust(pair, BALL, maximize=[False, False]), [2.0, 1.0]), x[:, 0] - tv_worst_case(-values))


def test_selected_outputs_keep_their_directions():
    model, x = robust(two_outputs(), BALL), rand(3, 2)
    both = model.posterior(x)
    torch.testing.assert_close(model.posterior(x, output_indices=[1]).mean, both.mean[:, 1:])
    assert (
        (model.subset_output([1]).posterior(x).mean - both.mean[:, 1:]).abs() < 0.1 * both.variance[:, 1:] ** 0.5
    ).all()


def test_an_ensemble_sample_is_one_member_with_its_weight():
    x = rand(2, 2)
    members = tv_worst_case(Members()(joined(x, CONTEXTS)).view(3, 2, 3))
    distances = torch.cdist(sample(robust(Members(), BALL), x, n=1024)[..., 0], members)
    assert distances.amin(-1).max() < 1e-6
    torch.testing.assert_close(distances.argmin(-1).bincount() / 1024, torch.tensor([0.6, 0.3, 0.1]), rtol=0, atol=0.01)


def test_a_known_cost_can_stand_beside_a_gp():
    cost, x = GenericDeterministicModel(lambda points: points.sum(-1, keepdim=True)), tensor([[0.12], [0.62]])
    samples = sample(robust(ModelList(known_gp(bowl), cost), BALL), x)
    torch.testing.assert_close(samples[..., 0].mean(0), tv_worst_case(bowl(x, CONTEXTS.T)), rtol=0, atol=0.01)
    torch.testing.assert_close(samples[..., 1], (x.T + 0.455).expand(64, -1))


def test_any_ambiguity_set_will_do():
    ball, x = phidro.MMDBall(CONTEXTS, radius=0.3, lengthscale=0.5, weights=WEIGHTS), tensor([[0.12], [0.62]])
    actual = sample(robust(known_gp(bowl), ball), x).mean(0)[:, 0]
    torch.testing.assert_close(actual, ball.worst_case(bowl(x, CONTEXTS.T)).value, rtol=0, atol=0.01)


def test_conditioning_on_observations_of_f_pins_the_robust_value():
    model, x = robust(make_gp(noise=1e-4), BALL), tensor([[1.6, 1.6]])
    points = joined(x, CONTEXTS)
    model.model.posterior(points)  # GPyTorch conditions only a model that has predicted
    conditioned = model.condition_on_observations(points, outcome(points)).posterior(x)
    assert conditioned.mean.item() == pytest.approx(tv_worst_case(outcome(points)[:, 0]).item(), abs=0.02)
    assert conditioned.variance < 1e-3 * model.posterior(x).variance
