"""Why a robust bound explores more than the mean's: how much of Hartmann-6's space each still finds promising.

python -m benchmarks.exploration
"""

import torch
from torch import Tensor

import phidro
from phidro.bench.lookup import find_problem
from phidro.bench.problems import as_columns
from phidro.gp import fit_hyperparameters
from phidro.study.method import default_gp

EXPERIMENTS, SEEDS, BETA = 50, range(100, 105), 4.0
BOUNDS = [phidro.RobustUpperConfidenceBound, phidro.RobustAverageConfidenceBound]


def promising_shares(seed: int) -> Tensor:
    """Return the share of random decisions whose bound beats the best one tried, by bound and radius (0, 1)."""
    torch.manual_seed(seed)
    problem = find_problem("hartmann6")
    contexts = as_columns(problem.contexts, problem.reference)
    optimizer = phidro.Optimizer(
        problem.parameters, problem.contexts, "y", radius=1, reference=problem.reference, seed=seed, refit_every=3
    )
    for context in contexts[torch.randint(len(contexts), (EXPERIMENTS,))]:
        [row] = optimizer.ask()
        outcome = problem.outcomes(as_columns(problem.parameters, [row]), context[None])
        optimizer.tell([row | {"c1": context.item(), "y": outcome.item()}])
    inputs, outcomes = torch.tensor(optimizer.history.to_numpy()).split([6, 1], -1)
    model = default_gp(inputs, (outcomes - outcomes.mean()) / outcomes.std(), 5)
    fit_hyperparameters(model)
    anywhere, shares = torch.rand(2048, 1, 5, dtype=torch.float64), torch.empty(2, 2)
    for radius in (0, 1):
        ball = phidro.PhiBall(contexts, "chi2", radius)
        best = phidro.RobustPosteriorMean(model, ball)(inputs[:, None, :5]).max()
        shares[:, radius] = torch.stack(
            [(bound(model, ball, BETA)(anywhere) > best).double().mean() for bound in BOUNDS]
        )
    return shares


if __name__ == "__main__":
    torch.set_num_threads(1)
    for bound, shares in zip(BOUNDS, torch.stack([promising_shares(seed) for seed in SEEDS]).mean(0), strict=True):
        print(f"{bound.__name__}: {shares[0]:.1%} at radius 0, {shares[1]:.1%} at radius 1")
