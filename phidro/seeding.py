"""Randomness that depends on a seed alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int) -> int:
    """Return an unrelated seed for each different list of non-negative integers."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def next_seed() -> int:
    """Draw a seed from the current random stream."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, for code that takes no other, and restore them afterwards.

    These are the CPU's and the device's. With no device, they are those of every GPU too, if CUDA is in use.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    if device is None and torch.cuda.is_initialized():
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
