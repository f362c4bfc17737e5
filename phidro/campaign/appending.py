"""Adding rows to a data file: all of them or none, and with the rest of the file as it was."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from phidro.campaign.grids import content_of, is_workbook
from phidro.campaign.sheet import RowName, Sheet
from phidro.files import replace_file
from phidro.space import Row


def append_rows(path: Path, sheet: Sheet, rows: Sequence[Row], descriptor: int | None = None) -> Sequence[RowName]:
    """Add rows to the file that ``sheet`` was read from, or start it, and return their numbers there.

    A shell may have opened the file as ``descriptor``.
    """
    try:
        if is_workbook(path):
            from phidro.campaign.splicing import new_workbook, workbook_with

            start = sheet if sheet.content else _reread(new_workbook(sheet.titles), path, sheet)
            content = workbook_with(start, rows)
        else:
            content = sheet.content + sheet.format(rows, appending=True).encode()
        extended = _reread(content, path, sheet)
        _check(extended.rows, [*sheet.rows, *rows])
        if (content_of(path) if path.exists() else b"") != sheet.content:
            raise ValueError("it has changed since it was read; run the command again.")
        if is_workbook(path) or not path.exists():
            replace_file(path, content)
        else:
            _extend(path if descriptor is None else descriptor, content[len(sheet.content) :])
    except (OSError, ValueError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"Nothing was added to {path}: {error}") from error
    return extended.numbers[len(sheet.rows) :]


def _extend(target: Path | int, addition: bytes) -> None:
    """Write at the end of a file, and cut off what was written if the rest does not follow."""
    with open(target, "ab", buffering=0, closefd=isinstance(target, Path)) as file, ExitStack() as undo:
        undo.callback(file.truncate, file.seek(0, os.SEEK_END))
        while addition:
            addition = addition[file.write(addition) :]
        os.fsync(file.fileno())
        undo.pop_all()


def _reread(content: bytes, path: Path, sheet: Sheet) -> Sheet:
    try:
        return Sheet.parse(content, path, sheet.columns, sheet.titles)
    except ValueError as error:
        raise ValueError(f"with the new rows it could not be read. {error}") from None


def _check(read: Sequence[Row], meant: Sequence[Row]) -> None:
    """Refuse rows that do not read back to a workbook's 15 digits, or that change how others are read."""

    def same(first: object, second: object) -> bool:
        return first == second or (
            isinstance(first, float) and isinstance(second, float | int) and math.isclose(first, second, rel_tol=1e-14)
        )

    pairs = zip(read, meant, strict=False)
    if len(read) != len(meant) or not all(same(a.get(name), b.get(name)) for a, b in pairs for name in a | b):
        raise ValueError("it would not read back as it was meant; paste the rows into it instead.")
