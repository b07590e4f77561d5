"""The sections of a page that show an evaluation's scores: overall, by label, and by case."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import summarize_values
from monai_ext.reports import page
from monai_ext.reports.case_table import case_table, class_of
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.charts import histogram
from monai_ext.reports.intervals import interval_of, resampled_units
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import (
    FEW_CASES,
    MISSES,
    UNITS,
    UNKNOWN_DIAGONAL,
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


def _is_score(key: str, value: Any) -> bool:
    return (value is None or isinstance(value, float | int)) and not isinstance(value, bool) and key not in _OPTIONS


def _named_scores(keys: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """The scores that exist as `<score>_<name>` for every name."""
    candidates = [key.removesuffix(f"_{name}") for name in names[:1] for key in keys if key.endswith(f"_{name}")]
    return [score for score in candidates if all(f"{score}_{name}" in keys for name in names)]


def _range(low: float, high: float) -> str:
    """With as many digits as tell the ends apart."""
    fewest = decimals_for([high, low])
    decimals = next((n for n in range(fewest, 8) if round(low, n) != round(high, n)), 8)
    between = " to " if low < 0 else "\N{EN DASH}"
    return f"{low:,.{decimals}f}{between}{high:,.{decimals}f}"


def _among(cases: CaseColumns, names: Sequence[str]) -> str:
    """Of how many structures or masks the misses are."""
    if (dice := cases.by_name("dice", names)) is not None:
        return f"of {counted(int(np.count_nonzero(~np.isnan(dice))), 'scored structure')}"
    if "true_pixels" in cases.numbers:
        return f"of {counted(int(np.count_nonzero(cases.numbers['true_pixels'])), 'true mask')}"
    return ""


def _overall(
    scores: Mapping[str, Any], cases: CaseColumns, names: Sequence[str], units: Mapping[str, str]
) -> Iterator[str]:
    tiles: dict[str, page.Noted] = {}
    counts: dict[str, page.Noted] = {}
    options = []
    for key, value in scores.items():
        if not _is_score(key, value):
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
    remarks = [f"Scored with {'; '.join(options)}."] * bool(options)
    if "invented" in scores:
        remarks.append(MISSES)
    if scores.get("hd95") == math.inf:
        remarks.append(UNKNOWN_DIAGONAL)
    if with_interval := sum(tile.note.startswith("95%") for tile in tiles.values()):
        count, unit = resampled_units(cases)
        remarks.append(f"Intervals are bootstrapped from {counted(count, unit)}.")
        remarks += ["With so few, they are rough."] * (count < FEW_CASES)
        remarks += ["A score has none if its cases are all alike or do not determine it."] * (
            with_interval < len(tiles)
        )
    if remarks:
        yield page.note(" ".join(remarks))


def _spread(values: np.ndarray, cases: CaseColumns, ends: tuple[float, float]) -> list[Any]:
    """A label's cells that describe its cases."""
    summary = summarize_values(values, cases.patients)
    interval = _range(summary.low, summary.high) if summary.low < summary.high else "\N{EN DASH}"
    return [interval, summary.std, summary.median, page.Strip(values, ends) if summary.count else None, summary.count]


def _by_name(
    scores: Mapping[str, Any], cases: CaseColumns, names: Sequence[str], kind: str, units: Mapping[str, str]
) -> Iterator[str]:
    named = sorted(_named_scores(scores, names), key=lambda score: score.endswith("volume"))
    header = [title_of(kind), *(title_of(score, units) for score in named)]
    rows = [[name, *(scores[f"{score}_{name}"] for score in named)] for name in names]
    values = cases.by_name(named[0], names)
    yield page.heading(f"By {kind}", 3)
    if values is not None and np.isfinite(values).any():
        low = values[np.isfinite(values)].min()
        high = values[np.isfinite(values)].max()
        ends = min(math.floor(10 * low), math.ceil(10 * high) - 1) / 10, math.ceil(10 * high) / 10
        scale = f"{ends[0]:g} to {ends[1]:g}".replace(" ", "\N{NO-BREAK SPACE}")
        header[2:2] = ["95% CI", "SD", "Median", f"Each case, {scale}", "Cases"]
        for row, column in zip(rows, values.T, strict=True):
            row[2:2] = _spread(column, cases, ends)
        yield page.note(
            f"{counted(len(names), kind)}. Means over the cases that have the score, and the spread of their "
            f"{title_of(named[0])}. A tick is a case, the box holds the middle half, and the bar is the median."
        )
    yield page.table(header, rows)


def _distributions(cases: CaseColumns, own: Sequence[str], units: Mapping[str, str]) -> dict[str, str]:
    plots = {}
    columns = cases.numbers
    if classes := class_of(cases):
        groups = {name: columns[classes[0]][members] for name, members in classes[1].items()}
        plots[f"{title_of(classes[0])} by class"] = histogram(groups, title_of(classes[0]))
    own = [key for key in own if key not in MISS_COUNTS]
    usual = [key for key in _HISTOGRAMS if key in own]
    for key in usual if usual or classes else own[:_MOST_HISTOGRAMS]:
        if len(known := columns[key][~np.isnan(columns[key])]) and np.isfinite(known).all():
            groups = {"output": known} | ({"input": columns[f"input_{key}"]} if f"input_{key}" in columns else {})
            spread = f", SD {figure(known.std(ddof=1), 2)}" if len(known) > 1 else ""
            caption = f"{title_of(key)}: median {figure(np.median(known))} {units.get(key, '')}".strip() + spread
            plots[caption] = histogram(groups, title_of(key, units))
    return plots


def score_sections(
    scores: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    names: Sequence[str],
    kind: str = "label",
    units: Mapping[str, str] = UNITS,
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
    if scores:
        scores = recounted(scores, cases.numbers, names)
    named = _named_scores(scores, names)
    left_out = {f"{score}_{name}" for score in named for name in names} | set(_NOT_SCORES)
    yield from _overall({key: value for key, value in scores.items() if key not in left_out}, cases, names, units)
    if "threshold" in scores:
        scale = " It is a cosine; a pair's distance is 2 - 2 x its cosine." * ("distance" in cases.numbers)
        yield page.note(threshold_caveat(scores) + scale)
    if {"auc", "iou"} <= scores.keys():
        yield page.note("F1 is of the marked pixels alone, and IoU the mean over marked pixels and background.")
    if named:
        yield from _by_name(scores, cases, names, kind, units)
    if len(cases):
        named = _named_scores(cases.numbers, names)
        by_name = {f"{score}_{name}" for score in named for name in names}
        yield page.heading("By case", 3)
        yield page.figures(_distributions(cases, [key for key in cases.numbers if key not in by_name], units))
        yield from case_table(cases, names, named, kind, units)
