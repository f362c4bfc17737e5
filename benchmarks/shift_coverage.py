"""How often `radius_from_shifts` covers a period of the wind series that it has not seen.

python -m benchmarks.shift_coverage

A period is covered if its own estimated shift from the past periods is within the radius. It is safe if the worst case
over the past hours is no higher than its mean revenue, for each of 21 commitments at once.
"""

from itertools import product

import numpy as np
import pandas as pd
import torch

import phidro
from phidro.bench.lookup import find_problem
from phidro.divergences import as_divergence
from phidro.study.shifts import group_counts, shifts

PAST = 19  # periods; the fewest from which 95% could be asked
BINS = 8


def trial(
    hours: pd.DataFrame, revenues: torch.Tensor, new: int, past: np.ndarray, divergence: str, level: float
) -> tuple:
    known, coming = (np.array(hours["period"].isin(each)) for each in (past, [new]))
    radius = phidro.radius_from_shifts(hours[known], "period", divergence, level, BINS)
    counts = group_counts(pd.concat([hours[known], hours[coming]]), "period", BINS)
    worst = phidro.worst_case(revenues[:, known], divergence, radius).value
    safe = (worst <= revenues[:, coming].mean(-1)).all().item()
    return radius, shifts(counts, as_divergence(divergence))[-1] <= radius, safe


if __name__ == "__main__":
    wind, random = find_problem("wind"), np.random.default_rng(0)
    power = torch.tensor([[row["power"]] for row in wind.series], dtype=torch.float64)
    revenues = wind.outcomes(torch.linspace(0, 1, 21, dtype=torch.float64)[:, None], power)
    print("| Period | Past periods | Divergence | Trials | Median radius | Covered | Safe |\n" + "|---" * 7 + "|")
    for (title, length), in_order, divergence in product(
        {"Day": 24, "Week": 168}.items(), (False, True), ("chi2", "tv")
    ):
        hours, count = (
            pd.DataFrame({"power": power[:, 0], "period": np.arange(len(power)) // length}),
            len(power) // length,
        )
        trials = []
        for new in range(PAST, count) if in_order else np.resize(np.arange(count), max(count, 4 * 52)):
            past = (
                np.arange(new - PAST, new) if in_order else random.choice(np.delete(np.arange(count), new), PAST, False)
            )
            trials.append(trial(hours, revenues, new, past, divergence, 0.9))
        radii, covered, safe = np.array(trials).T
        figures = f"{len(trials)} | {np.median(radii):.2g} | {covered.mean():.0%} | {safe.mean():.0%}"
        print(f"| {title} | {'The latest' if in_order else 'At random'} | `{divergence}` | {figures} |")
