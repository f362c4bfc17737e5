"""A look-ahead step beside the rhoKG of BoTorch's risk-averse tutorial, and how good the choice of each is."""

import math
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from botorch.acquisition import qMultiFidelityKnowledgeGradient
from botorch.acquisition.risk_measures import CVaR
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import AppendFeatures
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

import phidro
from benchmarks.timing import uniform
from phidro.gp import Layout, bind

BOX = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
SEARCH = {"q": 1, "num_restarts": 10, "raw_samples": 128}  # the tutorial's, as are the function and CVaR at 0.7
CASES = [(8, 16, 10), (24, 16, 10)]  # rows, contexts and seeds


def models(rows: int, contexts: Tensor, seed: int) -> tuple[SingleTaskGP, SingleTaskGP]:
    """Return one fitted GP of the Branin function, plain and with the contexts appended to its input."""
    points, branin = uniform(rows, 2, seed=seed), Branin(negate=True, noise_std=5.0)
    outcomes = branin(torch.lerp(*branin.bounds, points))[:, None]
    plain, appending = (SingleTaskGP(points, outcomes, input_transform=t) for t in (None, AppendFeatures(contexts)))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(plain.likelihood, plain))
    appending.load_state_dict(plain.state_dict(), strict=False)
    return plain, appending.eval()


def ours(model: SingleTaskGP, ball: phidro.PhiBall) -> Tensor:
    return optimize_acqf(phidro.RobustKnowledgeGradient(model, ball, BOX[:, :1]), BOX, **SEARCH)[0]


def theirs(model: SingleTaskGP, ball: phidro.PhiBall) -> Tensor:
    risk = CVaR(alpha=0.7, n_w=len(ball.contexts))
    acquisition = qMultiFidelityKnowledgeGradient(model, 16, objective=risk, project=lambda X: X[..., :1])
    return optimize_acqf(acquisition, BOX, **SEARCH)[0]


@torch.no_grad()
def true_gains(model: SingleTaskGP, ball: phidro.PhiBall, points: Tensor) -> Tensor:
    """Return by how much the best decision then beats today's leader, with worst cases solved anew for 65 results."""
    decisions, n = torch.linspace(0, 1, 101, dtype=torch.float64)[:, None], len(ball.contexts)
    gp, normals = bind(model, Layout.of(decisions, ball.contexts)), torch.linspace(-4, 4, 65, dtype=torch.float64)
    each_context = torch.eye(n, dtype=torch.float64).repeat(101, 1)
    shifts = gp.shifts_at(decisions.repeat_interleave(n, 0), each_context, points).T.view(len(points), 101, n)
    now, chances = gp.mean(decisions), (-normals.square() / 2).softmax(0)
    leader = ball.worst_case(now).value.argmax()
    later = torch.stack([ball.worst_case(now + normals[:, None, None] * shift).value for shift in shifts])
    return (later.amax(-1) - later[..., leader]) @ chances


def timed(step: Callable[..., Tensor], *arguments: object) -> tuple[float, Tensor]:
    started = time.perf_counter()
    point = step(*arguments)
    return time.perf_counter() - started, point


def compare(rows: int, n: int, seed: int) -> list[float]:
    """Return both times, and the gains of both choices and of a random one, over that of the best on a grid."""
    torch.manual_seed(seed)
    ball = phidro.PhiBall((torch.arange(n, dtype=torch.float64)[:, None] + 0.5) / n, "cvar", 0.7)
    plain, appending = models(rows, ball.contexts, seed)
    times, points = zip(timed(ours, plain, ball), timed(theirs, appending, ball), strict=True)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 11, dtype=torch.float64)] * 2)
    gains = true_gains(plain, ball, torch.cat([*points, grid]))
    best = gains.max().item() if gains.max() > 1e-6 else math.nan  # no single result may be able to gain
    return [*times, *(gain.item() / best for gain in (gains[0], gains[1], gains[2:].mean()))]


def report() -> None:
    """Print a row for each case."""
    warnings.simplefilter("ignore")
    compare(8, 4, 0)
    print("\n| rows | contexts | seeds | phidro, s | rhoKG, s | ratio | share of the best gain | rhoKG's | at random |")
    print("|---" * 9 + "|")
    for rows, n, seeds in CASES:
        ours_s, theirs_s, *shares = zip(*(compare(rows, n, seed) for seed in range(seeds)), strict=True)
        quick, slow = statistics.median(ours_s), statistics.median(theirs_s)
        means = " | ".join(f"{np.nanmean(each):.2f}" for each in shares)
        print(f"| {rows} | {n} | {seeds} | {quick:.2f} | {slow:.1f} | {slow / quick:.0f} | {means} |", flush=True)
