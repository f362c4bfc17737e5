"""Under constraints, samples are evenly spread on each parameter's own scale."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from phidro import Optimizer
from phidro.space import Categorical, ConstrainedDomain, Integer, LinearConstraint, Real, Space

TRACE, PART, ANY = Real(1e-6, 1e-1, log=True), Real(0, 1), Real(1e-6, 1, log=True)
DOPED = {"dopant": TRACE, "host": PART, "filler": PART}
TOTAL = dict.fromkeys(DOPED, 1)
MIXTURE = LinearConstraint(TOTAL, equals=1)
CASES = {
    "equality": (DOPED, [MIXTURE]),
    "two sides": (DOPED, [LinearConstraint(TOTAL, at_least=1), LinearConstraint(TOTAL, at_most=1)]),
    "thin": (DOPED, [LinearConstraint(TOTAL, at_least=0.9999, at_most=1.0001)]),
    "two equalities": (DOPED, [MIXTURE, LinearConstraint({"host": 1, "filler": -3}, equals=0)]),
    "several": (DOPED | dict.fromkeys("abd", TRACE), [LinearConstraint(TOTAL | dict.fromkeys("abd", 1), equals=1)]),
    "beside others": ({"k": Categorical([1, 2, 3]), "n": Integer(0, 3), "free": TRACE} | DOPED, [MIXTURE]),
    "with an integer": (DOPED | {"n": Integer(0, 3)}, [LinearConstraint(TOTAL | {"n": 0.1}, equals=1)]),
    "in a fixed ratio": (dict.fromkeys("ab", TRACE), [LinearConstraint({"a": 1, "b": -1}, equals=0)]),
    "in a loose ratio": (
        DOPED | {"a": TRACE},
        [
            LinearConstraint(TOTAL | {"a": 1}, equals=1),
            LinearConstraint({"a": 1, "dopant": -1.01}, at_most=0),
            LinearConstraint({"a": 1, "dopant": -0.99}, at_least=0),
        ],
    ),
    "tiny": (DOPED | {"dopant": Real(1e-15, 1e-10, log=True)}, [MIXTURE]),
}


def sample(parameters, constraints, n=1000):
    space = Space(parameters)
    table = pd.DataFrame(space.decode(ConstrainedDomain(space, constraints).sample(n, seed=0)))
    assert len(table) == n
    for each in constraints:
        sums = sum(table[name] * coefficient for name, coefficient in each.coefficients.items())
        assert sums.between(each.limits[0] - 1e-11, each.limits[1] + 1e-11).all()
    return table


def decades(values, kind):
    return np.histogram(np.log10(values), bins=5, range=np.log10([kind.low, kind.high]))[0]


@pytest.mark.parametrize("case", CASES)
def test_a_log_scale_that_the_constraints_leave_open_gets_each_decade_equally(case):
    parameters, constraints = CASES[case]
    table = sample(parameters, constraints)
    for name, kind in parameters.items():
        if getattr(kind, "log", False):
            assert decades(table[name], kind) == pytest.approx([200] * 5, abs=50), name
        elif kind.size < 5:
            assert table[name].value_counts().min() > 400 / kind.size, name


@pytest.mark.parametrize("seed", range(3))
def test_an_initial_design_of_50_is_more_even_than_random_draws(seed):
    study = Optimizer(DOPED, {"lot": Categorical(["a", "b"])}, "y", radius=0.5, constraints=[MIXTURE], seed=seed)
    assert decades([row["dopant"] for row in study.ask(50)], TRACE) == pytest.approx([10] * 5, abs=2)


def test_a_mixture_of_log_scales_alone_is_uniform_on_its_surface_in_logarithms():
    table = sample(dict.fromkeys("abd", ANY), [LinearConstraint(dict.fromkeys("abd", 1), equals=1)], 2000)
    # Where one part is the largest, the surface is a graph over the logarithms of the other two.
    small = 10 ** np.random.default_rng(0).uniform(-6, 0, (2, 100_000))
    parts = np.r_[small, [1 - small.sum(0)]][:, 1 - small.sum(0) > small.max(0)]
    areas = np.tile(np.linalg.norm(parts, axis=0) / parts[2], 3)
    expected = np.histogram(np.log10(parts).ravel(), bins=range(-6, 1), weights=areas)[0] / areas.sum()
    for name in table:
        counts = np.histogram(np.log10(table[name]), bins=range(-6, 1))[0]
        assert stats.chisquare(counts, 2000 * expected).pvalue > 1e-3


def test_a_thin_inequality_is_sampled_as_rejection_would():
    parameters = {"a": ANY, "b": ANY, "d": Real(0, 0.5)}
    table = sample(parameters, [LinearConstraint(dict.fromkeys(parameters, 1), at_least=0.9, at_most=0.900001)])
    pairs = 10 ** np.random.default_rng(0).uniform(-6, 0, (200_000, 2))
    kept = pairs[abs(pairs.sum(-1) - 0.65) <= 0.25]
    assert stats.ks_2samp(table["a"], kept[:, 0]).pvalue > 1e-3


@pytest.mark.parametrize("k", [3, 20])
def test_a_plain_mixture_follows_the_flat_dirichlet_distribution(k):
    parts = {f"x{i}": PART for i in range(k)}
    table = sample(parts, [LinearConstraint(dict.fromkeys(parts, 1), equals=1)], 2000).to_numpy()
    for i in range(k):
        assert stats.kstest(table[:, i], stats.beta(1, k - 1).cdf).pvalue > 1e-3 / k
    truth = np.random.default_rng(0).dirichlet(np.ones(k), 20_000)
    assert stats.ks_2samp(table.max(-1), truth.max(-1)).pvalue > 1e-3


@pytest.mark.parametrize("kind", [PART, ANY], ids=["plain", "log"])
def test_ordered_parameters_follow_the_order_statistics(kind):
    order = [LinearConstraint({f"x{i}": 1, f"x{i + 1}": -1}, at_most=0) for i in range(9)]
    table = sample({f"x{i}": kind for i in range(10)}, order)
    table = 1 + np.log10(table) / 6 if kind.log else table
    for i in range(10):
        assert stats.kstest(table[f"x{i}"], stats.beta(i + 1, 10 - i).cdf).pvalue > 1e-4


def test_a_larger_sample_under_a_roomy_constraint_continues_the_sequence():
    roomy = [LinearConstraint(TOTAL, at_most=1)]
    assert sample(DOPED, roomy, 20).equals(sample(DOPED, roomy, 500)[:20])
