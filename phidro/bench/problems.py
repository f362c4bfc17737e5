"""Benchmark problems: test functions on the unit cube, and real data, which is downloaded and checked by hash.

All are maximised. The manual credits each source.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import pooch
import torch
from botorch.test_functions import Ackley, Branin, Hartmann, SixHumpCamel, SyntheticTestFunction
from torch import Tensor
from torch.distributions import Distribution, Normal, TransformedDistribution, Uniform
from torch.distributions.transforms import AffineTransform, PowerTransform

from phidro.divergences import as_numbers
from phidro.space import Categorical, Parameter, Real, Row
from phidro.study.reference import GivenReference

_HOST = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Problem:
    """A known function to maximise, and where its contexts come from.

    Attributes:
        parameters: The decision, as for ``Optimizer``.
        contexts: The context, as for ``Optimizer``.
        function: ``f(x, c)`` without noise. x is ``(..., parameters)`` and c is ``(..., contexts)``, float64, with the
            same leading shape, in their own units; a category is the position of its level.
        reference: The true distribution of the context, as for ``Optimizer``.
        series: In place of a distribution, the contexts in the order in which they occurred.
    """

    parameters: Mapping[str, Parameter]
    contexts: Mapping[str, Parameter]
    function: Callable[[Tensor, Tensor], Tensor]
    reference: GivenReference | None = None
    series: Sequence[Row] | None = None

    def __post_init__(self) -> None:
        if (self.reference is None) == (self.series is None):
            raise ValueError("A Problem needs either a reference or a series.")

    def outcomes(self, x: Tensor, contexts: Tensor) -> Tensor:
        """Return f for each row of x in each context, ``(len(x), len(contexts))``."""
        shape = (len(x), len(contexts))
        values = as_numbers(self.function(x[:, None, :].expand(*shape, -1), contexts.expand(*shape, -1)))
        if values.shape != shape or not values.isfinite().all():
            raise ValueError(f"The problem's function must give finite values of shape {shape}; got {values}.")
        return values


def as_columns(kinds: Mapping[str, Parameter], rows: Sequence[Row]) -> Tensor:
    """Return rows in the form that a problem's function takes."""
    number = {name: kind.levels.index if isinstance(kind, Categorical) else float for name, kind in kinds.items()}
    return torch.tensor([[number[name](row[name]) for name in kinds] for row in rows], dtype=torch.float64)


def ridge() -> Problem:
    """A high peak that collapses in unusual contexts, beside a lower one that holds in all of them."""
    return _unit_problem(_ridge, 1, 1, _normal(1))


def on_grid(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is one of 30 evenly spaced contexts of equal weight."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, [{"c1": i / 29} for i in range(30)])


def with_normal_context(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is N(0.5, 0.2²), clipped to [0, 1]."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, _normal(1))


def modified_branin() -> Problem:
    """-sqrt(B(x1, c1) B(c2, x2)) for the Branin function B, with two normal contexts."""
    return _unit_problem(partial(_modified_branin, Branin()), 2, 2, _normal(2))


def newsvendor() -> Problem:
    """Buy x at 5, sell up to the demand c at 9 and the rest at 1. Demand is Burr XII (2, 20)."""
    # c = ((1 - u)^(-1/20) - 1)^(1/2) for uniform u
    steps = [PowerTransform(_double(-1 / 20)), AffineTransform(-1.0, 1.0), PowerTransform(_double(0.5))]
    return _unit_problem(newsvendor_profit, 1, 1, TransformedDistribution(Uniform(_double(0), _double(1)), steps))


def newsvendor_profit(x: Tensor, c: Tensor) -> Tensor:
    """9 min(x, c) - 5 x + max(x - c, 0)."""
    return (9 * torch.minimum(x, c) - 5 * x + (x - c).clamp(min=0))[..., 0]


SYNTHETIC: dict[str, Callable[[], Problem]] = {
    "ridge": ridge,
    "branin": partial(on_grid, Branin),
    "hartmann3": partial(on_grid, partial(Hartmann, 3)),
    "hartmann6": partial(on_grid, partial(Hartmann, 6)),
    "camel": partial(on_grid, SixHumpCamel),
    "ackley": partial(with_normal_context, partial(Ackley, 3)),
    "hartmann": partial(with_normal_context, partial(Hartmann, 6)),
    "modified_branin": modified_branin,
    "newsvendor": newsvendor,
}


def _unit_problem(function: Callable[..., Tensor], d_x: int, d_c: int, reference: GivenReference) -> Problem:
    parameters = {f"x{i + 1}": Real(0, 1) for i in range(d_x)}
    return Problem(parameters, {f"c{i + 1}": Real(0, 1) for i in range(d_c)}, function, reference)


def _double(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _normal(d_c: int) -> Distribution:
    return Normal(_double(0.5).expand(d_c), 0.2)


def _negated(function: SyntheticTestFunction, x: Tensor, c: Tensor) -> Tensor:
    low, high = function.bounds
    return -function.evaluate_true(low + (high - low) * torch.cat([x, c], -1))


def _modified_branin(branin: Branin, x: Tensor, c: Tensor) -> Tensor:
    return -(_negated(branin, x[..., :1], c[..., :1]) * _negated(branin, c[..., 1:], x[..., 1:])).sqrt()


def _ridge(x: Tensor, c: Tensor) -> Tensor:
    fragile = (2.0 - 14 * (c - 0.5).square()) * torch.exp(-(((x - 0.25) / 0.15) ** 2))
    steady = (1.1 + 0.2 * c) * torch.exp(-(((x - 0.75) / 0.15) ** 2))
    return (fragile + steady)[..., 0]


@dataclass(frozen=True)
class DataFile:
    """A CSV file at a fixed address."""

    url: str
    sha256: str

    def read(self) -> pd.DataFrame:
        """Return the table, from ``PHIDRO_DATA_DIR`` if that is set and otherwise from the user's cache."""
        folder = Path(os.environ.get("PHIDRO_DATA_DIR") or pooch.os_cache("phidro")).expanduser()
        path = folder / self.url.rpartition("/")[2]
        if not path.exists():
            try:
                pooch.retrieve(self.url, self.sha256, fname=path.name, path=folder)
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


def suzuki() -> Problem:
    """Choose ligand, base and solvent for a Suzuki coupling that must work on 12 equally likely substrate pairs."""
    table = SUZUKI.read().rename(columns=lambda name: name.removesuffix("_SMILES").lower())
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
    series = [{"power": power} for power in WIND.read()["Power"]]
    return Problem({"commitment": Real(0, 1)}, {"power": Real(0, 1)}, _wind_revenue, series=series)


def restaurant() -> Problem:
    """The newsvendor on a restaurant's daily demand for steak."""
    series = [{"demand": float(demand)} for demand in RESTAURANT.read()["steak"]]
    return Problem({"order": Real(0, 60)}, {"demand": Real(0, 60)}, newsvendor_profit, series=series)


MEASURED: dict[str, Callable[[], Problem]] = {"suzuki": suzuki, "wind": wind, "restaurant": restaurant}


def _look_up(table: Tensor, x: Tensor, c: Tensor) -> Tensor:
    return table[torch.cat([x, c], -1).long().unbind(-1)]


def _wind_revenue(x: Tensor, c: Tensor) -> Tensor:
    return (0.1 * (c - x).clamp(min=0) + torch.minimum(x, c) - 5 * (x - c).clamp(min=0))[..., 0]
