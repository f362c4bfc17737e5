"""Where a table stands in a file: its sheets, its header, and the rows that are experiments.

Rows are numbered as in a spreadsheet. Each ``ValueError`` starts with the row or the sheet at fault.
"""

import re
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from phidro.campaign import spelling
from phidro.campaign.columns import Columns, Mistake, Record
from phidro.campaign.grids import DELIMITERS, NOT_UTF_8, CsvText, Grid, Worksheet, is_undecoded
from phidro.documents import nearest
from phidro.study.history import MAX_ROWS

TOO_MANY = f"a study holds at most {MAX_ROWS:,} experiments, for an exact GP"
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sums?|means?|averages?|avg|median|st\.? ?dev|summe|mittelwert)\W*", re.I)
_DECIMAL_COMMA = re.compile(r"(^|,)[+-]?\d+,\d+(,|$)")


class Header(NamedTuple):
    """The cells of a header row, and the position of each of the study's columns among them."""

    cells: list[str]
    places: dict[str, int]

    def record(self, cells: list[str]) -> Record:
        """Return a row's cells in the study's columns."""
        return {name: cells[place] if place < len(cells) else "" for name, place in self.places.items()}


class Table(NamedTuple):
    """The rows under a header, by their numbers. ``header`` is the last, since pasted suggestions bring their own."""

    grid: Grid
    delimiter: str
    header: Header
    records: dict[int, Record]
    skipped: list[int]  # the rows that the study says to leave out
    mistakes: dict[int, Mistake]  # in the rows that are no experiments


def text_table(file: CsvText, columns: Columns) -> Table:
    """Return the table under the first row that has all the study's names, with any delimiter."""
    unreadable, grids = [], []
    for delimiter in file.delimiters:
        try:
            grids.append(grid := file.split(delimiter, least_cells=len(columns.kinds)))
        except ValueError as error:
            unreadable.append(error)
            continue
        if top := _top(grid, columns):
            return _table(grid, top, delimiter, columns)
    raise unreadable[0] if unreadable else _no_header(grids, columns)


def sheet_table(sheet: Worksheet, columns: Columns) -> Table:
    """The same for a workbook's sheet, whose cells are read as if tabs were between them."""
    try:
        if not (top := _top(sheet.grid, columns)):
            raise _no_header([sheet.grid], columns)
        _check_replaced(top, sheet, columns)
        return _table(sheet.grid, top, "\t", columns)
    except ValueError as error:
        raise ValueError(f"sheet {sheet.title!r}, {error}") from None


def only_sheet(sheets: Sequence[Worksheet], columns: Columns) -> Worksheet:
    """Return the visible sheet that has the table, unless another may have a part of it."""
    remedy = "keep the table on one visible sheet"
    remedy += ", or list those to read under 'sheets' in the study" * columns.are_experiments
    tops = [(sheet, top) for sheet in sheets if (top := _top(sheet.grid, columns))]
    visible = [(sheet, top) for sheet, top in tops if not sheet.hidden]
    if tops and not visible:
        raise ValueError(f"sheet {tops[0][0].title!r}: only this hidden sheet has all the study's columns; {remedy}")
    if not visible:
        sheets = sorted(sheets, key=lambda sheet: sheet.hidden)
        return max(sheets, key=lambda sheet: max(map(len, map(columns.found_in, sheet.grid.values())), default=-1))
    chosen, top = visible[0]
    header = _header(top, chosen.grid[top], columns)
    for other in sheets:
        if other is not chosen and header and (cause := _likeness(other.grid, header, columns)):
            hidden = " (hidden)" * other.hidden
            raise ValueError(f"sheets {chosen.title!r} and {other.title!r}{hidden}: {cause}; {remedy}")
    return chosen


def _likeness(grid: Grid, header: Header, columns: Columns) -> str | None:
    """Say why a sheet may go on with a table: its header is much the same, or its rows would fit under that one."""
    if _top(grid, columns):
        return "both have the study's columns"
    if not columns.are_experiments:
        return None
    missing, has_outcome = None, False  # of a row above that is nearly the header
    for number, cells in grid.items():
        if missing and (columns.could_be_a_result(cells) or (has_outcome and columns.could_be_a_plan(cells))):
            return f"the second seems to have results too, but no column {missing!r}"
        if len(echoed := columns.echoed_in(cells)) > len(columns.kinds) / 2 and sum(map(bool, cells)) >= len(echoed):
            missing = next(name for name in columns.kinds if name not in columns.found_in(cells))
            has_outcome = not echoed.isdisjoint(columns.outcomes)
        if columns.fits(header.record(cells)):
            return f"row {number} of the second looks like a result too, but is not under the study's column names"
    return None


def _check_replaced(top: int, sheet: Worksheet, columns: Columns) -> None:
    """Refuse a hidden or struck column beside one that seems to have taken its place."""
    cells = sheet.grid[top]
    found = columns.found_in(cells)
    others = [cell for cell in cells if not columns.found_in([cell])]
    for name, (place, *_) in found.items():
        retired = place in sheet.hidden_columns or isinstance(cells[place], spelling.Doubtful)
        if retired and name in columns.echoed_in(others):
            raise ValueError(
                f"row {top}: column {name!r} is hidden or struck through, and another has a name like it; "
                "give the study's name to the one that counts"
            )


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


def _header(number: int, cells: list[str], columns: Columns) -> Header | None:
    """Return the row as a header, if it is one."""
    found = columns.found_in(cells)
    if len(found) < len(columns.kinds):
        return None
    for name, places in found.items():
        if len(places) > 1:
            raise ValueError(f"row {number}: columns {places[0] + 1} and {places[1] + 1} could both be {name!r}")
    return Header(cells, {name: place for name, [place] in found.items()})


def _table(grid: Grid, top: int, delimiter: str, columns: Columns) -> Table:
    header, records, skipped, mistakes = _header(top, grid[top], columns), {}, [], {}
    assert header is not None
    usual_width = mode(len(cells) for number, cells in grid.items() if number >= top)
    table = [header.record(cells) for number, cells in grid.items() if number > top]
    has_points = any("." in record[name] for record in table for name in columns.numeric)
    under_header, last = False, max(grid)
    for number, cells in grid.items():
        if number < top:
            _check_title(number, delimiter.join(filter(None, cells)), header.record(cells), columns)
            continue
        if repeated := _header(number, cells, columns):
            header, under_header = repeated, True
            continue
        widest, record = len(cells), header.record(cells)
        if delimiter == ",":  # where no number shows a decimal point, a surplus cell may come from a decimal comma
            widest = 0 if not has_points and _DECIMAL_COMMA.search(",".join(cells)) else usual_width
        cause = _other_row(cells, record, under_header, number == last, columns)
        if mistake := _doubt(record):
            mistakes[number] = mistake
        elif cause := cause or _misfit(cells, header, widest, columns):
            mistakes[number] = Mistake(cause)
        elif any(record.values()) and columns.skips(record):
            skipped.append(number)
        elif any(record.values()):
            records[number] = record
        under_header = False
        if len(records) > MAX_ROWS and columns.are_experiments:
            raise ValueError(f"row {number}: {TOO_MANY}")
    return Table(grid, delimiter, header, records, skipped, mistakes)


def _doubt(record: Record) -> Mistake | None:
    doubts = (Mistake(cell.cause, name) for name, cell in record.items() if isinstance(cell, spelling.Doubtful))
    return next(doubts, None)


def _other_row(cells: list[str], record: Record, first: bool, last: bool, columns: Columns) -> str | None:
    """Name a row of units or of totals."""
    label = next(filter(None, cells))
    if not (first or last or _TOTAL.fullmatch(label)):
        return None
    filled = {name: cell for name, cell in record.items() if cell}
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


def _check_title(number: int, line: str, record: Record, columns: Columns) -> None:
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
