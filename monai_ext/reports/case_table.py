"""The table with a row for each case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.reports import page
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.wording import counted, name_of, title_of

MOST_ROWS = 5000
_MOST_NAMES = 8  # with a column each
_COUNTS = ("lesions", "pixels", "missed", "invented")


def class_of(cases: CaseColumns) -> tuple[str, dict[str, np.ndarray]] | None:
    """Where cases are of two classes: the column that should tell them apart, and each one's cases, low class first."""
    for key, flag, words in (("score", "label", "negative positive"), ("distance", "same", "same different")):
        if key in cases.numbers and flag in cases.numbers:
            is_high = (cases.numbers[flag] > 0) == (flag == "label")
            return key, dict(zip(words.split(), (~is_high, is_high), strict=True))
    return None


def _cells(key: str, values: np.ndarray) -> list[Any]:
    if key in ("label", "decision", "same") and np.isin(values, (0, 1)).all():
        return [("negative", "positive")[int(v)] if key != "same" else ("no", "yes")[int(v)] for v in values]
    if any(word in key for word in _COUNTS) and not np.isinf(values).any() and not np.nansum(values % 1):
        return [None if value != value else int(value) for value in values.tolist()]
    return values.tolist()


def _hardest_first(cases: CaseColumns, headline: str | None) -> tuple[np.ndarray, str]:
    """The order of the rows, and its name. A case without a score comes first: its prediction may be missing."""
    if classes := class_of(cases):
        values = cases.numbers[classes[0]]
        (_, is_high) = classes[1].values()
        middle = np.mean([np.median(values[side]) for side in classes[1].values() if side.any()])
        return np.argsort(np.where(is_high, values - middle, middle - values), kind="stable"), "the hardest first"
    if headline is None:
        return np.arange(len(cases)), "in the order of the data set"
    order = np.argsort(np.nan_to_num(cases.numbers[headline], nan=-np.inf), kind="stable")
    return order, f"the lowest {name_of(headline)} first"


def case_table(
    cases: CaseColumns, names: Sequence[str], named_scores: Sequence[str], kind: str, units: Mapping[str, str]
) -> Iterator[str]:
    """The table, and what it leaves out.

    Args:
        cases: the rows.
        names: of the labels or sets that have scores of their own.
        named_scores: those scores. The first gets a column for each name or, with many names, one for its lowest.
        kind: what the names are.
        units: by score.
    """
    named = {f"{score}_{name}" for score in named_scores for name in names} & cases.numbers.keys()
    own = {key: values for key, values in cases.numbers.items() if key not in named and not np.isnan(values).all()}
    columns: list[tuple[str, Sequence[Any]]] = [("Case", cases.names)]
    columns += [(title_of(key), texts) for key, texts in cases.texts.items()]
    columns += [(title_of(key, units), _cells(key, values)) for key, values in own.items()]
    if named and (by_name := cases.by_name(named_scores[0], names)) is not None:
        score = title_of(named_scores[0], units)
        if len(names) > _MOST_NAMES:
            lowest = np.nan_to_num(by_name, nan=np.inf).argmin(axis=1)
            values = by_name[np.arange(len(cases)), lowest].tolist()
            which = [names[number] if value == value else "" for number, value in zip(lowest, values, strict=True)]
            columns += [(f"Lowest {score}", values), (f"Its {kind}", which)]
        elif len(names) > 1:
            columns += [(f"{score}: {name}", values) for name, values in zip(names, by_name.T.tolist(), strict=True)]
    order, how = _hardest_first(cases, next(iter(own), None))
    shown = f"{MOST_ROWS:,} of {len(cases):,} cases" if len(cases) > MOST_ROWS else counted(len(cases), "case")
    rest = ["all cases"] * (len(cases) > MOST_ROWS) + [f"all scores of each {kind}"] * bool(named)
    yield page.note(
        f"{shown}, {how}. A click on a heading sorts." + f" cases.csv has {' and '.join(rest)}." * bool(rest)
    )
    rows = ([cells[number] for _, cells in columns] for number in order[:MOST_ROWS].tolist())
    yield page.table([title for title, _ in columns], rows)
