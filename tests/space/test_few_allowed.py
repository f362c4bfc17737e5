"""Decisions are found wherever there are any, and their absence is claimed only where it is true."""

from itertools import combinations, pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phidro import Categorical, Integer, LinearConstraint, Optimizer, Ordinal, Real
from phidro.space import ConstrainedDomain, Space

KINDS = [Integer(0, 4), Integer(1, 6, log=True), Real(0.5, 2, step=0.5), Ordinal([0, 1, 2.5, 7]), Categorical([*"pqr"])]


def study(parameters, **settings):
    return Optimizer(parameters, {"lot": Categorical([0, 1])}, "y", radius=0.25, **settings)


def distinct(rows):
    return {tuple(row.values()) for row in rows}


def is_allowed(row, constraints=(), forbidden=()):
    sums = [sum(row[name] * weight for name, weight in each.coefficients.items()) for each in constraints]
    within = all(c.limits[0] - 1e-9 <= total <= c.limits[1] + 1e-9 for c, total in zip(constraints, sums, strict=True))
    return within and not any(all(row[name] in values for name, values in entry.items()) for entry in forbidden)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_the_listing_and_the_integer_program_agree_with_trying_everything(seed):
    random = np.random.default_rng(seed)
    space = Space({"a": KINDS[seed % 4]} | {name: KINDS[random.integers(5)] for name in "bcd"})
    rows = space.decode(space.grid())
    numeric = [name for name, kind in space.parameters.items() if not isinstance(kind, Categorical)]
    weights = {name: random.choice([1, 2, -3, 0.5]) for name in numeric}
    total = sum(rows[random.integers(len(rows))][name] * weight for name, weight in weights.items())
    constraints = [LinearConstraint(weights, **{random.choice(["equals", "at_least", "at_most"]): total})]
    forbidden = [
        {name: [rows[i][name] for i in random.integers(len(rows), size=2)] for name in random.choice([*"abcd"], 3)}
        for _ in range(random.choice([1, 8, 70]))
    ]
    held = {"b": rows[random.integers(len(rows))]["b"]} if seed % 3 == 0 else {}
    truth = distinct(row for row in rows if is_allowed(row, constraints, forbidden) and row | held == row)
    domain = ConstrainedDomain(space.holding(held), constraints, forbidden)
    assert distinct(space.decode(domain.every.on(torch.device("cpu")))) == truth
    assert distinct(space.decode(domain._rare)) == truth
    assert domain.is_empty == (not truth)
    positions, is_impossible = domain._combinations().solved(1)
    assert distinct(space.decode(domain.space.at(torch.from_numpy(positions)))) <= truth
    assert is_impossible == (not truth) == (not len(positions))


def test_a_few_thousand_of_millions_are_all_searched():
    names, doses = "abcdefg", list(range(1, 10))
    forbidden = [dict.fromkeys(triple, doses) for triple in combinations(names, 3)]
    optimizer = study(dict.fromkeys(names, Integer(0, 9)), forbidden=forbidden)
    assert optimizer.state().domain.count == 1 + 7 * 9 + 21 * 81
    rows = optimizer.ask(40)
    assert len(distinct(rows)) == 40
    optimizer.tell(
        [row | {"lot": i % 2, "y": 2 * row["c"] + 3 * row["f"] - sum(row.values())} for i, row in enumerate(rows)]
    )
    assert optimizer.recommend().parameters == dict.fromkeys(names, 0) | {"c": 9, "f": 9}
    assert all(is_allowed(row, forbidden=forbidden) for row in optimizer.ask(2, fixed={"a": 3}))
    with pytest.raises(ValueError, match="No decision is left"):
        optimizer.ask(fixed={"a": 1, "b": 1, "c": 1})


PARTS = [f"x{i}" for i in range(14)]
DIGITS, SOME = dict.fromkeys(PARTS, Integer(0, 9)), list(range(1, 10))
NEEDS_LAST = [{name: SOME, PARTS[-1]: [value]} for name in PARTS[:-3] for value in range(10)]


@pytest.mark.parametrize(
    ("parameters", "constraints", "forbidden"),
    [
        (DIGITS | {"T": Real(0, 1)}, [], [{a: SOME, b: SOME} for a, b in combinations(PARTS, 2)]),
        (DIGITS, [], [{a: [v], b: list({*range(10)} - {v})} for a, b in pairwise(PARTS[1:]) for v in range(10)]),
        (DIGITS, [], NEEDS_LAST),
        (DIGITS, [LinearConstraint(dict.fromkeys(PARTS, 1), equals=20)], NEEDS_LAST),
        (dict.fromkeys(PARTS, Ordinal([0, 1, 17, 400])), [LinearConstraint(dict.fromkeys(PARTS, 1), equals=436)], []),
        ({"n": Integer(0, 10**5)}, [LinearConstraint({"n": 1}, at_least=500, at_most=511)], []),
        (dict.fromkeys("abc", Integer(0, 10**5)), [LinearConstraint({"a": 977, "b": 1009, "c": -9973}, equals=5)], []),
        (DIGITS | {"T": Real(0, 1)}, [LinearConstraint(dict.fromkeys([*PARTS, "T"], 1), equals=9.5)], NEEDS_LAST),
    ],
    ids=["one part", "all alike", "dead ends", "and a sum", "uneven steps", "fine steps", "coprime", "and a real"],
)
def test_a_dozen_distinct_decisions_are_found_where_chance_would_find_none(parameters, constraints, forbidden):
    optimizer = study(parameters, constraints=constraints, forbidden=forbidden, n_initial=12)
    rows = optimizer.ask(12)
    assert len(distinct(rows)) == 12
    optimizer.tell([row | {"lot": i % 2, "y": float(i)} for i, row in enumerate(rows)])
    assert all(is_allowed(row, constraints, forbidden) for row in [*rows, *optimizer.ask()])


def test_a_contradiction_that_shows_only_at_the_last_parameter_is_proved():
    odd = LinearConstraint(dict.fromkeys(PARTS, 2), equals=101)
    with pytest.raises(ValueError, match="No values within"):
        study(DIGITS, constraints=[odd])


@pytest.mark.parametrize(("kind", "least"), [(Integer(1, 3000, log=True), 2991), (Integer(0, 10**5), 99_991)])
def test_every_cell_is_offered_before_none_is_said_to_be_left(kind, least):
    settings = {"constraints": [LinearConstraint({"n": 1}, at_least=least)], "reference": [{"lot": 0}, {"lot": 1}]}
    optimizer = study({"n": kind}, choose_context=True, **settings)
    assert distinct(optimizer.ask(20)) == set(product(range(least, least + 10), (0, 1)))
    with pytest.raises(ValueError, match="Only 20 distinct"):
        optimizer.ask(21)


def test_the_best_of_a_list_that_is_encoded_in_blocks_is_found():
    random, levels = np.random.default_rng(0), list(range(200))
    table = [{"a": a, "b": b, "x": x / 1000} for a, b, x in random.integers([200, 200, 900], size=(6000, 3)).tolist()]
    table.insert(5000, best := {"a": 7, "b": 9, "x": 1.0})
    optimizer = study(dict.fromkeys("ab", Categorical(levels)) | {"x": Real(0, 1)}, candidates=table)
    rows = optimizer.ask(20)
    assert len(distinct(rows) & distinct(table)) == 20
    optimizer.tell([row | {"lot": 0, "y": row["x"]} for row in [*rows, best]])
    assert optimizer.recommend().parameters == best
    assert {row["a"] for row in optimizer.ask(2, fixed={"a": 3})} == {3}
