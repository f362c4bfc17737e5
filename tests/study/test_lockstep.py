"""Studies that are computed together get what each would get alone."""

import math
import random
from dataclasses import astuple
from functools import partial

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP

import phidro
from phidro import Categorical, Integer, LinearConstraint, Method, Optimizer, Outcome, Real
from phidro.bench.lookup import find_method
from phidro.study import suggestions
from phidro.surrogate import default
from tests.study.test_optimizer import LEVELS

UNIT = Real(0, 1)
CHOSEN = {"reference": LEVELS, "choose_context": True}
CELLS = {"parameters": {"k": Categorical(range(5)), "n": Integer(0, 2)}, "contexts": {"c": Categorical(range(4))}}
KINDS = {
    "observed": {},
    "chosen": CHOSEN,
    "a distribution": {"reference": torch.distributions.Beta(2.0, 3.0), "n_contexts": 12, "divergence": "kl"},
    "cells": CELLS | {"reference": [{"c": c} for c in range(4)], "choose_context": True},
    "untried levels": {
        "contexts": {"c": Categorical(range(40))},
        "reference": [{"c": 0}, {"c": 1}],
        "divergence": "tv",
    },
    "mixed": {"parameters": {"k": Categorical(["a", "b"]), "n": Integer(1, 9), "x": UNIT}, "refit_every": 5},
    "a mixture": {
        "parameters": dict.fromkeys("uvw", UNIT),
        "constraints": [LinearConstraint(dict.fromkeys("uvw", 1), equals=1)],
    },
    "a limit": CHOSEN | {"outcome": {"y": Outcome(goal="maximize"), "z": Outcome(at_most=0.3)}},
    "five reals": {"parameters": dict.fromkeys("abdef", UNIT)},
    "a target": {"outcome": {"y": Outcome(target=0.5)}},
    "input noise": CHOSEN | {"input_noise": {"x": 0.05}},
    "wasserstein": {"divergence": "wasserstein", "radius": 0.1, "reference": LEVELS},
    "failures": CHOSEN | {"failed": 2, "pending": 1},
    "initial": CHOSEN | {"n_initial": 50},
    **{
        name: CHOSEN | {"method": find_method(name)}
        for name in ("dual", "closed_form", "stableopt", "gp_ucb", "random")
    },
}


def told(seed, rows=14, failed=0, pending=0, **settings):
    """Return an optimizer with random rows of a wave that is its own."""
    defaults = {"parameters": {"x": UNIT, "w": UNIT}, "contexts": {"c": UNIT}, "outcome": "y", "radius": 0.5}
    optimizer, draw = Optimizer(**defaults | settings, seed=seed), random.Random(seed)
    for count in range(rows + failed + pending):
        kinds = optimizer.parameters | optimizer.contexts
        row = {name: kind.decode([draw.random() for _ in range(kind.width)]) for name, kind in kinds.items()}
        row |= draw.choice(settings["reference"]) if isinstance(settings.get("reference"), list) else {}
        total = seed + sum(np.dot(kind.encode(row[name]), range(2, 2 + kind.width)) for name, kind in kinds.items())
        y = math.sin(total) + draw.gauss(0, 0.05) if count < rows else "failed" if count < rows + failed else None
        optimizer.tell(row | {"y": y} | ({"z": math.cos(total)} if "z" in optimizer.outcomes else {}))
    return optimizer


def numbers(thing):
    if isinstance(thing, dict | list | tuple):
        return [leaf for each in (thing.values() if isinstance(thing, dict) else thing) for leaf in numbers(each)]
    return [thing]


@pytest.fixture
def groups(monkeypatch):
    """The number of studies in each group that is asked."""
    sizes, suggest = [], suggestions._suggest
    monkeypatch.setattr(suggestions, "_suggest", lambda group, n: sizes.append(len(group.states)) or suggest(group, n))
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_one_batch_suggests_what_separate_calls_do_in_any_order(kind, groups):
    make = partial(told, **KINDS[kind])
    together = phidro.ask_each([make(seed) for seed in (2, 0, 1)], 2)
    assert groups == [3]
    assert together == [make(seed).ask(2) for seed in (2, 0, 1)]
    assert together[0] != together[1]


@pytest.mark.parametrize("kind", ["observed", "cells", "untried levels", "a limit", "input noise", "failures"])
def test_one_batch_recommends_what_separate_calls_do(kind):
    together = phidro.recommend_each([told(seed, **KINDS[kind]) for seed in (1, 0)])
    for seed, choice in zip((1, 0), together, strict=True):
        alone = told(seed, **KINDS[kind]).recommend()
        assert choice.parameters == alone.parameters
        assert numbers(astuple(choice)) == pytest.approx(numbers(astuple(alone)), abs=1e-5)


def test_studies_of_unlike_shape_are_grouped_and_a_users_parts_go_one_at_a_time(groups):
    own = Method(model=lambda x, y, d_x: SingleTaskGP(x, y), fit=lambda model: None)
    settings = [{}, {"rows": 11}, {"radius": 2}, {"method": own}, {}, {"method": own}, {"rows": 0}, {"rows": 11}, CELLS]
    together = phidro.ask_each(told(seed, **its) for seed, its in enumerate(settings))
    assert sorted(groups) == [1, 1, 1, 1, 1, 2, 2]
    assert together == [told(seed, **its).ask() for seed, its in enumerate(settings)]
    assert phidro.ask_each([]) == phidro.recommend_each([]) == []
    with pytest.raises(ValueError, match=r"list of phidro\.Optimizer"):
        phidro.ask_each(told(0))


def test_a_fit_that_fails_leaves_the_other_studies_whole(monkeypatch):
    optimizers, fit = [told(seed) for seed in range(5)], default.fit_smoothnesses
    expected, mark = [told(seed).ask() for seed in range(5)], optimizers[3].history["x"][0]

    def failing(likelihood, tried):
        found = fit(likelihood, tried)
        return found._replace(
            loss=found.loss.masked_fill((likelihood.points == mark).flatten(1).any(-1, True), math.inf)
        )

    monkeypatch.setattr(default, "fit_smoothnesses", failing)
    with pytest.raises(ValueError, match=r"could not be fitted to 14 rows(.|\n)*optimizer 3"):
        phidro.ask_each(optimizers)
    results = phidro.ask_each(optimizers, return_exceptions=True)
    assert isinstance(results[3], ValueError)
    assert results[:3] + results[4:] == expected[:3] + expected[4:]
    monkeypatch.undo()
    assert phidro.ask_each(optimizers) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["chosen", "cells", "mixed", "a mixture", "wasserstein", "initial"])
def test_a_batch_on_a_gpu_suggests_what_the_cpu_does(kind, device):
    there, here = (phidro.ask_each(told(s, **KINDS[kind], device=where) for s in (0, 1)) for where in (device, "cpu"))
    assert there == here


@pytest.mark.skipif(torch.cuda.is_available(), reason="limits the memory of the simulated device")
def test_a_group_that_runs_out_of_memory_is_halved_and_one_study_says_so(monkeypatch, groups):
    monkeypatch.setattr("tests.simulated_device.CAPACITY", [9000])
    assert phidro.ask_each(told(seed, device="sim") for seed in range(4)) == [told(seed).ask() for seed in range(4)]
    assert groups[:2] == [4, 2]
    monkeypatch.setattr("tests.simulated_device.CAPACITY", [100])
    with pytest.raises(torch.OutOfMemoryError):
        told(0, device="sim").ask()


def test_a_users_fit_that_runs_out_of_memory_is_not_tried_again():
    calls = []

    def fit(model):
        calls.append(model)
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(torch.OutOfMemoryError):
        told(0, method=Method(fit=fit)).ask()
    assert len(calls) == 1


@pytest.mark.gpu
def test_steps_are_the_same_decision_however_a_device_rounds_them(device):
    kind, reference = Real(0.1, 0.9, step=0.1), [{"c": 0}, {"c": 1}]
    settings = {"reference": reference, "choose_context": True, "forbidden": [{"x": 0.7}], "device": device}
    optimizer = Optimizer({"x": kind}, {"c": UNIT}, "y", radius=0.1, **settings)
    rows = [{"x": i / 10, "c": c, "y": c - abs(i - 7)} for i in (1, 2, 3, 4, 6, 7, 8, 9) for c in (0, 1)]
    optimizer.tell(rows * 2)  # replicates that agree, so no cell is run again
    assert sorted((row["x"], row["c"]) for row in optimizer.ask(2)) == [(0.5, 0), (0.5, 1)]
    with pytest.raises(ValueError, match="Only 2 distinct"):
        optimizer.ask(3)
    assert optimizer.recommend().runs == 4
