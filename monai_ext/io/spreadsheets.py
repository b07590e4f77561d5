"""Tables as spreadsheets save them: any separator, empty rows, and a title above the header."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from monai_ext.errors import DataError
from monai_ext.utils.files import read_text

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 100


def column_key(name: object) -> str:
    """The form in which columns and keys are matched: "Patient ID" is "patientid"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _header(lines: list[str], wanted: Collection[str], known: Collection[str]) -> tuple[int, str] | None:
    """The number of the header's line, and the separator. Of several candidates, the one with most known columns."""
    found = []
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            keys = [column_key(cell) for cell in line.split(separator)]
            if any(key in wanted for key in keys):
                rank = sum(key in wanted or key in known for key in keys), len(keys), -number, separator == ","
                found.append((rank, number, separator))
    return max(found)[1:] if found else None


def read_table(
    path: Path, wanted: Collection[str], known: Collection[str] = ()
) -> tuple[list[str], list[tuple[int, list[str]]]] | None:
    """The header, and the other rows with their line numbers. None if no line has a column that is `wanted`.

    Other `known` columns tell the header from a title or a row that has such a word too.
    Messages quote no cell, since a table may hold patients' names.
    """
    lines = io.StringIO(read_text(path), newline=None).readlines()
    if (found := _header(lines, wanted, known)) is None:
        return None
    start, separator = found
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start + reader.line_num}: {error}. Check its quotes, or save it again."
        ) from error
    header = rows[0][1]
    body = []
    for number, cells in rows[1:]:
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {number} has {len(cells)} cells, and the header {len(header)}. Put cells that hold "
                f"{separator!r} in double quotes."
            )
        if any(cells) and cells != header:
            body.append((number, (cells + [""] * len(header))[: len(header)]))
    return header, body
