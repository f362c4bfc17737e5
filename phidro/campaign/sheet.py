"""A study's data file: its experiments, and new rows written to match."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from phidro.campaign import spelling
from phidro.campaign.columns import Columns, Mark, Mistake, Record
from phidro.campaign.grids import CsvText, Worksheet, content_of, worksheets
from phidro.campaign.layout import TOO_MANY, Header, Table, only_sheet, sheet_table, text_table
from phidro.space import Row
from phidro.study.history import MAX_ROWS

RowName = int | str  # a row's number as in a spreadsheet or, among several sheets, "12 of sheet 'plate 2'"
_Place = tuple[int, int]  # the position of a sheet among those that are read, and the number of a row

_LISTED_MISTAKES = 20
_COUNTED_MISTAKES = 1_000
_USUAL_DECIMAL = {",": {"."}, ";": {","}, "\t": {".", ","}}  # by delimiter, for a file whose numbers do not show it


@dataclass(frozen=True)
class Dialect:
    """The way that a table is written, which new rows keep to."""

    header: Header
    delimiter: str = ","
    width: int = 0  # of a row, where empty cells trail beyond the header
    decimals: Mapping[str, str] = field(default_factory=dict)  # the mark of each column
    percentages: Collection[str] = ()  # the columns whose numbers have a % sign


@dataclass(frozen=True)
class Sheet:
    """The experiments in a data file, as ``Optimizer.tell`` takes them, and the file as it was when it was read."""

    columns: Columns
    dialect: Dialect
    titles: Sequence[str] = ()  # of the sheets that the study names
    content: bytes = b""
    file: CsvText = field(default_factory=CsvText)
    worksheet: Worksheet | None = None  # the one that takes new rows
    rows: list[Row] = field(default_factory=list)
    numbers: Sequence[RowName] = ()  # of those rows
    skipped: Sequence[RowName] = ()  # the rows that the study says to leave out
    hidden: Sequence[RowName] = ()  # the rows that count though a workbook does not show them

    @classmethod
    def empty(cls, columns: Columns, titles: Sequence[str] = ()) -> Self:
        """Return the sheet of a study that has no data yet."""
        header = Header(list(columns.kinds), {name: place for place, name in enumerate(columns.kinds)})
        return cls(columns, Dialect(header), titles)

    @classmethod
    def read(cls, path: Path, columns: Columns, titles: Sequence[str] = ()) -> Self:
        """Read a data file, or raise a ``ValueError`` that has the file, row, column and cause of each mistake."""
        return cls.parse(content_of(path), path, columns, titles)

    @classmethod
    def parse(cls, content: bytes, path: Path, columns: Columns, titles: Sequence[str] = ()) -> Self:
        """The same for a file that has, or would have, this content."""
        sheets = worksheets(content, path, titles)
        file = CsvText() if sheets else CsvText.parse(content, path)
        try:
            if sheets and not titles:
                sheets = [only_sheet(sheets, columns)]
            filled = [sheet for sheet in sheets if sheet.grid]
            tables = [sheet_table(sheet, columns) for sheet in filled]
            if spelling.tidy(file.text):
                tables = [text_table(file, columns)]
        except ValueError as error:
            raise ValueError(f"{path}, {error}.") from None
        worksheet = sheets[-1] if sheets else None
        blank = replace(cls.empty(columns, titles), content=content, file=file, worksheet=worksheet)
        return blank._holding(tables, filled, path) if tables else blank

    def format(self, rows: Sequence[Row], appending: bool = False) -> str:
        """Return rows as CSV in the file's own dialect and columns: under a header, or as the rest of the file."""
        dialect, text = self.dialect, io.StringIO()
        writer = csv.writer(text, delimiter=dialect.delimiter, lineterminator=self.file.newline)
        if appending and self.file.text and not self.file.text.endswith("\n"):
            text.write(self.file.newline)
        if not (appending and spelling.tidy(self.file.text)):
            writer.writerow(cell if spelling.is_inert(cell) else "" for cell in dialect.header.cells)
        for row in rows:
            cells = [""] * max(len(dialect.header.cells), dialect.width)
            for name, value in row.items():
                cells[dialect.header.places[name]] = self.written(name, value)
            writer.writerow(cells)
        return text.getvalue()

    def written(self, name: str, value: Any) -> str:
        """Return the cell for a value, with its column's decimal mark and any % sign."""
        return self.columns.written(name, value, self.dialect.decimals.get(name, "."), name in self.dialect.percentages)

    def _holding(self, tables: list[Table], sheets: list[Worksheet], path: Path) -> Self:
        """Return the sheet with the experiments of these tables, each of which has decimal marks of its own."""

        def named(places: Iterable[_Place]) -> list[RowName]:
            return [f"{row} of sheet {sheets[i].title!r}" if len(sheets) > 1 else row for i, row in places]

        records = {(i, row): record for i, table in enumerate(tables) for row, record in table.records.items()}
        mistakes = [((i, row), each) for i, table in enumerate(tables) for row, each in table.mistakes.items()]
        if len(records) > MAX_ROWS and self.columns.are_experiments:
            raise ValueError(f"{path}: {TOO_MANY}.")
        places, rows, marks = list(records), [], [_marks(table, self.columns) for table in tables]
        for place, record in records.items():
            row, found = self.columns.experiment(record, marks[place[0]][0])
            rows.append(row)
            mistakes += [(place, each) for each in found]
            if len(mistakes) > _COUNTED_MISTAKES:
                break
        mistakes += [(places[i], each) for i, each in self.columns.doubtful_percentages([*records.values()], rows)]
        if mistakes:
            mistakes.sort(key=lambda pair: pair[0])
            raise _refusal(path, named(place for place, _ in mistakes), [each for _, each in mistakes])
        return replace(
            self,
            dialect=self._dialect(tables[-1], *marks[-1], [*records.values()]),
            rows=rows,
            numbers=named(places),
            skipped=named((i, row) for i, table in enumerate(tables) for row in table.skipped),
            hidden=named((i, row) for i, row in places if sheets and row in sheets[i].hidden_rows),
        )

    def _dialect(self, table: Table, marks: dict[str, Mark], decimal: str, records: list[Record]) -> Dialect:
        decimals = {name: mark.mark or decimal for name, mark in marks.items()}
        percentages = [name for name in self.columns.numeric if _all_percentages(record[name] for record in records)]
        if self.worksheet:
            return Dialect(table.header, ",", 0, decimals, percentages)
        return Dialect(table.header, table.delimiter, len(table.grid[max(table.grid)]), decimals, percentages)


def _refusal(path: Path, rows: list[RowName], mistakes: list[Mistake]) -> ValueError:
    lines = [f"{path}, row {row}{mistake}." for row, mistake in zip(rows[:_LISTED_MISTAKES], mistakes, strict=False)]
    count = len(mistakes) if len(mistakes) <= _COUNTED_MISTAKES else f"over {_COUNTED_MISTAKES:,}"
    heading = f"{path} has {count} mistakes" + f"; here are the first {len(lines)}" * (len(mistakes) > len(lines))
    return ValueError(lines[0] if len(lines) == 1 else "\n".join([f"{heading}:", *lines]))


def _all_percentages(cells: Iterable[str]) -> bool:
    """Return whether some cell has a % sign, and no number but 0 lacks one."""
    cells = list(cells)
    plain = (cell for cell in cells if not cell.endswith("%"))
    return any(cell.endswith("%") for cell in cells) and not any(any(spelling.readings(c).values()) for c in plain)


def _marks(table: Table, columns: Columns) -> tuple[dict[str, Mark], str]:
    """Return the decimal mark of each column, and that of the file.

    A column's own numbers decide, then those of the study's other columns, then the rest of the file and its delimiter.
    """
    records = table.records.values()
    others = (cell for number in table.records for cell in filter(None, table.grid[number]))
    own = {name: spelling.decimal_marks(record[name] for record in records) for name in columns.numeric}
    shown, usual = set[str]().union(*own.values()), _USUAL_DECIMAL[table.delimiter]
    if not shown and (shown := spelling.decimal_marks(others)) and not shown & usual:
        shown |= usual  # a column of notes could be of another hand
    in_file = Mark(_only(shown or usual), bool(shown))
    marks = {name: Mark(_only(own[name]), True) if own.get(name) else in_file for name in columns.kinds}
    return marks, in_file.mark or "."


def _only(marks: set[str]) -> str | None:
    return min(marks) if len(marks) == 1 else None
