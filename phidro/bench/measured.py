"""Benchmark problems from real data, which is downloaded and checked by hash. The manual credits each source."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from phidro.bench.problems import Problem, newsvendor_profit
from phidro.space import Categorical, Real

_RETRIES = 3
_HOST = "https://raw.githubusercontent.com"
_WANG = f"{_HOST}/doyle-lab-ucla/ochem-data/e739f4d4d2002218fd225de5e8b2e6c235cabd6b/deebo"


@dataclass(frozen=True)
class DataFile:
    """A CSV file at a fixed address."""

    url: str
    sha256: str

    def read(self) -> pd.DataFrame:
        """Return the table, from ``PHIDRO_DATA_DIR`` if that is set and otherwise from the user's cache."""
        import pooch  # only here, so that the test functions run without it

        folder = Path(os.environ.get("PHIDRO_DATA_DIR") or pooch.os_cache("phidro")).expanduser()
        address, _, name = self.url.rpartition("/")
        path = folder / name
        if not path.exists():
            try:
                pooch.create(folder, address, registry={name: self.sha256}, retry_if_failed=_RETRIES).fetch(name)
            except (OSError, ValueError) as error:
                cause = "its hash was wrong" if isinstance(error, ValueError) else type(error).__name__
                raise OSError(f"Could not download {self.url} ({cause}). Save that file as {path}.") from error
        elif pooch.file_hash(str(path)) != self.sha256:
            raise OSError(f"{path} is not the expected file. Move it away, or replace it with {self.url}.")
        return pd.read_csv(path)


SUZUKI = DataFile(
    f"{_HOST}/b-shields/edbo/9b41eac3f6d9e520547702fd5b0c7ef6441625a4/experiments/data/suzuki/experiment_index.csv",
    "cc1abd59e4f5f8f87721155bbdde7c6dcf95ff14d66484ca9e71c17c001c9768",
)
WIND = DataFile(
    f"{_HOST}/DrafProject/draf/949c3d22836d4df01ec582c37034ef5bfc920f23/draf/data/wind/2019_wind_kelmarsh2.csv",
    "d847ec35533919753e577c9cbe83185a05f41fc6352a3d354056c36e9ce182b4",
)
RESTAURANT = DataFile(
    f"{_HOST}/d3group/ddop/fad8f7f319ad1afb96fe7962cd146cb423d178be/ddop/datasets/data/yaz_target.csv",
    "961f9202379aacb941ccc480a9ca33d56682646518a70a78e6bdf361e306b657",
)
AMINATION = DataFile(f"{_WANG}/cn-processed.csv", "ba39d92c438771570fcafc0ec67f41918e96a21906c13a67b62cabac8c2d04ec")
FLUORINATION = DataFile(f"{_WANG}/deoxyf.csv", "1c6b0f2401e2d945fc8f0fc0a905249eb2eb7e42fdc92782e85ab2cbb4c90e85")
BORYLATION = DataFile(f"{_WANG}/nib-etoh.csv", "d5216a673eefbaacc4ae961f4ff6acb73dbc1c83e37d0548fa7eaf84bbe5607c")
ARYLATION = DataFile(
    f"{_WANG}/aryl-scope-ligand.csv", "c522309d47837fc8b01219d4a67672837608ae7ed08e1010305ffef1eb363f90"
)
AMIDATION = DataFile(f"{_WANG}/amidation.csv", "e77f6a498387888eec63423265d6feb9d8b1ff9299b8afbc3bcc1218a7e5857a")


def reactions(file: DataFile, decision: list[str], context: list[str], enough: float | None = None) -> Problem:
    """Choose conditions that must work on equally likely substrates, from a table with one yield for each pair.

    With ``enough``, the outcome is 1 where the yield reaches it and 0 elsewhere.
    """
    table, names = file.read().sort_values(decision + context), {}
    for column in decision + context:
        names[column] = column.rpartition("_")[0].lower()  # "Ligand_SMILES" and "ligand_name" are both "ligand"
    table = table[[*names, "yield"]].rename(columns=names)
    parameters, contexts = (
        {names[column]: Categorical(sorted(set(table[names[column]].to_list()))) for column in side}
        for side in (decision, context)
    )
    yields = torch.tensor(table["yield"].to_list(), dtype=torch.float64)
    outcomes = yields if enough is None else (yields >= enough).double()
    look_up = partial(_look_up, outcomes.view([kind.size for kind in (parameters | contexts).values()]))
    levels = product(*(kind.levels for kind in contexts.values()))
    substrates = [dict(zip(contexts, each, strict=True)) for each in levels]
    return Problem(parameters, contexts, look_up, substrates)


def wind() -> Problem:
    """Commit a share of a turbine's capacity for the next hour, through the hours of 2019."""
    series = [{"power": power} for power in WIND.read()["Power"]]
    return Problem({"commitment": Real(0, 1)}, {"power": Real(0, 1)}, _wind_revenue, series=series)


def restaurant() -> Problem:
    """The newsvendor on a restaurant's daily demand for steak."""
    series = [{"demand": float(demand)} for demand in RESTAURANT.read()["steak"]]
    return Problem({"order": Real(0, 60)}, {"demand": Real(0, 60)}, newsvendor_profit, series=series)


_COUPLING = ["Ligand_SMILES", "Base_SMILES", "Solvent_SMILES"], ["Electrophile_SMILES", "Nucleophile_SMILES"]
MEASURED: dict[str, Callable[[], Problem]] = {
    "suzuki": partial(reactions, SUZUKI, *_COUPLING),
    "amination": partial(reactions, AMINATION, ["base_name", "ligand_name", "additive_id"], ["substrate_id"]),
    "deoxyfluorination": partial(reactions, FLUORINATION, ["base_name", "fluoride_name"], ["substrate_name"]),
    "borylation": partial(reactions, BORYLATION, ["ligand_name"], ["electrophile_id"]),
    "arylation": partial(reactions, ARYLATION, ["ligand_name"], ["electrophile_id", "nucleophile_id"]),
    "amidation": partial(reactions, AMIDATION, ["base_name", "solvent_name", "activator_name"], ["nucleophile_id"]),
    "amination_any_additive": partial(
        reactions, AMINATION, ["base_name", "ligand_name"], ["substrate_id", "additive_id"]
    ),
    "borylation_above_50": partial(reactions, BORYLATION, ["ligand_name"], ["electrophile_id"], enough=50),
    "wind": wind,
    "restaurant": restaurant,
}


def _look_up(table: Tensor, x: Tensor, c: Tensor) -> Tensor:
    return table[torch.cat([x, c], -1).long().unbind(-1)]


def _wind_revenue(x: Tensor, c: Tensor) -> Tensor:
    return (0.1 * (c - x).clamp(min=0) + torch.minimum(x, c) - 5 * (x - c).clamp(min=0))[..., 0]
