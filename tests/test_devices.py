"""The solver, the posterior and the ascent stay on the device of their inputs, and seldom read from it."""

import pytest
import torch
from gpytorch.kernels import MaternKernel
from torch.utils._python_dispatch import TorchDispatchMode

import phidro
from phidro import memory
from phidro.acquisition.dual import JointCoordinates
from phidro.space import Region
from tests.gps import make_gp, rand
from tests.oracles import NAMES, divergence_named

ALL = [*NAMES, "jensen_shannon"]
KERNELS = {"low_rank": dict, "direct": lambda: {"covar_module": MaternKernel()}}
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
aten = torch.ops.aten


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.count += masked or func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
        return func(*args, **(kwargs or {}))


def dual_of(kernel, name="kl", device="cpu"):
    ball = phidro.PhiBall(rand(100, 1).to(device), divergence_named(name), 0.3)
    return phidro.DualUpperConfidenceBound(make_gp(**KERNELS[kernel]()).to(device), ball)


def joint_at(dual, x):
    """With no tolerance an ascent takes all its steps."""
    region = Region(lambda x: x.clamp(0, 1), torch.clone, None, steps=3, tolerance=0)
    return JointCoordinates(dual.pinned(x), x[None], region)


def value_and_gradient(function, inputs):
    inputs = inputs.clone().requires_grad_()
    value = function(inputs)
    return value.detach().cpu(), torch.autograd.grad(value.sum(), inputs)[0].cpu()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("radius", [0, 0.3, 1e3])
def test_the_solver_creates_no_tensor_on_the_default_device(name, radius):
    values, weights = rand(100, 200), rand(200).index_fill(0, torch.tensor(0), 0)
    values = values[:3] if name == "jensen_shannon" else values

    def solve(v):
        return phidro.worst_case(v, divergence_named(name), radius, weights).value

    with torch.device("meta"):
        actual = value_and_gradient(solve, values)
    torch.testing.assert_close(actual, value_and_gradient(solve, values))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_posterior_and_the_ascent_create_no_tensor_on_the_default_device(kernel):
    x = rand(4, 2, seed=1)

    def work(dual):
        joint = joint_at(dual, x)
        z = joint.region.maximize(joint.objective, joint.lift(x[None]))
        return z, value_and_gradient(dual.exact, x[:, None, :]), dual(torch.cat([x, x], -1)[:, None, :])

    dual = dual_of(kernel)
    with torch.device("meta"):
        actual = work(dual)
    torch.testing.assert_close(actual, work(dual_of(kernel)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [1, 1024])
def test_a_solve_reads_from_the_device_a_few_times_however_many_rows(name, rows):
    ball, values = phidro.PhiBall(rand(256, 1), name, 0.3), rand(rows, 256)
    with HostReads() as reads:
        ball.worst_case(values)
    assert 1 <= reads.count <= 20


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_ascent_step_never_reads_from_the_device(kernel, name):
    x = rand(4, 2, seed=1)
    joint = joint_at(dual_of(kernel, name), x)
    z = joint.lift(x[None])
    with HostReads() as reads:
        moved = joint.region.maximize(joint.objective, z)
    assert reads.count == 0
    assert not torch.equal(moved, z)


def test_a_device_that_cannot_be_used_is_refused_before_any_experiment():
    for device in ("mps", "meta", "cuda:63", "gpu"):
        with pytest.raises(ValueError, match=f"The device {device} cannot compute in float64"):
            phidro.Optimizer({"x": phidro.Real(0, 1)}, {"c": phidro.Real(0, 1)}, "y", radius=0, device=device)


@pytest.mark.parametrize(("gigabytes", "entries"), [(80, 2**27), (8, 2**24), (0, 2**18)])
def test_blocks_leave_most_of_a_gpus_free_memory_alone(monkeypatch, gigabytes, entries):
    monkeypatch.setattr(memory, "free_bytes", lambda device: gigabytes * 10**9)
    assert memory.block_entries(torch.device("cuda", gigabytes + 1)) == entries


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the simulated device")
@pytest.mark.parametrize("in_a_study", [False, True])
def test_the_default_acquisition_takes_few_kernels_and_reads(in_a_study):
    from benchmarks.speed_launches import evaluation

    counts = evaluation("chi2", in_a_study)
    assert 100 < counts["kernel"] <= 250
    assert 0 < counts["read"] <= 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the simulated device")
@pytest.mark.parametrize("studies", [1, 64])
def test_an_ask_takes_few_kernels_and_transfers_however_many_studies(studies):
    from benchmarks.speed_launches import whole_ask

    counts = whole_ask(studies)
    assert 1000 < counts["kernel"] <= 3000
    assert 0 < counts["read"] + counts["upload"] <= 30
    assert not counts["draw"]


def test_processes_that_share_a_gpu_share_its_memory(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 8 * 10**9)
    alone = memory.block_entries(torch.device("cuda", 50))
    with memory.shared_among(4):
        assert memory.block_entries(torch.device("cuda", 50)) == alone // 4


@pytest.mark.gpu
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("name", ["chi2", "tv", "cvar"])
def test_the_solvers_that_sort_on_a_gpu_match_the_cpu(name, ties, device):
    values, weights = rand(200, 40), rand(200, 40, seed=1) ** 12 * (rand(200, 40, seed=2) > 0.1)
    values = (4 * values).round() if ties else values
    radii = torch.logspace(-10, 0 if name == "cvar" else 12, 200, dtype=torch.float64)
    there, here = (phidro.worst_case(values.to(where), name, radii, weights) for where in (device, "cpu"))
    torch.testing.assert_close(there.value.cpu(), here.value, atol=1e-9, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_an_infinite_radius_on_a_gpu_gives_the_least_value(name, device):
    values = rand(5, 30)
    torch.testing.assert_close(phidro.worst_case(values.to(device), name, torch.inf).value.cpu(), values.amin(-1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_the_solver_on_a_gpu_matches_the_cpu(name, device):
    def solve(values):
        result = phidro.worst_case(values, divergence_named(name), 0.3, rand(256))
        assert result.weights.device == values.device
        return result.value

    torch.testing.assert_close(
        value_and_gradient(solve, rand(99, 256).to(device)), value_and_gradient(solve, rand(99, 256))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_bound_on_a_gpu_matches_the_cpu(kernel, device):
    X = rand(9, 1, 2, seed=1)
    on_gpu = value_and_gradient(dual_of(kernel, device=device).exact, X.to(device))
    torch.testing.assert_close(on_gpu, value_and_gradient(dual_of(kernel).exact, X))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["scipy", "adam"])
def test_the_joint_ascent_on_a_gpu_matches_the_cpu(method, device):
    x, value = phidro.optimize_dual_acqf(dual_of("low_rank", device=device), BOUNDS.tolist(), method=method)
    assert x.device.type == device
    assert value.item() == pytest.approx(phidro.optimize_dual_acqf(dual_of("low_rank"), BOUNDS)[1].item(), abs=1e-3)
