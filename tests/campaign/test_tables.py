"""Tables as laboratories and journals keep them: workbooks, percentages, controls, units and totals."""

from dataclasses import replace

import openpyxl
import pytest

from phidro.campaign.columns import Columns
from phidro.campaign.sheet import Sheet
from phidro.space import Categorical, Real
from phidro.study import Outcome

COLUMNS = Columns(
    {"base": Categorical(["KOH", "none", "0.5", "1200"]), "T": Real(0, 2000)}, {"lot": Real(0, 1)}, ["yield"]
)
HEADER = "base,T,lot,yield\n"


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS):
        path = tmp_path / ("data.xlsx" if isinstance(content, openpyxl.Workbook) else "data.csv")
        content.save(path) if path.suffix == ".xlsx" else path.write_bytes(content.encode("cp1252"))
        return Sheet.read(path, columns)

    return read


def workbook(*rows, title="Runs"):
    book = openpyxl.Workbook()
    book.active.title = "Notes"
    sheet = book.create_sheet(title)
    for row in [["A screen"], [], HEADER.strip().split(","), *rows]:
        sheet.append(row)
    return book


def test_a_workbook_reads_like_the_file_that_shows_the_same(read):
    book = workbook(
        ["KOH", 1.125, 0.1 + 0.2, 0.857], [None, 70, 1, 85], [0.5, "80,5", 0, "7 %"], ["none", 60, None, None]
    )
    sheet = book["Runs"]
    sheet["D4"].number_format, sheet["D5"].number_format = "0%", '0"%"'
    sheet.merge_cells("A4:A5")
    shown = HEADER + "KOH,1.125,0.3,85.7%\nKOH,70,1,85\n0.5,80.5,0,7\nnone,60,,\n"
    assert read(book).rows == read(shown).rows
    assert (read(book).numbers, read(book).rows[0]["yield"]) == ([4, 5, 6, 7], 85.7)
    assert read(book).format([{"base": "KOH", "T": 60.0}]).splitlines()[0] == HEADER.strip()


def test_what_a_workbook_leaves_open_is_named(read, tmp_path):
    with pytest.raises(ValueError, match="row 4, column 'yield': its formula was never calculated"):
        read(workbook(["KOH", 60, 0, "=B4/2"]))
    with pytest.raises(ValueError, match="'1,200' is ambiguous"):
        read(workbook(["KOH", "1,200", 0.5, 3.25]))
    twice = workbook(["KOH", 60, 0, 1])
    twice.copy_worksheet(twice["Runs"])
    with pytest.raises(ValueError, match="sheets 'Runs' and 'Runs Copy'"):
        read(twice)
    (tmp_path / "data.xlsx").write_text(HEADER)
    with pytest.raises(ValueError, match="not a workbook that can be read"):
        Sheet.read(tmp_path / "data.xlsx", COLUMNS)


def test_other_bytes_matter_only_where_the_study_looks(read):
    sheet = read("Résumé\nbase,T,lot,yield,µ\nKOH,60,0,85%,café\n")
    assert sheet.rows == [{"base": "KOH", "T": 60, "lot": 0, "yield": 85}]
    assert sheet.format(sheet.rows) == "base,T,lot,yield,\nKOH,60,0,85%,\n"
    with pytest.raises(ValueError, match="row 2, column 'T': this is not UTF-8"):
        read(HEADER + "KOH,60°,0,1\nKOH,60,0,1")
    with pytest.raises(ValueError, match="no column 'T/°C', since this is not UTF-8"):
        read("T/°C,lot,yield\n", replace(COLUMNS, parameters={"T/°C": Real(0, 1)}))


def test_the_study_says_what_blanks_mean(read):
    text = HEADER + ",60,0,1\nKOH,,0,2\nKOH,60,,3\nKOH,70,,\n"
    sheet = read(text, replace(COLUMNS, blanks={"base": "none"}, controls=["T", "lot"]))
    assert sheet.rows == [{"base": "none", "T": 60, "lot": 0, "yield": 1}, {"base": "KOH", "T": 70, "yield": None}]
    assert sheet.skipped == [3, 4]


def test_the_first_twenty_mistakes_come_together_with_units_and_totals_named(read):
    with pytest.raises(ValueError, match="has 26 mistakes; here are the first 20") as error:
        read(HEADER + ",deg C,,%\nKOH,60,0,1\nTotal,,,1\n" + "NaOH,x,0,1\n" * 12)
    _, units, total, *rest = str(error.value).splitlines()
    assert "row 2: this looks like a row of units" in units
    assert "row 4: this looks like a total row" in total
    assert len(rest) == 18
    for text in (HEADER + "KOH,60,0,1\n,,,1\n", "run,T,lot,yield\n1,60,0,1\nAverage,60,0,1\n"):
        with pytest.raises(ValueError, match="row 3: this looks like a total row"):
            read(text, replace(COLUMNS, parameters={"T": Real(0, 1)}))


def test_a_note_or_a_typing_error_is_not_taken_for_totals_or_units(read):
    assert len(read(f"rating,{HEADER}good,KOH,60,0,1\naverage,KOH,70,0,2\n").rows) == 2
    with pytest.raises(ValueError, match="column 'T': '20 C' is not a number"):
        read(HEADER + "KHO,20 C,,\n")
    with pytest.raises(ValueError, match=r"row 3, column 'lot': '0\.2' is ambiguous among percentages"):
        read(HEADER + "KOH,60,10%,1\nKOH,60,0.2,1\n")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (HEADER + 'KOH,"1,200",0.5,1', 1200),
        (HEADER.replace(",", ";") + "KOH;1,200;0.5;1", 1200),
        (HEADER.replace(",", ";") + "KOH;1.200;0,5;1", 1200),
        (HEADER.replace(",", "\t") + "KOH\t1,200\t0,5\t1", 1.2),
        ('mass,base,T,lot,yield\n2.5,KOH,"1,200",0,1', 1200),
    ],
)
def test_other_columns_show_the_decimal_mark(read, text, value):
    assert read(text).rows[0]["T"] == value


def test_numeric_levels_are_read_and_written_in_the_files_mark(read):
    sheet = read(HEADER.replace(",", ";") + "0,5;60;0,5;1\n1.200;60;0;1\n")
    assert [row["base"] for row in sheet.rows] == ["0.5", "1200"]
    assert sheet.format([{"base": "0.5", "T": 60.5}], appending=True) == "0,5;60,5;;\n"


def test_fractions_among_percentages_are_not_guessed(read):
    with pytest.raises(ValueError, match=r"row 3, column 'yield': '0\.85' is ambiguous among percentages"):
        read(HEADER + "KOH,60,0,80%\nKOH,60,0,0.85\nKOH,60,0,0\n")


@pytest.mark.parametrize(
    ("stated", "cells", "doubtful"),
    [
        (Outcome(low=0, high=1), ["0%", "45%", "80%"], True),
        (Outcome(at_least=0.9), ["45%", "80%"], True),
        (Outcome(low=0, high=100, at_most=0.1), ["45%", "80%"], False),
        (Outcome(at_most=0.5), ["0.3%", "1.2%", "9%"], False),
        (Outcome(at_least=90), ["45%", "80%"], False),
        (Outcome(low=0, high=5), ["1%", "2%", "60%"], False),
    ],
)
def test_percentages_are_refused_where_the_study_speaks_of_fractions(read, stated, cells, doubtful):
    text, columns = HEADER + "".join(f"KOH,60,0,{c}\n" for c in cells), replace(COLUMNS, expected={"yield": stated})
    if doubtful:
        with pytest.raises(ValueError, match=r"column 'yield': '80%' counts as 80, but .* fractions"):
            read(text, columns)
    else:
        assert [row["yield"] for row in read(text, columns).rows] == [float(cell[:-1]) for cell in cells]


def test_only_the_mistakes_that_are_shown_seek_their_nearest_level(read, monkeypatch):
    sought = []
    monkeypatch.setattr("phidro.campaign.columns.nearest", lambda text, levels: sought.append(text))
    with pytest.raises(ValueError, match="has over 1,000 mistakes"):
        read(HEADER + "".join(f"base {i},60,0,1\n" for i in range(1500)))
    assert len(sought) == 20
