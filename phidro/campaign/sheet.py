"""A study's data file: its header, its experiments, and new rows written to match.

Rows are numbered as in a spreadsheet. Below ``Sheet.read``, each ``ValueError`` starts with the row at fault.
"""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

from phidro.campaign import spelling
from phidro.campaign.columns import Columns
from phidro.campaign.spelling import tidy
from phidro.documents import nearest
from phidro.space import Row
from phidro.study.history import MAX_ROWS

Grid = dict[int, list[str]]

MAX_BYTES = 10_000_000
MAX_LINES = 20_000
MAX_COLUMNS = 500
_USUAL_DECIMAL = {",": {"."}, ";": {","}, "\t": {".", ","}}  # by delimiter, for a file whose numbers do not show it
_DECIMAL_COMMA = re.compile(r"(^|,)[+-]?\d+,\d+(,|$)")


@dataclass(frozen=True)
class CsvText:
    """A file's text, with ``\\n`` between lines, and the line ending that it was saved with."""

    text: str = ""
    newline: str = "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a UTF-8 file within the limits, or raise a ``ValueError`` that names the file and the cause."""
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a data file.")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the file as 'CSV UTF-8'.") from None
        if "\0" in text:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.")
        read = cls(re.sub(r"\r{1,2}\n|\r", "\n", text), "\r\n" if "\r\n" in text else "\n")
        if read.text.count("\n") > MAX_LINES:
            raise ValueError(f"{path} has more than {MAX_LINES:,} lines, the limit for a data file.")
        return read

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


class Header(NamedTuple):
    """The cells of a header row, and the position of each of the study's columns among them."""

    cells: list[str]
    places: dict[str, int]

    def record(self, cells: list[str]) -> dict[str, str]:
        """Return a row's cells in the study's columns."""
        return {name: cells[place] if place < len(cells) else "" for name, place in self.places.items()}


@dataclass(frozen=True)
class Sheet:
    """The experiments in a data file, as ``Optimizer.tell`` takes them, and the way that the file is written."""

    rows: list[Row]
    header: Header
    file: CsvText
    numbers: Sequence[int] = ()  # of those rows
    delimiter: str = ","
    decimal: str = "."

    @classmethod
    def empty(cls, columns: Columns) -> Self:
        """Return the sheet of a study that has no data yet."""
        return cls([], Header(list(columns.kinds), {name: i for i, name in enumerate(columns.kinds)}), CsvText())

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Self:
        """Read a data file, or raise a one-line ``ValueError`` with the file, row, column and cause."""
        file = CsvText.read(path)
        if not spelling.tidy(file.text):
            return cls.empty(columns)
        try:
            delimiter, grid, top = _find_header(file, columns)
            header, records = _records(grid, top, delimiter, columns)
            marks = {name: spelling.decimal_marks(row[name] for row in records.values()) for name in columns.numeric}
            in_file = set().union(*marks.values()) or _USUAL_DECIMAL[delimiter]
            decimals = {name: _only(in_column or in_file) for name, in_column in marks.items()}
            rows = [columns.experiment(number, record, decimals) for number, record in records.items()]
        except ValueError as error:
            raise ValueError(f"{path}, {error}.") from None
        return cls(rows, header, file, list(records), delimiter, _only(in_file) or ".")

    def format(self, rows: Sequence[Row], appending: bool = False) -> str:
        """Return rows as CSV in the file's own dialect and columns: under a header, or as the rest of the file."""
        names, text = {place: name for name, place in self.header.places.items()}, io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator=self.file.newline)
        if not (appending and self.file.text):
            writer.writerow(cell if spelling.is_inert(cell) else "" for cell in self.header.cells)
        elif not self.file.text.endswith("\n"):
            text.write(self.file.newline)
        for row in rows:
            values = (row.get(names.get(place, ""), "") for place in range(len(self.header.cells)))
            writer.writerow(v if isinstance(v, str) else spelling.write_number(v, self.decimal) for v in values)
        return text.getvalue()


def _find_header(file: CsvText, columns: Columns) -> tuple[str, Grid, int]:
    """Return the delimiter, the rows and the number of the first row that has all the study's names."""
    unreadable, likeliest = [], (0, 1, list[str]())
    for delimiter in sorted(_USUAL_DECIMAL, key=file.text.count, reverse=True):
        try:
            grid = file.split(delimiter, least_cells=len(columns.kinds))
        except ValueError as error:
            unreadable.append(error)
            continue
        for number, cells in grid.items():
            if (found := len(columns.found_in(cells))) == len(columns.kinds):
                return delimiter, grid, number
            if found > likeliest[0]:
                likeliest = found, number, cells
    if unreadable:
        raise unreadable[0]
    found, number, cells = likeliest
    if not found:
        raise ValueError(f"row 1: no row has the study's column names, {list(columns.kinds)}; add them as a header")
    present = columns.found_in(cells)
    missing = next(name for name in columns.kinds if name not in present)
    others = [spelling.shorten(cell) for cell in cells if cell and not columns.found_in([cell])]
    hint = f"; the nearest is {nearest(missing, others)!r}" if others else ""
    raise ValueError(f"row {number}: the header has no column {missing!r}{hint}")


def _header(number: int, cells: list[str], columns: Columns) -> Header | None:
    """Return the row as a header, if it is one."""
    found = columns.found_in(cells)
    if len(found) < len(columns.kinds):
        return None
    for name, places in found.items():
        if len(places) > 1:
            raise ValueError(f"row {number}: columns {places[0] + 1} and {places[1] + 1} could both be {name!r}")
    return Header(cells, {name: place for name, [place] in found.items()})


def _records(grid: Grid, top: int, delimiter: str, columns: Columns) -> tuple[Header, dict[int, dict[str, str]]]:
    """Return the last header, since pasted suggestions bring their own, and each experiment's cells by name."""
    header, records = _header(top, grid[top], columns), {}
    assert header is not None
    usual_width = mode(len(cells) for number, cells in grid.items() if number >= top)
    table = [header.record(cells) for number, cells in grid.items() if number > top]
    has_points = any("." in record[name] for record in table for name in columns.numeric)
    for number, cells in grid.items():
        if number < top:
            _check_title(number, delimiter.join(cells), header.record(cells), columns)
        elif repeated := _header(number, cells, columns):
            header = repeated
        else:
            # Where no number shows a decimal point, a surplus cell may come from a decimal comma.
            may_be_split = not has_points and _DECIMAL_COMMA.search(",".join(cells))
            widest = len(cells) if delimiter != "," else 0 if may_be_split else usual_width
            _check_width(number, cells, header, widest, columns)
            if any((record := header.record(cells)).values()):
                records[number] = record
            if len(records) > MAX_ROWS:
                raise ValueError(f"row {number}: a study holds at most {MAX_ROWS:,} experiments, for an exact GP")
    return header, records


def _check_title(number: int, line: str, record: dict[str, str], columns: Columns) -> None:
    """Refuse data that would be taken for a title: a sorted sheet, or an earlier table that is laid out differently."""
    for delimiter in _USUAL_DECIMAL:
        cells = [spelling.tidy(cell).strip('"') for cell in line.split(delimiter)]
        if len(found := columns.found_in(cells)) > len(columns.kinds) / 2:
            missing = [name for name in columns.kinds if name not in found]
            cause = f"has no column {missing[0]!r}" if missing else "has another delimiter than the one below"
            raise ValueError(f"row {number}: this header {cause}")
        if columns.could_be_a_result(cells) or all(columns.accepts(name, record[name]) for name in columns.parameters):
            raise ValueError(f"row {number}: this experiment is above the header; move it below")


def _check_width(number: int, cells: list[str], header: Header, widest: int, columns: Columns) -> None:
    """Refuse a row whose cells may have slipped into the wrong columns. Empty ones may trail it up to ``widest``."""
    width, record = len(header.cells), header.record(cells)
    counts = f"row {number}: the header has {width} cells but this row has {len(cells)}"
    if any(cells[width:]) or len(cells) > max(width, widest):
        raise ValueError(f"{counts}; name every column, and quote any cell with the delimiter in it")
    # Without its last cells a row is plainly pending, unless a number in it could be the outcome.
    doubtful = not any(record.values()) or any(record[name] for name in columns.contexts if name in columns.numeric)
    if doubtful and len(cells) <= header.places[columns.outcome]:
        raise ValueError(f"{counts}, so column {columns.outcome!r} is missing; give it a cell, even an empty one")


def _only(marks: set[str]) -> str | None:
    return min(marks) if len(marks) == 1 else None
