"""A context that is known beforehand says what it can about the others."""

import numpy as np
import pytest
import torch
from torch.distributions import Independent, MultivariateNormal, Normal

from phidro import Categorical, Integer, KernelDensity, Optimizer, Real, SlidingWindow

CONTEXTS = {"site": Categorical(["coast", "inland"]), "day": Integer(0, 6), "sun": Real(0, 1), "T": Real(-20, 60)}


def temperatures(study, **known):
    """Return the mean and the standard deviation of T under the reference."""
    reference = study.state().holding(known).contexts().reference
    values = np.array([row["T"] for row in reference.rows])
    mean = np.average(values, weights=reference.weights)
    return mean, np.average((values - mean) ** 2, weights=reference.weights) ** 0.5


def weather(n, seed=0):
    rng = np.random.default_rng(seed)
    rows = [{"site": CONTEXTS["site"].levels[i % 2], "day": i % 7, "sun": rng.random()} for i in range(n)]
    return [row | {"T": 20 * (row["site"] == "inland") + 12 * row["sun"] + rng.normal()} for row in rows]


@pytest.mark.parametrize("reference", [None, KernelDensity(), SlidingWindow(300), weather(400, 1)], ids=type)
def test_the_reference_follows_a_level_a_number_or_both_and_nothing_else(reference):
    study = Optimizer({"x": Real(0, 1)}, CONTEXTS, "y", radius=0.5, reference=reference)
    study.tell([row | {"x": 0.5, "y": 1.0} for row in weather(400)])
    assert temperatures(study, site="coast") == pytest.approx((6, 13**0.5), abs=1)
    assert temperatures(study, site="inland", sun=0.25) == pytest.approx((23, 1), abs=1)
    assert temperatures(study, site="inland", sun=0.25, day=3) == pytest.approx((23, 1), abs=1)
    assert temperatures(study, day=3) == pytest.approx((16, 113**0.5), abs=1.5)


@pytest.mark.parametrize(("n", "reference"), [(1, None), (2, None), (3, None), (20, SlidingWindow(15))])
def test_a_level_with_few_or_only_old_rows_is_still_told_from_the_others(n, reference):
    study = Optimizer({"x": Real(0, 1)}, {k: CONTEXTS[k] for k in ("site", "T")}, "y", radius=0.5, reference=reference)
    study.tell([row | {"x": 0, "y": 1} for row in [*weather(2 * n)[::2], *weather(40)[1::2]]])
    assert temperatures(study, site="coast")[0] == pytest.approx(6, abs=6)


def test_a_number_that_a_long_list_has_once_does_not_leave_one_context():
    days = [{"sun": i / 100, "T": T} for i, T in enumerate(np.random.default_rng(0).normal(10, 5, 100))]
    study = Optimizer({"x": Real(0, 1)}, {k: CONTEXTS[k] for k in ("sun", "T")}, "y", radius=0.5, reference=days)
    assert temperatures(study, sun=0.37) == pytest.approx((10, 5), abs=1)


def test_a_level_with_one_ordinary_row_keeps_the_spread_of_all():
    study = Optimizer({"x": Real(0, 1)}, {"operator": Categorical([*"ab"]), "T": Real(0, 30)}, "y", radius=0.5)
    study.tell([{"x": 0, "operator": "ab"[T == 7], "T": T, "y": 1} for T in range(30)])
    assert temperatures(study, operator="b") == pytest.approx(temperatures(study))


@pytest.mark.parametrize("z", [0, 1.5, -3])
def test_a_distribution_is_conditioned_as_the_normal_formula_says(z):
    contexts, centre = {"z": Real(-6, 6), "T": Real(-20, 60)}, torch.tensor([0.0, 20])
    joint = MultivariateNormal(centre, torch.tensor([[1, 4], [4, 25.0]]))
    for reference, expected in (
        (joint, (20 + 4 * z, 3)),
        (Independent(Normal(centre, torch.tensor([1, 5.0])), 1), (20, 5)),
    ):
        study = Optimizer({"x": Real(0, 1)}, contexts, "y", radius=0.5, reference=reference)
        assert temperatures(study, z=z) == pytest.approx(expected, abs=0.1)


def test_suggestions_and_the_recommendation_are_for_the_known_site():
    contexts, rng = {name: CONTEXTS[name] for name in ("site", "T")}, np.random.default_rng(0)
    study = Optimizer({"x": Real(0, 35)}, contexts, "y", radius=0.5)
    study.tell([row | {"x": (x := rng.uniform(0, 35)), "y": -((x - row["T"]) ** 2)} for row in weather(60)])
    for site, best in ("coast", 6), ("inland", 26):
        assert study.recommend(fixed={"site": site}).parameters["x"] == pytest.approx(best, abs=1.5)
        assert study.ask(fixed={"site": site})[0]["x"] == pytest.approx(best, abs=3)


def test_many_contexts_beside_input_noise_are_condensed_to_nearly_the_same_worst_case():
    rows, contexts = weather(600), {name: CONTEXTS[name] for name in ("sun", "T")}
    balls = []
    for noise in None, dict.fromkeys("uv", 0.1):
        study = Optimizer(dict.fromkeys("uv", Real(0, 1)), contexts, "y", radius=0.5, input_noise=noise)
        study.tell([row | {"u": 0, "v": 0, "y": 0} for row in rows])
        balls.append(study.state().contexts().ball)
    whole, few = (ball.worst_case(torch.sin(3 * ball.contexts[:, 0]) * ball.contexts[:, 1]).value for ball in balls)
    assert len(balls[1].contexts) <= 96 < len(balls[0].contexts)
    assert few.item() == pytest.approx(whole.item(), rel=0.02)
