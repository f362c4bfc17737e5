"""A user's own problems and methods, which configs name by import path."""

import os
import time
from functools import partial

import phidro
from phidro.bench import Problem


def bowl():
    parameters, contexts = {"x": phidro.Real(-2, 2)}, {"c": phidro.Real(-1, 1)}
    return Problem(parameters, contexts, lambda x, c: -(x - c).square().sum(-1), [({"c": -1}, 3), ({"c": 1}, 1)])


def seesaw():
    return Problem(**vars(bowl()) | {"reference": None, "series": [{"c": (-1) ** (i // 20)} for i in range(40)]})


def tiny():
    levels = phidro.Categorical([0, 1])
    return Problem({"x": levels}, {"c": levels}, lambda x, c: (2 * x + c)[..., 0], [{"c": 0}, {"c": 1}])


def _out_of_memory(model):
    raise RuntimeError("can't allocate memory")


def _fail(model, ball):
    if not os.environ.get("MENDED"):
        raise ArithmeticError("this method is broken")
    return phidro.RobustPosteriorMean(model, ball)


def _dawdle(model, ball):
    time.sleep(0.15)
    return phidro.RobustPosteriorMean(model, ball)


broken = phidro.Method(acquisition=_fail)
unfit = phidro.Method(fit=_out_of_memory)
fatal = phidro.Method(fit=lambda model: os._exit(137))
slow = phidro.Method(acquisition=_dawdle)


def formulas():
    kinds = {"kind": phidro.Categorical(["=1+1", "plain"])}, {"n": phidro.Integer(1, 2)}
    return Problem(*kinds, lambda x, c: (x + c)[..., 0], [{"n": 1}, {"n": 2}])


def with_options(label: str, count: int = 1, **untyped):
    return phidro.Method(raw_samples=count, criterion=partial(print, label, **untyped))


def trap():
    """Its function has no value in one context, which only the last stretch of the series meets."""
    series = [{"c": 0.5 if i == 197 else 0.0} for i in range(200)]
    return Problem(bowl().parameters, bowl().contexts, lambda x, c: (x / (c - 0.5))[..., 0], series=series)
