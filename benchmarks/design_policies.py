"""What policies gather on five published tasks, and how long they take to decide.

python -m benchmarks.design_policies TASK POLICY ROLLOUTS [SEED]
python -m benchmarks.design_policies speed

A policy is random, greedy, lookahead, or network:SECONDS. The sPCE is a lower bound on that with 1e9 contrasts.
"""

import math
import sys
import time

import torch
from torch.distributions import Uniform

from phidro import design
from phidro.design.model.likelihood import DesignModel
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.evaluation import Proposed, contrastive_bounds, played
from phidro.seeding import seeded
from tests.design.problems import TASKS, standard_normal

CONTRASTS, PROPOSED, HORIZON, REPLICATES = 10**9, 4096, 2, 16


def build(task, name, seed):
    prior, likelihood, bounds, steps = TASKS[task]
    if name == "random":
        return design.random_policy(standard_normal(2) if task == "location" else Uniform(*bounds))
    if name == "greedy":
        return design.GreedyPolicy(prior, likelihood, bounds, seed=seed)
    if name == "lookahead":
        return design.LookaheadPolicy(prior, likelihood, bounds, steps=steps, horizon=HORIZON, seed=seed)
    seconds = float(name.removeprefix("network:"))
    return design.train_policy(prior, likelihood, bounds, steps, seconds=seconds, seed=seed)


def figures(fits, terms):
    """Return each rollout's sPCE, and its lower and upper bound on the information."""
    shares, total = terms.softmax(-1), terms.logsumexp(-1, keepdim=True)
    information = fits - total + math.log(PROPOSED + 1)
    capped = math.log(CONTRASTS + 1) - (math.log(CONTRASTS) - information).logaddexp(torch.zeros(()))
    lower, gap = contrastive_bounds(fits, terms, PROPOSED).unbind(-1)
    return torch.stack([(shares * capped).where(shares > 0, 0).sum(-1), lower, lower + gap], -1)


def milliseconds(task, name):
    """Return the mean time of a decision in one experiment, with the update of the posterior.

    The first design is left out, since it can be worked out beforehand.
    """
    prior, likelihood, _, steps = TASKS[task]
    model, policy = DesignModel(prior, likelihood), build(task, name, 0)
    with seeded(0), torch.no_grad():
        histories = played(model, build(task, "greedy", 1), model.prior.sample(3), steps)
    started = time.process_time()
    for history in histories:
        for step in range(1, steps):
            policy(history[:step])
    return 1000 * (time.process_time() - started) / len(histories) / (steps - 1)


@torch.no_grad()
def measure(task, name, rollouts, seed):
    """The standard errors are those of independent Sobol sets of true parameters."""
    prior, likelihood, _, steps = TASKS[task]
    model, policy = DesignModel(prior, likelihood), build(task, name, seed)
    with seeded(seed):
        truths = model.prior.draw(sobol(REPLICATES, rollouts // REPLICATES, model.prior.size)).flatten(0, 1)
        histories = played(model, policy, truths, steps)
        found = torch.cat([figures(*block) for block in Proposed(model, histories, truths).contrasts(PROPOSED)])
    means = found.view(REPLICATES, -1, 3).mean(1)
    cells = [f"{column.mean():.3f} ± {column.std() / REPLICATES**0.5:.3f}" for column in means.T]
    return "| " + " | ".join([task, name, f"{len(truths):,}", *cells]) + " |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "speed":
        for task in TASKS:
            print(task, {name: f"{milliseconds(task, name):.3g} ms" for name in ("greedy", "lookahead", "network:1")})
    else:
        print("| Task | Policy | Rollouts | sPCE | Lower | Upper |")
        print(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else 0))
