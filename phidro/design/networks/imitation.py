"""Training a posterior network to propose the designs that the likelihood then picks (the cross-entropy method).

Every decision of a rollout scores some proposals anyway, so the lessons cost nothing more and need no gradient of the
likelihood.
"""

import math

import torch
from torch import Tensor

from phidro.design.estimators.mixture import student_kernel
from phidro.design.networks.mixture_filter import Belief
from phidro.design.networks.posterior_network import HEADS, PosteriorNetwork
from phidro.design.networks.training_bound import TrainingBound
from phidro.design.sequential.rollouts import roll_out

_RATE, _BATCH, _EPOCHS = 3e-3, 256, 2
_ELITE = 3  # proposals of each decision that are imitated
_WIDENING = 1.1  # of the proposals in training, since imitating the best few narrows them


class Imitation:
    """Plays rollouts and learns from them in turn."""

    def __init__(self, network: PosteriorNetwork, bound: TrainingBound) -> None:
        self.network, self.bound = network, bound
        self.adam = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), maximize=True, foreach=True)
        self.iterations = network.steps  # that one update counts for
        self.lessons: list[tuple[Tensor, Tensor, Tensor]] = []

    def update(self, done: float) -> None:
        rollouts, self.lessons = max(self.bound.rollouts // 2, 1), []
        with torch.no_grad():
            player = self.network.player(rollouts, self._decide)
            roll_out(self.network.filter.model, player, self.bound.truths(rollouts).theta, self.network.steps)
        inputs, logits, weights = map(torch.cat, zip(*self.lessons, strict=True))
        [useful] = weights.sum(-1).nonzero(as_tuple=True)
        self.adam.param_groups[0]["lr"] = _RATE * min(2 * (1 - done), 1)
        for _ in range(_EPOCHS):
            for rows in useful[torch.randperm(len(useful))].split(_BATCH):
                self._learn(inputs[rows], logits[rows], weights[rows])

    def _decide(self, belief: Belief, step: int) -> Tensor:
        """Decide among fresh proposals, and note them for each component, with weights that fall with their rank."""
        proposals = self.network.propose(inputs := belief.features())
        logits = proposals.draw(_WIDENING * torch.randn_like(proposals.mean).unsqueeze(-2)).flatten(1, 2)
        order = self.network.gains(belief, logits, step).argsort(-1, descending=True)
        weights = (math.log(_ELITE + 0.5) - (order.argsort(-1) + 1).float().log()).clamp(min=0)
        self.lessons.append((inputs.flatten(0, 1), logits.view(-1, HEADS, logits.shape[-1]), weights.view(-1, HEADS)))
        return self.network.in_box(logits.take_along_dim(order[:, :1, None], 1)[:, 0])

    @torch.enable_grad()
    def _learn(self, inputs: Tensor, logits: Tensor, weights: Tensor) -> None:
        """Raise the weighted log-density of logits (n, h, d) under the mixture of the heads."""
        mean, root = self.network.propose(inputs)
        t = torch.linalg.solve_triangular(root, logits.mT.unsqueeze(1) - mean.unsqueeze(-1), upper=False)
        log_density = student_kernel(t) - root.diagonal(0, -2, -1).log().sum(-1, keepdim=True)
        self.adam.zero_grad()
        (weights * log_density.logsumexp(1)).sum(-1).mean().backward()
        if torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).isfinite():
            self.adam.step()
