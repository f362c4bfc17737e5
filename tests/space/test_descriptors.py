"""What several descriptors say counts once."""

import numpy as np
import pytest

from phidro import Categorical, Optimizer
from phidro.space.descriptors import features_of

DRAW = np.random.default_rng(0)
USEFUL, IDLE = DRAW.permutation(np.linspace(0, 1, 30)), DRAW.normal(size=(30, 3))
REDUNDANT = {  # how many idle properties there are, and any number of columns that say no more
    "rescaled": (1, lambda n, draw: IDLE[:, :1] * draw.normal(size=n) + draw.normal(size=n)),
    "noisy": (1, lambda n, draw: (IDLE[:, :1] + draw.normal(0, 0.1, (30, n))).round(1)),
    "monotone": (1, lambda n, draw: np.exp(IDLE[:, :1] * draw.uniform(-1, 1, n))),
    "mixed": (3, lambda n, draw: IDLE @ draw.normal(size=(3, n))),
}


def table(kind, n):
    return np.c_[USEFUL, REDUNDANT[kind][1](n, np.random.default_rng(n))]


@pytest.mark.parametrize("n", [6, 500])
@pytest.mark.parametrize("kind", REDUNDANT)
def test_a_lone_column_keeps_a_feature_and_its_share_among_redundant_ones(kind, n):
    features, properties = features_of(table(kind, n)), 1 + REDUNDANT[kind][0]
    assert np.corrcoef(USEFUL, features[:, 0])[0, 1] > 0.99
    assert features[:, 0].var() / features.var(0).sum() == pytest.approx(1 / properties, rel=0.2)
    assert features.shape[1] <= properties + (kind == "monotone")


def test_a_few_unrelated_columns_stay_as_they_are():
    clean = np.c_[USEFUL, IDLE] * [1e-200, 1, 1e90, 1]
    features = features_of(np.c_[clean, np.ones(30)])
    assert np.corrcoef(features.T, np.c_[USEFUL, IDLE].T).diagonal(4) == pytest.approx(1)
    assert features.std(0) == pytest.approx(features.std(0).mean(), rel=0.1)


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (2, 50), (3, 9), (40, 200)])
def test_a_table_of_any_shape_gives_few_features_within_the_unit_range(shape):
    features = features_of(np.random.default_rng(0).normal(size=shape))
    assert features.shape == (shape[0], min(shape[0] - 1, shape[1], 16))
    assert ((features >= 0) & (features <= 1)).all()


@pytest.mark.parametrize("kind", REDUNDANT)
def test_untried_levels_are_predicted_from_one_useful_column_among_many_idle_ones(kind):
    truth, ligand = 100 * np.sin(3 * USEFUL), Categorical(range(30), table(kind, 40))
    optimizer = Optimizer({"ligand": ligand}, {"lot": Categorical([0])}, "y", radius=0)
    optimizer.tell([{"ligand": level, "lot": 0, "y": truth[level]} for level in range(6, 30)])
    predicted = np.array(optimizer.sweep([{"ligand": level} for level in range(6)], [0]).values)[:, 0]
    assert np.sqrt(np.mean((predicted - truth[:6]) ** 2)) < 0.25 * truth.std()
