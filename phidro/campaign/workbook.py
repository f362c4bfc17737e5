"""The cells of a workbook, as the text that they show but with all their digits.

openpyxl's parts are used one by one. Its ``load_workbook`` gives a formula or its value but never both, and makes an
object for every cell of a merged or linked range, however large.
"""

import io
import re
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring, iterparse

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import range_boundaries
from openpyxl.worksheet._reader import COL_TAG, FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import REL_NS, SHEET_MAIN_NS

from phidro.campaign.grids import MAX_BYTES, MAX_COLUMNS, MAX_LINES, Range, Style, Worksheet
from phidro.campaign.spelling import Doubtful, Exact, tidy, write_number
from phidro.documents import hint

_MAX_MERGED_ROWS = 100_000  # over all the merged ranges of a workbook
_LONGEST = 1_000  # characters of a cell that are kept: far more than any name, level or number has
_STRICT = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": SHEET_MAIN_NS.encode(),
    b"http://purl.oclc.org/ooxml/officeDocument/relationships": REL_NS.encode(),
}
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')  # of a number format: text, padding, colours and conditions
_DAMAGED = (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, LookupError, SyntaxError, TypeError, ValueError)
_TRUE, _FALSE = ("1", "true"), ("0", "false")
_UNCALCULATED = Doubtful.because(
    "#NOT CALCULATED", "its formula was never calculated; recalculate all formulas, then save the workbook"
)
_STRUCK = "the cell is struck through; delete the row if it should not count, or else remove the line"
_TWO_FORMATS = "the cell's format shows only some numbers as percentages; give it a plain one"


class _Refusal(Exception):
    """The rest of a sentence that starts with the file's name."""


class _Archive(zipfile.ZipFile):
    """Gives out a limited number of bytes, in the one of the standard's two namespaces that openpyxl knows."""

    unpacked = 0

    def open(self, name: Any, *_: Any, **__: Any) -> Any:
        self.unpacked += self.getinfo(name).file_size
        if self.unpacked > 2 * MAX_BYTES:
            raise _Refusal(f"holds more than {2 * MAX_BYTES:,} bytes of cells, the limit for a workbook.")
        with super().open(name) as part:
            content = part.read()
        for strict, usual in _STRICT.items():
            content = content.replace(strict, usual)
        return io.BytesIO(content)


def read_workbook(content: bytes, path: Path, titles: Sequence[str] = ()) -> list[Worksheet]:
    """Return the sheets with these titles, or else all, or raise a ``ValueError`` that names the file and the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that are not read
            book = _Book(content)
            return [book.filled(sheet) for sheet in book.sheets(titles)]
    except _Refusal as error:
        raise ValueError(f"{path} {error}") from None
    except _DAMAGED:
        raise ValueError(f"{path} is not a workbook that can be read; save it as .xlsx, with no password.") from None


def range_at(reference: str) -> Range:
    """Return the range that a text such as A1:C3 or A:C stands for."""
    left, top, right, bottom = range_boundaries(reference)
    return Range(left or 1, top or 1, right or 2**14, bottom or 2**20)


class _Book:
    """An open workbook. It is ``uncalculated`` if it says that its formulas have yet to be worked out."""

    def __init__(self, content: bytes) -> None:
        self.reader = reader = ExcelReader(io.BytesIO(content), keep_links=False, rich_text=True)
        reader.archive = _Archive(io.BytesIO(content))
        reader.read_manifest()
        reader.read_strings()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self.parent = book = reader.wb  # the name under which a cell seeks its styles
        self.parser = WorkSheetParser(
            None, reader.shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats, rich_text=True
        )
        cells = (ReadOnlyCell(self, 1, 1, None, style_id=i) for i in range(len(book._cell_styles)))
        self.styles = [
            Style(_is_percent(cell.number_format), bool(cell.font.strike), i in book._date_formats)
            for i, cell in enumerate(cells)
        ]
        root = fromstring(reader.archive.read(reader.parser.workbook_part_name))
        self.uncalculated = any(  # openpyxl takes a missing fullCalcOnLoad for true
            each.get("fullCalcOnLoad") in _TRUE or each.get("calcOnSave") in _FALSE
            for each in root.iterfind("{*}calcPr")
        )
        self.merged_rows = 0

    def sheets(self, titles: Sequence[str]) -> list[Worksheet]:
        """Return the sheets, still without their cells. A title may be in another letter case."""
        sheets = {
            sheet.name: Worksheet(sheet.name, link.target, sheet.state != "visible", self.styles)
            for sheet, link in self.reader.parser.find_sheets()
            if link.Type.endswith("/worksheet")
        }
        if not sheets:
            raise _Refusal("has no sheet of cells.")
        named = []
        for title in titles:
            alike = (
                [title] if title in sheets else [name for name in sheets if tidy(name).casefold() == title.casefold()]
            )
            if len(alike) != 1:
                raise _Refusal(f"has no sheet {title!r}; {hint(title, list(sheets))}")
            named += alike
        return [sheets[name] for name in dict.fromkeys(named or sheets)]

    def filled(self, sheet: Worksheet) -> Worksheet:
        """Read a sheet's cells into it."""
        texts, self.parser.row_counter = defaultdict[int, dict[int, str]](dict), 0
        for _, element in iterparse(self.reader.archive.open(sheet.part)):
            if element.tag == ROW_TAG:
                self._read_row(element, sheet, texts)
                element.clear()
            elif element.tag == COL_TAG and element.get("hidden") in _TRUE:
                first, last = int(element.attrib["min"]), int(element.attrib["max"])
                sheet.hidden_columns.update(range(first - 1, min(last, MAX_COLUMNS)))
            elif element.tag == f"{{{SHEET_MAIN_NS}}}mergeCell":
                sheet.merged.append(range_at(element.attrib["ref"]))
        self._merge(sheet.merged, texts)
        width = max((max(cells) + 1 for cells in texts.values() if cells), default=0)
        for row in sorted(row for row in texts if texts[row]):
            sheet.grid[row] = cells = [""] * width
            for column, text in texts[row].items():
                cells[column] = text
        return sheet

    def _read_row(self, element: Element, sheet: Worksheet, texts: dict[int, dict[int, str]]) -> None:
        number, cells = self.parser.parse_row(element)
        if element.get("hidden") in _TRUE:
            sheet.hidden_rows.add(number)
        for source, cell in zip(element, cells, strict=True):
            row, column, value = cell["row"], cell["column"] - 1, cell["value"]
            if formula := source.find(FORMULA_TAG) is not None:
                sheet.last_formulas[column] = row
            # Programs that calculate nothing store no value, or a 0. A result of "" is stored as text.
            if formula and not value and (self.uncalculated or (value is None and cell["data_type"] == "n")):
                texts[row][column] = _UNCALCULATED
            elif value is not None and (text := _shown(value, self.styles[cell["style_id"]])):
                texts[row][column] = text
                if isinstance(text, Exact) and text.endswith("%"):
                    sheet.percent_styles[column] = cell["style_id"]
            else:
                continue
            if row > MAX_LINES or column >= MAX_COLUMNS:
                raise _Refusal(
                    f"has more than {MAX_LINES:,} rows or {MAX_COLUMNS} columns on sheet {sheet.title!r}, "
                    "the limits for a data file."
                )

    def _merge(self, ranges: list[Range], texts: dict[int, dict[int, str]]) -> None:
        """Let the first cell of each range speak for all of its rows, and drop any value that it covers."""
        filled = sorted(texts)
        for left, top, right, bottom in ranges:
            rows: Sequence[int] = filled[bisect_left(filled, top) : bisect_right(filled, bottom)]
            if (text := texts[top].get(left - 1)) and bottom <= MAX_LINES:
                rows = range(top, bottom + 1)
            self.merged_rows += len(rows)
            if self.merged_rows > _MAX_MERGED_ROWS:
                raise _Refusal(f"has merged cells over more than {_MAX_MERGED_ROWS:,} rows in all, the limit.")
            for row in rows:
                texts[row] = {column: cell for column, cell in texts[row].items() if not left <= column + 1 <= right}
                if text:
                    texts[row][left - 1] = text


@lru_cache(maxsize=256)
def _is_percent(number_format: str) -> bool | None:
    """A format has sections for different numbers. A % sign that is only text or padding multiplies nothing."""
    sections = _LITERALS.sub("", number_format).split(";")
    percent = {"%" in section for section in sections if re.search("[0#]|General", section)}
    return any(percent) if len(percent) < 2 else None


def _shown(value: Any, style: Style) -> str:
    struck = style.struck
    if type(value) in (int, float):
        number = float(Decimal(f"{value:.15g}").scaleb(2 if style.percent else 0))  # a spreadsheet keeps 15 digits
        text: str = Exact(write_number(number, ".") + "%" * bool(style.percent))
        if style.percent is None and number:
            return Doubtful.because(text, _TWO_FORMATS)
    else:
        struck |= isinstance(value, CellRichText) and any(isinstance(p, TextBlock) and p.font.strike for p in value)
        text = _text(str(value))
    return Doubtful.because(text, _STRUCK) if struck and text else text


@lru_cache(maxsize=4096)
def _text(stored: str) -> str:
    text = tidy(stored.replace("_x000D_", " "))  # a carriage return
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
