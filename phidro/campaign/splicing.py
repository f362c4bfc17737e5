"""New rows, spliced into the XML of a workbook.

Saving through openpyxl would drop the values of all formulas, and whatever else it does not know, such as shapes.
"""

import io
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from xml.sax.saxutils import escape

import openpyxl
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import coordinate_to_tuple, get_column_letter

from phidro.campaign import spelling
from phidro.campaign.grids import Range, Style, Worksheet
from phidro.campaign.sheet import Sheet
from phidro.campaign.workbook import range_at
from phidro.space import Row

_Cells = dict[int, str | Decimal]  # by column, from 0


def new_workbook(titles: Sequence[str]) -> bytes:
    """Return a workbook with empty sheets of these titles, or with one."""
    book = openpyxl.Workbook(write_only=True)
    for title in titles or ["Experiments"]:
        book.create_sheet(title)
    book.save(file := io.BytesIO())
    return file.getvalue()


def workbook_with(sheet: Sheet, rows: Sequence[Row]) -> bytes:
    """Return the workbook with rows below all that its sheet shows, and below any formula or merge in their way."""
    worksheet, header = sheet.worksheet, sheet.dialect.header
    assert worksheet is not None
    lines = [{header.places[name]: _stored(sheet, worksheet, name, row[name]) for name in row} for row in rows]
    columns = set[int]().union(*lines)
    if not worksheet.grid:
        lines.insert(0, {place: name for name, place in header.places.items()})
    taken = [each.bottom for each in worksheet.merged if any(each.left <= c + 1 <= each.right for c in columns)]
    last = max([0, *worksheet.grid, *taken, *(worksheet.last_formulas.get(column, 0) for column in columns)])
    percentages = {header.places[name] for name in sheet.dialect.percentages} & worksheet.percent_styles.keys()
    numbered = dict(enumerate(lines, last + 1))
    with zipfile.ZipFile(io.BytesIO(sheet.content)) as source:
        edits: dict[str, Callable[[str], str]] = {
            part: lambda xml: _table_grown(xml, columns, last, len(lines)) for part in _tables(source, worksheet)
        }
        edits[worksheet.part] = lambda xml: _Splice(xml, worksheet, percentages).with_rows(numbered)
        if any(b"</f>" in source.read(name) for name in source.namelist() if "worksheets/" in name):
            # Excel recalculates a workbook that an earlier version saved, so that formulas see the new rows.
            edits["xl/workbook.xml"] = lambda xml: re.sub(r'\bcalcId="\d+"', 'calcId="0"', xml)
        return _edited(source, edits)


def _stored(sheet: Sheet, worksheet: Worksheet, name: str, value: str | float) -> str | Decimal:
    """Return a value as text or as a number. A level is a number if a spreadsheet would show that as the level."""
    if isinstance(value, str):
        number = spelling.readings(value).get(".")
        plain = number is not None and f"{number:.15g}" == spelling.write_number(number, ".") == value
        return Decimal(value) if plain else value
    if name in sheet.dialect.percentages and sheet.dialect.header.places[name] not in worksheet.percent_styles:
        return sheet.written(name, value)  # its percentages were typed as text
    return Decimal(repr(value))


def _edited(source: zipfile.ZipFile, edits: dict[str, Callable[[str], str]]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            with source.open(name) as old, target.open(name, "w") as new:
                if name in edits:
                    new.write(edits[name](old.read().decode()).encode())
                else:
                    shutil.copyfileobj(old, new)
    return file.getvalue()


def _tables(source: zipfile.ZipFile, worksheet: Worksheet) -> list[str]:
    """Return the parts that describe the ranges of a sheet which are formatted as tables."""
    with suppress(KeyError):
        return [
            link.target
            for link in get_dependents(source, get_rels_path(worksheet.part))
            if link.Type.endswith("/table")
        ]
    return []


def _table_grown(xml: str, columns: set[int], last: int, count: int) -> str:
    """Let a table that ends just above the new rows take them in, as it does when they are typed."""
    old = _attribute(xml, "ref")
    span = range_at(old)
    if span.bottom > last + count or span.bottom < last or _attribute(xml, "totalsRowCount") not in ("", "0"):
        return xml
    if not all(span.left <= column + 1 <= span.right for column in columns):
        return xml
    return xml.replace(f'ref="{old}"', f'ref="{_reference(span._replace(bottom=last + count))}"')


class _Splice:
    """A sheet's XML. The new rows may be there already, with formats, or with formulas that show nothing yet."""

    def __init__(self, xml: str, worksheet: Worksheet, percentages: set[int]) -> None:
        self.xml = re.sub(r"<((?:\w+:)?sheetData)\s*/>", r"<\1></\1>", xml)
        self.worksheet, self.percentages = worksheet, percentages
        if not (found := re.search(r"<(\w+:|)sheetData\s*>(.*)</\1sheetData>", self.xml, re.DOTALL)):
            raise ValueError("its sheet is not as spreadsheets save one; open it and save it again.")
        self.data, self.prefix = found, found[1]

    def with_rows(self, lines: dict[int, _Cells]) -> str:
        rows = self._elements("row", self.data[2], int)
        for number, cells in lines.items():
            rows[number] = self._row(number, rows.get(number, ""), cells)

        def grown(dimension: re.Match) -> str:
            span, right = range_at(dimension[2]), max(map(max, lines.values())) + 1
            return dimension[1] + _reference(
                span._replace(right=max(span.right, right), bottom=max(span.bottom, *lines))
            )

        head = re.sub(r'(dimension ref=")([^"]+)', grown, self.xml[: self.data.start(2)])
        return head + "".join(rows[number] for number in sorted(rows)) + self.xml[self.data.end(2) :]

    def _row(self, number: int, old: str, values: _Cells) -> str:
        cells = self._elements("c", old, lambda reference: coordinate_to_tuple(reference)[1])
        for column, value in values.items():
            cells[column + 1] = self._cell(number, column, value, int(_attribute(cells.get(column + 1, ""), "s") or 0))
        attributes = re.findall(r"""\s([\w:]+)=("[^"]*"|'[^']*')""", old.partition(">")[0])
        kept = "".join(f" {name}={value}" for name, value in attributes if name not in ("r", "spans", "hidden"))
        return f'<{self.prefix}row r="{number}"{kept}>{"".join(cells[i] for i in sorted(cells))}</{self.prefix}row>'

    def _cell(self, row: int, column: int, value: str | Decimal, style: int) -> str:
        """Keep the format that the cell has, unless that would give the value another meaning."""
        p, percent = self.prefix, column in self.percentages and isinstance(value, Decimal)
        if self.worksheet.styles[style] != Style(percent):
            style = self.worksheet.percent_styles[column] if percent else 0
        start = f'<{p}c r="{get_column_letter(column + 1)}{row}" s="{style}"'
        if isinstance(value, str):
            return f'{start} t="inlineStr"><{p}is><{p}t>{escape(value)}</{p}t></{p}is></{p}c>'
        return f"{start}><{p}v>{value.scaleb(-2 * percent)}</{p}v></{p}c>"

    def _elements(self, name: str, xml: str, position: Callable[[str], int]) -> dict[int, str]:
        """Return rows or cells by their positions. One that states none follows the one before."""
        tag, elements, at = self.prefix + name, {}, 0
        for element in re.finditer(rf"<{tag}\b([^>]*?)(?:/>|>.*?</{tag}>)", xml, re.DOTALL):
            at = position(stated) if (stated := _attribute(element[1], "r")) else at + 1
            elements[at] = element[0]
        return elements


def _attribute(xml: str, name: str) -> str:
    """Return the first value of an attribute, if there is any."""
    found = re.search(rf"""\s{name}=["']([^"']*)""", xml)
    return found[1] if found else ""


def _reference(span: Range) -> str:
    return f"{get_column_letter(span.left)}{span.top}:{get_column_letter(span.right)}{span.bottom}"
