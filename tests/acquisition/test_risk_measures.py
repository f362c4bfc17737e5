import pickle

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.risk_measures import Expectation, RiskMeasureMCObjective, WorstCase
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import AppendFeatures, InputPerturbation
from botorch.optim import optimize_acqf

import phidro
from tests.gps import rand
from tests.models.problems import (
    BALL,
    BOUNDS,
    CONTEXTS,
    ROBUST_OPTIMUM,
    TRIED,
    WEIGHTS,
    bowl,
    known_gp,
    tensor,
    tv_worst_case,
)


def maximiser(acquisition):
    torch.manual_seed(0)
    return optimize_acqf(acquisition, BOUNDS, q=1, num_restarts=2, raw_samples=16)[0].item()


def test_weights_are_honoured_and_minimising_equals_maximising_the_negation():
    samples = rand(5, 4, 2 * 3, 1)
    expected = tv_worst_case(samples.view(5, 4, 2, 3))
    measure = phidro.PhiRiskMeasure(BALL)
    assert isinstance(measure, RiskMeasureMCObjective)
    torch.testing.assert_close(measure(samples, X=rand(4, 2, 1)), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(phidro.PhiRiskMeasure(BALL, False)))(-samples), expected)


def test_the_limits_of_the_radius_are_botorchs_expectation_and_worst_case():
    samples, measure = rand(5, 2 * 6, 1), phidro.PhiRiskMeasure(BALL)
    for radius, stock in [(0, Expectation(6)), (100, WorstCase(6))]:
        measure.ball = phidro.PhiBall(rand(6, 1), "chi2", radius)
        torch.testing.assert_close(measure(samples), stock(samples))


def test_a_duplicated_context_equals_one_with_the_summed_weight():
    samples, twice = rand(5, 3, 1), phidro.PhiBall(CONTEXTS[[0, 1, 0, 2]], "tv", 0.8, [0.5, 0.09, 0.4, 0.01])
    torch.testing.assert_close(phidro.PhiRiskMeasure(twice)(samples[:, [0, 1, 0, 2]]), tv_worst_case(samples.mT))


def test_each_output_has_its_own_adversary_and_direction():
    samples = rand(5, 2 * 3, 2)
    by_point = samples.view(5, 2, 3, 2).mT
    torch.testing.assert_close(phidro.MultiOutputPhiRiskMeasure(BALL)(samples), tv_worst_case(by_point))
    mixed = phidro.MultiOutputPhiRiskMeasure(BALL, maximize=[True, False])
    torch.testing.assert_close(mixed(samples), tv_worst_case(by_point * tensor([[1.0], [-1.0]])))


def test_preprocessing_comes_before_the_adversary():
    samples = rand(5, 3, 3)
    single = phidro.PhiRiskMeasure(BALL, preprocessing_function=lambda Y: Y.sum(-1))
    torch.testing.assert_close(single(samples)[:, 0], tv_worst_case(samples.sum(-1)))
    twin = phidro.MultiOutputPhiRiskMeasure(BALL, [True, True], preprocessing_function=lambda Y: Y.diff())
    torch.testing.assert_close(twin(samples)[:, 0], tv_worst_case(samples.diff().mT))


@pytest.mark.parametrize("sign", [1, -1])
def test_noisy_improvement_over_appended_features_finds_the_robust_optimum(sign):
    model = known_gp(lambda x, c: sign * bowl(x, c), input_transform=AppendFeatures(CONTEXTS))
    acquisition = qLogNoisyExpectedImprovement(model, TRIED, objective=phidro.PhiRiskMeasure(BALL, maximize=sign > 0))
    assert maximiser(acquisition) == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_perturbed_inputs_find_the_robust_optimum():
    x, shifts = torch.linspace(-0.6, 1, 12, dtype=torch.float64)[:, None], -0.6 * CONTEXTS
    model = SingleTaskGP(x, bowl(x, 0), torch.full_like(x, 1e-4), input_transform=InputPerturbation(shifts))
    objective = phidro.PhiRiskMeasure(phidro.PhiBall(shifts, "tv", 0.8, WEIGHTS))
    assert maximiser(qSimpleRegret(model.eval(), objective=objective)) == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_hypervolume_improvement_finds_the_robust_optimum_of_two_objectives_that_agree(monkeypatch):
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)
    model = known_gp(bowl, lambda x, c: -2 * bowl(x, c), input_transform=AppendFeatures(CONTEXTS))
    objective = phidro.MultiOutputPhiRiskMeasure(BALL, maximize=[True, False])
    acquisition = qLogNoisyExpectedHypervolumeImprovement(model, [-2.0, -4.0], TRIED, objective=objective)
    assert maximiser(acquisition) == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_a_ball_that_does_not_match_the_samples_is_refused():
    with pytest.raises(ValueError, match="not 3 for each point"):
        phidro.PhiRiskMeasure(BALL)(rand(5, 4, 1))
    with pytest.raises(ValueError, match="use RobustModel"):
        phidro.MultiOutputPhiRiskMeasure(BALL)(rand(5, 3, 2), X=rand(3, 1))
    with pytest.raises(ValueError, match="each of the 2 outputs"):
        phidro.MultiOutputPhiRiskMeasure(BALL, maximize=[True])(rand(5, 3, 2))
