"""What policies gather on five published tasks, and how long they take to decide.

python -m benchmarks.design_policies TASK POLICY ROLLOUTS [--hidden] [--seed SEED]

A policy is random, greedy, lookahead, or network:SECONDS. With --hidden it gets a simulator in place of the density,
which still scores it. The sPCE is a lower bound on that with 1e9 contrasts. Times are of the CPU.
"""

import argparse
import math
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


def published_offer(history):
    """A random design of discounting: a delay of exp(z + 3.125) days, and a sum of 100 sigmoid(z)."""
    first, second = torch.randn(2, dtype=torch.float64)
    return torch.stack([(first + 3.125).exp().log1p(), 100 * second.sigmoid()])


def build(task, name, hidden, seed):
    prior, density, bounds, steps = TASKS[task]
    likelihood = design.Simulator(lambda theta, x: density(theta, x).sample()) if hidden else density
    if name == "random" and task == "discounting":
        return published_offer
    if name == "random":
        return design.random_policy(standard_normal(2) if task == "location" else Uniform(*bounds))
    if name == "greedy":
        return design.GreedyPolicy(prior, likelihood, bounds, seed=seed)
    if name == "lookahead":
        return design.LookaheadPolicy(prior, likelihood, bounds, steps=steps, horizon=HORIZON, seed=seed)
    seconds = float(name.removeprefix("network:"))
    return design.train_policy(prior, likelihood, bounds, steps, seconds=seconds, seed=seed)


def figures(model, fits, terms):
    """Return each rollout's sPCE, and its lower and upper bound on the information."""
    shares, total = terms.softmax(-1), terms.logsumexp(-1, keepdim=True)
    information = fits - total + math.log(PROPOSED + 1)
    capped = math.log(CONTRASTS + 1) - (math.log(CONTRASTS) - information).logaddexp(torch.zeros(()))
    lower, gap = contrastive_bounds(model, fits, terms, PROPOSED).unbind(-1)
    return torch.stack([(shares * capped).where(shares > 0, 0).sum(-1), lower, lower + gap], -1)


def milliseconds(policy, histories):
    """Return the mean time of a decision in one experiment, with the update of the posterior.

    The first design is left out, since it can be worked out beforehand.
    """
    parts = [history[:step] for history in histories for step in range(1, len(history))]
    started = time.process_time()
    for part in parts:
        policy(part)
    return 1000 * (time.process_time() - started) / len(parts)


@torch.no_grad()
def measure(task, name, rollouts, hidden, seed):
    """The standard errors are those of independent Sobol sets of true parameters."""
    prior, likelihood, _, steps = TASKS[task]
    started = time.process_time()
    model, policy = DesignModel(prior, likelihood), build(task, name, hidden, seed)
    preparation = time.process_time() - started
    with seeded(seed + 1):
        truths = model.prior.draw(sobol(REPLICATES, rollouts // REPLICATES, model.prior.size)).flatten(0, 1)
        histories = played(model, policy, truths, steps)
        found = torch.cat([figures(model, *block) for block in Proposed(model, histories, truths).contrasts(PROPOSED)])
    means = found.view(REPLICATES, -1, 3).mean(1)
    cells = [f"{column.mean():.3f} ± {column.std() / REPLICATES**0.5:.3f}" for column in means.T]
    decision = milliseconds(policy, histories[: 32 if isinstance(policy, design.NetworkPolicy) else 2])
    kind = {True: ", follows a posterior", False: ", reads the history", None: ""}[getattr(policy, "needs_model", None)]
    return f"| {task} | {name}{kind} | {len(truths):,} | {' | '.join(cells)} | {preparation:.0f} | {decision:.3g} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("name", metavar="policy")
    parser.add_argument("rollouts", type=int)
    parser.add_argument("--hidden", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    print("| Task | Policy | Rollouts | sPCE | Lower | Upper | Seconds to prepare | Milliseconds a decision |")
    print(measure(**vars(parser.parse_args())))
