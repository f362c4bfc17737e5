"""Small steps along a leading axis of studies, which never let one study's numbers touch another's."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from phidro.kernels import largest_differences, same

T = TypeVar("T")


def by_study(numbers: Tensor, like: Tensor) -> Tensor:
    """Return one number for each study in a shape that broadcasts against ``like``."""
    return numbers.view(-1, *[1] * (like.ndim - 1))


def choose(flags: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """``torch.where`` by a flag for each entry of the leading axis."""
    return torch.where(by_study(flags, chosen), chosen, otherwise)


def folded(x: Tensor, studies: int) -> Tensor:
    """Return candidates as ``(studies, B, d)``. One study may run several searches along the leading axis."""
    return x.reshape(studies, -1, x.shape[-1])


def repeat(tensor: Tensor, times: int) -> Tensor:
    """Return each entry of the leading axis so many times in a row."""
    return tensor[:, None].expand(-1, times, *tensor.shape[1:]).flatten(0, 1)


def total(terms: Iterable[Tensor]) -> Tensor:
    """Return the sum of some tensors, without the operation that adds the first to 0."""
    return reduce(torch.add, terms)


def take(rows: Tensor, positions: Tensor) -> Tensor:
    """Return some of each study's rows: ``(S, M, ...)`` and ``(S, k)`` give ``(S, k, ...)``."""
    return rows.gather(1, positions.view(*positions.shape, *[1] * (rows.ndim - 2)).expand(-1, -1, *rows.shape[2:]))


def best_first(scores: Tensor) -> Tensor:
    """Return the order of the last axis from its highest score down.

    Scores are compared in float32, and ties keep their order. Batches and devices round differently, and this keeps
    that from deciding between equals.
    """
    return scores.float().argsort(descending=True, stable=True)


def best(scores: Tensor) -> Tensor:
    """Return the first position of ``best_first``, ``(..., 1)``."""
    return scores.float().argmax(-1, keepdim=True)


def flagged_last(rows: Tensor, flags: Tensor) -> Tensor:
    """Return ``(S, M, d)`` in its order, but for the flagged rows, which go to the end."""
    return take(rows, flags.byte().argsort(stable=True))


def distinct(kept: Tensor, candidates: Tensor, apart: float, most: int) -> Tensor:
    """Return ``kept`` and, up to ``most`` in all, each candidate that is more than ``apart`` from those before it.

    Both are ``(S, k, d)``. A study that runs out of them gets its first kept row again.
    """
    room = max(min(most - kept.shape[1], candidates.shape[1]), 0)
    if not apart:
        candidates = candidates[:, : 2 * most]  # which leaves room for each to come twice
        used = same(candidates, kept).any(-1) | repeats(candidates)
        order = used.byte().argsort(stable=True)[:, :room]
        return torch.cat([kept, kept[:, :1].where(take(used, order)[..., None], take(candidates, order))], 1)
    free, rows = largest_differences(candidates, kept).amin(-1) > apart, [kept]
    for _ in range(room):
        found, position = free.max(-1, keepdim=True)
        rows.append(take(candidates, position).where(found[..., None], kept[:, :1]))
        free = free & ((candidates - rows[-1]).abs().amax(-1) > apart)
    return torch.cat(rows, 1)


def repeats(rows: Tensor) -> Tensor:
    """Return whether each row of ``(S, M, d)`` is the same as an earlier one."""
    return same(rows, rows).tril_(-1).any(-1)


def batchable(part: T) -> T:
    """Mark a part of a ``Method`` as taking an axis of studies, and no random numbers. A subclass must say so anew."""
    part.batchable = True  # type: ignore[attr-defined]
    return part


def is_batchable(part: Any) -> bool:
    """Return whether a part, or the one that a ``partial`` wraps, is marked so."""
    reads_model = {"context_dims", "posterior_transform"} & set(getattr(part, "keywords", ()))
    marked = getattr(getattr(part, "func", part), "__dict__", {}).get("batchable") is True
    return part is None or (marked and not reads_model)
