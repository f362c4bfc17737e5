"""A rough posterior that costs one call of the likelihood for each experiment (population Monte Carlo).

It is an even mixture of a few Student-t components. Fresh draws from it are weighed by the whole history, and it is
fitted to them again. So an error of one step is not handed on, as a lost particle would be. It only guides designs.

Axes: r histories, k components, q coordinates, n draws, p entries of theta.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from phidro.design.estimators.mixture import student_draws, student_kernel
from phidro.design.model.emulator import Emulator
from phidro.design.model.likelihood import DesignModel
from phidro.design.model.marginals import JointPrior
from phidro.design.model.prior import VectorPrior
from phidro.design.model.quasi_random import sobol
from phidro.design.sequential.rollouts import History

COMPONENTS = 4
_FEWEST, _MOST = 32, 64  # draws of each component
_EVALUATIONS = 2048  # of the likelihood in one update, so that a longer history takes no more time
_CLIPPED = 6  # the largest weights are made equal, so that a fit never rests on fewer draws
_MEMORY = 0.3  # the share of its covariance that a component keeps, over its effective number of draws
_IMPOSSIBLE = -1e9  # finite, so that an outcome that no draw explains leaves the others their say
_PILOT, _KNOTS, _REACH = 2**15, 33, 4.0  # for the prior's quantiles, out to so many standard deviations


class Belief(NamedTuple):
    """The posteriors after r histories, and the draws that the next outcomes will weigh."""

    components: Tensor  # (r, k, q, 1 + q): the centre, and then the Cholesky factor of the scale matrix
    z: Tensor  # (r, 1, q, n), from each component in turn
    theta: Tensor  # (r, n, p)
    history: tuple[Tensor, ...] = ()  # the designs (steps, r, 1, d) and the outcomes (steps, r, 1, ...)

    def features(self) -> Tensor:
        """Return (r, k, q (q + 3)): each component's centre, its offset from the others, its widths and its shape."""
        centre, root = self.components[..., :1], self.components[..., 1:]
        offset, width = centre - centre.sum(1, keepdim=True) / COMPONENTS, (root * root).sum(-1, keepdim=True).sqrt_()
        columns = torch.cat([centre, (offset / width).clamp_(-3, 3), width.log() / 2, root / width], -1)
        return columns.mT.flatten(2).float()


def with_coordinates(prior: VectorPrior) -> VectorPrior | None:
    """Return a prior in a form that has free coordinates, if it has such a form."""
    if prior.finite is not None:
        return prior if isinstance(prior, JointPrior) else JointPrior([prior])
    return prior if prior.continuous else None


class MixtureFilter(nn.Module):
    """Its coordinates are standard normal under the prior, whose own density would take too long.

    They map to the prior's free coordinates through a normal copula. Its random numbers are fixed, and saved with it.
    """

    mixing: Tensor
    quantiles: Tensor
    draws: Tensor
    starts: Tensor
    middles: Tensor
    jitter: Tensor

    def __init__(self, model: DesignModel, prior: VectorPrior, steps: int) -> None:
        """prior: the model's, `with_coordinates`."""
        super().__init__()
        self.model, self.prior = model, prior
        self.emulator = model.likelihood if isinstance(model.likelihood, Emulator) else None  # to be saved too
        free, order = prior.unconstrain(prior.draw(sobol(1, _PILOT, prior.size))[0]).cpu().sort(0)
        scores, q = torch.special.ndtri((order.argsort(0).double() + 0.5) / _PILOT), free.shape[1]
        knots, eye = torch.linspace(-_REACH, _REACH, _KNOTS).double(), torch.eye(q).double()
        mixing = torch.linalg.cholesky(scores.T @ scores / _PILOT + 1e-9 * eye) / (knots[1] - knots[0])
        centres = 0.3 * torch.special.ndtri(sobol(1, COMPONENTS, q)).unsqueeze(-1)
        draws = student_draws(COMPONENTS * (_MOST + steps), q)
        self.register_buffer("mixing", mixing)  # from z to knots, counted from the middle one
        self.register_buffer("quantiles", free[(torch.special.ndtr(knots) * _PILOT).long()].T.contiguous())
        self.register_buffer("draws", torch.cat([torch.ones_like(draws[:, :1]), draws], 1))
        self.register_buffer("starts", torch.cat([centres, eye.expand(1, COMPONENTS, q, q)], -1))
        self.register_buffer("middles", (torch.arange(COMPONENTS).double()[:, None] + 0.5) / COMPONENTS)
        self.register_buffer("jitter", 1 + 1e-12 * eye)  # which keeps a covariance positive definite

    def begin(self, rollouts: int) -> Belief:
        return self._drawn(self.starts.expand(rollouts, -1, -1, -1), ())

    def update(self, belief: Belief, history: History) -> Belief:
        """Return the posteriors after histories, from those before their last experiments."""
        components, z, theta, earlier = belief
        stacked = tuple(part[None, :, None] for part in history[-1])
        designs, outcomes = stacked = tuple(map(torch.cat, zip(earlier, stacked, strict=True))) if earlier else stacked
        fits = self.model.log_likelihood(outcomes, theta, designs).clamp_(min=_IMPOSSIBLE).sum(0, keepdim=True)
        log_proposal = _densities(z - components[..., :1], root := components[..., 1:]).sum(1, keepdim=True).log_()
        log_weights = (fits.transpose(0, 1) - log_proposal).sub_((z * z).sum(2), alpha=0.5)
        weights = log_weights.clamp_(max=log_weights.topk(_CLIPPED).values[..., -1:]).softmax(-1)  # (r, 1, n)

        # Each component starts again at a likely draw, in the shape of the one that drew it. So none dies out.
        (r, _, q, n), seeds = z.shape, (weights.cumsum(-1) < self.middles).sum(-1, keepdim=True)
        root = root.gather(1, (seeds // (n // COMPONENTS)).unsqueeze(-1).expand_as(root))
        parts = _densities(z - z[:, 0].mT.gather(1, seeds.expand(r, -1, q)).unsqueeze(-1), root)
        shares = (parts * (weights / parts.sum(1, keepdim=True))).unsqueeze(2)

        # One step of expectation-maximisation. The fewer draws count, the more of the old shape stays.
        shares /= shares.sum(-1, keepdim=True)
        offsets = z - (centre := z @ shares.mT)
        memory = (shares @ shares.mT).mul_(_MEMORY)
        covariance = ((offsets * shares) @ offsets.mT + memory * (root @ root.mT)).mul_(self.jitter)
        return self._drawn(torch.cat([centre, torch.linalg.cholesky_ex(covariance).L], -1), stacked)

    def _drawn(self, components: Tensor, history: tuple[Tensor, ...]) -> Belief:
        step = len(history[0]) if history else 0
        each = min(max(_EVALUATIONS // COMPONENTS // (step + 1), _FEWEST), _MOST)
        draws = self.draws[COMPONENTS * step : COMPONENTS * (step + each)].view(COMPONENTS, each, -1)
        z = (components @ draws.mT).transpose(1, 2).flatten(2)
        place = (self.mixing @ z).add_(_KNOTS // 2).clamp_(-2, _KNOTS + 1)
        below, quantiles = place.long().clamp_(0, _KNOTS - 2), self.quantiles.expand(len(z), -1, -1)
        free = quantiles.gather(2, below).lerp(quantiles.gather(2, below + 1), place - below)
        return Belief(components, z.unsqueeze(1), self.prior.at(free.mT).to(self.model.prior.example.dtype), history)


def _densities(offsets: Tensor, root: Tensor) -> Tensor:
    """Return each component's density (r, k, n) at offsets (r, k, q, n) from its centre, up to a factor."""
    t = torch.linalg.solve_triangular(root, offsets, upper=False)
    return (student_kernel(t) - root.diagonal(0, -2, -1).log().sum(-1, keepdim=True)).clamp_(-300, 300).exp_()
