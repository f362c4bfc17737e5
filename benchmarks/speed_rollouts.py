"""1,024 greedy rollouts of the discounting task, beside release 0.1.0, which takes about twenty minutes.

Check the release out beside the project first: ``git worktree add ../phidro-0.1.0 724fb97``.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import torch
from torch.distributions import Bernoulli, Distribution, HalfNormal, LogNormal, constraints

from phidro import design

ROOT = Path(__file__).resolve().parents[1]
BOUNDS = torch.tensor([[0, 0], [10, 100]], dtype=torch.float64)


class Patience(Distribution):
    """The discount rate and the noise of a choice, as one distribution, since 0.1.0 takes no list."""

    arg_constraints: ClassVar[dict] = {}
    support = constraints.independent(constraints.positive, 1)
    parts = LogNormal(BOUNDS.new_tensor(-4.25), 1.5), HalfNormal(BOUNDS.new_tensor(2))

    def __init__(self):
        super().__init__(event_shape=torch.Size([2]))

    def sample(self, sample_shape=()):
        return torch.stack([part.sample(sample_shape) for part in self.parts], -1)

    def log_prob(self, value):
        return sum(part.log_prob(value[..., i].clamp(1e-300, 1e300)) for i, part in enumerate(self.parts))


def choice(theta, offer):
    worth = 100 / (1 + theta[..., 0] * offer[..., 0].expm1())
    return Bernoulli(0.01 + 0.98 * torch.special.ndtr((worth - offer[..., 1]) / theta[..., 1]))


def report() -> None:
    print("\n| package | s | sPCE with 16,384 contrasts |\n|---|---|---|")
    for checkout in ROOT, ROOT.parent / "phidro-0.1.0":
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        package, seconds, nats, noise = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
        if not Path(package).is_relative_to(checkout):
            raise SystemExit(f"There is no phidro in {checkout}.\n\n{__doc__}")
        print(f"| {checkout.name} | {seconds:.1f} | {nats:.3f} ± {noise:.3f} |", flush=True)


if __name__ == "__main__":
    started, policy = time.perf_counter(), design.GreedyPolicy(Patience(), choice, BOUNDS)
    total = design.evaluate_policy(Patience(), choice, policy, 20, rollouts=1024, contrasts=2**14)
    print(json.dumps([design.__file__, time.perf_counter() - started, total.lower.item(), total.noise.item()]))
