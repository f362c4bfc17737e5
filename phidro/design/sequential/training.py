"""Training a policy by gradient ascent on the sequential contrastive bound."""

import copy
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from torch.distributions import Distribution, Independent

from phidro.design.model.censored import Censored, Sliding
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior, VectorPrior
from phidro.design.model.quasi_random import sobol
from phidro.design.region import DesignSpace
from phidro.design.sequential.network import NetworkPolicy
from phidro.design.sequential.rollouts import History, Policy, log_likelihoods, roll_out
from phidro.distributions import declared_support, innermost
from phidro.seeding import seeded

_RATE = 5e-3
_NOISE, _CENTRING, _SETTLED = 2.0, 0.02, 0.7  # on the logits at first; the share of training after which both are 0
_NATS_PER_LEVEL = 3.0
_CHECKPOINTS, _CLEARLY_BETTER = 8, 0.1  # the last network is kept unless another beats it by so many nats
_MOST_FAILURES = 20  # updates in a row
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
    explore: bool | None = None,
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
        contrasts: other parameters weighed against each.
        explore: whether to try random designs at first, to escape local optima. By default, for discrete outcomes.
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
        pilot, designs = model.prior.sample(_PILOT), space.spread(_PILOT)
        outcomes = model.simulate(pilot, designs)[0].to(space.points)
        explore = declared_support(model.outcomes(pilot, designs)).is_discrete if explore is None else explore
        rivals, kept = _Rivals(model.prior, pilot.to(designs.device), contrasts), []
        if isinstance(innermost(model.outcomes(pilot, designs)), Censored):
            model = model.with_likelihood(likelihood := partial(_sliding, likelihood))
        centre = outcomes.median(0).values
        spread = (outcomes - centre).abs().mean(0)
        policy = NetworkPolicy(space.points, centre, spread.where(spread > 0, 1), steps, width)
        weights, task = list(policy.network.parameters()), bar.add_task("Training", total=1)
        adam, started, count, done = torch.optim.Adam(weights, maximize=True), time.monotonic(), 0, 0.0
        failures = 0

        def bound(player: Policy, level: int) -> Tensor:
            truths = model.prior.draw(sobol(1, rollouts, model.prior.size))[0].to(designs.device)
            return contrastive_gain(model, roll_out(model, player, truths, steps), *rivals.beside(truths, level))

        def merit(each: NetworkPolicy) -> float:
            with seeded(seed), torch.no_grad():
                gains = [bound(each.start(rollouts), level).item() for level in range(rivals.levels)]
            return sum(gains) / len(gains) + _CLEARLY_BETTER * (each is policy)

        while done < 1:
            if done * _CHECKPOINTS >= len(kept):
                kept.append(copy.deepcopy(policy))
            wander, level = _Wander(explore * max(1 - done / _SETTLED, 0)), count % rivals.levels
            gain = bound(policy.start(rollouts, wander), level)
            rivals.record(level, gain.item())
            if not gain.requires_grad:
                raise ValueError("Training needs a likelihood that autograd can differentiate in the design.")
            adam.zero_grad()
            (gain - wander.penalty / steps).backward(inputs=weights)
            if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                adam.param_groups[0]["lr"] = _RATE * min((count + 1) / 20, 1) * (1 - done)
                adam.step()
                failures = 0
            elif (failures := failures + 1) > _MOST_FAILURES:
                raise ValueError("Training stopped, since the likelihood's gradient in the design is never finite.")
            else:
                model = model.with_likelihood(partial(_with_finite_slopes, likelihood))
            count += 1
            done = count / iterations if iterations else (time.monotonic() - started) / seconds
            bar.update(task, completed=done, description=f"Training: over {rivals.gains[0]:.2f} nats")
        return max([policy, *kept], key=merit)  # a noisy ascent can end below where it has been


def _sliding(likelihood: Likelihood, theta: Tensor, design: Tensor) -> Distribution:
    outcomes = likelihood(theta, design)
    clipped = cast(Censored, innermost(outcomes))
    return Independent(Sliding(clipped.base, clipped.low, clipped.high), len(outcomes.event_shape))


def _with_finite_slopes(likelihood: Likelihood, theta: Tensor, design: Tensor) -> Distribution:
    """Keep a contrast with no slope, such as a Poisson rate of 0, from spoiling the slopes of the others."""
    design = design.expand(*theta.shape[:-1], -1)
    if design.requires_grad:
        design.register_hook(lambda slope: slope.nan_to_num(0.0, 0.0, 0.0))
    return likelihood(theta, design)


@dataclass
class _Wander:
    """Adds noise to the logits of designs, and charges for logits so large that the noise would change nothing."""

    strength: float
    penalty: Tensor | float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        self.penalty = self.penalty + self.strength * _NOISE * _CENTRING * logits.square().mean()
        return logits + self.strength * _NOISE * torch.randn_like(logits)


class _Rivals:
    """Contrasts at several levels. Those from the prior are soon all told from the truth, and teach no more.

    Each further level gives away a noisy hint about theta and draws its contrasts near it. That bounds what the
    history adds to the hint, which is the part of the information that the coarser levels cannot see.
    """

    def __init__(self, prior: VectorPrior, pilot: Tensor, count: int) -> None:
        self.prior, self.count, self.gains = prior, count, [0.0]
        self.spread = prior.unconstrain(pilot).std(0) if prior.continuous else None

    @property
    def levels(self) -> int:
        return len(self.gains)

    def record(self, level: int, gain: float) -> None:
        """Keep a running mean, and open another level when the finest nears its ceiling."""
        self.gains[level] += 0.2 * (gain - self.gains[level])
        if self.spread is not None and self.gains[-1] > max(math.log(self.count) - 1.5, 1) and self.levels < 8:
            self.gains.append(0.0)

    def beside(self, truths: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Return each truth (r, p) and then its contrasts, (r, m, p), and the log-weights of their being the truth."""
        if not level or self.spread is None:
            drawn = self.prior.draw(sobol(1, self.count, self.prior.size)).to(truths)
            theta = torch.cat([truths[:, None], drawn.expand(len(truths), -1, -1)], 1)
            return theta, torch.zeros_like(theta[..., 0], dtype=torch.float64)
        noise = torch.randn(len(truths), 1 + self.count, len(self.spread)).to(self.spread)
        width = self.spread * math.exp(-level * _NATS_PER_LEVEL / len(self.spread))
        theta, log_prior = self.prior.place(self.prior.unconstrain(truths)[:, None] + width * (noise - noise[:, :1]))
        theta[:, 0] = truths
        return theta, log_prior.clamp(min=self.prior.floor - 30)


def contrastive_gain(model: DesignModel, history: History, theta: Tensor, log_weights: Tensor) -> Tensor:
    """Return the mean bound of r histories, with its gradient. theta: (r, m, p), each one's truth among contrasts.

    Outcomes that cannot carry a gradient add a score-function term. Each is credited with what was learnt from then on,
    beyond what the other rollouts learnt.
    """
    before = log_weights.log_softmax(-1)
    fits = log_likelihoods(model, history, theta).cumsum(0).clamp(min=-1e30) + before
    designs, outcomes = (torch.stack(part) for part in zip(*history, strict=True))
    sliding = innermost(model.outcomes(theta[None, :, 0], designs))
    scored = isinstance(sliding, Sliding) or not outcomes.requires_grad
    log_shares = (fits if scored else fits[-1:]).log_softmax(-1)
    learnt = (log_shares.exp() * (log_shares - before)).sum(-1)  # (steps, r)
    if not scored:
        return learnt[-1].mean()
    start = learnt.new_zeros(1, len(theta))
    if isinstance(sliding, Sliding):
        scores = sliding.log_part(outcomes.detach()).reshape(*learnt.shape, -1).sum(-1)
    else:
        scores = fits.logsumexp(-1).diff(dim=0, prepend=start)
    to_come = (learnt[-1] - torch.cat([start, learnt[:-1]])).detach()
    credit = (to_come - to_come.mean(-1, keepdim=True)) * len(theta) / (len(theta) - 1)
    return (learnt[-1] + (credit * (scores - scores.detach())).sum(0)).mean()
