"""Scores by name from what was measured of each label in each case, alike for `LabelScores` and `monai-ext score`.

Records are (cases, measures, labels). The measures are the voxels in common, predicted and true, and a voxel's
milliliters; then perhaps HD95 and surface Dice; and after those perhaps the found, false and missed lesions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import MISS_COUNTS, scores_from_totals

Scores = dict[str, np.ndarray]

LESION_COUNTS = ("lesion_tp", "lesion_fp", "lesion_fn")
_COUNTS = (*LESION_COUNTS, *MISS_COUNTS)


def _by_label(records: np.ndarray) -> Scores:
    """Each kind of score as (cases, labels)."""
    _, predicted, true, voxel_ml, *further = records.swapaxes(0, 1)
    scores = scores_from_totals(records[:, :3], voxel_ml)
    scores.update(zip(("hd95", "surface_dice"), further, strict=False))
    if lesions := further[2:]:
        found, false, missed = lesions
        with np.errstate(invalid="ignore"):
            scores["lesion_f1"] = 2 * found / (2 * found + false + missed)
        scores.update(zip(LESION_COUNTS, np.array(lesions, int), strict=True))
    scores["missed"] = ((true > 0) & (predicted == 0)).astype(int)
    scores["invented"] = ((predicted > 0) & (true == 0)).astype(int)
    return scores


def _combined(kind: str, values: np.ndarray) -> np.ndarray:
    """Over the first axis, the sum of a count or the mean of a score."""
    return values.sum(axis=0) if kind in _COUNTS else mean_of_known(values)


def _by_name(scores: Scores, labels: Sequence[str]) -> Scores:
    """Turn each (..., labels) into one entry for all labels together, and one for each."""
    named = {}
    for kind, values in scores.items():
        if not kind.endswith("volume"):
            named[kind] = _combined(kind, values.T)
        named |= {f"{kind}_{label}": column for label, column in zip(labels, values.T, strict=True)}
    return named


def case_columns(records: np.ndarray, labels: Sequence[str]) -> Scores:
    """The columns of `cases.csv`."""
    return _by_name(_by_label(records), labels)


def overall_scores(records: np.ndarray, labels: Sequence[str]) -> dict[str, Any]:
    """The scores of `metrics.json`. The cases are combined first, and then the labels."""
    overall = {kind: _combined(kind, values) for kind, values in _by_label(records).items()}
    return {key: value.item() for key, value in _by_name(overall, labels).items()}
