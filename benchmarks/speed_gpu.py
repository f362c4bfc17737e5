"""CUDA beside one CPU thread, at growing sizes."""

from collections.abc import Callable
from functools import partial

import torch
from timing import example_gp, seconds, uniform, with_gradient
from torch import Tensor

import phidro

_CPU_PATIENCE = 1.0  # seconds; once the CPU takes longer, larger sizes run on the GPU alone


def solver(rows: int, device: str) -> Callable[[], Tensor]:
    values = uniform(rows, 256, device=device)
    return lambda: phidro.worst_case(values, "chi2", 0.3).value


def bound(size: int, device: str) -> Callable[[], Tensor]:
    ball = phidro.PhiBall(uniform(size, 1, device=device), "chi2", 0.5)
    acquisition = phidro.RobustUpperConfidenceBound(example_gp(1000, device=device), ball)
    work = partial(with_gradient, acquisition, uniform(size, 1, 3, seed=3, device=device))
    return lambda: work()[1]


def sweep(title: str, prepare: Callable[[int, str], Callable[[], Tensor]], sizes: list[int], device: str) -> None:
    """Print the times at each size, and the first size at which the device wins."""
    print(f"\n{title}\n\n| size | {device}, ms | CPU, ms | speed-up | largest difference |\n" + "|---" * 5 + "|")
    on_cpu, wins = 0.0, []
    for size in sizes:
        on_device, actual = seconds(prepare(size, device), device=device)
        comparison = "| |"
        if on_cpu < _CPU_PATIENCE:
            on_cpu, expected = seconds(prepare(size, "cpu"), repeats=2)
            comparison = f"{1e3 * on_cpu:.1f} | {on_cpu / on_device:.1f} | {(actual.cpu() - expected).abs().max():.0e}"
            wins += [size] if on_device < on_cpu else []
        print(f"| {size:,} | {1e3 * on_device:.1f} | {comparison} |")
    print(f"\n{device} first wins at size {wins[0]:,}." if wins else f"\n{device} wins at no size that was compared.")


def report() -> None:
    """Print both sweeps."""
    print(torch.cuda.get_device_name())
    sweep("worst_case, chi2: rows of 256 contexts", solver, [10**power for power in range(1, 7)], "cuda")
    title = "Robust UCB with gradient, 1,000 training points: as many candidates as contexts"
    sweep(title, bound, [4**power for power in range(1, 7)], "cuda")
