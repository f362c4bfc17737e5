"""Refusal of work that cannot fit in memory, before any of it is done."""

import psutil
import torch

_ALWAYS_FITS = 2**28  # bytes; smaller requests skip the system call


def require_memory(entries: float, what: str, device: torch.device) -> None:
    """Raise ``MemoryError`` if ``entries`` float64 numbers exceed the free memory of the device."""
    needed = 8 * entries
    if needed <= _ALWAYS_FITS:
        return
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + reusable
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(f"{what} needs {needed / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free.")
