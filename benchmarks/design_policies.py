"""Total information of design policies: python -m benchmarks.design_policies death|random|greedy [seed]."""

import math
import sys
import time

import torch

from phidro import design
from tests.design.problems import PROBLEMS, standard_normal, tensor

DEATH, LOCATION = PROBLEMS["death_process_dad"], PROBLEMS["location_finding_1"]
TIMES = torch.logspace(math.log10(0.3), math.log10(30), 41, dtype=torch.float64).unsqueeze(-1)
PLANE = tensor([[-4, -4], [4, 4]])

# Problem, policy, steps, rollouts and contrasts.
RUNS = {
    "death": (DEATH, design.GreedyPolicy(*DEATH, candidates=TIMES), 4, 2048, None),
    "random": (LOCATION, design.random_policy(standard_normal(2)), 30, 768, 500_000),
    "greedy": (LOCATION, design.GreedyPolicy(*LOCATION, PLANE), 30, 32, 500_000),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    problem, policy, steps, rollouts, contrasts = RUNS[sys.argv[1]]
    seed, started = int(sys.argv[2]) if sys.argv[2:] else 0, time.perf_counter()
    total = design.evaluate_policy(*problem, policy, steps, rollouts=rollouts, contrasts=contrasts, seed=seed)
    print(
        f"value {total.value:.3f}, lower {total.lower:.3f}, upper {total.upper:.3f}, noise {total.noise:.3f}, "
        f"{time.perf_counter() - started:.0f} s"
    )
