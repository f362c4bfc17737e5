import math
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from botorch.exceptions import ModelFittingError
from botorch.models import ModelListGP, SingleTaskVariationalGP
from botorch.models.model import Model

import phidro
from phidro import Categorical, Integer, Method, Optimizer, Real
from phidro.gp import fit_hyperparameters
from phidro.study.method import default_gp, same_ball

LEVELS = [{"c": c} for c in (0.0, 0.25, 0.5, 0.75, 1.0)]


def two_peaks(row):
    """Best on average at x = 0.25, where it collapses for c = 1; best in the worst case at x = 0.75."""
    fragile, steady = (math.exp(-(((row["x"] - centre) / 0.15) ** 2)) for centre in (0.25, 0.75))
    return (2.2 - 3 * row["c"] ** 4) * fragile + steady


def make(**options):
    settings = {"parameters": {"x": Real(0, 1)}, "contexts": {"c": Real(0, 1)}, "outcome": "y", "radius": 1.0}
    return Optimizer(**settings | options)


def drive(optimizer, function, steps, contexts=LEVELS):
    rows = []
    for step in range(steps):
        row = contexts[step % len(contexts)] | optimizer.ask()[0]
        rows.append(row | {"y": function(row)})
        optimizer.tell(rows[-1:])
    return rows


def grid_rows(function=two_peaks):
    rows = [{"x": i / 11, **context} for i in range(12) for context in LEVELS]
    return [row | {"y": function(row)} for row in rows]


@pytest.mark.parametrize(("radius", "best"), [(1.0, 0.75), (0.0, 0.25)])
@pytest.mark.parametrize("options", [{}, {"reference": LEVELS, "choose_context": True}], ids=["revealed", "chosen"])
def test_the_loop_finds_the_optimum_of_its_ball_and_brackets_its_value(options, radius, best):
    optimizer = make(radius=radius, n_initial=15, **options)
    drive(optimizer, two_peaks, 40)
    result = optimizer.recommend()
    truth = phidro.worst_case([two_peaks(result.parameters | c) for c in result.contexts], "chi2", radius)
    assert result.parameters["x"] == pytest.approx(best, abs=0.04)
    assert result.interval[0] - 0.02 < truth.value < result.interval[1] + 0.02
    assert result.interval[0] < result.value <= result.mean + 1e-12 < result.interval[0] + 0.4
    assert result.contexts == LEVELS
    assert sum(result.weights) == pytest.approx(1)


def test_recommend_is_the_robust_optimum_of_the_model_and_not_the_best_row():
    optimizer, rows = make(radius=0.05), grid_rows()
    optimizer.tell(rows)
    result = optimizer.recommend()
    truth = phidro.worst_case([two_peaks(result.parameters | c) for c in LEVELS], "chi2", 0.05)
    assert result.parameters["x"] == pytest.approx(0.25, abs=0.01)
    assert all(abs(result.parameters["x"] - row["x"]) > 0.01 for row in rows)
    assert result.weights == pytest.approx(truth.weights.tolist(), abs=0.01)


def test_minimising_and_other_units_give_the_same_decisions():
    plain, flipped = make(), make(maximize=False)
    plain.tell(grid_rows()[::2])
    flipped.tell(grid_rows(lambda row: -1e-12 * two_peaks(row))[::2])
    assert flipped.ask()[0] == pytest.approx(plain.ask()[0], abs=1e-4)
    expected, actual = plain.recommend(), flipped.recommend()
    assert [-1e12 * end for end in actual.interval] == pytest.approx(expected.interval[::-1], abs=1e-3)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-3)


def test_mixed_parameters_come_back_in_their_own_types_and_reach_the_optimum():
    parameters = {"rate": Real(1e-4, 1, log=True), "layers": Integer(1, 9), "kind": Categorical(["a", "b", None])}

    def score(row):
        distance = (math.log10(row["rate"]) + 2) ** 2 / 4 + (row["layers"] - 6) ** 2 / 16
        return (row["kind"] == "b") - distance * (1 + 0.1 * row["c"])

    optimizer = make(parameters=parameters, n_initial=20, refit_every=5)
    for row in drive(optimizer, score, 40):
        assert (type(row["rate"]), type(row["layers"])) == (float, int)
        assert 1e-4 <= row["rate"] <= 1
    best = optimizer.recommend().parameters
    assert best == {"rate": pytest.approx(0.01, rel=0.3), "layers": 6, "kind": "b"}


def test_a_discrete_space_too_large_to_list_is_searched():
    optimizer = make(parameters={name: Integer(0, 40) for name in "uvw"}, n_initial=40)
    drive(
        optimizer, lambda row: -sum((row[name] - goal) ** 2 for name, goal in zip("uvw", (7, 20, 31), strict=True)), 45
    )
    assert optimizer.recommend().parameters == pytest.approx({"u": 7, "v": 20, "w": 31}, abs=1)


def test_the_dual_ascent_suggests_what_the_exact_bound_does_in_a_mixed_space():
    suggestions = []
    for acquisition in (phidro.RobustUpperConfidenceBound, phidro.DualUpperConfidenceBound):
        optimizer = make(parameters={"k": Categorical([0, 1]), "x": Real(0, 1)}, method=Method(acquisition=acquisition))
        optimizer.tell([row | {"k": k, "y": row["y"] + k} for row in grid_rows()[::2] for k in (0, 1)])
        suggestions.append(optimizer.ask()[0])
    assert suggestions[1] == pytest.approx(suggestions[0], abs=2e-3)


@pytest.mark.parametrize("refit_every", [1, 4])
def test_a_suggestion_depends_on_the_rows_and_the_seed_alone(refit_every):
    options = {"refit_every": refit_every, "reference": torch.distributions.Beta(2.0, 2.0), "n_contexts": 16}
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    stepwise = make(**options)
    rows = drive(stepwise, two_peaks, 11)
    stepwise.recommend()
    at_once = make(**options)
    at_once.tell(rows)
    assert at_once.ask(2) == stepwise.ask(2) == stepwise.ask(2)
    assert at_once.recommend() == stepwise.recommend()
    assert make(seed=1).ask() != make(seed=2).ask()
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()


@pytest.mark.parametrize("told", [0, 9])
def test_a_batch_is_distinct_until_the_space_runs_out(told):
    optimizer = make(parameters={"x": Integer(0, 2)}, reference=[*LEVELS[:2], (LEVELS[2], 0)], choose_context=True)
    optimizer.tell([{"x": i % 3, "c": 0.0, "y": i} for i in range(told)])
    assert sorted((row["x"], row["c"]) for row in optimizer.ask(6)) == [(x, c) for x in range(3) for c in (0, 0.25)]
    with pytest.raises(ValueError, match="Only 6 distinct"):
        optimizer.ask(7)


@pytest.mark.parametrize("outcome", [0.0, 0.1, 1e9])
def test_constant_outcomes_at_one_repeated_point_lead_elsewhere(outcome):
    optimizer = make()
    optimizer.tell([{"x": 0.5, "c": 0.5, "y": outcome}] * 12)
    assert abs(optimizer.ask()[0]["x"] - 0.5) > 0.2
    result = optimizer.recommend()
    assert result.interval[0] <= outcome <= result.interval[1]


def test_a_covering_radius_counts_the_contexts_that_have_not_occurred_yet():
    optimizer = make(contexts={"c": Integer(1, 6)}, divergence="tv", radius="distribution:0.9")
    optimizer.tell([{"x": 0.5, "c": 1 + i % 2, "y": 0} for i in range(50)])
    assert optimizer.radius == pytest.approx(math.sqrt(2 / 50 * math.log((2**6 - 2) / 0.1)))


def test_one_failure_does_not_ban_the_best_level():
    optimizer = make(parameters={"k": Categorical(list("ABC")), "x": Real(0, 1)}, n_initial=6)
    optimizer.tell([{"k": k, "x": x, "c": x, "y": x} for k in "AB" for x in (0.1, 0.4, 0.7, 1.0)])
    optimizer.tell([{"k": "C", "x": 0.2, "y": "failed"}])
    drive(optimizer, lambda row: row["x"] + 5 * (row["k"] == "C"), 8)
    assert optimizer.recommend().parameters["k"] == "C"


def test_a_batch_stays_apart_once_rounded_and_a_small_space_repeats_evenly():
    optimizer = make()
    optimizer.tell(grid_rows())
    with torch.inference_mode():
        assert np.diff(sorted(row["x"] for row in optimizer.ask(5))).min() > 0.02
    assert sorted(row["x"] for row in make(parameters={"x": Integer(0, 2)}).ask(6)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("error", [ModelFittingError("no luck"), RuntimeError("no luck")])
def test_a_failed_fit_is_tried_again_then_raises_and_is_never_kept(error):
    failures = [error] * 5

    def fit(model):
        if failures:
            raise failures.pop()
        fit_hyperparameters(model)

    optimizer = make(method=Method(fit=fit))
    optimizer.tell(grid_rows())
    with pytest.raises(ModelFittingError, match="60 rows in 3 tries: no luck"):
        optimizer.ask()
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.75, abs=0.02)
    assert not failures


def test_a_variational_gp_is_refused_where_it_would_not_learn():
    def variational(inputs, outcomes, d_x):
        return SingleTaskVariationalGP(inputs, outcomes, inducing_points=inputs[:5])

    for method, message in [(Method(variational), "not an exact GP"), (Method(variational, lambda _: None), "batches")]:
        optimizer = make(method=method)
        optimizer.tell(grid_rows()[::5])
        with pytest.raises(ValueError, match=message):
            optimizer.ask(2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"x": 0.5, "y": 1}, "Row 1: 'c' is missing"),
        ({"x": 0.5, "c": 0.5, "y": math.inf}, "'y': inf is not a finite number"),
        ({"x": "high", "c": 0.5, "y": 1}, "'x': 'high' is not a finite number"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_recorded(row, message):
    optimizer = make()
    with pytest.raises(ValueError, match=message):
        optimizer.tell([{"x": 0.1, "c": 0.1, "y": 0}, row])
    with pytest.raises(ValueError, match="nothing to recommend"):
        optimizer.recommend()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(choose_context=True), "needs a reference"),
        (lambda: make(choose_context=True, reference=phidro.SlidingWindow(5)), "needs a reference"),
        (lambda: make(outcome="x"), "named apart"),
        (lambda: make(radius=-1), "radius"),
        (lambda: make(divergence="tv", radius="distribution:0.95"), "Real context"),
        (lambda: make(maximize="false"), "True or False"),
        (lambda: make(reference="kde"), "KernelDensity"),
        (lambda: make(reference=phidro.KernelDensity(), contexts={"c": Integer(0, 3)}), "real context"),
        (lambda: make(divergence="tv", radius="distribution:0.95", reference=LEVELS), "given outright"),
        (lambda: make(seed=-1), "seed must be"),
        (lambda: make(parameters={"x": (0, 1)}), "give a phidro.Real"),
        (lambda: make().ask(0), "n must be"),
        (lambda: Real(2, 1), "low <= high"),
        (lambda: Real(0, 1, log=True), "low > 0"),
        (lambda: Integer(0.5, 3), "whole number"),
        (lambda: Categorical(["a", "a"]), "distinct levels"),
    ],
)
def test_bad_settings_say_what_to_change(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.gpu
def test_the_loop_on_a_gpu_matches_the_cpu(device):
    results = []
    for where in ("cpu", device):
        optimizer = make(device=where, reference=LEVELS, choose_context=True)
        assert len(optimizer.ask(2)) == 2
        optimizer.tell(grid_rows()[::2])
        results.append([optimizer.ask(2)[0]["x"], optimizer.recommend().parameters["x"]])
    assert results[1] == pytest.approx(results[0], abs=1e-3)


def test_curiosity_locates_a_quiet_peak_better_than_a_bound_that_keeps_repeating_its_best_decision():
    def squared_miss(method, seed):
        noise, optimizer = random.Random(seed), make(radius=0.0, seed=seed, refit_every=10, method=method)
        drive(optimizer, lambda row: row["c"] - (row["x"] - 0.4) ** 2 + noise.gauss(0, 1e-3), 30)
        return (optimizer.recommend().parameters["x"] - 0.4) ** 2

    plain = Method(acquisition=phidro.RobustAverageConfidenceBound)
    curious = Method(acquisition=partial(phidro.RobustAverageConfidenceBound, curiosity=0.05))
    ours, theirs = (sum(squared_miss(method, seed) for seed in range(4)) for method in (curious, plain))
    assert ours < theirs / 2


def test_the_default_acquisition_gives_the_same_suggestion_for_a_gp_inside_another_model():
    def unfitted(model):
        optimizer = make(method=Method(model=model, fit=lambda model: None))
        optimizer.tell(grid_rows()[::7])
        return optimizer.ask()[0]["x"]

    assert unfitted(lambda *data: ModelListGP(default_gp(*data))) == pytest.approx(unfitted(default_gp), abs=1e-4)


def test_a_model_that_cannot_condition_itself_gives_the_same_batch():
    class Plain(Model):
        num_outputs = 1

        def __init__(self, *data):
            super().__init__()
            self.gp = default_gp(*data)

        def posterior(self, X, **options):
            return self.gp.posterior(X, **options)

    def batch(model):
        optimizer = make(
            method=Method(model=model, fit=lambda model: None, acquisition=phidro.RobustUpperConfidenceBound)
        )
        optimizer.tell(grid_rows()[::7])
        return [row["x"] for row in optimizer.ask(3)]

    assert batch(Plain) == pytest.approx(batch(default_gp), abs=1e-3)


@pytest.mark.parametrize("base", [phidro.RobustUpperConfidenceBound, phidro.DualUpperConfidenceBound])
def test_the_search_maximises_the_forward_of_a_subclass(base):
    class Tethered(base):
        def forward(self, X):
            return super().forward(X) - 1e4 * (X[..., 0, 0] - 0.4).square()

    optimizer = make(method=Method(acquisition=Tethered))
    optimizer.tell(grid_rows())
    assert optimizer.ask()[0]["x"] == pytest.approx(0.4, abs=2e-3)


def test_an_error_in_the_score_reaches_the_caller_and_leaves_no_thread():
    class Failing(phidro.RobustPosteriorMean):
        def score(self, gp, x):
            if x.requires_grad:
                raise ArithmeticError("no gradient here")
            return super().score(gp, x)

    optimizer, threads = make(method=Method(acquisition=Failing)), threading.active_count()
    optimizer.tell(grid_rows())
    with pytest.raises(ArithmeticError, match="no gradient here"):
        optimizer.ask()
    assert threading.active_count() == threads


@pytest.mark.parametrize("divergence", ["chi2", "tv", "hellinger"])
def test_one_untried_level_stands_for_all_of_them(divergence):
    results = []
    for ambiguity in (same_ball, lambda ball, n: ball):  # only the default is known to see them alike
        contexts = {"c": Real(0, 1), "site": Categorical(range(14))}
        method = Method(ambiguity=ambiguity, acquisition=phidro.RobustUpperConfidenceBound)  # which no tie affects
        optimizer = make(contexts=contexts, divergence=divergence, radius=0.3, method=method)
        optimizer.tell([row | {"site": i % 2, "y": row["y"] + i % 2 * row["x"]} for i, row in enumerate(grid_rows())])
        results.append((optimizer.ask()[0], optimizer.assess({"x": 0.75})))
    (asked, lumped), (expected, whole) = results
    assert asked == pytest.approx(expected, abs=1e-3)
    assert (lumped.contexts, lumped.untested) == (whole.contexts, whole.untested)
    assert lumped.outcomes + lumped.weights == pytest.approx(whole.outcomes + whole.weights)
    width = whole.interval[1] - whole.interval[0]
    assert [lumped.value, *lumped.interval] == pytest.approx([whole.value, *whole.interval], abs=0.06 * width)
