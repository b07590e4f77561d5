"""The 95% interval of a score, from the rows of its cases.

Few scores are plain means of a column. Each of the others is linearized: a case gets the score plus its own influence
on it, so that these values have the score as their mean, and its sampling error as theirs. A formula is used only if it
gives back the score that is shown, so a metric of the user's own never gets the interval of something else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import stats

from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.fidelity import clip_numbers
from monai_ext.metrics.statistics import count_patients, summarize_values
from monai_ext.reports.cases import CaseColumns


def resampled_units(cases: CaseColumns) -> tuple[int, str]:
    """How many independent observations the intervals rest on, and what one is called."""
    if patients := count_patients(cases.patients):
        return patients, "patient"
    if "psnr" in cases.numbers and (count := len(set(clip_numbers(cases.names)))) < len(cases):
        return count, "clip"
    return len(cases), "case"


def _influences(values: np.ndarray) -> np.ndarray:
    """Each case's influence on the mean of the known `values`, along the first axis."""
    return np.nan_to_num(values - mean_of_known(values)) / np.mean(~np.isnan(values), axis=0)


def _linearized_label_means(values: np.ndarray) -> np.ndarray:
    """For the mean of the labels' means in (cases, labels), where a label counts alike however few cases have it."""
    counts = ~np.isnan(values).all(axis=1)
    influences = mean_of_known(_influences(values).T) * counts.mean()
    return np.where(counts, mean_of_known(mean_of_known(values)) + influences, np.nan)


def _linearized_auc(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """For the AUC, from DeLong's placements: the share of the other class that a case is rightly ordered with."""
    by_class = np.where(np.stack([is_positive, ~is_positive]), scores, np.nan)
    passed = stats.rankdata(scores) - stats.rankdata(by_class, axis=1, nan_policy="omit")
    positives = passed[0] / np.sum(~is_positive)
    negatives = 1 - passed[1] / np.sum(is_positive)
    return mean_of_known(positives) + _influences(positives) + _influences(negatives)


def _detection_sample(key: str, columns: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """The values whose mean is this score of `DetectionScores`, if the cases determine it."""
    is_positive = columns["label"] > 0
    passed = columns.get("decision", columns["score"]) > 0.5
    if key == "false_positive_rate":
        yield np.where(is_positive, np.nan, passed)
    elif key == "false_positive_masks":
        yield np.where(is_positive, np.nan, columns["marked_pixels"] > 0)
    elif key == "true_positive_rate":
        yield np.where(is_positive, passed, np.nan)
    elif key == "auc":
        yield _linearized_auc(columns["score"], is_positive)
    elif key == "f1":
        f1 = columns["f1"]
        weights = np.where(np.isnan(f1), np.nan, columns["true_pixels"] + columns["marked_pixels"])
        weights /= mean_of_known(weights)
        pooled = mean_of_known(f1 * weights)
        yield pooled + (f1 - pooled) * weights


def _samples(key: str, cases: CaseColumns, names: Sequence[str]) -> Iterator[tuple[np.ndarray, float, float]]:
    """Values whose mean may be the score `key`, each with the least and the most that this score can be."""
    if (column := cases.numbers.get(key)) is not None:
        if key.endswith(("psnr", "ssim")) and not any(cases.patients):  # first: a clip's frames are not independent
            clips = clip_numbers(cases.names)
            yield np.bincount(clips, column) / np.bincount(clips), -math.inf, math.inf
        yield column, -math.inf, math.inf
    if (by_name := cases.by_name(key, names)) is not None and not np.isnan(by_name).all():
        yield _linearized_label_means(by_name), np.nanmin(by_name), np.nanmax(by_name)
    if {"label", "score", "f1", "true_pixels", "marked_pixels"} <= cases.numbers.keys():
        yield from ((values, 0, 1) for values in _detection_sample(key, cases.numbers))


def interval_of(key: str, score: float, cases: CaseColumns, names: Sequence[str] = ()) -> tuple[float, float] | None:
    """The interval of the `score` called `key`; None if the cases do not give that score, or show no spread.

    Args:
        key: the score's name in `metrics.json`.
        score: its value there.
        cases: the rows.
        names: of the labels, if it may be a mean over them.
    """
    with np.errstate(all="ignore"):
        for values, least, most in _samples(key, cases, names):
            if math.isclose(mean_of_known(values), score, rel_tol=1e-6):
                summary = summarize_values(values, cases.patients if any(cases.patients) else None)
                low, high = np.clip([summary.low, summary.high], least, most).tolist()
                return (low, high) if high - low > 1e-12 else None
    return None
