"""New rows read back as they were meant, and the rest of the file stays as it was."""

import csv
import io
import os
import re
from contextlib import contextmanager

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from phidro.campaign.appending import append_rows
from phidro.campaign.columns import Columns
from phidro.campaign.sheet import Sheet
from phidro.space import Categorical, Integer, Real
from tests.campaign.books import book_of, parts_of, save
from tests.campaign.test_numbers import INTEGERS, REALS

LEVELS = ["a", "a, b", "a; b", 'a "b"', '"a', "007", "1.5", "5%", "NA", "<é> & co"]
COLUMNS = Columns(
    {"x": Real(0, 1e100), "n": Integer(0, 10**16), "k": Categorical(LEVELS)}, {"c": Real(0, 1e100)}, ["y"]
)
HEADER, OLD, NEW = list(COLUMNS.kinds), [0.5, 1, "a", 2, 3], {"x": 0.171, "n": 2, "k": "007"}
ORDERS = st.permutations([*HEADER, "notes"])
# Columns as people type them, with their values.
TYPED = st.sampled_from(
    [
        (["50.5", "60.125"], [50.5, 60.125]),
        (["50,5", "60,125"], [50.5, 60.125]),
        (["1.5%", "0%"], [1.5, 0]),
        (["0,5 %", "12,25 %"], [0.5, 12.25]),
        (["0.5%", "0.25"], [0.5, 0.25]),
        (["85%", "70"], [85, 70]),
        (["1,234.5", "1,200"], [1234.5, 1200]),
        (["1.234,5", "1.200"], [1234.5, 1200]),
        (["3", "4"], [3, 4]),
    ]
)


def suggestions(reals, integers):
    row = st.fixed_dictionaries({"x": reals, "n": integers, "k": st.sampled_from(LEVELS)}, optional={"c": reals})
    return st.lists(row, min_size=1, max_size=4)


def appended(path, rows, titles=()):
    append_rows(path, Sheet.read(path, COLUMNS, titles), rows)
    return Sheet.read(path, COLUMNS, titles)


def pending(rows):
    return [row | {"y": None} for row in rows]


def typed_table(names, x, c):
    """Return two experiments under a header, and their values."""
    cells = [{"x": x[0][i], "n": 1, "k": "a", "c": c[0][i], "y": 7} for i in range(2)]
    values = [row | {"x": x[1][i], "c": c[1][i]} for i, row in enumerate(cells)]
    return [names, *([row.get(name, "") for name in names] for row in cells)], values


@pytest.mark.parametrize("delimiter", ",;\t")
@given(ORDERS, TYPED, TYPED, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), suggestions(REALS, INTEGERS))
def test_rows_added_to_a_csv_file_read_back_exactly(tmp_path_factory, delimiter, names, x, c, newline, ended, rows):
    path, (table, old) = tmp_path_factory.getbasetemp() / "appended.csv", typed_table(names, x, c)
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline).writerows(table)
    path.write_bytes(before := text.getvalue().removesuffix("" if ended else newline).encode())
    printed = Sheet.read(path, COLUMNS).format(rows).encode()
    assert appended(path, rows).rows == old + pending(rows)
    assert path.read_bytes().startswith(before)
    assert set(re.findall(rb"\r\n|\r|\n", path.read_bytes())) == {newline.encode()}
    assert Sheet.parse(text.getvalue().encode() + printed, path, COLUMNS).rows == old + pending(rows)


@given(
    ORDERS,
    TYPED,
    st.sampled_from(["General", "0.0%", "@", "d-mmm"]),
    st.booleans(),
    suggestions(REALS.map(lambda number: float(f"{number:.15g}")), st.integers(-(10**14), 10**14)),
)
def test_rows_added_to_a_workbook_read_back_exactly(tmp_path_factory, names, c, waiting, percent, rows):
    table, old = typed_table(names, ([0.015, 0.5], [1.5, 50] if percent else [0.015, 0.5]), c)
    book = book_of(runs=table)
    for row, style in enumerate([*["0%" if percent else "General"] * 2, waiting], 2):
        book["runs"].cell(row, names.index("x") + 1).number_format = style
    path = save(book, tmp_path_factory.getbasetemp() / "appended.xlsx")
    assert appended(path, rows).rows == old + pending(rows)


def test_a_workbook_keeps_its_charts_formulas_and_formats_and_its_table_grows(tmp_path):
    book = book_of(runs=[HEADER, [*OLD[:4], "=1+2"]], notes=[["keep me"]])
    runs, chart = book["runs"], BarChart()
    chart.add_data(Reference(runs, 1, 1, 1, 2))
    runs.add_chart(chart, "H2")
    runs.add_table(Table(displayName="Runs", ref="A1:E2"))
    runs["A2"].number_format, runs["B3"].font, runs["C3"].font = "0%", Font(bold=True), Font(strike=True)
    path = save(book, tmp_path / "d.xlsx", ("<f>1+2</f>", "<f>1+2</f><v>3</v>"))
    before = parts_of(path)
    assert appended(path, [NEW, NEW]).rows[0]["y"] == 3
    changed = {name for name, content in parts_of(path).items() if before.pop(name) != content}
    assert (changed, before) == ({"xl/worksheets/sheet1.xml", "xl/tables/table1.xml", "xl/workbook.xml"}, {})
    runs = openpyxl.load_workbook(path)["runs"]
    assert list(runs.values)[1:] == [(0.5, 1, "a", 2, "=1+2"), *[(0.00171, 2, "007", None, None)] * 2]
    assert (runs["A4"].number_format, runs["B3"].font.b, runs.tables["Runs"].ref) == ("0%", True, "A1:E4")
    assert openpyxl.load_workbook(path, read_only=True)["runs"].max_row == 4


@pytest.mark.parametrize(("column", "number"), [("E", 3), ("A", 4)])
def test_a_formula_that_shows_nothing_yet_is_never_overwritten(tmp_path, column, number):
    formula = f'<c r="{column}3" t="str"><f>""</f><v></v></c>'
    changes = ("</sheetData>", f'<row r="3">{formula}</row></sheetData>'), ('fullCalcOnLoad="1"', "")
    path = save(book_of(runs=[HEADER, OLD]), tmp_path / "d.xlsx", *changes)
    assert appended(path, [NEW]).numbers == [2, number]
    assert formula.encode() in parts_of(path)["xl/worksheets/sheet1.xml"]


def test_the_last_sheet_that_the_study_names_takes_the_rows(tmp_path):
    path = save(book_of(two=[], one=[HEADER, OLD]), tmp_path / "d.xlsx")
    assert appended(path, [NEW], ["one", "two"]).numbers == ["2 of sheet 'one'", "2 of sheet 'two'"]


@pytest.fixture(params=["d.csv", "d.xlsx"])
def path(request, tmp_path):
    append_rows(tmp_path / request.param, Sheet.empty(COLUMNS), [NEW])
    return tmp_path / request.param


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_leaves_the_file_as_it_was(path):
    before = path.read_bytes()
    with pytest.raises(OSError, match="Nothing was added"), files_limited_to(len(before) + 3):
        appended(path, [NEW] * 9)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_file_that_was_changed_meanwhile_is_left_alone(path):
    stale = Sheet.read(path, COLUMNS)
    appended(path, [NEW])
    with pytest.raises(ValueError, match="changed since it was read"):
        append_rows(path, stale, [NEW])
    assert len(Sheet.read(path, COLUMNS).rows) == 2


def test_rows_that_would_make_the_file_unreadable_are_not_added(path, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setattr("phidro.campaign.layout.MAX_ROWS", 2)
    with pytest.raises(ValueError, match=r"Nothing was added .* a study holds at most"):
        appended(path, [NEW] * 2)
    assert path.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs permissions and links")
def test_permissions_and_links_stay(path):
    path.chmod(0o600)
    (link := path.with_stem("link")).symlink_to(path)
    appended(link, [NEW])
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(Sheet.read(path, COLUMNS).rows)) == (True, 0o600, 2)
