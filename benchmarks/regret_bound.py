"""Plot the paper's regret bound over the measured regret, on functions of known RKHS norm.

The theorem needs a GP whose prior and noise are fixed in the units of f. ``Optimizer`` standardises the outcomes
anew at each step, which breaks that, so this script maximises ``RobustUpperConfidenceBound`` itself, over a grid.

    python -m benchmarks.regret_bound [FIGURE.png]
"""

import sys
from pathlib import Path

import torch
from botorch.models import SingleTaskGP
from botorch.settings import validate_input_scaling
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from matplotlib.figure import Figure
from torch import Tensor

from phidro import PaperSchedule, PhiBall, RobustUpperConfidenceBound, theory
from phidro.divergences import as_divergence
from phidro.study.method import most_uncertain

STEPS, FUNCTIONS, CENTRES = 300, 5, 30
RKHS_NORM, LENGTHSCALE, NOISE_VARIANCE, DELTA = 2.0, 0.25, 0.02**2, 0.05
DIVERGENCES = {"chi2": "χ²", "tv": "Total variation", "kl": "Kullback-Leibler"}
DECISIONS, CONTEXTS = (torch.linspace(0, 1, n, dtype=torch.float64) for n in (50, 30))
GRID = torch.cartesian_prod(DECISIONS, CONTEXTS)
KERNEL = RBFKernel().double().initialize(lengthscale=LENGTHSCALE).requires_grad_(False)


def rkhs_function(seed: int) -> Tensor:
    """Return f = sum_i a_i k(z_i, .) on decisions x contexts, scaled so that its norm, sqrt(a' K a), is RKHS_NORM."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.rand(CENTRES, 2, dtype=torch.float64, generator=generator)
    a = torch.randn(CENTRES, dtype=torch.float64, generator=generator)
    a *= RKHS_NORM / (a @ KERNEL(centres).to_dense() @ a).sqrt()
    return (KERNEL(GRID, centres).to_dense() @ a).view(len(DECISIONS), len(CONTEXTS))


def known_gp(points: Tensor, outcomes: Tensor) -> SingleTaskGP:
    noise = torch.full_like(outcomes, NOISE_VARIANCE)
    with validate_input_scaling(False):
        model = SingleTaskGP(
            points, outcomes, noise, covar_module=KERNEL, mean_module=ZeroMean(), outcome_transform=None
        )
    return model.eval()


def cumulative_regret(f: Tensor, divergence: str, radii: list[float], betas: Tensor, seed: int) -> Tensor:
    """Run the method, observing the most uncertain context. A step's regret is judged on that step's ball."""
    generator = torch.Generator().manual_seed(1000 + seed)
    noise = NOISE_VARIANCE**0.5 * torch.randn(len(radii), dtype=torch.float64, generator=generator)
    observed: list[int] = []
    regrets, x, c = [], 0, 0  # under the prior all points tie
    for radius, beta in zip(radii, betas.tolist(), strict=True):
        ball = PhiBall(CONTEXTS[:, None], divergence, radius)
        if observed:
            model = known_gp(GRID[observed], (f.flatten()[observed] + noise[: len(observed)])[:, None])
            x = int(RobustUpperConfidenceBound(model, ball, beta)(DECISIONS[:, None, None]).argmax())
            c = int(most_uncertain(model, ball, DECISIONS[x, None]).argmax())
        observed.append(x * len(CONTEXTS) + c)
        robust = ball.worst_case(f).value
        regrets.append(robust.max() - robust[x])
    return torch.stack(regrets).cumsum(0)


def main(path: Path, steps: int = STEPS, n_functions: int = FUNCTIONS) -> dict[str, tuple[Tensor, Tensor]]:
    """Draw the figure, print a table, and return each divergence's bound and regrets."""
    functions = [rkhs_function(seed) for seed in range(n_functions)]
    sup_norm = max(f.abs().max().item() for f in functions)
    gains = theory.information_gain_bound(KERNEL(GRID).to_dense(), steps, NOISE_VARIANCE)
    betas = theory.confidence_beta(RKHS_NORM, gains, DELTA)
    t, results = torch.arange(1, steps + 1), {}
    print(f"T = {steps}: gamma <= {gains[-1]:.0f}, beta = {betas[-1]:.0f}, M = {sup_norm:.2f}\n")
    print("| Divergence | Bound | Its radius term | Regret, mean | Regret, largest |\n|---|---|---|---|---|")

    figure = Figure(figsize=(8, 3.1), layout="constrained")
    panels = figure.subplots(1, len(DIVERGENCES), sharey=True)
    for axes, (name, title) in zip(panels, DIVERGENCES.items(), strict=True):
        schedule, divergence = PaperSchedule(), as_divergence(name)
        radii = [schedule(divergence, step=step, samples=None, contexts=len(CONTEXTS)) for step in t.tolist()]
        given = {"information_gain": gains, "noise_variance": NOISE_VARIANCE, "sup_norm": sup_norm}
        bound, radius_term = (theory.regret_bound(name, radii, beta=beta, **given) for beta in (betas, 0))
        regrets = torch.stack([cumulative_regret(f, name, radii, betas, seed) for seed, f in enumerate(functions)])
        results[name] = bound, regrets
        final = regrets[:, -1]
        print(f"| `{name}` | {bound[-1]:.0f} | {radius_term[-1]:.0f} | {final.mean():.0f} | {final.max():.0f} |")

        axes.loglog(t, bound, color="#D55E00", label="Regret bound")
        axes.loglog(t, 2 * sup_norm * t, color="0.45", linestyle=":", label="Trivial bound, $2MT$")
        axes.loglog(t, regrets.mean(0), color="#0072B2", label=f"Measured, mean of {n_functions} functions")
        axes.loglog(t, regrets.T, color="#0072B2", alpha=0.3, linewidth=0.7)
        axes.set(title=title, xlabel="Step $T$", xlim=(1, steps), ylim=(0.1, 3 * bound[-1].item()))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Cumulative robust regret")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=200)
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "figures" / "regret_bound.png")
