import pickle

import pytest
import torch
from botorch import acquisition as stock
from botorch.acquisition import ConstrainedMCObjective, qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.input_constructors import construct_inputs_qLogNEHVI
from botorch.acquisition.multi_objective import logei, monte_carlo
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.acquisition.risk_measures import Expectation, RiskMeasureMCObjective, WorstCase
from botorch.acquisition.utils import prune_inferior_points
from botorch.exceptions import UnsupportedError
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import AppendFeatures, InputPerturbation
from botorch.optim import optimize_acqf
from botorch.utils.datasets import SupervisedDataset
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning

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


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)


def maximiser(acquisition, **options):
    torch.manual_seed(0)
    return optimize_acqf(acquisition, BOUNDS, q=1, num_restarts=2, raw_samples=16, **options)[0].item()


def test_weights_are_honoured_and_minimising_equals_maximising_the_negation():
    samples = rand(5, 4, 2 * 3, 1)
    expected = tv_worst_case(samples.view(5, 4, 2, 3))
    measure = phidro.PhiRiskMeasure(BALL)
    assert isinstance(measure, RiskMeasureMCObjective)
    torch.testing.assert_close(measure(samples, X=rand(4, 2, 1)), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(phidro.PhiRiskMeasure(BALL, False)))(-samples), expected)


def test_the_limits_of_the_radius_are_botorchs_expectation_and_worst_case():
    samples, measure = rand(5, 2 * 6, 1), phidro.PhiRiskMeasure(BALL)
    for radius, limit in [(0, Expectation(6)), (100, WorstCase(6))]:
        measure.ball = phidro.PhiBall(rand(6, 1), "chi2", radius)
        torch.testing.assert_close(measure(samples), limit(samples))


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


def test_hypervolume_improvement_finds_the_robust_optimum_of_two_objectives_that_agree():
    model = known_gp(bowl, lambda x, c: -2 * bowl(x, c), input_transform=AppendFeatures(CONTEXTS))
    objective = phidro.MultiOutputPhiRiskMeasure(BALL, maximize=[True, False])
    acquisition = logei.qLogNoisyExpectedHypervolumeImprovement(model, [-2.0, -4.0], TRIED, objective=objective)
    assert maximiser(acquisition) == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_a_ball_that_does_not_match_the_samples_is_refused():
    with pytest.raises(ValueError, match="not 3 for each point"):
        phidro.PhiRiskMeasure(BALL)(rand(5, 4, 1))
    with pytest.raises(ValueError, match="use RobustModel"):
        phidro.MultiOutputPhiRiskMeasure(BALL)(rand(5, 3, 2), X=rand(3, 1))
    with pytest.raises(ValueError, match="each of the 2 outputs"):
        phidro.MultiOutputPhiRiskMeasure(BALL, maximize=[True])(rand(5, 3, 2))


def test_botorch_negates_the_threshold_of_a_minimised_objective():
    objective = pickle.loads(pickle.dumps(phidro.MultiOutputPhiRiskMeasure(BALL, [True, False])))
    data = SupervisedDataset(TRIED, TRIED.expand(-1, 2), feature_names=["x"], outcome_names=["gain", "cost"])
    with pytest.warns(DeprecationWarning, match="objective_thresholds"):
        inputs = construct_inputs_qLogNEHVI(limited_gp(), data, tensor([1.0, 4.0]), objective=objective)
    assert inputs["ref_point"].tolist() == [1, -4]


def limited_gp():
    """Maximise x with x + c <= 0.9. The limit is 0.445 in worst-case expectation, and 0.9 in the best context."""
    return known_gp(lambda x, c: x, lambda x, c: x + c - 0.9, input_transform=AppendFeatures(CONTEXTS))


LIMIT = [lambda Y: Y[..., 1]]
FIRST = phidro.PhiRiskMeasure(BALL, preprocessing_function=lambda Y: Y[..., 0])
BOTH = phidro.MultiOutputPhiRiskMeasure(BALL)
FRONT = {"ref_point": [-1.0, -1.0], "objective": BOTH}
CELLS = FastNondominatedPartitioning(tensor([-1.0, -1.0]), tensor([[0.0, -0.9]]))
TAKE_CONSTRAINTS = [
    (stock.qLogExpectedImprovement, {"best_f": 0.0, "objective": FIRST}),
    (stock.qExpectedImprovement, {"best_f": 0.0, "objective": FIRST}),
    (stock.qProbabilityOfImprovement, {"best_f": 0.0, "objective": FIRST}),
    (stock.qLogNoisyExpectedImprovement, {"X_baseline": TRIED, "objective": FIRST}),
    (stock.qLogNoisyExpectedImprovement, {"X_baseline": TRIED[:1], "objective": FIRST, "prune_baseline": False}),
    (stock.qNoisyExpectedImprovement, {"X_baseline": TRIED, "objective": FIRST}),
    (logei.qLogExpectedHypervolumeImprovement, {"partitioning": CELLS, **FRONT}),
    (monte_carlo.qExpectedHypervolumeImprovement, {"partitioning": CELLS, **FRONT}),
    (logei.qLogNoisyExpectedHypervolumeImprovement, {"X_baseline": TRIED, **FRONT}),
    (monte_carlo.qNoisyExpectedHypervolumeImprovement, {"X_baseline": TRIED, **FRONT}),
    (qLogNParEGO, {"X_baseline": TRIED, "objective": BOTH, "scalarization_weights": tensor([0.5, 0.5])}),
]


@pytest.mark.filterwarnings("ignore::botorch.exceptions.NumericsWarning")
@pytest.mark.parametrize(("kind", "options"), TAKE_CONSTRAINTS, ids=[kind.__name__ for kind, _ in TAKE_CONSTRAINTS])
def test_every_acquisition_function_is_refused_with_constraints_and_works_without(kind, options):
    torch.manual_seed(0)
    model, x = limited_gp(), tensor([[[0.88]]])
    with pytest.raises(UnsupportedError, match="RobustModel"):
        kind(model, constraints=LIMIT, **options)(x)
    assert kind(model, **options)(x).isfinite().all()


def test_pruning_and_a_constrained_objective_around_the_measure_are_refused():
    model = limited_gp()
    with pytest.raises(UnsupportedError, match="RobustModel"):
        prune_inferior_points(model, TRIED, objective=FIRST, constraints=LIMIT)
    with pytest.raises(UnsupportedError, match="RobustModel"):
        qSimpleRegret(model, objective=ConstrainedMCObjective(FIRST, LIMIT))(TRIED[:, None])


def test_a_linear_limit_on_x_is_no_outcome_constraint():
    limit = [(torch.tensor([0]), tensor([-1.0]), -0.3)]
    x = maximiser(qSimpleRegret(limited_gp(), objective=FIRST), inequality_constraints=limit)
    assert x == pytest.approx(0.3)


def test_a_penalty_in_each_context_comes_before_the_adversary():
    penalised = ConstrainedMCObjective(lambda Y, X=None: Y[..., 0], LIMIT)
    acquisition = qSimpleRegret(limited_gp(), objective=phidro.PhiRiskMeasure(BALL, preprocessing_function=penalised))
    x = tensor([[0.25], [0.62]])
    expected = tv_worst_case(x * (x + CONTEXTS.T <= 0.9))
    torch.testing.assert_close(acquisition(x[:, None]), expected, atol=0.005, rtol=0)


def test_an_acquisition_function_with_its_own_treatment_of_constraints_is_left_alone():
    class WorstViolation(stock.MCAcquisitionFunction):
        constraints = LIMIT

        def forward(self, X):
            return self._get_samples_and_objectives(X)[1].mean(0)

    measure = phidro.PhiRiskMeasure(BALL, maximize=False, preprocessing_function=LIMIT[0])
    assert WorstViolation(limited_gp(), objective=measure)(tensor([[[0.445]]])).item() == pytest.approx(0, abs=0.02)


def test_one_context_needs_no_refusal():
    model = known_gp(lambda x, c: x, lambda x, c: x + c - 0.9, input_transform=AppendFeatures(CONTEXTS[1:2]))
    measure = phidro.PhiRiskMeasure(phidro.PhiBall(CONTEXTS[1:2], "tv", 0.8), True, lambda Y: Y[..., 0])
    assert 0.37 < maximiser(stock.qLogExpectedImprovement(model, 0.0, objective=measure, constraints=LIMIT)) < 0.41
