"""Writing binary DICOM Segmentation objects on the slices of a source series.

The frames are packed here, one at a time, since highdicom takes overlapping segments only as one array of them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext import __version__
from monai_ext.errors import require
from monai_ext.io.dicom.acquired import has_even_slices
from monai_ext.io.dicom.derived import (
    MAKER,
    SEGMENTED,
    decimals,
    item_of,
    long_string,
    new_instance,
    read_source,
    reference_to,
    save,
    source_frames,
    unvalidated,
)
from monai_ext.io.dicom.headers import Frame, library, text
from monai_ext.io.dicom.seg import VALUE_PREFIX
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Box, Structure
from monai_ext.labels import color_of

_CONSTANT = {
    "Modality": "SEG",
    "Manufacturer": MAKER,
    "ManufacturerModelName": MAKER,
    "DeviceSerialNumber": "0",
    "ImageType": ["DERIVED", "PRIMARY"],
    "ContentLabel": "SEGMENTATION",
    "ContentDescription": "",
    "ContentCreatorName": "",
    "SegmentationType": "BINARY",
    "PhotometricInterpretation": "MONOCHROME2",
    "SamplesPerPixel": 1,
    "PixelRepresentation": 0,
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
}
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}


class _Drawing(NamedTuple):
    """One frame: the number of its segment, the index of its slice, and its pixels as the mask of a box."""

    number: int
    level: int
    box: Box
    mask: np.ndarray


def _segment(number: int, structure: Structure) -> Any:
    highdicom = require("highdicom", "Writing a DICOM SEG", "dicom")
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    method = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=long_string(structure.name),
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(MAKER, method, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*color_of(number)),
    )
    segment.SegmentDescription = f"{segment.SegmentLabel}{VALUE_PREFIX}{structure.value}"
    return segment


def _shared_groups(frame: Frame, grid: Grid) -> Any:
    steps = np.reshape(frame.plane.steps, (2, 3))
    sides = np.linalg.norm(steps, axis=1)
    apart = decimals([abs(np.linalg.det(grid.affine[:3, :3])) / sides.prod()])[0]
    measures = item_of(PixelSpacing=decimals(sides[::-1]), SliceThickness=apart, SpacingBetweenSlices=apart)
    if not has_even_slices(grid):
        del measures.SpacingBetweenSlices
    orientation = item_of(ImageOrientationPatient=decimals((steps / sides[:, None]).ravel()))
    return item_of(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _code(value: str, meaning: str) -> list[Any]:
    return [item_of(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)]


def _slice_groups(frame: Frame, source: Any) -> dict[str, Any]:
    """The functional groups that all frames on one slice have alike."""
    image = reference_to(frame, source)
    image.PurposeOfReferenceCodeSequence = _code("121322", "Source image for image processing operation")
    image.SpatialLocationsPreserved = "YES"
    derivation = item_of(SourceImageSequence=[image], DerivationCodeSequence=_code("113076", "Segmentation"))
    position = item_of(ImagePositionPatient=decimals(frame.plane.position))
    return {"DerivationImageSequence": [derivation], "PlanePositionSequence": [position]}


def _frame_groups(drawings: Sequence[_Drawing], frames: Sequence[Frame], source: Any) -> list[Any]:
    levels = sorted({drawing.level for drawing in drawings})
    slices = {level: _slice_groups(frames[level], source) for level in levels}
    return [
        item_of(
            FrameContentSequence=[item_of(DimensionIndexValues=[drawing.number, levels.index(drawing.level) + 1])],
            SegmentIdentificationSequence=[item_of(ReferencedSegmentNumber=drawing.number)],
            **slices[drawing.level],
        )
        for drawing in drawings
    ]


def _add_dimensions(dataset: Any) -> None:
    pydicom = library()
    uid = pydicom.uid.generate_uid()
    dataset.DimensionOrganizationSequence = [item_of(DimensionOrganizationUID=uid)]
    dataset.DimensionIndexSequence = [
        item_of(
            DimensionOrganizationUID=uid,
            DimensionIndexPointer=pydicom.tag.Tag(keyword),
            FunctionalGroupPointer=pydicom.tag.Tag(group),
        )
        for keyword, group in _DIMENSIONS.items()
    ]


def _source_series(frames: Sequence[Frame], source: Any) -> Any:
    files = {frame.file.instance: reference_to(frame, source) for frame in frames}
    for item in files.values():
        item.pop("ReferencedFrameNumber", None)
    series = frames[0].file.series or library().uid.generate_uid()
    return item_of(SeriesInstanceUID=series, ReferencedInstanceSequence=list(files.values()))


def _overlap(drawings: Iterable[_Drawing], shape: Sequence[int]) -> bool:
    taken = np.zeros(shape, bool, order="F")
    for _, level, box, mask in drawings:
        under = taken[..., level][box]
        if under[mask].any():
            return True
        under[mask] = True
    return False


def _packed(drawings: Sequence[_Drawing], shape: Sequence[int]) -> bytes:
    """The frames' bits with no gap between them. Eight frames of any size fill whole bytes."""
    parts = []
    for start in range(0, len(drawings), 8):
        group = drawings[start : start + 8]
        pixels = np.zeros((len(group), shape[1], shape[0]), bool)
        for frame, drawing in zip(pixels, group, strict=True):
            frame.T[drawing.box] = drawing.mask
        parts.append(np.packbits(pixels, bitorder="little").tobytes())
    return b"".join([*parts, bytes(sum(map(len, parts)) % 2)])


@unvalidated()
def write_structures(path: Path, structures: Sequence[Structure], like: Grid) -> None:
    """Segments are numbered from 1, as the standard asks, and each one's description has its structure's value."""
    frames = source_frames(like, path)
    source = read_source(frames[0].file.path)
    dataset = new_instance(source, library().uid.SegmentationStorage, SEGMENTED)
    dataset.file_meta.TransferSyntaxUID = library().uid.ExplicitVRLittleEndian
    dataset.update(_CONSTANT)
    dataset.ContentDate = dataset.InstanceCreationDate
    dataset.ContentTime = dataset.InstanceCreationTime
    dataset.LossyImageCompression = "01" if text(source, "LossyImageCompression") == "01" else "00"
    dataset.SegmentSequence = [_segment(number, structure) for number, structure in enumerate(structures, 1)]
    dataset.ReferencedSeriesSequence = [_source_series(frames, source)]
    _add_dimensions(dataset)
    drawings = []
    for number, structure in enumerate(structures, 1):
        blank = (0, (slice(0), slice(0)), np.zeros((0, 0), bool))  # readers expect a frame of each segment
        drawings += [_Drawing(number, *part) for part in list(structure.slices()) or [blank]]
    dataset.SegmentsOverlap = "YES" if _overlap(drawings, like.shape) else "NO"
    dataset.SharedFunctionalGroupsSequence = [_shared_groups(frames[0], like)]
    dataset.PerFrameFunctionalGroupsSequence = _frame_groups(drawings, frames, source)
    dataset.update({"Columns": like.shape[0], "Rows": like.shape[1], "NumberOfFrames": len(drawings)})
    dataset.add_new("PixelData", "OB", _packed(drawings, like.shape))
    save(dataset, path)
