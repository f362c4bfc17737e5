"""A CSV file as rows of text cells."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from phidro.campaign.spelling import tidy

Grid = dict[int, list[str]]

MAX_BYTES = 10_000_000
MAX_LINES = 20_000
MAX_COLUMNS = 500
_END = "\x03"  # closes each line; pandas pads a short row, and a missing cell must not pass for an empty one


@dataclass(frozen=True)
class CsvText:
    """A file's text, with ``\\n`` between lines, and the line ending that it was saved with."""

    text: str = ""
    newline: str = "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a UTF-8 file within the limits, or raise a ``ValueError`` that names the file and the cause."""
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a data file.")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the file as 'CSV UTF-8'.") from None
        if "\0" in text or _END in text:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.")
        read = cls(re.sub(r"\r{1,2}\n|\r", "\n", text), "\r\n" if "\r\n" in text else "\n")
        if read.text.count("\n") > MAX_LINES:
            raise ValueError(f"{path} has more than {MAX_LINES:,} lines, the limit for a data file.")
        return read

    def split(self, delimiter: str, least_cells: int) -> Grid:
        """Return the tidy cells of each row that is not blank, by its number, or raise a ``ValueError`` that has it.

        A line of ``least_cells`` cells inside a quoted cell is taken for a row that a stray quotation mark swallowed.
        """
        # The added first row makes pandas check the width of the file's own first row, and count rows from 1.
        lines = "".join(f"{line}{delimiter}{_END}\n" for line in ["", *self.text.split("\n")])
        try:
            table = pd.read_csv(
                io.StringIO(lines),
                sep=delimiter,
                names=range(MAX_COLUMNS + 1),
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            if found := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                raise ValueError(f"row {found[1]}: a quotation mark is never closed") from None
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise ValueError(f"row {int(found[1]) - 1}: more than {MAX_COLUMNS} columns, the limit") from None
            raise
        grid = {}
        for number, padded in enumerate(map(list, table.to_numpy())):
            cells = [cell.replace(delimiter + _END, "") for cell in padded[: padded.index(_END)]]
            if any(line.count(delimiter) + 1 >= least_cells for cell in cells for line in cell.split("\n")[1:]):
                raise ValueError(f"row {number}: a quoted cell runs on over other rows; check its quotation marks")
            if any(cells := [tidy(cell) for cell in cells]):
                grid[number] = cells
        return grid
