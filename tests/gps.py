"""Small GPs of (x, c), and the plain way to ask them about candidates x contexts."""

import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import ScaleKernel


def rand(*shape, seed=0):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def outcome(points):
    x, c = points[..., :-1], points[..., -1:]
    return (torch.sin(5 * x + 3 * c) * (0.5 + c) - 2 * (x - 0.4) ** 2).sum(-1, keepdim=True)


def make_gp(d=3, n=40, lengthscale=0.35, noise=1e-3, scale=1.0, points=None, cls=SingleTaskGP, **options):
    """A GP with set hyperparameters, so that no test depends on a fit."""
    points = rand(n, d) if points is None else points
    model = cls(points, scale * (3 + outcome(rand(*points.shape))), **options)
    kernel = model.covar_module.base_kernel if isinstance(model.covar_module, ScaleKernel) else model.covar_module
    if kernel.has_lengthscale:
        shape = kernel.lengthscale.shape
        kernel.lengthscale = lengthscale * (1 + 0.1 * torch.arange(shape[-1], dtype=torch.float64)).expand(shape)
    if "train_Yvar" not in options and "likelihood" not in options:
        model.likelihood.noise = noise
    return model.eval()


def plain_marginals(model, x, contexts):
    """Means and standard deviations from one ``model.posterior`` call, with the contexts as last columns."""
    points = torch.cat([x[:, None, :].expand(-1, len(contexts), -1), contexts.expand(len(x), -1, -1)], -1)
    posterior = model.posterior(points)
    return posterior.mean[..., 0], posterior.variance[..., 0].sqrt()
