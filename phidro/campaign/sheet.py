"""A study's data file: its header, its experiments, and new rows written to match.

Rows are numbered as in a spreadsheet. Below ``Sheet.read``, each ``ValueError`` starts with the row at fault.
"""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

from phidro.campaign import spelling
from phidro.campaign.columns import Columns, Mark
from phidro.campaign.grids import DELIMITERS, NOT_UTF_8, CsvText, Grid, is_undecoded, is_workbook, workbook_grids
from phidro.documents import nearest
from phidro.space import Row
from phidro.study.history import MAX_ROWS

_LISTED_ERRORS = 20
_USUAL_DECIMAL = {",": {"."}, ";": {","}, "\t": {".", ","}}  # by delimiter, for a file whose numbers do not show it
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sums?|means?|averages?|avg|median|st\.? ?dev|summe|mittelwert)\W*", re.I)
_DECIMAL_COMMA = re.compile(r"(^|,)[+-]?\d+,\d+(,|$)")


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

    columns: Columns
    rows: list[Row]
    header: Header
    file: CsvText
    numbers: Sequence[int] = ()  # of those rows
    delimiter: str = ","
    decimal: str = "."
    skipped: Sequence[int] = ()  # the numbers of the rows that the study says to leave out

    @classmethod
    def empty(cls, columns: Columns) -> Self:
        """Return the sheet of a study that has no data yet."""
        return cls(
            columns, [], Header(list(columns.kinds), {name: i for i, name in enumerate(columns.kinds)}), CsvText()
        )

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Self:
        """Read a data file, or raise a ``ValueError`` that has the file, row, column and cause of each mistake."""
        file, sheets = (CsvText(), workbook_grids(path)) if is_workbook(path) else (CsvText.read(path), {})
        if not (spelling.tidy(file.text) or any(sheets.values())):
            return cls.empty(columns)
        try:
            delimiter, grid, top = _find_sheet(sheets, columns) if sheets else _find_header(file, columns)
            header, records, skipped, errors = _records(grid, top, delimiter, columns)
        except ValueError as error:
            raise ValueError(f"{path}, {error}.") from None
        others = (cell for number, cells in grid.items() if number in records for cell in cells)
        marks, decimal = _marks([*records.values()], others, delimiter, columns)
        rows = [columns.experiment(number, record, marks, errors) for number, record in records.items()]
        errors += columns.mixed_percentages(records, rows)
        if errors:
            lines = [f"{path}, row {number}{text}." for number, text in sorted(errors, key=lambda pair: pair[0])]
            count = f"{path} has {len(lines)} mistakes" + f"; here are the first {_LISTED_ERRORS}" * (
                len(lines) > _LISTED_ERRORS
            )
            raise ValueError(lines[0] if len(lines) == 1 else "\n".join([f"{count}:", *lines[:_LISTED_ERRORS]]))
        return cls(columns, rows, header, file, list(records), "," if sheets else delimiter, decimal, skipped)

    def format(self, rows: Sequence[Row], appending: bool = False) -> str:
        """Return rows as CSV in the file's own dialect and columns: under a header, or as the rest of the file."""
        names, text = {place: name for name, place in self.header.places.items()}, io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator=self.file.newline)
        if not (appending and self.file.text):
            writer.writerow(cell if spelling.is_inert(cell) else "" for cell in self.header.cells)
        elif not self.file.text.endswith("\n"):
            text.write(self.file.newline)
        for row in rows:
            cells = {name: self.columns.written(name, value, self.decimal) for name, value in row.items()}
            writer.writerow(cells.get(names.get(place, ""), "") for place in range(len(self.header.cells)))
        return text.getvalue()


def _find_header(file: CsvText, columns: Columns) -> tuple[str, Grid, int]:
    """Return the delimiter, the rows and the number of the first row that has all the study's names."""
    unreadable, grids = [], []
    for delimiter in file.delimiters:
        try:
            grids.append(grid := file.split(delimiter, least_cells=len(columns.kinds)))
        except ValueError as error:
            unreadable.append(error)
            continue
        if top := _top(grid, columns):
            return delimiter, grid, top
    raise unreadable[0] if unreadable else _no_header(grids, columns)


def _find_sheet(sheets: dict[str, Grid], columns: Columns) -> tuple[str, Grid, int]:
    """The same for a workbook, whose cells are read as if tabs were between them."""
    found = {title: top for title, grid in sheets.items() if (top := _top(grid, columns))}
    if len(found) > 1:
        raise ValueError(
            "sheets {!r} and {!r}: both have the study's columns; keep the experiments on one".format(*found)
        )
    if not found:
        raise _no_header(list(sheets.values()), columns)
    [(title, top)] = found.items()
    return "\t", sheets[title], top


def _top(grid: Grid, columns: Columns) -> int | None:
    return next((number for number, cells in grid.items() if len(columns.found_in(cells)) == len(columns.kinds)), None)


def _no_header(grids: list[Grid], columns: Columns) -> ValueError:
    """Say what the likeliest header lacks."""
    rows = [(len(columns.found_in(cells)), number, cells) for grid in grids for number, cells in grid.items()]
    found, number, cells = max(rows, key=lambda row: row[0], default=(0, 1, []))
    present = columns.found_in(cells)
    missing = next(name for name in columns.kinds if name not in present)
    if not missing.isascii() and any(map(is_undecoded, cells)):
        return ValueError(f"row {number}: the header has no column {missing!r}, since {NOT_UTF_8}")
    if not found:
        return ValueError(f"row 1: no row has the study's column names, {list(columns.kinds)}; add them as a header")
    others = [spelling.shorten(cell) for cell in cells if cell and not columns.found_in([cell])]
    hint = f"; the nearest is {nearest(missing, others)!r}" if others else ""
    return ValueError(f"row {number}: the header has no column {missing!r}{hint}")


def _marks(
    records: list[dict[str, str]], others: Iterable[str], delimiter: str, columns: Columns
) -> tuple[dict[str, Mark], str]:
    """Return the decimal mark of each column, and that of the file.

    A column's own numbers decide, then those of the study's other columns, then the rest of the file and its delimiter.
    """
    own = {name: spelling.decimal_marks(record[name] for record in records) for name in columns.numeric}
    shown, usual = set[str]().union(*own.values()), _USUAL_DECIMAL[delimiter]
    if not shown and (shown := spelling.decimal_marks(others)) and not shown & usual:
        shown |= usual  # a column of notes could be of another hand
    in_file = Mark(_only(shown or usual), bool(shown))
    return {
        name: Mark(_only(own[name]), True) if own.get(name) else in_file for name in columns.kinds
    }, in_file.mark or "."


def _header(number: int, cells: list[str], columns: Columns) -> Header | None:
    """Return the row as a header, if it is one."""
    found = columns.found_in(cells)
    if len(found) < len(columns.kinds):
        return None
    for name, places in found.items():
        if len(places) > 1:
            raise ValueError(f"row {number}: columns {places[0] + 1} and {places[1] + 1} could both be {name!r}")
    return Header(cells, {name: place for name, [place] in found.items()})


def _records(
    grid: Grid, top: int, delimiter: str, columns: Columns
) -> tuple[Header, dict[int, dict[str, str]], list[int], list[tuple[int, str]]]:
    """Return the last header, since pasted suggestions bring their own, and each experiment's cells by name.

    Also return the numbers of the rows that are skipped, and what is wrong with those that are no experiments.
    """
    header, records, skipped, errors = _header(top, grid[top], columns), {}, [], []
    assert header is not None
    usual_width = mode(len(cells) for number, cells in grid.items() if number >= top)
    table = [header.record(cells) for number, cells in grid.items() if number > top]
    has_points = any("." in record[name] for record in table for name in columns.numeric)
    under_header, last = False, max(grid)
    for number, cells in grid.items():
        if number < top:
            _check_title(number, delimiter.join(cells), header.record(cells), columns)
            continue
        if repeated := _header(number, cells, columns):
            header, under_header = repeated, True
            continue
        # Where no number shows a decimal point, a surplus cell may come from a decimal comma.
        may_be_split = not has_points and _DECIMAL_COMMA.search(",".join(cells))
        widest, record = len(cells) if delimiter != "," else 0 if may_be_split else usual_width, header.record(cells)
        cause = _other_row(cells, record, under_header, number == last, columns) or _misfit(
            cells, header, widest, columns
        )
        under_header = False
        if cause:
            errors.append((number, f": {cause}"))
        elif any(record.values()) and columns.skips(record):
            skipped.append(number)
        elif any(record.values()):
            records[number] = record
        if len(records) > MAX_ROWS and columns.parameters and columns.outcomes:
            raise ValueError(f"row {number}: a study holds at most {MAX_ROWS:,} experiments, for an exact GP")
    return header, records, skipped, errors


def _other_row(cells: list[str], record: dict[str, str], first: bool, last: bool, columns: Columns) -> str | None:
    """Name a row of units or of totals."""
    filled, label = {name: cell for name, cell in record.items() if cell}, next(cell for cell in cells if cell)
    valid = [cell for name, cell in filled.items() if columns.accepts(name, cell) and name not in columns.labels]
    if first and filled.keys() & columns.numeric and not (valid or any(cell[0].isdigit() for cell in filled.values())):
        return "this looks like a row of units; delete it"
    unset = columns.parameters and not (filled.keys() & columns.parameters or columns.skips(record) or columns.blanks)
    # A note may well say "average". An average of numbers also looks like an experiment, but it comes last.
    whole = all(columns.accepts(name, record[name]) for name in columns.parameters)
    noted = whole and (not last or any(name not in columns.numeric for name in filled))
    if filled and ((last and valid and unset) or (_TOTAL.fullmatch(label) and label not in valid and not noted)):
        return "this looks like a total row; delete it"
    return None


def _check_title(number: int, line: str, record: dict[str, str], columns: Columns) -> None:
    """Refuse data that would be taken for a title: a sorted sheet, or an earlier table that is laid out differently."""
    for delimiter in DELIMITERS:
        cells = [spelling.tidy(cell).strip('"') for cell in line.split(delimiter)]
        if len(found := columns.found_in(cells)) > len(columns.kinds) / 2:
            missing = [name for name in columns.kinds if name not in found]
            cause = f"has no column {missing[0]!r}" if missing else "has another delimiter than the one below"
            raise ValueError(f"row {number}: this header {cause}")
        settings = [columns.accepts(name, record[name]) for name in columns.parameters]
        if columns.could_be_a_result(cells) or (settings and all(settings)):
            raise ValueError(f"row {number}: this experiment is above the header; move it below")


def _misfit(cells: list[str], header: Header, widest: int, columns: Columns) -> str | None:
    """Name a row whose cells may have slipped into the wrong columns. Empty ones may trail it up to ``widest``."""
    width, record = len(header.cells), header.record(cells)
    counts = f"the header has {width} cells but this row has {len(cells)}"
    if any(cells[width:]) or len(cells) > max(width, widest):
        return f"{counts}; name every column, and quote any cell with the delimiter in it"
    # Without its last cells a row is plainly pending, unless a number in it could be an outcome.
    measured = [name for name in [*columns.contexts, *columns.outcomes] if name in columns.numeric]
    lacking = [name for name in columns.outcomes if len(cells) <= header.places[name]]
    if lacking and (not any(record.values()) or any(record[name] for name in measured)):
        return f"{counts}, so column {lacking[0]!r} is missing; give it a cell, even an empty one"
    return None


def _only(marks: set[str]) -> str | None:
    return min(marks) if len(marks) == 1 else None
