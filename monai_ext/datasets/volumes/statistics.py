"""Reading each labeled case once, to find its faults and the facts that a plan is made from."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from monai_ext.datasets.cases import Case
from monai_ext.errors import DataError
from monai_ext.io.formats import file_stamp
from monai_ext.io.geometry import ras_extent
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.volumes import Volume, read_volume
from monai_ext.labels import MAX_LABEL_VALUE
from monai_ext.utils.files import read_json, write_json

MAX_LABELS = 4096
_QUANTILES = (np.arange(256) + 0.5) / 256
_SAMPLED_VOXELS = 200_000
_VERSION = 1


@dataclass
class CaseStatistics:
    """What one case holds. Shape and spacing are in RAS+ order.

    Attributes:
        problems: each with its file and fix; if there are any, the other fields may be empty.
        digest: of the voxels and affines of all the case's files.
        image_digest: the same without the label map.
        values: the label values that occur, with their `counts` of voxels.
        foreground: per channel, 256 evenly spaced quantiles of the intensities under the labels.
        low: per channel, the 1st percentile of all intensities.
    """

    problems: list[str] = field(default_factory=list)
    digest: str = ""
    image_digest: str = ""
    shape: list[int] = field(default_factory=list)
    spacing: list[float] = field(default_factory=list)
    channels: int = 0
    values: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    foreground: list[list[float]] = field(default_factory=list)
    low: list[float] = field(default_factory=list)


def digest_of(volumes: Sequence[Volume]) -> str:
    """One digest for the files of a case."""
    return hashlib.sha256("".join(volume.digest for volume in volumes).encode()).hexdigest()[:24]


def _thinned(values: np.ndarray) -> np.ndarray:
    flat = values.ravel(order="K")
    return flat[:: len(flat) // _SAMPLED_VOXELS | 1].astype(np.float64)


def _label_problem(label: Volume, path: Path, stats: CaseStatistics) -> str | None:
    if label.grid.channels > 1:
        return f"{path} has {label.grid.channels} channels. Save one map with a whole number per voxel."
    if bad := count_non_finite(label.array):
        return f"{path} has {bad:,} NaN or infinite voxels. Set them to 0."
    values, counts = np.unique(label.array, return_counts=True)
    if len(fractional := values[values % 1 != 0]):
        return f"{path} has fractional label values, such as {fractional[0]:.6g}. Resample it by nearest neighbor."
    if values[0] < 0 or int(values[-1]) > MAX_LABEL_VALUE or len(values) > MAX_LABELS:
        return (
            f"{path} has {len(values):,} values from {values[0]:g} to {values[-1]:g}; the limit is {MAX_LABELS} "
            f"from 0 to {MAX_LABEL_VALUE}. Check that image and label map are not exchanged."
        )
    stats.values, stats.counts = [int(value) for value in values], counts.tolist()
    return None


def case_statistics(case: Case, ignore_label: int | None) -> CaseStatistics:
    """Read all of a case's files, and report all their faults rather than the first."""
    assert case.label is not None
    stats, volumes = CaseStatistics(), {}
    for path in (*case.images, case.label):
        try:
            volumes[path] = read_volume(path)
        except DataError as error:
            stats.problems.append(str(error))
    images = [volumes[path] for path in case.images if path in volumes]
    for path, volume in volumes.items():
        if path in case.images and (bad := count_non_finite(volume.array)):
            stats.problems.append(f"{path} has {bad:,} NaN or infinite voxels. Replace them, as np.nan_to_num does.")
        if case.images[0] in volumes and (how := images[0].grid.mismatch(volume.grid)):
            stats.problems.append(f"{path} is not on the grid of {case.images[0]}: {how}. Resample it onto that grid.")
    if case.label in volumes and (text := _label_problem(volumes[case.label], case.label, stats)):
        stats.problems.append(text)
    if len(images) == len(case.images):
        stats.channels = sum(image.grid.channels for image in images)
    if stats.problems:
        return stats
    label = volumes[case.label]
    stats.digest, stats.image_digest = digest_of([*images, label]), digest_of(images)
    stats.shape, stats.spacing = ras_extent(images[0].grid)
    inside = (label.array[0] > 0) & (label.array[0] != (ignore_label or 0))
    for channel in (channel for image in images for channel in image.array):
        values = _thinned(channel[inside])
        stats.foreground.append(np.quantile(values, _QUANTILES).round(4).tolist() if len(values) else [])
        stats.low.append(float(np.quantile(_thinned(channel), 0.01)))
    return stats


def cached_statistics(case: Case, ignore_label: int | None, cache_dir: Path | None) -> CaseStatistics:
    """`case_statistics`, remembered in `cache_dir` for as long as the case's files stay as they are."""
    assert case.label is not None
    if cache_dir is None:
        return case_statistics(case, ignore_label)
    path = cache_dir / f"{file_stamp([*case.images, case.label], ignore_label, _VERSION)}.json"
    with contextlib.suppress(DataError, TypeError):
        return CaseStatistics(**read_json(path))
    stats = case_statistics(case, ignore_label)
    if not stats.problems:
        write_json(path, dataclasses.asdict(stats), durable=False)
    return stats
