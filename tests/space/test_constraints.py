import math

import pytest
import torch

from phidro.seeding import Streams
from phidro.space import Categorical, ConstrainedDomain, Integer, LinearConstraint, Real, Score, Search, Space
from phidro.study import Method
from tests.study.test_optimizer import make

THREE = dict.fromkeys("abd", 1)
UNIT = dict.fromkeys(THREE, Real(0, 1))
# Parameters, a constraint, an outcome, and its constrained optimum.
CASES = {
    "budget": (UNIT, LinearConstraint(THREE, at_most=0.9), lambda r: 3 * r["a"] + r["b"] - r["d"], [0.9, 0, 0]),
    "mixture": (
        UNIT | {"k": Categorical([1, 2])},
        LinearConstraint(THREE, equals=1),
        lambda r: (r["k"] == 2) / 9 - (r["a"] - 0.6) ** 2 - (r["b"] - 0.4) ** 2 - (r["d"] - 0.3) ** 2,
        [0.5, 0.3, 0.2, 2],
    ),
    "log": (
        dict.fromkeys("ab", Real(1e-12, 1e-9, log=True)),
        LinearConstraint({"a": -1, "b": -2}, at_least=-4e-10),
        lambda r: math.log(r["a"] * r["b"]),
        [2e-10, 1e-10],
    ),
    "integers": (
        dict.fromkeys(THREE, Integer(0, 30)),
        LinearConstraint(THREE, equals=40),
        lambda r: -((r["a"] - 20) ** 2) - (r["b"] - 13) ** 2,
        [20, 13, 7],
    ),
    "listed": (
        dict.fromkeys("ab", Integer(0, 9)),
        LinearConstraint({"a": 0.1, "b": 0.2}, at_most=1.1),
        lambda r: r["a"] + r["b"],
        [9, 1],
    ),
    "mixed": (
        {"a": Integer(1, 6), "b": Real(0, 10)},
        LinearConstraint({"a": 2.5, "b": 1}, equals=13),
        lambda r: -((r["b"] - 5) ** 2),
        [3, 5.5],
    ),
}


def holds(constraint, row):
    total, (low, high) = sum(row[name] * each for name, each in constraint.coefficients.items()), constraint.limits
    return low - 1e-11 * abs(total) <= total <= high + 1e-11 * abs(total)


@pytest.mark.parametrize("case", CASES)
def test_every_suggestion_is_allowed_and_the_constrained_optimum_is_found(case):
    parameters, constraint, outcome, best = CASES[case]
    optimizer = make(parameters=parameters, constraints=[constraint], method=Method(raw_samples=64, num_restarts=3))
    design = optimizer.ask(4 if case == "mixed" else 20)
    outside = {name: kind.levels[0] if name == "k" else kind.high for name, kind in parameters.items()}
    optimizer.tell([row | {"c": 0.5, "y": outcome(row)} for row in [*design, *design, outside]])
    guided = optimizer.ask(2)
    optimizer.tell([row | {"c": 0.5, "y": outcome(row)} for row in guided])
    recommended = optimizer.recommend().parameters
    assert all(holds(constraint, row) for row in [*design, *guided, recommended])
    assert list(recommended.values()) == pytest.approx(best, rel=0.15, abs=0.02 * (case == "budget"))


def test_random_suggestions_are_allowed_too():
    constraint = CASES["budget"][1]
    optimizer = make(parameters=UNIT, constraints=[constraint], n_initial=1, method=Method(acquisition=None))
    optimizer.tell({"a": 0, "b": 0, "d": 0, "c": 0, "y": 0})
    assert all(holds(constraint, row) for row in optimizer.ask(20))


@pytest.mark.parametrize(
    "limits",
    [[{"equals": 1}], [{"at_least": 1}, {"at_most": 1}], [{"at_least": 0.99999, "at_most": 1.00001}]],
    ids=["flat", "flat by two sides", "thin"],
)
def test_samples_of_a_simplex_are_uniform(limits):
    points = ConstrainedDomain(Space(UNIT), [LinearConstraint(THREE, **each) for each in limits]).sample(1000, seed=0)
    assert len(points) == 1000
    assert points.sum(-1).tolist() == pytest.approx([1] * 1000, abs=1.1e-5)
    torch.testing.assert_close(points.mean(0), points.new_full((3,), 1 / 3), atol=0.025, rtol=0)
    torch.testing.assert_close(points.var(0), points.new_full((3,), 1 / 18), atol=0.008, rtol=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LinearConstraint({"a": 0}, at_most=1), "nonzero coefficient"),
        (lambda: LinearConstraint({"a": 1}), "either equals"),
        (lambda: LinearConstraint({"a": 1}, at_least=2, at_most=1), "at_least <= at_most"),
        (lambda: LinearConstraint({"c": 1}, at_most=1), "names 'c'; it may name only"),
        (lambda: LinearConstraint({"k": 1}, at_most=1), "names 'k'"),
        (lambda: LinearConstraint({"a": 1}, at_least=2), "No values"),
        (lambda: LinearConstraint({"n": 2}, equals=3), "No values"),
        (lambda: ({"a": 1}, 1), "not a phidro.LinearConstraint"),
    ],
)
def test_a_bad_constraint_says_what_to_change(build, message):
    with pytest.raises(ValueError, match=message):
        make(parameters={"a": Real(0, 1), "n": Integer(0, 5), "k": Categorical([1, 2])}, constraints=[build()])


@pytest.mark.parametrize(
    ("kind", "count", "limit", "best"),
    [
        (Real(0, 1, step=0.01), 8, {"equals": 1}, [0] * 7 + [1]),
        (Integer(0, 20), 8, {"at_most": 40}, [0] * 6 + [20, 20]),
        (Real(0, 1), 5, {"equals": 1}, [0] * 4 + [1]),
        (Real(0, 1), 5, {"at_most": 5}, [1] * 5),
    ],
)
def test_the_search_reaches_the_vertex_of_a_linear_score_in_steps_or_without(kind, count, limit, best):
    space = Space(dict.fromkeys(map(str, range(count)), kind))
    domain = ConstrainedDomain(space, [LinearConstraint(dict.fromkeys(space.parameters, 1), **limit)])
    search, slopes = Search(domain, Streams(range(4), torch.device("cpu")), 96, 3), 1 + torch.arange(count).double()
    ranked = search.rank(Score(lambda x: x @ slopes, 4096), torch.empty(4, 0, count).double())
    assert [list(domain.decode(x).values()) for x in ranked[:, 0]] == [best] * 4
