"""Counting the misses in scores that left them out, as those of earlier releases and of other tools do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import MISS_COUNTS

Columns = dict[str, np.ndarray]

_WORST_OF_IMAGES = {"psnr": 0.0, "ssim": -1.0}  # for values in 0..1
_OVER_LABELS = ("precision", "hd95")


def _fill_label(columns: Columns, ending: str) -> np.ndarray:
    """Complete the columns `<score><ending>` in place, and return which cases had a score filled in."""
    dice = columns[f"dice{ending}"]
    undefined = {}
    for score in ("precision", "recall", "hd95"):
        undefined[score] = np.zeros(len(dice), bool)
        if score + ending in columns:
            undefined[score] = (dice == 0) & ~np.isfinite(columns[score + ending])
    invented = undefined["recall"] | ((dice == 0) & (columns.get(f"true_volume{ending}", math.nan) == 0))
    missed = ~invented & (undefined["precision"] | undefined["hd95"])
    missed |= ~invented & (dice == 0) & (columns.get(f"volume{ending}", math.nan) == 0)
    for score, worst in (("precision", 0.0), ("hd95", math.inf)):
        if score + ending in columns:
            columns[score + ending] = np.where(undefined[score], worst, columns[score + ending])
    if any(score + ending in columns for score in (*undefined, "volume")):
        columns.setdefault(f"missed{ending}", missed.astype(float))
        columns.setdefault(f"invented{ending}", invented.astype(float))
    return undefined["precision"] | undefined["hd95"]


def _fill_labels(columns: Columns, labels: Sequence[str]) -> None:
    """Complete each label's columns in place, and those of the whole case that follow from them."""
    is_changed = np.any([_fill_label(columns, f"_{label}") for label in labels], axis=0)
    for score in (*_OVER_LABELS, *MISS_COUNTS):
        by_label = np.array([columns[key] for label in labels if (key := f"{score}_{label}") in columns])
        if not len(by_label):
            if score in _OVER_LABELS and score in columns:  # the table has it for the whole case alone
                is_undefined = (columns.get("dice", math.nan) == 0) & np.isnan(columns[score])
                columns[score] = np.where(is_undefined, math.inf if score == "hd95" else 0, columns[score])
        elif score in MISS_COUNTS:
            columns.setdefault(score, by_label.sum(axis=0))
        elif score in columns:
            columns[score] = np.where(is_changed, mean_of_known(by_label), columns[score])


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
        filled.setdefault("missed", 1.0 * ((columns["true_pixels"] > 0) & (columns["marked_pixels"] == 0)))
    elif "psnr" in columns and np.isnan(columns["psnr"]).any():  # a prediction that is not a number
        is_missed = np.isnan(columns["psnr"])
        filled["missed"] = is_missed.astype(float)
        for score in _WORST_OF_IMAGES.keys() & columns.keys():
            filled[score] = np.where(is_missed, _WORST_OF_IMAGES[score], columns[score])
    return filled


def recounted(scores: Mapping[str, Any], columns: Columns, labels: Sequence[str]) -> dict[str, Any]:
    """The `scores` of a `metrics.json`. If it does not count its misses, those in its cases' `columns` are put in."""
    result = dict(scores)
    if "missed" in scores or "missed" not in columns:
        return result
    for score in _OVER_LABELS:
        means = {key: float(mean_of_known(columns[key])) for name in labels if (key := f"{score}_{name}") in columns}
        if score in scores and means:
            result |= {**means, score: float(mean_of_known(np.array(list(means.values()))))}
    keys = [kind + ending for kind in MISS_COUNTS for ending in ("", *(f"_{name}" for name in labels))]
    return result | {key: int(np.nansum(columns[key])) for key in keys if key in columns}
