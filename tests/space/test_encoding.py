"""A value has one encoding, however it is reached."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phidro import Categorical, Integer, LinearConstraint, Optimizer, Ordinal, Real
from phidro.space import Domain, SearchSpace, Space

LOWS, STEPS = st.sampled_from([0.003, 0.1, 1, 20.1, 700]), st.sampled_from([0.001, 0.1, 0.25, 7.3])
KINDS = st.one_of(
    st.builds(lambda low, n, log: Integer(low, low + n, log), st.integers(1, 50), st.integers(0, 60), st.booleans()),
    st.builds(
        lambda low, n, log, step: Real(low, low + n * step, log, step), LOWS, st.floats(1, 40), st.booleans(), STEPS
    ),
    st.lists(st.integers(-99, 999).map(lambda n: n / 7), min_size=1, max_size=9, unique=True).map(Ordinal),
    st.just(Categorical(["a", 1, None], [[0.1], [0.7], [0.3]])),
    st.just(Ordinal(["coarse", "medium", "fine"])),
)


@settings(max_examples=30)
@given(KINDS, KINDS)
def test_a_row_and_every_way_to_search_give_the_same_bits(first, second):
    space = Space({"a": first, "b": second})
    rows = space.decode(grid := space.grid())
    assert torch.equal(space.encode(list(map(space.check, rows))), grid)
    fixed, few = {"a": rows[-1]["a"]}, rows[:: len(rows) // 20 + 1]
    domains = [SearchSpace(space, [], [], None).domain(fixed), SearchSpace(space, [], [], few).domain({})]
    if isinstance(first, Real | Integer):
        domains.append(SearchSpace(space, [LinearConstraint({"a": 1}, equals=fixed["a"])], [], None).domain({}))
    anywhere = torch.rand(20, space.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    neighbours = space.snap(anywhere)[:1].repeat(len(others := first.alternatives(grid[0, : first.width])), 1)
    neighbours[:, : first.width] = others
    domain = Domain(space)
    moved = domain.project(anywhere.where(domain.movable.on(grid.device) > 0, grid[0]))
    for points in (
        space.sample(20, 0),
        space.snap(anywhere),
        moved,
        neighbours,
        *(each.sample(20, 0) for each in domains),
    ):
        assert torch.equal(space.encode(space.decode(points)), points)


def test_so_does_a_walk_among_too_many_decisions_to_list():
    space = Space(dict.fromkeys("abcd", Integer(1, 900, log=True)))
    points = (
        SearchSpace(space, [LinearConstraint(dict.fromkeys("abcd", 1), equals=999)], [], None).domain({}).sample(30, 0)
    )
    assert torch.equal(space.encode(space.decode(points)), points)


@pytest.mark.parametrize("kind", [Real(0, 1, step=0.1), Real(0.1, 9, True, 0.1), Ordinal([0, 0.3, 1])])
def test_a_computed_value_is_the_step_that_it_was_meant_to_be(kind):
    optimizer = Optimizer({"x": kind}, {"c": kind}, "y", radius=0.1)
    optimizer.tell([{"x": value, "c": value, "y": 1} for value in (0.3, 0.1 + 0.2, 0.7 - 0.4, 0.31)])
    choice = optimizer.assess({"x": 0.1 * 3})
    assert (choice.runs, choice.contexts) == (3, [{"c": 0.3}, {"c": 0.31}])
