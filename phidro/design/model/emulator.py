"""A density that is learnt from a simulator's runs (neural likelihood estimation), and then serves as its likelihood.

Axes: k entries of an outcome, c components of a mixture.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from phidro.design.model.layers import Scale, layers
from phidro.design.model.likelihood import DesignModel
from phidro.design.model.simulator import Simulator
from phidro.seeding import seeded

_WIDTH, _COMPONENTS = 64, 3
_BATCH, _RATE, _EPOCHS = 512, 0.015, 16
_DESIGNS = 2**14
_COMMON = 16  # times that the least or the greatest value must be seen to count as a limit
_GRAIN = 1e-4  # of a real outcome, as a share of its spread
_CHOICES = 4  # pairs of theta and design that are looked at for each of the later runs


def with_density(model: DesignModel, designs: Callable[[int], Tensor], seed: int) -> DesignModel:
    """Return a model as it is if it has a density, and otherwise with one that is learnt.

    designs: returns about so many designs (n, d) to learn at.
    """
    if not isinstance(simulator := model.likelihood, Simulator):
        return model
    with seeded(seed):
        return model.with_likelihood(Emulator.learn(model, designs(_DESIGNS), simulator.runs))


class Emulator(nn.Module):
    """A network from theta and a design to a mixture of logistic distributions of the scaled outcome."""

    grain: Tensor  # (k,), 1 for whole numbers
    limits: Tensor  # (2, k), infinite where an entry has none

    def __init__(self, p: int, d: int, shape: torch.Size) -> None:
        """shape: that of an outcome."""
        super().__init__()
        self.shape, k = shape, shape.numel()
        self.inputs, self.outputs = Scale(2 * p + d), Scale(k)
        self.network = layers(2 * p + d, _WIDTH, _COMPONENTS * (1 + k * (2 if k == 1 else 4)), hidden=3)
        self.register_buffer("positive", torch.zeros(p, dtype=torch.bool))
        self.register_buffer("grain", torch.ones(k, dtype=torch.float64))
        self.register_buffer("limits", torch.zeros(2, k, dtype=torch.float64))

    @classmethod
    def learn(cls, model: DesignModel, designs: Tensor, runs: int) -> Self:
        """Fit by maximum likelihood. Half of the runs go where the outcome has proved most sensitive to theta."""

        def pairs(n: int) -> tuple[Tensor, Tensor]:
            return model.prior.sample(n).to(designs.device), designs[torch.randint(len(designs), (n,))]

        theta, design = pairs(runs // 2)
        y = model.draw(theta, design)
        emulator = cls(theta.shape[1], design.shape[1], y.shape[1:]).to(designs.device)
        emulator._take_scales(theta, design, y.reshape(len(y), -1))
        emulator._fit(inputs := emulator._scaled(theta, design), y, _EPOCHS // 2, _RATE)

        theta, design = pairs(_CHOICES * len(y))
        more = emulator._scaled(theta, design)
        chosen = torch.multinomial(torch.cat([emulator._sensitivity(block) for block in more.split(4096)]), len(y))
        y = torch.cat([y, model.draw(theta[chosen], design[chosen])])
        emulator._fit(torch.cat([inputs, more[chosen]]), y, _EPOCHS, _RATE / 2)
        return emulator

    def forward(self, theta: Tensor, design: Tensor) -> Distribution:
        return _Logistics(self, self.network(self._scaled(theta, design)))

    def _columns(self, theta: Tensor, design: Tensor) -> Tensor:
        """A positive parameter also enters as its logarithm, since it may span orders of magnitude."""
        logs = theta.double().where(self.positive, 1).clamp(min=1e-300).log()
        return torch.cat([theta, logs, design.expand(*theta.shape[:-1], -1)], -1)

    def _scaled(self, theta: Tensor, design: Tensor) -> Tensor:
        return self.inputs(self._columns(theta, design)).float()

    def _take_scales(self, theta: Tensor, design: Tensor, y: Tensor) -> None:
        self.positive = (theta > 0).all(0)
        self.inputs.fit(self._columns(theta, design))
        self.grain = (_GRAIN * self.outputs.fit(y).spread).where((y != y.round()).any(0), 1)
        ends = torch.stack([y.amin(0), y.amax(0)])
        self.limits = ends.where((y[:, None] == ends).sum(0) >= _COMMON, ends.new_tensor([[-math.inf], [math.inf]]))

    @torch.enable_grad()
    def _fit(self, inputs: Tensor, y: Tensor, epochs: int, rate: float) -> None:
        weights = list(self.requires_grad_().parameters())
        adam = torch.optim.Adam(weights, betas=(0.9, 0.99), maximize=True, foreach=True)
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(y)).split(_BATCH)]
        for step, rows in enumerate(batches):
            adam.param_groups[0]["lr"] = rate * (1 - step / len(batches))
            adam.zero_grad()
            _Logistics(self, self.network(inputs[rows])).log_prob(y[rows]).mean().backward()
            if nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                adam.step()
        self.requires_grad_(False)

    @torch.enable_grad()
    def _sensitivity(self, inputs: Tensor) -> Tensor:
        """Return (n,): the size of the score in theta, at one outcome each: a rough root of the Fisher information."""
        outcomes = _Logistics(self, self.network(leaf := inputs.detach().requires_grad_()))
        [score] = torch.autograd.grad(outcomes.log_prob(outcomes.sample()).sum(), leaf)
        return score[:, : 2 * len(self.positive)].norm(dim=-1).nan_to_num(0.0, 0.0) + 1e-9


class _Logistics(Distribution):
    """An outcome's probability is that of its cell, which is one `grain` wide, or reaches on from a limit.

    So one family serves counts, choices, real numbers and clipped ones. Within a component, each entry leans on the
    residual before it and on the mean of all earlier ones, as a time series or a random effect would have it.
    """

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, emulator: Emulator, outputs: Tensor) -> None:
        self.emulator, outputs = emulator, outputs.unflatten(-1, (_COMPONENTS, -1))
        self.log_weights = outputs[..., 0].log_softmax(-1)
        self.loc, sharpness, *self.slopes = outputs[..., 1:].split(emulator.shape.numel(), -1)  # each (..., c, k)
        self.sharpness = (sharpness + 1).clamp(-4, 9).exp()
        super().__init__(outputs.shape[:-2], emulator.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        grain, limits = self.emulator.grain, self.emulator.limits
        if (grain == 1).all() and limits.isfinite().all():
            return constraints.integer_interval(*limits.view(2, *self.event_shape))
        return constraints.real

    def log_prob(self, value: Tensor) -> Tensor:
        scale, grain, (low, high) = self.emulator.outputs, self.emulator.grain, self.emulator.limits
        y = value.reshape(*value.shape[: value.ndim - len(self.event_shape)], 1, -1).double().clamp(low, high)
        start, end = scale(y - grain / 2), scale(y + grain / 2)
        width = (end - start).where((low < y) & (y < high), 1e6).float() * self.sharpness
        loc = self._leaning(scale(y).float())
        below = logsigmoid((end.where(y < high, 1e6).float() - loc) * self.sharpness)
        above = logsigmoid((loc - start.where(low < y, -1e6).float()) * self.sharpness)
        return ((below + above + (-(-width).expm1()).log()).sum(-1) + self.log_weights).logsumexp(-1)

    @torch.no_grad()
    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        return self.icdf(torch.rand(*shape, *self.event_shape, device=self.loc.device))

    @torch.no_grad()
    def icdf(self, value: Tensor) -> Tensor:
        """Map uniform numbers to outcomes. The first of them picks the component too, so the map is not monotone."""
        scale, grain, (low, high) = self.emulator.outputs, self.emulator.grain, self.emulator.limits
        uniform = value.reshape(*value.shape[: value.ndim - len(self.event_shape)], 1, -1).double()
        weights = self.log_weights.double().softmax(-1).unsqueeze(-1)
        within = (weights.cumsum(-2) - uniform[..., :1]) / weights  # from 0 to 1 for the component that is picked
        uniform = torch.cat([1 - within, uniform[..., 1:].expand(*within.shape[:-1], -1)], -1)
        noise = uniform.logit(1e-9) / self.sharpness
        y = torch.zeros_like(noise)
        for entry in range(y.shape[-1]):
            drawn = scale.inverse(self._leaning(scale(y)) + noise).clamp(low, high)
            y[..., entry] = drawn.round().where(grain == 1, drawn)[..., entry]
        picked = (within < 0).sum(-2, keepdim=True).clamp(max=_COMPONENTS - 1)
        return y.take_along_dim(picked, -2).view(y.shape[:-2] + self.event_shape)

    def _leaning(self, scaled: Tensor) -> Tensor:
        """Return the centre of each entry, given the earlier entries of a scaled outcome (..., 1 or c, k)."""
        if not self.slopes:
            return self.loc
        last = nn.functional.pad((scaled - self.loc)[..., :-1], (1, 0))
        mean = last.cumsum(-1) / torch.arange(last.shape[-1], device=last.device).clamp(min=1)
        return self.loc + self.slopes[0] * last + self.slopes[1] * mean
