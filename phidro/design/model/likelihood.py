"""A prior and a likelihood, with every call to the likelihood checked."""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from phidro.design.model.densities import log_density_table
from phidro.design.model.marginals import as_vector_prior
from phidro.design.model.prior import Prior
from phidro.design.model.rescue import ERRORS, NoGradientError, Survivors, rescued
from phidro.design.model.simulator import Simulator
from phidro.distributions import declared_support, from_uniform, log_density
from phidro.memory import block_entries

Likelihood = Callable[[Tensor, Tensor], Distribution]
"""Maps theta (..., p) and design (..., d) to the distribution of the outcome, with the broadcast batch shape."""


def fitting(width: int, like: Tensor) -> int:
    """Return how many rows of some width one working array holds, on the device of a tensor."""
    return max(1, block_entries(like.device) // 2 // width)


class DesignModel:
    """The distribution of the parameters, and of an experiment's outcome given them."""

    def __init__(self, prior: Prior, likelihood: Likelihood) -> None:
        self.prior, self.likelihood = as_vector_prior(prior), likelihood
        # The functions of theta whose posterior moments are wanted, in float64.
        self.quantities: Callable[[Tensor], Tensor] = lambda theta: theta[..., :0].double()
        self.work = 0  # in entries of a table made by matrix product; unlike a clock, it reads the same on every run

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return the model of another kind of experiment."""
        twin = copy.copy(self)
        twin.likelihood = likelihood
        return twin

    def as_design(self, design: Tensor, name: str = "design") -> Tensor:
        """Check designs (..., d), and give them the precision of the parameters if that is the greater."""
        example = self.prior.example
        if not isinstance(design, Tensor):
            design = torch.as_tensor(design, dtype=torch.result_type(example, 1.0), device=example.device)
        if design.ndim == 0 or design.numel() == 0:
            raise ValueError(f"{name} has shape {tuple(design.shape)}; give at least one design, as (..., d).")
        if not design.isfinite().all():
            raise ValueError(f"{name} contains NaN or infinity.")
        return design.to(torch.promote_types(design.dtype, example.dtype)) if design.is_floating_point() else design

    def dtype(self, design: Tensor) -> torch.dtype:
        """Return the floating-point type of results."""
        dtype = torch.promote_types(design.dtype, self.prior.example.dtype)
        return dtype if dtype.is_floating_point else torch.get_default_dtype()

    def cast(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return parameters on the device of designs, and with the precision of results unless they are whole."""
        return theta.to(design.device, self.dtype(design) if theta.is_floating_point() else theta.dtype)

    def draw(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return an outcome for each row of theta (n, p) and design (n, d), whether or not there is a density."""
        if isinstance(self.likelihood, Simulator):
            return self.likelihood.outcomes(self.cast(theta, design), design)
        return self.simulate(theta, design)[0]

    def outcomes(self, theta: Tensor, design: Tensor) -> Distribution:
        """Call the likelihood; theta (..., p) and design (..., d) broadcast."""
        batch = torch.broadcast_tensors(theta[..., 0], design[..., 0])[0].shape
        theta = self.cast(theta, design)
        try:
            distribution = self.likelihood(theta.expand(*batch, -1), design)
        except ERRORS as error:
            distribution = rescued(self.likelihood, self.prior, theta.expand(*batch, -1), design, error)
        if not isinstance(distribution, Distribution):
            raise TypeError(f"The likelihood returned a {type(distribution).__name__}, not a torch Distribution.")
        self.work += batch.numel() * 6 * (theta.shape[-1] + distribution.event_shape.numel())
        if distribution.batch_shape == batch:
            return distribution
        if distribution.batch_shape == design.shape[:-1]:  # it ignores theta, or has reduced over the wrong axes
            y, other = distribution.sample(), self.likelihood(self.prior.example.to(theta).expand(*batch, -1), design)
            if torch.equal(distribution.log_prob(y), other.log_prob(y)):
                return distribution.expand(batch)
        raise ValueError(
            f"The likelihood has batch shape {tuple(distribution.batch_shape)}, but theta {tuple(theta.shape)} and "
            f"design {tuple(design.shape)} call for {tuple(batch)}. Index them as theta[..., i] and design[..., j], "
            "reduce with dim=-1, and wrap a vector of observations in Independent(..., 1)."
        )

    def log_likelihood(self, y: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return ln p(y | theta, design) in float64; the three broadcast."""
        return self._log_density(self.outcomes(theta, design), y, theta)

    def log_likelihood_table(self, y: Tensor, theta: Tensor, design: Tensor) -> Iterator[Tensor]:
        """Yield ln p(y_n | theta_m, design) as (c, n, m), in blocks of n.

        y: (c, n, ...); theta: (c, m, p); design: (c, d).
        """
        distribution = self.outcomes(theta[:, None], design[:, None, None])
        table = log_density_table(distribution) if y.shape[1] > 1 else None
        width = distribution.batch_shape.numel() * (1 if table else distribution.event_shape.numel())
        self.work += y.shape[1] * width * (1 if table else 4)
        for block in y.split(fitting(width, y), dim=1):
            yield table(block) if table else self._log_density(distribution, block.unsqueeze(2), theta[:, None])

    def simulate(self, theta: Tensor, design: Tensor, uniform: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Draw outcomes, from uniform numbers (..., outcome size) if possible; return them and their log-likelihood.

        The outcomes carry the design's gradient if the distribution can be reparameterised.
        """
        distribution = self.outcomes(theta, design)
        distribution = distribution.base_dist if isinstance(distribution, Survivors) else distribution
        sample = distribution.rsample if distribution.has_rsample else distribution.sample
        y = None
        if uniform is not None:
            uniform = uniform.to(design.device, self.dtype(design))
            with torch.set_grad_enabled(torch.is_grad_enabled() and distribution.has_rsample):
                y = from_uniform(distribution, uniform.reshape(distribution.batch_shape + distribution.event_shape))
        y = sample() if y is None else y
        if y.isnan().any():
            raise ValueError("The likelihood drew a NaN outcome; check its parameters over the prior and the designs.")
        log_likelihood = self._log_density(distribution, y, theta)
        if (lost := log_likelihood.isinf()).any():  # rounding can put a rare draw on the edge of the support
            y = torch.where(lost.reshape(lost.shape + (1,) * len(distribution.event_shape)), sample(), y)
            log_likelihood = self._log_density(distribution, y, theta)
        if log_likelihood.isinf().any():
            raise ValueError("The likelihood's log_prob calls its own draws impossible; check it against its sample.")
        return y, log_likelihood

    def _log_density(self, distribution: Distribution, y: Tensor, theta: Tensor) -> Tensor:
        values = log_density(distribution, y).double()
        events = len(distribution.event_shape)
        if values.ndim != max(len(distribution.batch_shape), y.ndim - events):
            raise ValueError(f"The likelihood's log_prob has shape {tuple(values.shape)}; give one number per outcome.")
        if not values.max() < torch.inf:
            if (wrong := ~(values < torch.inf) & (self.prior.rarity(theta) == 0).to(values.device)).any():
                culprit = theta.to(wrong.device).expand(*wrong.shape, -1)[wrong][0].tolist()
                raise ValueError(
                    f"The likelihood's log-density is {'NaN' if values[wrong][0].isnan() else '+inf'} for parameters "
                    f"that the prior allows, such as {culprit}; look for a zero scale, 0 / 0 or the logarithm of a "
                    "negative number."
                )
            values = values.where(values < torch.inf, -torch.inf)
        if values.requires_grad and not declared_support(distribution).is_discrete and values.isinf().any():
            raise NoGradientError(
                "The outcome's density falls to zero at an edge that moves, which autograd cannot see."
            )
        return values
