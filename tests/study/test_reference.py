import pytest
import torch
from torch import distributions

from phidro import Categorical, Integer, KernelDensity, Real, SlidingWindow
from phidro.space import Space
from phidro.study.reference import Reference, given_contexts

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
def test_samples_are_quasi_random_where_there_is_an_inverse_cdf(distribution, covariance):
    mean, spread = moments(given_contexts(distribution, TWO, 1024, 0))
    assert mean.tolist() == pytest.approx([4, 6], abs=2e-3)  # random samples would be off by 0.03
    assert spread.flatten().tolist() == pytest.approx([1, covariance, covariance, 1], abs=0.01)


def test_other_distributions_are_sampled_at_random_and_clipped_to_the_range():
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
