"""The cells of a CSV file or of a workbook's sheet, as text. Rows are numbered as in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from phidro.campaign.spelling import tidy

Grid = dict[int, list[str]]

MAX_BYTES = 10_000_000
MAX_LINES = 20_000
MAX_COLUMNS = 500
DELIMITERS = ",;\t"
NOT_UTF_8 = "this is not UTF-8 text; save the file as 'CSV UTF-8'"


class Style(NamedTuple):
    """What a cell's format says about its meaning. ``percent`` is None if that depends on the number."""

    percent: bool | None = False
    struck: bool = False
    date: bool = False


class Range(NamedTuple):
    """A block of cells: its first and last rows and columns, counted from 1."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Worksheet:
    """One sheet, and the ``part`` of the archive that holds it. Columns count from 0, as in the grid."""

    title: str
    part: str
    hidden: bool
    styles: Sequence[Style]  # the workbook's
    grid: Grid = field(default_factory=dict)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    merged: list[Range] = field(default_factory=list)
    last_formulas: dict[int, int] = field(default_factory=dict)  # by column, the last row that has one
    percent_styles: dict[int, int] = field(default_factory=dict)  # by column, that of its last percentage


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def content_of(path: Path) -> bytes:
    """Return the bytes of a table, or raise a ``ValueError`` if it has too many."""
    limit = 2 * MAX_BYTES if is_workbook(path) else MAX_BYTES
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{path} is larger than {limit:,} bytes, the limit for a data file.")
    return content


def worksheets(content: bytes, path: Path, titles: Sequence[str] = ()) -> list[Worksheet]:
    """Return the sheets with these titles, or else all. A CSV file has none, and does not wait for openpyxl."""
    if not is_workbook(path):
        return []
    from phidro.campaign.workbook import read_workbook

    return read_workbook(content, path, titles)


def is_undecoded(text: str) -> bool:
    """Return whether a text has bytes that were not UTF-8."""
    return bool(re.search("[\udc80-\udcff]", text))


@dataclass(frozen=True)
class CsvText:
    """A file's text, with ``\\n`` between lines, and the line ending that it was saved with."""

    text: str = ""
    newline: str = "\n"

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self:
        """Decode a file within the limits, or raise a ``ValueError`` that names the file and the cause."""
        text = content.decode("utf-8-sig", errors="surrogateescape")  # such bytes matter only in a cell that is used
        if "\0" in text:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8' or as .xlsx.")
        newline = next((ending for ending in ("\r\n", "\n", "\r") if ending in text), "\n")
        read = cls(re.sub(r"\r{1,2}\n|\r", "\n", text), newline)
        if read.text.count("\n") > MAX_LINES:
            raise ValueError(f"{path} has more than {MAX_LINES:,} lines, the limit for a data file.")
        return read

    @property
    def delimiters(self) -> list[str]:
        """The likeliest first."""
        return sorted(DELIMITERS, key=self.text.count, reverse=True)

    def split(self, delimiter: str, least_cells: int) -> Grid:
        """Return the tidy cells of each row that is not blank, by its number, or raise a ``ValueError`` that has it."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_BYTES))  # one setting for the process: never lower it
        # Strict reading would refuse a space after a closing quotation mark. Instead, the text ends in a blank line,
        # which is an empty row unless a quotation is still open.
        rows = list(csv.reader(io.StringIO(self.text + "\n\n"), delimiter=delimiter, skipinitialspace=True))
        if rows[-1]:
            raise ValueError(f"row {len(rows)}: a quotation mark is never closed")
        grid = {}
        for number, cells in enumerate(rows, start=1):
            if len(cells) > MAX_COLUMNS:
                raise ValueError(f"row {number}: more than {MAX_COLUMNS} columns, the limit")
            if "\n" in (line := "".join(cells)) and _runs_on(cells, delimiter, least_cells):
                raise ValueError(f"row {number}: a quoted cell runs on over other rows; check its quotation marks")
            if line and any(cells := [cell and tidy(cell) for cell in cells]):
                grid[number] = cells
        return grid


def _runs_on(cells: list[str], delimiter: str, least_cells: int) -> bool:
    """Return whether a stray quotation mark joined rows: a cell holds a row, or two lines are each a full one."""
    text = delimiter.join(cell if "\n" in cell else "" for cell in cells)
    full_lines = sum(line.count(delimiter) + 1 >= max(len(cells), least_cells) for line in text.split("\n"))
    inside = (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:])
    return full_lines > 1 or any(line.count(delimiter) + 1 >= least_cells for line in inside)
