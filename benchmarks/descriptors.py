"""What descriptors add for levels that no experiment has, on tables of measured yields.

python -m benchmarks.descriptors [FIRST_SEED] [SEEDS]

A quarter of one column's levels are held out, and the study is told 150 random rows of the others. The descriptors are
counts of atoms and bonds in each level's SMILES string.
"""

import re
import sys

import numpy as np
import pandas as pd
import scipy.stats
import torch

from phidro import Categorical, Optimizer
from phidro.bench import measured
from phidro.study.answers import Answers, advised_alone

PIECES = ["Cl", "Br", "I", "F", "C(?!l)", "c", "N", "n", "[Oo]", "[Ss]", "P", "=", r"\(", r"\d"]
AMINATION = measured.AMINATION, ["base_smiles", "ligand_smiles", "additive_smiles"], ["substrate_smiles"]
ARYLATION = measured.ARYLATION, ["ligand_smiles"], ["electrophile_id", "nucleophile_id"]
FLUORINATION = measured.FLUORINATION, ["base_name", "fluoride_name"], ["substrate_smiles"]
CASES = {
    "Amination, aryl halides": (*AMINATION, "substrate_smiles"),
    "Amination, additives": (*AMINATION, "additive_smiles"),
    "Arylation, ligands": (*ARYLATION, "ligand_smiles"),
    "Deoxyfluorination, alcohols": (*FLUORINATION, "substrate_smiles"),
}


def error(
    table: pd.DataFrame, decision: list[str], context: list[str], column: str, seed: int, described: bool
) -> float:
    """Return the root-mean-square error of the predicted yields of the levels that are held out."""
    kinds = {name: Categorical(sorted(set(table[name]))) for name in decision + context}
    levels, random = kinds[column].levels, np.random.default_rng(seed)
    if described:
        kinds[column] = Categorical(levels, [[len(re.findall(piece, each)) for piece in PIECES] for each in levels])
    hidden = table[column].isin(random.choice(levels, len(levels) // 4, replace=False))
    reference = table[context].drop_duplicates().to_dict("records")
    sides = ({name: kinds[name] for name in side} for side in (decision, context))
    study = Optimizer(*sides, "yield", radius=0, reference=reference, seed=seed)
    study.tell(table[~hidden].sample(150, random_state=seed))
    decisions = table[decision].drop_duplicates().to_dict("records")

    def predicted(answers: Answers) -> torch.Tensor:  # what `assess` gives, for all decisions at once
        means = answers.recommender.ensembles[0].mean(answers.encoded([decisions]))
        return answers.recommender.models.posteriors[0].observations.in_units(means)

    cells = pd.DataFrame([x | c for x in decisions for c in reference])
    cells["predicted"] = advised_alone(study.state(), predicted).flatten()
    both = table[hidden].merge(cells)
    return float(np.sqrt(((both["yield"] - both["predicted"]) ** 2).mean()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:] or (0, 20))
    print("| Table and levels | Without descriptors | With them | Difference |\n|---|---|---|---|")
    for title, (file, *columns) in CASES.items():
        table = file.read()
        errors = np.array([[error(table, *columns, first + i, its) for its in (False, True)] for i in range(count)])
        change = np.diff(errors)[:, 0]
        plain, described = errors.mean(0)
        print(f"| {title} | {plain:.1f} | {described:.1f} | {change.mean():.1f} ± {scipy.stats.sem(change):.1f} |")
