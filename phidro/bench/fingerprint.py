"""Short digests that change when a problem, a method or phidro's own search does."""

import dis
import hashlib
import importlib
import inspect
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phidro.bench.problems import Problem, as_columns
from phidro.space import Space
from phidro.study.reference import given_contexts

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = [_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
_SEARCH = (
    "kernels batches criteria seeding distributions divergences/* ambiguity/* gp/* space/* acquisition/* surrogate/* "
    "policy/* decision/* study/* bench/methods bench/trial"
)
_GENERATORS = np.random.RandomState, np.random.Generator, random.Random, torch.Generator
_PROBES = 64


def of_values(problem: Problem) -> str:
    """Cover a problem's ranges, contexts and outcomes, and its values at some fixed points, to six digits."""
    space, contexts, weights = Space(problem.parameters), problem.series or [], [1.0]
    if problem.reference is not None:
        reference = given_contexts(problem.reference, Space(problem.contexts), _PROBES, 0)
        contexts, weights = reference.rows, reference.weights
    x = as_columns(problem.parameters, space.decode(space.sample(_PROBES, 0)))
    c = as_columns(problem.contexts, contexts)
    parts: list = [repr(problem.parameters), repr(problem.contexts)]
    for name, outcome in () if isinstance(problem.outcome, str) else problem.outcome.items():
        given = {key: value for key, value in vars(outcome).items() if value is not None}
        parts += [name, {key: value if isinstance(value, str) else f"{value:.6g}" for key, value in given.items()}]
    for numbers in c, torch.tensor(weights), problem.outcomes(x, c[:: max(len(c) // _PROBES, 1)]):
        scale = float(f"{numbers.abs().max():.3g}") or 1
        parts += [scale, (numbers / scale).round(decimals=6) + 0.0]
    return Description(parts, "").digest


@cache
def of_search() -> str:
    """Cover the source of phidro's loop, which is the default method."""
    return of_files(path for pattern in _SEARCH.split() for path in sorted(_PACKAGE.glob(f"{pattern}.py")))


def of_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes().replace(b"\r", b"") for path in paths)).hexdigest()[:16]


class Description:
    """A digest of an object and of all that it refers to. A library's functions and classes count by their names.

    The user's own count by their instructions, so a comment, or a new function beside them, changes nothing. ``use`` is
    the name by which a config found the object, and ``modules`` are the user's that it reaches.
    """

    def __init__(self, thing: object, use: str) -> None:
        self.package, self.modules = use.partition(":")[0].partition(".")[0] if ":" in use else None, set[str]()
        digest, waiting, seen = hashlib.sha256(), [thing], dict[int, tuple[int, object]]()
        while waiting:
            if (thing := waiting.pop()) is None or type(thing) in (str, bytes, int, bool, float, complex):
                word = repr(thing)
            elif id(thing) in seen:
                word = f"as {seen[id(thing)][0]}"
            else:
                if not isinstance(thing, tuple | frozenset):  # whether two of these are one object is an accident
                    seen[id(thing)] = len(seen), thing
                waiting += (parts := self._parts(thing))
                word = f"{type(thing).__name__} {len(parts)}"
            digest.update(word.encode(errors="replace") + b"\0")
        self.digest = digest.hexdigest()[:16]

    def _parts(self, thing: Any) -> list:
        if isinstance(thing, Tensor):
            return [thing.detach().cpu().to_dense().to(torch.promote_types(thing.dtype, torch.float64)).numpy()]
        if isinstance(thing, np.ndarray) and thing.dtype.kind == "f":  # in float32, since machines round differently
            return [thing.shape, hashlib.sha256(thing.astype(np.float32).tobytes()).hexdigest()]
        if isinstance(thing, np.ndarray):
            return [thing.tolist()]
        if isinstance(thing, list | tuple | Mapping):
            return list(thing.items() if isinstance(thing, Mapping) else thing)
        if isinstance(thing, set | frozenset):
            return sorted(repr(each) if type(each) in (str, int, float, tuple) else "" for each in thing)
        if isinstance(thing, CodeType):
            return [(each.opname, each.argval) for each in dis.get_instructions(thing)]
        if isinstance(thing, (ModuleType, PurePath, *_GENERATORS)):  # a folder may move, and a generator moves on
            return [getattr(thing, "name" if isinstance(thing, PurePath) else "__name__", None)]
        if isinstance(thing, type):
            members = vars(thing).items() if self._is_own(thing.__module__) else ()
            kept = [pair for pair in members if inspect.isfunction(pair[1]) or not pair[0].startswith(("__", "_abc"))]
            return [thing.__qualname__, kept, thing.__bases__ if kept else None]
        if isinstance(thing, FunctionType) and self._is_own(thing.__globals__.get("__name__", "")):
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, thing.__closure__, self._used_by(thing)]
        if isinstance(thing, property | cached_property):
            return [thing.fget if isinstance(thing, property) else thing.func]
        if isinstance(thing, MethodType):
            return [thing.__func__, thing.__self__]
        if inspect.getattr_static(thing, "__wrapped__", None):
            return [thing.__wrapped__]
        if isinstance(thing, FunctionType):
            return [thing.__module__, thing.__qualname__]
        with suppress(Exception):  # an open file or an empty cell says nothing about the results
            reduced = (thing.cell_contents,) if isinstance(thing, CellType) else thing.__reduce_ex__(4)  # as in pickle
            return [reduced] if isinstance(reduced, str) else [[*p] if isinstance(p, Iterator) else p for p in reduced]
        return []

    def _used_by(self, function: FunctionType) -> dict[str, Any]:
        instructions, namespace = list(_instructions(function.__code__)), dict(function.__globals__)
        for name in (each.argval for each in instructions if each.opname == "IMPORT_NAME"):
            with suppress(ImportError, ValueError):
                namespace[name] = importlib.import_module(name)
        return self._within(namespace, sorted({each.argval for each in instructions if each.opcode in dis.hasname}))

    def _within(self, namespace: Mapping[str, Any], names: list[str], depth: int = 3) -> dict[str, Any]:
        """Return what some names stand for, also within the user's modules among them."""
        used = {name: namespace[name] for name in names if name in namespace and not name.startswith("__")}
        own = [name for name, each in used.items() if isinstance(each, ModuleType) and self._is_own(each.__name__)]
        return used | {name: self._within(vars(used[name]), names, depth - 1) for name in own if depth}

    def _is_own(self, module: str) -> bool:
        path = getattr(sys.modules.get(module), "__file__", None)
        installed = any(Path(path).is_relative_to(each) for each in _LIBRARIES) if path else module != "__main__"
        if own := not installed or module.partition(".")[0] == self.package:
            self.modules.add(module)
        return own


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()
