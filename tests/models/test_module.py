"""RobustModel as a torch module, and what it refuses."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP
from botorch.sampling.get_sampler import get_sampler
from gpytorch.kernels import MaternKernel

import phidro
from phidro.gp import fit_hyperparameters
from tests.gps import make_gp, rand
from tests.models.problems import BALL, CONTEXTS, MODELS, robust, two_outputs

KINDS = ["default", "matern", "two_outputs", "log"]


def answer(model, dtype=torch.float64, device="cpu"):
    """Samples and gradients behind a shared baseline, so that every cache takes part."""
    x = rand(3, 1, 2, seed=1).to(device, dtype).requires_grad_()
    posterior = model.posterior(torch.cat([rand(2, 2).to(x).expand(3, -1, -1), x], dim=-2))
    samples = get_sampler(posterior, torch.Size([8]), seed=0)(posterior)
    return samples.detach(), torch.autograd.grad(samples.sum(), x)[0]


def refit(model):
    fit_hyperparameters(model.model)


def edit_in_place(model):
    model.train()
    model.model.covar_module.raw_lengthscale.data.mul_(1.5)


def change_targets(model):
    model.model.set_train_data(targets=model.model.train_targets.flip(-1))


CHANGES = [
    refit,
    edit_in_place,
    change_targets,
    lambda model: setattr(model, "ball", phidro.PhiBall(CONTEXTS / 2, "tv", 0.8, BALL.weights)),
    lambda model: setattr(model, "ball", phidro.PhiBall(CONTEXTS, "tv", 0.1, BALL.weights)),
    lambda model: setattr(model, "maximize", [not flag for flag in model.maximize]),
    lambda model: setattr(model, "context_dims", [0]),
    lambda model: setattr(model, "model", ModelListGP(*[make_gp(n=9)] * model.num_outputs)),
]


@pytest.mark.parametrize("name", KINDS)
def test_a_stale_cache_never_answers(name):
    model = robust(MODELS[name](), BALL)
    before = answer(model)
    for change in CHANGES:
        change(model)
        after = answer(model)
        torch.testing.assert_close(
            after, answer(phidro.RobustModel(model.model, model.ball, model.context_dims, model.maximize))
        )
        assert not torch.allclose(after[0][:, :, :2], before[0][:, :, :2])
        before = after


@pytest.mark.parametrize("name", MODELS)
def test_a_kept_baseline_gives_the_same_samples_and_gradients(name):
    model = robust(MODELS[name](), BALL)
    torch.testing.assert_close(answer(model), answer(model))


@pytest.mark.parametrize("name", KINDS)
def test_pickles_and_copies_give_the_same_answers(name):
    model = robust(MODELS[name](), BALL)
    expected = answer(model)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(answer(twin), expected)


def test_a_state_dict_loads_as_it_would_into_the_inner_model():
    source, target, plain = robust(make_gp(lengthscale=0.6, scale=3.0), BALL), robust(make_gp(), BALL), make_gp()
    before = answer(target)
    assert list(source.state_dict()) == [f"model.{name}" for name in plain.state_dict()]
    target.load_state_dict(source.state_dict())
    plain.load_state_dict(source.model.state_dict())
    torch.testing.assert_close(answer(target), answer(robust(plain, BALL)))
    assert not torch.allclose(answer(target)[0], before[0])


@pytest.mark.parametrize("name", KINDS)
def test_to_changes_the_dtype(name):
    model = robust(MODELS[name](), BALL)
    expected = answer(model)
    actual = answer(model.train().to(torch.float32), torch.float32)
    assert actual[0].dtype == actual[1].dtype == torch.float32
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=0, atol=5e-3)


@pytest.mark.parametrize("name", ["default", "matern", "members"])
def test_no_tensor_is_made_on_the_default_device(name):
    inner, X = MODELS[name](), rand(3, 2, 2)
    expected = robust(inner, BALL).posterior(X).mean
    with torch.device("meta"):
        actual = robust(inner, BALL).posterior(X).mean
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_a_gpu_gives_the_same_moments(name, device):
    model, x = robust(MODELS[name](), BALL), rand(3, 2)
    expected = model.posterior(x)
    mean, deviation = expected.mean, expected.variance.sqrt()
    actual = model.train().to(device).posterior(x.to(device)).mean
    assert actual.device.type == device
    assert ((actual.cpu() - mean).abs() < 0.1 * deviation).all()
    assert answer(model, device=device)[1].device.type == device


@pytest.mark.parametrize("name", ["default", "matern"])
def test_a_first_call_in_inference_mode_does_not_spoil_later_gradients(name):
    model = robust(MODELS[name](), BALL)
    with torch.inference_mode():
        posterior = model.posterior(torch.cat([rand(2, 2).expand(3, -1, -1), rand(3, 1, 2, seed=1)], dim=-2))
        get_sampler(posterior, torch.Size([8]), seed=0)(posterior)
    torch.testing.assert_close(answer(model), answer(robust(MODELS[name](), BALL)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("kind", "n"), [("rbf", 512), ("Matérn", 256), ("mixed", 256)])
def test_noisy_improvement_in_hundreds_of_contexts_takes_under_2_gb(kind, n):
    script = "import sys; sys.path += ['benchmarks']; from speed_nei import peak_memory; "
    script += f"print(peak_memory('robust', {n}, 'cpu', {kind!a}))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert float(printed.split(" GB")[0]) < 2


def test_a_request_too_large_for_memory_is_refused_with_its_size():
    model = robust(make_gp(n=100, covar_module=MaternKernel()), phidro.PhiBall(rand(4096, 1), "chi2", 0.5))
    with pytest.raises(MemoryError, match="at 100 points in 4,096 contexts") as refusal:
        qLogNoisyExpectedImprovement(model, rand(100, 2))
    [gigabytes] = re.findall(r"needs ([\d,.]+) GB", str(refusal.value))
    assert float(gigabytes.replace(",", "")) > 8e-9 * 100 * 4096**2


@pytest.mark.parametrize("maximize", [True, [True], [True, False, True], [1, -1], "no"])
def test_several_outputs_need_one_flag_each(maximize):
    with pytest.raises(ValueError, match="one True or False for each of the 2 outputs"):
        phidro.RobustModel(two_outputs(), BALL, maximize=maximize)


def test_unsupported_models_are_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"SingleTaskGP has the batch shape \(4,\)"):
        robust(SingleTaskGP(rand(4, 5, 3), rand(4, 5, 1)), BALL)
    with pytest.raises(TypeError, match="model is a PhiBall"):
        phidro.RobustModel(BALL, make_gp())


def test_bad_questions_are_refused():
    model = robust(make_gp(), BALL)
    with pytest.raises(ValueError, match="for the 2 decision columns only"):
        model.posterior(rand(4, 3))
    with pytest.raises(ValueError, match="at least one point"):
        model.posterior(rand(0, 2))
    with pytest.raises(UnsupportedError, match="no observation noise"):
        model.posterior(rand(4, 2), observation_noise=True)
    with pytest.raises(ValueError, match="base_samples has shape"):
        model.posterior(rand(4, 2)).rsample_from_base_samples(torch.Size([2]), rand(2, 4))
