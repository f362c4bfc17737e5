"""Finding the problem or method that a config names."""

import pkgutil
from collections.abc import Mapping
from typing import TypeVar

from phidro.bench.measured import MEASURED
from phidro.bench.methods import METHODS
from phidro.bench.problem import Problem
from phidro.bench.synthetic import SYNTHETIC
from phidro.documents import nearest
from phidro.study import Method

T = TypeVar("T")


def find_problem(name: str) -> Problem:
    """Return a built-in problem, or the user's own at ``module:attribute``."""
    return _find(name, SYNTHETIC | MEASURED, Problem)


def find_method(name: str) -> Method:
    """Return a built-in method, or the user's own at ``module:attribute``."""
    return _find(name, METHODS, Method)


def _find(name: str, built_in: Mapping[str, object], kind: type[T]) -> T:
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
            f"Unknown {what.lower()} {name!r}; did you mean {nearest(name, list(built_in))!r}? "
            f"Use one of {', '.join(built_in)}, or module:attribute for your own."
        )
    found = found() if callable(found) else found
    if not isinstance(found, kind):
        raise ValueError(f"{name} must be a {what}, or a function that returns one; got a {type(found).__name__}.")
    return found
