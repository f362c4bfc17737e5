"""Steps, levels, forbidden and listed decisions, descriptors, fixed values and input noise, with known answers."""

import math
import random

import numpy as np
import pandas as pd
import pytest
import torch

import phidro
from phidro import Categorical, Integer, LinearConstraint, Optimizer, Ordinal, Real
from phidro.gp import ContextGP, Layout, Shifted, bind
from phidro.gp.perturbed import PerturbedGP, ShiftedGP
from phidro.space import Space
from tests.gps import make_gp, rand

METALS = {"metal": Categorical(["Ni", "Pd"]), "solvent": Categorical(["water", "THF"])}


def study(parameters, **settings):
    return Optimizer(parameters, {"c": Real(0, 1)}, "y", **{"radius": 0.3} | settings)


def told(optimizer, measure, settings):
    optimizer.tell([row | {"c": c, "y": measure(**row) + c} for row in settings for c in (0, 1)])
    return optimizer


@pytest.mark.parametrize(
    ("kind", "best"),
    [
        (Real(20, 100), 73),
        (Real(20, 100, step=5), 75),
        (Real(20.1, 99, step=7.3), 71.2),
        (Ordinal([100, 60, 80]), 80),
        (Integer(20, 100, log=True), 73),
        (Real(40, 40), 40),
    ],
)
def test_only_allowed_values_are_suggested_and_runs_at_others_count(kind, best):
    optimizer = told(study({"T": kind}), lambda T: -(((T - 73) / 20) ** 2), [{"T": T} for T in range(22, 100, 9)])
    assert optimizer.recommend().parameters["T"] == (pytest.approx(best, abs=0.5) if kind == Real(20, 100) else best)
    for row in optimizer.ask(3) + study({"T": kind}).ask(3):
        assert Space({"T": kind}).allowed(row) == row
        assert len(repr(row["T"])) <= 5


@pytest.mark.parametrize(
    "kind", [Real(0.1, 0.75, step=0.1), Real(1, 50, True, 0.5), Integer(1, 300, log=True), Ordinal([0.5, 2, 30])]
)
def test_every_rung_survives_encoding(kind):
    space = Space({"x": kind})
    values = [row["x"] for row in space.decode(space.grid())]
    assert values == sorted({round(value, 9) for value in values})
    assert len(values) == kind.size
    torch.testing.assert_close(space.encode([{"x": value} for value in values]), space.grid())


def test_integers_on_a_log_scale_spread_over_the_decades():
    counts = np.log10([row["n"] for row in study({"n": Integer(10, 10**7, log=True)}).ask(60)]).astype(int)
    assert np.bincount(counts)[1:7].min() >= 8


def test_levels_of_text_keep_their_order():
    levels = ["coarse", "medium", "fine", "finer", "finest"]
    rows = [{"grind": level} for level in levels if level != "finer"]
    optimizer = told(study({"grind": Ordinal(levels)}), lambda grind: levels.index(grind), rows)
    assert optimizer.assess({"grind": "finer"}).mean == pytest.approx(3.5, abs=0.5)


def test_a_forbidden_combination_is_never_offered_and_its_rows_still_teach():
    def measure(metal, solvent, T):
        return 2 * (metal == "Ni") + (solvent == "water") - 4 * (T - 0.7) ** 2

    rows = [{"metal": "Ni", "solvent": "water", "T": T / 8} for T in range(9)]
    rows += [
        {"metal": m, "solvent": s, "T": T} for m, s in [("Ni", "THF"), ("Pd", "THF"), ("Pd", "water")] for T in (0, 1)
    ]
    free, limited = (
        told(study(METALS | {"T": Real(0, 1)}, forbidden=its), measure, rows)
        for its in ([], [{"metal": "Ni", "solvent": "water"}])
    )
    assert free.recommend().parameters == {"metal": "Ni", "solvent": "water", "T": pytest.approx(0.7, abs=0.05)}
    choice = limited.recommend()
    assert choice.parameters == {"metal": "Ni", "solvent": "THF", "T": pytest.approx(0.7, abs=0.1)}
    offered = [*limited.ask(6), *(each.parameters for each in choice.leaders), *limited.sweep().decisions]
    offered += study(METALS | {"T": Real(0, 1)}, forbidden=[{"metal": ["Ni"], "solvent": "water"}]).ask(30)
    assert not any((row["metal"], row["solvent"]) == ("Ni", "water") for row in offered)


def test_candidates_are_the_only_decisions_and_come_back_as_written():
    table = pd.DataFrame({"a": [0.123456789, 0.35, 0.9, 0.55], "b": [0.9, 0.4, 0.1, 0.55], "lot": list("wxyz")})
    listed, space = table[["a", "b"]].to_dict("records"), {"a": Real(0, 1), "b": Real(0, 1)}
    optimizer = study(space, candidates=table, constraints=[LinearConstraint({"a": 1, "b": 1}, at_most=1.05)])
    assert sorted(optimizer.ask(3), key=lambda row: row["a"]) == listed[:3]
    told(
        optimizer,
        lambda a, b: -((a - 0.6) ** 2) - (b - 0.6) ** 2,
        [{"a": a / 3, "b": b / 3} for a in range(4) for b in range(4)],
    )
    assert optimizer.recommend().parameters == listed[1]
    assert all(row in listed[:3] for row in optimizer.ask(4))
    assert optimizer.ask(fixed={"a": 0.9}) == [listed[2]]


def test_suggestions_are_short_and_still_meet_their_constraints():
    space = {"a": Real(0, 100), "b": Real(0.01, 10, log=True), "d": Real(0, 60, step=2.5), "e": Ordinal([0, 3, 10])}
    space |= {"f": Real(0, 1), "g": Real(7, 7)}
    limits = [
        LinearConstraint(dict.fromkeys("abdeg", 1), equals=100),
        LinearConstraint({"a": 0.1, "f": 3}, at_most=7.3),
    ]
    domain = study(space, constraints=limits).state().domain
    points = domain.sample(32, 0)
    points[:, 4] = ((7.3 - 10 * points[:, 0]) / 3).clamp(max=1)  # onto the inequality
    for row in map(domain.decode, points):
        assert sum(row[name] for name in "abdeg") == pytest.approx(100, abs=1e-10)
        assert 0.1 * row["a"] + 3 * row["f"] <= 7.3
        assert max(len(repr(value)) for value in row.values()) <= 9
        assert Space(space).allowed(row) == row


def test_an_untested_level_borrows_from_those_with_similar_descriptors():
    angles = dict(zip("abcdefgh", [100, 115, 130, 145, 160, 175, 190, 152], strict=True))
    table = pd.DataFrame({"cone angle": angles})
    choices = []
    for descriptors in (None, table[::-1]):
        optimizer = study({"ligand": Categorical(list(angles), descriptors)}, radius=0)
        told(optimizer, lambda ligand: -(((angles[ligand] - 152) / 20) ** 2), [{"ligand": each} for each in "abcdefg"])
        choices.append(optimizer.assess({"ligand": "h"}))
    assert [abs(choice.mean - 0.5) < 0.5 for choice in choices] == [False, True]
    assert optimizer.ask() == [{"ligand": "h"}]


def test_descriptors_of_a_context_say_which_untested_level_to_fear():
    sizes = {"a": [1], "b": [2], "c": [3], "d": [4], "small": [1.5], "large": [4.3]}
    optimizer = Optimizer({"x": Real(0, 1)}, {"s": Categorical(list(sizes), sizes)}, "y", radius=0.4, divergence="tv")
    optimizer.tell([{"x": x, "s": s, "y": x - sizes[s][0]} for x in (0, 0.5, 1) for s in "abcd"])
    choice = optimizer.recommend()
    outcomes = {row["s"]: y for row, y in zip(choice.contexts, choice.outcomes, strict=True)}
    assert (outcomes["small"], outcomes["large"]) == pytest.approx((-0.5, -3.3), abs=0.5)


def test_a_held_parameter_and_a_known_context_change_the_best_decision():
    contexts = {"humidity": Real(0, 1), "lot": Categorical([0, 1])}
    reference = [{"humidity": h, "lot": lot} for h in (0, 0.4) for lot in (0, 1)]
    optimizer = Optimizer(
        {"x": Real(0, 2), "T": Real(0, 1)}, contexts, "y", radius=2, divergence="tv", reference=reference
    )
    grid = [
        {"x": x / 2, "T": T / 2, "humidity": h / 2, "lot": lot}
        for x in range(5)
        for T in range(3)
        for h in range(3)
        for lot in (0, 1)
    ]
    optimizer.tell([r | {"y": -((r["x"] - r["T"] / 2 - r["humidity"] - 0.4 * r["lot"]) ** 2) - r["T"]} for r in grid])
    assert optimizer.recommend().parameters == pytest.approx({"x": 0.4, "T": 0}, abs=0.04)
    choice = optimizer.recommend(fixed={"T": 0.6, "humidity": 0.8})  # the lot alone is left to fear
    assert choice.parameters == {"x": pytest.approx(1.3, abs=0.04), "T": 0.6}
    assert choice.contexts == [{"humidity": 0.8, "lot": 0}, {"humidity": 0.8, "lot": 1}]
    plate = optimizer.ask(3, fixed={"T": 0.6, "humidity": 0.8, "lot": 1})
    assert [(row["T"], row["humidity"], row["lot"]) for row in plate] == [(0.6, 0.8, 1)] * 3
    assert plate[0]["x"] == pytest.approx(1.5, abs=0.1)


def test_a_known_context_conditions_a_listed_reference_and_a_held_part_leaves_the_rest_of_a_mixture():
    reference = [({"site": "a", "c": 0}, 3), ({"site": "a", "c": 1}, 1), {"site": "b", "c": 0.5}]
    parts, contexts = dict.fromkeys("uvw", Real(0, 1)), {"site": Categorical(["a", "b"]), "c": Real(0, 1)}
    mixture = [LinearConstraint(dict.fromkeys(parts, 1), equals=1)]
    optimizer = Optimizer(
        parts, contexts, "y", radius=0.1, reference=reference, choose_context=True, constraints=mixture
    )
    for _ in range(2):
        rows = optimizer.ask(12, fixed={"w": 0.25, "site": "a"})
        assert {(round(row["u"] + row["v"], 9), row["w"], row["site"]) for row in rows} == {(0.75, 0.25, "a")}
        optimizer.tell([row | {"y": row["u"] + row["c"]} for row in rows])
    assert optimizer.recommend(fixed={"site": "a"}).reference_weights == [0.75, 0.25]


def peaks(x):
    return math.exp(-(((x - 25) / 6) ** 2)) + 0.8 * math.exp(-(((x - 70) / 25) ** 2))


@pytest.mark.parametrize("divergence", ["chi2", "wasserstein"])
def test_input_noise_prefers_the_broad_peak(divergence):
    rows, radius = [{"x": x, "y": peaks(x)} for x in np.linspace(0, 100, 34)], 0.5 if divergence == "chi2" else 0.02
    noisy = Optimizer({"x": Real(0, 100)}, {}, "y", radius=radius, divergence=divergence, input_noise={"x": 5})
    exact = study({"x": Real(0, 100)})
    noisy.tell(rows), exact.tell([row | {"c": 0} for row in rows])
    choice = noisy.recommend()
    assert (exact.recommend().parameters["x"], choice.parameters["x"]) == pytest.approx((25, 70), abs=1.5)
    errors = torch.linspace(-20, 20, 401, dtype=torch.float64)
    weights, values = (-errors.square() / 50).exp(), [peaks(70 + error) for error in errors]
    ball = phidro.PhiBall(errors[:, None], "chi2", 0.5, weights)
    ball = ball if divergence == "chi2" else phidro.WassersteinBall(errors[:, None], 2, weights)
    assert choice.value == pytest.approx(ball.worst_case(values).value.item(), abs=0.005)
    assert choice.contexts[0] == {"x error": -20}


@pytest.mark.parametrize("chosen", [False, True])
def test_with_input_noise_a_campaign_learns_the_slopes_around_its_decision(chosen):
    def measure(x, c):  # best at 0.6 without noise; errors of 0.1 make the steep side dear
        return -math.exp(8 * (x - 0.6)) / 8 + x + 0.1 * c

    optimizer = study(
        {"x": Real(0, 1)}, radius=0, input_noise={"x": 0.1}, reference=[{"c": 0}, {"c": 1}], choose_context=chosen
    )
    world = random.Random(0)
    for _ in range(16):
        row = {"c": world.choice([0, 1])} | optimizer.ask()[0]
        optimizer.tell(row | {"y": measure(**row)})
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.6 - 8 * 0.1**2 / 2, abs=0.015)
    assert optimizer.history["x"][6:].std() > 0.04


def test_the_product_form_with_errors_agrees_with_the_models_own_posterior():
    model, x, weights, points = make_gp(), rand(3, 2), rand(3, 11), rand(4, 3, seed=2)
    contexts = torch.cartesian_prod(rand(3), 0.1 * rand(4, seed=1))[1:]
    plain = Layout.of(x, contexts[:, :1])
    gp = bind(model, layout := Shifted(contexts, plain.x_dims, plain.c_dims, plain.example, [1]))
    assert type(gp) is ShiftedGP
    joined = torch.cat([x[:, None] + contexts[:, 1:] * torch.tensor([0, 1]), contexts[:, :1].expand(3, -1, -1)], -1)
    normal = model.posterior(torch.cat([joined.flatten(0, 1), points])).distribution
    spread = torch.block_diag(*weights)
    between, towards = (spread @ normal.covariance_matrix[:33]).split([33, 4], -1)
    for form in (gp, PerturbedGP(gp.regression, layout)):
        torch.testing.assert_close(form.marginals(x), (normal.mean[:33].view(3, 11), normal.variance[:33].view(3, 11)))
        torch.testing.assert_close(form.variance_of_average(x, weights), (between @ spread.T).diagonal())
        torch.testing.assert_close(form.covariance(x, weights, points), towards)
        torch.testing.assert_close(form.covariance_of_averages(x, weights), between @ spread.T)
    product = bind(model, plain)
    expected = ContextGP.covariance_of_averages(product, x, weights)
    torch.testing.assert_close(product.covariance_of_averages(x, weights), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Real(0, 1, step=2), "step above 0 and within its range"),
        (lambda: Ordinal([1, 1.0]), "distinct levels"),
        (lambda: Categorical(["a", "b"], {"a": [1]}), "no row for the level 'b'"),
        (lambda: Categorical(["a", "b"], [[1], [math.nan]]), "not a finite number"),
        (lambda: study(METALS, forbidden=[{"metal": "Cu"}]), "'Cu' is not one of"),
        (lambda: study(METALS, forbidden=[{"c": 0}]), "'c' is not one of"),
        (lambda: study({"x": Real(0, 1)}, forbidden=[{"x": 0.5}]), "use a constraint"),
        (lambda: study(METALS, forbidden=[{"metal": ["Ni", "Pd"]}]), "No decision is left"),
        (lambda: study({"x": Real(0, 1)}, candidates=[{"x": 2}]), "Candidate 0, {'x': 2}: 'x': 2 is not allowed"),
        (lambda: study({"x": Real(0, 10, step=5)}).ask(fixed={"x": 4}), "the nearest value that is allowed is 5"),
        (lambda: study(METALS, forbidden=[{"metal": "Ni"}]).ask(fixed={"metal": "Ni"}), "No decision is left"),
        (lambda: study(METALS).ask(fixed={"metl": "Ni"}), "fixed names 'metl'"),
        (lambda: study(METALS, input_noise={"metal": 1}), "not a numeric parameter"),
        (lambda: study({"x": Real(0, 1)}, input_noise={"x": 0}), "above 0"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
