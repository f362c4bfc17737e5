"""The figures of one answer agree with each other, whatever the outcome's units and whoever made the model."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Warp
from gpytorch.kernels import LinearKernel
from scipy import stats

import phidro
from benchmarks import interval_coverage as benchmark
from phidro import Categorical, Method, Optimizer, Outcome, Real
from phidro.surrogate.variants import variants
from tests.study.test_optimizer import LEVELS, grid_rows, make
from tests.study.test_recommendation import covered, needs_data

LOT = {"lot": Categorical([0, 1])}


def limited(seed, step=None, impurity=lambda x, rng: 4 * x + rng.normal(0, 0.4), scale=1.0, shift=0.0, **limits):
    """The yield rises with x, and so does the impurity."""
    rng, limits = np.random.default_rng(seed), limits or {"at_most": 2.5}
    outcomes = {
        "y": Outcome(goal="maximize"),
        "impurity": Outcome(**{key: scale * value + shift * (key != "noise") for key, value in limits.items()}),
    }
    study = Optimizer(dict.fromkeys("xw", Real(0, 1, step=step)), LOT, outcomes, radius=0.5)
    for lot, (x, w) in enumerate(rng.random((18, 2))):
        y = 50 * x - 60 * (w - 0.3) ** 2 - 5 * (lot % 2) + rng.normal(0, 3)
        study.tell({"x": x, "w": w, "lot": lot % 2, "y": y, "impurity": scale * impurity(x, rng) + shift})
    return study


@pytest.mark.parametrize(
    ("seed", "step", "limits"),
    [(0, None, {"at_most": 2.5}), *((seed, 0.125, {"at_least": 1.5, "at_most": 2.5}) for seed in range(3))],
)
@pytest.mark.filterwarnings("ignore:No decision is likely")
def test_chances_and_intervals_are_those_of_one_distribution(seed, step, limits):
    study = limited(seed, step, **limits)
    choice = study.recommend()
    assert sum(leader.probability_best for leader in choice.leaders) <= 1 + 1e-12
    chances = [forecast.chance for forecast in choice.forecasts[1:]]
    assert sum(chances) - len(chances) + 1 - 1e-12 <= choice.probability_feasible <= min(chances)
    assert choice.interval[0] <= choice.value <= choice.mean <= choice.mean_interval[1]
    for leader in choice.leaders[1:3]:
        alone = study.assess(leader.parameters)
        assert leader.probability_best <= leader.probability_feasible
        assert [leader.value, *leader.interval] == pytest.approx(
            [alone.value, *alone.interval], abs=0.01
        )  # once rounded
        assert leader.probability_feasible == pytest.approx(alone.probability_feasible, abs=0.005)
        most = alone.forecasts[-1]
        assert (most.chance >= 0.5) == (most.value <= 2.5)
        assert (most.chance > 0.975) == (most.interval[1] <= 2.5)


@pytest.mark.parametrize("outcome", [Outcome(goal="maximize"), Outcome(goal="minimize"), Outcome(target=1.0)])
def test_a_sweep_passes_through_the_value_at_each_radius(outcome):
    study = make(outcome={"y": outcome}, reference=LEVELS)
    study.tell(grid_rows()[::7])
    choice, other = study.recommend(), study.recommend(radius=0.2)
    swept = study.sweep([choice.parameters, other.parameters], [0, 0.2, 1]).values
    assert [swept[0][2], swept[1][1]] == pytest.approx([choice.value, other.value])
    assert outcome.target or swept[0][0] == pytest.approx(choice.mean)


@pytest.mark.parametrize(
    ("impurity", "limits"),
    [
        (lambda x, rng: 0.0, {"at_most": 2, "low": 0}),
        (lambda x, rng: 0.7, {"at_most": 2}),
        (lambda x, rng: 0.0, {"at_least": -1, "at_most": 2, "noise": 0.1}),
        (lambda x, rng: 4 * x + rng.normal(0, 0.1), {"at_most": 2.5}),
    ],
    ids=["zero", "constant", "known noise", "varying"],
)
def test_other_units_of_an_outcome_and_its_limits_change_no_decision(impurity, limits):
    plain, *others = (
        limited(0, 0.125, impurity, scale, shift, **limits)
        for scale, shift in [(1, 0), (1e-6, 0), (3e7, 0), (1.8, 273)]
    )
    expected = plain.recommend()
    assert expected.probability_feasible > 0.85
    for study in others:
        choice = study.recommend()
        assert (choice.parameters, study.ask()) == (expected.parameters, plain.ask())
        assert choice.probability_feasible == pytest.approx(expected.probability_feasible, abs=0.01)


def test_a_constant_goal_has_an_interval_in_its_own_units():
    def interval(top):
        study = make(outcome={"y": Outcome(goal="maximize", low=0, high=top)})
        study.tell([{"x": x / 9, "c": x % 2, "y": 0.0} for x in range(4)])
        return np.array(study.assess({"x": 1}).interval) / top

    assert interval(1) == pytest.approx(interval(100))


def stock(inputs, outcomes, d_x):
    return SingleTaskGP(inputs, outcomes)


@needs_data
@pytest.mark.parametrize("method", [Method(fit=lambda model: Method().fit(model)), Method(model=stock)])
def test_the_interval_of_a_users_model_holds_the_truth_on_real_tables(method):
    tables = ["deoxyfluorination", "borylation", "amidation"]
    assert covered(benchmark.measured(name, 60, seed, method) for name in tables for seed in range(2)) >= 0.8


def test_the_variants_of_a_model_spread_as_its_exact_posterior_does():
    """Only the noise is free, and 200 rows know its logarithm to within sqrt(2 / 200)."""
    generator = torch.Generator().manual_seed(0)
    inputs, outcomes = (
        torch.rand(200, 1, generator=generator).double(),
        torch.randn(200, 1, generator=generator).double(),
    )
    model = SingleTaskGP(inputs, outcomes).requires_grad_(False)
    model.covar_module.lengthscale = 50.0
    model.likelihood.noise = 1.0
    model.likelihood.requires_grad_()
    drawn = variants(model.eval(), 200, seed=0)
    assert np.std([each.likelihood.noise.log().item() for each in drawn]) == pytest.approx(0.1, rel=0.2)
    assert {each.covar_module.lengthscale.item() for each in drawn} == {50.0}
    assert model.likelihood.noise.item() == 1.0


def test_the_variants_of_a_constant_mean_spread_as_a_mean_of_three_rows_does():
    inputs = torch.tensor([[0.1], [0.5], [0.9]], dtype=torch.float64)
    model = SingleTaskGP(inputs, inputs - 0.5, outcome_transform=None).requires_grad_(False)
    model.covar_module.lengthscale, model.likelihood.noise = 0.03, 1e-4
    model.mean_module.requires_grad_()
    constants = [each.mean_module.constant.item() for each in variants(model.eval(), 200, seed=0)]
    assert stats.kstest(constants, stats.norm(0, (3 + 1 / 4) ** -0.5).cdf).pvalue > 0.01  # with a prior deviation of 2


def with_a_computed_tensor(inputs, outcomes, d_x):
    model = SingleTaskGP(inputs, outcomes)
    model.first_lengthscale = 2 * model.covar_module.lengthscale
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y, d_x: SingleTaskGP(x, y, input_transform=Warp(2, [0], bounds=torch.tensor([[0.0] * 2, [1.0] * 2]))),
        lambda x, y, d_x: SingleTaskGP(x.float(), y.float()),
        with_a_computed_tensor,
    ],
    ids=["a learned input transform", "float32", "cannot be copied"],
)
def test_an_unusual_model_finds_the_peak_and_its_value(model):
    study = make(method=Method(model=model), reference=LEVELS, radius=0)
    study.tell(grid_rows(lambda row: math.cos(3 * (row["x"] - 0.6)) + math.sin(99 * row["x"] * (1 + row["c"])) / 50))
    choice = study.recommend()
    assert (choice.parameters["x"], choice.value) == pytest.approx((0.6, 1), abs=0.04)


def test_a_model_that_knows_the_law_is_trusted_beyond_its_rows():
    def linear(inputs, outcomes, d_x):
        return SingleTaskGP(inputs, outcomes, covar_module=LinearKernel())

    study, rng = make(method=Method(model=linear), reference=LEVELS, radius=0), np.random.default_rng(0)
    study.tell([{"x": x, "c": c, "y": 10 * x + rng.normal(0, 0.05)} for x, c in rng.random((30, 2)) * [0.3, 1]])
    rows, at = study.history.assign(one=1.0), np.array([1, 0.5, 1])
    design = rows[["x", "c", "one"]].to_numpy()
    slopes, [squares], *_ = np.linalg.lstsq(design, rows["y"], rcond=None)
    margin = stats.t(27).ppf(0.975) * (squares / 27 * at @ np.linalg.solve(design.T @ design, at)) ** 0.5
    assert study.assess({"x": 1}).interval == pytest.approx(
        (at @ slopes - margin, at @ slopes + margin), abs=margin / 2
    )


class Spoilt(phidro.acquisition.ContextAcquisition):
    def __init__(self, model, ball, spoil):
        super().__init__(model, ball)
        self.spoil = spoil

    def score(self, gp, x):
        return self.spoil(gp.mean(x).mean(-1), x[..., 0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y, x: y * math.nan,
        lambda y, x: y + (x - 0.5).sqrt(),
        lambda y, x: y - math.inf,
        lambda y, x: y + math.inf,
    ],
    ids=["all NaN", "some NaN", "all -inf", "inf"],
)
def test_a_part_that_returns_no_numbers_is_an_error(spoil):
    part = partial(Spoilt, spoil=spoil)
    for method, call, role in (
        (Method(acquisition=part), "ask", "acquisition"),
        (Method(criterion=part), "recommend", "criterion"),
    ):
        (study := make(method=method)).tell(grid_rows()[::3])
        with pytest.raises(ValueError, match=f"{role}.*Spoilt, returned NaN or infinity"):
            getattr(study, call)()


def test_an_acquisition_function_may_rule_decisions_out():
    study = make(method=Method(acquisition=partial(Spoilt, spoil=lambda y, x: y.where(x > 0.5, -math.inf))))
    study.tell(grid_rows())
    assert study.ask()[0]["x"] == pytest.approx(0.75, abs=0.03)


def test_a_score_of_the_contexts_or_a_model_that_returns_nan_is_an_error():
    def spoil(model):
        model.mean_module.constant.data.fill_(math.nan)

    nans = Method(context=lambda model, ball, x: ball.weights * math.nan)
    for method, cause in (nans, "contexts, <lambda>, returned NaN"), (Method(fit=spoil), "hyperparameter is NaN"):
        (study := make(method=method, reference=LEVELS, choose_context=True)).tell(grid_rows()[::3])
        with pytest.raises(ValueError, match=cause):
            study.ask()
