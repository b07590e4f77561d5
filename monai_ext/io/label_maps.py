"""Plain label maps: whole numbers, on the grid of their image."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io.geometry import Grid, Volume
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.structures import turned
from monai_ext.labels import MAX_LABEL_VALUE

_ROUNDING = 0.05  # NiBabel stores a few labels as scaled integers with errors of up to about this


def _noted(volume: Volume, grid: Grid, *notes: str) -> Volume:
    """The same voxels, on the image's grid."""
    return replace(volume, grid=replace(grid, channels=volume.grid.channels, notes=notes))


def on_grid(volume: Volume, path: Path, grid: Grid, image: object) -> Volume:
    """A label map or a further channel on the `grid` of its `image`. Nothing is interpolated, cut off or added."""
    own = volume.grid
    if (how := grid.mismatch(own)) is None:
        return volume
    may_turn = own.is_placed and own.is_oriented and grid.is_oriented
    found = turned(np.moveaxis(volume.array, 0, 3), own.affine, grid) if may_turn else None
    if found is not None and found[0].shape[:3] == grid.shape and not found[1].any():
        return Volume.of(np.moveaxis(found[0], 3, 0), replace(grid, channels=own.channels, notes=own.notes))
    advice = "Resample it onto that grid."
    if own.shape == grid.shape:
        if not own.is_placed:
            note = f"{path} does not say where it lies. It is taken voxel for voxel, with the header of {image}."
            return _noted(volume, grid, *[note] * grid.is_placed)
        if not own.affine[:3, 3].any() and np.allclose(own.affine[:3, :3], grid.affine[:3, :3], rtol=1e-4, atol=1e-4):
            return _noted(volume, grid, f"{path} has lost its origin. It is taken with the header of {image}.")
        advice = (
            "If the two arrays match voxel for voxel, copy the image's header to it; resampling would move or erase "
            "it. Otherwise resample it onto that grid."
        )
    raise DataError(f"{path} is not on the grid of {image}: {how}. {advice}")


def as_whole_numbers(volume: Volume, path: Path) -> Volume:
    """One channel of integers from 0 to `MAX_LABEL_VALUE`. Values within storage rounding of those are rounded."""
    array = volume.array
    if len(array) > 1:
        raise DataError(f"{path} has {len(array)} channels. Save one map with a whole number per voxel.")
    if bad := count_non_finite(array):
        raise DataError(f"{path} has {bad:,} NaN or infinite voxels. Set them to 0.")
    if array.dtype.kind == "f":
        whole = np.rint(array)
        errors = np.abs(array - whole)
        if errors.max() > _ROUNDING:
            raise DataError(
                f"{path} has fractional label values, such as {array[errors > _ROUNDING][0]:.6g}. Resample it by "
                "nearest neighbor."
            )
        array = whole
    low = array.min()
    high = array.max()
    if low < 0 or int(high) > MAX_LABEL_VALUE:
        raise DataError(
            f"{path} has values from {low:g} to {high:g}; labels go from 0 to {MAX_LABEL_VALUE}. Check that image and "
            "label map are not exchanged."
        )
    return replace(volume, array=array.astype(np.min_scalar_type(int(high)), copy=False))
