"""BoTorch's own ways of working: one-to-many input transforms, sample paths, and classes that need observations."""

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms.input import AppendFeatures, ChainedInputTransform, InputPerturbation, Normalize, Warp
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel

import phidro
from phidro.gp.generic import GenericGP
from phidro.gp.perturbed import PerturbedGP
from phidro.gp.product import ProductGP
from tests.gps import make_gp, rand

SHIFTS, FEATURES = 0.4 * rand(7, 2, seed=5) - 0.2, rand(7, 1, seed=6)
BOX, WIDE = (torch.tensor([[0.0, 0.0], [side, side]], dtype=torch.float64) for side in (1, 2))


def shifted(*before, after=None, settings=None, **options):
    steps = [*before, InputPerturbation(**{"perturbation_set": SHIFTS} | options), *filter(None, [after])]
    chain = ChainedInputTransform(**{f"s{i}": step for i, step in enumerate(steps)})
    return make_gp(2, input_transform=chain if len(steps) > 1 else steps[0], **(settings or {}))


class Subclass(SingleTaskGP):
    pass


MODELS = {
    "appended": (lambda: make_gp(input_transform=AppendFeatures(FEATURES)), ProductGP),
    "computed": (lambda: make_gp(input_transform=AppendFeatures(f=lambda x: FEATURES * x[..., None, :1])), PerturbedGP),
    "shifted": (shifted, PerturbedGP),
    "matern": (lambda: shifted(settings={"covar_module": MaternKernel()}), PerturbedGP),
    "clipped": (lambda: shifted(bounds=BOX), PerturbedGP),
    "scaled": (lambda: shifted(perturbation_set=1 + SHIFTS[:, :1], multiplicative=True, indices=[1]), PerturbedGP),
    "normalised first": (lambda: shifted(Normalize(2, bounds=WIDE)), PerturbedGP),
    "normalised last": (lambda: shifted(after=Normalize(2, bounds=WIDE)), PerturbedGP),
    "warped": (lambda: shifted(after=Warp(2, [0], bounds=WIDE - 0.5)), GenericGP),
    "subclass": (lambda: shifted(settings={"cls": Subclass}), GenericGP),
    "list": (lambda: ModelListGP(shifted()), PerturbedGP),
}
BALL = phidro.PhiBall(FEATURES, "kl", 0.2, rand(7))


def with_gradient(function, X):
    values = function(X := X.clone().requires_grad_())
    return values, torch.autograd.grad(values.sum(), X)[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_classes_give_what_the_models_own_posterior_implies(name):
    (build, form), X = MODELS[name], rand(5, 1, 2, seed=1)
    model = build()
    pointwise, average = (
        phidro.RobustUpperConfidenceBound(model, BALL),
        phidro.RobustAverageConfidenceBound(model, BALL),
    )
    assert type(pointwise.route(X)) is form

    def plain_pointwise(X):
        posterior = model.posterior(X)
        return BALL.worst_case((posterior.mean + 2 * posterior.variance.sqrt())[..., 0]).value

    def plain_average(X):
        normal = model.posterior(X).distribution
        value = BALL.worst_case(normal.mean).value
        [q] = torch.autograd.grad(value.sum(), normal.mean, create_graph=True)
        return value + (1.5 * torch.einsum("bi,bij,bj->b", q, normal.covariance_matrix, q)).sqrt()

    torch.testing.assert_close(with_gradient(pointwise, X), with_gradient(plain_pointwise, X))
    torch.testing.assert_close(with_gradient(average, X), with_gradient(plain_average, X))
    assert average.route(X) is average.route(X)

    torch.manual_seed(0)
    samples = BALL.worst_case(model.posterior(X).rsample(torch.Size([4000]))[..., 0]).value
    paths = torch.stack([phidro.RobustThompsonSampling(model, BALL, seed=i)(X) for i in range(12)])
    for ours, tolerance in [(phidro.RobustModel(model, BALL).posterior(X).mean.flatten(), 0.2), (paths.mean(0), 1.2)]:
        assert ((ours - samples.mean(0)).abs() < tolerance * samples.std(0)).all()


def test_appended_features_can_be_chosen_among_and_a_ball_that_does_not_fit_is_named():
    appended, x = MODELS["appended"][0](), rand(3, 2)
    assert torch.equal(phidro.choose_context(appended, BALL, x), phidro.choose_context(make_gp(), BALL, x))
    with pytest.raises(ValueError, match="not the model's feature set"):
        phidro.RobustPosteriorMean(appended, phidro.PhiBall(FEATURES.flip(0), "kl", 0.2))(x[:, None])
    with pytest.raises(ValueError, match="makes 7 points of each x, but the ball has 3"):
        phidro.RobustPosteriorMean(shifted(), phidro.PhiBall(SHIFTS[:3], "kl", 0.2))(x[:, None])
    with pytest.raises(ValueError, match="none to choose; use RobustAverageConfidenceBound"):
        phidro.RobustKnowledgeGradient(shifted(), BALL, BOX)


@pytest.mark.parametrize("build", [make_gp, shifted])
def test_sample_paths_of_a_robust_model_follow_its_posterior(build):
    torch.manual_seed(0)
    robust, x = phidro.RobustModel(build(noise=0.1) if build is make_gp else build(), BALL, maximize=False), rand(4, 2)
    values, posterior = draw_matheron_paths(robust, torch.Size([512]))(x), robust.posterior(x)
    assert ((values.mean(0) - posterior.mean[:, 0]).abs() < 0.3 * values.std(0)).all()
    robust.maximize = True
    assert PathwiseThompsonSampling(robust)(rand(5, 3, 2)).shape == (5,)
    peaks, heights = get_optimal_samples(robust, BOX, 2, raw_samples=32, num_restarts=2)
    assert peaks.shape == (2, 2)
    assert heights.min() > robust.posterior(x).mean.max() - 0.5
    with pytest.raises(UnsupportedError, match="RobustThompsonSampling"):
        draw_matheron_paths(phidro.RobustModel(ModelListGP(make_gp()), BALL), torch.Size([1]))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: acquisition.qKnowledgeGradient(model, 2)(rand(1, 3, 2)),
        lambda model: acquisition.qMaxValueEntropy(model, rand(9, 2))(rand(1, 1, 2)),
        lambda model: acquisition.qLowerBoundMaxValueEntropy(model, rand(9, 2))(rand(1, 1, 2)),
        lambda model: qJointEntropySearch(model, rand(4, 2), rand(4, 1)),
        lambda model: qPredictiveEntropySearch(model, rand(4, 2)),
    ],
)
def test_what_needs_an_observed_value_names_the_class_that_does_the_job(use):
    with pytest.raises(UnsupportedError, match="RobustKnowledgeGradient"):
        use(phidro.RobustModel(make_gp(), BALL))


def test_a_robust_model_can_be_conditioned_before_its_model_has_predicted():
    robust, points = phidro.RobustModel(make_gp(), BALL), torch.cat([torch.zeros(7, 2), FEATURES], -1)
    moved = robust.condition_on_observations(points, torch.full((7, 1), 9.0).double())
    assert moved.posterior(points[:1, :2]).mean.item() == pytest.approx(9, abs=0.2)
