"""Between the even grid of a series with several spacings, and the slices that it was acquired in.

That grid repeats thick slices. DICOM labels and results lie on the real ones, so they are read and written on the
`acquired_grid`. Any other grid is its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from monai_ext.errors import DataError
from monai_ext.io.dicom.spacing import is_even
from monai_ext.io.geometry import LPS, Grid
from monai_ext.io.structures import Structure


def _first_levels(grid: Grid) -> list[int]:
    """For each real slice, the first level of the grid that shows it, and then the number of levels."""
    if not isinstance(grid.header, list):
        return list(range(grid.shape[2] + 1))
    frames = grid.header[0]
    changes = [level for level in range(1, len(frames)) if frames[level] != frames[level - 1]]
    return [0, *changes, len(frames)]


def acquired_grid(grid: Grid) -> Grid:
    """The grid with each real slice once. Its affine has their mean spacing, so points need a `SliceMap`."""
    levels = _first_levels(grid)[:-1]
    if len(levels) == grid.shape[2]:
        return grid
    stretch = np.diag([1, 1, (grid.shape[2] - 1) / (len(levels) - 1), 1])
    frames = [[volume[level] for level in levels] for volume in grid.header]
    return replace(grid, shape=(*grid.shape[:2], len(levels)), affine=grid.affine @ stretch, header=frames)


def _slice_levels(grid: Grid) -> np.ndarray:
    """The position of each of a series' frames, as an index along Z by the grid's affine."""
    positions = [frame.plane.position for frame in grid.header[0]]
    return apply_affine(np.linalg.inv(LPS @ grid.affine), positions)[:, 2]


def has_even_slices(grid: Grid) -> bool:
    """Whether the affine of an `acquired_grid` puts each slice where it lies."""
    return not isinstance(grid.header, list) or is_even(_slice_levels(grid))


def acquired_levels(grid: Grid) -> np.ndarray:
    """For each real slice, the level of `grid` that lies nearest to it."""
    starts = np.array(_first_levels(grid))
    if len(starts) > grid.shape[2]:
        return starts[:-1]
    return np.rint(_slice_levels(grid)[starts[:-1]]).astype(int).clip(starts[:-1], starts[1:] - 1)


def on_acquired(structure: Structure, grid: Grid) -> Structure:
    """A structure of `grid` on its `acquired_grid`, as it is at the `acquired_levels`."""
    levels = acquired_levels(grid)
    if len(levels) == grid.shape[2]:
        return structure
    moved = replace(structure, pieces=[])
    for (across, down, along), mask in structure.pieces:
        first, end = np.searchsorted(levels, [along.start, along.stop]).tolist()
        moved.add(mask[..., levels[first:end] - along.start], (across.start, down.start, first))
    return moved


def _skips_levels_in_part(structure: Structure) -> bool:
    """Whether it is drawn on neighboring levels in one part, and in another on four that lie evenly apart, in line."""
    levels = sorted({level for box, _ in structure.pieces for level in range(box[2].start, box[2].stop)})
    gaps = np.diff(levels).tolist()
    if 1 not in gaps:
        return False
    for first in range(len(gaps) - 2):
        if gaps[first] == gaps[first + 1] == gaps[first + 2] > 1:
            boxes = [box for box, _ in structure.pieces if box[2].start in levels[first : first + 4]]
            if all(max(box[axis].start for box in boxes) < min(box[axis].stop for box in boxes) for axis in (0, 1)):
                return True
    return False


def spread(structures: Iterable[Structure], grid: Grid, path: Path) -> None:
    """Move the structures of a file from the `acquired_grid` of `grid` onto that, repeating slices as the image does.

    Raises:
        DataError: if the image seems to be such a series in another format, which no longer knows its real slices.
    """
    if not isinstance(grid.header, list):
        for structure in filter(_skips_levels_in_part, structures):
            raise DataError(
                f"{path} skips slices of the image in a part of {structure.name}, as if it was drawn on a series with "
                "several spacings. Give that series as DICOM, or convert the labels with it as --reference."
            )
    starts = _first_levels(grid)
    if len(starts) > grid.shape[2]:
        return
    for structure in structures:
        for number, ((across, down, along), mask) in enumerate(structure.pieces):
            own = starts[along.start : along.stop + 1]
            structure.pieces[number] = (across, down, slice(own[0], own[-1])), mask.repeat(np.diff(own), axis=2)


class SliceMap:
    """From points in DICOM's axes to voxel indices of an `acquired_grid`."""

    def __init__(self, grid: Grid) -> None:
        self._affine = LPS @ grid.affine
        self._inverse = np.linalg.inv(self._affine)
        self._levels = None if has_even_slices(grid) else _slice_levels(grid)

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        """Of (..., 3). A point on a real slice gets that slice's number."""
        indices = apply_affine(self._inverse, points)
        if self._levels is not None:
            lower = (np.searchsorted(self._levels, indices[..., 2]) - 1).clip(0, len(self._levels) - 2)
            indices[..., 2] = lower + (indices[..., 2] - self._levels[lower]) / np.diff(self._levels)[lower]
        return indices

    def frame_affine(self, affine: np.ndarray) -> np.ndarray:
        """The affine of a frame, from DICOM's axes to RAS+, and moved to where the grid's affine has its slice."""
        moved = affine.copy()
        moved[:3, 3] = apply_affine(self._affine, self.to_indices(affine[:3, 3]))
        return LPS @ moved
