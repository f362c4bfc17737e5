"""Every fast form equals ``model.posterior``, whatever the kernel, the transforms and the contexts' columns."""

import operator
from functools import reduce

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import SingleTaskGP
from botorch.models.kernels import CategoricalKernel
from botorch.models.transforms import Log, Normalize, Standardize
from gpytorch.kernels import ConstantKernel, MaternKernel, RBFKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st

from phidro.gp import Layout, bind
from phidro.gp.dense import DenseGP
from tests.gps import outcome, rand
from tests.models.problems import GAUSSIAN, joined, tensor

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
D = 4  # the first and the last column are categories


def points(n, seed):
    drawn = rand(n, D, seed=seed)
    drawn[:, [0, -1]] = (2 * drawn[:, [0, -1]]).round() / 2
    return drawn


@st.composite
def factors(draw):
    kind = draw(st.sampled_from(["rbf", 0.5, 1.5, 2.5, "categorical", "constant"]))
    if kind == "constant":
        return ConstantKernel().double()
    dims = draw(st.lists(st.sampled_from([0, 3] if kind == "categorical" else range(D)), min_size=1, unique=True))
    options = {"active_dims": dims, "ard_num_dims": draw(st.sampled_from([None, len(dims)]))}
    build = {"rbf": RBFKernel, "categorical": CategoricalKernel}.get(kind)
    kernel = (build(**options) if build else MaternKernel(kind, **options)).double()
    size = kernel.lengthscale.numel()
    kernel.lengthscale = tensor(draw(st.lists(st.floats(0.1, 5), min_size=size, max_size=size)))
    return kernel


@st.composite
def kernels(draw):
    terms = []
    for product in draw(st.lists(st.lists(factors(), min_size=1, max_size=3), min_size=1, max_size=3)):
        terms.append(ScaleKernel(reduce(operator.mul, product)).double())
        terms[-1].outputscale = draw(st.floats(0.1, 3))
    return reduce(operator.add, terms)


@st.composite
def cases(draw, transforms):
    """A model, a layout and candidates."""
    seed, n = draw(st.integers(0, 99)), draw(st.integers(2, 30))
    model = SingleTaskGP(
        points(n, seed),
        2 + outcome(rand(n, 2, seed=seed)) / 3,
        covar_module=draw(kernels()),
        input_transform=Normalize(D, bounds=tensor([[-1] * D, [2] * D])) if draw(st.booleans()) else None,
        outcome_transform=draw(st.sampled_from(transforms))(),
    )
    model.likelihood.noise = draw(st.sampled_from([2e-4, 1e-2, 1.0]))
    c_dims = draw(st.lists(st.sampled_from(range(D)), min_size=1, max_size=3, unique=True))
    x = points(9, seed + 100)[:, [dim for dim in range(D) if dim not in c_dims]]
    contexts = points(draw(st.sampled_from([1, 7, 120])), seed + 200)[:, c_dims]
    return model.eval(), Layout.of(x, contexts, c_dims), x


LINEAR = [lambda: None, lambda: Standardize(1)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), atol=1e-6, rtol=1e-6)


@given(cases([*LINEAR, Log]))
def test_marginals_are_those_of_the_posterior(case):
    model, layout, x = case
    gp, posterior = bind(model, layout), model.posterior(layout.join(x))
    assert isinstance(gp, DenseGP)
    assert_close(
        torch.stack([gp.mean(x), *gp.marginals(x)])[..., None], torch.stack([posterior.mean] * 2 + [posterior.variance])
    )


@given(cases(LINEAR))
def test_averages_and_their_covariances_are_those_of_the_joint_posterior(case):
    model, layout, x = case
    gp, n, others = bind(model, layout), len(layout.contexts), points(2, 300)
    weights = rand(len(x), n).softmax(-1)
    joint = model.posterior(torch.cat([layout.join(x), others.expand(9, -1, -1)], 1)).distribution.covariance_matrix
    with_average = (weights[:, None] @ joint[:, :n])[:, 0]
    assert_close(gp.variance_of_average(x, weights), (with_average[:, :n] * weights).sum(-1))
    assert_close(gp.covariance(x, weights, others), with_average[:, n:])


@given(cases(LINEAR))
def test_conditioning_is_botorchs_and_leaves_the_gp_as_it_was(case):
    model, layout, x = case
    gp, new, y = bind(model, layout), points(2, 300), tensor([1.5, 2.5])
    before, after = model.posterior(layout.join(x)), gp.condition(new, y)
    expected = model.condition_on_observations(new, y[:, None]).posterior(layout.join(x))
    for actual, posterior in [(after, expected), (gp, before)]:
        assert_close(torch.stack(actual.marginals(x))[..., None], torch.stack([posterior.mean, posterior.variance]))


@pytest.mark.parametrize("name", ["mixed", "two_outputs", "two_matern_outputs", "two_tasks", "list", "subclass"])
def test_each_output_has_the_covariances_of_the_posterior(name):
    model, x, contexts, others = GAUSSIAN[name](), rand(2, 2, seed=1), rand(5, 1, seed=2), rand(3, 3, seed=3)
    gp, weights = bind(model, Layout.of(x, contexts)), rand(2, 5).softmax(-1)
    actual = [each.reshape(model.num_outputs, 2, -1) for each in (*gp.marginals(x), gp.covariance(x, weights, others))]
    for output, unit in enumerate(torch.eye(model.num_outputs, dtype=torch.float64)):
        pick = ScalarizedPosteriorTransform(unit)
        joint = model.posterior(torch.cat([joined(x, contexts), others]), posterior_transform=pick).distribution
        cross = weights[:, None] @ joint.covariance_matrix[:10, 10:].view(2, 5, 3)
        for ours, expected in zip(actual, [joint.mean[:10], joint.variance[:10], cross], strict=True):
            assert_close(ours[output], expected.view(2, -1))


def test_an_ensemble_has_the_moments_of_its_mixture():
    model, x, contexts, others = GAUSSIAN["saas"](), rand(1, 2, seed=1), rand(5, 1, seed=2), rand(3, 3, seed=3)
    gp, weights = bind(model, Layout.of(x, contexts)), rand(1, 5).softmax(-1)
    posterior = model.posterior(torch.cat([joined(x, contexts), others]))
    mean, covariance = posterior.mixture_mean[:, 0], posterior.mixture_covariance_matrix
    assert type(gp).__name__ == "Ensemble"
    assert_close(torch.cat(gp.marginals(x)), torch.stack([mean, covariance.diagonal()])[:, :5])
    assert_close(gp.variance_of_average(x, weights), (weights @ covariance[:5, :5] @ weights.T)[0])
    assert_close(gp.covariance(x, weights, others), weights @ covariance[:5, 5:])
