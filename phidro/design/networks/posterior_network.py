"""A network that is given a rough posterior, proposes a few designs for it, and runs the one that teaches most.

Axes: r histories, k components of the posterior, h heads of the network, d entries of a design.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from phidro.design.model.layers import layers
from phidro.design.model.quasi_random import sobol
from phidro.design.networks.mixture_filter import COMPONENTS, Belief, MixtureFilter
from phidro.design.networks.network import Network
from phidro.design.sequential.rollouts import History
from phidro.distributions import from_uniform, log_density
from phidro.seeding import seeded

HEADS = 4
PARTICLES, _OUTCOMES = 32, 8  # that score a proposal


class Proposals(NamedTuple):
    """Normal distributions of a design's logits."""

    mean: Tensor  # (..., h, d)
    root: Tensor  # (..., h, d, d), the Cholesky factor of the covariance

    def draw(self, normals: Tensor) -> Tensor:
        """normals: (..., h, 1, d)."""
        return self.mean + (self.root * normals).sum(-1)


class PosteriorNetwork(Network[Belief]):
    """Each head proposes one design for each component of the posterior. The likelihood then picks among them."""

    listed: Tensor
    normals: Tensor
    uniform: Tensor

    def __init__(
        self, filter: MixtureFilter, bounds: Tensor, centre: Tensor, listed: Tensor, steps: int, width: int
    ) -> None:
        """listed: (n, ...), every possible outcome if they are few, and otherwise none."""
        super().__init__(bounds, centre, steps, width)
        self.filter, q, d = filter, filter.starts.shape[2], bounds.shape[1]
        self.proposer = layers(q * (q + 3), width, HEADS * d * (d + 1))
        self.straight = nn.Linear(q, HEADS * d, bias=False).float()  # so that designs can follow theta exactly
        with torch.no_grad():
            self.proposer.get_parameter("4.weight").mul_(0.3)
            self.straight.weight.mul_(0.5)
        noise = sobol(steps, _OUTCOMES, centre.numel()).repeat_interleave(PARTICLES // _OUTCOMES, 1)
        self.register_buffer("listed", listed)
        self.register_buffer("normals", torch.randn(steps, COMPONENTS, HEADS, 1, d, dtype=torch.float32))
        self.register_buffer("uniform", noise.view(steps, PARTICLES, *centre.shape))
        self.to(bounds.device)

    def begin(self, rollouts: int) -> Belief:
        return self.filter.begin(rollouts)

    def observe(self, summary: Belief, history: History) -> Belief:
        return self.filter.update(summary, history)

    def logits(self, summary: Belief, step: int) -> Tensor:
        logits = self.propose(summary.features()).draw(self.normals[step]).flatten(1, 2)
        best = self.gains(summary, logits, step).argmax(-1)
        return logits.gather(1, best.view(-1, 1, 1).expand(-1, 1, logits.shape[-1])).squeeze(1)

    def propose(self, features: Tensor) -> Proposals:
        """Return the heads' proposals for the `features` of components."""
        d, centres = self.bounds.shape[1], features[..., : self.straight.in_features]
        heads = self.proposer(features).view(*features.shape[:-1], HEADS, d, d + 1)
        shift, entries = heads[..., d], heads[..., :d]
        widths = (2 * entries.diagonal(0, -2, -1)).clamp(-8, 1.5).exp()
        root = torch.addcmul(widths.diag_embed(), entries.tril(-1), widths.unsqueeze(-2))
        return Proposals(shift + self.straight(centres).view_as(shift), root)

    def gains(self, belief: Belief, logits: Tensor, step: int) -> Tensor:
        """Return scores (r, n) that rise with the contrastive bound of the designs with logits (r, n, d)."""
        (r, n, _), designs, model = logits.shape, self.in_box(logits), self.filter.model
        each = belief.theta.view(r, COMPONENTS, -1, belief.theta.shape[-1])[:, :, : PARTICLES // COMPONENTS]
        outcomes = model.outcomes(each.reshape(r, 1, 1, PARTICLES, -1), designs.view(r, n, 1, 1, -1))
        if len(self.listed):
            y = self.listed[:, None]
        else:
            if (drawn := from_uniform(outcomes, self.uniform[step].to(designs))) is None:
                with seeded(step, designs.device):
                    drawn = outcomes.sample()
            y = drawn[:, :, 0, :: PARTICLES // _OUTCOMES, None]
        fits = log_density(outcomes, y).float().nan_to_num_(-1e30, -1e30, -1e30)  # (r, n, outcomes, particles)
        shares = fits.log_softmax(-1).clamp_(min=-60)
        learnt = shares.exp().mul_(shares)
        return (learnt.sum(-1) * fits.logsumexp(-1).softmax(-1)).sum(-1) if len(self.listed) else learnt.sum((2, 3))

    def fingerprint(self) -> Tensor:
        """Return a few values of the model's density, which tell it from another model."""
        theta, designs = self.begin(1).theta[0, :16], self.in_box(self.normals[0, 0, :, 0])
        return self.filter.model.log_likelihood(self.centre, theta, designs[:, None])
