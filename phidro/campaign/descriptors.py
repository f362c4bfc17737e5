"""A table of numbers that describe levels."""

from pathlib import Path

from phidro.campaign import spelling
from phidro.campaign.columns import Columns
from phidro.campaign.grids import CsvText, is_workbook, workbook_grids
from phidro.campaign.sheet import Sheet


def read_descriptors(path: Path, name: str, levels: list[str]) -> dict[str, list[float]]:
    """Return each level's row. Levels are in the column ``name``, and every other named column of numbers counts."""
    if is_workbook(path):
        grids = list(workbook_grids(path).values())
    else:
        grids = [(file := CsvText.read(path)).split(file.delimiters[0], 2)]
        grids += [file.split(each, 2) for each in file.delimiters[1:] if each in file.text.partition("\n")[0]]
    label = Columns({}, {}, [], labels=[name])
    tables = [[*grid.values()][i:] for grid in grids for i, cells in enumerate(grid.values()) if label.found_in(cells)]
    header, *rows = next((table for table in tables if sum(map(bool, table[0])) > 1), [[]])
    filled = {place for cells in rows for place, cell in enumerate(cells) if spelling.readings(cell)}
    numeric = [cell for place, cell in enumerate(header) if cell and place in filled and not label.found_in([cell])]
    if not numeric:
        raise ValueError(f"{path} needs a header with a column {name!r} of levels, and at least one column of numbers")
    vocabulary, table = spelling.Vocabulary(levels), dict[str, list[float]]()
    sheet = Sheet.read(path, Columns({}, {}, numeric, labels=[name]))
    for number, row in zip(sheet.numbers, sheet.rows, strict=True):
        for level in vocabulary.meanings(row[name]):
            if lacking := [column for column in numeric if not isinstance(row[column], float)]:
                raise ValueError(f"{path}, row {number}, column {lacking[0]!r}: a descriptor must be a number")
            if table.setdefault(level, values := [row[column] for column in numeric]) != values:
                raise ValueError(f"{path}, row {number}: {level!r} has other descriptors further up")
    if missing := [level for level in levels if level not in table]:
        raise ValueError(f"{path} has no row for the level {missing[0]!r}")
    return table
