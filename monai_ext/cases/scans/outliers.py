"""Scans that are far from the rest of their data set, or from the data that a model was trained on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.scans import units
from monai_ext.cases.scans.statistics import CaseStatistics, ReadCase
from monai_ext.cases.table import Table
from monai_ext.io.geometry import sides_text
from monai_ext.io.pixels import shows_air

FEWEST_CASES = 3  # that have a median to be far from
_OTHER_UNIT = 100  # as a factor between voxel sizes
_ODD_SPACING = 4
_ODD_SPACING_TO_MARK = 8  # the nearest units, millimeters and centimeters, are 10 apart
_ODD_SIZE = 3
_ODD_INTENSITY = 10


def _size(spacing: Sequence[float], shape: Sequence[int] = (1, 1, 1)) -> float:
    """The side of a cube as large as a voxel, or as a scan of this shape, in mm."""
    return (math.prod(spacing) * math.prod(shape)) ** (1 / 3)


def _factor(value: float, usual: Sequence[float]) -> float:
    """How many times a value is beyond the range of the `usual` ones."""
    if value and max(usual):
        return max(value / max(usual), min(usual) / value)
    return 1 if value in usual else math.inf


def _median(values: Sequence[Any]) -> Any:
    return np.quantile(values, 0.5, axis=0, method="higher")


def check_sizes(cases: Sequence[ReadCase], table: Table) -> None:
    """Enter problems for voxel sizes that can only be in another unit, and notes for others far from the median."""
    spacing = _median([stats.spacing for _, stats in cases])
    extent = _median([np.multiply(stats.shape, stats.spacing) for _, stats in cases])
    for case, stats in cases:
        image = case.images[0]
        own = np.multiply(stats.shape, stats.spacing).tolist()
        factor = _factor(_size(stats.spacing), [_size(spacing)])
        voxels = f"{image} has voxels of {sides_text(stats.spacing)} mm, and the median is {sides_text(spacing)}."
        if factor >= _OTHER_UNIT:
            table.add_problem(f"{voxels} Correct the unit in its header; it may be meters or microns.", case.name)
        elif factor > _ODD_SPACING:
            table.add_note(f"{voxels} Check its header.", case.name)
        elif _factor(_size(own), [_size(extent)]) > _ODD_SIZE:
            table.add_note(f"{image} covers {sides_text(own)} mm, and the median is {sides_text(extent)}.", case.name)


def _is_offset(profile: units.Profile, usual: units.Profile, is_named_ct: bool) -> bool:
    """Whether one of the two is a CT in Hounsfield units, and the other is a CT that is not.

    A channel that is not named CT may mix modalities, and is then normalized scan by scan.
    """
    if shows_air(usual[0]) and units.may_be_hounsfield(usual):
        is_brighter = units.has_offset_tissue(profile) and not units.has_offset_tissue(usual)
        return is_brighter or (is_named_ct and units.is_other_modality(profile))
    return shows_air(profile[0]) and usual[0] > -20 and (is_named_ct or units.has_offset_tissue(usual))


def check_intensities(cases: Sequence[ReadCase], channels: Sequence[str], table: Table, check_units: bool) -> None:
    """Note the cases whose range is far from the median. To `check_units`, doubt those that are offset against most."""
    medians = _median([stats.profiles for _, stats in cases])
    for case, stats in cases:
        for channel, (profile, usual) in enumerate(zip(stats.profiles, medians, strict=True)):
            path = case.images[channel] if len(case.images) == len(medians) else case.images[0]
            ranges = f"{units.describe(profile)}, and the median case from {units.describe(usual)}"
            text = f"{path} has intensities from {ranges}."
            if _is_offset(profile, usual, channels[channel].strip().lower() in ("ct", "cta")):
                if check_units:
                    table.add_doubt(f"{text} {units.ADVICE}", case.name)
            elif _factor(np.ptp(profile), [np.ptp(usual)]) > _ODD_INTENSITY:
                table.add_note(f"{text} Check its units.", case.name)


def ranges_of(all_stats: Sequence[CaseStatistics]) -> dict[str, Any]:
    """The least and greatest voxel size, scan size and, for each channel, low end, high end and span of intensities."""

    def ends(values: Any) -> Any:
        rounded = np.vectorize(lambda value: float(f"{value:.5g}"))
        return rounded(np.quantile(values, (0, 1), axis=0).T).tolist()

    lows = np.array([stats.low for stats in all_stats])
    highs = np.array([stats.high for stats in all_stats])
    lows = np.where(np.vectorize(shows_air)(lows), np.maximum(lows, units.AIR), lows)
    return {
        "voxel": ends([_size(stats.spacing) for stats in all_stats]),
        "size": ends([_size(stats.spacing, stats.shape) for stats in all_stats]),
        "low": ends(lows),
        "high": ends(highs),
        "span": ends(highs - lows),
        "without_offset_tissue": [
            channel
            for channel in range(lows.shape[1])
            if not any(
                units.has_offset_tissue(own) for stats in all_stats for own in stats.profiles[channel : channel + 1]
            )
        ],
    }


def _voxel_factor(spacing: Sequence[float], plan: Any) -> float:
    """How many times a scan's voxels are beyond those that a `plan` was made from."""
    usual = [_size(plan.spacing)]
    if plan.arithmetic == "nnunet":  # which may have been trained on scans that were made coarse beforehand
        usual.insert(0, usual[0] / _ODD_SPACING)
    return _factor(_size(spacing), plan.training_ranges.get("voxel", usual))


def _voxels_text(spacing: Sequence[float], plan: Any) -> str:
    return f"its voxels measure {sides_text(spacing)} mm, and the model works at {sides_text(plan.spacing)}"


def _other_units(spacing: Sequence[float], profiles: Sequence[units.Profile], plan: Any, most: float) -> Iterator[str]:
    """How the voxels or intensities of a scan seem to be in other units than those that a `plan` was made from."""
    ranges = plan.training_ranges
    if _voxel_factor(spacing, plan) > most:
        yield _voxels_text(spacing, plan)
    for number, (profile, rule) in enumerate(zip(profiles, plan.normalization, strict=True)):
        if profile and units.has_other_units(profile, rule, ranges, number):
            theirs = (ranges["low"][number][0], ranges["high"][number][1]) if ranges else (rule["low"], rule["high"])
            ours = units.describe(profile)
            yield f"its intensities run from {ours}, and those in training from {units.describe(theirs)}"


def other_sizes(shape: Sequence[int], spacing: Sequence[float], plan: Any) -> Iterator[str]:
    """How a scan or its voxels are far larger or smaller than those that a `plan` was made from."""
    if _voxel_factor(spacing, plan) > _ODD_SPACING:
        yield _voxels_text(spacing, plan)
    if plan.training_ranges and _factor(_size(spacing, shape), plan.training_ranges["size"]) > _ODD_SIZE:
        yield f"it covers {sides_text(np.multiply(shape, spacing))} mm, and no training scan was near that size"


def misread_units(
    plan: Any, path: Path, spacing: Sequence[float], profiles: Sequence[units.Profile], is_marked: bool = False
) -> str | None:
    """Say so if the scan at `path` seems to be in other units than the training data of a model's `plan`.

    Where its result `is_marked` for review by `other_sizes`, only voxels that fit another unit count.
    """
    most = _ODD_SPACING_TO_MARK if is_marked else _ODD_SPACING
    hows = "; ".join(_other_units(spacing, profiles, plan, most))
    return f"{path} seems to be in other units than the training data: {hows}. {units.ADVICE}" if hows else None
