"""What policies gather on five published tasks: python -m benchmarks.design_policies TASK POLICY ROLLOUTS [SEED].

A policy is random, greedy, lookahead, or network:SECONDS. The sPCE is a lower bound on that with 1e9 contrasts.
"""

import math
import sys
import time

import torch
from torch.distributions import Uniform

from phidro import design
from phidro.design.model.likelihood import DesignModel
from phidro.design.sequential.evaluation import Proposed, played
from phidro.seeding import seeded
from tests.design.problems import TASKS, standard_normal

CONTRASTS, PROPOSED, HORIZON = 10**9, 4096, 3


def build(task, name, seed):
    prior, likelihood, bounds, steps = TASKS[task]
    if name == "random":
        return design.random_policy(standard_normal(2) if task == "location" else Uniform(*bounds))
    if name == "greedy":
        return design.GreedyPolicy(prior, likelihood, bounds, seed=seed)
    if name == "lookahead":
        return design.LookaheadPolicy(prior, likelihood, bounds, steps=steps, horizon=HORIZON, seed=seed)
    return design.train_policy(
        prior, likelihood, bounds, steps, seconds=float(name.removeprefix("network:")), seed=seed
    )


def figures(fits, terms):
    """Return each rollout's sPCE, and its lower and upper bound on the information."""
    shares, total = terms.softmax(-1), terms.logsumexp(-1, keepdim=True)
    information = fits - total + math.log(PROPOSED + 1)
    capped = math.log(CONTRASTS + 1) - (math.log(CONTRASTS) - information).logaddexp(torch.zeros(()))
    spce, lower = ((shares * each).where(shares > 0, 0).sum(-1) for each in (capped, information))
    return torch.stack([spce, lower, lower + total[:, 0] - terms[:, 1:].logsumexp(-1) - math.log1p(1 / PROPOSED)], -1)


@torch.no_grad()
def measure(task, name, rollouts, seed):
    prior, likelihood, _, steps = TASKS[task]
    model, policy = DesignModel(prior, likelihood), build(task, name, seed)
    with seeded(seed):
        truths, started = model.prior.sample(rollouts), time.process_time()
        histories = played(model, policy, truths, steps)
        each = (time.process_time() - started) / rollouts / steps
        found = torch.cat([figures(*block) for block in Proposed(model, histories, truths).contrasts(PROPOSED)])
    cells = [f"{column.mean():.2f} ± {column.std() / rollouts**0.5:.2f}" for column in found.T]
    return "| " + " | ".join([task, name, f"{rollouts:,}", *cells, f"{1000 * each:.2g}"]) + " |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Task | Policy | Rollouts | sPCE | Lower | Upper | ms a decision, in a batch |")
    print(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else 0))
