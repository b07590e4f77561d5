"""The 95% interval of a score, from the rows of its cases.

Few scores are plain means of a column. Each of the others is linearized: a case gets the score plus its own influence
on it, so that these values have the score as their mean, and its sampling error as theirs. A formula is used only if it
gives back the score that is shown, so a metric of the user's own never gets the interval of something else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.statistics import summarize_values
from monai_ext.reports.cases import CaseColumns


class _Sample(NamedTuple):
    """Values whose mean may be a score, and the range that the score can have."""

    values: np.ndarray
    patients: Sequence[str] | None
    ends: tuple[float, float] = (-math.inf, math.inf)


def _mean_of_label_means(values: np.ndarray, patients: Sequence[str] | None) -> _Sample:
    """Of (cases, labels), where a label counts alike however few cases have it."""
    is_known = ~np.isnan(values)
    values = values[:, is_known.any(axis=0)]
    is_known = is_known[:, is_known.any(axis=0)]
    means = mean_of_known(values)
    counts = is_known.any(axis=1)
    influence = np.where(is_known, (values - means) / is_known.sum(axis=0), 0).mean(axis=1) * counts.sum()
    ends = float(np.nanmin(values)), float(np.nanmax(values))
    return _Sample(np.where(counts, means.mean() + influence, np.nan), patients, ends)


def _clips(cases: CaseColumns) -> list[str]:
    """Of cases called `<clip>/<frame>`, as `FidelityScores` has them. Any other is a clip by itself."""
    return [name.rpartition("/")[0] or f"/{number}" for number, name in enumerate(cases.names)]


def resampled_units(cases: CaseColumns) -> tuple[int, str]:
    """How many independent observations the intervals rest on, and what one is called."""
    if cases.patients is not None and any(cases.patients):
        return len(set(cases.patients) - {""}) + cases.patients.count(""), "patient"
    if "psnr" in cases.numbers and (count := len(set(_clips(cases)))) < len(cases):
        return count, "clip"
    return len(cases), "case"


def _mean_of_clip_means(values: np.ndarray, cases: CaseColumns) -> _Sample:
    _, numbers, counts = np.unique(_clips(cases), return_inverse=True, return_counts=True)
    return _Sample(np.bincount(numbers, values) / counts, None)


def _pooled(values: np.ndarray, weights: np.ndarray, patients: Sequence[str] | None) -> _Sample:
    weights = np.where(np.isnan(values), np.nan, weights)
    weights = weights / mean_of_known(weights)
    mean = mean_of_known(values * weights)
    return _Sample(mean + (values - mean) * weights, patients, (0, 1))


def _auc(scores: np.ndarray, is_positive: np.ndarray, patients: Sequence[str] | None) -> _Sample:
    """From DeLong's placements: the share of the other class that a case is rightly ordered with."""
    placements = np.empty(len(scores))
    for own, sign in ((is_positive, 1), (~is_positive, -1)):
        others = np.sort(sign * scores[~own])
        placements[own] = sum(others.searchsorted(sign * scores[own], side) for side in ("left", "right")) / 2
        placements[own] /= len(others)
    auc = placements[is_positive].mean()
    share = is_positive.mean()
    return _Sample(auc + (placements - auc) / np.where(is_positive, share, 1 - share), patients, (0, 1))


def _detection_samples(key: str, cases: CaseColumns) -> Iterator[_Sample]:
    columns = cases.numbers
    is_positive = cases.numbers["label"] > 0
    passed = columns.get("decision", columns["score"]) > 0.5
    alarms = {"false_positive_rate": passed, "false_positive_masks": columns["marked_pixels"] > 0}
    if key in alarms:
        yield _Sample(np.where(is_positive, np.nan, alarms[key]), cases.patients)
    elif key == "true_positive_rate":
        yield _Sample(np.where(is_positive, passed, np.nan), cases.patients)
    elif key == "auc" and is_positive.any() and not is_positive.all():
        yield _auc(columns["score"], is_positive, cases.patients)
    elif key == "f1":
        yield _pooled(columns["f1"], columns["true_pixels"] + columns["marked_pixels"], cases.patients)


def _samples(key: str, cases: CaseColumns, names: Sequence[str]) -> Iterator[_Sample]:
    if (column := cases.numbers.get(key)) is not None:
        if key.endswith(("psnr", "ssim")) and cases.patients is None:  # first: a clip's frames are not independent
            yield _mean_of_clip_means(column, cases)
        yield _Sample(column, cases.patients)
    if (by_name := cases.by_name(key, names)) is not None and not np.isnan(by_name).all():
        yield _mean_of_label_means(by_name, cases.patients)
    if {"label", "score", "f1", "true_pixels", "marked_pixels"} <= cases.numbers.keys():
        yield from _detection_samples(key, cases)


def interval_of(key: str, score: float, cases: CaseColumns, names: Sequence[str] = ()) -> tuple[float, float] | None:
    """The interval of the `score` called `key`; None if the cases do not give that score, or show no spread.

    Args:
        key: the score's name in `metrics.json`.
        score: its value there.
        cases: the rows.
        names: of the labels, if it may be a mean over them.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        samples = (s for s in _samples(key, cases, names) if math.isclose(mean_of_known(s.values), score, rel_tol=1e-6))
        sample = next(samples, None)
    if sample is None or math.isinf(score):
        return None
    summary = summarize_values(sample.values, sample.patients)
    low = max(summary.low, sample.ends[0])
    high = min(summary.high, sample.ends[1])
    return (low, high) if high - low > 1e-12 else None
