"""Timing, and the GP that the speed benchmarks share."""

import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from torch import Tensor

import phidro


def seconds(work: Callable[[], Any], repeats: int = 5, device: str = "cpu") -> tuple[float, Any]:
    """Return the best time of several calls after a warm-up, and the result."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        result = work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:]), result


def in_turn(*works: Callable[[], Any], rounds: int = 3) -> list[float]:
    """Return the best time of each, calling them in turn, so that a slow spell of the machine hits all alike."""
    times = [[seconds(work, repeats=1)[0] for work in works] for _ in range(rounds)]
    return [min(its) for its in zip(*times, strict=True)]


def uniform(*shape: int, seed: int = 0, device: str = "cpu") -> Tensor:
    """Return seeded float64 numbers in [0, 1]."""
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(device)


def observations(n_train: int, d_c: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Return noisy values of a wavy function of three decisions and ``d_c`` contexts."""
    inputs = uniform(n_train, 3 + d_c, seed=1, device=device)
    signal = torch.sin(5 * inputs[:, :3] + 4 * inputs[:, 3:].mean(-1, keepdim=True)).sum(-1, keepdim=True)
    return inputs, signal + 0.2 * uniform(n_train, 1, seed=2, device=device)


def example_gp(n_train: int = 100, d_c: int = 1, rbf: bool = True, device: str = "cpu") -> SingleTaskGP:
    """Return BoTorch's default GP, or its Matérn 5/2 twin, with lengthscales of 0.3 and a noise variance of 0.01."""
    kernel = get_covar_module_with_dim_scaled_prior(3 + d_c, use_rbf_kernel=rbf)
    model = SingleTaskGP(*observations(n_train, d_c, device), covar_module=kernel)
    model.covar_module.lengthscale, model.likelihood.noise = 0.3, 0.01
    return model.eval()


def example_study(rows: int, contexts: int, **settings: Any) -> phidro.Optimizer:
    """Return an optimizer that has been told the ``observations`` of one context, and has fitted nothing yet."""
    unit, reference = phidro.Real(0, 1), [{"c": c} for c in uniform(contexts).tolist()]
    study = phidro.Optimizer(dict.fromkeys("uvw", unit), {"c": unit}, "y", radius=0.5, reference=reference, **settings)
    study.tell([dict(zip("uvwcy", row, strict=True)) for row in torch.cat(observations(rows, 1), -1).tolist()])
    return study


def with_gradient(function: Callable[[Tensor], Tensor], X: Tensor) -> tuple[Tensor, Tensor]:
    """Return the function's values and their gradient in X."""
    X = X.detach().requires_grad_()
    values = function(X)
    return values.detach(), torch.autograd.grad(values.sum(), X)[0]


def limit_memory(gigabytes: float) -> None:
    """Let this process grow by so much address space, so that it cannot exhaust the machine."""
    limit = psutil.Process().memory_info().vms + int(gigabytes * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def peak_gigabytes() -> float:
    """Return the peak resident memory of this process, on Linux. ``ru_maxrss`` would include that of its parent."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes) / 1e9
