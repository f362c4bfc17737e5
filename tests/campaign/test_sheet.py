import pytest

from phidro.campaign.columns import Columns
from phidro.campaign.sheet import Sheet
from phidro.space import Categorical, Integer, Real

GASES = ["CO", "Co", "NA", "None", "007", "no", "café, crème", "0.5"]
COLUMNS = Columns({"gas": Categorical(GASES), "speed": Integer(0, 5000)}, {"heat": Real(-20, 40)}, ["cost"])
HEADER = "gas,speed,heat,cost\n"
CLEAN = HEADER + "CO,1200,-5.5,1234.5\nCo,3,0.25,1.125\nNA,4,,failed\nNone,5,2,\n007,6,,\nno,7,99,1e-3\n0.5,8,1,2\n"
ROWS = [
    {"gas": "CO", "speed": 1200, "heat": -5.5, "cost": 1234.5},
    {"gas": "Co", "speed": 3, "heat": 0.25, "cost": 1.125},
    {"gas": "NA", "speed": 4, "cost": "failed"},
    {"gas": "None", "speed": 5, "heat": 2, "cost": None},
    {"gas": "007", "speed": 6, "cost": None},
    {"gas": "no", "speed": 7, "heat": 99, "cost": 0.001},
    {"gas": "0.5", "speed": 8, "heat": 1, "cost": 2},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234,5", "1.234,5").replace("1200", "1\xa0200"),
    "a mark for each column": CLEAN.replace(",", ";").replace("-5.5", "-5,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": 'Screen of "gas", by speed; 2 runs\ncost,in euros\n\n' + CLEAN,
    "extra columns": "".join(f'{i},{line},"a, b\nc",\n' for i, line in enumerate(CLEAN.splitlines())) + "9,,,,,,\n",
    "long cell": CLEAN.replace("cost", "cost,notes").replace("1234.5", "1234.5," + "x" * 200_000),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n "),
    "quotes": "".join('"' + '" , "'.join(line.split(",")) + '"\n' for line in CLEAN.splitlines()),
    "case": CLEAN.replace(HEADER, HEADER.title()).replace("None", "NONE").replace("failed", "Failed"),
    "typed numbers": CLEAN.replace("-5.5", "\u22125.5").replace(",3,0.25", ",3.0,.25"),
    "short pending row": CLEAN.replace("007,6,,", "007,6"),
    "second header": CLEAN.replace("0.5,8,1,2", "cost,heat,speed,gas\n2,1,8,0.5"),
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Sheet.read(tmp_path / "data.csv", COLUMNS)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one_and_takes_new_rows_exactly(read, form):
    sheet = read(SAVED[form])
    assert sheet.rows == ROWS
    new = [{"gas": "café, crème", "speed": 1000, "heat": 1.125}, {"gas": "007", "speed": 0, "heat": -1 / 3e7}]
    ended = SAVED[form] + "\n"
    for text in (SAVED[form] + sheet.format(new, appending=True), ended + sheet.format(new)):
        assert read(text).rows == ROWS + [row | {"cost": None} for row in new]


def test_new_rows_are_written_in_the_files_own_dialect_and_columns(read):
    sheet = read("Cost;=cmd();Speed;gas;heat;notes\r\n1,5;;2;CO;3;\r\n")
    assert sheet.format([{"gas": "no", "speed": 4, "heat": 0.75}]) == "Cost;;Speed;gas;heat;notes\r\n;;4;no;0,75;\r\n"


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", HEADER])
def test_an_empty_file_or_a_bare_header_has_no_rows(read, text):
    assert (read(text).rows, read(text).format([]).split()) == ([], HEADER.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + HEADER + "\nco,1,1,1", "row 5, column 'gas': 'co' could be 'CO' or 'Co'"),
        (HEADER + "7,1,1,1", "row 2, column 'gas': '7' is not a level of the study; the nearest is '007'"),
        (HEADER + "CO,1.5,1,1", "row 2, column 'speed': 1.5 is not a whole number"),
        (HEADER + "CO,,1,1", "row 2, column 'speed': the cell is empty"),
        (HEADER + "CO,1,,1", "row 2, column 'heat': the cell is empty"),
        (HEADER + "CO,1,5 K,1", "row 2, column 'heat': '5 K' is not a number"),
        (HEADER + "CO,1,1,NA", "row 2, column 'cost': 'NA' is not a number, 'failed', or empty"),
        (HEADER + "CO,1,1e300,1", "row 2, column 'heat': 1e+300 is beyond 1e+100"),
        (HEADER + "CO,1,1,1e999", "row 2, column 'cost': inf is not a finite"),
        (HEADER + 'CO,1,1,"1,234"', "row 2, column 'cost': '1,234' is ambiguous; write 1234 for thousands"),
        ("v;gas;speed;heat;cost\n1.2;CO;1;1;1,234", "row 2, column 'cost': '1,234' is ambiguous"),
        ((HEADER + "CO,1,1,1.234").replace(",", "\t"), "row 2, column 'cost': '1.234' is ambiguous"),
        (HEADER + "CO,1,1,71,5", "row 2: the header has 4 cells but this row has 5"),
        ("gas,speed,heat,cost,notes\nCO,1,1,71,5,", "row 2: the header has 5 cells but this row has 6"),
        (HEADER + "CO,1,71.5", "row 2: the header has 4 cells but this row has 3, so column 'cost' is missing"),
        ("run," + HEADER + "1;CO;1;1;1", "row 2: the header has 5 cells but this row has 1"),
        ("CO,1,1,1\n" + HEADER, "row 1: this experiment is above the header"),
        ("Title\ngas,speed,heat,costs\n", "row 2: the header has no column 'cost'; the nearest is 'costs'"),
        ("CO,1,1,1\n", "no row has the study's column names"),
        ("gas,speed,heat,COST,Cost\n", "row 1: columns 4 and 5 could both be 'cost'"),
        (HEADER + '\nCO,1,1,1\n"CO,1,1,1\n', "row 4: a quotation mark is never closed"),
        (HEADER + 'CO,1,1,"', "row 2: a quotation mark is never closed"),
        ('gas,speed,heat,cost,notes\nCO,1,1,1,"a\nCO,2,2,2,5"\n', "row 2: a quoted cell runs on over other rows"),
        ('notes,gas,speed,heat,cost\n"a,CO,1,1,1\n"b",CO,2,2,2\n', "row 2: a quoted cell runs on over other rows"),
        ('gas,speed,notes,heat,cost\nCO,1,"a,1,1\nCO,2,5",2,2\n', "row 2: a quoted cell runs on over other rows"),
        ((HEADER + "café,1,1,1").encode("cp1252"), "row 2, column 'gas': this is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "is not UTF-8"),
        pytest.param(HEADER + "CO,1,1,1\n" * 5001, "row 5002: a study holds at most 5,000", id="rows"),
        pytest.param(HEADER + "\n" * 20_000, "more than 20,000 lines", id="lines"),
        pytest.param(HEADER + "," * 500, "row 2: more than 500 columns", id="columns"),
        pytest.param(b" " * 10_000_001, "larger than 10,000,000 bytes", id="bytes"),
    ],
)
def test_a_doubtful_file_gives_one_line_with_the_place_and_the_cause(read, text, message):
    with pytest.raises(ValueError, match=r"^[^\n]*data\.csv[^\n]*$") as error:
        read(text)
    assert message in str(error.value)


def test_a_note_of_two_lines_between_quoted_decimal_commas_is_one_cell(read):
    sheet = read('speed,cost,notes,heat,gas\n20,"2,25","a, b\nc","1,5","café, crème"\n')
    assert sheet.rows == [{"gas": "café, crème", "speed": 20, "heat": 1.5, "cost": 2.25}]


def test_names_that_differ_only_in_case_are_told_apart():
    columns = Columns({"CO": Real(0, 1)}, {"Co": Real(0, 1)}, ["y"])
    assert columns.found_in(["Co", "co", "CO", "Y", "y"]) == {"Co": [0], "CO": [2], "y": [4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + GERMAN + GERMAN, "row 1: this header has another delimiter"),
        ("id,gas,speed,heat,cost (EUR)\n1,CO,3,2,1\n" + HEADER + "CO,4,,\n", "row 1: this header has no column 'cost'"),
        ("1;CO;3;2,5;1\n" + CLEAN, "row 1: this experiment is above the header"),
        (",v1.2\ngas,speed,heat,cost,notes,\nCO,1,2,5,7,,\nCO,1,3,5,8,,\n", "row 3: the header has 6 cells"),
        ("gas,speed,heat,cost,notes\nCO,1,2,5,7,\nCO,1,3,5,8,\n", "row 2: the header has 5 cells but this row has 6"),
    ],
)
def test_an_earlier_table_or_a_split_number_is_never_passed_over(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
