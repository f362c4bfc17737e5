"""However a direction is given, the adversary harms, or the mistake is named."""

import pytest
import torch
from botorch import acquisition
from botorch.acquisition import GenericMCObjective, LinearMCObjective, qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.analytic import LogConstrainedExpectedImprovement, PosteriorStandardDeviation
from botorch.acquisition.logei import qLogProbabilityOfFeasibility
from botorch.acquisition.multi_objective import WeightedMCMultiOutputObjective
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.acquisition.objective import ConstrainedMCObjective, ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.generation.sampling import ConstrainedMaxPosteriorSampling, MaxPosteriorSampling
from botorch.models.model import ModelList

from phidro import RobustModel
from tests.models.problems import BALL, BOUNDS, ROBUST_OPTIMUM, TRIED, bowl, known_gp, tensor

GRID = torch.linspace(0, 1, 41, dtype=torch.float64)[:, None]
MINUS, FIRST = tensor([-1.0]), GenericMCObjective(lambda Y, X=None: Y[..., 0])
NEGATED = {"objective": LinearMCObjective(MINUS)}


@pytest.fixture(autouse=True)
def _seeded_and_uncompiled(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)


def cost(x, c):
    return -bowl(x, c)


def best(function):
    with torch.no_grad():
        return GRID[function(GRID[:, None]).argmax()].item()


MINIMISERS = {
    "linear objective": lambda model: best(qSimpleRegret(model, **NEGATED)),
    "any objective": lambda model: best(
        qLogNoisyExpectedImprovement(model, TRIED, objective=GenericMCObjective(lambda Y, X=None: (-Y[..., 0]).exp()))
    ),
    "mean": lambda model: best(acquisition.PosteriorMean(model, maximize=False)),
    "bound": lambda model: best(acquisition.UpperConfidenceBound(model, 0.1, maximize=False)),
    "improvement": lambda model: best(acquisition.LogExpectedImprovement(model, 1.0, maximize=False)),
    "weights": lambda model: best(acquisition.analytic.ScalarizedPosteriorMean(model, MINUS)),
    "candidates": lambda model: MaxPosteriorSampling(model, **NEGATED)(GRID).item(),
    "path": lambda model: best(PathwiseThompsonSampling(model, **NEGATED)),
    "transformed optima": lambda model: get_optimal_samples(
        model, BOUNDS, 1, 32, 2, ScalarizedPosteriorTransform(MINUS)
    )[0].item(),
    "optima": lambda model: get_optimal_samples(model, BOUNDS, 1, 32, 2, **NEGATED)[0].item(),
}


@pytest.mark.parametrize("way", MINIMISERS)
def test_minimising_is_right_if_the_model_knows_and_refused_if_not(way):
    assert MINIMISERS[way](RobustModel(known_gp(cost), BALL, maximize=False)) == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    with pytest.raises(ValueError, match=r"prefers small values of output 0.*maximize=False"):
        MINIMISERS[way](RobustModel(known_gp(cost), BALL))


@pytest.mark.parametrize("make", [qSimpleRegret, acquisition.PosteriorMean, PathwiseThompsonSampling])
def test_a_cost_that_nothing_negates_is_refused_at_every_call(make):
    function = make(RobustModel(known_gp(cost), BALL, maximize=False))
    for _ in range(2):
        with pytest.raises(ValueError, match="prefers large values of output 0"):
            best(function)


def test_negating_twice_is_refused():
    model, transform = RobustModel(known_gp(cost), BALL), ScalarizedPosteriorTransform(MINUS)
    with pytest.raises(ValueError, match="prefers small values"):
        best(acquisition.PosteriorMean(model, transform, maximize=False))


SECOND = [lambda Y: Y[..., 1] - 1]
REWARD_AND_COST = {
    "sum": lambda model: qSimpleRegret(model, objective=LinearMCObjective(tensor([1.0, -1e-6]))),
    "constraint": lambda model: qLogNoisyExpectedImprovement(model, TRIED, objective=FIRST, constraints=SECOND),
    "penalty": lambda model: qSimpleRegret(model, objective=ConstrainedMCObjective(FIRST.objective, SECOND, 20.0)),
    "feasibility": lambda model: qLogProbabilityOfFeasibility(model, SECOND, objective=FIRST),
    "bounds": lambda model: LogConstrainedExpectedImprovement(model, -1.0, 0, {1: (None, 1.0)}),
    "hypervolume": lambda model: qLogNoisyExpectedHypervolumeImprovement(
        model, [-9.0, -9.0], TRIED, objective=WeightedMCMultiOutputObjective(tensor([1.0, -1.0]))
    ),
    "chebyshev": lambda model: qLogNParEGO(model, TRIED, tensor([0.5, -0.5])),
}


@pytest.mark.parametrize("way", REWARD_AND_COST)
def test_each_output_is_checked_on_its_own(way):
    both = known_gp(bowl, cost)
    assert best(REWARD_AND_COST[way](RobustModel(both, BALL, maximize=[True, False]))) == pytest.approx(0.45, abs=0.08)
    with pytest.raises(ValueError, match="prefers small values of output 1"):
        best(REWARD_AND_COST[way](RobustModel(both, BALL, maximize=[True, True])))


def test_robust_models_in_a_list_and_as_a_constraint_model_are_checked():
    reward, right, wrong = (
        RobustModel(known_gp(function), BALL, maximize=flag)
        for function, flag in [(bowl, True), (cost, False), (cost, True)]
    )
    assert best(REWARD_AND_COST["sum"](ModelList(reward, right))) == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    with pytest.raises(ValueError, match="prefers small values of output 1"):
        best(REWARD_AND_COST["sum"](ModelList(reward, wrong)))
    assert ConstrainedMaxPosteriorSampling(reward, right)(GRID).item() == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    with pytest.raises(ValueError, match="A constraint"):
        ConstrainedMaxPosteriorSampling(reward, wrong)(GRID)


@pytest.mark.parametrize("maximize", [True, False])
def test_a_target_after_the_adversary_is_refused(maximize):
    target = GenericMCObjective(lambda Y, X=None: -(Y[..., 0] - 1).square())
    with pytest.raises(ValueError, match="as a posterior_transform"):
        best(
            qSimpleRegret(
                RobustModel(known_gp(lambda x, c: 2 * x + 0.1 * c), BALL, maximize=maximize), objective=target
            )
        )


def test_what_has_no_direction_or_its_own_rule_is_left_alone():
    class Least(acquisition.AcquisitionFunction):
        def forward(self, X):
            return -self.model.posterior(X).mean[..., 0, 0]

    model = RobustModel(known_gp(cost), BALL, maximize=False)
    penalised = acquisition.penalized.PenalizedAcquisitionFunction(Least(model), lambda X: 0, 0.0)
    assert best(penalised) == pytest.approx(ROBUST_OPTIMUM, abs=0.03)
    assert PosteriorStandardDeviation(model)(TRIED[:, None]).min() > 0


def test_a_product_whose_factor_is_negative_only_at_poor_decisions_is_accepted():
    model = RobustModel(known_gp(lambda x, c: 2 - x, lambda x, c: x - 0.3), BALL, maximize=[True, True])
    assert best(qSimpleRegret(model, objective=GenericMCObjective(lambda Y, X=None: Y.prod(-1)))) == 1
