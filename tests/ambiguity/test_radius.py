import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats
import torch

from benchmarks import radius_coverage as benchmark
from phidro import CoverDistribution, CoverValue, DecayingRadius, Divergence, PaperSchedule, worst_case
from phidro.ambiguity import as_radius_rule, coverage
from phidro.ambiguity.radius import ConstantRadius
from phidro.divergences import as_divergence


def radius_of(spec, divergence="chi2", step=1, samples=None, contexts=30):
    return as_radius_rule(spec)(as_divergence(divergence), step=step, samples=samples, contexts=contexts)


@dataclass
class Triangular(Divergence):
    """A user's divergence, and not hashable. phi''(1) = 1."""

    def phi(self, t):
        return (t - 1) ** 2 / (t + 1)

    def conjugate(self, s):
        return torch.where(s < -3, -1.0, 4 - s - 4 * (1 - s).sqrt())


@pytest.mark.parametrize(
    ("spec", "rule"),
    [
        (0.5, ConstantRadius(0.5)),
        (np.float32(2), ConstantRadius(2)),
        ("1e-3", ConstantRadius(0.001)),
        ("schedule", PaperSchedule()),
        ("value:0.9", CoverValue(0.9)),
        ("distribution:0.95", CoverDistribution(0.95)),
        ("decay:2.71", DecayingRadius(2.71)),
        (CoverValue(samples=7), CoverValue(0.95, 7)),
    ],
)
def test_numbers_and_names_become_rules(spec, rule):
    assert as_radius_rule(spec) == rule


@pytest.mark.parametrize("spec", ["auto", "value", "value:high", "schedule:2", None, True, [0.5], PaperSchedule])
def test_an_unknown_rule_lists_the_choices(spec):
    with pytest.raises(ValueError, match=r"'schedule', 'value:LEVEL' or 'distribution:LEVEL'.*'decay:SCALE'"):
        as_radius_rule(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [(-1, ">= 0"), (math.nan, ">= 0"), ("value:95", "level"), ("distribution:0.05", "level"), ("decay:-1", "scale")],
)
def test_a_bad_setting_is_refused_at_once(spec, message):
    with pytest.raises(ValueError, match=message):
        as_radius_rule(spec)


def test_a_decaying_radius_follows_the_samples_or_else_the_step():
    assert radius_of("decay:2", step=50, samples=10) == 0.2
    assert radius_of("decay:2", step=50) == 0.04
    assert radius_of(0.3, step=50) == 0.3


@pytest.mark.parametrize(("divergence", "radius"), [("tv", 2 - 3**0.5), ("chi2", 7 - 48**0.5), ("kl", 3.5 - 12**0.5)])
def test_the_schedule_inverts_gamma(divergence, radius):
    assert radius_of("schedule", divergence, step=3) == pytest.approx(radius, rel=1e-9)


@pytest.mark.parametrize("divergence", ["chi2", "hellinger", "neyman_chi2", "cressie_read:1.5"])
def test_the_value_rule_tends_to_the_normal_confidence_bound(divergence):
    values = torch.from_numpy(np.random.default_rng(0).normal(size=100_000))
    margin = values.mean() - worst_case(values, divergence, radius_of("value:0.9", divergence, samples=100_000)).value
    assert margin.item() == pytest.approx(scipy.stats.norm.ppf(0.9) * scipy.stats.sem(values.numpy()), rel=1e-3)


def test_the_neyman_ball_is_the_acceptance_region_of_pearsons_test():
    truth, divergence = coverage.uneven_contexts(6), as_divergence("neyman_chi2")
    counts = np.random.default_rng(0).multinomial(200, truth, 500)
    distances = divergence.between(torch.from_numpy(truth), torch.from_numpy(counts / 200))
    inside = distances <= radius_of("distribution:0.9", divergence, samples=200, contexts=6)
    assert inside.tolist() == (scipy.stats.chisquare(counts, 200 * truth, axis=1).pvalue >= 0.1).tolist()


@pytest.mark.parametrize("samples", [5, 40, 1000])
@pytest.mark.parametrize("probability", [0.5, 0.02])
def test_the_tv_rule_covers_a_coin_at_any_size(samples, probability):
    heads, radius = np.arange(samples + 1), radius_of("distribution:0.95", "tv", samples=samples, contexts=2)
    covered = 2 * abs(heads / samples - probability) <= radius
    assert scipy.stats.binom.pmf(heads, samples, probability) @ covered >= 0.95
    assert radius == pytest.approx(math.sqrt(2 * math.log(40) / samples))


def test_the_tv_rule_handles_one_context_and_thousands():
    assert radius_of("distribution:0.95", "tv", samples=9, contexts=1) == 0
    assert radius_of("distribution:0.95", "tv", samples=9, contexts=5000) == 2


def test_simulated_coverage_matches_the_exact_binomial():
    heads, chi2 = np.arange(1, 30), as_divergence("chi2")
    shares = heads / 30
    exact = scipy.stats.binom.pmf(heads, 30, 0.2) @ ((0.2 - shares) ** 2 / (shares * (1 - shares)) <= 0.05)
    simulated = coverage.distribution_coverage(chi2, 0.05, 30, np.array([0.2, 0.8]), 20_000)
    assert simulated == pytest.approx(exact, abs=0.01)


def test_simulated_coverage_of_the_value_matches_students_t():
    # At this radius no weight reaches 0, so the worst case is mean - sqrt(radius * variance).
    simulated = coverage.value_coverage(as_divergence("chi2"), 0.1, 10, benchmark.VALUES["normal"], 20_000)
    assert simulated == pytest.approx(scipy.stats.t.cdf(math.sqrt(0.1 * 9), 9), abs=0.01)


@pytest.mark.parametrize("name", benchmark.SMOOTH)
def test_rules_deliver_on_fresh_draws_where_they_are_accepted(name):
    divergence = as_divergence(name)
    n = coverage.samples_to_cover_value(divergence, 0.95)
    assert 0.935 < benchmark.value_covered(name, n, "long tail") < 0.96
    assert radius_of("value:0.95", name, samples=n) > 0
    with pytest.raises(ValueError, match=f"needs {n} samples"):
        radius_of("value:0.95", name, samples=n - 1)
    n = coverage.samples_to_cover_distribution(divergence, 30, 0.95)
    assert 0.935 < benchmark.distribution_covered(name, n, "uneven") < 0.96
    assert radius_of("distribution:0.95", name, samples=n) > 0


def test_the_distribution_rule_is_refused_where_it_covers_a_quarter_of_the_time():
    assert benchmark.distribution_covered("chi2", 100, "equal") < 0.3
    with pytest.raises(ValueError, match=r"100 samples on 30 contexts.*divergence='tv'"):
        radius_of("distribution:0.95", samples=100)


@pytest.mark.parametrize(("divergence", "advice"), [("chi2", "decay:2.71"), ("kl", "decay:1.35")])
def test_five_observations_are_told_what_to_use_instead(divergence, advice):
    with pytest.raises(ValueError, match=f"from 5 samples.*radius='{advice}'.*'distribution:0.95'"):
        radius_of("value:0.95", divergence, samples=5)
    late = radius_of("value:0.95", divergence, samples=5000)
    assert radius_of(advice, divergence, samples=5000) == pytest.approx(late, rel=5e-3)


@pytest.mark.parametrize(("spec", "divergence"), [("value:0.95", "tv"), ("distribution:0.9999", "kl")])
def test_a_rule_that_cannot_be_checked_names_one_that_holds(spec, divergence):
    with pytest.raises(ValueError, match="divergence='tv' with radius='distribution:"):
        radius_of(spec, divergence, samples=10**6)


@pytest.mark.parametrize("rule", [CoverValue, CoverDistribution])
def test_a_reference_given_outright_needs_a_sample_size(rule):
    with pytest.raises(ValueError, match="samples=n"):
        radius_of(rule())
    assert radius_of(rule(samples=50_000), samples=3) == radius_of(rule(), samples=50_000)


def test_a_users_divergence_gets_a_confidence_radius_but_no_schedule():
    radius = radius_of("distribution:0.9", Triangular(), samples=10_000, contexts=3)
    assert radius == pytest.approx(-math.log(0.1) / 10_000)  # χ² with two degrees of freedom is exponential
    with pytest.raises(ValueError, match="Triangular"):
        radius_of("schedule", Triangular())
