"""Finding the problem or method that a config names, and giving it its options."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from phidro.bench.landscapes import FAMILIES
from phidro.bench.measured import MEASURED
from phidro.bench.methods import METHODS
from phidro.bench.problems import SYNTHETIC, Problem, landscape
from phidro.documents import hint
from phidro.study import Method

T = TypeVar("T")


def find_problem(name: str) -> Problem:
    """Return a built-in problem, or the user's own at ``module:attribute``."""
    number = name.rpartition("_")[2]
    names = (f"{family}_{number if number.isdecimal() else 2}" for family in FAMILIES)  # 2 is for a slip's hint
    return _find(name, SYNTHETIC | MEASURED | {each: partial(landscape, each) for each in names}, Problem, {})


def find_method(name: str, options: Mapping[str, Any] | None = None) -> Method:
    """Return a built-in method, or the user's own at ``module:attribute``. A function is called with the options."""
    return _find(name, METHODS, Method, options or {})


def _find(name: str, built_in: Mapping[str, object], kind: type[T], options: Mapping[str, Any]) -> T:
    what = kind.__name__
    if name in built_in:
        found = built_in[name]
    elif ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"Could not import the {what.lower()} {name!r}: {error}.") from error
    else:
        raise ValueError(
            f"Unknown {what.lower()} {name!r}; {hint(name, list(built_in))} Name your own module:attribute."
        )
    if callable(found):
        found = found(**_arguments(name, found, options))
    elif options:
        raise ValueError(f"{name} takes no options; name a function that takes them and returns a {what}.")
    if not isinstance(found, kind):
        raise ValueError(f"{name} must be a {what}, or a function that returns one; got a {type(found).__name__}.")
    return found


def _arguments(name: str, function: Callable, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in the types that the function declares."""
    signature = inspect.signature(function, eval_str=bool(options))
    try:
        signature.bind(**options)
    except TypeError as error:
        raise ValueError(
            f"The options of {name} are {list(signature.parameters)}, and the config does not fit them: {error}."
        ) from None
    arguments = {}
    for key, given in options.items():
        declared = signature.parameters[key].annotation if key in signature.parameters else signature.empty
        try:
            untyped = declared is signature.empty
            arguments[key] = _as_written(given) if untyped else TypeAdapter(declared).validate_python(given)
        except ValidationError as error:
            raise ValueError(f"The option {key} of {name} is {given!r}: {error.errors()[0]['msg']}.") from None
    return arguments


def _as_written(given: Any) -> Any:
    """A settings file holds only text. Where no type is declared, numbers, true, false and null are read as such."""
    for read in (json.loads, float) if isinstance(given, str) else ():
        with suppress(ValueError):
            return read(given.lower())
    return given
