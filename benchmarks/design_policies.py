"""Total information of design policies: python -m benchmarks.design_policies death|random|greedy."""

import math
import sys
import time

import torch

from phidro import design
from tests.design.problems import PROBLEMS, standard_normal, tensor

DEATH, LOCATION = PROBLEMS["death_process_dad"], PROBLEMS["location_finding_1"]
TIMES = torch.logspace(math.log10(0.3), math.log10(30), 41, dtype=torch.float64).unsqueeze(-1)
PLANE = tensor([[-4, -4], [4, 4]])

RUNS = {
    "death": lambda: design.evaluate_policy(*DEATH, design.GreedyPolicy(*DEATH, candidates=TIMES), 4, rollouts=2048),
    "random": lambda: design.evaluate_policy(
        *LOCATION, design.random_policy(standard_normal(2)), 30, rollouts=768, contrasts=500_000
    ),
    "greedy": lambda: design.evaluate_policy(
        *LOCATION, design.GreedyPolicy(*LOCATION, PLANE), 30, rollouts=32, contrasts=500_000
    ),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    started = time.perf_counter()
    total = RUNS[sys.argv[1]]()
    print(
        f"value {total.value:.3f}, lower {total.lower:.3f}, upper {total.upper:.3f}, noise {total.noise:.3f}, "
        f"{time.perf_counter() - started:.0f} s"
    )
