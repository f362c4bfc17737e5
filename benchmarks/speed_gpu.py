"""A GPU beside one CPU thread, at growing sizes. Each case prepares its work for a size and a device."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from torch import Tensor
from torch.distributions import Independent, Normal

import phidro
from benchmarks.timing import example_gp, example_study, seconds, uniform, with_gradient

Work = Callable[[], Tensor]
BUDGET = 360.0  # seconds, after which no more cases start. The slowest takes about a minute on a CPU.


def solver(device: str, rows: int) -> Work:
    values = uniform(rows, 256, device=device)
    return lambda: phidro.worst_case(values, "chi2", 0.3).value


def ask(device: str, rows: int, contexts: int, chosen: bool = False) -> Work:
    def work() -> Tensor:
        return torch.tensor([*example_study(rows, contexts, choose_context=chosen, device=device).ask()[0].values()])

    return work


def lockstep(device: str, studies: int) -> Work:
    """The studies have the same rows and their own seeds. Each call forgets their fits."""
    optimizers = [example_study(50, 30, seed=seed, device=device) for seed in range(studies)]

    def work() -> Tensor:
        for each in optimizers:
            each.state().fits.clear()
        return torch.tensor([[*row.values()] for [row] in phidro.ask_each(optimizers)])

    return work


def ascent(device: str, rows: int, contexts: int) -> Work:
    dual = phidro.DualUpperConfidenceBound(example_gp(rows, device=device), _ball(contexts, device))
    return lambda: phidro.optimize_dual_acqf(dual, [[0.0] * 3, [1.0] * 3])[1]


def improvement(device: str, rows: int, contexts: int) -> Work:
    model, X = example_gp(rows, device=device), uniform(64, 1, 3, seed=3, device=device)
    robust, baseline = phidro.RobustModel(model, _ball(contexts, device)), model.train_inputs[0][:, :3]
    return lambda: with_gradient(qLogNoisyExpectedImprovement(robust, baseline), X)[0].exp()


def design(device: str, designs: int) -> Work:
    prior, points = Normal(torch.zeros(2, dtype=torch.float64, device=device), 1.0), uniform(designs, 2, device=device)
    samples = phidro.design.Samples(outer=256, inner=1024, replicates=8)

    def likelihood(theta: Tensor, design: Tensor) -> Independent:
        return Independent(Normal((theta * design).sin(), 0.3), 1)

    return lambda: phidro.design.expected_information_gain(prior, likelihood, points, samples=samples).value


def _ball(contexts: int, device: str) -> phidro.PhiBall:
    return phidro.PhiBall(uniform(contexts, 1, device=device), "chi2", 0.5)


STUDIES = [{"rows": 50, "contexts": 256}, {"rows": 400, "contexts": 1024}, {"rows": 2000, "contexts": 4096}]
CASES: dict[str, tuple[Callable[..., Work], list[dict[str, int]]]] = {
    "`worst_case` of 256 contexts": (solver, [{"rows": 10**power} for power in (2, 4, 6)]),
    "`ask`, with its fit": (ask, STUDIES),
    "`ask` with a look-ahead": (partial(ask, chosen=True), STUDIES),
    "`ask_each`, with its fits": (lockstep, [{"studies": studies} for studies in (4, 64, 1024)]),
    "The joint ascent": (ascent, STUDIES),
    "qLogNEI, built and evaluated": (improvement, [{"rows": 20, "contexts": 16}, {"rows": 100, "contexts": 512}]),
    "Information gain": (design, [{"designs": 2}, {"designs": 512}]),
}


def compare(prepare: Callable[..., Work], size: dict[str, int], device: str) -> tuple[float, float, float]:
    """Return the seconds on the device and on the CPU, and the largest difference of their answers."""
    times, answers = [], []
    for where in (device, "cpu"):
        work, started = prepare(where, **size), time.perf_counter()

        def seeded(work: Work = work) -> Tensor:
            torch.manual_seed(0)
            return work().cpu()

        answers.append(seeded())
        once = time.perf_counter() - started  # on the CPU, a slow call has no warm-up to speak of
        times.append(once if where == "cpu" and once > 3 else seconds(work, 1 if once > 1 else 3, where)[0])
    return *times, (answers[0] - answers[1]).abs().max().item()


def report(device: str, out: Path, sizes: int = 3) -> None:
    """Print a row for each case and size, small ones first, and keep the table so far in a file."""
    name = torch.cuda.get_device_name() if device == "cuda" else device
    header = "| Work | Size | GPU, ms | CPU, ms | Speed-up | Largest difference |\n" + "|---" * 6 + "|"
    lines, started = {(-1, 0): f"{name} beside one CPU thread, torch {torch.__version__}\n\n{header}"}, time.monotonic()
    out.parent.mkdir(parents=True, exist_ok=True)
    for level in range(sizes):
        for place, (title, (prepare, its_sizes)) in enumerate(CASES.items()):
            for size in its_sizes[level : level + 1]:
                figures = "out of time | | |"
                if time.monotonic() - started < BUDGET:
                    gpu, cpu, difference = compare(prepare, size, device)
                    figures = f"{1e3 * gpu:,.1f} | {1e3 * cpu:,.1f} | {cpu / gpu:.1f} | {difference:.0e}"
                lines[place, level] = f"| {title} | {', '.join(f'{n:,} {k}' for k, n in size.items())} | {figures} |"
                print(lines[place, level], flush=True)
                out.write_text("".join(f"{lines[key]}\n" for key in sorted(lines)), encoding="utf-8")
    print(f"\nThe table is in {out}")
