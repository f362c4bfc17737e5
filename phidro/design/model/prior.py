"""A user's prior as the estimators need it: vectors, quasi-random draws, atoms and unconstrained coordinates."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, Transform, constraints

from phidro.distributions import defined_by, finite_support, from_uniform, innermost, log_density, onto_support
from phidro.seeding import seeded

Prior = Distribution | Sequence[Distribution]
"""A distribution over a number or a vector, or a list of independent ones whose draws are joined into a vector."""

MAX_ATOMS = 2**16
_MAX_POOL = 2**21
_PILOT = 2**12


class Particles(Distribution):
    """A distribution on the rows of `atoms` (n, p), with relative `weights` (n,); equal if none are given.

    Set `sampled` if the atoms are only a sample of the distribution, so that estimates report what they cannot resolve.
    """

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, atoms: Tensor, weights: Tensor | None = None, sampled: bool = False) -> None:
        atoms, self.sampled = torch.as_tensor(atoms), sampled
        if atoms.ndim != 2 or not len(atoms):
            raise ValueError(f"atoms has shape {tuple(atoms.shape)}; give one row of parameters per particle, (n, p).")
        weights = torch.ones(len(atoms)) if weights is None else torch.as_tensor(weights)
        if weights.shape != atoms.shape[:1] or not ((weights >= 0).all() and 0 < weights.sum() < torch.inf):
            raise ValueError(f"weights must be {len(atoms)} finite numbers, none negative and not all zero.")
        weights = weights.to(atoms.device, torch.float64)
        self.atoms, self.weights = atoms, weights / weights.sum()
        super().__init__(event_shape=atoms.shape[1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._average(self.atoms)

    @property
    def variance(self) -> Tensor:
        return self._average((self.atoms - self.mean).square())

    def pick(self, uniform: Tensor) -> Tensor:
        """Map uniform numbers (...) to atoms (..., p) through the cumulative weights."""
        return self.atoms[self._index(uniform)]

    def pick_evenly(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """As `pick`, but half of the time all possible atoms are equally likely. Also return importance weights."""
        flattened = Particles(self.atoms, self.weights + self.weights.sign() / self.weights.sign().sum())
        index = flattened._index(uniform)
        return self.atoms[index], (self.weights / flattened.weights).nan_to_num()[index]

    def halves(self) -> tuple["Particles", "Particles"]:
        """Return two samples that share no atom."""
        return Particles(self.atoms[::2], self.weights[::2]), Particles(self.atoms[1::2], self.weights[1::2])

    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        return self.pick(torch.rand(sample_shape, dtype=torch.float64))

    def _index(self, uniform: Tensor) -> Tensor:
        index = torch.searchsorted(self.weights.cumsum(0), uniform.to(self.weights).contiguous(), right=True)
        return index.clamp(max=len(self.atoms) - 1)

    def _average(self, values: Tensor) -> Tensor:
        return (self.weights @ values.double()).to(torch.result_type(values, 1.0))


class VectorPrior:
    """Wraps a distribution over a number or a vector; parameters are always (..., p) on this side of it."""

    def __init__(self, distribution: Distribution) -> None:
        if not isinstance(distribution, Distribution):
            raise TypeError(f"prior is a {type(distribution).__name__}; give a torch Distribution, or a list of them.")
        shape = distribution.batch_shape + distribution.event_shape
        if len(shape) > 1:
            raise ValueError(f"prior draws have shape {tuple(shape)}; flatten the parameters into one vector (p,).")
        self.distribution = Independent(distribution, 1) if distribution.batch_shape else distribution
        self.size = shape.numel()
        self.independent = self.size == 1 or not innermost(self.distribution).event_shape
        with seeded(0):
            self.example = self.sample(1)[0]

    def sample(self, *shape: int) -> Tensor:
        """Draw (*shape, p) independently."""
        return self._checked(self.distribution.sample(torch.Size(shape)), shape)

    @torch.no_grad()
    def draw(self, uniform: Tensor) -> Tensor:
        """Draw independent sets (sets, n, p), as evenly spread as uniform numbers of that shape if the prior allows."""
        if self.finite is not None:
            return self.finite.pick(uniform[..., 0])
        draws = from_uniform(self.distribution, self._native(uniform)) if self.example.is_floating_point() else None
        sets, n, _ = uniform.shape
        if draws is not None:
            return self._checked(draws, (sets, n))
        factor = min(16, _MAX_POOL // uniform.numel())
        if not self.independent or factor < 2:
            return self.sample(sets, n)
        # With no inverse CDF, use that of a larger sample: each draw still follows the prior exactly.
        pool = self.sample(sets, n * factor).sort(1).values
        return pool.gather(1, (uniform.to(pool.device) * pool.shape[1]).long())

    @cached_property
    def finite(self) -> Particles | None:
        """Every possible parameter vector with its probability, if there are few enough to list."""
        if isinstance(self.distribution, Particles):
            return self.distribution
        atoms = finite_support(self.distribution, self.example, MAX_ATOMS)
        if atoms is None or defined_by(self.distribution, "log_prob") is Distribution:
            return None
        return Particles(atoms.reshape(-1, self.size), log_density(self.distribution, atoms).detach().softmax(0))

    def used_up(self, draws: int) -> bool:
        """Whether the prior is only a sample, and more draws than these would add nothing."""
        return self.finite is not None and self.finite.sampled and len(self.finite.atoms) <= draws

    @cached_property
    def continuous(self) -> bool:
        """Whether the prior has a density, so that parameters can be proposed anywhere and weighed."""
        if defined_by(innermost(self.distribution), "log_prob") is Distribution:
            return False
        with seeded(0):
            theta = self.sample(2048)
            if (theta.sort(0).values.diff(dim=0) == 0).double().mean(0).max() > 0.05:  # repeated values are atoms
                return False
            if not type(innermost(self.distribution)).__module__.startswith("torch."):
                self._check_density(self.unconstrain(theta))
        return True

    def unconstrain(self, theta: Tensor) -> Tensor:
        """Map parameters to float64 coordinates z that range over the whole real line."""
        z = self._bijection.inv(theta.to(self.example.device, torch.float64))
        return z.nan_to_num(posinf=40.0, neginf=-40.0).to(theta.device)  # draws on the boundary

    def at(self, z: Tensor) -> Tensor:
        """Return the parameters at coordinates that are not far out. This is much faster than `constrain`."""
        return self._bijection(z.to(self.example.device)).to(z.device)

    @torch.no_grad()
    def constrain(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the parameters at z, safe to give to a likelihood, and the prior's log-density of z."""
        device, z = z.device, z.to(self.example.device)  # the prior need not be where the designs are
        exact = self._bijection(z)
        theta = exact.to(self.example)
        jacobian = self._bijection.log_abs_det_jacobian(z, exact).reshape(*z.shape[:-1], -1).sum(-1)
        log_prior = log_density(self.distribution, self._native(theta)) + jacobian
        possible = log_prior.isfinite()
        return theta.where(possible.unsqueeze(-1), self.example).to(device), log_prior.where(possible, -torch.inf).to(
            device
        )

    def place(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """As `constrain`, but rule out what lies below the `floor`."""
        theta, log_prior = self.constrain(z)
        plausible = log_prior > self.floor
        return theta.where(plausible[..., None], self.example.to(theta)), log_prior.where(plausible, -torch.inf)

    def rarity(self, theta: Tensor) -> Tensor:
        """Return by how many nats the density at parameters is below that at all of many draws; 0 if it is not."""
        if not self.continuous:
            return torch.zeros_like(theta[..., 0], dtype=torch.float64)
        return (self._rarest - self.constrain(self.unconstrain(theta))[1]).clamp(min=0)

    @property
    def floor(self) -> float:
        """The log-density of z below which no proposal goes."""
        return self._rarest - 30

    @cached_property
    def _rarest(self) -> float:
        with seeded(0):
            return self.constrain(self.unconstrain(self.sample(_PILOT)))[1].nan_to_num(neginf=torch.inf).min().item()

    @cached_property
    def _bijection(self) -> Transform:
        return onto_support(self.distribution)

    def _native(self, theta: Tensor) -> Tensor:
        return theta.reshape(theta.shape[:-1] + self.distribution.event_shape).to(self.example)

    def _checked(self, draws: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not draws.isfinite().all():
            raise ValueError("The prior drew a NaN or infinite parameter; check its arguments.")
        return draws.detach().reshape(*shape, self.size)

    def _check_density(self, z: Tensor) -> None:
        """Bridge sampling: for any density g, E_g[sqrt(p / g)] / E_p[sqrt(g / p)] is the total mass of p."""
        bridge = Independent(Normal(z.mean(0), z.std(0)), 1)
        others = bridge.sample((len(z),))
        forth = ((self.constrain(others)[1] - bridge.log_prob(others)) / 2).exp().mean()
        back = ((bridge.log_prob(z) - self.constrain(z)[1]) / 2).exp().nan_to_num(posinf=0.0).mean()
        noise = (2 * (1 / (forth * back) - 1).clamp(min=0) / len(z)).sqrt()
        if (forth / back).log().abs() > 0.01 + 5 * noise:
            raise ValueError(
                f"The prior's log_prob integrates to about {forth / back:.3g}, not 1, or does not match its draws; "
                "normalise it and declare its support."
            )
