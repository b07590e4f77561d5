"""Reading a truth and its prediction onto one grid, without interpolation."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from monai_ext.errors import DataError
from monai_ext.evaluation.sources import Pair
from monai_ext.io import nifti
from monai_ext.io.dicom.headers import is_dicom
from monai_ext.io.geometry import CORNERS, Grid, Volume, check_sides
from monai_ext.io.label_files import list_labels, named_structures, read_structures
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.planes import Coding, grid_of, read_label_map
from monai_ext.io.structures import Structure, name_key, split_label_map
from monai_ext.io.volumes import stem
from monai_ext.metrics.surface import long_axes

Names = Collection[str] | None  # of the structures that are read; None stands for all


class Side(NamedTuple):
    """The structures of a truth or a prediction, what is odd about its file, and whether that is a plain label map."""

    items: list[Structure]
    notes: list[str]
    is_plain: bool


def _in_plane(grid: Grid) -> tuple[list[int], list[float]]:
    axes = long_axes(grid.shape)
    return [grid.shape[axis] for axis in axes], [grid.spacing[axis] for axis in axes]


def _is_same_plane(own: Grid, grid: Grid) -> bool:
    """Whether both are one 2D image, stored along other axes or without its pixel size."""
    sides, sizes = _in_plane(own)
    their_sides, their_sizes = _in_plane(grid)
    if len(sides) != 2 or sides != their_sides:
        return False
    return not (own.is_placed and grid.is_placed) or (own.shape != grid.shape and np.allclose(sizes, their_sizes))


def placed(volume: Volume, path: Path, grid: Grid, reference: Path) -> Volume:
    """`on_grid`, which also takes a 2D image whose single slice lies along another axis."""
    try:
        return on_grid(volume, path, grid, reference)
    except DataError:
        if not _is_same_plane(volume.grid, grid):
            raise
    note = f"{path} and {reference} store a 2D image in different ways. They are taken pixel for pixel."
    return replace(volume, array=volume.array.reshape(-1, *grid.shape), grid=replace(grid, notes=(note,)))


def _thresholded(volume: Volume, path: Path, threshold: float) -> Volume:
    """NaN and infinite values are kept, so that they are refused as in any label map."""
    array = volume.array
    notes = volume.grid.notes
    if 0 < array.max() <= threshold:
        notes = (*notes, f"{path} has no value above the threshold {threshold:g}, so it counts as empty.")
    mask = np.where(np.isfinite(array), array > threshold, array)
    return replace(volume, array=mask, grid=replace(volume.grid, notes=notes))


def _read(
    path: Path | None, grid: Grid, reference: Path, only: Names, coding: Coding, threshold: float | None = None
) -> Side:
    if path is None:
        return Side([], [], True)
    if named_structures(path) is not None:
        return Side(*read_structures(path, grid, reference, only), False)
    if threshold is not None:
        coding = coding._replace(white=0)  # the threshold decides on gray values
    volume = placed(read_label_map(path, coding), path, grid, reference)
    volume = as_whole_numbers(volume if threshold is None else _thresholded(volume, path, threshold), path)
    return Side(split_label_map(volume.array[0], nifti.label_names(path)), list(volume.grid.notes), True)


def _own_grid(path: Path, only: Names) -> Grid | None:
    """The grid of some labels; None for contours and DICOM segments, which lie on their image's."""
    files = [path] if path.is_file() else list_labels(path)
    endings = tuple(map(name_key, only or ()))
    files.sort(key=lambda file: not name_key(stem(file)).endswith(endings))  # masks that are not read come last
    return next((grid_of(file) for file in files if not (is_dicom(file) and named_structures(file) is not None)), None)


def _holding(grid: Grid, other: Grid, path: Path) -> Grid:
    """`grid`, continued until it holds `other`. Slicer crops each file to its segments."""
    corners = CORNERS * np.subtract(other.shape, 1)
    inside = np.rint(apply_affine(np.linalg.inv(grid.affine) @ other.affine, corners)).astype(int)
    start = np.minimum(0, inside.min(0))
    end = np.maximum(grid.shape, inside.max(0) + 1)
    x, y, z = (end - start).tolist()
    check_sides(path, (x, y, z))
    return replace(grid, shape=(x, y, z), affine=grid.affine @ from_matvec(np.eye(3), start))


def _grids(pair: Pair, of_pred: Names, of_truth: Names) -> Iterator[tuple[Grid, Path]]:
    """The grids that a case may lie on, the likeliest first, each with its file."""
    true = _own_grid(pair.truth, of_truth)
    predicted = _own_grid(pair.pred, of_pred) if pair.pred else None
    may_be_cropped = pair.truth.is_file() and named_structures(pair.truth) is not None
    settled = true if true and true.is_placed and not may_be_cropped else None
    if settled:
        yield settled, pair.truth
    if pair.image:
        yield grid_of(pair.image), pair.image
    if pair.pred and predicted and predicted.is_placed and not settled:
        yield predicted, pair.pred
    if true and predicted and may_be_cropped:
        yield _holding(true, predicted, pair.truth), pair.truth
    elif grid := true or predicted:
        yield grid, pair.truth


def read_pair(pair: Pair, of_pred: Names, of_truth: Names, threshold: float | None = None) -> tuple[Grid, Side, Side]:
    """The grid, and the prediction and the truth on it. A missing prediction is an empty one.

    Of named structures, only those `of_pred` and `of_truth` are read. With a `threshold`, a predicted map becomes a
    mask of the values above it.

    Raises:
        DataError: naming the file, when one is damaged or the two do not share their voxels.
    """
    errors = []
    for grid, reference in _grids(pair, of_pred, of_truth):
        try:
            pred = _read(pair.pred, grid, reference, of_pred, pair.predicted_case.coding, threshold)
            return grid, pred, _read(pair.truth, grid, reference, of_truth, pair.true_case.coding)
        except DataError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise DataError(
        f"{pair.truth} has no grid of its own. Give --images with the folder of the images that it was drawn on."
    )
