"""What produced a set of results."""

import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch


def resolve_device(device: str) -> str:
    """Return what ``auto`` means on this machine."""
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def provenance(device: str) -> dict[str, Any]:
    """Return the versions, the commit of a checkout of phidro, and the device."""
    device = resolve_device(device)
    packages = ["phidro", "torch", "botorch", "gpytorch", "scipy", "numpy"]
    return {
        "versions": {"python": platform.python_version()} | {package: version(package) for package in packages},
        "commit": _commit(),
        "device": torch.cuda.get_device_name() if device == "cuda" else f"cpu ({platform.machine()})",
    }


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
