"""Design estimates beside the truth: python -m benchmarks.design_accuracy tables|coverage|optima|simulator."""

import math
import sys
import time
from functools import partial
from statistics import median

import torch
from torch.distributions import Categorical

from phidro import design
from tests.design.problems import PROBLEMS, REFERENCE, linear, linear_worst_case, standard_normal, tensor


def tables():
    print("| Problem | Designs | Worst gain error | Median seconds | Most seconds | Worst variance error |")
    for name, table in REFERENCE["static"].items():
        errors, seconds, variance_errors = [], [], []
        for seed, row in enumerate(table["values"]):
            started = time.perf_counter()
            gain = design.expected_information_gain(*PROBLEMS[name], tensor(row["design"]), seed=seed)
            seconds.append(time.perf_counter() - started)
            errors.append(abs(gain.value - row["eig"]))
            if "expected_posterior_variance" in row:
                truth = tensor(row["expected_posterior_variance"])
                value = design.expected_posterior_variance(*PROBLEMS[name], tensor(row["design"]), seed=seed).value
                variance_errors.append((value.sum_to_size(truth.shape) / truth - 1).abs().max())
        times = f"{median(seconds):.2f} | {max(seconds):.2f}"
        print(f"| {name} | {len(errors)} | {max(errors):.4f} | {times} | {max(variance_errors):.1%} |", flush=True)

    errors = []
    for table in REFERENCE["robust_discrete"].values():
        model = (
            Categorical(tensor(table["prior"])),
            lambda theta, _, t=table: Categorical(tensor(t["rows"])[theta[..., 0]]),
        )
        for row in table["values"]:
            errors.append(design.worst_case_expected_gain(*model, tensor([0]), "kl", row["eps"]).value - row["affine"])
    for row in REFERENCE["robust_death_process"]:
        gain = design.worst_case_expected_gain(*PROBLEMS["death_process_dad"], tensor(row["design"]), "kl", row["eps"])
        errors.append(gain.value - row["affine"])
    print(f"Worst-case expected gain: {len(errors)} entries, worst error {torch.stack(errors).abs().max():.4f}")


def simulator():
    print("| Problem | True gain | Bound | Seconds |")
    for name, table in REFERENCE["static"].items():
        (prior, likelihood), row = PROBLEMS[name], max(table["values"], key=lambda row: row["eig"])
        hidden, started = design.Simulator(lambda *both, f=likelihood: f(*both).sample()), time.perf_counter()
        bound = design.expected_information_gain(prior, hidden, tensor(row["design"]))
        seconds = time.perf_counter() - started
        print(f"| {name} | {row['eig']:.3f} | {bound.value:.3f} ± {bound.stderr:.3f} | {seconds:.1f} |", flush=True)


def coverage():
    def tabulated(name, index, column="eig"):
        row = REFERENCE["static"][name]["values"][index]
        criterion = design.expected_information_gain if column == "eig" else design.expected_posterior_variance
        return (
            f"{name} {row['design']} {column}",
            partial(criterion, *PROBLEMS[name], tensor(row["design"])),
            row[column],
        )

    gaussian = standard_normal(1), linear
    cases = [
        *(tabulated(name, 2) for name in REFERENCE["static"] if name != "ab_test"),
        tabulated("pharmacokinetic", 8, "expected_posterior_variance"),
        (
            "linear, robust",
            partial(design.worst_case_expected_gain, *gaussian, tensor([1]), "kl", 0.1),
            linear_worst_case(1, 0.1),
        ),
        ("linear, 6.9 nats", partial(design.expected_information_gain, *gaussian, tensor([1000])), math.log1p(1e6) / 2),
    ]
    for name, run, truth in cases:
        estimates = [run(seed=seed) for seed in range(100)]
        z = torch.stack([(estimate.value - tensor(truth)) / estimate.stderr for estimate in estimates])
        within = [f"{(z.abs() < k).double().mean():.0%}" for k in (2, 3)]
        print(f"{name}: within 2 and 3 standard errors {within}, mean z {z.mean():.2f}", flush=True)


def optima():
    robust = partial(design.worst_case_expected_gain, divergence="kl", radius=0.1)
    cases = [
        ("huan_marzouk_2", [0, 0], [1, 1], design.expected_information_gain, [0.2, 1]),
        ("death_process_dad", [0.01], [10], design.expected_information_gain, [1.276]),
        ("death_process_dad", [0.01], [10], design.expected_posterior_variance, [0.834]),
        ("death_process_dad", [0.01], [10], robust, [1.162]),
        ("death_process_markov", [0.01, 0.01], [10, 10], design.expected_information_gain, [0.544, 2.134]),
        ("psychometric_1p", [0], [14], design.expected_information_gain, [7]),
        ("pharmacokinetic", [0], [24], design.expected_information_gain, [17]),
    ]
    for name, lower, upper, criterion, truth in cases:
        search = partial(design.optimize_design, *PROBLEMS[name], tensor([lower, upper]), criterion=criterion)
        found = torch.stack([search(seed=seed).design.sort().values for seed in range(10)])
        print(f"{name} {truth}: furthest of 10 seeds {(found - tensor(truth)).abs().max():.3f} away", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"tables": tables, "simulator": simulator, "coverage": coverage, "optima": optima}[sys.argv[1]]()
