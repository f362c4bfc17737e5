"""``WassersteinBall`` beside the linear program in SciPy's HiGHS."""

from functools import partial
from itertools import product

import numpy as np
import scipy.optimize
import scipy.sparse
import torch

import phidro
from benchmarks.timing import seconds, uniform
from phidro.ambiguity import stacked

ROWS, CONTEXTS, RADIUS = 512, 100, 0.05
PEER_ROWS = 4


def peer(values: np.ndarray, cost: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the median seconds per row at the quickest of four settings, with sparse matrices, and the answers."""
    sources = scipy.sparse.kron(scipy.sparse.eye(CONTEXTS), np.ones((1, CONTEXTS))).tocsr()
    limits = {"A_ub": cost.reshape(1, -1), "b_ub": [RADIUS], "A_eq": sources, "b_eq": np.full(CONTEXTS, 1 / CONTEXTS)}
    tried = []
    for method, presolve in product(["highs-ds", "highs-ipm"], [False, True]):
        solve = partial(scipy.optimize.linprog, **limits, method=method, options={"presolve": presolve})
        times, results = zip(*(seconds(partial(solve, np.tile(row, CONTEXTS)), 1) for row in values), strict=True)
        tried.append((float(np.median(times)), np.array([result.fun for result in results])))
    return min(tried, key=lambda pair: pair[0])


def report() -> None:
    """Print a row for each kind of contexts and values."""
    print(f"\nWassersteinBall, {CONTEXTS} contexts, radius {RADIUS}; times are for one of {ROWS} rows\n")
    print("| Dimensions | Values | phidro, ms | HiGHS, ms | Ratio | For a single row | Largest difference |")
    print("|---" * 7 + "|")
    for d, kind in product([1, 3], ["Smooth", "Random"]):
        contexts, values = uniform(CONTEXTS, d), uniform(ROWS, CONTEXTS, seed=1)
        if kind == "Smooth":
            values = torch.sin((12 * values[:, :d] - 6) @ contexts.T + 6 * values[:, -1:])
        ball = phidro.WassersteinBall(contexts, RADIUS)
        (ours, result), (single, _) = (seconds(partial(ball.worst_case, each)) for each in (values, values[0]))
        theirs, answers = peer(values[:PEER_ROWS].numpy(), (contexts[:, None] - contexts).norm(dim=-1).numpy())
        difference = abs(answers - result.value[:PEER_ROWS].numpy()).max()
        figures = f"{1e3 * ours / ROWS:.3f} | {1e3 * theirs:.0f} | {theirs * ROWS / ours:.0f} | {theirs / single:.0f}"
        print(f"| {d} | {kind} | {figures} | {difference:.0e} |")
    report_regions()


def report_regions() -> None:
    """Print what a study gains and loses by moving mass only to the lowest context of each region."""
    print(f"\nA study's worst case beside the exact one, at radius {RADIUS}, on sums of 8 waves\n")
    print("| Contexts | Dimensions | Study, ms | Exact, ms | Mean share of the loss missed | Largest |")
    print("|---" * 6 + "|")
    for n, d in product([200, 1000], [2, 4, 10]):
        contexts, waves = uniform(n, d), uniform(64, 8, d + 1, seed=1)
        values = torch.sin((12 * waves[..., :d] - 6) / d**0.5 @ contexts.T + 6 * waves[..., d:]).sum(1)
        ball = phidro.WassersteinBall(contexts, RADIUS)
        solvers = stacked([ball], contexts.device), ball
        (quick, found), (slow, exact) = (seconds(partial(each.worst_case, values[None])) for each in solvers)
        missed = (found.value - exact.value) / (values.mean(-1) - exact.value)
        times = f"{1e3 * quick / len(values):.2f} | {1e3 * slow / len(values):.1f}"
        print(f"| {n:,} | {d} | {times} | {missed.mean():.1%} | {missed.max():.1%} |")
