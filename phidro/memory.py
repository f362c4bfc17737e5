"""The machine's limits: work is done in blocks, and what cannot fit in memory is refused before it starts."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

_CACHED = 2**18  # entries
_ALWAYS_FITS = 2**28  # bytes; smaller requests skip the system calls
_thread_pools = cache(ThreadpoolController)  # finding them takes milliseconds
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: the files with the limit and the usage, and the prefix of the entries in memory.stat that count
# subgroups too. Version 2 of cgroups names no controller.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def usable(device: torch.device | str) -> torch.device:
    """Return a device once it has factorised a float64 matrix, or say why it cannot be used."""
    try:
        probe = torch.ones(1, 1, dtype=torch.float64, device=device)
        torch.linalg.cholesky(probe).item()
    except Exception as error:  # torch's backends each fail in a way of their own
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"The device {device!s} cannot compute in float64 here ({cause}); use cpu.") from None
    return probe.device


def require_memory(entries: float, what: str, device: torch.device) -> None:
    """Raise ``MemoryError`` if ``entries`` float64 numbers exceed the free memory of the device.

    On the CPU that is the least that the host, the process's limits and its container leave.
    """
    needed = 8 * entries
    if needed > _ALWAYS_FITS and needed > (free := _free_bytes(device)):
        raise MemoryError(f"{what} needs {needed / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free.")


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return max(0, min([psutil.virtual_memory().available, *_left_by_rlimits(), *_left_by_cgroups()]))


def _left_by_rlimits() -> Iterator[int]:
    """Yield the bytes left under ``ulimit -v`` and ``ulimit -d``, if set. macOS and Windows enforce neither."""
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                yield limit - used


def _left_by_cgroups() -> Iterator[int]:
    """Yield the bytes left in the process's control group and in each one above it. Page cache counts as free."""
    for line in _MEMBERSHIP.read_text().splitlines() if os.access(_MEMBERSHIP, os.R_OK) else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        *files, prefix = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / name for name in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a container hides some groups, and a limit of "max" is none
                limit, used = (int((folder / name).read_text()) for name in files)
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit - used + sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def serial_blas() -> AbstractContextManager:
    """Keep SciPy's BLAS to one thread, since its idle threads would compete with torch's."""
    return _thread_pools().limit(limits=1, user_api="blas")


def block_entries(device: torch.device) -> int:
    """Return how many entries an intermediate tensor should hold.

    On a CPU it stays in the cache. On a GPU, the dozen or so that are alive at once fit in half of the free memory.
    """
    return _CACHED if device.type == "cpu" else _device_block(device, int(time.monotonic()))


@lru_cache(maxsize=8)
def _device_block(device: torch.device, second: int) -> int:
    """The driver is asked at most once a second. A power of two keeps sizes, and so roundings, steady."""
    return 2 ** min(max(_free_bytes(device) // (8 * 32), _CACHED).bit_length() - 1, 27)


def map_blocks(score: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Return ``score(x)``, one number per row of x, working through ``size`` rows at a time.

    A row's score must depend on that row alone. Each block is then differentiated at once and its graph freed, so
    memory does not grow with the number of rows. Gradients flow to x only.
    """
    differentiate = x.requires_grad and torch.is_grad_enabled()
    if differentiate and 0 < len(x) <= size:
        values, gradients = value_and_gradient(score, x)
        return KnownSlopes.apply(x, values.to(x.dtype), gradients)
    scores, gradients = x.new_empty(len(x)), torch.empty_like(x)
    with torch.no_grad():
        for rows in (slice(start, start + size) for start in range(0, len(x), size)):
            if differentiate:
                scores[rows], gradients[rows] = value_and_gradient(score, x[rows])
            else:
                scores[rows] = score(x[rows])
    return KnownSlopes.apply(x, scores, gradients) if differentiate else scores


class KnownSlopes(torch.autograd.Function):
    """Values, ``(B, ...)``, whose derivatives in their own rows of x, ``(B, ..., d)``, are already known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        ctx.x = x
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        [slopes] = ctx.saved_tensors
        slopes = _Final.apply(slopes, ctx.x) if torch.is_grad_enabled() else slopes
        by_row = upstream.reshape(len(slopes), 1, -1).to(slopes) @ slopes.reshape(len(slopes), -1, slopes.shape[-1])
        return by_row[:, 0], upstream, None


class _Final(torch.autograd.Function):
    """Slopes that depend on x in a way that is not known, so that a second derivative raises and is not taken for 0."""

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, x: Tensor) -> Tensor:
        return slopes.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise NotImplementedError("This score has only a first derivative; take differences of its gradient.")


def value_and_gradient(score: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's score and its gradient, and keep no graph. A score of categories alone has the gradient 0."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = score(x)
    if not value.requires_grad:
        return value, torch.zeros_like(x)
    return value.detach(), torch.autograd.grad(value, x, torch.ones_like(value), materialize_grads=True)[0]
