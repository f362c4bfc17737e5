"""``worst_case`` beside CVXPY with Clarabel."""

import math
import time
import warnings
from functools import partial

import cvxpy as cp
import numpy as np
import torch

import phidro
from benchmarks.timing import seconds, uniform

ROWS, CONTEXTS, RADIUS = 2048, 256, 0.3
PEER_ROWS = 32  # the peer solves row by row, so its time per row does not depend on their number

# Each divergence as a function of q and the constant p, in a compact form that CVXPY accepts.
DIVERGENCES = {
    "chi2": lambda q, p: cp.sum_squares((q - p) / np.sqrt(p)),
    "kl": lambda q, p: cp.sum(cp.rel_entr(q, p)),
    "tv": lambda q, p: 2 * cp.sum(cp.pos(q - p)),
    "reverse_kl": lambda q, p: -p @ cp.log(q / p),
    "hellinger": lambda q, p: 2 - 2 * p @ cp.sqrt(q / p),
    "neyman_chi2": lambda q, p: p @ cp.inv_pos(q / p) - 1,
    "cressie_read:3": lambda q, p: (p @ cp.power(q / p, 3) - 1) / 6,
    "cressie_read:1.5": lambda q, p: (p @ cp.power(q / p, 1.5) - 1) / 0.75,
}


def peer(name: str, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the median seconds per row of a problem that is compiled once, and its answers (NaN where it fails)."""
    q, row = cp.Variable(CONTEXTS, nonneg=True), cp.Parameter(CONTEXTS)
    problem = cp.Problem(cp.Minimize(row @ q), [cp.sum(q) == 1, DIVERGENCES[name](q, weights) <= RADIUS])
    times, answers = [], []
    for row.value in values:
        started = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                answers.append(problem.solve(solver=cp.CLARABEL, max_threads=1))
        except cp.SolverError:
            answers.append(math.nan)
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:])), np.array(answers)


def report() -> None:
    """Print a row for each divergence, with equal and with uneven weights."""
    values = torch.special.ndtri(uniform(ROWS, CONTEXTS))
    print(f"\nworst_case, {ROWS} rows x {CONTEXTS} contexts, radius {RADIUS}\n")
    print("| divergence | weights | phidro, ms | Clarabel, ms | ratio | largest difference |\n" + "|---" * 6 + "|")
    for name in DIVERGENCES:
        for label, counts in [("equal", torch.ones(CONTEXTS).double()), ("uneven", 0.1 + uniform(CONTEXTS, seed=1))]:
            ours, result = seconds(partial(phidro.worst_case, values, name, RADIUS, counts), repeats=9)
            per_row, answers = peer(name, values[:PEER_ROWS].numpy(), (counts / counts.sum()).numpy())
            difference = np.nanmax(abs(answers - result.value[:PEER_ROWS].numpy()))
            times = f"{1e3 * ours:.1f} | {1e3 * per_row * ROWS:,.0f}"
            print(f"| {name} | {label} | {times} | {per_row * ROWS / ours:,.0f} | {difference:.0e} |")
