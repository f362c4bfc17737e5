"""Playing one method on one problem with one seed."""

import platform
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from phidro import __version__
from phidro.bench import fingerprint
from phidro.bench.environment import Environment, Replay
from phidro.bench.problems import as_columns
from phidro.bench.record import Experiment, Run, RunId, as_record
from phidro.seeding import derive_seed
from phidro.space import Row
from phidro.study import Method, Optimizer
from phidro.study.rules import ExhaustedError

_OUTCOME = "f(x, c)"
_GPU_ROWS, _GPU_CONTEXTS = 400, 4000  # from here a GPU should win, judged by counts of its kernels and transfers
_ONE_RUN_PER_PROCESS = threading.Lock()  # the threads of a Dask worker share torch's global generator
_FIRST_SEEN: dict[str, str] = {}  # the sources of modules when this worker first ran them
_WARM: set[tuple[str, ...]] = set()  # the methods and problems that this process has run


@dataclass(frozen=True)
class Trial:
    """Everything that a run needs, so that a worker reads no data. ``plan`` is the run without its experiments."""

    plan: Run
    environment: Environment | Replay
    method: Method
    device: str
    sources: dict[str, str]  # as ``sources_of`` gave them to the runner, if that is another process

    def attempt(self) -> tuple[RunId, Run | str]:
        """Return the finished run, or the traceback of its failure."""
        with _ONE_RUN_PER_PROCESS:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # results then do not depend on the number of jobs, and small GPs run faster
            try:
                return self.plan.id, self.run()
            except Exception:
                return self.plan.id, traceback.format_exc()
            finally:
                torch.set_num_threads(threads)

    def run(self) -> Run:
        """Methods share the initial points, the contexts and the noise."""
        for name, digest in sources_of(self.sources).items():
            if _FIRST_SEEN.setdefault(name, digest) != self.sources[name]:
                raise ValueError(f"This worker has another copy of {name} than the runner; update and restart it.")
        config, problem, seed, optimizer = (
            self.plan.config,
            self.environment.problem,
            self.plan.id.seed,
            self.optimizer(),
        )
        n, sides = config.initial + config.steps, (problem.parameters, problem.contexts)
        generator = torch.Generator().manual_seed(derive_seed(seed))
        noise = config.noise * torch.randn(n, generator=generator, dtype=torch.float64)
        contexts = self.environment.contexts(n, seed, generator)
        (waiting, seconds), told, experiments = self._ask(optimizer, []), [], []
        for index, step in enumerate(range(1 - config.initial, config.steps + 1)):
            if waiting:  # if not, a small problem without noise has nothing left, and the last experiment is repeated
                row = contexts[index] | waiting.pop(0)
            outcome = problem.outcomes(*(as_columns(kinds, [row]) for kinds in sides)).item()
            x, c, observed = *(as_record(kinds, row) for kinds in sides), outcome + noise[index].item()
            experiments.append(Experiment(step=step, outcome=outcome, seconds=seconds, observed=observed, x=x, c=c))
            told.append(row | {_OUTCOME: observed})
            optimizer.tell(told[-1:])
            if not waiting and step < config.steps:
                waiting, seconds = self._ask(optimizer, told)
            if step in (1, config.steps) or (step > 0 and step % config.checkpoint_every == 0):
                # After the ask and on a copy, so that no ask finds its fit already made.
                experiments[-1].recommended = as_record(problem.parameters, optimizer._fork()._recommended())
        finished = self.plan.model_copy(update={"experiments": experiments, "provenance": provenance(self._device())})
        return finished.scored(self.environment)

    def optimizer(self) -> Optimizer:
        config, problem = self.plan.config, self.environment.problem
        divergence, radius = config.ball_of(config.methods[0])
        return Optimizer(
            problem.parameters,
            problem.contexts,
            _OUTCOME,
            divergence=divergence,
            radius=radius,
            seed=self.plan.id.seed,
            reference=problem.reference if config.reference == "known" else config.observed_reference,
            choose_context=config.choose_context,
            n_initial=config.initial,
            n_contexts=config.contexts,
            refit_every=config.refit_every,
            method=self.method,
            device=self._device(),
        )

    def _ask(self, optimizer: Optimizer, told: list[Row]) -> tuple[list[Row], float]:
        """Return the next batch and the seconds for each of its experiments. A process first rehearses each method."""
        config, key = self.plan.config, (*self.plan.fingerprints.values(), str(self.plan.recipe))
        size = 1 if len(told) < config.initial else self.plan.recipe["batch"]
        if len(told) == config.initial and key not in _WARM:
            _WARM.add(key)
            (twin := self.optimizer()).tell(told)
            _at_most(min(size, 2), twin)
        started = time.perf_counter()
        rows = _at_most(min(size, config.initial + config.steps - len(told)), optimizer)
        return rows, (time.perf_counter() - started) / max(len(rows), 1)

    def _device(self) -> str:
        """``auto`` is a GPU only for a large run."""
        config, reference = self.plan.config, self.environment.problem.reference
        contexts = len(reference) if isinstance(reference, list | tuple) else config.contexts
        many_contexts = contexts >= _GPU_CONTEXTS and config.reference in ("known", "kde")
        large = many_contexts or config.initial + config.steps / 2 >= _GPU_ROWS
        return self.device if self.device != "auto" else "cuda" if large and torch.cuda.is_available() else "cpu"


def _at_most(n: int, optimizer: Optimizer) -> list[Row]:
    """Return n experiments, or as many as are left."""
    try:
        return optimizer.ask(n)
    except ExhaustedError as error:
        return optimizer.ask(error.found) if error.found else []


def sources_of(modules: Iterable[str]) -> dict[str, str]:
    """Return a digest of the source of each module that this process has imported."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules if name != "__main__"}
    return {
        name: fingerprint.of_search() if name == "phidro" else fingerprint.of_files([Path(file)])
        for name, file in files.items()
        if file
    }


@cache
def provenance(device: str) -> dict[str, Any]:
    """Return the versions, the commit of a checkout of phidro, and the device."""
    libraries = {package: version(package) for package in ["torch", "botorch", "gpytorch", "scipy", "numpy"]}
    return {
        "versions": {"python": platform.python_version(), "phidro": __version__} | libraries,
        "commit": _commit(),
        "device": torch.cuda.get_device_name(device) if "cuda" in device else f"{device} ({platform.machine()})",
    }


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
