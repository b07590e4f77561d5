"""How scores, numbers and settings are written for a reader."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from monai_ext.metrics.overlap import MISS_COUNTS

Units = Mapping[str, str]  # by score

_NAMES = {
    "accuracy_std": "SD over folds",
    "auc": "AUC",
    "dice": "Dice",
    "f1": "F1",
    "false_positive_masks": "marked negatives",
    "false_positive_pixels": "marked negative pixels",
    "far": "false accept rate",
    "far_at_threshold": "false accepts at the threshold",
    "hd95": "HD95",
    "input_psnr": "PSNR of the input",
    "input_ssim": "SSIM of the input",
    "iou": "IoU",
    "lesion_f1": "Lesion F1",
    "lesion_fn": "Missed lesions",
    "lesion_fp": "False lesions",
    "lesion_tp": "Found lesions",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "surface_dice": "surface Dice",
    "tar": "true accept rate",
    "tar_at_threshold": "true accepts at the threshold",
    "volume": "predicted volume",
}
_LENGTHS = ("hd95", "surface_tolerance")
_VOLUMES = ("volume", "true_volume")
UNITS = {"psnr": "dB", "input_psnr": "dB", **dict.fromkeys(_LENGTHS, "mm"), **dict.fromkeys(_VOLUMES, "mL")}
PIXEL_UNITS = {**UNITS, **dict.fromkeys(_LENGTHS, "px"), **dict.fromkeys(_VOLUMES, "1,000 px")}
"""For images without a pixel size, which are scored as if it were 1 mm."""
UNITS_BY_LENGTH = {"mm": UNITS, "px": PIXEL_UNITS}
MISSES = (
    "A structure is missed if only the truth has it, and invented if only the prediction does. Each counts as the "
    "worst value, which for HD95 is the scan's diagonal."
)
NOT_DRAWN = "A label is not scored in a case that does not have it drawn, and is neither missed nor invented there."
UNKNOWN_DIAGONAL = (
    "HD95 is infinite where a table has none for a missed or invented structure, since it does not give the scan's "
    "diagonal. Score or evaluate those cases again for a finite mean."
)
FEW_CASES = 10  # below this, an interval covers less than it says


def name_of(key: str) -> str:
    """A score's name within a sentence. One that is not ours stays as it was typed."""
    return _NAMES.get(key, key)


def title_of(key: str, units: Units | None = None) -> str:
    """A score's or a field's name, with its unit if `units` has it.

    Example:
        >>> title_of("hd95", UNITS), title_of("patch_size")
        ('HD95 (mm)', 'Patch size')
    """
    words = name_of(key)[:1].upper() + name_of(key)[1:].replace("_", " ")
    return f"{words} ({units[key]})" if units and key in units else words


def figure(value: float, digits: int = 4) -> str:
    """A number to these significant `digits`, without an exponent if it is large. NaN is a dash."""
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if abs(value) >= 10**digits - 0.5 else f"{value:.{digits}g}"


def as_shown(value: Any) -> str:
    """A value as text: a float as its `figure`, and None as nothing."""
    if isinstance(value, float):
        return figure(value)
    return "" if value is None else str(value)


def decimals_for(values: Iterable[float]) -> int:
    """Enough to show the largest value to about four digits and, as far as three allow, the smallest to two.

    Example:
        >>> decimals_for([1500.0, 0.25]), decimals_for([31.2, 28.0]), decimals_for([0.9, 1e-9]), decimals_for([2e-4])
        (2, 2, 3, 6)
    """
    powers = [math.floor(math.log10(abs(value))) for value in values if 0 < abs(value) < math.inf] or [0]
    for_largest = 3 - max(powers) if max(powers) >= 0 else min(8, 2 - max(powers))
    return max(0, for_largest, min(3, 1 - min(powers)))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def misses_in_words(scores: Mapping[str, Any]) -> str:
    """How many misses the means in some `scores` hold; empty if they do not count any.

    Example:
        >>> misses_in_words({"dice": 0.4, "missed": 5, "invented": 0})
        '5 missed, 0 invented'
    """
    return ", ".join(f"{scores[kind]:,.0f} {kind}" for kind in MISS_COUNTS if scores.get(kind) is not None)


def options_in_words(options: Mapping[str, Any], units: Units) -> str:
    """What some scores were computed with, as in "surface_tolerance 1.0 mm". Options that are None are left out."""
    return ", ".join(
        f"{key} {value} {units.get(key, '')}".strip() for key, value in options.items() if value is not None
    )


def in_words(value: Any, nested: bool = False) -> str:
    """Plain data without Python's brackets and quotes. A dictionary takes a line for each entry.

    Example:
        >>> print(in_words({"strides": [[1, 1], [2, 2]], "bias": False, "dropout": None}))
        strides: (1, 1), (2, 2)
        bias: no
        dropout: none
    """
    if isinstance(value, Mapping):
        entries = [f"{key}: {in_words(item, isinstance(item, Mapping))}" for key, item in value.items()]
        return f"({'; '.join(entries)})" if nested else "\n".join(entries) or "none"
    if isinstance(value, list | tuple):
        items = ", ".join(in_words(item, True) for item in value)
        return f"({items})" if nested else items or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else str(value)


def threshold_caveat(scores: Mapping[str, Any]) -> str:
    """What the `scores` of a `metrics.json` that has a threshold are worth."""
    if scores.get("stage") == "validation":
        return "The threshold was chosen on these same cases, so its false-positive rate is met by construction."
    return "If the threshold was chosen on these same cases, its false-positive rate is met by construction."
