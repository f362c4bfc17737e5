"""Student-t mixtures fitted to many densities at once: to their modes, or to samples of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from phidro.design.model.quasi_random import sobol

LogTarget = Callable[[Tensor, Tensor], Tensor]
"""Maps the indices (r,) of some posteriors and points (r, n, q) to unnormalised log-densities (r, n)."""

_FREEDOM = 8  # tails heavy enough for a skewed posterior, yet efficient for a Gaussian one
_MAX_STEPS = 16
_MOST_MATRICES = 2**14  # for one call of eigh, which is reported to fail on CUDA beyond about twice as many
_COMPONENTS, _REFITS = 8, 5  # for a sample
_STEP_LENGTHS = (0.0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1.0)


@dataclass(frozen=True)
class Mixture:
    """For each of r posteriors, k Student-t components: centre + root @ t."""

    centre: Tensor  # (r, k, q)
    root: Tensor  # (r, k, q, q)
    log_weights: Tensor  # (r, k)

    def select(self, rows: Tensor) -> "Mixture":
        return Mixture(self.centre[rows], self.root[rows], self.log_weights[rows])

    def sample(self, n: int) -> Tensor:
        """Draw (r, n, q)."""
        r, _, q = self.centre.shape
        t = _student(torch.randn(r, n, q + _FREEDOM, device=self.centre.device, dtype=torch.float32)).to(self.centre)
        component = torch.multinomial(self.log_weights.softmax(-1), n, replacement=True)
        points = self.centre.unsqueeze(2) + t.unsqueeze(1) @ self.root.mT
        return points.gather(1, component[:, None, :, None].expand(r, 1, n, q)).squeeze(1)

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the log-density (r, n) at points (r, n, q)."""
        return self.log_parts(z).logsumexp(1)

    def log_parts(self, z: Tensor) -> Tensor:
        """Return each component's part of it, (r, k, n)."""
        q = z.shape[-1]
        t = torch.linalg.inv_ex(self.root).inverse @ (z.mT.unsqueeze(1) - self.centre.unsqueeze(-1))
        constant = math.lgamma((_FREEDOM + q) / 2) - math.lgamma(_FREEDOM / 2) - q / 2 * math.log(_FREEDOM * math.pi)
        peaks = constant + self.log_weights.log_softmax(-1) - self.root.slogdet().logabsdet
        return peaks.unsqueeze(-1) + student_kernel(t)


def student_draws(n: int, q: int) -> Tensor:
    """Return evenly spread draws (n, q) of a component with centre 0 and root I."""
    return _student(torch.special.ndtri(sobol(1, n, q + _FREEDOM)[0]))


def student_kernel(t: Tensor) -> Tensor:
    """Return the log-density (..., n) of such a component at points (..., q, n), less that at its centre."""
    return ((t * t).sum(-2) / _FREEDOM).log1p() * (-(_FREEDOM + t.shape[-2]) / 2)


def _student(normal: Tensor) -> Tensor:
    return normal[..., :-_FREEDOM] * normal[..., -_FREEDOM:].square().mean(-1, keepdim=True).rsqrt()


def fit_mixture(log_target: LogTarget, starts: Tensor, scale: Tensor) -> Mixture:
    """Climb from starts (r, k, q), beginning with steps of size scale (q,), and put a component on each summit."""
    r, k, q = starts.shape
    owner = torch.arange(r, device=starts.device)
    centre, root = _climb(log_target, owner.repeat_interleave(k), starts.flatten(0, 1), scale)
    even = Mixture(centre.view(r, k, q), root.view(r, k, q, q), starts.new_zeros(r, k))
    # Target over mixture is the mass of a mode, shared among the components that found it.
    log_weights = log_target(owner, even.centre) - even.log_prob(even.centre)
    return Mixture(even.centre, even.root, log_weights.nan_to_num(nan=-1e300, neginf=-1e300))


def mixture_of_sample(z: Tensor, log_weights: Tensor) -> Mixture:
    """Fit weighted points (r, n, q) by expectation-maximisation. Each component gets a wider twin, for the tails."""
    n, q = z.shape[1:]
    k, weights = min(max(n // (16 * q), 1), _COMPONENTS), log_weights.softmax(-1)
    standard = (z - z.mean(1, keepdim=True)) / z.std(1, keepdim=True).clamp(min=1e-300)
    nearest, gaps = torch.ones_like(weights), []
    for _ in range(k):  # each seed tends to lie far from the earlier ones
        seed = standard.take_along_dim(torch.multinomial(weights * nearest + 1e-300, 1)[..., None], 1)
        gaps.append((standard - seed).square().sum(-1))
        nearest = torch.stack(gaps).amin(0)
    shares = (torch.stack(gaps, 1) == nearest[:, None]).to(z)
    for _ in range(_REFITS):
        mass = (shares := shares * weights[:, None] + 1e-300).sum(-1, keepdim=True)
        centre = shares @ z / mass
        offsets = z[:, None] - centre[:, :, None]
        scatter = (offsets * shares[..., None]).mT @ offsets
        # A component with few points borrows its widths from the others.
        typical = scatter.sum(1, keepdim=True).diagonal(0, -2, -1) + (1e-14 * centre).square() + 1e-200
        covariance = (scatter + typical.diag_embed() * 1e-2 / n) / (mass[..., None] + 1e-2 / n)
        mixture = Mixture(centre, torch.linalg.cholesky(covariance), mass[..., 0].log())
        shares = mixture.log_parts(z).softmax(1)
    log_mass = (mixture.log_weights.exp() + 0.1 / k).log()  # particles misjudge the share of a mode
    return Mixture(
        centre.repeat(1, 2, 1), torch.cat([mixture.root, 3 * mixture.root], 1), torch.cat([log_mass, log_mass - 1.5], 1)
    )


def _climb(log_target: LogTarget, owner: Tensor, starts: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Take Newton steps on a quadratic fitted to the target over one posterior width.

    The fit needs no derivatives, is exact for a Gaussian, and sees the width of a kinked peak as a Hessian would not.
    """
    q = starts.shape[-1]
    stencil, regression = _quadratic_regression(q, starts)
    lengths = starts.new_tensor(_STEP_LENGTHS).unsqueeze(-1)
    centre, root = starts.clone(), scale.diag().repeat(len(starts), 1, 1)
    active = torch.arange(len(starts), device=starts.device)
    for _ in range(_MAX_STEPS):
        here, axes = centre[active].unsqueeze(1), root[active]
        heights = log_target(owner[active], here + stencil @ axes.mT).clamp(min=-1e100)
        # Beyond a cliff of zero density the fit sees a drop of a few nats, which gives about the cliff's distance.
        possible = heights > -1e100
        floor = heights.where(possible, heights.amax(-1, keepdim=True)).amin(-1, keepdim=True) - 3
        fit = (heights.where(possible, floor) - floor) @ regression
        solved = map(torch.linalg.eigh, fit[:, q:].view(-1, q, q).split(_MOST_MATRICES))
        curvature, rotation = map(torch.cat, zip(*solved, strict=True))
        shrink = curvature.abs().clamp(1 / 4, 1e12).rsqrt()  # widen at most twofold; treat a valley as a ridge
        shrink[possible.sum(-1) == 1] = 1 / 4  # the cliffs are nearer than any other point of the stencil
        whitening = rotation * shrink.unsqueeze(1)
        step, axes = fit[:, None, :q] @ whitening, axes @ whitening
        line = here + lengths * (step @ axes.mT)
        best = log_target(owner[active], line).argmax(-1)
        centre[active], root[active] = line[torch.arange(len(line)), best], axes
        moved = step.squeeze(1).norm(dim=-1) * lengths[best, 0]
        active = active[((moved > 0.5) | (shrink.log().abs().amax(-1) > 0.25)) & possible.any(-1)]
        if not len(active):
            break
    return centre, root


def _quadratic_regression(q: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return points (n, q) and the matrix (n, q + q * q) that maps heights there to a gradient and a Hessian."""
    half = torch.special.ndtri(sobol(1, q * (q + 4) // 2 + 2, q)[0]).to(like)
    half = half @ torch.linalg.inv(torch.linalg.cholesky(half.mT @ half / len(half))).mT
    points = torch.cat([torch.zeros_like(half[:1]), half, -half])
    squares = (points.unsqueeze(1) * points.unsqueeze(2)).flatten(1) / 2
    features = torch.cat([torch.ones_like(points[:, :1]), points, squares], -1)
    return points, torch.linalg.pinv(features, rtol=1e-10)[1:].mT
