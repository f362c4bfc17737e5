"""Training a policy by gradient ascent on the sequential contrastive bound."""

import math
import time

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.model.quasi_random import sobol
from phidro.design.region import DesignSpace
from phidro.design.sequential.network import NetworkPolicy
from phidro.design.sequential.rollouts import History, log_likelihoods, roll_out
from phidro.seeding import seeded

_RATE = 3e-3
_PILOT = 2048  # outcomes that give their scale


def train_policy(
    prior: Prior,
    likelihood: Likelihood,
    bounds: Tensor,
    steps: int,
    *,
    seconds: float = 60.0,
    iterations: int | None = None,
    rollouts: int = 128,
    contrasts: int = 127,
    width: int = 64,
    progress: bool = True,
    seed: int = 0,
) -> NetworkPolicy:
    """Train a network to choose the designs of some steps so that together they teach most.

    Args:
        prior: a distribution over parameter vectors (p,), or a list of independent ones.
        likelihood: the distribution of one experiment's outcome, which autograd can differentiate in the design.
        bounds: (2, d), the box of the designs. Training runs on its device.
        steps: how many experiments there will be.
        seconds: the time to train for. The learning rate falls as it runs out.
        iterations: a number of updates, in place of the time. Only then does a seed always give the same policy.
        rollouts: simulated runs for each update.
        contrasts: prior draws weighed against each. The policy gains little from what lies past ln(contrasts) nats.
        width: of the network's layers.
        progress: whether to show a bar on a terminal.
        seed: for the first weights and the simulations.
    """
    if min(steps, contrasts, width, rollouts - 1, 1 if iterations is None else iterations) < 1 or not seconds > 0:
        raise ValueError("Give at least 1 step, iteration, contrast and unit of width, 2 rollouts and some seconds.")
    model, console = DesignModel(prior, likelihood), Console(stderr=True)
    space = DesignSpace.checked(model, bounds, None)
    with (
        seeded(seed),
        torch.enable_grad(),
        Progress(console=console, disable=not (progress and console.is_terminal)) as bar,
    ):
        outcomes = model.simulate(model.prior.sample(_PILOT), space.spread(_PILOT))[0].to(space.points)
        centre = outcomes.median(0).values
        spread = (outcomes - centre).abs().mean(0)
        policy = NetworkPolicy(space.points, centre, spread.where(spread > 0, 1), steps, width)
        weights, task = list(policy.network.parameters()), bar.add_task("Training", total=1)
        adam, started, count, done = torch.optim.Adam(weights, maximize=True), time.monotonic(), 0, 0.0
        while done < 1:
            theta = model.prior.draw(sobol(2, max(rollouts, contrasts), model.prior.size)).to(space.points.device)
            truths, rivals = theta[0, :rollouts], theta[1, :contrasts]
            history = roll_out(model, policy.start(rollouts), truths, steps)
            gain = contrastive_gain(model, history, torch.cat([truths[:, None], rivals.expand(rollouts, -1, -1)], 1))
            if not gain.requires_grad:
                raise ValueError("Training needs a likelihood that autograd can differentiate in the design.")
            adam.zero_grad()
            gain.backward(inputs=weights)
            if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                adam.param_groups[0]["lr"] = _RATE * min((count + 1) / 20, 1) * (1 - done)
                adam.step()
            count += 1
            done = count / iterations if iterations else (time.monotonic() - started) / seconds
            bar.update(task, completed=done, description=f"Training: {gain.item():.2f} nats")
    return policy


def contrastive_gain(model: DesignModel, history: History, theta: Tensor) -> Tensor:
    """Return the mean bound of r histories, with its gradient. theta: (r, m, p), each one's truth among prior draws.

    Outcomes that cannot carry a gradient add a score-function term. Each is credited with what was learnt from then on,
    beyond what the other rollouts learnt.
    """
    fits = log_likelihoods(model, history, theta).cumsum(0).clamp(min=-1e30)
    sampled = not history[-1].outcome.requires_grad
    log_shares = (fits if sampled else fits[-1:]).log_softmax(-1)
    learnt = math.log(theta.shape[1]) + (log_shares.exp() * log_shares).sum(-1)  # (steps, r)
    if not sampled:
        return learnt[-1].mean()
    start = learnt.new_zeros(1, len(theta))
    scores = fits.logsumexp(-1).diff(dim=0, prepend=start)
    to_come = (learnt[-1] - torch.cat([start, learnt[:-1]])).detach()
    credit = (to_come - to_come.mean(-1, keepdim=True)) * len(theta) / (len(theta) - 1)
    return (learnt[-1] + (credit * (scores - scores.detach())).sum(0)).mean()
