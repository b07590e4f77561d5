"""The table with a row for each case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from monai_ext.reports import page
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.wording import Units, counted, name_of, title_of

MOST_ROWS = 5000
_MOST_NAMES = 8  # with a column each
_FLAGS = {"label": ("negative", "positive"), "decision": ("negative", "positive"), "same": ("no", "yes")}
_COUNTS = ("lesions", "pixels", "missed", "invented")


def classes_of(cases: CaseColumns) -> tuple[str, dict[str, np.ndarray]] | None:
    """Where cases are of two classes: the column that should tell them apart, and each one's cases, low class first."""
    columns = cases.numbers
    if "score" in columns and "label" in columns:
        return "score", {"negative": columns["label"] <= 0, "positive": columns["label"] > 0}
    if "distance" in columns and "same" in columns:
        return "distance", {"same": columns["same"] > 0, "different": columns["same"] <= 0}
    return None


def _cells(key: str, values: np.ndarray) -> list[Any]:
    if key in _FLAGS and np.isin(values, (0, 1)).all():
        return [_FLAGS[key][int(value)] for value in values]
    if any(word in key for word in _COUNTS) and not np.isinf(values).any() and not np.nansum(values % 1):
        return [None if value != value else int(value) for value in values.tolist()]
    return values.tolist()


def _hardest_first(cases: CaseColumns, headline: str | None) -> tuple[np.ndarray, str]:
    """The order of the rows, and its name.

    A case without a score comes first, since its prediction may be missing, but last if it has no label drawn.
    """
    if classes := classes_of(cases):
        values = cases.numbers[classes[0]]
        is_low, is_high = classes[1].values()
        middle = np.mean([np.median(values[members]) for members in (is_low, is_high) if members.any()])
        return np.argsort(np.where(is_high, values - middle, middle - values), kind="stable"), "the hardest first"
    if headline is None:
        return np.arange(len(cases)), "in the order of the data set"
    scores = np.nan_to_num(cases.numbers[headline], nan=-np.inf)
    if cases.unknown:
        scores[np.all(list(cases.unknown.values()), axis=0)] = np.inf
    return np.argsort(scores, kind="stable"), f"the lowest {name_of(headline)} first"


def case_table(
    cases: CaseColumns, own: Sequence[str], names: Sequence[str], named: Sequence[str], kind: str, units: Units
) -> Iterator[str]:
    """The table, and what it leaves out.

    Args:
        cases: the rows.
        own: their columns that belong to no name.
        names: of the labels or sets that have scores of their own.
        named: those scores. The first gets a column for each name or, with many names, one for its lowest.
        kind: what the names are.
        units: by score.
    """
    own = [key for key in own if not np.isnan(cases.numbers[key]).all()]
    columns: list[tuple[str, Any]] = [("Case", cases.names)]
    columns += [(title_of(key), texts) for key, texts in cases.texts.items()]
    columns += [(title_of(key, units), _cells(key, cases.numbers[key])) for key in own]
    if named and (by_name := cases.by_name(named[0], names)) is not None:
        score = title_of(named[0], units)
        if len(names) > _MOST_NAMES:
            lowest = np.nan_to_num(by_name, nan=np.inf).argmin(axis=1)
            values = np.fmin.reduce(by_name, axis=1)
            which = np.where(np.isnan(values), "", np.take(names, lowest))
            columns += [(f"Lowest {score}", values), (f"Its {kind}", which)]
        elif len(names) > 1:
            columns += zip([f"{score}: {name}" for name in names], by_name.T, strict=True)
    order, how = _hardest_first(cases, next(iter(own), None))
    shown = counted(len(cases), "case")
    rest = []
    if len(cases) > MOST_ROWS:
        shown = f"{MOST_ROWS:,} of {shown}"
        rest.append("all cases")
    if named:
        rest.append(f"all scores of each {kind}")
    text = f"{shown}, {how}. A click on a heading sorts."
    yield page.note(f"{text} cases.csv has {' and '.join(rest)}." if rest else text)
    yield page.table((title, [cells[number] for number in order[:MOST_ROWS]]) for title, cells in columns)
