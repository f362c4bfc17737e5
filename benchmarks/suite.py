"""Score the folders that `suite_play.py` wrote, by the runner's own truths, and print Markdown tables.

    python benchmarks/suite_play.py suite results/now 0 64
    PYTHONPATH=CHECKOUT_OF_c97a017 python benchmarks/suite_play.py suite results/release 0 6
    python -m benchmarks.suite report results/now results/release

    python benchmarks/suite_play.py suite_tuning results/base 100 16    # and again for each variant of the code
    python -m benchmarks.suite compare results/base results/variant ...

Scores are in units of a random decision's regret. With several goals, an interval is for the first, and is scored in
that outcome's own units. A ratio is the geometric mean, over problems and users, of the ratio of the means over seeds.
Each mean regret and Winkler's score is floored at a thousandth, and each pinball loss at 0.05 of that. A regret is
within `possible_gain` if it is at most the larger of the gain and that floor. Intervals and gains are judged half way
and at the end. Standard errors are over seeds, by the delta method, and are paired where two folders share a seed.

A leader was best if it meets the limits and stands for the true optimum. On a table it must be the optimum. Otherwise
no other leader may be nearer to the optimum, by the largest difference in any parameter. Only five leaders are kept,
so they share out the ground of any others.

Each folder keeps its scores in `cache/`, and the first folder keeps the truths. A change to the scoring renews both.
"""

import argparse
import json
import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phidro.bench import fingerprint, load_config
from phidro.bench.environment import Truth, environment_of
from phidro.bench.lookup import find_problem
from phidro.bench.measured import MEASURED
from phidro.bench.problems import as_columns
from phidro.bench.tables import as_markdown
from phidro.files import replace_file
from phidro.plots import COLOURS
from phidro.space import Space

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[1]
SOURCES = [ROOT / "phidro" / "bench" / f"{name}.py" for name in ("environment", "landscapes", "optimum", "problems")]
CONFIGS = {entry.name: config for config in map(load_config, ["suite", "suite_tuning"]) for entry in config.problems}
USERS = ["outcomes", "answer"]
CELL, RUN = ["problem", "user"], ["problem", "user", "seed"]
FLOOR, SURE = 1e-3, 0.95
FLOORS = {"cumulative": FLOOR, "final": FLOOR, "winkler": FLOOR, "pinball": (1 - SURE) * FLOOR}
FAMILIES = {
    "GP draws": ["draw", "gentle"],
    "noise": [],  # any landscape with noise of 0.2 or more
    "peaks": ["peaks"],
    "kinks": ["kink"],
    "cliffs": ["cliff"],
    "edge": ["edge"],
    "skewed": ["rare_highs", "rare_lows"],
    "limits": ["limit", "two_limits", "steep_limit"],
    "goals": ["two_goals", "three_goals", "goals_and_limit"],
    "tables": list(MEASURED),
}
ALL, PLAIN = f"user in {USERS}", "family not in ['limits', 'goals']"  # queries of the runs


class Scores(NamedTuple):
    runs: pd.DataFrame  # a row for each problem, user and seed
    claims: pd.DataFrame  # a row for each stated chance: its figure, the chance, and whether it came true


def family_of(problem: str) -> str:
    if CONFIGS[problem].of(problem).noise >= 0.2:
        return "noise"
    return next(family for family, names in FAMILIES.items() if {problem, problem.rpartition("_")[0]} & set(names))


def cached(folder: Path, name: str, compute: Callable[[], T], *inputs: Path) -> T:
    """Return what was computed from some files by this very code, or compute it and keep it."""
    path = folder / "cache" / f"{name}.{fingerprint.of_files([*SOURCES, *inputs])}.pickle"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        replace_file(path, pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


@cache
def truth_of(problem: str, folder: Path) -> Truth:
    truth = environment_of(find_problem(problem), CONFIGS[problem]).truth([])

    def found() -> dict:
        truth.random_regret  # noqa: B018
        return {name: value for name, value in vars(truth).items() if name not in {f.name for f in fields(truth)}}

    vars(truth).update(cached(folder, problem, found))
    return truth


def were_best(truth: Truth, leaders: list[dict]) -> np.ndarray:
    if math.isfinite(Space(truth.problem.parameters).size):
        return (truth.optimum - truth.values(leaders)).numpy() <= 1e-9 * truth.random_regret
    distances = abs(as_columns(truth.problem.parameters, leaders).numpy() - truth.peaks[0]).max(1)
    return (np.arange(len(leaders)) == distances.argmin()) & truth.worst_cases(leaders)[1].numpy()


def claims_of(truth: Truth, choices: list[dict]) -> list[tuple[str, float, bool]]:
    """Return the chances that some advice states. That of meeting the limits counts only where there are limits."""
    problem, claims = truth.problem, []
    if problem.n_goals == 1:
        decisions, best, feasible = map(list, zip(*choices[0]["leaders"], strict=True))
        claims += [("probability_best", *pair) for pair in zip(best, were_best(truth, decisions), strict=True)]
    else:
        decisions, feasible = ([each[key] for each in choices] for key in ("parameters", "probability_feasible"))
    if len(problem.objectives) > problem.n_goals:
        met = truth.worst_cases(decisions)[1].tolist()
        claims += [("probability_feasible", *pair) for pair in zip(feasible, met, strict=True)]
    return claims


def calibration_of(truth: Truth, choices: list[dict]) -> dict[str, float]:
    """Return the scores of the intervals and of the possible gain in some advice."""
    values = truth.worst_cases([each["parameters"] for each in choices])[0][:, 0].numpy()
    low, high = np.array([each["interval"] for each in choices]).T
    miss, unit = np.maximum(low - values, values - high).clip(min=0), truth.random_regret
    scores = {"held": (miss == 0).mean(), "winkler": (high - low + 2 / (1 - SURE) * miss).mean()}
    if truth.problem.n_goals > 1:
        return scores
    scores |= {"winkler": scores["winkler"] / unit, "stated": float(choices[0]["possible_gain"] is not None)}
    if scores["stated"]:
        regret, gain = max(truth.optimum - values[0], 0) / unit, choices[0]["possible_gain"] / unit
        scores["within"] = float(regret <= max(gain, FLOOR))
        scores["pinball"] = max(SURE * (regret - gain), (1 - SURE) * (gain - regret))
    return scores


def scores_of_file(path: Path, truths: Path) -> tuple[list[dict], list[tuple]]:
    problem, user, *_ = path.name.split(".")
    truth, rows, claims = truth_of(problem, truths), [], []
    for run in json.loads(path.read_text()):
        answers = [*([each] for each in run["decisions"]), [each["parameters"] for each in run["advice"][-1]]]
        regrets = (truth.optimum - truth.worth(answers).numpy()) / truth.random_regret
        if regrets.min() < -FLOOR:
            sys.exit(f"Seed {run['seed']} in {path} beats the optimum by {-regrets.min():.2g}; improve its search.")
        row = {"problem": problem, "user": user, "seed": run["seed"], "family": family_of(problem)}
        row |= {"cumulative": regrets[:-1].clip(min=0).mean(), "final": max(regrets[-1], 0)}
        rows.append(row | pd.DataFrame([calibration_of(truth, each) for each in run["advice"]]).mean().to_dict())
        claims += [claim for each in run["advice"] for claim in claims_of(truth, each)]
    return rows, claims


def scores_of(folder: Path, truths: Path) -> Scores:
    rows, claims = [], []
    for path in sorted(folder.glob("*.*.*.json")):
        more = cached(folder, path.stem, lambda path=path: scores_of_file(path, truths), path, Path(__file__))
        rows, claims = rows + more[0], claims + more[1]
    if not rows:
        sys.exit(f"{folder} holds nothing that suite_play.py wrote.")
    runs = pd.DataFrame(rows, columns=[*RUN, "family", *FLOORS, "held", "stated", "within"]).drop_duplicates(RUN)
    return Scores(runs, pd.DataFrame(claims, columns=["figure", "chance", "true"]))


@dataclass(frozen=True)
class Estimate:
    """A figure, and each run's part in its error."""

    value: float
    parts: pd.Series

    @classmethod
    def mean(cls, runs: pd.DataFrame, measure: str, floor: float | None = None) -> Self:
        """Return the mean over problems and users of the mean over seeds or, with a floor, of its logarithm."""
        values = runs.set_index(RUN)[measure].dropna()
        cells = values.groupby(CELL)
        means, n = cells.transform("mean"), cells.transform("size")
        parts = (values - means) / np.sqrt(n * (n - 1)) / cells.ngroups
        if floor is None:
            return cls(cells.mean().mean(), parts)
        return cls(np.log(cells.mean().clip(lower=floor)).mean(), parts / means.clip(lower=floor))

    def log(self) -> Self:
        return type(self)(np.log(self.value), self.parts / self.value)

    def __sub__(self, other: Self) -> Self:
        runs = self.parts.index.union(other.parts.index)
        ours, theirs = (each.parts.reindex(runs, fill_value=0) for each in (self, other))
        return type(self)(self.value - other.value, ours - theirs)

    @property
    def error(self) -> float:
        """The two users of a seed share its initial design. One seed alone gives no error."""
        if self.parts.isna().any():
            return np.nan
        return np.sqrt(self.parts.groupby(["problem", "seed"]).sum().pow(2).sum())


def shared(first: pd.DataFrame, second: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    both = first[keys].merge(second[keys]).drop_duplicates()
    return first.merge(both), second.merge(both)


def log_ratio(now: pd.DataFrame, base: pd.DataFrame, measure: str, arithmetic: bool = False) -> Estimate:
    sides = shared(now.dropna(subset=measure), base.dropna(subset=measure), CELL)
    first, second = (Estimate.mean(runs, measure, None if arithmetic else FLOORS[measure]) for runs in sides)
    return first.log() - second.log() if arithmetic else first - second


def ratio(now: pd.DataFrame, base: pd.DataFrame, measure: str, where: str = ALL, arithmetic: bool = False) -> str:
    found = log_ratio(now.query(where), base.query(where), measure, arithmetic)
    return written(np.exp(found.value), np.exp(found.value) * found.error, ".2f")


def share(runs: pd.DataFrame, measure: str, where: str = ALL) -> str:
    found = Estimate.mean(runs.query(where), measure)
    return written(found.value, found.error, ".1%")


def written(value: float, error: float, form: str) -> str:
    return "" if np.isnan(value) else f"{value:{form}}" + ("" if np.isnan(error) else f" ± {error:{form}}")


def show(title: str, rows: list[dict[str, str]]) -> None:
    print(f"## {title}\n\n{as_markdown(pd.DataFrame(rows)) if rows else 'None.'}")


def regret_rows(now: pd.DataFrame, release: pd.DataFrame) -> list[dict[str, str]]:
    rows = [
        ("Cumulative regret, one goal", "outcomes", "cumulative", PLAIN),
        ("Cumulative regret with limits", "outcomes", "cumulative", "family == 'limits'"),
        *(("Final regret, one goal", user, "final", PLAIN) for user in USERS),
        *(("Final regret with limits", user, "final", "family == 'limits'") for user in USERS),
        *(("Lost hypervolume", user, "final", "family == 'goals'") for user in USERS),
    ]
    # The mean of a few skewed regrets is usually too low. Groups of as many seeds as the release has share that bias.
    size = release["seed"].nunique()
    groups = [group for _, group in now.groupby(now["seed"] // size) if group["seed"].nunique() == size]

    def row(name: str, user: str, measure: str, where: str) -> dict[str, str]:
        where = f"{where} and user == '{user}'"
        logs = [log_ratio(group.query(where), release.query(where), measure, False).value for group in groups]
        alike = {f"In groups of {size} seeds": f"{np.exp(np.mean(logs)):.2f}"}
        return {"Measure": name, "User": user, "Ratio": ratio(now, release, measure, where)} | alike

    return [row(*each) for each in rows]


def calibration_rows(now: pd.DataFrame, release: pd.DataFrame) -> list[dict[str, str]]:
    users = {user: f"user == '{user}'" for user in USERS} | {"both": ALL}
    rows = []
    for name, measure in [("Winkler's score", "winkler"), ("Pinball loss", "pinball")]:
        for mean, arithmetic in [("geometric", False), ("arithmetic", True)]:
            ratios = {user: ratio(now, release, measure, where, arithmetic) for user, where in users.items()}
            rows.append({"Measure": f"{name}, {mean} means"} | ratios | {"Release, both": "1"})
    for name, measure, families in [
        ("95% intervals that hold", "held", FAMILIES),
        ("Regret within `possible_gain`", "within", FAMILIES),
        ("Advice that states a gain", "stated", {}),
    ]:
        for label, among in [(name, list(FAMILIES)), *((f"… {family}", [family]) for family in families)]:
            ours, theirs = (runs[runs["family"].isin(among)] for runs in (now, release))
            if ours[measure].notna().any():
                shares = {user: share(ours, measure, where) for user, where in users.items()}
                rows.append({"Measure": label} | shares | {"Release, both": share(theirs, measure)})
    return rows


def problem_row(now: pd.DataFrame, release: pd.DataFrame) -> dict[str, str]:
    return {
        "Problem": now["problem"].iloc[0],
        "Seeds": f"{now['seed'].nunique()}; {release['seed'].nunique()}",
        "Cumulative, outcomes": ratio(now, release, "cumulative", "user == 'outcomes' and family != 'goals'"),
        **{f"Final, {user}": ratio(now, release, "final", f"user == '{user}'") for user in USERS},
        "Winkler": ratio(now, release, "winkler"),
        "Pinball": ratio(now, release, "pinball"),
        "Intervals held": share(now, "held"),
        "Within the gain": share(now, "within"),
    }


def worse_rows(now: pd.DataFrame, release: pd.DataFrame) -> list[dict[str, str]]:
    """Each user is judged by the regrets that have a target for it, and by its figures. One seed has no error."""
    rows = []
    for (problem, user), ours in now.groupby(CELL):
        family = family_of(problem)
        regrets = ["cumulative"] * (user == "outcomes" and family != "goals")
        regrets += ["final"] * (user == "answer" or family in ("limits", "goals"))
        for measure in [*regrets, "winkler", "pinball"]:
            found = log_ratio(ours, release, measure)
            if found.value - 2 * np.nan_to_num(found.error) > np.log(1.5):
                rows.append(
                    {"Problem": problem, "User": user, "Measure": measure, "Ratio": ratio(ours, release, measure)}
                )
    return rows


def draw_reliability(diagram: Axes, counts: Axes, claims: pd.DataFrame, place: int, label: str) -> None:
    """Draw tenths of the stated chance, with Wilson's 95% intervals. These take a run's claims as independent."""
    bins = claims.groupby((10 * claims["chance"]).astype(int).clip(0, 9))
    stated, hits, n = bins["chance"].mean(), bins["true"].sum(), bins.size()
    ends = [scipy.stats.binomtest(*each).proportion_ci(method="wilson") for each in zip(hits, n, strict=True)]
    errors = abs(np.reshape(ends, (-1, 2)).T - (hits / n).to_numpy(float))
    style = {"color": COLOURS[place], "marker": "os"[place], "markersize": 4, "capsize": 2, "zorder": 3 - place}
    diagram.errorbar(stated, hits / n, errors, label=label, **style)
    bars = counts.bar((n.index + 0.3 + 0.4 * place) / 10, n, 0.04, color=COLOURS[place], log=True)
    counts.bar_label(bars, fmt="%d", fontsize=6, rotation=90, padding=2)


def reliability(claims: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, height_ratios=[3, 1]).T
    events = {"probability_best": "were best", "probability_feasible": "met the limits"}
    for (diagram, counts), (name, event) in zip(panels, events.items(), strict=True):
        diagram.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
        for place, (label, table) in enumerate(claims.items()):
            draw_reliability(diagram, counts, table[table["figure"] == name], place, label)
        diagram.set(title=name, ylabel=f"Share that {event}")
        counts.set(xlabel="Stated chance", ylabel="Decisions", ylim=(1, 30 * counts.get_ylim()[1]))
        for axes in (diagram, counts):
            axes.spines[["top", "right"]].set_visible(False)
    panels[0, 0].legend(frameon=False, loc="upper left")
    return figure


def report(now: Path, release: Path, figure: Path) -> None:
    """Print the suite's targets and its problems, and draw the reliability diagrams."""
    scores = {"Today": scores_of(now, now), "Release": scores_of(release, now)}
    ours, theirs = shared(*(each.runs for each in scores.values()), CELL)
    show(f"Regret over the release's, on {ours['problem'].nunique()} problems", regret_rows(ours, theirs))
    show("Calibration, by user", calibration_rows(ours, theirs))
    problems = (name for name in CONFIGS if name in set(ours["problem"]))
    show("By problem", [problem_row(*(runs[runs["problem"] == name] for runs in (ours, theirs))) for name in problems])
    show("Worse than the release by more than half, beyond two standard errors", worse_rows(ours, theirs))
    reliability({label: each.claims for label, each in scores.items()}).savefig(figure, dpi=150)


def compare(base: Path, folders: list[Path]) -> None:
    """Print each folder's ratios to the base, on the runs that both have, and its coverages there."""
    rows, every = [], scores_of(base, base).runs
    for folder in [base, *folders]:
        ours, theirs = shared(scores_of(folder, base).runs, every, RUN)
        ratios = {
            "Cumulative": ("cumulative", f"user == 'outcomes' and {PLAIN}"),
            "Cumulative, limits": ("cumulative", "user == 'outcomes' and family == 'limits'"),
            "Final": ("final", f"user == 'answer' and {PLAIN} and family != 'tables'"),
            "Final, tables": ("final", "user == 'answer' and family == 'tables'"),
            "Final, limits": ("final", "family == 'limits'"),
            "Final, goals": ("final", "family == 'goals'"),
            "Winkler": ("winkler",),
            "Pinball": ("pinball",),
        }
        row = {"Folder": folder.name, "Runs": str(len(ours))}
        row |= {name: ratio(ours, theirs, *arguments) for name, arguments in ratios.items()}
        rows.append(row | {"Intervals held": share(ours, "held"), "Within the gain": share(ours, "within")})
    show(f"Ratios to {base.name}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (reporting := commands.add_parser("report", help=report.__doc__)).set_defaults(command=report)
    reporting.add_argument("now", type=Path)
    reporting.add_argument("release", type=Path)
    reporting.add_argument("--figure", type=Path, default=ROOT / "docs" / "figures" / "reliability.png")
    (comparing := commands.add_parser("compare", help=compare.__doc__)).set_defaults(command=compare)
    comparing.add_argument("base", type=Path)
    comparing.add_argument("folders", type=Path, nargs="+")
    given = vars(parser.parse_args())
    given.pop("command")(**given)
