"""Refusal of work that cannot fit in memory, before any of it is done."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_ALWAYS_FITS = 2**28  # bytes; smaller requests skip the system calls
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: the files with the limit and the usage, and the prefix of the entries in memory.stat that count
# subgroups too. Version 2 of cgroups names no controller.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(entries: float, what: str, device: torch.device) -> None:
    """Raise ``MemoryError`` if ``entries`` float64 numbers exceed the free memory of the device.

    On the CPU that is the least that the host, the process's limits and its container leave.
    """
    needed = 8 * entries
    if needed <= _ALWAYS_FITS:
        return
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + reusable
    else:
        free = max(0, min([psutil.virtual_memory().available, *_left_by_rlimits(), *_left_by_cgroups()]))
    if needed > free:
        raise MemoryError(f"{what} needs {needed / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free.")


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
