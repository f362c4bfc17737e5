"""The sequential contrastive bound of fresh rollouts, with its gradient in the designs."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from phidro.design.estimators.importance import Proposal
from phidro.design.estimators.mixture import Mixture
from phidro.design.model.censored import Censored, Sliding
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.rollouts import History, Policy, log_likelihoods, roll_out
from phidro.distributions import innermost

_MOST_FITS, _MEMORY = 12, 0.1  # the share of a proposal's covariance that each fit keeps
_BATCHES, _USES = 8, 4  # of fitted proposals that are kept for training, and the updates that each serves on average


class Truths(NamedTuple):
    """Parameters to play against, with the source of each one's contrasts."""

    theta: Tensor  # (r, p)
    proposal: Mixture | None = None  # the prior if there is none


class TrainingBound:
    """Contrasts from the prior are soon all told from the truth, and teach no more.

    They then come from around each truth, in the shape of the posterior that an earlier rollout against it left. The
    shape matters: contrasts that are equally near in all directions reward a design that leaves one direction unknown.
    """

    def __init__(
        self, model: DesignModel, pilot: Tensor, outcomes: Distribution, rollouts: int, contrasts: int
    ) -> None:
        """pilot: (n, p), prior draws on the device of the designs; outcomes: their likelihood."""
        clipped = isinstance(innermost(outcomes), Censored)
        self.likelihood = partial(_sliding, model.likelihood) if clipped else model.likelihood
        self.model, self.device = model.with_likelihood(self.likelihood), pilot.device
        self.rollouts, self.contrasts, self.count, self.recent = rollouts, contrasts, 0, 0.0
        self.spread = model.prior.unconstrain(pilot).std(0) if model.prior.continuous else None
        self.batches: deque[Truths] = deque(maxlen=_BATCHES)

    def __call__(self, player: Callable[[int], Policy], steps: int) -> Tensor:
        """Return the mean bound, with its gradient. player: from a number of rollouts to a policy of that batch."""
        if self.spread is None or self.recent < max(math.log(self.contrasts) - 1.5, 1):
            truths = self.truths(self.rollouts)
        else:
            if not self.count % _USES:
                self.batches.append(self.fitted(player, steps, self.rollouts)[0])
            truths, self.count = self.batches[int(torch.randint(len(self.batches), ()))], self.count + 1
        history = roll_out(self.model, player(self.rollouts), truths.theta, steps)
        gain = contrastive_gain(self.model, history, *self.beside(truths))
        self.recent += 0.2 * (gain.item() - self.recent)
        return gain

    def truths(self, n: int) -> Truths:
        return Truths(self.model.prior.draw(sobol(1, n, self.model.prior.size))[0].to(self.device))

    @torch.no_grad()
    def fitted(self, player: Callable[[int], Policy], steps: int, n: int) -> tuple[Truths, Tensor]:
        """Play n rollouts. Return their truths, with proposals that fit them, and the information (n,) of each."""
        truths, prior = self.truths(n), self.model.prior
        history = roll_out(self.model, player(n), truths.theta, steps)
        theta, log_weights = self.beside(truths)
        fits = log_likelihoods(self.model, history, theta).sum(0)
        if self.spread is None:
            return truths, information(fits, log_weights)
        centre, covariance = prior.unconstrain(truths.theta)[:, None], self.spread.square().diag().expand(n, -1, -1)
        for _ in range(_MOST_FITS):
            offsets, earlier = prior.unconstrain(theta) - centre, covariance
            covariance = (offsets * (fits + log_weights).softmax(-1)[..., None]).mT @ offsets + _MEMORY * earlier
            root = torch.linalg.cholesky_ex(covariance).L[:, None]
            truths = Truths(truths.theta, Mixture(centre, root, torch.zeros_like(centre[..., 0])))
            theta, log_weights = self.beside(truths)
            fits = log_likelihoods(self.model, history, theta).sum(0)
            if (earlier.logdet() - covariance.logdet()).nanmedian() < 0.3 * len(self.spread):
                break
        return truths, information(fits, log_weights)

    def beside(self, truths: Truths) -> tuple[Tensor, Tensor]:
        """Return each truth and then its contrasts, (r, m, p), and their log-weights as draws from the prior."""
        own = truths.theta[:, None]
        if truths.proposal is not None:
            return Proposal(self.model.prior, truths.proposal).around(own, 1 + self.contrasts)
        theta = torch.cat([own, self.truths(self.contrasts).theta.expand(len(own), -1, -1)], 1)
        return theta, torch.zeros_like(theta[..., 0], dtype=torch.float64)

    def keep_slopes_finite(self) -> None:
        """From now on, leave out each contrast that has no slope, such as a Poisson rate of 0. That is slower."""
        self.model = self.model.with_likelihood(partial(_with_finite_slopes, self.likelihood))


def information(fits: Tensor, log_weights: Tensor) -> Tensor:
    """Return KL(posterior || prior) over the last axis, from log-likelihoods and the log-weights of `beside`."""
    before = log_weights.clamp(min=-1e4) - math.log(fits.shape[-1])
    after = (fits.clamp(min=-1e30) + before).log_softmax(-1)
    return (after.exp() * (after - before)).sum(-1)


def contrastive_gain(model: DesignModel, history: History, theta: Tensor, log_weights: Tensor) -> Tensor:
    """Return the mean bound of r histories, with its gradient. theta: (r, m, p), each one's truth among contrasts.

    Outcomes that cannot carry a gradient add a score-function term. Each is credited with what was learnt from then on,
    beyond what the other rollouts learnt.
    """
    fits = log_likelihoods(model, history, theta).cumsum(0).clamp(min=-1e30)
    designs, outcomes = (torch.stack(part) for part in zip(*history, strict=True))
    sliding = innermost(model.outcomes(theta[None, :, 0], designs))
    scored = isinstance(sliding, Sliding) or not outcomes.requires_grad
    learnt = information(fits if scored else fits[-1:], log_weights)  # (steps, r)
    if not scored:
        return learnt[-1].mean()
    start = learnt.new_zeros(1, len(theta))
    if isinstance(sliding, Sliding):
        scores = sliding.log_part(outcomes.detach()).reshape(*learnt.shape, -1).sum(-1)
    else:
        scores = (fits + log_weights).logsumexp(-1).diff(dim=0, prepend=start)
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
