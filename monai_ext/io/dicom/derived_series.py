"""Writing a volume as a new series of images in the study of its source."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from monai_ext.errors import SettingError
from monai_ext.io.dicom.acquired import acquired_grid, acquired_levels, has_even_slices
from monai_ext.io.dicom.classic import CAPTURE, class_of, slice_attributes
from monai_ext.io.dicom.derived import (
    MAKER,
    decimals,
    new_instance,
    read_source,
    reference_to,
    save,
    source_frames,
    unvalidated,
)
from monai_ext.io.dicom.elements import library, text
from monai_ext.io.dicom.folders import is_radiograph
from monai_ext.io.dicom.headers import Frame
from monai_ext.io.geometry import LPS, Grid
from monai_ext.utils.files import atomic_folder

_PROCESSED = f"Processed by {MAKER}, not for diagnosis"


def own_ending(path: Path) -> str:
    """A radiograph is no series that a result could refer to."""
    return ".nii.gz" if is_radiograph(path) else ".dicom"


def _in_16_bits(array: np.ndarray) -> tuple[type, float]:
    """The type to store, and the slope: 1 for whole numbers that fit."""
    low = float(array.min())
    high = float(array.max())
    kind = np.int16 if low < 0 else np.uint16
    peak = np.iinfo(kind).max
    fits = array.dtype.kind != "f" and high <= peak and low >= -32768
    return kind, 1.0 if fits else float(decimals([max(-low, high) / (peak - 1) or 1])[0])


def _new_series(source: Any, shape: Sequence[int], affine: np.ndarray) -> Any:
    """What all slices of the result share. `shape` and `affine`, to DICOM's axes, are of its (X, Y, Z)."""
    dataset = new_instance(source, getattr(library().uid, class_of(source)), _PROCESSED)
    spacing = voxel_sizes(affine)
    dataset.Columns = shape[0]
    dataset.Rows = shape[1]
    dataset.ImageOrientationPatient = decimals((affine[:3, :2] / spacing[:2]).T.ravel())
    dataset.PixelSpacing = decimals(spacing[1::-1])
    dataset.update({"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "SamplesPerPixel": 1})
    dataset.PhotometricInterpretation = "MONOCHROME2"  # volumes are read with white high
    return dataset


def _read_decoded(path: Path) -> Any:
    source = read_source(path)
    source.decode()
    return source


def _sources(like: Grid, channels: int, levels: np.ndarray) -> list[list[Frame]]:
    """By channel, the nearest frame to each of these levels of `like`. Other channels than its own get its first's."""
    volumes = like.header if channels == len(like.header) else like.header[:1] * channels
    nearest = np.rint(levels).astype(int).clip(0, like.shape[2] - 1)
    return [[volume[level] for level in nearest] for volume in volumes]


def _own_to_slice(frame: Frame, source: Any, shared: Any, number: int) -> Any:
    """The data set of the result's slice with this `number` from 1, which is made from a frame of `source`."""
    dataset = slice_attributes(source, frame.number)
    dataset.update({element.tag: copy.copy(element) for element in shared})
    dataset.file_meta = shared.file_meta
    dataset.SOPInstanceUID = library().uid.generate_uid()
    dataset.InstanceNumber = number
    dataset.SourceImageSequence = [reference_to(frame, source)]
    if "ImageIndex" in dataset:
        dataset.ImageIndex = number
    if class_of(source) == CAPTURE:
        dataset.RescaleType = frame.file.scales[frame.number].unit or text(dataset, "RescaleType") or "US"
    return dataset


def _write_slices(folder: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None:
    """An array with the levels of `like` is written on the real slices of that, however they are spaced."""
    keeps_slices = array.shape[3] == like.shape[2] and np.allclose(voxel_map[2], [0, 0, 1, 0])
    levels = np.arange(array.shape[3])
    if keeps_slices:
        levels = acquired_levels(like)
        like = acquired_grid(like)
    corners = apply_affine(voxel_map, np.outer(range(len(levels)), [0, 0, 1]))
    frames = _sources(like, len(array), corners[:, 2])
    affine = LPS @ like.affine @ voxel_map
    apart = decimals([abs(np.linalg.det(affine[:3, :3])) / voxel_sizes(affine)[:2].prod()])[0]
    read = functools.lru_cache(1)(_read_decoded)  # a multi-frame file is not read again for each frame
    shared = _new_series(read(frames[0][0].file.path), array.shape[1:], affine)
    kind, slope = _in_16_bits(array)
    shared.PixelRepresentation = int(kind is np.int16)
    shared.RescaleSlope = decimals([slope])[0]
    shared.RescaleIntercept = 0
    if not keeps_slices or has_even_slices(like):
        shared.SpacingBetweenSlices = apart
    for number, (channel, place) in enumerate(np.ndindex(len(array), len(levels)), 1):
        frame = frames[channel][place]
        dataset = _own_to_slice(frame, read(frame.file.path), shared, number)
        if keeps_slices:
            dataset.ImagePositionPatient = decimals(apply_affine(frame.plane.affine(), corners[place] * [1, 1, 0]))
            dataset.SliceThickness = dataset.get("SliceThickness") or apart
        else:
            dataset.ImagePositionPatient = decimals(apply_affine(affine, [0, 0, place]))
            dataset.SliceThickness = apart
            dataset.pop("SliceLocation", None)
        if "NumberOfSlices" in dataset:
            dataset.NumberOfSlices = len(levels)
        dataset.PixelData = np.rint(array[channel, :, :, levels[place]].T / slope).astype(kind).tobytes()
        save(dataset, folder / f"{number:05d}.dcm", durable=False)


def _is_earlier_result(path: Path) -> bool:
    """Whether it is a folder of nothing but slices from `write_volume`. Scanners number their files in that way too."""
    entries = list(path.iterdir()) if path.is_dir() else []
    if not entries or not all(re.fullmatch(r"\d{5,}\.dcm", entry.name) for entry in entries):
        return False
    return text(read_source(entries[0]), "SeriesDescription") == _PROCESSED


@unvalidated()
def write_volume(path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None:
    """Write a folder of 16-bit slices, as a new series in the study of `like`. It replaces only such a folder."""
    source_frames(like, path)
    if path.suffix.lower() != ".dicom":
        raise SettingError(
            f"{path} would be a folder of slices. End it in .dicom or, to convert labels, add --reference IMAGE."
        )
    with atomic_folder(path, replace=_is_earlier_result(path)) as folder:
        _write_slices(folder, array, like, voxel_map)
