"""The sections of a page that show an evaluation's scores: overall, by label, and by case."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import summarize_values
from monai_ext.reports import page
from monai_ext.reports.case_table import case_table, classes_of
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.charts import histogram
from monai_ext.reports.intervals import interval_of, resampled_units
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import (
    FEW_CASES,
    MISSES,
    NOT_DRAWN,
    UNITS,
    UNKNOWN_DIAGONAL,
    Units,
    counted,
    decimals_for,
    figure,
    in_words,
    threshold_caveat,
    title_of,
)

_NOT_SCORES = ("dataset_dir", "weights", "stage")
_OPTIONS = ("crop_border", "surface_tolerance", "threshold")
_HISTOGRAMS = ("dice", "hd95", "surface_dice", "psnr", "ssim", "f1")
_MOST_HISTOGRAMS = 4


def _split_keys(keys: Mapping[str, Any], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The scores that exist as `<score>_<name>` for every name, and the keys that are none of those."""
    candidates = [key.removesuffix(f"_{name}") for name in names[:1] for key in keys if key.endswith(f"_{name}")]
    named = [score for score in candidates if all(f"{score}_{name}" in keys for name in names)]
    taken = {f"{score}_{name}" for score in named for name in names}
    return named, [key for key in keys if key not in taken and key not in _NOT_SCORES]


def _range(low: float, high: float, decimals: int | None = None) -> str:
    """By default with as many digits as tell the ends apart."""
    if decimals is None:
        decimals = next((n for n in range(decimals_for([high, low]), 8) if round(low, n) != round(high, n)), 8)
    between = " to " if low < 0 else "\N{EN DASH}"
    return f"{low:,.{decimals}f}{between}{high:,.{decimals}f}"


def _among(cases: CaseColumns, names: Sequence[str]) -> str:
    """Of how many structures or masks the misses are."""
    if (dice := cases.by_name("dice", names)) is not None:
        return f"of {counted(int(np.sum(~np.isnan(dice))), 'scored structure')}"
    if "true_pixels" in cases.numbers:
        return f"of {counted(int(np.count_nonzero(cases.numbers['true_pixels'])), 'true mask')}"
    return ""


def _overall(scores: Mapping[str, Any], cases: CaseColumns, names: Sequence[str], units: Units) -> Iterator[str]:
    tiles: dict[str, page.Noted] = {}
    counts: dict[str, page.Noted] = {}
    options = []
    for key, value in scores.items():
        if key in _OPTIONS or isinstance(value, bool) or not isinstance(value, float | int | None):
            options.append(f"{key}: {in_words(value, isinstance(value, Mapping))} {units.get(key, '')}".strip())
        elif value is None or math.isnan(value):
            tiles[title_of(key)] = page.Noted(None)
        elif key in MISS_COUNTS:
            counts[title_of(key)] = page.Noted(f"{value:,.0f}", _among(cases, names))
        else:
            ends = interval_of(key, value, cases, names)
            tiles[title_of(key)] = page.Noted(value, f"95% CI {_range(*ends)}" if ends else "", units.get(key, ""))
    if {"accuracy", "accuracy_std"} <= scores.keys():
        spread = figure(tiles.pop(title_of("accuracy_std")).value or 0, 2)
        tiles["Accuracy"] = tiles["Accuracy"]._replace(note=f"SD {spread} over the folds")
    yield page.tiles(tiles | counts)
    remarks = [f"Scored with {'; '.join(options)}."] if options else []
    if "invented" in scores:
        remarks.append(MISSES)
    if any(map(np.any, cases.unknown.values())):
        remarks.append(NOT_DRAWN)
    if scores.get("hd95") == math.inf:
        remarks.append(UNKNOWN_DIAGONAL)
    if with_interval := sum(tile.note.startswith("95%") for tile in tiles.values()):
        count, unit = resampled_units(cases)
        remarks.append(f"Intervals are bootstrapped from {counted(count, unit)}.")
        if count < FEW_CASES:
            remarks.append("With so few, they are rough.")
        if with_interval < len(tiles):
            remarks.append("A score has none if its cases are all alike or do not determine it.")
    if remarks:
        yield page.note(" ".join(remarks))


def _spread(values: np.ndarray, cases: CaseColumns) -> list[tuple[str, Any]]:
    """The table's columns that describe each name's cases, from (cases, names)."""
    finite = values[np.isfinite(values)]
    tenths = math.ceil(10 * finite.max())
    ends = min(math.floor(10 * finite.min()), tenths - 1) / 10, tenths / 10
    decimals = decimals_for([np.abs(finite).max()])
    rows = []
    for column in values.T:
        count, _, std, median, low, high = summarize_values(column, cases.patients)
        interval = _range(low, high, decimals) if low < high else "\N{EN DASH}"
        rows.append([interval, std, median, page.strip(column, ends) if count else None, count])
    scale = f"{ends[0]:g}\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}{ends[1]:g}"
    return list(zip(["95% CI", "SD", "Median", f"Each case, {scale}", "Cases"], zip(*rows, strict=True), strict=True))


def _distributions(cases: CaseColumns, own: Sequence[str], units: Units) -> dict[str, str]:
    """Histograms by caption: of the usual scores among the columns `own`, or else of the first few."""
    plots = {}
    columns = cases.numbers
    shown = [key for key in _HISTOGRAMS if key in own]
    if classes := classes_of(cases):
        key, members = classes
        groups = {name: columns[key][is_member] for name, is_member in members.items()}
        plots[f"{title_of(key)} by class"] = histogram(groups, title_of(key))
    elif not shown:
        shown = [key for key in own if key not in MISS_COUNTS][:_MOST_HISTOGRAMS]
    for key in shown:
        summary = summarize_values(columns[key])
        if math.isfinite(summary.mean):
            groups = {"output": columns[key]}
            if f"input_{key}" in columns:
                groups["input"] = columns[f"input_{key}"]
            caption = f"{title_of(key)}: median {figure(summary.median)} {units.get(key, '')}".strip()
            if summary.count > 1:
                caption += f", SD {figure(summary.std, 2)}"
            plots[caption] = histogram(groups, title_of(key, units))
    return plots


def score_sections(
    scores: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    names: Sequence[str],
    kind: str = "label",
    units: Units = UNITS,
) -> Iterator[str]:
    """Tiles with intervals, a table by label, and the cases' distributions and table, to follow a heading.

    Args:
        scores: the content of `metrics.json`.
        rows: those of `cases.csv`, with numbers or text. The cases of one `patient` are resampled together.
        names: of the labels or sets that have scores of their own, called `<score>_<name>`.
        kind: which of the two they are.
        units: by score. `wording.PIXEL_UNITS` is for images without a pixel size.
    """
    cases = CaseColumns(rows)
    scores = recounted(scores, cases.numbers, names)
    named, own = _split_keys(scores, names)
    yield from _overall({key: scores[key] for key in own}, cases, names, units)
    if "threshold" in scores:
        scale = " It is a cosine; a pair's distance is 2 - 2 x its cosine." if "distance" in cases.numbers else ""
        yield page.note(threshold_caveat(scores) + scale)
    if {"auc", "iou"} <= scores.keys():
        yield page.note("F1 is of the marked pixels alone, and IoU the mean over marked pixels and background.")
    if named:
        yield page.heading(f"By {kind}", 3)
        named.sort(key=lambda score: score.endswith("volume"))
        columns = [(title_of(score, units), [scores[f"{score}_{name}"] for name in names]) for score in named]
        values = cases.by_name(named[0], names)
        if values is not None and np.isfinite(values).any():
            spread = _spread(values, cases)
            if any(unknown := [int(np.sum(cases.unknown.get(name, 0))) for name in names]):
                spread.append(("Not drawn", unknown))
            columns[1:1] = spread
            yield page.note(
                f"{counted(len(names), kind)}. Means over the cases that have the score, and the spread of their "
                f"{title_of(named[0])}. A tick is a case, the box holds the middle half, and the bar is the median."
            )
        yield page.table([(title_of(kind), names), *columns])
    if len(cases):
        named, own = _split_keys(cases.numbers, names)
        yield page.heading("By case", 3)
        yield page.figures(_distributions(cases, own, units))
        yield from case_table(cases, own, names, named, kind, units)
