"""Time to a given RMSE, beside Pyro's `nmc_eig`: python -m benchmarks.design_speed [problem]. Needs pyro-ppl.

Both run without argument validation. Pyro gets its best inner sample size, and calls of the size that runs fastest.
The mean of such calls has MSE = bias^2 + variance / outer samples, so its time follows from its measured bias,
variance and time per outer sample. Its bias is taken against its own largest inner sample, which counts as unbiased.
phidro's RMSE is measured against the truth.
"""

import math
import sys
import time
from functools import partial
from statistics import median

import pyro
import pyro.distributions
import torch
from pyro.contrib.oed.eig import nmc_eig

from phidro import design
from tests.design.problems import PROBLEMS, REFERENCE, PositiveNormal, tensor

CASES = {"huan_marzouk_1": [1.0], "death_process_dad": [1], "pharmacokinetic": [0.5, 4.0, 17.0]}
RMSES = (0.01, 0.005)
PYRO_INNER = [2**k for k in range(7, 16)]
PYRO_OUTER, PYRO_CALLS = 64, 300
SIZES = [(2**k // ratio, 2**k, copies) for k in range(4, 14) for ratio in (1, 2, 4, 8) for copies in (2, 4, 8)]
SEEDS = 100


class PyroPositiveNormal(PositiveNormal, pyro.distributions.TorchDistribution):
    pass


def as_pyro(distribution):
    if isinstance(distribution, PositiveNormal):
        return PyroPositiveNormal()
    base = distribution.base_dist
    parameters = {name: getattr(base, name) for name in base.arg_constraints if name in vars(base)}
    return getattr(pyro.distributions, type(base).__name__)(**parameters)


def pyro_model(prior, likelihood):
    prior = as_pyro(prior).to_event(1)

    def model(designs):
        theta = pyro.sample("theta", prior.expand(designs.shape[:-1]))
        pyro.sample("y", as_pyro(likelihood(theta, designs)).to_event(1))

    return model


def timed(run):
    started = time.perf_counter()
    value = run()
    return time.perf_counter() - started, value


def pyro_times(name, point):
    """Return, for each RMSE, the least seconds and the outer and inner sizes that take them."""
    model, values = pyro_model(*PROBLEMS[name]), torch.empty(PYRO_CALLS, len(PYRO_INNER), dtype=torch.float64)
    run = partial(nmc_eig, model, point, "y", "theta")
    for seed in range(PYRO_CALLS):
        for column, inner in enumerate(PYRO_INNER):
            torch.manual_seed(seed)  # the same outer sample for every inner size, so that the biases stand out
            values[seed, column] = run(N=PYRO_OUTER, M=inner)
    options = {rmse: [] for rmse in RMSES}
    for inner, column in zip(PYRO_INNER, values.mT, strict=True):
        bias, variance = (column - values[:, -1]).mean().clamp(min=0), PYRO_OUTER * column.var()
        outers = [2**k // inner for k in range(16, 22)]
        each = min(timed(partial(run, N=outer, M=inner))[0] / outer for outer in outers for _ in range(3))
        for rmse in RMSES:
            if bias < rmse:
                outer = math.ceil(variance / (rmse**2 - bias**2))
                options[rmse].append((each * outer, outer, inner))
    print(f"Pyro's mean at its largest inner size: {values[:, -1].mean():.3f}")
    return {rmse: min(found) for rmse, found in options.items()}


def phidro_times(name, point, truth):
    """Return, for each RMSE, the seconds, measured RMSE and sizes of the first sample, by terms, that reaches it."""
    found = {}
    for sizes in sorted(SIZES, key=math.prod):
        run = partial(design.expected_information_gain, *PROBLEMS[name], point, samples=design.Samples(*sizes))
        wanted, runs = max(set(RMSES) - set(found)), []
        while len(runs) < SEEDS and sum((value - truth) ** 2 for _, value in runs) <= SEEDS * wanted**2:
            seconds, gain = timed(partial(run, seed=len(runs)))
            runs.append((seconds, gain.value.item()))
        if len(runs) == SEEDS:
            error = math.sqrt(sum((value - truth) ** 2 for _, value in runs) / SEEDS)
            result = median(seconds for seconds, _ in runs), error, sizes
            found = {rmse: result for rmse in RMSES if error <= rmse} | found
        if len(found) == len(RMSES):
            break
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        point = tensor(CASES[name])
        truth = next(row["eig"] for row in REFERENCE["static"][name]["values"] if row["design"] == CASES[name])
        with pyro.validation_enabled(False):  # this sets torch's default too
            ours, theirs = phidro_times(name, point, truth), pyro_times(name, point)
        for rmse in RMSES:
            (seconds, error, sizes), (peer, outer, inner) = ours[rmse], theirs[rmse]
            print(
                f"{name} (truth {truth:.3f}), RMSE {rmse}: phidro {1e3 * seconds:.1f} ms ({sizes}, RMSE {error:.4f}); "
                f"Pyro {1e3 * peer:.0f} ms (N {outer}, M {inner}); ratio {peer / seconds:.0f}",
                flush=True,
            )
