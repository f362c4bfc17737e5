"""What follows when a likelihood raises an error: leave out parameters of negligible prior mass, or name the cause."""

from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from phidro.design.model.prior import VectorPrior
from phidro.distributions import log_density

ERRORS = (ValueError, ArithmeticError, RuntimeError)
_RARITIES = (16, 8, 4, 2, 1, 0)  # nats; as little as possible is left out


class NoGradientError(ValueError):
    """The criterion cannot be differentiated in the design."""


class Survivors(Distribution):
    """A batch of distributions, in which every outcome is impossible where parameters were left out."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]
    support = constraints.real

    def __init__(self, base_dist: Distribution, kept: Tensor) -> None:
        self.base_dist, self.kept = base_dist, kept
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    def sample(self, sample_shape: torch.Size | list[int] | tuple[int, ...] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return log_density(self.base_dist, value).where(self.kept, -1e100)  # finite, so that it is no moving edge


def rescued(
    likelihood: Callable[[Tensor, Tensor], Distribution],
    prior: VectorPrior,
    theta: Tensor,
    design: Tensor,
    error: Exception,
) -> Distribution:
    """Return the likelihood without the rare parameters that gave an error, or raise it with a note of where."""
    if design.requires_grad and _works(likelihood, theta, design.detach()):
        raise NoGradientError(f"The likelihood cannot be differentiated in the design: {error}") from error
    rarity, example = prior.rarity(theta), prior.example.to(theta)
    for limit in _RARITIES:
        if not (kept := rarity <= limit).all():
            with suppress(*ERRORS):
                return Survivors(likelihood(theta.where(kept[..., None], example), design), kept)
    theta, design = theta[rarity == 0], design.detach().expand(*rarity.shape, -1)[rarity == 0]
    while len(theta) > 1:
        half = len(theta) // 2
        rest = slice(half, None) if _works(likelihood, theta[:half], design[:half]) else slice(half)
        theta, design = theta[rest], design[rest]
    if len(theta) and not _works(likelihood, theta, design):
        error.add_note(f"The likelihood raised this for theta {theta[0].tolist()} and design {design[0].tolist()}.")
    raise error


def _works(likelihood: Callable[[Tensor, Tensor], Distribution], theta: Tensor, design: Tensor) -> bool:
    with suppress(*ERRORS):
        likelihood(theta, design)
        return True
    return False
