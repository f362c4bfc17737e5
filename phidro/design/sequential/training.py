"""Training a policy by gradient ascent on the sequential contrastive bound."""

import copy
import time
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.region import DesignSpace
from phidro.design.sequential.network import NetworkPolicy
from phidro.design.sequential.training_bound import TrainingBound
from phidro.distributions import declared_support
from phidro.seeding import seeded

_RATE, _WARM_UP = 5e-3, 20
_NOISE, _CENTRING, _SETTLED = 2.0, 0.02, 0.7  # on the logits at first; the share of training after which both are 0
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
    with seeded(seed), Progress(console=console, disable=not (progress and console.is_terminal)) as bar:
        pilot, designs = model.prior.sample(_PILOT), space.spread(_PILOT)
        outcomes, family = model.simulate(pilot, designs)[0].to(space.points), model.outcomes(pilot, designs)
        explore = declared_support(family).is_discrete if explore is None else explore
        bound = TrainingBound(model, pilot.to(designs.device), family, rollouts, contrasts)
        spread = (outcomes - (centre := outcomes.median(0).values)).abs().mean(0)
        policy = NetworkPolicy(space.points, centre, spread.where(spread > 0, 1), steps, width)
        ascent, task = _Ascent(policy, bound), bar.add_task("Training", total=1)
        kept: list[NetworkPolicy] = []
        started, done = time.monotonic(), 0.0
        while done < 1:
            if done * _CHECKPOINTS >= len(kept):
                kept.append(copy.deepcopy(policy))
            ascent.step(_RATE * (1 - done), _Wander(explore * max(1 - done / _SETTLED, 0)))
            done = ascent.count / iterations if iterations else (time.monotonic() - started) / seconds
            bar.update(task, completed=done, description=f"Training: over {bound.gains[0]:.2f} nats")

    def merit(each: NetworkPolicy) -> float:
        with seeded(seed), torch.no_grad():
            gains = [bound(each.start(rollouts), steps, level).item() for level in range(bound.levels)]
        return sum(gains) / len(gains) + _CLEARLY_BETTER * (each is policy)

    return max([policy, *kept], key=merit)  # a noisy ascent can end below where it has been


@dataclass
class _Wander:
    """Adds noise to the logits of designs, and charges for logits so large that the noise would change nothing."""

    strength: float
    penalty: Tensor | float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        self.penalty = self.penalty + self.strength * _NOISE * _CENTRING * logits.square().mean()
        return logits + self.strength * _NOISE * torch.randn_like(logits)


class _Ascent:
    """Adam on the levels of the bound in turn."""

    def __init__(self, policy: NetworkPolicy, bound: TrainingBound) -> None:
        self.policy, self.bound, self.weights = policy, bound, list(policy.network.parameters())
        self.adam, self.count, self.failures = torch.optim.Adam(self.weights, maximize=True), 0, 0

    @torch.enable_grad()
    def step(self, rate: float, wander: _Wander) -> None:
        level, steps = self.count % self.bound.levels, self.policy.steps
        gain = self.bound(self.policy.start(self.bound.rollouts, wander), steps, level)
        if not gain.requires_grad:
            raise ValueError("Training needs a likelihood that autograd can differentiate in the design.")
        self.bound.record(level, gain.item())
        self.adam.zero_grad()
        (gain - wander.penalty / steps).backward(inputs=self.weights)
        self.count, self.failures = self.count + 1, self.failures + 1
        if torch.nn.utils.clip_grad_norm_(self.weights, 1.0).isfinite():
            self.adam.param_groups[0]["lr"], self.failures = rate * min(self.count / _WARM_UP, 1), 0
            self.adam.step()
        elif self.failures > _MOST_FAILURES:
            raise ValueError("Training stopped, since the likelihood's gradient in the design is never finite.")
        else:
            self.bound.keep_slopes_finite()
