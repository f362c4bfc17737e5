"""What ``recommend`` says is true, or says why it may not be."""

import math
import os
import random
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

import phidro
from benchmarks import interval_coverage as benchmark
from phidro import Categorical, Method, Optimizer, Real
from tests.study.test_optimizer import LEVELS, grid_rows, make, two_peaks

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_data = pytest.mark.skipif(
    not Path(os.environ.get("PHIDRO_DATA_DIR", ""), "deoxyf.csv").exists(), reason="needs the reaction tables"
)


def covered(studies):
    return np.mean([benchmark.judge(*study)["covered"] for study in studies]) / 100


@needs_data
def test_the_interval_holds_the_truth_on_real_tables():
    assert covered(benchmark.measured(name, 60, seed) for name in benchmark.TABLES for seed in range(4)) >= 0.85


@pytest.mark.parametrize("family", ["kink", "cliff", "noise by x"])
def test_the_interval_holds_the_truth_where_no_kernel_is_right(family):
    assert covered(benchmark.synthetic(family, 30, seed) for seed in range(8)) >= 0.75


def test_levels_that_were_all_left_out_may_be_bad_together():
    lots, random_ = Categorical(range(12)), random.Random(0)

    def truth(row):
        return (40 + 10 * row["k"]) * (0.5 if row["lot"] >= 8 else 1) + 5 * math.sin(row["lot"])

    reference = [{"lot": lot} for lot in lots.levels]
    optimizer = Optimizer({"k": Categorical(range(5))}, {"lot": lots}, "y", radius=0.1, reference=reference)
    rows = [{"k": k, "lot": lot} for k, lot in product(range(5), range(8))]
    optimizer.tell([row | {"y": truth(row) + random_.gauss(0, 2)} for row in rows])
    best = optimizer.recommend()
    assert best.untested == {"lot": [8, 9, 10, 11]}
    assert best.mean_interval[0] < np.mean([truth(best.parameters | context) for context in reference]) < best.mean


def test_a_plateau_of_yields_is_not_extrapolated_past_what_it_can_be():
    def measure(row):
        return (row["ligand"] == "D") * 98 / (1 + math.exp((60 - row["T"]) / 4))

    for seed in range(3, 7):
        optimizer = make(parameters={"T": Real(20, 120), "ligand": Categorical(list("ABCD"))}, seed=seed)
        optimizer.tell([row | {"c": i % 2, "y": measure(row)} for i, row in enumerate(optimizer.ask(24))])
        best = optimizer.recommend()
        assert best.mean_interval[0] < measure(best.parameters) < best.mean_interval[1]


def test_replicates_settle_whether_a_cells_deviation_is_noise():
    def width(noise, own):
        draw, cells = random.Random(0), list(product(range(4), range(6)))
        deviations = {cell: draw.gauss(0, own) for cell in cells}
        rows = [{"k": k, "c": c, "y": 3 * k + deviations[k, c] + draw.gauss(0, noise)} for k, c in cells * 4]
        sides, gaps = ({"k": Categorical(range(4))}, {"c": Categorical(range(6))}), []
        for seed in range(8):  # which draws the members of the ensemble
            (optimizer := Optimizer(*sides, "y", radius=1, seed=seed)).tell(rows)
            gaps.append((best := optimizer.assess({"k": 3})).mean - best.value)
        return np.mean(gaps)

    assert width(noise=1, own=0) < 0.45  # the adversary cannot exploit noise
    assert width(noise=0.01, own=1) > 0.6


def test_a_rare_disaster_counts_in_full():
    rows = [{"k": k, "c": c, "y": 10 + (k == "a") + c / 100} for k in "ab" for c in range(12)]
    rows[5]["y"] = -40
    optimizer = Optimizer({"k": Categorical(["a", "b"])}, {"c": Categorical(range(12))}, "y", radius=1)
    optimizer.tell(rows)
    best = optimizer.recommend()
    assert (best.parameters, best.suspects) == ({"k": "b"}, [5])
    assert optimizer.assess({"k": "a"}).value < 3


@pytest.mark.parametrize("seed", range(3))
def test_no_decision_has_a_better_value_than_the_recommended_one(seed):
    draw, levels = random.Random(seed), range(8)
    optimizer = Optimizer({"k": Categorical(levels)}, {"c": Categorical(range(10))}, "y", radius=2)
    optimizer.tell([{"k": (k := draw.choice(levels)), "c": i % 10, "y": draw.gauss(k / 4, 1)} for i in range(25)])
    best = optimizer.recommend()
    assert best.value == max(optimizer.assess({"k": k}).value for k in levels)
    real, _ = benchmark.synthetic("kink", 14, seed)
    rivals = [real.recommend(radius=0).parameters, *({"x": x / 4, "z": z / 2} for x in range(5) for z in range(3))]
    assert real.recommend().value >= max(real.assess(each).value for each in rivals) - 1e-3


def test_a_methods_own_set_and_criterion_are_the_ones_reported():
    optimizer = make(
        method=Method(ambiguity=lambda ball, n: phidro.PhiBall(ball.contexts[1:], "tv", 0.1, [4, 3, 2, 1]))
    )
    optimizer.tell(grid_rows())
    best = optimizer.recommend()
    truth = phidro.worst_case([two_peaks(best.parameters | c) for c in LEVELS[1:]], "tv", 0.1, [4, 3, 2, 1])
    assert (best.contexts, best.parameters["x"]) == (LEVELS[1:], pytest.approx(0.25, abs=0.02))
    assert [best.value, *best.weights] == pytest.approx([truth.value.item(), *truth.weights.tolist()], abs=0.03)
    assert optimizer.sweep([best.parameters], [1.0]).values == [[pytest.approx(best.value, abs=0.02)]]
    contrary = make(
        method=Method(criterion=lambda model, ball: phidro.RobustPosteriorMean(model, ball, maximize=False))
    )
    contrary.tell(grid_rows())
    assert contrary.recommend().value < 0.3


def test_a_loss_in_the_tail_of_the_reference_moves_the_recommendation():
    optimizer = make(contexts={"c": Real(-3, 5)}, reference=torch.distributions.Normal(1.0, 1.0))
    grid = product(np.linspace(0, 1, 7), np.linspace(-3, 5, 30))
    optimizer.tell([{"x": x, "c": c, "y": x - x * x * (0.25 + 100 * math.exp(3 * (c - 5)))} for x, c in grid])
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.41, abs=0.04)


@pytest.mark.parametrize("reference", [None, phidro.SlidingWindow(10), phidro.KernelDensity()])
def test_pending_rows_change_no_recommendation(reference):
    optimizer = make(reference=reference, n_contexts=32, radius="decay:20")
    optimizer.tell([*grid_rows()[::3], {"x": 0.1, "y": "failed"}])
    before = optimizer.recommend()
    optimizer.tell([{"x": i / 12, "c": 0.9, "y": None} for i in range(12)])
    assert optimizer.recommend() == before


@pytest.mark.parametrize(
    ("column", "rows", "change"),
    [
        ("adhesion", [], 1),
        ("adhesion", [6], 10),
        ("adhesion", [2, 17], 10),
        ("adhesion", [0, 2, 4, 6], 10),
        ("hardener", [23], 10),
        ("adhesion", [0, 2, 4, 6, 17, 23, 29, 32, 49], -1e50),
    ],
)
def test_mistyped_cells_and_penalties_are_named_and_clean_rows_are_not(column, rows, change):
    study = phidro.Study.load(EXAMPLES / "coating.yaml")
    history, optimizer = study.optimizer(EXAMPLES / "coating.csv").history, study.optimizer()
    history.loc[rows, column] *= change
    optimizer.tell(history)
    assert optimizer.recommend().suspects == rows
    pd.testing.assert_frame_equal(optimizer.history, history)


@pytest.mark.parametrize("seed", range(3))
def test_the_recommendation_stays_on_the_working_side_of_a_cliff(seed):
    optimizer = make(seed=seed)
    for step in range(20):
        [row] = optimizer.ask()
        optimizer.tell(row | {"c": step % 2, "y": "failed" if row["x"] > 0.7 else row["x"]})
    best = optimizer.recommend()
    assert 0.6 < best.parameters["x"] <= 0.7
    assert best.failure_risk < 0.25 < 0.75 < optimizer.assess({"x": 0.95}).failure_risk


def test_failures_are_put_down_to_the_decision_the_context_or_both():
    def best(fails):
        optimizer = make(radius=0, reference=LEVELS)
        optimizer.tell([row | {"y": "failed" if fails(row) else row["x"]} for row in grid_rows()])
        return optimizer.recommend()

    always_when_damp = best(lambda row: row["c"] == 1)
    assert (always_when_damp.parameters["x"], always_when_damp.failure_risk) == pytest.approx((1, 0.2), abs=0.03)
    assert 0.44 < best(lambda row: row["c"] >= 0.5 and row["x"] > 0.5).parameters["x"] < 0.5
    assert best(lambda row: False).failure_risk == 0


def test_a_failure_keeps_the_contexts_that_were_recorded_and_the_others_explain_nothing():
    draw, contexts = random.Random(0), {"c": Categorical(["a", "b"]), "h": Real(0, 1)}
    optimizer = make(contexts=contexts, reference=[{"c": c, "h": h} for c in "ab" for h in (0.2, 0.8)])
    rows = [{"x": i / 29, "c": "ab"[i % 2]} for i in range(30)]
    fail = [row for row in rows if row["c"] == "b" and row["x"] > 0.5]
    optimizer.tell([row | ({"y": "failed"} if row in fail else {"h": draw.random(), "y": row["x"]}) for row in rows])
    best = optimizer.recommend()
    assert 0.35 < best.parameters["x"] < 0.52
    assert best.failure_risk < 0.3


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [([0] * 12, [-1e50]), ([1, 2, 3, 4], [-1e50, -1e9]), ([i / 7 for i in range(20)], [-9999] * 3), ([0, 1] * 6, [])],
)
def test_penalties_are_named_however_few_or_alike_the_other_outcomes_are(usual, odd, sign):
    optimizer, outcomes = make(maximize=sign > 0), usual + odd
    optimizer.tell([{"x": i / len(outcomes), "c": i % 2, "y": sign * y} for i, y in enumerate(outcomes)])
    assert optimizer.recommend().suspects == [*range(len(usual), len(outcomes))]


def test_the_slopes_of_a_narrow_peak_are_no_penalties():
    optimizer = make()
    optimizer.tell([{"x": i / 39, "c": i % 2, "y": 100 * math.exp(-(((i / 39 - 0.3) / 0.05) ** 2))} for i in range(40)])
    assert optimizer.recommend().suspects == []


SKEWED = {  # outcomes from a signal and a noise, each of about unit size
    "right": lambda signal, noise: np.exp(signal + 0.5 * noise),
    "left": lambda signal, noise: 100 - 5 * np.exp(signal + 0.5 * noise),
    "mostly zero": lambda signal, noise: np.where(noise > 1, 20 * np.exp(0.5 * signal), 0),
    "mostly near zero": lambda signal, noise: np.where(noise > 0.8, 50 + 20 * signal, 0.3 * abs(noise)),
}


@pytest.mark.parametrize(
    ("shape", "factor"),
    [*product(SKEWED, [1, 10]), ("right", 100), ("right", -1), ("left", -1), *product(["mostly zero"], [-1, -1e50])],
)
def test_the_long_tail_of_a_skewed_outcome_is_not_named_but_a_mistyped_value_is(shape, factor):
    x, optimizer = np.linspace(0, 1, 100), make()
    y = SKEWED[shape](np.sin(6 * x), np.random.default_rng(0).normal(size=100))
    y[row := int(np.argsort(y)[-4])] *= factor
    optimizer.tell(pd.DataFrame({"x": x, "c": np.arange(100) % 2, "y": y}))
    assert optimizer.recommend().suspects == [row] * (factor != 1)


def test_one_result_says_little_about_another_decision():
    optimizer = make(reference=LEVELS)
    optimizer.tell({"x": 0.9, "c": 0, "y": 50})
    low, high = optimizer.assess({"x": 0}).interval
    assert low < 25 < 60 < high


def test_a_users_own_fit_gets_gradients_whichever_call_comes_first():
    def told():
        fit = lambda gp: fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))  # noqa: E731
        optimizer = make(method=Method(model=lambda x, y, d_x: SingleTaskGP(x, y), fit=fit))
        optimizer.tell([*grid_rows(), {"x": 0.1, "y": None}])
        return optimizer

    assert told().assess({"x": 0.75}).value == pytest.approx(1, abs=0.1)
    assert told().ask()[0]["x"] == pytest.approx(0.75, abs=0.05)
