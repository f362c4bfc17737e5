"""The paper's bound on cumulative robust regret, and the quantities in it.

The setting: f has a finite norm in the RKHS of a known kernel with k(z, z) <= 1, the GP has zero mean and the true
noise variance, and step t maximises ``RobustUpperConfidenceBound`` with beta_t and radius_t. Sequences run over
t = 1..T and are float64 tensors on the CPU.
"""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from phidro.ambiguity.radius import l1_bound, radius_within_l1
from phidro.divergences import Divergence

__all__ = ["confidence_beta", "information_gain_bound", "l1_bound", "radius_within_l1", "regret_bound"]

PerStep = float | Sequence[float] | Tensor


def regret_bound(
    divergence: str | Divergence,
    radii: Sequence[float] | Tensor,
    *,
    beta: PerStep,
    information_gain: PerStep,
    noise_variance: float,
    sup_norm: float,
) -> Tensor:
    """Return the bound after each step, ``(T,)``.

        sqrt(8 T beta_T gamma_T / ln(1 + 1 / noise_variance)) + M sum_t Gamma(radius_t)

    Args:
        divergence: A built-in divergence, which sets Gamma; see ``l1_bound``.
        radii: The radius at each step, ``(T,)``.
        beta: At each step, or one number for all; see ``confidence_beta``. Where it falls, its maximum so far counts.
        information_gain: gamma or a bound on it, at each step or one number for all; see ``information_gain_bound``.
        noise_variance: Of an observation.
        sup_norm: M = sup |f|, which is at most the RKHS norm.
    """
    _check_noise(noise_variance)
    radii = torch.as_tensor(radii, dtype=torch.float64, device="cpu")
    if radii.ndim != 1 or len(radii) == 0:
        raise ValueError(f"radii has shape {tuple(radii.shape)}; give one radius per step, as in [0.5] * 100.")
    steps = torch.arange(1, len(radii) + 1)
    betas = _per_step("beta", beta, len(radii)).cummax(0).values
    gains = _per_step("information_gain", information_gain, len(radii))
    learning = (8 * steps * betas * gains / math.log1p(1 / noise_variance)).sqrt()
    shifts = radii.new_tensor([l1_bound(divergence, radius) for radius in radii.tolist()])
    return learning + _non_negative("sup_norm", sup_norm) * shifts.cumsum(0)


def confidence_beta(rkhs_norm: float, information_gain: PerStep, delta: float = 0.05) -> Tensor:
    """Return beta_t = (B + sqrt(2 gamma_t + 2 ln(1 / delta)))², for an RKHS norm of at most B.

    With probability 1 - delta, |f - mu| <= sqrt(beta_t) sigma then holds at every point and step. This is the
    self-normalised bound for sub-Gaussian noise with the GP's own variance.
    """
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie between 0 and 1, got {delta}; 0.05 gives a bound that holds 95% of the time.")
    gains = _non_negative("information_gain", information_gain)
    return (_non_negative("rkhs_norm", rkhs_norm) + (2 * (gains - math.log(delta))).sqrt()).square()


def information_gain_bound(covariance: Tensor, steps: int, noise_variance: float) -> Tensor:
    """Return an upper bound on gamma_t = max over t points of ln det(I + K / noise_variance) / 2, ``(steps,)``.

    ``covariance`` is the kernel matrix of a finite domain, ``(N, N)``, whose points may be observed repeatedly. The
    gain is submodular, so t greedy choices reach at least 1 - (1 - 1/t)^t of the maximum, which is over 1 - 1/e.
    Costs N steps² operations.
    """
    _check_noise(noise_variance)
    if not (isinstance(steps, Integral) and steps >= 1):
        raise ValueError(f"steps must be a whole number >= 1, got {steps!r}.")
    covariance = torch.as_tensor(covariance, dtype=torch.float64, device="cpu").detach()
    if covariance.ndim != 2 or not 0 < len(covariance) == covariance.shape[1]:
        raise ValueError(f"covariance has shape {tuple(covariance.shape)}; give the domain's square kernel matrix.")
    variances = _non_negative("The diagonal of covariance", covariance.diagonal()).clone()
    explained, gains = covariance.new_zeros(steps, len(covariance)), covariance.new_empty(steps)
    for step in range(steps):
        variance, chosen = variances.max(0)
        gains[step] = (variance / noise_variance).log1p() / 2
        posterior_column = covariance[chosen] - explained[:step, chosen] @ explained[:step]
        explained[step] = posterior_column / (variance + noise_variance).sqrt()
        variances -= explained[step].square()
    t = torch.arange(1, steps + 1, dtype=torch.float64)
    return gains.cumsum(0) / (1 - (1 - 1 / t) ** t)


def _check_noise(noise_variance: float) -> None:
    if not 0 < noise_variance < math.inf:
        raise ValueError(f"noise_variance must be a finite number > 0, got {noise_variance}.")


def _non_negative(name: str, numbers: PerStep) -> Tensor:
    numbers = torch.as_tensor(numbers, dtype=torch.float64, device="cpu")
    if not (numbers.isfinite() & (numbers >= 0)).all():
        raise ValueError(f"{name} must be finite and >= 0.")
    return numbers


def _per_step(name: str, numbers: PerStep, steps: int) -> Tensor:
    numbers = _non_negative(name, numbers)
    if numbers.shape not in ((), (steps,)):
        raise ValueError(f"{name} has shape {tuple(numbers.shape)}; give one number, or one per radius ({steps}).")
    return numbers.expand(steps)
