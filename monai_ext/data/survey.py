"""Reading each labelled case once, to find its faults and the facts that a plan is made from."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from monai_ext.data.geometry import ras_extent
from monai_ext.data.layouts import Case
from monai_ext.data.nifti import Volume, read_volume, volume_files
from monai_ext.errors import DataError
from monai_ext.files import read_json, write_json
from monai_ext.labels import MAX_LABEL_VALUE

MAX_LABELS = 4096
_QUANTILES = (np.arange(256) + 0.5) / 256
_SAMPLED_VOXELS = 200_000
_VERSION = 1


@dataclass
class Survey:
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


def count_non_finite(array: np.ndarray) -> int:
    """Count the voxels that are NaN or infinite, or would be in float32."""
    return (
        int(array.size - np.count_nonzero(np.abs(array) <= np.finfo(np.float32).max)) if array.dtype.kind == "f" else 0
    )


def shows_air(first_percentile: float) -> bool:
    """Whether an image's low end is that of air in Hounsfield units; no other common modality goes there."""
    return -4000 < first_percentile < -800


def _thinned(values: np.ndarray) -> np.ndarray:
    flat = values.ravel(order="K")
    return flat[:: len(flat) // _SAMPLED_VOXELS | 1].astype(np.float64)


def _label_problem(label: Volume, path: Path, survey: Survey) -> str | None:
    if label.grid.channels > 1:
        return f"{path} has {label.grid.channels} channels. Save one map with a whole number per voxel."
    if bad := count_non_finite(label.array):
        return f"{path} has {bad:,} NaN or infinite voxels. Set them to 0."
    values, counts = np.unique(label.array, return_counts=True)
    if len(fractional := values[values % 1 != 0]):
        return f"{path} has fractional label values, such as {fractional[0]:.6g}. Resample it by nearest neighbour."
    if values[0] < 0 or int(values[-1]) > MAX_LABEL_VALUE or len(values) > MAX_LABELS:
        return (
            f"{path} has {len(values):,} values from {values[0]:g} to {values[-1]:g}; the limit is {MAX_LABELS} "
            f"from 0 to {MAX_LABEL_VALUE}. Check that image and label map are not exchanged."
        )
    survey.values, survey.counts = [int(value) for value in values], counts.tolist()
    return None


def survey_case(case: Case, ignore_label: int | None) -> Survey:
    """Read all of a case's files, and report all their faults rather than the first."""
    assert case.label is not None
    survey, volumes = Survey(), {}
    for path in (*case.images, case.label):
        try:
            volumes[path] = read_volume(path)
        except DataError as error:
            survey.problems.append(str(error))
    images = [volumes[path] for path in case.images if path in volumes]
    for path, volume in volumes.items():
        if path in case.images and (bad := count_non_finite(volume.array)):
            survey.problems.append(f"{path} has {bad:,} NaN or infinite voxels. Replace them, as np.nan_to_num does.")
        if case.images[0] in volumes and (how := images[0].grid.mismatch(volume.grid)):
            survey.problems.append(f"{path} is not on the grid of {case.images[0]}: {how}. Resample it onto that grid.")
    if case.label in volumes and (text := _label_problem(volumes[case.label], case.label, survey)):
        survey.problems.append(text)
    if len(images) == len(case.images):
        survey.channels = sum(image.grid.channels for image in images)
    if survey.problems:
        return survey
    label = volumes[case.label]
    survey.digest, survey.image_digest = digest_of([*images, label]), digest_of(images)
    survey.shape, survey.spacing = ras_extent(images[0].grid)
    inside = (label.array[0] > 0) & (label.array[0] != (ignore_label or 0))
    for channel in (channel for image in images for channel in image.array):
        values = _thinned(channel[inside])
        survey.foreground.append(np.quantile(values, _QUANTILES).round(4).tolist() if len(values) else [])
        survey.low.append(float(np.quantile(_thinned(channel), 0.01)))
    return survey


def file_stamp(paths: Sequence[Path], *more: object) -> str:
    """Changes when any of the files does. The change time also catches a copy that keeps the modification time."""
    facts = list(more)
    for path in (file for listed in paths for file in volume_files(listed)):
        with contextlib.suppress(OSError):
            status = path.stat()
            facts += [os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def cached_survey(case: Case, ignore_label: int | None, cache_dir: Path | None) -> Survey:
    """`survey_case`, remembered in `cache_dir` for as long as the case's files stay as they are."""
    assert case.label is not None
    if cache_dir is None:
        return survey_case(case, ignore_label)
    path = cache_dir / f"{file_stamp([*case.images, case.label], ignore_label, _VERSION)}.json"
    with contextlib.suppress(DataError, TypeError):
        return Survey(**read_json(path))
    survey = survey_case(case, ignore_label)
    if not survey.problems:
        write_json(path, dataclasses.asdict(survey), durable=False)
    return survey
