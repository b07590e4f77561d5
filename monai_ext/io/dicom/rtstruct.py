"""Reading RT Structure Sets. Contours are matched to slices by where they lie, since their references often break."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.contours import are_traced, fill_nested, fill_odd, fill_traced
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.acquired import SliceMap
from monai_ext.io.dicom.derived import MAKER
from monai_ext.io.dicom.elements import is_cut, items_in, numbers, text
from monai_ext.io.dicom.headers import read_file
from monai_ext.io.dicom.privacy import hide_patient, without_patient
from monai_ext.io.dicom.references import check_references
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Box, Structure, Structures, is_wanted, name_key, tell_apart

_OFF_SLICE = 0.25  # of the distance between slices
_SAME_PLANE = 0.1  # likewise
_FARTHEST = 1e9  # mm


class _Roi(NamedTuple):
    """A structure without its voxels, its item in the list of ROIs, and the items of its closed contours."""

    structure: Structure
    entry: Any
    contours: list[Any]
    has_open_contours: bool


class _StructureSet(NamedTuple):
    """A file, with the ROIs that are areas or have no contour, and the `marks`, which are only points or lines."""

    dataset: Any
    rois: list[_Roi]
    marks: list[Structure]


def _is_open(item: Any) -> bool:
    """Whether a contour is not closed, and has enough points for an area."""
    return text(item, "ContourGeometricType") == "OPEN_PLANAR" and int(item.get("NumberOfContourPoints") or 0) > 2


def _read(path: Path) -> _StructureSet:
    dataset = read_file(path)
    if "ROIContourSequence" not in dataset or is_cut(dataset, "ROIContourSequence"):
        raise EOFError("its contours end early")
    contours: dict[int, list[Any]] = defaultdict(list)
    for item in dataset.ROIContourSequence:
        contours[int(item.ReferencedROINumber)] += item.get("ContourSequence") or []
    is_ours = text(dataset, "Manufacturer") == MAKER  # which lists a label that it did not find with no contour
    rois = []
    marks = []
    for entry in dataset.StructureSetROISequence:
        number = int(entry.ROINumber)
        items = [item for item in contours[number] if text(item, "ContourData")]
        closed = [item for item in items if "CLOSED" in text(item, "ContourGeometricType")]
        name = str(entry.get("ROIName") or "").strip() or f"roi_{number}"
        structure = Structure(name, number, is_drawn=is_ours or bool(closed))
        if closed or not items:
            rois.append(_Roi(structure, entry, closed, any(map(_is_open, items))))
        else:
            marks.append(structure)
    drawn = {name_key(roi.structure.name) for roi in rois if roi.contours}
    rois = [roi for roi in rois if roi.structure.is_drawn or name_key(roi.structure.name) not in drawn]
    structures = [roi.structure for roi in rois]
    hide_patient([*structures, *marks], dataset)
    tell_apart(structures, [without_patient([str(roi.entry.get("ROIDescription") or "") for roi in rois], dataset)])
    return _StructureSet(dataset, rois, marks)


def names(path: Path) -> list[Structure]:
    """The structures, without their voxels."""
    with blaming(path):
        return [roi.structure for roi in _read(path).rois]


def _points(item: Any) -> np.ndarray:
    """A contour as (points, 3), in DICOM's axes."""
    points = np.reshape(numbers(item, "ContourData"), (-1, 3))
    if not np.abs(points).max() < _FARTHEST:
        raise ValueError("a contour has a point at no finite place")
    return points


def _are_stacked(contours: Sequence[np.ndarray], axis: int) -> bool:
    """Whether one of a slice's contours lies above another, where it could pass for a hole in it."""
    lows = np.array([points.min(0) for points in contours])
    highs = np.array([points.max(0) for points in contours])
    if np.ptp(lows[:, axis]) <= _SAME_PLANE:
        return False
    gaps = np.maximum(lows[:, None] - highs, lows - highs[:, None])  # between each two boxes, by axis
    return bool(((gaps[..., axis] > _SAME_PLANE) & (np.delete(gaps, axis, 2) < 0).all(2)).any())


def _by_slice(contours: Sequence[np.ndarray], what: str) -> tuple[int, dict[int, list[np.ndarray]]]:
    """The grid's axis across the contours, and their points in the other two by the slice that they lie on."""
    extents = np.max([np.ptp(points, axis=0) for points in contours], 0).round(3)
    axis = min((2, 1, 0), key=lambda axis: extents[axis])
    slices = defaultdict(list)
    for points in contours:
        level = round(float(points[:, axis].mean()))
        if (off := np.abs(points[:, axis] - level).max()) > _OFF_SLICE:
            raise DataError(
                f"{what} has contours that lie {off:.2g} of a slice off the image's slices. Give the series that it "
                "was drawn on."
            )
        slices[level].append(points)
    if any(_are_stacked(own, axis) for own in slices.values()):
        raise DataError(f"{what} has contours in two planes within a slice. Give the series that it was drawn on.")
    return axis, {level: [np.delete(points, axis, 1) for points in own] for level, own in slices.items()}


def _lie_in_line(boxes: Sequence[Box], axis: int) -> bool:
    """Whether each box overlaps the next when seen along the axis, as the slices of an organ do and markers do not."""
    return all(
        one[other].start < following[other].stop and following[other].start < one[other].stop
        for one, following in itertools.pairwise(boxes)
        for other in {0, 1, 2} - {axis}
    )


def _filler(roi: _Roi, contours: Sequence[np.ndarray], dataset: Any) -> Callable[..., np.ndarray]:
    """The function that fills the contours of one slice as their writer meant them."""
    if any("XOR" in text(item, "ContourGeometricType") for item in roi.contours):
        return fill_odd
    if are_traced(contours, is_expected=text(dataset, "ManufacturerModelName") == "rt-utils"):
        return fill_traced
    return fill_nested


def _rasterize(roi: _Roi, contours: Sequence[np.ndarray], dataset: Any, grid: Grid, path: Path) -> Iterator[str]:
    """Fill the ROI's structure from its contours in voxel indices, and yield notes."""
    structure = roi.structure
    axis, slices = _by_slice(contours, f"{path}: {structure.name}")
    fill = _filler(roi, list(itertools.chain(*slices.values())), dataset)
    inside = sorted(level for level in slices if 0 <= level < grid.shape[axis])
    for level in inside:
        mask = np.expand_dims(fill(slices[level], np.delete(grid.shape, axis).tolist()), axis)
        structure.add(mask, np.insert([0, 0], axis, level).tolist())
    if beyond := len(slices) - len(inside):
        yield f"{path} has {structure.name} on {beyond} slice(s) beyond the image, which are left out."
    elif not structure.pieces:
        yield f"{path} has contours of {structure.name} that enclose no voxel of the image."
    if len(inside) > 2 and statistics.median_low(np.diff(inside)) > 1:
        structure.is_striped = len(structure.pieces) > 2 and _lie_in_line([box for box, _ in structure.pieces], axis)
        yield f"{path} has {structure.name} mostly on slices that are no neighbors. The slices between are left empty."


def _references(dataset: Any, roi: _Roi) -> tuple[str, set[str]]:
    """The UID of the ROI's frame of reference, and those of the series and images that the file names in that frame."""
    frames = dataset.get("ReferencedFrameOfReferenceSequence") or []
    own = text(roi.entry, "ReferencedFrameOfReferenceUID")
    frames = [frame for frame in frames if text(frame, "FrameOfReferenceUID") == own] or frames[:1]
    studies = items_in(frames, "RTReferencedStudySequence")
    series = items_in(studies, "RTReferencedSeriesSequence")
    images = items_in(roi.contours[:1], "ContourImageSequence")
    uids = {text(one, "SeriesInstanceUID") for one in series}
    uids |= {text(image, "ReferencedSOPInstanceUID") for image in images}
    stated = [own, *(text(holder, "FrameOfReferenceUID") for holder in (*frames, dataset))]
    return next(filter(None, stated), ""), uids


def _refuse_several_frames(dataset: Any, rois: Sequence[_Roi], path: Path) -> None:
    """Their coordinates cannot all hold on one image. A planning system may keep an MRI's contours beside a CT's."""
    frames = defaultdict(list)
    for roi in rois:
        if roi.contours:
            frames[_references(dataset, roi)[0]].append(roi.structure.name)
    listed = {text(frame, "FrameOfReferenceUID") for frame in dataset.get("ReferencedFrameOfReferenceSequence") or []}
    if len(listed & frames.keys()) > 1:
        groups = "; ".join(map(abbreviate, frames.values()))
        raise DataError(
            f"{path} has structures in several frames of reference: {groups}. Give --labels with only those of the "
            "image, or export those alone."
        )


def _reaches(points: np.ndarray, grid: Grid) -> bool:
    """Whether the box around a contour meets the image."""
    return bool((points.max(0) >= -0.5).all() and (points.min(0) <= np.subtract(grid.shape, 0.5)).all())


def read_structures(path: Path, grid: Grid, only: Collection[str] | None) -> Structures:
    """A voxel is inside if its center is. Structures that are not among `only` stay empty."""
    notes: list[str] = []
    reached = []
    slice_map = SliceMap(grid)
    with blaming(path):
        dataset, rois, marks = _read(path)
        listed = Counter(int(entry.ROINumber) for entry in dataset.StructureSetROISequence)
        if only is None and any(int(item.ReferencedROINumber) not in listed for item in dataset.ROIContourSequence):
            raise ValueError("it has contours of an ROI that it does not list")
        wanted = [roi for roi in rois if is_wanted(roi.structure, only)]
        _refuse_several_frames(dataset, wanted, path)
        for roi in wanted:
            if not roi.contours:
                continue
            if listed[roi.structure.value or 0] > 1:
                raise ValueError(f"{roi.structure.name} has the number of another ROI")
            if roi.has_open_contours:
                raise DataError(
                    f"{path} has open contours of {roi.structure.name} beside closed ones, so part of it would be "
                    "missing. Close them, or leave it out of --labels."
                )
            elsewhere = check_references(path, *_references(dataset, roi), grid)
            contours = [slice_map.to_indices(_points(item)) for item in roi.contours]
            notes += [*_rasterize(roi, contours, dataset, grid, path), *elsewhere]
            reached.append(any(_reaches(points, grid) for points in contours))
    if reached and not any(reached):
        raise DataError(f"{path} has no contour inside the image. Give the series that it was drawn on.")
    if text(dataset, "ApprovalStatus") == "REJECTED":
        notes.append(f"{path} is marked as rejected.")
    if others := [mark.name for mark in marks if is_wanted(mark, only)]:
        notes.append(f"{path} has no closed contours for {abbreviate(others)}, which are left out.")
    if (only is None or wanted) and not any(roi.contours for roi in rois):
        notes.append(f"{path} has no contours to fill.")
    return Structures([roi.structure for roi in rois], list(dict.fromkeys(notes)))
