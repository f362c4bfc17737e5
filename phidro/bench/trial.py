"""One run of one method on one problem with one seed."""

import math
import threading
import time
import traceback
from dataclasses import dataclass

import pandas as pd
import torch

from phidro.bench.config import Config, MethodEntry
from phidro.bench.environment import Environment, Replay
from phidro.bench.folder import RunId
from phidro.bench.problems import as_columns
from phidro.bench.runner import resolve_device
from phidro.seeding import derive_seed
from phidro.study import Method, Optimizer

_OUTCOME = "f(x, c)"
_ONE_RUN_PER_PROCESS = threading.Lock()  # the threads of a Dask worker share torch's global generator


@dataclass(frozen=True)
class Trial:
    """Everything that a run needs, so that a worker reads no file."""

    id: RunId
    config: Config
    environment: Environment | Replay
    entry: MethodEntry
    method: Method
    device: str

    def attempt(self) -> tuple[RunId, pd.DataFrame | str]:
        """Return the run's results, or the traceback of its failure."""
        with _ONE_RUN_PER_PROCESS:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # results then do not depend on the number of jobs, and small GPs run faster
            try:
                return self.id, self.run()
            except Exception:
                return self.id, traceback.format_exc()
            finally:
                torch.set_num_threads(threads)

    def run(self) -> pd.DataFrame:
        """Return a row for each step after the initial design. Methods share its points, the contexts and the noise."""
        config, problem, optimizer = self.config, self.environment.problem, self._optimizer()
        n = config.initial + config.steps
        generator = torch.Generator().manual_seed(derive_seed(self.id.seed))
        noise = config.noise * torch.randn(n, generator=generator, dtype=torch.float64)
        contexts = self.environment.contexts(n, self.id.seed, generator)
        records = []
        for index, step in enumerate(range(1 - config.initial, config.steps + 1)):
            started = time.perf_counter()
            row = contexts[index] | optimizer.ask()[0]
            seconds = time.perf_counter() - started
            outcome = problem.outcomes(
                as_columns(problem.parameters, [row]), as_columns(problem.contexts, [row])
            ).item()
            optimizer.tell([row | {_OUTCOME: outcome + noise[index].item()}])
            if step >= 1:
                regret, simple_regret = self.environment.truth(contexts[:index]).regret(row), math.nan
                if step % config.checkpoint_every == 0 or step in (1, config.steps):
                    truth = self.environment.truth(contexts[: index + 1])
                    simple_regret = truth.regret(optimizer.recommend().parameters)
                records.append((*self.id, step, regret, simple_regret, seconds, outcome))
        results = pd.DataFrame(
            records, columns=[*RunId._fields, "step", "regret", "simple_regret", "seconds", "outcome"]
        )
        results.insert(5, "cumulative_regret", results["regret"].cumsum())
        return results

    def _optimizer(self) -> Optimizer:
        config, problem = self.config, self.environment.problem
        return Optimizer(
            problem.parameters,
            problem.contexts,
            _OUTCOME,
            divergence=self.entry.divergence or config.divergence,
            radius=config.radius if self.entry.radius is None else self.entry.radius,
            seed=self.id.seed,
            reference=problem.reference if config.reference == "known" else config.observed_reference,
            choose_context=config.choose_context,
            n_initial=config.initial,
            n_contexts=config.contexts,
            refit_every=config.refit_every,
            method=self.method,
            device=resolve_device(self.device),
        )
