"""The settings of a campaign, as a YAML file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from phidro.campaign.columns import Columns, Mark
from phidro.campaign.descriptors import read_descriptors
from phidro.campaign.sheet import Sheet
from phidro.campaign.spelling import plain_text, read_number, readings, tidy
from phidro.documents import Document
from phidro.space import LinearConstraint, Row, Space
from phidro.space.parameters import Categorical, Integer, Ordinal, Parameter, Real
from phidro.study.optimizer import Optimizer
from phidro.study.outcomes import Outcome, as_outcomes, wanted_of
from phidro.study.reference import GivenReference, ObservedReference, named_reference, uniform_reference

_MAX_NAMES = 50
_MAX_LEVELS = 200
_MAX_WIDTH = 500
_MAX_LISTED = 1_000
_RANGE_KEYS = {"low", "high", "log", "step"}

Text = Annotated[str, Field(max_length=200), AfterValidator(plain_text)]


def _file_or(inline: Any) -> BeforeValidator:
    """Accept a path, from the folder of the study file, or else the value itself. A union would blur its mistakes."""
    adapter = TypeAdapter[Any](inline)

    def validate(given: Any, info: ValidationInfo) -> Any:
        return (info.context or Path()) / given if isinstance(given, str | Path) else adapter.validate_python(given)

    return BeforeValidator(validate)


_Rows = Annotated[list[dict[Text, Text]], Field(max_length=5 * _MAX_LISTED, fail_fast=True)]
_TEXT, _TEXTS = TypeAdapter[str](Text), TypeAdapter[list[str]](Annotated[list[Text], Field(fail_fast=True)])
_Texts = Annotated[
    Any, BeforeValidator(lambda given: (_TEXTS if isinstance(given, list) else _TEXT).validate_python(given))
]


class Variable(Document):
    """A parameter or a context: a range, or a list of levels."""

    type: Literal["real", "integer", "ordinal", "categorical"] | None = None
    low: float | None = None
    high: float | None = None
    log: bool = False
    step: float | None = None
    levels: list[Text] | None = Field(default=None, max_length=_MAX_LEVELS)
    descriptors: Annotated[Any, _file_or(dict[Text, list[float] | float])] = None
    blank: Text | None = None
    skip_blank: bool = False

    def kind(self, name: str) -> Parameter:
        """Return the kind that has this name in the study."""
        if isinstance(self.descriptors, Path):
            return Categorical(self.levels or [], read_descriptors(self.descriptors, name, self.levels or []))
        return self._kind(self.descriptors)

    def _kind(self, descriptors: Any) -> Parameter:
        if self.levels is not None and not self.model_fields_set & _RANGE_KEYS:
            if self.type in (None, "categorical"):
                return Categorical(self.levels, descriptors)
            if self.type == "ordinal" and not all(map(readings, self.levels)):
                return Ordinal(self.levels)
            if self.type == "ordinal":
                numbers = [read_number(level, ".") for level in self.levels]
                return Ordinal([int(number) if number.is_integer() else number for number in numbers])
        if self.levels is None and self.low is not None and self.high is not None:
            if self.type in (None, "real"):
                return Real(self.low, self.high, self.log, self.step)
            if self.type == "integer" and self.step is None:
                return Integer(self.low, self.high, self.log)  # type: ignore[arg-type]  # it refuses a fraction itself
        raise ValueError(
            "give either levels, or low and high; these may have 'log: true', and a step or 'type: integer'"
        )

    @field_validator("type", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.lower() if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_a_kind(self) -> Self:
        if self.descriptors is not None and (self.levels is None or self.type == "ordinal"):
            raise ValueError("descriptors are for levels that have no order")
        if self.blank is not None and self.skip_blank:
            raise ValueError("give blank or skip_blank, not both")
        self._kind(None if isinstance(self.descriptors, Path) else self.descriptors)
        return self


class Measured(Document):
    """The arguments of an ``Outcome``."""

    goal: Literal["maximize", "minimize"] | None = None
    target: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    low: float | None = None
    high: float | None = None
    noise: float | None = None

    @field_validator("goal", mode="before")
    @classmethod
    def _in_any_spelling(cls, given: Any) -> Any:
        return given.lower().replace("ise", "ize") if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_an_outcome(self) -> Self:
        Outcome(**dict(self))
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


_LISTED = TypeAdapter[list[WeightedContext]](
    Annotated[list[WeightedContext], Field(max_length=_MAX_LISTED, fail_fast=True)]
)
_OUTCOMES = TypeAdapter[dict[str, Measured]](Annotated[dict[Text, Measured], Field(min_length=1, max_length=10)])


class Study(Document):
    """The settings of a campaign, from ``Study.load(path)``. The manual describes each key."""

    format: str = "1"
    parameters: dict[Text, Variable] = Field(min_length=1, max_length=_MAX_NAMES)
    contexts: dict[Text, Variable] = Field(default={}, max_length=_MAX_NAMES)
    outcome: str | dict[str, Measured]
    maximize: bool = True
    divergence: str = "chi2"
    radius: str
    reference: str | list[WeightedContext] = "observed"
    choose_context: bool = False
    outcomes_count: bool | None = None
    constraints: list[Constraint] = Field(default=[], max_length=_MAX_NAMES)
    forbidden: list[dict[Text, _Texts]] = Field(default=[], max_length=_MAX_LISTED, fail_fast=True)
    candidates: Annotated[Any, _file_or(_Rows)] = None
    input_noise: dict[Text, float] = Field(default={}, max_length=_MAX_NAMES)
    n_initial: PositiveInt | None = None
    seed: int = 0
    sheets: list[str] = Field(default=[], max_length=_MAX_LISTED)

    def optimizer(self, data: Path | str | None = None) -> Optimizer:
        """Return the study's optimizer, which has been told the experiments in a data file if one is given."""
        columns = self.columns
        optimizer = Optimizer(
            columns.parameters,
            columns.contexts,
            self._outcome,
            divergence=self.divergence,
            radius=self.radius,
            seed=self.seed,
            reference=self._reference(columns),
            choose_context=self.choose_context,
            outcomes_count=self.outcomes_count,
            maximize=self.maximize,
            constraints=[LinearConstraint(**dict(constraint)) for constraint in self.constraints],
            forbidden=[_values(columns, entry, f"forbidden.{place}") for place, entry in enumerate(self.forbidden)],
            candidates=self._candidates(columns),
            input_noise=self.input_noise,
            n_initial=self.n_initial,
        )
        if data is not None:
            optimizer.tell(Sheet.read(Path(data), columns, self.sheets).rows)
        return optimizer

    @cached_property
    def columns(self) -> Columns:
        """The columns of the study's data file."""
        variables, outcomes = self.parameters | self.contexts, as_outcomes(self._outcome, self.maximize)
        parameters, contexts = (
            {name: v.kind(name) for name, v in part.items()} for part in (self.parameters, self.contexts)
        )
        blanks = {name: variable.blank for name, variable in variables.items() if variable.blank is not None}
        controls = [name for name, variable in variables.items() if variable.skip_blank]
        unwanted = outcomes.keys() - wanted_of(outcomes)
        columns = Columns(parameters, contexts, list(outcomes), blanks, controls, unwanted=unwanted, expected=outcomes)
        _values(columns, blanks, "blank")
        return columns

    @property
    def _outcome(self) -> str | dict[str, Outcome]:
        if isinstance(self.outcome, str):
            return self.outcome
        return {name: Outcome(**dict(its)) for name, its in self.outcome.items()}

    def _fixed(self, pairs: Sequence[str]) -> Row:
        """Return what some texts of the form name=value stand for."""
        fixed, names = {}, [*self.parameters, *self.contexts]
        for pair in pairs:
            splits = [(tidy(pair[: at.start()]), tidy(pair[at.end() :])) for at in re.finditer("=", pair)]
            found = [(name, text) for left, text in splits for name in self.columns.found_in([left]) if name in names]
            if not found or found[0][0] in fixed:
                raise ValueError(f"--fix {pair!r}: give name=value, once, for one of {names}.")
            fixed[found[0][0]] = found[0][1]
        return _values(self.columns, fixed, "--fix")

    def _candidates(self, columns: Columns) -> list[Row] | None:
        if isinstance(self.candidates, Path):
            return Sheet.read(self.candidates, replace(columns, contexts={}, outcomes=[], controls=[])).rows
        return self.candidates and [_values(columns, row, f"candidates.{i}") for i, row in enumerate(self.candidates)]

    def _reference(self, columns: Columns) -> GivenReference | ObservedReference:
        if self.reference == "uniform":
            space = Space(columns.contexts)
            return space.decode(space.grid()) if space.size <= _MAX_LISTED else uniform_reference(space)
        if isinstance(self.reference, str):
            return named_reference(self.reference)
        listed = []
        for position, entry in enumerate(self.reference):
            if entry.context.keys() != columns.contexts.keys():
                raise ValueError(
                    f"reference.{position}: give a value for each of {list(columns.contexts)}, and no other"
                )
            listed.append((_values(columns, entry.context, f"reference.{position}"), entry.weight))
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

    @field_validator("outcome", mode="before")
    @classmethod
    def _name_or_settings(cls, given: Any) -> str | dict[str, Measured]:
        if isinstance(given, str):
            return _TEXT.validate_python(given)
        return _OUTCOMES.validate_python(
            {n: its or {} for n, its in given.items()} if isinstance(given, dict) else given
        )

    @field_validator("sheets", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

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


def _values(columns: Columns, texts: dict[str, Any], place: str) -> Row:
    """Return what some parameters' or contexts' texts, or lists of them, stand for."""

    def value(name: str, text: Any) -> Any:
        if name not in columns.parameters and name not in columns.contexts:
            raise ValueError(f"{name!r} is not one of {[*columns.parameters, *columns.contexts]}")
        if isinstance(text, list):
            return [value(name, each) for each in dict.fromkeys(text)]
        return columns.value(name, text, Mark("."))

    try:
        return {name: value(name, text) for name, text in texts.items()}
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
