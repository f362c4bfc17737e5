"""The settings of a campaign, as a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, TypeAdapter, field_validator, model_validator

from phidro.campaign.columns import Columns
from phidro.campaign.sheet import Sheet
from phidro.campaign.spelling import plain_text
from phidro.documents import Document
from phidro.space import LinearConstraint, Space
from phidro.space.parameters import Categorical, Integer, Parameter, Real
from phidro.study.optimizer import Optimizer
from phidro.study.reference import GivenReference, ObservedReference, named_reference, uniform_reference

_MAX_NAMES = 50
_MAX_LEVELS = 200
_MAX_WIDTH = 500
_MAX_LISTED = 1_000
_RANGE_KEYS = {"low", "high", "log"}

Text = Annotated[str, Field(max_length=200), AfterValidator(plain_text)]


class Variable(Document):
    """A parameter or a context: a range, or a list of levels."""

    type: Literal["real", "integer", "categorical"] | None = None
    low: float | None = None
    high: float | None = None
    log: bool = False
    levels: list[Text] | None = Field(default=None, max_length=_MAX_LEVELS)

    @property
    def kind(self) -> Parameter:
        if self.levels is not None and self.type in (None, "categorical") and not self.model_fields_set & _RANGE_KEYS:
            return Categorical(self.levels)
        if self.levels is None and self.low is not None and self.high is not None:
            if self.type in (None, "real"):
                return Real(self.low, self.high, self.log)
            if self.type == "integer" and not self.log:
                return Integer(self.low, self.high)  # type: ignore[arg-type]  # it refuses a fraction itself
        raise ValueError(
            "give either levels, or low and high, these with at most one of 'type: integer' and 'log: true'"
        )

    @field_validator("type", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.lower() if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_a_kind(self) -> Self:
        _ = self.kind
        return self


class Constraint(Document):
    """The arguments of a ``LinearConstraint``."""

    coefficients: dict[Text, float] = Field(max_length=_MAX_NAMES)
    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None


class WeightedContext(Document):
    """One context of a listed reference."""

    context: dict[Text, Text] = Field(max_length=_MAX_NAMES)
    weight: NonNegativeFloat = 1


_LISTED = TypeAdapter[list[WeightedContext]](Annotated[list[WeightedContext], Field(max_length=_MAX_LISTED)])


class Study(Document):
    """The settings of a campaign, from ``Study.load(path)``. The manual describes each key."""

    format: str = "1"
    parameters: dict[Text, Variable] = Field(min_length=1, max_length=_MAX_NAMES)
    contexts: dict[Text, Variable] = Field(min_length=1, max_length=_MAX_NAMES)
    outcome: Text
    maximize: bool = True
    divergence: str = "chi2"
    radius: str
    reference: str | list[WeightedContext] = "observed"
    choose_context: bool = False
    constraints: list[Constraint] = Field(default=[], max_length=_MAX_NAMES)
    n_initial: PositiveInt | None = None
    seed: int = 0

    def optimizer(self, data: Path | str | None = None) -> Optimizer:
        """Return the study's optimizer, which has been told the experiments in a data file if one is given."""
        columns = self.columns
        optimizer = Optimizer(
            columns.parameters,
            columns.contexts,
            self.outcome,
            divergence=self.divergence,
            radius=self.radius,
            seed=self.seed,
            reference=self._reference(columns),
            choose_context=self.choose_context,
            maximize=self.maximize,
            constraints=[LinearConstraint(**dict(constraint)) for constraint in self.constraints],
            n_initial=self.n_initial,
        )
        if data is not None:
            optimizer.tell(Sheet.read(Path(data), columns).rows)
        return optimizer

    @property
    def columns(self) -> Columns:
        """The columns of the study's data file."""
        parameters, contexts = ({name: v.kind for name, v in part.items()} for part in (self.parameters, self.contexts))
        return Columns(parameters, contexts, self.outcome)

    def _reference(self, columns: Columns) -> GivenReference | ObservedReference:
        if self.reference == "uniform":
            space = Space(columns.contexts)
            return space.decode(space.grid()) if space.size <= _MAX_LISTED else uniform_reference(space)
        if isinstance(self.reference, str):
            return named_reference(self.reference)
        listed = []
        for position, entry in enumerate(self.reference):
            try:
                if entry.context.keys() != columns.contexts.keys():
                    raise ValueError(f"give a value for each of {list(columns.contexts)}, and no other")
                listed.append(({name: columns.value(name, v, ".") for name, v in entry.context.items()}, entry.weight))
            except ValueError as error:
                raise ValueError(f"reference.{position}: {error}") from None
        return listed

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("format", "1") not in ("1", 1):
            raise ValueError("format: this version of phidro reads format 1; upgrade it to read a later one")
        return data

    @field_validator("parameters", "contexts", mode="wrap")
    @classmethod
    def _keep_every_name(cls, given: Any, validate: Any) -> Any:
        if len(variables := validate(given)) < len(given):
            raise ValueError("two names differ only in spaces; rename one")
        return variables

    @field_validator("reference", mode="before")
    @classmethod
    def _name_or_list(cls, given: Any) -> str | list[WeightedContext]:
        """A plain union would answer a mistake inside the list with 'should be a string'."""
        if not isinstance(given, str):
            return _LISTED.validate_python(given)
        if not re.fullmatch(r"observed|kde|window:[1-9]\d*|uniform", given):
            raise ValueError(f"{given!r} is not observed, kde, window:N, uniform or a list of contexts")
        return given

    @model_validator(mode="after")
    def _makes_an_optimizer(self) -> Self:
        if sum(len(v.levels or [0]) for v in [*self.parameters.values(), *self.contexts.values()]) > _MAX_WIDTH:
            raise ValueError(f"a study has at most {_MAX_WIDTH} ranges and levels in all")
        self.optimizer()
        return self
