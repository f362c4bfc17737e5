"""Playing one method on one problem, with many seeds in lock-step."""

import platform
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from phidro import __version__
from phidro.bench import fingerprint
from phidro.bench.environment import Environment, Replay
from phidro.bench.problems import as_columns
from phidro.bench.record import Experiment, Run, RunId, as_record
from phidro.memory import free_bytes, shared_among
from phidro.seeding import derive_seed
from phidro.space import Real, Row
from phidro.study import Method, Optimizer, ask_each
from phidro.study.answers import Answers, advised, best_decisions
from phidro.study.suggestions import ExhaustedError

# A GPU should win from one study of 400 rows or 4,000 contexts, judged by counts of its kernels and transfers, and so
# from a batch whose studies' covariances are as large together.
_GPU_ENTRIES = 400**2
_MOST_SEEDS = {"cpu": 64, "cuda": 1024}  # of a group; more would hardly be quicker, and a killed run would lose more
_ONE_RUN_PER_PROCESS = threading.Lock()  # the threads of a Dask worker share torch's global generator
_FIRST_SEEN: dict[str, str] = {}  # the sources of modules when this worker first ran them
_WARM: set[tuple[str, ...]] = set()  # the methods and problems that this process has run


class _FineReal(Real):
    """Suggestions are rounded for people, which would put a floor under regret.

    This keeps four more digits. That is finer than any search, and still hides how a group has rounded its sums.
    """

    def unit(self, value: float) -> float:
        return super().unit(value) / 1e4


@dataclass(frozen=True)
class Trial:
    """Everything that some runs need, so that a worker reads no data. They differ in their seeds alone."""

    plans: list[Run]  # the runs without their experiments
    environment: Environment | Replay
    method: Method
    device: str
    sources: dict[str, str]  # as ``sources_of`` gave them to the runner, if that is another process
    sharers: int = 1  # the processes that work on this machine at once

    def groups(self, most: int) -> list[Self]:
        """Return even groups of the runs, of at most so many, whose studies fit in a share of the free memory."""
        kind = "cuda" if "cuda" in (device := self._device()) and torch.cuda.is_available() else "cpu"
        # Between two steps a study holds only its rows and fits. Within a step the loop keeps to the memory itself.
        affordable = free_bytes(torch.device(device if kind == "cuda" else kind)) // (
            self.sharers * 256 * self._entries
        )
        size = max(min(most, affordable, _MOST_SEEDS[kind] if self.method.parts().batchable else 1), 1)
        count = -(-len(self.plans) // size)
        ends = [len(self.plans) * group // count for group in range(count + 1)]
        return [replace(self, plans=self.plans[start:end]) for start, end in pairwise(ends)]

    def attempt(self) -> list[tuple[RunId, Run | str]]:
        """Return each finished run, or the traceback of its failure."""
        with _ONE_RUN_PER_PROCESS, shared_among(self.sharers):
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # results then do not depend on the number of jobs, and small GPs run faster
            try:
                return self.run()
            except Exception:
                return [(plan.id, traceback.format_exc()) for plan in self.plans]
            finally:
                torch.set_num_threads(threads)

    def run(self) -> list[tuple[RunId, Run | str]]:
        """A seed that fails is left behind, and the others go on."""
        for name, digest in sources_of(self.sources).items():
            if _FIRST_SEEN.setdefault(name, digest) != self.sources[name]:
                raise ValueError(f"This worker has another copy of {name} than the runner; update and restart it.")
        config, every = self.plans[0].config, [self._begin(plan) for plan in self.plans]
        self._ask(every, 1 - config.initial)
        for step in range(1 - config.initial, config.steps + 1):
            self._experiment(_going(every), step)
            if step < config.steps:
                self._ask([play for play in _going(every) if not play.waiting], step + 1)
            if step in (1, config.steps) or (step > 0 and step % config.checkpoint_every == 0):
                self._recommend(_going(every))
        return [(play.plan.id, self._outcome(play)) for play in every]

    def optimizer(self, seed: int) -> Optimizer:
        config, problem = self.plans[0].config, self.environment.problem
        divergence, radius = config.ball_of(config.methods[0])
        choose_context, outcomes_count = config.user_of(config.methods[0])
        finer = {
            name: _FineReal(kind.low, kind.high, kind.log, kind.step) if isinstance(kind, Real) else kind
            for name, kind in problem.parameters.items()
        }
        return Optimizer(
            finer,
            problem.contexts,
            problem.outcome,
            divergence=divergence,
            radius=radius,
            seed=seed,
            reference=problem.reference if config.reference == "known" else config.observed_reference,
            choose_context=choose_context,
            outcomes_count=outcomes_count,
            n_initial=config.initial,
            n_contexts=config.contexts,
            refit_every=config.refit_every,
            method=self.method,
            device=self._device(),
        )

    def _begin(self, plan: Run) -> "_Play":
        """Methods share the initial points, the contexts and the noise."""
        n, generator = plan.config.initial + plan.config.steps, torch.Generator().manual_seed(derive_seed(plan.id.seed))
        noise = torch.randn(n, *self.environment.problem.outcome_shape, generator=generator, dtype=torch.float64)
        contexts = self.environment.contexts(n, plan.id.seed, generator)
        return _Play(plan, self.optimizer(plan.id.seed), plan.config.noise * noise, contexts)

    def _ask(self, plays: list["_Play"], step: int) -> None:
        """Give each its next batch, and its share of the seconds."""
        plan, config = self.plans[0], self.plans[0].config
        size = 1 if step <= 0 else min(plan.recipe["batch"], config.steps + 1 - step)
        if plays and step == 1:
            self._rehearse(plays[0], size)
        started = time.perf_counter()
        for play, rows in zip(
            plays, ask_each([each.optimizer for each in plays], size, return_exceptions=True), strict=True
        ):
            if isinstance(rows, ExhaustedError):  # take as many as are left
                [rows] = ask_each([play.optimizer], rows.found, return_exceptions=True) if rows.found else [[]]
            play.waiting, play.error = ([], rows) if isinstance(rows, Exception) else (rows, None)
        seconds = (time.perf_counter() - started) / max(len(plays), 1)
        for play in plays:
            play.seconds = seconds / max(len(play.waiting), 1)

    def _rehearse(self, play: "_Play", size: int) -> None:
        """A process first asks a twin, so that no step pays for what happens only once."""
        if (key := (*play.plan.fingerprints.values(), str(play.plan.recipe))) not in _WARM:
            _WARM.add(key)
            (twin := self.optimizer(play.plan.id.seed)).tell(play.optimizer.state().history.rows)
            ask_each([twin], min(size, 2), return_exceptions=True)

    def _experiment(self, plays: list["_Play"], step: int) -> None:
        problem, index = self.environment.problem, step + self.plans[0].config.initial - 1
        for play in plays:
            if play.waiting:  # if not, a small problem without noise has nothing left, and the last one is repeated
                play.suggested = play.waiting.pop(0)
            play.row = play.contexts[index] | play.suggested
        for play, outcomes in self._measured(plays):
            x, c = (as_record(kinds, play.row) for kinds in (problem.parameters, problem.contexts))
            noisy = outcomes + play.noise[index]
            outcome, observed = (problem.rewards(each)[0].item() for each in (outcomes, noisy))
            experiment = Experiment(step=step, outcome=outcome, seconds=play.seconds, observed=observed, x=x, c=c)
            measured = {name: value.item() for name, value in problem.by_name(noisy).items()}
            experiment.measured = measured if len(measured) > 1 else {}
            play.experiments.append(experiment)
            try:
                play.optimizer.tell(play.row | measured)
            except ValueError as error:
                play.error = error

    def _measured(self, plays: list["_Play"]) -> list[tuple["_Play", Tensor]]:
        """Call the problem's function for all at once. If that fails, find the seeds that it fails for."""
        problem, rows = self.environment.problem, [play.row for play in plays]
        try:
            columns = (as_columns(kinds, rows)[:, None] for kinds in (problem.parameters, problem.contexts))
            return list(zip(plays, problem.paired(*columns)[:, 0], strict=True)) if plays else []
        except Exception as error:
            if len(plays) == 1:
                plays[0].error = error
                return []
        return [pair for play in plays for pair in self._measured([play])]

    def _recommend(self, plays: list["_Play"]) -> None:
        """This comes after the ask and on copies, so that no ask finds its fit already made."""
        problem, states = self.environment.problem, [play.optimizer.state().fork() for play in plays]
        answers = best_decisions(states) if problem.n_goals == 1 else [advised([s], _frontier)[0] for s in states]
        for play, answer in zip(plays, answers, strict=True):
            if isinstance(answer, Exception):
                play.error = answer
            elif isinstance(answer, list):
                play.experiments[-1].frontier = [as_record(problem.parameters, row) for row in answer]
            else:
                play.experiments[-1].recommended = as_record(problem.parameters, answer)

    def _outcome(self, play: "_Play") -> Run | str:
        if play.error is not None:
            return "".join(traceback.format_exception(play.error))
        try:
            finished = {"experiments": play.experiments, "provenance": provenance(self._device())}
            return play.plan.model_copy(update=finished).scored(self.environment)
        except Exception:
            return traceback.format_exc()

    @property
    def _entries(self) -> int:
        """The size of one study's covariances half way through, with ten contexts counted as one row."""
        config, reference = self.plans[0].config, self.environment.problem.reference
        contexts = len(reference) if isinstance(reference, list | tuple) else config.contexts
        return max(config.initial + config.steps // 2, contexts // 10 * (config.reference in ("known", "kde"))) ** 2

    def _device(self) -> str:
        """``auto`` is a GPU only for a large batch."""
        studies = len(self.plans) if self.method.parts().batchable else 1
        large = studies * self._entries >= _GPU_ENTRIES
        return self.device if self.device != "auto" else "cuda" if large and torch.cuda.is_available() else "cpu"


@dataclass
class _Play:
    """A run that is under way."""

    plan: Run
    optimizer: Optimizer
    noise: Tensor
    contexts: Sequence[Row]
    waiting: list[Row] = field(default_factory=list)  # experiments that were suggested, and are yet to be run
    seconds: float = 0.0  # that each of them took to suggest
    suggested: Row = field(default_factory=dict)  # the latest one
    row: Row = field(default_factory=dict)  # the same with its context
    experiments: list[Experiment] = field(default_factory=list)
    error: Exception | None = None


def _frontier(answers: Answers) -> list[list[Row]]:
    """Return the decisions of one study's frontier, without their assessments."""
    return answers.decoded(answers.recommender.frontier())


def _going(plays: list[_Play]) -> list[_Play]:
    return [play for play in plays if play.error is None]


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
