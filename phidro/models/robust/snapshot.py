"""Telling whether the inputs of a kept result have changed."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module


class Snapshot:
    """A copy of modules, tensors and immutable settings. Compares by value: parameters can change without a trace.

    ``uncopied`` tensors, which nothing will change, are kept as they are. They come last in a call of ``matches``.
    """

    def __init__(self, *things: object, uncopied: Sequence[Tensor] = ()) -> None:
        self._state = [item.detach().clone() if isinstance(item, Tensor) else item for item in _state(things)]
        self._state += [tensor.detach() for tensor in uncopied]

    def matches(self, *things: object) -> bool:
        """Return whether all are as they were, down to a model's submodules, settings and training data."""
        state = list(_state(things))
        return len(state) == len(self._state) and all(map(_same, state, self._state))


def _state(things: tuple[object, ...]) -> Iterator[object]:
    for thing in things:
        yield thing
        for module in thing.modules() if isinstance(thing, Module) else ():
            yield from (*module._modules.values(), *module._parameters.values(), *module._buffers.values())
            for held in vars(module).values():
                if isinstance(held, Tensor | float | int | str):
                    yield held
                elif type(held) in (tuple, list):
                    yield from (item for item in held if isinstance(item, Tensor))


def _same(now: object, then: object) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return now.dtype == then.dtype and now.device == then.device and torch.equal(now, then)
    return type(now) is type(then) and now == then
