"""Writing a volume as a new series of images in the study of its source."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from monai_ext.errors import SettingError
from monai_ext.io.dicom.derived import (
    MAKER,
    as_new,
    decimals,
    in_study,
    read_source,
    reference_to,
    save,
    source_frames,
    unvalidated,
)
from monai_ext.io.dicom.headers import library, text
from monai_ext.io.dicom.series import Frame
from monai_ext.io.geometry import LPS, Grid
from monai_ext.utils.files import atomic_folder

_PROCESSED = f"Processed by {MAKER}, not for diagnosis"
_OWN_TO_A_SLICE = re.compile(
    "Pixel(Data|Padding)|PixelValue|FunctionalGroups|^Dimension|NumberOfFrames|^Window|^VOILUT|^IconImage|^Overlay"
    "|SliceLocation|^Concatenation|^ExtendedOffset|RealWorldValue"
)
_CLASSIC = {"CT": "CTImageStorage", "MR": "MRImageStorage", "PT": "PositronEmissionTomographyImageStorage"}


def own_ending(path: Path) -> str:
    return ".dicom"


def _template(source: Any, frame: Frame) -> Any:
    """What all slices share: the source's public elements, as those of a classic single-frame image."""
    pydicom = library()
    dataset = in_study(source)
    source.decode()
    for element in source:
        if element.keyword and element.tag not in dataset and not _OWN_TO_A_SLICE.search(element.keyword):
            dataset.add(copy.deepcopy(element))
    kind = getattr(pydicom.uid, _CLASSIC.get(frame.file.modality, "SecondaryCaptureImageStorage"))
    as_new(dataset, source, kind, _PROCESSED)
    dataset.ImageType = ["DERIVED", "SECONDARY", *text(source, "ImageType").split("\\")[2:3]]
    dataset.SourceImageSequence = [reference_to(frame, source)]
    dataset.update({"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15})
    return dataset


def _in_16_bits(array: np.ndarray) -> tuple[type, float]:
    """The type to store, and the slope: 1 for whole numbers that fit."""
    low = float(array.min())
    high = float(array.max())
    kind = np.int16 if low < 0 else np.uint16
    peak = np.iinfo(kind).max
    fits = array.dtype.kind != "f" and high <= peak and low >= -32768
    return kind, 1.0 if fits else float(decimals([max(-low, high) / (peak - 1) or 1])[0])


def _write_slices(folder: Path, array: np.ndarray, affine: np.ndarray, frame: Frame) -> None:
    dataset = _template(read_source(frame.file.path), frame)
    spacing = voxel_sizes(affine)
    kind, slope = _in_16_bits(array)
    dataset.Columns, dataset.Rows = array.shape[1:3]
    dataset.PixelRepresentation = int(kind is np.int16)
    dataset.RescaleSlope, dataset.RescaleIntercept = decimals([slope, 0])
    dataset.ImageOrientationPatient = decimals((affine[:3, :2] / spacing[:2]).T.ravel())
    dataset.PixelSpacing = decimals(spacing[1::-1])
    apart = abs(np.linalg.det(affine[:3, :3])) / spacing[0] / spacing[1]
    dataset.SliceThickness, dataset.SpacingBetweenSlices = decimals([apart, apart])
    for number, (channel, level) in enumerate(np.ndindex(len(array), array.shape[3]), 1):
        dataset.SOPInstanceUID = library().uid.generate_uid()
        dataset.InstanceNumber = number
        dataset.ImagePositionPatient = decimals((affine @ [0, 0, level, 1])[:3])
        dataset.PixelData = np.rint(array[channel, :, :, level].T / slope).astype(kind).tobytes()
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
    frame = source_frames(like, path)[0]
    if path.suffix.lower() != ".dicom":
        raise SettingError(
            f"{path} would be a folder of slices. End it in .dicom or, to convert labels, add --reference IMAGE."
        )
    with atomic_folder(path, replace=_is_earlier_result(path)) as folder:
        _write_slices(folder, array, LPS @ like.affine @ voxel_map, frame)
