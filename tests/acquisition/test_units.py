"""Contexts must be in the model's units, and the outcome may be in any."""

import pytest
import torch
from botorch import settings
from botorch.acquisition import FixedFeatureAcquisitionFunction
from botorch.acquisition.penalized import PenalizedAcquisitionFunction
from botorch.exceptions import InputDataWarning
from botorch.models import MixedSingleTaskGP, ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.models.transforms.input import AppendFeatures, Warp
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel, RQKernel

import phidro
from tests.gps import make_gp, rand

pytestmark = pytest.mark.filterwarnings("ignore:Data .* is not:botorch.exceptions.InputDataWarning")
BOX = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64)


def ball_over(low, high, n=5):
    return phidro.PhiBall(torch.linspace(low, high, n, dtype=torch.float64)[:, None], "chi2", 0.5)


def model_over(low, high, n=30, transform=None):
    points, bounds = rand(n, 3), BOX.clone()
    points[:, 2], bounds[:, 2] = low + (high - low) * points[:, 2], torch.tensor([low, high])
    steps = {"learned": Normalize(3), "declared": Normalize(3, bounds=bounds), "warp": Warp(3, [0], bounds=bounds)}
    return SingleTaskGP(points, rand(n, 1), input_transform=steps.get(transform))


def ask(model, ball):
    return phidro.RobustPosteriorMean(model, ball)(rand(2, 1, 2))


@pytest.mark.parametrize(
    "use",
    [
        ask,
        lambda *both: phidro.RobustUpperConfidenceBound(*both)(rand(1, 2)),
        lambda *both: phidro.RobustAverageConfidenceBound(*both)(rand(1, 2)),
        lambda *both: phidro.optimize_dual_acqf(phidro.DualUpperConfidenceBound(*both), BOX[:, :2]),
        lambda *both: phidro.RobustThompsonSampling(*both)(rand(1, 2)),
        lambda *both: phidro.RobustKnowledgeGradient(*both, BOX[:, :2]),
        lambda *both: phidro.choose_context(*both, rand(2)),
        lambda *both: phidro.RobustModel(*both).posterior(rand(1, 2)),
        lambda *both: draw_matheron_paths(phidro.RobustModel(*both), torch.Size([1]))(rand(1, 2)),
        lambda model, ball: ask(ModelListGP(model), ball),
        lambda model, ball: ask(make_gp(input_transform=AppendFeatures(ball.contexts)), ball),
    ],
)
def test_whatever_takes_a_model_and_a_ball_refuses_other_units(use):
    with pytest.raises(ValueError, match=r"runs from 20 to 80, but the model's input 2 was trained on 0\.0"):
        use(make_gp(), ball_over(20, 80))


@pytest.mark.parametrize("transform", [None, "learned", "declared", "warp"])
@pytest.mark.parametrize(
    ("rows", "contexts"),
    [
        ((0, 1), (0, 100)),
        ((0, 1), (-40, 40)),
        ((20, 80), (0, 1)),
        ((20, 80), (-1.5, 1.5)),
        ((20, 80), (293, 353)),
        ((293, 353), (20, 80)),
        ((1e5, 5e5), (1, 5)),
    ],
)
def test_common_mistakes_of_units_are_refused_under_any_input_transform(rows, contexts, transform):
    with pytest.raises(ValueError, match="in the units of the training inputs"):
        ask(model_over(*rows, transform=transform), ball_over(*contexts))


@pytest.mark.filterwarnings("error:Column")
@pytest.mark.parametrize("transform", [None, "learned", "declared"])
@pytest.mark.parametrize(
    ("rows", "contexts"),
    [
        ((20, 80), (-20, 140)),
        ((20, 80), (90, 120)),
        ((20, 80), (0, 15)),
        ((20, 80), (49, 51)),
        ((49, 51), (20, 80)),
        ((50, 50), (20, 80)),
        ((0.5, 0.51), (0.9, 1)),
        ((0.5, 1), (0, 0.01)),
        ((0, 1), (-1, 3)),
    ],
)
def test_a_reference_may_reach_beyond_the_rows(rows, contexts, transform):
    transform = transform if rows[0] < rows[1] else None
    assert ask(model_over(*rows, transform=transform), ball_over(*contexts)).isfinite().all()


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_few_rows_raise_no_false_alarm(n):
    for seed in range(25):
        points = torch.cat([rand(n, 2), 20 + 60 * rand(n, 1, seed=seed)], -1)
        assert ask(SingleTaskGP(points, rand(n, 1)), ball_over(70, 80)).isfinite().all()


@pytest.mark.parametrize("normalized", [False, True])
def test_a_method_of_the_users_raises_no_false_alarm_on_a_few_rows_in_one_corner(normalized):
    method = phidro.Method(
        model=lambda inputs, outcomes, d_x: SingleTaskGP(
            inputs, outcomes, input_transform=Normalize(2) if normalized else None
        ),
        acquisition=lambda model, ball: phidro.RobustUpperConfidenceBound(model, ball),
    )
    contexts = {"c": phidro.Real(20, 80)}
    study = phidro.Optimizer(
        {"x": phidro.Real(0, 1)}, contexts, "y", radius=0.5, reference=[{"c": 70}, {"c": 80}], method=method
    )
    study.tell([{"x": i / 11, "c": 25 + i / 100, "y": i % 3} for i in range(12)])
    assert len(study.ask()) == 1


def test_heavy_tails_new_levels_and_declared_ranges_are_accepted():
    tails = phidro.PhiBall.from_distribution(torch.distributions.LogNormal(-1.5, 1.0), "chi2", 0.5, n_contexts=64)
    assert ask(make_gp(), tails).isfinite().all()
    levels = MixedSingleTaskGP(torch.cat([rand(30, 2), rand(30, 1).round()], -1), rand(30, 1), cat_dims=[2])
    assert ask(levels, ball_over(0, 11, 12)).isfinite().all()
    assert ask(make_gp(input_transform=Normalize(3, bounds=100 * BOX)), ball_over(20, 80)).isfinite().all()
    with settings.validate_input_scaling(False):
        assert ask(make_gp(), ball_over(20, 80)).isfinite().all()


def test_a_normalised_model_in_metres_refuses_millimetres():
    with pytest.raises(ValueError, match="in the units of the training inputs"):
        ask(model_over(2e-4, 8e-4, transform="learned"), ball_over(0.2, 0.8))


def test_fractions_among_percentages_could_be_meant_and_so_only_warn():
    with pytest.warns(InputDataWarning, match="runs from 0 to 1"):
        ask(model_over(0, 100, transform="declared"), ball_over(0, 1))


def search(function, bounds=BOX[:, :2], **options):
    return optimize_acqf(function, bounds, num_restarts=2, raw_samples=16, **{"q": 1} | options)[0]


PICKS = {
    "mean": lambda *both: search(phidro.RobustPosteriorMean(*both)),
    "pointwise": lambda *both: search(phidro.RobustUpperConfidenceBound(*both)),
    "constrained": lambda *both: search(
        phidro.RobustUpperConfidenceBound(*both), inequality_constraints=[(torch.tensor([0, 1]), BOX[1, :2], 0.9)]
    ),
    "fixed": lambda *both: search(
        FixedFeatureAcquisitionFunction(phidro.RobustPosteriorMean(*both), 2, [0], [0.3]), BOX[:, :1]
    ),
    "average": lambda *both: search(phidro.RobustAverageConfidenceBound(*both)),
    "dual": lambda *both: phidro.optimize_dual_acqf(phidro.DualUpperConfidenceBound(*both), BOX[:, :2], 2, 16)[0],
    "look-ahead": lambda *both: search(phidro.RobustKnowledgeGradient(*both, BOX[:, :2]), BOX, q=2, sequential=True),
    "context": lambda *both: phidro.choose_context(*both, rand(4, 2)),
    "thompson": lambda *both: search(phidro.RobustThompsonSampling(*both)),
}
KERNELS = {"product": lambda: None, "dense": MaternKernel, "generic": RQKernel}


@pytest.mark.parametrize(
    ("pick", "form"),
    [*((pick, "product") for pick in PICKS), ("average", "dense"), ("pointwise", "generic"), ("look-ahead", "generic")],
)
def test_the_outcomes_units_change_no_pick(pick, form):
    picks = []
    for scale in 1, 1e-6, 1e6:
        torch.manual_seed(0)
        picks.append(PICKS[pick](make_gp(n=20, scale=scale, covar_module=KERNELS[form]()), ball_over(0, 1)))
    torch.testing.assert_close(picks[1:], [picks[0]] * 2, atol=2e-3, rtol=0)


def test_the_value_that_a_search_returns_or_that_a_wrapper_sees_is_in_the_outcomes_units():
    torch.manual_seed(0)
    mean = phidro.RobustPosteriorMean(make_gp(scale=1e3), ball_over(0, 1))
    x, value = optimize_acqf(mean, BOX[:, :2], 1, 2, 16)
    torch.testing.assert_close(value, mean(x)[0])
    penalised = PenalizedAcquisitionFunction(mean, lambda X: X.sum((-2, -1)), 10.0)
    torch.testing.assert_close(search(penalised), x, atol=0.01, rtol=0)
