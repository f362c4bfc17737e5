"""How far long work has come. The library only reports it; the command shows it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str], object]

_LISTENER = ContextVar[Listener | None]("listener", default=None)


@contextmanager
def reported_to(listener: Listener | None) -> Iterator[None]:
    """Call a function, such as ``print``, with a line of text as each stage of the work within begins."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def stage(text: str) -> None:
    """Say what is being done now."""
    if listener := _LISTENER.get():
        listener(text)


def counted(items: Sequence[T], text: str) -> Iterable[T]:
    """Yield the items, and say which one is being done."""
    for number, item in enumerate(items, 1):
        stage(f"{text} {number} of {len(items)}")
        yield item
