"""Reading a user's YAML file into a validated record."""

import difflib
import heapq
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

_MAX_BYTES = 1_000_000


class Document(BaseModel):
    """A frozen record of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {hint(key, list(cls.model_fields))}")
        return data

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a UTF-8 YAML file, or raise a one-line ``ValueError`` that names the file and the cause."""
        path = Path(path)
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"{path} is larger than {_MAX_BYTES:,} bytes, the limit for a settings file.")
            text = path.read_text(encoding="utf-8-sig").replace("\xa0", " ")  # as pasted from a web page
            data = _parsed(text)
            if not isinstance(data, dict):
                raise ValueError(f"{path} must hold 'key: value' lines.")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ValueError(f"{path}{line}: {error.problem}.") from None
        except (yaml.YAMLError, RecursionError):
            raise ValueError(f"{path} is not YAML text.") from None
        return cls.checked(data, path)

    @classmethod
    def checked(cls, data: dict[str, Any], path: Path | None = None) -> Self:
        """Return the record, or raise a one-line ``ValueError`` that names the key at fault and any file."""
        try:
            return cls.model_validate(data, context=path and path.resolve().parent)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(repr(str(part))[1:-1] for part in first["loc"] if part != "[key]")
            raise ValueError(
                ": ".join(map(str, filter(None, [path, place, first["msg"].removeprefix("Value error, ")])))
            ) from None


def hint(word: str, choices: list[str]) -> str:
    """Offer the choice that a word may be a slip for, or else all of them."""
    guess = nearest(word, choices)
    near = difflib.SequenceMatcher(a=str(word).lower(), b=guess.lower()).ratio() >= 0.7
    return f"did you mean {guess!r}?" if near else f"use one of {', '.join(choices)}."


def nearest(word: str, choices: list[str]) -> str:
    """Return the choice that is spelt most like the word, among the ten that have most of its letters."""
    word, lowered = str(word).lower()[:200], {choice.lower(): choice for choice in choices}
    alike = heapq.nlargest(10, lowered, key=lambda choice: difflib.SequenceMatcher(a=choice, b=word).quick_ratio())
    return lowered[difflib.get_close_matches(word, alike, n=1, cutoff=0)[0]]


def _parsed(text: str) -> Any:
    """LibYAML is several times as quick, but refuses some valid forms such as ``{cost:}``, and explains less."""
    if yaml.__with_libyaml__:
        with suppress(yaml.scanner.ScannerError, yaml.parser.ParserError, yaml.reader.ReaderError):
            return _TextLoader(yaml.CBaseLoader(text), len(text)).get_single_data()
    return _TextLoader(yaml.BaseLoader(text), len(text)).get_single_data()


class _TextLoader(yaml.composer.Composer, yaml.constructor.BaseConstructor, yaml.resolver.BaseResolver):
    """Builds no objects and leaves every scalar as text, so that `no`, `007` and `1e-3` mean what their key says.

    ``size`` is the length that the file would have if its aliases so far were written out.
    """

    def __init__(self, parser: Any, size: int) -> None:
        for base in _TextLoader.__bases__:
            base.__init__(self)  # type: ignore[misc]
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self.size, self.sizes = size, dict[str, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self.size
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self.size += self.sizes.get(str(event.anchor), 0)
        elif event.anchor:
            self.sizes[event.anchor] = node.end_mark.index - node.start_mark.index + self.size - before
        if self.size > _MAX_BYTES:
            problem = f"with its aliases written out, the file is larger than {_MAX_BYTES:,} bytes, the limit"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
