"""Volumes and their grids, in any format, and moving them to a common grid: RAS+ axis order at a chosen spacing."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel import affines, orientations

from monai_ext.errors import DataError
from monai_ext.utils.interpolation import interpolate_linear

MAX_VOXELS = 2**31
ANISOTROPY = 3  # from this ratio of spacings on, slices count as thick
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # between the axes of DICOM and ITK, and RAS+; it is its own inverse
CORNERS = np.array(list(np.ndindex(2, 2, 2)))  # of the unit cube
_RAS = orientations.axcodes2ornt("RAS")


@dataclass(frozen=True)
class Grid:
    """Where a volume's voxels lie.

    Attributes:
        shape: the three spatial sides, in the file's order.
        channels: the number of values in each voxel.
        affine: voxel indices to RAS+ millimeters, (4, 4).
        header: whatever else the file's format keeps, for its own writer.
        notes: what is odd about the file, and how it is read, in sentences that name it.
        is_placed: the file says where it lies. If not, the affine has only the voxel size.
        is_oriented: false for a NIfTI file with neither qform nor sform, where the directions are a guess.
    """

    shape: tuple[int, int, int]
    channels: int
    affine: np.ndarray
    header: Any = None
    notes: tuple[str, ...] = ()
    is_placed: bool = True
    is_oriented: bool = True

    @classmethod
    def of(cls, path: Path, sides: Sequence[int], affine: np.ndarray, header: Any = None) -> Grid:
        """The grid that a file's header claims, checked. Of its `sides`, those after the third are the channels."""
        check_sides(path, sides)
        if sum(side > 1 for side in sides[3:]) > 1:
            raise DataError(
                f"{path} has the shape {tuple(sides)}. Save a 3D volume, or a 4D one with the channels last."
            )
        check_affine(path, affine)
        x, y, z = [*sides, 1, 1][:3]
        return cls((x, y, z), math.prod(sides[3:]), affine, header)

    @property
    def spacing(self) -> tuple[float, ...]:
        """Millimeters per voxel along each of the file's axes."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def voxel_edges(self) -> np.ndarray:
        """For each of the file's axes, a row with the step in mm from one voxel to the next."""
        return self.affine[:3, :3].T

    @property
    def voxel_ml(self) -> float:
        """A voxel's volume in milliliters. On a sheared grid that is less than the product of its `spacing`."""
        across, down, deep = self.voxel_edges
        return abs(float(np.cross(across, down) @ deep)) / 1000

    @property
    def is_sheared(self) -> bool:
        """Whether the axes are not at right angles, as with a tilted gantry."""
        axes = self.affine[:3, :3] / self.spacing
        return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)

    def mismatch(self, other: Grid) -> str | None:
        """How `other` differs, if any of its voxels lies more than a tenth of a voxel from this grid's."""
        if self.shape != other.shape:
            return f"shape {other.shape} against {self.shape}"
        distance = np.linalg.norm(affines.apply_affine(self.affine - other.affine, CORNERS * self.shape), axis=1).max()
        return f"the affines put voxels up to {distance:.3g} mm apart" if distance > 0.1 * min(self.spacing) else None


@dataclass(frozen=True)
class Volume:
    """`array` is (channels, X, Y, Z), in the file's units; `digest` covers the voxels and the affine."""

    array: np.ndarray
    grid: Grid
    digest: str

    @classmethod
    def of(cls, array: np.ndarray, grid: Grid) -> Volume:
        """With the digest worked out. That is quickest if X runs fastest in memory, as it does in files."""
        digest = hashlib.sha256(repr((array.shape, array.dtype.str, (grid.affine.round(5) + 0).tolist())).encode())
        for channel in array:
            digest.update(np.ascontiguousarray(channel.T).data)
        return cls(array, grid, digest.hexdigest()[:24])


def check_sides(path: object, sides: Sequence[int]) -> None:
    """Refuse a shape that a header claims, before any memory is taken for it."""
    if min(sides, default=0) < 1 or math.prod(sides) > MAX_VOXELS:
        raise DataError(
            f"{path} claims the shape {tuple(sides)}; the limit is {MAX_VOXELS:,} voxels. "
            "Its header is damaged, or the volume must be cropped."
        )


def check_affine(path: object, affine: np.ndarray) -> None:
    """Refuse an affine that cannot be inverted."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise DataError(f"{path} has an affine with a zero or non-finite voxel size. Correct its header.")


def sides_text(sides: Sequence[float] | np.ndarray) -> str:
    """As in "0.8 x 0.8 x 5"."""
    return " x ".join(f"{side:.4g}" for side in sides)


@functools.lru_cache(maxsize=64)
def _nearest_axes(columns: tuple[float, ...]) -> np.ndarray:
    return orientations.io_orientation(affines.from_matvec(np.reshape(columns, (3, 3))))


def _orientation(grid: Grid) -> np.ndarray:
    """NiBabel's account of where its axes run. It is asked a dozen times for each case, and takes an SVD."""
    return _nearest_axes(tuple(grid.affine[:3, :3].ravel().tolist()))


def _reorient(array: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Flip and permute the last three axes of (channels, X, Y, Z)."""
    return np.moveaxis(orientations.apply_orientation(np.moveaxis(array, 0, 3), change), 3, 0)


def to_ras(array: np.ndarray, grid: Grid) -> np.ndarray:
    """A view of (channels, X, Y, Z) whose axes run closest to right, anterior and superior. Nothing is interpolated."""
    return _reorient(array, _orientation(grid))


def from_ras(array: np.ndarray, grid: Grid) -> np.ndarray:
    """Undo `to_ras`."""
    return _reorient(array, orientations.ornt_transform(_RAS, _orientation(grid)))


def ras_extent(grid: Grid) -> tuple[list[int], list[float]]:
    """The shape and spacing after `to_ras`."""
    axes = np.argsort(_orientation(grid)[:, 0])
    return [grid.shape[axis] for axis in axes], [grid.spacing[axis] for axis in axes]


def ras_affine(grid: Grid) -> np.ndarray:
    """The affine after `to_ras`."""
    return grid.affine @ orientations.inv_ornt_aff(_orientation(grid), grid.shape)


def resampled_shape(shape: Sequence[int], spacing: Sequence[float], target: Sequence[float]) -> list[int]:
    """The sides that cover the same field of view at the `target` spacing."""
    return [max(1, round(side * old / new)) for side, old, new in zip(shape, spacing, target, strict=True)]


def resize(image: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Resample (channels, X, Y, Z) linearly; the volume's outer faces stay where they are."""
    if list(image.shape[1:]) == list(shape):
        return image
    return interpolate_linear(image[None], list(shape))[0]


def resize_labels(label_map: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resample (channels, X, Y, Z) by nearest neighbor, on the same voxel centers as `resize`."""
    for axis, (old, new) in enumerate(zip(label_map.shape[1:], shape, strict=True), start=1):
        if old != new:
            label_map = label_map.take((2 * np.arange(new) + 1) * old // (2 * new), axis=axis)
    return label_map


def crop_start(rng: np.random.RandomState, sides: Sequence[int], size: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where a random crop begins. One that would overhang is pushed inside, or the edges would seldom be seen."""
    room = np.maximum(0, np.subtract(sides, size))
    overhang = np.minimum(size, np.subtract(sides, size)).clip(0) // 2
    return rng.randint(-overhang, room + overhang + 1).clip(0, room)
