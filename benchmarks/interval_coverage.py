"""How often the 95% interval of a recommendation holds its true worst case, also with a user's model, and in 0.1.0.

    git worktree add ../phidro-0.1.0 724fb97
    python -m benchmarks.interval_coverage results/intervals

Each finished study is saved in that folder, so the command resumes. Winkler's interval score is the width plus 40
times the distance by which the truth lies outside: lower is better, and width alone cannot lower it.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from botorch.models import SingleTaskGP

import phidro
from phidro import Categorical, Method, Optimizer, Real

ROOT = Path(__file__).resolve().parents[1]
OWN = {  # these leave out the campaigns
    "own fit": Method(fit=lambda model: Method().fit(model)),
    "own model": Method(model=lambda inputs, outcomes, d_x: SingleTaskGP(inputs, outcomes)),
}
CHECKOUTS = dict.fromkeys(["now", *OWN], ROOT) | {"0.1.0": ROOT.parent / "phidro-0.1.0"}
SEEDS, RADIUS = range(20), 0.5
_HOST = "https://raw.githubusercontent.com"
_DEEBO = f"{_HOST}/doyle-lab-ucla/ochem-data/e739f4d4d2002218fd225de5e8b2e6c235cabd6b/deebo"
TABLES = {  # the address, its hash, the decision's columns and the context's
    "Suzuki": (
        f"{_HOST}/b-shields/edbo/9b41eac3f6d9e520547702fd5b0c7ef6441625a4/experiments/data/suzuki/experiment_index.csv",
        "cc1abd59e4f5f8f87721155bbdde7c6dcf95ff14d66484ca9e71c17c001c9768",
        ["Ligand_SMILES", "Base_SMILES", "Solvent_SMILES"],
        ["Electrophile_SMILES", "Nucleophile_SMILES"],
    ),
    "amination": (
        f"{_DEEBO}/cn-processed.csv",
        "ba39d92c438771570fcafc0ec67f41918e96a21906c13a67b62cabac8c2d04ec",
        ["base_name", "ligand_name", "additive_id"],
        ["substrate_id"],
    ),
    "deoxyfluorination": (
        f"{_DEEBO}/deoxyf.csv",
        "1c6b0f2401e2d945fc8f0fc0a905249eb2eb7e42fdc92782e85ab2cbb4c90e85",
        ["base_name", "fluoride_name"],
        ["substrate_name"],
    ),
    "borylation": (
        f"{_DEEBO}/nib-etoh.csv",
        "d5216a673eefbaacc4ae961f4ff6acb73dbc1c83e37d0548fa7eaf84bbe5607c",
        ["ligand_name"],
        ["electrophile_id"],
    ),
    "arylation": (
        f"{_DEEBO}/aryl-scope-ligand.csv",
        "c522309d47837fc8b01219d4a67672837608ae7ed08e1010305ffef1eb363f90",
        ["ligand_name"],
        ["electrophile_id", "nucleophile_id"],
    ),
    "amidation": (
        f"{_DEEBO}/amidation.csv",
        "e77f6a498387888eec63423265d6feb9d8b1ff9299b8afbc3bcc1218a7e5857a",
        ["base_name", "solvent_name", "activator_name"],
        ["nucleophile_id"],
    ),
}
FAMILIES = ["smooth", "heavy tails", "kink", "cliff", "noise by x", "noise by c"]
CASES = [*product(TABLES, [60, 150, "campaign"]), *product(FAMILIES, [20, 60, 200])]
Study = tuple[Optimizer, Callable[[dict], float]]  # with the true outcome of any row


@cache
def table(name: str) -> pd.DataFrame:
    import pooch  # only here, since the tests import this file

    url, digest, decision, context = TABLES[name]
    folder = os.environ.get("PHIDRO_DATA_DIR") or pooch.os_cache("phidro")
    return pd.read_csv(pooch.retrieve(url, digest, url.rpartition("/")[2], folder))[[*decision, *context, "yield"]]


def measured(name: str, rows: int | str, seed: int, method: Method | None = None) -> Study:
    """Random rows of a table, or a campaign of 100 that picks its contexts. Every context is equally likely."""
    data, (_, _, decision, context) = table(name), TABLES[name]
    kinds = [{column: Categorical(sorted(data[column].unique())) for column in side} for side in (decision, context)]
    reference, yields = data[context].drop_duplicates().to_dict("records"), data.set_index(decision + context)["yield"]
    options = {"choose_context": True, "n_initial": 10, "refit_every": 5} if rows == "campaign" else {}
    optimizer = Optimizer(*kinds, "yield", radius=RADIUS, reference=reference, seed=seed, method=method, **options)
    cells = yields.to_dict()

    def truth(row: dict) -> float:
        return cells[tuple(row[column] for column in decision + context)]

    if isinstance(rows, int):
        optimizer.tell(data.sample(rows, random_state=seed))
    for _ in range(100 * (rows == "campaign")):
        optimizer.tell([row | {"yield": truth(row)} for row in optimizer.ask()])
    return optimizer, truth


def synthetic(family: str, rows: int, seed: int, method: Method | None = None) -> Study:
    """Random points of a function of x, z and c whose peak in x moves with c. The reference is the observed c."""
    random = np.random.default_rng(seed)
    start, drift, best_z = random.uniform([0.2, 0.2, 0.2], [0.6, 0.5, 0.8])

    def truth(row: dict) -> float:
        x, peak = row["x"], start + drift * row["c"]
        shapes = {"kink": 3 * min(x, peak) - 1.2 * x, "cliff": x - (x > peak + 0.1)}
        return shapes.get(family, np.cos(3 * (x - peak)) + 0.3 * np.sin(4 * row["c"])) - (row["z"] - best_z) ** 2

    points = pd.DataFrame(random.random((3, rows)).T, columns=[*"xzc"])
    size = {
        "noise by x": 0.01 + 0.3 * np.exp(-(((points["x"] - start - drift / 2) / 0.15) ** 2)),
        "noise by c": 0.01 + 0.4 * points["c"] ** 4,
    }.get(family, 0.03)
    noise = 0.05 * random.standard_t(2, rows) if family == "heavy tails" else size * random.normal(size=rows)
    optimizer = Optimizer(
        dict.fromkeys("xz", Real(0, 1)), {"c": Real(0, 1)}, "y", radius=RADIUS, seed=seed, method=method
    )
    optimizer.tell(points.assign(y=points.apply(truth, axis=1) + noise))
    return optimizer, truth


def judge(optimizer: Optimizer, truth: Callable[[dict], float]) -> dict[str, float]:
    best = optimizer.recommend()
    outcomes = [float(truth(best.parameters | context)) for context in best.contexts]
    true, (low, high) = phidro.worst_case(outcomes, "chi2", RADIUS, best.reference_weights).value.item(), best.interval
    miss = max(low - true, true - high, 0)
    return {"covered": 100 * (miss == 0), "score": high - low + 40 * miss, "width": high - low, "true value": true}


def run(path: Path) -> None:
    """Append the studies that the file lacks, with the phidro that is imported."""
    path.touch()
    cases = [case for case in CASES if path.stem not in OWN or case[1] != "campaign"]
    for seed, (name, rows) in [*product(SEEDS, cases)][len(path.read_text().splitlines()) :]:
        result = judge(*(measured if name in TABLES else synthetic)(name, rows, seed, OWN.get(path.stem)))
        with path.open("a") as file:
            print(json.dumps({"problem": name, "rows": str(rows), "seed": seed} | result), file=file)


def report(folder: Path) -> None:
    results = pd.concat({name: pd.read_json(folder / f"{name}.jsonl", lines=True) for name in CHECKOUTS}).droplevel(1)
    real, columns = results["problem"].isin(TABLES), ["covered", "score", "width", "true value"]
    for part, keys in [(real, ["problem"]), (real, ["rows"]), (real, ["problem", "rows"]), (~real, ["problem"])]:
        means = results[part].groupby([*keys, results[part].index], sort=False)[columns].mean()
        print(means.unstack(sort=False).round(3).to_string(), end="\n\n")
    print(results.groupby([real.map({True: "tables", False: "families"}), results.index])[columns].mean().round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if (target := Path(sys.argv[1])).suffix == ".jsonl":
        run(target)
    else:
        target.mkdir(parents=True, exist_ok=True)
        for label, checkout in CHECKOUTS.items():
            if not (checkout / "phidro").is_dir():
                sys.exit(__doc__)
            environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, __file__, target / f"{label}.jsonl"], env=environment, check=True)
        report(target)
