"""A lower bound on the gain from simulations alone.

A network, the critic, learns to score how well a value of the target fits an outcome. For any score T, the mean of
T(truth) - ln mean exp T(truth and contrasts) is below the gain (Foster et al., 2020), and it is taken on fresh draws.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from phidro.design.estimators.estimate import Estimate, Samples, lower_bound
from phidro.design.model.layers import Scale, layers
from phidro.design.model.likelihood import DesignModel, fitting
from phidro.design.model.quasi_random import sobol
from phidro.design.model.simulator import Simulator
from phidro.seeding import next_seed, seeded

_SAMPLES = Samples(outer=512, inner=4096, replicates=32)
_STEPS, _FURTHER_STEPS, _BATCH, _RATE = 1000, 12, 256, 6e-3
_SIMULATIONS = 2**17  # the most that are trained on
_WIDTH, _CODE = 64, 16


def variational_gain(
    model: DesignModel,
    simulator: Simulator,
    target: Callable[[Tensor], Tensor],
    design: Tensor,
    samples: Samples | None,
    seed: int,
) -> Estimate:
    """Train one critic for all the designs (..., d), and return its bound at each."""
    design, sizes, prior = model.as_design(design).detach(), samples or _SAMPLES, model.prior
    designs, memory = design.reshape(-1, design.shape[-1]), {} if simulator.memory is None else simulator.memory

    def drawn(copies: int, n: int) -> Tensor:
        return model.cast(prior.draw(sobol(copies, n, prior.size)), design)

    def run(theta: Tensor, tried: Tensor) -> Tensor:
        return torch.cat([model.draw(theta, tried).reshape(len(theta), -1), tried], -1)

    with seeded(seed):
        new = "critic" not in memory
        steps = round(_STEPS * min(len(designs), 16) ** 0.25) if new else _FURTHER_STEPS
        theta = prior.sample(min(steps * _BATCH, _SIMULATIONS)).to(drawn(1, 1))
        tried = designs[torch.randint(len(designs), (len(theta),))]
        values, seen = target(theta), run(theta, tried)
        critic = memory["critic"] = Critic(values, seen) if new else memory["critic"]
        critic.learn(values, seen, steps, _RATE if new else _RATE / 6)

        # Contrasts must be independent of the truth, which points of one Sobol set are not.
        truths, rivals = drawn(sizes.replicates, sizes.outer).flatten(0, 1), target(drawn(1, sizes.inner)[0])
        bounds, shared, true_values = [], next_seed(), target(truths)
        for each in designs[:, None].expand(-1, len(truths), -1):
            with seeded(shared):  # the designs share their random numbers, if the simulator takes them from torch
                seen = run(truths, each)
            bounds.append(critic.bounds(true_values, seen, rivals).view(sizes.replicates, -1).mean(1))
    return lower_bound(torch.stack(bounds, 1).view(sizes.replicates, *design.shape[:-1]), model.dtype(design))


class Critic:
    """T = a(outcome, design) . b(target): the log-ratio of a normal posterior, and a learnt term for other shapes."""

    def __init__(self, values: Tensor, seen: Tensor) -> None:
        """values (n, k) of the target, and outcomes with their designs (n, size), give the scales."""
        self.k, self.scales = values.shape[1], [Scale(rows.shape[1]).fit(rows) for rows in (values, seen)]
        heads = self.k + self.k**2 + _CODE
        parts = {
            "seen": layers(seen.shape[1], _WIDTH, heads),
            "straight": nn.Linear(seen.shape[1], self.k),
            "value": layers(self.k, _WIDTH, _CODE),
        }
        self.network = nn.ModuleDict(parts).to(values.device, torch.float32)
        self.adam = torch.optim.Adam(self.network.parameters(), betas=(0.9, 0.99), maximize=True)

    @torch.enable_grad()
    def learn(self, values: Tensor, seen: Tensor, steps: int, rate: float) -> None:
        """Ascend the bound in which the rest of a batch are the contrasts."""
        for step in range(steps):
            if not (place := step % (len(values) // _BATCH)):
                batches = torch.randperm(len(values)).split(_BATCH)
            rows = batches[place]
            self.adam.param_groups[0]["lr"] = rate * (1 - step / steps)
            self.adam.zero_grad()
            (self._of_seen(seen[rows]) @ self._of_values(values[rows]).T).log_softmax(-1).diagonal().mean().backward()
            if nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).isfinite():
                self.adam.step()

    @torch.no_grad()
    def bounds(self, values: Tensor, seen: Tensor, rivals: Tensor) -> Tensor:
        """Return the bound (n,) for each true value and outcome, against the same contrasts (m, k)."""
        codes, contrasts = self._of_seen(seen).double(), self._of_values(rivals).double()
        own = torch.linalg.vecdot(codes, self._of_values(values).double())
        others = torch.cat([(block @ contrasts.T).logsumexp(-1) for block in codes.split(fitting(len(rivals), own))])
        return own - own.logaddexp(others) + math.log(len(rivals) + 1)

    def _of_seen(self, seen: Tensor) -> Tensor:
        x, k = self.scales[1](seen).float(), self.k
        mean, root, code = self.network["seen"](x).split([k, k * k, _CODE], -1)
        root, eye = root.view(-1, k, k), torch.eye(k, device=x.device, dtype=x.dtype)
        root = (eye + root.tril(-1)) * root.diagonal(0, 1, 2).clamp(max=7).exp()[:, None]
        precision, mean = root @ root.mT, mean + self.network["straight"](x)
        curvature = (eye - precision) / 2
        return torch.cat([(precision @ mean[..., None])[..., 0], curvature.flatten(1), code], -1)

    def _of_values(self, values: Tensor) -> Tensor:
        z = self.scales[0](values).float()
        return torch.cat([z, (z[:, None] * z[..., None]).flatten(1), self.network["value"](z)], -1)
