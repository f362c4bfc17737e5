"""What a φ-divergence is."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor


class Divergence(ABC):
    """D(q || p) = sum_i p_i phi(q_i / p_i), for a convex phi with phi(1) = 0.

    To define your own, give ``phi`` and ``conjugate`` as elementwise torch functions. The solver differentiates
    ``conjugate`` with autograd, and checks each of its answers against both.
    """

    @abstractmethod
    def phi(self, t: Tensor) -> Tensor:
        """Return phi(t) for t >= 0."""

    @abstractmethod
    def conjugate(self, s: Tensor) -> Tensor:
        """Return phi*(s) = sup over t >= 0 of s t - phi(t). It may be inf or NaN above ``slope_at_infinity``."""

    @cached_property
    def slope_at_infinity(self) -> float:
        """The limit of phi(t) / t: the price of a unit of mass on a context of zero weight.

        It is read off phi at 1e75 and 1e150. Set it in a subclass whose ratio has not settled by then.
        """
        t = torch.tensor([1e75, 1e150], dtype=torch.float64, device="cpu")
        near, far = (self.phi(t) / t).tolist()
        return far if math.isclose(near, far, rel_tol=1e-9, abs_tol=1e-12) else math.inf

    @cached_property
    def slope_at_one(self) -> float:
        """phi'(1), which is 0 for every built-in divergence. A nonzero slope shifts the dual b and nothing else."""
        t = torch.tensor([1 - 2**-20, 1 + 2**-20], dtype=torch.float64, device="cpu")
        below, above = self.phi(t).tolist()
        return (above - below) * 2**19

    @cached_property
    def phi_at_zero(self) -> float:
        """The limit of phi at 0, also for a phi written with t * log(t), which is NaN there."""
        exact, near = self.phi(torch.tensor([0, 1e-300], dtype=torch.float64, device="cpu")).tolist()
        return near if math.isnan(exact) else exact

    @property
    def reaches_zero_weights(self) -> bool:
        """Whether the adversary can move mass to a context of zero weight."""
        return math.isfinite(self.slope_at_infinity)

    def between(self, weights: Tensor, reference: Tensor) -> Tensor:
        """Return D(weights || reference), over the last dimension."""
        supported = reference > 0
        ratio = weights / reference.where(supported, 1.0)
        terms = torch.where(ratio == 0, self.phi_at_zero, self.phi(ratio))
        unsupported = torch.where(weights > 0, weights * self.slope_at_infinity, 0.0)
        return torch.where(supported, reference * terms, unsupported).sum(-1)
