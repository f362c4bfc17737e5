"""Seconds per acquisition step against the number of contexts: a chi2 ball beside the matching MMD ball.

A step builds the ball and maximises ``RobustUpperConfidenceBound`` with ``optimize_acqf``. Both balls get the same
fitted GP of Hartmann-3, restarts, raw samples and seeds. Matching the radius is not timed. Two more figures
explain the ratio: a step at radius 0, which is all that is not the adversary, and the worst cases of the raw samples.

    python -m benchmarks.mmd_step
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from botorch.utils.sampling import draw_sobol_samples
from threadpoolctl import threadpool_limits
from torch import Tensor

from phidro import AmbiguitySet, MMDBall, PhiBall, RobustUpperConfidenceBound
from phidro.gp import fit_hyperparameters

CONTEXTS = (30, 100, 500)
SEEDS = range(7)
OBSERVATIONS, RESTARTS, RAW_SAMPLES = 50, 8, 512  # the search is the Optimizer's default size
CUBE = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64)


def fitted_gp(seed: int) -> SingleTaskGP:
    points = draw_sobol_samples(CUBE, OBSERVATIONS, 1, seed=seed)[:, 0]
    model = SingleTaskGP(points, Hartmann(3, negate=True)(points)[:, None])
    fit_hyperparameters(model)
    return model


def step(model: SingleTaskGP, make_ball: Callable[[], AmbiguitySet], seed: int) -> None:
    torch.manual_seed(seed)
    acquisition = RobustUpperConfidenceBound(model, make_ball())
    optimize_acqf(acquisition, CUBE[:, :2], q=1, num_restarts=RESTARTS, raw_samples=RAW_SAMPLES)


def raw_values(model: SingleTaskGP, ball: PhiBall, seed: int) -> Tensor:
    """Return the upper confidence bounds that a step hands to the ball for its raw samples."""
    acquisition, x = RobustUpperConfidenceBound(model, ball), draw_sobol_samples(CUBE[:, :2], RAW_SAMPLES, 1, seed=seed)
    return acquisition.optimistic_values(acquisition.route(x[:, 0]), x[:, 0], acquisition.beta).detach()


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main() -> None:
    models = [fitted_gp(seed) for seed in SEEDS]
    print("| Contexts | φ step | MMD step | Ratio (range) | Step at radius 0 | φ solves | MMD solves | Ratio |")
    print("|---" * 8 + "|")
    for n in CONTEXTS:
        contexts = torch.linspace(0, 1, n, dtype=torch.float64)[:, None]
        make_phi, make_mean = (partial(PhiBall, contexts, "chi2", radius) for radius in (1.0, 0.0))
        make_mmd = partial(MMDBall, contexts, MMDBall.matching(make_phi()).radius)
        step(models[0], make_phi, 0)  # the first step pays for imports
        times = []
        for seed, model in zip(SEEDS, models, strict=True):
            values = raw_values(model, make_phi(), seed)
            steps = [seconds(step, model, make, seed) for make in (make_phi, make_mmd, make_mean)]
            times.append(steps + [seconds(make().worst_case, values) for make in (make_phi, make_mmd)])
        phi, mmd, mean, phi_solves, mmd_solves = (statistics.median(column) for column in zip(*times, strict=True))
        ratios = [row[1] / row[0] for row in times]
        print(
            f"| {n} | {phi:.3f} s | {mmd:.2f} s | {mmd / phi:.0f} ({min(ratios):.0f} to {max(ratios):.0f}) "
            f"| {mean:.3f} s | {phi_solves * 1e3:.1f} ms | {mmd_solves * 1e3:.0f} ms | {mmd_solves / phi_solves:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
