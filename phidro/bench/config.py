"""The settings of a benchmark."""

import math
import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from phidro.ambiguity import CoverDistribution, CoverValue, DecayingRadius, as_distance, as_radius_rule
from phidro.ambiguity.radius import ConstantRadius, check_rule
from phidro.divergences import check_radius
from phidro.documents import Document
from phidro.study.reference import ObservedReference, named_reference
from phidro.study.suggestions import MAX_BATCH

_MAX_SEEDS = 10_000
_MAX_SWEPT = 100
_SWEEPABLE = ("divergence", "radius", "batch", "choose_context", "outcomes_count")  # beside the options


def _plain_name(name: str) -> str:
    """Names end up in paths, CSV cells, plots and LaTeX, where these characters stay text."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_ .:=+-]{0,59}", name):
        raise ValueError(f"{name!r} must start with a letter or digit and have at most 60 of those and '_ .:=+-'")
    return name


def _known_divergence(name: str) -> str:
    as_distance(name)
    return name


def _known_radius(radius: float | str) -> float | str:
    as_radius_rule(radius)
    return radius


Name = Annotated[str, AfterValidator(_plain_name)]
DivergenceName = Annotated[str, AfterValidator(_known_divergence)]
Radius = Annotated[float | str, Field(union_mode="left_to_right"), AfterValidator(_known_radius)]
Batch = Annotated[int, Field(ge=1, le=MAX_BATCH)]


class Entry(Document):
    """A label in the results, and the built-in name or ``module:attribute`` path that it stands for."""

    name: Name
    use: str

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, data: Any) -> Any:
        data = {"name": data} if isinstance(data, str) else data
        return {"use": data["name"], **data} if isinstance(data, dict) and "name" in data else data


class ProblemEntry(Entry):
    """A problem, which may replace some of the config's settings."""

    initial: PositiveInt | None = Field(default=None, le=2500)
    steps: PositiveInt | None = Field(default=None, le=2500)
    radius: NonNegativeFloat | None = None
    noise: NonNegativeFloat | None = None


class MethodEntry(Entry):
    """A method, which may replace some of the config's settings, and may be limited to some of the problems.

    ``options`` are the keyword arguments of the function that makes it.
    """

    divergence: DivergenceName | None = None
    radius: Radius | None = None
    batch: Batch | None = None
    choose_context: bool | None = None
    outcomes_count: bool | None = None
    problems: list[str] | None = None
    options: dict[str, str | bool | int | float] = Field(default={}, max_length=50)


def _swept(entry: Any) -> list[Any]:
    """Return a method for each value of its settings that are lists, with that value in its name."""
    if not (isinstance(entry, dict) and "name" in entry and isinstance(options := entry.get("options", {}), dict)):
        return [entry]
    own = {key: entry[key] for key in _SWEEPABLE if isinstance(entry.get(key), list)}
    passed = {key: values for key, values in options.items() if isinstance(values, list)}
    keys, lists = [*own, *passed], [*own.values(), *passed.values()]
    if not 1 <= math.prod(map(len, lists)) <= _MAX_SWEPT:
        raise ValueError(f"the sweep of {entry['name']!r} must have from 1 to {_MAX_SWEPT} settings")
    entries = []
    for values in product(*lists):
        pairs = list(zip(keys, values, strict=True))
        name = " ".join([str(entry["name"]), *(f"{key}={value}" for key, value in pairs)])
        changes = dict(pairs[: len(own)], name=name, options=options | dict(pairs[len(own) :]))
        entries.append({"use": entry["name"]} | entry | changes)
    return entries


class Evaluation(Document):
    """The ball in which regret is measured. ``contexts`` is the number of samples of a continuous context."""

    divergence: DivergenceName | None = None
    radius: NonNegativeFloat | None = None
    contexts: PositiveInt = Field(default=4096, le=10**6)


class Config(Document):
    """Every method is run on every problem with every seed. The manual describes each key."""

    format: Literal["1", "2"] = "2"
    problems: list[ProblemEntry] = Field(min_length=1)
    methods: list[MethodEntry] = Field(min_length=1)
    seeds: list[Annotated[int, Field(ge=0)]] = Field(min_length=1, max_length=_MAX_SEEDS)
    initial: PositiveInt = Field(le=2500)
    steps: PositiveInt = Field(le=2500)
    divergence: DivergenceName = "chi2"
    radius: Radius
    evaluation: Evaluation = Evaluation()
    reference: str = "known"
    contexts: PositiveInt = Field(default=256, le=10**6)
    choose_context: bool = False
    outcomes_count: bool | None = None
    noise: NonNegativeFloat = 0.0
    batch: Batch = 1
    refit_every: PositiveInt = 1
    checkpoint_every: PositiveInt = 10

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_to_list(cls, seeds: Any) -> Any:
        return list(range(min(int(seeds), _MAX_SEEDS + 1))) if str(seeds).isdecimal() else seeds

    @field_validator("methods", mode="before")
    @classmethod
    def _sweep(cls, methods: Any) -> Any:
        return [each for entry in methods for each in _swept(entry)] if isinstance(methods, list) else methods

    @field_validator("reference")
    @classmethod
    def _known_reference(cls, reference: str) -> str:
        if not re.fullmatch(r"known|observed|kde|window:[1-9]\d*", reference):
            raise ValueError(f"{reference!r} is not one of known, observed, kde or window:N")
        return reference

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        problems = [entry.name for entry in self.problems]
        lists: dict[str, list] = {"problems": problems, "methods": [m.name for m in self.methods], "seeds": self.seeds}
        for what, items in lists.items():
            if len({str(item).lower() for item in items}) < len(items):
                raise ValueError(f"{what} lists one twice; give each a name of its own")
        for method in self.methods:
            if method.problems == [] or not set(method.problems or ()) <= set(problems):
                raise ValueError(f"the problems of method {method.name!r} must be some of {problems}")
        if self.evaluation.radius is None and isinstance(self.radius, str):
            raise ValueError("radius is a rule, so give evaluation.radius: regret needs one fixed ball")
        if self.reference != "known" and any(self.user_of(method)[0] for method in self.methods):
            raise ValueError("choose_context needs 'reference: known'")
        for problem in problems:
            config = self.of(problem)
            config._check_evaluation_radius()
            check_radius(config.evaluation_ball[1], as_distance(config.evaluation_ball[0]))
            for method in (method for method in self.methods if problem in (method.problems or problems)):
                divergence, radius = config.ball_of(method)
                check_rule(rule := as_radius_rule(radius), as_distance(divergence))
                if self.reference == "known" and isinstance(rule, CoverValue | CoverDistribution):
                    raise ValueError("a covering radius needs a sample behind the reference; set 'reference: observed'")
        return self

    def _check_evaluation_radius(self) -> None:
        """Only 0, and a rule that knows the divergence, mean the same in another one. Format 1 passed any radius on."""
        rule, part = as_radius_rule(self.radius), self.evaluation
        has_units = isinstance(rule, ConstantRadius | DecayingRadius) and rule != ConstantRadius(0)
        differs = as_distance(part.divergence or self.divergence) != as_distance(self.divergence)
        if self.format != "1" and has_units and differs and part.radius is None:
            raise ValueError(
                f"give evaluation a radius for {part.divergence}: the radius {self.radius} is for {self.divergence}, "
                "and means something else in another divergence"
            )

    def of(self, problem: str) -> Self:
        """Return the config with one problem's own settings in place."""
        [entry] = [entry for entry in self.problems if entry.name == problem]
        return self.model_copy(update=entry.model_dump(exclude={"name", "use"}, exclude_none=True))

    def alone(self, problem: str, method: str, seed: int) -> Self:
        """Return the config of one run."""
        problems = [entry for entry in self.problems if entry.name == problem]
        methods = [entry.model_copy(update={"problems": None}) for entry in self.methods if entry.name == method]
        return self.of(problem).model_copy(update={"problems": problems, "methods": methods, "seeds": [seed]})

    def ball_of(self, method: MethodEntry) -> tuple[str, float | str]:
        """Return the divergence and the radius that a method works with."""
        return method.divergence or self.divergence, self.radius if method.radius is None else method.radius

    def user_of(self, method: MethodEntry) -> tuple[bool, bool]:
        """Return whether a method chooses the contexts, and whether its outcomes count: by default if it does not."""
        chooses = self.choose_context if method.choose_context is None else method.choose_context
        counts = self.outcomes_count if method.outcomes_count is None else method.outcomes_count
        return chooses, not chooses if counts is None else counts

    @property
    def evaluation_ball(self) -> tuple[str, float]:
        """The divergence and radius in which regret is measured: the methods' own, unless set apart."""
        radius = self.radius if self.evaluation.radius is None else self.evaluation.radius
        return self.evaluation.divergence or self.divergence, float(radius)

    @property
    def observed_reference(self) -> ObservedReference:
        """What the optimizer makes of the observed contexts, when the reference is not known."""
        return named_reference(self.reference)


def shipped_configs() -> dict[str, Path]:
    """Return the configs that come with the package: inside it in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(config: str | Path) -> Config:
    """Read a config from a path, or by the name of a shipped one."""
    path = Path(config) if Path(config).is_file() else shipped_configs().get(str(config))
    if path is None:
        raise ValueError(f"{config} is neither a file nor a shipped config ({', '.join(shipped_configs())}).")
    return Config.load(path)
