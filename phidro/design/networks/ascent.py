"""Training a history network: an exchange algorithm finds a static plan, and gradient ascent goes on from there."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from phidro.design.model.quasi_random import sobol
from phidro.design.model.rescue import NoGradientError
from phidro.design.networks.history_network import HistoryNetwork
from phidro.design.networks.training_bound import TrainingBound, information
from phidro.design.sequential.rollouts import Observation, Policy, log_likelihoods

_RATE, _PLAN_RATE, _WARM_UP = 5e-3, 0.1, 20
_NOISE, _CENTRING, _SETTLED = 2.0, 0.02, 0.7  # on the logits at first; the share of training after which both are 0
_MOST_FAILURES = 20  # updates in a row
_CANDIDATES = 16  # for each place of the plan, in one exchange
_EDGE = 6.0  # the logit that stands for a bound


class Ascent:
    """Adam on the bound. Without a usable gradient it is `stuck`, and changes nothing."""

    iterations = 1  # that one update counts for

    def __init__(self, network: HistoryNetwork, bound: TrainingBound, explore: bool) -> None:
        self.network, self.bound, self.explore = network, bound, explore
        layers = [*network.encoder.parameters(), *network.decoder.parameters()]
        self.adam = torch.optim.Adam([{"params": [network.plan]}, {"params": layers}], maximize=True, foreach=True)
        self.failures, self.warmth = 0, 0.0
        self.penalty: Tensor | float = 0.0

    @property
    def stuck(self) -> bool:
        return self.failures > _MOST_FAILURES

    @torch.no_grad()
    def exchange(self, turn: int) -> None:
        """Put the best of some candidates in each place of the plan. The first turn starts from an empty plan.

        This leaves the local optima that no gradient can, such as two runs at one end and none in the middle. Later
        turns have more rollouts, to tell closer candidates apart.
        """
        network, bound, (steps, d) = self.network, self.bound, self.network.plan.shape
        n = bound.rollouts * 2 ** max(turn - 2, 0)
        truths = bound.fitted(self._static, steps, n)[0] if turn else bound.truths(n)
        theta, log_weights = bound.beside(truths)

        def fits(logits: Tensor) -> Tensor:
            """Return (n, rollouts, contrasts) for designs (n, d), whose outcomes share their random numbers."""
            designs = network.in_box(logits)[:, None].expand(-1, n, -1)
            uniform = sobol(1, n, network.centre.numel())[:, torch.randperm(n)]
            outcomes, _ = bound.model.simulate(truths.theta, designs, uniform.expand(len(logits), -1, -1))
            return log_likelihoods(bound.model, tuple(map(Observation, designs, outcomes)), theta).clamp(min=-1e9)

        tables = fits(network.plan) * min(turn, 1)
        for place in range(steps):
            # A third of the entries lie at a bound, where the best designs often do.
            fresh = (1.5 * sobol(1, _CANDIDATES, d)[0] - 0.25).clamp(0, 1).logit().clamp(-_EDGE, _EDGE)
            repeats = network.plan[[place, *torch.randperm(steps)[: _CANDIDATES // 4].tolist()]]
            candidates = torch.cat([repeats, fresh.to(network.plan)])
            tried = fits(candidates)
            best = information(tables.sum(0) - tables[place] + tried, log_weights).mean(-1).argmax()
            network.plan[place], tables[place] = candidates[best], tried[best]

    def update_plan(self, done: float) -> None:
        """Improve the static plan alone."""
        self._ascend(self._static, 1 - done, 0)

    @torch.no_grad()
    def leave_plan(self) -> None:
        """End the work on the plan alone. A network that explores starts afresh, or it would stay with the plan."""
        if self.explore:
            self.network.plan.zero_()
            self.network.decoder.get_submodule("4").reset_parameters()  # type: ignore[operator]

    def update(self, done: float) -> None:
        """Improve the whole network."""
        wander = partial(self._wander, self.explore * max(1 - done / _SETTLED, 0))
        plan_share = 0 if self.explore else (1 - done) / 10
        self._ascend(partial(self.network.player, decide=wander), plan_share, 1 - done)

    def _static(self, rollouts: int) -> Policy:
        return lambda history: self.network.in_box(self.network.plan[len(history)]).expand(rollouts, -1)

    def _wander(self, strength: float, memory: Tensor, step: int) -> Tensor:
        """Decide with noise on the logits, and charge for logits so large that the noise would change nothing."""
        logits = self.network.logits(memory, step)
        self.penalty = self.penalty + strength * _NOISE * _CENTRING * logits.square().mean() / self.network.steps
        return self.network.in_box(logits + strength * _NOISE * torch.randn_like(logits))

    @torch.enable_grad()
    def _ascend(self, player: Callable[[int], Policy], plan_share: float, share: float) -> None:
        """Take a step, with these shares of the plan's learning rate and of the layers'."""
        weights, self.penalty, self.failures = list(self.network.parameters()), 0.0, self.failures + 1
        self.adam.zero_grad()
        try:
            gain = self.bound(player, self.network.steps)
            if not gain.requires_grad:
                return
            (gain - self.penalty).backward(inputs=weights)
        except (NoGradientError, NotImplementedError):
            return
        if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            self.bound.keep_slopes_finite()
            return
        self.warmth, self.failures = min(self.warmth + bool(share) / _WARM_UP, 1), 0
        for group, rate in zip(
            self.adam.param_groups, (_PLAN_RATE * plan_share, _RATE * share * self.warmth), strict=True
        ):
            group["lr"] = rate
        self.adam.step()
