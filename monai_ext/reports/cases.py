"""The rows of a `cases.csv`, by column."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.reports.misses import with_misses

_FORMULA_STARTS = tuple(f"'{sign}" for sign in "=+-@\t\r")
_PAIR = ("first", "second")  # names of images, even if they look like numbers


def _as_given(cell: Any) -> str:
    """Without the quote that keeps a spreadsheet from running it."""
    text = "" if cell is None or cell != cell else str(cell)
    return text[1:] if text.startswith(_FORMULA_STARTS) else text


def unknown_cases(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """By label, which cases do not have it drawn. Their true volume is empty, while that of an absent label is 0."""
    prefix = "true_volume_"
    return {key.removeprefix(prefix): np.isnan(values) for key, values in columns.items() if key.startswith(prefix)}


class CaseColumns:
    """Of `rows` whose cells are numbers, or text as it was read from a file.

    Attributes:
        names: of the cases.
        numbers: the columns that hold only numbers, with NaN for an empty cell, unless a miss left it empty.
        unknown: by label, which cases do not have it drawn.
        texts: the others, without the patients.
        patients: one for each case, or "" where it is not known. They serve the intervals, and are never shown.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.names = [_as_given(row.get("case", number)) for number, row in enumerate(rows)]
        self.patients = [_as_given(row.get("patient")) for row in rows]
        self.numbers: dict[str, np.ndarray] = {}
        self.texts: dict[str, list[str]] = {}
        keys = [key for key in dict.fromkeys(itertools.chain(*rows)) if key not in ("case", "patient", None)]
        for key, *cells in zip(keys, *(map(row.get, keys) for row in rows), strict=True):
            if key not in _PAIR:
                with contextlib.suppress(TypeError, ValueError):
                    self.numbers[key] = np.array([None if cell == "" else cell for cell in cells], np.float64)
            if key not in self.numbers:
                self.texts[key] = list(map(_as_given, cells))
        self.unknown: dict[str, np.ndarray] = {}
        if not any(self.texts.get("failure", ())):  # then cells are empty for another reason, and there are no means
            self.numbers = with_misses(self.numbers)
            self.unknown = unknown_cases(self.numbers)

    def __len__(self) -> int:
        return len(self.names)

    def by_name(self, score: str, names: Sequence[str]) -> np.ndarray | None:
        """(cases, names) of the columns `<score>_<name>`, if they all exist."""
        columns = [self.numbers[key] for name in names if (key := f"{score}_{name}") in self.numbers]
        return np.stack(columns, axis=1) if names and len(columns) == len(names) else None
