"""Names and numbers as people type them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

_NUMBER = r"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{groups} '\u2019]\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
_NUMBERS = {mark: re.compile(_NUMBER.format(mark=mark, groups=groups), re.ASCII) for mark, groups in (".,", ",.")}
_AS_FLOAT = {mark: str.maketrans(mark, ".", f"{groups} '\u2019") for mark, groups in (".,", ",.")}
_PLAIN_DECIMAL = re.compile(r"-?(0|[1-9]\d*)([.,]\d+)?", re.ASCII)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


class Exact(str):
    """A number that a workbook holds as one. Its point says nothing about how the other cells were typed."""


class Doubtful(str):
    """A workbook's cell that may not mean what it holds. It is a mistake wherever a study would use it."""

    cause: str

    @classmethod
    def because(cls, text: str, cause: str) -> "Doubtful":
        cell = cls(text)
        cell.cause = cause
        return cell


def tidy(text: str) -> str:
    """Return the text without stray spaces or invisible marks, and with one encoding of each accent."""
    return " ".join((text if text.isascii() else unicodedata.normalize("NFC", text).translate(_INVISIBLE)).split())


@lru_cache(maxsize=4096)
def plain_text(text: str) -> str:
    """Return a tidy name or level, or refuse one that a spreadsheet or a terminal would act on."""
    if not (text := tidy(text)):
        raise ValueError("a name or level is empty")
    if not is_inert(text):
        raise ValueError(
            f"{text!r} could run as a formula or a control code; rename it, without =, +, - or @ at its start"
        )
    return text


def is_inert(text: str) -> bool:
    """Return whether a spreadsheet and a terminal would only show the text."""
    formula = unicodedata.normalize("NFKC", text).startswith(("=", "+", "-", "@")) and not readings(text)
    return not formula and all(unicodedata.category(letter) not in ("Cc", "Cs") for letter in text)


class Vocabulary:
    """Names or levels, to be recognised in another letter case or number format too."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)
        self._alike: dict[str | float, list[str]] = {}
        for word in self.words:
            self._alike.setdefault(_loosely(word), []).append(word)

    def meanings(self, text: str) -> list[str]:
        """Return the words that a tidy text may stand for: only itself, if it is one."""
        alike = self._alike.get(_loosely(text), [])
        return [text] if text in alike else alike

    def written(self, word: str, decimal: str) -> str:
        """Return a word that is a decimal number in a file's own mark, unless it would then read as another."""
        text = re.sub("[.,]", decimal, word) if _PLAIN_DECIMAL.fullmatch(word) else word
        return text if self.meanings(text) == [word] else word


@lru_cache(maxsize=4096)
def _loosely(text: str) -> str | float:
    """A spreadsheet may save the level 1.0 as 1 or 1,0. The level 007 is no number."""
    return float(text.replace(",", ".")) if _PLAIN_DECIMAL.fullmatch(text) and len(text) < 16 else text.casefold()


@lru_cache(maxsize=4096)
def readings(text: str) -> dict[str, float]:
    """Return the number that the text is under each decimal mark for which it is one. 85% is 85."""
    text = text.replace("\u2212", "-").removesuffix("%").rstrip()
    return {mark: float(text.translate(_AS_FLOAT[mark])) for mark, form in _NUMBERS.items() if form.fullmatch(text)}


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that some cell leaves no doubt about."""
    return {
        mark
        for cell in {cell for cell in cells if not isinstance(cell, Exact)}
        if len(found := readings(cell)) == 1
        for mark in found
    }


def read_number(text: str, decimal: str | None, shown: bool = False) -> float:
    """Return the number in a cell. One like 1,234 is read as thousands only if other cells have ``shown`` the mark."""
    found = readings(text)
    if not found:
        raise ValueError(f"{shorten(text)!r} is not a number")
    if len(set(found.values())) == 1:
        return max(found.values())
    if decimal and (shown or decimal in text):
        return found[decimal]
    raise ValueError(f"{text!r} is ambiguous; write {re.sub('[.,]', '', text)} for thousands or {text}0 for a decimal")


def write_number(number: float, decimal: str) -> str:
    """Return the shortest text that ``read_number`` takes for exactly this number, in any file."""
    text = repr(number).removesuffix(".0").replace(".", decimal)
    return re.sub(r"(?=e)|$", "0", text, count=1) if len(set(readings(text).values())) > 1 else text


def shorten(text: str) -> str:
    """Return as much of a user's text as a message has room for."""
    return text if len(text) <= 60 else f"{text[:57]}..."
