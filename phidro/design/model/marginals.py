"""A prior that is a list of independent parts, some of which may be discrete."""

import math
from functools import cached_property, reduce
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.model.prior import MAX_ATOMS, Particles, Prior, VectorPrior


def as_vector_prior(prior: Prior) -> VectorPrior:
    """Return a user's prior in the form that the estimators need."""
    if isinstance(prior, list | tuple):
        if not prior:
            raise ValueError("prior is an empty list; give a distribution for each parameter.")
        return JointPrior([VectorPrior(part) for part in prior])
    return VectorPrior(prior)  # type: ignore[arg-type]


class JointPrior(VectorPrior):
    """The draws of the parts, joined into one vector of floats.

    A part with few values has one free coordinate, a standard normal whose quantile picks the value. So the whole has
    a density, and proposals and Metropolis moves can change a discrete part too.
    """

    def __init__(self, parts: list[VectorPrior]) -> None:
        self.parts, self.sizes = parts, [part.size for part in parts]
        self.size, self.independent = sum(self.sizes), all(part.independent for part in parts)
        dtypes = [part.example.dtype for part in parts if part.example.is_floating_point()]
        dtype = reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])
        self.example = torch.cat([part.example.to(dtype) for part in parts])

    def sample(self, *shape: int) -> Tensor:
        return self._joined([part.sample(*shape) for part in self.parts])

    def draw(self, uniform: Tensor) -> Tensor:
        if self.finite is not None:
            return self.finite.pick(uniform[..., 0])
        return self._joined([part.draw(its) for part, its in self._split(uniform, self.sizes)])

    @cached_property
    def finite(self) -> Particles | None:  # type: ignore[override]
        lists = [part.finite for part in self.parts if part.finite is not None]
        if len(lists) < len(self.parts) or math.prod(len(each.atoms) for each in lists) > MAX_ATOMS:
            return None
        places = torch.cartesian_prod(*(torch.arange(len(each.atoms)) for each in lists)).view(-1, len(lists)).T
        atoms = self._joined([each.atoms[its] for each, its in zip(lists, places, strict=True)])
        weights = torch.stack([each.weights[its] for each, its in zip(lists, places, strict=True)]).prod(0)
        return Particles(atoms, weights, any(each.sampled for each in lists))

    @cached_property
    def continuous(self) -> bool:  # type: ignore[override]
        return self.finite is None and all(part.finite is not None or part.continuous for part in self.parts)

    def unconstrain(self, theta: Tensor) -> Tensor:
        pairs = self._split(theta, self.sizes)
        return torch.cat(
            [part.unconstrain(its) if part.finite is None else _within(part.finite, its) for part, its in pairs], -1
        )

    def at(self, z: Tensor) -> Tensor:
        pairs = self._split(z, self._widths)
        return self._joined(
            [part.at(its) if part.finite is None else _picked(part.finite, its)[0] for part, its in pairs]
        )

    def constrain(self, z: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self._split(z, self._widths)
        parts = [part.constrain(its) if part.finite is None else _picked(part.finite, its) for part, its in pairs]
        return self._joined([theta for theta, _ in parts]), torch.stack([density for _, density in parts]).sum(0)

    def parts_of(self, entries: list[int]) -> list[Distribution]:
        """Return the parts that have these entries of theta, or none if that would split a part."""
        spans = [set(range(end - size, end)) for size, end in zip(self.sizes, accumulate(self.sizes), strict=True)]
        if any(span & set(entries) and span - set(entries) for span in spans):
            return []
        return [part.distribution for part, span in zip(self.parts, spans, strict=True) if span & set(entries)]

    @cached_property
    def _widths(self) -> list[int]:
        return [len(part.unconstrain(part.example)) if part.finite is None else 1 for part in self.parts]

    def _split(self, values: Tensor, sizes: list[int]) -> list[tuple[VectorPrior, Tensor]]:
        return list(zip(self.parts, values.split_with_sizes(sizes, -1), strict=True))

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.to(self.example.dtype) for part in parts], -1)


def _picked(values: Particles, z: Tensor) -> tuple[Tensor, Tensor]:
    z = z[..., 0]
    return values.pick(torch.special.ndtr(z)).to(z.device), -(z.square() + math.log(2 * math.pi)) / 2


def _within(values: Particles, theta: Tensor) -> Tensor:
    """Draw a coordinate from among those that pick each value."""
    matches = (theta[..., None, :] == values.atoms.to(theta)).all(-1) * values.weights.to(theta.device)
    index = torch.multinomial(matches.view(-1, len(values.atoms)), 1).view(*theta.shape[:-1], 1).to(values.atoms.device)
    inside = values.weights[index] * torch.rand(index.shape, dtype=torch.float64).clamp(1e-9, 1 - 1e-9).to(index.device)
    return torch.special.ndtri(values.weights.cumsum(0)[index] - inside).to(theta.device)
