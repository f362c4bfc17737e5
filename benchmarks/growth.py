"""Time and peak memory of the robust UCB, with gradient, against contexts, training points and candidates.

python -m benchmarks.growth    # writes docs/figures/growth.png; needs Linux or macOS
"""

import multiprocessing
import resource
import sys
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

import phidro
from benchmarks.timing import example_gp, seconds, uniform, with_gradient

BASE = {"contexts": 1000, "training points": 100, "candidates": 32}
SWEEPS = {
    "contexts": [100, 1000, 10_000, 100_000],
    "training points": [20, 200, 2000],
    "candidates": [10, 100, 1000],
}
FORMS = {"RBF (product form)": True, "Matérn (dense form)": False}


def measure(sizes: dict[str, int], rbf: bool, gradient: bool = True) -> tuple[float, float]:
    """Return seconds, and the peak resident memory of this whole process in MB."""
    torch.set_num_threads(1)
    ball = phidro.PhiBall(uniform(sizes["contexts"], 1), "chi2", 0.5)
    acquisition = phidro.RobustUpperConfidenceBound(example_gp(sizes["training points"], rbf=rbf), ball)
    X = uniform(sizes["candidates"], 1, 3, seed=3)
    work = partial(with_gradient, acquisition, X) if gradient else partial(acquisition, X)
    took, _ = seconds(work, repeats=1)
    if took < 1:
        took, _ = seconds(work, repeats=4)
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    context = multiprocessing.get_context("forkserver")  # a fresh process for each peak, with the imports done once
    context.set_forkserver_preload(["timing", "phidro.acquisition"])
    figure = Figure(figsize=(9.5, 5.2), layout="constrained")
    panels = figure.subplots(2, 3, sharex="col", sharey="row")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for (top, bottom), (axis, sizes) in zip(panels.T, SWEEPS.items(), strict=True):
            for label, rbf in FORMS.items():
                times, peaks = zip(*(pool.apply(measure, (BASE | {axis: n}, rbf)) for n in sizes), strict=True)
                cells = [f"{n:,}: {1e3 * t:,.1f} ms, {mb:.0f} MB" for n, t, mb in zip(sizes, times, peaks, strict=True)]
                print(f"{label}, {axis}: {'; '.join(cells)}", flush=True)
                top.loglog(sizes, times, "o-", label=label)
                bottom.semilogx(sizes, peaks, "o-")
            bottom.set(xlabel=axis.capitalize())
        large = {"contexts": 10_000, "training points": 200, "candidates": 1024}
        for gradient in (True, False):
            took, peak = pool.apply(measure, (large, True, gradient))
            print(f"RBF, {large}, gradient={gradient}: {took:.2f} s, {peak:.0f} MB")
    panels[0, 0].set(ylabel="Seconds")
    panels[1, 0].set(ylabel="Peak process memory, MB", ylim=(0, 1.1 * panels[1, 0].get_ylim()[1]))
    panels[0, 0].legend(frameon=False)
    for axes in panels.flat:
        axes.grid(alpha=0.25)
    figure.savefig(Path(__file__).parents[1] / "docs/figures/growth.png", dpi=130)


if __name__ == "__main__":
    main()
