"""The look-ahead against fantasies that BoTorch itself conditions on."""

import math

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Log
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from gpytorch.kernels import MaternKernel, RQKernel

import phidro
from phidro import PhiBall, RobustKnowledgeGradient, choose_context
from tests.gps import make_gp, rand

CONTEXTS = torch.linspace(0, 1, 7, dtype=torch.float64)[:, None]
BALL = PhiBall(CONTEXTS, "chi2", 0.5, 0.1 + rand(7))
BOX = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64)
PAIR = torch.tensor([[0.2, 0.2], [0.6, 0.7]], dtype=torch.float64)
FORMS = {
    "product": lambda: make_gp(n=12, noise=0.05),
    "dense": lambda: make_gp(n=12, noise=0.05, covar_module=MaternKernel()),
    "generic": lambda: make_gp(n=12, noise=0.05, covar_module=RQKernel()),
    "known noise": lambda: make_gp(n=12, train_Yvar=0.1 * rand(12, 1, seed=5)),
}


def grid(decisions):
    return torch.cat([decisions[:, None].expand(-1, 7, -1), CONTEXTS.expand(len(decisions), -1, -1)], -1)


def conditioned(model, point, y):
    noise = {"noise": model.likelihood.noise.mean().view(1, 1)} if len(model.likelihood.noise) > 1 else {}
    return model.condition_on_observations(point[None], y.view(1, 1), **noise)


@torch.no_grad()
def fantasies(model, decisions, point):
    """Return the posterior means now, and after each of 4,001 results with their probabilities."""
    now, result = model.posterior(grid(decisions)).mean[..., 0], model.posterior(point[None], observation_noise=True)
    high = conditioned(model, point, result.mean + result.variance.sqrt()).posterior(grid(decisions)).mean[..., 0]
    normals = torch.linspace(-8, 8, 4001, dtype=torch.float64)
    return now, now + normals[:, None, None] * (high - now), (-normals.square() / 2).softmax(0)


def close_pair(model, ball, sign=1):
    """Return the two of some decisions whose robust values are nearest, and experiments with them."""
    decisions = rand(12, 2, seed=4)
    values, order = ball.worst_case(sign * model.posterior(grid(decisions)).mean[..., 0]).value.sort()
    pair = decisions[order[values.diff().argmin() :][:2]]
    return pair, grid(pair).flatten(0, 1)[::3] + 0.02


def gains_at_fixed_weights(model, ball, pair, points, sign=1):
    gains = []
    for point in points:
        now, later, chances = fantasies(model, pair, point)
        worst = ball.worst_case(sign * now)
        gains.append(chances @ (sign * later * worst.weights).sum(-1).amax(-1) - worst.value.max())
    assert max(gains) > 5e-4
    return torch.stack(gains)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sign", [1, -1])
def test_two_decisions_at_fixed_weights_equal_brute_force_fantasies(form, sign):
    pair, points = close_pair(model := FORMS[form](), BALL, sign)
    acqf = RobustKnowledgeGradient(model, BALL, BOX[:, :2], maximize=sign > 0, decisions=pair)
    expected = gains_at_fixed_weights(model, BALL, pair, points, sign)
    torch.testing.assert_close(acqf(points[:, None]), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["kl", "tv", "cvar", "mmd"])
def test_any_ambiguity_set_serves(name):
    if name == "mmd":
        pytest.importorskip("cvxpy")
    ball = phidro.MMDBall(CONTEXTS, 0.2, lengthscale=0.2) if name == "mmd" else PhiBall(CONTEXTS, name, 0.4)
    pair, points = close_pair(model := FORMS["product"](), ball)
    actual = RobustKnowledgeGradient(model, ball, BOX[:, :2], decisions=pair)(points[:, None])
    torch.testing.assert_close(actual, gains_at_fixed_weights(model, ball, pair, points), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_pending_experiments_count_as_turning_out_as_expected(form):
    pair, points = close_pair(model := FORMS[form](), BALL)
    acqf, X = RobustKnowledgeGradient(model, BALL, BOX[:, :2], decisions=pair, X_pending=points[:1]), points[:, None]
    believed = conditioned(model, points[0], model.posterior(points[:1]).mean)
    torch.testing.assert_close(acqf(X), gains_at_fixed_weights(believed, BALL, pair, points), atol=1e-6, rtol=0)
    acqf.set_X_pending(None)
    torch.testing.assert_close(acqf(X), gains_at_fixed_weights(model, BALL, pair, points), atol=1e-6, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_matches_finite_differences(form):
    acqf = RobustKnowledgeGradient(FORMS[form](), BALL, BOX[:, :2], decisions=rand(5, 2, seed=2))
    assert torch.autograd.gradcheck(acqf, rand(3, 1, 3, seed=1).requires_grad_(), atol=1e-6)


def test_its_choice_gains_most_of_what_the_best_does_when_the_worst_case_is_solved_anew():
    shares = []
    for seed in range(4):
        model, decisions = make_gp(points=rand(15, 3, seed=seed), noise=0.05), rand(6, 2, seed=10 + seed) / 2
        points, true = grid(decisions).flatten(0, 1), []
        for point in points:
            now, later, chances = fantasies(model, decisions, point)
            values, leader = BALL.worst_case(later[::20]).value, BALL.worst_case(now).value.argmax()
            true.append(chances[::20] @ (values.amax(-1) - values[:, leader]))
        scores = RobustKnowledgeGradient(model, BALL, BOX[:, :2], decisions=decisions)(points[:, None])
        shares.append(true[scores.argmax()] / max(true))
    assert sum(shares) / 4 > 0.8


def test_a_sequential_batch_spreads_and_beats_random_experiments():
    torch.manual_seed(0)
    acqf = RobustKnowledgeGradient(make_gp(n=20), BALL, BOX[:, :2])
    batch, values = optimize_acqf(acqf, BOX, q=3, num_restarts=4, raw_samples=128, sequential=True)
    assert torch.pdist(batch).min() > 0.02
    assert values[0] >= acqf(rand(500, 1, 3, seed=7)).max()
    listed, _ = optimize_acqf_discrete(acqf, 2, grid(acqf.decisions).flatten(0, 1))
    assert not torch.equal(*listed)


def test_the_rivals_include_the_decision_with_the_best_robust_mean_in_any_units():
    bounds, points = torch.tensor([[100.0], [300.0]], dtype=torch.float64), rand(30, 2)
    model = SingleTaskGP(
        points * torch.tensor([200, 1]) + torch.tensor([100, 0]), 1e-6 * (5 * points).sin().sum(-1, True)
    )
    model.covar_module.lengthscale = torch.tensor([50, 0.3])
    mean, line = phidro.RobustPosteriorMean(model, BALL), torch.linspace(100, 300, 2001, dtype=torch.float64)
    decisions = RobustKnowledgeGradient(model, BALL, bounds).decisions
    assert decisions[mean(decisions[:, None]).argmax()].item() == pytest.approx(
        line[mean(line[:, None, None]).argmax()].item(), abs=0.2
    )
    assert ((decisions >= 100) & (decisions <= 300)).all()


def test_contexts_may_be_any_columns_and_outputs_may_be_summed():
    points = rand(12, 3)
    plain, moved = make_gp(points=points, lengthscale=0.4), make_gp(points=points.roll(1, -1))
    moved.set_train_data(targets=plain.train_targets)
    moved.covar_module.lengthscale = plain.covar_module.lengthscale.roll(1, -1)
    pair, X = close_pair(plain, BALL)
    expected = RobustKnowledgeGradient(plain, BALL, BOX[:, :2], decisions=pair)(X := X[:, None])
    actual = RobustKnowledgeGradient(moved, BALL, BOX[:, :2], context_dims=[0], decisions=pair)(X.roll(1, -1))
    torch.testing.assert_close(actual, expected)
    first = ScalarizedPosteriorTransform(torch.tensor([1.0, 0.0], dtype=torch.float64))
    both = RobustKnowledgeGradient(
        ModelListGP(plain, moved), BALL, BOX[:, :2], posterior_transform=first, decisions=pair
    )
    torch.testing.assert_close(both(X), expected)


@pytest.mark.parametrize("form", FORMS)
def test_the_chosen_context_leaves_the_least_variance_in_the_robust_value(form):
    model = FORMS[form]()
    for x in rand(3, 2, seed=3):
        points = grid(x[None])[0]
        means = model.posterior(points).mean
        feared = means - 2 * model.posterior(points).variance.sqrt()
        weights = (BALL.worst_case(means[:, 0]).weights + BALL.worst_case(feared[:, 0]).weights) / 2
        after = (conditioned(model, *pair).posterior(points) for pair in zip(points, means, strict=True))
        left = torch.stack([weights @ each.distribution.covariance_matrix @ weights for each in after])
        assert torch.equal(choose_context(model, BALL, x), CONTEXTS[left.argmin()])


def test_one_decision_run_several_times_gets_several_contexts_all_within_reach():
    ball = PhiBall(CONTEXTS, "chi2", 0.5, [1, 1, 1, 0, 1, 1, 1])
    chosen = choose_context(make_gp(n=12), ball, PAIR[:1].expand(3, 2))
    assert chosen.shape == (3, 1)
    assert len({*chosen.flatten().tolist(), 0.5}) == 4


def test_mistakes_are_named():
    model = make_gp()
    acqf = RobustKnowledgeGradient(model, BALL, BOX[:, :2], decisions=PAIR)
    with pytest.raises(ValueError, match="sequential=True"):
        optimize_acqf(acqf, BOX, q=2, num_restarts=2, raw_samples=8)
    with pytest.raises(ValueError, match="bounds of both"):
        acqf(rand(2, 1, 2))
    with pytest.raises(ValueError, match="decision columns only"):
        RobustKnowledgeGradient(model, BALL, BOX)
    with pytest.raises(ValueError, match="lower and a row of upper"):
        RobustKnowledgeGradient(model, BALL, [[0, 0], [1, math.inf]])
    with pytest.raises(ValueError, match="choose_context"):
        RobustKnowledgeGradient(model, BALL, BOX[:1, :2].expand(2, 2))
    with pytest.raises(ValueError, match="two or more rows"):
        RobustKnowledgeGradient(model, BALL, BOX[:, :2], decisions=PAIR[:1])
    with pytest.raises(ValueError, match="Gaussian posterior"):
        RobustKnowledgeGradient(make_gp(outcome_transform=Log()), BALL, BOX[:, :2])
