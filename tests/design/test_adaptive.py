import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from scipy import stats
from torch.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Exponential,
    Geometric,
    Independent,
    Normal,
    Poisson,
    Uniform,
)

from phidro.design import (
    AdaptiveDesign,
    Censored,
    GreedyPolicy,
    Particles,
    UnresolvedWarning,
    evaluate_policy,
    expected_information_gain,
    expected_posterior_variance,
    fixed_policy,
    random_policy,
)
from phidro.design.model.likelihood import DesignModel
from phidro.design.sequential.evaluation import _contrast, played
from phidro.seeding import seeded
from tests.design.problems import PROBLEMS, linear, standard_normal, tensor

DEATH, LOCATION = PROBLEMS["death_process_dad"], PROBLEMS["location_finding_1"]


def projection(theta, design):
    return Normal((theta * design).sum(-1), 0.01)


def test_the_posterior_follows_a_long_sharp_experiment_without_collapsing():
    with seeded(0):
        designs = torch.randn(40, 3, dtype=torch.float64)
        outcomes = projection(tensor([3, -1, 0.5]), designs).sample()
    experiment = AdaptiveDesign(standard_normal(3), projection, candidates=designs, particles=2048)
    for design, outcome in zip(designs, outcomes, strict=True):
        experiment.tell(design, outcome)
    covariance = (torch.eye(3) + 1e4 * designs.mT @ designs).inverse()
    mean, posterior = 1e4 * covariance @ designs.mT @ outcomes, experiment.posterior
    assert ((posterior.mean - mean).abs() < 0.2 * covariance.diag().sqrt()).all()
    torch.testing.assert_close(posterior.variance, covariance.diag(), rtol=0.2, atol=0)
    assert len(posterior.atoms.unique(dim=0)) > 0.9 * 2048


def test_a_bounded_float32_prior_gives_the_conjugate_posterior():
    experiment = AdaptiveDesign(Beta(2.0, 3.0), lambda t, n: Binomial(n[..., 0], t[..., 0]), candidates=[[1000]])
    experiment.tell([1000], 990)
    truth = stats.beta(992, 13)
    assert experiment.posterior.mean.dtype == torch.float32
    assert experiment.posterior.mean.item() == pytest.approx(truth.mean(), abs=0.1 * truth.std())
    assert experiment.posterior.variance.item() == pytest.approx(truth.var(), rel=0.15)


def test_both_modes_keep_their_share():
    experiment = AdaptiveDesign(Normal(tensor([0.5]), 1.0), lambda t, d: Normal(t[..., 0].abs(), 1e-3), [[0], [1]])
    for _ in range(5):
        experiment.tell([0], 1.0)
    assert (1 + experiment.posterior.mean.item()) / 2 == pytest.approx(1 / (1 + math.exp(-1)), abs=0.04)


def size_or_value(theta, design):
    return Normal(theta[..., 0].abs().lerp(theta[..., 0], design[..., 0]), design[..., 1])


def test_a_mode_that_held_no_particle_is_found_when_an_outcome_calls_for_it():
    experiment = AdaptiveDesign(standard_normal(1), size_or_value, candidates=[[0, 1.0]], particles=256)
    experiment.tell([1, 0.3], 1.0)
    experiment.tell([0, 1e-3], 1.0)
    assert experiment.posterior.atoms.min() > 0  # the odds on -1 are e^-22
    experiment.tell([1, 0.01], -1.0)
    assert experiment.posterior.mean.item() == pytest.approx(-1, abs=3e-4)
    assert experiment.posterior.variance.item() == pytest.approx(1e-6, rel=0.3)


def test_outcomes_that_contradict_each_other_get_their_posterior_and_one_round_of_new_starts(monkeypatch):
    experiment = AdaptiveDesign(standard_normal(1), linear, candidates=[[1.0]], particles=256)
    experiment.tell([10], [8.0])
    experiment.tell([10], [-8.0])
    monkeypatch.setattr("phidro.design.sequential.smc._RESTARTS", [None])  # which would fail
    experiment.tell([10], [0.0])
    assert experiment.posterior.mean.item() == pytest.approx(0, abs=0.02)
    assert experiment.posterior.variance.item() == pytest.approx(1 / 301, rel=0.3)


def test_an_outcome_that_rules_out_nearly_every_particle_leaves_a_full_posterior():
    experiment = AdaptiveDesign(
        standard_normal(1), lambda t, d: Uniform(t[..., 0] - 1e-3, t[..., 0] + 1e-3), [[0], [1]]
    )
    experiment.tell([0], 2.0)
    assert experiment.posterior.mean.item() == pytest.approx(2, abs=1e-4)
    assert experiment.posterior.variance.item() == pytest.approx(1e-6 / 3, rel=0.15)
    assert len(experiment.posterior.atoms.unique()) > 0.9 * 4096


def test_a_prior_on_too_many_values_to_list_is_rejuvenated():
    bits = Independent(Bernoulli(tensor([0.5] * 20)), 1)
    experiment = AdaptiveDesign(bits, linear, candidates=[[2]], particles=1024)
    experiment.tell([2], [2.0] * 20)
    assert experiment.posterior.mean.mean() == pytest.approx(1 / (1 + math.exp(-2)), abs=0.02)


def test_greedy_questions_about_a_finite_prior_are_a_binary_search():
    def below(theta, threshold):
        return Bernoulli((theta[..., 0] < threshold[..., 0]).double())

    experiment = AdaptiveDesign(Categorical(torch.ones(16)), below, candidates=torch.arange(17).unsqueeze(-1))
    for _ in range(4):
        question = experiment.ask()
        experiment.tell(question, question > 11)
    assert [design.item() for design, _ in experiment.history] == [8, 12, 10, 11]
    assert experiment.posterior.mean.item() == pytest.approx(11)


@pytest.mark.parametrize(
    ("model", "design", "outcome", "message"),
    [
        (DEATH, [1], [51], "51.0.* is impossible"),
        (DEATH, [1], [2.5], "is impossible"),
        (DEATH, [0], [3], "is impossible"),
        (DEATH, [1], [3, 4], "outcome has shape"),
        (DEATH, [1, 2], [3], "design has shape"),
        (DEATH, [1], [torch.nan], "not finite"),
        ((standard_normal(1), linear), [1], [1e6], "all but impossible"),
    ],
)
def test_a_bad_observation_is_named_and_not_recorded(model, design, outcome, message):
    experiment = AdaptiveDesign(*model, [[0], [5]], particles=64)
    with pytest.raises(ValueError, match=message):
        experiment.tell(design, outcome)
    assert experiment.history == ()


def test_a_greedy_design_depends_on_the_history_alone():
    fresh, used = (GreedyPolicy(*DEATH, [[0.1], [10]]) for _ in range(2))
    history = [([1.0], [5]), ([4.0], [20])]
    used([([1.0], [5]), ([2.0], [30]), ([2.0], [31])])
    assert torch.equal(fresh(history), used(history))
    assert fresh([([1.0], [48])]) < 1 < 5 < fresh([([1.0], [5])])  # fast deaths call for an early look


COUNTS, TIMES = torch.arange(200).double(), torch.cat([(torch.arange(200).double() + 0.5) / 200, tensor([1])])


@pytest.mark.parametrize(
    ("family", "usual", "outcomes", "widths"),
    [
        (Poisson, 0, COUNTS, 1),
        (lambda rate: Geometric(1 / (1 + rate)), 0, COUNTS, 1),
        (lambda rate: Bernoulli(rate / (1 + rate)), 0, COUNTS[:2], 1),
        (lambda rate: Censored(Exponential(rate), high=1), 1, TIMES, (TIMES == 1) + (TIMES < 1) / 200),
    ],
)
def test_greedy_designs_heed_the_rare_outcomes_that_carry_the_information(family, usual, outcomes, widths):
    def likelihood(theta, design):  # about one outcome in a hundred is an event, whatever the design
        return family(0.01 * (design * theta - design**2 / 2)[..., 0].exp())

    def exact(design):
        mass = likelihood(theta, design).log_prob(outcomes[:, None]).exp() + 1e-300
        return ((mass * (mass / (mass @ weights)[:, None]).log()) @ weights * widths).sum()

    theta = torch.linspace(-6, 6, 241).double()[:, None]
    weights, best = (-theta[:, 0].square() / 2).softmax(0), tensor([2.25])
    for seed in range(4):
        policy = GreedyPolicy(standard_normal(1), likelihood, [[0], [4]], seed=seed)
        assert exact(policy([([0], usual)])) > 0.9 * exact(best)


def test_telling_an_outcome_does_not_check_the_earlier_ones_again(monkeypatch):
    experiment = AdaptiveDesign(standard_normal(1), linear, [[0], [1]], particles=64)
    for _ in range(20):
        experiment.tell([0.1], [0.0])
    check = Mock(wraps=experiment.policy.observation)
    monkeypatch.setattr(experiment.policy, "observation", check)
    experiment.tell([0.1], [0.0])
    assert check.call_count <= 2


def test_a_fixed_policy_gathers_the_static_gain():
    total = evaluate_policy(*DEATH, fixed_policy(tensor([[0.5], [2.0]])), 2)
    assert total.value == pytest.approx(1.5945, abs=0.03)
    assert total.converged


def test_two_greedy_steps_on_the_death_process_beat_any_fixed_pair():
    """benchmarks/design_policies.py runs all four steps."""
    times = torch.logspace(math.log10(0.3), math.log10(30), 41, dtype=torch.float64).unsqueeze(-1)
    total = evaluate_policy(*DEATH, GreedyPolicy(*DEATH, candidates=times), 2, rollouts=1024, contrasts=2048)
    assert total.value == pytest.approx(1.7581, abs=0.02)


def test_too_few_contrasts_bracket_the_truth_and_say_so():
    total = evaluate_policy(standard_normal(2), linear, fixed_policy(tensor([[9]] * 3)), 3, rollouts=128, contrasts=31)
    assert total.lower <= math.log(32) < math.log(244) < total.upper
    assert not total.converged


def test_dropping_hopeless_rivals_leaves_the_bounds_as_they_were():
    model = DesignModel(*LOCATION)
    with seeded(0):
        truth, rivals = model.prior.sample(), model.prior.sample(5000)
        [history] = played(model, random_policy(standard_normal(2)), truth[None], 20)
    fits = sum(LOCATION[1](torch.cat([truth[None], rivals]), d).log_prob(y) for d, y in history)
    evidence = fits.logsumexp(0) - math.log(5001)
    lower, gap = _contrast(model, history, truth, rivals)
    assert (fits < fits.max() - 30).double().mean() > 0.5
    assert lower == pytest.approx((fits.softmax(0) @ fits - evidence).item(), abs=1e-4)
    assert gap == pytest.approx((evidence - fits[1:].logsumexp(0)).item() + math.log(5000), abs=1e-4)


def test_greedy_sensors_beat_random_ones_which_match_their_table():
    """benchmarks/design_policies.py runs thirty steps."""
    state = torch.get_rng_state()
    random = evaluate_policy(*LOCATION, random_policy(standard_normal(2)), 10, rollouts=160, contrasts=10_000)
    greedy = evaluate_policy(*LOCATION, GreedyPolicy(*LOCATION, [[-4, -4], [4, 4]]), 10, rollouts=4, contrasts=50_000)
    assert random.value == pytest.approx(4.795, abs=3 * random.stderr.item())
    assert random.stderr < 0.2
    assert greedy.lower > random.upper + 1
    assert torch.equal(state, torch.get_rng_state())


def test_a_gain_beyond_what_the_particles_resolve_is_flagged():
    def likelihood(theta, design):
        return Independent(Normal(theta, design), 1)

    experiment = AdaptiveDesign(standard_normal(6), likelihood, candidates=[[1.0]], particles=512)
    experiment.tell([1.0], [0.0] * 6)  # leaves N(0, I / 2)
    with pytest.warns(UnresolvedWarning):
        gain = expected_information_gain(experiment.posterior, likelihood, [0.1])
    assert not gain.converged
    assert gain.lower < 3 * math.log(1 + 0.5 / 0.01) < gain.upper


def test_a_faulty_criterion_is_refused_before_any_experiment():
    about_one = partial(expected_information_gain, target=[2])
    with pytest.raises(ValueError, match="distinct indices"):
        AdaptiveDesign(standard_normal(2), projection, candidates=[[1.0, 0.0]], criterion=about_one)


@pytest.mark.parametrize("seed", range(3))
def test_rare_hypotheses_count_in_the_expected_variance(seed):
    # Each pair of atoms is told from the other pair, and not at all within itself.
    prior = Particles([[0.0], [1.0], [1000.0], [1100.0]], [0.49995, 0.49995, 5e-5, 5e-5])
    variance = expected_posterior_variance(
        prior, lambda t, d: Normal(d[..., 0] * (t[..., 0] > 9), 1.0), [99.0], seed=seed
    )
    assert variance.value.item() == pytest.approx(0.9999 * 0.25 + 1e-4 * 2500, rel=0.03)


def test_a_likelihood_that_reduces_over_every_axis_is_refused_but_one_that_ignores_theta_is_not():
    with pytest.raises(ValueError, match="dim=-1"):
        expected_information_gain(standard_normal(2), lambda theta, d: Normal(theta.mean() * d[..., 0], 1.0), [1.0])
    gain = expected_information_gain(standard_normal(2), lambda theta, d: Normal(d[..., 0], 1.0), [1.0])
    assert gain.value.item() == pytest.approx(0, abs=1e-9)


def test_asking_warns_only_if_the_particles_cannot_resolve_the_gain(recwarn):
    def after_a_vague_outcome(slope):
        experiment = AdaptiveDesign(standard_normal(3), linear, candidates=[[slope]], particles=256)
        experiment.tell([0.01], [0.0] * 3)
        return experiment

    after_a_vague_outcome(0.5).ask()
    assert not recwarn.list
    with pytest.warns(UnresolvedWarning, match="give more particles"):
        after_a_vague_outcome(100.0).ask()


def test_a_policy_is_not_judged_as_if_a_sample_were_the_whole_prior():
    atoms = torch.randn(256, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with pytest.warns(UnresolvedWarning):
        total = evaluate_policy(Particles(atoms, sampled=True), linear, fixed_policy(tensor([[100.0]])), 1, rollouts=64)
    assert total.lower < math.log1p(100**2) < total.upper
