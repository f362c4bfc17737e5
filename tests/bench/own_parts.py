"""A user's own problems and methods, which configs name by import path."""

import math
import os
import time
from functools import partial

import torch
from botorch.acquisition import AcquisitionFunction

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


def _one_number(function, **settings):
    settings = settings if "series" in settings else {"reference": [{"c": 0}, {"c": 1}]} | settings
    return Problem({"x": phidro.Real(0, 1)}, {"c": phidro.Real(0, 1)}, lambda x, c: function(x[..., 0]), **settings)


def kink():
    return _one_number(lambda x: -1000 * (x - 0.12345).abs())


def needle(**settings):
    """A slope up to 1, and a peak of 2 at 0.12345 that no grid finds."""
    return _one_number(lambda x: x.maximum(2 - 1e4 * (x - 0.12345).abs()), **settings)


def needle_in_a_series():
    return needle(series=[{"c": i % 2} for i in range(20)])


def needle_with_a_start():
    return needle(starts=[{"x": 0.1235}])


def aiming(at: float):
    """A method that always runs and recommends one decision."""

    class Aim(AcquisitionFunction):
        def __init__(self, model, ball):
            super().__init__(model)

        def forward(self, X):
            return -(X - at).abs().sum((-2, -1))

    return phidro.Method(acquisition=Aim, criterion=Aim, raw_samples=16, num_restarts=1)


def pit():
    """It has no value near x = 0.12345 alone."""
    return _one_number(lambda x: torch.where((x - 0.12345).abs() < 1e-5, math.inf, x).float())


def trap():
    """Its function has no value in one context, which only the last stretch of the series meets."""
    series = [{"c": 0.5 if i == 197 else 0.0} for i in range(200)]
    return Problem(bowl().parameters, bowl().contexts, lambda x, c: (x / (c - 0.5))[..., 0], series=series)
