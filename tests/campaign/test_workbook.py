"""A workbook gives the rows that it shows, or a message that names the cause."""

import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from phidro.campaign import Study
from phidro.campaign.columns import Columns
from phidro.campaign.sheet import Sheet
from phidro.space import Categorical, Real
from tests.campaign.books import book_of, save

COLUMNS = Columns({"base": Categorical(["KOH", "CsF"]), "dose": Real(0, 0.5)}, {"T": Real(0, 99)}, ["yield"])
HEADER, CELLS = list(COLUMNS.kinds), [["KOH", 0.25, 20, 7.5], ["CsF", 0.5, 60, 0]]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]


@pytest.fixture
def book():
    return book_of(runs=[HEADER, *CELLS])


@pytest.fixture
def read(tmp_path):
    return lambda book, *changes, titles=(): Sheet.read(save(book, tmp_path / "d.xlsx", *changes), COLUMNS, titles)


def after_the_cells(xml):
    return "</sheetData>", f"</sheetData>{xml}"


def test_strict_open_xml_is_read(read, book):
    usual, strict = "schemas.openxmlformats.org/{}/2006/{}", "purl.oclc.org/ooxml/{}/{}"
    names = [("spreadsheetml", "main"), ("officeDocument", "relationships")]
    assert read(book, *[(usual.format(*name), strict.format(*name)) for name in names]).rows == ROWS


@pytest.mark.parametrize(
    ("flags", "calculated"), [("", True), ('fullCalcOnLoad="1"', False), ('calcMode="manual" calcOnSave="0"', False)]
)
def test_a_formulas_zero_is_a_result_only_if_it_was_calculated(read, book, flags, calculated):
    changes = ("<v>0</v>", "<f>B3-0.5</f><v>0</v>"), ("<v>7.5</v>", "<f>15/2</f><v>7.5</v>")
    if calculated:
        assert read(book, *changes, ('fullCalcOnLoad="1"', flags)).rows == ROWS
    else:
        with pytest.raises(ValueError, match=r"^[^\n]*row 3, column 'yield': its formula was never calculated"):
            read(book, *changes, ('fullCalcOnLoad="1"', flags))


@pytest.mark.parametrize(
    ("style", "value"),
    [("0.0_%", 7.5), ("0*%", 7.5), ('0"%"', 7.5), ("0\\%", 7.5), ("[$%-409]0", 7.5), ("0%_);[Red](0%);-", 750)],
)
def test_only_a_true_percent_format_multiplies(read, book, style, value):
    book["runs"]["D2"].number_format = style
    assert read(book).rows[0]["yield"] == value


@pytest.mark.parametrize(
    ("place", "attribute", "value", "message"),
    [
        ("D2", "number_format", "[<1]0%;0", "row 2, column 'yield': the cell's format shows only some"),
        ("A3", "font", Font(strike=True), "row 3, column 'base': the cell is struck through"),
        ("D3", "value", CellRichText([TextBlock(InlineFont(strike=True), "1"), "2"]), "row 3, .* struck through"),
        ("A20001", "value", "note", "more than 20,000 rows or 500 columns on sheet 'runs'"),
    ],
)
def test_a_cell_that_may_not_mean_what_it_holds_is_named(read, book, place, attribute, value, message):
    setattr(book["runs"][place], attribute, value)
    with pytest.raises(ValueError, match=message):
        read(book)


def test_fractions_that_are_shown_as_percentages_are_not_taken_far_out_of_range(read, book):
    book["runs"]["B2"].number_format = book["runs"]["B3"].number_format = "0.0%"
    with pytest.raises(ValueError, match="row 3, column 'dose': '50%' counts as 50, but"):
        read(book)


def test_hidden_rows_count_and_are_listed_but_a_replaced_hidden_column_is_refused(read, book):
    book["runs"].row_dimensions[3].hidden = book["runs"].column_dimensions["D"].hidden = True
    assert (read(book).rows, read(book).hidden) == (ROWS, [3])
    book["runs"]["E1"] = "Yield (%)"
    with pytest.raises(ValueError, match="column 'yield' is hidden or struck through, and another"):
        read(book)


def test_a_hidden_sheet_is_read_only_by_name(read):
    book = book_of(new=[[*HEADER[:3], "yield (%)"], *CELLS], old=[HEADER, CELLS[0]])
    book["old"].sheet_state = "hidden"
    with pytest.raises(ValueError, match="sheet 'old': only this hidden sheet"):
        read(book)
    assert read(book, titles=["Old"]).rows == ROWS[:1]


@pytest.mark.parametrize(
    "rows",
    [
        [["base", "dose", "T", "yeild"], CELLS[0]],
        [["Plate 2"], ["yield/%", "T (°C)", "dose [g]", "Base used"], CELLS[0][::-1]],
        [["base", "dose", "T", "yield (%)"], ["KOH", 0.1]],
        CELLS,
    ],
)
def test_a_second_sheet_of_experiments_is_never_dropped(read, rows):
    with pytest.raises(ValueError, match=r"sheets 'runs' and 'more': .* under 'sheets' in the study"):
        read(book_of(runs=[HEADER, *CELLS], more=rows))


def test_titles_that_differ_only_in_a_space_are_two_sheets(read):
    book = book_of(**{"runs": [HEADER, CELLS[0]], "runs ": [HEADER, CELLS[1]]})
    assert read(book, titles=["runs", "runs ", "runs"]).rows == ROWS
    with pytest.raises(ValueError, match="both have the study's columns"):
        read(book)


def test_sheets_of_notes_plans_and_calibrations_are_passed_over(read):
    others = {
        "notes": [["We vary base, dose and T to raise the yield."], ["KOH", 0.85]],
        "plan": [["base", "dose", "T"], ["KOH", 0.1, 20]],
        "calibration": [["mg", "area", "height", "width"], [1, 0.2, 3, 4]],
        "empty": [],
    }
    assert read(book_of(**others, runs=[HEADER, *CELLS])).rows == ROWS


def test_the_sheets_that_a_study_names_are_read_together(read, tmp_path):
    book = book_of(two=[["Plate 2"], HEADER[::-1], CELLS[1][::-1]], one=[HEADER, CELLS[0]], old=[HEADER, *CELLS])
    sheet = read(book, titles=["one", "two"])
    assert (sheet.rows, sheet.numbers) == (ROWS, ["2 of sheet 'one'", "3 of sheet 'two'"])
    settings = {"parameters": {"dose": {"low": 0, "high": 1}}, "contexts": {"T": {"low": 0, "high": 99}}}
    study = Study.checked(settings | {"outcome": "yield", "radius": "1", "sheets": ["one", "two"]})
    assert study.optimizer(tmp_path / "d.xlsx").history["yield"].tolist() == [7.5, 0]
    with pytest.raises(ValueError, match="has no sheet 'tow'"):
        read(book, titles=["one", "tow"])
    book["two"]["A3"] = "n/a"
    with pytest.raises(ValueError, match="row 3 of sheet 'two', column 'yield'"):
        read(book, titles=["one", "two"])
    book["two"]["A2"] = "yield (%)"
    with pytest.raises(ValueError, match="sheet 'two', row 2: the header has no column 'yield'"):
        read(book, titles=["one", "two"])


def test_ranges_of_any_size_are_not_laid_out(read, book):
    book["runs"]["F1"] = "notes"
    merged = '<mergeCells><mergeCell ref="F1:XFD1048576"/></mergeCells>'
    linked = '<hyperlinks><hyperlink ref="A9:XFD1048576" location="A1"/></hyperlinks>'
    assert read(book, after_the_cells(merged + linked), ('ref="A1:F3"', 'ref="A1"')).rows == ROWS
    with pytest.raises(ValueError, match="merged cells over more than 100,000 rows"):
        read(book, after_the_cells("<mergeCells>" + '<mergeCell ref="F1:F20000"/>' * 6 + "</mergeCells>"))


def test_a_value_under_a_merged_cell_is_not_read(read, book):
    merged = after_the_cells('<mergeCells><mergeCell ref="C2:D3"/></mergeCells>')
    assert [(row["T"], row["yield"]) for row in read(book, merged).rows] == [(20, None)] * 2
