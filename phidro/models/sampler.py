"""Base samples for a posterior that needs thousands of normal numbers per sample."""

import torch
from botorch.posteriors import Posterior
from botorch.sampling.normal import NormalMCSampler
from botorch.utils.sampling import draw_sobol_normal_samples
from torch import Tensor

from phidro.memory import require_memory

_SOBOL_WIDTH = 512  # beyond this, drawing Sobol points takes about as long as using them


def standard_normals(n_samples: int, width: int, seed: int, device: torch.device) -> Tensor:
    """Return ``(n_samples, width)``: Sobol points if they are narrow, else pairs of random ones with opposite signs.

    They are the same on every device, and in float32, which is several times faster to draw and random enough.
    """
    require_memory(n_samples * width, f"A table of {n_samples:,} x {width:,} base samples", device)
    with torch.device("cpu"):
        if width <= _SOBOL_WIDTH:
            return draw_sobol_normal_samples(width, n_samples, dtype=torch.float64, seed=seed).to(device, torch.float32)
        normals = torch.empty(n_samples, width, dtype=torch.float32)
        generator = torch.Generator().manual_seed(seed)
        for block in normals.split(64):  # which stays in the cache
            block[::2] = torch.randn(block[::2].shape, dtype=torch.float32, generator=generator)
            torch.neg(block[:-1:2], out=block[1::2])
    return normals.to(device)


class WideNormalSampler(NormalMCSampler):
    """The default sampler of a ``RobustPosterior``. BoTorch's normal samplers work too."""

    base_samples: Tensor | None

    def _construct_base_samples(self, posterior: Posterior) -> None:
        shape = self._get_collapsed_shape(posterior)
        if self.base_samples is None or self.base_samples.shape != shape:
            n_samples = self.sample_shape.numel()
            normals = standard_normals(n_samples, shape.numel() // n_samples, self.seed, posterior.device)
            self.base_samples = normals.view(shape)
        self.base_samples = self.base_samples.to(posterior.device)
