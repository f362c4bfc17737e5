"""Weights are relative everywhere."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import phidro
from phidro.divergences import as_divergence, general
from tests.gps import rand
from tests.oracles import TABLE, JensenShannon, divergence_named, spent

KL = as_divergence("kl")
COUNTS, PROBABILITIES = [90, 9, 1], [0.9, 0.09, 0.01]
CONTEXTS, VALUES = [[0.0], [0.5], [1.0]], [3.0, 1.0, -2.0]


@pytest.mark.parametrize("form", [list, np.array, pd.Series, torch.tensor])
def test_counts_in_any_form_give_the_divergence_of_their_shares(form):
    distance = as_divergence("chi2").between(form([40, 30, 30]), form([6, 3, 1]))
    assert distance.item() == pytest.approx(0.2**2 / 0.6 + 0.2**2 / 0.1, rel=1e-14)


@pytest.mark.parametrize("name", TABLE)
def test_each_row_has_its_own_total_and_zeros_are_allowed(name):
    q, p = rand(4, 5), rand(5, seed=1).index_fill(0, torch.tensor(0), 0)
    q[:2, 0] = 0
    q, p = q / q.sum(-1, keepdim=True), p / p.sum()
    totals = q.new_tensor([[1e-200], [1], [365], [1e300]])
    distances = as_divergence(divergence_named(name)).between(q * totals, 7 * p)
    torch.testing.assert_close(distances, spent(name, q, p), rtol=1e-12, atol=0)


def test_leading_dimensions_broadcast():
    q, p = rand(4, 1, 3), rand(2, 3, seed=1)
    np.testing.assert_allclose(KL.between(q, p), scipy.stats.entropy(q.numpy(), p.numpy(), axis=-1), rtol=1e-10)
    assert KL.between(q[:0], p).shape == (0, 2)


def test_float32_weights_whose_total_overflows_keep_their_dtype():
    distance = KL.between(torch.tensor([3e38, 3e38]), torch.tensor([1.0, 3.0]))
    torch.testing.assert_close(distance, torch.tensor(math.log(4 / 3) / 2))


@pytest.mark.parametrize(
    ("weights", "reference", "message"),
    [
        ([1, -1, 1], COUNTS, "The weights have a negative"),
        (COUNTS, [1, math.nan, 1], "The reference weights have a negative, infinite or NaN"),
        ([COUNTS, [1, math.inf, 1]], COUNTS, "infinite"),
        ([0, 0, 0], COUNTS, "The weights are all zero;"),
        (COUNTS, [COUNTS, [0, 0, 0]], "The reference weights are all zero in one row"),
        ([1], COUNTS, r"shape \(1,\) and reference has shape \(3,\)"),
        ([COUNTS] * 2, [COUNTS] * 3, "broadcast"),
        (1, 1, "one weight per context"),
        ([], [], "one weight per context"),
    ],
)
def test_bad_weights_say_what_to_change(weights, reference, message):
    with pytest.raises(ValueError, match=message):
        KL.between(weights, reference)


def test_the_general_solver_does_not_check_its_own_weights(monkeypatch):
    monkeypatch.delattr("phidro.divergences.divergence.normalize_pair")
    gaps, weights = torch.tensor([[0, 0.5, 1]]).double(), torch.tensor([0.5, 0.25, 0.25]).double()
    assert general.solve_general(gaps, weights, JensenShannon(), torch.full_like(gaps[:, 0], 0.01)).converged.all()


def mean_in_a_study(weights):
    reference = [({"c": c}, weight) for c, weight in enumerate(weights)]
    study = phidro.Optimizer(
        {"x": phidro.Categorical([0, 1])}, {"c": phidro.Integer(0, 2)}, "y", radius=0, reference=reference
    )
    study.tell([{"x": x, "c": c, "y": x + y} for x in (0, 1) for c, y in enumerate(VALUES)])
    return np.dot(study.recommend().reference_weights, VALUES)


MEANS = {
    "worst_case": lambda weights: phidro.worst_case(VALUES, "kl", 0, weights).value,
    "PhiBall": lambda weights: phidro.PhiBall(CONTEXTS, "kl", 0, weights).worst_case(VALUES).value,
    "MMDBall": lambda weights: phidro.MMDBall(CONTEXTS, 0, weights).worst_case(VALUES).value,
    "Particles": lambda weights: phidro.design.Particles(torch.tensor(VALUES)[:, None], weights).mean,
    "Optimizer": mean_in_a_study,
}


@pytest.mark.parametrize("weights", [COUNTS, PROBABILITIES], ids=["counts", "probabilities"])
@pytest.mark.parametrize("name", MEANS)
def test_everything_that_takes_weights_takes_counts(name, weights):
    assert float(MEANS[name](weights)) == pytest.approx(2.77)
