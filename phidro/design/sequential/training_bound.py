"""The sequential contrastive bound of fresh rollouts, with its gradient in the designs."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from phidro.design.model.censored import Censored, Sliding
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.rollouts import History, Policy, log_likelihoods, roll_out
from phidro.distributions import innermost

_NATS_PER_LEVEL = 3.0


class TrainingBound:
    """The bound at several levels. Contrasts from the prior are soon all told from the truth, and teach no more.

    Each further level gives away a noisy hint about theta and draws its contrasts near it. That bounds what the
    history adds to the hint, which is the part of the information that the coarser levels cannot see.
    """

    def __init__(
        self, model: DesignModel, pilot: Tensor, outcomes: Distribution, rollouts: int, contrasts: int
    ) -> None:
        """pilot: (n, p), prior draws on the device of the designs; outcomes: their likelihood."""
        clipped = isinstance(innermost(outcomes), Censored)
        self.likelihood = partial(_sliding, model.likelihood) if clipped else model.likelihood
        self.model, self.device = model.with_likelihood(self.likelihood), pilot.device
        self.rollouts, self.contrasts, self.gains = rollouts, contrasts, [0.0]
        self.spread = model.prior.unconstrain(pilot).std(0) if model.prior.continuous else None

    def __call__(self, player: Policy, steps: int, level: int) -> Tensor:
        """Play a policy of whole batches against new parameters."""
        truths = self.model.prior.draw(sobol(1, self.rollouts, self.model.prior.size))[0].to(self.device)
        return contrastive_gain(self.model, roll_out(self.model, player, truths, steps), *self._beside(truths, level))

    def keep_slopes_finite(self) -> None:
        """From now on, leave out each contrast that has no slope, such as a Poisson rate of 0. That is slower."""
        self.model = self.model.with_likelihood(partial(_with_finite_slopes, self.likelihood))

    @property
    def levels(self) -> int:
        return len(self.gains)

    def record(self, level: int, gain: float) -> None:
        """Keep a running mean, and open another level when the finest nears its ceiling."""
        self.gains[level] += 0.2 * (gain - self.gains[level])
        if self.spread is not None and self.gains[-1] > max(math.log(self.contrasts) - 1.5, 1) and self.levels < 8:
            self.gains.append(0.0)

    def _beside(self, truths: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Return each truth (r, p) and then its contrasts, (r, m, p), and the log-weights of their being the truth."""
        if not level or self.spread is None:
            drawn = self.model.prior.draw(sobol(1, self.contrasts, self.model.prior.size)).to(truths)
            theta = torch.cat([truths[:, None], drawn.expand(len(truths), -1, -1)], 1)
            return theta, torch.zeros_like(theta[..., 0], dtype=torch.float64)
        noise = torch.randn(len(truths), 1 + self.contrasts, len(self.spread)).to(self.spread)
        width = self.spread * math.exp(-level * _NATS_PER_LEVEL / len(self.spread))
        theta, log_prior = self.model.prior.place(
            self.model.prior.unconstrain(truths)[:, None] + width * (noise - noise[:, :1])
        )
        theta[:, 0] = truths
        return theta, log_prior.clamp(min=self.model.prior.floor - 30)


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


def _sliding(likelihood: Likelihood, theta: Tensor, design: Tensor) -> Distribution:
    outcomes = likelihood(theta, design)
    clipped = cast(Censored, innermost(outcomes))
    return Independent(Sliding(clipped.base, clipped.low, clipped.high), len(outcomes.event_shape))


def _with_finite_slopes(likelihood: Likelihood, theta: Tensor, design: Tensor) -> Distribution:
    design = design.expand(*theta.shape[:-1], -1)
    if design.requires_grad:
        design.register_hook(lambda slope: slope.nan_to_num(0.0, 0.0, 0.0))
    return likelihood(theta, design)
