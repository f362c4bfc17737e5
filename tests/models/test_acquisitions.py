"""Stock acquisition functions and the real optimiser, on problems whose robust solutions are known."""

import pytest
import torch
from botorch.acquisition import (
    GenericMCObjective,
    PosteriorMean,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
    qSimpleRegret,
    qUpperConfidenceBound,
)
from botorch.acquisition.multi_objective import WeightedMCMultiOutputObjective
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler

import phidro
from tests.gps import rand
from tests.models.problems import (
    BALL,
    BOUNDS,
    CONTEXTS,
    MEAN_OPTIMUM,
    MODELS,
    ROBUST_OPTIMUM,
    TRIED,
    WEIGHTS,
    bowl,
    joined,
    known_gp,
    robust,
    tensor,
    tv_worst_case,
)

BEST_TRIED = tv_worst_case(bowl(TRIED, CONTEXTS.T)).max()
ACQUISITIONS = {
    "qLogNEI": lambda model, **options: qLogNoisyExpectedImprovement(model, TRIED, **options),
    "qLogEI": lambda model, **options: qLogExpectedImprovement(model, BEST_TRIED, **options),
    "qUCB": lambda model, **options: qUpperConfidenceBound(model, beta=1.0, **options),
    "qSimpleRegret": qSimpleRegret,
}


@pytest.fixture(autouse=True)
def _seeded_and_uncompiled(monkeypatch):
    torch.manual_seed(0)
    # BoTorch would spend most of a minute compiling an optional kernel.
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)


def maximiser(acquisition, q=1, sequential=False):
    options = {"maxiter": 30}
    return optimize_acqf(
        acquisition, BOUNDS, q, 2, 16, options=options, sequential=sequential, retry_on_optimization_warning=False
    )[0][:, 0]


@pytest.mark.parametrize("name", ACQUISITIONS)
@pytest.mark.parametrize(("q", "sequential"), [(1, False), (2, False), (2, True)])
def test_each_acquisition_finds_the_robust_optimum(name, q, sequential):
    x = maximiser(ACQUISITIONS[name](robust(known_gp(bowl), BALL)), q, sequential)
    assert len(x) == q
    assert (x - ROBUST_OPTIMUM).abs().min() < 0.02


def test_radius_0_finds_the_optimum_of_the_mean_elsewhere():
    model = robust(known_gp(bowl), phidro.PhiBall(CONTEXTS, "tv", 0, WEIGHTS))
    assert maximiser(PosteriorMean(model)).item() == pytest.approx(MEAN_OPTIMUM, abs=0.01)
    assert ROBUST_OPTIMUM - MEAN_OPTIMUM > 0.2


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_a_pending_optimum_leaves_little_to_gain_and_a_poor_pending_point_changes_nothing(name):
    model, optimum, poor = robust(known_gp(bowl), BALL), tensor([[ROBUST_OPTIMUM]]), tensor([[0.95]])
    assert maximiser(ACQUISITIONS[name](model, X_pending=poor)).item() == pytest.approx(ROBUST_OPTIMUM, abs=0.02)
    alone, covered = ACQUISITIONS[name](model), ACQUISITIONS[name](model, X_pending=optimum)
    if name == "qLogNEI":  # which counts only what a candidate adds to the pending points
        assert covered(optimum) < alone(optimum) - 5
    else:
        assert covered(poor).item() == pytest.approx(alone(optimum).item(), abs=0.01)


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_minimising_minus_f_by_an_objective_or_a_transform_equals_maximising_f(name):
    cost, x = known_gp(lambda x, c: -bowl(x, c)), tensor([0.38, 0.44, 0.52]).view(3, 1, 1)
    expected = ACQUISITIONS[name](robust(known_gp(bowl), BALL))(x)
    for acquisition in [
        ACQUISITIONS[name](
            robust(cost, BALL, maximize=False), objective=GenericMCObjective(lambda Y, X=None: -Y[..., 0])
        ),
        ACQUISITIONS[name](robust(cost, BALL), posterior_transform=ScalarizedPosteriorTransform(tensor([-1.0]))),
    ]:
        torch.testing.assert_close(acquisition(x), expected, rtol=0, atol=0.01)


def test_contexts_in_thousands_give_the_same_optimum_under_normalize():
    model = known_gp(bowl, stretch=1000.0, input_transform=Normalize(2))
    acquisition = ACQUISITIONS["qLogNEI"](robust(model, phidro.PhiBall(1000 * CONTEXTS, "tv", 0.8, WEIGHTS)))
    assert maximiser(acquisition).item() == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_a_cholesky_sampler_finds_the_robust_optimum_with_a_sampler_of_the_users():
    model = known_gp(bowl)
    model.__class__ = type("Unrecognised", (type(model),), {})
    acquisition = ACQUISITIONS["qLogNEI"](robust(model, BALL), sampler=SobolQMCNormalSampler(torch.Size([64])))
    assert maximiser(acquisition).item() == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


@pytest.mark.parametrize("name", ["qLogNEI", "qLogEI"])
@pytest.mark.parametrize("listed", [False, True])
def test_an_active_constraint_holds_in_worst_case_expectation(name, listed):
    """max x with E[x + c] <= 0.9. The nominal E[c] is 0.055; the adversary's weights (0.5, 0.09, 0.41) give 0.455."""
    functions = [lambda x, c: x, lambda x, c: x + c - 0.9]
    model = ModelListGP(*map(known_gp, functions)) if listed else known_gp(*functions)
    options = {"objective": GenericMCObjective(lambda Y, X=None: Y[..., 0]), "constraints": [lambda Y: Y[..., 1]]}
    for radius, expected in [(0.8, 0.9 - 0.455), (0, 0.9 - 0.055)]:
        ball = phidro.PhiBall(CONTEXTS, "tv", radius, WEIGHTS)
        acquisition = ACQUISITIONS[name](phidro.RobustModel(model, ball, maximize=[True, False]), **options)
        assert expected - 0.025 < maximiser(acquisition).item() < expected


def test_a_constraint_that_no_baseline_point_meets_leads_to_the_feasible_set():
    model = phidro.RobustModel(known_gp(lambda x, c: x, lambda x, c: x + c - 0.9), BALL, maximize=[True, False])
    acquisition = qLogNoisyExpectedImprovement(
        model, TRIED[3:], objective=GenericMCObjective(lambda Y, X=None: Y[..., 0]), constraints=[lambda Y: Y[..., 1]]
    )
    assert 0.4 < maximiser(acquisition).item() < 0.445


@pytest.mark.parametrize(
    ("q", "sequential", "pending"), [(1, False, None), (1, False, 0.95), (2, False, None), (2, True, None)]
)
def test_hypervolume_improvement_finds_the_robust_compromise(q, sequential, pending):
    def cost(x, c):
        return -bowl(x - 0.1, c)

    grid = torch.linspace(0, 1, 1001, dtype=torch.float64)[:, None]
    values = torch.stack([bowl(grid, CONTEXTS.T), -cost(grid, CONTEXTS.T)])
    best, nominal = (grid[(v + 1.2).clamp(min=0).prod(0).argmax()] for v in (tv_worst_case(values), values @ WEIGHTS))
    assert best - nominal > 0.15
    acquisition = qLogNoisyExpectedHypervolumeImprovement(
        phidro.RobustModel(known_gp(bowl, cost), BALL, maximize=[True, False]),
        ref_point=[-1.2, -1.2],
        X_baseline=TRIED,
        objective=WeightedMCMultiOutputObjective(tensor([1.0, -1.0]), outcomes=[0, 1]),
        X_pending=None if pending is None else tensor([[pending]]),
    )
    x = maximiser(acquisition, q, sequential)
    assert (x - best).abs().min() < (0.02 if q == 1 or sequential else 0.05)
    if sequential:  # the second point fills another part of the front
        assert 0.01 < (x[1] - x[0]).abs() < 0.12


@pytest.mark.parametrize("name", MODELS)
def test_noisy_improvement_on_every_kind_of_model_matches_botorchs_samples_solved_by_hand(name):
    model, baseline, x = MODELS[name](), rand(3, 2, seed=4), rand(16, 1, 2, seed=5)
    acquisition = qLogNoisyExpectedImprovement(
        robust(model, BALL), baseline, objective=GenericMCObjective(lambda Y, X=None: Y[..., 0])
    )
    value, best = acquisition(x).exp().max(0)
    samples = model.posterior(joined(torch.cat([baseline, x[best]]), CONTEXTS)).rsample(torch.Size([8000]))
    values = tv_worst_case(samples[..., 0].unflatten(-1, (4, 3)))
    gains = (values[..., -1] - values[..., :-1].amax(-1)).clamp(min=0)
    assert gains.mean() > 0.01
    assert (value - gains.mean()).abs() < 4 * gains.std() / 512**0.5
