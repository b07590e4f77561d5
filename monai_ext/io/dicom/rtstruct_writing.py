"""Writing RT Structure Sets, with contours on the slices of a source series."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from monai_ext.io.contours import outlines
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
from monai_ext.io.dicom.headers import Frame, library
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Structure, name_key
from monai_ext.labels import color_of

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_TARGET = re.compile(r"[PCG]TV|(?i:(?<![a-z])[pcgi]tv)")
_CUT_OUT = re.compile(r"(-|minus|[ _]sub)[ _]?[pcgi]tv.*", re.IGNORECASE)
_OUTLINE = re.compile(r"body|external|outline|(body|external|outer|patient)_?(contour|outline)")


def _roi_type(name: str) -> str:
    """The RTROIInterpretedType that a name suggests. "Lung-GTV" is an organ from which a target is cut out."""
    if target := _TARGET.search(_CUT_OUT.sub("", name)):
        return target[0].upper().replace("ITV", "CTV")  # an internal target volume is a CTV with its motion
    return "EXTERNAL" if _OUTLINE.fullmatch(name_key(name)) else "ORGAN"


def _contour(points: np.ndarray, reference: Any) -> Any:
    item = item_of(
        ContourImageSequence=[reference], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    data = "\\".join(decimals(points.ravel().tolist())).encode()
    # As bytes, since pydicom makes a large object of each number. The implicit syntax stores no type.
    item.add_new("ContourData", "OB", data + b" " * (len(data) % 2))
    return item


def _contours(structure: Structure, frames: Sequence[Frame], references: Sequence[Any]) -> Iterator[Any]:
    for level, box, mask in structure.slices():
        affine = frames[level].plane.affine()
        for points in outlines(mask):
            indices = np.column_stack([points + [part.start for part in box], np.zeros(len(points))])
            yield _contour(apply_affine(affine, indices), references[level])


@unvalidated()
def write_structures(path: Path, structures: Sequence[Structure], like: Grid) -> None:
    """Each structure's value becomes its ROINumber. An empty one is listed with no contour."""
    frames = source_frames(like, path)
    source = read_source(frames[0].file.path)
    references = [reference_to(frame, source) for frame in frames]
    dataset = new_instance(source, library().uid.RTStructureSetStorage, SEGMENTED)
    dataset.update({"Modality": "RTSTRUCT", "Manufacturer": MAKER, "OperatorsName": "", "StructureSetLabel": MAKER})
    dataset.StructureSetDate = dataset.InstanceCreationDate
    dataset.StructureSetTime = dataset.InstanceCreationTime
    dataset.ApprovalStatus = "UNAPPROVED"
    study = item_of(ReferencedSOPClassUID=_STUDY_CLASS, ReferencedSOPInstanceUID=dataset.StudyInstanceUID)
    study.RTReferencedSeriesSequence = [
        item_of(SeriesInstanceUID=frames[0].file.series, ContourImageSequence=references)
    ]
    space = dataset.FrameOfReferenceUID
    dataset.ReferencedFrameOfReferenceSequence = [item_of(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])]
    dataset.StructureSetROISequence = []
    dataset.ROIContourSequence = []
    dataset.RTROIObservationsSequence = []
    for rank, structure in enumerate(structures, 1):
        roi = item_of(
            ROINumber=structure.value,
            ROIName=long_string(structure.name),
            ROIGenerationAlgorithm="AUTOMATIC",
            ReferencedFrameOfReferenceUID=space,
        )
        drawn = item_of(ReferencedROINumber=structure.value, ROIDisplayColor=list(color_of(rank)))
        if contours := list(_contours(structure, frames, references)):
            drawn.ContourSequence = contours
        observation = item_of(
            ObservationNumber=structure.value,
            ReferencedROINumber=structure.value,
            RTROIInterpretedType=_roi_type(structure.name),
            ROIInterpreter="",
        )
        dataset.StructureSetROISequence.append(roi)
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(observation)
    save(dataset, path)
