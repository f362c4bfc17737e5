"""Problems made of real data. The manual credits each source."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from phidro.bench import data
from phidro.bench.problem import Problem
from phidro.bench.synthetic import newsvendor_profit
from phidro.space import Categorical, Real


def suzuki() -> Problem:
    """Choose ligand, base and solvent for a Suzuki coupling that must work on 12 equally likely substrate pairs."""
    table = data.SUZUKI.read().rename(columns=lambda name: name.removesuffix("_SMILES").lower())
    parameters, contexts = (
        {name: Categorical(sorted(table[name].unique())) for name in names}
        for names in (["ligand", "base", "solvent"], ["electrophile", "nucleophile"])
    )
    kinds = parameters | contexts
    yields = torch.tensor(table.sort_values(list(kinds))["yield"].to_list(), dtype=torch.float64)
    pairs = [dict(zip(contexts, pair, strict=True)) for pair in product(*(kind.levels for kind in contexts.values()))]
    return Problem(parameters, contexts, partial(_look_up, yields.view([kind.size for kind in kinds.values()])), pairs)


def wind() -> Problem:
    """Commit a share of a turbine's capacity for the next hour, through the hours of 2019."""
    series = [{"power": power} for power in data.WIND.read()["Power"]]
    return Problem({"commitment": Real(0, 1)}, {"power": Real(0, 1)}, _wind_revenue, series=series)


def restaurant() -> Problem:
    """The newsvendor on a restaurant's daily demand for steak."""
    series = [{"demand": float(demand)} for demand in data.RESTAURANT.read()["steak"]]
    return Problem({"order": Real(0, 60)}, {"demand": Real(0, 60)}, newsvendor_profit, series=series)


MEASURED: dict[str, Callable[[], Problem]] = {"suzuki": suzuki, "wind": wind, "restaurant": restaurant}


def _look_up(table: Tensor, x: Tensor, c: Tensor) -> Tensor:
    return table[torch.cat([x, c], -1).long().unbind(-1)]


def _wind_revenue(x: Tensor, c: Tensor) -> Tensor:
    return (0.1 * (c - x).clamp(min=0) + torch.minimum(x, c) - 5 * (x - c).clamp(min=0))[..., 0]
