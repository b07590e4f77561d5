"""Scans that are far from the rest of their data set, or from the data that a model was trained on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case
from monai_ext.datasets.volumes.statistics import CaseStatistics, thinned
from monai_ext.io.geometry import Volume, ras_extent, sides_text
from monai_ext.io.pixels import shows_air

_FEWEST_CASES = 3
_OTHER_UNIT = 100  # as a factor between voxel sizes
_ODD_SPACING, _ODD_SIZE, _ODD_INTENSITY = 4, 3, 10
_AIR = -1024  # scanners pad with lower values


def _size(spacing: Sequence[float], shape: Sequence[int] = (1, 1, 1)) -> float:
    """The side of a cube as large as a voxel, or as a scan of this shape, in mm."""
    return (math.prod(spacing) * math.prod(shape)) ** (1 / 3)


def _factor(value: float, low: float, high: float) -> float:
    """How many times it is beyond a range."""
    return max(value / high, low / value) if value and high else 1 if value == high else math.inf


def _intensities(low: float, high: float) -> str:
    return f"{low:.4g} to {high:.4g}"


def outliers(cases: Sequence[tuple[Case, CaseStatistics]]) -> tuple[list[Problem], list[Problem]]:
    """Problems for voxel sizes that can only be in another unit, and notes for other cases far from the median."""
    problems, notes = list[Problem](), list[Problem]()
    if len(cases) < _FEWEST_CASES:
        return problems, notes

    def median(values: Sequence[Any]) -> Any:
        return np.quantile(values, 0.5, axis=0, method="higher")

    spacing, extent = median([s.spacing for _, s in cases]), median([np.multiply(s.shape, s.spacing) for _, s in cases])
    lows, highs = median([s.low for _, s in cases]), median([s.high for _, s in cases])
    for case, stats in cases:
        image, factor = case.images[0], _factor(_size(stats.spacing), _size(spacing), _size(spacing))
        voxels = f"{image} has voxels of {sides_text(stats.spacing)} mm, and the median is {sides_text(spacing)}."
        if factor >= _OTHER_UNIT:
            problems.append(
                Problem(case.name, f"{voxels} Correct the unit in its header; it may be meters or microns.")
            )
        elif factor > _ODD_SPACING:
            notes.append(Problem(case.name, f"{voxels} Check its header."))
        elif _factor(_size(stats.spacing, stats.shape), _size(extent), _size(extent)) > _ODD_SIZE:
            own = sides_text(np.multiply(stats.shape, stats.spacing))
            notes.append(Problem(case.name, f"{image} covers {own} mm, and the median is {sides_text(extent)}."))
        for channel, (low, high, usual_low, usual_high) in enumerate(
            zip(stats.low, stats.high, lows, highs, strict=True)
        ):
            span = usual_high - usual_low
            is_offset = shows_air(low) != shows_air(usual_low) and abs(low - usual_low) > -_AIR / 2
            if is_offset or _factor(high - low, span, span) > _ODD_INTENSITY:
                path = case.images[channel] if len(case.images) == len(lows) else image
                ranges = f"{_intensities(low, high)}, and the median case from {_intensities(usual_low, usual_high)}"
                notes.append(Problem(case.name, f"{path} has intensities from {ranges}. Check its units."))
    return problems, notes


def ranges_of(all_stats: Sequence[CaseStatistics]) -> dict[str, Any]:
    """The least and greatest voxel size, scan size and, for each channel, low end, high end and span of intensities."""

    def ends(values: Any) -> Any:
        rounded = np.vectorize(lambda value: float(f"{value:.5g}"))
        return rounded(np.quantile(values, (0, 1), axis=0).T).tolist()

    lows, highs = np.array([stats.low for stats in all_stats]), np.array([stats.high for stats in all_stats])
    lows = np.where(np.vectorize(shows_air)(lows), np.maximum(lows, _AIR), lows)
    return {
        "voxel": ends([_size(stats.spacing) for stats in all_stats]),
        "size": ends([_size(stats.spacing, stats.shape) for stats in all_stats]),
        **{"low": ends(lows), "high": ends(highs), "span": ends(highs - lows)},
    }


def _has_other_units(values: np.ndarray, rule: Mapping[str, Any], ranges: Mapping[str, Any], channel: int) -> bool:
    low, upper, high = np.quantile(values, (0.01, 0.9, 0.999)).tolist()
    low = max(low, _AIR) if shows_air(low) else low
    if not ranges:  # a plan of format 1 has only a CT's window
        is_offset = low >= 0 and high > -_AIR and rule.get("mean", 0) < -_AIR / 2
        return rule["kind"] == "ct" and (is_offset or high - low < (rule["high"] - rule["low"]) / _ODD_INTENSITY)
    least_low, most_low = ranges["low"][channel]
    least_span, most_span = ranges["span"][channel]
    if rule["kind"] in ("volume", "color", "rescale_to_0_1"):  # these take out any scale and offset
        return shows_air(low) and least_low > _AIR / 2 and least_span > 0
    least_high, most_high = ranges["high"][channel]
    margin = min(least_span, -_AIR) / 2 if rule["kind"] == "ct" else least_span / 2
    is_shifted = not least_low - margin <= low <= most_low + margin or upper > most_high + margin
    is_shifted |= high < least_high - margin and np.quantile(values, 0.1) < least_low - margin
    return is_shifted or _factor(high - low, least_span, most_span) > _ODD_INTENSITY / 2


def unlike_training(
    volumes: Sequence[Volume], spacing: Sequence[float], rules: Sequence[Mapping[str, Any]], ranges: Mapping[str, Any]
) -> Iterator[str]:
    """How a scan differs from the cases whose `ranges_of` a plan holds, with its `spacing` and normalization."""
    shape, own = ras_extent(volumes[0].grid)
    if _factor(_size(own), *ranges.get("voxel", [_size(spacing)] * 2)) > _ODD_SPACING:
        yield f"its voxels measure {sides_text(own)} mm, and the model works at {sides_text(spacing)}"
    elif ranges and _factor(_size(own, shape), *ranges["size"]) > _ODD_SIZE:
        yield f"it covers {sides_text(np.multiply(shape, own))} mm, and no training scan was near that size"
    channels = (channel for volume in volumes for channel in volume.array)
    for number, (channel, rule) in enumerate(zip(channels, rules, strict=True)):
        values = thinned(channel)
        if len(values := values[np.isfinite(values)]) and _has_other_units(values, rule, ranges, number):
            theirs = (ranges["low"][number][0], ranges["high"][number][1]) if ranges else (rule["low"], rule["high"])
            ours = _intensities(*np.quantile(values, (0.01, 0.999)))
            yield f"its intensities run from {ours}, and those in training from {_intensities(*theirs)}"
