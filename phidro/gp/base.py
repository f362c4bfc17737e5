"""What every form of the GP offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
# Computes a slice of the S samples, (s, B, E, q, n, m), so that all are never held at once. Its ends are even.
Draws = Callable[[slice], Tensor]
Extend = Callable[[Tensor, Tensor], Draws]


@dataclass(frozen=True, eq=False)
class Layout:
    """The contexts, ``(n, d_c)``, and the position in the model's input of each column of x and of c."""

    contexts: Tensor
    x_dims: list[int]
    c_dims: list[int]
    example: Tensor  # (d_x,), a candidate that the model can be asked about, to learn what kind of answer it gives

    @classmethod
    def of(cls, x: Tensor, contexts: Tensor, context_dims: Sequence[int] | None = None) -> Self:
        """Return the layout for candidates like x. Contexts come last unless ``context_dims`` says otherwise."""
        d_x, d_c = x.shape[-1], contexts.shape[-1]
        d = d_x + d_c
        if isinstance(context_dims, int):
            raise ValueError(f"context_dims must be a list of positions; give [{context_dims}].")
        given = range(d_x, d) if context_dims is None else context_dims
        c_dims = [int(dim) % d for dim in given if -d <= dim < d]
        if not len(set(c_dims)) == len(given) == d_c:
            raise ValueError(
                f"context_dims is {list(given)}; give {d_c} distinct positions among the model's {d} inputs, "
                "one for each column of the contexts."
            )
        example = x.detach()[(0,) * (x.ndim - 1)] if x.numel() else x.new_zeros(d_x)
        return cls(contexts.to(x.device), sorted(set(range(d)) - set(c_dims)), c_dims, example)

    def join(self, x: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        """Return every candidate in every context, or in some: ``(..., d_x)`` gives ``(..., n, d)``."""
        contexts = self.contexts[which].to(x.dtype)
        joined = x.new_empty(*x.shape[:-1], len(contexts), len(self.x_dims) + len(self.c_dims))
        joined[..., self.x_dims] = x[..., None, :]
        joined[..., self.c_dims] = contexts
        return joined


class JointSampler(Protocol):
    """Turns standard normal numbers into samples that are joint over rows of candidates and all the contexts.

    If it is ``in_order``, a row's sample depends only on the rows, and the normals, up to its own. So a baseline keeps
    its samples when candidates are appended, which ``qLogNoisyExpectedHypervolumeImprovement`` relies on.
    """

    n_common: int  # normals that a sample needs whatever the rows
    n_per_row: int
    in_order: bool  # if not, it can take no leading rows

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        """Return the working memory that one batch of rows takes after some leading ones, however few the samples."""

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        """Sample P leading rows, ``(P, d_x)``, from ``(S, n_common)`` and ``(S, P, n_per_row)`` normals.

        The second result samples batches that follow them, ``(B, q, d_x)``, from ``(S, q, n_per_row)`` normals.
        """


class GP(Protocol):
    """What the loop asks of a posterior in fixed contexts. ``ContextGP`` explains each method.

    x is ``(*batch_shape, B, d_x)``, and every other argument and result has the same leading axes.
    """

    @property
    def batch_shape(self) -> tuple[int, ...]: ...

    @property
    def block_size(self) -> int: ...

    @property
    def n_experiments(self) -> int: ...

    @property
    def unwarped(self) -> tuple["GP", Callable[[Tensor], Tensor]]: ...

    def mean(self, x: Tensor) -> Tensor: ...

    def typical(self, x: Tensor) -> Tensor: ...

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]: ...

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor: ...

    def averaging(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]: ...

    def covariance_of_averages(self, x: Tensor, weights: Tensor) -> Tensor: ...

    def shifts(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> Tensor: ...

    def sample(self, x: Tensor, normals: Tensor) -> Tensor: ...


class ContextGP(ABC):
    """The posterior of f(x, c) in fixed contexts. It never changes, and no gradient flows to the model.

    x is ``(B, d_x)`` and weights are ``(B, n)``. With several outputs, results gain a first axis for them. An ensemble
    answers as the mixture of its members.
    """

    layout: Layout
    block_size: int  # the number of candidates to pass at once
    n_observations: float  # infinite if the model does not say
    batch_shape: tuple[int, ...] = ()
    n_outputs = 1
    n_experiments = 512  # how many a look-ahead can afford to score

    def mean(self, x: Tensor) -> Tensor:
        """Return the posterior means, ``(B, n)``."""
        return self.marginals(x)[0]

    def typical(self, x: Tensor) -> Tensor:
        """Return the same or, under an outcome transform, the medians, which are far cheaper."""
        return self.mean(x)

    @property
    def unwarped(self) -> tuple["ContextGP", Callable[[Tensor], Tensor]]:
        """The Gaussian process under a learned warp, and the function that turns its values into outcomes."""
        return self, lambda values: values

    @abstractmethod
    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior means and variances, each ``(B, n)``. Rounding can leave a variance just below 0."""

    @abstractmethod
    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the variance of weights . f(x, .), ``(B,)``."""

    def averaging(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the means of a Gaussian posterior, and ``variance_of_average`` at x as a function of the weights."""
        return self.mean(x), partial(self.variance_of_average, x)

    @abstractmethod
    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        """Return the covariance of weights . f(x, .) with f at k whole points, ``(B, k)``."""

    def covariance_of_averages(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return that of the averages with each other, ``(B, B)``."""
        pairs = zip(self.layout.join(x), weights.double(), strict=True)
        return torch.stack([self.covariance(x, weights, points) @ its for points, its in pairs])

    @abstractmethod
    def variance_of_result(self, points: Tensor) -> Tensor:
        """Return the variance of what an experiment would measure at k whole points, noise included, ``(k,)``."""

    def shifts_at(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        """Return how far weights . f(x, .) moves if the result at a whole point is one standard deviation high."""
        return self.covariance(x, weights, points) * self.variance_of_result(points).clamp(min=1e-300).rsqrt()

    def shifts(self, x: Tensor, weights: Tensor, decisions: Tensor, contexts: Tensor) -> Tensor:
        """Return the same for each of k decisions in each of j contexts, which may be any, ``(B, k, j)``."""
        points = replace(self.layout, contexts=contexts).join(decisions)
        return self.shifts_at(x, weights, points.flatten(0, 1)).unflatten(-1, points.shape[:2])

    @abstractmethod
    def condition(self, points: Tensor, y: Tensor | None = None) -> "ContextGP":
        """Return the GP after observing ``y``, ``(k,)``, at k whole points. By default they turn out as expected."""

    @abstractmethod
    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        """Return samples of each candidate on its own, ``(B, S, n)``, from the same standard normals, ``(S, n)``."""

    @abstractmethod
    def path(self) -> Callable[[Tensor], Tensor]:
        """Draw one function with torch's global generator. It answers as ``mean`` does."""

    @property
    @abstractmethod
    def sampler(self) -> JointSampler:
        """The source of samples that are joint over several candidates."""


def no_draws(samples: slice) -> Tensor:
    """Stands for the samples of no rows."""
    raise ValueError("No rows were drawn.")


def constant(compute: Callable[[Any], Value]) -> "cached_property[Value]":
    """A cached property that is the same whichever autograd mode its first reader was in."""

    @wraps(compute)
    def detached(self: Any) -> Value:
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor could not enter a later gradient
            return compute(self)

    return cached_property(detached)


def cholesky(matrices: Tensor, jitter: float) -> Tensor:
    """Return Cholesky factors. A matrix that has none gets ever more on its diagonal; the others stay as they are."""
    for power in range(9):
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if not failed.any():
            return factors
        added = (failed > 0).to(matrices)[..., None] * (jitter * 10**power)
        matrices = matrices + added.expand(matrices.shape[:-1]).diag_embed()
    raise torch.linalg.LinAlgError("A covariance matrix is far from positive definite, or is not finite.")


def farthest_first(contexts: Tensor, count: int) -> Tensor:
    """Return the positions of some contexts, ``(..., count)``, each as far as can be from those before it."""
    scaled, chosen = contexts / contexts.std(-2, keepdim=True).clamp(min=1e-30), []
    nearest = torch.full_like(contexts[..., 0], torch.inf)
    for _ in range(count):
        chosen.append(nearest.float().argmax(-1, keepdim=True))  # in float32, so that no rounding breaks a tie
        distances = (scaled - scaled.take_along_dim(chosen[-1][..., None], -2)).norm(dim=-1)
        nearest = nearest.minimum(distances).scatter_(-1, chosen[-1], -1)
    return torch.cat(chosen, -1)


def whiten(factor: Tensor, cross: Tensor) -> Tensor:
    """Return cross L^-T. Variances through it keep about twice the digits of those through an inverse covariance."""
    rows = cross.flatten(factor.ndim - 2, -2)  # broadcasting would copy L for each batch
    return torch.linalg.solve_triangular(factor, rows.mT, upper=False).mT.reshape(cross.shape)  # stays row-major


def unwhiten(factor: Tensor, whitened: Tensor) -> Tensor:
    """Return whitened L^-1, which after ``whiten`` is the product with the inverse covariance."""
    return torch.linalg.solve_triangular(factor.T, whitened.flatten(0, -2).T, upper=True).T.reshape(whitened.shape)


def next_rows(factor: Tensor, cross: Tensor, within: Tensor, jitter: float = 0.0) -> Tensor:
    """Return the rows, ``(..., q, N + q)``, that q points add to a Cholesky factor, ``(N, N)``.

    ``cross`` is their covariance with its N points and ``within`` their own. Leading axes of the factor lead theirs.
    """
    explained = whiten(factor, cross)
    remainder = within - explained @ explained.mT
    remainder.diagonal(dim1=-2, dim2=-1).add_(jitter)
    return torch.cat([explained, cholesky(remainder, max(10 * jitter, 1e-8))], -1)


def extended(factor: Tensor, rows: Tensor) -> Tensor:
    """Return a Cholesky factor with its next rows."""
    size = factor.shape[-1]
    whole = rows.new_zeros(*rows.shape[:-2], rows.shape[-1], rows.shape[-1])
    whole[..., :size, :size], whole[..., size:, :] = factor, rows
    return whole
