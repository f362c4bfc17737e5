"""qLogNEI on a RobustModel against stock BoTorch with AppendFeatures and CVaR, and the cost of Thompson batches.

    python -m benchmarks.speed_nei [--device cuda]

Both routes get the same fitted GP, contexts and candidates, and BoTorch's default arguments: pruning with 2,048
samples, then 512 samples. The stock route keeps its cached Cholesky root and is timed at its best batch size.
The memory figures need Linux.
"""

import argparse
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from botorch.acquisition import AcquisitionFunction, qLogNoisyExpectedImprovement
from botorch.acquisition.risk_measures import CVaR
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.models.transforms.input import AppendFeatures
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from rich.console import Console
from rich.table import Table
from torch import Tensor

import phidro
from benchmarks.timing import limit_memory, peak_gigabytes, seconds, with_gradient
from phidro.gp import fit_hyperparameters

N_TRAIN, N_CANDIDATES, D_X = 100, 64, 5
SEEDS = 5
HEADROOM = 6  # GB that a measured process may add


class Problem:
    """Hartmann-6 at random points, with its last input as the context. Other kinds than "rbf" have 50 points."""

    def __init__(self, n_contexts: int, seed: int, device: str, kind: str = "rbf") -> None:
        torch.manual_seed(seed)
        points, contexts, candidates = (
            torch.rand(shape, dtype=torch.float64).to(device)
            for shape in [(N_TRAIN if kind == "rbf" else 50, D_X + 1), (n_contexts, 1), (N_CANDIDATES, 1, D_X)]
        )
        if kind == "mixed":  # the first column is one of three categories
            points[:, 0], candidates[..., 0] = (2 * points[:, 0]).round() / 2, (2 * candidates[..., 0]).round() / 2
        outcomes = Hartmann(negate=True).to(device)(points)[:, None]
        self.baseline, self.candidates, self.ball = points[:, :D_X], candidates, phidro.PhiBall(contexts, "chi2", 0.5)
        self.bounds = points.new_tensor([[0] * D_X, [1] * D_X])
        kernel = get_covar_module_with_dim_scaled_prior(D_X + 1, use_rbf_kernel=kind != "Matérn")
        build = (
            partial(MixedSingleTaskGP, cat_dims=[0]) if kind == "mixed" else partial(SingleTaskGP, covar_module=kernel)
        )
        self.model = build(points, outcomes)
        fit_hyperparameters(self.model)
        self.appending = SingleTaskGP(points, outcomes, input_transform=AppendFeatures(contexts))
        self.appending.load_state_dict(self.model.state_dict(), strict=False)
        self.appending.eval()

    def robust(self) -> AcquisitionFunction:
        return qLogNoisyExpectedImprovement(phidro.RobustModel(self.model, self.ball), self.baseline)

    def stock(self) -> AcquisitionFunction:
        return qLogNoisyExpectedImprovement(self.appending, self.baseline, objective=CVaR(0.5, len(self.ball.contexts)))

    def thompson_batch(self) -> Tensor:
        draws = phidro.RobustThompsonSampling(self.model, self.ball)
        return optimize_acqf(draws, self.bounds, q=32, num_restarts=4, raw_samples=256, sequential=True)[0]

    def evaluate(self, acquisition: AcquisitionFunction, batch_size: int = N_CANDIDATES) -> Tensor:
        """Return the gradient of the acquisition at every candidate."""
        return torch.cat([with_gradient(acquisition, block)[1] for block in self.candidates.split(batch_size)])


def time_route(problem: Problem, build: Callable[[], AcquisitionFunction], device: str) -> dict[str, float]:
    """Time one route, warm and at its best batch size."""

    def ready() -> AcquisitionFunction:
        acquisition = build()
        acquisition(problem.candidates[:1])  # draws the base samples
        return acquisition

    building, acquisition = seconds(ready, 3, device)
    evaluating = min(seconds(partial(problem.evaluate, acquisition, size), 3, device)[0] for size in (4, 16, 64))
    return {
        "build": building,
        "evaluate": evaluating,
        "both": building + evaluating,
        "kept": len(acquisition.X_baseline),
    }


def peak_memory(route: str, n_contexts: int, device: str, kind: str = "rbf") -> str:
    """Build and evaluate in this process, which should be a fresh one, and describe the memory that it took."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    problem = Problem(n_contexts, 0, device, kind)
    if device == "cpu":
        limit_memory(HEADROOM)
    else:
        torch.cuda.set_per_process_memory_fraction(HEADROOM * 2**30 / torch.cuda.mem_get_info()[1])
    start = time.perf_counter()
    try:
        problem.evaluate(getattr(problem, route)()).cpu()
    except RuntimeError as error:
        if (asked := re.search(r"tried to allocate ([\d.]+) (bytes|GiB)", str(error), re.IGNORECASE)) is None:
            raise
        return f"asks for {float(asked[1]) * (2**30 if asked[2] == 'GiB' else 1) / 1e9:.1f} GB at once"
    elapsed = time.perf_counter() - start
    peak = peak_gigabytes() if device == "cpu" else torch.cuda.max_memory_allocated() / 1e9
    return f"{peak:.2f} GB, {elapsed:.1f} s"


def in_fresh_process(route: str, n_contexts: int, device: str, kind: str = "rbf") -> str:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_memory, route, n_contexts, device, kind).result()


def report(device: str = "cpu") -> None:
    """Print the table."""
    torch.set_num_threads(1)
    table = Table("", "phidro", "stock BoTorch", "ratio, median (range)", title=f"qLogNEI on {device}")
    with warnings.catch_warnings(action="ignore"):  # the stock route adds jitter at nearly every call
        problems = [Problem(32, seed, device) for seed in range(SEEDS)]
        runs = [[time_route(each, build, device) for build in (each.robust, each.stock)] for each in problems]
    for step in ("build", "evaluate", "both"):
        ratios = [stock[step] / ours[step] for ours, stock in runs]
        table.add_row(
            f"32 contexts: {step}",
            *(f"{statistics.median(run[step] for run in side):.3f} s" for side in zip(*runs, strict=True)),
            f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        )
    table.add_row(
        "by seed: points kept by pruning",
        *(" ".join(str(run["kept"]) for run in side) for side in zip(*runs, strict=True)),
        " ".join(f"{stock['evaluate'] / ours['evaluate']:.1f}" for ours, stock in runs) + " (evaluate)",
    )
    table.add_row("512 contexts: both", *(in_fresh_process(route, 512, device) for route in ("robust", "stock")))
    for kind in ("Matérn", "mixed"):
        table.add_row(f"256 contexts, {kind} GP of 50 rows: both", in_fresh_process("robust", 256, device, kind))
    for n_contexts in (32, 512):
        batch = seconds(Problem(n_contexts, 0, device).thompson_batch, 1, device)[0]
        table.add_row(f"{n_contexts} contexts: Thompson batch of 32", f"{batch:.1f} s")
    Console(width=120).print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    report(parser.parse_args().device)
