import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions

from phidro import Categorical, Integer, KernelDensity, Real, SlidingWindow, worst_case
from phidro.space import Space
from phidro.study.reference import Reference, given_contexts, uniform_reference

ONE, TWO = Space({"c": Real(0, 10)}), Space({"c": Real(0, 10), "d": Real(0, 10)})


def moments(reference):
    values = torch.tensor([list(row.values()) for row in reference.rows], dtype=torch.float64)
    weights = torch.tensor(reference.weights, dtype=torch.float64)
    return weights @ values / weights.sum(), values.T.cov(aweights=weights, correction=0)


def test_a_list_keeps_its_weights_and_merges_repeats():
    reference = given_contexts([({"c": 1}, 2), {"c": 3}, {"c": 1.0}], ONE, 8, 0)
    assert (reference.rows, reference.weights) == ([{"c": 1}, {"c": 3}], [0.75, 0.25])


@pytest.mark.parametrize(
    ("distribution", "covariance"),
    [
        (distributions.Normal(torch.tensor([4.0, 6.0]), 1), 0),
        (distributions.Independent(distributions.Normal(torch.tensor([4.0, 6.0]), 1), 1), 0),
        ({"d": distributions.Normal(6, 1), "c": distributions.Normal(4, 1)}, 0),
        (distributions.MultivariateNormal(torch.tensor([4.0, 6.0]), torch.tensor([[1, 0.6], [0.6, 1]])), 0.6),
    ],
)
def test_the_contexts_of_a_distribution_have_its_moments(distribution, covariance):
    mean, spread = moments(given_contexts(distribution, TWO, 1024, 0))
    assert mean.tolist() == pytest.approx([4, 6], abs=2e-3)  # random samples would be off by 0.03
    assert spread.flatten().tolist() == pytest.approx([1, covariance, covariance, 1], abs=0.01)


def test_a_distribution_is_clipped_to_the_range():
    reference = given_contexts(distributions.Gamma(4.0, 0.8), ONE, 4096, 0)
    assert max(row["c"] for row in reference.rows) == 10
    assert moments(reference)[0].item() == pytest.approx(4.93, abs=0.1)


def test_a_small_support_is_listed_with_its_exact_weights():
    space = Space({"k": Categorical(["a", "b"]), "n": Integer(0, 2)})
    parts = {"k": distributions.Categorical(torch.tensor([0.999, 0.001])), "n": distributions.Binomial(2, 0.5)}
    reference = given_contexts(parts, space, 16, 0)
    assert reference.rows[4] == {"k": "b", "n": 1}
    assert reference.weights[4] == pytest.approx(0.0005, rel=1e-5)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ([], "no contexts"),
        ([{"c": 1, "weight": 2}], r"\(dict, weight\) pair"),
        ([({"c": 1}, -1)], "negative"),
        (distributions.Normal(50, 5), "100% of the reference of 'c' lies outside"),
        (distributions.Normal(torch.zeros(2), 1), "2 numbers per sample"),
        ({"d": distributions.Normal(5, 1)}, "one torch Distribution for each"),
    ],
)
def test_a_bad_reference_says_what_to_change(reference, message):
    with pytest.raises(ValueError, match=message):
        given_contexts(reference, ONE, 64, 0)


def test_observed_contexts_are_counted_and_a_window_forgets_the_oldest():
    rows = [{"c": c} for c in (1, 2, 2, 12)]
    assert Reference(None, ONE, 8, 0).after(rows).weights == [1, 2, 1]
    window = Reference(SlidingWindow(2), ONE, 8, 0).after(rows)
    assert (window.rows, window.weights, window.samples) == (rows[2:], [1, 1], 2)


def test_a_level_never_observed_is_a_context_of_zero_weight():
    space = Space({"k": Categorical(["a", "b"])})
    reference, count = Reference(None, space, 8, 0).after([{"k": "a"}, {"k": "a"}]).with_missing_levels(space)
    assert (reference.rows, reference.weights, count) == ([{"k": "a"}, {"k": "b"}], [2, 0], 2)


def test_a_density_estimate_keeps_the_mean_and_adds_the_bandwidth_to_the_variance():
    reference = Reference(KernelDensity(0.5), ONE, 1024, 0).after([{"c": 4.0}, {"c": 6.0}])
    assert [part.item() for part in moments(reference)] == pytest.approx([5, 1.25], abs=0.01)
    assert reference.samples == 2
    beyond = Reference(KernelDensity(), ONE, 64, 0).after([{"c": 9.0}, {"c": 12.0}])
    assert max(row["c"] for row in beyond.rows) == pytest.approx(12)


def column(reference, name):
    return torch.tensor([row[name] for row in reference.rows], dtype=torch.float64)


def worst_loss(losses, weights):
    return worst_case(losses, "chi2", 1, weights, maximize=False).value.numpy()


def on_grid(cdf, low, high):
    values = np.linspace(low, high, 4001)
    return torch.tensor(values), np.diff([0, *cdf((values[1:] + values[:-1]) / 2), 1]).clip(0)


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_in_the_tail_of_a_normal_sets_the_best_decision(seed):
    reference = given_contexts(distributions.Normal(1.0, 1.0), Space({"c": Real(-3, 5)}), 256, seed)
    x, c = torch.linspace(0, 1, 201, dtype=torch.float64)[:, None], column(reference, "c")
    best = worst_loss(x * x * (0.25 + 100 * (3 * (c - 5)).exp()) - x, reference.weights).argmin()
    assert x[best].item() == pytest.approx(0.41, abs=0.006)


def test_contexts_of_every_kind_together_keep_their_own_tails():
    space = Space({"dose": Real(1e-4, 1e4, log=True), "count": Integer(0, 15), "site": Categorical([*"abc"])})
    parts = {
        "dose": distributions.LogNormal(0.0, 2.0),
        "count": distributions.Poisson(3.0),
        "site": distributions.Categorical(torch.tensor([0.7, 1e-4, 0.2999])),
    }
    reference = given_contexts(parts, space, 256, 0)
    dose, count, weights = column(reference, "dose"), column(reference, "count"), np.array(reference.weights)
    assert (dose.min(), dose.max(), count.max()) == (1e-4, 1e4, 15)
    assert weights[[row["site"] == "b" for row in reference.rows]].sum() == pytest.approx(1e-4, rel=0.01)
    assert weights[count == 15].sum() == pytest.approx(stats.poisson(3).sf(14), rel=0.01)
    logs, masses = on_grid(stats.norm(0, 2).cdf, math.log(1e-4), math.log(1e4))
    assert worst_loss(1 / dose, weights) == pytest.approx(worst_loss((-logs).exp(), masses), rel=0.05)


@pytest.mark.parametrize(("rows", "names"), [(20, "c"), (20, "cd"), (5000, "c"), (5000, "cd")])
def test_a_density_estimate_reaches_past_its_rows_with_about_n_contexts(rows, names):
    data = np.random.default_rng(0).normal(5, 1, (rows, len(names)))
    observed = [dict(zip(names, row, strict=True)) for row in data.tolist()]
    reference = Reference(KernelDensity(0.6), Space(dict.fromkeys(names, Real(0, 10))), 256, 0).after(observed)
    values, masses = on_grid(
        lambda x: special.ndtr((x[:, None] - data[:, 0]) / (0.6 * data[:, 0].std())).mean(1), 0, 10
    )
    c = column(reference, "c")
    assert 200 < len(c) <= 280
    assert worst_loss((3 * c).exp(), reference.weights) == pytest.approx(
        worst_loss((3 * values).exp(), masses), rel=0.1
    )
    assert np.average(c.sin(), weights=reference.weights) == pytest.approx(masses @ values.sin().numpy(), abs=0.005)


def test_a_density_estimate_keeps_a_level_seen_once_and_where_it_was_seen():
    space = Space({"c": Real(0, 10), "site": Categorical([*"abc"])})
    rows = [{"c": 2 + i / 1000, "site": "ac"[i % 2]} for i in range(999)] + [{"c": 8.0, "site": "b"}]
    reference = Reference(KernelDensity(), space, 256, 0).after(rows)
    rare = np.array([row["site"] == "b" for row in reference.rows])
    assert np.array(reference.weights)[rare].sum() == pytest.approx(0.001, rel=0.02)
    assert column(reference, "c")[rare].min() > 7


def test_a_density_estimate_depends_on_its_rows_and_seed_alone():
    rows, state = [{"c": c, "d": c * c} for c in (1.0, 2.0, 3.0)], torch.get_rng_state()
    used, fresh = (Reference(KernelDensity(), TWO, 64, 0) for _ in range(2))
    assert used.after(rows[:2]) != used.after(rows[1:]) == fresh.after(rows[1:])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_density_estimate_of_one_row_is_that_row():
    assert Reference(KernelDensity(), TWO, 256, 0).after([{"c": 5.0, "d": 2.5}]).rows == [{"c": 5, "d": 2.5}]


def test_the_uniform_reference_is_even_on_each_scale_and_reaches_the_ends():
    space = Space({"c": Real(20, 80), "dose": Real(1, 100, log=True), "n": Integer(1, 4), "k": Categorical([0, 1, 2])})
    reference = given_contexts(uniform_reference(space), space, 256, 0)
    c, dose, n, k = (column(reference, name) for name in space.parameters)
    assert (c.min(), c.max(), dose.min(), dose.max()) == (20, 80, 1, 100)
    means = [np.average(each, weights=reference.weights) for each in (c, dose.log10(), n == 4, k == 1)]
    assert means == pytest.approx([50, 1, 1 / 4, 1 / 3], rel=2e-3)
