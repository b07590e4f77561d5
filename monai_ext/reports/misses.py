"""Counting the misses in scores that left them out, as those of other tools do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import MISS_COUNTS

Columns = dict[str, np.ndarray]

_WORST_OF_IMAGES = {"psnr": 0.0, "ssim": -1.0}  # for values in 0..1
_WORST_OF_LABELS = {"precision": 0.0, "hd95": math.inf}


def _fill_scores(columns: Columns, ending: str) -> np.ndarray:
    """Complete the scores `<score><ending>` in place, and return which cases had one filled in."""
    is_apart = columns.get(f"dice{ending}", math.nan) == 0
    is_filled: Any = False
    for score, worst in _WORST_OF_LABELS.items():
        if (key := score + ending) in columns:
            is_undefined = is_apart & ~np.isfinite(columns[key])
            columns[key] = np.where(is_undefined, worst, columns[key])
            is_filled |= is_undefined
    return is_filled


def _fill_label(columns: Columns, ending: str) -> np.ndarray:
    """`_fill_scores`, which also adds the counts `missed<ending>` and `invented<ending>` if the scores tell them."""
    is_filled = _fill_scores(columns, ending)
    if any(score + ending in columns for score in (*_WORST_OF_LABELS, "recall", "volume")):
        dice, recall, volume, true_volume = (
            columns.get(score + ending, 1.0) for score in ("dice", "recall", "volume", "true_volume")
        )
        invented = (dice == 0) & (np.isnan(recall) | (true_volume == 0))
        missed = (dice == 0) & ~invented & (is_filled | (volume == 0))
        columns.setdefault(f"missed{ending}", missed.astype(float))
        columns.setdefault(f"invented{ending}", invented.astype(float))
    return is_filled


def _of_labels(columns: Columns, score: str, labels: Sequence[str]) -> Columns:
    """Those of the columns `<score>_<label>` that exist."""
    return {key: columns[key] for label in labels if (key := f"{score}_{label}") in columns}


def _fill_labels(columns: Columns, labels: Sequence[str]) -> None:
    """Complete each label's columns in place, and those of the whole case that follow from them."""
    is_changed = sum(_fill_label(columns, f"_{label}") for label in labels)
    _fill_scores(columns, "")  # a table may have a score for the whole case alone
    for score in _WORST_OF_LABELS.keys() & columns:
        if by_label := list(_of_labels(columns, score, labels).values()):
            columns[score] = np.where(is_changed, mean_of_known(by_label), columns[score])
    for kind in MISS_COUNTS:
        if by_label := list(_of_labels(columns, kind, labels).values()):
            columns.setdefault(kind, np.sum(by_label, axis=0))


def with_misses(columns: Mapping[str, np.ndarray]) -> Columns:
    """The columns of a `cases.csv`, with the worst value where a miss left a cell empty, and with counts of those.

    The worst HD95 is the scan's diagonal. A table does not give that, so it is infinite here.
    """
    filled = dict(columns)
    if labels := [key.removeprefix("dice_") for key in columns if key.startswith("dice_")]:
        _fill_labels(filled, labels)
    elif "dice" in columns:
        _fill_label(filled, "")
    elif {"true_pixels", "marked_pixels"} <= columns.keys():
        filled.setdefault("missed", ((columns["true_pixels"] > 0) & (columns["marked_pixels"] == 0)).astype(float))
    elif "psnr" in columns and np.isnan(columns["psnr"]).any():  # a prediction that is not a number
        is_missed = np.isnan(columns["psnr"])
        filled["missed"] = is_missed.astype(float)
        for score in _WORST_OF_IMAGES.keys() & columns.keys():
            filled[score] = np.where(is_missed, _WORST_OF_IMAGES[score], columns[score])
    return filled


def recounted(scores: Mapping[str, Any], columns: Columns, labels: Sequence[str]) -> dict[str, Any]:
    """The `scores` of a `metrics.json`. If it does not count its misses, those in its cases' `columns` are put in."""
    result = dict(scores)
    if not scores or "missed" in scores or "missed" not in columns:
        return result
    for score in _WORST_OF_LABELS:
        means = {key: float(mean_of_known(values)) for key, values in _of_labels(columns, score, labels).items()}
        if score in scores and means:
            result |= {**means, score: float(mean_of_known(list(means.values())))}
    keys = [kind + ending for kind in MISS_COUNTS for ending in ("", *(f"_{name}" for name in labels))]
    return result | {key: int(np.nansum(columns[key])) for key in keys if key in columns}
