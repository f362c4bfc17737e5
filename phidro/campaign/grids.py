"""The cells of a CSV file or a workbook, as text. Rows are numbered as in a spreadsheet."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import pandas as pd

from phidro.campaign.spelling import Exact, tidy, write_number

Grid = dict[int, list[str]]

MAX_BYTES = 10_000_000
MAX_LINES = 20_000
MAX_COLUMNS = 500
DELIMITERS = ",;\t"
NOT_UTF_8 = "this is not UTF-8 text; save the file as 'CSV UTF-8'"
UNCALCULATED = "#NOT CALCULATED (open the workbook and save it again)"


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def is_undecoded(text: str) -> bool:
    """Return whether a text has bytes that were not UTF-8."""
    return bool(re.search("[\udc80-\udcff]", text))


@dataclass(frozen=True)
class CsvText:
    """A file's text, with ``\\n`` between lines, and the line ending that it was saved with."""

    text: str = ""
    newline: str = "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file within the limits, or raise a ``ValueError`` that names the file and the cause."""
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a data file.")
        text = data.decode("utf-8-sig", errors="surrogateescape")  # such bytes matter only in a cell that is used
        if "\0" in text:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8' or as .xlsx.")
        read = cls(re.sub(r"\r{1,2}\n|\r", "\n", text), "\r\n" if "\r\n" in text else "\n")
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
            if _runs_on(cells, delimiter, least_cells):
                raise ValueError(f"row {number}: a quoted cell runs on over other rows; check its quotation marks")
            if any(cells := [tidy(cell) for cell in cells]):
                grid[number] = cells
        return grid


def _runs_on(cells: list[str], delimiter: str, least_cells: int) -> bool:
    """Return whether a stray quotation mark joined rows: a cell holds a row, or two lines are each a full one."""
    text = delimiter.join(cell if "\n" in cell else "" for cell in cells)
    full_lines = sum(line.count(delimiter) + 1 >= max(len(cells), least_cells) for line in text.split("\n"))
    inside = (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:])
    return full_lines > 1 or any(line.count(delimiter) + 1 >= least_cells for line in inside)


def workbook_grids(path: Path) -> dict[str, Grid]:
    """Return each sheet's cells as they are shown, but with all their digits."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > 2 * MAX_BYTES:
                raise OverflowError(f"holds more than {2 * MAX_BYTES:,} bytes, the limit for a workbook")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that are not read
            values, formulas = (_book(path, data_only) for data_only in (True, False))
        return {sheet.title: dict(_rows(sheet, formulas[sheet.title])) for sheet in values.worksheets}
    except OverflowError as error:
        raise ValueError(f"{path} {error}.") from None
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError):
        raise ValueError(f"{path} is not a workbook that can be read; save it as .xlsx, with no password.") from None


def _book(path: Path, data_only: bool) -> Any:
    with pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False, "data_only": data_only}) as file:
        return file.book  # since a data frame would not say which cells are percentages


def _rows(sheet: Any, formulas: Any) -> Iterator[tuple[int, list[str]]]:
    texts = {place: text for place, cell in sheet._cells.items() if (text := _text(cell, formulas._cells.get(place)))}
    for merged in sheet.merged_cells.ranges:  # one cell for several rows speaks for each of them
        if text := texts.get((merged.min_row, merged.min_col), ""):
            texts |= {(row, merged.min_col): text for row in range(merged.min_row, min(merged.max_row, MAX_LINES) + 1)}
    rows, width = sorted({row for row, _ in texts}), max((column for _, column in texts), default=0)
    if width > MAX_COLUMNS or (rows and rows[-1] > MAX_LINES):
        raise OverflowError(f"has more than {MAX_LINES:,} rows or {MAX_COLUMNS} columns, the limits for a data file")
    return ((row, [texts.get((row, column), "") for column in range(1, width + 1)]) for row in rows)


def _text(cell: Any, source: Any) -> str:
    if cell.value is None:
        return UNCALCULATED if cell.data_type == "n" and source is not None and source.data_type == "f" else ""
    if type(cell.value) not in (int, float):
        return tidy(str(cell.value))
    percent = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    number = float(Decimal(f"{cell.value:.15g}").scaleb(2 * percent))  # a spreadsheet keeps 15 digits
    return Exact(write_number(number, ".") + "%" * percent)
