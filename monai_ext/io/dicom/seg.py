"""DICOM Segmentation objects. Any writer's are read frame by frame, by position; highdicom writes ours."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext import __version__
from monai_ext.errors import DataError, require
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.decoding import read_frames
from monai_ext.io.dicom.derived import (
    MAKER,
    decimals,
    in_study,
    item_of,
    long_string,
    read_source,
    reference_to,
    save,
    series_number,
    source_frames,
    unvalidated,
)
from monai_ext.io.dicom.headers import Plane, first, frame_groups, library, planes_of, read_start, text
from monai_ext.io.dicom.privacy import hide_patient
from monai_ext.io.dicom.series import Frame
from monai_ext.io.geometry import LPS, Grid, check_sides
from monai_ext.io.structures import Structure, Structures, add_placed
from monai_ext.labels import color_of


def _segments(dataset: Any) -> dict[int, Structure]:
    """By number, without a label map's background."""
    background = (0, dataset.get("PixelPaddingValue")) if text(dataset, "SegmentationType") == "LABELMAP" else ()
    found = {}
    for item in dataset.SegmentSequence:
        if (number := int(item.SegmentNumber)) not in background:
            name = item.get("SegmentLabel") or first(item, "SegmentedPropertyTypeCodeSequence").get("CodeMeaning")
            found[number] = Structure(str(name or f"segment_{number}").strip(), number)
    hide_patient(list(found.values()), dataset)
    return found


def names(path: Path) -> list[Structure]:
    """The segments, without their voxels."""
    with blaming(path):
        return list(_segments(read_start(path).dataset).values())


def read_structures(path: Path, grid: Grid) -> Structures:
    """Binary, fractional or label map. Frames may be left out, and lie in any order."""
    notes = []
    with blaming(path):
        start = read_start(path)
        dataset = start.dataset
        check_sides(path, [dataset.Columns, dataset.Rows])
        segments = _segments(dataset)
        kind = text(dataset, "SegmentationType")
        try:
            planes = planes_of(dataset)
        except LookupError as error:
            raise DataError(f"{path} has no {error.args[0]}, or is cut off. Export it again.") from error
        owners = frame_groups(dataset, "SegmentIdentificationSequence", len(planes))
        least = 1.0
        if kind == "FRACTIONAL":
            least = int(dataset.get("MaximumFractionalValue") or 255) / 2
            notes.append(f"{path} holds fractions. Voxels of one half or more count as inside.")
        for plane, owner, frame in zip(planes, owners, read_frames(path, start.pixels()), strict=True):
            values = frame.T[..., None]
            affine = LPS @ plane.affine()
            if kind != "LABELMAP":
                add_placed(segments[int(owner.ReferencedSegmentNumber)], values >= least, affine, grid, path)
                continue
            for number in set(np.unique(frame).tolist()) - {0, dataset.get("PixelPaddingValue")}:
                segment = segments.setdefault(number, Structure(f"segment_{number}", number))
                add_placed(segment, values == number, affine, grid, path)
    return Structures(list(segments.values()), notes)


def _geometry(plane: Plane, grid: Grid) -> dict[str, Any]:
    steps = np.reshape(plane.steps, (2, 3))
    sides = np.linalg.norm(steps, axis=1)
    apart = decimals([abs(np.linalg.det(grid.affine[:3, :3])) / sides.prod()])[0]
    return {
        "ImagePositionPatient": decimals(plane.position),
        "ImageOrientationPatient": decimals((steps / sides[:, None]).ravel()),
        "PixelSpacing": decimals(sides[::-1]),
        "SliceThickness": apart,
        "SpacingBetweenSlices": apart,
    }


def _stand_ins(frames: Sequence[Frame], study: Any, grid: Grid) -> list[Any]:
    """For each slice, a well-formed single-frame image, which is all that highdicom needs.

    Real headers lack required elements, or have names and dates that it would refuse, and quote in doing so.
    """
    uid = library().uid
    shared = {element.keyword: element.value if element.VR in ("UI", "CS") else None for element in study}
    shared |= {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "PatientSex": None,
        "Columns": grid.shape[0],
        "Rows": grid.shape[1],
        "SeriesInstanceUID": frames[0].file.series or uid.generate_uid(),
    }
    return [
        item_of(SOPInstanceUID=f"2.25.{number}", **shared, **_geometry(frame.plane, grid))
        for number, frame in enumerate(frames)
    ]


def _point_at(segmentation: Any, frames: Sequence[Frame], source: Any) -> None:
    """Turn the references to the stand-ins into ones to the real files and their frames."""
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        derivation = copy.deepcopy(group.DerivationImageSequence[0])  # frames may share it
        item = derivation.SourceImageSequence[0]
        item.update(reference_to(frames[int(item.ReferencedSOPInstanceUID.rpartition(".")[2])], source))
        group.DerivationImageSequence = [derivation]
    files = {frame.file.instance: reference_to(frame, source) for frame in frames}
    for item in files.values():
        item.pop("ReferencedFrameNumber", None)
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(files.values())
    segmentation.SourceImageSequence = list(files.values())


def _describe(highdicom: Any, number: int, name: str) -> Any:
    code = library().sr.coding.Code
    tissue = code("85756007", "SCT", "Tissue")
    method = code("123110", "DCM", "Artificial Intelligence")
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=long_string(name),
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(MAKER, method, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*color_of(number)),
    )


@unvalidated()
def write_labels(path: Path, label_map: np.ndarray, like: Grid, labels: Mapping[str, int]) -> None:
    """Write (X, Y, Z) as a binary SEG that refers to the slices of `like`. Segments are numbered from 1."""
    highdicom = require("highdicom", "Writing a DICOM SEG", "dicom")
    frames = source_frames(like, path)
    logging.getLogger("highdicom").setLevel(logging.ERROR)  # it reports every empty frame
    source = read_source(frames[0].file.path)
    numbers = np.zeros(max(labels.values()) + 1, np.min_scalar_type(len(labels)))
    numbers[list(labels.values())] = range(1, len(labels) + 1)
    study = in_study(source)
    segmentation = highdicom.seg.Segmentation(
        source_images=_stand_ins(frames, study, like),
        pixel_array=numbers[label_map.T],
        segmentation_type="BINARY",
        segment_descriptions=[_describe(highdicom, number, name) for number, name in enumerate(labels, 1)],
        series_instance_uid=highdicom.UID(),
        series_number=series_number(source),
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=MAKER,
        manufacturer_model_name=MAKER,
        software_versions=__version__,
        device_serial_number="0",
        series_description=f"Segmented by {MAKER}, not for diagnosis",
        content_label="SEGMENTATION",
    )
    segmentation.update(study)
    segmentation.ContentCreatorName = ""  # older editions of the standard require it
    _point_at(segmentation, frames, source)
    save(segmentation, path)
