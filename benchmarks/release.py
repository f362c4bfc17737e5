"""Run a config with the default method of release 0.1.0, on today's problems, noise and scoring.

    git worktree add ../phidro-0.1.0 724fb97
    python -m benchmarks.release tables results/0.1.0/tables

The release's ``Optimizer`` lives in a second process, which imports that checkout. Methods other than ``phidro`` are
left out. The release has no ``cvar``, so it is given one as its method's ambiguity set.
"""

import os
import pickle
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

import phidro

RELEASE = Path(__file__).resolve().parents[2] / "phidro-0.1.0"
FIELDS = {"Real": ["low", "high", "log"], "Integer": ["low", "high"], "Categorical": ["levels"]}  # that it knows


@cache
def server() -> subprocess.Popen:
    environment = os.environ | {"PYTHONPATH": str(RELEASE), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, __file__], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def remote(*call: object) -> Any:
    send(call, server().stdin)
    if isinstance(answer := pickle.load(server().stdout), Exception):
        raise answer
    return answer


def released_optimizer(parameters: dict, contexts: dict, outcome: str, *, method: object, **settings: Any) -> Any:
    """Start an optimizer of the release, and return the calls that the runner makes."""
    kinds = [
        {
            name: (type(kind).__name__, {key: getattr(kind, key) for key in FIELDS[type(kind).__name__]})
            for name, kind in side.items()
        }
        for side in (parameters, contexts)
    ]
    remote("start", kinds, outcome, settings)
    return SimpleNamespace(tell=lambda row: remote("tell", [row]), state=lambda: SimpleNamespace(fork=lambda: None))


@dataclass(frozen=True)
class TailMean:
    """The mean of the worst share of the outcomes, as an ambiguity set."""

    contexts: torch.Tensor
    weights: torch.Tensor
    share: float

    def worst_case(self, values: torch.Tensor, maximize: bool = True) -> SimpleNamespace:
        order = values.argsort(descending=not maximize)
        mass = (self.weights[order].cumsum(-1) / self.share).clamp(max=1)
        weights = torch.zeros_like(mass).scatter(-1, order, mass.diff(prepend=0 * mass[..., :1]))
        return SimpleNamespace(value=(weights * values).sum(-1), weights=weights)

    def to(self, device: torch.device) -> "TailMean":
        return replace(self, contexts=self.contexts.to(device), weights=self.weights.to(device))


def start(kinds: list[dict], outcome: str, settings: dict) -> phidro.Optimizer:
    if settings["divergence"] == "cvar":
        share = 1 - settings["radius"]
        method = phidro.Method(ambiguity=lambda ball, n: TailMean(ball.contexts, ball.weights, share))
        settings |= {"divergence": "chi2", "method": method}
    sides = ({name: getattr(phidro, kind)(**fields) for name, (kind, fields) in side.items()} for side in kinds)
    return phidro.Optimizer(*sides, outcome, **settings)


def serve() -> None:
    """Answer calls until the other process ends."""
    if not Path(phidro.__file__).is_relative_to(RELEASE):
        raise SystemExit(f"There is no phidro in {RELEASE}.\n\n{__doc__}")
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        try:
            if name == "start":
                optimizer, answer = start(*arguments), None
            else:
                answer = getattr(optimizer, name)(*arguments)
        except Exception as error:
            answer = RuntimeError(repr(error))
        send(getattr(answer, "parameters", answer), sys.stdout.buffer)


def run(name: str, out: str) -> None:
    from phidro.bench import load_config, run_config, runner, trial

    config, setup = load_config(name), trial.provenance("cpu") | {"commit": "724fb97"}
    config = config.model_copy(update={"methods": [entry for entry in config.methods if entry.use == "phidro"]})
    setup["versions"]["phidro"] = "0.1.0"
    calls = {
        "ask_each": lambda optimizers, n, **options: [remote("ask", n) for _ in optimizers],
        "best_decisions": lambda states: [remote("recommend") for _ in states],
        "_MOST_SEEDS": {"cpu": 1},  # the other process holds one optimizer
    }
    with (
        patch.multiple(trial, Optimizer=released_optimizer, provenance=lambda device: setup, **calls),
        patch.object(trial.Trial, "_rehearse", lambda *arguments: None),
        patch.object(runner, "of_search", lambda: "724fb97"),
    ):
        run_config(config, Path(out), "cpu")


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else serve()
