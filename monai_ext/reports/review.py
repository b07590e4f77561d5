"""`review.html`: the results of an inference, with the doubtful ones first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.reports import page
from monai_ext.reports.wording import counted, decimals_for

MOST_RESULTS = 5000
MOST_DRAWINGS = 500
_DOUBTED_ROWS = 8  # of a result's structures, that show without a click
_MEANING = (
    "A confidence says how sure the network is of its own labels, from 0 to 1. It is no Dice. A result that is not "
    "marked has passed the checks, which does not make it correct."
)

Row = Mapping[str, Any]


class Result(NamedTuple):
    """One row of the report: an input's `name` and `path`, whether it has a prediction, and its verdict's fields."""

    name: str
    path: str
    is_predicted: bool
    reasons: Sequence[str]
    caveat: str
    confidence: float
    structures: Sequence[Row]
    drawing: Mapping[str, Any]


def _urgency(result: Result) -> tuple[Any, ...]:
    confidence = -1.0 if math.isnan(result.confidence) else result.confidence
    return not result.reasons, result.is_predicted, confidence, result.name


def _is_in_pixels(rows: Sequence[Row]) -> bool:
    return all(math.isnan(row["volume_ml"]) for row in rows)


def _volume(row: Row) -> float:
    """In mL or, where the file has no pixel size, in thousands of pixels."""
    return row["voxels"] / 1000 if math.isnan(row["volume_ml"]) else row["volume_ml"]


def _usual_volumes(rows: Sequence[Row], decimals: int) -> list[page.Number]:
    ranges = (row["usual_volumes"] or (math.nan, math.nan) for row in rows)
    return [page.Number.of_range(least, most, decimals) for least, most in ranges]


def _structure_table(rows: Sequence[Row], decimals: int) -> str:
    unit = "1,000 px" if _is_in_pixels(rows) else "mL"
    columns = [
        ("Label", [row["label"] for row in rows]),
        (f"Volume ({unit})", [page.Number.of(_volume(row), decimals) for row in rows]),
        ("In the labeled cases", _usual_volumes(rows, decimals)),
        ("Parts", [row["parts"] for row in rows]),
        ("Confidence", [page.Number.of(row["confidence"], 3) for row in rows]),
    ]
    if not all(math.isnan(row["agreement"]) for row in rows):
        columns.append(("Agreement", [page.Number.of(row["agreement"], 3) for row in rows]))
    return page.table(columns)


def _findings(result: Result, is_drawn: bool, decimals: int) -> page.Markup:
    parts = [page.bullets(result.reasons)] if result.reasons else []
    if result.drawing and is_drawn:
        parts.append(page.drawing(**result.drawing))
    if doubted := [row for row in result.structures if row["reason"]]:
        parts.append(_structure_table(doubted[:_DOUBTED_ROWS], decimals))
    if result.structures:
        whole = page.note(result.path) + _structure_table(result.structures, decimals)
        parts.append(page.folded(f"Its file and {counted(len(result.structures), 'label')}", whole))
    return page.cell(parts)


def _label_table(by_label: Mapping[str, Sequence[Row]], decimals: int) -> Iterator[str]:
    firsts = [rows[0] for rows in by_label.values()]
    volumes = [np.array([_volume(row) for row in rows if row["voxels"]]) for rows in by_label.values()]
    strips = []
    for first, own in zip(firsts, volumes, strict=True):
        usual = first["usual_volumes"]
        top = max([*own, *(usual or ())], default=0)
        strips.append(page.strip(own, (0, top), usual) if len(own) else None)
    unit = "1,000 px" if _is_in_pixels(firsts) else "mL"
    medians = (float(np.median(own)) if len(own) else math.nan for own in volumes)
    yield page.note(
        "Each strip runs from 0 to its largest volume. A tick is a scan, the box holds the middle half, and the green "
        "band is the range of the labeled cases from which the model has its limits."
    )
    yield page.table(
        [
            ("Label", list(by_label)),
            ("Doubted in", [sum(bool(row["reason"]) for row in rows) for rows in by_label.values()]),
            ("Empty in", [sum(not row["voxels"] for row in rows) for rows in by_label.values()]),
            (f"Median volume ({unit})", [page.Number.of(median, decimals) for median in medians]),
            ("In the labeled cases", _usual_volumes(firsts, decimals)),
            ("Each scan", strips),
        ]
    )


def _verdict_in_words(result: Result) -> str:
    if not result.is_predicted:
        return "no result"
    return "review" if result.reasons else "not marked"


def _parts(results: Sequence[Result]) -> Iterator[str]:
    predicted = [result for result in results if result.is_predicted]
    counts = {"Results": len(predicted), "To review": sum(bool(result.reasons) for result in predicted)}
    if len(predicted) < len(results):
        counts["Inputs without a result"] = len(results) - len(predicted)
    yield page.tiles({name: page.Noted(f"{count:,}") for name, count in counts.items()})
    if caveats := dict.fromkeys(result.caveat for result in results if result.caveat):
        yield page.warnings(caveats)
    by_label: dict[str, list[Row]] = {}
    for row in (row for result in results for row in result.structures):
        by_label.setdefault(row["label"], []).append(row)
    decimals = decimals_for(max(map(_volume, rows)) for rows in by_label.values())
    yield page.note(_MEANING)
    yield page.folded("The volumes of all scans, by label", "".join(_label_table(by_label, decimals)))
    shown = sorted(results, key=_urgency)[:MOST_RESULTS]
    remarks = ["The doubtful ones come first, and among them the least confident. A click on a heading sorts."]
    if len(shown) < len(results):
        remarks.append(f"These are the first {MOST_RESULTS:,}; predictions.csv has all.")
    if any(result.drawing for result in shown[MOST_DRAWINGS:]):
        remarks.append(f"The first {MOST_DRAWINGS} have images.")
    yield page.note(" ".join(remarks))
    columns: page.Columns = [
        ("Scan", [result.name for result in shown]),
        ("Verdict", list(map(_verdict_in_words, shown))),
        ("Confidence", [page.Number.of(result.confidence, 3) for result in shown]),
        ("Findings", [_findings(result, place < MOST_DRAWINGS, decimals) for place, result in enumerate(shown)]),
    ]
    yield page.filtered_table(columns, [bool(result.reasons) for result in shown], "Only the doubtful ones")


def save_review(path: Path, results: Sequence[Result]) -> None:
    page.save_page(path, "Results to review", _parts(results))
