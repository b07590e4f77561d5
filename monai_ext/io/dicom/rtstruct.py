"""RT Structure Sets. Contours are matched to slices by where they lie, since their references are often broken."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
from nibabel.affines import apply_affine

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.derived import (
    MAKER,
    as_new,
    decimals,
    in_study,
    item_of,
    long_string,
    read_source,
    reference_to,
    save,
    source_frames,
    unvalidated,
)
from monai_ext.io.dicom.headers import is_cut, library, numbers, read_file, text
from monai_ext.io.dicom.privacy import hide_patient
from monai_ext.io.geometry import LPS, Grid
from monai_ext.io.structures import Box, Structure, Structures, split_label_map
from monai_ext.labels import color_of

_OFF_SLICE = 0.25  # of the distance between slices
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def _read(path: Path) -> tuple[Any, dict[int, Structure]]:
    dataset = read_file(path)
    if "ROIContourSequence" not in dataset or is_cut(dataset, "ROIContourSequence"):
        raise EOFError("its contours end early")
    listed = {int(item.ROINumber): str(item.get("ROIName") or "").strip() for item in dataset.StructureSetROISequence}
    structures = {number: Structure(name or f"roi_{number}", number) for number, name in listed.items()}
    hide_patient(list(structures.values()), dataset)
    return dataset, structures


def _areas(dataset: Any, structures: dict[int, Structure]) -> Iterator[tuple[Structure, list[Any]]]:
    """Each structure with its closed contours, without those that are only points or lines."""
    for roi in dataset.ROIContourSequence:
        contours = roi.get("ContourSequence") or []
        closed = [item for item in contours if "CLOSED" in text(item, "ContourGeometricType")]
        if closed or not contours:
            yield structures[int(roi.ReferencedROINumber)], closed


def names(path: Path) -> list[Structure]:
    """The structures, without their voxels."""
    with blaming(path):
        return [structure for structure, _ in _areas(*_read(path))]


def fill(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centers lie inside an odd number of polygons, each (points, 2) in pixel indices."""
    start = np.concatenate(polygons)
    end = np.concatenate([np.roll(points, -1, 0) for points in polygons])
    lines = np.arange(shape[0])[:, None]
    line, edge = np.nonzero((lines >= start[:, 0]) != (lines >= end[:, 0]))  # each crossing of a line by an edge
    origin = start[edge]
    step = (end - start)[edge]
    crossing = origin[:, 1] + (line - origin[:, 0]) / step[:, 0] * step[:, 1]
    flips = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(flips, (line, np.ceil(crossing).clip(0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(flips, 1)[:, :-1].view(bool)


def _by_slice(contours: Sequence[np.ndarray], what: str) -> tuple[int, dict[int, list[np.ndarray]]]:
    """The grid's axis across the contours, and their points in the other two by the slice that they lie on."""
    axis = min((2, 1, 0), key=lambda axis: round(max(np.ptp(points[:, axis]) for points in contours), 3))
    slices = defaultdict(list)
    for points in contours:
        level = round(float(points[:, axis].mean()))
        if (off := np.abs(points[:, axis] - level).max()) > _OFF_SLICE:
            raise DataError(
                f"{what} has contours that lie {off:.2g} of a slice off the image's slices. Give the series that it "
                "was drawn on."
            )
        slices[level].append(np.delete(points, axis, 1))
    return axis, slices


def _lie_in_line(boxes: Sequence[Box], axis: int) -> bool:
    """Whether each box overlaps the next when seen along the axis, as the slices of an organ do and markers do not."""
    return all(
        one[other].start < following[other].stop and following[other].start < one[other].stop
        for one, following in itertools.pairwise(boxes)
        for other in {0, 1, 2} - {axis}
    )


def _rasterize(structure: Structure, contours: Sequence[np.ndarray], grid: Grid, path: Path) -> Iterator[str]:
    """Fill the structure, and yield notes."""
    axis, slices = _by_slice(contours, f"{path}: {structure.name}")
    inside = sorted(level for level in slices if 0 <= level < grid.shape[axis])
    for level in inside:
        mask = np.expand_dims(fill(slices[level], np.delete(grid.shape, axis).tolist()), axis)
        structure.add(mask, np.insert([0, 0], axis, level).tolist())
    if beyond := len(slices) - len(inside):
        yield f"{path} has {structure.name} on {beyond} slice(s) beyond the image, which are left out."
    elif not structure.pieces:
        yield f"{path} has contours of {structure.name} that enclose no voxel of the image."
    if len(inside) > 2 and np.diff(inside).min() > 1:
        structure.is_striped = len(structure.pieces) > 2 and _lie_in_line([box for box, _ in structure.pieces], axis)
        yield f"{path} has {structure.name} on no two neighboring slices. The slices between are left empty."


def read_structures(path: Path, grid: Grid) -> Structures:
    """A voxel is inside if its center is. A contour within another is a hole."""
    found = Structures([], [])
    to_index = np.linalg.inv(grid.affine) @ LPS
    has_contours = False
    with blaming(path):
        dataset, structures = _read(path)
        for structure, items in _areas(dataset, structures):
            points = [np.reshape(numbers(item, "ContourData"), (-1, 3)) for item in items]
            contours = [apply_affine(to_index, part) for part in points if len(part) > 2]
            found.items.append(structure)
            found.notes.extend(_rasterize(structure, contours, grid, path) if contours else ())
            has_contours |= bool(contours)
    if has_contours and not any(structure.pieces for structure in found.items):
        raise DataError(f"{path} has no contour inside the image. Give the series that it was drawn on.")
    read = {structure.value for structure in found.items}
    if others := [structure.name for structure in structures.values() if structure.value not in read]:
        found.notes.append(f"{path} has no closed contours for {abbreviate(others)}, which are left out.")
    if not has_contours:
        found.notes.append(f"{path} has no contours to fill, so its image counts as all background.")
    return found


def _contour(points: np.ndarray, reference: Any) -> Any:
    item = item_of(
        ContourImageSequence=[reference], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    data = "\\".join(decimals(points.ravel().tolist())).encode()
    # As bytes, since pydicom makes a large object of each number. The implicit syntax stores no type.
    item.add_new("ContourData", "OB", data + b" " * (len(data) % 2))
    return item


def _contours(structure: Structure, affine: np.ndarray, references: Sequence[Any]) -> Iterator[Any]:
    """Outlines half way between the voxels inside and outside, so that filling them gives the same voxels."""
    for box, mask in structure.pieces:
        for level in np.flatnonzero(mask.any((0, 1))):
            tracer: Any = contourpy.contour_generator(z=np.pad(mask[..., level].T, 1), line_type="Separate")
            for line in tracer.lines(0.5):
                indices = np.column_stack([line[:-1] - 1, np.full(len(line) - 1, level)]) + [part.start for part in box]
                yield _contour(apply_affine(affine, indices), references[box[2].start + level])


@unvalidated()
def write_labels(path: Path, label_map: np.ndarray, like: Grid, labels: Mapping[str, int]) -> None:
    """Write (X, Y, Z) as contours on the slices of `like`. A hole is a contour within another."""
    frames = source_frames(like, path)
    source = read_source(frames[0].file.path)
    dataset = in_study(source)
    references = [reference_to(frame, source) for frame in frames]
    as_new(dataset, source, library().uid.RTStructureSetStorage, f"Segmented by {MAKER}, not for diagnosis")
    dataset.update({"Modality": "RTSTRUCT", "Manufacturer": MAKER, "OperatorsName": "", "StructureSetLabel": MAKER})
    dataset.StructureSetDate = dataset.InstanceCreationDate
    dataset.StructureSetTime = dataset.InstanceCreationTime
    study = item_of(ReferencedSOPClassUID=_STUDY_CLASS, ReferencedSOPInstanceUID=dataset.StudyInstanceUID)
    study.RTReferencedSeriesSequence = [
        item_of(SeriesInstanceUID=frames[0].file.series, ContourImageSequence=references)
    ]
    space = dataset.FrameOfReferenceUID
    dataset.ReferencedFrameOfReferenceSequence = [item_of(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])]
    dataset.StructureSetROISequence = []
    dataset.ROIContourSequence = []
    dataset.RTROIObservationsSequence = []
    present = {structure.value: structure for structure in split_label_map(label_map, {})}
    for rank, (name, value) in enumerate(labels.items(), 1):
        roi = item_of(
            ROINumber=value,
            ROIName=long_string(name),
            ROIGenerationAlgorithm="AUTOMATIC",
            ReferencedFrameOfReferenceUID=space,
        )
        drawn = item_of(ReferencedROINumber=value, ROIDisplayColor=list(color_of(rank)))
        if value in present:
            drawn.ContourSequence = list(_contours(present[value], LPS @ like.affine, references))
        dataset.StructureSetROISequence.append(roi)
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(
            item_of(ObservationNumber=value, ReferencedROINumber=value, RTROIInterpretedType="", ROIInterpreter="")
        )
    save(dataset, path)
