"""How often the 95% radius rules cover, by simulation, and the sample size from which each is accepted.

The draws are independent of those by which the rules decide. Each rule is measured on the truth that it checks itself
on, on an easier one and on a harder one.

    python -m benchmarks.radius_coverage
"""

import numpy as np
import torch

from phidro import CoverDistribution
from phidro.ambiguity import coverage
from phidro.divergences import as_divergence

LEVEL, CONTEXTS, TRIALS, SEED = 0.95, 30, 20_000, 1
SMOOTH = ["chi2", "kl", "hellinger", "reverse_kl", "neyman_chi2"]
VALUES: dict[str, coverage.Sampler] = {
    "normal": lambda generator, shape: generator.standard_normal(shape),
    "long tail": coverage.long_bad_tail,
    "rare loss": lambda generator, shape: 0.01 - (generator.random(shape) < 0.01),
}
_ZIPF = 1 / np.arange(1, CONTEXTS + 1) ** 2
PROBABILITIES = {
    "equal": np.full(CONTEXTS, 1 / CONTEXTS),
    "uneven": coverage.uneven_contexts(CONTEXTS),
    "1/i²": _ZIPF / _ZIPF.sum(),
}


def value_covered(name: str, samples: int, truth: str) -> float:
    divergence = as_divergence(name)
    radius = coverage.value_radius(divergence, samples, LEVEL)
    return coverage.value_coverage(divergence, radius, samples, VALUES[truth], TRIALS, SEED)


def distribution_covered(name: str, samples: int, truth: str) -> float:
    divergence = as_divergence(name)
    if name == "tv":
        radius = CoverDistribution(LEVEL)(divergence, step=1, samples=samples, contexts=CONTEXTS)
    else:
        radius = coverage.distribution_radius(divergence, samples, CONTEXTS, LEVEL)
    return coverage.distribution_coverage(divergence, radius, samples, PROBABILITIES[truth], TRIALS, SEED)


def main() -> None:
    for_value = {name: coverage.samples_to_cover_value(as_divergence(name), LEVEL) for name in SMOOTH}
    for_distribution = {
        name: coverage.samples_to_cover_distribution(as_divergence(name), CONTEXTS, LEVEL) for name in SMOOTH
    }
    for rule, covered, truths, accepted in [
        ("value", value_covered, [*VALUES], for_value),
        ("distribution", distribution_covered, [*PROBABILITIES], for_distribution | {"tv": 1}),
    ]:
        print(
            f"\n{rule}:{LEVEL}, percent covered\n\n| Divergence | Samples | {' | '.join(truths)} |\n" + "|---" * 5 + "|"
        )
        for name, least in accepted.items():
            for n, label in [(5, "5"), (100, "100"), (least, f"{least:,}, the least accepted")]:
                shares = " | ".join(f"{100 * covered(name, n, truth):.1f}" for truth in truths)
                print(f"| {f'`{name}`' * (label == '5')} | {label} | {shares} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
