"""Short digests that change when a problem, a method or phidro's own search does."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.bench.problems import Problem, as_columns
from phidro.space import Space
from phidro.study import Method
from phidro.study.reference import given_contexts

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = [_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
_SEARCH = "kernels seeding distributions divergences/* ambiguity/* gp/* space/* acquisition/* study/* bench/methods"
_PROBES = 64


def of_problem(problem: Problem, use: str) -> str:
    """Cover its ranges, its contexts, its code and its values at some fixed points, which show a changed data file."""
    space, contexts, weights = Space(problem.parameters), problem.series or [], [1.0]
    if problem.reference is not None:
        reference = given_contexts(problem.reference, Space(problem.contexts), _PROBES, 0)
        contexts, weights = reference.rows, reference.weights
    x, c = (
        as_columns(problem.parameters, space.decode(space.sample(_PROBES, 0))),
        as_columns(problem.contexts, contexts),
    )
    values = problem.outcomes(x, c[:: max(len(c) // _PROBES, 1)])
    parts = problem.parameters, problem.contexts, c, torch.tensor(weights), values
    return _digest(parts, problem.function if ":" in use else None, use=use)


def of_method(method: Method, use: str) -> str:
    """Cover its settings and the code of its parts."""
    return _digest(method, use=use)


@cache
def of_search() -> str:
    """Cover the source of phidro's loop, which is the default method."""
    return _of_files(path for pattern in _SEARCH.split() for path in sorted(_PACKAGE.glob(f"{pattern}.py")))


def of_module(use: str) -> str:
    """Cover the file of a user's module as this process first saw it, to tell a worker that has another copy."""
    path = getattr(sys.modules.get(use.partition(":")[0]), "__file__", None) if ":" in use else None
    return _of_file(path) if path else ""


@cache
def _of_file(path: str) -> str:
    return _of_files([Path(path)])


def _of_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes().replace(b"\r", b"") for path in paths)).hexdigest()[:16]


def _digest(*things: object, use: str) -> str:
    words = _Description(use.partition(":")[0].partition(".")[0] if ":" in use else None).of(things)
    return hashlib.sha256("\0".join(words).encode(errors="replace")).hexdigest()[:16]


class _Description:
    """Spells out an object and all that it refers to. A library's functions and classes count by their names.

    The user's own count by their bytecode, so a comment, or a new function beside them, changes nothing.
    """

    def __init__(self, package: str | None) -> None:
        self.package, self.open = package, set[int]()

    def of(self, thing: Any) -> Iterator[str]:
        if thing is None or isinstance(thing, str | bytes | int | float | complex):
            yield repr(thing)
        elif id(thing) not in self.open:
            self.open.add(id(thing))
            yield type(thing).__name__
            for part in self._parts(thing):
                yield from self.of(part)
            self.open.remove(id(thing))

    def _parts(self, thing: Any) -> list:
        if isinstance(thing, Tensor):
            thing = thing.detach().cpu().to_dense().double().numpy()
        if isinstance(thing, np.ndarray):  # to six digits, since machines round differently
            if thing.dtype.kind != "f":
                return [thing.tolist()]
            scale = float(f"{np.abs(thing[np.isfinite(thing)]).max(initial=0):.3g}") or 1
            return [thing.shape, scale, hashlib.sha256(((thing / scale).round(6) + 0.0).tobytes()).hexdigest()]
        if isinstance(thing, list | tuple | Mapping):
            return list(thing.items() if isinstance(thing, Mapping) else thing)
        if isinstance(thing, set | frozenset):
            return sorted("".join(self.of(each)) for each in thing)
        if isinstance(thing, CodeType):
            return [thing.co_code, thing.co_consts, thing.co_names]
        if isinstance(thing, ModuleType):
            return [thing.__name__]
        if isinstance(thing, type):
            members = vars(thing).items() if self._is_own(thing.__module__) else ()
            kept = [pair for pair in members if inspect.isfunction(pair[1]) or not pair[0].startswith(("__", "_abc"))]
            return [thing.__qualname__, kept, thing.__bases__ if kept else None]
        if isinstance(thing, FunctionType) and self._is_own(thing.__globals__.get("__name__", "")):
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            names = sorted(set(_names(thing.__code__)))
            return [
                thing.__code__,
                thing.__defaults__,
                thing.__kwdefaults__,
                cells,
                self._used(thing.__globals__, names),
            ]
        if isinstance(thing, property | cached_property):
            return [thing.fget if isinstance(thing, property) else thing.func]
        if isinstance(thing, MethodType):
            return [thing.__func__, thing.__self__]
        if inspect.getattr_static(thing, "__wrapped__", None):
            return [thing.__wrapped__]
        if isinstance(thing, FunctionType):
            return [thing.__module__, thing.__qualname__]
        try:
            reduced = thing.__reduce_ex__(4)  # as pickle takes it apart
        except Exception:  # such as an open file, which says nothing about the results
            return []
        return [reduced] if isinstance(reduced, str) else [[*p] if isinstance(p, Iterator) else p for p in reduced]

    def _used(self, namespace: Mapping[str, Any], names: list[str], depth: int = 3) -> dict[str, Any]:
        """Return what some names stand for, also within the user's modules among them."""
        used = {name: namespace[name] for name in names if name in namespace and not name.startswith("__")}
        own = [name for name, each in used.items() if isinstance(each, ModuleType) and self._is_own(each.__name__)]
        return used | {name: self._used(vars(used[name]), names, depth - 1) for name in own if depth}

    def _is_own(self, module: str) -> bool:
        path = getattr(sys.modules.get(module), "__file__", None)
        installed = any(Path(path).is_relative_to(each) for each in _LIBRARIES) if path else module != "__main__"
        return not installed or module.partition(".")[0] == self.package


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
