"""Randomness that depends on a seed alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from phidro.memory import require_memory

_SOBOL_WIDTH = 512  # beyond this, drawing Sobol points takes about as long as using them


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


def standard_normals(n_samples: int, width: int, seed: int, device: torch.device) -> Tensor:
    """Return ``(n_samples, width)``: Sobol points if they are narrow, else pairs of random ones with opposite signs.

    They are the same on every device, and in float32, which is several times faster to draw and random enough.
    """
    require_memory(n_samples * width, f"A table of {n_samples:,} x {width:,} base samples", device)
    with torch.device("cpu"):
        if width <= _SOBOL_WIDTH:
            uniform = SobolEngine(width, scramble=True, seed=seed).draw(n_samples, dtype=torch.float64)
            return torch.special.ndtri(uniform.clamp(1e-15, 1 - 1e-15)).to(device, torch.float32)
        normals = torch.empty(n_samples, width, dtype=torch.float32)
        generator = torch.Generator().manual_seed(seed)
        for block in normals.split(64):  # which stays in the cache
            block[::2] = torch.randn(block[::2].shape, dtype=torch.float32, generator=generator)
            torch.neg(block[:-1:2], out=block[1::2])
    return normals.to(device)


class Streams:
    """A stream of random numbers for each study of a batch. They are drawn on the CPU, and so alike on every device.

    A study's numbers must not depend on its neighbours, so never draw on a condition that only some of them meet.
    """

    def __init__(self, seeds: Iterable[int], device: torch.device) -> None:
        self.generators, self.device = [np.random.default_rng(seed) for seed in seeds], device

    def split(self, count: int) -> "Streams":
        """Return so many streams for each study."""
        return Streams((seed for each in self.generators for seed in each.integers(2**62, size=count)), self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Return ``(studies, *shape)`` numbers from 0 to 1."""
        return self._uploaded([generator.random(shape) for generator in self.generators])

    def normal(self, *shape: int) -> Tensor:
        """Return ``(studies, *shape)`` standard normal numbers."""
        return self._uploaded([generator.standard_normal(shape) for generator in self.generators])

    def _uploaded(self, draws: list) -> Tensor:
        return torch.from_numpy(np.array(draws)).to(self.device)
