"""Balls around continuous distributions, against SciPy's distributions on dense grids."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

from phidro import PhiBall, worst_case
from tests.oracles import NAMES, divergence_named


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def on_grid(cdf, low, high, n=20_001):
    """Evenly spaced values, with the probability nearest to each; the ends take all that lies beyond them."""
    values = np.linspace(low, high, n)
    return tensor(values), tensor(np.diff([0, *cdf((values[1:] + values[:-1]) / 2), 1]).clip(0))


def ratio(ball, loss, values, weights):
    true = worst_case(loss(values), ball.divergence, ball.radius, weights, maximize=False).value
    return (ball.worst_case(loss(ball.contexts.double()), maximize=False).value / true).item()


class OnlySampled(dist.Distribution):
    def __init__(self, inner):
        self.sample = inner.sample
        super().__init__(inner.batch_shape, inner.event_shape, validate_args=False)


def two_normals(x):
    return 0.999 * stats.norm.cdf(x) + 0.001 * stats.norm.cdf(x, 6, 0.5)


FAMILIES = {
    "normal": (dist.Normal(1.0, 1.0), stats.norm(1).cdf, -3, 5),
    "narrow": (dist.Normal(tensor(5), 0.1), stats.norm(5, 0.1).cdf, -20, 30),
    "log-normal": (dist.LogNormal(0.0, 0.4), stats.lognorm(0.4).cdf, 0, 6),
    "beta": (dist.Beta(0.5, 8.0), stats.beta(0.5, 8).cdf, 0, 1),
    "gamma": (dist.Gamma(2.0, 3.0), stats.gamma(2, scale=1 / 3).cdf, 0, 6),
    "student": (dist.StudentT(5.0), stats.t(5).cdf, -12, 12),
    "gumbel": (dist.Gumbel(0.0, 0.5), stats.gumbel_r(0, 0.5).cdf, -2, 5),
    "uniform": (dist.Uniform(0.0, 4.0), stats.uniform(0, 4).cdf, 0, 4),
    "mirrored": (
        dist.TransformedDistribution(dist.Gamma(3.0, 2.0), dist.AffineTransform(2.0, -1.0)),
        lambda x: stats.gamma(3, scale=0.5).sf(2 - x),
        -6,
        2,
    ),
    "mixture": (
        dist.MixtureSameFamily(dist.Categorical(tensor([999, 1])), dist.Normal(tensor([0, 6]), tensor([1, 0.5]))),
        two_normals,
        -4,
        8,
    ),
    "counts": (dist.Poisson(2.0), stats.poisson(2).cdf, 0, 14),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("divergence", ["chi2", "kl"])
def test_a_loss_in_either_tail_gets_its_true_worst_case(family, divergence):
    distribution, cdf, low, high = FAMILIES[family]
    ball = PhiBall.from_distribution(distribution, divergence, 1, [[low], [high]])
    values, weights = on_grid(cdf, low, high)
    assert len(ball.contexts) <= 256
    assert ratio(ball, lambda c: (3 * c[:, 0]).exp(), values[:, None], weights) == pytest.approx(1, abs=0.02)
    assert ratio(ball, lambda c: (-c[:, 0]).exp(), values[:, None], weights) == pytest.approx(1, abs=0.02)
    assert abs(ball.weights.double() @ ball.contexts.double().sin() - weights @ values.sin()) < 1e-3


def test_probability_beyond_the_bounds_lies_on_them():
    ball = PhiBall.from_distribution(dist.Normal(tensor(0), 1), "chi2", 1, [[-1], [3]])
    assert ball.contexts[[0, -1], 0].tolist() == [-1, 3]
    assert ball.weights[[0, -1]].tolist() == pytest.approx([stats.norm.cdf(-1), stats.norm.sf(3)], rel=0.05)


def three_normals(correlation):
    """A grid on independent normals, mixed and then clipped to four deviations."""
    covariance = correlation + (1 - correlation) * torch.eye(3, dtype=torch.float64)
    z = torch.cartesian_prod(*[torch.linspace(-7, 7, 71, dtype=torch.float64)] * 3)
    values = (z @ torch.linalg.cholesky(covariance).T).clamp(-4, 4)
    return dist.MultivariateNormal(tensor([0, 0, 0]), covariance), values, (-z.square().sum(-1) / 2).softmax(0)


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_three_contexts_get_their_tails_and_means_as_good_as_sobol_points(correlation):
    joint, values, weights = three_normals(correlation)
    distribution = joint if correlation else dist.Normal(joint.loc, 1)
    balls = [PhiBall.from_distribution(distribution, "chi2", 1, [[-4] * 3, [4] * 3], seed=seed) for seed in range(6)]
    for loss in lambda c: (3 * c[:, 2]).exp(), lambda c: (3 * c).exp().sum(-1):
        assert [ratio(ball, loss, values, weights) for ball in balls] == pytest.approx([1] * 6, abs=0.09)
    in_corner = [ratio(ball, lambda c: (3**0.5 * c.sum(-1)).exp(), values, weights) for ball in balls]
    assert in_corner == pytest.approx([1] * 6, abs=0.25)

    def smooth(c):
        return (c.sum(-1) / 2 + 0.4).cos()

    engines = (torch.quasirandom.SobolEngine(3, scramble=True, seed=seed) for seed in range(6))
    plain = [smooth(torch.special.ndtri(each.draw(256).double()) @ joint.scale_tril.T).mean() for each in engines]
    ours = [ball.weights @ smooth(ball.contexts) for ball in balls]
    assert (tensor(ours) - weights @ smooth(values)).norm() < (tensor(plain) - weights @ smooth(values)).norm()


@pytest.mark.parametrize(
    ("distribution", "cdf", "low", "high"),
    [
        (dist.Dirichlet(tensor([2, 10, 20])), stats.beta(2, 30).cdf, 0, 0.45),
        (dist.Normal(torch.zeros(12), 0.1), stats.norm(0, 0.1).cdf, -0.4, 0.4),
        (OnlySampled(dist.Normal(0.0, 0.1)), stats.norm(0, 0.1).cdf, -0.3, 0.3),
        (OnlySampled(dist.MultivariateNormal(torch.zeros(2), torch.eye(2) / 100)), stats.norm(0, 0.1).cdf, -0.3, 0.3),
    ],
    ids=["no inverse cdf", "twelve contexts", "no density", "no joint density"],
)
def test_the_first_of_any_contexts_reaches_its_bound_with_the_right_weight(distribution, cdf, low, high):
    others = distribution.sample().numel() - 1
    ball = PhiBall.from_distribution(distribution, "chi2", 1, [[low] + [-1] * others, [high] + [1] * others])
    values, weights = on_grid(cdf, low, high)
    assert ball.contexts[:, 0].max().item() == pytest.approx(high)
    assert ratio(ball, lambda c: (30 * c[:, 0]).exp(), values[:, None], weights) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_unbounded_tails_end_before_their_weights_are_too_small_for_the_solver(name):
    ball = PhiBall.from_distribution(dist.Normal(tensor([0, 0]), 1), divergence_named(name), 0.5)
    assert 1e-18 <= ball.weights.min() < 1e-14
    assert ball.contexts.amax(0).min() > 7.5
    assert ball.worst_case(ball.contexts.T).value.max() < 0
    if name == "kl":
        assert ball.worst_case(ball.contexts.T).value.tolist() == pytest.approx([-math.sqrt(2 * 0.5)] * 2, abs=0.02)


@pytest.mark.parametrize("n", [1, 2, 7, 17, 33, 100])
@pytest.mark.parametrize("correlated", [False, True])
def test_any_number_of_contexts_keeps_about_the_mean(n, correlated):
    distribution = three_normals(0.6)[0] if correlated else dist.Normal(tensor([0, 0, 0]), 1)
    ball = PhiBall.from_distribution(distribution, "kl", 0, n_contexts=n)
    assert 0.8 * n <= len(ball.contexts) <= 1.2 * n + 6
    assert (ball.weights @ ball.contexts).abs().max() < 2 / n**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_contexts_follow_the_seed_and_the_type_and_leave_the_random_state_alone(dtype):
    distribution, state = dist.Gamma(torch.ones(2, dtype=dtype, requires_grad=True) + 1, 1), torch.get_rng_state()
    one, again, other = (PhiBall.from_distribution(distribution, "kl", 1, seed=seed).contexts for seed in (0, 0, 1))
    assert (one.dtype, one.equal(again), one.equal(other)) == (dtype, True, False)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [dist.Normal, dist.Gamma])
def test_contexts_are_on_the_device_of_the_distribution(family, device):
    ball = PhiBall.from_distribution(family(tensor([2, 2]).to(device), 1), "kl", 0)
    assert ball.contexts.device.type == device
    assert (ball.weights @ ball.contexts).tolist() == pytest.approx([2, 2], abs=0.01)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"distribution": [0, 1]}, TypeError, "give a torch Distribution"),
        ({"bounds": [0, 1]}, ValueError, "2 x 1"),
        ({"bounds": [[1], [0]]}, ValueError, "row of lower"),
        ({"bounds": [[5], [6]]}, ValueError, "100% of the reference of context 0 lies outside"),
        ({"n_contexts": 0}, ValueError, "n_contexts"),
    ],
)
def test_a_bad_argument_says_what_to_change(changes, error, message):
    with pytest.raises(error, match=message):
        PhiBall.from_distribution(**{"distribution": dist.Normal(0, 1), "divergence": "kl", "radius": 1} | changes)
