"""Reading each labeled case once, to find its faults and the facts that a plan is made from."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.copies import fingerprint_of
from monai_ext.cases.scans.extents import content_box, content_mask, label_extents
from monai_ext.cases.scans.overlaps import real_overlaps
from monai_ext.cases.scans.parts import Parts, parts_of
from monai_ext.cases.scans.reading import Truth, read_label
from monai_ext.cases.scans.units import profile_of, thinned
from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.arrays import save_note
from monai_ext.io.formats import file_stamp
from monai_ext.io.geometry import Grid, ras_extent, to_ras
from monai_ext.io.label_maps import on_grid
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.planes import grid_of, read_any
from monai_ext.io.volumes import Volume
from monai_ext.regions import drawn_mask
from monai_ext.utils.files import read_json

MAX_LABELS = 4096
_QUANTILES = (np.arange(256) + 0.5) / 256
_MASK_VALUES = 16
_LABEL_VALUES = 1024
_BORDER_SHARE = 0.4  # of a label map's voxels, at most this many differ from the next
_VERSION = 8


@dataclass
class CaseStatistics:
    """What one case holds. Shape and spacing are in RAS+ order.

    Attributes:
        problems: each with its file and fix; if there are any, the other fields may be empty.
        digest: of the voxels and affines of all the case's files.
        image_digest: the same without the label map.
        values: the label values that occur, with their `counts` of voxels as drawn.
        covered_digest: of the voxels that overlapping labels hide in the label map; empty if there are none.
        overlaps: the pairs of values that really overlap.
        foreground: per channel, 256 evenly spaced quantiles of the intensities under the labels.
        low: per channel, the 1st percentile of all intensities; `high` has the 99.9th.
        notes: what is odd about its files, but allowed.
        content: the sides of the box around what is not padding. `cuts_labels` says that a label reaches beyond it.
        boxes: for each of the `values`, by axis, its first index and its end.
        runs: for each of the `values`, by axis, the number of straight runs through it.
        large_parts: for each of the `values`, how many of its parts hold a tenth of it or more.
        mask_like: the numbers of the image files that look like label maps.
        profiles: per channel, the percentiles of `profile_of`.
        fingerprint: the fields of its images' `Fingerprint`.
    """

    problems: list[str] = field(default_factory=list)
    digest: str = ""
    image_digest: str = ""
    shape: list[int] = field(default_factory=list)
    spacing: list[float] = field(default_factory=list)
    voxel_ml: float = 0.0
    channels: int = 0
    values: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    covered_digest: str = ""
    overlaps: list[list[int]] = field(default_factory=list)
    foreground: list[list[float]] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    content: list[int] = field(default_factory=list)
    cuts_labels: bool = False
    boxes: list[list[list[int]]] = field(default_factory=list)
    runs: list[list[int]] = field(default_factory=list)
    large_parts: list[int] = field(default_factory=list)
    mask_like: list[int] = field(default_factory=list)
    profiles: list[list[float]] = field(default_factory=list)
    fingerprint: list[Any] = field(default_factory=list)


ReadCase = tuple[Case, CaseStatistics]


def digest_of(volumes: Sequence[Volume]) -> str:
    """One digest for the files of a case."""
    return hashlib.sha256("".join(volume.digest for volume in volumes).encode()).hexdigest()[:24]


def is_label_like(array: np.ndarray) -> bool:
    """Whether (channels, X, Y, Z) holds whole values from 0 that are few, or that mostly equal their neighbors'."""
    values, counts = np.unique(thinned(array), return_counts=True)
    if len(values) > _LABEL_VALUES or values[0] < 0 or not np.array_equal(values, values.round()):
        return False
    if len(values) <= _MASK_VALUES:
        return True
    labeled = np.count_nonzero(array != values[counts.argmax()])
    rows = (np.moveaxis(array, axis, 0) for axis in range(1, 4) if array.shape[axis] > 1)
    changes = [np.count_nonzero(own[1:] != own[:-1]) for own in rows]
    return bool(np.median(changes) < _BORDER_SHARE * labeled)


def _read_images(case: Case, stats: CaseStatistics) -> list[Volume]:
    """Those that can be read; none if the first cannot, since it gives the grid."""
    images: list[Volume] = []
    for number, path in enumerate(case.images):
        try:
            volume = read_any(path)
            if images or not number:
                images.append(on_grid(volume, path, (images or [volume])[0].grid, case.images[0]))
            if bad := count_non_finite(volume.array):
                raise DataError(f"{path} has {bad:,} NaN or infinite voxels. Replace them, as np.nan_to_num does.")
        except DataError as error:
            stats.problems.append(str(error))
    return images


def _counted(array: np.ndarray) -> Counter[int]:
    values, counts = np.unique(array, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def _count_labels(case: Case, grid: Grid, stats: CaseStatistics) -> Truth:
    label = read_label(case, grid)
    sizes = _counted(label.array)
    if len(sizes) > MAX_LABELS:
        raise DataError(
            f"{case.label} has {len(sizes):,} values from {min(sizes):g} to {max(sizes):g}; the limit is {MAX_LABELS}. "
            "Check that image and label map are not exchanged."
        )
    sizes += _counted(label.covered[:, 0])
    stats.values = sorted(sizes)
    stats.counts = [sizes[value] for value in stats.values]
    stats.covered_digest = label.covered_digest
    stats.overlaps = real_overlaps(label, sizes)
    return label


def _measure_extents(images: Sequence[Volume], label: Truth, ignore_label: int | None, stats: CaseStatistics) -> None:
    grid = images[0].grid
    box = np.array(content_box(content_mask([channel for image in images for channel in to_ras(image.array, grid)])))
    stats.boxes, stats.runs = label_extents(to_ras(label.array, grid)[0], stats.values)
    parts = parts_of(label.array[0])
    stats.large_parts = [parts.get(value, Parts()).large for value in stats.values]
    for value in {value for value, _ in stats.overlaps}:
        place = stats.values.index(value)
        mask = drawn_mask(label.array, label.covered, [value]).view(np.uint8)
        boxes, runs = label_extents(to_ras(mask, grid)[0], [1])
        stats.boxes[place] = boxes[0]
        stats.runs[place] = runs[0]
        stats.large_parts[place] = parts_of(mask[0])[1].large
    labeled = [own for value, own in zip(stats.values, stats.boxes, strict=True) if value not in (0, ignore_label)]
    stats.content = np.diff(box)[:, 0].tolist()
    stats.cuts_labels = any(((np.array(own) - box) * [1, -1] < 0).any() for own in labeled)


def case_statistics(case: Case, ignore_label: int | None) -> CaseStatistics:
    """Read all of a case's files, and report all their faults rather than the first."""
    assert case.label is not None
    stats = CaseStatistics()
    images = _read_images(case, stats)
    try:
        if images or not case.structures:
            label = _count_labels(case, images[0].grid if images else grid_of(case.label), stats)
    except DataError as error:
        stats.problems.append(str(error))
    if len(images) == len(case.images):
        stats.channels = sum(image.grid.channels for image in images)
    if stats.problems:
        return stats
    stats.notes = list(dict.fromkeys(note for volume in (*images, label) for note in volume.grid.notes))
    stats.digest = digest_of([*images, label])
    stats.image_digest = digest_of(images)
    if len(images) > 1:
        stats.mask_like = [number for number, image in enumerate(images) if is_label_like(image.array)]
    stats.shape, stats.spacing = ras_extent(images[0].grid)
    stats.voxel_ml = images[0].grid.voxel_ml
    _measure_extents(images, label, ignore_label, stats)
    inside = (label.array[0] > 0) & (label.array[0] != (ignore_label or 0))
    for channel in (channel for image in images for channel in image.array):
        values = thinned(channel[inside])
        stats.foreground.append(np.quantile(values, _QUANTILES).round(4).tolist() if len(values) else [])
        stats.profiles.append(profile_of(channel))
    stats.low = [profile[0] for profile in stats.profiles]
    stats.high = [profile[-1] for profile in stats.profiles]
    stats.fingerprint = list(fingerprint_of([own for image in images for own in to_ras(image.array, image.grid)]))
    return stats


def cached_statistics(case: Case, ignore_label: int | None, cache_dir: Path | None) -> CaseStatistics:
    """`case_statistics`, remembered in `cache_dir` for as long as the case's files stay as they are."""
    assert case.label is not None
    if cache_dir is None:
        return case_statistics(case, ignore_label)
    reading = ignore_label, case.structures, case.coding, case.recoding
    path = cache_dir / f"{file_stamp([*case.images, case.label], *reading, _VERSION)}.json"
    with contextlib.suppress(DataError, TypeError):
        return CaseStatistics(**read_json(path))
    stats = case_statistics(case, ignore_label)
    if not stats.problems:
        save_note(path, dataclasses.asdict(stats))
    return stats
