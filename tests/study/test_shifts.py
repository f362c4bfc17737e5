import numpy as np
import pandas as pd
import pytest
import scipy.stats

from phidro import radius_from_shifts
from phidro.divergences import as_divergence
from phidro.divergences.divergence import NAMED


def sites(shares, size, seed=0):
    random = np.random.default_rng(seed)
    rows = [
        {"site": i, "lot": lot} for i, its in enumerate(shares) for lot in random.choice(list("abcde"), size, p=its)
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("name", ["chi2", "kl", "tv", "neyman_chi2"])
def test_the_radius_is_the_quantile_of_the_true_shifts_and_sampling_alone_adds_little(name):
    shares = np.random.default_rng(1).dirichlet([8] * 5, 39)
    true = np.sort(as_divergence(name).between(shares, shares.mean(0)))
    assert radius_from_shifts(sites(shares, 400), "site", name, level=0.8) == pytest.approx(true[31], rel=0.2)
    still = sites([[0.2] * 5] * 39, 40)
    naive = as_divergence(name).between(pd.crosstab(still["site"], still["lot"]).to_numpy() + 0.2, [1] * 5).median()
    assert radius_from_shifts(still, "site", name, level=0.5) < 0.35 * naive


def months(first, others=(20, 10)):
    counts = [first, *[others] * 11]
    return [{"month": m, "sky": sky} for m, days in enumerate(counts) for sky, n in enumerate(days) for _ in range(n)]


@pytest.mark.parametrize("name", [*NAMED, "cressie_read:3"])
def test_rare_rows_that_chance_explains_do_not_count_but_a_real_novelty_does(name):
    for first in (19, 10, 1), (18, 10, 2), (17, 10, 1, 1, 1):
        assert radius_from_shifts(months(first), "month", name) == 0
    assert radius_from_shifts(months((10, 10, 10)), "month", name) > 0.3
    shifted, with_rare_row = (radius_from_shifts(months(first), "month", name) for first in [(4, 26), (4, 26, 1)])
    assert shifted == pytest.approx(as_divergence(name).between([4, 26], [20, 10]).item(), rel=0.3)
    assert with_rare_row == pytest.approx(shifted, rel=0.1)


def test_numbers_are_binned_and_few_groups_give_the_largest_shift():
    values = scipy.stats.norm.ppf((np.arange(500) + 0.5) / 500)
    table = pd.DataFrame({"heat": np.r_[np.tile(values, 4), values + 0.5]})
    # A normal that is shifted by d has a kl divergence of d² / 2, of which ten bins see 96%.
    # Sampling would add 9 / 2 (1 / 500 + 1 / 2000) = 0.011, which is taken off.
    assert radius_from_shifts(table, np.arange(2500) // 500, "kl") == pytest.approx(0.96 * 0.125 - 0.011, rel=0.05)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"lot": ["a"] * 9}, "no column 'site'"),
        ({"lot": ["a"] * 9, "site": 1}, "at least two groups"),
        ({"lot": ["a"] * 11 + [None], "site": [0, 1] * 6}, "no cell missing"),
        ({"id": list("abcdefghijkl"), "site": [0, 1] * 6}, "too many to compare"),
    ],
)
def test_a_mistake_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        radius_from_shifts(pd.DataFrame(table), "site")
