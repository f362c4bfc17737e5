"""A table of numbers that describe levels."""

import re
from pathlib import Path

from phidro.campaign import spelling
from phidro.campaign.columns import Columns
from phidro.campaign.grids import CsvText, content_of, worksheets
from phidro.campaign.sheet import Sheet

# 145°, $12 or 3.1 ± 0.2, but neither a date, a registry number such as 603-35-0, nor a name such as 1,4-dioxane.
_QUANTITY = re.compile(r"[~≈<>≤≥$€£¥ ]*[-+\u2212]?\d+([.,]\d+)*(?![-.,:\d]|/\d)(?P<unit>.*)")


def read_descriptors(path: Path, name: str, levels: list[str]) -> dict[str, list[float]]:
    """Return each level's row. Levels are in the column ``name``, and every other named column of numbers counts."""
    if sheets := worksheets(content := content_of(path), path):
        grids = [sheet.grid for sheet in sorted(sheets, key=lambda sheet: sheet.hidden)]
    else:
        grids = [(file := CsvText.parse(content, path)).split(file.delimiters[0], 2)]
        grids += [file.split(each, 2) for each in file.delimiters[1:] if each in file.text.partition("\n")[0]]
    label = Columns({}, {}, [], labels=[name])
    tables = ([*grid.values()][i:] for grid in grids for i, cells in enumerate(grid.values()) if label.found_in(cells))
    header, *rows = next((table for table in tables if sum(map(bool, table[0])) > 1), [[]])
    named = {place: cell for place, cell in enumerate(header) if cell and not label.found_in([cell])}
    cells = {place: [row[place] for row in rows if place < len(row) and row[place]] for place in named}
    for place, column in named.items():
        if _have_units(cells[place]):
            raise ValueError(
                f"{path}, column {column!r}: {spelling.shorten(cells[place][0])!r} is not a plain number; "
                "move any unit to the header, or clear the header to leave the column out"
            )
    numeric = [column for place, column in named.items() if any(map(_stands_for_a_number, cells[place]))]
    if not numeric:
        raise ValueError(f"{path} needs a header with a column {name!r} of levels, and at least one column of numbers")
    vocabulary, table = spelling.Vocabulary(levels), dict[str, list[float]]()
    sheet = Sheet.parse(content, path, Columns({}, {}, numeric, labels=[name]))
    for number, row in zip(sheet.numbers, sheet.rows, strict=True):
        for level in vocabulary.meanings(row[name]):
            if lacking := [column for column in numeric if not isinstance(row[column], float)]:
                raise ValueError(f"{path}, row {number}, column {lacking[0]!r}: a descriptor must be a number")
            if table.setdefault(level, values := [row[column] for column in numeric]) != values:
                raise ValueError(f"{path}, row {number}: {level!r} has other descriptors further up")
    if missing := [level for level in levels if level not in table]:
        raise ValueError(f"{path} has no row for the level {missing[0]!r}")
    return table


def _stands_for_a_number(cell: str) -> bool:
    """A formula that failed, or was never calculated, may well be one."""
    return bool(spelling.readings(cell) or re.match("#(NOT CALCULATED|DIV/0|N/A|NAME|NUM|REF|VALUE)", cell))


def _have_units(cells: list[str]) -> bool:
    """Return whether a column without plain numbers is mostly quantities. Labels such as 1a and 1b are none."""
    units = [match["unit"] for match in map(_QUANTITY.fullmatch, cells) if match]
    labels = len(set(units)) > 1 and all(re.fullmatch("[a-z]{1,2}", unit) for unit in units) and "a" in units
    return len(units) > len(cells) / 2 and not labels and not any(map(spelling.readings, cells))
