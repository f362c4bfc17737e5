"""A GP whose hyperparameters are settled, as a BoTorch model."""

import torch
from botorch import settings
from botorch.models import SingleTaskGP
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.features.maps import FeatureMap
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from torch import Tensor

from phidro.kernels import Term, kernel_matrix


def as_model(terms: list[Term], inputs: Tensor, targets: Tensor, noise: Tensor) -> SingleTaskGP:
    """Return the BoTorch model whose posterior is that of ``Regression.of``."""
    likelihood = GaussianLikelihood(noise_constraint=GreaterThan(0.0, transform=None)).to(inputs)
    likelihood.noise = noise
    parts = {"likelihood": likelihood, "covar_module": FixedKernel(terms), "mean_module": ZeroMean()}
    with settings.validate_input_scaling(False):
        return SingleTaskGP(inputs, targets[:, None], **parts, outcome_transform=None).requires_grad_(False).eval()


class FixedKernel(Kernel):
    """A sum of terms as a GPyTorch kernel."""

    def __init__(self, terms: list[Term]) -> None:
        super().__init__()
        self.terms = terms
        self.like = torch.nn.Parameter(terms[0].variance.new_empty(0))  # GPyTorch reads dtype and device off parameters

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False) -> Tensor:
        if diag:
            return kernel_matrix(self.terms, x1[..., None, :], x2[..., None, :])[..., 0, 0]
        return kernel_matrix(self.terms, x1, x2)


@GenKernelFeatures.register(FixedKernel)
class FourierFeatures(FeatureMap):
    """Random features of a ``FixedKernel``, for BoTorch's pathwise sampling."""

    batch_shape, input_transform, output_transform = torch.Size(), None, None

    def __init__(self, kernel: FixedKernel, *, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        n = max(num_outputs // (2 * len(kernel.terms)), 1)
        self.frequencies = torch.cat([torch.add(*term.frequencies(num_inputs, n)) for term in kernel.terms], -1)
        self.amplitudes = torch.cat([(term.variance / n).sqrt().expand(n) for term in kernel.terms])
        self.num_outputs = 2 * len(self.amplitudes)

    def forward(self, x: Tensor) -> Tensor:
        angles = x @ self.frequencies
        return torch.cat([self.amplitudes * angles.cos(), self.amplitudes * angles.sin()], -1)
