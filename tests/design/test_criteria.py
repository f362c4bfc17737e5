import math

import pytest
import torch
from scipy import integrate, special, stats
from torch.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Cauchy,
    Dirichlet,
    Distribution,
    ExpTransform,
    Independent,
    Laplace,
    MultivariateNormal,
    Normal,
    Poisson,
    TransformedDistribution,
    Uniform,
)

from phidro.design import Samples, UnresolvedWarning, expected_information_gain, expected_posterior_variance
from tests.design.problems import PROBLEMS, REFERENCE, linear, standard_normal, tensor

ONE = tensor([1.0])
# Rows that need an importance proposal take a second each; benchmarks/design_accuracy.py runs every row.
SLOW_ROWS = {"ab_test": [5], "pharmacokinetic": [0, 4, 8, 11, 14], "death_process_markov": [0, 3]}


def rows_of(name):
    rows = REFERENCE["static"][name]["values"]
    return [rows[i] for i in SLOW_ROWS[name]] if name in SLOW_ROWS else rows


def normal_entropy(scale):
    return math.log(2 * math.pi * math.e * scale**2) / 2


@pytest.mark.parametrize("name", PROBLEMS)
def test_default_gains_are_within_two_hundredths_of_the_tables(name):
    for row in rows_of(name):
        gain = expected_information_gain(*PROBLEMS[name], tensor(row["design"]))
        assert gain.value == pytest.approx(row["eig"], abs=0.02)
        assert gain.lower - 5 * gain.noise <= row["eig"] <= gain.upper + 5 * gain.noise
        assert gain.converged


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "death_process_markov"])
def test_default_variances_are_within_five_percent_of_the_tables(name):
    for row in rows_of(name)[::2]:
        if "expected_posterior_variance" in row:
            truth = tensor(row["expected_posterior_variance"])
            value = expected_posterior_variance(*PROBLEMS[name], tensor(row["design"])).value
            torch.testing.assert_close(value.sum_to_size(truth.shape), truth, rtol=0.05, atol=0)


def test_error_bars_cover_as_they_claim_and_are_not_padded():
    gains = [expected_information_gain(standard_normal(1), linear, ONE, seed=seed) for seed in range(60)]
    z = torch.stack([(gain.value - math.log(2) / 2) / gain.stderr for gain in gains])
    assert (z.abs() < 2).double().mean() > 0.85
    assert 0.6 < z.square().mean().sqrt() < 1.4


def test_a_small_inner_sample_brackets_the_truth_and_says_so():
    gain = expected_information_gain(standard_normal(2), linear, tensor([30]), samples=Samples(64, 64))
    assert gain.lower <= math.log(64) < math.log(901) < gain.upper
    assert not gain.converged
    assert abs(gain.value - math.log(901)) < 2 * gain.stderr


def test_a_gain_out_of_reach_comes_with_a_warning(monkeypatch):
    monkeypatch.setattr("phidro.design.estimators.estimate._ENOUGH_FOR_BIAS", 2**23)
    bits = Independent(Bernoulli(tensor([0.5] * 30)), 1)
    with pytest.warns(UnresolvedWarning, match="bounds still disagree"):
        gain = expected_information_gain(bits, linear, tensor([20]))
    assert gain.lower < 30 * math.log(2) < gain.upper


class SampleOnly(Distribution):
    """A standard normal with no density, inverse CDF, reparameterisation or declared support."""

    def __init__(self):
        super().__init__(event_shape=torch.Size([1]), validate_args=False)

    def sample(self, sample_shape=()):
        return torch.randn(*sample_shape, 1, dtype=torch.float64)


class HalfOfNormal(Normal):
    """Inherits an inverse CDF that is no longer its own."""

    def sample(self, sample_shape=()):
        return super().sample(sample_shape).abs()

    def log_prob(self, value):
        return (super().log_prob(value) + math.log(2)).where(value >= 0, -torch.inf)


def beta_binomial_gain():
    noise = integrate.fixed_quad(lambda p: stats.beta.pdf(p, 2, 3) * stats.binom(20, p).entropy(), 0, 1, n=40)[0]
    return stats.betabinom(20, 2, 3).entropy() - noise


def uniform_noise_gain():
    return integrate.quad(lambda y: special.entr(stats.norm.cdf(y + 0.5) - stats.norm.cdf(y - 0.5)), -9, 9)[0]


def thinning_gain():
    """The counted and the missed are independent Poisson variables."""
    return stats.poisson(10).entropy() - stats.poisson(5).entropy()


def noisy(scale, transform=lambda x: x, family=Normal):
    return lambda theta, _: family(transform(theta[..., 0]), scale)


OTHER_MODELS = {
    "eleven nats in five dimensions": (standard_normal(5), lambda t, d: linear(t, 10 * d), 2.5 * math.log(101)),
    "two narrow modes": (standard_normal(1), noisy(0.002, torch.abs), math.log(250)),
    "heavy tails": (Cauchy(tensor([0]), 1.0), noisy(0.01), math.log(4 * math.pi) - normal_entropy(0.01)),
    "kinked noise": (standard_normal(1), noisy(1e-3, family=Laplace), normal_entropy(1) - 1 - math.log(2e-3)),
    "bounded noise": (standard_normal(1), lambda t, d: Uniform(t[..., 0] - 0.5, t[..., 0] + 0.5), uniform_noise_gain()),
    "beta prior": (Beta(tensor(2), tensor(3)), lambda t, d: Binomial(20, t[..., 0]), beta_binomial_gain()),
    "simplex": (Dirichlet(tensor([1, 1, 1])), lambda t, d: Categorical(t), math.log(3) - 5 / 6),
    "counting prior": (Poisson(tensor([4])), noisy(0.03), stats.poisson(4).entropy()),
    "unknown population": (Poisson(tensor([10])), lambda t, d: Binomial(t[..., 0], d[..., 0] / 2), thinning_gain()),
    "three hypotheses": (Categorical(tensor([1, 1, 2])), lambda t, d: linear(t, 30 * d), 1.5 * math.log(2)),
    "no density": (SampleOnly(), linear, math.log(2) / 2),
    "subclass": (HalfOfNormal(tensor([0]), 1.0), noisy(1e-3), math.log(500)),
    "useless experiment": (standard_normal(1), lambda t, d: Normal(d[..., 0], 1.0), 0.0),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_defaults_are_right_for_other_priors_and_likelihoods(name):
    prior, likelihood, truth = OTHER_MODELS[name]
    gain = expected_information_gain(prior, likelihood, ONE)
    assert gain.value == pytest.approx(truth, abs=0.02)
    assert gain.converged


def test_float32_stays_float32_at_nine_nats():
    gain = expected_information_gain(Normal(0.0, 1.0), linear, torch.tensor([1e4]))
    assert gain.value.dtype == gain.stderr.dtype == torch.float32
    assert gain.value == pytest.approx(math.log(1e4), abs=0.02)


def test_units_do_not_matter():
    prior = Normal(tensor([1e3]), 1e-4)
    variance = expected_posterior_variance(prior, lambda t, d: Normal(1e9 * t[..., 0], 1e5), ONE)
    assert variance.value.item() == pytest.approx(0.5e-8, rel=0.02)


def test_each_design_of_a_batch_is_refined_as_it_needs():
    designs = tensor([[[0.0], [1.0]], [[300.0], [3.0]]])
    gain = expected_information_gain(standard_normal(1), linear, designs)
    torch.testing.assert_close(gain.value, designs[..., 0].square().log1p() / 2, atol=0.02, rtol=0)


def test_the_seed_decides_the_result_and_global_state_is_left_alone():
    state = torch.get_rng_state()
    first, again, other = (expected_information_gain(SampleOnly(), linear, ONE, seed=seed).value for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def sum_of_two(theta, design):
    return Normal(design[..., 0] * theta[..., 0] + 3 * theta[..., 1], 1.0)


CORRELATED = MultivariateNormal(tensor([1, 2]), tensor([[1, 0.5], [0.5, 1]]))


@pytest.mark.parametrize(
    ("prior", "likelihood", "target", "ratio"),
    [
        (standard_normal(2), sum_of_two, [0], 1.1),
        (standard_normal(2), sum_of_two, [-1], 5.5),
        (CORRELATED, sum_of_two, [0], 14 / 7.75),
        (TransformedDistribution(CORRELATED, ExpTransform()), lambda t, d: sum_of_two(t.log(), d), [1], 14 / 1.75),
    ],
)
def test_gain_about_a_target_is_half_the_log_ratio_of_outcome_variances(prior, likelihood, target, ratio):
    gain = expected_information_gain(prior, likelihood, ONE, target=target)
    assert gain.value == pytest.approx(math.log(ratio) / 2, abs=0.01)


def test_a_bounded_nuisance_that_the_outcome_pins_down_adds_nothing():
    prior = Uniform(tensor([0, 5]), tensor([1, 7]))
    gain = expected_information_gain(
        prior, lambda t, d: Independent(Normal(t, tensor([1e6, 1e-4])), 1), ONE, target=[0]
    )
    assert gain.value == pytest.approx(0, abs=0.01)
    assert gain.converged


class NoReparameterisation(Distribution):
    def __init__(self, loc):
        self.normal = Normal(loc, 1.0)
        super().__init__(loc.shape, validate_args=False)

    def sample(self, sample_shape=()):
        return self.normal.sample(sample_shape)

    def log_prob(self, value):
        return self.normal.log_prob(value)


@pytest.mark.parametrize(
    ("model", "point", "options", "slope", "error"),
    [
        (PROBLEMS["death_process_dad"], 0.5, {}, 0.583, 0.003),
        ((standard_normal(1), linear), 1, {}, 0.5, 0.01),
        ((standard_normal(1), linear), 500, {}, 1 / 500, 1e-4),  # through the proposal
        ((standard_normal(1), lambda t, d: NoReparameterisation((t * d)[..., 0])), 1, {}, 0.5, 0.05),
        ((standard_normal(2), sum_of_two), 1, {"target": [0]}, 1 / 11, 0.02),
    ],
)
def test_gradients_match_the_true_slope(model, point, options, slope, error):
    design = tensor([point]).requires_grad_()
    expected_information_gain(*model, design, **options).value.backward()
    assert design.grad.item() == pytest.approx(slope, abs=error)


def test_each_variance_has_its_own_gradient():
    design = tensor([[1, 2], [3, 0.5]]).requires_grad_()
    variance = expected_posterior_variance(standard_normal(2), linear, design).value
    (variance @ tensor([1, 10])).sum().backward()
    torch.testing.assert_close(design.grad, -2 * design / (1 + design**2) ** 2 * tensor([1, 10]), rtol=0.05, atol=0.02)


def test_sampled_counts_have_the_gradient_of_the_exact_sum():
    slopes = []
    for samples in (Samples(256, 256, 4), Samples(128, 128, 256)):  # 51^2 outcomes are summed, then sampled
        design = tensor([0.3, 0.6]).requires_grad_()
        expected_information_gain(*PROBLEMS["death_process_dad"], design, samples=samples).value.backward()
        slopes.append(design.grad)
    torch.testing.assert_close(*slopes, atol=0.05, rtol=0)
    assert slopes[0].min() > 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("point", [1.0, 300.0])
def test_a_gpu_gives_the_gain_on_the_device(point, device):
    gain = expected_information_gain(Normal(tensor([0]).to(device), 1.0), linear, tensor([point]).to(device))
    assert gain.value.device.type == device
    assert gain.value.item() == pytest.approx(math.log1p(point**2) / 2, abs=0.02)
