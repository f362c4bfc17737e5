"""The analytic classes, and a whole ``ask``, beside stock BoTorch on the plain mean of UCBs."""

import time
from functools import partial

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import InputPerturbation
from botorch.optim import optimize_acqf
from gpytorch.kernels import MaternKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

import phidro
from benchmarks.timing import example_gp, example_study, in_turn, observations, seconds, uniform, with_gradient


class MeanOfBounds(AcquisitionFunction):
    """The mean over contexts of mu + 2 sigma, from ``model.posterior`` in blocks of 32, 2,048 points a call."""

    def __init__(self, model: SingleTaskGP, contexts: Tensor, blocked: bool = True) -> None:
        super().__init__(model.requires_grad_(False))
        self.contexts, self.blocked = contexts, blocked

    def bounds(self, X: Tensor) -> Tensor:
        points = torch.cat([X.expand(-1, len(self.contexts), -1), self.contexts.expand(len(X), -1, -1)], -1)
        calls = points.view(-1, 32, points.shape[-1]).split(64) if self.blocked else [points]
        posteriors = (self.model.posterior(call) for call in calls)
        return torch.cat([each.mean + 2 * each.variance.sqrt() for each in posteriors]).view(len(X), -1)

    def forward(self, X: Tensor) -> Tensor:
        return self.bounds(X).mean(-1)


def compare_bounds(label: str, n_contexts: int, d_c: int = 1, rbf: bool = True, blocked: bool = True) -> None:
    """Time value and gradient at 64 candidates, and check both against the worst case of the peer's bounds."""
    model, contexts, X = example_gp(d_c=d_c, rbf=rbf), uniform(n_contexts, d_c), uniform(64, 1, 3, seed=3)
    ball, peer = phidro.PhiBall(contexts, "chi2", 0.5), MeanOfBounds(model, contexts, blocked)
    ours, actual = seconds(partial(with_gradient, phidro.RobustUpperConfidenceBound(model, ball), X), repeats=9)
    theirs, _ = seconds(partial(with_gradient, peer, X), repeats=3)
    expected = with_gradient(lambda X: ball.worst_case(peer.bounds(X)).value, X)
    difference = max((one - other).abs().max().item() for one, other in zip(actual, expected, strict=True))
    print(f"| {label} | {1e3 * ours:.1f} | {1e3 * theirs:,.0f} | {theirs / ours:.1f} | {difference:.0e} |")


def compare_perturbations(n: int) -> None:
    """Time the bound on a model with ``InputPerturbation``, beside the mean of the bounds of its own posterior."""
    model, shifts, X = example_gp(d_c=1), 0.1 * uniform(n, 4), uniform(64, 1, 4, seed=3)
    model.input_transform = InputPerturbation(shifts).eval()
    ball = phidro.PhiBall(shifts, "chi2", 0.5)

    def bounds(X: Tensor) -> Tensor:
        posteriors = (model.posterior(block) for block in X.split(max(2048 // n, 1)))
        return torch.cat([each.mean + 2 * each.variance.sqrt() for each in posteriors])[..., 0]

    ours, actual = seconds(
        partial(with_gradient, phidro.RobustUpperConfidenceBound(model.requires_grad_(False), ball), X)
    )
    theirs, _ = seconds(partial(with_gradient, lambda X: bounds(X).mean(-1), X), repeats=3)
    expected = with_gradient(lambda X: ball.worst_case(bounds(X)).value, X)
    difference = max((one - other).abs().max().item() for one, other in zip(actual, expected, strict=True))
    print(
        f"| {n} input perturbations | {1e3 * ours:.1f} | {1e3 * theirs:,.0f} | {theirs / ours:.1f} | {difference:.0e} |"
    )


def compare_default(kernel: str, d_c: int) -> None:
    """Time the default acquisition of ``Optimizer`` in 2,048 contexts. It scores something else than the peer does."""
    model, contexts, X = example_gp(d_c=d_c, rbf=kernel == "RBF"), uniform(2048, d_c), uniform(64, 1, 3, seed=3)
    if kernel == "Matérn factors":
        factors = [MaternKernel(active_dims=dims).double() for dims in (range(3), range(3, 3 + d_c))]
        factors[0].lengthscale = factors[1].lengthscale = 0.3
        model.covar_module = factors[0] * factors[1]
    acquisition = phidro.Method().acquisition(model, phidro.PhiBall(contexts, "chi2", 0.5))
    started = time.perf_counter()
    with_gradient(acquisition, X)
    first = time.perf_counter() - started
    ours, theirs = in_turn(*(partial(with_gradient, each, X) for each in (acquisition, MeanOfBounds(model, contexts))))
    print(f"| {kernel} | {d_c} | {1e3 * first:.0f} | {1e3 * ours:.1f} | {1e3 * theirs:,.0f} | {theirs / ours:.1f} |")


def compare_steps() -> None:
    """Time a whole step, with the fit, from the same data and with the same restarts and raw samples."""
    (inputs, outcomes), contexts, search = observations(100, 1), uniform(256, 1), phidro.Method()

    def ask(chosen: bool) -> None:
        example_study(100, 256, choose_context=chosen).ask()

    def stock_step() -> None:
        torch.manual_seed(0)
        model = SingleTaskGP(inputs, outcomes)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        bounds = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64)
        optimize_acqf(MeanOfBounds(model, contexts), bounds, 1, search.num_restarts, search.raw_samples)

    *times, theirs = in_turn(partial(ask, False), partial(ask, True), stock_step, rounds=8)
    for label, ours in zip(["a whole `ask` with the fit", "the same with a look-ahead"], times, strict=True):
        print(f"| {label}, 256 contexts | {1e3 * ours:.0f} | {1e3 * theirs:,.0f} | {theirs / ours:.1f} | |")


def report() -> None:
    """Print a row for each case."""
    print("\nRobust UCB with gradient, 64 candidates, 100 training points\n")
    print("| case | phidro, ms | BoTorch, ms | ratio | largest difference |\n" + "|---" * 5 + "|")
    compare_bounds("256 contexts, peer in one `posterior` call", 256, blocked=False)
    compare_bounds("256 contexts", 256)
    compare_bounds("2,048 contexts", 2048)
    compare_bounds("256 contexts in two dimensions", 256, d_c=2)
    compare_bounds("256 contexts, Matérn kernel", 256, rbf=False)
    compare_perturbations(32)
    compare_perturbations(256)
    compare_steps()
    print("\nThe default acquisition with gradient, 2,048 contexts\n")
    print("| kernel | context dimensions | first call, ms | phidro, ms | BoTorch, ms | ratio |\n" + "|---" * 6 + "|")
    for kernel in ("RBF", "Matérn factors", "one Matérn"):
        for d_c in (1, 2, 8):
            compare_default(kernel, d_c)
