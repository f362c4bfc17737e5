"""Everything public gives the same answer on a GPU as on the CPU."""

import subprocess
import sys
from dataclasses import astuple
from pathlib import Path
from unittest import mock

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.models.transforms.input import InputPerturbation
from gpytorch.kernels import MaternKernel
from torch.distributions import Bernoulli, Beta, Categorical, Normal
from torch.utils._pytree import tree_map_only

import phidro
from benchmarks import speed_gpu
from phidro import design
from tests.gps import make_gp, rand

BOX = [[0.0, 0.0], [1.0, 1.0]]


def ball(device, n=9):
    return phidro.PhiBall(rand(n, 1).to(device), "chi2", 0.3)


def scored(function, device, width=2):
    X = rand(3, 1, width, seed=1).to(device).requires_grad_()
    return (values := function(X)), torch.autograd.grad(values.sum(), X)


def of_a_model(kind, **options):
    return lambda device: scored(kind(make_gp(**options).to(device), ball(device)), device)


def derivatives(device):
    z = rand(9).to(device)
    return torch.autograd.functional.hessian(lambda z: phidro.worst_case(z[:4], "tv", z[8], z[4:8]).value, z)


def transport(device):
    balls = (phidro.WassersteinBall(rand(9, d), 0.1).to(device) for d in (1, 2))
    return [astuple(each.worst_case(rand(5, 9, seed=1).to(device))) for each in balls]


def mmd(device):
    pytest.importorskip("cvxpy")
    return phidro.MMDBall(rand(6, 1).to(device), 0.1).worst_case(rand(2, 6).to(device)).value


def perturbed(device):
    model = make_gp(2, input_transform=InputPerturbation(0.1 * rand(9, 2))).to(device)
    return scored(phidro.RobustAverageConfidenceBound(model, ball(device)), device)


def robust_model(device):
    model = phidro.RobustModel(make_gp(n=12).to(device), ball(device))
    rough = phidro.RobustModel(make_gp(n=12, covar_module=MaternKernel()).to(device), ball("cpu", 70))
    improvement = qLogNoisyExpectedImprovement(model, rand(4, 2).to(device), prune_baseline=False)
    samples = model.posterior(rand(2, 2).to(device)).rsample(torch.Size([2]))
    return scored(lambda X: improvement(X).exp(), device), scored(qSimpleRegret(rough), device), samples


def lookahead(device):
    model = make_gp().to(device)
    gains = scored(phidro.RobustKnowledgeGradient(model, ball("cpu"), BOX, decisions=rand(5, 2)), device, 3)
    leader = phidro.RobustKnowledgeGradient(model, ball(device), BOX).decisions[0]
    return gains, leader, phidro.choose_context(model, ball("cpu"), [[0.2, 0.4], [0.2, 0.4]])


def dual(device):
    function = phidro.DualUpperConfidenceBound(make_gp().to(device), ball("cpu"))
    limit = torch.tensor([0, 1], device=device), torch.tensor([-1.0, -1.0], device=device), -0.5
    return phidro.optimize_dual_acqf(function, BOX, 2, 16, inequality_constraints=[limit])


def risk_measures(device):
    samples = rand(4, 18, 2).to(device)
    return phidro.PhiRiskMeasure(ball(device))(samples[..., :1]), phidro.MultiOutputPhiRiskMeasure(ball(device))(
        samples
    )


def study(parameter, context, rows=14, **settings):
    def work(device):
        method = phidro.Method(raw_samples=32, num_restarts=2)
        optimizer = phidro.Optimizer(
            {"x": parameter}, {"c": context}, "y", radius=0.2, device=device, method=method, **settings
        )
        first = optimizer.ask(3)
        xs, cs = (kind.from_unit(rand(rows, seed=seed)).tolist() for seed, kind in enumerate([parameter, context]))
        told = [{"x": parameter.decode(x), "c": context.decode(c)} for x, c in zip(xs, cs, strict=True)]
        optimizer.tell([row | {"y": row["c"] * row["x"] - (row["x"] - 0.4) ** 2} for row in told])
        choice = optimizer.recommend()
        numbers = [[*row.values()] for row in first + optimizer.ask(2)], choice.value, choice.interval, choice.weights
        return [
            torch.tensor(each, dtype=torch.float64) for each in (*numbers, optimizer.sweep([{"x": 1}], [0, 1]).values)
        ]

    return work


def laboratory(device):
    parameters = {
        "x": phidro.Real(0, 1),
        "k": phidro.Categorical(list("abc"), [[1], [2], [4]]),
        "n": phidro.Ordinal([1, 2, 5]),
    }
    outcomes = {"y": phidro.Outcome(target=1, low=0), "z": phidro.Outcome(goal="minimize", at_most=3, noise=0.1)}
    listed = [{"x": x / 2, "k": k, "n": n} for x in range(3) for k in "ab" for n in (1, 5)]
    settings = {"radius": 0.2, "candidates": listed, "forbidden": [{"k": "a", "n": 5}], "input_noise": {"x": 0.1}}
    optimizer = phidro.Optimizer(parameters, {}, outcomes, device=device, **settings)
    optimizer.tell([row | {"y": row["x"] + 0.1 * row["n"], "z": 2 * row["x"] + (row["k"] == "a")} for row in listed])
    (asked,), chosen = optimizer.ask(fixed={"n": 1}), optimizer.assess(listed[2])
    return listed.index(asked), chosen.value


def line(theta, x):
    return Normal((theta * x).sum(-1), 1.0)


def coin(theta, x):
    return Bernoulli(logits=(4 * theta * x).sum(-1) - 1)


def criteria(device):
    prior, x = Normal(torch.zeros(2, dtype=torch.float64, device=device), 1.0), 2 * rand(2, 2).to(device)
    samples = design.Samples(64, 256, 8, proposal=True)
    return [
        design.expected_information_gain(prior, line, 9 * x, samples=samples).value,
        design.expected_information_gain(prior, line, x, target=[0], samples=samples).value,
        design.expected_posterior_variance(prior, coin, x, samples=samples).value,
        design.worst_case_expected_gain(prior, line, x, "kl", 0.1, samples=samples).value,
    ]


def sequential(prior, likelihood, prior_moves):
    def work(device):
        belief, bounds = prior(device if prior_moves else "cpu"), torch.tensor([[0.0], [3.0]], device=device).double()
        search = design.Search(8, 2, 2, design.Samples(16, 64, 2, proposal=True), 2)
        loop = design.AdaptiveDesign(belief, likelihood, bounds, search=search, particles=1024)
        for _ in range(3):
            loop.tell([3.0], 1.0)
        assert loop.ask().device == bounds.device
        best = design.optimize_design(belief, likelihood, candidates=bounds, search=search).design
        gain = design.evaluate_policy(belief, likelihood, design.fixed_policy(bounds), 2, rollouts=16, contrasts=2048)
        return loop.posterior.mean, best, gain.lower / 5

    return work


def policies(device):
    prior, bounds = (
        [Categorical(one(device).repeat(2)), Normal(0 * one(device), 1.0)],
        torch.tensor([[0.0], [3.0]], device=device).double(),
    )

    def clipped(theta, x):
        return design.Censored(Normal(theta.sum(-1) * x[..., 0], 0.1), -9, 9)

    search, first = design.Search(8, 2, 2, design.Samples(16, 64, 2), 2, 1, 2), design.fixed_policy(bounds[1:])
    planner = design.LookaheadPolicy(prior, clipped, bounds, steps=2, search=search, particles=64)
    network = design.train_policy(prior, clipped, bounds, 2, iterations=2)
    assert isinstance(network, design.NetworkPolicy)
    assert network([([1.0], 1.0)]).device == bounds.device
    gain = design.evaluate_policy(prior, clipped, planner, 2, rollouts=16, contrasts=2048)
    sharp = design.evaluate_policy(prior, lambda t, x: Normal(t.sum(-1), 1e-6 * x[..., 0]), first, 1, rollouts=16)
    return gain.lower / 5, sharp.lower / 20


@mock.patch("phidro.design.estimators.variational._STEPS", 80)
def targets(device):
    prior, x = Normal(torch.zeros(2, dtype=torch.float64, device=device), 1.0), rand(2, 2).to(device)
    options = {"target": lambda theta: theta.sum(-1), "samples": design.Samples(128, 512, 8)}
    policy = design.fixed_policy(x)
    return [
        design.expected_information_gain(prior, line, x, **options).value,
        design.expected_information_gain(
            prior, design.Simulator(lambda t, d: line(t, d).sample()), x[0], **options
        ).value,
        design.evaluate_policy(prior, line, policy, 2, rollouts=64, target=[0]).value / 3,
    ]


def one(device):
    return torch.ones(1, dtype=torch.float64, device=device)


EXACT = {
    "worst_case": derivatives,
    "WassersteinBall": transport,
    "MMDBall": mmd,
    "RobustPosteriorMean": of_a_model(phidro.RobustPosteriorMean),
    "RobustUpperConfidenceBound": of_a_model(phidro.RobustUpperConfidenceBound),
    "RobustAverageConfidenceBound": perturbed,
    "RobustThompsonSampling": of_a_model(phidro.RobustThompsonSampling),
    "RobustModel": robust_model,
    "RobustKnowledgeGradient choose_context": lookahead,
    "DualUpperConfidenceBound optimize_dual_acqf": dual,
    "PhiRiskMeasure MultiOutputPhiRiskMeasure": risk_measures,
    "theory": lambda device: phidro.theory.information_gain_bound(torch.eye(4, device=device).double(), 3, 0.1),
    "Optimizer": study(phidro.Real(0, 1), phidro.Real(0, 1), divergence="wasserstein"),
    "Optimizer with several outcomes and equipment": laboratory,
    "Optimizer with levels": study(
        phidro.Integer(0, 3), phidro.Categorical([0, 1, 2]), 8, reference=[{"c": 0}, {"c": 1}], choose_context=True
    ),
}
SAMPLED = {  # a prior or a likelihood on a GPU draws with its generator
    "expected_information_gain expected_posterior_variance worst_case_expected_gain": criteria,
    "AdaptiveDesign GreedyPolicy": sequential(lambda device: Normal(0 * one(device), 1.0), line, True),
    "LookaheadPolicy train_policy NetworkPolicy Censored": policies,
    "Simulator and targets": targets,
    "optimize_design, prior on the CPU": sequential(lambda device: Beta(2 * one(device), 2.0), line, False),
    "evaluate_policy, atoms on the CPU": sequential(lambda device: Categorical(one(device).repeat(3)), coin, False),
}


def on_cpu(work, device):
    torch.manual_seed(0)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), work(device))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EXACT, *SAMPLED])
def test_a_gpu_gives_what_the_cpu_does(name, device):
    work, tolerance = (EXACT[name], 1e-3) if name in EXACT else (SAMPLED[name], 0.15)
    if device == "sim":
        with sys.modules["tests.simulated_device"].counting() as counts:
            there = on_cpu(work, device)
        assert counts["kernel"] > 0
        assert counts["draw"] == 0 or name in SAMPLED  # or a seed would mean something else on a real GPU
    else:
        there = on_cpu(work, device)
    torch.testing.assert_close(there, on_cpu(work, "cpu"), atol=tolerance, rtol=0)


@pytest.mark.gpu
def test_the_runner_takes_a_gpu_when_told_to_but_not_for_a_small_run(tmp_path, device):
    from phidro.bench import Config, run_config
    from phidro.bench.folder import ResultFolder

    config = Config(problems=["ridge"], methods=["phidro"], seeds=1, initial=5, steps=1, radius=1, contexts=16)
    for where in (device, "auto"):
        run_config(config, tmp_path / where, where)
    [there], [here] = (ResultFolder(tmp_path / where).runs() for where in (device, "auto"))
    assert [run.provenance["device"].startswith("cpu") for run in (there, here)] == [False, True]
    assert there.experiments[-1].regret == pytest.approx(here.experiments[-1].regret, abs=1e-3)


@pytest.mark.gpu
def test_the_gpu_benchmark_writes_its_table(tmp_path, device, monkeypatch):
    tiny = {"rows": 12, "contexts": 8, "designs": 1, "studies": 2}
    cases = {title: (work, [{key: tiny[key] for key in sizes[0]}]) for title, (work, sizes) in speed_gpu.CASES.items()}
    monkeypatch.setattr(speed_gpu, "CASES", cases)
    monkeypatch.setattr(speed_gpu, "seconds", lambda *arguments: (1.0, None))
    speed_gpu.report(device, tmp_path / "table.md")
    rows = (tmp_path / "table.md").read_text().splitlines()[4:]
    assert len(rows) == len(cases)
    assert max(float(row.split("|")[-2]) for row in rows) < 0.02


def test_the_gpu_tests_and_benchmark_need_no_optional_package_and_no_installation():
    code = """
import importlib.metadata, sys, pytest
sys.modules.update(dict.fromkeys(["ax", "cvxpy", "clarabel", "dask", "distributed", "pooch"]))
importlib.metadata.version = lambda name, plain=importlib.metadata.version: plain(name.replace("phidro", "absent"))
import benchmarks.speed_gpu, phidro.bench.trial
phidro.bench.trial.provenance("cpu")
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
