"""How much memory is free: work is done in blocks, and what cannot fit is refused before it starts."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import psutil
import torch

_CACHED = 2**18  # entries
_ALWAYS_FITS = 2**28  # bytes; smaller requests skip the system calls
_SHARERS = ContextVar("sharers", default=1)
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: the files with the limit and the usage, and the prefix of the entries in memory.stat that count
# subgroups too. Version 2 of cgroups names no controller.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


# glibc hands large blocks back to the system, and fresh pages cost several times the arithmetic on them. Once it has
# freed one block of this size, it keeps smaller ones for reuse. The block is never touched, so it costs nothing.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def require_memory(entries: float, what: str, device: torch.device) -> None:
    """Raise ``MemoryError`` if ``entries`` float64 numbers exceed the free memory of the device.

    On the CPU that is the least that the host, the process's limits and its container leave.
    """
    needed = 8 * entries
    if needed > _ALWAYS_FITS and needed > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs {needed / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free.")


def free_bytes(device: torch.device) -> int:
    """Return how many bytes can still be allocated."""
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


@contextmanager
def shared_among(processes: int) -> Iterator[None]:
    """Within, size blocks for one of so many processes that use the same GPU."""
    token = _SHARERS.set(processes)
    try:
        yield
    finally:
        _SHARERS.reset(token)


def block_entries(device: torch.device) -> int:
    """Return how many entries an intermediate tensor should hold.

    On a CPU it stays in the cache. On a GPU, the dozen or so that are alive at once fit in half of the free memory.
    """
    return _CACHED if device.type == "cpu" else _device_block(device, _SHARERS.get(), int(time.monotonic()))


@lru_cache(maxsize=8)
def _device_block(device: torch.device, sharers: int, second: int) -> int:
    """The driver is asked at most once a second. A power of two keeps sizes, and so roundings, steady."""
    return 2 ** min(max(free_bytes(device) // (8 * 32 * sharers), _CACHED).bit_length() - 1, 27)
