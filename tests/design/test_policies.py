"""The evaluator past the prior's reach, batches of rollouts, planning and training, where the answers are known."""

import itertools
import math
import warnings
from functools import cache

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Independent, Normal, Uniform

from phidro.design import (
    GreedyPolicy,
    LookaheadPolicy,
    evaluate_policy,
    expected_posterior_variance,
    fixed_policy,
    train_policy,
)
from phidro.design.model.censored import Sliding
from phidro.design.model.likelihood import DesignModel
from phidro.design.networks.training_bound import contrastive_gain
from phidro.design.sequential.evaluation import played
from phidro.design.sequential.rollouts import roll_out
from phidro.seeding import seeded
from tests.design.problems import PROBLEMS, linear, standard_normal, tensor

DEATH = PROBLEMS["death_process_dad"]


def test_twenty_five_nats_are_resolved():
    total = evaluate_policy(standard_normal(5), linear, fixed_policy(tensor([[90.0]] * 3)), 3, rollouts=64)
    assert total.converged
    assert total.upper - total.lower < 0.02
    assert total.value == pytest.approx(2.5 * math.log1p(3 * 90**2), abs=3 * total.stderr.item())
    assert total.stderr < 0.3


def test_both_of_two_narrow_modes_are_found():
    def likelihood(theta, design):
        return Normal(theta[..., 0].abs(), design[..., 0])

    total = evaluate_policy(standard_normal(1), likelihood, lambda history: tensor([1e-6]), 1, rollouts=64)
    assert total.converged
    assert total.value == pytest.approx(math.log(1e6 / 2), abs=0.1)


@pytest.mark.parametrize("options", [{}, {"criterion": expected_posterior_variance}])
def test_each_rollout_of_a_batch_gets_the_design_of_its_own_history(options):
    policy = GreedyPolicy(*DEATH, [[0.1], [10]], **options)
    with seeded(0):
        histories = played(DesignModel(*DEATH), policy, tensor([[0.2], [3.0], [1.0], [3.0]]), 3)
    for history in histories:
        assert history[-1].design.item() == pytest.approx(policy(history[:-1]).item(), rel=0.25)
    assert histories[0][-1].design > 4 * histories[1][-1].design


# Theta is three fair bits. One can ask for a bit, which is misheard at times, or for their majority, which is not.
BITS = tensor(list(itertools.product([0, 1], repeat=3)))
ANSWERS = torch.cat([0.02 + 0.96 * BITS, (BITS.sum(-1, keepdim=True) > 1).double()], -1).clamp(1e-9, 1 - 1e-9)
QUESTIONS, EIGHT = torch.eye(4, dtype=torch.float64), Categorical(tensor([1] * 8))


def question(theta, weights):
    """A mixture of questions teaches no more than the best of them, so the four are all that need be tried."""
    weights = weights + 1e-12
    return Bernoulli((ANSWERS[theta[..., 0].long()] * weights).sum(-1) / weights.sum(-1))


def exact_gain(choices, history=()):
    """Sum over every history of three steps, taking the best of the choices at each."""
    mass = math.prod((question(torch.arange(8)[:, None], d).log_prob(y).exp() for d, y in history), start=1 / 8)
    if len(history) == 3:
        return (mass * (8 * mass / mass.sum()).log()).sum().item()
    return max(sum(exact_gain(choices, (*history, (d, y))) for y in tensor([0, 1])) for d in choices(history))


@cache
def optimum():
    return exact_gain(lambda history: QUESTIONS)


def test_planning_reaches_the_optimum_that_greedy_questions_miss():
    greedy = GreedyPolicy(EIGHT, question, candidates=QUESTIONS)
    planner = LookaheadPolicy(EIGHT, question, steps=3, candidates=QUESTIONS)
    assert exact_gain(lambda history: [greedy(history)]) < optimum() - 0.1
    assert exact_gain(lambda history: [planner(history)]) == pytest.approx(optimum(), abs=0.02)
    assert evaluate_policy(EIGHT, question, planner, 3).value == pytest.approx(optimum(), abs=0.03)


def test_training_reaches_that_optimum_too():
    """Asking for each bit in turn is 0.05 short. If the first two answers differ, the majority tells the third.

    Asking in turn is a local optimum, which about half of the seeds leave.
    """
    network = train_policy(EIGHT, question, tensor([[0] * 4, [1] * 4]), 3, iterations=3000, contrasts=31, seed=3)
    assert exact_gain(lambda history: [network(history)]) == pytest.approx(optimum(), abs=0.02)


def direction(theta, angle):
    return Normal(theta[..., 0] * angle[..., 0].cos() + theta[..., 1] * angle[..., 0].sin(), 0.4)


def test_three_directions_are_spread_evenly_where_greedy_ones_are_square():
    def shortfall(policy):
        with seeded(0):
            histories = played(DesignModel(*problem[:2]), policy, standard_normal(2).sample((8,)), 3)
        angles = torch.stack([torch.cat([design for design, _ in history]) for history in histories])
        rows = torch.stack([angles.cos(), angles.sin()], -1) / 0.4
        return math.log1p(1.5 / 0.4**2) - (torch.eye(2) + rows.mT @ rows).logdet().mean().item() / 2

    problem = standard_normal(2), direction, tensor([[0], [2 * math.pi]])
    assert shortfall(GreedyPolicy(*problem)) > 0.03
    assert shortfall(LookaheadPolicy(*problem, steps=3)) < 0.02
    assert shortfall(train_policy(*problem, 3, iterations=200)) < 0.02


def test_the_gradient_through_discrete_outcomes_is_that_of_the_exact_gain():
    def policy(share):
        def decide(history):
            seen = history[-1][1][..., None] if history else 0.5 * torch.ones(rollouts, 1)
            return (1 - share * seen) * QUESTIONS[len(history)] + share * seen * QUESTIONS[3]

        return decide

    rollouts = 1
    low, high = (exact_gain(lambda history, s=s: [policy(s)(history).flatten()]) for s in (0.899, 0.901))
    model, share, rollouts = DesignModel(EIGHT, question), tensor(0.9).requires_grad_(), 8 * 8192
    with seeded(0):
        history = roll_out(model, policy(share), torch.arange(rollouts)[:, None] % 8, 3)
    gain = contrastive_gain(model, history, torch.arange(8)[:, None].expand(rollouts, -1, -1), torch.zeros(8).double())
    assert gain.item() == pytest.approx((low + high) / 2, abs=0.01)
    assert torch.autograd.grad(gain, share)[0].item() == pytest.approx((high - low) / 0.002, rel=0.05)


def test_the_gradient_through_censored_outcomes_is_that_of_the_exact_gain():
    def reading(theta, design):
        return Sliding(Normal(theta[..., 0] * design[..., 0], 0.5 + design[..., 0] / 4), 0.2, 1.5)

    def exact(dose):
        y = torch.cat([tensor([0.2, 1.5]), 0.2 + 1.3 * (torch.arange(2000).double() + 0.5) / 2000])
        log_mass = reading(tensor([[[0]], [[1]]]), tensor([dose])).log_prob(y)
        widths = torch.cat([tensor([1, 1]), torch.full((2000,), 1.3 / 2000)])
        return ((log_mass.exp() * (log_mass - log_mass.exp().mean(0).log())).mean(0) @ widths).item()

    model, dose, n = DesignModel(Bernoulli(tensor(0.5)), reading), tensor(1.2).requires_grad_(), 2**17
    truths = (torch.arange(n)[:, None] % 2).double()
    with seeded(0):
        history = roll_out(model, lambda history: dose.expand(n, 1), truths, 1)
    gain = contrastive_gain(model, history, torch.stack([truths, 1 - truths], 1), torch.zeros(2).double())
    assert torch.autograd.grad(gain, dose)[0].item() == pytest.approx((exact(1.21) - exact(1.19)) / 0.02, rel=0.03)


def test_bounded_noise_that_loses_the_particles_still_gets_a_lower_bound():
    def box(theta, design):
        return Independent(Uniform(theta * design - 0.05, theta * design + 0.05, validate_args=False), 1)

    with warnings.catch_warnings(action="ignore"):
        total = evaluate_policy(standard_normal(3), box, fixed_policy(tensor([[1, 1, 1]])), 1, rollouts=16)
    assert total.lower.item() == pytest.approx(3 * math.log((2 * math.pi * math.e) ** 0.5 / 0.1), abs=1)


def test_a_rollout_that_outruns_the_particles_does_not_end_the_others(monkeypatch):
    monkeypatch.setattr("phidro.design.sequential.smc._MAX_STAGES", 2)
    policy = GreedyPolicy(standard_normal(1), linear, candidates=[[1e4]])
    with pytest.raises(ValueError, match="all but impossible"):
        policy([([1e4], [0.0])])
    total = evaluate_policy(standard_normal(1), linear, policy, 2, rollouts=16, contrasts=16)
    assert total.lower.item() == pytest.approx(math.log(17), abs=0.1)


def test_lists_of_designs_take_the_dtype_of_the_prior_and_a_subclass_is_obeyed():
    def single(theta, design):
        return Normal((theta * design) @ torch.ones(1), 1.0)

    class Timid(GreedyPolicy):
        def __call__(self, history):
            return super().__call__(history).clamp(max=1)

    for policy in fixed_policy([[1.0]]), Timid(Normal(0.0, 1.0), single, [[0], [9]]):
        total = evaluate_policy(Normal(0.0, 1.0), single, policy, 1, rollouts=128)
        assert total.value.item() == pytest.approx(math.log(2) / 2, abs=0.12)
