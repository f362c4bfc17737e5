"""Stock models with a posterior of their own, and models that are no GP."""

import pytest
import torch
from botorch import models
from botorch.acquisition import qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.posteriors import Posterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.posteriors.torch import TorchPosterior
from torch.distributions import Normal, Poisson

import phidro
from phidro.gp import Layout, bind
from tests.gps import outcome, rand
from tests.models.problems import BALL, BOUNDS, CONTEXTS, ROBUST_OPTIMUM, bowl, joined, known_gp, tensor, tv_worst_case

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
POINTS, TASKS = rand(16, 3), (torch.arange(16)[:, None] % 2).double()
Y, WITH_TASKS = outcome(POINTS), torch.cat([POINTS, TASKS], -1)
PAIR = torch.cat([Y, Y + POINTS[:, :1]], -1)
STOCK = {
    "fidelity": lambda: models.SingleTaskMultiFidelityGP(POINTS, Y, data_fidelities=[1]),
    "task": lambda: models.MultiTaskGP(WITH_TASKS, Y, -1, output_tasks=[1]),
    "task with known noise": lambda: models.MultiTaskGP(WITH_TASKS, Y, -1, 0.01 + 0 * Y, output_tasks=[1]),
    "variational": lambda: models.SingleTaskVariationalGP(POINTS, Y, inducing_points=8, input_transform=Normalize(3)),
    "pairwise": lambda: models.PairwiseGP(POINTS, Y[:, 0].argsort(descending=True).view(-1, 2)),
    "kronecker": lambda: models.KroneckerMultiTaskGP(POINTS, PAIR, outcome_transform=Standardize(2)),
    "latent kronecker": lambda: LatentKroneckerGP(POINTS, tensor([[0.0], [1.0]]), PAIR),
    "higher order": lambda: models.HigherOrderGP(POINTS, torch.stack([PAIR, -PAIR], -1)),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_gives_the_worst_case_of_its_own_samples(name):
    model, x, n = STOCK[name]().eval(), rand(2, 2, seed=1), 1000
    stock = model.posterior(joined(x, CONTEXTS)).rsample(torch.Size([n])).detach().view(n, 2, 3, -1)
    expected = tv_worst_case(stock.mT)
    robust = phidro.RobustModel(model, BALL, maximize=[True] * stock.shape[-1])
    actual = robust.posterior(x).rsample(torch.Size([n]))
    assert ((actual.mean(0) - expected.mean(0)).abs() < 4.5 * expected.std(0) * (2 / n) ** 0.5).all()
    torch.testing.assert_close(actual.diff(dim=1).std(0), expected.diff(dim=1).std(0), rtol=0.15, atol=0)
    with pytest.raises(ValueError, match="units of the training inputs"):
        phidro.RobustPosteriorMean(
            robust.model, phidro.PhiBall(20 + 60 * CONTEXTS, "kl", 1), posterior_transform=total(model)
        )(x[:1])


def total(model):
    return ScalarizedPosteriorTransform(
        torch.ones(4 if isinstance(model, models.HigherOrderGP) else model.num_outputs).double()
    )


def test_pending_experiments_on_a_task_count_as_in_botorchs_conditioning():
    model, pending, x = STOCK["task"]().eval(), rand(2, 3, seed=2), rand(3, 2, seed=3)
    gp = bind(model, Layout.of(x, CONTEXTS)).condition(pending[:1]).condition(pending[1:])
    told = model.condition_on_observations(torch.cat([pending, torch.ones(2, 1)], -1), model.posterior(pending).mean)
    expected = told.posterior(joined(x, CONTEXTS))
    torch.testing.assert_close(gp.marginals(x), (expected.mean.view(3, 3), expected.variance.view(3, 3)))


@pytest.mark.parametrize("name", ["fidelity", "task with known noise", "variational", "pairwise", "kronecker"])
def test_a_pending_experiment_leaves_less_to_learn_there_in_any_gaussian_model(name):
    model, decisions, box = STOCK[name]().eval(), rand(4, 2, seed=4), BOUNDS.repeat(1, 2)
    gain = phidro.RobustKnowledgeGradient(model, BALL, box, posterior_transform=total(model), decisions=decisions)
    before, position = gain((points := joined(decisions, CONTEXTS))[:, None]).max(0)
    gain.set_X_pending(points[position, None])
    assert 0 <= gain(points[position, None]) < 0.9 * before


def test_paths_of_a_variational_model_follow_its_posterior_after_a_batch_of_questions():
    model, x = STOCK["variational"]().eval(), rand(3, 1, 2)
    expected = phidro.RobustModel(model, BALL).posterior(x)
    mean, deviation = expected.mean.flatten(), expected.variance.sqrt().flatten()
    paths = torch.stack([phidro.RobustThompsonSampling(model, BALL, seed=seed)(x) for seed in range(16)])
    assert ((paths.mean(0) - mean).abs() < deviation).all()


def test_a_table_of_outputs_needs_a_transform_to_be_scored():
    with pytest.raises(UnsupportedError, match="HigherOrderGP has 4 outputs"):
        phidro.RobustPosteriorMean(STOCK["higher order"](), BALL)


def test_tasks_as_contexts_need_one_output_task():
    points, ball = WITH_TASKS[:, 1:], phidro.PhiBall([[0], [1]], "kl", 0)
    with pytest.raises(ValueError, match="a single task in output_tasks"):
        phidro.RobustModel(models.MultiTaskGP(points, Y, -1), ball, maximize=[True, True]).posterior(rand(1, 2))
    model = models.MultiTaskGP(points, Y, -1, output_tasks=[0])
    expected = model.posterior(joined(rand(1, 2), tensor([[0], [1]]))).mean.mean()
    torch.testing.assert_close(phidro.RobustPosteriorMean(model, ball)(rand(1, 2))[0], expected)


class Own(Model):
    """Like many models of users, it ignores a posterior transform."""

    num_outputs = 1

    def __init__(self, make, sign=1):
        super().__init__()
        self.make, self.sign = make, sign

    def posterior(self, X, output_indices=None, observation_noise=False, posterior_transform=None):
        return self.make(self.sign * bowl(X[..., :1], X[..., 1:]))


class Shifts(Posterior):
    """Only samples: one random number moves every value alike."""

    device, dtype = torch.device("cpu"), torch.float64

    def __init__(self, values):
        self.values = values

    def rsample(self, sample_shape):
        return self.values + torch.rand(*sample_shape, *[1] * self.values.ndim, dtype=self.dtype) - 0.5


POSTERIORS = {
    "members": lambda values: EnsemblePosterior(torch.stack([values - 0.1, values + 0.1], -3)),
    "distribution": lambda values: TorchPosterior(Normal(values, 0.01)),
    "samples": Shifts,
}


@pytest.mark.parametrize("name", POSTERIORS)
def test_any_posterior_that_can_be_sampled_gives_the_robust_optimum(name):
    reward, cost, minus = Own(POSTERIORS[name]), Own(POSTERIORS[name], -1), ScalarizedPosteriorTransform(tensor([-1.0]))
    pair = ModelList(cost, known_gp(bowl))
    for function in [
        qSimpleRegret(phidro.RobustModel(reward, BALL)),
        qLogNoisyExpectedImprovement(phidro.RobustModel(reward, BALL), tensor([[0.1], [0.3]])),
        qSimpleRegret(
            phidro.RobustModel(pair, BALL, maximize=[False, True]),
            posterior_transform=ScalarizedPosteriorTransform(tensor([-1.0, 1.0])),
        ),
        phidro.RobustUpperConfidenceBound(reward, BALL),
        phidro.RobustPosteriorMean(cost, BALL, posterior_transform=minus),
    ]:
        assert optimize_acqf(function, BOUNDS, 1, 2, 8)[0].item() == pytest.approx(ROBUST_OPTIMUM, abs=0.02)


def test_a_candidate_is_sampled_jointly_with_the_baseline_and_the_global_stream_stays():
    baseline, x = tensor([[0.1], [0.3]]), tensor([[0.4], [0.5]])
    improvement = qLogNoisyExpectedImprovement(phidro.RobustModel(Own(Shifts), BALL), baseline)
    improvement(x[:, None])
    state, values = torch.get_rng_state(), tv_worst_case(bowl(torch.cat([baseline, x]), CONTEXTS.T))
    torch.testing.assert_close(improvement(x[:, None]).exp(), values[2:] - values[1], atol=1e-4, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_samples_of_each_candidate_on_its_own_have_the_posteriors_moments():
    x = tensor([[0.4], [0.5]])
    samples = bind(Own(Shifts), Layout.of(x, CONTEXTS)).sample(x, torch.randn(2000, 3))
    torch.testing.assert_close(samples.mean(1), bowl(x, CONTEXTS.T), atol=0.03, rtol=0)
    assert samples.std(1) == pytest.approx(12**-0.5, rel=0.05)


def test_a_posterior_that_cannot_be_sampled_or_has_another_shape_is_named():
    with pytest.raises(UnsupportedError, match="Own cannot be sampled"):
        phidro.RobustModel(Own(lambda values: TorchPosterior(Poisson(values.exp()))), BALL).posterior(
            rand(2, 1)
        ).rsample()
    with pytest.raises(ValueError, match="Own gave a posterior of shape"):
        phidro.RobustModel(Own(lambda values: Shifts(values.repeat(1, 2))), BALL).posterior(rand(2, 1)).rsample()
