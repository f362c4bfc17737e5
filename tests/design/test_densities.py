import pytest
import torch
from torch.distributions import (
    AffineTransform,
    Bernoulli,
    Binomial,
    Categorical,
    Exponential,
    Independent,
    Multinomial,
    Normal,
    Poisson,
    TransformedDistribution,
    Uniform,
)

from phidro.design.model.densities import log_density_table
from phidro.distributions import log_density
from phidro.seeding import seeded
from tests.design.problems import tensor

FAMILIES = {
    "normal": lambda x: Independent(Normal(1e6 + x, x.exp()), 1),
    "binomial": lambda x: Independent(Binomial(tensor([3, 10, 200]), logits=4 * x), 1),
    "bernoulli": lambda x: Bernoulli(probs=x[..., 0].sigmoid()),
    "poisson": lambda x: Independent(Poisson((3 * x).exp()), 1),
    "multinomial": lambda x: Multinomial(7, logits=x),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_matrix_product_agrees_with_torch(family):
    with seeded(0):
        distribution = FAMILIES[family](torch.randn(2, 1, 9, 3, dtype=torch.float64))
        y = distribution.sample()[:, 0, :5]
    torch.testing.assert_close(log_density_table(distribution)(y), distribution.log_prob(y.unsqueeze(2)))


def test_the_matrix_product_declines_when_it_would_lose_digits():
    assert log_density_table(Normal(tensor([[[0, 1e9]]]), 1.0)) is None


@pytest.mark.parametrize(
    ("distribution", "inside", "outside"),
    [
        (Uniform(tensor(0), 2.0), 1.0, 3.0),
        (Binomial(5, tensor(0.5)), 2.0, 2.5),
        (Binomial(5, tensor(0)), 0.0, 1.0),
        (Categorical(tensor([1, 0, 1])), 2, 1),
        (Categorical(tensor([1, 1])), 1, 2),
        (Multinomial(3, tensor([1, 1])), [1.0, 2.0], [1.0, 1.0]),
        (TransformedDistribution(Exponential(tensor(1)), AffineTransform(2.0, 1.0)), 3.0, 1.0),
    ],
)
def test_the_log_density_is_minus_infinity_exactly_outside_the_support(distribution, inside, outside):
    values = torch.tensor([inside, outside])
    assert log_density(distribution, values).tolist() == pytest.approx(
        [distribution.log_prob(values[0]).item(), -torch.inf], abs=1e-6
    )
