"""The rules for the spacing, the patch and the levels of a network. They follow nnU-Net's where it has one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_ext.io.geometry import ANISOTROPY

_SMALLEST_SIDE = 4  # of the deepest feature map
_SLICE_WISE = 8  # the ratio of spacings from which slices are taken one by one
_FEWEST_SLICES = 4
_COMMON_SHARE = 0.25  # of the cases
_FEWEST_COMMON = 3
_NEAR_MEDIAN = 0.05


class Fingerprint(NamedTuple):
    """What sizes follow from.

    Attributes:
        spacings: (cases, 3), in mm.
        shapes: (cases, 3), after any cropping.
        thickness: by axis, the mean length in mm of a straight run through the thinnest label; 0 if it is unknown.
    """

    spacings: np.ndarray
    shapes: np.ndarray
    thickness: Any = 0

    def shapes_at(self, spacing: Sequence[float]) -> np.ndarray:
        return np.maximum(1, np.rint(self.shapes * self.spacings / spacing))

    def median_shape(self, spacing: Sequence[float]) -> np.ndarray:
        return np.median(self.shapes_at(spacing), axis=0)


class Levels(NamedTuple):
    """A network's strides from each level to the next, and its kernels at each, by axis."""

    strides: list[list[int]]
    kernels: list[list[int]]

    @property
    def total(self) -> np.ndarray:
        return np.prod([[1] * len(self.kernels[0]), *self.strides], axis=0)


def rounded(spacing: Sequence[float] | np.ndarray) -> list[float]:
    return [float(f"{side:.5g}") for side in spacing]


def _usual(sizes: np.ndarray) -> float:
    """The median, or a common size next to it, at which those scans need no resampling."""
    median = float(np.median(sizes))
    values, counts = np.unique(rounded(sizes), return_counts=True)
    common = float(values[counts.argmax()])
    is_common = counts.max() >= max(_FEWEST_COMMON, _COMMON_SHARE * len(sizes))
    return common if is_common and math.isclose(common, median, rel_tol=_NEAR_MEDIAN) else median


def native_spacing(data: Fingerprint) -> list[float]:
    """The usual one. An axis with few, thick slices takes its 10th percentile, so that thin slices are not lost."""
    target = np.array([_usual(sizes) for sizes in data.spacings.T])
    shape = np.median(data.shapes, axis=0)
    coarse = int(target.argmax())
    others = np.delete(target, coarse).max()
    if target[coarse] > ANISOTROPY * others and ANISOTROPY * shape[coarse] < np.delete(shape, coarse).min():
        target[coarse] = max(np.quantile(data.spacings[:, coarse], 0.1), others)
    return rounded(target)


def flat_axis(data: Fingerprint, spacing: Sequence[float]) -> int | None:
    """The axis across slices that are too few, or too far apart, to tell of each other."""
    shape = np.median(data.shapes, axis=0)
    coarse = int(np.argmax(spacing))
    if shape.min() < _FEWEST_SLICES:
        return 2 - int(shape[::-1].argmin())
    return coarse if spacing[coarse] >= _SLICE_WISE * np.delete(spacing, coarse).max() else None


def levels_for(patch: Sequence[float], spacing: Sequence[float], most: int, must_divide: bool = True) -> Levels:
    """Halve the finest axes, for as long as they are long enough. An axis has the kernel 1 while it is much coarser."""
    sides = np.array(patch, float)
    sizes = np.array(spacing, float)
    levels = Levels([], [])
    is_mixed = np.zeros(len(sides), bool)
    while True:
        is_mixed |= sizes < 2 * sizes.min()
        levels.kernels.append((1 + 2 * is_mixed).tolist())
        is_long = (sides >= 2 * _SMALLEST_SIDE) & ((sides % 2 == 0) | (not must_divide))
        halves = is_long & (sizes < 2 * sizes[is_long].min(initial=math.inf))
        is_lone = halves.sum() == 1 and sides[halves][0] < 3 * _SMALLEST_SIDE
        if len(levels.kernels) == most or not halves.any() or is_lone:
            return levels
        levels.strides.append((1 + halves).tolist())
        sides = sides / (1 + halves)
        sizes = sizes * (1 + halves)


def patch_for(voxels: float, shape: np.ndarray, spacing: Sequence[float], most_levels: int, may_pad: bool) -> list[int]:
    """The patch within `voxels` that is nearest to a cube in mm, and no larger than `shape`.

    If it `may_pad`, that is rounded up to the strides, and else to the nearest multiple of them.
    """
    shape = np.maximum(shape, _SMALLEST_SIDE)
    sizes = np.array(spacing)
    length = (shape * sizes).max()
    voxels = max(voxels, _SMALLEST_SIDE ** len(shape))
    while (ideal := np.clip(length / sizes, _SMALLEST_SIDE, shape)).prod() > voxels:
        length *= 0.99
    unit = levels_for(ideal.tolist(), spacing, most_levels, must_divide=False).total
    patch = ideal // unit * unit
    reach = shape if may_pad else shape - unit / 2
    while growable := [
        axis
        for axis in range(len(patch))
        if patch[axis] < reach[axis] and patch.prod() * (1 + unit[axis] / patch[axis]) <= voxels
    ]:
        axis = min(growable, key=lambda axis: patch[axis] / ideal[axis])
        patch[axis] += unit[axis]
    return patch.astype(int).tolist()
