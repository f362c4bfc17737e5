import copy
import pickle

import gpytorch
import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import MixedSingleTaskGP, ModelListGP, SingleTaskGP
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import Warp
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.means import LinearMean, ZeroMean

import phidro
from phidro.gp import Layout, bind, generic
from phidro.gp.dense import DenseGP
from phidro.gp.generic import GenericGP
from phidro.gp.product import ProductGP
from tests.gps import make_gp, plain_marginals, rand

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
CONTEXTS = torch.linspace(0, 1, 150, dtype=torch.float64)[:, None]


class ShiftedGP(SingleTaskGP):
    def forward(self, x):
        prior = super().forward(x)
        return gpytorch.distributions.MultivariateNormal(prior.mean + x[..., 0], prior.lazy_covariance_matrix)


class SquaredRBF(RBFKernel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) ** 2


class SquaredNormalize(Normalize):
    def _transform(self, X):
        return super()._transform(X) ** 2


def scaled(kernel, outputscale=2.5):
    kernel = ScaleKernel(kernel)
    kernel.outputscale = outputscale
    return kernel


def conditioned():
    model = make_gp(input_transform=Normalize(3))
    model.posterior(rand(1, 3))
    return model.condition_on_observations(rand(2, 3, seed=7), 3 + rand(2, 1))


def near_duplicates():
    return torch.cat([rand(30, 3), rand(30, 3) + 1e-7])


def tiny_noise(n):
    return {"likelihood": FixedNoiseGaussianLikelihood(torch.full((n,), 1e-6, dtype=torch.float64))}


MODELS = {
    "default": (ProductGP, make_gp),
    "normalize": (ProductGP, lambda: make_gp(points=rand(40, 3) * 3 - 1, input_transform=Normalize(3))),
    "normalize_some": (ProductGP, lambda: make_gp(points=rand(40, 3) * 2, input_transform=Normalize(3, [2, 0]))),
    "scale_kernel": (ProductGP, lambda: make_gp(covar_module=scaled(RBFKernel(ard_num_dims=3)))),
    "one_lengthscale": (ProductGP, lambda: make_gp(covar_module=RBFKernel(), mean_module=ZeroMean())),
    "unstandardized": (ProductGP, lambda: make_gp(outcome_transform=None)),
    "fixed_noise": (ProductGP, lambda: make_gp(train_Yvar=0.001 + 0.1 * rand(40, 1))),
    "extra_noise": (ProductGP, lambda: make_gp(likelihood=FixedNoiseGaussianLikelihood(0.01 + rand(40), True))),
    "conditioned": (ProductGP, conditioned),
    "tiny_noise": (ProductGP, lambda: make_gp(n=100, **tiny_noise(100))),
    "near_duplicates": (ProductGP, lambda: make_gp(points=near_duplicates(), **tiny_noise(60))),
    "long": (ProductGP, lambda: make_gp(lengthscale=30.0, **tiny_noise(40))),
    "short": (ProductGP, lambda: make_gp(covar_module=RBFKernel(ard_num_dims=3), lengthscale=0.01)),
    "matern_5/2": (DenseGP, lambda: make_gp(covar_module=scaled(MaternKernel(2.5, ard_num_dims=3)))),
    "matern_3/2": (DenseGP, lambda: make_gp(covar_module=MaternKernel(1.5), input_transform=Normalize(3))),
    "matern_close": (
        DenseGP,
        lambda: make_gp(points=near_duplicates(), covar_module=MaternKernel(), **tiny_noise(60)),
    ),
    "matern_1/2": (DenseGP, lambda: make_gp(covar_module=MaternKernel(0.5))),
    "model_subclass": (GenericGP, lambda: make_gp(cls=ShiftedGP)),
    "kernel_subclass": (GenericGP, lambda: make_gp(covar_module=SquaredRBF())),
    "transform_subclass": (GenericGP, lambda: make_gp(input_transform=SquaredNormalize(3))),
    "reversed": (GenericGP, lambda: make_gp(input_transform=Normalize(3, bounds=rand(2, 3), reverse=True))),
    "active_dims": (ProductGP, lambda: make_gp(covar_module=scaled(RBFKernel(active_dims=[0, 2])))),
    "sum_kernel": (DenseGP, lambda: make_gp(covar_module=RBFKernel() + MaternKernel())),
    "linear_mean": (GenericGP, lambda: make_gp(mean_module=LinearMean(3))),
    "warp": (GenericGP, lambda: make_gp(input_transform=Warp(3, [0, 2]))),
    "log": (ProductGP, lambda: SingleTaskGP(rand(20, 3), 1 + rand(20, 1), outcome_transform=Log())),
    "mixed": (ProductGP, lambda: MixedSingleTaskGP(rand(20, 3).round(decimals=1), rand(20, 1), cat_dims=[0])),
    "list": (ProductGP, lambda: ModelListGP(make_gp())),
}


def assert_matches_posterior(model, gp, x, contexts, tolerance):
    x = x.clone().requires_grad_()
    mean, variance = gp.marginals(x)
    mixture = rand(len(x), len(contexts), seed=3) / len(contexts)
    expected_mean, expected_sd = plain_marginals(model, x, contexts)
    for actual, expected in [(mean, expected_mean), (gp.mean(x), expected_mean), (variance.sqrt(), expected_sd)]:
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        gradients = [torch.autograd.grad((each * mixture).sum(), x, retain_graph=True) for each in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_each_form_matches_the_posterior_in_value_and_gradient(name):
    expected_form, build = MODELS[name]
    model, x = build(), rand(5, 2, seed=1)
    gp = bind(model, Layout.of(x, CONTEXTS))
    assert type(gp) is expected_form
    assert_matches_posterior(model, gp, x, CONTEXTS, tolerance=1e-6 * 0.3)  # outcomes have a deviation above 0.3


@pytest.mark.parametrize("name", ["scale_kernel", "near_duplicates", "short", "matern_5/2", "matern_3/2", "warp"])
def test_the_variance_of_an_average_matches_the_joint_posterior_in_value_and_gradients(name, monkeypatch):
    monkeypatch.setattr("phidro.gp.dense.block_entries", lambda device: 2**12)
    model, x, contexts = MODELS[name][1](), rand(3, 2, seed=1).requires_grad_(), rand(300, 1, seed=2)
    weights = (rand(3, 300, seed=3) / 150).requires_grad_()
    actual = bind(model, Layout.of(x, contexts)).variance_of_average(x, weights)
    points = torch.cat([x[:, None, :].expand(-1, 300, -1), contexts.expand(3, -1, -1)], -1)
    expected = torch.einsum("bi,bij,bj->b", weights, model.posterior(points).distribution.covariance_matrix, weights)
    results = [(each, *torch.autograd.grad(each, (x, weights), rand(3))) for each in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-8, rtol=0)


@pytest.mark.parametrize("name", ["default", "short", "matern_5/2", "warp"])
def test_tiles_over_contexts_change_nothing(name, monkeypatch):
    for module in ("product", "dense"):
        monkeypatch.setattr(f"phidro.gp.{module}.block_entries", lambda device: 2**12)
    monkeypatch.setattr(generic, "_CALLS_KEPT", 1)
    model, x, contexts = MODELS[name][1](), rand(4, 2, seed=1), rand(700, 1, seed=2)
    assert_matches_posterior(model, bind(model, Layout.of(x, contexts)), x, contexts, tolerance=1e-7)


@pytest.mark.parametrize("kernel", [RBFKernel, MaternKernel, SquaredRBF])
def test_context_dims_place_each_context_column(kernel):
    model = make_gp(d=4, covar_module=kernel(ard_num_dims=4), lengthscale=1.5, input_transform=Normalize(4))
    x, contexts = rand(3, 2, seed=1), rand(200, 2, seed=2)
    mean, _ = bind(model, Layout.of(x, contexts, [-2, 0])).marginals(x)
    point = torch.stack([contexts[7, 1], x[1, 0], contexts[7, 0], x[1, 1]])
    assert mean[1, 7].item() == pytest.approx(model.posterior(point[None]).mean.item(), abs=1e-8)


@pytest.mark.parametrize("kernel", [RBFKernel, MaternKernel, SquaredRBF])
def test_the_bound_does_not_depend_on_the_units_of_the_outcome(kernel):
    def bound(scale):
        model = make_gp(scale=scale, covar_module=kernel(), outcome_transform=Standardize(1, min_stdv=1e-30))
        return phidro.RobustUpperConfidenceBound(model, phidro.PhiBall(CONTEXTS, "kl", 0.3))(rand(4, 1, 2)) / scale

    torch.testing.assert_close(bound(1e-9), bound(1.0), atol=1e-8, rtol=0)


def test_several_outputs_are_combined_by_a_posterior_transform():
    first, second, x = make_gp(), make_gp(scale=2.0, lengthscale=0.6), rand(3, 2, seed=1)
    transform = ScalarizedPosteriorTransform(torch.tensor([1.0, -0.5], dtype=torch.float64))
    mean = bind(ModelListGP(first, second), Layout.of(x, CONTEXTS), transform).mean(x)
    expected = plain_marginals(first, x, CONTEXTS)[0] - 0.5 * plain_marginals(second, x, CONTEXTS)[0]
    torch.testing.assert_close(mean, expected)


def test_a_changed_model_or_ball_is_never_answered_from_the_cache():
    model, X = make_gp(), rand(4, 1, 2, seed=1)
    acqf = phidro.RobustUpperConfidenceBound(model, phidro.PhiBall(CONTEXTS, "chi2", 0.5))
    changes = [
        lambda: model.covar_module.raw_lengthscale.data.mul_(2),
        lambda: model.set_train_data(rand(9, 3), rand(9), strict=False),
        lambda: model.train_targets.neg_(),
        lambda: model.load_state_dict(make_gp(noise=0.3).state_dict()),
        lambda: setattr(acqf, "ball", phidro.PhiBall(CONTEXTS / 2, "chi2", 0.5)),
        lambda: acqf.ball.contexts.add_(0.3),
        lambda: setattr(acqf, "model", make_gp(covar_module=MaternKernel())),
    ]
    for change in changes:
        before = acqf(X)
        assert acqf.route(X[:, 0]) is acqf.route(X[:, 0])
        change()
        assert not torch.allclose(acqf(X), before)
        assert torch.equal(acqf(X), phidro.RobustUpperConfidenceBound(acqf.model, acqf.ball)(X))


def test_an_acquisition_can_be_copied_pickled_and_cast_after_use():
    acqf, X = phidro.RobustUpperConfidenceBound(make_gp(), phidro.PhiBall(CONTEXTS, "kl", 0.5)), rand(4, 1, 2)
    with torch.inference_mode():
        expected = acqf(X).clone()
    assert torch.autograd.grad(acqf(X.requires_grad_()).sum(), X)[0].abs().min() > 0
    assert torch.equal(copy.deepcopy(acqf)(X), expected)
    assert torch.equal(pickle.loads(pickle.dumps(acqf))(X), expected)
    torch.testing.assert_close(acqf.to(torch.float32)(X.float()), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "d_x", "context_dims", "message"),
    [
        (make_gp, 3, None, "for the 2 decision columns only"),
        (make_gp, 2, [3], "context_dims is"),
        (make_gp, 2, [0, 1], "context_dims is"),
        (lambda: SingleTaskGP(rand(2, 1, 9, 3), rand(2, 1, 9, 1)), 2, None, "no batch dimensions"),
    ],
)
def test_a_model_that_does_not_fit_the_contexts_is_refused(model, d_x, context_dims, message):
    acqf = phidro.RobustPosteriorMean(model(), phidro.PhiBall(CONTEXTS, "kl", 0.5), context_dims)
    with pytest.raises(ValueError, match=message):
        acqf(rand(2, 1, d_x))


def test_work_that_cannot_fit_is_refused_with_its_size():
    huge = phidro.RobustPosteriorMean(make_gp(n=400_000), phidro.PhiBall(CONTEXTS, "kl", 0.5))
    with pytest.raises(MemoryError, match=r"400,000 training points needs 6,400\.0 GB"):
        huge(rand(1, 1, 2))
    with pytest.raises(MemoryError, match=r"needs 8,000\.0 GB"):
        phidro.worst_case(rand(1, 1).expand(10**6, 10**6), "kl", 0.5)


@pytest.mark.parametrize("name", ["default", "short", "matern_5/2", "warp"])
@pytest.mark.parametrize("own", [True, False], ids=["its own contexts", "others"])
def test_shifts_are_covariances_over_the_deviation_of_a_result(name, own):
    model, x, decisions, weights = MODELS[name][1](), rand(2, 2, seed=1), rand(3, 2, seed=2), rand(2, 150, seed=3) / 75
    contexts, layout = CONTEXTS if own else rand(4, 1, seed=4), Layout.of(x, CONTEXTS)
    points = Layout.of(x, contexts).join(decisions).flatten(0, 1)
    joint = model.posterior(torch.cat([layout.join(x).flatten(0, 1), points])).distribution.covariance_matrix
    covariance = (weights[..., None] * joint[:300, 300:].view(2, 150, -1)).sum(1)
    expected = covariance / model.posterior(points, observation_noise=True).variance[:, 0].sqrt()
    actual = bind(model, layout).shifts(x, weights, decisions, contexts)
    torch.testing.assert_close(actual.flatten(1), expected, atol=1e-7, rtol=0)
