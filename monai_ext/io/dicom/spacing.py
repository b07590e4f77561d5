"""The distances between a series' slices: telling a change of spacing from missing slices, and an even grid for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io.dicom.headers import Frame
from monai_ext.io.dicom.ordering import numbers_in

_SAME = 0.1  # of a step; positions are often stored with few digits
_FEWEST_GAPS = 3  # in a row, that are not taken for chance
_MOST_REPEATS = 16


def is_even(heights: np.ndarray) -> bool:
    """Whether ascending heights lie within a tenth of a step of an even grid."""
    even = np.linspace(heights[0], heights[-1], len(heights))
    return len(heights) < 3 or bool(np.abs(heights - even).max() <= _SAME * (even[1] - even[0]))


def _multiple(gap: float, spacing: float) -> int:
    """How many spacings make up the gap; 0 if that is no whole number."""
    ratio = gap / spacing
    return round(ratio) if abs(ratio - round(ratio)) < _SAME else 0


def _lacking(frames: Sequence[Frame], gaps: np.ndarray, run: np.ndarray, narrow: np.ndarray) -> int:
    """How many slices are missing in a `run` of equal gaps, if it should have the spacing of the run `narrow`."""
    multiple = _multiple(gaps[run].mean(), gaps[narrow].mean())
    if multiple < 2:
        return 0
    count = (multiple - 1) * len(run)
    numbers = [max(numbers_in(frame.marks, "InstanceNumber"), default=0) for frame in frames]
    strides = np.abs(np.diff(numbers))
    stride = np.median(strides[narrow])
    if stride and (strides[run] == multiple * stride).all():
        return count
    thicknesses = np.array([frame.plane.thickness for frame in frames])
    thin = np.median(thicknesses[narrow[1:]])
    if thicknesses[run[0] : run[-1] + 2].max() > (1 + _SAME) * thin:
        return 0
    is_meant = len(run) >= _FEWEST_GAPS and (stride or not thin)
    return 0 if is_meant else count


def _is_seam(gaps: np.ndarray, number: int) -> bool:
    """Whether a gap that is unlike its neighbors may lie between two parts of a scan. It then leaves nothing out."""
    return 0 < number < len(gaps) - 1 and gaps[number] < max(gaps[number - 1], gaps[number + 1])


def check_whole(frames: Sequence[Frame], heights: np.ndarray, path: Path) -> None:
    """Refuse uneven slices, unless they are parts with a spacing each and nothing is missing.

    A spacing that is a multiple of another is taken as meant if its slices are thicker. Otherwise it must hold over
    several slices, which are numbered without a break or state no thickness.
    """
    gaps = np.diff(heights)
    changes = np.abs(np.diff(gaps)) > _SAME * np.minimum(gaps[1:], gaps[:-1])
    runs = np.split(np.arange(len(gaps)), np.flatnonzero(changes) + 1)
    parts = [run for run in runs if len(run) > 1]
    missing = sum(max((_lacking(frames, gaps, run, part) for part in parts), default=0) for run in runs)
    is_joined = all(len(run) > 1 or _is_seam(gaps, run[0]) for run in runs)
    if not missing and is_joined and gaps.mean() <= _MOST_REPEATS * gaps.min():
        return
    usual = np.quantile(gaps, 0.5, method="lower")
    if not parts and all(_multiple(gap, usual) for gap in gaps):
        missing = sum(_multiple(gap, usual) - 1 for gap in gaps)
    before_widest = frames[int(gaps.argmax())].file.path
    cause = f"{missing} slice(s) seem to be missing" if missing else "Slices are missing, or acquisitions overlap"
    raise DataError(
        f"{path} has {len(frames)} slices that lie {gaps.min():.4g} to {gaps.max():.4g} mm apart, mostly {usual:.4g}. "
        f"{cause}; the widest gap follows {before_widest.name}. Export the whole series again, or "
        "give a folder with one evenly spaced part of it."
    )


def nearest_slices(heights: np.ndarray) -> np.ndarray:
    """For each level of an even grid from the first of these heights to the last, the number of the nearest.

    The grid is as fine as the narrowest gap, so that every slice occurs.
    """
    span = heights[-1] - heights[0]
    steps = math.ceil(span / np.diff(heights).min() - 1e-6)
    levels = heights[0] + span / steps * (np.arange(steps + 1) - 1e-3)  # half way between two, it takes the first
    return np.searchsorted((heights[1:] + heights[:-1]) / 2, levels)
